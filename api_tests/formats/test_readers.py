"""Check that one dataset, in every format, gives pycocotools' result on the COCO original."""

import gzip
import io
import json
import re
import tarfile
from compression import zstd

import numpy as np
import polars as pl
import pytest
from PIL import Image

import evalsvc
from api_tests.support.command import run_cli
from api_tests.support.reference import run_pycocotools, to_coco_stats
from api_tests.support.scenes import get_finding_codes, load_example
from api_tests.support.service import post_files, to_bytes
from api_tests.support.writers import FormatWriter, zip_files

GROUND_TRUTH, PREDICTIONS = load_example()
for prediction in PREDICTIONS:  # offset, so that rounding moves no IoU across a threshold
    prediction["bbox"] = [value + 0.0123 for value in prediction["bbox"]]
EXPECTED_STATS = pytest.approx(run_pycocotools(GROUND_TRUTH, PREDICTIONS).stats.tolist(), abs=1e-12)
GT, DT = (
    FormatWriter(GROUND_TRUTH, GROUND_TRUTH["annotations"]),
    FormatWriter(GROUND_TRUTH, PREDICTIONS),
)
CLASS_NAMES = GT.list_class_names()
YOLO_FILES = GT.to_yolo() | {
    "data.yaml": f"nc: 3\nnames: {CLASS_NAMES}",
    "sizes.csv": GT.to_image_sizes_csv(),
}

GROUND_TRUTH_FILES = {
    "coco": (to_bytes(GROUND_TRUTH), {}),
    "coco zip": (
        zip_files({"valid/_annotations.coco.json": to_bytes(GROUND_TRUTH), "README.txt": "Hi"}),
        {},
    ),
    "yolo": (zip_files(YOLO_FILES), {}),
    "yolo names": (
        zip_files(GT.to_yolo() | {"classes.txt": "\n".join(CLASS_NAMES)}),
        {"image_sizes": GT.to_image_sizes_csv()},
    ),
    "voc": (zip_files(GT.to_voc() | {"ImageSets/Main/cat_val.txt": "a 1"}), {}),
    "cvat": (GT.to_cvat(), {}),
    "text": (
        zip_files(GT.to_text()),
        {"gt_box_format": "xyxy", "image_sizes": GT.to_image_sizes_csv()},
    ),
    "csv": (zip_files({"boxes.csv": GT.to_csv(), "sizes.csv": GT.to_image_sizes_csv()}), {}),
    "open images": (GT.to_open_images(), {"image_sizes": GT.to_image_sizes_csv()}),
}
PREDICTIONS_BY_NAME = {
    "document": (to_bytes(DT.to_coco_document()), {}),
    "darknet": (to_bytes(DT.to_darknet()), {}),
    "yolo": (zip_files(DT.to_yolo()), {"class_map": CLASS_NAMES}),
    "text": (zip_files(DT.to_text()), {"box_format": "xyxy"}),
    "csv": (DT.to_csv().encode(), {}),
    "open images": (DT.to_open_images(), {}),
}
PREDICTIONS_BY_ID = {
    "ultralytics": (to_bytes(DT.to_ultralytics()), {}),
    "per image": (to_bytes(DT.to_per_image_records()), {}),
    "json lines": (DT.to_json_lines(), {}),
    "parquet": (DT.to_parquet(), {}),
    "csv of lists": (
        pl.DataFrame([r | {"bbox": str(r["bbox"])} for r in PREDICTIONS]).write_csv().encode(),
        {},
    ),
}


def compute_stats(ground_truth, predictions, **options):
    return to_coco_stats(evalsvc.evaluate(ground_truth, predictions, **options).summary)


def evaluate_expecting_error(ground_truth, predictions, **options):
    with pytest.raises(evalsvc.InputError) as raised:
        evalsvc.evaluate(ground_truth, predictions, **options)
    return raised.value


@pytest.mark.parametrize("prediction_format", PREDICTIONS_BY_NAME)
@pytest.mark.parametrize("gt_format", GROUND_TRUTH_FILES)
def test_every_format_pair_matches_pycocotools_over_http(http, gt_format, prediction_format):
    (ground_truth, options), (predictions, prediction_options) = (
        GROUND_TRUTH_FILES[gt_format],
        PREDICTIONS_BY_NAME[prediction_format],
    )
    response = post_files(http, ground_truth, predictions, **options, **prediction_options).json()
    assert to_coco_stats(response["summary"]) == EXPECTED_STATS
    expected = ["open_images_as_coco"] if gt_format == "open images" else []
    assert [finding["code"] for finding in response["findings"]] == expected


