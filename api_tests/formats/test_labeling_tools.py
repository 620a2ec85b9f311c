"""Exports of labeling tools give pycocotools' metrics for the same shapes in COCO format."""

import base64
import io
import json
from itertools import groupby

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

import evalsvc
from api_tests.support.histories import capture_error
from api_tests.support.reference import run_pycocotools
from api_tests.support.scenes import get_finding_codes
from api_tests.support.service import to_bytes
from api_tests.support.writers import zip_files
from evalsvc.evaluation.inputs import to_ground_truth
from evalsvc.schemas.options import GroundTruthOptions

WIDTH, HEIGHT = 200, 100
RNG = np.random.default_rng(0)
POLYGONS = [RNG.integers(0, 50, (5, 2)) + RNG.integers(0, 50, 2) for _ in range(8)]


def make_record(points, **fields):
    low, high = points.min(axis=0), points.max(axis=0)
    box = [*low.tolist(), *(high - low).tolist()]
    (rle,) = coco_mask.frPyObjects([points.ravel().tolist()], HEIGHT, WIDTH)
    rle["counts"] = rle["counts"].decode()
    return {"image_id": "a", "category_id": "cat", "bbox": box, "segmentation": rle, **fields}


def make_coco_document(annotations):
    return {
        "images": [{"id": "a", "width": WIDTH, "height": HEIGHT}],
        "categories": [{"id": "cat", "name": "cat"}],
        "annotations": [
            {"id": n, "area": 99, "iscrowd": 0} | each for n, each in enumerate(annotations, 1)
        ],
    }


GROUND_TRUTH = make_coco_document(map(make_record, POLYGONS))
PREDICTIONS = [
    make_record(polygon + RNG.normal(0, 1.5, (5, 2)), score=RNG.random()) for polygon in POLYGONS
]


def make_cvat_xml(*shapes):
    image = f'<image name="a.jpg" width="{WIDTH}" height="{HEIGHT}">{"".join(shapes)}</image>'
    return f"<annotations>{image}</annotations>".encode()


def make_cvat_polygon(points, extra=""):
    return f'<polygon label="cat" {extra} points="{";".join(f"{x},{y}" for x, y in points)}"/>'


def make_voc_xml(*objects):
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    inner = "".join(f"<object><name>cat</name>{annotation}</object>" for annotation in objects)
    return f"<annotation><filename>a.jpg</filename>{size}{inner}<object/></annotation>".encode()


def make_voc_polygon(points):
    tags = (f"<x{n}>{x}</x{n}><y{n}>{y}</y{n}>" for n, (x, y) in enumerate(points, 1))
    return f"<polygon>{''.join(tags)}</polygon>"


def make_labelme_json(*shapes, name="a"):
    image_fields = {"imagePath": f"..\\{name}.jpg", "imageWidth": WIDTH, "imageHeight": HEIGHT}
    return to_bytes({"shapes": [{"label": "cat"} | shape for shape in shapes]} | image_fields)


SIZE = {"original_width": WIDTH, "original_height": HEIGHT}
UPLOADED = {"image": "/data/upload/3/0a1b2c3d-a.jpg"}
PERCENTAGES = [
    {"points": (100 * polygon / [WIDTH, HEIGHT]).tolist(), "polygonlabels": ["cat"]}
    for polygon in POLYGONS
]


def make_annotation(*values):
    return {"result": [SIZE | {"value": value} for value in values]}


def make_label_studio_tasks(*annotations):
    return [{"data": UPLOADED, "annotations": list(annotations)}]


POLYGON_EXPORTS = {
    "cvat": make_cvat_xml(*map(make_cvat_polygon, POLYGONS)),
    "voc": make_voc_xml(*map(make_voc_polygon, POLYGONS)),
    "labelme": zip_files(
        {
            "a.json": make_labelme_json(*({"points": polygon.tolist()} for polygon in POLYGONS)),
            "b.json": make_labelme_json(name="b"),
            "settings.json": "[]",
        }
    ),
    "label studio": to_bytes(make_label_studio_tasks(make_annotation(*PERCENTAGES))),
    "json-min": to_bytes([UPLOADED | {"id": 1, "label": [SIZE | value for value in PERCENTAGES]}]),
}


