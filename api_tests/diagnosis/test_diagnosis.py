"""Injected option mismatches are detected, and valid predictions are never rejected."""

import json
import random
from typing import get_args

import pytest

import evalsvc
from api_tests.support.frames import clip_to_images, transform_to_frame
from api_tests.support.scenes import (
    EXPLICIT_OPTIONS,
    convert_box_format,
    get_finding_codes,
    load_example,
)
from evalsvc.schemas.option_types import SQUARE_FRAMES, BoxFormat

DATASET_NAMES = [
    *("coco-val2014-100", "coco-val2017-effdet", "coco-keypoints-crowd", "coco-crowd-ignore"),
    *("d2-objects-segm", "cartucho-85", "padilla-7", "roboflow-medwaste", "ultralytics-teeth"),
    "voc-100",
]


def load_public_dataset(real, name):
    ground_truth = json.loads(
        (
            real / name / "gt_converted.json" if "teeth" in name else real / name / "gt.json"
        ).read_text()
    )
    if name == "voc-100":
        document = json.loads((real / name / "predictions_dataset.json").read_text())
        ids = {
            e.get("file_name") or e["name"]: e["id"]
            for e in ground_truth["images"] + ground_truth["categories"]
        }
        image = {e["id"]: ids[e["file_name"]] for e in document["images"]}
        label = {e["id"]: ids[e["name"]] for e in document["categories"]}
        records = [
            r | {"image_id": image[r["image_id"]], "category_id": label[r["category_id"]]}
            for r in document["annotations"]
        ]
    else:
        records = json.loads((real / name / "predictions.json").read_text())
    image_ids = {str(image["id"]): image["id"] for image in ground_truth["images"]}
    fields = ("category_id", "bbox", "score")
    return ground_truth, [
        {"image_id": image_ids[str(r["image_id"])]} | {f: r[f] for f in fields} for r in records
    ]


def generate_mismatches(ground_truth, predictions):
    has_sizes = all(image["width"] for image in ground_truth["images"])
    boxes = {
        box_format: convert_box_format(box_format, predictions, ground_truth["images"])[0]
        for box_format in get_args(BoxFormat)
        if box_format not in ("xywh", "xywh_one_based", "xyxy_one_based")
        and (has_sizes or "normalized" not in box_format)
    }
    for kind in ("resize", "letterbox", "letterbox_topleft", "letterbox_rect") * has_sizes:
        for side in (320, 416, 640, 1376):
            boxes[f"{kind}:{side}"] = transform_to_frame(
                f"{kind}:{side}x{side}", ground_truth, predictions
            )
    if has_sizes:
        for frame in ("shorter_side:800x1333", "shorter_side:600x1000", *SQUARE_FRAMES):
            boxes[frame] = transform_to_frame(frame, ground_truth, predictions)
        boxes["xyxy letterbox"] = convert_box_format(
            "xyxy", boxes["letterbox:640"], ground_truth["images"]
        )[0]

    ids = sorted(category["id"] for category in ground_truth["categories"])
    classes = {
        "one less": {label: label - 1 for label in ids},
        "one more": {label: label + 1 for label in ids},
        "position": {label: index for index, label in enumerate(ids)},
        "position from one": {label: index + 1 for index, label in enumerate(ids)},
        "reordered": dict(zip(ids, random.Random(0).sample(ids, len(ids)), strict=True)),
    }

    def relabel_records(records, name):
        return [r | {"category_id": classes[name].get(r["category_id"], 999)} for r in records]

    yield from boxes.items()
    yield from ((name, relabel_records(predictions, name)) for name in classes)
    for box, name in [("xyxy", "one less"), ("cxcywh", "one more"), ("letterbox:416", "position")]:
        if box in boxes:
            yield f"{box} and {name}", relabel_records(boxes[box], name)


def check_mismatch_fixes(document, predictions):
    """Yield (name, is_fixed) for each mismatch that lowers AP50 by more than a third."""
    ground_truth = evalsvc.load_ground_truth(document)
    predictions = clip_to_images(document, predictions)
    reference = evalsvc.evaluate(ground_truth, predictions).summary
    for name, mismatched in (
        generate_mismatches(document, predictions) if reference.ap50 > 0.3 else ()
    ):
        loaded = evalsvc.load_predictions(mismatched, ground_truth)
        if (
            evalsvc.evaluate(ground_truth, loaded, **EXPLICIT_OPTIONS).summary.ap50
            < reference.ap50 * 2 / 3
        ):
            try:
                evalsvc.evaluate(ground_truth, loaded)
                yield name, False
            except evalsvc.InputError as error:
                fixed_summary = evalsvc.evaluate(ground_truth, loaded, **error.fix).summary
                yield name, fixed_summary.map == pytest.approx(reference.map, abs=0.002)


