"""Compare the YOLO polygon, pose and tracker readers with pycocotools."""

import json
from pathlib import Path

import numpy as np
import pytest
from pycocotools import mask

import evalsvc
from api_tests.support.reference import run_pycocotools, to_coco_stats
from api_tests.support.writers import FormatWriter, to_normalized_cxcywh, zip_files
from evalsvc.loading.raw_annotations import read_annotations
from evalsvc.schemas.options import GroundTruthOptions

FIXTURE_DIRECTORY = Path(__file__).parent / "ultralytics"
GROUND_TRUTH = json.loads((FIXTURE_DIRECTORY / "truth.json").read_text())
RESULTS = json.loads((FIXTURE_DIRECTORY / "results.json").read_text())
IMAGES = {image["id"]: image for image in GROUND_TRUTH["images"]}
SIZES = FormatWriter(GROUND_TRUTH, []).to_image_sizes_csv()
BOX = "0 .5 .5 .2 .2"


def rasterize_polygons(record):
    image = IMAGES[record["image_id"]]
    return mask.merge(mask.frPyObjects(record["segmentation"], image["height"], image["width"]))


def make_reference_ground_truth(iou_type):
    def compute_area(record):
        return (
            mask.area(rasterize_polygons(record))
            if iou_type == "segm"
            else np.prod(record["bbox"][2:])
        )

    return GROUND_TRUTH | {
        "annotations": [a | {"area": compute_area(a)} for a in GROUND_TRUTH["annotations"]]
    }


def make_reference_results(task, iou_type):
    def to_reference_result(result):
        common_fields = {key: result[key] for key in ("image_id", "category_id", "score")}
        if task != "segment":
            return common_fields | {"bbox": result["bbox"], "keypoints": result["keypoints"]}
        if iou_type == "segm":
            return common_fields | {"segmentation": rasterize_polygons(result)}
        points = np.reshape(result["segmentation"], (-1, 2))
        return common_fields | {"bbox": [*points.min(axis=0), *np.ptp(points, axis=0)]}

    return list(map(to_reference_result, RESULTS))


def compute_stats(ground_truth, predictions, **options):
    return to_coco_stats(
        evalsvc.evaluate(ground_truth, predictions, image_sizes=SIZES, **options).summary
    )


def evaluate_expecting_error(ground_truth, predictions, **options):
    with pytest.raises(evalsvc.InputError) as caught:
        evalsvc.evaluate(ground_truth, predictions, **options)
    return caught.value


TASKS = [
    ("detect", "bbox"),
    ("segment", "bbox"),
    ("segment", "segm"),
    ("pose", "bbox"),
    ("pose", "keypoints"),
]


@pytest.mark.parametrize("directory", ["saved", "tracked"])
@pytest.mark.parametrize(("task", "iou_type"), TASKS)
def test_ultralytics_label_files_match_pycocotools(task, iou_type, directory):
    expected = run_pycocotools(
        make_reference_ground_truth(iou_type), make_reference_results(task, iou_type), iou_type
    ).stats
    assert 0.1 < expected[0] < 0.99
    actual = compute_stats(
        FIXTURE_DIRECTORY / task / "labels", FIXTURE_DIRECTORY / task / directory, iou_type=iou_type
    )
    assert actual == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(("task", "iou_type"), TASKS)
def test_ultralytics_validator_json_matches_pycocotools(task, iou_type):
    path = FIXTURE_DIRECTORY / task / "predictions.json"
    ids = {"a": 1, "b": 2}
    results = [r | {"image_id": ids[r["image_id"]]} for r in json.loads(path.read_text())]
    expected = run_pycocotools(make_reference_ground_truth(iou_type), results, iou_type).stats
    actual = compute_stats(
        FIXTURE_DIRECTORY / task / "labels", path, iou_type=iou_type, class_map="minus_one"
    )
    assert actual == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("directory", ["saved_without_conf", "tracked_without_conf", "labels"])
@pytest.mark.parametrize("task", ["detect", "segment", "pose"])
def test_rejects_rows_without_scores(task, directory):
    assert "save_conf" in str(
        evaluate_expecting_error(
            FIXTURE_DIRECTORY / task / "labels", FIXTURE_DIRECTORY / task / directory
        )
    )


@pytest.mark.parametrize("task", ["detect", "segment", "pose"])
def test_rejects_predictions_as_ground_truth(task):
    assert "swapped" in str(evaluate_expecting_error(FIXTURE_DIRECTORY / task / "saved", []))


def make_pose_files(records, values_per_point):
    def make_row(record, image):
        points = np.reshape(record["keypoints"], (-1, 3))[:5] / [image["width"], image["height"], 1]
        score = [record["score"]] if "score" in record else []
        numbers = [
            *to_normalized_cxcywh(record, image),
            *points[:, :values_per_point].ravel(),
            *score,
        ]
        return [record["category_id"] - 1, *numbers]

    return FormatWriter(GROUND_TRUTH, records).to_text_files(make_row)


