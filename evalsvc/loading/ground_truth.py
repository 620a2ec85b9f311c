"""Build a `GroundTruth` from raw annotations."""

from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from evalsvc import limits
from evalsvc.engine.columns import Annotations
from evalsvc.errors import InputError, LimitError, format_count, format_examples
from evalsvc.geometry.box_formats import is_normalized
from evalsvc.geometry.frames import Frame
from evalsvc.loading.coordinates import resolve_box_format, to_image_coordinates
from evalsvc.loading.ground_truth_findings import (
    check_annotations,
    check_box_format,
    check_image_sizes,
)
from evalsvc.loading.lookup import check_class_names, check_id_types
from evalsvc.runtime.compute import IndexArray, find_true_indices
from evalsvc.schemas.options import GroundTruthOptions
from evalsvc.schemas.report import Finding
from evalsvc.structures.categorical import Categorical
from evalsvc.structures.ground_truth import GroundTruth
from evalsvc.structures.key_index import UNKNOWN, find_indices_by_id
from evalsvc.structures.raw import RawAnnotations, Split
from evalsvc.structures.tables import ClassTable, ImageInfoTable

_MIN_IMAGE_SIDE = 1e-3
_DUPLICATE_ID_CODES = {"image": "duplicate_image_ids", "category": "duplicate_category_ids"}
_UNLISTED_ID_CODES = {"image": "unlisted_image", "category": "unlisted_category"}


class _TableJoin[AnyTable: (ImageInfoTable, ClassTable)](NamedTuple):
    table: AnyTable  # sorted by id
    rows: IndexArray  # for each annotation, or UNKNOWN
    findings: list[Finding]


def load_ground_truth(raw: RawAnnotations, declared: GroundTruthOptions) -> GroundTruth:
    """Join `raw` to its image and class tables, convert its boxes and collect findings.

    `declared` has the caller's options. Raises `InputError` for invalid boxes or if no annotation
    has a listed image or class, and `LimitError` for too many classes.
    """
    images = _join_table(_build_image_table(raw), raw.image, "image")
    if raw.split is not None:
        images = _restrict_to_split(images, raw.split)
    classes = _join_table(_build_class_table(raw), raw.label, "category")
    if len(classes.table) > limits.CLASSES:
        raise LimitError(
            "too_many_classes",
            f"ground_truth has {len(classes.table):,} classes; the limit is {limits.CLASSES:,}.",
        )
    findings = [*raw.findings, *images.findings, *classes.findings]
    findings += check_class_names(classes.table, classes.rows)

    raw_coordinates = raw.boxes.coordinates
    box_format = resolve_box_format(declared.gt_box_format, raw.boxes, raw.format, "ground_truth")
    has_no_image_sizes = is_normalized(box_format) and not images.table.sizes.any()
    image = np.maximum(images.rows, 0)  # a row on an unlisted image is dropped below
    boxes = to_image_coordinates(
        raw,
        raw_coordinates,
        box_format,
        Frame(),
        image,
        images.table,
        has_no_image_sizes=has_no_image_sizes,
    )
    problem = f"has a negative size with gt_box_format={box_format}"
    raw.raise_if_any(boxes.has_negative_size, "negative_size", "box", problem)
    if declared.gt_box_format is None and not raw.boxes.encloses_corners:
        findings += check_box_format(raw_coordinates, box_format, images.table.sizes, image)

    all_false = np.zeros(len(raw), np.bool_)
    annotations = Annotations(
        boxes=boxes,
        shapes=boxes,
        image=images.rows,
        label=classes.rows,
        area=boxes.area if raw.area is None else np.where(np.isnan(raw.area), boxes.area, raw.area),
        crowd=all_false if raw.crowd is None else raw.crowd,
        ignored=all_false if raw.difficult is None else raw.difficult,
        image_count=len(images.table),
        class_count=len(classes.table),
    )
    listed_rows = find_true_indices((images.rows != UNKNOWN) & (classes.rows != UNKNOWN))
    if len(listed_rows) < len(annotations):
        annotations = annotations.take(listed_rows)
    findings += check_annotations(annotations, lambda row: raw.locate(listed_rows[row], "box"))
    if not is_normalized(box_format):
        findings += check_image_sizes(
            annotations, images.table, lambda row: raw.locate(listed_rows[row], "box")
        )
    return GroundTruth(
        annotations=annotations,
        images=images.table,
        classes=classes.table,
        unlabelled_images=raw.unlabelled_images,
        has_no_image_sizes=has_no_image_sizes,
        has_ignore_flag=(all_false if raw.ignore is None else raw.ignore)[listed_rows],
        raw_shapes=raw.shapes,
        find_shapes=raw.find_shapes,
        raw_area=raw.area,
        available_iou_types=raw.available_iou_types,
        raw_rows=listed_rows,
        native_protocol=raw.native_protocol,
        options=declared.model_copy(update={"gt_box_format": box_format, "gt_format": raw.format}),
        findings=tuple(findings),
    )