def generate_noisy_variants(predictions, seed):
    rng = random.Random(seed)
    scores, labels = ([r[field] for r in predictions] for field in ("score", "category_id"))
    noise = [0.05, 0.15, 0.3, 0.6, 2][seed % 5]

    def jitter_box(x, y, w, h):
        dx, dy, dw, dh = (rng.gauss(0, noise) for _ in range(4))
        return [x + dx * w, y + dy * h, w * 2**dw, h * 2**dh]

    jittered = [r | {"bbox": jitter_box(*r["bbox"])} for r in predictions]
    yield jittered
    yield [r | {"score": rng.choice(scores)} for r in jittered]
    yield [r | {"category_id": rng.choice(labels)} for r in predictions]
    yield rng.sample(jittered, min(len(jittered), 12))


def generate_biased_variants(predictions):
    """Yield predictions whose boxes are systematically too large, too small or shifted."""

    def transform_boxes(transform):
        return [r | {"bbox": transform(*r["bbox"])} for r in predictions]

    for k in (0.8, 1.1, 1.3):
        yield transform_boxes(
            lambda x, y, w, h, k=k: [x + w * (1 - k) / 2, y + h * (1 - k) / 2, w * k, h * k]
        )
    yield transform_boxes(lambda x, y, w, h: [x, y, w * 1.2, h * 1.2])
    yield transform_boxes(lambda x, y, w, h: [x + 0.15 * w, y + 0.1 * h, w, h])
    for dx, dy in [(2, 2), (0, 6), (10, 0), (-5, 8)]:
        yield transform_boxes(lambda x, y, w, h, dx=dx, dy=dy: [x + dx, y + dy, w, h])


@pytest.mark.parametrize("name", DATASET_NAMES)
def test_biased_models_are_not_rejected(public_data_directory, name):
    document, predictions = load_public_dataset(public_data_directory, name)
    ground_truth = evalsvc.load_ground_truth(document)
    reference = evalsvc.evaluate(ground_truth, predictions, curves="none")
    assert not {"boxes_offset", "pixel_origin"} & set(get_finding_codes(reference))
    for variant in generate_biased_variants(predictions):
        findings = evalsvc.evaluate(ground_truth, variant, curves="none").findings
        assert "misread_predictions" not in [finding.code for finding in findings]
        assert not any({"box_format", "frame"} & set(finding.fix or ()) for finding in findings)


def test_mismatches_are_fixed_in_example():
    results = dict(check_mismatch_fixes(*load_example()))
    assert len(results) > 18
    assert [name for name, is_fixed in results.items() if not is_fixed] == []


def test_mismatches_are_fixed_in_public_datasets(public_data_directory):
    results = {
        (s, name): is_fixed
        for s in DATASET_NAMES
        for name, is_fixed in check_mismatch_fixes(*load_public_dataset(public_data_directory, s))
    }
    unfixed = [key for key, is_fixed in results.items() if not is_fixed]
    print(f"{len(results) - len(unfixed)} of {len(results)} fixed; not fixed: {unfixed}")
    assert len(results) > 120
    assert len(unfixed) <= 0.05 * len(results), unfixed


@pytest.mark.parametrize("name", DATASET_NAMES)
def test_valid_and_noisy_predictions_report_no_mismatch(public_data_directory, name):
    document, predictions = load_public_dataset(public_data_directory, name)
    ground_truth = evalsvc.load_ground_truth(document)
    for variant in [
        predictions,
        *(v for seed in range(10) for v in generate_noisy_variants(predictions, seed)),
    ]:
        assert "misread_predictions" not in get_finding_codes(
            evalsvc.evaluate(ground_truth, variant, curves="none")
        )


def test_small_improvement_is_reported_as_finding():
    ground_truth, predictions = load_example()
    for image in ground_truth["images"][::5]:
        image["height"] = 640  # only these images were stretched
    report = evalsvc.evaluate(
        ground_truth,
        [
            r | {"bbox": [r["bbox"][0], r["bbox"][1] * 0.75, r["bbox"][2], r["bbox"][3] * 0.75]}
            if r["image_id"] % 5 == 1
            else r
            for r in predictions
        ],
    )
    assert report.findings[0].fix == {"frame": "resize:640x480"}
