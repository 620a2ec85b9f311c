"""Compares each analysis with a third-party implementation or a brute-force computation."""

import io
import json
import random
from collections import Counter
from contextlib import redirect_stdout

import hotcoco
import numpy as np
import pytest
import tidecv

import evalsvc
from api_tests.support.reference import run_pycocotools
from api_tests.support.scenes import make_power_law_ground_truth, simulate_model


def make_dataset(seed, decimals=12):
    """Build a crowd-free dataset with all error types and annotations in each image and class."""
    rng, ground_truth = (
        random.Random(seed),
        make_power_law_ground_truth(seed, images=25, classes=4, objects=260),
    )
    predictions = (
        simulate_model(ground_truth, seed)[::2] + simulate_model(ground_truth, seed + 1)[::2]
    )
    for each in predictions:
        each["score"] = round(each["score"], decimals)
        if rng.random() < 0.15:
            each["category_id"] = rng.randint(1, 4)
    return ground_truth, predictions


def run_analysis(name, *files, **options):
    return getattr(evalsvc.evaluate(*files, include=name, **options).analyses, name)


def compute_reference_outcomes(ground_truth, predictions):
    """Return (score, is_true_positive, class, image) per prediction from pycocotools at IoU 0.5."""
    cells = run_pycocotools(
        ground_truth, predictions, summarize=False, areaRng=[[0, 1e10]]
    ).evalImgs
    return [
        (score, match > 0, cell["category_id"], cell["image_id"])
        for cell in filter(None, cells)
        for score, match in zip(cell["dtScores"], cell["dtMatches"][0], strict=True)
    ]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("constraint", [{}, {"precision_floor": 0.7}, {"recall_floor": 0.4}])
def test_optimal_thresholds_match_brute_force(seed, constraint):
    ground_truth, predictions = make_dataset(seed, decimals=2)
    result, rows = (
        run_analysis("operating_point", ground_truth, predictions, **constraint),
        compute_reference_outcomes(ground_truth, predictions),
    )
    for label, actual in [(None, result.overall), *((each.id, each) for each in result.classes)]:
        annotation_count = sum(
            label in (None, each["category_id"]) for each in ground_truth["annotations"]
        )
        class_rows, candidates = [row for row in rows if label in (None, row[2])], []
        for threshold in {row[0] for row in class_rows}:
            kept = [
                is_true_positive for score, is_true_positive, *_ in class_rows if score >= threshold
            ]
            tp, fp = sum(kept), len(kept) - sum(kept)
            precision, recall = tp / len(kept), tp / annotation_count
            if (
                tp
                and precision >= constraint.get("precision_floor", 0)
                and recall >= constraint.get("recall_floor", 0)
            ):
                objective = (
                    recall
                    if "precision_floor" in constraint
                    else precision
                    if constraint
                    else tp / (len(kept) + annotation_count)
                )
                candidates.append((objective, threshold, tp, fp, annotation_count - tp))
        expected = max(candidates)[1:] if candidates else (None, 0, 0, annotation_count)
        assert (actual.threshold, actual.tp, actual.fp, actual.fn) == expected


@pytest.mark.parametrize("seed", range(3))
def test_count_errors_match_brute_force(seed):
    ground_truth, predictions = make_dataset(seed, decimals=2)

    def compute_count_errors(label, threshold):
        counts = Counter(
            p["image_id"]
            for p in predictions
            if p["category_id"] == label and p["score"] >= threshold
        )
        counts.subtract(
            a["image_id"] for a in ground_truth["annotations"] if a["category_id"] == label
        )
        each = np.array([counts[image["id"]] for image in ground_truth["images"]])
        return np.abs(each).mean(), np.sqrt((each**2).mean()), each.mean()

    best = run_analysis("counting", ground_truth, predictions)
    for each in best.classes:
        assert (each.mae, each.rmse, each.bias) == pytest.approx(
            compute_count_errors(each.id, each.threshold)
        )
        assert each.mae == pytest.approx(
            min(compute_count_errors(each.id, n / 100)[0] for n in range(102))
        )
        assert each.mae_curve == pytest.approx(
            [compute_count_errors(each.id, t)[0] for t in best.grid]
        )
    at_threshold = run_analysis(
        "counting", ground_truth, predictions, score_threshold={"class 2": 0.5, "*": 0}
    ).classes[1]
    assert at_threshold.mae == pytest.approx(compute_count_errors(2, 0.5)[0])


@pytest.mark.parametrize("seed", range(4))
def test_errors_equal_tidecv(seed):
    ground_truth, predictions = make_dataset(seed)
    annotations, boxes = tidecv.Data("truth"), tidecv.Data("predictions")
    for each in ground_truth["annotations"]:
        annotations.add_ground_truth(each["image_id"], each["category_id"], each["bbox"])
    for each in predictions:
        boxes.add_detection(each["image_id"], each["category_id"], each["score"], each["bbox"])
    run = tidecv.TIDE().evaluate(annotations, boxes, mode="bbox")
    names = {
        "Cls": "class",
        "Loc": "location",
        "Both": "both",
        "Dupe": "duplicate",
        "Bkg": "background",
        "Miss": "missed",
    }
    error_types = run_analysis("errors", ground_truth, predictions).kinds
    for kind, cost in run.fix_main_errors().items():
        actual = error_types[names[kind.short_name]]
        assert actual.count == len(run.error_dict[kind]) > 0
        # tidecv's recall points are i / 100, which differ from COCO's at ten of them.
        assert actual.ap_cost == pytest.approx(cost / 100, abs=2e-3)


