"""Convert `COCO` objects, paths and model outputs to inputs of the pipeline."""

import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, compress
from operator import itemgetter
from typing import Protocol, cast

import numpy as np

from evalsvc.coco.settings import MatchParams, normalize_ids
from evalsvc.diagnosis.interpretation import Interpretation
from evalsvc.errors import InputError
from evalsvc.evaluation.pipeline import load_inputs
from evalsvc.formats.coco.results import COCO_FIELDS
from evalsvc.formats.coco.shapes import make_shape_readers
from evalsvc.formats.in_memory.batches import Record, select_images
from evalsvc.formats.in_memory.fields import SHAPE_FIELDS
from evalsvc.formats.in_memory.layouts import ImageBatch
from evalsvc.formats.in_memory.reading import read_predictions
from evalsvc.loading.class_join import join_classes
from evalsvc.loading.ground_truth import load_ground_truth
from evalsvc.loading.raw_annotations import read_annotations
from evalsvc.loading.sanitize import (
    WarningMessages,
    sanitize_coordinates,
    sanitize_predictions,
    sanitize_scores,
)
from evalsvc.runtime.compute import BoolArray, Float64Array, make_index_mask
from evalsvc.schemas.option_types import IouType
from evalsvc.schemas.options import GroundTruthOptions, Options
from evalsvc.structures.categorical import Categorical, Key
from evalsvc.structures.ground_truth import GroundTruth
from evalsvc.structures.key_index import UNKNOWN, find_indices_by_id
from evalsvc.structures.raw import (
    RawAnnotations,
    RawBoxes,
    RawPredictions,
    RawShapes,
    make_record_locator,
)
from evalsvc.structures.tables import ClassTable, IdTable, ImageInfoTable

FilePath = str | os.PathLike[str]

_RESULTS_LOCATION = "cocoDt.annotations"


class CocoLike(Protocol):
    """The part of pycocotools' `COCO` interface that evaluation uses."""

    @property
    def dataset(self) -> Record: ...

    def getImgIds(self) -> Sequence[Key]: ...

    def getCatIds(self) -> Sequence[Key]: ...


def list_ids(coco_gt: CocoLike | FilePath) -> tuple[list[Key], list[Key]]:
    """Return the sorted image ids and the sorted category ids of `coco_gt`."""
    if isinstance(coco_gt, str | os.PathLike):
        ground_truth = load_ground_truth(_read_raw_ground_truth(coco_gt), GroundTruthOptions())
        return ground_truth.images.ids, ground_truth.classes.ids
    return sorted(coco_gt.getImgIds()), sorted(coco_gt.getCatIds())


def load_coco_inputs(
    coco_gt: CocoLike | FilePath,
    coco_dt: CocoLike | FilePath | ImageBatch,
    params: MatchParams,
    warnings: WarningMessages,
) -> Interpretation:
    """Load both inputs, joining images by id and keeping duplicates, as pycocotools does.

    Predictions in memory are sanitized, which adds messages to `warnings`. Raises `InputError` for
    other invalid input.
    """
    iou_type = params.iou_type
    options = Options(iou_type=iou_type, join_images="id", duplicates="keep")
    ground_truth = _load_with_requested_ids(coco_gt, params)
    if isinstance(coco_dt, str | os.PathLike):
        return load_inputs(ground_truth, coco_dt, options)

    # Diagnosis must consider only the images that are evaluated.
    is_selected = make_id_mask(params.image_ids, ground_truth.images)
    if not is_selected.all():
        ground_truth = ground_truth.select_subset(
            ground_truth.full_subset._replace(images=is_selected)
        )
    if isinstance(coco_dt, ImageBatch):
        batch = _prepare_outputs(coco_dt, ground_truth.images, iou_type, warnings)
        return load_inputs(ground_truth, batch, options)
    records = coco_dt.dataset.get("annotations", [])
    raw, areas = _prepare_results(records, ground_truth.images, iou_type, warnings)
    return _apply_result_areas(load_inputs(ground_truth, raw, options), raw, areas)


def make_id_mask(ids: Sequence[Key], table: IdTable) -> BoolArray:
    """Return a boolean mask of the rows of `table` whose id is in `ids`."""
    return make_index_mask(find_indices_by_id(ids, table.ids), len(table))


def _read_raw_ground_truth(coco_gt: CocoLike | FilePath) -> RawAnnotations:
    return read_annotations(coco_gt, GroundTruthOptions())


def _load_with_requested_ids(coco_gt: CocoLike | FilePath, params: MatchParams) -> GroundTruth:
    """Load `coco_gt` and add the ids of `params` that it lacks, which pycocotools evaluates too."""
    raw = _read_raw_ground_truth(coco_gt)
    if raw.images is not None and (missing := _find_missing_ids(params.image_ids, raw.images)):
        images = ImageInfoTable(
            ids=[*raw.images.ids, *missing],
            names=[*raw.images.names, *[None] * len(missing)],
            sizes=np.pad(raw.images.sizes, [(0, len(missing)), (0, 0)]),
        )
        raw = replace(raw, images=images)
    if raw.classes is not None and (missing := _find_missing_ids(params.class_ids, raw.classes)):
        names = [*raw.classes.names, *[None] * len(missing)]
        raw = replace(raw, classes=ClassTable([*raw.classes.ids, *missing], names))
    return load_ground_truth(raw, GroundTruthOptions())


