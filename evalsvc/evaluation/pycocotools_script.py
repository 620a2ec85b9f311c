"""A script that reads a JSON job from stdin, runs pycocotools and writes its arrays to stdout."""

import io
import json
import sys
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

Record = dict[str, Any]


def main() -> None:
    """Evaluate the job, and write `precision` and `recall` as an .npz archive."""
    job = json.load(sys.stdin.buffer)
    parameters = job["parameters"]
    for name in ("iouThrs", "kpt_oks_sigmas"):
        parameters[name] = np.array(parameters[name])
    annotations = _to_records(job["objects"])
    for annotation in annotations:
        _apply_ignore_flag(annotation, parameters["iouType"])

    with redirect_stdout(sys.stderr):
        ground_truth = _build_coco(job, annotations)
        predictions = _build_coco(job, _to_records(job["predictions"]))
        evaluation = COCOeval(ground_truth, predictions, parameters["iouType"])
        vars(evaluation.params).update(parameters)
        evaluation.evaluate()
        evaluation.accumulate()
    output = io.BytesIO()
    np.savez(output, precision=evaluation.eval["precision"], recall=evaluation.eval["recall"])
    sys.stdout.buffer.write(output.getbuffer())


def _to_records(columns: dict[str, list[Any]]) -> list[Record]:
    rows = zip(*columns.values(), strict=True)
    return [dict(zip(columns, row, strict=True), id=number) for number, row in enumerate(rows, 1)]


def _apply_ignore_flag(annotation: Record, iou_type: str) -> None:
    """Emulate an ignore flag: pycocotools ignores annotations without keypoints or area."""
    if iou_type == "keypoints":  # OKS depends on the area
        annotation["num_keypoints"] = 0 if annotation["is_ignored"] else 1
    elif annotation["is_ignored"]:
        annotation["area"] = -1


def _build_coco(job: dict[str, Any], annotations: list[Record]) -> COCO:
    coco = COCO()
    coco.dataset = {
        "images": [
            {"id": row, "width": int(width), "height": int(height)}
            for row, (width, height) in enumerate(job["image_sizes"])
        ],
        "categories": [{"id": label} for label in job["parameters"]["catIds"]],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco


if __name__ == "__main__":
    main()
