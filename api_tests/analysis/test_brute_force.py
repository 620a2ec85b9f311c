"""Compares every analysis with a brute-force reference, for every protocol and IoU type."""

import json
import math
import random
from collections import Counter
from functools import cache
from statistics import fmean, median

import pytest

import evalsvc
from api_tests.support.brute_force import (
    AGNOSTIC_LABEL,
    BruteForce,
    apply_nms,
    compute_operating_point,
    compute_rates,
    find_best_operating_point,
)
from api_tests.support.scenes import EXPLICIT_OPTIONS

pytestmark = pytest.mark.sweep

LABELS = (2, 5, 7, 9)  # the last has no objects
SIGMAS = [0.1, 0.15, 0.2]
PROTOCOLS = ("coco", "lvis", "voc", "voc07")
SCORINGS = [
    *({"protocol": name, "iou_type": kind} for name in PROTOCOLS for kind in ("bbox", "segm")),
    {"protocol": "coco", "iou_type": "keypoints", "keypoint_sigmas": SIGMAS},
]
# The keys are part of the random seed of each scenario.
VARIANTS = {
    "plain": {},
    "ignore": {"honor_ignore": True, "analysis_iou": 0.7},
    "cap": {"max_detections": [3]},
    "pooled": {"class_agnostic": True},
    "pooled_cap": {"class_agnostic": True, "max_detections": [6], "analysis_iou": 0.3},
}
SCENARIO_OPTIONS = {
    f"{scoring['protocol']}-{scoring['iou_type']}-{name}": scoring | variant
    for scoring in SCORINGS
    for name, variant in VARIANTS.items()
    if not (scoring["protocol"] == "lvis" and "class_agnostic" in variant)
}


def make_approx(expected):
    return pytest.approx(expected, abs=1e-9)


def make_shapes(box):
    """Return `box` with an inscribed polygon and three keypoints, as COCO fields."""
    x, y, width, height = box
    corners = [(0, 0.2), (0.7, 0), (1, 0.9), (0.2, 1)]
    points = [
        (x + x_fraction * width, y + y_fraction * height) for x_fraction, y_fraction in corners
    ]
    return {
        "bbox": box,
        "segmentation": [[value for point in points for value in point]],
        "keypoints": [value for point in points[:3] for value in (*point, 2)],
    }


def make_random_box(rng):
    side = rng.choice([22, 50, 50, 105])
    return [
        rng.uniform(10, 170),
        rng.uniform(10, 170),
        *(side * rng.uniform(0.8, 1.2) for _ in "wh"),
    ]


def jitter_box(rng, box, spread):
    x, y, width, height = box
    corner = [x + width * rng.uniform(-spread, spread), y + height * rng.uniform(-spread, spread)]
    return corner + [side * rng.uniform(1 - spread, 1 + spread) for side in (width, height)]


def make_random_annotations(rng, count):
    annotations = []
    for _ in range(count):
        box = make_random_box(rng)
        if annotations and rng.random() < 0.3:  # two annotations that compete for predictions
            box = jitter_box(rng, annotations[-1]["bbox"], 0.2)
        record = make_shapes(box) | {
            "category_id": rng.choice([2, 2, 5, 7]),
            "area": 0.7 * box[2] * box[3],
            "iscrowd": int(rng.random() < 0.15),
            "ignore": int(rng.random() < 0.15),
            "num_keypoints": rng.choice([0, 2, 2, 3, 3, 3, 3, 3]),
        }
        for hidden in range(record["num_keypoints"], 3):
            record["keypoints"][3 * hidden : 3 * hidden + 3] = [0, 0, 0]
        annotations.append(record)
    return annotations


def make_random_predictions(rng, annotations):
    labelled_boxes = [(rng.choice(LABELS), make_random_box(rng)) for _ in range(3)]
    for each in annotations:
        for _ in range(rng.choice([0, 1, 1, 2, 3])):
            label = each["category_id"] if rng.random() < 0.75 else rng.choice(LABELS)
            labelled_boxes.append(
                (label, jitter_box(rng, each["bbox"], rng.choice([0.03, 0.1, 0.1, 0.35])))
            )
        if each["iscrowd"]:  # inside the crowd, but with a low IoU
            x, y, width, height = each["bbox"]
            inside = [x + width / 4, y + height / 4, width / 2, height / 2]
            labelled_boxes.append((each["category_id"], inside))
    # Scores tie between images, and some lie on the edges of bins.
    scores = rng.sample(range(1, 41), len(labelled_boxes))
    return [
        make_shapes(box) | {"category_id": label, "score": score / 40}
        for (label, box), score in zip(labelled_boxes, scores, strict=True)
    ]


