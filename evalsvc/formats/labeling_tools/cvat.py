"""Reader for the XML export format "CVAT for images"."""

import numpy as np

from evalsvc import limits
from evalsvc.formats.labeling_tools.builder import AnnotationBuilder
from evalsvc.formats.labeling_tools.shapes import AnnotationGeometry, Bitmap
from evalsvc.formats.labeling_tools.xml_elements import Element, XmlFile, find_children, get_tag
from evalsvc.geometry.rotation import compute_rotated_corners
from evalsvc.runtime.compute import BoolArray


def read_cvat(file: XmlFile, builder: AnnotationBuilder) -> None:
    """Add the classes, images and shapes of `file` to `builder`. Raises InputError if invalid."""
    for name in file.root.iterfind("meta/*/labels/label/name"):
        builder.classes[(name.text or "").strip()] = None
    if tracks := find_children(file.root, "track"):
        raise file.make_error(
            tracks[0], 'video tracks are not supported. Export as "CVAT for images"'
        )
    for image in find_children(file.root, "image"):
        path = image.get("name") or image.get("id", "")
        builder.add_image(path, file.parse_size(image, image.attrib), split=image.get("subset"))
        for shape in image:
            _add_shape(file, shape, builder)


def _add_shape(file: XmlFile, shape: Element, builder: AnnotationBuilder) -> None:
    shape_type = get_tag(shape)
    if shape_type not in _GEOMETRY_PARSERS:
        builder.skipped_counts[shape_type] += 1
        return
    group = shape.get("group_id", "0")
    builder.add_annotation(
        shape.get("label", "").strip(),
        _GEOMETRY_PARSERS[shape_type](file, shape),
        file.locate_element(shape),
        group=None if group == "0" else group,
    )


def _parse_rotation(file: XmlFile, shape: Element) -> float:
    return file.parse_number(shape, "rotation", shape.get("rotation", "0"))


def _parse_box(file: XmlFile, shape: Element) -> AnnotationGeometry:
    box = file.parse_numbers(shape, shape.attrib, "xtl", "ytl", "xbr", "ybr")
    degrees = _parse_rotation(file, shape)
    if degrees % 180 == 0:
        return AnnotationGeometry(box)
    return AnnotationGeometry.from_corners(compute_rotated_corners(np.array(box), degrees))


def _parse_polygon(file: XmlFile, shape: Element) -> AnnotationGeometry:
    pairs = [point.partition(",") for point in shape.get("points", "").strip("; ").split(";")]
    points = [[file.parse_number(shape, "points", text) for text in (x, y)] for x, _, y in pairs]
    return AnnotationGeometry.from_polygon(np.array(points))


def _parse_ellipse(file: XmlFile, shape: Element) -> AnnotationGeometry:
    center = np.array(file.parse_numbers(shape, shape.attrib, "cx", "cy"))
    radii = np.array(file.parse_numbers(shape, shape.attrib, "rx", "ry"))
    return AnnotationGeometry.from_ellipse(center, radii, _parse_rotation(file, shape))


def _parse_mask(file: XmlFile, shape: Element) -> AnnotationGeometry:
    box = file.parse_numbers(shape, shape.attrib, "left", "top", "width", "height")
    if not all(0 <= value <= limits.MASK_SIDE for value in box):
        raise file.make_error(
            shape,
            f"the mask's left, top, width and height must be from 0 to {limits.MASK_SIDE:,}, "
            f"but are {', '.join(f'{value:g}' for value in box)}",
        )
    left, top, width, height = map(int, box)
    rle_text = shape.get("rle", "")

    def decode_pixels() -> BoolArray:
        """Decode row-major runs within the box. The first run is background."""
        runs = [int(run) for run in rle_text.split(",")]
        if min(runs) < 0 or sum(runs) != width * height:
            raise ValueError(f"rle must have non-negative runs that sum to {width * height}")
        is_object = np.arange(len(runs)) % 2 == 1
        return np.repeat(is_object, runs).reshape(height, width)

    return AnnotationGeometry.from_bitmap(Bitmap(left, top, width, height, decode_pixels))


_GEOMETRY_PARSERS = {
    "box": _parse_box,
    "polygon": _parse_polygon,
    "ellipse": _parse_ellipse,
    "mask": _parse_mask,
}
