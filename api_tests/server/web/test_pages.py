import io
import re

import httpx
import pytest
from PIL import Image
from playwright.sync_api import expect

import evalsvc
from api_tests.support.browsing import sign_in
from api_tests.support.command import run_cli
from api_tests.support.paths import CASES, EXAMPLES
from api_tests.support.scenes import drop_half_of_class, load_example
from api_tests.support.servers import on_both_stores
from api_tests.support.service import Service, parse_problem

MARKUP = "<a href='/x'>x</a><img src=x>'\""
GROUND_TRUTH, PREDICTIONS = load_example()
GROUND_TRUTH["categories"][0]["name"] = MARKUP
CHART_OPTIONS = {
    "curves": "all",
    "include": ["operating_point", "errors", "counting", "calibration", "confusion"],
}


def get_trace_values(page, heading, field):
    """Return `field` of each Plotly trace in the chart under `heading`."""
    section = page.locator("section", has=page.get_by_role("heading", name=heading))
    chart = section.locator(".chart.js-plotly-plot")
    expect(chart).to_be_visible()
    expect(page.locator("img, .chart a")).to_have_count(0)  # markup in a class name must be escaped
    return [trace[field] for trace in chart.evaluate("chart => chart.data")]


def assert_drawn(page, heading, field, *traces):
    expected = [pytest.approx(values, abs=1e-3) for values in traces]
    assert get_trace_values(page, heading, field) == expected


def assert_page_shows_report(page, report):
    """Assert that `page` shows `report`, which must be computed with `CHART_OPTIONS`."""
    summary = ["-" if value is None else f"{value:.3f}" for value in report.summary.values()]
    expect(page.locator(".figures dd")).to_have_text(summary)
    assert_drawn(page, "Precision and recall", "y", *report.curves.mean_precision)

    analyses = report.analyses
    curve = analyses.operating_point.curve
    rates = ([getattr(each, name) for each in curve] for name in ("precision", "recall", "f1"))
    assert_drawn(page, "Operating point", "y", *rates)
    costs = [f"{kind.ap_cost:.3f}" for kind in analyses.errors.kinds.values()]
    expect(page.locator(".error-costs tbody td:nth-child(3)")).to_have_text(costs)
    most_frequent_class = max(analyses.counting.classes, key=lambda each: each.objects)
    count_errors = (
        most_frequent_class.mae_curve,
        most_frequent_class.rmse_curve,
        most_frequent_class.bias_curve,
    )
    assert_drawn(page, "Counting", "y", *count_errors)
    precisions = [each.precision for each in analyses.calibration.bins if each.predictions]
    assert_drawn(page, "Calibration", "y", precisions, [0, 1])
    cells = sorted(analyses.confusion.cells, key=lambda cell: (cell.actual, cell.predicted))
    counts = [str(cell.count) for cell in cells]
    expect(page.locator(".confusion-matrix tbody td:not(:empty)")).to_have_text(counts)


@pytest.fixture
def two_runs(client, dataset):
    client.push(dataset, GROUND_TRUTH)
    old = client.submit(dataset, PREDICTIONS, branch="main", commit="a", model=MARKUP)
    return old, client.submit(
        dataset, drop_half_of_class(PREDICTIONS, 1), branch=MARKUP, commit="b", model=MARKUP
    )


def test_rejected_upload_offers_fix(page, service):
    page.goto(service.url)
    page.get_by_label("Ground truth").set_input_files(CASES / "xyxy-as-xywh/gt.json")
    page.get_by_label("Predictions").set_input_files(CASES / "xyxy-as-xywh/predictions.json")
    page.get_by_role("button", name="Evaluate").click()
    expect(page.get_by_role("alert")).to_contain_text("With box_format=xyxy")
    page.get_by_role("button", name="Apply box_format=xyxy").click()
    expect(page.locator(".primary-metric dd").first).to_have_text("0.679")
    files = CASES / "xyxy-as-xywh/gt.json", CASES / "xyxy-as-xywh/predictions.json"
    assert_page_shows_report(page, evalsvc.evaluate(*files, box_format="xyxy", **CHART_OPTIONS))


def test_run_page(page, service, client, dataset, two_runs):
    report = client.evaluate(dataset, drop_half_of_class(PREDICTIONS, 1), **CHART_OPTIONS)
    page.goto(f"{service.url}/runs/{two_runs[1].id}")
    assert_page_shows_report(page, report)
    expect(page.locator(".confusion-matrix tbody th", has_text="<a href=")).to_have_count(1)
    classes = page.locator("section", has=page.get_by_role("heading", name="Classes"))
    for _ in range(2):
        classes.get_by_role("button", name="AP", exact=True).press("Enter")
    expect(classes.locator("td").first).to_have_text(MARKUP)
    page.locator("[data-figure-select]").first.select_option("car")
    assert_drawn(page, "Precision and recall", "y", *report.curves.classes[1].precision)
    page.set_viewport_size({"width": 380, "height": 700})
    page.reload()
    assert_page_shows_report(page, report)
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


