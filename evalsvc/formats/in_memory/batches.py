"""Read image records into an `ImageBatch`, and concatenate and index batches."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import chain, compress
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from evalsvc.errors import InputError
from evalsvc.formats.in_memory.arrays import Array, to_array, to_key
from evalsvc.formats.in_memory.fields import FIELDS, SHAPE_FIELDS, is_rle_list
from evalsvc.formats.in_memory.frameworks import to_record
from evalsvc.formats.in_memory.layouts import ImageBatch, ImageRecords, detect_layout

if TYPE_CHECKING:
    from evalsvc.structures.categorical import Key

Record = Mapping[str, Any]

UNKNOWN_SIZE = (0, 0)


def read_batch(
    data: ImageRecords,
    role: str,
    names: Collection[str] = FIELDS,
    required: Collection[str] = (),
    *,
    validate_ids: bool = True,
) -> ImageBatch:
    """Copy the fields of image records into the columns of a batch.

    Args:
        data: One record for each image.
        role: The name of the input in error messages.
        names: The fields to copy, if any record has them.
        required: The fields of `names` that every non-empty record must have.
        needs_ids: If false, an invalid `image_id` is treated as missing instead of rejected.

    Raises:
        InputError: A field is missing or has an invalid shape or type.
    """
    records = [each if type(each) is dict else to_record(each) for each in data.records]
    counts = _count_instances(records, role)
    present = set().union(*records)
    columns = {}
    for name in names:
        if name in present or name in required:
            values = [record.get(name) for record in records]
            if name in required or any(value is not None for value in values):
                columns[name] = _read_column(values, name, counts, role)

    sizes = [UNKNOWN_SIZE] * len(records)
    if "masks" in columns:
        sizes = [_get_mask_size(record.get("masks")) for record in records]
    raw_ids = data.ids or [record.get("image_id") for record in records]
    ids = _parse_image_ids(raw_ids, role, is_required=validate_ids)
    class_names = _collect_class_names(records) if "class_names" in present else {}
    return ImageBatch(ids, counts, sizes, columns, class_names)


def pair_by_index(targets: Any, predictions: Any) -> Any:
    """Assign the image ids of `targets` to `predictions` by list index.

    This applies to equally long lists of records where the predictions have no ids. Otherwise
    `predictions` is returned unchanged.
    """
    if not isinstance(targets, list | tuple) or not isinstance(predictions, list | tuple):
        return predictions
    if len(targets) != len(predictions):
        return predictions
    if not all(isinstance(detect_layout(side), ImageRecords) for side in (targets, predictions)):
        return predictions
    ids = [_get_image_id(target) for target in targets]
    if all(each is None for each in ids):
        ids = list(range(len(targets)))
    elif any(hasattr(each, "path") for each in predictions):
        return predictions
    if any(_get_image_id(each) is not None for each in predictions):
        return predictions
    return ImageRecords(predictions, ids)


def concatenate_batches(batches: Sequence[ImageBatch]) -> ImageBatch:
    """Concatenate one or more `batches`. Raises `InputError` if their column shapes differ."""
    if len(batches) == 1:
        return batches[0]
    nonempty = [batch for batch in batches if any(batch.counts)] or batches[:1]
    names = dict.fromkeys(chain.from_iterable(batch.columns for batch in nonempty))
    return ImageBatch(
        ids=list(chain.from_iterable(batch.ids for batch in batches)),
        counts=list(chain.from_iterable(batch.counts for batch in batches)),
        sizes=list(chain.from_iterable(batch.sizes for batch in batches)),
        columns={name: _concatenate_column(nonempty, name) for name in names},
        class_names=dict(chain.from_iterable(batch.class_names.items() for batch in batches)),
        box_format=batches[0].box_format,
    )


def select_images(batch: ImageBatch, image_indices: Sequence[int]) -> ImageBatch:
    """Return the images of `batch` at `image_indices`, in that order."""
    all_counts = np.array(batch.counts, np.int64)
    counts = all_counts[list(image_indices)]
    old_stops = np.cumsum(all_counts)[list(image_indices)]
    rows = np.arange(counts.sum()) + np.repeat(old_stops - np.cumsum(counts), counts)
    return replace(
        batch,
        ids=[batch.ids[image] for image in image_indices],
        counts=counts.tolist(),
        sizes=[batch.sizes[image] for image in image_indices],
        columns={name: column.take(rows, axis=0) for name, column in batch.columns.items()},
    )


def _concatenate_column(batches: Sequence[ImageBatch], name: str) -> Array:
    parts = [
        batch.columns[name]
        if name in batch.columns
        else np.full(sum(batch.counts), FIELDS[name].default)
        for batch in batches
    ]
    if len(row_shapes := {part.shape[1:] for part in parts}) > 1:
        raise InputError(
            "invalid_record",
            f"The {name} have another shape in some batches: the row shapes are "
            f"{sorted(row_shapes)}. Use the same shape in every batch.",
        )
    is_float = all(part.dtype.kind == "f" for part in parts)
    return np.concatenate(parts, dtype=np.float64 if is_float else None)


def _get_image_id(record: object) -> object:
    return record.get("image_id") if isinstance(record, Mapping) else None


def _count_instances(records: Sequence[Record], role: str) -> list[int]:
    labels = [record.get("labels") for record in records]
    _, counts = _measure_lengths(labels)
    unlabeled = [index for index, each in enumerate(labels) if each is None]
    for index in unlabeled:
        shapes = [records[index].get(shape.name) for shape in SHAPE_FIELDS.values()]
        _, lengths = _measure_lengths(shapes)
        if any(lengths) or all(each is None for each in shapes):
            _raise_field_error(role, index, "labels", "is missing")
    return counts


def _measure_lengths(values: list[Any]) -> tuple[list[Any], list[int]]:
    try:
        return values, list(map(len, values))
    except TypeError:  # None, a scalar, or an array-like without __len__
        values = list(map(_to_sized, values))
        return values, list(map(len, values))


def _to_sized(value: Any) -> Any:
    if value is None:
        return ()
    if hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0:
        return value
    return np.atleast_1d(to_array(value))


def _read_column(data: list[Any], name: str, counts: list[int], role: str) -> Array:
    field = FIELDS[name]
    values, lengths = _measure_lengths(data)
    if lengths != counts:
        values = [
            _validate_row_count(value, name, count, role, index)
            for index, (value, count) in enumerate(zip(data, counts, strict=True))
        ]
    if not any(counts):
        return field.empty
    try:
        return field.read(list(compress(values, counts)))
    except TypeError, ValueError:
        _raise_first_error(values, name, counts, role)
        raise


def _validate_row_count(data: Any, name: str, count: int, role: str, index: int) -> Any:
    """Return one image's field with `count` rows, using the field's default if it is missing."""
    default = FIELDS[name].default
    if data is None and default is not None:
        return np.full(count, default)
    if data is None and count:
        _raise_field_error(role, index, name, "is missing")
    value = _to_sized(data)
    if len(value) != count and (count or to_array(value).size):
        detail = (
            f"{role}[{index}] has {len(value)} {name} and {count} labels. The lengths must match."
        )
        raise InputError("invalid_record", detail)
    return value


def _raise_first_error(values: list[Any], name: str, counts: list[int], role: str) -> None:
    for index in compress(range(len(values)), counts):
        try:
            FIELDS[name].read([values[index]])
        except (TypeError, ValueError) as error:
            _raise_field_error(role, index, name, str(error))


def _parse_image_ids(data: Sequence[object], role: str, *, is_required: bool) -> list[Key | None]:
    ids: list[Key | None] = []
    for index, each in enumerate(data):
        try:
            ids.append(None if each is None else to_key(each))
        except ValueError as error:
            if is_required:
                _raise_field_error(role, index, "image_id", str(error))
            ids.append(None)
    return ids


def _get_mask_size(masks: Any) -> tuple[int, int]:
    if is_rle_list(masks):
        height, width = masks[0]["size"]
        return int(width), int(height)
    shape = tuple(masks.shape) if hasattr(masks, "shape") else np.shape(masks)
    return (shape[-1], shape[-2]) if len(shape) >= 3 else UNKNOWN_SIZE


def _collect_class_names(records: Sequence[Record]) -> dict[Key, str]:
    names = {}
    for record in records:
        if isinstance(record.get("class_names"), Mapping):
            names.update(record["class_names"])
    return {to_key(key): str(name) for key, name in names.items()}


def _raise_field_error(role: str, index: int, name: str, problem: str) -> NoReturn:
    raise InputError("invalid_record", f"{role}[{index}].{name} {problem}.") from None
