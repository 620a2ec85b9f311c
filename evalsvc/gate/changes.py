"""The classes, objects and images behind a difference between two runs."""

import numpy as np

from evalsvc.analysis.scoring import ScoredRun
from evalsvc.engine.accumulation import restrict_to_images
from evalsvc.engine.attribution import compute_image_contributions
from evalsvc.engine.matching import MatchResult
from evalsvc.engine.outcomes import Outcomes
from evalsvc.engine.protocols.base import Metric, make_ap_metric
from evalsvc.engine.threshold_metrics import ThresholdMetric
from evalsvc.gate.bootstrap import MIN_IMAGES, BootstrapInput, MetricSelector
from evalsvc.gate.comparison import Comparison
from evalsvc.gate.pairing import RunPair
from evalsvc.gate.rules import RuleResolver
from evalsvc.runtime.compute import BoolArray, Float64Array, map_in_parallel
from evalsvc.schemas.gate import Changes, ClassChange, ImageChange

_MAX_WORST_IMAGES = 10
_EPSILON = 1e-12


def explain_changes(
    pair: RunPair,
    comparison: Comparison,
    resolver: RuleResolver,
    ranked_by: tuple[str, MetricSelector],
) -> Changes:
    """Describe what changed. `ranked_by` is the title and quantity that rank the images."""
    run = pair.candidate.scored
    has_interval = resolver.overall_support.image_count >= MIN_IMAGES
    was_matched = Outcomes.from_match_result(comparison.old).is_matched
    is_matched = Outcomes.from_match_result(comparison.new).is_matched
    lost = was_matched & ~is_matched
    gained = is_matched & ~was_matched
    title, quantity = ranked_by
    return Changes(
        summary={
            name: comparison.get_change(each, has_interval=has_interval)
            for name, each in comparison.summary.items()
        },
        classes=_list_class_changes(run, comparison, resolver, lost, gained),
        objects_lost=int(lost.sum()),
        objects_gained=int(gained.sum()),
        ranked_by=title,
        worst_images=_rank_worst_images(pair, comparison, quantity, lost, gained),
    )


def _list_class_changes(
    run: ScoredRun,
    comparison: Comparison,
    resolver: RuleResolver,
    lost: BoolArray,
    gained: BoolArray,
) -> list[ClassChange]:
    objects = comparison.new.annotations
    classes = run.classes
    support = resolver.class_support
    counts = comparison.new.count_gt_per_class()
    lost_counts = np.bincount(objects.label[lost], minlength=objects.class_count)
    gained_counts = np.bincount(objects.label[gained], minlength=objects.class_count)
    return [
        ClassChange(
            **vars(
                comparison.get_change(
                    quantity, has_interval=support[label].image_count >= MIN_IMAGES
                )
            ),
            id=classes[label].id,
            name=classes[label].name,
            objects=counts[label],
            too_few_objects=support[label].is_too_small(resolver.min_objects),
            lost=lost_counts[label],
            gained=gained_counts[label],
        )
        for quantity in sorted(comparison.classes, key=comparison.get_difference)
        if (label := quantity.label) is not None
    ]


def _rank_worst_images(
    pair: RunPair,
    comparison: Comparison,
    quantity: MetricSelector,
    lost: BoolArray,
    gained: BoolArray,
) -> list[ImageChange]:
    run = pair.candidate.scored
    objects = comparison.new.annotations
    lost_counts = np.bincount(objects.image[lost], minlength=objects.image_count)
    gained_counts = np.bincount(objects.image[gained], minlength=objects.image_count)
    if isinstance(quantity.metric, ThresholdMetric):
        before, after = (
            _compute_threshold_contributions(each.bootstrap_input, quantity)
            for each in (pair.baseline, pair.candidate)
        )
        drops = before - after
    else:
        drops = compute_image_drops(comparison.old, comparison.new, quantity)
    return [
        ImageChange(
            id=run.ground_truth.images.ids[image_index],
            file_name=run.ground_truth.images.names[image_index],
            drop=drops[image_index],
            lost=lost_counts[image_index],
            gained=gained_counts[image_index],
        )
        for image_index in np.argsort(-drops, kind="stable")[:_MAX_WORST_IMAGES].tolist()
        if drops[image_index] > _EPSILON
    ]


def _compute_threshold_contributions(
    subject: BootstrapInput, quantity: MetricSelector
) -> Float64Array:
    """Return each image's true positives, less false positives unless for recall, per object."""
    assert subject.at_threshold is not None
    image_count = subject.record.annotations.image_count
    tp, fp, objects = (
        np.bincount(
            image if quantity.label is None else image[label == quantity.label],
            minlength=image_count,
        )
        for label, image in subject.at_threshold[:3]
    )
    in_slice = True if quantity.images is None else np.frombuffer(quantity.images, np.bool_)
    net_counts = tp if quantity.metric == ThresholdMetric("recall") else tp - fp
    return np.asarray(net_counts * in_slice / max(int((objects * in_slice).sum()), 1))


def compute_image_drops(
    old: MatchResult, new: MatchResult, quantity: MetricSelector
) -> Float64Array:
    """Return each image's contribution to the drop in `quantity`, shape (images,)."""
    protocol = new.protocol
    metric = quantity.metric
    if not isinstance(metric, Metric):
        # The images that raise the miss rate are those that cost AP at the same IoU.
        metric = make_ap_metric(protocol.max_detections[-1], threshold=protocol.thresholds[0])

    def compute_contributions(record: MatchResult) -> Float64Array:
        if quantity.images is not None:
            record = restrict_to_images(record, np.frombuffer(quantity.images, np.bool_))
        return compute_image_contributions(record, metric, quantity.label)

    before, after = map_in_parallel(
        compute_contributions, [old, new], row_count=len(new.detections)
    )
    # An unchanged image's contribution also moves slightly when other images change.
    return np.where(_find_changed_images(old, new), before - after, 0)


def _find_changed_images(old: MatchResult, new: MatchResult) -> BoolArray:
    """Flag the images whose scores differ, or whose objects were matched differently."""
    objects = new.annotations
    before, after = (
        np.bincount(each.image, weights=each.score, minlength=objects.image_count)
        for each in (old.detections, new.detections)
    )
    changed = ~np.isclose(before, after, rtol=_EPSILON, atol=0)
    changed[objects.image[old.find_changed_matches(new)]] = True
    return changed
