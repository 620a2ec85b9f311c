"""Array type aliases, Numba compilation, and parallel execution on threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from itertools import pairwise
from typing import Any, cast

import numba
import numpy as np
from numpy.typing import NDArray

from evalsvc.runtime.kernel_cache import KernelCache

Float64Array = NDArray[np.float64]
Float32Array = NDArray[np.float32]
IndexArray = NDArray[np.int32]
Int64Array = NDArray[np.int64]
BoolArray = NDArray[np.bool_]
AreaRangeBits = NDArray[np.uint16]

CORES: int = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
# With fewer rows than this, starting threads costs more than it saves.
MIN_ROWS_PER_THREAD = 20_000


_in_pool = ContextVar("in_pool", default=False)  # true in a worker thread of map_in_parallel


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` on first use, with a disk cache. Never fastmath: results are bit-exact."""
    return _compile_function(function)


def compile_inline_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` for inlining into a hot loop.

    Reference counting is disabled, so it cannot allocate or return an array.
    """
    return _compile_function(function, forceinline=True, _nrt=False)


def _compile_function[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    dispatcher: Any = numba.njit(nogil=True, error_model="numpy", **options)(function)
    dispatcher._cache = KernelCache(function)
    return cast(Function, dispatcher)


def map_in_parallel[Item, Result](
    task: Callable[[Item], Result], items: Sequence[Item], *, row_count: int = MIN_ROWS_PER_THREAD
) -> list[Result]:
    """Return `task` applied to each of `items`, on threads unless `row_count` is small.

    Each call has its own thread pool, so a small request never queues behind a large one. Nested
    calls run serially.
    """
    if len(items) < 2 or CORES < 2 or row_count < MIN_ROWS_PER_THREAD or _in_pool.get():
        return [task(item) for item in items]
    context = copy_context()
    context.run(_in_pool.set, True)
    with ThreadPoolExecutor(min(CORES, len(items))) as pool:
        return list(pool.map(lambda item: context.copy().run(task, item), items))


def find_true_indices(mask: BoolArray) -> IndexArray:
    """Return the int32 indices at which `mask` is true."""
    return np.flatnonzero(mask).astype(np.int32)


def make_index_mask(rows: IndexArray, count: int) -> BoolArray:
    """Return a mask of length `count` that is true at `rows`. Negative indices are skipped."""
    mask = np.zeros(count, np.bool_)
    mask[rows[rows >= 0]] = True
    return mask


def split_rows(row_count: int) -> list[slice]:
    """Split `row_count` rows evenly into at most `CORES` slices of MIN_ROWS_PER_THREAD or more."""
    count = max(1, min(CORES, row_count // MIN_ROWS_PER_THREAD))
    return [
        slice(row_count * part // count, row_count * (part + 1) // count) for part in range(count)
    ]


def batch_groups(starts: IndexArray, batch_size: int) -> list[slice]:
    """Return slices of whole groups with about `batch_size` rows. Group g is at `starts[g]`."""
    group_count = len(starts) - 1
    if starts[-1] <= batch_size:
        return [slice(0, group_count)]
    split_points = np.searchsorted(starts, np.arange(batch_size, starts[-1], batch_size)).tolist()
    edges = sorted({0, *split_points, group_count})
    return [slice(first, stop) for first, stop in pairwise(edges)]
