"""An upload that an earlier release stored keeps the meaning that it had.

The expected values are those of 0.2.0, which read both revisions.
"""

import json
import tarfile

import pytest

from api_tests.formats.test_skipped_files import ROW, VOC, encode_image, make_tar
from api_tests.support.codes import ANNOTATION, make_ground_truth
from api_tests.support.service import to_bytes
from api_tests.support.writers import zip_files
from evalsvc.evaluation.inputs import to_ground_truth
from evalsvc.schemas.options import GroundTruthOptions
from evalsvc.server.services.legacy_readers import read_legacy_ground_truth

BOX = {"file_name": "a.jpg", "label": "cat", "x1": 0, "y1": 0, "x2": 5, "y2": 5}
CVAT = (
    '<annotations><image name="{}"><box label="cat" xtl="1" ytl="1" xbr="5" ybr="5"/>{}</image>'
    "</annotations>"
)
ROTATED = ANNOTATION | {"id": 2, "attributes": {"rotation": 45}}
PADDING = ANNOTATION | {"note": "x" * 300_000}
SPLIT_FILES = {"a.txt": ROW, "b.txt": ROW, "train.txt": "a.jpg", "val.txt": "b.jpg"}


def count_objects(ground_truth):
    return len(ground_truth.annotations)


def count_crowds(ground_truth):
    return ground_truth.annotations.crowd.sum()


def get_class_names(ground_truth):
    return ground_truth.classes.names


def get_image_ids(ground_truth):
    return ground_truth.images.ids


def get_last_box(ground_truth):
    return ground_truth.annotations.boxes.xywh[-1].tolist()


CASES = {
    "tar_links": (
        2,
        "yolo",
        make_tar([("a.txt", ROW)], [("b.txt", tarfile.LNKTYPE, "a.txt")]),
        count_objects,
        1,
    ),
    "image_suffix": (
        2,
        "yolo",
        zip_files({"a.txt": ROW, "b.jfif": encode_image(), "a.png": encode_image()}),
        get_image_ids,
        ["a"],
    ),
    "image_suffix_in_id": (
        2,
        "cvat",
        CVAT.format("a.jfif", "").encode(),
        get_image_ids,
        ["a.jfif"],
    ),
    "title_row": (
        2,
        "text",
        zip_files({"a.txt": "red car,1,1,5,5\ncar,1,1,5,5"}),
        count_objects,
        1,
    ),
    "lone_header": (
        2,
        "text",
        zip_files({"a.txt": "car 1 1 5 5", "b.txt": "class 1 1 1 5 5"}),
        count_objects,
        1,
    ),
    "names_files": (
        2,
        "yolo",
        zip_files({"x/a.txt": ROW, "x/classes.txt": "cat", "y/b.txt": ROW, "y/classes.txt": "dog"}),
        get_class_names,
        ["cat"],
    ),
    "letter_case": (
        2,
        "json_table",
        to_bytes([BOX, BOX | {"label": "Cat"}]),
        get_class_names,
        ["cat"],
    ),
    "later_field": (2, "json_table", to_bytes([BOX, BOX | {"iscrowd": 1}]), count_crowds, 0),
    "partial_names": (
        2,
        "csv",
        b"image,class_id,name,x1,y1,x2,y2\na,1,cat,0,0,5,5\na,2,,0,0,5,5",
        get_class_names,
        [None, None],
    ),
    "late_rotation": (
        2,
        "coco",
        to_bytes(make_ground_truth(PADDING, ROTATED)),
        get_last_box,
        [10, 10, 20, 20],
    ),
    "rotation": (1, "coco", to_bytes(make_ground_truth(ROTATED)), get_last_box, [10, 10, 20, 20]),
    "cvat_masks": (
        1,
        "coco",
        to_bytes(
            make_ground_truth(
                ANNOTATION | {"iscrowd": 1, "segmentation": {}, "attributes": {"occluded": False}}
            )
        ),
        count_crowds,
        1,
    ),
    "cvat_polygons": (
        1,
        "cvat",
        CVAT.format("a.jpg", '<polygon label="cat" points="1,1;5,1;5,5"/>').encode(),
        count_objects,
        1,
    ),
    "deleted_object": (
        1,
        "voc",
        VOC.replace("<name>", "<deleted>1</deleted><name>").encode(),
        count_objects,
        1,
    ),
    "split_lists": (1, "yolo", zip_files(SPLIT_FILES), count_objects, 2),
    "scientific_class": (
        1,
        "text",
        zip_files({"a.txt": "1.0e+00 1 1 5 5"}),
        get_class_names,
        ["1.0e+00"],
    ),
    "invalid_utf8": (
        1,
        "csv",
        b"image,class,x1,y1,x2,y2\na,\xb9,0,0,5,5",
        get_class_names,
        ["\ufffd"],
    ),
    "long_rows": (
        1,
        "coco",
        zip_files(
            {"a.txt": "0" + " .1 .1 .2 .1 .2 .2" * 40, "gt.json": json.dumps(make_ground_truth())}
        ),
        get_image_ids,
        [1],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_upload_keeps_its_meaning(name):
    revision, gt_format, content, get_value, expected = CASES[name]
    box_format = "xyxy" if gt_format == "text" else None
    options = GroundTruthOptions(gt_format=gt_format, gt_box_format=box_format)
    assert get_value(read_legacy_ground_truth(content, options, revision)) == expected
    try:
        current = get_value(to_ground_truth(content, options))
    except ValueError:
        current = "rejected"
    assert current != expected, "the case does not need the legacy readers"
