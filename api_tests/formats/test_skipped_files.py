"""Each file and line of an input is used, counted in a finding, or rejected."""

import io
import json
import tarfile

import pytest
from PIL import Image

import evalsvc
from api_tests.support.codes import GROUND_TRUTH, TRUE_POSITIVE, assert_has_finding, assert_rejected
from api_tests.support.scenes import get_finding_codes
from api_tests.support.writers import zip_files

ROW = "0 0.2 0.2 0.2 0.2\n"
VOC = (
    "<annotation><object><name>cat</name><bndbox><xmin>10</xmin><ymin>10</ymin><xmax>30</xmax>"
    "<ymax>30</ymax></bndbox></object></annotation>"
)
TABLE = "file_name,class,x1,y1,x2,y2\na.jpg,cat,10,10,30,30\n"


def encode_image(file_format="PNG"):
    Image.new("RGB", (100, 80)).save(file := io.BytesIO(), file_format)
    return file.getvalue()


def load_zip(files, **options):
    return evalsvc.load_ground_truth(zip_files(files), **options)


def make_tar(files, links):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, text in files:
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
        for name, link_type, target in links:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = link_type, target
            archive.addfile(entry)
    return file.getvalue()


@pytest.mark.parametrize(
    ("files", "skipped"),
    [
        ({"a.xml": VOC, "b.txt": ROW}, "b.txt"),
        ({"a.txt": ROW, "more.json": json.dumps(GROUND_TRUTH)}, "more.json"),
        ({"a.txt": ROW, "batch2.zip": zip_files({"b.txt": ROW})}, "batch2.zip"),
        ({"a.xml": VOC, "b.xml": "<labels/>"}, "b.xml"),
        ({"boxes.csv": TABLE, "notes.txt": "To do"}, "notes.txt"),
    ],
)
def test_unread_files_are_reported(files, skipped):
    assert_has_finding(load_zip(files), "files_skipped", f'("{skipped}")')


def test_unread_prediction_files_are_reported():
    files = {"a.txt": "1 0.2 0.2 0.2 0.2 0.9", "rest.json": json.dumps([TRUE_POSITIVE])}
    report = evalsvc.evaluate(GROUND_TRUTH, zip_files(files))
    assert_has_finding(report, "files_skipped", "rest.json")


def test_sidecars_and_documentation_are_not_reported():
    files = {"labels/a.txt": ROW, "data.yaml": "names: [cat]", "README.roboflow.txt": "An export"}
    files |= {"labels.cache": "", "sizes.csv": "file_name,width,height\na.jpg,100,80"}
    assert get_finding_codes(load_zip(files)) == []


@pytest.mark.parametrize(
    ("files", "options"),
    [
        ({"labels/a.txt": ROW, "images/a.png": 0, "extra/b.png": 0}, {}),
        ({"labels/val/a.txt": ROW, "images/val/a.png": 0, "images/test/b.png": 0}, {}),
        ({"gt.json": json.dumps(GROUND_TRUTH), "b.png": 0}, {}),
        (
            {"labels/val/a.txt": ROW, "labels/train/c.txt": ROW}
            | {"images/a.png": 0, "images/b.png": 0, "images/c.png": 0},
            {"split": "val"},
        ),
    ],
)
def test_images_without_labels_are_reported_if_left_out(files, options):
    ground_truth = load_zip(
        {name: text or encode_image() for name, text in files.items()}, **options
    )
    assert len(ground_truth.images) == 1
    assert_has_finding(ground_truth, "images_skipped", 'b.png")')


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": f"Exported labels\n{ROW}"},
        {"a.txt": f"# Exported labels\n{ROW}"},
        {"boxes.csv": f"Exported labels\n,,\n{TABLE}"},
    ],
)
def test_titles_and_comments_are_reported(files):
    ground_truth = load_zip(files)
    assert len(ground_truth.annotations) == 1
    assert_has_finding(ground_truth, "lines_skipped", 'Exported labels", which is skipped')


def test_lone_row_that_starts_like_a_header_is_rejected():
    files = {"a.txt": "cat 1 2 30 40", "b.txt": "class 1 1 2 30 40"}
    assert_rejected(lambda: load_zip(files, gt_box_format="xyxy"), "invalid_record", "b.txt line 1")


def test_tar_links_are_followed():
    links = [
        ("labels/b.txt", tarfile.LNKTYPE, "./labels/a.txt"),
        ("x/c.txt", tarfile.SYMTYPE, "../labels/b.txt"),
    ]
    archive = make_tar([("./labels/a.txt", ROW)], links)
    assert len(evalsvc.load_ground_truth(archive).annotations) == 3


@pytest.mark.parametrize("target", ["/etc/hostname", "../outside.txt", "b.txt"])
def test_tar_link_without_a_target_in_the_archive_is_rejected(target):
    archive = make_tar([("a.txt", ROW)], [("b.txt", tarfile.SYMTYPE, target)])
    assert_rejected(lambda: evalsvc.load_ground_truth(archive), "unreadable_file", "b.txt")


def test_contradicting_names_files_are_rejected():
    files = {
        "labels/a.txt": ROW,
        "data.yaml": "names: [cat, dog]",
        "labels/classes.txt": "dog\ncat",
    }
    assert_rejected(lambda: load_zip(files), "several_files", '"data.yaml", "labels/classes.txt"')


def test_shorter_names_file_is_consistent():
    files = {"a.txt": ROW, "data.yaml": "names: [cat, dog]", "classes.txt": "Cat"}
    assert load_zip(files).classes.names == ["cat", "dog"]


@pytest.mark.parametrize(
    ("suffix", "file_format"), [("jfif", "JPEG"), ("avif", "AVIF"), ("ppm", "PPM")]
)
def test_image_files_with_other_suffixes_give_sizes(suffix, file_format):
    image = encode_image(file_format)
    ground_truth = load_zip({"a.txt": ROW, f"a.{suffix}": image, f"b.{suffix}": image})
    assert ground_truth.images.sizes.tolist() == [[100, 80], [100, 80]]
