"""Run-length encoded (RLE) masks, and their IoU.

Masks are never rasterized: bounding boxes exclude most pairs, and the rest are compared run by run.
"""

from typing import NamedTuple

import numpy as np

from evalsvc.errors import InputError
from evalsvc.geometry import svg
from evalsvc.geometry.boxes import Boxes
from evalsvc.geometry.frames import FrameTransform
from evalsvc.geometry.pairs import (
    Pairs,
    PairSearches,
    SweepIndex,
    append_pair,
    collect_pairs,
    compute_iou_from_areas,
)
from evalsvc.geometry.rle import UInt8Array, count_intersection_pixels, decode_rle, measure_rle
from evalsvc.geometry.shapes import CocoFields, SearchTargets, StoredColumns
from evalsvc.runtime.compute import (
    BoolArray,
    Float64Array,
    IndexArray,
    Int64Array,
    compile_inline_kernel,
    compile_kernel,
    map_in_parallel,
    split_rows,
)
from evalsvc.schemas.options import Scoring

_STORED_COLUMNS = (
    "outline_text",
    "outline_start",
    "outline_stop",
    "outline_area",
    "outline_bounds",
)
_MAX_SVG_GRID_SIZE = 320  # a larger mask is subsampled for drawing


class Masks(NamedTuple):
    """N masks, where mask n is the COCO compressed RLE `text[start[n]:stop[n]]`.

    Implements `Shapes`.
    """

    text: UInt8Array
    start: Int64Array
    stop: Int64Array
    area: Float64Array  # in pixels
    corners: Float64Array  # (N, 4) xyxy around the set pixels

    @property
    def bounds(self) -> Boxes:
        return Boxes.from_corners(self.corners[:, :2], self.corners[:, 2:])

    def take(self, rows: IndexArray) -> Masks:
        return Masks(
            self.text,
            self.start.take(rows),
            self.stop.take(rows),
            self.area.take(rows),
            self.corners.take(rows, axis=0),
        )

    def to_image_coordinates(self, transform: FrameTransform, image: IndexArray) -> Masks:
        """Raise InputError: masks must be in original image coordinates."""
        detail = (
            "frame is not supported for masks. Resize the masks to the original image, and set "
            "frame=original."
        )
        raise InputError("not_applicable", detail)

    def apply_scoring_options(self, scoring: Scoring, role: str) -> Masks:
        return self

    def find_pairs(
        self, annotations: SearchTargets[Masks], searches: PairSearches, min_iou: float
    ) -> Pairs:
        buffers = _DecodeBuffers(
            _allocate_run_buffer(self, searches.row),
            _allocate_run_buffer(annotations.shapes, slice(None)),
        )
        return collect_pairs(
            searches,
            lambda pairs: _search_pairs(
                annotations.sweep, annotations.shapes, self, searches, min_iou, pairs, buffers
            ),
        )

    def to_coco(self, image_sizes: Float64Array) -> CocoFields:
        rows = zip(image_sizes.astype(int).tolist(), self.start, self.stop, strict=True)
        segmentations = [
            {"size": [height, width], "counts": self.text[start:stop].tobytes().decode()}
            for (width, height), start, stop in rows
        ]
        return {"segmentation": segmentations}

    def to_svg(self, image_sizes: Float64Array) -> list[str]:
        heights = image_sizes[:, 1].astype(int).tolist()
        return [_format_contour_path(self, row, height) for row, height in enumerate(heights)]

    def compact_buffer(self) -> Masks:
        """Return the same masks with a `text` that has only their strings, in row order."""
        text = self.text.data
        spans = zip(self.start.tolist(), self.stop.tolist(), strict=True)
        compacted = bytearray().join(text[start:stop] for start, stop in spans)
        lengths = self.stop - self.start
        stop = np.cumsum(lengths)
        return self._replace(
            text=np.frombuffer(compacted, np.uint8), start=stop - lengths, stop=stop
        )

    def to_columns(self) -> StoredColumns:
        columns = self.text, self.start, self.stop, self.area, self.corners
        return dict(zip(_STORED_COLUMNS, columns, strict=True))

    @classmethod
    def from_columns(cls, columns: StoredColumns) -> Masks:
        return cls(*(columns[name] for name in _STORED_COLUMNS))


class _DecodeBuffers(NamedTuple):
    """Buffers for the decoded runs of one pair of masks."""

    prediction: IndexArray
    annotation: IndexArray


