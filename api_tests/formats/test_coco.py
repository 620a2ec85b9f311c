"""The COCO reader, including input that pycocotools handles incorrectly."""

import json

import pytest

import evalsvc
from api_tests.support.reference import run_pycocotools, to_coco_stats
from api_tests.support.scenes import get_finding_codes, load_example
from api_tests.support.writers import FormatWriter
from evalsvc.formats.json import columns as json_columns
from evalsvc.formats.json import records as json_records

EXPECTED_STATS = run_pycocotools(*load_example()).stats.tolist()


@pytest.fixture(params=["whole", "in chunks", "in chunks with DuckDB"], autouse=True)
def _reader_configuration(request, monkeypatch):
    if request.param != "whole":
        monkeypatch.setattr(json_records, "_CHUNK_BYTES", 2000)
    if "DuckDB" in request.param:
        monkeypatch.setattr(json_columns, "_DUCKDB_MIN_BYTES", 0)


def evaluate_json(ground_truth, predictions, **options):
    return evalsvc.evaluate(
        json.dumps(ground_truth).encode(), json.dumps(predictions).encode(), **options
    )


def get_error_detail(ground_truth, predictions, **options):
    with pytest.raises(evalsvc.InputError) as raised:
        evaluate_json(ground_truth, predictions, **options)
    return raised.value.detail


def test_valid_input_has_no_findings():
    report = evaluate_json(*load_example())
    assert (to_coco_stats(report.summary), report.findings) == (EXPECTED_STATS, [])


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda record: {"id": record["id"] - 1}, "annotation_id_zero"),
        (lambda record: {"id": 1 + record["id"] % 5}, "duplicate_annotation_ids"),
        (lambda record: {"id": f"box-{record['id']}"}, "annotation_id_missing"),
        (lambda record: {"id": None}, "annotation_id_missing"),
        (lambda record: {"iscrowd": "0"}, "iscrowd_text"),
        (lambda record: {"iscrowd": None}, "iscrowd_missing"),
        (lambda record: {"area": None}, "area_missing"),
        (lambda record: {"image_id": str(record["image_id"])}, "image_id_type"),
        (lambda record: {"category_id": str(record["category_id"])}, "category_id_type"),
    ],
)
def test_annotation_defects_keep_metrics_and_add_finding(change, code):
    ground_truth, predictions = load_example()
    ground_truth["annotations"] = [
        annotation | change(annotation) for annotation in ground_truth["annotations"]
    ]
    report = evaluate_json(ground_truth, predictions)
    assert (to_coco_stats(report.summary), get_finding_codes(report)) == (EXPECTED_STATS, [code])


def test_unlisted_images_and_classes_are_dropped_with_findings():
    ground_truth, predictions = load_example()
    first = ground_truth["annotations"][0]
    ground_truth["annotations"] += [
        first | {"id": 900, "image_id": 77},
        first | {"id": 901, "category_id": 9},
    ]
    report = evaluate_json(ground_truth, [*predictions, predictions[0] | {"category_id": 9}])
    assert to_coco_stats(report.summary) == EXPECTED_STATS
    assert get_finding_codes(report) == ["unlisted_image", "unlisted_category", "unknown_classes"]


