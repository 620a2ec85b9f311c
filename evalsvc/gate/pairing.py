"""Making two runs comparable: the same interpretation, ground truth, images and classes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from evalsvc.analysis.context import AnalysisContext
from evalsvc.analysis.scoring import ScoredRun, score_run
from evalsvc.engine.columns import Detections, Subset
from evalsvc.engine.threshold_metrics import ThresholdOutcomes
from evalsvc.errors import InputError, format_count, quote_value
from evalsvc.gate.bootstrap import BootstrapInput, MetricSelector
from evalsvc.loading.version_mapping import map_between_versions
from evalsvc.runtime.compute import Float64Array, IndexArray, make_index_mask
from evalsvc.runtime.encoding import format_field_value
from evalsvc.schemas.gate import LeftOut
from evalsvc.schemas.options import AnalysisOptions, Options, Scoring
from evalsvc.schemas.report import Finding
from evalsvc.structures.categorical import Key
from evalsvc.structures.ground_truth import GroundTruth

MISMATCH_CODES = ("misread_predictions", "boxes_offset", "nothing_fits")
_FILTER_OPTIONS = ("min_score", "nms_iou", "nms_class_agnostic", "score_threshold")
_SIX_COLUMN_FORMATS = {"yolo", "text"}  # they differ only in the score's column


@dataclass(frozen=True)
class GateRun:
    """One side of a comparison. It lives for one gate."""

    scored: ScoredRun
    ground_truth: GroundTruth  # the whole version, of which `scored` may cover a subset
    version: str | None
    options: Options  # as applied
    findings: Sequence[Finding]
    declared_options: Collection[str]
    analysis_options: AnalysisOptions  # for the threshold metrics
    # A run may take part in several comparisons, and is resampled once.
    resampled: dict[tuple[MetricSelector, ...], Float64Array] = field(
        default_factory=dict, init=False
    )

    @cached_property
    def bootstrap_input(self) -> BootstrapInput:
        context = AnalysisContext(self.scored, self.analysis_options)
        if context.class_thresholds is None:
            return BootstrapInput(self.scored.match_result)
        outcomes = ThresholdOutcomes.from_outcomes(context.outcomes, context.class_thresholds)
        return BootstrapInput(self.scored.match_result, outcomes)


class RunPair(NamedTuple):
    """Two runs that are scored on the same objects."""

    baseline: GateRun
    candidate: GateRun
    left_out: LeftOut | None = None
    missing_image_count: int = 0  # images of the baseline that the candidate does not cover


def select_analysis_options(own: Options, candidate: Options) -> AnalysisOptions:
    """Return the run's own score threshold, or else the candidate's, with the candidate's IoU."""
    threshold = candidate.score_threshold if own.score_threshold is None else own.score_threshold
    return AnalysisOptions(score_threshold=threshold, analysis_iou=candidate.analysis_iou)


def pair_runs(baseline: GateRun, candidate: GateRun, newer_version: str | None = None) -> RunPair:
    """Score both runs on the newer ground truth, and on the baseline's images.

    An image that only the baseline covers counts against the candidate, so covering fewer images
    cannot hide a drop. Raises `InputError` if the runs have no image or no class in common.
    """
    baseline_threshold = baseline.analysis_options.score_threshold
    if candidate.analysis_options.score_threshold is None and baseline_threshold is not None:
        candidate = replace(candidate, analysis_options=baseline.analysis_options)
    sides = baseline, candidate
    is_same_version = baseline.version == candidate.version
    if (
        is_same_version
        and baseline.scored.ground_truth.images.ids == candidate.scored.ground_truth.images.ids
    ):
        return RunPair(baseline, candidate)

    scoring = candidate.scored.scoring
    newer, older = sides if baseline.version == newer_version else sides[::-1]
    ground_truth = newer.ground_truth
    detections, subsets = map(list, zip(*map(_index_by_whole_version, sides), strict=True))
    own_subsets = subsets.copy()
    common = ground_truth.full_subset
    if not is_same_version:
        mapping = map_between_versions(
            older.ground_truth, ground_truth, class_agnostic=scoring.class_agnostic
        )
        common = mapping.shared
        require_common_data(common, older.version, newer.version)
        index = 0 if older is baseline else 1
        detections[index] = mapping.map_detections(detections[index])
        subsets[index] = mapping.map_subset(subsets[index])

    shared = subsets[0].intersection(subsets[1])
    if not shared.images.any():
        raise InputError("different_images", "The run and its baseline have no image in common.")
    compared = shared._replace(images=subsets[0].images & common.images)
    covered_image_count = sum(int(each.images.sum()) for each in own_subsets)
    left_out = LeftOut(
        images=covered_image_count - int(compared.images.sum() + shared.images.sum()),
        classes=sum(int(each.classes.sum() - shared.classes.sum()) for each in own_subsets),
    )
    if scoring.class_agnostic:
        left_out.classes = 0
    old, new = (
        replace(side, scored=score_run(ground_truth, side_detections, scoring, compared))
        for side, side_detections in zip(sides, detections, strict=True)
    )
    return RunPair(old, new, left_out, int(compared.images.sum() - shared.images.sum()))


