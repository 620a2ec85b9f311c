"""Detects a model that was trained on all classes as one, as with Ultralytics' `single_cls`."""

import numpy as np

from evalsvc.diagnosis.candidates import CandidateEvaluator, classify_improvement
from evalsvc.diagnosis.groups import find_weak_groups
from evalsvc.diagnosis.interpretation import OptionFix, format_fix
from evalsvc.errors import quote_value
from evalsvc.loading.class_join import get_class_display_names
from evalsvc.schemas.report import Finding

_MIN_RECALL_RATIO = 1 / 3  # of the mean recall per class, to the recall of the predicted class
_MAX_WEAK_CLASS_FRACTION = 0.3  # a weak model misses some classes entirely
_MIN_MATCH_COUNT = 5  # in the other classes


def check_single_class_model(evaluator: CandidateEvaluator) -> Finding | None:
    """Return a finding if the only predicted class matches the annotations of every class."""
    interpretation = evaluator.interpretation
    ground_truth = interpretation.ground_truth
    keys = interpretation.raw.label.values
    if evaluator.class_agnostic or len(keys) != 1 or len(ground_truth.classes) < 2:
        return None
    annotations = ground_truth.annotations
    is_counted = ~annotations.crowd & ~annotations.ignored
    if evaluator.images is not None:
        is_counted &= evaluator.images[annotations.image]
    labels = annotations.label[is_counted].astype(np.int64)
    counts = np.bincount(labels, minlength=annotations.class_count)
    if np.count_nonzero(counts) < 2:
        return None

    fix: OptionFix = {}
    own_labels = interpretation.predictions.detections.label[:1]
    if not len(own_labels):  # the predictions were dropped, because their class is unknown
        fix["class_map"] = {str(keys[0]): ground_truth.classes.ids[counts.argmax()]}
    pooled = evaluator._replace(class_agnostic=True).evaluate_fix(fix)
    if pooled is None:
        return None
    is_matched = pooled.is_matched[is_counted].astype(np.float64)
    match_counts = np.bincount(labels, is_matched, len(counts))
    recalls = match_counts / np.maximum(counts, 1)
    own_label = own_labels[0] if len(own_labels) else match_counts.argmax()
    is_other = (counts > 0) & (np.arange(len(counts)) != own_label)
    if (
        match_counts[is_other].sum() < _MIN_MATCH_COUNT
        or recalls[is_other].mean() < _MIN_RECALL_RATIO * recalls[own_label]
        or len(find_weak_groups(is_matched, labels))
        > _MAX_WEAK_CLASS_FRACTION * np.count_nonzero(counts)
    ):
        return None
    current_result = evaluator.evaluate_current_options()
    if classify_improvement(current_result, pooled) is None:
        return None
    fix["class_agnostic"] = True
    name = quote_value(get_class_display_names(interpretation.raw)[0])
    message = (
        f"All predictions have the class {name}, but they match annotations of every class, as "
        "those of a single-class model (single_cls) do. With the classes pooled, mAP is "
        f"{pooled.mean_ap:.2f} instead of {current_result.mean_ap:.2f}. Set {format_fix(fix)}."
    )
    return Finding(code="single_class_model", message=message, fix=fix)