def _allocate_run_buffer(masks: Masks, rows: IndexArray | slice) -> IndexArray:
    """Return a buffer for the runs of any one of `rows`: each run takes at least one byte."""
    return np.empty((masks.stop[rows] - masks.start[rows]).max(initial=0), np.int32)


def _format_contour_path(masks: Masks, row: int, height: int) -> str:
    ends = _allocate_run_buffer(masks, slice(row, row + 1))
    run_count = decode_rle(masks.text, masks.start[row], masks.stop[row], ends)
    left, top, right, bottom = masks.corners[row].astype(int).tolist()
    x_edges = _compute_grid_edges(left, right)
    y_edges = _compute_grid_edges(top, bottom)
    pixels = np.add.outer(np.multiply(x_edges[:-1], height), y_edges[:-1])
    is_set = np.searchsorted(ends[:run_count], pixels, side="right") % 2 == 1
    return "".join(
        svg.format_polygon((x_edges[column], y_edges[grid_row]) for column, grid_row in contour)
        for contour in svg.trace_contours(is_set.T)
    )


def _compute_grid_edges(low: int, high: int) -> list[int]:
    step = (high - low) // (_MAX_SVG_GRID_SIZE + 1) + 1
    return [*range(low, high, step), high]


def build_masks(
    text: UInt8Array, start: Int64Array, stop: Int64Array, sizes: Int64Array
) -> tuple[Masks, BoolArray]:
    """Return the masks with their areas and bounds, and an (N,) mask of the corrupt ones.

    `sizes` is the (N, 2) width and height of each mask's image. A corrupt mask's values are
    undefined.
    """
    count = len(sizes)
    masks = Masks(text, start, stop, np.zeros(count), np.zeros((count, 4)))
    is_corrupt = np.zeros(count, np.bool_)
    map_in_parallel(
        lambda rows: _measure_masks(
            masks, rows.start, rows.stop, sizes, _allocate_run_buffer(masks, rows), is_corrupt
        ),
        split_rows(count),
    )
    return masks, is_corrupt


@compile_kernel
def _measure_masks(
    masks: Masks, first: int, stop: int, sizes: Int64Array, ends: IndexArray, is_corrupt: BoolArray
) -> None:
    for row in range(first, stop):
        width = sizes[row, 0]
        height = sizes[row, 1]
        run_count = _decode_mask(masks, row, ends)
        is_corrupt[row] = run_count == 0 or ends[run_count - 1] != width * height
        masks.area[row] = measure_rle(ends, run_count, height, masks.corners, row)


@compile_kernel
def _search_pairs(
    index: SweepIndex,
    annotations: Masks,
    masks: Masks,
    searches: PairSearches,
    min_iou: float,
    pairs: Pairs,
    buffers: _DecodeBuffers,
) -> int:
    pair_count = other_run_count = 0
    decoded_gt_index = -1
    for search, row in enumerate(searches.row):
        area = masks.area[row]
        run_count = 0  # 0 until the detection is decoded
        for slot in range(searches.first[search], searches.stop[search]):
            other = index.row[slot]
            other_area = annotations.area[other]
            max_intersection = min(
                _intersect_bounds(masks.corners, row, index, slot), area, other_area
            )
            if (
                max_intersection == 0
                or compute_iou_from_areas(max_intersection, area, other_area, index.crowd[slot])
                < min_iou
            ):
                continue
            if run_count == 0:
                run_count = _decode_mask(masks, row, buffers.prediction)
            if other != decoded_gt_index:  # consecutive detections often share it
                decoded_gt_index = other
                other_run_count = _decode_mask(annotations, other, buffers.annotation)
            intersection = count_intersection_pixels(
                buffers.prediction, run_count, buffers.annotation, other_run_count
            )
            iou = compute_iou_from_areas(intersection, area, other_area, index.crowd[slot])
            if iou >= min_iou:
                pair_count = append_pair(pairs, pair_count, search, other, iou)
    return pair_count


@compile_kernel
def _decode_mask(masks: Masks, row: int, ends: IndexArray) -> int:
    return decode_rle(masks.text, masks.start[row], masks.stop[row], ends)


@compile_inline_kernel
def _intersect_bounds(corners: Float64Array, row: int, index: SweepIndex, slot: int) -> float:
    width: float = min(corners[row, 2], index.right[slot]) - max(corners[row, 0], index.left[slot])
    height: float = min(corners[row, 3], index.bottom[slot]) - max(corners[row, 1], index.top[slot])
    return max(width, 0.0) * max(height, 0.0)
