"""Each dataset layout gives the metrics of the selected split, regardless of unrelated files."""

import io
import json

import pytest
from PIL import Image

import evalsvc
from api_tests.support.reference import run_pycocotools, to_coco_stats
from api_tests.support.scenes import get_finding_codes, load_example
from api_tests.support.writers import FormatWriter, zip_files

FULL_DATASET, ALL_PREDICTIONS = load_example()
for record in ALL_PREDICTIONS:  # off the grid, so that no rounding moves an IoU across a threshold
    record["bbox"] = [value + 0.0123 for value in record["bbox"]]
SPLITS = {"train": range(1, 21), "val": range(21, 41), "test": range(41, 61)}


def select_split(split):
    images = [record for record in FULL_DATASET["images"] if record["id"] in SPLITS[split]]
    annotations = [
        record for record in FULL_DATASET["annotations"] if record["image_id"] in SPLITS[split]
    ]
    return FULL_DATASET | {"images": images, "annotations": annotations}


def make_writer(split):
    return FormatWriter(select_split(split), select_split(split)["annotations"])


def encode_png(width, height):
    file = io.BytesIO()
    Image.new("1", (width, height)).save(file, "PNG")
    return file.getvalue()


def make_image_files(split, directory):
    images = select_split(split)["images"]
    return {f"{directory}/{i['file_name']}": encode_png(i["width"], i["height"]) for i in images}


def make_label_files(split, directory):
    return {
        name.replace("labels", directory): text
        for name, text in make_writer(split).to_yolo().items()
    }


def format_image_list(split, template):
    return "\n".join(template.format(i["file_name"][:-4]) for i in select_split(split)["images"])


def merge_split_files(make_files):
    return {name: content for split in SPLITS for name, content in make_files(split).items()}


def get_image_split(image):
    return next(split for split, ids in SPLITS.items() if image["id"] in ids)


def make_cvat_xml():
    text = FormatWriter(FULL_DATASET, FULL_DATASET["annotations"]).to_cvat().decode()
    for image in FULL_DATASET["images"]:
        name = f'name="{image["file_name"]}"'
        text = text.replace(name, f'{name} subset="{get_image_split(image)}"')
    return text.encode()


def make_split_csv():
    header = make_writer("val").to_csv().splitlines()[0]
    rows = [
        f"{split},{row}" for split in SPLITS for row in make_writer(split).to_csv().splitlines()[1:]
    ]
    return "\n".join([f"split,{header}", *rows]).encode()


