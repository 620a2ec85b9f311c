import re

import polars as pl
import pytest

import evalsvc
from api_tests.support import codes
from api_tests.support.reference import run_pycocotools, to_coco_stats
from api_tests.support.scenes import load_example
from api_tests.support.writers import FormatWriter, zip_files

TRUTH, PREDICTIONS = load_example()
EXPECTED_STATS = run_pycocotools(TRUTH, PREDICTIONS).stats.tolist()


def map_prediction_field(field, transform):
    return [record | {field: transform(record[field])} for record in PREDICTIONS]


@pytest.mark.parametrize(
    "template", ["street_{:03}.jpg", "street_{:03}", r"C:\val\STREET_{:03}.PNG"]
)
def test_images_join_by_file_name_or_stem(template):
    assert (
        to_coco_stats(
            evalsvc.evaluate(TRUTH, map_prediction_field("image_id", template.format)).summary
        )
        == EXPECTED_STATS
    )


def test_images_join_by_ultralytics_numeric_stem():
    ground_truth = TRUTH | {
        "images": [i | {"file_name": f"{i['id'] * 7:012}.jpg"} for i in TRUTH["images"]]
    }
    assert (
        to_coco_stats(
            evalsvc.evaluate(
                ground_truth, map_prediction_field("image_id", lambda n: n * 7)
            ).summary
        )
        == EXPECTED_STATS
    )


def test_fix_resolves_stems_that_collide_with_ids():
    ground_truth = TRUTH | {
        "images": [i | {"file_name": f"{61 - i['id']}.jpg"} for i in TRUTH["images"]]
    }
    predictions = map_prediction_field("image_id", lambda n: 61 - n)
    with pytest.raises(evalsvc.InputError) as raised:
        evalsvc.evaluate(ground_truth, predictions)
    assert (
        to_coco_stats(evalsvc.evaluate(ground_truth, predictions, **raised.value.fix).summary)
        == EXPECTED_STATS
    )


def test_image_join_error_lists_both_inputs():
    predictions = map_prediction_field("image_id", "street_{:03}.jpg".format)
    predictions[0]["image_id"] = "night/street_001.jpg"
    with pytest.raises(
        evalsvc.InputError, match=r'"night/street_001.jpg", "street_001.jpg" all match'
    ):
        evalsvc.evaluate(TRUTH, predictions)
    document = FormatWriter(TRUTH, PREDICTIONS).to_coco_document()
    document["images"] = [i | {"file_name": f"other_{i['id']}.jpg"} for i in document["images"]]
    with pytest.raises(evalsvc.InputError, match=r"other_60.jpg.*street_001.jpg"):
        evalsvc.evaluate(TRUTH, document)


@pytest.mark.parametrize(
    ("class_map", "labels"),
    [
        ("plus_one", [0, 1, 2]),
        ("minus_one", [2, 3, 4]),
        ("position", [0, 1, 2]),
        ("position_from_one", [1, 2, 3]),
        ("coco91", [1, 3, 2]),
        (["dog", "Car", "bicycle", "person"], [3, 1, 2]),
        ({7: "person", "8": 2}, [7, 8, 3]),
        ({"pedestrian": "person"}, ["pedestrian", "car", "bicycle"]),
        (None, ["Person", "car", "bicycle"]),
    ],
)
def test_class_map_joins_classes(class_map, labels):
    predictions = map_prediction_field("category_id", lambda label: labels[label - 1])
    assert (
        to_coco_stats(evalsvc.evaluate(TRUTH, predictions, class_map=class_map).summary)
        == EXPECTED_STATS
    )


def test_disjoint_classes_error_lists_both_inputs():
    with pytest.raises(evalsvc.InputError, match=r'"tree".*"1: person"'):
        evalsvc.evaluate(TRUTH, [PREDICTIONS[0] | {"category_id": "tree"}])


def test_coco91_matches_coco_categories(public_data_directory):
    files = (
        public_data_directory / "coco-val2014-100/gt.json",
        public_data_directory / "coco-val2014-100/predictions.json",
    )
    ground_truth = evalsvc.load_ground_truth(files[0])
    one_per_class = [
        {"image_id": 42, "category_id": label, "bbox": [0, 0, 1, 1], "score": 1}
        for label in ground_truth.classes.ids
    ]
    loaded = evalsvc.load_predictions(one_per_class, ground_truth, class_map="coco91")
    assert loaded.interpretation.predictions.detections.label.tolist() == list(range(80))
    assert (ground_truth.classes.ids[39], ground_truth.classes.names[39]) == (44, "bottle")


