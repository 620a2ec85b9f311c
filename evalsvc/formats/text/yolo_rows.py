"""YOLO rows that contain more than a box.

A row has a class, a shape (a box, a polygon, or a box with keypoints), and trailing columns:
none in ground truth, the score in predictions, and the score and a track id from a tracker.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from evalsvc.errors import InputError
from evalsvc.formats.normalization import are_normalized, is_fraction
from evalsvc.formats.text.files import (
    SWAPPED_INPUTS_ADVICE,
    FileRows,
    is_all_integers,
    is_integer_valued,
)
from evalsvc.formats.text.yolo_polygons import OrientedRows, PolygonRows
from evalsvc.formats.text.yolo_poses import PoseRows, find_skeleton
from evalsvc.runtime.compute import Int64Array
from evalsvc.schemas.option_types import IouType
from evalsvc.schemas.options import GroundTruthOptions, PredictionOptions
from evalsvc.schemas.report import Finding
from evalsvc.structures.raw import RawAnnotations, RawBoxes, RawPredictions, RawRecords, RawShapes

MISSING_SCORES_ADVICE = (
    f"{SWAPPED_INPUTS_ADVICE} Ultralytics writes scores only with save_conf=True."
)
_TRACK_ID_MESSAGE = "has integers above 1, which look like track ids rather than scores"


class _ParsedShapes(NamedTuple):
    width: Int64Array  # count of shape coordinates in each row
    boxes: RawBoxes
    by_iou_type: dict[IouType, RawShapes]


def read_ground_truth(
    rows: FileRows, annotations: RawRecords, options: GroundTruthOptions
) -> RawAnnotations:
    """Return `annotations` with the shapes in `rows`. Raise `InputError` for trailing columns."""
    shapes = _read_shapes(rows, options.gt_format)
    has_trailing_columns = rows.width != shapes.width
    advice = SWAPPED_INPUTS_ADVICE if has_trailing_columns.all() else ""
    rows.reject_rows(
        has_trailing_columns, "a class with a box, a polygon, or a box and keypoints", advice
    )
    annotations = replace(
        annotations, format=options.gt_format or "yolo", shapes=shapes.by_iou_type
    )
    return RawAnnotations(**vars(annotations), boxes=shapes.boxes)


def read_predictions(
    rows: FileRows, annotations: RawRecords, options: PredictionOptions
) -> RawPredictions:
    """Return `annotations` with the shapes and scores in `rows`, or raise `InputError`."""
    if options.format == "text":
        rows.reject_rows(rows.width != 5, "a class, a score and 4 box numbers")
    shapes = _read_shapes(rows, options.format)
    trailing_count = rows.width - shapes.width
    rows.reject_rows(trailing_count == 0, "a class and a shape with a score", MISSING_SCORES_ADVICE)
    score = rows.get_column(shapes.width)
    is_valid = (trailing_count <= 2) & is_fraction(score)
    advice = "An Ultralytics tracker writes scores only with save_conf=True."
    rows.reject_rows(~is_valid, "a class and a shape with a score between 0 and 1", advice)
    annotations = replace(annotations, format=options.format or "yolo", shapes=shapes.by_iou_type)
    return RawPredictions(**vars(annotations), boxes=shapes.boxes, score=score)


def reject_track_ids(raw: RawPredictions) -> None:
    """Raise `InputError` if the scores of `raw` look like track ids."""
    if _has_track_ids_for_scores(raw):
        raise InputError(
            "track_ids_as_scores",
            f"The last column of predictions {_TRACK_ID_MESSAGE}. Save the predictions with "
            "save_conf=True. If they are scores, set format=yolo.",
        )


def add_track_id_finding(raw: RawPredictions) -> RawPredictions:
    """Return `raw` with a finding if its declared score column looks like track ids."""
    if not _has_track_ids_for_scores(raw):
        return raw
    message = (
        f"The last column of predictions {_TRACK_ID_MESSAGE}. If they are track ids, AP is "
        "invalid: save the predictions with save_conf=True."
    )
    finding = Finding(code="track_ids_as_scores", message=message)
    return replace(raw, findings=(*raw.findings, finding))


def _has_track_ids_for_scores(raw: RawPredictions) -> bool:
    if raw.boxes is None or raw.score.max(initial=0) <= 1 or not is_all_integers(raw.score):
        return False
    if raw.score.max() > 100:
        return True
    # Two boxes of one image may have the same percent score, but never the same track id.
    distinct = np.unique(
        np.column_stack([raw.image.codes, raw.score, raw.boxes.coordinates]), axis=0
    )
    return len(np.unique(distinct[:, :2], axis=0)) == len(distinct)


def _read_shapes(rows: FileRows, declared_format: str | None) -> _ParsedShapes:
    rows.reject_rows(rows.width < 4, "a class and at least 4 box numbers")
    if declared_format == "text":
        rows.reject_rows(rows.width != 4, "a class and 4 box numbers")
    width = rows.width - _count_trailing_columns(rows)
    boxes = rows.get_columns(0, 4)
    if (width == 4).all():
        is_normalized = declared_format is not None or are_normalized(boxes, "majority")
        return _ParsedShapes(
            width, RawBoxes(boxes, "cxcywh_normalized" if is_normalized else None), {}
        )

    if not are_normalized(boxes, "majority"):
        rows.reject_rows(
            width > 4, "a box", "YOLO polygon and keypoint coordinates must be between 0 and 1."
        )
    if skeleton := find_skeleton(rows, width, declared_format):
        is_pose = rows.width >= skeleton.row_width
        rows.reject_rows(~is_pose & (width > 4), f"a class, a box and {skeleton}")
        return _ParsedShapes(
            width=np.where(is_pose, skeleton.row_width, 4),
            boxes=RawBoxes(boxes, "cxcywh_normalized"),
            by_iou_type={"keypoints": PoseRows(rows, skeleton)},
        )

    polygons = PolygonRows(rows, width)
    bounds = RawBoxes(polygons.compute_bounds(), "cxcywh_normalized", encloses_corners=True)
    return _ParsedShapes(width, bounds, {"segm": polygons, "obb": OrientedRows(polygons)})


def _count_trailing_columns(rows: FileRows) -> Int64Array:
    """Return each row's count of trailing columns, assuming that its shape is (x, y) pairs."""
    trailing_count = rows.width % 2
    if rows.source.role == "ground_truth":
        return trailing_count
    last = rows.get_column(rows.width - 1)
    is_tracked = (trailing_count == 0) & (rows.width > 4) & (last >= 0) & is_integer_valued(last)
    return np.where(is_tracked, 2, trailing_count)
