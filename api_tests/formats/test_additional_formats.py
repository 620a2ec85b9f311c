"""Test Hugging Face, CrowdHuman, tables with no header or class, and unsupported formats."""

import bz2
import io
import json
import lzma
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import evalsvc
from api_tests.support.histories import capture_error
from api_tests.support.reference import run_pycocotools
from api_tests.support.scenes import get_finding_codes, load_example
from api_tests.support.service import to_bytes
from api_tests.support.writers import FormatWriter, to_xyxy, zip_files

GROUND_TRUTH, PREDICTIONS = load_example()
for prediction in PREDICTIONS:  # offset, so that rounding moves no IoU across a threshold
    prediction["bbox"] = [value + 0.0123 for value in prediction["bbox"]]
GT, DT = (
    FormatWriter(GROUND_TRUTH, GROUND_TRUTH["annotations"]),
    FormatWriter(GROUND_TRUTH, PREDICTIONS),
)


def compute_expected_map(ground_truth, predictions):
    return pytest.approx(run_pycocotools(ground_truth, predictions).stats[0])


EXPECTED_MAP = compute_expected_map(GROUND_TRUTH, PREDICTIONS)


def compute_map(ground_truth, predictions, **options):
    return evalsvc.evaluate(ground_truth, predictions, **options).summary.map


def to_json_lines(records):
    return "\n".join(map(json.dumps, records)).encode()


def make_single_class_dataset():
    ground_truth = GROUND_TRUTH | {
        "categories": [{"id": 1, "name": "person"}],
        "annotations": [record | {"category_id": 1} for record in GROUND_TRUTH["annotations"]],
    }
    return ground_truth, [record | {"category_id": 1} for record in PREDICTIONS]


def generate_hugging_face_rows(*, as_lists):
    for image, _, records in GT.iterate_images():
        objects = [{"bbox": r["bbox"], "category": GT.index[r["category_id"]]} for r in records]
        if as_lists:
            objects = {name: [record[name] for record in objects] for name in ("bbox", "category")}
        yield {name: image[name] for name in ("file_name", "width", "height")} | {
            "objects": objects
        }


@pytest.mark.parametrize("as_lists", [True, False])
def test_reads_hugging_face_metadata(as_lists):
    ground_truth = zip_files(
        {"metadata.jsonl": to_json_lines(generate_hugging_face_rows(as_lists=as_lists))}
    )
    assert compute_map(ground_truth, zip_files(DT.to_yolo())) == EXPECTED_MAP


@pytest.mark.parametrize("as_lists", [True, False])
def test_reads_class_names_from_hugging_face_parquet(as_lists):
    rows = list(generate_hugging_face_rows(as_lists=as_lists))
    for row in rows:
        row["image"] = {"bytes": b"\xff", "path": row.pop("file_name")}
        row["note"] = "unused"
    label = {"names": GT.list_class_names(), "_type": "ClassLabel"}
    objects = {"category": {"feature": label}} if as_lists else [{"category": label}]
    metadata = {"huggingface": json.dumps({"info": {"features": {"objects": objects}}})}
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows, metadata=metadata), file, row_group_size=7)
    assert compute_map(file.getvalue(), DT.to_csv().encode()) == EXPECTED_MAP


def test_rejects_hugging_face_lists_of_unequal_length():
    row = {"file_name": "a.jpg", "objects": {"bbox": [[1, 2, 3, 4]], "categories": [0, 1]}}
    assert "row 0: the lists" in capture_error(compute_map, to_json_lines([row]), []).detail


def test_crowdhuman_ignore_regions_become_crowds():
    ground_truth, predictions = make_single_class_dataset()
    kinds = [{"tag": "mask"}, {"tag": "person", "extra": {"ignore": 1}}, *[{"tag": "person"}] * 3]
    for record in ground_truth["annotations"]:
        record["iscrowd"] = int(record["id"] % 5 < 2)
    odgt = to_json_lines(
        {"ID": stem, "gtboxes": [kinds[r["id"] % 5] | {"fbox": r["bbox"]} for r in records]}
        for _, stem, records in FormatWriter(
            ground_truth, ground_truth["annotations"]
        ).iterate_images()
    )
    report = evalsvc.evaluate(
        zip_files({"val.odgt": odgt}), FormatWriter(ground_truth, predictions).to_odgt()
    )
    assert report.summary.map == compute_expected_map(ground_truth, predictions)
    assert "benchmark_protocol" in get_finding_codes(report)


@pytest.mark.parametrize("duckdb_min_bytes", [0, 1 << 30])
def test_reads_json_table(monkeypatch, duckdb_min_bytes):
    monkeypatch.setattr("evalsvc.formats.json.columns._DUCKDB_MIN_BYTES", duckdb_min_bytes)
    assert compute_map(GROUND_TRUTH, to_bytes(DT.to_json_table())) == EXPECTED_MAP
    assert compute_map(GROUND_TRUTH, to_json_lines(DT.to_json_table())) == EXPECTED_MAP


@pytest.mark.parametrize("directory", [rb"C:\data\x" + b"\\", rb"new\test" + b"\\", rb"C:\\data\\"])
def test_reads_darknet_windows_paths(directory):
    assert (
        compute_map(GROUND_TRUTH, to_bytes(DT.to_darknet()).replace(b"/data/", directory))
        == EXPECTED_MAP
    )


