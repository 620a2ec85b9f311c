"""Searches for the best options in three stages: coarse sample, fine sample, full evaluation."""

from functools import cache
from itertools import product
from typing import NamedTuple, cast

import numpy as np

from evalsvc.diagnosis.candidates import (
    CandidateEvaluator,
    CandidateResult,
    Improvement,
    classify_improvement,
)
from evalsvc.diagnosis.class_maps import find_better_class_maps
from evalsvc.diagnosis.fix_checks import find_objection, is_model_bias
from evalsvc.diagnosis.frame_search import (
    Correspondences,
    estimate_frames,
    find_ransac_correspondences,
)
from evalsvc.diagnosis.gt_formats import find_better_gt_formats, get_suspected_format
from evalsvc.diagnosis.interpretation import OptionFix
from evalsvc.diagnosis.samples import (
    COARSE_SAMPLE_SIZE,
    FINE_SAMPLE_SIZE,
    BoxEncoding,
    ImageSample,
    is_better_on_sample,
)
from evalsvc.errors import InputError
from evalsvc.geometry.box_formats import get_layout, is_normalized, is_one_based
from evalsvc.loading.predictions import JoinedPredictions
from evalsvc.runtime.compute import BoolArray
from evalsvc.schemas.option_types import BoxFormat

_LOW_SAMPLE_MAP = 0.15  # below this, nonstandard frames are estimated
_MAX_WEAK_IMAGES = 10  # added to the coarse sample
_MAX_FINE_ENCODINGS = 12
_MAX_STANDARD_ENCODINGS = 3
_MAX_ESTIMATED_ENCODINGS = 2
_OVERFIT_PENALTY = 0.02  # of mAP: a frame that was fitted to the boxes also fits their noise


class SearchHints(NamedTuple):
    """Results of the evaluation under the current options that guide the search."""

    boxes_match: bool = False  # if true, other box encodings are not tried
    has_offset: bool = False
    weak_classes: BoolArray | None = None  # those whose AP is low; None for all
    weak_images: BoolArray | None = None  # those of a size in which few boxes match


class SuggestedFix(NamedTuple):
    """The best candidate, compared with the result under the current options."""

    current: CandidateResult
    best: CandidateResult
    improvement: Improvement
    objection: str | None = None  # where the fix does not hold; it is then not offered
    is_estimated: bool = False  # its frame was fitted to the boxes

    @property
    def penalized_map(self) -> float:
        """The mAP by which suggestions are ranked."""
        return self.best.mean_ap - (_OVERFIT_PENALTY if self.objection or self.is_estimated else 0)


class _Encodings(NamedTuple):
    """The encodings that outscore the current one on a sample, by descending mAP."""

    ranked: list[BoxEncoding]
    estimated: list[BoxEncoding]  # those of `ranked` whose frame was fitted to the boxes


def search_options(evaluator: CandidateEvaluator, hints: SearchHints) -> SuggestedFix | None:
    """Return the best other options if they improve the metrics significantly, else None."""
    interpretation = evaluator.interpretation
    suggestions = _search_prediction_options(evaluator, hints, {})
    if not hints.boxes_match:
        gt_layout = get_layout(interpretation.ground_truth.options.gt_box_format or "xywh")
        suspected_format = get_suspected_format(interpretation.ground_truth)
        for box_format, is_favored in find_better_gt_formats(
            interpretation.joined, interpretation.encoding
        ):
            found = _search_prediction_options(evaluator, hints, {"gt_box_format": box_format})
            if box_format != suspected_format:
                found = [e for e in found if not _sets_layout(e, get_layout(box_format))]
            if box_format == suspected_format or (is_favored and found):
                # Misreading the predictions in the same way also matches, at a wrong mAP.
                suggestions = [e for e in suggestions if not _sets_layout(e, gt_layout)]
            suggestions += found
    return max(suggestions, key=lambda each: each.penalized_map, default=None)


def find_complete_fix(
    evaluator: CandidateEvaluator, initial_fix: OptionFix
) -> CandidateResult | None:
    """Evaluate `initial_fix` together with any further fix that a retry would require.

    Returns None if `initial_fix` is invalid for these predictions.
    """
    suspected_format = get_suspected_format(evaluator.interpretation.ground_truth)
    if suspected_format and "box_format" in initial_fix:  # which may repeat that mistake
        initial_fix = {"gt_box_format": suspected_format} | initial_fix
    try:
        interpretation = evaluator.interpretation.apply_fix(initial_fix)
    except InputError:
        return None
    fixed_evaluator = evaluator._replace(interpretation=interpretation)
    suggestion = search_options(fixed_evaluator, SearchHints())
    if suggestion and suggestion.improvement == "large" and suggestion.objection is None:
        declared = (
            evaluator.interpretation.declared.get_declared_values().keys() - initial_fix.keys()
        )
        if not suggestion.best.fix.keys() & declared:
            return suggestion.best._replace(fix=initial_fix | suggestion.best.fix)
    return fixed_evaluator.evaluate_current_options()._replace(fix=initial_fix)


def _sets_layout(suggestion: SuggestedFix, layout: str) -> bool:
    box_format = suggestion.best.fix.get("box_format")
    return box_format is not None and get_layout(cast(BoxFormat, box_format)) == layout


