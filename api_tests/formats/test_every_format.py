"""One random scene gives pycocotools' counts and mAP in every format, or the cause is named.

Records are shuffled, optional fields are omitted where they have their default, and the class
names are unusual.
"""

import io
import json
import random
from collections import Counter

import polars as pl
import pytest

import evalsvc
from api_tests.support.reference import run_pycocotools
from api_tests.support.service import to_bytes
from api_tests.support.writers import FormatWriter, to_xyxy, zip_files

CLASS_NAMES = [
    *(
        "traffic light",
        "a,b",
        'say "hi"',
        "R&D <x>",
        "x;y",
        "vélo",
        "人",
        "7up",
        "a: b",
        "CO",
        "Co",
    ),
    *("class 1", "#1", "1.5", "007", "null", "NaN", "no", "image", "score", "difficult", "x y z w"),
]
SIDES = ("xmin", "ymin", "xmax", "ymax")


def make_scene(seed):
    """Return writers for the ground truth and the predictions. One image has no objects."""
    rng = random.Random(seed)
    images = [
        {"id": key, "file_name": f"im_{key}.jpg", "width": 640, "height": 512}
        for key in range(1, 8)
    ]
    names = rng.sample(CLASS_NAMES, 4)
    categories = [{"id": 2 * index + 1, "name": name} for index, name in enumerate(names)]
    annotations, predictions = [], []
    for index in range(36):
        box = [rng.randrange(400), rng.randrange(300), rng.randint(40, 200), rng.randint(40, 200)]
        record = {"image_id": index % 6 + 1, "category_id": categories[index % 4]["id"]}
        area = box[2] * box[3]
        annotations.append(record | {"id": index + 1, "bbox": box, "area": area, "iscrowd": 0})
        for _ in range(rng.randrange(3)):
            shifted = [abs(value + rng.gauss(0, 4)) for value in box]
            predictions.append(record | {"bbox": shifted, "score": rng.random()})
    for records in (images, annotations, predictions):
        rng.shuffle(records)
    document = {"images": images, "categories": categories, "annotations": annotations}
    return FormatWriter(document, annotations), FormatWriter(document, predictions)


def omit_defaults(record):
    return {name: value for name, value in record.items() if name != "iscrowd" or value}


def to_flat_records(writer, records=None):
    return [
        {"file_name": writer.images[r["image_id"]]["file_name"]}
        | {"label": writer.names[r["category_id"]]}
        | dict(zip(SIDES, to_xyxy(r), strict=True))
        | omit_defaults({name: r[name] for name in ("score", "iscrowd") if name in r})
        for r in (writer.records if records is None else records)
    ]


def to_parquet(writer):
    pl.DataFrame(to_flat_records(writer), infer_schema_length=None).write_parquet(
        file := io.BytesIO()
    )
    return file.getvalue()


def to_hugging_face(writer):
    rows = []
    for image, _, records in writer.iterate_images():
        objects = {
            "bbox": [r["bbox"] for r in records],
            "category": [writer.names[r["category_id"]] for r in records],
        }
        if any(flags := [r["iscrowd"] for r in records]):
            objects["iscrowd"] = flags
        rows.append(json.dumps({"file_name": image["file_name"], "objects": objects}))
    return "\n".join(rows).encode()


def to_labelme(writer):
    def make_shape(r):
        x1, y1, x2, y2 = to_xyxy(r)
        label = writer.names[r["category_id"]]
        return {"label": label, "points": [[x1, y1], [x2, y2]], "shape_type": "rectangle"}

    return zip_files(
        {
            f"{stem}.json": json.dumps(
                {"shapes": list(map(make_shape, records)), "imagePath": image["file_name"]}
            )
            for image, stem, records in writer.iterate_images()
        }
    )


def to_label_studio(writer):
    def make_result(r, image):
        scales = [100 / image["width"], 100 / image["height"]] * 2
        value = {
            side: number * scale
            for side, number, scale in zip(
                ("x", "y", "width", "height"), r["bbox"], scales, strict=True
            )
        }
        value["rectanglelabels"] = [writer.names[r["category_id"]]]
        size = {"original_width": image["width"], "original_height": image["height"]}
        return {"id": str(r["id"]), "type": "rectanglelabels", "value": value} | size

    return to_bytes(
        [
            {
                "id": image["id"],
                "data": {"image": image["file_name"]},
                "annotations": [{"result": [make_result(r, image) for r in records]}],
            }
            for image, _, records in writer.iterate_images()
        ]
    )