def make_random_dataset(seed):
    rng = random.Random(seed)
    images = []
    annotations = []
    predictions = []
    for image_id, count in zip(rng.sample(range(50), 6), [0, 2, 4, 6, 8, 8], strict=True):
        image_annotations = make_random_annotations(rng, count)
        present = {each["category_id"] for each in image_annotations}
        images.append(
            {
                "id": image_id,
                "file_name": f"{image_id}.jpg",
                "width": 400,
                "height": 380,
                "light": "night" if len(images) % 2 else "day",
                "neg_category_ids": [n for n in LABELS if n not in present and rng.random() < 0.6],
                "not_exhaustive_category_ids": [n for n in sorted(present) if rng.random() < 0.25],
            }
        )
        annotations += [each | {"image_id": image_id} for each in image_annotations]
        predictions += [
            each | {"image_id": image_id}
            for each in make_random_predictions(rng, image_annotations)
        ]
    rng.shuffle(annotations)
    rng.shuffle(predictions)
    categories = [
        {"id": label, "name": f"class {label}", "frequency": frequency}
        for label, frequency in zip(LABELS, "fcrr", strict=True)
    ]
    return {"images": images, "categories": categories, "annotations": annotations}, predictions


class Scenario:
    def __init__(self, name):
        self.options = SCENARIO_OPTIONS[name]
        self.ground_truth, self.predictions = make_random_dataset(name)
        self.reference = BruteForce(self.ground_truth, self.predictions, self.options)
        self.loaded_ground_truth = evalsvc.load_ground_truth(self.ground_truth)
        self.file = json.dumps(self.predictions).encode()

    def evaluate(self, **extra_options):
        options = EXPLICIT_OPTIONS | self.options | extra_options
        return evalsvc.evaluate(self.loaded_ground_truth, self.file, curves="none", **options)

    def run_analysis(self, name, **extra_options):
        return getattr(self.evaluate(include=[name], **extra_options).analyses, name)

    def get_label(self, reported_class):
        return AGNOSTIC_LABEL if self.options.get("class_agnostic") else reported_class.id

    def list_used_labels(self):
        used = [*self.reference.matching.objects, *self.reference.predictions]
        return sorted({each.label for each in used})

    def generate_thresholds(self):
        """Yield each form of the `score_threshold` option with its threshold per label."""
        best = find_best_operating_point(self.reference.matching)["threshold"]
        yield {}, dict.fromkeys(self.reference.labels, best)
        yield {"score_threshold": 0.1}, dict.fromkeys(self.reference.labels, 0.1)
        if not self.options.get("class_agnostic"):
            threshold_options = {"class 2": 0.25, "*": 0.5}
            yield {"score_threshold": threshold_options}, dict.fromkeys(LABELS, 0.5) | {2: 0.25}


get_scenario = cache(Scenario)


@pytest.fixture(params=SCENARIO_OPTIONS)
def scenario(request):
    return get_scenario(request.param)


def make_score_filter(thresholds):
    return lambda prediction: prediction.score >= thresholds[prediction.label]


def assert_fields_equal(reported, expected):
    assert {name: getattr(reported, name) for name in expected} == make_approx(expected)


def test_scenarios_cover_every_error_type_and_matching_rule():
    for scoring in SCORINGS:
        prefix = f"{scoring['protocol']}-{scoring['iou_type']}-"
        references = [
            get_scenario(name).reference for name in SCENARIO_OPTIONS if name.startswith(prefix)
        ]
        kinds = {
            reference.classify_error(each)[0]
            for reference in references
            for each in reference.matching.false_positives
        }
        assert kinds == {"class", "location", "both", "duplicate", "background"}

        unlimited = [reference for reference in references if reference.max_detections == math.inf]
        evaluated = sum(
            len(each.matching.true_positives) + len(each.matching.false_positives)
            for each in unlimited
        )
        assert evaluated < sum(len(each.predictions) for each in unlimited)  # the rest are ignored

        limited = get_scenario(f"{prefix}cap")
        without_limit = BruteForce(limited.ground_truth, limited.predictions, scoring)
        assert len(limited.reference.matching.false_positives) < len(
            without_limit.matching.false_positives
        )


