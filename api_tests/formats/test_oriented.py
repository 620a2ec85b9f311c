"""All oriented box encodings give the same metrics, for iou_type=obb and iou_type=bbox."""

import math

import numpy as np
import pytest

import evalsvc
from api_tests.support.histories import capture_error
from api_tests.support.oriented import (
    CLASSES,
    HEIGHT,
    WIDTH,
    compute_corners,
    compute_enclosing_box,
    evaluate_with_shapely,
    make_oriented_dataset,
    replace_geometry,
    to_dota_labels,
    to_dota_results,
    to_yolo_obb_zip,
)
from api_tests.support.reference import run_pycocotools, to_coco_stats
from api_tests.support.scenes import get_finding_codes, load_example
from api_tests.support.writers import zip_files

GROUND_TRUTH, PREDICTIONS = make_oriented_dataset(3)
ANNOTATIONS = GROUND_TRUTH["annotations"]
SIZES = "file_name,width,height\n" + "".join(
    f"{image['file_name']},{WIDTH},{HEIGHT}\n" for image in GROUND_TRUTH["images"]
)


def to_axis_aligned(record):
    return {"bbox": compute_enclosing_box(record["poly"])}


def to_detectron2(record):
    return {"bbox": [*record["five"][:4], -math.degrees(record["five"][4])]}


def to_cvat(record):
    x, y, width, height, radians = record["five"]
    attributes = {"occluded": False, "rotation": math.degrees(radians) % 360}
    return {"bbox": [x - width / 2, y - height / 2, width, height], "attributes": attributes}


def make_cvat_xml():
    images = dict.fromkeys(range(1, len(GROUND_TRUTH["images"]) + 1), "")
    for record in ANNOTATIONS:
        cvat = to_cvat(record)
        x, y, width, height = cvat["bbox"]
        images[record["image_id"]] += (
            f'<box label="{CLASSES[record["category_id"]]}" xtl="{x}" ytl="{y}" xbr="{x + width}" '
            f'ybr="{y + height}" rotation="{cvat["attributes"]["rotation"]}"/>'
        )
    elements = [f'<image name="P{n:04}.png">{boxes}</image>' for n, boxes in images.items()]
    return f"<annotations>{''.join(elements)}</annotations>".encode()


def make_csv(records, columns, field):
    rows = [f"file_name,class,score,{columns}"]
    for record in records:
        cells = [
            f"P{record['image_id']:04}.png",
            CLASSES[record["category_id"]],
            record.get("score", 1),
        ]
        rows.append(",".join(map(str, cells + record[field])))
    return "\n".join(rows).encode()


def make_coco_document(fields):
    return GROUND_TRUTH | {"annotations": replace_geometry(ANNOTATIONS, fields)}


def add_file_names(records):
    return [record | {"file_name": f"P{record['image_id']:04}.png"} for record in records]


def to_normalized_poly(record):
    return {"poly": (np.reshape(record["poly"], (4, 2)) / [WIDTH, HEIGHT]).ravel().tolist()}


def to_normalized_rbox(record):
    return {"rbox": np.divide(record["five"], [WIDTH, HEIGHT, WIDTH, HEIGHT, 1]).tolist()}


