"""Reports options that match the predictions better than the current ones. Never applies them."""

from collections.abc import Iterable
from itertools import compress

import numpy as np

from evalsvc.analysis.scoring import ScoredRun
from evalsvc.diagnosis.angles import suggest_angle_convention
from evalsvc.diagnosis.candidates import MIN_AP50_GAIN, CandidateEvaluator, classify_improvement
from evalsvc.diagnosis.fix_checks import is_small_shift
from evalsvc.diagnosis.groups import find_weak_images, group_by_image_size
from evalsvc.diagnosis.interpretation import Interpretation, format_fix
from evalsvc.diagnosis.offsets import BoxPairs, sample_matched_annotations
from evalsvc.diagnosis.search import SearchHints, SuggestedFix, find_complete_fix, search_options
from evalsvc.diagnosis.single_class import check_single_class_model
from evalsvc.diagnosis.systematic_offset import check_pixel_origin, check_systematic_offset
from evalsvc.engine.outcomes import Outcomes
from evalsvc.errors import InputError, format_examples
from evalsvc.geometry.registry import SHAPE_KINDS
from evalsvc.loading.class_join import format_class_list, get_class_display_names
from evalsvc.loading.image_join import has_alternative_join
from evalsvc.runtime.compute import BoolArray, Float64Array
from evalsvc.schemas.option_types import IouType
from evalsvc.schemas.report import Finding, Summary
from evalsvc.structures.categorical import Key, parse_integer_key
from evalsvc.structures.tables import IdTable

_MIN_TRAINED_AP50 = 0.05  # every trained model exceeds this
_LOW_AP50 = 0.3  # below this, most boxes may be offset too far to match
_HIGH_AP75_OR_RECALL = 0.8  # reached only if the options are correct or nearly so
_MIN_OFFSET_COST = 0.02  # in mAP
_MIN_BOX_COUNT = 20
# A class may be mapped wrongly if its AP is below this value, or this ratio to the best class's.
_LOW_CLASS_AP = 0.2
_WEAK_CLASS_RATIO = 1 / 3


def diagnose_predictions(
    interpretation: Interpretation, run: ScoredRun, summary: Summary, class_aps: Float64Array
) -> list[Finding]:
    """Return findings for mismatched options or offset boxes in `run`.

    `summary` has the metrics of `run`, and `class_aps` the AP of each of its classes.

    Raises `InputError` with a fix if changing undeclared options gives a large improvement, or if
    no predicted class is in the ground truth.
    """
    if not len(interpretation.raw):
        return []
    ground_truth = interpretation.ground_truth
    evaluator = CandidateEvaluator(interpretation, class_agnostic=run.scoring.class_agnostic)
    _check_image_join(evaluator)
    if len(run.ground_truth.images) < len(ground_truth.images):
        images = _make_id_mask(run.ground_truth.images.ids, ground_truth.images)
        evaluator = evaluator._replace(images=images)

    suggestion = suggest_angle_convention(interpretation, run.scoring)
    if suggestion := suggestion or _suggest_renumbering(evaluator):
        return [_report_suggested_fix(suggestion, interpretation)]
    if run.scoring.classes is None and (finding := check_single_class_model(evaluator)):
        return [finding]

    outcomes = Outcomes.from_match_result(run.match_result)
    matched = BoxPairs.from_true_positives(outcomes)
    evaluates_boxes = _is_evaluating_raw_boxes(interpretation, run.scoring.iou_type)
    has_offset = evaluates_boxes and _has_offset(run, outcomes, matched)
    weak_images = find_weak_images(run.match_result, run.ground_truth.images.sizes)
    is_accurate = (summary.ap75 or 0) >= _HIGH_AP75_OR_RECALL or _has_near_max_recall(run, outcomes)
    is_weak_class = class_aps < max(
        _LOW_CLASS_AP, _WEAK_CLASS_RATIO * np.nanmax(class_aps, initial=0)
    )
    weak_class_ids = compress((each.id for each in run.classes), is_weak_class)
    hints = SearchHints(
        boxes_match=not evaluates_boxes
        or (is_accurate and not has_offset and not weak_images.any()),
        has_offset=has_offset,
        weak_classes=_make_id_mask(weak_class_ids, ground_truth.classes),
        weak_images=_make_id_mask(
            compress(run.ground_truth.images.ids, weak_images), ground_truth.images
        ),
    )
    suggestion = search_options(evaluator, hints)
    origin_finding = None
    if evaluates_boxes and not interpretation.joined.boxes.encloses_corners:
        origin_finding = check_pixel_origin(interpretation, matched)
    if origin_finding and suggestion and suggestion.best.fix.keys() == {"frame"}:
        suggestion = None  # a slightly larger frame can mimic a shift of one pixel
    if suggestion and suggestion.objection is None:
        return [_report_suggested_fix(suggestion, interpretation)]
    _check_shared_class_names(interpretation)

    if origin_finding:
        return [origin_finding]
    has_low_ap = (summary.ap50 or summary.map or 0) < _LOW_AP50
    may_be_offset = suggestion or has_offset or (has_low_ap and not hints.boxes_match)
    min_map = suggestion.best.mean_ap if suggestion else 0
    if may_be_offset and (finding := check_systematic_offset(evaluator, matched, min_map)):
        return [finding]
    if suggestion:
        moves_boxes = suggestion.best.fix.keys() != {"class_map"}
        code = "boxes_offset" if moves_boxes else "misread_predictions"
        return [Finding(code=code, message=_format_mismatch_message(suggestion, interpretation))]
    return _check_near_zero_ap(run, summary)