def _restrict_to_split(
    images: _TableJoin[ImageInfoTable], split: Split
) -> _TableJoin[ImageInfoTable]:
    selected_rows = [row for row, key in enumerate(images.table.ids) if key in split.images]
    new_row = np.full(len(images.table), UNKNOWN, np.int32)
    new_row[selected_rows] = np.arange(len(selected_rows))
    is_selected = images.rows != UNKNOWN
    if split.rows is not None:
        is_selected &= split.rows
    rows = np.where(is_selected, new_row[images.rows], UNKNOWN)
    return _TableJoin(images.table.take(selected_rows), rows, images.findings)


def _get_string_keys(keys: Categorical) -> list[str | None]:
    return [key if isinstance(key, str) else None for key in keys.values]


def _build_image_table(raw: RawAnnotations) -> ImageInfoTable:
    if raw.images is None:
        return ImageInfoTable.from_ids(raw.image.values, _get_string_keys(raw.image))
    sizes = raw.images.sizes
    is_usable = ((sizes >= _MIN_IMAGE_SIDE) & (sizes <= limits.COORDINATE)).all(axis=1)
    return replace(raw.images, sizes=np.where(np.reshape(is_usable, (-1, 1)), sizes, 0.0))


def _build_class_table(raw: RawAnnotations) -> ClassTable:
    if raw.classes is None:
        return ClassTable(list(raw.label.values), _get_string_keys(raw.label))
    return raw.classes


def _join_table[AnyTable: (ImageInfoTable, ClassTable)](
    table: AnyTable, keys: Categorical, entity: str
) -> _TableJoin[AnyTable]:
    """Sort a table by id, and find each annotation's row in it."""
    findings = []
    last_row = dict(zip(table.ids, range(len(table)), strict=True))
    if duplicate_count := len(table) - len(last_row):
        duplicate_ids = (key for row, key in enumerate(table.ids) if last_row[key] != row)
        message = (
            f"ground_truth repeats {format_count(duplicate_count, f'{entity} id')} "
            f"({format_examples(duplicate_ids)}). "
            f"Entries with the same id are merged into one {entity}."
        )
        findings.append(Finding(code=_DUPLICATE_ID_CODES[entity], message=message))
    # Like NumPy's, this order is numeric only if every id is a number.
    has_text = str in set(map(type, last_row))
    table = table.take([last_row[key] for key in sorted(last_row, key=str if has_text else int)])

    row_by_code = find_indices_by_id(keys.values, table.ids)
    findings += check_id_types(entity, keys.values, row_by_code, table.ids, "the annotations")
    rows = row_by_code[keys.codes]
    if dropped_count := np.count_nonzero(rows == UNKNOWN):
        unlisted = format_examples(compress(keys.values, row_by_code == UNKNOWN))
        problem = (
            f"{format_count(dropped_count, 'annotation')} with an unlisted {entity}_id ({unlisted})"
        )
        if dropped_count == len(rows):
            detail = (
                f"ground_truth has only {problem}. Its {entity} ids are "
                f"{format_examples(table.ids)}."
            )
            raise InputError(_UNLISTED_ID_CODES[entity], detail)
        message = f"Skipped {problem}, as pycocotools does."
        findings.append(Finding(code=_UNLISTED_ID_CODES[entity], message=message))
    return _TableJoin(table, rows, findings)
