"""Test datasets that mix the files of several formats. Perfect predictions have mAP 1 on each."""

import io
import json
import random

import pytest
from PIL import Image

import evalsvc
from api_tests.support.scenes import get_finding_codes
from api_tests.support.writers import zip_files

WIDTH = 640
HEIGHT = 480


def generate_boxes(seed, first_id):
    """Return the xyxy boxes of four cars for each of six images."""
    rng = random.Random(seed)
    tops = {f"{number:06d}": rng.sample(range(400), 4) for number in range(first_id, first_id + 6)}
    return {
        name: [(150 * n + 20, top, 150 * n + 100, top + 30) for n, top in enumerate(image_tops)]
        for name, image_tops in tops.items()
    }


VAL = generate_boxes(1, first_id=1)
TRAIN = generate_boxes(2, first_id=101)
BOXES = [(name, box) for name, boxes in VAL.items() for box in boxes]


def join_numbers(numbers, separator=" "):
    return separator.join(map(str, numbers))


def to_diamond_corners(box):
    """Return the corners of the diamond that is inscribed in the xyxy `box`."""
    left, top, right, bottom = box
    x = (left + right) / 2
    y = (top + bottom) / 2
    return [x, top, right, y, x, bottom, left, y]


def normalize_coordinates(numbers):
    return [value / (WIDTH, HEIGHT)[index % 2] for index, value in enumerate(numbers)]


def to_xywh(box):
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


def format_yolo_row(box):
    x, y, width, height = to_xywh(box)
    return "0 " + join_numbers(
        normalize_coordinates([x + width / 2, y + height / 2, width, height])
    )


def format_kitti_row(box):
    return f"car 0 0 0 {join_numbers(box)} 1 1 1 1 1 1 0"


def make_text_files(images, path, format_row):
    return {path.format(name): "\n".join(map(format_row, boxes)) for name, boxes in images.items()}


def make_image_files(images, directory):
    file = io.BytesIO()
    Image.new("1", (WIDTH, HEIGHT)).save(file, "PNG")
    return {f"{directory}/{name}.png": file.getvalue() for name in images}


def make_labelme_files(images):
    def format_document(name):
        shapes = [
            {"label": "car", "shape_type": "rectangle", "points": [box[:2], box[2:]]}
            for box in images[name]
        ]
        return json.dumps({"shapes": shapes, "imagePath": f"{name}.png"})

    return {f"data/{name}.json": format_document(name) for name in images}


def make_coco_json(images):
    objects = [
        {"image_id": int(name), "category_id": 1, "bbox": to_xywh(box)}
        for name, boxes in images.items()
        for box in boxes
    ]
    image_records = [{"id": int(name), "file_name": f"{name}.png"} for name in images]
    classes = [{"id": 1, "name": "car"}]
    return json.dumps({"images": image_records, "categories": classes, "annotations": objects})


def make_odgt(images):
    lines = (
        {"ID": name, "gtboxes": [{"tag": "car", "fbox": to_xywh(box)} for box in boxes]}
        for name, boxes in images.items()
    )
    return "\n".join(map(json.dumps, lines))


def make_voc_archive(content, template="{}"):
    def format_document(boxes):
        objects = "".join(f"<object><name>car</name>{content(box)}</object>" for box in boxes)
        return f"<annotation>{template.format(objects)}</annotation>"

    return zip_files({f"{name}.xml": format_document(boxes) for name, boxes in VAL.items()})


def format_xml_element(tag, names, numbers):
    fields = (f"<{name}>{value}</{name}>" for name, value in zip(names, numbers, strict=True))
    return f"<{tag}>{''.join(fields)}</{tag}>"


def format_bndbox(box):
    return format_xml_element("bndbox", ["xmin", "ymin", "xmax", "ymax"], box)


def make_csv(columns, numbers):
    rows = (f"{name},car,0.9,{join_numbers(numbers(box), ',')}" for name, box in BOXES)
    return "\n".join([f"image,class,score,{columns}", *rows]).encode()


def format_results(numbers):
    return "\n".join(f"{name} 0.9 {join_numbers(numbers(box))}" for name, box in BOXES)


def compute_map(ground_truth, predictions, **options):
    return evalsvc.evaluate(ground_truth, predictions, **options).summary.map


def evaluate_expecting_error(ground_truth, predictions, **options):
    with pytest.raises(evalsvc.InputError) as raised:
        evalsvc.evaluate(ground_truth, predictions, **options)
    return raised.value