def load_boxes(ground_truth):
    return to_ground_truth(ground_truth, GroundTruthOptions()).annotations.boxes.xywh


@pytest.mark.parametrize("iou_type", ["bbox", "segm"])
@pytest.mark.parametrize("tool", POLYGON_EXPORTS)
def test_polygons_match_pycocotools(tool, iou_type):
    report = evalsvc.evaluate(POLYGON_EXPORTS[tool], PREDICTIONS, iou_type=iou_type)
    expected = run_pycocotools(GROUND_TRUTH, PREDICTIONS, iou_type).stats[0]
    assert 0 < expected < 1
    assert report.summary.map == pytest.approx(expected)


@pytest.mark.parametrize("tool", POLYGON_EXPORTS)
def test_corrupted_files_load_or_raise_input_error(tool):
    rng = np.random.default_rng(1)
    error_count = 0
    for _ in range(60):
        corrupted = bytearray(POLYGON_EXPORTS[tool])
        corrupted[rng.integers(len(corrupted))] = rng.choice([*b'",-9e{<x '])
        try:
            evalsvc.load_ground_truth(bytes(corrupted)).load_shapes("segm")
        except evalsvc.InputError:
            error_count += 1
    assert error_count


@pytest.mark.parametrize("tool", ["cvat", "labelme"])
@pytest.mark.parametrize(("top", "height"), [(7, 20), (0, HEIGHT), (80, 20)])
def test_bitmaps_keep_every_pixel(tool, top, height):
    patch = np.random.default_rng(top).random((height, 30)) < 0.7
    if tool == "cvat":
        runs = [0] * int(patch[0, 0]) + [len(list(run)) for _, run in groupby(patch.ravel())]
        box = f'left="170" top="{top}" width="30" height="{height}"'
        ground_truth = make_cvat_xml(f'<mask label="cat" rle="{str(runs)[1:-1]}" {box}/>')
    else:
        png = io.BytesIO()
        Image.fromarray(patch).save(png, "PNG")
        shape = {"shape_type": "mask", "mask": base64.b64encode(png.getvalue()).decode()}
        ground_truth = make_labelme_json(shape | {"points": [[170, top], [199, top + height - 1]]})
    full_mask = np.zeros((HEIGHT, WIDTH), np.uint8, order="F")
    full_mask[top : top + height, 170:] = patch
    rle = {"size": [HEIGHT, WIDTH], "counts": coco_mask.encode(full_mask)["counts"].decode()}
    predictions = [{"image_id": "a", "category_id": "cat", "segmentation": rle, "score": 1}]
    report = evalsvc.evaluate(ground_truth, predictions, iou_type="segm", iou_thresholds=[0.9999])
    assert report.summary.map == pytest.approx(1)


ROTATED_COCO = make_coco_document(
    [
        {
            "image_id": "a",
            "category_id": "cat",
            "bbox": [80, 40, 40, 20],
            "attributes": {"rotation": 30},
        }
    ]
)
# 40 x 20, rotated by 30 degrees
ENCLOSING = [40 * 3**0.5 / 2 + 10, 20 + 20 * 3**0.5 / 2]


@pytest.mark.parametrize(
    "ground_truth",
    [
        ROTATED_COCO,
        make_cvat_xml('<box label="cat" xtl="80" ytl="40" xbr="120" ybr="60" rotation="30"/>'),
        make_voc_xml(
            "<robndbox><cx>100</cx><cy>50</cy><w>40</w><h>20</h>"
            f"<angle>{np.pi / 6}</angle></robndbox>"
        ),
    ],
    ids=["coco", "cvat", "voc"],
)
def test_a_rotated_box_is_its_enclosing_box(ground_truth):
    corner = [100 - ENCLOSING[0] / 2, 50 - ENCLOSING[1] / 2]
    assert load_boxes(ground_truth)[0] == pytest.approx([*corner, *ENCLOSING])
    assert "rotated_boxes" in get_finding_codes(evalsvc.evaluate(ground_truth, []))


