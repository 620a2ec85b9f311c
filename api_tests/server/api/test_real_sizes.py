"""Large but realistic inputs are evaluated within the default limits."""

import pytest

from api_tests.support.load import make_perfect_dataset
from api_tests.support.service import MEMORY_LIMITED_SETTINGS, Service, post_files

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("capped"), **MEMORY_LIMITED_SETTINGS) as running:
        yield running


def test_the_classes_of_v3det(http):
    report = post_files(http, *make_perfect_dataset(classes=13_204, images=1000)).json()
    assert len(report["classes"]) == 13_204
    assert report["summary"]["map"] == pytest.approx(1)


def test_a_small_mask_on_a_huge_image(http):
    def make_square(left, side):
        right = left + side
        return [left, left, right, left, right, right, left, right]

    ground_truth, [prediction] = make_perfect_dataset(classes=1, images=1)
    ground_truth["images"][0] |= {"width": 20_000, "height": 20_000}
    ground_truth["annotations"][0]["segmentation"] = [make_square(19_000, 20), make_square(100, 10)]
    prediction["segmentation"] = [make_square(19_000, 20)]  # an IoU of 400 / 500
    response = post_files(
        http, ground_truth, [prediction], iou_type="segm", iou_thresholds="0.79,0.81"
    )
    assert response.json()["summary"]["map"] == pytest.approx(0.5)


def test_35_000_separate_objects_in_an_image(http):
    ground_truth, [first] = make_perfect_dataset(classes=1, images=1)
    boxes = [[n % 200 * 20, n // 200 * 20, 9, 9] for n in range(35_000)]
    ground_truth["annotations"] = [
        first | {"id": n + 1, "bbox": box} for n, box in enumerate(boxes)
    ]
    predictions = [first | {"bbox": box} for box in boxes]
    response = post_files(http, ground_truth, predictions, max_detections="35000")
    assert response.json()["summary"]["map"] == pytest.approx(1)


def test_more_than_100_attributes(http):
    ground_truth, predictions = make_perfect_dataset(classes=2, images=2)
    ground_truth["images"][0] |= {f"tag{number}": "yes" for number in range(300)}
    report = post_files(http, ground_truth, predictions, include="slices", slice_by="tag299").json()
    slices = report["analyses"]["slices"]["slices"]
    assert [(each["value"], each["images"]) for each in slices] == [(None, 1), ("yes", 1)]
