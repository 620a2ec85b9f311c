"""Ground truth that is read from its stored columns behaves exactly like the parsed file."""

import io
import json
import random
from dataclasses import fields, replace
from typing import get_args

import numpy as np
import pytest

import evalsvc
from api_tests.engine.protocols import test_open_images as open_images
from api_tests.server.storage.fixtures import format_samples
from api_tests.support import codes, oriented
from api_tests.support.records import make_multi_shape_dataset, select_shape
from api_tests.support.scenes import make_edge_case_dataset
from api_tests.support.service import to_bytes
from api_tests.support.writers import zip_files
from evalsvc.engine.columns import Annotations
from evalsvc.engine.protocols.federation import Federation
from evalsvc.errors import InputError, LimitError, UnavailableError
from evalsvc.geometry.registry import SHAPE_KINDS
from evalsvc.schemas.option_types import GroundTruthFormat
from evalsvc.schemas.options import GroundTruthOptions, Options
from evalsvc.server.storage import ground_truth_file
from evalsvc.server.storage.ground_truth_file import (
    deserialize_ground_truth,
    serialize_ground_truth,
)
from evalsvc.structures.ground_truth import GroundTruth
from evalsvc.structures.raw import NativeProtocol
from evalsvc.structures.tables import ClassTable, ImageInfoTable


def round_trip(parsed):
    content = serialize_ground_truth(parsed).content
    return deserialize_ground_truth(content, parsed.options, parsed.findings)


def compute_hash(document):
    return serialize_ground_truth(evalsvc.load_ground_truth(to_bytes(document))).labels_hash


def evaluate_to_json(ground_truth, predictions, **options):
    """Return the report's JSON, or the error's type and arguments."""
    try:
        return evalsvc.evaluate(ground_truth, predictions, **options).model_dump_json()
    except InputError as error:
        return type(error), error.args


def describe_shapes(ground_truth, iou_type):
    try:
        annotations, findings = ground_truth.load_shapes(iou_type)
    except InputError as error:
        return type(error), error.args
    sizes = ground_truth.images.sizes[annotations.image]
    columns = annotations.image, annotations.label, annotations.area, annotations.boxes.xywh
    flags = annotations.crowd, annotations.ignored, ground_truth.has_ignore_flag
    return (
        annotations.shapes.to_coco(sizes),
        getattr(annotations.shapes, "sigmas", None),
        [(column.dtype, column.tolist()) for column in (*columns, *flags, sizes)],
        list(findings),
    )


def assert_same_report(source, predictions, **options):
    parsed = evalsvc.load_ground_truth(to_bytes(source))
    expected = evalsvc.evaluate(parsed, predictions, **options)
    assert expected.summary.map > 0
    assert (
        evaluate_to_json(round_trip(parsed), predictions, **options) == expected.model_dump_json()
    )


@pytest.mark.slow
def test_every_format_round_trips(monkeypatch, subtests):
    directories = {"user": format_samples.USER_FILE_DIRECTORIES["user"]}
    monkeypatch.setattr(format_samples, "USER_FILE_DIRECTORIES", directories)
    formats = set()
    for sample in format_samples.list_samples():
        gt_options = GroundTruthOptions.parse(sample.push_options).get_declared_values()
        try:
            parsed = evalsvc.load_ground_truth(sample.ground_truth, **gt_options)
        except InputError:
            continue  # some user files must be rejected
        formats.add(parsed.options.gt_format)
        with subtests.test(sample.name):
            stored = round_trip(parsed)
            for iou_type in SHAPE_KINDS:
                assert describe_shapes(stored, iou_type) == describe_shapes(parsed, iou_type)
            assert stored.image_attributes == parsed.image_attributes
            assert stored.unlabelled_images == parsed.unlabelled_images
            options = Options.parse(sample.submit_options).get_declared_values()
            assert evaluate_to_json(stored, sample.predictions, **options) == evaluate_to_json(
                parsed, sample.predictions, **options
            )
    assert formats | {"yolo_segment", "yolo_pose"} == set(get_args(GroundTruthFormat))