def test_label_studio_rotates_box_about_top_left_corner():
    box = {"x": 40, "y": 40, "width": 20, "height": 20, "rotation": 30, "rectanglelabels": ["cat"]}
    assert load_boxes(make_label_studio_tasks(make_annotation(box)))[0] == pytest.approx(
        [70, 40, *ENCLOSING]
    )


def test_label_studio_uses_one_annotation_of_each_task():
    cancelled = make_annotation() | {"was_cancelled": True}
    ground_truth = make_label_studio_tasks(
        make_annotation(*PERCENTAGES), make_annotation(*PERCENTAGES[:2]), cancelled
    )
    ground_truth.append({"data": {"image": "b.jpg"}, "annotations": []})
    assert len(load_boxes(ground_truth)) == 2
    assert {"several_annotations", "unlabelled_tasks"} <= {
        *get_finding_codes(evalsvc.evaluate(ground_truth, []))
    }


def test_rectangles_circles_and_ellipses_convert_to_boxes():
    rectangle = {"shape_type": "rectangle", "points": [[30, 20], [10, 5]]}
    circle = {"shape_type": "circle", "points": [[50, 50], [53, 54]]}
    line = {"shape_type": "line", "points": [[0, 0], [5, 5]]}
    assert load_boxes(make_labelme_json(rectangle, circle, line)).tolist() == [
        [10, 5, 20, 15],
        [45, 45, 10, 10],
    ]
    ellipse = '<ellipse label="cat" cx="50" cy="50" rx="20" ry="5" rotation="90"/>'
    assert load_boxes(make_cvat_xml(ellipse)).tolist() == [[45, 30, 10, 40]]
    error = capture_error(
        evalsvc.evaluate, make_labelme_json(circle, rectangle), [], iou_type="segm"
    )
    assert "shapes[1]: the mask is missing" in error.detail


def test_grouped_polygons_are_one_object():
    ground_truth = make_cvat_xml(
        *(make_cvat_polygon(polygon, 'group_id="1"') for polygon in POLYGONS[:2])
    )
    assert load_boxes(ground_truth).tolist() == [make_record(np.vstack(POLYGONS[:2]))["bbox"]]


def test_cvat_masks_are_not_crowds():
    def make_crowd_document(**fields):
        return make_coco_document(
            make_record(each, iscrowd=int(n > 1), **fields) for n, each in enumerate(POLYGONS)
        )

    predictions = PREDICTIONS[:3]
    as_objects = pytest.approx(run_pycocotools(GROUND_TRUTH, predictions).stats[0])
    as_crowds = pytest.approx(run_pycocotools(make_crowd_document(), predictions).stats[0])
    exported = make_crowd_document(attributes={"occluded": False})
    report = evalsvc.evaluate(exported, predictions)
    assert (report.summary.map, get_finding_codes(report)[0]) == (as_objects, "masks_as_objects")
    assert evalsvc.evaluate(exported, predictions, crowd_masks="crowds").summary.map == as_crowds

    report = evalsvc.evaluate(make_crowd_document(), predictions)
    assert (report.summary.map, get_finding_codes(report)[0]) == (as_crowds, "masks_as_crowds")
    assert (
        evalsvc.evaluate(make_crowd_document(), predictions, **report.findings[0].fix).summary.map
        == as_objects
    )


@pytest.mark.parametrize("duckdb_min_bytes", [0, 1 << 30])
def test_rle_counts_as_bytes_repr_are_decoded(monkeypatch, duckdb_min_bytes):
    monkeypatch.setattr("evalsvc.formats.json.columns._DUCKDB_MIN_BYTES", duckdb_min_bytes)
    predictions = json.loads(json.dumps(PREDICTIONS))
    for prediction in predictions:
        prediction["segmentation"]["counts"] = str(prediction["segmentation"]["counts"].encode())
    assert any("\\" in prediction["segmentation"]["counts"] for prediction in predictions)
    expected = run_pycocotools(GROUND_TRUTH, PREDICTIONS, "segm").stats[0]
    assert evalsvc.evaluate(
        GROUND_TRUTH, predictions, iou_type="segm"
    ).summary.map == pytest.approx(expected)


