"""Reader for Pascal VOC XML, including the polygons and rotated boxes that labeling tools add."""

import math
import re

import numpy as np

from evalsvc.formats.labeling_tools.builder import AnnotationBuilder
from evalsvc.formats.labeling_tools.shapes import AnnotationGeometry
from evalsvc.formats.labeling_tools.xml_elements import (
    Element,
    XmlFile,
    find_children,
    get_child_texts,
    get_tag,
)
from evalsvc.geometry.rotation import compute_rotated_corners
from evalsvc.runtime.compute import Float64Array

_SIDES = ("xmin", "ymin", "xmax", "ymax")
_ROTATED_BOX_FIELDS = ("cx", "cy", "w", "h", "angle")


def detect_pixel_origin(file: XmlFile) -> int:
    """Return the index of the first pixel: 1 if supervision wrote `file`, else 0.

    Only the files of supervision identify their origin, through <source><database>.
    """
    database = get_child_texts(*find_children(file.root, "source")).get("database")
    return int(database == "roboflow.ai")


def read_voc(file: XmlFile, builder: AnnotationBuilder, pixel_origin: int) -> None:
    """Add the image and objects of `file` to `builder`, for 0- or 1-based `pixel_origin`.

    Raises InputError for an invalid object.
    """
    name = get_child_texts(file.root).get("filename")
    size = file.parse_size(file.root, get_child_texts(*find_children(file.root, "size")))
    # Predictions are named after the XML file more reliably than after <filename>.
    builder.add_image(file.name or name or "image", size, name=name)
    for element in _find_objects(file):
        fields = get_child_texts(element)
        if not fields.get("name") and not "".join(element.itertext()).strip():
            continue  # some tools write an empty <object> for an image without any
        if element.findtext("deleted", "").strip() == "1":  # MIT's LabelMe keeps these
            builder.skipped_counts["deleted"] += 1
            continue
        builder.add_annotation(
            fields.get("name"),
            _parse_geometry(file, element, pixel_origin),
            file.locate_element(element),
            is_difficult=fields.get("difficult", "").lower() in ("1", "true"),
        )


def _find_objects(file: XmlFile) -> list[Element]:
    parents = [file.root, *find_children(file.root, "objects")]
    return [element for parent in parents for element in find_children(parent, "object")]


def _parse_geometry(file: XmlFile, element: Element, pixel_origin: int) -> AnnotationGeometry:
    sides = get_child_texts(*find_children(element, "bndbox"))
    has_box = any(sides.get(side) for side in _SIDES)
    corners = _parse_corners(file, element)
    if corners is not None and not has_box:
        return AnnotationGeometry.from_corners(corners)
    polygons = (_parse_points(file, item) for item in find_children(element, "polygon"))
    vertex_arrays = [points - pixel_origin for points in polygons if len(points)]
    mask = [points.ravel().tolist() for points in vertex_arrays] or None
    if vertex_arrays and not has_box:
        return AnnotationGeometry.from_polygon(np.concatenate(vertex_arrays))._replace(mask=mask)
    left, top, right, bottom = file.parse_numbers(element, sides, *_SIDES)
    # With 1-based inclusive indices, xmax and ymax already equal the exclusive 0-based edges.
    return AnnotationGeometry(
        [left - pixel_origin, top - pixel_origin, right, bottom], mask, corners
    )


def _parse_corners(file: XmlFile, element: Element) -> Float64Array | None:
    """Return the (4, 2) corners of a box stored as corners or cx, cy, w, h, angle, or None."""
    for box in element:
        if get_tag(box) not in ("bndbox", "robndbox", "rotated_bndbox"):
            continue
        fields = get_child_texts(box)
        if "xmin" not in fields and len(points := _parse_points(file, box)) == 4:
            return points
        if get_tag(box) == "robndbox" and all(map(fields.get, _ROTATED_BOX_FIELDS)):
            x, y, width, height, radians = file.parse_numbers(box, fields, *_ROTATED_BOX_FIELDS)
            xyxy = np.array([x - width / 2, y - height / 2, x + width / 2, y + height / 2])
            return compute_rotated_corners(xyxy, math.degrees(radians))
    return None


def _parse_points(file: XmlFile, polygon: Element) -> Float64Array:
    """Return (N, 2) points from tags such as <x1>, <x_left_top>, or repeated <x> and <y>."""
    values: dict[str, list[float]] = {"x": [], "y": []}
    for child in polygon.iter():
        if axis := re.fullmatch(r"([xy])(\d*|_(left|right)_(top|bottom))", get_tag(child)):
            values[axis[1]].append(file.parse_number(child, get_tag(child), child.text))
    if len(values["x"]) != len(values["y"]):
        raise file.make_error(
            polygon,
            f"the polygon has {len(values['x'])} x and {len(values['y'])} y values, expected pairs",
        )
    return np.column_stack([values["x"], values["y"]])
