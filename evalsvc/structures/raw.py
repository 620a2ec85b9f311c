"""The readers' output: annotations and predictions before joining and coordinate conversion."""

import typing
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

import numpy as np

from evalsvc import limits
from evalsvc.engine.protocols.federation import Federation
from evalsvc.errors import InputError, quote_value
from evalsvc.geometry.boxes import Boxes
from evalsvc.geometry.registry import SHAPE_KINDS
from evalsvc.geometry.shapes import Shapes
from evalsvc.runtime.compute import BoolArray, Float64Array, IndexArray, Int64Array
from evalsvc.schemas.option_types import SHAPE_PLURALS, Angle, BoxFormat, IouType, ProtocolName
from evalsvc.schemas.report import Finding
from evalsvc.structures.categorical import Categorical, Key
from evalsvc.structures.tables import ClassTable, ImageInfoTable
from evalsvc.structures.validation import raise_if_any, warn_if_any
from evalsvc.structures.yolo_heads import RawHeads

Role = Literal["ground_truth", "predictions"]
FieldKind = Literal["image", "label", "box", "score", "area"]
# Formats the location of a row's field in the input, such as "predictions[7].bbox".
Locator = Callable[[int, FieldKind], str]


class RawBoxes(NamedTuple):
    """Unconverted box coordinates and their format."""

    coordinates: Float64Array  # (N, 4)
    format: BoxFormat | None  # the file format's convention, if it has one
    encloses_corners: bool = False  # derived from corners, so no other format applies


class RawOrientedBoxes(NamedTuple):
    """Oriented boxes before an angle convention is applied."""

    coordinates: Float64Array  # (N, 5) centre, size and angle
    convention: Angle | None  # the file format's, if it has one
    defines_boxes: bool = True  # the file has no separate axis-aligned boxes
    extents: Float64Array | None = None  # (N, 2) width and height to scale by, if normalized
    is_axis_aligned: BoolArray | None = None  # rows written without an angle


class DecodedShapes(NamedTuple):
    """The result of `RawShapes.read`."""

    shapes: Shapes
    findings: Sequence[Finding] = ()
    is_unlabelled: BoolArray | None = None  # annotations without this shape, which are ignored
    area: Float64Array | None = None  # the default area, if the shapes define it


class RawShapes(typing.Protocol):
    """Shapes other than boxes. Decoding is expensive, so it is deferred until evaluation."""

    def read_shapes(
        self, rows: IndexArray, image_sizes: Float64Array, fallback: Boxes | None
    ) -> DecodedShapes:
        """Decode `rows` (N,), given each one's image size (N, 2) and optional `fallback` box."""


# Scans a whole file for shapes that are absent from its first record, given the declared angle
# convention. The scan is slow, so it runs only when that IoU type is evaluated.
ShapeFinder = Callable[[IouType, Angle | None], RawShapes | None]


def find_no_shapes(iou_type: IouType, angle: Angle | None) -> None:
    """Return None: the `ShapeFinder` for formats that declare all their shapes."""


class Split(NamedTuple):
    """The annotations of one split within a file."""

    images: Collection[Key]  # image ids
    rows: BoolArray | None = None  # set if an image id can also occur in another split


class NativeProtocol(NamedTuple):
    """The protocol that a dataset was labelled for, and the warning if another is used."""

    name: ProtocolName
    warning: Finding
    build_federation: Callable[[ImageInfoTable, ClassTable], Federation] | None = None


@dataclass(frozen=True, kw_only=True)
class RawRecords:
    """The columns common to annotations and predictions, with rows in file order."""

    format: str | None  # None for a table in memory
    image: Categorical
    label: Categorical
    locate: Locator
    shapes: Mapping[IouType, RawShapes] = field(default_factory=dict)
    find_shapes: ShapeFinder = find_no_shapes
    angles: RawOrientedBoxes | None = None
    absent_iou_types: frozenset[IouType] = frozenset()  # in `shapes` but not in the first record
    images: ImageInfoTable | None = None  # the file's own tables, if it has them
    classes: ClassTable | None = None
    read_files: Collection[str] = ()  # the members that the rows came from, if there are several
    findings: tuple[Finding, ...] = ()

    def __len__(self) -> int:
        return len(self.image.codes)

    @property
    def available_iou_types(self) -> tuple[IouType, ...]:
        """The file's IoU types other than bbox, determined without decoding the shapes."""
        return tuple(kind for kind in self.shapes if kind not in self.absent_iou_types)

    def add_findings(self, findings: Iterable[Finding]) -> Self:
        """Return a copy with `findings` appended."""
        return replace(self, findings=(*self.findings, *findings))

    def add_class_names(self, names: Categorical) -> Self:
        """Return a copy with a class table, from each row's class name or "" in `names`.

        If a class id has several names, adds a finding instead.
        """
        has_name = np.array([name != "" for name in names.values], bool)[names.codes]
        rows = np.flatnonzero(has_name)
        if not len(rows):
            return self
        name_codes = np.full(len(self.label.values), -1)
        name_codes[self.label.codes[rows]] = names.codes[rows]
        if conflicts := warn_if_any(
            name_codes[self.label.codes[rows]] != names.codes[rows],
            "columns_assumed",
            lambda index: f"{self.locate(int(rows[index]), 'label')} has several class names",
            advice="The names are ignored. To join classes by name, use the names as the ids.",
        ):
            return self.add_findings(conflicts)
        class_names = [None if code < 0 else str(names.values[code]) for code in name_codes]
        findings = warn_if_any(
            ~has_name & (name_codes[self.label.codes] >= 0),
            "columns_assumed",
            lambda row: f"{self.locate(row, 'label')} has no class name",
            advice="It is assumed to have the name that other records give to the same id.",
        )
        classes = ClassTable(list(self.label.values), class_names)
        return replace(self, classes=classes).add_findings(findings)

    def raise_if_any(
        self, is_invalid: BoolArray | np.bool_, code: str, part: FieldKind, problem: str
    ) -> None:
        """Raise `InputError(code)` with `problem` at `part` of the first `is_invalid` row."""
        raise_if_any(is_invalid, code, lambda row: f"{self.locate(row, part)} {problem}")

    def _validate_boxes(self, boxes: RawBoxes) -> None:
        if are_valid_coordinates(boxes.coordinates):
            return
        self.raise_if_any(
            ~np.isfinite(boxes.coordinates).all(axis=1), "not_finite", "box", "is not finite"
        )
        problem = f"is beyond the coordinate limit of {quote_value(limits.COORDINATE)}"
        self.raise_if_any(is_out_of_range(boxes.coordinates), "absurd_box", "box", problem)