@pytest.mark.parametrize(
    "constraint", [{}, {"precision_floor": 0.6}, {"recall_floor": 0.3}], ids=str
)
def test_optimal_operating_point_matches_reference(scenario, constraint):
    actual = scenario.run_analysis("operating_point", **constraint)
    matching = scenario.reference.matching
    assert actual.iou == scenario.reference.iou
    assert_fields_equal(actual.overall, find_best_operating_point(matching, **constraint))
    assert [scenario.get_label(each) for each in actual.classes] == scenario.list_used_labels()
    for each in actual.classes:
        assert_fields_equal(
            each,
            find_best_operating_point(
                matching.filter_by_class(scenario.get_label(each)), **constraint
            ),
        )
        assert actual.thresholds.get(each.name) == each.threshold
    for each in actual.curve[::25]:
        assert_fields_equal(each, compute_operating_point(matching, each.threshold))


def test_explicit_operating_point_matches_reference(scenario):
    for threshold_options, thresholds in list(scenario.generate_thresholds())[1:]:
        actual = scenario.run_analysis("operating_point", **threshold_options)
        kept = scenario.reference.matching.filter_records(make_score_filter(thresholds))
        assert_fields_equal(
            actual.overall,
            compute_rates(len(kept.true_positives), len(kept.false_positives), len(kept.objects)),
        )
        for each in actual.classes:
            label = scenario.get_label(each)
            assert_fields_equal(
                each, compute_operating_point(kept.filter_by_class(label), thresholds[label])
            )


def test_counting_matches_reference(scenario):
    reference = scenario.reference
    for threshold_options, thresholds in scenario.generate_thresholds():
        actual = scenario.run_analysis("counting", **threshold_options)
        assert [scenario.get_label(each) for each in actual.classes] == scenario.list_used_labels()
        assert actual.thresholds["*"] == make_approx(
            median(each.threshold for each in actual.classes)
        )
        for each in actual.classes:
            label = scenario.get_label(each)
            assert each.objects == len(reference.matching.filter_by_class(label).objects)
            assert_fields_equal(each, reference.compute_counting_errors(label, each.threshold))
            if threshold_options:
                assert each.threshold == thresholds[label]
                continue
            scores = {math.inf} | {prediction.score for prediction in reference.predictions}
            assert each.mae == make_approx(
                min(reference.compute_counting_errors(label, s)["mae"] for s in scores)
            )
            curve = [
                reference.compute_counting_errors(label, threshold) for threshold in actual.grid
            ]
            for name in ("mae", "rmse", "bias"):
                assert getattr(each, f"{name}_curve") == make_approx([at[name] for at in curve])


@pytest.mark.parametrize("across_classes", [False, True], ids=["by_class", "across_classes"])
def test_nms_sweep_matches_reference(scenario, across_classes):
    nms = {"nms_class_agnostic": across_classes}
    actual = scenario.run_analysis("nms_sweep", nms_values=[0.3, 0.75], **nms)
    assert [trial.nms_iou for trial in actual.trials] == [None, 0.3, 0.75]
    for trial in actual.trials:
        reference = scenario.reference
        if trial.nms_iou is not None:
            kept = apply_nms(scenario.predictions, trial.nms_iou, across_classes=across_classes)
            reference = BruteForce(scenario.ground_truth, kept, scenario.options)
        expected = find_best_operating_point(reference.matching)
        mean_ap = reference.compute_summary_value("map", reference.images)

        report = scenario.evaluate(nms_iou=trial.nms_iou, include=["operating_point"], **nms)
        assert_fields_equal(report.analyses.operating_point.overall, expected)
        assert report.summary.map == make_approx(mean_ap)
        assert_fields_equal(trial, expected | {"map": mean_ap})
    assert actual.recommended == max(actual.trials, key=lambda trial: trial.f1 or 0)


def test_error_types_match_reference(scenario):
    actual = scenario.run_analysis("errors")
    ap, kinds = scenario.reference.compute_error_breakdown()
    assert_fields_equal(actual, {"iou": scenario.reference.iou, "ap": ap})
    assert actual.kinds.keys() == kinds.keys()
    for name, expected in kinds.items():
        assert_fields_equal(actual.kinds[name], expected)