@pytest.mark.parametrize(
    ("gt_format", "iou_type", "row"),
    [
        ("yolo_segment", "segm", "0 0.1 0.1 0.6 0.1 0.6 0.7"),
        ("yolo_pose", "keypoints", "0 0.5 0.5 0.4 0.4 0.4 0.4 2 0.5 0.6 2 0.6 0.4 1"),
    ],
)
def test_yolo_shapes_round_trip(gt_format, iou_type, row):
    files = {"labels/a.txt": row, "data.yaml": "names: [cat]\nkpt_shape: [3, 3]"}
    parsed = evalsvc.load_ground_truth(
        zip_files(files), gt_format=gt_format, image_sizes="file_name,width,height\na.jpg,90,70"
    )
    stored = round_trip(parsed)
    assert stored.load_shapes(iou_type).annotations.shapes.area[0] > 0
    assert describe_shapes(stored, iou_type) == describe_shapes(parsed, iou_type)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("iou_type", ["bbox", "segm", "keypoints"])
@pytest.mark.parametrize("subset", [{}, {"classes": [1, 3]}])
def test_shapes_give_the_same_report(seed, iou_type, subset):
    document, predictions = make_multi_shape_dataset(seed)
    for annotation in document["annotations"]:
        rle = annotation["segmentation"]
        rle["counts"] = rle["counts"].decode()
    document["annotations"][1]["segmentation"] = [[10, 10, 60, 10, 60, 70], [1, 2, 3, 4]]
    document["annotations"][2]["num_keypoints"] = 0
    assert_same_report(document, select_shape(predictions, iou_type), iou_type=iou_type, **subset)


@pytest.mark.parametrize("seed", range(2))
def test_flags_and_areas_give_the_same_report(seed):
    document, predictions = make_edge_case_dataset(seed)
    document["annotations"][0]["ignore"] = 1
    assert_same_report(document, predictions, honor_ignore=True, duplicates="keep")


def test_oriented_boxes_after_the_first_record_are_stored():
    rotated = {"id": 2, "bbox": [40, 40, 20, 20], "poly": [50, 40, 60, 50, 50, 60, 40, 50]}
    document = codes.make_ground_truth(codes.ANNOTATION, codes.ANNOTATION | rotated)
    stored = round_trip(evalsvc.load_ground_truth(to_bytes(document)))
    assert stored.load_shapes("obb").annotations.shapes.area.tolist() == [400, 200]


def test_oriented_boxes_give_the_same_report():
    assert_same_report(*oriented.make_oriented_dataset(seed=0, crowds=True), iou_type="obb")


@pytest.mark.parametrize("protocol", ["lvis", "coco"])
@pytest.mark.parametrize("subset", [{}, {"classes": [2, 3]}])
def test_lvis_gives_the_same_report(protocol, subset):
    rng = random.Random(0)
    document, predictions = make_multi_shape_dataset(seed=0)
    for annotation in document["annotations"]:
        del annotation["segmentation"]
    for image in document["images"]:
        image["neg_category_ids"] = rng.sample([1, 2, 3, 4], 1)
        image["not_exhaustive_category_ids"] = rng.sample([1, 2, 3, 4], 2)
    for category, frequency in zip(document["categories"], "rcff", strict=True):
        category["frequency"] = frequency
    assert_same_report(document, select_shape(predictions, "bbox"), protocol=protocol, **subset)


@pytest.mark.parametrize("subset", [{}, {"classes": ["cat", "pet"]}])
def test_open_images_gives_the_same_report(subset):
    box = open_images.BOX
    gt_file = open_images.make_ground_truth(
        [open_images.CAT, ("c", "car", box, 0)], labels=[("b", "animal", 0)]
    )
    rows = [(image, name, box, 0.9) for image in "bca" for name in ("cat", "pet", "car")]
    predictions = open_images.format_csv(rows, "Score").encode()
    options = {"protocol": "open_images", "class_map": "identity", "frame": "original"}
    assert_same_report(gt_file, predictions, **options, **subset)


