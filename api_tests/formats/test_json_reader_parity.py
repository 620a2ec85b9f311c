"""The size of a JSON file selects DuckDB or msgspec, and must not change the result."""

import json
import random

import pytest
from pycocotools import mask as coco_mask

import evalsvc
from api_tests.support.scenes import EXPLICIT_OPTIONS
from evalsvc.formats.json import columns, records
from evalsvc.formats.json.duckdb_reader import DuckDbRecordReader

ROUND_COUNT = 120
EDGE_CASE_VALUES = [
    *(b"0", b"1", b"2", b"-0", b"1.0", b"1.5", b"1e2", b"1e999", b"9007199254740993", b"123"),
    *(b'"0"', b'"1"', b'"1.0"', b'"1e2"', b'" 1"', b'"01"', b'".5"', b'"\\u0031"', b'"\\t1"'),
    *(b"true", b"false", b"null", b"NaN", b"nan", b"-inf", b"Infinity", b"INFINITY"),
    *(b'"true"', b'"nan"', b'"inf"', b'""', b'"a, ]"', b'"\\ud800"', b'"\xe9"', b'"a\tb"'),
    *(b"[]", b"{}", b"[1,]", b"[1 ,\n  ]", b'{"a":1,}', b"[nan]", b"[[true]]", b"1,"),
    b"[1, " * 2000 + b"1" + b" ]" * 2000,
]
EDGE_CASE_KEYS = ["iscrowd", "ignore", "area", "id", "score", "Score", "num_keypoints", "note"]
IMAGES = [{"id": key, "file_name": f"{key}.jpg", "width": 64, "height": 64} for key in (1, 2, 100)]


def make_dataset(variant):
    ground_truth = {"images": IMAGES, "categories": [{"id": 1, "name": "a"}], "annotations": []}
    predictions = []
    for number in range(6):
        box = [9 * number, 5, 8, 8]
        record = {"image_id": IMAGES[number % 3]["id"], "category_id": 1, "bbox": box}
        if variant == "text":
            record |= {"image_id": str(record["image_id"]), "cut": False, "day": "2020-01-01"}
        if variant == "keypoints":
            record |= {"keypoints": [box[0], 6, 2] * 17, "num_keypoints": 17}
        if variant == "segm":
            [rle] = coco_mask.frPyObjects([[box[0], 5, box[0] + 8, 5, box[0], 13]], 64, 64)
            record["segmentation"] = {"size": [64, 64], "counts": rle["counts"].decode()}
        ground_truth["annotations"].append(record | {"id": number + 1, "area": 64, "iscrowd": 0})
        if variant == "table":
            corners = {"x_min": box[0], "y_min": 5, "x_max": box[0] + 8, "y_max": 13}
            record = corners | {"image_id": record["image_id"], "class_id": 1}
        predictions.append(record | {"score": 0.9 - number / 10})
    return json.loads(json.dumps([ground_truth, predictions]))


def insert_marker(record, rng):
    """Replace one value of `record` at any depth with a marker, or add one under a new key."""
    if rng.random() < 0.25:
        record[rng.choice(EDGE_CASE_KEYS)] = "MARKER"
        return
    container = record
    key = rng.choice(list(record))
    while isinstance(container[key], list | dict) and rng.random() < 0.8:
        container = container[key]
        key = rng.choice(list(container) if isinstance(container, dict) else range(len(container)))
    container[key] = "MARKER"


def make_corrupted_json(document, rows, rng):
    for _ in range(rng.choice([1, 1, 2])):
        insert_marker(rng.choice(rows), rng)
    layout = rng.choice([{}, {"indent": 2}, {"separators": (",", ":")}])
    text = json.dumps(document, **layout).encode()
    while b'"MARKER"' in text:
        text = text.replace(b'"MARKER"', rng.choice(EDGE_CASE_VALUES), 1)
    return text


def get_report_or_error(ground_truth, predictions, options):
    try:
        return evalsvc.evaluate(ground_truth, predictions, **options).model_dump()
    except evalsvc.EvalsvcError as error:
        return error.code, error.detail


def assert_readers_agree(ground_truth, predictions, **options):
    expected = get_report_or_error(ground_truth, predictions, options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(columns, "_DUCKDB_MIN_BYTES", 0)
        patch.setattr(records, "_CHUNK_BYTES", 200)
        assert get_report_or_error(ground_truth, predictions, options) == expected, (
            ground_truth,
            predictions,
        )
    return expected


def make_options(variant):
    if variant == "table":
        return {}
    return EXPLICIT_OPTIONS | {"iou_type": variant if variant in ("segm", "keypoints") else "bbox"}


@pytest.mark.parametrize("variant", ["bbox", "text", "segm", "keypoints", "table"])
@pytest.mark.sweep
def test_readers_agree_on_corrupted_files(variant, monkeypatch):
    fast_path_results = []
    convert_chunk = DuckDbRecordReader._convert_chunk

    def record_result(*arguments):
        fast_path_results.append(result := convert_chunk(*arguments))
        return result

    monkeypatch.setattr(DuckDbRecordReader, "_convert_chunk", record_result)
    assert_readers_agree(
        *(json.dumps(item).encode() for item in make_dataset(variant)), **make_options(variant)
    )
    assert fast_path_results
    assert None not in fast_path_results

    rng = random.Random(variant)
    error_count = 0
    for _ in range(ROUND_COUNT):
        ground_truth, predictions = make_dataset(variant)
        if rng.random() < 0.4:
            texts = (
                make_corrupted_json(ground_truth, ground_truth["annotations"], rng),
                json.dumps(predictions).encode(),
            )
        else:
            texts = (
                json.dumps(ground_truth).encode(),
                make_corrupted_json(predictions, predictions, rng),
            )
        error_count += isinstance(assert_readers_agree(*texts, **make_options(variant)), tuple)
    assert 0.1 * ROUND_COUNT < error_count < 0.9 * ROUND_COUNT


def replace_last(text, old, new):
    before, _, after = text.rpartition(old)
    return before + new + after


def test_escaped_key_in_later_record_is_read():
    ground_truth, predictions = make_dataset("bbox")
    for annotation in ground_truth["annotations"]:
        del annotation["iscrowd"]
    text = replace_last(json.dumps(ground_truth), '"area"', '"is\\u0063rowd": 1, "area"')
    report = assert_readers_agree(text.encode(), predictions[:-1])
    assert report["summary"]["map"] == pytest.approx(1)


def test_numeric_string_id_is_preserved():
    ground_truth, predictions = make_dataset("bbox")
    ground_truth["images"].append({"id": "1e2"})
    ground_truth["annotations"][-1]["image_id"] = predictions[-1]["image_id"] = "1e2"
    report = assert_readers_agree(json.dumps(ground_truth).encode(), predictions)
    assert report["summary"]["map"] == pytest.approx(1)


@pytest.mark.parametrize("bracket", ["]", "}"])
def test_trailing_comma_is_rejected(bracket):
    ground_truth, predictions = make_dataset("bbox")
    text = replace_last(json.dumps(predictions), bracket, f",{' ' * 1000}{bracket}")
    code, _ = assert_readers_agree(ground_truth, text.encode())
    assert code == "invalid_json"
