"""Time each protocol and IoU type through each interface, and the drop-in `COCOeval`."""

import io
import json
import sys
from contextlib import redirect_stdout
from functools import partial

import httpx
import numpy as np
from pycocotools.coco import COCO

import evalsvc
from benchmarks.harness import (
    DATA_DIRECTORY,
    Workload,
    get_workload,
    run_json_command,
    start_service,
    start_table,
    time_tasks,
)
from evalsvc.coco import COCOeval

_YOLO_IMAGE_COUNT = 200
_ANCHORS = "10,13,16,30,33,23,30,61,62,45,59,119,116,90,156,198,373,326"


def build_scoring_cases():
    """Return the workload and the additional options of each case, by name."""
    coco = get_workload("coco")
    return {
        "COCO": (coco, {}),
        "VOC": (coco, {"protocol": "voc"}),
        "Open Images": (coco, {"protocol": "open_images"}),
        "Miss rate": (coco, {"include": "miss_rate"}),
        "LVIS": (get_workload("coco-lvis"), {}),
        "LVIS, fixed": (get_workload("coco-lvis"), {"protocol": "lvis_fixed"}),
        "Masks": (get_workload("coco-segm"), {}),
        "Keypoints": (get_workload("coco-keypoints"), {}),
        "Oriented boxes": (get_workload("aerial"), {}),
        "DOTA": (get_workload("aerial"), {"protocol": "dota", "max_detections": None}),
        "YOLO loss": (
            generate_yolo_heads(coco),
            {"include": "yolo_loss", "anchors": _ANCHORS, "frame": "resize:416x416"}
            | {"yolo_layout": "v3_heads", "class_map": "position"},
        ),
    }


def generate_yolo_heads(workload):
    """Return a workload of YOLOv3's three raw heads for the first images of `workload`.

    Each image has about 100 high-confidence anchors.
    """
    path = DATA_DIRECTORY / "heads.npz"
    rng = np.random.default_rng(0)
    image_ids = [
        image["id"]
        for image in json.loads(workload.ground_truth.read_bytes())["images"][:_YOLO_IMAGE_COUNT]
    ]
    heads = {}
    for grid_size in (52, 26, 13):
        head = rng.standard_normal((_YOLO_IMAGE_COUNT, grid_size, grid_size, 3, 85), np.float32)
        head[..., 4:] = 2 * head[..., 4:] - 9
        heads[f"of_{grid_size}"] = head.astype(np.float16)
    np.savez(path, image_id=image_ids, **heads)
    return Workload("heads", workload.ground_truth, path)


def prepare_interface_tasks(workload, options, client):
    """Return a task per interface that evaluates `workload` with `options`."""
    arguments = [
        sys.executable,
        "-m",
        "evalsvc",
        "evaluate",
        workload.ground_truth,
        workload.predictions,
        "--json",
    ]
    for name, value in httpx.QueryParams(options).multi_items():
        arguments += [f"--{name.replace('_', '-')}", value]
    client.push(workload.name, workload.ground_truth)
    return {
        "Python": partial(evalsvc.evaluate, workload.ground_truth, workload.predictions, **options),
        "CI step": partial(client.evaluate, workload.name, workload.predictions, **options),
        "Command": partial(run_json_command, *arguments),
    }


def prepare_cocoeval_task(workload):
    """Return, by interface, a task that runs `COCOeval` on preloaded pycocotools objects."""
    with redirect_stdout(io.StringIO()):
        ground_truth = COCO(workload.ground_truth)
        predictions = ground_truth.loadRes(str(workload.predictions))

    def run_cocoeval():
        with redirect_stdout(io.StringIO()):
            evaluation = COCOeval(ground_truth, predictions, "bbox")
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()

    return {"Python": run_cocoeval}


def main():
    """Print the time of each case, with one column per interface."""
    columns = "Python", "CI step", "Command"
    add_row = start_table("Milliseconds", *columns)

    def time_row(name, tasks):
        seconds = time_tasks(tasks, 3, check_results=False)
        add_row(
            name, *(f"{seconds[each] * 1e3:,.0f}" if each in seconds else "" for each in columns)
        )

    with start_service() as service:
        client = evalsvc.Client(service.url)
        for name, (workload, extra_options) in build_scoring_cases().items():
            options = {
                key: value for key, value in (workload.options | extra_options).items() if value
            }
            time_row(name, prepare_interface_tasks(workload, options, client))
    time_row("`COCOeval`", prepare_cocoeval_task(get_workload("coco")))


if __name__ == "__main__":
    main()
