import random

import pytest

import evalsvc
from api_tests.support.histories import GOOD, GROUND_TRUTH, MID, capture_error
from api_tests.support.reference import run_pycocotools, to_coco_stats
from api_tests.support.scenes import EXPLICIT_OPTIONS, get_finding_codes, make_edge_case_dataset
from api_tests.support.servers import on_both_stores

IMAGES = [record["id"] for record in GROUND_TRUTH["images"]]


def filter_by_images(images, records):
    return [record for record in records if record["image_id"] in images]


@pytest.mark.parametrize("seed", range(20))
def test_subset_matches_pycocotools_img_ids_and_cat_ids(seed):
    ground_truth, predictions = make_edge_case_dataset(seed, images=10)
    rng = random.Random(seed)
    images = rng.sample([record["id"] for record in ground_truth["images"]], 3)
    classes = [record["id"] for record in ground_truth["categories"]][seed % 2 :: 2] or None
    class_agnostic = seed % 3 == 0
    options = {"images": images, "classes": classes, "class_agnostic": class_agnostic}
    report = evalsvc.evaluate(ground_truth, predictions, **options, **EXPLICIT_OPTIONS)
    parameters = {"imgIds": images, "useCats": int(not class_agnostic)}
    if classes:
        parameters["catIds"] = sorted(classes)
    assert to_coco_stats(report.summary) == list(
        run_pycocotools(ground_truth, predictions, **parameters).stats
    )


def test_analyses_use_only_the_subset():
    selected = IMAGES[:20]
    subset_ground_truth = GROUND_TRUTH | {
        "images": GROUND_TRUTH["images"][:20],
        "annotations": filter_by_images(selected, GROUND_TRUTH["annotations"]),
    }
    include = ["counting", "images", "errors", "slices"]
    expected = evalsvc.evaluate(
        subset_ground_truth, filter_by_images(selected, GOOD), include=include
    )
    names = ",".join(record["file_name"] for record in GROUND_TRUTH["images"][:20])
    assert (
        evalsvc.evaluate(GROUND_TRUTH, GOOD, images=names, include=include).analyses
        == expected.analyses
    )


def test_image_with_empty_list_counts_as_predicted():
    empty = {"boxes": [], "labels": [], "scores": []}
    report = evalsvc.evaluate(GROUND_TRUTH, dict.fromkeys(IMAGES[:9], empty), images="predicted")
    assert sum(record.objects for record in report.classes) == len(
        filter_by_images(IMAGES[:9], GROUND_TRUTH["annotations"])
    )


def test_missing_image_is_reported_if_others_have_many_boxes():
    false_positive = {"category_id": 1, "bbox": [0, 0, 5, 5]}
    noise = [
        false_positive | {"image_id": i, "score": n / 1e3} for i in IMAGES for n in range(1, 9)
    ]
    absent = GROUND_TRUTH["annotations"][0]["image_id"]
    others = set(IMAGES) - {absent}
    assert get_finding_codes(evalsvc.evaluate(GROUND_TRUTH, filter_by_images(others, GOOD))) == []
    [finding] = evalsvc.evaluate(GROUND_TRUTH, filter_by_images(others, GOOD + noise)).findings
    assert (finding.code, finding.fix) == ("images_without_predictions", {"images": "predicted"})


def test_missing_class_fix_selects_predicted_classes():
    predictions = [record for record in GOOD if record["category_id"] != 1]
    [finding] = evalsvc.evaluate(GROUND_TRUTH, predictions).findings
    assert (finding.code, '"person"' in finding.message) == ("classes_without_predictions", True)
    report = evalsvc.evaluate(GROUND_TRUTH, predictions, **finding.fix)
    assert report.summary.map == run_pycocotools(GROUND_TRUTH, GOOD, catIds=[2, 3]).stats[0]


@pytest.mark.parametrize("options", [{"images": [10**9]}, {"classes": "car,tram"}])
def test_unknown_image_or_class_is_rejected(options):
    assert (
        "not in the ground truth"
        in capture_error(evalsvc.evaluate, GROUND_TRUTH, GOOD, **options).detail
    )


@on_both_stores
def test_runs_are_compared_on_baseline_images(history, client):
    old, new = filter_by_images(IMAGES[:50], GOOD), filter_by_images(IMAGES[5:], MID)
    base = history.submit_run(old, "main", "a", images="predicted")
    stored = history.submit_and_gate(new, "pr:1", "b", images="predicted")
    local = evalsvc.compare(GROUND_TRUTH, old, new, images="predicted")
    old_images, new_images = ({record["image_id"] for record in run} for run in (old, new))
    compared = sorted(old_images)
    for gate in (stored, local):
        assert (
            gate.checks[0].baseline == run_pycocotools(GROUND_TRUTH, GOOD, imgIds=compared).stats[0]
        )
        assert gate.checks[0].value == run_pycocotools(GROUND_TRUTH, new, imgIds=compared).stats[0]
        assert gate.left_out.images == len(new_images - old_images)
    assert client.analyse(base.id, "images").total == len(old_images)

    assert capture_error(history.submit_and_gate, GOOD, "pr:1", "b").code == "missing_baseline"
    disjoint = filter_by_images(IMAGES[50:], GOOD)
    assert (
        capture_error(history.submit_and_gate, disjoint, "pr:1", "b", images="predicted").code
        == "different_images"
    )
