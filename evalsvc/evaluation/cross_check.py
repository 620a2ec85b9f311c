"""Compare an evaluation with the result of pycocotools."""

import io
import json
import sys
from importlib.metadata import version
from pathlib import Path
from subprocess import PIPE, Popen

import numpy as np

from evalsvc import limits
from evalsvc.analysis.scoring import ScoredRun, get_scored_annotations
from evalsvc.engine.columns import Annotations, Detections
from evalsvc.engine.matching import MatchResult
from evalsvc.errors import EvalsvcError, InputError, LimitError
from evalsvc.evaluation.coco_arrays import (
    COCO_IOU_TYPES,
    UNDEFINED,
    CocoSummaryRow,
    compute_coco_arrays,
)
from evalsvc.geometry.shapes import CocoFields
from evalsvc.runtime import resource_limits
from evalsvc.runtime.compute import Float64Array
from evalsvc.schemas.options import Scoring
from evalsvc.schemas.report import CrossCheck, Summary


def validate_cross_check_options(scoring: Scoring) -> None:
    """Raise `InputError` if pycocotools cannot evaluate under `scoring`."""
    if scoring.protocol != "coco":
        option = f"protocol={scoring.protocol}"
    elif scoring.pixel_inclusive:
        option = "pixel_inclusive=true"
    elif scoring.iou_type not in COCO_IOU_TYPES:
        option = f"iou_type={scoring.iou_type}"
    else:
        return
    detail = f"pycocotools does not support {option}. Set cross_check=false."
    raise InputError("invalid_option", detail, fix={"cross_check": False})


def run_cross_check(run: ScoredRun, summary: Summary) -> CrossCheck:
    """Return the largest difference from pycocotools in the curves of `run` and in `summary`.

    Raises `LimitError` if `run` is too large, and `EvalsvcError` if pycocotools fails.
    """
    protocol = run.match_result.protocol
    _check_size(run.match_result)
    expected = _run_reference(run)
    actual = compute_coco_arrays(run.match_result)._asdict()
    differences = [np.abs(actual[name] - expected[name]).max(initial=0) for name in expected]
    # pycocotools' summarize() supports only its default area ranges and three `maxDets` values.
    for name, metric in protocol.get_summary_metrics().items():
        value = summary[name]
        reference = CocoSummaryRow.from_metric(metric, protocol).compute_value(
            expected, protocol.thresholds, list(protocol.area_ranges), protocol.max_detections
        )
        differences.append(abs((UNDEFINED if value is None else value) - reference))
    return CrossCheck(
        reference=f"pycocotools {version('pycocotools')}", max_abs_difference=max(differences)
    )


def _check_size(record: MatchResult) -> None:
    protocol = record.protocol
    group_count = record.annotations.class_count * len(protocol.area_ranges)
    point_count = (
        group_count
        * len(protocol.max_detections)
        * len(protocol.thresholds)
        * protocol.recall_points
    )
    cell_count = group_count * record.annotations.image_count
    if point_count > limits.CROSS_CHECK_POINTS or cell_count > limits.CROSS_CHECK_CELLS:
        raise LimitError(
            "too_large_to_cross_check",
            f"pycocotools would need too much memory for {cell_count:,} images x classes x "
            f"area ranges (limit {limits.CROSS_CHECK_CELLS:,}) and {point_count:,} curve points "
            f"(limit {limits.CROSS_CHECK_POINTS:,}). Set cross_check=false.",
            fix={"cross_check": False},
        )


def _run_reference(run: ScoredRun) -> dict[str, Float64Array]:
    """Run pycocotools in a subprocess, because it holds the GIL for minutes on a large input."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("pycocotools_script.py"))]
    job = json.dumps(_build_job(run)).encode()
    with Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE) as process:
        resource_limits.apply_remaining_memory_limit(process.pid)
        stdout, stderr = process.communicate(job)
    if process.returncode:
        reason = stderr.decode(errors="replace").strip().rpartition("\n")[2]
        if resource_limits.ALLOCATION_FAILURE_PATTERN.search(reason):
            raise MemoryError(reason)
        detail = f"pycocotools did not finish (exit code {process.returncode}): {reason}"
        raise EvalsvcError("cross_check_failed", detail)
    return dict(np.load(io.BytesIO(stdout)))


def _build_job(run: ScoredRun) -> dict[str, object]:
    """Return the input before class pooling, with row indices as image and category ids."""
    protocol = run.match_result.protocol
    annotations = get_scored_annotations(run.ground_truth, run.scoring)
    sizes = run.ground_truth.images.sizes
    parameters = {
        "iouType": run.scoring.iou_type,
        "imgIds": list(range(annotations.image_count)),
        "catIds": list(range(annotations.class_count)),
        "iouThrs": protocol.thresholds,
        "maxDets": protocol.max_detections,
        "areaRng": list(protocol.area_ranges.values()),
        "areaRngLbl": list(protocol.area_ranges),
        "useCats": int(not protocol.class_agnostic),
        "kpt_oks_sigmas": run.scoring.keypoint_sigmas,
    }
    flags = {"iscrowd": annotations.crowd.tolist(), "is_ignored": annotations.ignored.tolist()}
    return {
        "parameters": parameters,
        "image_sizes": sizes.tolist(),
        "objects": _to_coco_columns(annotations, sizes) | flags,
        "predictions": _to_coco_columns(run.detections, sizes)
        | {"score": run.detections.score.tolist()},
    }


def _to_coco_columns(instances: Annotations | Detections, image_sizes: Float64Array) -> CocoFields:
    sizes = image_sizes[instances.image]
    return {
        "image_id": instances.image.tolist(),
        "category_id": instances.label.tolist(),
        "area": instances.area.tolist(),
        **instances.boxes.to_coco(sizes),
        **instances.shapes.to_coco(sizes),
    }
