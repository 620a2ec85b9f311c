"""Time every feature through each interface that has it: features.py [SHAPE ...]"""

import subprocess
import sys
from functools import partial
from timeit import timeit

import httpx

import evalsvc
from benchmarks.harness import (
    DATA_DIRECTORY,
    LARGE_SHAPES,
    get_workload,
    start_service,
    start_table,
)
from evalsvc.schemas.option_types import RUN_ANALYSES


def prepare_feature_tasks(workload, url):
    """Store `workload` in the service at `url`, and return a callable per feature name."""
    http, client = httpx.Client(base_url=url, timeout=600), evalsvc.Client(url)
    files, degraded = (
        (workload.ground_truth, workload.predictions),
        workload.get_degraded_predictions(),
    )
    client.push(workload.name, workload.ground_truth)
    baseline_id, candidate_id = (
        client.submit(workload.name, file).id for file in (workload.predictions, degraded)
    )
    dataset_flags = ["--dataset", workload.name, "--url", url]
    ground_truth = evalsvc.load_ground_truth(workload.ground_truth)
    predictions = evalsvc.load_predictions(workload.predictions, ground_truth)
    image_id = ground_truth.images.ids[0]

    def prepare_get(path, **query):
        return lambda: http.get(path, params=query).raise_for_status()

    def prepare_command(*arguments):
        arguments = [sys.executable, "-m", "evalsvc", *arguments]
        return partial(subprocess.run, arguments, check=True, capture_output=True)

    return {
        "HTTP: push": partial(client.push, workload.name, workload.ground_truth),
        "HTTP: submit": partial(client.submit, workload.name, workload.predictions),
        "HTTP: evaluate, VOC": partial(client.evaluate, workload.name, files[1], protocol="voc"),
        "HTTP: evaluate, NMS": partial(client.evaluate, workload.name, files[1], nms_iou=0.5),
        "HTTP: gate": partial(client.gate, candidate_id, baseline_id),
        "HTTP: interval": prepare_get(f"/v1/runs/{candidate_id}/interval"),
        "HTTP: read a run": prepare_get(f"/v1/runs/{candidate_id}"),
        "HTTP: export": prepare_get(f"/v1/runs/{candidate_id}/predictions"),
        "HTTP: anchor fit": prepare_get(
            f"/v1/datasets/{workload.name}/anchor_fit",
            anchors="10,13,30,61,116,90",
            frame="letterbox:640x640",
        ),
        **{
            f"HTTP: {name}": prepare_get(f"/v1/runs/{candidate_id}/{name}", slice_by="width")
            for name in RUN_ANALYSES
        },
        "Page: dataset": prepare_get(f"/datasets/{workload.name}"),
        "Page: run": prepare_get(f"/runs/{candidate_id}"),
        "Page: run curves": prepare_get(f"/runs/{candidate_id}/panels/curves"),
        "Page: image": prepare_get(
            f"/runs/{candidate_id}/image", image=image_id, baseline=baseline_id
        ),
        "Page: comparison": prepare_get("/compare", run=candidate_id, baseline=baseline_id),
        "Page: HTML report": prepare_get(f"/runs/{candidate_id}/report.html"),
        "Command: push": prepare_command("push", workload.ground_truth, *dataset_flags),
        "Command: submit": prepare_command("submit", workload.predictions, *dataset_flags),
        "Command: evaluate": prepare_command("evaluate", *files),
        "Command: evaluate --html": prepare_command(
            "evaluate", *files, "--html", DATA_DIRECTORY / "report.html"
        ),
        "Command: compare": prepare_command(
            "compare", workload.ground_truth, degraded, workload.predictions
        ),
        "Python: load ground truth": partial(evalsvc.load_ground_truth, workload.ground_truth),
        "Python: load predictions": partial(
            evalsvc.load_predictions, workload.predictions, ground_truth
        ),
        "Python: evaluate": partial(evalsvc.evaluate, ground_truth, predictions),
        "Python: compare": partial(evalsvc.compare, ground_truth, degraded, predictions),
    }


def main(*shapes):
    """Print the time of each feature, with one column per workload shape in `shapes`."""
    columns = {}
    with start_service() as service:
        for task in prepare_feature_tasks(get_workload("tiny"), service.url).values():
            task()  # Warm up imports and compiled functions.
        for shape in shapes or ("tiny", *LARGE_SHAPES, "coco-x10"):
            tasks = prepare_feature_tasks(get_workload(shape), service.url).items()
            columns[shape] = {name: timeit(task, "gc.enable()", number=1) for name, task in tasks}
    add_row = start_table("Milliseconds", *columns)
    for name in columns[shape]:
        add_row(name, *(f"{column[name] * 1e3:,.0f}" for column in columns.values()))


if __name__ == "__main__":
    main(*sys.argv[1:])