PERFECT_MAP = pytest.approx(1)
PREDICTIONS = make_csv("x1,y1,x2,y2", list)
TASK_1 = {"Task1_car.txt": format_results(to_diamond_corners)}
DOTA = make_text_files(
    VAL, "labelTxt/{}.txt", lambda box: f"{join_numbers(to_diamond_corners(box))} car 0"
)
IMAGE_LISTS = {"ImageSets/val.txt": "\n".join(VAL), "ImageSets/train.txt": "\n".join(TRAIN)}
CALIBRATION = "P0: " + join_numbers([1.5] * 12)
DATASETS_WITH_SPLITS = {
    "kitti": IMAGE_LISTS
    | make_text_files(VAL | TRAIN, "training/label_2/{}.txt", format_kitti_row)
    | {f"{side}/calib/{name}.txt": CALIBRATION for side in ("training", "testing") for name in VAL}
    | make_image_files(VAL | TRAIN, "training/image_2")
    | make_image_files(VAL, "testing/image_2"),
    "split names in directories": make_text_files(VAL, "my_test/Cars-val/{}.txt", format_kitti_row)
    | make_text_files(TRAIN, "my_test/Cars-train/{}.txt", format_kitti_row),
    "labelme and lists": make_labelme_files(VAL | TRAIN)
    | {"val_list.txt": "\n".join(VAL), "trainset.txt": "\n".join(TRAIN)},
    "crowdhuman": {"annotation_val.odgt": make_odgt(VAL), "annotation_train.odgt": make_odgt(TRAIN)}
    | make_image_files(VAL | TRAIN, "Images"),
}


@pytest.mark.parametrize("layout", DATASETS_WITH_SPLITS)
def test_split_contains_only_its_images(layout):
    files = zip_files(DATASETS_WITH_SPLITS[layout])
    assert evaluate_expecting_error(files, PREDICTIONS).fix == {"split": "val"}
    ground_truth = evalsvc.load_ground_truth(files, split="val")
    assert len(ground_truth.images) == len(VAL)
    assert compute_map(ground_truth, PREDICTIONS) == PERFECT_MAP


def test_suggests_split_by_boxes_when_image_ids_are_equal():
    files = zip_files(
        {
            "valid/a.json": make_coco_json(generate_boxes(3, first_id=1)),
            "test/a.json": make_coco_json(VAL),
        }
    )
    assert evaluate_expecting_error(files, PREDICTIONS).fix == {"split": "test"}


@pytest.mark.parametrize(
    ("directory", "other_directory", "image_count"),
    [("images/val", "images/test", 6), ("images/val", "backgrounds", 12), ("masks", "plots", 6)],
)
def test_selects_image_files_of_split(directory, other_directory, image_count):
    files = (
        make_text_files(VAL, "labels/val/{}.txt", format_yolo_row)
        | make_image_files(VAL, directory)
        | make_image_files(TRAIN, other_directory)
    )
    ground_truth = evalsvc.load_ground_truth(zip_files(files | {"classes.txt": "car"}))
    assert len(ground_truth.images) == image_count
    assert compute_map(ground_truth, PREDICTIONS) == PERFECT_MAP


def test_open_images_reads_sidecars_of_same_split():
    header = "ImageID,LabelName,Confidence"
    boxes = f"{header},XMin,YMin,XMax,YMax\n"
    files = {
        "validation-annotations-bbox.csv": boxes + "a,/m/0k4j,1,0.1,0.1,0.5,0.5",
        "validation-imagelabels.csv": f"{header}\nb,/m/0k4j,0",
        "train-imagelabels.csv": f"{header}\nc,/m/0k4j,0",
        "classes.csv": "/m/0k4j,Car",
    }
    ground_truth = evalsvc.load_ground_truth(zip_files(files))
    assert list(ground_truth.images.ids) == ["a", "b"]
    assert list(ground_truth.classes.names) == ["Car"]


def test_results_have_one_file_for_each_class():
    ground_truth = zip_files(DOTA)
    both_tasks = zip_files(TASK_1 | {"Task2_car.txt": format_results(list)})
    assert (
        evaluate_expecting_error(ground_truth, both_tasks, protocol="dota").code
        == "format_required"
    )
    assert compute_map(ground_truth, both_tasks, protocol="dota", format="dota") == PERFECT_MAP
    assert compute_map(ground_truth, both_tasks, format="voc") == PERFECT_MAP
    two_runs = zip_files(TASK_1 | {"merged/Task1_car.txt": format_results(to_diamond_corners)})
    assert evaluate_expecting_error(ground_truth, two_runs).code == "several_files"
    report = evalsvc.evaluate(ground_truth, zip_files(TASK_1 | {"Task1_ship.txt": ""}))
    assert "unknown_classes" not in get_finding_codes(report)


@pytest.mark.parametrize("names", [("task1_a", "task2_b"), ("det_test_a", "task2_0001")])
def test_label_files_named_like_class_results_are_read_per_image(names):
    images = dict(zip(names, VAL.values(), strict=False))
    predictions = make_text_files(images, "{}.txt", lambda box: f"{format_yolo_row(box)} 0.9")
    assert (
        compute_map(
            zip_files(make_text_files(images, "{}.txt", format_yolo_row)), zip_files(predictions)
        )
        == PERFECT_MAP
    )


def format_mot_rows(trailing_columns):
    return "\n".join(
        f"{int(name)},1,{join_numbers(to_xywh(box), ',')},{trailing_columns}" for name, box in BOXES
    )


def test_eight_column_mot_is_not_detected_as_visdrone():
    assert (
        compute_map(
            zip_files({"gt.txt": format_mot_rows("1,1")}),
            zip_files({"a.txt": format_mot_rows("1,0")}),
        )
        == PERFECT_MAP
    )