@pytest.mark.parametrize("compress", [bytes, gzip.compress, zstd.compress])
@pytest.mark.parametrize("format_name", PREDICTIONS_BY_NAME | PREDICTIONS_BY_ID)
def test_reads_every_compressed_prediction_format(format_name, compress):
    predictions, options = (PREDICTIONS_BY_NAME | PREDICTIONS_BY_ID)[format_name]
    assert (
        compute_stats(compress(to_bytes(GROUND_TRUTH)), compress(predictions), **options)
        == EXPECTED_STATS
    )


def test_reads_tar_archive():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, text in GT.to_voc().items():
            entry = tarfile.TarInfo(f"./{name}")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    assert compute_stats(buffer.getvalue(), DT.to_coco_document()) == EXPECTED_STATS


def test_cli_reads_directories_and_class_names_file(tmp_path):
    for directory, files in {"gt": YOLO_FILES, "dt": DT.to_yolo()}.items():
        (tmp_path / directory / "labels").mkdir(parents=True)
        for name, text in files.items():
            (tmp_path / directory / name).write_text(text)
    (tmp_path / "model.names").write_text("\n".join(CLASS_NAMES))
    flags = ["--class-map", tmp_path / "model.names", "--json"]
    output = run_cli("evaluate", tmp_path / "gt", tmp_path / "dt", *flags).stdout
    assert to_coco_stats(json.loads(output)["summary"]) == EXPECTED_STATS


class FakeTensor:
    """A minimal object that implements NumPy's `__array__` protocol."""

    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return np.array(self.values, dtype)


@pytest.mark.parametrize("to_array", [np.array, FakeTensor])
def test_reads_in_memory_arrays(to_array):
    records = [
        {key: to_array(value) for key, value in record.items()}
        for record in DT.to_per_image_records()
    ]
    by_id = {int(np.asarray(record["image_id"])): record | {"image_id": None} for record in records}
    columns = {key: to_array([record[key] for record in PREDICTIONS]) for key in PREDICTIONS[0]}
    results = [{key: to_array(value) for key, value in record.items()} for record in PREDICTIONS]
    for predictions in (records, by_id, columns, results, pl.DataFrame(PREDICTIONS)):
        assert compute_stats(GROUND_TRUTH, predictions) == EXPECTED_STATS
    del records[2]["image_id"]
    assert evaluate_expecting_error(GROUND_TRUTH, records).detail.startswith(
        "predictions[2].image_id is missing"
    )


def test_image_files_give_exif_rotated_sizes_and_unlabeled_images():
    def encode_jpeg(size, orientation):
        buffer, exif = io.BytesIO(), Image.Exif()
        exif[0x0112] = orientation
        Image.new("L", size).save(buffer, "JPEG", exif=exif)
        return buffer.getvalue()

    files = GT.to_yolo() | {"obj.names": "\n".join(CLASS_NAMES)}
    for image in GROUND_TRUTH["images"]:
        is_rotated = image["id"] % 2
        files[f"images/{image['file_name']}"] = (
            encode_jpeg((480, 640), 6) if is_rotated else encode_jpeg((640, 480), 1)
        )
    del files["labels/street_001.txt"]
    ground_truth = GROUND_TRUTH | {
        "annotations": [a for a in GROUND_TRUTH["annotations"] if a["image_id"] != 1]
    }
    expected = run_pycocotools(ground_truth, PREDICTIONS).stats.tolist()
    assert compute_stats(zip_files(files), DT.to_coco_document()) == pytest.approx(
        expected, abs=1e-12
    )


def test_area_range_metrics_are_null_without_image_sizes():
    summary_with_sizes = evalsvc.evaluate(GROUND_TRUTH, PREDICTIONS).summary
    expected = {
        k: None if re.search("small|medium|large", k) else v for k, v in summary_with_sizes.items()
    }
    assert evalsvc.evaluate(
        zip_files(GT.to_yolo()), zip_files(DT.to_yolo())
    ).summary == pytest.approx(expected)
    assert evalsvc.evaluate(GT.to_open_images(), DT.to_coco_document()).summary == pytest.approx(
        expected
    )
    assert (
        evaluate_expecting_error(GT.to_open_images(), DT.to_csv().encode()).code
        == "missing_image_size"
    )