@dataclass(frozen=True, kw_only=True)
class RawAnnotations(RawRecords):
    """Ground truth annotations as a reader returns them."""

    boxes: RawBoxes
    area: Float64Array | None = None  # NaN where it is not given
    crowd: BoolArray | None = None
    ignore: BoolArray | None = None  # COCO's field, applied only with honor_ignore=true
    difficult: BoolArray | None = None  # always ignored
    native_protocol: NativeProtocol | None = None
    splits: Mapping[str, Split] = field(default_factory=dict)  # defined in the file
    split: Split | None = None  # the selected split
    unlabelled_images: frozenset[Key] = frozenset()  # listed but not yet annotated

    def validate_values(self) -> None:
        """Raise `InputError` for a non-finite or out-of-range box, or an infinite area."""
        self._validate_boxes(self.boxes)
        if self.area is not None:
            self.raise_if_any(np.isinf(self.area), "not_finite", "area", "is not finite")


@dataclass(frozen=True, kw_only=True)
class RawPredictions(RawRecords):
    """Predictions as a reader returns them."""

    boxes: RawBoxes | None  # if None, boxes and areas come from the first of `shapes`
    score: Float64Array
    heads: RawHeads | None = None  # the YOLO outputs that the rows were decoded from
    class_count: int | None = None  # of the model, if the file has a score for each class
    uses_shape_area: bool = False  # areas come from the evaluated shapes, not the boxes
    has_local_ids: bool = False  # ids are local to the file, so joins must use names
    default_options: Mapping[str, float | str] = field(default_factory=dict)  # per format

    def validate_values(self) -> None:
        """Raise `InputError` for a non-finite or out-of-range box, or a non-finite score."""
        if self.boxes is not None:
            self._validate_boxes(self.boxes)
        self.raise_if_any(~np.isfinite(self.score), "not_finite", "score", "is not finite")


def convert_boxes_to_shapes(iou_type: IouType, boxes: Boxes, role: Role) -> DecodedShapes:
    """Convert `boxes` to shapes of `iou_type`, or raise `InputError` if that is unsupported."""
    kind = SHAPE_KINDS[iou_type]
    if kind.from_boxes is None:
        detail = (
            f"iou_type={iou_type} requires {SHAPE_PLURALS[iou_type]}, but the format of {role} "
            "contains none. Set iou_type=bbox."
        )
        raise InputError("not_applicable", detail, fix={"iou_type": "bbox"})
    message = (
        f"iou_type={iou_type}, but {role} contains only axis-aligned boxes. They are evaluated as "
        f"{SHAPE_PLURALS[iou_type]}."
    )
    findings = [Finding(code="upright_boxes", message=message)] if len(boxes.xywh) else []
    return DecodedShapes(kind.from_boxes(boxes), findings)


def are_valid_coordinates(numbers: Float64Array) -> bool:
    """Return whether all `numbers` are within `limits.COORDINATE`. NaN fails both comparisons."""
    minimum = numbers.min(initial=0)
    maximum = numbers.max(initial=0)
    return bool(minimum >= -limits.COORDINATE and maximum <= limits.COORDINATE)


def is_out_of_range(shapes: Float64Array) -> BoolArray:
    """Return, for each row of `shapes`, whether a coordinate is out of range or not finite."""
    is_valid = np.abs(shapes) <= limits.COORDINATE
    return np.asarray(~is_valid.all(axis=tuple(range(1, shapes.ndim))))


def make_record_locator(root: str, fields: Mapping[FieldKind, str]) -> Locator:
    """Return a locator that formats "root[row].field", with field names from `fields`."""
    return lambda row, part: f"{root}[{row}].{fields.get(part, part)}"


def make_grouped_locator(
    counts: Sequence[int] | Int64Array, name: Callable[[int, int, FieldKind], str]
) -> Locator:
    """Return a locator for groups of `counts` rows, which calls `name(group, offset, part)`."""

    def locate_row(row: int, part: FieldKind) -> str:
        group = int(np.searchsorted(np.cumsum(counts), row, side="right"))
        return name(group, row - int(np.sum(counts[:group])), part)

    return locate_row
