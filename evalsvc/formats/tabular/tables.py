"""Conversion of a table with one row per box (CSV, Parquet or data frame) to raw annotations."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from evalsvc.formats.normalization import are_normalized
from evalsvc.formats.oriented_boxes import attach_corners, compute_enclosing_boxes
from evalsvc.formats.tabular.cells import TableCells
from evalsvc.formats.tabular.headers import TableHeader
from evalsvc.runtime.compute import BoolArray, Int64Array
from evalsvc.schemas.report import Finding
from evalsvc.structures.categorical import Categorical
from evalsvc.structures.raw import (
    FieldKind,
    RawAnnotations,
    RawBoxes,
    RawOrientedBoxes,
    RawPredictions,
    RawRecords,
    Role,
    Split,
)
from evalsvc.structures.tables import UNNAMED_CLASS, ImageInfoTable, build_image_table

_MAX_SPLITS = 100


@dataclass(frozen=True)
class BoxTable:
    """A parsed table of boxes, which converts to ground truth or to predictions."""

    cells: TableCells  # only the rows that contain a box
    header: TableHeader
    annotations: RawRecords
    boxes: RawBoxes
    splits: Callable[[], dict[str, Split]] = dict

    @classmethod
    def from_cells(
        cls, all_cells: TableCells, header: TableHeader, file_format: str | None, role: Role
    ) -> BoxTable:
        """Parse the images, classes and boxes of `all_cells`, whose columns `header` describes.

        `file_format` is None for data in memory. Raises `InputError` for an invalid cell.
        """
        image, images = read_images(all_cells, header)
        if file_format == "csv" and "image_id" in header.column:
            image, images = _parse_numeric_image_ids(image, images)

        splits = partial(_read_splits, all_cells, header, image)

        # A row with an image and nothing else represents an image without boxes.
        cells = all_cells
        label_column = header.column.get("label")
        object_columns = [label_column, *header.box_columns] if label_column else header.box_columns
        if all_cells.has_empty_cells(object_columns[0]):
            are_empty = [all_cells.is_empty(name) for name in object_columns]
            rows = np.flatnonzero(~np.all(are_empty, axis=0))
            cells = all_cells.take_rows(rows)
            image = image.take(rows)
            splits = partial(splits, box_rows=rows)

        def locate_field(row: int, part: FieldKind) -> str:
            columns = header.column | {
                "image": header.image_column,
                "box": ", ".join(header.box_columns),
            }
            return f"{cells.locate_row(row)}: {columns.get(part, part)}"

        if label_column:
            label = cells.parse_keys(label_column).parse_integer_values()
        else:
            label = Categorical.from_runs([UNNAMED_CLASS], [len(image.codes)])
        assumption_finding = Finding(code="columns_assumed", message=f"{role} {header.assumption}.")
        annotations = RawRecords(
            format=file_format,
            image=image,
            label=label,
            locate=locate_field,
            images=images,
            findings=(assumption_finding,) if header.assumption else (),
        )
        if "class_name" in header.column and str not in map(type, label.values):
            annotations = annotations.add_class_names(
                cells.parse_names(header.column["class_name"])
            )
        boxes = RawBoxes(cells.parse_boxes(header.box_columns), header.box_format)
        if header.resembles_open_images and (
            are_normalized(boxes.coordinates, "majority")
            or are_normalized(boxes.coordinates, "mean")
        ):
            boxes = boxes._replace(format="xyxy_normalized")
        return cls(cells, header, annotations, boxes, splits)

    def to_ground_truth(self) -> RawAnnotations:
        """Return the rows as ground truth. Raise `InputError` for an invalid area or flag."""
        area = self.header.column.get("area")
        raw = RawAnnotations(
            **vars(self.annotations),
            boxes=self.boxes,
            area=self.cells.parse_numbers(area, required=False) if area else None,
            crowd=self._parse_optional_flags("crowd"),
            ignore=self._parse_optional_flags("ignore"),
            difficult=self._parse_optional_flags("difficult"),
            splits=self.splits(),
        )
        return self._add_oriented_boxes(raw)

    def to_predictions(self) -> RawPredictions:
        """Return the rows as predictions. Raise `InputError` if a score is not a number."""
        score = self.cells.parse_numbers(self.header.column["score"])
        raw = RawPredictions(**vars(self.annotations), boxes=self.boxes, score=score)
        return self._add_oriented_boxes(raw)

    def _add_oriented_boxes[Raw: (RawAnnotations, RawPredictions)](self, raw: Raw) -> Raw:
        if self.header.corner_columns:
            numbers = np.column_stack(
                [self.cells.parse_numbers(name) for name in self.header.corner_columns]
            )
            corners = numbers.reshape(-1, 4, 2)
            is_normalized = are_normalized(corners, "corners")
            has_axis_aligned_box = set(self.header.box_columns).isdisjoint(
                self.header.corner_columns
            )
            if not has_axis_aligned_box:
                boxes = compute_enclosing_boxes(corners)
                if is_normalized:
                    boxes = boxes._replace(format="xyxy_normalized")
                raw = replace(raw, boxes=boxes)
            return attach_corners(raw, corners, is_normalized=is_normalized)
        if angle := self.header.column.get("angle"):
            angles = np.nan_to_num(self.cells.parse_numbers(angle, required=False))
            if angles.any():
                numbers = np.column_stack([self.boxes.coordinates, angles])
                return replace(raw, angles=RawOrientedBoxes(numbers, convention=None))
        return raw

    def _parse_optional_flags(self, field: str) -> BoolArray | None:
        column = self.header.column.get(field)
        return None if column is None else self.cells.parse_flags(column)


def _read_splits(
    all_cells: TableCells,
    header: TableHeader,
    image: Categorical,
    box_rows: Int64Array | slice = slice(None),
) -> dict[str, Split]:
    column = header.column.get("split")
    if column is None:
        return {}
    names = Categorical.from_values(
        [str(name or "") for name in all_cells.table[column].to_pylist()]
    )
    if len(names.values) > _MAX_SPLITS:
        return {}
    splits = {}
    for code, name in enumerate(names.values):
        rows = names.codes == code
        if name:
            images = {image.values[image_code] for image_code in np.unique(image.codes[rows])}
            splits[str(name)] = Split(images, rows[box_rows])
    return splits


def _parse_numeric_image_ids(
    image: Categorical, images: ImageInfoTable
) -> tuple[Categorical, ImageInfoTable]:
    numbered = image.parse_integer_values()
    if len(numbered.values) < len(images):
        return image, images  # "1" and "01" both occur, so the ids stay strings
    return numbered, replace(images, ids=list(numbered.values))


def read_images(cells: TableCells, header: TableHeader) -> tuple[Categorical, ImageInfoTable]:
    """Return the image key of each row of `cells`, and the images' file names and sizes."""
    column = header.column
    image = cells.parse_keys(column.get("image_id") or column["file_name"])
    images = ImageInfoTable.from_ids(image.values)
    if "file_name" in column and not cells.has_empty_cells(column["file_name"]):
        image, images = build_image_table(image, cells.parse_keys(column["file_name"]))
    if "width" not in column or "height" not in column:
        return image, images
    sides = [cells.parse_numbers(column[side], required=False) for side in ("width", "height")]
    sizes = np.nan_to_num(np.column_stack(sides))
    if len(header.box_columns) == 4:
        # Next to xyxy columns, width and height may be the size of the box, not of the image.
        x1 = cells.parse_numbers(header.box_columns[0], required=False)
        x2 = cells.parse_numbers(header.box_columns[2], required=False)
        is_box_width = np.abs(x2 - x1 - sizes[:, 0]) <= 1
        if x1.any() and is_box_width.mean() > 0.9:
            return image, images
    return image, replace(images, sizes=sizes[image.find_representative_rows()])
