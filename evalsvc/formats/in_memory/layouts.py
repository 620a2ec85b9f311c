"""Detect the layout of in-memory data: a JSON document, a table, or one record per image."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from evalsvc.errors import InputError
from evalsvc.formats.tabular.headers import TableHeader
from evalsvc.schemas.option_types import BoxFormat

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from evalsvc.structures.categorical import Key

_ARRAY_COLUMNS = ("image_id", "x", "y", "w", "h", "score", "category_id")  # as in loadRes


class ArrayLike(Protocol):
    """An object that NumPy can convert to an array."""

    def __array__(self) -> NDArray[Any]: ...


class DataFrame(Protocol):
    """A pandas, Polars or Arrow table."""

    @property
    def columns(self) -> object: ...


class CocoObject(Protocol):
    """A pycocotools `COCO` object."""

    @property
    def dataset(self) -> object: ...


class JsonDocument(NamedTuple):
    """Data with the structure of one of the JSON file formats."""

    content: object


class ColumnTable(NamedTuple):
    """Columns by name, with one row for each box."""

    columns: Mapping[str, Any]


class ImageRecords(NamedTuple):
    """One record per image: a mapping, a supervision `Detections` or an Ultralytics `Results`."""

    records: Sequence[Any]
    ids: Sequence[Any] | None = None  # overrides the image_id of each record


@dataclass(repr=False, slots=True)
class ImageBatch:
    """The records of several images, with each field concatenated into one column."""

    ids: list[Key | None]
    counts: list[int]  # the row count of each image
    sizes: list[tuple[int, int]]  # each image's width and height; 0 where unknown
    columns: dict[str, NDArray[Any]]
    class_names: dict[Key, str] = field(default_factory=dict)
    box_format: BoxFormat = "xyxy"

    def __repr__(self) -> str:
        return f"<Batch: {len(self.ids):,} images, {sum(self.counts):,} instances>"

    @property
    def has_axis_aligned_boxes(self) -> bool:
        """Whether the boxes are (N, 4)."""
        return self._box_column_count == 4

    @property
    def has_angles(self) -> bool:
        """Whether the boxes are (N, 5): center, size and angle."""
        return self._box_column_count == 5

    @property
    def has_corners(self) -> bool:
        """Whether the boxes are (N, 8): the x and y of four corners."""
        return self._box_column_count == 8

    @property
    def _box_column_count(self) -> int:
        return int(self.columns["boxes"].shape[1]) if "boxes" in self.columns else 0

    def with_column(self, name: str, column: NDArray[Any]) -> ImageBatch:
        """Return a copy of the batch with the column `name` set to `column`."""
        return replace(self, columns=self.columns | {name: column})


InMemoryLayout = JsonDocument | ColumnTable | ImageRecords | ImageBatch
InMemory = Mapping[Any, Any] | Sequence[Any] | ArrayLike | DataFrame | CocoObject | ImageBatch


def detect_layout(data: Any) -> InMemoryLayout:
    """Wrap `data` in the layout that matches its structure. The default is `JsonDocument`."""
    if isinstance(data, InMemoryLayout):
        return data
    if hasattr(data, "columns"):
        names = getattr(data, "column_names", data.columns)
        return ColumnTable({str(name): data[name] for name in names})
    if hasattr(data, "dataset"):
        return JsonDocument(data.dataset)
    if isinstance(data, Mapping):
        return _detect_mapping_layout(data)
    if isinstance(data, list | tuple) and data and _is_record(data[0]):
        return ImageRecords(data)
    if _is_record(data):
        return ImageRecords([data])
    if tuple(getattr(data, "shape", ()))[1:] == (len(_ARRAY_COLUMNS),):
        return ColumnTable({name: data[:, index] for index, name in enumerate(_ARRAY_COLUMNS)})
    return JsonDocument(data)


def to_json_value(value: Any) -> Any:
    """Convert bytes or an array to a JSON-serializable value, or raise `TypeError`."""
    if isinstance(value, bytes):
        return value.decode()
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "__array__"):
        return value.__array__().tolist()
    raise TypeError(f"expected a path, a record or an array, got {type(value).__name__}")


@contextmanager
def translate_conversion_errors(role: str) -> Iterator[None]:
    """Re-raise conversion errors as an `InputError` that names the input `role`."""
    try:
        yield
    except InputError:
        raise
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InputError("invalid_record", f"{role} cannot be read: {error}.") from None


def _detect_mapping_layout(data: Mapping[Any, Any]) -> InMemoryLayout:
    if not data:
        return JsonDocument([])
    if _is_record(data) and _is_scalar(data.get("image_id")):
        return ImageRecords([data])
    if all(isinstance(each, Mapping) or _is_record(each) for each in data.values()):
        return ImageRecords(list(data.values()), ids=list(data))
    if TableHeader.from_names(map(str, data)).box_columns:
        return ColumnTable(data)
    return JsonDocument(data)


def _is_record(value: object) -> bool:
    if isinstance(value, Mapping):
        return not value.keys().isdisjoint({"boxes", "labels"})
    return hasattr(value, "xyxy") or hasattr(value, "orig_shape")


def _is_scalar(value: Any) -> bool:
    if hasattr(value, "shape"):
        return bool(math.prod(value.shape) == 1)
    if hasattr(value, "__array__"):
        return bool(value.__array__().size == 1)
    return not isinstance(value, list | tuple) or len(value) == 1


def remove_derived_boxes(data: Any) -> Any:
    """Return the results of a `COCO` object without the boxes that `loadRes` derived from masks.

    The reader then derives the same boxes, and uses the masks' areas as `loadRes` does. Any other
    `data` is returned unchanged.
    """
    dataset = None if hasattr(data, "columns") else getattr(data, "dataset", None)
    if not isinstance(dataset, Mapping) or not (results := dataset.get("annotations")):
        return data
    if not all(map(_has_derived_box, results)):
        return data
    without_boxes = [{name: each[name] for name in each if name != "bbox"} for each in results]
    return JsonDocument({**dataset, "annotations": without_boxes})


def _has_derived_box(record: Mapping[str, Any]) -> bool:
    """Recognize the outputs of pycocotools' `area` and `toBbox`: uint32, and whole pixels."""
    dtypes = [str(getattr(record.get(name), "dtype", None)) for name in ("area", "bbox")]
    return dtypes == ["uint32", "float64"] and not (record["bbox"] % 1).any()