def _find_missing_ids(ids: Sequence[Key], table: IdTable) -> list[Key]:
    return list(dict.fromkeys(compress(ids, find_indices_by_id(ids, table.ids) == UNKNOWN)))


def _prepare_outputs(
    batch: ImageBatch, images: ImageInfoTable, iou_type: IouType, warnings: WarningMessages
) -> ImageBatch:
    """Return the sanitized outputs for `images`.

    As in torchvision's scripts, only the shape of `iou_type` is kept, and it determines the areas.
    """
    rows = find_indices_by_id(batch.ids, images.ids)
    is_known = rows != UNKNOWN
    if not is_known.all():
        batch = select_images(batch, np.flatnonzero(is_known).tolist())
    names = "labels", "scores", SHAPE_FIELDS[iou_type].name
    batch = replace(batch, columns={name: batch.columns[name] for name in names})
    return sanitize_predictions(batch, images.sizes[rows[is_known]], warnings)


def _prepare_results(
    records: Sequence[Record], images: ImageInfoTable, iou_type: IouType, warnings: WarningMessages
) -> tuple[RawPredictions, Float64Array]:
    """Return the sanitized results for `images`, and the `area` of each or NaN."""
    raw, areas = _read_result_columns(records, iou_type)
    is_selected = (find_indices_by_id(raw.image.values, images.ids) != UNKNOWN).take(
        raw.image.codes
    )
    if not is_selected.all():
        records = list(compress(records, is_selected))
        raw, areas = _read_result_columns(records, iou_type)

    scores = sanitize_scores(raw.score, warnings)
    if raw.boxes is not None:
        boxes = sanitize_coordinates(raw.boxes.coordinates, "boxes", "prediction", warnings)
        # A box that is sanitized or has a negative size is empty, whatever area `loadRes` gave it.
        areas[(boxes != raw.boxes.coordinates).any(axis=1)] = np.nan
        areas[(boxes[:, 2:] < 0).any(axis=1)] = np.nan
        raw = replace(raw, boxes=RawBoxes(boxes, "xywh"))
    return replace(raw, score=scores, shapes=_read_shapes(records, iou_type)), areas


def _read_result_columns(
    records: Sequence[Record], iou_type: IouType
) -> tuple[RawPredictions, Float64Array]:
    """Read the ids, scores, boxes and areas of the records that `loadRes` returns.

    `formats.coco.records_fast_path` does not accept the polygon that `loadRes` adds to each box,
    NumPy scalars or string ids. The JSON reader is slower and cannot represent NaN.
    """
    has_boxes = iou_type == "bbox" or all("bbox" in record for record in records)
    try:
        raw = RawPredictions(
            format="coco",
            image=_read_ids(records, "image_id"),
            label=_read_ids(records, "category_id"),
            locate=make_record_locator(_RESULTS_LOCATION, COCO_FIELDS),
            boxes=_read_boxes(records) if has_boxes else None,
            score=np.fromiter(map(itemgetter("score"), records), np.float64, len(records)),
        )
        areas = [record.get("area", np.nan) for record in records]
        return raw, np.fromiter(areas, np.float64, len(records))
    except KeyError as error:
        field = error.args[0]
        row = next(row for row, record in enumerate(records) if field not in record)
        detail = (
            f"{_RESULTS_LOCATION}[{row}].{field} is missing. Create cocoDt with "
            "cocoGt.loadRes(results), and pass it as the second argument."
        )
        raise InputError("invalid_record", detail) from None
    except (TypeError, ValueError) as error:
        raise InputError("invalid_record", f"Invalid {_RESULTS_LOCATION}: {error}") from None


def _read_ids(records: Sequence[Record], field: str) -> Categorical:
    keys = Categorical.from_values(list(map(itemgetter(field), records)))
    return keys.rename_values(normalize_ids(keys.values))


def _read_boxes(records: Sequence[Record]) -> RawBoxes:
    boxes = list(map(itemgetter("bbox"), records))
    if set(map(len, boxes)) - {4}:
        row = next(row for row, box in enumerate(boxes) if len(box) != 4)
        raise ValueError(
            f"the bbox of record {row} has {len(boxes[row])} values; expected [x, y, w, h]."
        )
    coordinates = np.fromiter(chain.from_iterable(boxes), np.float64, 4 * len(boxes))
    return RawBoxes(coordinates.reshape(-1, 4), "xywh")


def _read_shapes(records: Sequence[Record], iou_type: IouType) -> dict[IouType, RawShapes]:
    if iou_type == "bbox":
        return {}
    field = SHAPE_FIELDS[iou_type].coco_name
    content = read_predictions([{field: record.get(field)} for record in records])
    return {
        iou_type: make_shape_readers(cast(bytes, content), _RESULTS_LOCATION, decoded={})[iou_type]
    }


def _apply_result_areas(
    interpretation: Interpretation, raw: RawPredictions, areas: Float64Array
) -> Interpretation:
    """Use the `areas` from `loadRes`, which may be those of the boxes, masks or keypoints."""
    labels = join_classes(raw, interpretation.ground_truth.joinable_classes, "identity")
    loaded_areas = areas[(labels != UNKNOWN).take(raw.label.codes)]
    detections = interpretation.predictions.detections
    area = np.where(np.isnan(loaded_areas), detections.area, loaded_areas)
    predictions = replace(interpretation.predictions, detections=replace(detections, area=area))
    return replace(interpretation, predictions=predictions)