def _index_by_whole_version(run: GateRun) -> tuple[Detections, Subset]:
    """Return the run's detections with the indices of its whole version, and what it covers."""
    whole, scored = run.ground_truth, run.scored
    image_indices = _find_indices(scored.ground_truth.images.ids, whole.images.ids)
    class_indices = _find_indices(scored.ground_truth.classes.ids, whole.classes.ids)
    detections = replace(
        scored.detections,
        image=image_indices.take(scored.detections.image),
        label=class_indices.take(scored.detections.label),
    )
    images = make_index_mask(image_indices, len(whole.images))
    return detections, Subset(images, make_index_mask(class_indices, len(whole.classes)))


def _find_indices(ids: Sequence[Key], all_ids: Sequence[Key]) -> IndexArray:
    index_by_id = {key: index for index, key in enumerate(all_ids)}
    return np.array([index_by_id[key] for key in ids], np.int32)


def require_common_data(common: Subset, *versions: str | None) -> None:
    """Raise `InputError` if the two versions have no image or no class in `common`."""
    if not common.images.any() or not common.classes.any():
        raise InputError(
            "different_versions",
            f"The run and its baseline are on versions {' and '.join(map(str, versions))}, which "
            "have no class, or no image of the same size, in common. Submit the baseline's "
            "predictions again, with their branch and commit.",
        )


def format_scoring_changes(candidate: Scoring, baseline: Scoring) -> str:
    """Describe each scoring option that differs. The result is empty if none does."""
    return "; ".join(
        f"{name} is {quote_value(value)} in this run and {quote_value(getattr(baseline, name))} in "
        "the baseline"
        for name, value in candidate
        if value != getattr(baseline, name)
    )


def find_misinterpretation(baseline: GateRun, declared_options: Collection[str]) -> Finding | None:
    """Return the finding, if any, that shows one of `declared_options` to be wrong for the run."""
    for finding in baseline.findings:
        if finding.code == "misread_predictions" and set(finding.fix or ()) & set(declared_options):
            return finding
    return None


def find_undeclared_differences(baseline: GateRun, candidate: GateRun) -> list[str]:
    """Return the input options that were detected differently, and declared for neither run."""
    old, new = baseline.options, candidate.options
    differs = {
        "class_map": old.class_map != new.class_map
        and all(isinstance(each.class_map, str) for each in (old, new)),
        "format": {old.format, new.format} == _SIX_COLUMN_FORMATS,
        "yolo_layout": len({old.yolo_layout, new.yolo_layout} - {None}) == 2,
    }
    declared = {*baseline.declared_options, *candidate.declared_options}
    return [name for name, is_different in differs.items() if is_different and name not in declared]


def format_undeclared_differences(names: Sequence[str], baseline: GateRun, run: GateRun) -> str:
    """Describe how the options in `names` differ between the two runs."""
    differences = (
        f"{name}={format_field_value(getattr(baseline.options, name))} for the baseline and "
        f"{name}={format_field_value(getattr(run.options, name))} for the candidate"
        for name in names
    )
    return (
        f"The two runs were interpreted differently: {'; '.join(differences)}. That was detected, "
        "not declared, and would hide a model whose output format has changed."
    )


def list_pair_findings(pair: RunPair) -> list[Finding]:
    """Return findings for differences that are valid to gate, but must be visible."""
    old, new = pair.baseline, pair.candidate
    findings = [
        Finding(
            code="different_filters",
            message=f"{name} is {quote_value(getattr(new.options, name))} here, "
            f"and {quote_value(getattr(old.options, name))} in the baseline.",
        )
        for name in _FILTER_OPTIONS
        if getattr(new.options, name) != getattr(old.options, name)
    ]
    if pair.missing_image_count:
        message = (
            f"The candidate lacks {format_count(pair.missing_image_count, 'image')} that the "
            "baseline covers. Their objects count as false negatives."
        )
        findings.append(Finding(code="images_missing", message=message))
    findings += [
        Finding(code=each.code, message=f"In the baseline: {each.message}")
        for each in old.findings
        if each.code in (*MISMATCH_CODES, "no_predictions")
    ]
    return findings
