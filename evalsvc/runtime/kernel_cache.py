"""The disk cache of compiled kernels.

Numba's own cache watches only the file that defines a kernel, so it runs stale machine code after
a change to a callee, and it loads corrupt files. This one names its directory after all the source
that a kernel may use, and stores each signature in one file with a checksum.
"""

import hashlib
import os
import pickle
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import serialize
from numba.core.caching import CompileResultCacheImpl, NullCache
from numba.core.runtime.nrt import rtsys
from platformdirs import user_cache_path

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_SHARED_SOURCES = ("limits.py", "runtime/compute.py", "geometry/**/*.py")
_ENGINE_SOURCES = ("engine/**/*.py",)
_TOOLCHAIN = f"{sys.version} {numba.__version__} {np.__version__}"
_HASH_LENGTH = 16
_MAX_UNUSED_SECONDS = 30 * 24 * 3600


class KernelCache(NullCache, CompileResultCacheImpl):
    """Replaces a dispatcher's cache. A missing, corrupt or unwritable file is a cache miss."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._code = function.__code__

    def load_overload(self, sig: object, target_context: Any) -> object:
        """Return the cached compilation for signature `sig`, or None on a cache miss."""
        # Numba would first import its whole compiler. Machine code needs only the runtime.
        rtsys.initialize(target_context)
        try:
            content = self._get_path(sig, target_context.codegen()).read_bytes()
        except OSError, RuntimeError:  # RuntimeError: the user has no home directory
            return None
        checksum, payload = content[:_HASH_LENGTH], content[_HASH_LENGTH:]
        if checksum != _compute_hash(payload).encode():
            return None
        return self.rebuild(target_context, pickle.loads(payload))  # type: ignore[no-untyped-call]

    def save_overload(self, sig: object, cres: Any) -> None:
        """Store the compilation `cres` for signature `sig`. Write errors are ignored."""
        if cres.library.has_dynamic_globals:  # addresses that are valid only in this process
            return
        payload = serialize.dumps(self.reduce(cres))  # type: ignore[no-untyped-call]
        with suppress(OSError, RuntimeError):
            path = self._get_path(sig, cres.codegen)
            path.parent.mkdir(parents=True, exist_ok=True)
            # The checksum also covers a reader that overlaps this write.
            path.write_bytes(_compute_hash(payload).encode() + payload)
            _remove_unused_directories(path.parent.parent)

    def _get_path(self, signature: object, codegen: Any) -> Path:
        code = self._code
        key = f"{code.co_firstlineno} {signature} {codegen.magic_tuple()}"  # the last is the CPU
        source = Path(code.co_filename)
        file_name = f"{source.stem}.{code.co_name}-{_compute_hash(key.encode())}.bin"
        return _get_cache_directory(source) / file_name


@cache
def _get_cache_directory(source: Path) -> Path:
    """Return a directory named by the hash of all source that kernels in `source` may call.

    That is `source`, the shared sources, and `engine` unless `source` is in `geometry`.
    """
    is_geometry = source.is_relative_to(_PACKAGE_DIRECTORY / "geometry")
    patterns = _SHARED_SOURCES if is_geometry else _SHARED_SOURCES + _ENGINE_SOURCES
    sources = sorted({source, *_find_sources(patterns)})
    name = _compute_hash("".join([_TOOLCHAIN, *map(_hash_file, sources)]).encode())
    root = os.environ.get("NUMBA_CACHE_DIR") or user_cache_path("evalsvc").expanduser()
    directory = Path(root, "kernels", name)
    with suppress(OSError):
        os.utime(directory)  # marks it as in use
    return directory


@cache
def _find_sources(patterns: tuple[str, ...]) -> list[Path]:
    return [path for pattern in patterns for path in _PACKAGE_DIRECTORY.glob(pattern)]


@cache
def _remove_unused_directories(root: Path) -> None:
    for directory in root.glob("[0-9a-f]" * _HASH_LENGTH):
        if time.time() - directory.stat().st_mtime > _MAX_UNUSED_SECONDS:
            shutil.rmtree(directory, ignore_errors=True)


@cache
def _hash_file(path: Path) -> str:
    return _compute_hash(path.read_bytes())


def _compute_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_HASH_LENGTH]
