"""A sample of images on which many box encodings are evaluated in one pass."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, get_args

import numpy as np

from evalsvc.engine.columns import Annotations, Detections
from evalsvc.engine.matching import match_detections
from evalsvc.engine.outcomes import Outcomes
from evalsvc.engine.protocols.base import COCO_AREA_RANGES, Protocol, make_ap_metric
from evalsvc.engine.sorting import compute_group_starts
from evalsvc.engine.summary import compute_metrics
from evalsvc.formats.normalization import are_normalized
from evalsvc.geometry.box_formats import decode_boxes, is_normalized, is_one_based
from evalsvc.geometry.boxes import Boxes
from evalsvc.geometry.frames import LETTERBOX_STRIDE, Frame
from evalsvc.geometry.shapes import Shapes
from evalsvc.loading.coordinates import convert_and_clip_boxes, get_scaling_sizes
from evalsvc.loading.predictions import JoinedPredictions
from evalsvc.runtime.compute import BoolArray, Float64Array, IndexArray, Int64Array
from evalsvc.schemas.option_types import SQUARE_FRAMES, BoxFormat, IouType

_SQUARE_SIZES = (300, *range(224, 833, 32), 896, 960, 1000, 1024, 1088, 1280, 1536, 1920)
_RECTANGULAR_SIZES = ((640, 360), (640, 384), (640, 480), (1280, 720), (1333, 800), (1920, 1080))
_INPUT_SIZES = (*zip(_SQUARE_SIZES, _SQUARE_SIZES, strict=True), *_RECTANGULAR_SIZES)
_SHORTER_AND_LONGER_SIDES = ((800, 1333), (600, 1000), (600, 1024), (320, 640), (1024, 2048))
_FRAME_KINDS = ("letterbox", "resize", "letterbox_topleft", "letterbox_rect")
_PADDED_SQUARES = ("letterbox:640x640", "letterbox_topleft:640x640", "letterbox_rect:640x640")

_MAX_NEGATIVE_SIZE_FRACTION = 0.05  # of all widths and heights
_FAR_EDGE_QUANTILE = 0.95
_MIN_FILL_RATIO = 0.4  # right or bottom box edge over the frame size
_MAX_FILL_RATIO = 1.05

COARSE_SAMPLE_SIZE = 80  # annotations; small, because most evaluations use this sample
FINE_SAMPLE_SIZE = 3000
_MIN_MAP_RATIO = 1.03  # of a sample's mAP
_MIN_MAP_MARGIN = 0.01

_MAX_DETECTIONS = 100
# The higher thresholds distinguish frames of similar size.
CANDIDATE_PROTOCOL = Protocol(
    thresholds=(0.5, 0.7, 0.9),
    max_detections=(_MAX_DETECTIONS,),
    area_ranges={"all": COCO_AREA_RANGES["all"]},
)
MEAN_AP = make_ap_metric(_MAX_DETECTIONS)


class BoxEncoding(NamedTuple):
    """The box format and coordinate frame in which four numbers are interpreted."""

    box_format: BoxFormat
    frame: str


class ClassPairs(NamedTuple):
    """The predicted and ground truth class of each class-agnostic match."""

    key: Int64Array  # the code of the predicted class in the file
    label: IndexArray  # the ground truth label
    image: IndexArray


class SampleEvaluation(NamedTuple):
    """The result of one engine pass in which each encoding is evaluated as a separate class."""

    mean_aps: Float64Array  # per encoding
    outcomes: Outcomes


@dataclass(frozen=True, slots=True)
class ImageSample:
    """A reindexed subset of images, with their annotations and top-scoring predictions."""

    joined: JoinedPredictions
    rows: Int64Array  # indices into the raw predictions
    image: IndexArray  # the sample's image index for each of `rows`
    image_sizes: Float64Array
    annotations: Annotations

    @classmethod
    def from_predictions(
        cls,
        joined: JoinedPredictions,
        annotation_count: int,
        iou_type: IouType = "bbox",
        extra_images: BoolArray | None = None,
    ) -> ImageSample:
        """Sample evenly spaced images with about `annotation_count` annotations.

        The sample also has the images in the mask `extra_images`.
        """
        ground_truth = joined.ground_truth
        image = joined.images.rows
        index = ground_truth.annotations.index
        annotation_counts = np.diff(index.image_start)
        prediction_counts = np.diff(compute_group_starts(image, len(ground_truth.images)))
        usable = np.flatnonzero((annotation_counts > 0) & (prediction_counts > 0))
        target_image_count = max(
            2, annotation_count * len(usable) // max(annotation_counts[usable].sum(), 1)
        )
        images = usable[:: max(math.ceil(len(usable) / target_image_count), 1)]
        if extra_images is not None:
            images = np.union1d(images, usable[extra_images[usable]])
        sample_index = np.full(len(ground_truth.images), -1, np.int32)
        sample_index[images] = np.arange(len(images))

        rows = np.flatnonzero((sample_index >= 0).take(image))
        rows = rows[np.lexsort((-joined.raw.score[rows], image[rows]))]
        rank_in_image = np.arange(len(rows)) - np.searchsorted(image[rows], image[rows])
        rows = rows[
            rank_in_image < np.minimum(1.5 * annotation_counts[image[rows]] + 2, _MAX_DETECTIONS)
        ]

        starts = index.image_start
        annotation_rows = [index.sweep.row[starts[each] : starts[each + 1]] for each in images]
        annotations = ground_truth.load_shapes(iou_type).annotations
        annotations = annotations.take(np.concatenate([np.empty(0, np.int32), *annotation_rows]))
        annotations = replace(
            annotations, image=sample_index[annotations.image], image_count=len(images)
        )
        return cls(
            joined, rows, sample_index[image[rows]], ground_truth.images.sizes[images], annotations
        )

    @property
    def raw_coordinates(self) -> Float64Array:
        return self.joined.boxes.coordinates[self.rows]

    def to_unscaled_boxes(self, box_format: BoxFormat) -> Boxes:
        """Return the boxes decoded as `box_format`, without scaling them to the image."""
        unit_sizes = np.ones_like(self.image_sizes)
        return decode_boxes(self.raw_coordinates, box_format, Frame(), self.image, unit_sizes)

    def find_plausible_formats(self) -> Iterator[BoxFormat]:
        """Yield the box formats that match the value range and give few negative sizes."""
        looks_normalized = are_normalized(self.raw_coordinates, "mean")
        for box_format in get_args(BoxFormat):
            if is_one_based(box_format) or is_normalized(box_format) != looks_normalized:
                continue
            if np.mean(self.to_unscaled_boxes(box_format).size < 0) <= _MAX_NEGATIVE_SIZE_FRACTION:
                yield box_format

    def find_plausible_encodings(self) -> Iterator[BoxEncoding]:
        """Yield each plausible format with each common frame that the boxes roughly fill."""
        for box_format in self.find_plausible_formats():
            if is_normalized(box_format):  # then only the frame's shape matters
                frames = list(_PADDED_SQUARES)
            else:
                frames = _find_plausible_frames(self.to_unscaled_boxes(box_format))
            yield from (BoxEncoding(box_format, frame) for frame in ("original", *frames))

    def evaluate_encodings(self, encodings: list[BoxEncoding]) -> SampleEvaluation:
        """Evaluate the boxes under each of `encodings`, ignoring classes."""
        return self.evaluate_shapes(self.to_image_boxes(encodings), len(encodings))

    def evaluate_shapes(self, shapes: Shapes, count: int) -> SampleEvaluation:
        """Evaluate `shapes`, which concatenates the sample's rows under `count` encodings."""
        encoding_index = np.arange(count, dtype=np.int32)
        boxes = shapes.bounds
        detections = Detections(
            boxes=boxes,
            shapes=shapes,
            image=np.tile(self.image, count),
            label=encoding_index.repeat(len(self.rows)),
            area=np.ones(len(boxes.size)),
            score=np.tile(self.joined.raw.score[self.rows], count),
        )
        annotations = self.annotations.take(
            np.tile(np.arange(len(self.annotations), dtype=np.int32), count)
        )
        annotations = replace(
            annotations, label=encoding_index.repeat(len(self.annotations)), class_count=count
        )
        match_result = match_detections(annotations, detections, CANDIDATE_PROTOCOL)
        mean_aps = np.nan_to_num(
            compute_metrics(match_result, [MEAN_AP]).compute_per_class(MEAN_AP)
        )
        return SampleEvaluation(mean_aps, Outcomes.from_match_result(match_result))

    def get_class_pairs(self, evaluation: SampleEvaluation, encoding_index: int) -> ClassPairs:
        """Return the classes of the pairs matched under the encoding at `encoding_index`."""
        predictions, annotations = self.get_matched_indices(evaluation, encoding_index)
        key = self.joined.raw.label.codes[self.rows[predictions]].astype(np.int64)
        return ClassPairs(key, self.annotations.label[annotations], self.image[predictions])

    def get_matched_indices(
        self, evaluation: SampleEvaluation, encoding_index: int
    ) -> tuple[Int64Array, Int64Array]:
        """Return the matched prediction and annotation indices for `encoding_index`."""
        ranked = evaluation.outcomes.get_ranked_rows(encoding_index)
        true_positives = ranked[evaluation.outcomes.is_true_positive[ranked]].astype(np.int64)
        annotations = evaluation.outcomes.matched_gt_index[true_positives].astype(np.int64)
        return true_positives % len(self.rows), annotations % len(self.annotations)

    def compute_size_mismatch(self, encoding: BoxEncoding) -> float:
        """Return the L1 distance between the median log2 sizes of predictions and annotations."""
        predicted = _compute_median_log_size(self.to_image_boxes([encoding]))
        return float(np.abs(predicted - _compute_median_log_size(self.annotations.boxes)).sum())

    def to_image_boxes(self, encodings: list[BoxEncoding]) -> Boxes:
        """Return the boxes in image coordinates, concatenated over `encodings`.

        An unknown image size gives NaN or an empty box, and neither matches anything.
        """
        raw_coordinates = self.raw_coordinates
        is_unitless = self.joined.ground_truth.has_no_image_sizes
        image_boxes = []
        for box_format, frame_name in encodings:
            frame = Frame.from_string(frame_name)
            sizes = get_scaling_sizes(
                self.image_sizes, box_format, frame, has_no_image_sizes=is_unitless
            )
            image_boxes.append(
                convert_and_clip_boxes(raw_coordinates, box_format, frame, self.image, sizes).xywh
            )
        return Boxes(np.concatenate(image_boxes))