def test_fix_resolves_ids_that_collide_with_stems():
    ground_truth = TRUTH | {
        "images": [i | {"file_name": f"{61 - i['id']}.jpg"} for i in TRUTH["images"]]
    }
    table = re.sub(r"street_0*(\d+).jpg", r"\1", FormatWriter(TRUTH, PREDICTIONS).to_csv()).encode()
    with pytest.raises(evalsvc.InputError) as raised:
        evalsvc.evaluate(ground_truth, table)
    assert to_coco_stats(
        evalsvc.evaluate(ground_truth, table, **raised.value.fix).summary
    ) == pytest.approx(EXPECTED_STATS)


def test_file_names_with_same_id_remain_distinct():
    records = [
        record | {"image_id": 1} for record in FormatWriter(TRUTH, PREDICTIONS).to_ultralytics()
    ]
    for predictions in (records, pl.DataFrame(records)):
        assert to_coco_stats(evalsvc.evaluate(TRUTH, predictions).summary) == EXPECTED_STATS


def test_table_class_names_override_class_ids():
    names = {record["id"]: record["name"] for record in TRUTH["categories"]}
    table = pl.DataFrame(PREDICTIONS).with_columns(
        name=pl.col("category_id").replace_strict(names), category_id=4 - pl.col("category_id")
    )
    assert to_coco_stats(evalsvc.evaluate(TRUTH, table).summary) == EXPECTED_STATS


def test_unused_parent_class_with_same_name_is_ignored():
    ground_truth = TRUTH | {"categories": [{"id": 0, "name": "person"}, *TRUTH["categories"]]}
    assert (
        to_coco_stats(
            evalsvc.evaluate(
                ground_truth, FormatWriter(TRUTH, PREDICTIONS).to_coco_document()
            ).summary
        )
        == EXPECTED_STATS
    )


def test_voc_file_name_overrides_stale_filename_tag():
    files = FormatWriter(TRUTH, TRUTH["annotations"]).to_voc()
    stale = dict(
        zip(
            files,
            (
                re.sub(r"street_\d+", f"street_{61 - n:03}", text)
                for n, text in enumerate(files.values(), 1)
            ),
            strict=True,
        )
    )
    report = evalsvc.evaluate(zip_files(stale), FormatWriter(TRUTH, PREDICTIONS).to_coco_document())
    assert to_coco_stats(report.summary) == pytest.approx(EXPECTED_STATS)


def test_duplicate_class_names_are_rejected():
    ground_truth = TRUTH | {"categories": [c | {"name": "car"} for c in TRUTH["categories"]]}
    with pytest.raises(evalsvc.InputError, match="Several classes"):
        evalsvc.evaluate(ground_truth, FormatWriter(ground_truth, PREDICTIONS).to_coco_document())


def make_named_result(category_id, name):
    box = {"image_id": 1, "bbox": [10, 10, 20, 20], "score": 0.9}
    return box | {"category_id": category_id, "category_name": name}


@pytest.mark.parametrize(
    ("results", "code"),
    [
        ([make_named_result(1, "chat")], "classes_joined_by_id"),
        (
            [make_named_result(1, None) | {"score": 0.1}, make_named_result(1, "cat")],
            "columns_assumed",
        ),
        (
            [
                make_named_result(1, "cat"),
                make_named_result(1, "dog") | {"score": 0.1},
                make_named_result(1, None) | {"score": 0.05},
            ],
            "columns_assumed",
        ),
    ],
)
def test_unusable_class_names_are_reported(results, code):
    report = evalsvc.evaluate(codes.GROUND_TRUTH, results)
    assert report.summary.map > 0.99
    assert code in [finding.code for finding in report.findings]


def test_class_column_beside_class_id_names_the_classes():
    table = b"image_id,class_id,class,x1,y1,x2,y2,score\n1,0,cat,10,10,30,30,0.9"
    assert evalsvc.evaluate(codes.GROUND_TRUTH, table).summary.map > 0.99


def test_boxes_are_reported_as_unused_if_the_first_result_has_none():
    result = {"image_id": 1, "category_id": 1, "score": 0.9}
    result["segmentation"] = {"size": [100, 100], "counts": [1010, 20, 8970]}
    report = evalsvc.evaluate(codes.GROUND_TRUTH, [result, result | {"bbox": [10, 10, 20, 20]}])
    codes.assert_has_finding(report, "columns_assumed", "predictions[0] has no bbox")


def test_class_names_replace_a_constant_class_id():
    names = {category["id"]: category["name"] for category in TRUTH["categories"]}
    predictions = [
        record | {"category_id": 0, "category_name": names[record["category_id"]]}
        for record in PREDICTIONS
    ]
    assert to_coco_stats(evalsvc.evaluate(TRUTH, predictions).summary) == EXPECTED_STATS


@pytest.mark.parametrize("prefix", ["0a1b2c3d-", "0a1b2c3d__"])
def test_upload_prefix_of_predictions_is_ignored(prefix):
    predictions = map_prediction_field("image_id", (prefix + "street_{:03}.jpg").format)
    assert to_coco_stats(evalsvc.evaluate(TRUTH, predictions).summary) == EXPECTED_STATS
