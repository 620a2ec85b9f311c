"""Helpers that use torch only if the caller has imported it. This module never imports it."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from evalsvc.formats.in_memory.arrays import is_tensor


def has_tensors(records: Sequence[object]) -> bool:
    """Return whether any mapping in `records` has a tensor value."""
    return any(isinstance(each, Mapping) and any(map(is_tensor, each.values())) for each in records)


def is_distributed() -> bool:
    """Return whether a `torch.distributed` process group is initialized."""
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_available() and distributed.is_initialized())


def gather_from_ranks[State](state: State, group: object) -> list[State]:
    """Return the `state` of each rank in `group`, in rank order. Every rank must call this."""
    distributed = sys.modules["torch.distributed"]
    states = [state] * int(distributed.get_world_size(group))
    distributed.all_gather_object(states, state, group=group)
    return states


def convert_result(value: Any, *, as_tensors: bool) -> Any:
    """Convert the NumPy values in `value` to tensors if `as_tensors` is true.

    As in torchmetrics, an array with one element becomes zero-dimensional.
    """
    if isinstance(value, dict):
        return {key: convert_result(each, as_tensors=as_tensors) for key, each in value.items()}
    if not isinstance(value, np.ndarray | np.generic) or value.dtype == object:
        return value
    array = np.asarray(value)
    if array.size == 1:
        array = array.reshape(())
    torch = sys.modules.get("torch")
    return torch.from_numpy(array) if torch and as_tensors else array[()]