def encode_brush_mask(canvas):
    """Encode an RGBA `canvas` with both of Label Studio's run types."""
    length_widths = [3, 4, 8, 16]
    bits = f"{canvas.size:032b}{7:05b}" + "".join(
        f"{length_width - 1:04b}" for length_width in length_widths
    )
    runs = [(value, len(list(run))) for value, run in groupby(canvas.ravel().tolist())]
    for are_single, group in groupby(runs, key=lambda run: run[1] == 1):
        if are_single:
            values = [f"{value:08b}" for value, _ in group]
            bits += f"011{len(values) - 1:016b}{''.join(values)}"
            continue
        for value, length in group:
            for part in np.diff([*range(0, length, 2**16), length]).tolist():
                choice = next(n for n, width in enumerate(length_widths) if part <= 2**width)
                bits += f"1{choice:02b}{part - 1:0{length_widths[choice]}b}{value:08b}"
    packed = np.packbits([int(bit) for bit in bits]).tolist()
    return {"format": "rle", "rle": packed, "brushlabels": ["cat"]}


@pytest.mark.parametrize("color", [(255, 255, 255), (0, 90, 0)])
@pytest.mark.parametrize(
    "patch", [np.s_[7:27, 30:60], np.s_[:, 170:], np.s_[80:, :], np.s_[:1, :3]], ids=str
)
def test_brush_masks_keep_every_pixel(patch, color):
    canvas = np.zeros((HEIGHT, WIDTH, 4), np.uint8)
    canvas[patch] = (*color, 255)
    alpha = canvas[..., 3]
    alpha[patch] = np.random.default_rng(2).choice([0, 40, 255, 255], alpha[patch].shape)
    rle = coco_mask.encode(np.asfortranarray(alpha > 0, np.uint8))
    rle["counts"] = rle["counts"].decode()
    predictions = [{"image_id": "a", "category_id": "cat", "segmentation": rle, "score": 1}]
    json_min_export = [UPLOADED | {"id": 1, "tag": [SIZE | encode_brush_mask(canvas)]}]
    for ground_truth in (
        make_label_studio_tasks(make_annotation(encode_brush_mask(canvas))),
        json_min_export,
    ):
        assert load_boxes(ground_truth).tolist() == [coco_mask.toBbox(rle).tolist()]
        report = evalsvc.evaluate(
            ground_truth, predictions, iou_type="segm", iou_thresholds=[0.99999]
        )
        assert report.summary.map == pytest.approx(1)


FULL_BRUSH_MASK = encode_brush_mask(np.full((HEIGHT, WIDTH, 4), 255))


def test_empty_brush_mask_is_skipped():
    ground_truth = make_label_studio_tasks(
        make_annotation(encode_brush_mask(np.zeros((HEIGHT, WIDTH, 4), int)), FULL_BRUSH_MASK)
    )
    assert load_boxes(ground_truth).tolist() == [[0, 0, WIDTH, HEIGHT]]
    assert "shapes_skipped" in get_finding_codes(evalsvc.evaluate(ground_truth, []))


@pytest.mark.parametrize(
    ("value", "expected_message"),
    [
        (
            FULL_BRUSH_MASK | {"rle": FULL_BRUSH_MASK["rle"][:-2]},
            "region 0 has a corrupt mask: rle is truncated",
        ),
        (FULL_BRUSH_MASK | {"rle": []}, "region 0 has a corrupt mask: rle is truncated"),
        (FULL_BRUSH_MASK | {"rle": [300]}, "region 0 value.rle[0] is invalid"),
        (encode_brush_mask(np.ones((9, 9, 4), int)), "rle has 324 values, but its image has 80000"),
        ({"imageDataURL": "data:image/png;base64,", "bitmasklabels": ["cat"]}, "is a bitmask"),
        ({"vertices": [], "vectorlabels": ["cat"]}, "is a vector"),
    ],
)
def test_invalid_label_studio_region_is_rejected(value, expected_message):
    assert (
        expected_message
        in capture_error(load_boxes, make_label_studio_tasks(make_annotation(value))).detail
    )


