"""Fixes for rare classes, the ground truth's box format and frames hold for the whole dataset."""

import json
import random
from collections import Counter

import pytest

import evalsvc
from api_tests.diagnosis.test_diagnosis import DATASET_NAMES, load_public_dataset
from api_tests.diagnosis.test_frames_and_offsets import (
    MANY_SIZES,
    ONE_SIZE,
    compute_map,
    evaluate_with_fix,
    make_dataset,
    offset_boxes,
)
from api_tests.support.frames import transform_to_frame
from api_tests.support.scenes import convert_box_format, get_finding_codes
from evalsvc.diagnosis.candidates import CandidateEvaluator

INPUT_OPTIONS = {"box_format", "gt_box_format", "frame", "class_map", "class_agnostic"}


def relabel_records(records, mapping):
    return [r | {"category_id": mapping.get(r["category_id"], r["category_id"])} for r in records]


def list_input_fixes(report):
    return [each.fix for each in report.findings if INPUT_OPTIONS & set(each.fix or ())]


def convert_ground_truth(box_format, ground_truth, *, has_sizes):
    images = ground_truth["images"]
    return ground_truth | {
        "annotations": convert_box_format(box_format, ground_truth["annotations"], images)[0],
        "images": images if has_sizes else [{"id": image["id"]} for image in images],
    }


@pytest.mark.parametrize("cycle_length", [2, 3])
@pytest.mark.parametrize(
    "name", ["coco-val2014-100", "d2-objects-segm", "ultralytics-teeth", "voc-100"]
)
def test_permuted_rare_classes_are_restored(public_data_directory, name, cycle_length):
    ground_truth, predictions = load_public_dataset(public_data_directory, name)
    counts = Counter(each["category_id"] for each in ground_truth["annotations"])
    rare = [label for label, count in reversed(counts.most_common()) if count >= 5][:cycle_length]
    permuted = relabel_records(predictions, dict(zip(rare, rare[1:] + rare[:1], strict=True)))
    report = evaluate_with_fix(ground_truth, permuted)
    assert report.summary.map == pytest.approx(compute_map(ground_truth, predictions))


@pytest.mark.parametrize("has_sizes", [True, False], ids=["sizes", "no_sizes"])
@pytest.mark.parametrize("box_format", ["xywh", "xyxy", "cxcywh"])
@pytest.mark.parametrize("gt_box_format", ["xyxy", "cxcywh"])
def test_ground_truth_mistake_is_not_mirrored(gt_box_format, box_format, has_sizes):
    ground_truth, predictions = make_dataset(ONE_SIZE, images=100)
    misread = convert_ground_truth(gt_box_format, ground_truth, has_sizes=has_sizes)
    records = convert_box_format(box_format, predictions, ground_truth["images"])[0]
    fixes = list_input_fixes(evalsvc.evaluate(misread, records, box_format=box_format))
    assert fixes
    assert all(fix == {"gt_box_format": gt_box_format} for fix in fixes)


@pytest.mark.parametrize("has_sizes", [True, False], ids=["sizes", "no_sizes"])
@pytest.mark.parametrize("box_format", ["xyxy", "cxcywh"])
def test_prediction_mistake_is_not_mirrored(box_format, has_sizes):
    ground_truth, predictions = make_dataset(ONE_SIZE, images=100)
    valid = convert_ground_truth("xywh", ground_truth, has_sizes=has_sizes)
    report = evalsvc.evaluate(valid, predictions, box_format=box_format)
    assert list_input_fixes(report) == [{"box_format": "xywh"}]


@pytest.mark.parametrize(("box_format", "has_sizes"), [("xyxy", False), ("cxcywh", True)])
def test_same_mistake_in_both_inputs_is_reported(public_data_directory, box_format, has_sizes):
    ground_truth, predictions = load_public_dataset(public_data_directory, "voc-100")
    misread = convert_ground_truth(box_format, ground_truth, has_sizes=has_sizes)
    records = convert_box_format(box_format, predictions, ground_truth["images"])[0]
    fix = list_input_fixes(evalsvc.evaluate(misread, records))[0]
    assert fix["gt_box_format"] == box_format


def test_frame_that_fails_in_one_image_size_is_not_offered():
    ground_truth, predictions = make_dataset([(640, 480), (480, 640)], images=60)
    is_portrait = {
        image["id"]: image["width"] < image["height"] for image in ground_truth["images"]
    }
    resized = transform_to_frame("resize:1000x1000", ground_truth, predictions)
    records = [
        offset_boxes([r], 300, 0, 0, 0)[0] if is_portrait[r["image_id"]] else r for r in resized
    ]
    report = evalsvc.evaluate(ground_truth, records)
    assert list_input_fixes(report) == []
    assert "such as 480x640" in report.findings[0].message


