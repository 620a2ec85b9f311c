"""Export of predictions as COCO results JSON."""

from collections.abc import Iterator
from functools import cache

import msgspec
import numpy as np

from evalsvc.engine.columns import Detections
from evalsvc.structures.tables import ClassTable, ImageInfoTable

_CHUNK_ROW_COUNT = 10_000


def encode_coco_results(
    detections: Detections, images: ImageInfoTable, classes: ClassTable
) -> Iterator[bytes]:
    """Yield `detections` as chunks of one JSON array, with the ids in `images` and `classes`."""
    # With a bbox, pycocotools would take the area from that and not from the mask.
    is_box_area = np.array_equal(detections.area, detections.boxes.area)
    yield b"["
    for start in range(0, len(detections), _CHUNK_ROW_COUNT):
        stop = min(start + _CHUNK_ROW_COUNT, len(detections))
        chunk = detections.take(np.arange(start, stop, dtype=np.int32))
        sizes = images.sizes[chunk.image]
        fields = {
            "image_id": [images.ids[row] for row in chunk.image.tolist()],
            "category_id": [classes.ids[row] for row in chunk.label.tolist()],
            **chunk.shapes.to_coco(sizes),
            "score": chunk.score.tolist(),
        }
        if is_box_area and "bbox" not in fields:
            fields |= chunk.boxes.to_coco(sizes)
        results = list(map(_make_record_type(tuple(fields)), *fields.values(), strict=False))
        if start:
            yield b","
        yield msgspec.json.encode(results)[1:-1]
    yield b"]"


@cache
def _make_record_type(fields: tuple[str, ...]) -> type[msgspec.Struct]:
    return msgspec.defstruct("Result", fields, gc=False)
