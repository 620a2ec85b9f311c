"""Reader for LabelMe's JSON, which has one file per image."""

import base64
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Annotated

import msgspec
import numpy as np
lazy from PIL import Image

from evalsvc import limits
from evalsvc.errors import InputError
from evalsvc.formats.json.records import decode_json, peek_leading_record, translate_decode_errors
from evalsvc.formats.labeling_tools.builder import AnnotationBuilder
from evalsvc.formats.labeling_tools.shapes import AnnotationGeometry, Bitmap
from evalsvc.geometry.rotation import compute_enclosing_box
from evalsvc.io.image_paths import get_path_tail
from evalsvc.io.source import Content, Member, Source, to_utf8
from evalsvc.runtime.compute import BoolArray, Float64Array
from evalsvc.structures.categorical import Key
from evalsvc.structures.raw import RawAnnotations

_MAX_SNIFFED_FILES = 5
_Coordinate = Annotated[float, msgspec.Meta(ge=-limits.COORDINATE, le=limits.COORDINATE)]


class LabelMeShape(msgspec.Struct, gc=False):
    """An entry of `shapes`, with `points` in pixels."""

    label: Key
    points: Annotated[list[tuple[_Coordinate, _Coordinate]], msgspec.Meta(min_length=1)]
    shape_type: str | None = None  # early versions drew only polygons
    group_id: Key | None = None
    mask: str | None = None  # a PNG in base64


class LabelMeDocument(msgspec.Struct, rename="camel"):
    """The annotation file of one image."""

    shapes: list[LabelMeShape]
    image_path: str | None = None
    image_width: float | None = None
    image_height: float | None = None


def is_labelme(source: Source) -> bool:
    """Return whether `source` is a LabelMe file, or has such files and no XML or text labels."""
    if source.content:
        return source.first_character == b"{" and _is_labelme_document(source.text)
    return not source.find_by_suffix("xml", "txt") and has_labelme_documents(
        source.find_by_suffix("json")
    )


def has_labelme_documents(members: list[Member]) -> bool:
    """Return whether any of the first `_MAX_SNIFFED_FILES` of `members` is a LabelMe file."""
    return any(
        _is_labelme_document(to_utf8(member.read())) for member in members[:_MAX_SNIFFED_FILES]
    )


def _is_labelme_document(content: Content) -> bool:
    return "shapes" in peek_leading_record(content, "shapes", "imageData")


def read_labelme(source: Source) -> RawAnnotations:
    """Read the LabelMe files in `source`. Raises InputError for an invalid file or shape."""
    builder = AnnotationBuilder()
    read_files = set()
    for member in source.list_annotation_files("json"):
        content = to_utf8(member.read())
        file_location = source.format_location(member.name)
        with translate_decode_errors(file_location, content):
            if not source.content and not _is_labelme_document(content):
                decode_json(content, msgspec.Raw)  # skip unrelated JSON, but reject malformed JSON
                continue
            document = decode_json(content, LabelMeDocument)
        read_files.add(member.name)
        name = get_path_tail(document.image_path) if document.image_path else None
        path = member.name.removesuffix(".json") or name or "image"
        builder.add_image(path, [document.image_width or 0, document.image_height or 0], name=name)
        for index, shape in enumerate(document.shapes):
            location = f"{file_location} shapes[{index}]"
            if geometry := _parse_geometry(shape, location):
                builder.add_annotation(
                    str(shape.label).strip(), geometry, location, group=shape.group_id
                )
            else:
                builder.skipped_counts[str(shape.shape_type)] += 1
    return replace(builder.build_annotations("labelme"), read_files=read_files)


def _parse_geometry(shape: LabelMeShape, location: str) -> AnnotationGeometry | None:
    """Convert `shape`, or return None for unsupported types such as points and lines."""
    points = np.array(shape.points)
    shape_type = shape.shape_type or "polygon"
    if shape_type in ("rectangle", "circle", "mask") and len(points) < 2:
        raise InputError(
            "invalid_record", f"{location} is a {shape_type} with 1 point, expected 2."
        )
    match shape_type:
        case "polygon":
            return AnnotationGeometry.from_polygon(points)
        case "rectangle":  # dragged from any corner
            return AnnotationGeometry(compute_enclosing_box(points).tolist())
        case "circle":  # the center, and a point on the circumference
            return AnnotationGeometry.from_ellipse(
                points[0], np.full(2, math.dist(points[0], points[1]))
            )
        case "oriented_rectangle" | "rotation" if len(points) == 4:
            return AnnotationGeometry.from_corners(points)
        case "mask":
            try:
                return AnnotationGeometry.from_bitmap(_make_bitmap(points, shape.mask or ""))
            except ValueError as error:
                raise InputError("invalid_mask", f"{location} is corrupt: {error}.") from None
    return None


def _make_bitmap(points: Float64Array, png: str) -> Bitmap:
    """Place `png` as LabelMe does: at the rounded origin, and cropped only to integer `points`."""
    left, top, last_column, last_row = map(round, compute_enclosing_box(points).tolist())
    width = last_column - left + 1
    height = last_row - top + 1
    if (points % 1).any():
        with _open_png(png) as image:
            width, height = image.size

    def decode_pixels() -> BoolArray:
        with _open_png(png) as image:
            if image.width < width or image.height < height:
                raise ValueError(f"the PNG size is {image.size}, expected {(width, height)}")
            return np.asarray(image.crop((0, 0, width, height)).convert("L")) > 0

    return Bitmap(left, top, width, height, decode_pixels)


@contextmanager
def _open_png(png: str) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(base64.b64decode(png)), formats=["PNG"]) as image:
            yield image
    except OSError, SyntaxError, Image.DecompressionBombError:
        raise ValueError("mask is not a base64-encoded PNG") from None
