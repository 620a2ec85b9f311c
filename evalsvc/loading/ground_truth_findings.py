"""Report ground truth problems that do not prevent evaluation but bias the metrics."""

import csv
import io
from collections.abc import Callable, Iterator

import numpy as np

from evalsvc.engine.columns import Annotations
from evalsvc.engine.protocols.base import COCO_AREA_RANGES
from evalsvc.errors import format_count
from evalsvc.formats.normalization import are_normalized
from evalsvc.geometry.box_formats import is_normalized
from evalsvc.loading.coordinates import EDGE_TOLERANCE, BoxValidity, compute_max_edges
from evalsvc.runtime.compute import BoolArray, Float64Array, IndexArray
from evalsvc.schemas.option_types import BoxFormat
from evalsvc.schemas.report import Finding
from evalsvc.structures.tables import ImageInfoTable
from evalsvc.structures.validation import format_with_count, warn_if_any

# Even a mask of a thin diagonal pole fills far more of its box than this.
_MIN_AREA_RATIO = 0.002
_SAMPLE_SIZE = 2000
_MIN_OUTSIDE_FRACTION = 0.05
_MAX_INVALID_FRACTION = 0.01
_MIN_BOX_COUNT = 5
_MAX_SIZES_IN_FIX = 200


def check_annotations(annotations: Annotations, locate: Callable[[int], str]) -> Iterator[Finding]:
    """Yield findings for no annotations, empty boxes, duplicates and implausible areas.

    `locate` formats the location of a row in the input.
    """
    if not len(annotations):
        yield Finding(
            code="no_objects",
            message="ground_truth has no annotations, so AP and AR are undefined.",
        )
        return
    box_area = annotations.boxes.area
    yield from warn_if_any(
        box_area == 0,
        "zero_area_objects",
        lambda row: f"{locate(row)} has zero area, so it is always a false negative",
    )
    yield from warn_if_any(
        _is_duplicate(annotations),
        "duplicate_objects",
        lambda row: f"{locate(row)} duplicates another annotation of the same image and class",
        advice="A prediction can match only one of them. Remove the duplicates.",
    )
    yield from _check_areas(annotations.area, box_area)


