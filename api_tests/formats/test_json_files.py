"""A JSON file for each image, in the layouts of several tools."""

import json

import pytest

import evalsvc
from api_tests.support.codes import assert_rejected
from api_tests.support.reference import run_pycocotools
from api_tests.support.scenes import load_example
from api_tests.support.writers import FormatWriter, to_xyxy, zip_files

GROUND_TRUTH, PREDICTIONS = load_example()
WRITER = FormatWriter(GROUND_TRUTH, PREDICTIONS)


def to_columns(records, box_field):
    return {
        "labels": [r["category_id"] for r in records],
        "scores": [r["score"] for r in records],
        box_field: list(map(to_xyxy, records)),
    }


def to_nested_records(records, sides, score_field, name_field):
    return [
        {name_field: WRITER.names[r["category_id"]], score_field: r["score"]}
        | {"box": dict(zip(sides.split(), to_xyxy(r), strict=True))}
        for r in records
    ]


LAYOUTS = {
    "mmdetection": lambda records: to_columns(records, "bboxes"),
    "torchvision": lambda records: to_columns(records, "boxes"),
    "transformers": lambda records: to_nested_records(
        records, "xmin ymin xmax ymax", "score", "label"
    ),
    "ultralytics": lambda records: [
        each | {"class": WRITER.list_class_names().index(each["name"])}
        for each in to_nested_records(records, "x1 y1 x2 y2", "confidence", "name")
    ],
    "coco": lambda records: records,
    "sahi": lambda records: [r | {"image_id": None} for r in records],
    "detectron2": lambda records: {
        "pred_classes" if name == "labels" else name: column
        for name, column in to_columns(records, "pred_boxes").items()
    },
    "two_lists": lambda records: {"large": records[:1], "small": records[1:]},
    "wrapped": lambda records: {"time": 0.1, "detections": records},
}


def write_files(layout):
    return {
        f"preds/{stem}.json": json.dumps(LAYOUTS[layout](records))
        for _, stem, records in WRITER.iterate_images()
    }


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_matches_pycocotools(layout):
    report = evalsvc.evaluate(GROUND_TRUTH, zip_files(write_files(layout)))
    assert report.summary.map == pytest.approx(run_pycocotools(GROUND_TRUTH, PREDICTIONS).stats[0])
    assert report.findings == []


def test_invalid_file_is_named():
    files = write_files("mmdetection")
    name = list(files)[3]
    for content, code in [
        ("{", "invalid_json"),
        ('{"bboxes": [[1,2,3,4]], "scores": []}', "invalid_record"),
    ]:
        archive = zip_files(files | {name: content})
        assert_rejected(lambda archive=archive: evalsvc.evaluate(GROUND_TRUTH, archive), code, name)


def test_two_files_for_one_image_are_rejected():
    files = write_files("coco")
    archive = zip_files(files | {"copy.json": next(iter(files.values()))})
    assert_rejected(lambda: evalsvc.evaluate(GROUND_TRUTH, archive), "several_files", "2 files")


def test_results_for_all_images_are_not_per_image_files():
    archive = zip_files({"a.json": json.dumps(PREDICTIONS), "b.json": json.dumps(PREDICTIONS)})
    assert_rejected(lambda: evalsvc.evaluate(GROUND_TRUTH, archive), "several_files", "b.json")