def test_difficult_objects_are_ignored():
    flagged = [
        record | {"ignore": int(record["id"] % 3 == 0)} for record in GROUND_TRUTH["annotations"]
    ]
    out_of_range = [record | {"area": -1} if record["ignore"] else record for record in flagged]
    expected = run_pycocotools(
        GROUND_TRUTH | {"annotations": out_of_range}, PREDICTIONS
    ).stats.tolist()
    assert compute_stats(
        zip_files(FormatWriter(GROUND_TRUTH, flagged).to_voc()), DT.to_coco_document()
    ) == pytest.approx(expected)


TEXT_VARIANTS = {
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "semicolons": lambda text: re.sub("[, ]", ";", text),
    "tabs": lambda text: re.sub("[, ]", "\t", text),
    "commas and spaces": lambda text: re.sub("[, ]", ", ", text),
    "decimal commas": lambda text: re.sub(r"(\d)\.(\d)", r"\1,\2", text.replace(",", ";")),
    "upper case": str.upper,
    "empty rows": lambda text: "\n" + text.replace("\n", "\n\n"),
    "title": lambda text: "Exported detections, run 7\n" + text,
}


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_reads_separator_and_encoding_variants(variant):
    def zip_variant(files):
        converted = {name: TEXT_VARIANTS[variant](text) for name, text in files.items()}
        return zip_files(
            converted | {"__MACOSX/labels/._a.txt": b"\0\5", "labels/.DS_Store": b"\0"}
        )

    ground_truth, sizes = (
        TEXT_VARIANTS[variant](GT.to_csv()).encode(),
        TEXT_VARIANTS[variant](GT.to_image_sizes_csv()),
    )
    assert (
        compute_stats(ground_truth, TEXT_VARIANTS[variant](DT.to_csv()).encode()) == EXPECTED_STATS
    )
    assert (
        compute_stats(GROUND_TRUTH, zip_variant(DT.to_text()), box_format="xyxy") == EXPECTED_STATS
    )
    assert (
        compute_stats(zip_variant(GT.to_yolo()), zip_variant(DT.to_yolo()), image_sizes=sizes)
        == EXPECTED_STATS
    )


def test_reads_class_names_with_spaces():
    ground_truth = GROUND_TRUTH | {
        "categories": [c | {"name": f"red {c['name']}"} for c in GROUND_TRUTH["categories"]]
    }
    assert (
        compute_stats(
            ground_truth,
            zip_files(FormatWriter(ground_truth, PREDICTIONS).to_text()),
            box_format="xyxy",
        )
        == EXPECTED_STATS
    )


def test_score_in_second_column_is_detected():
    def move_score_to_second_column(text):
        return re.sub(r"(?m)^(\S+) (.*) (\S+)$", r"\1 \3 \2", text)

    files = zip_files(
        {name: move_score_to_second_column(text) for name, text in DT.to_yolo().items()}
    )
    error = evaluate_expecting_error(GROUND_TRUTH, files, class_map=CLASS_NAMES)
    assert (error.code, error.fix) == ("box_format_required", {"box_format": "cxcywh_normalized"})
    assert compute_stats(GROUND_TRUTH, files, class_map=CLASS_NAMES, **error.fix) == EXPECTED_STATS
    assert compute_stats(GROUND_TRUTH, files, class_map=CLASS_NAMES, format="yolo")[0] < 0.01


def test_text_format_requires_box_format():
    assert evaluate_expecting_error(zip_files(GT.to_text()), []).fix == {"gt_box_format": "xyxy"}
    assert evaluate_expecting_error(GROUND_TRUTH, zip_files(DT.to_text())).fix == {
        "box_format": "xyxy"
    }


def test_splits_are_not_mixed():
    files = {f"valid/{name}": text for name, text in GT.to_yolo().items()}
    files |= {"train/labels/other.txt": "0 .5 .5 .1 .1", "data.yaml": YOLO_FILES["data.yaml"]}
    error = evaluate_expecting_error(zip_files(files), DT.to_coco_document())
    assert (
        compute_stats(
            zip_files(files),
            DT.to_coco_document(),
            **error.fix,
            image_sizes=GT.to_image_sizes_csv(),
        )
        == EXPECTED_STATS
    )


def zip_with_replacement(files, name, old, new):
    assert old in files[name]
    return zip_files(files | {name: files[name].replace(old, new, 1)})


XML, TXT = "Annotations/street_002.xml", "labels/street_002.txt"
CSV = "image_id,category_id,x,y,w,h,score\n\n1,1,1,2,3,4.5,0.5\n"


