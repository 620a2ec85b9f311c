"""Fast path for a list of COCO box results. Other lists are serialized to JSON and parsed."""

import struct
from collections.abc import Sequence

import msgspec
import numpy as np

from evalsvc.formats.coco.results import COCO_FIELDS
from evalsvc.formats.coco.shapes import make_shape_readers
from evalsvc.formats.json.columns import make_box_column
from evalsvc.formats.json.records import Box
from evalsvc.runtime.compute import Float64Array, Int64Array
from evalsvc.structures.categorical import Categorical
from evalsvc.structures.raw import RawBoxes, RawPredictions, make_record_locator

_CHUNK_RECORD_COUNT = 512  # a chunk fits in a core's cache


class _BoxOnlyResult(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    image_id: int
    category_id: int
    score: float
    bbox: Box
    # `loadRes` may have added these.
    id: object = None
    area: object = None
    iscrowd: object = None


def read_box_records(records: list[object], root: str) -> RawPredictions | None:
    """Convert `records` to columns, or return None unless all are boxes with integer ids.

    `root` names the list in error messages.
    """
    record_count = len(records)
    image = np.empty(record_count, np.int64)
    label = np.empty(record_count, np.int64)
    score = np.empty(record_count)
    boxes = np.empty((record_count, 4))
    try:
        for start in range(0, record_count, _CHUNK_RECORD_COUNT):
            rows = slice(start, start + _CHUNK_RECORD_COUNT)
            chunk = msgspec.convert(records[rows], list[_BoxOnlyResult])
            _fill_column(image[rows], [record.image_id for record in chunk])
            _fill_column(label[rows], [record.category_id for record in chunk])
            _fill_column(score[rows], [record.score for record in chunk])
            boxes[rows] = make_box_column([record.bbox for record in chunk])
    except msgspec.ValidationError, OverflowError, struct.error:
        return None
    empty_records = b"[" + b"{}," * (record_count - 1) + b"{}]"
    return RawPredictions(
        format="coco",
        image=Categorical.from_values(image),
        label=Categorical.from_values(label),
        locate=make_record_locator(root, COCO_FIELDS),
        boxes=RawBoxes(boxes, "xywh"),
        shapes=make_shape_readers(empty_records, root, decoded={}),
        absent_iou_types=frozenset({"segm", "keypoints"}),
        score=score,
    )


def _fill_column(column: Int64Array | Float64Array, numbers: Sequence[float]) -> None:
    """Copy `numbers` into `column`, twice as fast as NumPy assignment."""
    struct.pack_into(f"{len(numbers)}{column.dtype.char}", column.data, 0, *numbers)