@pytest.mark.parametrize(
    "convert_id",
    [
        lambda n: n - 1,
        lambda n: n * 10**12,
        lambda n: 2**63 - 99 + n,
        lambda n: 2**64 + n,
        lambda n: n - 30,
        lambda n: f"frame {n:03}",
        float,
    ],
)
def test_ids_of_any_magnitude_and_type_are_accepted(convert_id):
    ground_truth, predictions = load_example()
    for records, field in [(ground_truth["images"], "id"), (ground_truth["categories"], "id")] + [
        (records, field)
        for records in (ground_truth["annotations"], predictions)
        for field in ("image_id", "category_id")
    ]:
        for record in records:
            record[field] = convert_id(record[field])
    assert to_coco_stats(evaluate_json(ground_truth, predictions).summary) == EXPECTED_STATS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_indented_files_with_extra_fields_are_read(encoding):
    ground_truth, predictions = load_example()
    # These look like the boundary between two records.
    extra = {"note": '}, {"image_id"', "parts": [{"image_id": 1}] * 9, "loss": float("nan")}
    files = (
        json.dumps(data, indent=1).replace("\n", "\r\n").encode(encoding)
        for data in (ground_truth, [prediction | extra for prediction in predictions])
    )
    assert to_coco_stats(evalsvc.evaluate(*files).summary) == EXPECTED_STATS


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        ({"bbox": [1, 2, 3]}, ".bbox must have 4 numbers"),
        ({"bbox": [1, 2, 3, 4, 5]}, ".bbox must have 4 numbers"),
        ({"bbox": 7}, ".bbox is invalid"),
        ({"bbox": [1, 2, None, 4]}, ".bbox[2] is null"),
        ({"bbox": [1, 2, True, 4]}, ".bbox[2] is invalid"),
        ({"bbox": [1, 2, float("-inf"), 4]}, ".bbox is not finite"),
        ({"bbox": [1, 2, 1e300, 4]}, ".bbox is beyond"),
        ({"score": float("nan")}, ".score is not finite"),
        ({"score": "high"}, ".score is invalid"),
        ({"score": False}, ".score is invalid"),
        ({"image_id": 1.5}, ".image_id is invalid"),
        ({"category_id": None}, ".category_id is invalid"),
        ({"image_id": 999}, ".image_id = 999"),
    ],
)
@pytest.mark.parametrize("extra", [{}, {"is_cut_off": False}])
def test_invalid_prediction_error_has_path_and_count(change, expected_message, extra):
    ground_truth, predictions = load_example()
    predictions = [prediction | extra for prediction in predictions]
    predictions[120] |= change
    predictions[300] |= change
    detail = get_error_detail(ground_truth, predictions)
    assert detail.startswith(f"predictions[120]{expected_message}")
    assert "2 in all" in detail


@pytest.mark.parametrize("field", ["image_id", "category_id", "bbox", "score"])
def test_missing_field_error_has_path(field):
    ground_truth, predictions = load_example()
    del predictions[200][field]
    assert (
        get_error_detail(ground_truth, predictions)
        == f"predictions[200].{field} is missing (1 in all)."
    )


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        ({"bbox": [1, 2, -3, 4]}, "bbox has a negative size"),
        ({"bbox": [1, 2, 3]}, "bbox must have 4 numbers"),
        ({"area": float("inf")}, "area is not finite"),
        ({"iscrowd": "maybe"}, "iscrowd must be 0 or 1"),
    ],
)
def test_invalid_annotation_error_has_path(change, expected_message):
    ground_truth, predictions = load_example()
    ground_truth["annotations"][90] |= change
    assert get_error_detail(ground_truth, predictions).startswith(
        f"ground_truth.annotations[90].{expected_message}"
    )


def test_malformed_and_swapped_files_are_rejected():
    ground_truth, predictions = load_example()
    assert "swapped" in get_error_detail(predictions, ground_truth)
    assert (
        get_error_detail({"images": [], "annotations": []}, [])
        == "ground_truth.categories is missing."
    )
    text = json.dumps(predictions, indent=1).encode()
    with pytest.raises(evalsvc.InputError, match="predictions is not valid JSON: truncated"):
        evalsvc.evaluate(ground_truth, text[:-40])
    with pytest.raises(evalsvc.InputError, match=r"predictions is not valid JSON.* line 11,"):
        evalsvc.evaluate(ground_truth, text.replace(b'"score"', b"score", 1))


def test_normalized_boxes_require_image_sizes():
    ground_truth, predictions = load_example()
    del ground_truth["images"][1]["width"]
    detail = get_error_detail(ground_truth, predictions, box_format="xywh_normalized")
    assert "no width and height for image 2" in detail


def test_per_image_records_are_xyxy_and_may_be_empty():
    ground_truth, predictions = load_example()
    predictions = [prediction for prediction in predictions if prediction["image_id"] != 1]
    report = evaluate_json(
        ground_truth, FormatWriter(ground_truth, predictions).to_per_image_records()
    )
    assert (
        to_coco_stats(report.summary) == run_pycocotools(ground_truth, predictions).stats.tolist()
    )
    assert report.options.box_format == "xyxy"


def test_per_image_errors_have_paths():
    ground_truth, predictions = load_example()
    records = FormatWriter(ground_truth, predictions).to_per_image_records()
    records[5]["scores"][1] = float("nan")
    assert get_error_detail(ground_truth, records).startswith(
        "predictions[5].scores[1] is not finite"
    )
    records[3]["labels"].pop()
    assert get_error_detail(ground_truth, records).startswith("predictions[3] has")
