"""Stable bucket sorts, several times faster than NumPy's stable sort."""

import numpy as np
from numpy.typing import NDArray

from evalsvc.runtime.compute import (
    Float64Array,
    IndexArray,
    Int64Array,
    batch_groups,
    compile_kernel,
    map_in_parallel,
)

_UInt32Array = NDArray[np.uint32]

_MAX_BUCKETS = 4096  # their cursors and write positions stay in a core's cache
_INSERTION_SORT_MAX_KEYS = 12
_BATCH_ROWS = 60_000


@compile_kernel
def compute_group_starts(group: IndexArray, group_count: int) -> IndexArray:
    """Return the (group_count + 1,) offsets at which each group starts once `group` is sorted."""
    starts = np.zeros(group_count + 1, np.int32)
    for group_index in group:
        starts[group_index + 1] += 1
    for index in range(group_count):
        starts[index + 1] += starts[index]
    return starts


def argsort_by_group(
    group: IndexArray, starts: IndexArray, rows: IndexArray | None = None
) -> IndexArray:
    """Stably sort the permutation `rows` (default: file order) by `group`.

    `starts` is the result of `compute_group_starts` for `group`.
    """
    order = np.empty_like(group)
    rows = np.arange(len(group), dtype=np.int32) if rows is None else rows
    # Unsigned indices need no check for negative values.
    _scatter_by_group(rows.view(np.uint32), group.view(np.uint32), starts.astype(np.uint32), order)
    return order


@compile_kernel
def _scatter_by_group(
    rows: _UInt32Array, group: _UInt32Array, cursors: _UInt32Array, order: IndexArray
) -> None:
    for index in range(len(rows)):
        row = rows[index]
        group_index = group[row]
        position = cursors[group_index]
        cursors[group_index] = position + 1
        order[position] = row


def sort_rows(
    rows: IndexArray, group: IndexArray, group_count: int, value: Float64Array, *, descending: bool
) -> IndexArray:
    """Sort a permutation `rows` by group and then by value. Ties keep their order in `rows`."""
    bits = value.view(np.int64)
    sign = -1 if descending else 1
    if not len(rows):
        return rows
    # Split groups coarsely by value first, so that a single group also uses all cores.
    split_count = max(min(_MAX_BUCKETS // 8, len(rows) // 64) // group_count, 1)
    bucket = group if split_count == 1 else _assign_coarse_buckets(group, bits, sign, split_count)
    starts = compute_group_starts(bucket, group_count * split_count)
    order = argsort_by_group(bucket, starts, rows)
    map_in_parallel(
        lambda batch: _sort_buckets(order, starts[batch.start : batch.stop + 1], bits, sign),
        batch_groups(starts, _BATCH_ROWS),
    )
    return order


@compile_kernel
def _to_sort_key(bits: int, sign: int) -> int:
    """Return an integer with the ordering of the float with these `bits`; -0.0 equals 0.0."""
    magnitude = bits & 0x7FFF_FFFF_FFFF_FFFF
    return sign * (magnitude if bits >= 0 else -magnitude)


@compile_kernel
def _compute_bucket_shift(low: int, high: int, max_buckets: int) -> int:
    """Return the minimum shift that maps [low, high] to at most `max_buckets` (>= 2) values."""
    shift = 63
    while shift > 0 and 0 <= (high >> (shift - 1)) - (low >> (shift - 1)) < max_buckets:
        shift -= 1
    return shift


@compile_kernel
def _assign_coarse_buckets(
    group: IndexArray, bits: Int64Array, sign: int, split_count: int
) -> IndexArray:
    low = high = _to_sort_key(bits[0], sign)
    for row in range(len(bits)):
        low = min(low, _to_sort_key(bits[row], sign))
        high = max(high, _to_sort_key(bits[row], sign))
    shift = _compute_bucket_shift(low, high, split_count)
    bucket = np.empty_like(group)
    for row in range(len(bits)):
        bucket[row] = (
            group[row] * split_count + (_to_sort_key(bits[row], sign) >> shift) - (low >> shift)
        )
    return bucket


@compile_kernel
def _sort_buckets(order: IndexArray, starts: IndexArray, bits: Int64Array, sign: int) -> None:
    """Partition each bucket repeatedly, then finish the small buckets with an insertion sort."""
    rows = order[starts[0] : starts[-1]]
    keys = np.empty(len(rows), np.int64)
    scratch_keys = np.empty(len(rows), np.int64)
    scratch_rows = np.empty_like(rows)
    cursors = np.empty(_MAX_BUCKETS, np.int32)
    pending = np.empty((len(rows) // _INSERTION_SORT_MAX_KEYS + 1, 2), np.int64)
    for index in range(len(rows)):
        keys[index] = _to_sort_key(bits[rows[index]], sign)
    for bucket in range(len(starts) - 1):
        begin = starts[bucket] - starts[0]
        end = starts[bucket + 1] - starts[0]
        pending[0, 0] = begin
        pending[0, 1] = end
        pending_count = 1 if end - begin > _INSERTION_SORT_MAX_KEYS else 0
        while pending_count:
            pending_count -= 1
            first = pending[pending_count, 0]
            stop = pending[pending_count, 1]
            bucket_count = _partition_bucket(
                keys[first:stop], rows[first:stop], scratch_keys, scratch_rows, cursors
            )
            for sub_bucket in range(bucket_count):
                start = cursors[sub_bucket - 1] if sub_bucket else 0
                if cursors[sub_bucket] - start > _INSERTION_SORT_MAX_KEYS:
                    pending[pending_count, 0] = first + start
                    pending[pending_count, 1] = first + cursors[sub_bucket]
                    pending_count += 1
        _sort_by_insertion(keys[begin:end], rows[begin:end])


@compile_kernel
def _partition_bucket(
    keys: Int64Array,
    rows: IndexArray,
    scratch_keys: Int64Array,
    scratch_rows: IndexArray,
    cursors: IndexArray,
) -> int:
    """Partition `keys` into equal-width buckets, set `cursors` to their ends, return the count."""
    low = high = keys[0]
    for index in range(len(keys)):
        low = min(low, keys[index])
        high = max(high, keys[index])
    if low == high:
        return 0
    shift = _compute_bucket_shift(low, high, min(3 * len(keys), _MAX_BUCKETS))
    base = low >> shift
    bucket_count = (high >> shift) - (low >> shift) + 1
    cursors[:bucket_count] = 0
    for index in range(len(keys)):
        scratch_keys[index] = keys[index]
        scratch_rows[index] = rows[index]
        cursors[(keys[index] >> shift) - base] += 1
    total = 0
    for bucket in range(bucket_count):
        count = cursors[bucket]
        cursors[bucket] = total
        total += count
    for index in range(len(keys)):
        bucket = (scratch_keys[index] >> shift) - base
        keys[cursors[bucket]] = scratch_keys[index]
        rows[cursors[bucket]] = scratch_rows[index]
        cursors[bucket] += 1
    return int(bucket_count)


@compile_kernel
def _sort_by_insertion(keys: Int64Array, rows: IndexArray) -> None:
    for index in range(1, len(keys)):
        key = keys[index]
        row = rows[index]
        position = index
        while position > 0 and keys[position - 1] > key:
            keys[position] = keys[position - 1]
            rows[position] = rows[position - 1]
            position -= 1
        keys[position] = key
        rows[position] = row
