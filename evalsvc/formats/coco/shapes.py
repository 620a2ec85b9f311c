"""Lazy readers for `segmentation` and `keypoints`, which are decoded only when evaluated."""

from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np

from evalsvc.formats.json.records import Columns, map_records
from evalsvc.formats.masks import (
    CompressedMasks,
    Polygons,
    RawMask,
    Rle,
    measure_masks,
    rasterize_masks,
)
from evalsvc.geometry.boxes import Boxes
from evalsvc.geometry.keypoints import Keypoints
from evalsvc.io.source import Content
from evalsvc.runtime.compute import BoolArray, Float64Array, IndexArray, compile_kernel
from evalsvc.schemas.option_types import IouType
from evalsvc.structures.raw import DecodedShapes, RawShapes, are_valid_coordinates, is_out_of_range
from evalsvc.structures.validation import raise_if_any


class SegmentationRecord(msgspec.Struct, gc=False):
    """The `segmentation` field of a record."""

    segmentation: Polygons | Rle | None = None

    def to_mask(self) -> RawMask:
        """Return the polygons as arrays, the RLE, or None if there is no segmentation."""
        match self.segmentation:
            case list(polygons):
                return list(map(_to_float_array, polygons))
            case Rle(size, str(counts)) if counts.startswith("b'"):
                # `str(counts)` adds b'' and doubles backslashes. RLE never contains a quote.
                return Rle(size, counts[2:].removesuffix("'").replace("\\\\", "\\"))
        return self.segmentation


class _Pose(NamedTuple):
    numbers: Float64Array
    declared_count: float | None


class KeypointRecord(msgspec.Struct, gc=False):
    """The keypoint fields of a record."""

    keypoints: list[float]
    num_keypoints: float | None = None

    def to_pose(self) -> _Pose:
        """Return `keypoints` as a flat array, with `num_keypoints`."""
        return _Pose(_to_float_array(self.keypoints), self.num_keypoints)


def _to_float_array(numbers: list[float]) -> Float64Array:
    return np.fromiter(numbers, np.float64, len(numbers))


def make_shape_readers(content: Content, root: str, decoded: Columns) -> dict[IouType, RawShapes]:
    """Return lazy mask and keypoint readers for the JSON array in `content`, by IoU type.

    `decoded` has the shape columns that `DuckDbRecordReader` parsed along with the boxes. `root` is
    the path of the array in error messages.
    """
    return {
        "segm": _CocoMasks(content, root, decoded),
        "keypoints": _CocoKeypoints(content, root, decoded),
    }


@dataclass(frozen=True)
class _CocoShapeSource:
    content: Content
    root: str
    decoded: Columns


class _CocoMasks(_CocoShapeSource):
    def read_shapes(
        self, rows: IndexArray, image_sizes: Float64Array, fallback: Boxes | None
    ) -> DecodedShapes:
        def get_location(index: int) -> str:
            return f"{self.root}[{rows[index]}].segmentation"

        if "mask_text" in self.decoded:
            compressed = self._select_compressed_masks(rows)
            second_characters = compressed.text.take(compressed.start + 1, mode="clip")
            if not (second_characters == ord("'")).any():  # as in b'...'
                return measure_masks(compressed, image_sizes, get_location)
        masks = map_records(
            self.content, SegmentationRecord, self.root, transform=SegmentationRecord.to_mask
        )
        raw_masks = [masks[row] for row in rows.tolist()]
        if fallback is None:
            raise_if_any(
                np.array([not mask for mask in raw_masks], np.bool_),
                "invalid_mask",
                lambda index: f"{get_location(index)} is missing or empty",
                advice="For iou_type=segm, add a segmentation to these records or remove them.",
            )
        return rasterize_masks(raw_masks, image_sizes, fallback, get_location)

    def _select_compressed_masks(self, rows: IndexArray) -> CompressedMasks:
        lengths = self.decoded["mask_length"]
        stop = np.cumsum(lengths, dtype=np.int64).take(rows)
        return CompressedMasks(
            text=np.require(self.decoded["mask_text"], requirements="W"),
            start=stop - lengths.take(rows),
            stop=stop,
            declared_size=self.decoded["mask_size"].take(rows, axis=0),
        )


class _CocoKeypoints(_CocoShapeSource):
    def read_shapes(
        self, rows: IndexArray, image_sizes: Float64Array, fallback: Boxes | None
    ) -> DecodedShapes:
        numbers = self.decoded.get("keypoints")
        declared_counts = np.full(len(rows), np.nan)
        if numbers is None or numbers.shape[1] % 3:
            numbers, declared_counts = self._decode_keypoints(rows)
        elif len(rows) < len(numbers):
            numbers = numbers.take(rows, axis=0)
        if not are_valid_coordinates(numbers):
            self._reject_invalid_keypoints(
                is_out_of_range(numbers),
                rows,
                "has a coordinate that is out of range or not finite",
            )

        points = np.require(numbers, requirements="W").reshape(len(rows), numbers.shape[1] // 3, 3)
        unlabelled = np.where(
            np.isnan(declared_counts), _find_unlabeled_poses(points), declared_counts == 0
        )
        return DecodedShapes(Keypoints(points), is_unlabelled=unlabelled)

    def _decode_keypoints(self, rows: IndexArray) -> tuple[Float64Array, Float64Array]:
        """Return the (N, 3 * K) keypoints of `rows`, and their (N,) `num_keypoints` or NaN."""
        all_poses = map_records(
            self.content, KeypointRecord, self.root, transform=KeypointRecord.to_pose
        )
        poses = [all_poses[row] for row in rows.tolist()]
        lengths = np.array([len(pose.numbers) for pose in poses], np.int64)
        is_malformed = (lengths % 3 > 0) | (lengths == 0)
        self._reject_invalid_keypoints(
            is_malformed, rows, "must contain x, y and visibility for each point"
        )
        point_count = int(np.median(lengths)) // 3 if poses else 1
        reason = f"must have {point_count} points, as the other records do"
        self._reject_invalid_keypoints(lengths != 3 * point_count, rows, reason)

        numbers = np.array([pose.numbers for pose in poses]).reshape(len(poses), 3 * point_count)
        return numbers, np.array([pose.declared_count for pose in poses], np.float64)

    def _reject_invalid_keypoints(
        self, is_invalid: BoolArray | np.bool_, rows: IndexArray, reason: str
    ) -> None:
        raise_if_any(
            is_invalid,
            "invalid_keypoints",
            lambda index: f"{self.root}[{rows[index]}].keypoints {reason}",
        )


@compile_kernel
def _find_unlabeled_poses(points: Float64Array) -> BoolArray:
    is_unlabeled = np.ones(len(points), np.bool_)
    for row in range(len(points)):
        for visibility in points[row, :, 2]:
            if visibility > 0:
                is_unlabeled[row] = False
                break
    return is_unlabeled
