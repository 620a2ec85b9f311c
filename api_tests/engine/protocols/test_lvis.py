import json
import random

import lvis
import numpy as np
import pytest

import evalsvc
from api_tests.support.scenes import get_finding_codes, load_example


def generate_predictions(ground_truth):
    """Return jittered boxes, some of wrong or negative classes, and over 300 on some images."""
    rng, predictions = random.Random(0), []
    images, classes = (
        {i["id"]: i for i in ground_truth["images"]},
        [c["id"] for c in ground_truth["categories"]],
    )
    for each in ground_truth["annotations"]:
        labels = (
            [each["category_id"]] * 12
            + images[each["image_id"]]["neg_category_ids"][:3]
            + classes[:2]
        )
        for _ in range(rng.choice([0, 1, 2, 20])):
            box = [
                v + rng.gauss(0, 0.1 * s)
                for v, s in zip(each["bbox"], each["bbox"][2:] * 2, strict=True)
            ]
            record = {"image_id": each["image_id"], "category_id": rng.choice(labels), "bbox": box}
            predictions.append(record | {"score": round(rng.random(), 2)})
    return predictions


@pytest.mark.parametrize("iou_type", ["bbox", "segm"])
def test_equals_the_lvis_package(public_data_directory, iou_type, monkeypatch):
    monkeypatch.setattr(np, "float", float, raising=False)
    path = public_data_directory / "lvis-100" / "gt.json"
    predictions = generate_predictions(json.loads(path.read_text()))
    assert np.bincount([each["image_id"] for each in predictions]).max() > 300
    report = evalsvc.evaluate(path, predictions, protocol="lvis", iou_type=iou_type)
    ground_truth = lvis.LVIS(str(path))
    reference = lvis.LVISEval(ground_truth, lvis.LVISResults(ground_truth, predictions), iou_type)
    reference.run()
    assert [-1 if v is None else v for v in report.summary.values()] == list(
        reference.results.values()
    )


def test_protocol_mismatch_is_reported(public_data_directory):
    assert "lvis_as_coco" in get_finding_codes(
        evalsvc.evaluate(public_data_directory / "lvis-100" / "gt.json", [])
    )
    with pytest.raises(evalsvc.InputError, match="not LVIS"):
        evalsvc.evaluate(*load_example(), protocol="lvis")


def test_fixed_ap_limits_detections_per_class_not_per_image(monkeypatch):
    """One image has 400 annotations, all detected. The 50 lowest scores exceed the limit."""
    monkeypatch.setattr("evalsvc.engine.protocols.lvis._MAX_DETECTIONS_PER_CLASS", 350)
    boxes = [{"image_id": 1, "category_id": 1, "bbox": [10 * n, 0, 8, 8]} for n in range(400)]
    ground_truth = {
        "images": [{"id": 1, "neg_category_ids": [], "not_exhaustive_category_ids": []}],
        "categories": [{"id": 1, "frequency": "r"}],
        "annotations": boxes,
    }
    predictions = [each | {"score": 1 - n / 400} for n, each in enumerate(boxes)]
    fixed = evalsvc.evaluate(ground_truth, predictions, protocol="lvis_fixed").summary
    assert fixed["ar"] == pytest.approx(350 / 400)
    assert fixed["ap_rare"] == pytest.approx(88 / 101)  # the recall points from 0 to 0.87
    assert (
        evalsvc.evaluate(ground_truth, predictions, protocol="lvis").summary["ar_300"] == 300 / 400
    )


def test_class_subset_equals_the_lvis_package(public_data_directory, monkeypatch):
    monkeypatch.setattr(np, "float", float, raising=False)
    path = public_data_directory / "lvis-100" / "gt.json"
    predictions = generate_predictions(json.loads(path.read_text()))
    ground_truth = lvis.LVIS(str(path))
    class_ids = sorted({each["category_id"] for each in ground_truth.anns.values()})[::2]
    report = evalsvc.evaluate(path, predictions, protocol="lvis", classes=class_ids)

    def compute_reference_map(results):
        reference = lvis.LVISEval(ground_truth, lvis.LVISResults(ground_truth, results), "bbox")
        reference.params.cat_ids = class_ids
        reference.run()
        return reference.results["AP"]

    assert report.summary.map == pytest.approx(compute_reference_map(predictions), abs=1e-12)
    filtered_first = [each for each in predictions if each["category_id"] in class_ids]
    assert report.summary.map != pytest.approx(compute_reference_map(filtered_first), abs=1e-6)


def test_one_image_with_negative_categories_identifies_lvis():
    ground_truth, _ = load_example()
    ground_truth["images"][-1]["neg_category_ids"] = []
    assert "lvis_as_coco" in get_finding_codes(evalsvc.evaluate(ground_truth, []))