def make_csv(writer, order, header=""):
    lines = [header] if header else []
    for image, _, records in writer.iterate_images():
        for r in records:
            cells = {
                "file": image["file_name"],
                "box": ",".join(map(str, to_xyxy(r))),
                "name": writer.names[r["category_id"]],
            }
            lines.append(order.format(**cells, **r))
        if not records:
            lines.append(image["file_name"] + ",,,,")
    return "\n".join(lines).encode()


@pytest.mark.parametrize(
    ("ground_truth", "predictions"),
    [
        ("{file},{box},{name}", "{file},{box},{name},{score}"),
        ("{file},{name},{box}", "{file},{box},{score},{name}"),
        ("{file},640,480,{name},{box}", "{file},{name},{score},{box}"),
        ("{file},{box},{category_id}", "{file},{category_id},{box},{score}"),
    ],
)
def test_infers_columns_of_headerless_tables(ground_truth, predictions):
    report = evalsvc.evaluate(make_csv(GT, ground_truth), make_csv(DT, predictions))
    assert report.summary.map == EXPECTED_MAP
    assert "columns_assumed" in get_finding_codes(report)


def test_infers_class_from_only_unused_column():
    order = "{file},{box},{name},{id}"
    assert (
        compute_map(make_csv(GT, order, "path,x1,y1,x2,y2,animal,box_id"), DT.to_coco_document())
        == EXPECTED_MAP
    )
    error = capture_error(compute_map, make_csv(GT, order, "path,x1,y1,x2,y2,animal,colour"), [])
    assert '"animal", "colour"' in error.detail


def test_table_without_class_column_requires_single_class():
    ground_truth, predictions = make_single_class_dataset()
    classless_ground_truth = make_csv(GT, "{file},{box},farm{id}", "path,x1,y1,x2,y2,source")
    classless_predictions = make_csv(DT, "{file},{box},{score}", "path,x1,y1,x2,y2,score")
    named_predictions = FormatWriter(ground_truth, predictions).to_coco_document()
    assert compute_map(classless_ground_truth, named_predictions) == compute_expected_map(
        ground_truth, predictions
    )
    assert compute_map(ground_truth, classless_predictions) == compute_expected_map(
        ground_truth, predictions
    )
    assert capture_error(compute_map, GROUND_TRUTH, classless_predictions).code == "missing_column"
    assert (
        capture_error(compute_map, classless_ground_truth, DT.to_coco_document()).code
        == "missing_column"
    )


UNSUPPORTED_FILES = {
    "RAR": b"Rar!\x1a\x07\x01\x00",
    "7z": b"7z\xbc\xaf\x27\x1c\x00",
    "xz": lzma.compress(b"[]"),
    "bzip2": bz2.compress(b"[]"),
    "pickle": pickle.dumps(PREDICTIONS),
    "PyTorch": zip_files({"archive/data.pkl": pickle.dumps([]), "archive/version": "3"}),
    "Excel": zip_files({"[Content_Types].xml": "<Types/>", "xl/workbook.xml": "<workbook/>"}),
    "TFRecord": zip_files({"val.record": (300).to_bytes(8, "little") + b"crc!\n\xa9\x02"}),
    "CreateML": to_bytes([{"image": "a", "annotations": [{"label": "x", "coordinates": {}}]}]),
    "VIA": to_bytes({"a.jpg1": {"regions": [{"shape_attributes": {"name": "rect"}}]}}),
    "Supervisely": zip_files({f"{n}.json": '{"objects": [{"classTitle": "x"}]}' for n in "ab"}),
    "BDD100K": to_bytes([{"name": "a.jpg", "labels": [{"category": "x", "box2d": {}}]}]),
    "Cityscapes": to_bytes({"imgHeight": 9, "objects": [{"label": "x", "polygon": []}]}),
    "FAIR1M": zip_files(
        {
            "labelXml/1.xml": "<annotation><objects><object><possibleresult><name>Van</name>"
            "</possibleresult><points><point>1,1</point></points></object></objects></annotation>"
        }
    ),
    "WIDER FACE": b"0--A/a.jpg\n1\n44 33 12 14 0 0 0 0 0 0 \n0--A/b.jpg\n0\n0 0 0 0 0 0 0 0 0 0",
    "WIDER FACE's": zip_files({"0--Day/a.txt": "a\n2\n44 33 12 14 0.9\n4 3 12 14 0.8"}),
    "KITTI's tracking": zip_files(
        {"label_02/0000.txt": "0 0 Van 0 0 -1.7 29.6 16.1 45.5 29.2 2 1.8 4.4 -4.5 1.8 13.4 -2.1"}
    ),
    "DOTA's text with class numbers": zip_files({"P1.txt": "10 10 50 12 48 40 8 38 3 0\n"}),
}


@pytest.mark.parametrize("name", UNSUPPORTED_FILES)
def test_error_names_unsupported_format(name):
    for files in [(UNSUPPORTED_FILES[name], []), (GROUND_TRUTH, UNSUPPORTED_FILES[name])]:
        error = capture_error(compute_map, *files)
        assert (error.code, name in error.detail) == ("unknown_format", True)


def test_dota_with_class_ids_is_not_detected_as_motchallenge():
    ground_truth = zip_files({"P1.txt": "10 10 50 12 48 40 0 38 3 0\n60 10 90 12 88 40 58 38 3 0"})
    assert "DOTA" in capture_error(compute_map, ground_truth, []).detail


def test_unrelated_pickle_does_not_change_error_code():
    ground_truth = zip_files({"gt.json": '{"images": []}', "cache.pkl": pickle.dumps([])})
    assert capture_error(compute_map, ground_truth, []).code == "invalid_record"
