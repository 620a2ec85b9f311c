"""Reader for COCO documents, which contain `images`, `categories` and `annotations`."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NoReturn

import msgspec
import numpy as np
from numpy.typing import NDArray

from evalsvc.errors import InputError, format_count, format_examples
from evalsvc.formats.coco import crowdpose, cvat
from evalsvc.formats.coco import results as coco_results
from evalsvc.formats.coco.citypersons import detect_citypersons_protocol
from evalsvc.formats.coco.lvis import detect_lvis_protocol
from evalsvc.formats.coco.oriented import OrientedField, attach_fallback_corners, read_box_columns
from evalsvc.formats.coco.results import COCO_FIELDS
from evalsvc.formats.coco.shapes import make_shape_readers
from evalsvc.formats.json.records import (
    Box,
    Columns,
    decode_json,
    peek_first_record,
    read_records,
    translate_decode_errors,
)
from evalsvc.io.row_splits import group_images_by_split
from evalsvc.io.source import Content, Source
from evalsvc.runtime.compute import BoolArray
from evalsvc.runtime.encoding import decode_text
from evalsvc.schemas.options import GroundTruthOptions
from evalsvc.schemas.report import Finding
from evalsvc.structures.categorical import Categorical, Key, make_id_column
from evalsvc.structures.raw import (
    RawAnnotations,
    RawBoxes,
    RawPredictions,
    Split,
    make_record_locator,
)
from evalsvc.structures.tables import ClassTable, ImageInfoTable
from evalsvc.structures.validation import raise_if_any

# Exporters write a flag as 0, false or "0".
FlagValue = bool | float | str | None
_FLAG_BY_STRING = {"": 0, "0": 0, "false": 0, "1": 1, "true": 1}


class CocoImage(msgspec.Struct, gc=False):
    """An entry of `images`."""

    id: Key
    file_name: str | None = None
    width: float | None = None
    height: float | None = None


class CocoImageSplit(msgspec.Struct, gc=False):
    """The optional split fields of an entry of `images`."""

    split: object = None
    subset: object = None


class CocoCategory(msgspec.Struct, gc=False):
    """An entry of `categories`."""

    id: Key
    name: Key | None = None


class CocoAnnotationBase(msgspec.Struct, gc=False):
    """An annotation without geometry fields, which the decoder skips without allocating."""

    image_id: Key
    category_id: Key
    id: Any = None
    area: float | None = None
    iscrowd: FlagValue = None
    ignore: FlagValue = None


class CocoAnnotation(CocoAnnotationBase, gc=False, kw_only=True):
    """An annotation with an axis-aligned `bbox` in xywh format."""

    bbox: Box


class CocoDocument(msgspec.Struct):
    """The three top-level arrays, not yet decoded."""

    images: msgspec.Raw
    categories: msgspec.Raw
    annotations: msgspec.Raw


def read_predictions(content: Content, role: str) -> RawPredictions:
    """Read the scored annotations of the COCO document in `content`.

    `role` names the input in error messages. Raises InputError if the document is invalid or its
    first annotation has no `score`.
    """
    document = _decode_document(content, role)
    annotations = memoryview(document.annotations)
    sample_record = peek_first_record(annotations)
    if sample_record and "score" not in sample_record:
        raise InputError(
            "swapped_files",
            f"{role}.annotations[0].score is missing, so this looks like ground truth. "
            "Are the two files swapped?",
        )
    raw = coco_results.read_results(annotations, f"{role}.annotations")
    return replace(
        raw,
        images=_read_images(document, role),
        classes=_read_classes(document, role),
        has_local_ids=True,
    )


def read_ground_truth(source: Source, options: GroundTruthOptions) -> RawAnnotations:
    """Read the COCO document in `source` as ground truth. Raises InputError if it is invalid."""
    if source.first_character == b"[":
        _reject_array(peek_first_record(source.text))
    document = _decode_document(source.text, source.role)
    root = f"{source.role}.annotations"
    annotations = memoryview(document.annotations)
    sample_record = peek_first_record(annotations)
    oriented = OrientedField.from_record(sample_record)
    record_type = (
        oriented.make_record_type(CocoAnnotationBase, sample_record) if oriented else CocoAnnotation
    )
    oriented, columns = read_box_columns(
        annotations, record_type, root, oriented, CocoAnnotationBase
    )
    images = _read_images(document, source.role)
    ignore = _parse_flags(columns, "ignore", root)
    raw = RawAnnotations(
        format="coco",
        image=Categorical.from_values(columns["image_id"]),
        label=Categorical.from_values(columns["category_id"]),
        locate=make_record_locator(root, COCO_FIELDS),
        boxes=oriented.get_boxes(columns) if oriented else RawBoxes(columns["bbox"], "xywh"),
        shapes=make_shape_readers(annotations, root, decoded={}),
        absent_iou_types=coco_results.find_absent_iou_types(peek_first_record(annotations)),
        area=columns["area"],
        crowd=_parse_flags(columns, "iscrowd", root),
        ignore=ignore,
        images=images,
        classes=_read_classes(document, source.role),
        native_protocol=detect_lvis_protocol(images)
        or detect_citypersons_protocol(annotations, ignore),
        splits=_read_splits(images),
        findings=(*_check_annotation_ids(columns["id"]), *_check_defaulted_fields(columns)),
    )
    if oriented:
        raw = oriented.attach_geometry(raw, columns)
    else:
        raw = attach_fallback_corners(raw, sample_record, annotations, root)
    raw = crowdpose.apply_keypoint_defaults(raw)
    return cvat.apply_cvat_conventions(raw, annotations, root, options)


def _reject_array(sample_record: dict[str, Any]) -> NoReturn:
    if sample_record and sample_record.keys().isdisjoint({"score", "scores", "objects"}):
        detail = "ground_truth is a JSON array. Expected a COCO document or a table of boxes."
        raise InputError("unknown_format", detail)
    raise InputError(
        "swapped_files",
        "ground_truth is a JSON array, like predictions, but a COCO document is expected. "
        "Are the two files swapped?",
    )


def _decode_document(content: Content, role: str) -> CocoDocument:
    with translate_decode_errors(role, content):
        return decode_json(content, CocoDocument)


def _read_images(document: CocoDocument, root: str) -> ImageInfoTable:
    images = read_records(memoryview(document.images), CocoImage, f"{root}.images")
    widths = np.array([image.width or 0 for image in images], np.float64)
    heights = np.array([image.height or 0 for image in images], np.float64)
    return ImageInfoTable(
        ids=[image.id for image in images],
        names=[image.file_name for image in images],
        sizes=np.column_stack([widths, heights]),
        records=decode_text(memoryview(document.images)).encode(),
    )


def _read_splits(images: ImageInfoTable) -> dict[str, Split]:
    if b'"split"' not in images.records and b'"subset"' not in images.records:
        return {}
    records = decode_json(images.records, list[CocoImageSplit])
    return group_images_by_split(images.ids, (record.split or record.subset for record in records))


def _read_classes(document: CocoDocument, root: str) -> ClassTable:
    categories = read_records(memoryview(document.categories), CocoCategory, f"{root}.categories")
    return ClassTable(
        ids=[category.id for category in categories],
        names=[None if category.name is None else str(category.name) for category in categories],
        records=bytes(document.categories),
    )


def _parse_flags(columns: Columns, field: str, root: str) -> BoolArray:
    values = columns[field]
    if values.dtype == object:
        values = np.array(
            [
                _FLAG_BY_STRING.get(value.strip().lower(), math.inf)
                if isinstance(value, str)
                else value
                for value in values
            ],
            np.float64,
        )
    raise_if_any(
        np.isinf(values), "invalid_record", lambda row: f"{root}[{row}].{field} must be 0 or 1"
    )
    return np.abs(values) > 0


def _check_annotation_ids(ids: NDArray[Any]) -> Iterator[Finding]:
    """Yield findings for annotation `ids` that are harmless here but affect pycocotools."""
    numbers = ids
    if ids.dtype == object:
        matches = (
            re.fullmatch(r"(-?\d{1,30})(\.0)?", str(value)) for value in ids if value is not None
        )
        numbers = make_id_column([int(number[1]) for number in matches if number])
    if invalid_count := len(ids) - len(numbers):
        yield Finding(
            code="annotation_id_missing",
            message=(
                f"id is missing or not a number on {format_count(invalid_count, 'annotation')} in "
                "ground_truth. The metrics are unaffected, but pycocotools requires integer ids."
            ),
        )
    if (numbers == 0).any():
        yield Finding(
            code="annotation_id_zero",
            message="ground_truth has annotation id 0, which is evaluated normally. pycocotools "
            "counts a match with it as a false positive and reports a lower value. Start the ids "
            "at 1 to get the same result from both.",
        )
    numbers = np.sort(numbers, kind="stable")  # linear time on sorted ids
    if repeated := dict.fromkeys(numbers[1:][numbers[1:] == numbers[:-1]].tolist()):
        yield Finding(
            code="duplicate_annotation_ids",
            message=f"ground_truth repeats {format_count(len(repeated), 'annotation id')} "
            f"({format_examples(repeated)}). All records are evaluated, but pycocotools replaces "
            "each with the last record that has its id. Make the ids unique.",
        )


def _check_defaulted_fields(columns: Columns) -> Iterator[Finding]:
    if missing_count := np.isnan(columns["area"]).sum():
        yield Finding(
            code="area_missing",
            message=f"{format_count(missing_count, 'area')} derived from boxes, as width * height, "
            "because area is missing in ground_truth. pycocotools requires it on each annotation.",
        )
    if columns["iscrowd"].dtype == object:
        yield Finding(
            code="iscrowd_text",
            message='iscrowd is a string in ground_truth. "0" is parsed as 0, but pycocotools '
            "ignores those annotations. Write iscrowd as the integer 0 or 1.",
        )
    elif missing_count := np.isnan(columns["iscrowd"]).sum():
        yield Finding(
            code="iscrowd_missing",
            message=f"iscrowd is missing on {format_count(missing_count, 'annotation')}, and "
            "defaults to 0. pycocotools requires iscrowd on each annotation.",
        )
