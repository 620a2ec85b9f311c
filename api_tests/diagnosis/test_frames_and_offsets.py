"""Nonstandard frames, offsets and pixel origins are estimated, and one error has the full fix."""

import random
import re

import pytest

import evalsvc
from api_tests.support.frames import clip_to_images, transform_to_frame
from api_tests.support.scenes import convert_box_format, get_finding_codes
from api_tests.support.writers import zip_files

ONE_SIZE = [(640, 480)]
MANY_SIZES = [(640, 427), (375, 500), (1280, 720)]


def make_dataset(sizes, noise=0.04, images=40):
    rng = random.Random(0)
    ground_truth = {
        "images": [],
        "categories": [{"id": label} for label in range(3)],
        "annotations": [],
    }
    predictions = []
    for image in range(images):
        width, height = rng.choice(sizes)
        ground_truth["images"].append(
            {"id": image, "file_name": f"im{image}.jpg", "width": width, "height": height}
        )
        for _ in range(4):
            w, h = rng.randint(20, 90), rng.randint(20, 90)
            box = [rng.randint(0, width - w), rng.randint(0, height - h), w, h]
            record = {"image_id": image, "category_id": rng.randrange(3), "bbox": box}
            ground_truth["annotations"].append(record)
            noisy = [
                v + rng.gauss(0, noise) * side for v, side in zip(box, [w, h] * 2, strict=True)
            ]
            predictions.append(record | {"bbox": noisy, "score": rng.random()})
    return ground_truth, clip_to_images(ground_truth, predictions)


def evaluate_with_fix(ground_truth, predictions):
    """Evaluate with the fix from the error, or from the first finding that has one."""
    try:
        fix = next(
            each.fix for each in evalsvc.evaluate(ground_truth, predictions).findings if each.fix
        )
    except evalsvc.InputError as error:
        fix = error.fix
    return evalsvc.evaluate(ground_truth, predictions, **fix)


def compute_map(ground_truth, predictions):
    return evalsvc.evaluate(ground_truth, predictions).summary.map


def offset_boxes(records, *deltas):
    return [r | {"bbox": [v + s for v, s in zip(r["bbox"], deltas, strict=True)]} for r in records]


@pytest.mark.parametrize("noise", [0, 0.04])
@pytest.mark.parametrize("sizes", [ONE_SIZE, MANY_SIZES], ids=["one", "many"])
@pytest.mark.parametrize(
    "frame",
    [
        *("resize:1000x1000", "resize:100x100", "resize:1200x400", "resize:650x490"),
        *("letterbox:1408x1408", "letterbox:700x700", "letterbox:960x544", "letterbox:640x512"),
        *("letterbox_topleft:2500x2500", "letterbox_rect:416x416", "letterbox_rect:1184x1184"),
        *("shorter_side:800x1333", "shorter_side:720x1200", "shorter_side:540x5000"),
        *("square", "square_stretched", "square_topleft_stretched"),
    ],
)
@pytest.mark.sweep
def test_any_input_size_is_detected(frame, sizes, noise):
    ground_truth, predictions = make_dataset(sizes, noise)
    mismatched = convert_box_format(
        "xyxy", transform_to_frame(frame, ground_truth, predictions), ground_truth["images"]
    )[0]
    report = evaluate_with_fix(ground_truth, mismatched)
    assert report.summary.map == pytest.approx(compute_map(ground_truth, predictions), abs=0.002)


@pytest.mark.parametrize("shift", [(4, -3), (12, 12), (-150, 90)])
def test_unfixable_offset_is_estimated(shift):
    ground_truth, predictions = make_dataset(MANY_SIZES, noise=0.02)
    findings = evalsvc.evaluate(ground_truth, offset_boxes(predictions, *shift, 0, 0)).findings
    assert not any(each.fix for each in findings)
    (message,) = (each.message for each in findings if each.code == "boxes_offset")
    measured = re.search(r"shifted by (\S+) in x and (\S+) in y", message).groups()
    assert list(map(float, measured)) == pytest.approx(shift, abs=0.5)


def test_frame_with_residual_offset_is_not_suggested():
    ground_truth, predictions = make_dataset(ONE_SIZE)
    mismatched = transform_to_frame(
        "resize:1000x1000", ground_truth, offset_boxes(predictions, 5, 5, 0, 0)
    )
    report = evalsvc.evaluate(ground_truth, mismatched)
    assert "boxes_offset" in get_finding_codes(report)
    assert not any(each.fix for each in report.findings)


@pytest.mark.parametrize("noise", [0, 0.02])
def test_one_based_coordinates_are_detected(noise):
    ground_truth, predictions = make_dataset(ONE_SIZE, noise, images=100)
    expected_map = pytest.approx(compute_map(ground_truth, predictions))
    one_based = offset_boxes(predictions, 1, 1, 0, 0)
    assert "pixel_origin" in get_finding_codes(evalsvc.evaluate(ground_truth, one_based))
    assert evaluate_with_fix(ground_truth, one_based).summary.map == expected_map
    one_based_ground_truth = ground_truth | {
        "annotations": offset_boxes(ground_truth["annotations"], 1, 1, 0, 0)
    }
    assert evaluate_with_fix(one_based_ground_truth, predictions).summary.map == expected_map


def test_single_error_fixes_box_format_frame_and_class_map():
    ground_truth, predictions = make_dataset(MANY_SIZES)
    mismatched = transform_to_frame("letterbox:416x416", ground_truth, predictions)
    files = {}
    for record in convert_box_format("xyxy", mismatched, ground_truth["images"])[0]:
        row = " ".join(map(str, [record["category_id"] + 1, record["score"], *record["bbox"]]))
        name = f"im{record['image_id']}.txt"
        files[name] = files.get(name, "") + row + "\n"
    report = evaluate_with_fix(ground_truth, zip_files(files))
    assert report.summary.map == pytest.approx(compute_map(ground_truth, predictions))


def test_boxes_are_clipped_unless_frame_is_original():
    ground_truth = {
        "images": [{"id": 1, "width": 640, "height": 427}],
        "categories": [{"id": 1}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [600, 0, 40, 20]}],
    }
    predictions = [{"image_id": 1, "category_id": 1, "bbox": [600, 90, 60, 36], "score": 1}]

    def load_box(frame):
        loaded = evalsvc.load_predictions(predictions, ground_truth, frame=frame)
        return loaded.interpretation.predictions.detections.boxes.xywh[0].tolist()

    assert load_box("letterbox:640x640") == [600, 0, 40, 20]
    assert load_box("letterbox_rect:640x640") == [600, 80, 40, 36]
    assert load_box("original") == [600, 90, 60, 36]
