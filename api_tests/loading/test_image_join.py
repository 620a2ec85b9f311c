"""Images join although an export renamed them, or the two sides number them differently."""

import pytest

import evalsvc
from api_tests.support.codes import ANNOTATION, CAT, IMAGE, assert_has_finding, assert_rejected
from api_tests.support.writers import zip_files

ROW = "1 0.2 0.2 0.2 0.2 0.9"


def make_ground_truth(*file_names):
    ids = range(100, 100 + len(file_names))
    return {
        "images": [
            IMAGE | {"id": key, "file_name": name}
            for key, name in zip(ids, file_names, strict=True)
        ],
        "categories": [CAT],
        "annotations": [ANNOTATION | {"id": key, "image_id": key} for key in ids],
    }


@pytest.mark.parametrize(
    ("exported", "predicted"),
    [
        ("a-1-_png.rf.0f3a.jpg", "a (1).txt"),
        ("a_png.rf.0f3a.jpg", "a_png.rf.77c1.txt"),
        ("a.png", "a_png.rf.0f3a.txt"),
        ("images/3/0a1b2c3d-a.jpg", "a.txt"),
        ("a.dcm", "a.txt"),
    ],
)
def test_renamed_image_joins_by_its_original_name(exported, predicted):
    assert (
        evalsvc.evaluate(make_ground_truth(exported), zip_files({predicted: ROW})).summary.map
        > 0.99
    )


def test_join_to_roboflow_names_is_reported():
    report = evalsvc.evaluate(make_ground_truth("a_png.rf.0f3a.jpg"), zip_files({"a.txt": ROW}))
    assert_has_finding(report, "renamed_images", "a_png.rf.0f3a.jpg")


@pytest.mark.parametrize(
    ("exported", "predicted"),
    [
        (["a_png.rf.0f3a.jpg", "a_png.rf.77c1.jpg"], "a.txt"),  # augmented copies
        (["20240101-a.jpg"], "20240102-a.txt"),
        (["a.left.jpg"], "a.right.txt"),
    ],
)
def test_similar_names_do_not_join(exported, predicted):
    files = make_ground_truth(*exported), zip_files({predicted: ROW})
    assert_rejected(lambda: evalsvc.evaluate(*files), "unknown_image", predicted)


@pytest.mark.parametrize(("first", "method"), [(1, "plus_one"), (0, "minus_one")])
def test_offset_image_numbers_are_rejected_with_a_fix(first, method):
    ground_truth = make_ground_truth(*(f"frame_{n + first:03}.jpg" for n in range(3)))
    predictions = zip_files({f"frame_{n + 1 - first:03}.txt": ROW for n in range(3)})
    fix = {"join_images": method}
    assert_rejected(
        lambda: evalsvc.evaluate(ground_truth, predictions), "unknown_image", "from 0", fix
    )
    assert evalsvc.evaluate(ground_truth, predictions, **fix).summary.map > 0.99


def test_offset_is_detected_if_the_first_image_has_no_predictions():
    files = make_ground_truth("1.jpg", "2.jpg"), zip_files({"0.txt": "", "1.txt": ROW})
    assert_rejected(
        lambda: evalsvc.evaluate(*files), "unknown_image", "from 0", {"join_images": "plus_one"}
    )
