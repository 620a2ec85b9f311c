"""Read YOLO tensors as raw predictions, once for each layout that matches all images."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import get_args

import numpy as np

from evalsvc import limits
from evalsvc.errors import InputError, LimitError
from evalsvc.formats.yolo_tensors.layouts import (
    HEAD_LAYOUTS,
    CandidateBoxes,
    are_heads,
    concatenate_candidates,
    count_classes,
    decode_slots,
    extract_export_candidates,
    extract_head_candidates,
    to_export_rows,
)
from evalsvc.formats.yolo_tensors.npz import Tensor, iter_image_tensors
from evalsvc.io.source import Source
from evalsvc.schemas.option_types import YoloLayout
from evalsvc.schemas.options import PredictionOptions
from evalsvc.structures.categorical import Categorical, Key
from evalsvc.structures.raw import (
    RawBoxes,
    RawPredictions,
    are_valid_coordinates,
    make_grouped_locator,
)
from evalsvc.structures.yolo_heads import DecodedHead, RawHeads

_MIN_SCORE = 0.001
_NMS_IOU = 0.7
_MAX_NORMALIZED_COORDINATE = 2  # a normalized box may extend beyond the image


def read_tensors(source: Source, options: PredictionOptions) -> list[RawPredictions]:
    """Return the predictions in `source` under each matching layout, the most likely first.

    Raises `InputError` if no layout matches, and `LimitError` if there are too many candidates.
    """
    layouts = [options.yolo_layout] if options.yolo_layout else get_args(YoloLayout)
    parts: dict[YoloLayout, list[CandidateBoxes]] = {layout: [] for layout in layouts}
    totals: Counter[YoloLayout] = Counter()
    ids = []
    class_counts: dict[YoloLayout, int | None] = {}
    max_coordinates = dict.fromkeys(layouts, 0.0)  # of all rows, so that no score affects it
    for image, tensors in iter_image_tensors(source):
        location = f"{source.role} for image {image}"
        if any(each.dtype.kind != "f" or np.isnan(each).any() for each in tensors):
            raise InputError(
                "not_finite",
                f"{location} has a non-float dtype or a NaN. Expected float arrays without NaN.",
            )
        ids.append(image)
        for layout in list(parts):
            if (candidates := _extract_candidates(tensors, layout, options, location)) is None:
                del parts[layout]
                continue
            parts[layout].append(candidates)
            totals[layout] += len(candidates.score)
            class_counts[layout] = count_classes(tensors[0], layout)
            if layout not in HEAD_LAYOUTS:
                maximum = to_export_rows(tensors[0], layout)[:, :4].max(initial=0)
                max_coordinates[layout] = max(max_coordinates[layout], float(maximum))
        if not parts:
            raise _make_layout_error(location, tensors, options.yolo_layout)
        if any(totals[layout] > limits.TABLE_ROWS for layout in parts):
            detail = (
                f"{source.role} has more than {limits.TABLE_ROWS:,} candidate boxes with a "
                "score of at least min_score. Increase min_score."
            )
            raise LimitError("too_many_rows", detail)

    interpretations = []
    for layout, per_image in parts.items():
        is_normalized = 0 < max_coordinates[layout] <= _MAX_NORMALIZED_COORDINATE
        raw = _to_raw_predictions(source, ids, layout, per_image, is_normalized=is_normalized)
        raw = replace(raw, class_count=class_counts.get(layout))
        if layout in HEAD_LAYOUTS:
            decode = partial(_iter_slots, source, layout, options)
            raw = replace(raw, heads=RawHeads(ids, raw.class_count or 0, decode))
        interpretations.append(raw)
    valid = list(filter(_has_valid_boxes, interpretations)) or interpretations[:1]
    return sorted(valid, key=_rank_layout)


def _has_valid_boxes(raw: RawPredictions) -> bool:
    """Rule out v5's size logits, which may overflow as v3's, and cxcywh that is read as xyxy."""
    if raw.boxes is None or not are_valid_coordinates(coordinates := raw.boxes.coordinates):
        return False
    if raw.default_options["yolo_layout"] != "end_to_end":
        return True
    inverted_count = np.count_nonzero((coordinates[:, 2:] < coordinates[:, :2]).any(axis=1))
    return bool(inverted_count <= len(coordinates) / 2)


def _rank_layout(raw: RawPredictions) -> int:
    """Return a sort key that prefers class ids, then the fewest class scores."""
    # Normalized rows are RT-DETR's, although v5's would have one class fewer.
    is_rt_detr = raw.default_options["yolo_layout"] == "rt_detr"
    bonus = 2 if is_rt_detr and "nms_iou" not in raw.default_options else 0
    return -2 if raw.class_count is None else raw.class_count - bonus


def _iter_slots(
    source: Source, layout: YoloLayout, options: PredictionOptions
) -> Iterator[list[DecodedHead]]:
    for _, tensors in iter_image_tensors(source):
        yield decode_slots(tensors, layout, options, source.role)


def _extract_candidates(
    tensors: list[Tensor], layout: YoloLayout, options: PredictionOptions, location: str
) -> CandidateBoxes | None:
    min_score = _MIN_SCORE if options.min_score is None else options.min_score
    if layout in HEAD_LAYOUTS:
        return (
            extract_head_candidates(tensors, layout, min_score, options, location)
            if are_heads(tensors)
            else None
        )
    if len(tensors) == 1 and tensors[0].ndim == 2:
        return extract_export_candidates(tensors[0], layout, min_score)
    return None


def _make_layout_error(
    location: str, tensors: list[Tensor], declared_layout: YoloLayout | None
) -> InputError:
    problem = (
        f"do not match yolo_layout={declared_layout}"
        if declared_layout
        else "match no yolo_layout common to all images"
    )
    return InputError(
        "invalid_record",
        f"{location} has arrays of shapes {[each.shape for each in tensors]}, which {problem}. "
        "Expected heads of shape (S, S, A, 5 + C) or (A, S, S, 5 + C), or one array of shape "
        "(4 + C, N), (N, 4 + C), (N, 5 + C) or (N, 6) with class scores in [0, 1].",
    )


def _to_raw_predictions(
    source: Source,
    ids: list[Key],
    layout: YoloLayout,
    parts: list[CandidateBoxes],
    *,
    is_normalized: bool,
) -> RawPredictions:
    counts = [len(part.score) for part in parts]
    candidates = concatenate_candidates(parts)
    defaults: dict[str, float | str] = {"yolo_layout": layout, "min_score": _MIN_SCORE}
    if layout == "end_to_end":
        boxes = RawBoxes(candidates.boxes, "xyxy_normalized" if is_normalized else "xyxy")
    else:
        boxes = RawBoxes(candidates.boxes, "cxcywh_normalized" if is_normalized else "cxcywh")
    # RT-DETR needs no NMS, but the same rows in pixels are a v8 export, transposed.
    is_final = layout == "end_to_end" or (layout == "rt_detr" and is_normalized)
    if not is_final:
        defaults["nms_iou"] = _NMS_IOU
    return RawPredictions(
        format="npz",
        image=Categorical.from_runs(ids, counts),
        label=Categorical.from_values(candidates.label),
        locate=make_grouped_locator(
            counts, lambda index, _, part: f"{source.role} for image {ids[index]}: the {part}"
        ),
        boxes=boxes,
        score=candidates.score,
        default_options=defaults,
    )