PREDICTED = [record for record in ALL_PREDICTIONS if record["image_id"] in SPLITS["test"]]
PREDICTIONS = FormatWriter(select_split("test"), PREDICTED).to_csv().encode()
EXPECTED_STATS = pytest.approx(
    run_pycocotools(select_split("test"), PREDICTED).stats.tolist(), abs=1e-12
)
NAMES = f"names: {make_writer('val').list_class_names()}\n"
FLAT = merge_split_files(
    lambda split: make_label_files(split, "labels") | make_image_files(split, "images")
)
VOC = merge_split_files(
    lambda split: make_writer(split).to_voc() | make_image_files(split, "JPEGImages")
)
IMAGE_FILES = merge_split_files(lambda split: make_image_files(split, "images"))
LISTS = merge_split_files(
    lambda split: {f"{split}.txt": format_image_list(split, "./images/{}.jpg")}
)
ONE_COCO_FILE = {"annotations.json": json.dumps(FULL_DATASET)}
ONE_TABLE = {"boxes.csv": FormatWriter(FULL_DATASET, FULL_DATASET["annotations"]).to_csv()}
SIZES = "file_name,width,height\n" + "".join(
    f"{record['file_name']},{record['width']},{record['height']}\n"
    for record in FULL_DATASET["images"]
)
LAYOUTS = {
    "directories": {"data.yaml": NAMES}
    | merge_split_files(
        lambda s: make_label_files(s, f"labels/{s}") | make_image_files(s, f"images/{s}")
    ),
    "roboflow": {"data.yaml": NAMES + "train: ../train/images\ntest: ../test/images"}
    | merge_split_files(
        lambda s: make_label_files(s, f"{s}/labels") | make_image_files(s, f"{s}/images")
    ),
    "lists of directories": {"data.yaml": NAMES + "train: [images/r, images/a]\ntest: [images/e]"}
    | merge_split_files(
        lambda s: make_label_files(s, f"labels/{s[1]}") | make_image_files(s, f"images/{s[1]}")
    ),
    "lists in data.yaml": FLAT
    | {"data.yaml": NAMES + "train: r.txt\nval: a.txt\ntest: e.txt"}
    | merge_split_files(lambda s: {f"{s[1]}.txt": format_image_list(s, "./images/{}.jpg")}),
    "darknet": FLAT
    | {"obj.names": "\n".join(make_writer("val").list_class_names())}
    | merge_split_files(lambda s: {f"{s}.txt": format_image_list(s, "/home/data/images/{}.jpg")}),
    "voc": VOC
    | {"ImageSets/Main/car_test.txt": format_image_list("val", "{} -1")}
    | merge_split_files(lambda s: {f"ImageSets/Main/{s}.txt": format_image_list(s, "{}")}),
    "coco": merge_split_files(
        lambda s: {
            f"annotations/instances_{s}.json": json.dumps(select_split(s)),
            f"annotations/captions_{s}.json": '{"annotations": []}',
            **make_image_files(s, f"images/{s}"),
        }
    ),
    "image field": {
        "a.json": json.dumps(
            FULL_DATASET
            | {"images": [i | {"split": get_image_split(i)} for i in FULL_DATASET["images"]]}
        )
    },
    "cvat": {"annotations.xml": make_cvat_xml()},
    "column": {"boxes.csv": make_split_csv()},
    "coco and lists": ONE_COCO_FILE | LISTS,
    "coco and lists of ids": ONE_COCO_FILE
    | {f"{split}.txt": "\n".join(map(str, ids)) for split, ids in SPLITS.items()},
    "coco and directories": ONE_COCO_FILE
    | merge_split_files(lambda s: make_image_files(s, f"images/{s}")),
    "table and lists": ONE_TABLE | LISTS | IMAGE_FILES,
    "table and data.yaml": ONE_TABLE
    | {"data.yaml": NAMES + "train: r.txt\nval: a.txt\ntest: e.txt"}
    | merge_split_files(lambda s: {f"{s[1]}.txt": format_image_list(s, "./images/{}.jpg")}),
    "tables": IMAGE_FILES | {f"{split}.csv": make_writer(split).to_csv() for split in SPLITS},
    "tables in directories": IMAGE_FILES
    | {f"{split}/boxes.csv": make_writer(split).to_csv() for split in SPLITS},
    "one table of sizes": {"data.yaml": NAMES, "sizes.csv": SIZES}
    | merge_split_files(lambda s: make_label_files(s, f"labels/{s}")),
}
UNRELATED_FILES = {
    "images/street_001.npy": b"\x93NUMPY",
    "log.txt": "Scanning the labels\nDone",
    "docs/about.txt": "Photos of streets",
    "results.csv": "epoch,loss\n1,0.5",
    "settings.json": '{"version": 2}',
    "project.xml": "<project/>",
    "preview/street_041.jpg": encode_png(8, 8),
}


def capture_input_error(*files, **options):
    with pytest.raises(evalsvc.InputError) as raised:
        evalsvc.evaluate(*files, **options)
    return raised.value


def write_files(files, directory):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return directory