@pytest.mark.parametrize("options", [{}, {"images": "predicted"}])
def test_unlabeled_task_is_not_evaluated(options):
    box = {"x": 10, "y": 10, "width": 20, "height": 20, "rectanglelabels": ["cat"]}
    predictions = [
        {"image_id": name, "category_id": "cat", "bbox": [20, 10, 40, 20], "score": score}
        for name, score in [("a", 0.5), ("b", 0.9)]
    ]

    def compute_map(ground_truth):
        return evalsvc.evaluate(ground_truth, predictions, **options).summary.map

    def make_json_export(*annotations):
        other = {"data": {"image": "b.jpg"}, "annotations": list(annotations)}
        return [*make_label_studio_tasks(make_annotation(box)), other]

    def make_json_min_export(annotation_id):
        other = {"image": "b.jpg", "id": 2, "annotation_id": annotation_id}
        return [UPLOADED | {"id": 1, "annotation_id": 1, "label": [SIZE | box]}, other]

    assert [
        compute_map(make_json_export()),
        compute_map(make_json_min_export(None)),
    ] == pytest.approx([1, 1])
    assert [
        compute_map(make_json_export(make_annotation())),
        compute_map(make_json_min_export(2)),
    ] == pytest.approx([0.5, 0.5])


def test_images_without_predictions_are_counted_among_the_labelled_tasks():
    box = {"x": 10, "y": 10, "width": 20, "height": 20, "rectanglelabels": ["cat"]}
    tasks = [{"data": {"image": "a.jpg"}, "annotations": []}]
    tasks += [
        {"data": {"image": f"{name}.jpg"}, "annotations": [make_annotation(box)]} for name in "bcd"
    ]
    predictions = [{"image_id": "b", "category_id": "cat", "bbox": [20, 10, 40, 20], "score": 0.5}]
    report = evalsvc.evaluate(tasks, predictions)
    assert report.image_count == 3
    fixes = {finding.code: finding.fix for finding in report.findings}
    assert fixes["images_without_predictions"] == {"images": "predicted"}


def test_mask_area_is_pixel_count():
    thin_polygon = make_labelme_json({"points": [[0, 0], [5, 0], [95, 90], [90, 90]]})
    as_mask = evalsvc.evaluate(thin_polygon, [], iou_type="segm").summary
    assert (as_mask.ap_small, as_mask.ap_medium) == (0, None)
    as_box = evalsvc.evaluate(thin_polygon, []).summary
    assert (as_box.ap_small, as_box.ap_medium) == (None, 0)


BOX = {"x": 10, "y": 10, "width": 20, "height": 20}
CAT_BOX = BOX | {"rectanglelabels": ["cat"]}


@pytest.mark.parametrize("host", ["", "https://studio.example:8080"])
@pytest.mark.parametrize(
    ("url", "expected_name"),
    [
        ("/data/local-files?d=cam%201/a.jpg", "cam 1/a.jpg"),
        ("/data/local-files/?d=cam/a.jpg", "cam/a.jpg"),
        ("/storage-data/uploaded/?filepath=upload/1/0a1b2c3d-a.jpg", "a.jpg"),
        ("/storage-data/uploaded/?filepath=upload%2F1%2F0a1b2c3d-a.jpg", "a.jpg"),
        ("/data/upload/12/0a1b2c3d-a.jpg?token=1", "a.jpg"),
        ("upload/1/0a1b2c3d-a.jpg", "a.jpg"),
    ],
)
def test_label_studio_image_paths(host, url, expected_name):
    image = f"{host}/{url.lstrip('/')}" if host else url
    tasks = [{"data": {"image": image}, "annotations": [make_annotation(CAT_BOX)]}]
    assert evalsvc.load_ground_truth(tasks).images.names == [expected_name]


