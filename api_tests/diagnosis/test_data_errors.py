"""Mistakes in labelling or saving are reported if they change mAP, and only then."""

import pytest

import evalsvc
from api_tests.diagnosis.test_diagnosis import (
    DATASET_NAMES,
    generate_noisy_variants,
    load_public_dataset,
)
from api_tests.support.reference import run_pycocotools
from api_tests.support.scenes import get_finding_codes, make_power_law_ground_truth, simulate_model

GROUND_TRUTH = make_power_law_ground_truth(0, images=60, classes=4, objects=400, exponent=2.5)
ANNOTATIONS = GROUND_TRUTH["annotations"]
PREDICTIONS = simulate_model(GROUND_TRUTH, 0)
COPIED_LABELS = [
    {name: each[name] for name in ("image_id", "category_id", "bbox")} | {"score": 1.0}
    for each in ANNOTATIONS
]
CODES = {"duplicate_predictions", "labels_in_predictions", "misspelled_class", "unlabelled_images"}


def get_finding(code, ground_truth, predictions):
    findings = evalsvc.evaluate(ground_truth, predictions).findings
    return next((each for each in findings if each.code == code), None)


def compute_reference_map(ground_truth=GROUND_TRUTH, predictions=PREDICTIONS, **parameters):
    return run_pycocotools(ground_truth, predictions, **parameters).stats[0]


def test_duplicates_are_weighed_by_class():
    def repeat_top_predictions(label):
        records = [each for each in PREDICTIONS if each["category_id"] == label]
        return PREDICTIONS + sorted(records, key=lambda each: -each["score"])[:3]

    assert get_finding("duplicate_predictions", GROUND_TRUTH, repeat_top_predictions(1)) is None
    finding = get_finding("duplicate_predictions", GROUND_TRUTH, repeat_top_predictions(4))
    assert f"mAP is {compute_reference_map():.3f} instead of" in finding.message
    fixed = evalsvc.evaluate(GROUND_TRUTH, repeat_top_predictions(4), **finding.fix)
    assert fixed.summary.map == compute_reference_map()


def test_collapsed_output_in_one_image_is_evaluated():
    image_id = PREDICTIONS[0]["image_id"]
    predictions = [each for each in PREDICTIONS if each["image_id"] != image_id]
    predictions += PREDICTIONS[:1] * 50
    report = evalsvc.evaluate(GROUND_TRUTH, predictions)
    assert report.summary.map == compute_reference_map(predictions=predictions)


@pytest.mark.parametrize("stride", [1, 5])
def test_copied_labels_are_reported(stride):
    predictions = COPIED_LABELS[::stride] + PREDICTIONS
    finding = get_finding("labels_in_predictions", GROUND_TRUTH, predictions)
    assert "save_hybrid" in finding.message
    assert f"mAP is {compute_reference_map():.3f} instead of" in finding.message


def test_perfect_and_saturated_models_are_not_copied_labels():
    saturated = [each | {"score": min(1, 2 * each["score"])} for each in PREDICTIONS]
    for predictions in (COPIED_LABELS, COPIED_LABELS + PREDICTIONS[:3], saturated):
        assert get_finding("labels_in_predictions", GROUND_TRUTH, predictions) is None


@pytest.mark.parametrize(
    ("name", "is_misspelled"),
    [("clas 1", True), ("calss 1", True), ("Class_1 ", True), ("class 9", False), ("van", False)],
)
def test_misspelled_class_is_reported(name, is_misspelled):
    rows = [row for row, each in enumerate(ANNOTATIONS) if each["category_id"] == 1][:4]
    ground_truth = GROUND_TRUTH | {
        "categories": [*GROUND_TRUTH["categories"], {"id": 5, "name": name}],
        "annotations": [
            each | {"category_id": 5} if row in rows else each
            for row, each in enumerate(ANNOTATIONS)
        ],
    }
    [finding] = evalsvc.evaluate(ground_truth, PREDICTIONS).findings
    assert finding.code == ("misspelled_class" if is_misspelled else "classes_without_predictions")
    assert name in finding.message
    assert finding.fix is None
    loss = compute_reference_map(ground_truth, catIds=[1, 2, 3, 4]) - compute_reference_map(
        ground_truth
    )
    assert f"lowers mAP by {loss:.3f}" in finding.message


def test_similar_name_with_undetected_objects_is_not_misspelled():
    ground_truth = GROUND_TRUTH | {
        "categories": [*GROUND_TRUTH["categories"], {"id": 5, "name": "glass 1"}],
        "annotations": [
            *ANNOTATIONS,
            ANNOTATIONS[0] | {"id": 999, "category_id": 5, "bbox": [0, 0, 3, 3], "area": 9},
        ],
    }
    assert get_finding("misspelled_class", ground_truth, PREDICTIONS) is None


def remove_images(records, image_ids):
    return [each for each in records if each["image_id"] not in image_ids]


@pytest.mark.parametrize("image_ids", [range(40, 60), range(8), range(20, 30)], ids=str)
def test_unlabelled_images_are_reported(image_ids):
    ground_truth = GROUND_TRUTH | {"annotations": remove_images(ANNOTATIONS, image_ids)}
    finding = get_finding("unlabelled_images", ground_truth, PREDICTIONS)
    labelled_ids = sorted(set(range(60)) - set(image_ids))
    assert finding.fix == {"images": labelled_ids}
    fixed = evalsvc.evaluate(ground_truth, PREDICTIONS, **finding.fix)
    assert fixed.summary.map == compute_reference_map(imgIds=labelled_ids)


def test_background_images_are_not_unlabelled():
    image_ids = range(40, 60)
    ground_truth = GROUND_TRUTH | {"annotations": remove_images(ANNOTATIONS, image_ids)}
    false_positives = [PREDICTIONS[0] | {"image_id": n, "score": 0.99} for n in image_ids[::4]]
    predictions = remove_images(PREDICTIONS, image_ids) + false_positives
    assert get_finding("unlabelled_images", ground_truth, predictions) is None


def test_missing_images_of_a_rare_class_are_reported():
    image_ids = sorted({each["image_id"] for each in ANNOTATIONS if each["category_id"] == 4})
    predictions = remove_images(PREDICTIONS, image_ids[:11])  # under a fifth of the images
    predictions = [each for each in predictions if each["score"] > 0.15]
    assert get_finding("images_without_predictions", GROUND_TRUTH, predictions)


def test_one_truncated_prediction_of_a_rare_class_is_reported():
    target = next(each for each in COPIED_LABELS if each["category_id"] == 4)
    others = [
        e for e in PREDICTIONS if (e["image_id"], e["category_id"]) != (target["image_id"], 4)
    ]
    clutter = [target | {"bbox": [n, 0, 1, 1], "score": 0.02} for n in range(100)]
    for box, is_reported in [(target["bbox"], True), ([0, 0, 2, 2], False)]:
        predictions = [*others, *clutter, target | {"bbox": box, "score": 0.01}]
        assert bool(get_finding("predictions_past_cap", GROUND_TRUTH, predictions)) == is_reported


@pytest.mark.parametrize("name", DATASET_NAMES)
def test_clean_and_weak_public_models_have_no_data_error(public_data_directory, name):
    document, predictions = load_public_dataset(public_data_directory, name)
    ground_truth = evalsvc.load_ground_truth(document)
    variants = [v for seed in range(5) for v in generate_noisy_variants(predictions, seed)]
    for variant in [predictions, *variants]:
        assert CODES.isdisjoint(get_finding_codes(evalsvc.evaluate(ground_truth, variant)))