def is_better_on_sample(mean_ap: float, current_map: float) -> bool:
    """Return whether a sample's `mean_ap` exceeds `current_map` enough to be examined further."""
    return mean_ap > _MIN_MAP_RATIO * current_map + _MIN_MAP_MARGIN


def _find_plausible_frames(boxes: Boxes) -> list[str]:
    far_edges = np.sort(boxes.edges[2:])
    right, bottom = far_edges[:, int(_FAR_EDGE_QUANTILE * (far_edges.shape[1] - 1))]
    fixed_size_frames = [
        f"{kind}:{width}x{height}"
        for width, height in _INPUT_SIZES
        if _MIN_FILL_RATIO < max(right / width, bottom / height) < _MAX_FILL_RATIO
        for kind in _FRAME_KINDS
        if kind != "letterbox_rect" or (width == height and width % LETTERBOX_STRIDE == 0)
    ]
    shorter_side_frames = [
        f"shorter_side:{shorter}x{longer}"
        for shorter, longer in _SHORTER_AND_LONGER_SIDES
        if _MIN_FILL_RATIO * shorter < max(right, bottom) < _MAX_FILL_RATIO * longer
    ]
    return [*fixed_size_frames, *shorter_side_frames, *SQUARE_FRAMES]


def _compute_median_log_size(boxes: Boxes) -> Float64Array:
    return np.asarray(np.median(np.log2(np.maximum(boxes.size, 1e-9)), axis=0))
