"""The input shared by all analyses."""

from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np

from evalsvc.analysis.scoring import ScoredRun
from evalsvc.engine.outcomes import Outcomes
from evalsvc.errors import InputError, format_examples
from evalsvc.loading.lookup import find_indices_by_name_or_id
from evalsvc.runtime.compute import Float64Array
from evalsvc.schemas.options import AnalysisOptions
from evalsvc.structures.key_index import UNKNOWN
from evalsvc.structures.yolo_heads import JoinedHeads

OTHER_CLASSES = "*"  # the wildcard key in a `score_threshold` mapping


@dataclass(frozen=True)
class AnalysisContext:
    """A run with its analysis options, and cached values derived from both."""

    run: ScoredRun
    options: AnalysisOptions
    heads: JoinedHeads | None = None  # raw YOLO output; None for a stored run

    @cached_property
    def outcomes(self) -> Outcomes:
        """The outcome of each prediction and annotation at `analysis_iou`."""
        return Outcomes.from_match_result(self.run.match_result, self.options.analysis_iou)

    @cached_property
    def threshold_above_max_score(self) -> float:
        """A score threshold that excludes every prediction."""
        return float(np.nextafter(self.outcomes.predictions.score.max(initial=1), np.inf))

    def make_threshold_grid(self, steps: int) -> Float64Array:
        """Return `steps + 1` evenly spaced plot thresholds that span [0, 1] and all scores."""
        score = self.outcomes.predictions.score
        return np.linspace(score.min(initial=0), score.max(initial=1), steps + 1)

    @cached_property
    def class_thresholds(self) -> Float64Array | None:
        """The `score_threshold` option as a (class_count,) array, or None if it is not set."""
        requested = self.options.score_threshold
        if isinstance(requested, dict):
            return self._resolve_threshold_mapping(requested)
        return None if requested is None else np.full(len(self.run.classes), requested)

    def _resolve_threshold_mapping(self, requested: dict[str, float]) -> Float64Array:
        """Raise `InputError` unless `requested` covers every predicted class and no unknown one."""
        classes = self.run.classes
        explicit_thresholds = {
            name: value for name, value in requested.items() if name != OTHER_CLASSES
        }
        if self.run.scoring.class_agnostic:
            labels = [0 if name == classes[0].name else UNKNOWN for name in explicit_thresholds]
        else:
            labels = find_indices_by_name_or_id(
                list(explicit_thresholds), self.run.ground_truth.joinable_classes
            ).tolist()
        if unknown := [
            name
            for name, label in zip(explicit_thresholds, labels, strict=True)
            if label == UNKNOWN
        ]:
            detail = (
                f"score_threshold contains classes that are not in the ground truth: "
                f"{format_examples(unknown)}. Use the ground truth's class names or ids."
            )
            raise InputError("invalid_option", detail)

        thresholds = np.full(len(classes), requested.get(OTHER_CLASSES, np.nan))
        thresholds[labels] = list(explicit_thresholds.values())
        is_missing = np.isnan(thresholds) & (self.outcomes.prediction_counts > 0)
        if is_missing.any():
            names = format_examples(each.name for each in compress(classes, is_missing))
            detail = (
                f"score_threshold has no value for the predicted classes {names}. Add them, or "
                'add "*" as the default.'
            )
            raise InputError("invalid_option", detail)
        return np.where(np.isnan(thresholds), self.threshold_above_max_score, thresholds)
