"""The memory limits that Linux enforces on this process."""

import ctypes
import errno
import gc
import os
import platform
import re
import sys
from contextlib import suppress
from pathlib import Path

lazy import duckdb

from evalsvc.errors import LimitError
from evalsvc.runtime.compute import CORES

if sys.platform == "linux":
    import resource

# RLIMIT_DATA counts each thread's whole stack, though little is used. evalsvc, DuckDB and Arrow
# each start one thread per core.
_STACK_BYTES = (3 * CORES + 8) * 8 * 1024**2
# What Python, Rust, C++ and the loader write to standard error when an allocation fails.
ALLOCATION_FAILURE_PATTERN = re.compile("MemoryError|allocat|bad_alloc|failed to map")


def limit_memory_growth(size: int) -> None:
    """Make allocations fail once this process has grown by more than `size` bytes."""
    if sys.platform == "linux":
        _set_limit(os.getpid(), _get_allocated_bytes() + _STACK_BYTES + size)
        with suppress(OSError):  # make the OOM killer select this process, not its parent
            Path("/proc/self/oom_score_adj").write_text("1000")


def apply_remaining_memory_limit(pid: int) -> None:
    """Limit process `pid` to the unused part of this process's memory limit."""
    if sys.platform == "linux":
        limit, _ = resource.getrlimit(resource.RLIMIT_DATA)
        if limit != resource.RLIM_INFINITY:
            _set_limit(pid, max(limit - _get_allocated_bytes(), 1))


def _set_limit(pid: int, size: int) -> None:
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    if soft_limit != resource.RLIM_INFINITY:
        size = min(size, soft_limit)
    resource.prlimit(pid, resource.RLIMIT_DATA, (size, hard_limit))


def _get_allocated_bytes() -> int:
    data_pages = int(Path("/proc/self/statm").read_text().split()[5])
    return data_pages * resource.getpagesize()


def make_memory_limit_error(max_bytes: int) -> LimitError:
    """Return the error for a request that exceeds its memory limit of `max_bytes`."""
    return LimitError(
        "too_large_for_memory",
        f"This request needs more than {max_bytes:,} bytes, the memory limit per request. "
        "Reduce the size of the input, or increase EVALSVC_MEMORY_BYTES on the service.",
    )


def is_out_of_memory(error: BaseException | None) -> bool:
    """Detect each library's out-of-memory error, also when wrapped in a parsing error."""
    match error:
        case None:
            return False
        case MemoryError() | duckdb.OutOfMemoryException() | OSError(errno=errno.ENOMEM):
            return True
        case RuntimeError(args=("can't start new thread",)):
            return True
    return is_out_of_memory(error.__context__)


def configure_allocator() -> None:
    """Configure the garbage collector and malloc for a long-running server process."""
    # Restore Python's default, which the CLI increases: reference cycles can retain whole files.
    gc.set_threshold(2000)
    # By default glibc unmaps each large buffer when freed, and the next request page-faults again.
    # On a virtual machine that can be a quarter of a COCO-sized request's time.
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8  # from malloc.h
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 256 * 1024**2)
        mallopt(mmap_max, 0)
        # Arenas do not share freed memory, and the default allows eight per core.
        mallopt(arena_max, 1 + (os.cpu_count() or 1) // 4)