def _has_offset(run: ScoredRun, outcomes: Outcomes, matched: BoxPairs) -> bool:
    """Return whether an offset of all `matched` boxes, or of each image size, costs much mAP."""
    if matched.estimate_offset_cost() >= _MIN_OFFSET_COST:
        return True
    image = outcomes.annotations.image[sample_matched_annotations(outcomes)]
    costs = matched.estimate_group_costs(group_by_image_size(run.ground_truth.images.sizes)[image])
    return sum(cost for cost, _ in costs) >= _MIN_OFFSET_COST


def _suggest_renumbering(evaluator: CandidateEvaluator) -> SuggestedFix | None:
    """Try shifting the image numbers towards the first or last image, if it has no predictions."""
    interpretation = evaluator.interpretation
    covered_images = interpretation.predictions.covered_images
    if interpretation.declared.join_images or len(covered_images) < 2:
        return None
    for row, method in ((-1, "plus_one"), (0, "minus_one")):
        if not covered_images[row] and (best := evaluator.evaluate_fix({"join_images": method})):
            current_result = evaluator.evaluate_current_options()
            if improvement := classify_improvement(current_result, best):
                return SuggestedFix(current_result, best, improvement)
    return None


def _make_id_mask(ids: Iterable[Key | None], table: IdTable) -> BoolArray:
    """Return the mask of the rows of `table` that have one of `ids`."""
    id_set = set(ids)
    return np.array([key in id_set for key in table.ids], np.bool_)


def _is_evaluating_raw_boxes(interpretation: Interpretation, iou_type: IouType) -> bool:
    """Return whether the file's own boxes are evaluated, not other shapes or derived boxes."""
    is_boxlike = iou_type == "bbox" or SHAPE_KINDS[iou_type].replaces_boxes
    return is_boxlike and interpretation.raw.boxes is not None


def _report_suggested_fix(suggestion: SuggestedFix, interpretation: Interpretation) -> Finding:
    fix = suggestion.best.fix
    message = _format_mismatch_message(suggestion, interpretation)
    if is_small_shift(interpretation, fix):
        message = f"The boxes are slightly offset, which may be the model's own bias. {message}"
        return Finding(code="boxes_offset", message=message, fix=fix)
    # The ground truth may be loaded or stored already, so that a retry could not change it.
    fixed_options = {"gt_box_format", *interpretation.declared.get_declared_values()}
    if suggestion.improvement == "large" and fixed_options.isdisjoint(fix):
        raise InputError("misread_predictions", message, fix)
    return Finding(code="misread_predictions", message=message, fix=fix)