def test_frame_that_affects_few_images_is_found():
    ground_truth, predictions = make_dataset([(640, 640)] * 9 + [(640, 360)], 0.02, images=100)
    records = transform_to_frame("letterbox:640x640", ground_truth, predictions)
    report = evaluate_with_fix(ground_truth, records)
    assert report.summary.map == pytest.approx(compute_map(ground_truth, predictions))


def test_mismatch_is_judged_on_the_evaluated_images():
    ground_truth, predictions = make_dataset(MANY_SIZES, images=400)
    few = [each for each in predictions if each["image_id"] < 6]
    records = convert_box_format("xyxy", few, ground_truth["images"])[0]
    with pytest.raises(evalsvc.InputError) as raised:
        evalsvc.evaluate(ground_truth, records, images="predicted")
    assert raised.value.fix == {"box_format": "xyxy"}


@pytest.mark.parametrize("label", [1, 99], ids=["known", "unknown"])
def test_single_class_model_is_pooled(label):
    ground_truth, predictions = make_dataset(ONE_SIZE)
    records = [each | {"category_id": label} for each in predictions]
    assert get_finding_codes(evalsvc.evaluate(ground_truth, records))[0] == "single_class_model"
    pooled = evalsvc.evaluate(ground_truth, predictions, class_agnostic=True)
    report = evaluate_with_fix(ground_truth, records)
    assert report.summary.map == pytest.approx(pooled.summary.map)


def generate_weakened_variants(predictions, seed):
    """Yield predictions with a bias, jitter, dropped classes, confused classes or noise."""
    rng = random.Random(seed)
    labels = sorted({each["category_id"] for each in predictions})

    def move_boxes(get_shift):
        return [offset_boxes([r], *get_shift(*r["bbox"][2:]), 0, 0)[0] for r in predictions]

    dx, dy = rng.uniform(-4, 4), rng.uniform(-4, 4)
    yield move_boxes(lambda w, h: (dx, dy))
    yield move_boxes(lambda w, h: (dx * w / 50, dy * h / 50))
    yield move_boxes(lambda w, h: (rng.gauss(dx, 0.1 * w), rng.gauss(dy, 0.1 * h)))
    for count in (1, len(labels) // 2 + 1):
        kept_labels = rng.sample(labels, count)
        yield [each for each in predictions if each["category_id"] in kept_labels]
    confusion = {label: rng.choice(labels) for label in labels}
    yield [relabel_records([r], confusion)[0] if rng.random() < 0.25 else r for r in predictions]
    yield predictions + [
        each | {"bbox": rng.choice(predictions)["bbox"], "score": rng.random()}
        for each in predictions
    ]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", DATASET_NAMES)
def test_weak_models_get_no_error_and_no_fix(public_data_directory, name, seed):
    document, predictions = load_public_dataset(public_data_directory, name)
    ground_truth = evalsvc.load_ground_truth(document)
    for variant in [predictions, *generate_weakened_variants(predictions, seed)]:
        report = evalsvc.evaluate(ground_truth, variant, curves="none")
        assert "misread_predictions" not in get_finding_codes(report)
        # A bias of one pixel cannot be distinguished from one-based coordinates.
        report.findings = [each for each in report.findings if each.code != "pixel_origin"]
        assert list_input_fixes(report) == []


@pytest.mark.parametrize("name", ["coco-val2014-100", "d2-objects-segm", "voc-100"])
def test_valid_predictions_are_not_evaluated_again(public_data_directory, name, monkeypatch):
    def fail_evaluation(*args, **kwargs):
        pytest.fail("diagnosis evaluated all predictions again")

    monkeypatch.setattr(CandidateEvaluator, "evaluate_detections", fail_evaluation)
    evalsvc.evaluate(*load_public_dataset(public_data_directory, name))


def test_swap_with_a_frequent_class_is_fixed_exactly(public_data_directory):
    directory = public_data_directory / "cartucho-85"
    ground_truth = evalsvc.load_ground_truth(directory / "gt.json")
    predictions = json.loads((directory / "predictions.json").read_text())
    classes = evalsvc.evaluate(ground_truth, predictions).classes
    [chair_id] = (each.id for each in classes if each.name == "chair")
    other_ids = [c.id for c in classes if c.objects >= 5 and c.ap50 > 0.3 and c.id != chair_id]
    assert len(other_ids) == 11
    for other_id in other_ids:
        swap = {chair_id: other_id, other_id: chair_id}
        swapped = [
            {name: record[name] for name in ("image_id", "bbox", "score")}
            | {"category_id": swap.get(record["category_id"], record["category_id"])}
            for record in predictions
        ]
        try:
            [fix] = filter(None, (f.fix for f in evalsvc.evaluate(ground_truth, swapped).findings))
        except evalsvc.InputError as error:
            fix = error.fix
        assert fix == {"class_map": {str(key): value for key, value in swap.items()}}
