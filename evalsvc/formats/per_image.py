"""Reader for predictions in torchvision's layout: one record per image, with parallel lists."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from evalsvc.formats.json.columns import make_box_column
from evalsvc.formats.json.records import Box, decode_json, peek_first_record, read_array
from evalsvc.io.source import Source
from evalsvc.runtime.compute import Float64Array, Int64Array
from evalsvc.structures.categorical import Categorical, Key, make_id_column
from evalsvc.structures.raw import (
    FieldKind,
    Locator,
    RawBoxes,
    RawPredictions,
    make_grouped_locator,
)
from evalsvc.structures.validation import raise_if_any

_FIELDS: dict[FieldKind, str] = {
    "label": "labels",
    "box": "boxes",
    "score": "scores",
    "area": "area",
}


class PerImageRecord(msgspec.Struct, gc=False):
    """The predictions of one image. `boxes` is in xyxy format."""

    image_id: Key
    boxes: list[Box]
    labels: list[Key]
    scores: list[float]


class _PerImageChunk(NamedTuple):
    """The concatenated records of consecutive images."""

    ids: NDArray[Any]
    lengths: Int64Array  # (images, 3) lengths of boxes, labels and scores
    label: NDArray[Any]
    box: Float64Array
    score: Float64Array


def is_per_image(source: Source) -> bool:
    """Return whether `source` is a JSON array whose first record has `boxes`."""
    return "boxes" in peek_first_record(source.text)


def read_per_image(source: Source) -> RawPredictions:
    """Read `source`. Raises InputError if a record is invalid or its lists differ in length."""
    return _merge_chunks(
        read_array(source.text, _read_chunk, PerImageRecord, source.role), source.role
    )


def _merge_chunks(chunks: Sequence[_PerImageChunk], root: str) -> RawPredictions:
    merged = _PerImageChunk(*(np.concatenate(column) for column in zip(*chunks, strict=True)))

    def format_length_error(row: int) -> str:
        boxes, labels, scores = merged.lengths[row]
        return (
            f"{root}[{row}] has {boxes} boxes, {labels} labels and {scores} scores, "
            "but the three lengths must be equal"
        )

    raise_if_any(
        merged.lengths.min(axis=1) != merged.lengths.max(axis=1),
        "invalid_record",
        format_length_error,
    )

    counts = merged.lengths[:, 0]
    return RawPredictions(
        format="per_image",
        image=Categorical.from_runs(merged.ids, counts),
        label=Categorical.from_values(merged.label),
        locate=make_image_locator(root, counts),
        boxes=RawBoxes(merged.box, "xyxy"),
        score=merged.score,
    )


def make_image_locator(root: str, counts: Sequence[int] | Int64Array) -> Locator:
    """Return a locator for paths such as `root[2].boxes[5]`, from per-image box `counts`."""

    def format_location(record: int, index: int, part: FieldKind) -> str:
        field = f"{_FIELDS[part]}[{index}]" if part in _FIELDS else "image_id"
        return f"{root}[{record}].{field}"

    return make_grouped_locator(counts, format_location)


def _read_chunk(chunk: bytes) -> _PerImageChunk:
    images = decode_json(chunk, list[PerImageRecord])
    lengths = [(len(image.boxes), len(image.labels), len(image.scores)) for image in images]
    return _PerImageChunk(
        make_id_column([image.image_id for image in images]),
        np.array(lengths, np.int64).reshape(-1, 3),
        make_id_column(list(chain.from_iterable(image.labels for image in images))),
        make_box_column(list(chain.from_iterable(image.boxes for image in images))),
        np.fromiter(chain.from_iterable(image.scores for image in images), np.float64),
    )
