"""Reader for the result.json that Darknet's `detector test -out` writes."""

import re
from itertools import chain

import msgspec
import numpy as np

from evalsvc.formats.json.records import decode_json, peek_first_record, read_array
from evalsvc.io.source import Content, Source
from evalsvc.structures.categorical import Categorical, Key, make_id_column
from evalsvc.structures.raw import FieldKind, RawBoxes, RawPredictions, make_grouped_locator
from evalsvc.structures.tables import ClassTable

_FIELDS: dict[FieldKind, str] = {
    "label": "class_id",
    "box": "relative_coordinates",
    "score": "confidence",
}
_FIRST_FRAME = re.compile(rb'\s*\[\s*\{[^{]{0,5000}"objects"\s*:')
_PATH_WITH_BACKSLASH = re.compile(rb'"filename":\s*"[^"\\\n]*\\[^"\n]*"')
_LIKELY_ESCAPES = re.compile(rb'\\([\\/"]|u[0-9a-fA-F]{4})')


class DarknetCoordinates(msgspec.Struct, gc=False):
    """A box in normalized cxcywh format."""

    center_x: float
    center_y: float
    width: float
    height: float


class DarknetDetection(msgspec.Struct, gc=False):
    """An entry of a frame's `objects`."""

    class_id: int
    relative_coordinates: DarknetCoordinates
    confidence: float
    name: str | None = None


class DarknetFrame(msgspec.Struct, gc=False):
    """The detections of one image or video frame."""

    objects: list[DarknetDetection]
    frame_id: int = 0
    filename: str | None = None  # a video's frames have none


def is_darknet(source: Source) -> bool:
    """Return whether `source` is a JSON array whose first record has `objects`."""
    return bool(_FIRST_FRAME.match(source.text)) or "objects" in peek_first_record(source.text)


def _escape_windows_paths(content: Content) -> Content:
    """Escape the backslashes that Darknet leaves in Windows paths, as in `\\new`."""

    def escape_path(path: re.Match[bytes]) -> bytes:
        is_unescaped = b"\\" in _LIKELY_ESCAPES.sub(b"", path[0])
        return path[0].replace(b"\\", b"\\\\") if is_unescaped else path[0]

    return _PATH_WITH_BACKSLASH.sub(escape_path, content) if b"\\" in bytes(content) else content


def read_darknet(source: Source) -> RawPredictions:
    """Read the predictions and class names in `source`. Raises InputError if it is invalid."""
    names: dict[Key, str | None] = {}

    def read_chunk(chunk: bytes) -> tuple[np.ndarray, ...]:
        frames = decode_json(chunk, list[DarknetFrame])
        detections = [annotation for frame in frames for annotation in frame.objects]
        names.update({detection.class_id: detection.name for detection in detections})
        boxes = map(
            msgspec.structs.astuple, (detection.relative_coordinates for detection in detections)
        )
        return (
            make_id_column([frame.filename or frame.frame_id for frame in frames]),
            np.array([len(frame.objects) for frame in frames], np.int64),
            make_id_column([detection.class_id for detection in detections]),
            np.fromiter(chain.from_iterable(boxes), np.float64).reshape(-1, 4),
            np.array([detection.confidence for detection in detections], np.float64),
        )

    def format_location(frame: int, index: int, part: FieldKind) -> str:
        field = f"objects[{index}].{_FIELDS[part]}" if part in _FIELDS else "filename"
        return f"{source.role}[{frame}].{field}"

    chunks = read_array(_escape_windows_paths(source.text), read_chunk, DarknetFrame, source.role)
    images, counts, label, box, score = (
        np.concatenate(column) for column in zip(*chunks, strict=True)
    )
    return RawPredictions(
        format="darknet",
        image=Categorical.from_runs(images, counts),
        label=Categorical.from_values(label),
        locate=make_grouped_locator(counts, format_location),
        boxes=RawBoxes(box, "cxcywh_normalized"),
        score=score,
        classes=ClassTable(list(names), list(names.values())),
    )