@pytest.mark.parametrize(
    ("header", "row_template"),
    [
        ("image_id,category_id,x1,y1,x2,y2,score,iscrowd", "{image},1,{box},1,0"),
        ("image_id,category_id,x1,y1,x2,y2,score,iscrowd,note", "{image},1,{box},1,0,checked"),
        ("x1,y1,x2,y2,score,image_id,category_id,iscrowd", "{box},1,{image},1,0"),
    ],
    ids=["mot", "dota", "visdrone"],
)
def test_csv_header_takes_precedence_over_row_heuristics(header, row_template):
    rows = (row_template.format(image=int(name), box=join_numbers(box, ",")) for name, box in BOXES)
    content = "\n".join([header, *rows]).encode()
    assert compute_map(make_coco_json(VAL).encode(), content) == PERFECT_MAP
    report = evalsvc.evaluate(content, content)
    assert (report.options.gt_format, report.options.format) == ("csv", "csv")


@pytest.mark.parametrize("frame", ["#REF!", "about 1"])
def test_corrupt_first_row_is_not_skipped_as_title(frame):
    corrupt_text = frame + format_mot_rows("1,1,1").removeprefix("1")
    assert (
        "line 1"
        in evaluate_expecting_error(
            corrupt_text.encode(), format_mot_rows("0.9,-1,-1,-1").encode()
        ).detail
    )


NUMBERED_CORNERS = [f"{axis}{number}" for number in range(1, 5) for axis in "xy"]
NAMED_CORNERS = [
    f"{axis}_{corner}"
    for corner in ("left_top", "right_top", "right_bottom", "left_bottom")
    for axis in "xy"
]
ORIENTED_VOC_ARCHIVES = {
    "named corners": make_voc_archive(
        lambda box: format_xml_element("robndbox", NAMED_CORNERS, to_diamond_corners(box))
    ),
    "corners in bndbox": make_voc_archive(
        lambda box: format_xml_element("bndbox", NUMBERED_CORNERS, to_diamond_corners(box))
    ),
    "beside bndbox": make_voc_archive(
        lambda box: (
            format_bndbox(box)
            + format_xml_element("robndbox", NUMBERED_CORNERS, to_diamond_corners(box))
        )
    ),
}


@pytest.mark.parametrize("kind", ORIENTED_VOC_ARCHIVES)
def test_reads_oriented_corners_in_voc(kind):
    assert (
        compute_map(ORIENTED_VOC_ARCHIVES[kind], zip_files(TASK_1), iou_type="obb") == PERFECT_MAP
    )
    assert compute_map(ORIENTED_VOC_ARCHIVES[kind], PREDICTIONS) == PERFECT_MAP


def test_voc_skips_deleted_objects_and_reads_nested_objects():
    deleted_object = (
        f"<object><name>car</name><deleted>1</deleted>{format_bndbox([1, 1, 9, 9])}</object>"
    )
    assert (
        compute_map(
            make_voc_archive(format_bndbox, template=deleted_object + "<objects>{}</objects>"),
            PREDICTIONS,
        )
        == PERFECT_MAP
    )


def test_reads_oriented_corners_in_tables():
    ground_truth = zip_files(DOTA | make_image_files(VAL, "images"))
    normalized = make_csv(
        ",".join(NUMBERED_CORNERS), lambda box: normalize_coordinates(to_diamond_corners(box))
    )
    assert compute_map(ground_truth, normalized, iou_type="obb") == PERFECT_MAP
    assert compute_map(ground_truth, normalized) == PERFECT_MAP
    columns = ",".join(["xmin,ymin,xmax,ymax", *NUMBERED_CORNERS])
    box_and_corners = make_csv(columns, lambda box: [*box, *to_diamond_corners([0, 0, 9, 9])])
    assert compute_map(ground_truth, box_and_corners) == PERFECT_MAP


def test_reports_ignored_angle_column():
    predictions = make_csv("x,y,w,h,angle", lambda box: [*to_xywh(box), 0.4])
    assert "columns_assumed" in get_finding_codes(evalsvc.evaluate(zip_files(DOTA), predictions))


def test_reads_headerless_csv_with_decimal_commas_and_class_file():
    rows = (f"{name}.png;{join_numbers(box, ',0;')},0;car" for name, box in BOXES)
    files = {"annotations.csv": "\n".join(rows), "classes.csv": "car;0"}
    assert compute_map(zip_files(files), PREDICTIONS) == PERFECT_MAP


def test_selects_hugging_face_metadata_among_json_files():
    rows = (
        {"file_name": name, "objects": [{"bbox": to_xywh(box), "category": "car"} for box in boxes]}
        for name, boxes in VAL.items()
    )
    files = {"metadata.jsonl": "\n".join(map(json.dumps, rows)), "dataset_info.json": "{}"}
    assert compute_map(zip_files(files), PREDICTIONS) == PERFECT_MAP


def test_error_names_kaggle_submission_format():
    predictions = b"ImageId,PredictionString\n000001,car 0.9 0.1 0.1 0.5 0.5\n"
    assert "Kaggle" in evaluate_expecting_error(zip_files(DOTA), predictions).detail