@pytest.mark.parametrize(
    ("segmentation", "error_type"),
    [([[1, 2, 3, 4, 5]], InputError), ([[0, 0, 5, 0, 5, 5]] * 2001, LimitError)],
)
def test_error_of_invalid_shapes_is_raised_on_evaluation(segmentation, error_type):
    document = codes.make_ground_truth(codes.ANNOTATION | {"segmentation": segmentation})
    parsed = evalsvc.load_ground_truth(to_bytes(document))
    stored = round_trip(parsed)
    assert describe_shapes(stored, "segm") == describe_shapes(parsed, "segm")
    assert describe_shapes(stored, "segm")[0] is error_type
    assert evalsvc.evaluate(stored, [codes.TRUE_POSITIVE]).summary.map == pytest.approx(1)


def test_out_of_memory_is_not_stored_as_invalid_shapes():
    def run_out_of_memory(*_):
        try:
            raise MemoryError
        except MemoryError:
            raise InputError("invalid_json", "A reader has wrapped the error.") from None

    parsed = evalsvc.load_ground_truth(to_bytes(codes.GROUND_TRUTH))
    with pytest.raises(InputError, match="wrapped"):
        serialize_ground_truth(replace(parsed, find_shapes=run_out_of_memory))


TRIANGLE = codes.ANNOTATION | {"segmentation": [[10, 10, 30, 10, 30, 30]]}


@pytest.mark.parametrize(
    "change",
    [
        {"bbox": [10, 10, 20, 21]},
        {"area": 401},
        {"iscrowd": 1},
        {"ignore": 1},
        {"segmentation": [[10, 10, 10, 30, 30, 30]]},
        {"keypoints": [15, 15, 2]},
    ],
)
def test_hash_depends_on_each_label(change):
    changed = codes.make_ground_truth(TRIANGLE | change)
    assert compute_hash(changed) != compute_hash(codes.make_ground_truth(TRIANGLE))


def test_hash_is_the_one_that_stores_hold():
    """If this fails, pushing a stored file again creates a version with the same labels."""
    expected = "fcd736b34d1071df77450dd67af041607e80c1de17407a4e4234ec56b2540bb3"
    assert compute_hash(codes.make_ground_truth(TRIANGLE)) == expected


def test_hash_does_not_depend_on_messages():
    """The two errors name different records."""
    invalid = TRIANGLE | {"segmentation": []}
    hashes = [
        compute_hash(codes.make_ground_truth(first, second | {"id": 2}))
        for first, second in [(TRIANGLE, invalid), (invalid, TRIANGLE)]
    ]
    assert hashes[0] == hashes[1]


def test_every_field_is_stored():
    """If this fails, store the new field in ground_truth_file.py, and then list it here."""

    def join_names(dataclass):
        return " ".join(each.name for each in fields(dataclass) if not each.name.startswith("_"))

    assert join_names(GroundTruth) == (
        "annotations images classes unlabelled_images has_no_image_sizes has_ignore_flag "
        "raw_shapes find_shapes raw_area raw_rows available_iou_types native_protocol options "
        "findings"
    )
    assert join_names(Annotations) == (
        "boxes shapes image label area crowd ignored image_count class_count"
    )
    assert join_names(ImageInfoTable) == "ids names records sizes"
    assert join_names(ClassTable) == "ids names records"
    assert NativeProtocol._fields == ("name", "warning", "build_federation")
    assert Federation._fields == (
        "verified",
        "not_exhaustive",
        "ancestors",
        "class_groups",
        "appends_new_copies",
    )


def test_newer_format_is_rejected(monkeypatch):
    parsed = evalsvc.load_ground_truth(to_bytes(codes.GROUND_TRUTH))
    with monkeypatch.context() as patch:
        patch.setattr(ground_truth_file, "FORMAT_VERSION", 2)
        content = serialize_ground_truth(parsed).content
    assert json.loads(np.load(io.BytesIO(content))["header"].tobytes())["format_version"] == 2
    with pytest.raises(UnavailableError, match="format_version=2"):
        deserialize_ground_truth(content, parsed.options, [])
