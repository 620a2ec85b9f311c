"""An in-memory LRU cache for indexed ground truth and recent match results."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
from cachetools import LRUCache

from evalsvc.structures.ground_truth import GroundTruth

_ESTIMATED_OBJECT_BYTES = 100
_MAX_NEW_KEYS = 16


class SizeBoundedCache:
    """A thread-safe LRU cache of at most `max_bytes`. A key always maps to the same value."""

    def __init__(self, max_bytes: int) -> None:
        self._values: LRUCache[str, Any] = LRUCache(max_bytes, getsizeof=_estimate_size)
        self._lock = threading.Lock()
        self._new_keys: deque[str] = deque(maxlen=_MAX_NEW_KEYS)

    def put_value(self, key: str, value: object) -> None:
        """Cache `value` under `key`, unless it is larger than the whole cache."""
        with self._lock, suppress(ValueError):  # larger than the whole cache
            self._values[key] = value
            self._new_keys.append(key)

    def get_or_load[Value](self, key: str, load: Callable[[], Value]) -> Value:
        """Return the value for `key`. On a cache miss, call `load` and cache its result."""
        with self._lock:
            value: Value | None = self._values.get(key)
        if value is None:
            value = load()
            self.put_value(key, value)
        return value

    def pop_new_keys(self) -> list[str]:
        """Return the most recent keys that were added since the previous call."""
        with self._lock:
            keys = list(self._new_keys)
            self._new_keys.clear()
        return keys


def _estimate_size(value: object) -> int:
    """Estimate the bytes that `value` references, including its columns and cached indexes."""
    sizes: dict[int, int] = {}  # by identity, since objects share columns
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, GroundTruth) and item is not value:
            continue  # a run shares it with its dataset, which has its own cache entry
        if is_dataclass(item):
            names = getattr(item, "__dict__", None) or [field.name for field in fields(item)]
            pending += [getattr(item, name) for name in list(names)]
        elif isinstance(item, tuple):
            pending += item
        elif isinstance(item, dict):
            pending += list(item.values())
        else:
            sizes[id(item)] = _estimate_shallow_size(item)
    return sum(sizes.values())


def _estimate_shallow_size(value: object) -> int:
    if isinstance(value, np.ndarray | memoryview):
        return value.nbytes
    if isinstance(value, bytes):
        return len(value)
    return _ESTIMATED_OBJECT_BYTES * (len(value) if isinstance(value, list) else 1)
