"""Time the pages in Chromium: on large inputs, with image files, and with 10,000 runs."""

import io
import json
import shutil
import sqlite3
import statistics
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import sync_playwright

import evalsvc
from api_tests.server.web.conftest import QUIET
from api_tests.support.service import Service
from benchmarks.harness import get_workload, start_table

# Copying one run's row is sufficient, because the dataset page reads no blobs.
COPY_RUN_SQL = """
    WITH RECURSIVE copy(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copy WHERE n < 10000)
    INSERT INTO runs (id, dataset, version, folder, branch, created_at, summary, scoring)
    SELECT n, dataset, version, folder, 'b' || (n % 9), created_at + n, summary, scoring
    FROM runs, copy WHERE dataset = 'coco'
"""
GALLERY_QUERIES = [
    "outcome=fp",
    "outcome=fn&class=1&size=small",
    "outcome=tp&sort=loosest",
    "error=background&score_threshold=all",
    "error=location&score_threshold=0.1&offset=3000",
    "class=1&taken_for=1",
    "outcome=fp&across_classes=true&score_threshold=all",
    "analysis_iou=0.75&min_score=0.5",
    "baseline=main",
]


def generate_jpeg():
    """Return a JPEG of typical COCO size: 640x480 pixels and 160 kB."""
    noise = np.random.default_rng(0).integers(0, 256, (240, 320, 3), np.uint8)
    Image.fromarray(noise).resize((640, 480)).save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()


def measure_page_load(page, action):
    """Call `action`, and return the browser's seconds to the last byte and to the load event.

    The load event fires after every image has loaded.
    """
    with page.expect_navigation() as navigation:
        action()
    assert navigation.value.ok
    timing = page.evaluate("performance.getEntriesByType('navigation')[0].toJSON()")
    return timing["responseEnd"] / 1000, timing["loadEventStart"] / 1000


def time_case_explorer(browser, service, client):
    """Print the time of each gallery filter's first request on a loaded run, and of navigation."""
    workload = get_workload("coco")
    client.push("photos", workload.ground_truth)
    content = generate_jpeg()
    for image in json.loads(workload.ground_truth.read_bytes())["images"]:
        client.push_photo("photos", image["file_name"], content)
    client.submit("photos", workload.predictions, branch="main", commit="a")
    run_id = client.submit(
        "photos", workload.get_degraded_predictions(), branch="next", commit="b"
    ).id
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    page.goto(f"{service.url}/compare?run={run_id}&baseline=main")

    add_row = start_table("On coco", "Page, s", "With images, s")
    for query in GALLERY_QUERIES:
        url = f"{service.url}/runs/{run_id}/cases?{query}"
        seconds = measure_page_load(page, partial(page.goto, url))
        add_row(f"`{query}`", *(f"{each:.2f}" for each in seconds))
    for name, query in {
        "Next image": "outcome=fp",
        "Next image, two runs": "baseline=main",
    }.items():
        page.goto(f"{service.url}/runs/{run_id}/cases?{query}")
        measure_page_load(page, page.locator(".gallery a").first.click)
        steps = [
            measure_page_load(page, partial(page.keyboard.press, "ArrowRight")) for _ in range(9)
        ]
        add_row(name, *(f"{statistics.median(each):.2f}" for each in zip(*steps, strict=True)))


def measure_chart_rendering(browser, url, chart_count):
    """Open `url`, and return the seconds to DOMContentLoaded and to `chart_count` charts."""
    page, start = browser.new_page(), time.perf_counter()
    page.goto(url, wait_until="domcontentloaded")
    dom_seconds = time.perf_counter() - start
    page.locator(".js-plotly-plot").nth(chart_count - 1).wait_for()
    chart_seconds = time.perf_counter() - start
    page.close()
    return dom_seconds, chart_seconds


def main():
    """Print the page load table and the case explorer table."""
    with (
        tempfile.TemporaryDirectory() as directory,
        Service(Path(directory)) as service,
        evalsvc.Client(service.url) as client,
        sync_playwright() as playwright,
    ):
        pages = {}
        for shape in ("coco", "many-classes"):
            workload = get_workload(shape)
            client.push(shape, workload.ground_truth)
            pages[f"Run, {shape}"] = f"runs/{client.submit(shape, workload.predictions).id}", 4
        with closing(sqlite3.connect(service.data_dir / "evalsvc.sqlite")) as database, database:
            database.execute(COPY_RUN_SQL)
        pages["Dataset, 10,000 runs"] = "datasets/coco?sort=map", 1
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        add_row = start_table("Page", "DOM loaded, s", "All charts rendered, s")
        for name, (path, chart_count) in pages.items():
            times = [
                measure_chart_rendering(browser, f"{service.url}/{path}", chart_count)
                for _ in range(3)
            ]
            dom_seconds, chart_seconds = map(statistics.median, zip(*times, strict=True))
            add_row(name, f"{dom_seconds:.2f}", f"{chart_seconds:.1f}")
        time_case_explorer(browser, service, client)


if __name__ == "__main__":
    main()