def _has_near_max_recall(run: ScoredRun, outcomes: Outcomes) -> bool:
    """Return whether recall is so near its `max_detections` bound that no option can add much."""
    annotations = outcomes.annotations
    detection_limit = (
        run.match_result.protocol.max_detections[-1]
        * annotations.image_count
        * annotations.class_count
    )
    max_match_count = min(int(np.count_nonzero(outcomes.is_counted)), detection_limit)
    recall = np.count_nonzero(outcomes.is_matched) / max(max_match_count, 1)
    return bool(outcomes.iou >= 0.5 and recall >= _HIGH_AP75_OR_RECALL)


def _check_near_zero_ap(run: ScoredRun, summary: Summary) -> list[Finding]:
    has_enough_boxes = (
        min(len(run.match_result.annotations), len(run.match_result.detections)) >= _MIN_BOX_COUNT
    )
    if summary.ap50 is None or summary.ap50 >= _MIN_TRAINED_AP50 or not has_enough_boxes:
        return []
    message = (
        f"AP50 is {summary.ap50:.3f}, and no other box_format, gt_box_format, frame or class_map "
        "improves it significantly. If the model is trained, check that the predictions "
        "and the ground truth refer to the same images."
    )
    return [Finding(code="nothing_fits", message=message)]


def _check_image_join(evaluator: CandidateEvaluator) -> None:
    """Raise `InputError` if the other `join_images` mode scores higher.

    A number can be both an id and a file stem, and adjacent video frames score well even when
    joined wrongly.
    """
    interpretation = evaluator.interpretation
    join = interpretation.joined.images
    if interpretation.declared.join_images:
        return
    if not has_alternative_join(interpretation.raw, join, interpretation.ground_truth.images):
        return
    candidate = find_complete_fix(
        evaluator, {"join_images": "file_name" if join.method == "id" else "id"}
    )
    if candidate is None:
        return
    current_result = find_complete_fix(evaluator, {}) or evaluator.evaluate_current_options()
    if candidate.mean_ap > current_result.mean_ap + MIN_AP50_GAIN:
        raise InputError(
            "ambiguous_image",
            "The predictions' image identifiers match the ground truth both as ids and as file "
            f"names. With {format_fix(candidate.fix)}, mAP is {candidate.mean_ap:.2f} instead of "
            f"{current_result.mean_ap:.2f}. Set {format_fix(candidate.fix)}.",
            candidate.fix,
        )


def _format_mismatch_message(suggestion: SuggestedFix, interpretation: Interpretation) -> str:
    """Describe the mismatch. The instruction is last, so that warnings can strip it."""
    current_result = suggestion.current
    candidate = suggestion.best
    applied = dict(interpretation.ground_truth.options) | dict(interpretation.predictions.options)
    current_options = {name: applied[name] for name in candidate.fix}
    suggested_options = format_fix(candidate.fix)
    # A permutation is too long to print twice.
    is_permutation = isinstance(candidate.fix.get("class_map"), list | dict)
    short_fix = candidate.fix | {"class_map": "<reordered>"} if is_permutation else candidate.fix
    subject = "The predictions"
    if candidate.fix.keys() == {"class_map"}:
        subject = "The boxes match the ground truth, but the classes"
    elif "gt_box_format" in candidate.fix:
        subject = "The inputs"
    message = (
        f"{subject} do not match {format_fix(current_options)} (AP50 {current_result.ap50:.2f}, "
        f"mAP {current_result.mean_ap:.2f}). With {format_fix(short_fix)}, "
        f"AP50 is {candidate.ap50:.2f} and mAP is {candidate.mean_ap:.2f}."
    )
    return f"{message} {suggestion.objection or f'Set {suggested_options}.'}"


def _check_shared_class_names(interpretation: Interpretation) -> None:
    """Raise `InputError` if every prediction was dropped because of its class name."""
    if len(interpretation.predictions.detections) or interpretation.declared.class_map is not None:
        return
    predicted = get_class_display_names(interpretation.raw)
    classes = interpretation.ground_truth.classes
    if any(isinstance(parse_integer_key(key), str) for key in (*predicted, *classes.ids)):
        raise InputError(
            "no_shared_classes",
            f"No predicted class ({format_examples(predicted)}) is among the ground truth classes "
            f"({format_class_list(classes)}). Set class_map to the model's class names in order, "
            "or to a mapping from predicted to ground truth classes.",
        )