@pytest.mark.parametrize("unrelated_files", [{}, UNRELATED_FILES], ids=["clean", "unrelated"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.sweep
def test_fix_selects_predicted_split(layout, unrelated_files):
    ground_truth = zip_files(LAYOUTS[layout] | unrelated_files)
    error = capture_input_error(ground_truth, PREDICTIONS)
    assert (error.code, error.fix) == ("several_splits", {"split": "test"})
    report = evalsvc.evaluate(ground_truth, PREDICTIONS, split="test")
    assert to_coco_stats(report.summary) == EXPECTED_STATS
    assert report.image_count == len(SPLITS["test"])
    assert capture_input_error(ground_truth, PREDICTIONS, split="night").code == "unknown_split"


@pytest.mark.parametrize(
    "layout", sorted(LAYOUTS.keys() - {"coco", "tables", "tables in directories"})
)
def test_split_all_loads_every_annotation(layout):
    ground_truth = evalsvc.load_ground_truth(zip_files(LAYOUTS[layout]), split="all")
    assert len(ground_truth.annotations) == len(FULL_DATASET["annotations"])


def test_list_of_all_images_requires_no_split():
    ground_truth = zip_files({"annotations.json": json.dumps(select_split("test"))} | LISTS)
    assert to_coco_stats(evalsvc.evaluate(ground_truth, PREDICTIONS).summary) == EXPECTED_STATS


def test_partial_image_list_requires_split():
    ground_truth = zip_files(ONE_COCO_FILE | {"test.txt": LISTS["test.txt"]})
    assert capture_input_error(ground_truth, PREDICTIONS).fix == {"split": "test"}


@pytest.mark.parametrize("split", [None, "val"])
@pytest.mark.parametrize("sidecars", [{}, {"data.yaml": NAMES + "train: train\nval: val"}])
def test_split_file_can_reference_several_directories(sidecars, split):
    files = {"lvis_val.json": json.dumps(FULL_DATASET)} | merge_split_files(
        lambda s: make_image_files(s, s)
    )
    ground_truth = evalsvc.load_ground_truth(zip_files(files | sidecars), split=split)
    assert len(ground_truth.images) == len(FULL_DATASET["images"])


def test_numeric_file_stem_does_not_match_image_id():
    ground_truth = evalsvc.load_ground_truth(
        zip_files(ONE_COCO_FILE | {"test/1.jpg": encode_png(8, 8)})
    )
    assert len(ground_truth.images) == len(FULL_DATASET["images"])


def test_background_image_preserves_splits_of_numeric_ids():
    rows = [f"{image},car,1,1,5,5" for image in (1, 2, 3)]
    files = {"boxes.csv": "\n".join(["image_id,class,xmin,ymin,xmax,ymax", *rows])}
    files |= {f"{path}.jpg": encode_png(8, 8) for path in ("train/1", "val/2", "val/3", "val/4")}
    ground_truth = evalsvc.load_ground_truth(zip_files(files), split="val")
    assert (len(ground_truth.images), len(ground_truth.annotations)) == (3, 2)


def test_missing_image_file_is_reported():
    rows = [f"{image}.jpg,car,1,1,5,5" for image in "abc"]
    files = {"boxes.csv": "\n".join(["filename,class,xmin,ymin,xmax,ymax", *rows])}
    files |= {f"{path}.jpg": encode_png(8, 8) for path in ("train/a", "val/b")}

    def collect_messages():
        findings = evalsvc.evaluate(zip_files(files), [], split="val").findings
        return [record.message for record in findings if record.code == "images_in_no_split"]

    [message] = collect_messages()
    assert "1 image" in message
    assert "c.jpg" in message
    files["val/c.jpg"] = encode_png(8, 8)
    assert collect_messages() == []


def test_id_lists_ignore_partial_file_name_matches():
    images = [
        record | {"file_name": f"{record['id'] + 30}.jpg"} for record in FULL_DATASET["images"]
    ]
    files = LAYOUTS["coco and lists of ids"]
    files = files | {"annotations.json": json.dumps(FULL_DATASET | {"images": images})}
    ground_truth = evalsvc.load_ground_truth(zip_files(files), split="test")
    assert ground_truth.images.ids == list(SPLITS["test"])


def test_stem_collision_across_splits_preserves_annotations():
    files = {"boxes.csv": make_writer("train").to_csv(), "test/street_001.jpg": encode_png(8, 8)}
    ground_truth = evalsvc.load_ground_truth(
        zip_files(files | make_image_files("train", "train")), split="train"
    )
    assert len(ground_truth.annotations) == len(select_split("train")["annotations"])
    assert len(ground_truth.images) == len(SPLITS["train"])


@pytest.mark.parametrize(
    "files",
    [
        {"test.csv": make_writer("test").to_csv()},
        ONE_TABLE | {"test.txt": LISTS["test.txt"] + "\nsky.jpg"},
    ],
    ids=["the only table", "listed"],
)
def test_background_image_in_split_is_included(files):
    files = files | make_image_files("test", "images") | {"images/sky.jpg": encode_png(8, 8)}
    ground_truth = evalsvc.load_ground_truth(zip_files(files), split="test")
    assert len(ground_truth.images) == len(SPLITS["test"]) + 1


def test_single_error_contains_complete_fix():
    names = {record["id"]: record["file_name"] for record in FULL_DATASET["images"]}
    one_based_predictions = [
        record | {"image_id": names[record["image_id"]][:-4]} for record in PREDICTED
    ]
    ground_truth = zip_files(LAYOUTS["directories"])
    fix = capture_input_error(ground_truth, one_based_predictions).fix
    assert (
        to_coco_stats(evalsvc.evaluate(ground_truth, one_based_predictions, **fix).summary)
        == EXPECTED_STATS
    )


@pytest.mark.parametrize("layout", ["roboflow", "lists of directories", "lists in data.yaml"])
def test_data_yaml_loads_as_ground_truth(layout, tmp_path, client):
    path = write_files(LAYOUTS[layout], tmp_path) / "data.yaml"
    assert (
        to_coco_stats(evalsvc.evaluate(path, PREDICTIONS, split="test").summary) == EXPECTED_STATS
    )
    client.push("from-yaml", path, split="test")
    assert to_coco_stats(client.evaluate("from-yaml", PREDICTIONS).summary) == EXPECTED_STATS
    assert "only points to the labels" in capture_input_error(path.read_bytes(), PREDICTIONS).detail


def test_data_yaml_resolves_external_root_path(tmp_path):
    root = write_files(LAYOUTS["directories"], tmp_path / "data")
    text = f"path: {root}\ntrain: images/train\nval: images/test\n{NAMES}"
    path = write_files({"streets.yaml": text}, tmp_path / "configs") / "streets.yaml"
    assert to_coco_stats(evalsvc.evaluate(path, PREDICTIONS, split="val").summary) == EXPECTED_STATS


def test_directories_resolve_stem_collisions():
    box = "0 .5 .5 .2 .2"
    files = {"labels/pets/1.txt": box, "labels/farm/2.txt": box}
    assert (
        capture_input_error(zip_files(files), zip_files({"farm/1.txt": f"{box} .9"})).code
        == "unknown_image"
    )
    files |= {f"images/{name}.png": encode_png(90, 90) for name in ("pets/1", "farm/2", "empty/1")}
    for directory, expected in {"pets": 51 / 101, "empty": 0}.items():
        predictions = zip_files({f"run/{directory}/1.txt": f"{box} .9"})
        report = evalsvc.evaluate(zip_files(files), predictions, format="yolo")
        assert report.summary.map == pytest.approx(expected)
    assert (
        "images/empty/1"
        in capture_input_error(zip_files(files), zip_files({"1.txt": f"{box} .9"})).detail
    )


def test_predictions_use_sidecar_class_names():
    files = FormatWriter(select_split("test"), PREDICTED).to_yolo()
    files["classes.txt"] = "\n".join(make_writer("test").list_class_names())
    assert (
        to_coco_stats(evalsvc.evaluate(select_split("test"), zip_files(files)).summary)
        == EXPECTED_STATS
    )


def test_incorrect_image_sizes_are_detected():
    document = {
        "images": [{"id": 1, "file_name": "a.png", "width": 200, "height": 100}],
        "categories": [{"id": 0, "name": "cat"}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 0, "bbox": [10, 140, 40, 40]}],
    }
    predictions = zip_files({"a.txt": "0 .3 .8 .4 .2 .9"})
    with_image_file = zip_files({"a.json": json.dumps(document), "a.png": encode_png(100, 200)})
    report = evalsvc.evaluate(with_image_file, predictions, format="yolo")
    assert report.summary.map == pytest.approx(1)
    assert "image_size_mismatch" in get_finding_codes(report)

    findings = evalsvc.load_ground_truth(document).findings
    [fix] = [record.fix for record in findings if record.code == "objects_outside_image"]
    fixed = evalsvc.evaluate(document, predictions, format="yolo", **fix)
    assert fixed.summary.map == pytest.approx(1)


def encode_with_chinese_names(text, encoding):
    for name, chinese in {"person": "鸟", "car": "狗", "bicycle": "猫"}.items():
        text = text.replace(name, chinese)
    return text.encode(encoding)


GBK_GROUND_TRUTHS = {
    "csv": encode_with_chinese_names(make_writer("test").to_csv(), "gbk"),
    "coco": encode_with_chinese_names(json.dumps(select_split("test")), "gbk"),
    "voc": zip_files(
        {
            name: encode_with_chinese_names(text, "gbk")
            for name, text in make_writer("test").to_voc().items()
        }
    ),
    "yolo": zip_files(
        make_label_files("test", "labels")
        | make_image_files("test", "images")
        | {"data.yaml": encode_with_chinese_names(NAMES, "gbk")}
    ),
}


@pytest.mark.parametrize("kind", GBK_GROUND_TRUTHS)
def test_non_utf8_names_remain_distinct(kind):
    report = evalsvc.evaluate(
        GBK_GROUND_TRUTHS[kind], encode_with_chinese_names(PREDICTIONS.decode(), "gbk")
    )
    assert to_coco_stats(report.summary) == EXPECTED_STATS
    assert len(json.loads(report.model_dump_json())["classes"]) == 3
    error = capture_input_error(
        GBK_GROUND_TRUTHS[kind], encode_with_chinese_names(PREDICTIONS.decode(), "utf-8")
    )
    assert error.code == "not_utf8"
    assert "ground_truth is not UTF-8" in error.detail
