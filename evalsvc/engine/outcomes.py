"""The outcome of each prediction and annotation at one IoU threshold.

Analyses and web pages access a `MatchResult` only through this module.
"""

from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from evalsvc.engine.columns import Annotations, Detections
from evalsvc.engine.greedy_matcher import NO_MATCH
from evalsvc.engine.matching import Matches, MatchResult, match_detections
from evalsvc.engine.protocols.base import UNLIMITED_DETECTIONS, make_ap_metric
from evalsvc.engine.ranking import rank_detections
from evalsvc.engine.sorting import sort_rows
from evalsvc.engine.summary import compute_metrics
from evalsvc.geometry.pairs import Pairs, PairSearches
from evalsvc.runtime.compute import (
    BoolArray,
    Float64Array,
    IndexArray,
    Int64Array,
    find_true_indices,
)


class Outcome(IntEnum):
    """The classification of one prediction."""

    TRUE_POSITIVE = 0
    FALSE_POSITIVE = 1
    IGNORED = 2  # matched a crowd or an ignored annotation, or excluded by the protocol
    EXCEEDS_MAX_DETECTIONS = 3


@dataclass(frozen=True)
class Outcomes:
    """Columns with one entry per row of `predictions` or of `annotations`."""

    _match_result: MatchResult  # the outcomes are those at its first IoU threshold

    @classmethod
    def from_match_result(cls, match_result: MatchResult, iou: float | None = None) -> Outcomes:
        """Return the outcomes at threshold `iou`, by default the first of `match_result`."""
        if iou is None or iou == match_result.protocol.thresholds[0]:
            return cls(match_result)
        protocol = replace(match_result.protocol.drop_area_ranges(), thresholds=(iou,))
        return cls(match_detections(match_result.annotations, match_result.detections, protocol))

    @property
    def iou(self) -> float:
        """The IoU threshold of these outcomes."""
        return self._match_result.protocol.thresholds[0]

    # Predictions

    @property
    def predictions(self) -> Detections:
        return self._match_result.detections

    @cached_property
    def outcome(self) -> NDArray[np.int8]:
        """The `Outcome` value of each prediction."""
        ranking = self._match_result.ranking
        matches = self._match_result.matches
        ranked = np.where(
            ranking.area_range_bits & 1, Outcome.FALSE_POSITIVE, Outcome.IGNORED
        ).astype(np.int8)
        ranked[ranking.rank_in_image >= self._match_result.protocol.max_detections[-1]] = (
            Outcome.EXCEEDS_MAX_DETECTIONS
        )
        ranked[matches.rank_index[matches.matched_bits[0] & 1 > 0]] = Outcome.IGNORED
        ranked[matches.rank_index[matches.true_positive_bits[0] & 1 > 0]] = Outcome.TRUE_POSITIVE
        return self._to_file_order(ranked)

    @cached_property
    def is_true_positive(self) -> BoolArray:
        return np.asarray(self.outcome == Outcome.TRUE_POSITIVE)

    @cached_property
    def is_false_positive(self) -> BoolArray:
        return np.asarray(self.outcome == Outcome.FALSE_POSITIVE)

    @cached_property
    def matched_gt_index(self) -> IndexArray:
        """The index of the annotation that each prediction matched, or NO_MATCH."""
        gt_indices = np.full(len(self.predictions), NO_MATCH, np.int32)
        gt_indices[self._match_result.ranking.row[self._match_result.matches.rank_index]] = (
            self._match_result.matches.matched_gt_index
        )
        return gt_indices

    @cached_property
    def rank_in_image(self) -> IndexArray:
        """Each prediction's zero-based rank within its image and class."""
        return self._to_file_order(self._match_result.ranking.rank_in_image)

    @property
    def prediction_counts(self) -> IndexArray:
        """The number of predictions of each class."""
        return np.diff(self._match_result.ranking.class_start)

    def get_ranked_rows(self, label: int) -> IndexArray:
        """Return the indices of the predictions of class `label`, by descending score."""
        starts = self._match_result.ranking.class_start
        return self._match_result.ranking.row[starts[label] : starts[label + 1]]

    @cached_property
    def score_order(self) -> IndexArray:
        """The indices of all predictions, by descending score."""
        rows = np.arange(len(self.predictions), dtype=np.int32)
        return sort_rows(rows, np.zeros_like(rows), 1, self.predictions.score, descending=True)

    # Annotations

    @property
    def annotations(self) -> Annotations:
        return self._match_result.annotations

    @cached_property
    def is_counted(self) -> BoolArray:
        """False for crowds and ignored annotations, which are never false negatives."""
        return self._match_result.is_counted

    @cached_property
    def is_matched(self) -> BoolArray:
        """A mask of the non-ignored annotations that a prediction matched."""
        has_match: BoolArray = self._match_result.gt_matched_bits[0] & 1 > 0
        return self.is_counted & has_match

    @cached_property
    def is_false_negative(self) -> BoolArray:
        """A mask of the non-ignored annotations that no prediction matched."""
        return self.is_counted & ~self.is_matched

    @cached_property
    def matched_detection_index(self) -> IndexArray:
        """The index of the true positive that matched each annotation, or NO_MATCH."""
        matches = self._match_result.matches
        true_positives = matches.true_positive_bits[0] & 1 > 0
        detection_indices = np.full(len(self.annotations), NO_MATCH, np.int32)
        detection_indices[matches.matched_gt_index[true_positives]] = (
            self._match_result.ranking.row[matches.rank_index[true_positives]]
        )
        return detection_indices

    @cached_property
    def gt_counts(self) -> Int64Array:
        """The number of non-ignored annotations of each class."""
        return self._match_result.count_gt_per_class()

    # Queries and re-evaluation

    def find_overlaps(self, rows: IndexArray, min_iou: float) -> Pairs:
        """Pair the predictions `rows` with annotations of any class at IoU >= `min_iou`.

        The result's `search` column indexes `rows`.
        """
        annotations = self.annotations.class_agnostic
        image = self.predictions.image.take(rows)
        starts = annotations.index.image_start
        searches = PairSearches(rows, starts.take(image), starts.take(image + 1))
        return annotations.find_pairs(self.predictions, searches, min_iou)

    def match_class_agnostic(self, rows: IndexArray) -> Outcomes:
        """Match the predictions `rows` again, ignoring classes.

        Annotation indices are unchanged. `max_detections` is not applied, since it would be shared
        by all classes of an image.
        """
        protocol = self._match_result.protocol.drop_area_ranges()
        protocol = replace(protocol, thresholds=(self.iou,), max_detections=(UNLIMITED_DETECTIONS,))
        return Outcomes(
            match_detections(
                self.annotations.class_agnostic,
                self.predictions.take(rows).class_agnostic,
                protocol,
            )
        )

    def compute_hypothetical_aps(
        self,
        is_true_positive: BoolArray,
        is_false_positive: BoolArray,
        *,
        label: IndexArray | None = None,
        is_counted: BoolArray | None = None,
    ) -> Float64Array:
        """Return the (classes,) AP that the specified outcomes would produce.

        `is_true_positive`, `is_false_positive` and `label` have one entry per prediction, and
        `is_counted` has one per annotation. `label` and `is_counted` default to the actual values.
        """
        match_result = self._match_result
        ranking = match_result.ranking
        if label is not None:
            relabelled = replace(self.predictions, label=label)
            ranking = rank_detections(
                relabelled,
                match_result.image_start,
                self.annotations.class_count,
                match_result.protocol,
            )
        true_positives = find_true_indices(is_true_positive.take(ranking.row))
        in_first_lane = np.ones((1, len(true_positives)), np.int64)
        hypothetical = replace(
            match_result,
            protocol=replace(match_result.protocol, thresholds=(self.iou,)),
            ranking=ranking._replace(
                area_range_bits=is_false_positive.take(ranking.row).astype(np.uint16),
                rank_in_image=np.zeros_like(ranking.rank_in_image),
            ),
            matches=Matches(
                true_positives, np.full_like(true_positives, NO_MATCH), in_first_lane, in_first_lane
            ),
            gt_area_range_bits=(self.is_counted if is_counted is None else is_counted).astype(
                np.uint16
            ),
        )
        metric = make_ap_metric(UNLIMITED_DETECTIONS)
        return compute_metrics(hypothetical, [metric]).compute_per_class(metric)

    def _to_file_order[Scalar: np.generic](self, ranked: NDArray[Scalar]) -> NDArray[Scalar]:
        column = np.empty_like(ranked)
        column[self._match_result.ranking.row] = ranked
        return column