@on_both_stores
def test_navigation_from_dataset_to_comparison_and_image(
    page, service, client, dataset, two_runs, tmp_path
):
    changes = client.gate(two_runs[1].id, "main").changes
    worst = changes.worst_images[0]
    for name in (worst.file_name, "unlisted.png"):
        Image.new("RGB", (640, 480)).save(tmp_path / name)
    result = run_cli("photos", tmp_path, "--dataset", dataset, "--url", service.url)
    assert result.stdout.startswith("Stored 1 image file; skipped 1 not")

    page.goto(f"{service.url}/datasets/{dataset}?sort=map")
    expect(page.locator(".full-height tbody tr").first).to_contain_text("main")
    page.get_by_role("link", name="UTC").click()
    history = sorted(value for [value] in get_trace_values(page, "mAP over time", "y"))
    assert history == pytest.approx(sorted(run.summary.map for run in two_runs), abs=1e-3)
    page.get_by_label(f"Baseline: {two_runs[0].id}").check()
    page.get_by_label(f"Candidate: {two_runs[1].id}").check()
    page.get_by_role("button", name="Compare").click()
    expect(page.locator(".alert.fail")).to_contain_text(MARKUP)
    differences = sorted(each.difference for each in changes.classes if each.difference)
    assert_drawn(page, "Largest changes in class AP", "x", differences)
    curves = (run.curves.mean_precision[0] for run in two_runs)
    assert_drawn(page, "Precision and recall", "y", *curves)
    page.get_by_role("link", name=worst.file_name).click()
    expect(page.locator(".viewer image")).to_have_count(2)
    page.wait_for_load_state()
    page.get_by_label("Minimum score").press("Home")
    before, after = (
        each.locator("> .overlay-fn").count() for each in page.locator(".viewer").all()
    )
    assert after - before == worst.lost - worst.gained
    page.get_by_label("Minimum score").press("End")
    expect(page.locator(".viewer > .overlay-tp")).to_have_count(0)
    page.get_by_label("Class").select_option(MARKUP)
    class_annotations = [
        a for a in GROUND_TRUTH["annotations"] if (a["image_id"], a["category_id"]) == (worst.id, 1)
    ]
    expect(page.locator(".viewer > .overlay-fn")).to_have_count(2 * len(class_annotations))


def test_gate_url_shows_stored_verdict(http, two_runs):
    rules = {"baseline": "main", "rules": [{"metric": "ap", "class": "car", "max_drop": 0.01}]}
    response = http.post(
        f"/v1/runs/{two_runs[1].id}/gate", json=rules, headers={"Accept": "text/markdown"}
    )
    comparison_page = http.get(re.search(r"\(<(.*?)>\)", response.text)[1])
    assert "PASS: " in comparison_page.text
    assert "unsafe" not in comparison_page.headers["content-security-policy"]


def test_standalone_report_renders_without_server(page, http, two_runs, tmp_path):
    files = EXAMPLES / "gt.json", EXAMPLES / "predictions.json"
    run_cli("evaluate", *files, "--html", tmp_path / "local.html")
    (tmp_path / "stored.html").write_bytes(http.get(f"/runs/{two_runs[0].id}/report.html").content)
    for name in ("local.html", "stored.html"):
        page.goto((tmp_path / name).as_uri())
        assert_page_shows_report(page, evalsvc.evaluate(*files, **CHART_OPTIONS))


def test_sign_in_and_example_evaluation(page, tmp_path):
    with Service(tmp_path, write_token="secret") as service:
        for path in (
            "",
            "datasets/a",
            "datasets/a/badge.svg",
            "runs/a",
            "runs/a/report.html",
            "compare",
        ):
            parse_problem(httpx.get(f"{service.url}/{path}", timeout=60), 401)
        assert (
            "set-cookie"
            not in httpx.post(f"{service.url}/sign-in", data={"token": "no"}, timeout=60).headers
        )
        external_redirect = httpx.post(
            f"{service.url}/sign-in?next=//example.test", data={"token": "secret"}, timeout=60
        )
        assert external_redirect.headers["location"] == "/"
        page.goto(service.url)
        sign_in(page, "secret")
        page.get_by_role("button", name="Try the example").click()
        assert_page_shows_report(page, evalsvc.evaluate(*load_example(), **CHART_OPTIONS))
        [cookie] = page.context.cookies()
        assert (cookie["httpOnly"], cookie["sameSite"], "secret" in cookie["value"]) == (
            True,
            "Lax",
            False,
        )
        parse_problem(
            httpx.put(
                f"{service.url}/v1/datasets/a",
                cookies={cookie["name"]: cookie["value"]},
                timeout=60,
            ),
            403,
        )


@on_both_stores
def test_badge_and_error_pages(http, dataset, two_runs):
    assert ">0.558<" in http.get(f"/datasets/{dataset}/badge.svg").text
    assert ">-<" in http.get(f"/datasets/{dataset}/badge.svg?branch=none").text
    missing = http.get("/runs/<b>", headers={"Accept": "text/html"})
    assert (missing.status_code, "&lt;b&gt;" in missing.text) == (404, True)


@on_both_stores
def test_only_raster_image_files_are_accepted(client, http, dataset):
    with pytest.raises(evalsvc.InputError, match="not a valid image file"):
        client.push_photo(dataset, "street_001.jpg", b"<svg><script>1</script></svg>")
    Image.new("L", (4, 4)).save(file := io.BytesIO(), "PNG")
    for _ in range(2):
        client.push_photo(dataset, "val/street_001.jpg", file.getvalue())
    with pytest.raises(evalsvc.InputError, match="no image"):
        client.push_photo(dataset, "masks/street_001.png", file.getvalue())
    stored = http.get(f"/v1/datasets/{dataset}/photos/street_001.jpg")
    assert (stored.content, stored.headers["content-type"]) == (file.getvalue(), "image/png")
    client.delete_dataset(dataset)
    parse_problem(http.get(f"/v1/datasets/{dataset}/photos/street_001.jpg"), 404)