@pytest.mark.parametrize("seed", range(3))
def test_confusion_equals_hotcoco(seed, tmp_path):
    ground_truth, predictions = make_dataset(seed)
    for name, data in {"gt": ground_truth, "dt": predictions}.items():
        (tmp_path / name).write_text(json.dumps(data))
    with redirect_stdout(io.StringIO()):
        coco = hotcoco.COCO(str(tmp_path / "gt"))
        peer = hotcoco.COCOeval(coco, coco.loadRes(str(tmp_path / "dt")), "bbox")
    matrix = np.zeros((5, 5), int)
    for cell in run_analysis("confusion", ground_truth, predictions, score_threshold=0.2).cells:
        matrix[cell.actual, cell.predicted] = cell.count
    assert matrix.tolist() == peer.confusion_matrix(min_score=0.2)["matrix"].tolist()


def test_slices_equal_pycocotools_on_the_subset():
    ground_truth, predictions = make_dataset(0)
    for image in ground_truth["images"][1:]:
        image["attributes"] = {"night": image["id"] % 2 == 0}
    actual = run_analysis("slices", ground_truth, predictions).slices
    for each, ids in zip(actual, ([0], range(1, 25, 2), range(2, 25, 2)), strict=True):
        expected = run_pycocotools(ground_truth, predictions, imgIds=list(ids)).stats.tolist()
        assert [-1 if value is None else value for value in each.summary.values()] == expected
    assert [each.value for each in actual] == [None, "false", "true"]


def test_calibration_and_image_table_match_brute_force():
    ground_truth, predictions = make_dataset(1)
    rows, gaps = compute_reference_outcomes(ground_truth, predictions), Counter()
    for score, is_true_positive, *_ in rows:
        gaps[int(score * 10)] += is_true_positive - score
    assert run_analysis("calibration", ground_truth, predictions).ece == pytest.approx(
        sum(map(abs, gaps.values())) / len(rows)
    )
    table = run_analysis(
        "images", ground_truth, predictions, score_threshold=0.4, sort="fp", offset=2, rows=9
    )
    false_positive_counts = Counter(
        image for score, is_true_positive, _, image in rows if score >= 0.4 and not is_true_positive
    )
    assert [row.fp for row in table.rows] == sorted(false_positive_counts.values(), reverse=True)[
        2:11
    ]
    assert all(row.fp == false_positive_counts[row.image_id] for row in table.rows)


def test_recommended_nms_iou_reproduces_sweep_metrics():
    files = make_dataset(2)
    best = run_analysis("nms_sweep", *files).recommended
    report = evalsvc.evaluate(*files, nms_iou=best.nms_iou, include="operating_point")
    assert (report.analyses.operating_point.overall.f1, report.summary.map) == (best.f1, best.map)
    assert best.f1 > run_analysis("operating_point", *files).overall.f1


def test_nms_sweep_map_is_independent_of_analysis_iou():
    report = evalsvc.evaluate(*make_dataset(2), include="nms_sweep", analysis_iou=0.75)
    assert report.analyses.nms_sweep.trials[0].map == report.summary.map


def test_threshold_mapping_must_cover_every_predicted_class():
    with pytest.raises(evalsvc.InputError, match='no value for the predicted classes "class 1"'):
        run_analysis("operating_point", *make_dataset(2), score_threshold={"class 2": 0.5})


def test_image_table_counts_predictions_beyond_max_detections():
    ground_truth, predictions = make_dataset(2)
    table = run_analysis("images", ground_truth, predictions, score_threshold=0, max_detections=[1])
    assert sum(row.count_error for row in table.rows) == len(predictions) - len(
        ground_truth["annotations"]
    )


def test_injected_label_errors_are_ranked_first():
    ground_truth = make_power_law_ground_truth(0, images=60, objects=90)
    predictions = [
        each | {"score": 1 - n / 1000} for n, each in enumerate(ground_truth["annotations"])
    ]
    removed, changed = ground_truth["annotations"].pop(0), ground_truth["annotations"][0]
    changed["category_id"] = changed["category_id"] % 8 + 1
    rows = run_analysis("label_errors", ground_truth, predictions).rows
    assert [(row.kind, row.bbox) for row in rows] == [
        ("unlabelled", removed["bbox"]),
        ("wrong_class", changed["bbox"]),
    ]


def test_anchor_fit_reports_recall_and_collisions():
    boxes = [[0, 0, 20, 20], [4, 4, 20, 20], [40, 0, 20, 20], [0, 0, 120, 60]]
    ground_truth = {
        "images": [{"id": 1, "width": 832, "height": 832}],
        "categories": [{"id": 1}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": box} for box in boxes],
    }
    fit = evalsvc.anchor_fit(
        ground_truth, anchors="10,10 60,60", strides=[8, 32], frame="resize:416x416"
    )
    assert (fit.best_possible_recall, fit.objects_by_anchor, fit.mean_iou) == (0.75, [3, 1], 0.875)
    assert [each.boxes for each in fit.collisions] == [boxes[:2]]
