import pytest

import evalsvc


def make_dataset(annotations, boxes):
    ground_truth = {
        "images": [{"id": 1}],
        "categories": [{"id": 1}],
        "annotations": [{"image_id": 1, "category_id": 1} | each for each in annotations],
    }
    return ground_truth, [
        {"image_id": 1, "category_id": 1, "bbox": b, "score": -n} for n, b in enumerate(boxes)
    ]


A, B, NEAR_A = [0, 0, 20, 20], [50, 50, 20, 20], [2, 0, 20, 20]


def test_duplicate_between_true_positives():
    report = evalsvc.evaluate(*make_dataset([{"bbox": A}, {"bbox": B}], [A, A, B]), protocol="voc")
    assert report.summary == {
        "map": pytest.approx(5 / 6),
        "ap50": report.summary.map,
        "ap75": None,
        "ar": 1,
    }


def test_prediction_uses_best_iou_annotation_even_if_matched():
    files = make_dataset([{"bbox": A}, {"bbox": NEAR_A}], [A, A])
    assert evalsvc.evaluate(*files, protocol="voc").summary.ar == 0.5
    assert evalsvc.evaluate(*files, iou_thresholds=0.5).summary.ar_100 == 1


def test_difficult_annotation_matches_multiple_predictions():
    files = make_dataset([{"bbox": A, "ignore": 1}, {"bbox": B}], [A, A, B])
    assert evalsvc.evaluate(*files, protocol="voc", honor_ignore=True).summary.map == pytest.approx(
        1
    )


@pytest.mark.parametrize(
    ("name", "options", "published"),
    [
        ("cartucho-85", {}, 0.31047718500906324),
        ("cartucho-85", {"pixel_inclusive": False}, 0.310296851058464),
        ("padilla-7", {"iou_thresholds": 0.3}, 0.24568668046928915),
        ("padilla-7", {"iou_thresholds": 0.3, "protocol": "voc07"}, 0.26839826839826836),
        ("padilla-7", {"iou_thresholds": 0.3, "pixel_inclusive": False}, 0.22539682539682537),
    ],
)
def test_equals_published_results(public_data_directory, name, options, published):
    files = (
        public_data_directory / name / "gt.json",
        public_data_directory / name / "predictions.json",
    )
    assert evalsvc.evaluate(*files, **{"protocol": "voc"} | options).summary.map == pytest.approx(
        published, abs=1e-15
    )
