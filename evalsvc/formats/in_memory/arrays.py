"""Convert lists, arrays and tensors to NumPy arrays, without importing torch."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePath
from typing import TYPE_CHECKING, Any
from uuid import UUID

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from evalsvc.structures.categorical import Key

Array = NDArray[Any]


def is_tensor(value: object) -> bool:
    """Return whether `value` is a torch tensor, by duck typing."""
    return hasattr(value, "detach")


def to_array(value: Any) -> Array:
    """Convert `value` to an array on the CPU, which may share memory with it."""
    if isinstance(value, list | tuple) and value and is_tensor(value[0]):
        return np.stack([to_array(each) for each in value])
    if is_tensor(value):
        value = value.detach().cpu()
        if value.is_floating_point() and value.element_size() < 4:  # NumPy has no bfloat16
            value = value.float()
    elif isinstance(value, list) and _has_strings(cells := np.array(value, object)):
        return cells  # a string dtype would pad every element to the longest
    return np.asarray(value)


def _has_strings(cells: Array) -> bool:
    return str in set(map(type, cells.ravel()))


def concatenate_arrays(parts: Sequence[Any]) -> Array:
    """Concatenate `parts` along axis 0 into a new array.

    Tensors are concatenated on their device, so that only one transfer is needed.
    """
    torch = sys.modules.get("torch")
    if torch and all(isinstance(part, torch.Tensor) for part in parts):
        with suppress(RuntimeError):  # mixed devices, or a shape mismatch that NumPy reports
            return to_array(torch.cat(list(parts)))
    return np.concatenate([part if type(part) is np.ndarray else to_array(part) for part in parts])


def concatenate_numeric_arrays(parts: Sequence[Any]) -> Array:
    """Concatenate `parts` into a numeric array, casting non-numeric dtypes to float64."""
    column = concatenate_arrays(parts)
    return column if column.dtype.kind in "biuf" else column.astype(np.float64)


def to_keys(column: Array) -> Array:
    """Convert the ids in `column` to an integer or object array, or raise `ValueError`."""
    kind = column.dtype.kind
    if kind == "i":
        return column
    if kind in "bu" or (kind == "f" and _is_integral(column)):
        return column.astype(np.int64)
    if not set(map(type, column.tolist())) <= {int, str}:
        raise ValueError(f"must contain integers or strings, got dtype {column.dtype}")
    return column.astype(object)


def _is_integral(column: Array) -> bool:
    return bool(np.isfinite(column).all() and (column == column.round()).all())


def to_key(value: object) -> Key:
    """Convert a scalar, path, UUID or one-element array to an id, or raise `ValueError`."""
    if type(value) is int or type(value) is str:
        return value
    if isinstance(value, PurePath | UUID):
        return str(value)
    column = to_array(value).ravel()
    if len(column) != 1:
        raise ValueError(f"must be one integer or string, got {len(column)} values")
    key: Key = to_keys(column).item()
    return key
