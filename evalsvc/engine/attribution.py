"""Each image's contribution to a metric.

A true positive contributes its precision, plus its effect on the precision of lower-ranked true
positives. A false positive contributes the decrease that it causes in theirs. These are the
derivatives of AP with respect to each detection's weight. They sum to the area under the full
curve, which approximates the AP of every protocol.
"""

from typing import NamedTuple

import numpy as np

from evalsvc.engine.accumulation import (
    ClassMatches,
    CurveSpec,
    TruePositives,
    collect_class_matches,
    collect_true_positives,
    count_ground_truth,
    get_lane_index,
    get_match_outcome,
    is_fp_candidate,
)
from evalsvc.engine.matching import Matches, MatchResult
from evalsvc.engine.protocols.base import Metric
from evalsvc.engine.ranking import Ranking
from evalsvc.engine.summary import select_classes, select_thresholds
from evalsvc.runtime.compute import Float64Array, Int64Array, compile_kernel


class _MatchGradients(NamedTuple):
    """Derivatives for each match of one class, summed over the lanes."""

    contribution: Float64Array  # of the matched detection
    false_positive_cost: Float64Array  # of a false positive ranked directly before it


def compute_image_contributions(
    match_result: MatchResult, metric: Metric, label: int | None = None
) -> Float64Array:
    """Return the (images,) contributions to `metric`, for class `label` or the class mean."""
    protocol = match_result.protocol
    spec = CurveSpec(
        metric.area_range_index, metric.max_detections, include_precision=metric.is_precision
    )
    thresholds = np.arange(len(protocol.thresholds))[select_thresholds(metric, protocol)]
    lanes = np.array(
        [get_lane_index(spec, threshold, len(protocol.thresholds)) for threshold in thresholds],
        np.int64,
    )
    gt_counts = count_ground_truth(match_result, metric.area_range_index)
    labels = np.flatnonzero(gt_counts).astype(np.int32)
    labels = labels[select_classes(metric, labels, protocol) if label is None else labels == label]

    class_weights = np.zeros(len(gt_counts))
    class_weights[labels] = 1 / (gt_counts[labels] * len(labels) * len(lanes))
    contributions = np.zeros(match_result.annotations.image_count)
    _add_class_contributions(
        match_result.ranking, match_result.matches, spec, lanes, class_weights, contributions
    )
    return contributions


@compile_kernel
def _add_class_contributions(
    ranking: Ranking,
    matches: Matches,
    spec: CurveSpec,
    lanes: Int64Array,
    class_weights: Float64Array,
    contributions: Float64Array,
) -> None:
    for label, class_weight in enumerate(class_weights):
        if class_weight == 0:
            continue
        class_matches = collect_class_matches(ranking, matches, label, spec)
        gradients = _MatchGradients(
            np.zeros(len(class_matches.match_index)), np.zeros(len(class_matches.match_index))
        )
        for lane in lanes:
            lane_positives = collect_true_positives(class_matches, matches, lane)
            if spec.include_precision:
                _add_lane_gradients(class_matches, matches, lane, lane_positives, gradients)
            else:
                gradients.contribution[lane_positives.position] += 1

        rank_index = ranking.class_start[label]
        for position, match in enumerate(class_matches.match_index):
            contributions[ranking.image[matches.rank_index[match]]] += (
                class_weight * gradients.contribution[position]
            )
            cost = class_weight * gradients.false_positive_cost[position]
            while rank_index <= matches.rank_index[match]:
                if is_fp_candidate(ranking, np.uint32(rank_index), spec):
                    contributions[ranking.image[rank_index]] -= cost
                rank_index += 1


@compile_kernel
def _add_lane_gradients(
    class_matches: ClassMatches,
    matches: Matches,
    lane: int,
    lane_positives: TruePositives,
    gradients: _MatchGradients,
) -> None:
    """Add one lane's derivatives to `gradients`.

    `false_positive_cost` is subtracted for every candidate, so it is added back for matched ones.
    """
    envelope, peak_counts = _compute_precision_envelope(lane_positives)
    gain = 0.0
    cost = 0.0
    index = len(lane_positives.position)
    for position in range(len(class_matches.match_index) - 1, -1, -1):
        is_true_positive, is_matched_candidate = get_match_outcome(
            class_matches, position, matches, lane
        )
        if is_true_positive:
            index -= 1
            true_positives = index + 1
            false_positives = lane_positives.false_positives[index]
            slope = peak_counts[index] / float(true_positives + false_positives) ** 2
            gain += slope * false_positives
            cost += slope * true_positives
            gradients.contribution[position] += envelope[index] + gain
        gradients.contribution[position] += cost * is_matched_candidate
        gradients.false_positive_cost[position] += cost


@compile_kernel
def _compute_precision_envelope(lane_positives: TruePositives) -> tuple[Float64Array, Float64Array]:
    """Return each true positive's interpolated precision, and how many have their peak at it."""
    envelope = np.empty(len(lane_positives.position))
    peak_counts = np.zeros(len(lane_positives.position))
    max_precision = 0.0
    peak = 0
    for index in range(len(envelope) - 1, -1, -1):
        precision = (index + 1) / (index + 1 + lane_positives.false_positives[index])
        if precision > max_precision:
            max_precision = precision
            peak = index
        envelope[index] = max_precision
        peak_counts[peak] += 1
    return envelope, peak_counts
