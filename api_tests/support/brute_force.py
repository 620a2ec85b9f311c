"""A naive reference implementation of the protocols and analyses, independent of evalsvc."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cache
from statistics import fmean

import numpy as np
from pycocotools import mask as coco_mask

AREA_RANGES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}
FULL_AREA_RANGE = (0, 1e10)
FREQUENCIES = {"rare": "r", "common": "c", "frequent": "f"}
AGNOSTIC_LABEL = 0  # the one label under class_agnostic
BACKGROUND_IOU = 0.1


@dataclass(frozen=True, eq=False)
class ReferenceAnnotation:
    record: dict
    image: int
    label: int
    is_crowd: bool
    is_ignored: bool


@dataclass(frozen=True, eq=False)
class ReferencePrediction:
    record: dict
    image: int
    label: int
    score: float
    is_not_exhaustive: bool  # LVIS: not every object of its class is labelled in its image


@dataclass
class ReferenceMatches:
    """A match result. It omits ignored predictions and those beyond max detections."""

    objects: list  # the annotations that are not ignored
    true_positives: dict = field(default_factory=dict)  # from prediction to object
    false_positives: list = field(default_factory=list)

    def filter_records(self, prediction_filter, object_filter=lambda _: True):
        return ReferenceMatches(
            objects=list(filter(object_filter, self.objects)),
            true_positives={
                prediction: annotation
                for prediction, annotation in self.true_positives.items()
                if prediction_filter(prediction)
            },
            false_positives=list(filter(prediction_filter, self.false_positives)),
        )

    def filter_by_class(self, label):
        return self.filter_records(
            lambda each: each.label == label, lambda each: each.label == label
        )

    def filter_by_images(self, images):
        return self.filter_records(
            lambda each: each.image in images, lambda each: each.image in images
        )

    def filter_by_score(self, threshold):
        return self.filter_records(lambda each: each.score >= threshold)

    def list_false_negatives(self):
        return [each for each in self.objects if each not in self.true_positives.values()]


def sort_by_score(predictions):
    return sorted(predictions, key=lambda each: (-each.score, each.image))


def expand_box(box, pixels):
    x, y, width, height = box
    return x, y, width + pixels, height + pixels


def compute_box_iou(predicted, actual, *, is_crowd=False, extra_pixel=0):
    x, y, width, height = expand_box(predicted, extra_pixel)
    u, v, gt_width, gt_height = expand_box(actual, extra_pixel)
    intersection_width = max(min(x + width, u + gt_width) - max(x, u), 0)
    intersection_height = max(min(y + height, v + gt_height) - max(y, v), 0)
    intersection = intersection_width * intersection_height
    if is_crowd:
        return intersection / (width * height)
    return intersection / (width * height + gt_width * gt_height - intersection)


def compute_mask_iou(predicted, actual, image, *, is_crowd):
    ours, theirs = (
        coco_mask.merge(coco_mask.frPyObjects(polygons, image["height"], image["width"]))
        for polygons in (predicted, actual)
    )
    return float(coco_mask.iou([ours], [theirs], [int(is_crowd)])[0, 0])


def compute_oks(predicted, actual, sigmas):
    left, top, width, height = actual["bbox"]
    terms = []
    for index, sigma in enumerate(sigmas):
        x, y, _ = predicted["keypoints"][3 * index : 3 * index + 3]
        gt_x, gt_y, visibility = actual["keypoints"][3 * index : 3 * index + 3]
        if actual["num_keypoints"] == 0:
            dx = max(0, left - width - x, x - left - 2 * width)
            dy = max(0, top - height - y, y - top - 2 * height)
        elif visibility > 0:
            dx = x - gt_x
            dy = y - gt_y
        else:
            continue
        terms.append(math.exp(-(dx**2 + dy**2) / (2 * sigma) ** 2 / actual["area"] / 2))
    return fmean(terms)


def apply_nms(records, threshold, *, across_classes):
    kept = []
    for record in sorted(records, key=lambda each: -each["score"]):
        higher_scoring = [each for each in kept if each["image_id"] == record["image_id"]]
        if not across_classes:
            higher_scoring = [
                each for each in higher_scoring if each["category_id"] == record["category_id"]
            ]
        if all(
            compute_box_iou(record["bbox"], each["bbox"]) <= threshold for each in higher_scoring
        ):
            kept.append(record)
    return kept


def compute_operating_point(matching, threshold):
    kept = matching.filter_by_score(math.inf if threshold is None else threshold)
    return {"threshold": threshold} | compute_rates(
        len(kept.true_positives), len(kept.false_positives), len(kept.objects)
    )


def compute_rates(tp, fp, objects):
    return {
        "tp": tp,
        "fp": fp,
        "fn": objects - tp,
        "precision": tp / (tp + fp) if tp + fp else None,
        "recall": tp / objects if objects else None,
        "f1": float(Fraction(2 * tp, tp + fp + objects)) if fp + objects else None,
    }


def find_best_operating_point(matching, precision_floor=None, recall_floor=None):
    """Evaluate every score as the threshold. Ties go to the highest threshold."""
    scores = sorted(
        {each.score for each in [*matching.true_positives, *matching.false_positives]}, reverse=True
    )
    points = [compute_operating_point(matching, score) for score in scores]
    points = [each for each in points if each["tp"]]
    objective = "f1"
    if precision_floor is not None:
        objective = "recall"
        points = [each for each in points if each["precision"] >= precision_floor]
    if recall_floor is not None:
        objective = "precision"
        points = [each for each in points if each["recall"] >= recall_floor]
    return max(
        points, key=lambda each: each[objective], default=compute_operating_point(matching, None)
    )


class BruteForce:
    """An evaluation with evalsvc's options. Scores must be distinct within an image."""

    def __init__(self, ground_truth, predictions, options):
        self.options = options
        self.protocol = options.get("protocol", "coco")
        self.iou_type = options.get("iou_type", "bbox")
        self.is_voc = self.protocol in ("voc", "voc07")
        self.images = {image["id"]: image for image in ground_truth["images"]}
        self.categories = {category["id"]: category for category in ground_truth["categories"]}
        self.labels = [AGNOSTIC_LABEL] if options.get("class_agnostic") else sorted(self.categories)
        self.thresholds = [0.5] if self.is_voc else np.linspace(0.5, 0.95, 10).tolist()
        self.iou = options.get("analysis_iou", self.thresholds[0])
        self.max_detections = max(
            options.get("max_detections", [math.inf])
        )  # the default is never reached
        self.objects = [self._make_annotation(record) for record in ground_truth["annotations"]]
        self.predictions = sort_by_score(map(self._make_prediction, predictions))
        if self.protocol == "lvis":
            best = self._limit_detections(self.max_detections, lambda each: each.image)
            self.predictions = list(filter(self._is_class_verified, best))
        self.overlap = cache(self._compute_overlap)
        self.match = cache(self._match_each_class)
        self.matching = self.match(self.iou, FULL_AREA_RANGE, self.max_detections)

    def _get_label(self, record):
        return AGNOSTIC_LABEL if self.options.get("class_agnostic") else record["category_id"]

    def _make_annotation(self, record):
        # The LVIS toolkit always honours `ignore`, and has no crowd annotations.
        honors_ignore = self.options.get("honor_ignore") or self.protocol == "lvis"
        is_ignored = bool(honors_ignore and record["ignore"])
        if record["iscrowd"] and self.protocol != "lvis":
            is_ignored = True
        if self.iou_type == "keypoints" and record["num_keypoints"] == 0:
            is_ignored = True
        is_crowd = bool(record["iscrowd"]) and self.protocol == "coco"
        return ReferenceAnnotation(
            record, record["image_id"], self._get_label(record), is_crowd, is_ignored
        )

    def _make_prediction(self, record):
        image = record["image_id"]
        partly_labelled = self.images[image].get("not_exhaustive_category_ids", [])
        is_not_exhaustive = self.protocol == "lvis" and record["category_id"] in partly_labelled
        return ReferencePrediction(
            record, image, self._get_label(record), record["score"], is_not_exhaustive
        )

    def _is_class_verified(self, prediction):
        present = [each.label for each in self.objects if each.image == prediction.image]
        return prediction.label in present + self.images[prediction.image]["neg_category_ids"]

    def _limit_detections(self, max_detections, group_key=lambda each: (each.image, each.label)):
        seen = Counter()
        kept = []
        for prediction in self.predictions:
            seen[group_key(prediction)] += 1
            if seen[group_key(prediction)] <= max_detections:
                kept.append(prediction)
        return kept

    def _compute_overlap(self, prediction, target):
        ours = prediction.record
        theirs = target.record
        if self.iou_type == "keypoints":
            return compute_oks(ours, theirs, self.options["keypoint_sigmas"])
        if self.iou_type == "segm":
            polygons = ours["segmentation"], theirs["segmentation"]
            return compute_mask_iou(*polygons, self.images[target.image], is_crowd=target.is_crowd)
        return compute_box_iou(
            ours["bbox"], theirs["bbox"], is_crowd=target.is_crowd, extra_pixel=int(self.is_voc)
        )

    def _find_best_match(self, prediction, objects, min_iou):
        candidates = [each for each in objects if each.image == prediction.image]
        candidates = [each for each in candidates if self.overlap(prediction, each) >= min_iou]
        return max(
            reversed(candidates), key=lambda each: self.overlap(prediction, each), default=None
        )

    def _match_each_class(self, iou, area_range, max_detections):
        return self._match_predictions(
            self._limit_detections(max_detections), iou, area_range, across_classes=False
        )

    def _match_predictions(self, predictions, iou, area_range, *, across_classes):
        low, high = area_range
        evaluated = [each for each in self.objects if not each.is_ignored]
        evaluated = [each for each in evaluated if low <= each.record["area"] <= high]
        matching = ReferenceMatches(evaluated)
        matched = set()
        for prediction in predictions:
            objects = [each for each in self.objects if each.image == prediction.image]
            if not across_classes:
                objects = [each for each in objects if each.label == prediction.label]
            if self.is_voc:
                matched_gt = self._find_best_match(prediction, objects, iou)
                if matched_gt in matched and matched_gt in evaluated:
                    matched_gt = None
            else:
                available = [each for each in objects if each.is_crowd or each not in matched]
                matched_gt = self._find_best_match(
                    prediction, [each for each in available if each in evaluated], iou
                )
                matched_gt = matched_gt or self._find_best_match(prediction, available, iou)
            matched.add(matched_gt)
            _, _, width, height = prediction.record["bbox"]
            if matched_gt in evaluated:
                matching.true_positives[prediction] = matched_gt
            elif (
                matched_gt is None
                and low <= width * height <= high
                and not prediction.is_not_exhaustive
            ):
                matching.false_positives.append(prediction)
        return matching

    def _compute_ap(self, matching):
        """Return the AP of one class, from the precision at each true positive."""
        precisions = []
        for seen, prediction in enumerate(
            sort_by_score([*matching.true_positives, *matching.false_positives]), start=1
        ):
            if prediction in matching.true_positives:
                precisions.append((len(precisions) + 1) / seen)
        if not precisions:
            return 0
        envelope = [max(precisions[index:]) for index in range(len(precisions))]
        if self.protocol == "voc":
            return sum(envelope) / len(matching.objects)
        recalls = np.arange(1, len(envelope) + 1) / len(matching.objects)
        points = np.linspace(0, 1, 11 if self.protocol == "voc07" else 101)
        return np.array([*envelope, 0])[np.searchsorted(recalls, points)].mean()

    def compute_summary_value(self, name, images):
        """Return the summary metric `name` on the subset `images`."""
        kind, _, detail = name.replace("map", "ap").partition("_")
        thresholds = self.thresholds
        if kind[2:]:
            thresholds = [each for each in thresholds if each == int(kind[2:]) / 100]
        labels = self.labels
        if detail in FREQUENCIES:
            labels = [n for n in labels if self.categories[n]["frequency"] == FREQUENCIES[detail]]
        max_detections = int(detail) if detail.isdecimal() else self.max_detections

        values = []
        for threshold in thresholds:
            matching = self.match(
                threshold, AREA_RANGES.get(detail, FULL_AREA_RANGE), max_detections
            ).filter_by_images(images)
            for own in map(matching.filter_by_class, labels):
                if own.objects and kind.startswith("ap"):
                    values.append(self._compute_ap(own))
                elif own.objects:
                    values.append(len(own.true_positives) / len(own.objects))
        return fmean(values) if values else None

    def compute_counting_errors(self, label, threshold):
        predicted = Counter(
            each.image
            for each in self.predictions
            if each.label == label and each.score >= threshold
        )
        actual = Counter(each.image for each in self.matching.filter_by_class(label).objects)
        errors = [predicted[image] - actual[image] for image in self.images]
        return {
            "mae": fmean(map(abs, errors)),
            "rmse": math.sqrt(fmean(error**2 for error in errors)),
            "bias": fmean(errors),
        }

    def compute_confusion(self, is_kept):
        """Return counts by (actual, predicted) label, where None is the background."""
        kept = list(filter(is_kept, self._limit_detections(self.max_detections)))
        matching = self._match_predictions(kept, self.iou, FULL_AREA_RANGE, across_classes=True)
        cells = Counter(
            (annotation.label, prediction.label)
            for prediction, annotation in matching.true_positives.items()
        )
        cells.update((None, each.label) for each in matching.false_positives)
        cells.update((each.label, None) for each in matching.list_false_negatives())
        return cells

    def classify_error(self, prediction):
        """Return the error type of a false positive, and the annotation that it targets."""
        own = [each for each in self.matching.objects if each.label == prediction.label]
        others = [each for each in self.matching.objects if each.label != prediction.label]
        nearest = self._find_best_match(prediction, own, BACKGROUND_IOU)
        if nearest and self.overlap(prediction, nearest) <= self.iou:
            return "location", nearest
        if other_class_match := self._find_best_match(prediction, others, self.iou):
            return "class", other_class_match
        if nearest:
            return "duplicate", None
        if self._find_best_match(prediction, others, BACKGROUND_IOU):
            return "both", None
        return "background", None

    def compute_error_breakdown(self):
        """Return the AP, and the count and AP cost of each error type."""
        matching = self.matching
        labels = {each.label for each in matching.objects}

        def compute_mean_ap(corrected):
            return fmean(self._compute_ap(corrected.filter_by_class(label)) for label in labels)

        error_types = {}
        best_prediction = {}
        for prediction in sort_by_score(matching.false_positives):
            error_types[prediction], target = self.classify_error(prediction)
            if target in matching.list_false_negatives():
                best_prediction.setdefault(target, prediction)

        ap = compute_mean_ap(matching)
        kinds = {}
        for kind in ("class", "location", "both", "duplicate", "background"):
            corrected = matching.filter_records(
                lambda each, kind=kind: error_types.get(each) != kind
            )
            for target, candidate in best_prediction.items():
                if error_types[candidate] == kind:
                    corrected.true_positives[replace(candidate, label=target.label)] = target
            count = list(error_types.values()).count(kind)
            kinds[kind] = {"count": count, "ap_cost": compute_mean_ap(corrected) - ap}
        missed = [each for each in matching.list_false_negatives() if each not in best_prediction]
        corrected = matching.filter_records(lambda _: True, lambda each: each not in missed)
        kinds["missed"] = {"count": len(missed), "ap_cost": compute_mean_ap(corrected) - ap}
        return ap, kinds