def check_box_format(
    raw_coordinates: Float64Array, box_format: BoxFormat, sizes: Float64Array, image: IndexArray
) -> Iterator[Finding]:
    """Yield a finding if `raw_coordinates` (N, 4) suggest a format other than `box_format`.

    `image` (N,) has each box's index in the image `sizes`.
    """
    if len(raw_coordinates) < _MIN_BOX_COUNT or is_normalized(box_format):
        return
    sample = slice(None, None, len(raw_coordinates) // _SAMPLE_SIZE + 1)
    raw_coordinates = raw_coordinates[sample]
    size = sizes[image[sample]]
    if are_normalized(raw_coordinates, "maximum") and (raw_coordinates % 1 > 0).any():
        inferred_format = f"{box_format}_normalized"
        reason = "No coordinate is above 1"
    elif box_format == "xywh" and (alternative := _find_likelier_format(raw_coordinates, size)):
        inferred_format, reason = alternative
    else:
        return
    yield Finding(
        code="gt_box_format_suspect",
        message=f"The ground truth boxes appear to be {inferred_format}. {reason}. "
        f"If so, set gt_box_format={inferred_format}.",
        fix={"gt_box_format": inferred_format},
    )


def _find_likelier_format(coordinates: Float64Array, sizes: Float64Array) -> tuple[str, str] | None:
    """Return a box format that fits `coordinates` far better than xywh, and the reason."""
    as_xywh = BoxValidity.from_coordinates(coordinates, "xywh", sizes)
    is_ordered = (coordinates[:, 2:] >= coordinates[:, :2]).all()
    outside_fraction = as_xywh.invalid_count / len(sizes)
    box_formats: list[BoxFormat] = ["xyxy", "yxyx"] if is_ordered else []
    if outside_fraction >= _MIN_OUTSIDE_FRACTION:
        box_formats.append("cxcywh")
        reason = f"As xywh, {outside_fraction:.0%} of the boxes exceed the image bounds"
    else:
        reason = "In every box, the last two coordinates are at least the first two"
    validities = {
        each: BoxValidity.from_coordinates(coordinates, each, sizes) for each in box_formats
    }
    best = min(box_formats, key=lambda each: validities[each].invalid_count, default=None)
    if best is None or validities[best].invalid_count > _MAX_INVALID_FRACTION * len(sizes):
        return None
    return (best, reason) if validities[best].is_more_plausible(as_xywh) else None


def check_image_sizes(
    annotations: Annotations, images: ImageInfoTable, locate: Callable[[int], str]
) -> Iterator[Finding]:
    """Yield a finding if `annotations` are outside the declared sizes of their `images`."""
    corner = annotations.boxes.xywh[:, :2]
    extent = annotations.boxes.xywh[:, 2:]
    size = images.max_coordinates[annotations.image]
    is_centre_outside = corner + extent / 2 > size
    if not is_centre_outside.any():
        return
    max_edges = compute_max_edges(corner + extent, annotations.image, len(images))
    overflows = (max_edges > EDGE_TOLERANCE * images.sizes).any(axis=1)
    fits_transposed = (max_edges <= EDGE_TOLERANCE * images.sizes[:, ::-1]).all(axis=1)
    is_transposed = np.asarray(overflows & fits_transposed)
    is_outside = (corner > size).any(axis=1)
    is_outside |= is_centre_outside.any(axis=1) & is_transposed[annotations.image]
    if not is_outside.any():
        return

    row = int(is_outside.argmax())
    problem = f"{locate(row)} is outside its image of size {size[row, 0]:g}x{size[row, 1]:g}"
    advice = (
        "Incorrect image sizes distort normalized predictions and frames. "
        "Set image_sizes to override them."
    )
    fix = None
    if is_transposed[annotations.image[is_outside]].all():
        transposed_rows = np.flatnonzero(is_transposed).tolist()
        advice += (
            f" On {format_count(len(transposed_rows), 'image')} the boxes fit if width and height "
            "are swapped, which indicates that the EXIF rotation was not applied."
        )
        if len(transposed_rows) <= _MAX_SIZES_IN_FIX and all(images.names):
            fix = {"image_sizes": _format_swapped_sizes(images.take(transposed_rows))}
    message = format_with_count(problem, int(is_outside.sum()), advice)
    yield Finding(code="objects_outside_image", message=message, fix=fix)


def _format_swapped_sizes(images: ImageInfoTable) -> str:
    text = io.StringIO()
    table = csv.writer(text, lineterminator="\n")
    table.writerow(["file_name", "width", "height"])
    for name, (width, height) in zip(images.names, images.sizes, strict=True):
        table.writerow([name, f"{height:g}", f"{width:g}"])
    return text.getvalue()


def _is_duplicate(annotations: Annotations) -> BoolArray:
    """Flag duplicates, which are adjacent in the index because it is sorted by left edge."""
    sweep = annotations.index.sweep
    indices = np.flatnonzero(sweep.left[1:] == sweep.left[:-1])
    earlier = sweep.row[indices]
    later = sweep.row[indices + 1]
    is_same = np.all(annotations.boxes.xywh[earlier] == annotations.boxes.xywh[later], axis=1)
    for column in (annotations.image, annotations.label, annotations.crowd):
        is_same &= column[earlier] == column[later]
    is_duplicate = np.zeros(len(annotations), np.bool_)
    is_duplicate[later] = is_same
    return is_duplicate


def _check_areas(area: Float64Array, box_area: Float64Array) -> Iterator[Finding]:
    is_constant = area.min() == area.max() and box_area.max() > 2 * box_area.min()
    if is_constant or np.mean(area < _MIN_AREA_RATIO * box_area) > 0.5:
        areas = f"Every area is {area[0]:g}" if is_constant else "Most areas are near zero"
        yield Finding(
            code="placeholder_area",
            message=f"{areas}, although the boxes cover up to {box_area.max():,.0f} square pixels. "
            "The area field assigns the area ranges, so the small, medium and large metrics are "
            "invalid. Omit the field to use the box areas.",
        )
    low, high = COCO_AREA_RANGES["all"]
    if outside := np.count_nonzero((area < low) | (area > high)):
        yield Finding(
            code="area_out_of_range",
            message=(
                f"Ignored {format_count(outside, 'annotation')} with an area below {low:g} or "
                f"above {high:g}, as pycocotools does."
            ),
        )