def to_yolo(writer):
    names = json.dumps(writer.list_class_names(), ensure_ascii=False)
    sidecars = {"data.yaml": f"names: {names}", "sizes.csv": writer.to_image_sizes_csv()}
    return zip_files(writer.to_yolo() | sidecars)


def to_json_files(writer):
    return zip_files(
        {
            f"{stem}.json": json.dumps(to_flat_records(writer, records))
            for _, stem, records in writer.iterate_images()
        }
    )


def to_named_results(writer):
    """Write SAHI's results, whose ids are the model's indices."""
    return to_bytes(
        [
            r
            | {"category_id": writer.index[r["category_id"]]}
            | {"category_name": writer.names[r["category_id"]]}
            for r in writer.records
        ]
    )


SHARED_WRITERS = {
    "csv": lambda writer: writer.to_csv().encode(),
    "json_table": lambda writer: to_bytes(to_flat_records(writer)),
    "json_files": to_json_files,
    "parquet": to_parquet,
    "text": lambda writer: zip_files(writer.to_text()),
    "text_with_commas": lambda writer: zip_files(writer.to_text(separator=",")),
    "kitti": lambda writer: zip_files(writer.to_kitti()),
    "yolo": to_yolo,
}
GROUND_TRUTH_WRITERS = SHARED_WRITERS | {
    "coco": lambda writer: to_bytes(
        writer.ground_truth | {"annotations": list(map(omit_defaults, writer.records))}
    ),
    "cvat": FormatWriter.to_cvat,
    "hugging_face": to_hugging_face,
    "label_studio": to_label_studio,
    "labelme": to_labelme,
    "voc": lambda writer: zip_files(writer.to_voc()),
}
PREDICTION_WRITERS = SHARED_WRITERS | {
    "coco": lambda writer: to_bytes(writer.records),
    "coco_document": lambda writer: to_bytes(writer.to_coco_document()),
    "darknet": lambda writer: to_bytes(writer.to_darknet()),
    "jsonl": FormatWriter.to_json_lines,
    "per_image": lambda writer: to_bytes(writer.to_per_image_records()),
    "sahi": to_named_results,
    "supervision": lambda writer: to_bytes(writer.to_json_table()),
    "voc_results": lambda writer: zip_files(writer.to_voc_results()),
}
FORMATS_WITH_CROWDS = ("coco", "hugging_face", "json_files", "json_table", "parquet")
# These cannot quote a class name, so some names are ambiguous in them.
TEXT_FORMATS = ("kitti", "text", "text_with_commas", "voc_results")


def assert_same_result(ground_truth, predictions, files, file_format, **options):
    reference = run_pycocotools(ground_truth.ground_truth, predictions.records)
    try:
        report = evalsvc.evaluate(*files, **options)
    except evalsvc.InputError as error:
        message = error.detail
    else:
        objects = Counter(r["category_id"] for r in ground_truth.records if not r["iscrowd"])
        detections = Counter(r["category_id"] for r in predictions.records)
        expected_counts = sorted((objects[key], detections[key]) for key in objects)
        counts = sorted((each.objects, each.predictions) for each in report.classes)
        if counts == expected_counts:
            assert report.summary.map == pytest.approx(reference.stats[0], abs=1e-12)
            return
        message = " ".join(finding.message for finding in report.findings)
    assert file_format in TEXT_FORMATS, message
    assert any(name in message for name in ground_truth.list_class_names()), message


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("file_format", GROUND_TRUTH_WRITERS)
def test_ground_truth_in_every_format(file_format, seed):
    ground_truth, predictions = make_scene(seed)
    if file_format in FORMATS_WITH_CROWDS:
        ground_truth.records[-1]["iscrowd"] = 1
    files = GROUND_TRUTH_WRITERS[file_format](ground_truth), predictions.to_coco_document()
    options = {"gt_box_format": "xyxy"} if file_format.startswith("text") else {}
    assert_same_result(ground_truth, predictions, files, file_format, **options)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("file_format", PREDICTION_WRITERS)
def test_predictions_in_every_format(file_format, seed):
    ground_truth, predictions = make_scene(seed)
    files = ground_truth.ground_truth, PREDICTION_WRITERS[file_format](predictions)
    options = {"box_format": "xyxy"} if file_format.startswith("text") else {}
    assert_same_result(ground_truth, predictions, files, file_format, **options)