def _search_prediction_options(
    evaluator: CandidateEvaluator, hints: SearchHints, gt_fix: OptionFix
) -> list[SuggestedFix]:
    """Return each significant improvement by `gt_fix` with a box encoding and a `class_map`."""
    interpretation = evaluator.interpretation
    try:
        joined = interpretation.apply_fix(gt_fix).joined if gt_fix else interpretation.joined
    except InputError:
        return []
    current = interpretation.encoding
    ranked, estimated = _find_better_encodings(joined, current, hints)
    weak_classes = hints.weak_classes
    if weak_classes is None or ranked or gt_fix:
        weak_classes = np.ones(len(joined.ground_truth.classes), np.bool_)
    class_maps = find_better_class_maps(
        joined,
        ranked[0] if ranked else current,
        interpretation.predictions.options.class_map,
        weak_classes,
    )
    class_fixes: list[OptionFix] = [{}]
    class_fixes += [{"class_map": each} for each in class_maps]
    standard = [each for each in ranked if each not in estimated][:_MAX_STANDARD_ENCODINGS]
    encodings = [*(standard or [current]), *estimated[:_MAX_ESTIMATED_ENCODINGS]]

    get_current_result = cache(evaluator.evaluate_current_options)
    suggestions = []
    for encoding, class_fix in product(encodings, class_fixes):
        fix = gt_fix | _diff_encodings(current, encoding) | class_fix
        if not fix or (candidate := evaluator.evaluate_fix(fix)) is None:
            continue
        current_result = get_current_result()
        candidate = _drop_redundant_frame(evaluator, candidate)
        improvement = classify_improvement(current_result, candidate)
        is_estimated = encoding in estimated
        if improvement is None or is_model_bias(evaluator, candidate, is_estimated=is_estimated):
            continue
        objection = find_objection(interpretation, current_result, candidate)
        suggestions.append(
            SuggestedFix(current_result, candidate, improvement, objection, is_estimated)
        )
    return suggestions


def _drop_redundant_frame(
    evaluator: CandidateEvaluator, candidate: CandidateResult
) -> CandidateResult:
    """Drop `frame` from the fix if its gain comes only from clipping boxes to the image."""
    if "frame" not in candidate.fix:
        return candidate
    frameless_fix = {name: value for name, value in candidate.fix.items() if name != "frame"}
    if evaluator.interpretation.encoding.frame != "original":
        frameless_fix["frame"] = "original"
    only_clipped = evaluator.evaluate_fix(frameless_fix, clipped=True)
    if only_clipped is None or classify_improvement(only_clipped, candidate):
        return candidate
    return evaluator.evaluate_fix(frameless_fix) or candidate


def _find_better_encodings(
    joined: JoinedPredictions, current: BoxEncoding, hints: SearchHints
) -> _Encodings:
    """Try the common encodings on a coarse sample, then refine the best on a larger one."""
    if hints.boxes_match:
        return _Encodings([], [])
    weak_images = hints.weak_images
    if weak_images is not None:
        weak_images = weak_images & (np.cumsum(weak_images) <= _MAX_WEAK_IMAGES)
    sample = ImageSample.from_predictions(joined, COARSE_SAMPLE_SIZE, extra_images=weak_images)
    if not len(sample.rows):
        return _Encodings([], [])
    better, current_map = _rank_better_encodings(
        sample, [current, *sample.find_plausible_encodings()]
    )
    if not better and not hints.has_offset and current_map >= _LOW_SAMPLE_MAP:
        return _Encodings([], [])

    sample = ImageSample.from_predictions(joined, FINE_SAMPLE_SIZE)
    standard = [current, *better[:_MAX_FINE_ENCODINGS]]
    encodings = list(dict.fromkeys(standard + _estimate_encodings(sample, standard)))
    ranked, _ = _rank_better_encodings(sample, encodings)
    return _Encodings(ranked, [each for each in ranked if each not in standard])


def _rank_better_encodings(
    sample: ImageSample, encodings: list[BoxEncoding]
) -> tuple[list[BoxEncoding], float]:
    """Return the `encodings` that outscore the first, by descending mAP, and the first's mAP."""
    mean_aps = sample.evaluate_encodings(encodings).mean_aps
    order = np.argsort(-mean_aps, kind="stable")
    better = [encodings[i] for i in order if is_better_on_sample(mean_aps[i], mean_aps[0])]
    return better, float(mean_aps[0])


def _estimate_encodings(sample: ImageSample, standard: list[BoxEncoding]) -> list[BoxEncoding]:
    """Estimate frames from RANSAC correspondences, then refine them on the best one's matches."""
    initial_encodings = list(standard)
    for box_format in sample.find_plausible_formats():
        if is_normalized(box_format):
            continue
        if correspondences := find_ransac_correspondences(
            sample, sample.to_unscaled_boxes(box_format)
        ):
            initial_encodings += [
                BoxEncoding(box_format, frame) for frame in estimate_frames(correspondences)
            ]
    evaluation = sample.evaluate_encodings(initial_encodings)
    best = int(evaluation.mean_aps.argmax())
    box_format = initial_encodings[best].box_format
    if is_normalized(box_format) or is_one_based(box_format):
        return []
    correspondences = Correspondences.from_sample(
        sample, sample.to_unscaled_boxes(box_format), *sample.get_matched_indices(evaluation, best)
    )
    return [BoxEncoding(box_format, frame) for frame in estimate_frames(correspondences)]


def _diff_encodings(current: BoxEncoding, other: BoxEncoding) -> OptionFix:
    return {name: new for name, new in other._asdict().items() if new != getattr(current, name)}