def test_confusion_matrix_matches_reference(scenario):
    for threshold_options, thresholds in scenario.generate_thresholds():
        actual = scenario.run_analysis("confusion", **threshold_options)
        labels = [*map(scenario.get_label, actual.classes[:-1]), None]
        cells = {(labels[each.actual], labels[each.predicted]): each.count for each in actual.cells}
        assert cells == scenario.reference.compute_confusion(make_score_filter(thresholds))
        assert list(cells.values()) == sorted(cells.values(), reverse=True)


@pytest.mark.parametrize("min_score", [None, 0.3])
def test_calibration_matches_reference(scenario, min_score):
    actual = scenario.run_analysis("calibration", calibration_bins=4, score_threshold=min_score)
    matching = scenario.reference.matching.filter_by_score(min_score or 0)
    evaluated = [*matching.true_positives, *matching.false_positives]
    edges = [0, 0.25, 0.5, 0.75, math.inf]
    ece = 0
    for reported, low, high in zip(actual.bins, edges[:-1], edges[1:], strict=True):
        inside = [each for each in evaluated if low <= each.score < high]
        assert_fields_equal(
            reported, {"low": low, "high": min(high, 1), "predictions": len(inside)}
        )
        if not inside:
            assert_fields_equal(reported, {"mean_score": None, "precision": None})
            continue
        mean_score = fmean(each.score for each in inside)
        precision = fmean(each in matching.true_positives for each in inside)
        assert_fields_equal(reported, {"mean_score": mean_score, "precision": precision})
        ece += abs(mean_score - precision) * len(inside) / len(evaluated)
    assert actual.ece == make_approx(ece)


def test_image_table_matches_reference(scenario):
    for threshold_options, thresholds in scenario.generate_thresholds():
        actual = scenario.run_analysis("images", **threshold_options)
        predicted = Counter(
            each.image
            for each in filter(make_score_filter(thresholds), scenario.reference.predictions)
        )
        assert sorted(row.image_id for row in actual.rows) == sorted(scenario.reference.images)
        for row in actual.rows:
            image_matching = scenario.reference.matching.filter_records(
                make_score_filter(thresholds)
            ).filter_by_images([row.image_id])
            expected = compute_rates(
                len(image_matching.true_positives),
                len(image_matching.false_positives),
                len(image_matching.objects),
            )
            assert_fields_equal(row, {name: expected[name] for name in ("tp", "fp", "fn", "f1")})
            assert row.objects == len(image_matching.objects)
            assert row.count_error == predicted[row.image_id] - len(image_matching.objects)
        error_counts = [row.fp + row.fn for row in actual.rows]
        assert error_counts == sorted(error_counts, reverse=True)


def test_slices_match_reference(scenario):
    report = scenario.evaluate(include=["slices"], slice_by=["light"])
    actual = report.analyses.slices.slices
    assert [each.value for each in actual] == ["day", "night"]
    for each in actual:
        images = [
            image["id"] for image in scenario.ground_truth["images"] if image["light"] == each.value
        ]
        assert each.images == len(images)
        assert each.objects == len(scenario.reference.matching.filter_by_images(images).objects)
        expected = {
            name: scenario.reference.compute_summary_value(name, images) for name in report.summary
        }
        assert each.summary == make_approx(expected)


def test_label_errors_match_reference(scenario):
    reference = scenario.reference
    for threshold_options, thresholds in scenario.generate_thresholds():
        report = scenario.evaluate(include=["label_errors"], **threshold_options)
        actual = report.analyses.label_errors
        names = {scenario.get_label(each): each.name for each in report.classes}
        expected = []
        for each in filter(make_score_filter(thresholds), reference.matching.false_positives):
            kind, target = reference.classify_error(each)
            row = {
                "image_id": each.image,
                "file_name": f"{each.image}.jpg",
                "score": each.score,
                "predicted": names[each.label],
                "bbox": each.record["bbox"],
            }
            if kind == "background":
                expected.append(row | {"kind": "unlabelled", "labelled": None})
            elif kind == "class" and target in reference.matching.list_false_negatives():
                expected.append(row | {"kind": "wrong_class", "labelled": names[target.label]})
        rows = [row.model_dump() for row in actual.rows]
        assert actual.total == len(expected)
        assert [row["score"] for row in rows] == [row["score"] for row in expected]
        assert sorted(rows, key=lambda row: (-row["score"], row["image_id"])) == expected