@pytest.mark.parametrize("annotation_ids", [(3, 2, 1), (1, 3, 2)])
def test_json_min_uses_the_newest_annotation(annotation_ids):
    rows = [
        UPLOADED | {"id": 1, "annotation_id": n, "label": [SIZE | CAT_BOX | {"x": n}]}
        for n in annotation_ids
    ]
    assert load_boxes(rows).tolist() == [[6, 10, 40, 20]]


def test_json_min_merges_results_only_across_controls():
    boxes = [SIZE | BOX, SIZE | BOX, SIZE | BOX | {"x": 50}]
    labels = [box | {"labels": [name]} for box, name in zip(boxes[::-1], "abc", strict=True)]
    choices = [boxes[2] | {"choices": ["red", "large"]}]
    ground_truth = evalsvc.load_ground_truth(
        [UPLOADED | {"id": 1, "box": boxes, "label": labels, "attribute": choices}]
    )
    names = [ground_truth.classes.names[label] for label in ground_truth.annotations.label]
    assert names == ["b", "c", "a"]
    assert ground_truth.annotations.boxes.xywh[:, 0].tolist() == [20, 20, 100]


def test_json_min_result_without_image_size_is_rejected():
    rows = [UPLOADED | {"id": 1, "label": [SIZE | CAT_BOX, CAT_BOX]}]
    assert "region 1 has no original_width" in capture_error(load_boxes, rows).detail


@pytest.mark.parametrize(
    ("result", "expected_codes"),
    [
        ({"value": CAT_BOX}, []),
        ({"value": BOX}, ["unlabelled_regions"]),
        ({"value": BOX | {"rectanglelabels": ["cat", "dog"]}}, ["several_labels"]),
        ({"value": CAT_BOX, "item_index": 1}, ["several_images"]),
        ({"value": {"choices": ["night"]}}, ["shapes_skipped"]),
    ],
)
def test_label_studio_reports_what_it_cannot_represent(result, expected_codes):
    tasks = make_label_studio_tasks(
        {"result": [SIZE | {"value": CAT_BOX | {"x": 60}}, SIZE | result]}
    )
    assert [each.code for each in evalsvc.load_ground_truth(tasks).findings] == expected_codes


def test_label_studio_first_task_may_lack_annotations():
    skipped = make_annotation() | {"skipped": True}
    tasks = make_label_studio_tasks(make_annotation(CAT_BOX), skipped)
    assert len(load_boxes([{"data": {"image": "b.jpg"}}, *tasks])) == 1


@pytest.mark.parametrize(
    ("points", "covered", "source"),
    [
        ([[10.7, 20.4], [15.2, 25.6]], np.s_[20:26, 11:17], np.s_[:, :]),
        ([[-1.7, -0.6], [3.3, 4.4]], np.s_[:5, :4], np.s_[1:, 2:]),
        ([[10, 20], [13, 24]], np.s_[20:25, 10:14], np.s_[:5, :4]),
    ],
    ids=["fractional", "outside", "cropped"],
)
def test_labelme_mask_origin_is_rounded(points, covered, source):
    patch = np.random.default_rng(0).random((6, 6)) < 0.7
    Image.fromarray(patch).save(png := io.BytesIO(), "PNG")
    shape = {"shape_type": "mask", "mask": base64.b64encode(png.getvalue()).decode()}
    full_mask = np.zeros((HEIGHT, WIDTH), np.uint8, order="F")
    full_mask[covered] = patch[source]
    rle = coco_mask.encode(full_mask)
    predictions = [{"image_id": "a", "category_id": "cat", "segmentation": rle, "score": 1}]
    ground_truth = make_labelme_json(shape | {"points": points})
    report = evalsvc.evaluate(ground_truth, predictions, iou_type="segm", iou_thresholds=[0.9999])
    assert report.summary.map == pytest.approx(1)


def test_unrelated_json_among_labelme_files_is_listed_in_a_finding():
    findings = evalsvc.load_ground_truth(POLYGON_EXPORTS["labelme"]).findings
    assert '"settings.json"' in {each.code: each.message for each in findings}["files_skipped"]