@pytest.mark.parametrize(
    ("ground_truth", "predictions", "expected_message"),
    [
        (zip_with_replacement(GT.to_voc(), XML, "<ymin>", "<ymin>x"), [], f"{XML} line 2: ymin is"),
        (
            zip_with_replacement(GT.to_voc(), XML, "</name>", ""),
            [],
            f"{XML} line 2 is not valid XML",
        ),
        (b'<!DOCTYPE a [<!ENTITY e "x">]><annotation>&e;</annotation>', [], "entities"),
        (zip_with_replacement(GT.to_yolo(), TXT, "\n", "\n0 0.5 0.5\n"), [], f"{TXT} line 2 is"),
        (
            zip_with_replacement(GT.to_yolo(), TXT, "\n", "\n0 .1 .1 .2 .1 .2\n"),
            [],
            f"{TXT} line 2 is",
        ),
        (
            zip_with_replacement(YOLO_FILES, TXT, "\n", "\n7 .5 .5 .1 .1\n"),
            [],
            "line 2: the label is not among",
        ),
        (zip_files(DT.to_yolo()), [], "swapped"),
        (GROUND_TRUTH, zip_files(GT.to_yolo()), "swapped"),
        (GROUND_TRUTH, GROUND_TRUTH, "swapped"),
        (
            GROUND_TRUTH,
            zip_with_replacement(DT.to_yolo(), TXT, "\n", "\n\n0 nan .5 .1 .1 .9\n"),
            "line 3: the box is not finite",
        ),
        (GROUND_TRUTH, (CSV + "1,1,1,2,3,4,high").encode(), 'line 4: score is "high"'),
        (GROUND_TRUTH, (CSV + "1,1,1,2,3").encode(), "line 4: h is empty"),
        (GROUND_TRUTH, (CSV + "1,1,1,2,3,4,0,5").encode(), "line 4 has 8 fields"),
        (GROUND_TRUTH, (CSV + '1,1,"1,234",2,3,4,1').encode(), "line 4: x is"),
        (GROUND_TRUTH, b"image_id,x,y,w,h\n1,1,2,3,4", "no column for the score"),
        (GROUND_TRUTH, b"0 .5 .5 .1 .1 .9\n", "names no image"),
        (GROUND_TRUTH, b"\x89PNG\r\n", "none of the known formats"),
        (GROUND_TRUTH, b"PAR1 and no more", "Parquet"),
        (GROUND_TRUTH, gzip.compress(DT.to_json_lines())[:-99], "cannot be read"),
        (GROUND_TRUTH, zstd.compress(DT.to_json_lines())[:-99], "cannot be read"),
        (GROUND_TRUTH, zip_files(DT.to_yolo())[:-99], "cannot be read"),
        (GROUND_TRUTH, zip_files({"a.json": "[]", "b.json": "[]"}), '"a.json", "b.json"'),
        (GROUND_TRUTH, zip_files({}), "contains no files"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_the_member_and_the_line(ground_truth, predictions, expected_message):
    assert expected_message in evaluate_expecting_error(ground_truth, predictions).detail


@pytest.mark.parametrize(
    ("limit", "content"),
    [
        ("MAX_UNPACKED_BYTES", gzip.compress(b" " * 2000)),
        ("MAX_UNPACKED_BYTES", zstd.compress(b" " * 2000)),
        ("MAX_UNPACKED_BYTES", zip_files({"a.txt": " " * 30, "b.txt": " " * 30})),
        ("MAX_UNPACKED_BYTES", zip_files({"a.json.gz": gzip.compress(b" " * 2000)})),
        ("ARCHIVE_MEMBERS", zip_files(DT.to_yolo())),
        ("TABLE_ROWS", DT.to_parquet()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_rejects_input_above_limits(monkeypatch, limit, content):
    monkeypatch.setattr(f"evalsvc.limits.{limit}", 50)
    assert evaluate_expecting_error(GROUND_TRUTH, content).status == 413


def test_shapes_that_are_not_boxes_are_reported():
    ground_truth = GT.to_cvat().replace(b"</image>", b'<polyline label="car"/></image>', 1)
    assert get_finding_codes(evalsvc.evaluate(ground_truth, DT.to_coco_document())) == [
        "shapes_skipped"
    ]


@pytest.mark.parametrize(
    "format_name",
    [*PREDICTIONS_BY_NAME, *PREDICTIONS_BY_ID, *(f"truth {name}" for name in GROUND_TRUTH_FILES)],
)
@pytest.mark.sweep
def test_corrupt_files_are_evaluated_or_rejected(format_name):
    is_ground_truth = format_name.startswith("truth ")
    content, options = (
        GROUND_TRUTH_FILES[format_name[6:]]
        if is_ground_truth
        else (PREDICTIONS_BY_NAME | PREDICTIONS_BY_ID)[format_name]
    )
    rng, rejected_count = np.random.default_rng(len(format_name)), 0
    for _ in range(25):
        corrupted = bytearray(content[: rng.choice([len(content), rng.integers(len(content))])])
        for position in rng.integers(len(corrupted), size=3):
            corrupted[position] = rng.choice([rng.integers(256), *b'",\n-9e{<'])
        files = (bytes(corrupted), []) if is_ground_truth else (GROUND_TRUTH, bytes(corrupted))
        try:
            evalsvc.evaluate(*files, **options)
        except evalsvc.InputError:
            rejected_count += 1
    assert rejected_count


def test_class_names_that_differ_in_case_stay_apart():
    ground_truth = GT.to_csv().replace("person", "Person", 9).encode()
    report = evalsvc.evaluate(ground_truth, DT.to_coco_document())
    assert {each.name for each in report.classes} == {*CLASS_NAMES, "Person"}
    assert "class_names_differ_in_case" in get_finding_codes(report)


def test_predicted_class_names_join_in_any_case():
    assert (
        compute_stats(GT.to_cvat().replace(b"car", b"CAR"), DT.to_coco_document()) == EXPECTED_STATS
    )


def test_merges_class_names_differing_in_spacing_or_unicode_form():
    spaced = GT.to_cvat().decode().replace("car", "a\xa0 car", 9).replace('"car', '"a car').encode()
    assert compute_stats(spaced, DT.to_csv().replace("car", "a car").encode()) == EXPECTED_STATS
    ground_truth = GT.to_csv().replace("car", "ve\u0301lo", 9).replace("car", "v\xe9lo").encode()
    assert (
        compute_stats(ground_truth, DT.to_csv().replace("car", "v\xe9lo").encode())
        == EXPECTED_STATS
    )


def test_skips_unrelated_archive_members():
    ground_truth = zip_files({"gt.json": to_bytes(GROUND_TRUTH), "meta.xml": "<meta/>"})
    assert (
        compute_stats(
            ground_truth, zip_files({"predictions.json": to_bytes(PREDICTIONS), "log.txt": ""})
        )
        == EXPECTED_STATS
    )


def test_box_size_columns_are_not_read_as_image_size():
    table = pl.read_csv(GT.to_csv().encode()).with_columns(
        width=pl.col("xmax") - pl.col("xmin"), height=pl.col("ymax") - pl.col("ymin")
    )
    assert (
        compute_stats(
            table,
            zip_files(DT.to_yolo()),
            class_map=CLASS_NAMES,
            image_sizes=GT.to_image_sizes_csv(),
        )
        == EXPECTED_STATS
    )
    assert (
        evaluate_expecting_error(
            table, zip_files(DT.to_yolo()), format="yolo", class_map=CLASS_NAMES
        ).code
        == "missing_image_size"
    )


def test_nan_in_string_column_is_empty_cell():
    columns = {
        name: np.array(column.to_list(), object)
        for name, column in pl.read_csv(GT.to_csv().encode()).to_dict().items()
    }
    columns["class"][4] = float("nan")
    assert "row 4: class is empty" in evaluate_expecting_error(columns, []).detail


def test_detects_yolo_format_despite_low_map():
    displaced = [
        record | {"bbox": [*other["bbox"][:2], *record["bbox"][2:]]}
        for record, other in zip(PREDICTIONS, PREDICTIONS[::-1], strict=True)
    ]
    report = evalsvc.evaluate(
        GROUND_TRUTH,
        zip_files(FormatWriter(GROUND_TRUTH, displaced).to_yolo()),
        class_map=CLASS_NAMES,
    )
    assert (report.options.format, get_finding_codes(report)) == ("yolo", ["nothing_fits"])


def test_corrupt_parquet_does_not_crash_process():
    rng, content, rejected_count = (
        np.random.default_rng(0),
        FormatWriter(GROUND_TRUTH, PREDICTIONS[:9]).to_parquet(),
        0,
    )
    ground_truth = evalsvc.load_ground_truth(GROUND_TRUTH)
    for _ in range(1500):
        corrupted = np.frombuffer(content, np.uint8).copy()
        corrupted[rng.integers(4, len(content), size=3)] = rng.integers(256, size=3)
        try:
            evalsvc.load_predictions(corrupted.tobytes(), ground_truth)
        except evalsvc.InputError:
            rejected_count += 1
    assert rejected_count > 500
