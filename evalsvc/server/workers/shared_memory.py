"""Sharing a large upload with a worker through a mapped file, so that no process copies it."""

import io
import mmap
import os
import pickle
import tempfile


class SharedBuffer:
    """An append-only temporary file that another process can map."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._view: memoryview | None = None
        self.descriptor = self._file.fileno()

    @property
    def capacity(self) -> int:
        return os.fstat(self.descriptor).st_size

    def append(self, chunk: bytes | bytearray) -> None:
        """Write `chunk` at the end of the buffer."""
        self._file.write(chunk)

    def get_view(self) -> memoryview:
        """Return a read-only view of the content. Do not append afterwards."""
        if self._view is None:
            self._file.flush()
            size = self._file.tell()
            self._view = memoryview(mmap.mmap(self.descriptor, size, access=mmap.ACCESS_READ))
        return self._view

    def reset_position(self) -> None:
        """Reset the buffer but keep its pages, since new ones take five times as long to fill."""
        self._view = None
        self._file.seek(0)

    def close(self) -> None:
        """Close the underlying file."""
        self._view = None
        self._file.close()


class UploadPickler(pickle.Pickler):
    """A pickler that stores `upload` as its size, and other memoryviews as bytes."""

    def __init__(self, file: io.BufferedIOBase, upload: memoryview | None) -> None:
        super().__init__(file)
        self._upload = upload

    def persistent_id(self, value: object) -> int | bytes | None:
        if not isinstance(value, memoryview):
            return None
        return len(value) if value is self._upload else value.tobytes()


class UploadUnpickler(pickle.Unpickler):
    """An unpickler that restores the memoryviews from `UploadPickler`."""

    def __init__(self, file: io.BufferedIOBase, upload: mmap.mmap | None) -> None:
        super().__init__(file)
        self._upload = upload or b""

    def persistent_load(self, reference: int | bytes) -> memoryview:
        if isinstance(reference, bytes):
            return memoryview(reference)
        return memoryview(self._upload)[:reference]