CORNER_COLUMNS = "x1,y1,x2,y2,x3,y3,x4,y4"
GROUND_TRUTH_CASES = {
    "dota": (zip_files(to_dota_labels(GROUND_TRUTH)), {}),
    "yolo": (to_yolo_obb_zip(ANNOTATIONS), {"image_sizes": SIZES}),
    "cvat xml": (make_cvat_xml(), {}),
    "cvat coco": (make_coco_document(to_cvat), {}),
    "detectron2": (make_coco_document(to_detectron2), {"gt_angle": "degrees_anticlockwise"}),
    "hotcoco": (make_coco_document(lambda r: to_axis_aligned(r) | {"obb": r["five"]}), {}),
    "segmentation": (
        make_coco_document(lambda r: to_axis_aligned(r) | {"segmentation": [r["poly"]]}),
        {},
    ),
    "corner columns": (make_csv(ANNOTATIONS, CORNER_COLUMNS, "poly"), {}),
    "angle column": (
        make_csv(ANNOTATIONS, "cx,cy,w,h,angle", "five"),
        {"gt_angle": "radians_clockwise"},
    ),
    "normalized poly": (make_coco_document(to_normalized_poly), {}),
    "normalized five": (make_coco_document(to_normalized_rbox), {}),
}
PREDICTION_CASES = {
    "dota": (zip_files(to_dota_results(PREDICTIONS)), {}),
    "yolo": (to_yolo_obb_zip(PREDICTIONS), {}),
    "ultralytics": (
        add_file_names(
            replace_geometry(PREDICTIONS, lambda r: {"rbox": r["five"], "poly": r["poly"]})
        ),
        {},
    ),
    "rbox": (replace_geometry(PREDICTIONS, lambda r: {"rbox": r["five"]}), {}),
    "detectron2": (
        replace_geometry(PREDICTIONS, to_detectron2),
        {"angle": "degrees_anticlockwise"},
    ),
    "corner columns": (make_csv(PREDICTIONS, CORNER_COLUMNS, "poly"), {}),
    "angle column": (
        make_csv(PREDICTIONS, "cx,cy,w,h,theta", "five"),
        {"angle": "radians_clockwise"},
    ),
    "normalized poly": (replace_geometry(PREDICTIONS, to_normalized_poly), {}),
    "normalized five": (replace_geometry(PREDICTIONS, to_normalized_rbox), {}),
    "normalized segmentation": (
        replace_geometry(
            PREDICTIONS,
            lambda r: to_axis_aligned(r) | {"segmentation": [to_normalized_poly(r)["poly"]]},
        ),
        {},
    ),
    "normalized columns": (
        make_csv(replace_geometry(PREDICTIONS, to_normalized_rbox), "cx,cy,w,h,theta", "rbox"),
        {"angle": "radians_clockwise"},
    ),
}
EXPECTED_OBB_STATS = pytest.approx(evaluate_with_shapely(GROUND_TRUTH, PREDICTIONS), abs=1e-9)
EXPECTED_BBOX_STATS = (
    run_pycocotools(
        make_coco_document(to_axis_aligned), replace_geometry(PREDICTIONS, to_axis_aligned)
    )
    .stats[:3]
    .tolist()
)


def assert_metrics_match(ground_truth, predictions, options):
    assert (
        to_coco_stats(
            evalsvc.evaluate(ground_truth, predictions, iou_type="obb", **options).summary
        )
        == EXPECTED_OBB_STATS
    )
    as_boxes = evalsvc.evaluate(ground_truth, predictions, **options)
    assert to_coco_stats(as_boxes.summary)[:3] == pytest.approx(EXPECTED_BBOX_STATS, abs=1e-9)


@pytest.mark.parametrize("name", GROUND_TRUTH_CASES)
def test_ground_truth_formats_match_reference(name):
    ground_truth, options = GROUND_TRUTH_CASES[name]
    assert_metrics_match(ground_truth, PREDICTION_CASES["corner columns"][0], options)


@pytest.mark.parametrize("name", PREDICTION_CASES)
def test_prediction_formats_match_reference(name):
    assert_metrics_match(GROUND_TRUTH, *PREDICTION_CASES[name])


def test_yolo_rows_need_no_image_sizes():
    report = evalsvc.evaluate(
        to_yolo_obb_zip(ANNOTATIONS), to_yolo_obb_zip(PREDICTIONS), iou_type="obb"
    )
    assert to_coco_stats(report.summary)[:3] == pytest.approx(
        EXPECTED_OBB_STATS.expected[:3], abs=1e-9
    )


def test_large_file_gives_same_metrics():
    copies = 9 * 1024**2 // (len(PREDICTIONS) * 230)
    last = [prediction | {"score": -1 - n} for n in range(copies) for prediction in PREDICTIONS]
    report = evalsvc.evaluate(GROUND_TRUTH, PREDICTIONS + last, iou_type="obb", min_score=0)
    assert to_coco_stats(report.summary) == EXPECTED_OBB_STATS


def test_axis_aligned_boxes_are_used_with_finding():
    ground_truth, predictions = load_example()
    report = evalsvc.evaluate(ground_truth, predictions, iou_type="obb")
    assert report.summary.map == pytest.approx(run_pycocotools(ground_truth, predictions).stats[0])
    assert get_finding_codes(report).count("upright_boxes") == 2


def test_rotated_boxes_finding_is_resolved_by_its_fix():
    ground_truth = make_coco_document(to_cvat)
    [finding] = evalsvc.evaluate(ground_truth, PREDICTIONS).findings
    assert finding.code == "rotated_boxes"
    assert get_finding_codes(evalsvc.evaluate(ground_truth, PREDICTIONS, **finding.fix)) == []


