"""Reader for Label Studio's JSON and JSON-MIN exports. Coordinates are in percent of the image."""

import re
from collections import Counter
from dataclasses import replace
from itertools import compress
from typing import Annotated, Any
from urllib.parse import unquote

import msgspec
import numpy as np

from evalsvc.errors import InputError, format_count
from evalsvc.formats.json.records import (
    decode_json,
    peek_first_record,
    read_records,
    translate_decode_errors,
)
from evalsvc.formats.labeling_tools.brushes import decode_brush_mask
from evalsvc.formats.labeling_tools.builder import AnnotationBuilder
from evalsvc.formats.labeling_tools.shapes import AnnotationGeometry
from evalsvc.geometry.rotation import compute_box_corners, rotate_points
from evalsvc.io.image_paths import IMAGE_SUFFIXES
from evalsvc.io.source import Source
from evalsvc.schemas.report import Finding
from evalsvc.structures.categorical import Key
from evalsvc.structures.raw import RawAnnotations
from evalsvc.structures.tables import UNNAMED_CLASS

JsonObject = dict[str, Any]
_Byte = Annotated[int, msgspec.Meta(ge=0, le=255)]

# Region types, keyed by the field that contains their geometry.
_UNSUPPORTED_REGIONS = {"imageDataURL": "bitmask", "vertices": "vector", "sequence": "video track"}
_REGION_FIELDS = {"x", "points", "rle", *_UNSUPPORTED_REGIONS}
_GEOMETRY_FIELDS = (
    *sorted(_REGION_FIELDS),
    "y",
    "width",
    "height",
    "radiusX",
    "radiusY",
    "rotation",
)
# The routes that serve a path given in the query, and the directory and hash of an uploaded file.
_ROUTE_PREFIX = re.compile(r"^.*/(local-files/?\?d|uploaded/?\?filepath)=")
_UPLOAD_PREFIX = re.compile(r"^(.*(/|%2F))?upload(/|%2F)\d+(/|%2F)[0-9a-f]{8}-")
# The message of each finding, with a placeholder for the number of tasks that it applies to.
_TASK_FINDINGS = (
    Finding(
        code="several_annotations",
        message="ground_truth has multiple annotations on {}. The last is evaluated, unless "
        "another is marked as ground truth in Label Studio.",
    ),
    Finding(
        code="unlabelled_tasks",
        message="ground_truth has no annotation, or only cancelled ones, on {}. Those images are "
        "not evaluated. Submit an empty annotation for each image that has no objects.",
    ),
    Finding(
        code="unlabelled_regions",
        message="ground_truth has regions without a label on {}. They form the class "
        f'"{UNNAMED_CLASS}". Label them if they belong to another class.',
    ),
    Finding(
        code="several_labels",
        message="ground_truth has regions with multiple labels on {}. Each is one object, whose "
        "class is the first label of its last labelled result.",
    ),
    Finding(
        code="several_images",
        message="ground_truth has regions of multiple images on {}. All are evaluated on the "
        "task's first image. Create one task for each image.",
    ),
)


class LabelStudioResult(msgspec.Struct):
    """An entry of an annotation's `result`: a region or one of its attributes."""

    value: JsonObject = {}
    id: Key | None = None
    original_width: float | None = None
    original_height: float | None = None
    to_name: str | None = None  # the image tag
    item_index: int | None = None  # the index in that tag's list of images

    @property
    def labels(self) -> list[str]:
        """The values of fields such as `rectanglelabels`."""
        lists = (names for field, names in self.value.items() if field.endswith("labels"))
        return [str(name) for names in lists if isinstance(names, list) for name in names]


class LabelStudioAnnotation(msgspec.Struct):
    """One submission for a task."""

    result: list[LabelStudioResult] = []
    was_cancelled: bool = False
    skipped: bool = False  # an earlier name of `was_cancelled`
    ground_truth: bool = False


class LabelStudioTask(msgspec.Struct):
    """An image and its submitted annotations."""

    data: JsonObject
    annotations: list[LabelStudioAnnotation] = []
    completions: list[LabelStudioAnnotation] = []  # their name before version 1.0


class LabelStudioValue(msgspec.Struct, rename="camel"):
    """The geometry fields of a result's `value`."""

    x: float = 0
    y: float = 0
    width: float | None = None
    height: float | None = None
    radius_x: float | None = None
    radius_y: float | None = None
    rotation: float = 0
    points: list[tuple[float, float]] = []
    rle: list[_Byte] | None = None