@pytest.mark.parametrize("has_yaml", [False, True])
@pytest.mark.parametrize("values_per_point", [2, 3])
def test_reads_five_keypoint_skeleton(values_per_point, has_yaml):
    def truncate_keypoints(records):
        return [r | {"keypoints": r["keypoints"][:15]} for r in records]

    files = make_pose_files(GROUND_TRUTH["annotations"], values_per_point)
    sigmas = [0.2] * 5
    if has_yaml:
        sigmas = [0.05] * 5
        settings = (
            f"names: [cat, dog]\nkpt_shape: [5, {values_per_point}]\nkpt_oks_sigmas: {sigmas}"
        )
        files["data.yaml"] = settings
    inputs = zip_files(files), zip_files(make_pose_files(RESULTS, values_per_point))
    error = evaluate_expecting_error(*inputs, iou_type="keypoints", image_sizes=SIZES)
    assert error.fix == {"keypoint_sigmas": sigmas}

    ground_truth = GROUND_TRUTH | {
        "annotations": truncate_keypoints(make_reference_ground_truth("bbox")["annotations"])
    }
    results = truncate_keypoints(make_reference_results("pose", "keypoints"))
    expected = run_pycocotools(
        ground_truth, results, "keypoints", kpt_oks_sigmas=np.array(sigmas)
    ).stats
    assert compute_stats(*inputs, iou_type="keypoints", **error.fix) == pytest.approx(
        expected, abs=1e-9
    )


def test_maps_keypoints_from_letterbox_frame():
    ground_truth = zip_files({"a.txt": "0 .5 .25 .2 .2 .45 .2 2 .55 .3 2"})
    predictions = zip_files({"a.txt": "0 .5 .3125 .2 .15 .45 .275 1 .55 .35 1 .9"})
    options = {"iou_type": "keypoints", "keypoint_sigmas": [0.01] * 2, "frame": "letterbox:640x640"}
    assert compute_stats(ground_truth, predictions, **options)[0] == pytest.approx(1)


def test_box_among_polygons_becomes_filled_mask():
    ground_truth = zip_files({"a.txt": f"{BOX}\n0 .1 .1 .2 .1 .2 .2"})
    predictions = zip_files({"a.txt": "0 .4 .4 .6 .4 .6 .6 .4 .6 .9\n0 .1 .1 .2 .1 .2 .2 .8"})
    report = evalsvc.evaluate(ground_truth, predictions, iou_type="segm", image_sizes=SIZES)
    assert report.summary.map == pytest.approx(1)
    assert "boxes_as_masks" in [finding.code for finding in report.findings]
    assert (
        evaluate_expecting_error(ground_truth, predictions, iou_type="segm").code
        == "missing_image_size"
    )


def test_ambiguous_polygon_or_pose_rows_require_format():
    ground_truth = zip_files({"a.txt": "0 .5 .5 .6 .6 .8 .8 .2 .8 .2 .2 .8 .2"})
    assert evaluate_expecting_error(ground_truth, []).code == "format_required"
    polygon = zip_files({"a.txt": "0 .5 .5 .6 .6 .9"})
    assert compute_stats(ground_truth, polygon, gt_format="yolo_segment")[0] == pytest.approx(1)
    assert (
        evaluate_expecting_error(ground_truth, [], gt_format="yolo_pose", iou_type="segm").code
        == "not_applicable"
    )


def test_long_rows_take_precedence_over_json():
    files = zip_files(
        {"a.txt": "0" + " .1 .1 .2 .1 .2 .2" * 40, "notes.json": json.dumps(GROUND_TRUTH)}
    )
    assert read_annotations(files, GroundTruthOptions()).format == "yolo"


def test_distinguishes_track_ids_from_percent_scores():
    ground_truth = zip_files({"a.txt": BOX})
    tracked = zip_files({"a.txt": f"{BOX} 1\n0 .1 .1 .1 .1 2\n" * 2})
    assert evaluate_expecting_error(ground_truth, tracked).code == "track_ids_as_scores"
    declared = evalsvc.evaluate(ground_truth, zip_files({"a.txt": f"{BOX} 7"}), format="yolo")
    assert "track_ids_as_scores" in [finding.code for finding in declared.findings]
    percentages = zip_files({"a.txt": f"{BOX} 90\n0 .1 .1 .1 .1 30\n0 .8 .8 .1 .1 30"})
    report = evalsvc.evaluate(ground_truth, percentages, format="yolo")
    assert report.summary.map == pytest.approx(1)
    assert "track_ids_as_scores" not in [finding.code for finding in report.findings]


def test_savetxt_classes_are_indices():
    ground_truth = zip_files({"a.txt": "1.0e+00 5.0e-01 5.0e-01 2.0e-01 2.0e-01"})
    assert read_annotations(ground_truth, GroundTruthOptions()).label.values == [1]


@pytest.mark.parametrize(
    ("line", "settings", "expected_message"),
    [
        ("0 .1 .1 .2 .1 .2", "", "line 2 is"),
        ("0 .1 .1 .2 .1 .2 x", "", "line 2 is"),
        ("0 .1 .1 .2 .1 .2 nan", "", "not finite"),
        ("0 10 10 20 10 20 20", "", "between 0 and 1"),
        ("0 .1 .1 .2 .1 .2 .2", "kpt_shape: [17, 3]", "17 keypoints"),
        ("0 .1 .1 .2 .1 .2 .2", "kpt_shape: 17", "kpt_shape must be"),
    ],
)
def test_error_describes_invalid_row(line, settings, expected_message):
    ground_truth = zip_files({"a.txt": f"{BOX}\n{line}", "data.yaml": f"names: [cat]\n{settings}"})
    assert expected_message in str(evaluate_expecting_error(ground_truth, []))


def test_reports_keypoint_area_finding():
    inputs = FIXTURE_DIRECTORY / "pose" / "labels", FIXTURE_DIRECTORY / "pose" / "saved"
    report = evalsvc.evaluate(*inputs, iou_type="keypoints", image_sizes=SIZES)
    assert "keypoint_area" in [finding.code for finding in report.findings]