def test_no_box_format_applies_to_corners():
    with pytest.raises(evalsvc.InputError, match="so xywh cannot apply"):
        evalsvc.evaluate(GROUND_TRUTH, PREDICTIONS, box_format="xywh")


def test_normalized_angles_are_diagnosed_in_pixels():
    def to_degrees(record):
        return {"bbox": [*to_normalized_rbox(record)["rbox"][:4], math.degrees(record["five"][4])]}

    predictions = replace_geometry(PREDICTIONS, to_degrees)
    fix = capture_error(evalsvc.evaluate, GROUND_TRUTH, predictions, iou_type="obb").fix
    assert fix == {"angle": "degrees_clockwise"}
    assert_metrics_match(GROUND_TRUTH, predictions, fix)


def test_normalized_angles_require_image_sizes():
    predictions = add_file_names(PREDICTION_CASES["normalized five"][0])
    error = capture_error(
        evalsvc.evaluate, zip_files(to_dota_labels(GROUND_TRUTH)), predictions, iou_type="obb"
    )
    assert (error.code, "image_sizes" in error.detail) == ("missing_image_size", True)


def test_normalized_inputs_without_sizes_are_not_rescaled():
    images = [{"id": image["id"]} for image in GROUND_TRUTH["images"]]
    ground_truth = make_coco_document(to_normalized_poly) | {"images": images}
    report = evalsvc.evaluate(ground_truth, PREDICTION_CASES["normalized poly"][0], iou_type="obb")
    assert to_coco_stats(report.summary)[:3] == pytest.approx(
        EXPECTED_OBB_STATS.expected[:3], abs=1e-9
    )
    assert get_finding_codes(report) == ["gt_box_format_suspect"]


def zero_every_third_angle(records, first_index):
    """Set the angle of every third record to 0, starting at `first_index`."""
    unrotated = [record | {"five": [*record["five"][:4], 0]} for record in records]
    chosen = [unrotated[n] if n % 3 == first_index else each for n, each in enumerate(records)]
    return [item | {"poly": compute_corners(*item["five"])} for item in chosen]


MIXED_CASES = {
    "poly alone": (lambda r: {"poly": r["poly"]}, {}),
    "poly and bbox": (lambda r: to_axis_aligned(r) | {"poly": r["poly"]}, {}),
    "obb alone": (lambda r: {"obb": r["five"]}, {}),
    "obb and bbox": (lambda r: to_axis_aligned(r) | {"obb": r["five"]}, {}),
    "swapped": (
        lambda r: to_axis_aligned(r) | {"obb": [r["five"][n] for n in (0, 1, 3, 2, 4)]},
        {"angle": "radians_clockwise_swapped", "gt_angle": "radians_clockwise_swapped"},
    ),
}


@pytest.mark.parametrize("first_index", [0, 1], ids=["axis-aligned first", "rotated first"])
@pytest.mark.parametrize("name", MIXED_CASES)
def test_record_with_only_bbox_is_axis_aligned(name, first_index):
    to_rotated, options = MIXED_CASES[name]
    annotations = zero_every_third_angle(ANNOTATIONS, first_index)
    predictions = zero_every_third_angle(PREDICTIONS, first_index)
    expected = evaluate_with_shapely(GROUND_TRUTH | {"annotations": annotations}, predictions)

    def make_box_fields(record):
        return to_rotated(record) if record["five"][4] else to_axis_aligned(record)

    ground_truth = GROUND_TRUTH | {"annotations": replace_geometry(annotations, make_box_fields)}
    report = evalsvc.evaluate(
        ground_truth, replace_geometry(predictions, make_box_fields), iou_type="obb", **options
    )
    assert to_coco_stats(report.summary) == pytest.approx(expected, abs=1e-9)
    assert get_finding_codes(report) == []


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"poly": [1, 2, 3]}, "predictions[1].poly must have 8 numbers"),
        ({"obb": [9, 9, 4, 4, 1], "bbox": [1, 1, 4, 4]}, "predictions[1].poly must have 8 numbers"),
        ({}, "predictions[1].bbox must have 4 numbers"),
    ],
)
def test_invalid_box_error_has_path(fields, expected_message):
    predictions = [PREDICTIONS[0], {"image_id": 1, "category_id": 0, "score": 1} | fields]
    assert expected_message in capture_error(evalsvc.evaluate, GROUND_TRUTH, predictions).detail