_Region = list[LabelStudioResult]  # a shape, its labels and its attributes may be separate results


def is_label_studio(source: Source) -> bool:
    """Return whether the first record of `source` is a Label Studio task or JSON-MIN row."""
    fields = peek_first_record(source.text)
    if "data" in fields:
        has_annotations = re.search(rb'"(annotations|completions)"\s*:', source.text)
        return isinstance(fields["data"], dict) and bool(has_annotations)
    return (
        "annotation_id" in fields
        or "annotator" in fields
        or bool(_extract_json_min_results(fields))
    )


def read_label_studio(source: Source) -> RawAnnotations:
    """Read one annotation per task of `source`: the last marked `ground_truth`, else the last.

    Tasks without annotations are marked as unlabeled. Raises InputError for an invalid or
    unsupported region.
    """
    is_json_min = "data" not in peek_first_record(source.text)
    tasks = (
        _read_json_min_tasks(source)
        if is_json_min
        else read_records(source.text, LabelStudioTask, source.role)
    )
    builder = AnnotationBuilder()
    task_counts: Counter[str] = Counter()  # by finding code
    is_unlabelled = []
    for index, task in enumerate(tasks):
        completed = [
            annotation
            for annotation in task.annotations or task.completions
            if not annotation.was_cancelled and not annotation.skipped
        ]
        preferred = [annotation for annotation in completed if annotation.ground_truth] or completed
        regions = _group_regions(preferred[-1].result if preferred else [], builder)
        _add_task(builder, task.data, regions, f"{source.role} task {index}")
        task_counts.update(_check_task(len(completed), regions))
        is_unlabelled.append(not completed)
    if len(builder.classes) == 1:  # a project without labels has one class
        del task_counts["unlabelled_regions"]
    findings = [
        Finding(code=each.code, message=each.message.format(format_count(count, "task")))
        for each in _TASK_FINDINGS
        if (count := task_counts[each.code])
    ]
    raw = builder.build_annotations("label_studio", findings)
    return replace(raw, unlabelled_images=frozenset(compress(raw.image.values, is_unlabelled)))


def _check_task(annotation_count: int, regions: list[_Region]) -> list[str]:
    """Return the codes of the `_TASK_FINDINGS` that apply to a task."""
    label_counts = [len({name for each in region for name in each.labels}) for region in regions]
    images = {(region[0].to_name, region[0].item_index) for region in regions}
    applies = {
        "several_annotations": annotation_count > 1,
        "unlabelled_tasks": annotation_count == 0,
        "unlabelled_regions": 0 in label_counts,
        "several_labels": max(label_counts, default=0) > 1,
        "several_images": len(images) > 1,
    }
    return list(compress(applies, applies.values()))


def _extract_json_min_results(row: JsonObject) -> list[JsonObject]:
    """Return the results of a JSON-MIN `row`, which has a list for each control and no region ids.

    Results of different controls that repeat a geometry are one region, and get the same id.
    """
    results = []
    for values in (value for value in row.values() if isinstance(value, list)):
        occurrences: Counter[str] = Counter()
        for value in filter(_is_json_min_result, values):
            geometry = repr([value.get(field) or 0 for field in _GEOMETRY_FIELDS])
            occurrences[geometry] += 1
            results.append({"id": f"{geometry} {occurrences[geometry]}", **value, "value": value})
    return results


def _is_json_min_result(value: object) -> bool:
    """Tell a result from an item of a list in the task's data."""
    if not isinstance(value, dict):
        return False
    has_label = any(field.endswith("labels") for field in value)
    return "original_width" in value or (has_label and not _REGION_FIELDS.isdisjoint(value))


def _read_json_min_tasks(source: Source) -> list[LabelStudioTask]:
    """Group JSON-MIN rows by task. Each row is one annotation, merged with its task's data."""
    rows_by_task: dict[str, list[JsonObject]] = {}
    with translate_decode_errors(source.role, source.text):
        for index, row in enumerate(decode_json(source.text, list[JsonObject])):
            rows_by_task.setdefault(str(row.get("id", index)), []).append(row)
        return list(map(_merge_json_min_rows, rows_by_task.values()))


def _merge_json_min_rows(rows: list[JsonObject]) -> LabelStudioTask:
    task = LabelStudioTask(rows[0])
    rows = rows[::-1]  # they are exported newest first, but may have been reordered since
    if all(isinstance(row.get("annotation_id"), int) for row in rows):
        rows.sort(key=lambda row: row["annotation_id"])
    for row in rows:
        results = _extract_json_min_results(row)
        if results or row.get("annotation_id", 1) not in (None, ""):
            annotation = msgspec.convert({"result": results}, LabelStudioAnnotation, strict=False)
            task.annotations.append(annotation)
    return task


def _add_task(
    builder: AnnotationBuilder, data: JsonObject, regions: list[_Region], task_location: str
) -> None:
    # The last labelled result of each region, or else its first.
    results = [
        next((each for each in region[::-1] if each.labels), region[0]) for region in regions
    ]
    first = results[0] if results else LabelStudioResult()
    size = [first.original_width or 0, first.original_height or 0]
    builder.add_image(_get_file_name(data, task_location), size)
    for index, result in enumerate(results):
        location = f"{task_location} region {index}"
        if unsupported := [
            region_type
            for field, region_type in _UNSUPPORTED_REGIONS.items()
            if field in result.value
        ]:
            detail = f"{location} is a {unsupported[0]}, which is not supported. Export as COCO."
            raise InputError("invalid_record", detail)
        if not result.original_width or not result.original_height:
            raise InputError(
                "invalid_record", f"{location} has no original_width or original_height."
            )
        with translate_decode_errors(f"{location} value", b""):
            value = msgspec.convert(result.value, LabelStudioValue, strict=False)
        try:
            geometry = _parse_geometry(value, result.original_width, result.original_height)
        except ValueError as error:
            raise InputError("invalid_mask", f"{location} has a corrupt mask: {error}.") from None
        if geometry:
            label = next(iter(result.labels), "") or UNNAMED_CLASS
            builder.add_annotation(label.strip(), geometry, location)
        else:
            builder.skipped_counts["empty brush mask" if value.rle else "keypoint"] += 1


def _group_regions(results: list[LabelStudioResult], builder: AnnotationBuilder) -> list[_Region]:
    """Group `results` by id, and count those that belong to no region in `builder`."""
    regions: dict[Key | tuple[int], _Region] = {}
    for index, result in enumerate(results):
        if not _REGION_FIELDS.isdisjoint(result.value):
            regions.setdefault(result.id or (index,), []).append(result)
        elif result.id not in regions:
            builder.skipped_counts["result without geometry"] += 1
    return list(regions.values())


def _parse_geometry(
    shape: LabelStudioValue, width: float, height: float
) -> AnnotationGeometry | None:
    """Convert `shape` to pixels. Returns None for a keypoint or an empty brush mask."""
    if shape.rle is not None:
        bitmap = decode_brush_mask(bytes(shape.rle), width, height)
        return AnnotationGeometry.from_bitmap(bitmap) if bitmap else None
    size = np.array([width, height])
    anchor = size * [shape.x, shape.y] / 100
    if shape.points:
        return AnnotationGeometry.from_polygon(size * shape.points / 100)
    if shape.radius_x is not None and shape.radius_y is not None:
        radii = size * [shape.radius_x, shape.radius_y] / 100
        return AnnotationGeometry.from_ellipse(anchor, radii, shape.rotation)
    if shape.width is None or shape.height is None:
        return None
    box = np.concatenate([anchor, anchor + size * [shape.width, shape.height] / 100])
    if shape.rotation % 360 == 0:
        return AnnotationGeometry(box.tolist())
    return AnnotationGeometry.from_corners(
        rotate_points(compute_box_corners(box), anchor, shape.rotation)
    )


def _get_file_name(data: JsonObject, task_location: str) -> str:
    """Return the image path in `data`, without Label Studio's upload or local-files prefix."""
    urls = (value for value in (data.get("image"), *data.values()) if isinstance(value, str))
    paths = [
        unquote(_UPLOAD_PREFIX.sub("", _ROUTE_PREFIX.sub("", url).partition("?")[0]))
        for url in urls
    ]
    if not paths:
        raise InputError("invalid_record", f"{task_location} has no image path in data.")
    return next((path for path in paths if path.lower().endswith(IMAGE_SUFFIXES)), paths[0])
