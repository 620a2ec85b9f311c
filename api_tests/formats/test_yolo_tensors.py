import io
import math
from typing import get_args

import numpy as np
import pytest

import evalsvc
from api_tests.support.scenes import get_finding_codes
from evalsvc.formats.yolo_tensors.layouts import decode_heads
from evalsvc.schemas.option_types import YoloLayout

ANCHORS = [
    [10, 13],
    [16, 30],
    [33, 23],
    [30, 61],
    [62, 45],
    [59, 119],
    [116, 90],
    [156, 198],
    [373, 326],
]
GROUND_TRUTH = {
    "images": [{"id": 7, "file_name": "a.jpg", "width": 832, "height": 416}],
    "categories": [{"id": 0}, {"id": 1}],
    "annotations": [{"image_id": 7, "category_id": 1, "bbox": [244, 19, 248, 90]}],
}
OPTIONS = {"anchors": ANCHORS, "frame": "letterbox:416x416"}


def make_npz(**arrays):
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()


def make_heads():
    coarse, middle, fine = (np.full((side, side, 3, 7), -20.0) for side in (13, 26, 52))
    # Stride 16, row 8, column 11, anchor 62 x 45: centre (184, 136), size 124 x 45.
    middle[8, 11, 1] = [0, 0, math.log(2), 0, 0, -20, math.log(4)]
    middle[8, 12, 1] = [-9, 0, math.log(2), 0, -1, -20, 0]  # a weaker neighbour, for NMS
    return [coarse, middle, fine]


def test_a_416_input_has_10647_candidates():
    decoded = decode_heads(make_heads(), np.array(ANCHORS), np.array([416.0, 416]), "v3_heads")
    assert sum(slots.objectness.size for slots in decoded) == 10_647
    assert decoded[1].centre[8, 11, 1].tolist() == [184, 136]


@pytest.mark.parametrize("layout", ["named", "batched", "decoded"])
def test_decoding_applies_nms_and_removes_letterbox(layout):
    content = {
        "named": make_npz(**{f"a.jpg/{n}": head for n, head in enumerate(make_heads())}),
        "batched": make_npz(
            image_id=[7], **{f"head{n}": head[None] for n, head in enumerate(make_heads())}
        ),
        "decoded": make_npz(
            a=np.array([[184, 136, 124, 45, 0, 0.4], [190, 136, 124, 45, 0, 0.1]]).T
        ),
    }[layout]
    detections = evalsvc.load_predictions(
        content, GROUND_TRUTH, **OPTIONS
    ).interpretation.predictions.detections
    assert (detections.label.tolist(), detections.score.tolist()) == ([1], [pytest.approx(0.4)])
    np.testing.assert_allclose(detections.boxes.xywh, [GROUND_TRUTH["annotations"][0]["bbox"]])


@pytest.mark.parametrize(
    ("content", "options", "pattern"),
    [
        (make_npz(a=make_heads()[0]), {}, "3 anchors"),
        (make_npz(a=np.array([{}], object)), OPTIONS, "pickle"),
        (make_npz(a=np.full((6, 3), np.nan)), OPTIONS, "NaN"),
        (make_npz(a=np.full((300, 6), 50.0)), OPTIONS, "class scores"),
        (
            make_npz(a=np.zeros((9, 7))),
            {"yolo_layout": "end_to_end"},
            "do not match yolo_layout=end_to_end",
        ),
        (make_npz(image_id=[7, 8], head=make_heads()[0][None]), OPTIONS, "a row for each"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_tensors_are_rejected(content, options, pattern):
    with pytest.raises(evalsvc.InputError, match=pattern):
        evalsvc.evaluate(GROUND_TRUTH, content, **options)


def compute_logit(probability):
    return np.log(probability / (1 - probability))


def make_perfect_output(layout, annotations):
    """Encode `annotations` for a 640 x 480 image letterboxed to 640 x 640: 3 classes, 1 anchor."""
    box = np.array([each["bbox"] for each in annotations], float)
    box[:, 1] += 80
    corner, size = box[:, :2], box[:, 2:]
    center = corner + size / 2
    label = np.array([each["category_id"] for each in annotations], int)
    classes = np.eye(3)[label] * 0.9
    confidence = np.full(len(label), 0.9)
    if layout.endswith("heads"):
        cell, cell_offset = np.divmod(center / 8, 1)
        if layout == "v3_heads":
            position = [compute_logit(cell_offset.clip(0.001, 0.999)), np.log(size / 100)]
        else:
            position = [
                compute_logit((cell_offset + 0.5) / 2),
                compute_logit(np.sqrt(size / 100) / 2),
            ]
        head = np.full((80, 80, 1, 8), -20.0)
        column, row = cell.astype(int).T
        head[row, column, 0] = np.column_stack([*position, confidence, 20 * np.sign(classes - 0.5)])
        return head
    rows = np.column_stack(
        {
            "v8_columns": [center, size, classes],
            "v5_rows": [center, size, confidence, classes],
            "end_to_end": [corner, corner + size, confidence, label],
            "rt_detr": [center / 640, size / 640, classes],
        }[layout]
    )
    rows = np.pad(rows, [(0, 20), (0, 0)])
    return rows.T if layout == "v8_columns" else rows


def make_ground_truth():
    rng = np.random.default_rng(0)
    return {
        "images": [{"id": image, "width": 640, "height": 480} for image in range(10)],
        "categories": [{"id": label} for label in range(3)],
        "annotations": [
            {
                "image_id": image,
                "category_id": int(rng.integers(3)),
                "bbox": [150 * position, rng.uniform(0, 300), *rng.uniform(30, 140, 2)],
            }
            for image in range(10)
            for position in range(4)
        ],
    }


@pytest.mark.parametrize("anchors_first", [False, True])
@pytest.mark.parametrize("layout", get_args(YoloLayout))
@pytest.mark.sweep
def test_layout_is_detected_without_a_declared_frame(layout, anchors_first):
    ground_truth = make_ground_truth()
    arrays = {}
    for image in range(10):
        output = make_perfect_output(layout, ground_truth["annotations"][4 * image : 4 * image + 4])
        if anchors_first and output.ndim == 4:
            output = np.moveaxis(output, 2, 0)
        arrays[f"{image}/output"] = output[None]
    options = {"anchors": [[100, 100]], "input_size": "640x640"}
    with pytest.raises(evalsvc.InputError) as raised:
        evalsvc.evaluate(ground_truth, make_npz(**arrays), **options)
    report = evalsvc.evaluate(ground_truth, make_npz(**arrays), **options, **raised.value.fix)
    assert report.summary.map == pytest.approx(1)
    assert report.options.yolo_layout == layout
    assert "yolo_layout_unclear" not in get_finding_codes(report)


def make_untrained_output(layout, image, score):
    """Return `make_perfect_output` for random boxes of one class, with scores scaled by `score`."""
    rng = np.random.default_rng(image)
    annotations = [
        {"category_id": 1, "bbox": [*rng.uniform(0, 300, 2), *rng.uniform(5, 20, 2)]}
        for _ in range(4)
    ]
    output = make_perfect_output(layout, annotations)
    rows = output.T if layout == "v8_columns" else output
    if not layout.endswith("heads"):
        rows[:, 4 : 5 if layout == "end_to_end" else None] *= score
    return output


@pytest.mark.parametrize("score", [1, 1e-4], ids=["random boxes", "below min_score"])
@pytest.mark.parametrize("layout", sorted(set(get_args(YoloLayout)) - {"v5_heads"}))
def test_untrained_and_trained_outputs_get_the_same_options(layout, score):
    ground_truth = make_ground_truth()
    annotations = ground_truth["annotations"]
    trained = {
        str(n): make_perfect_output(layout, annotations[4 * n : 4 * n + 4]) for n in range(10)
    }
    untrained = {str(n): make_untrained_output(layout, n, score) for n in range(10)}
    options = {"anchors": [[100, 100]], "frame": "letterbox:640x640"}
    last, first = (
        evalsvc.evaluate(ground_truth, make_npz(**arrays), **options)
        for arrays in (trained, untrained)
    )
    assert (first.summary.map, last.summary.map) == pytest.approx((0, 1))
    assert first.options == last.options
    assert first.options.yolo_layout == layout


def test_layout_that_only_scores_better_is_offered_and_not_applied():
    ground_truth = make_ground_truth()
    annotations = ground_truth["annotations"]
    content = make_npz(
        **{
            str(n): make_perfect_output("v5_heads", annotations[4 * n : 4 * n + 4])
            for n in range(10)
        }
    )
    with pytest.raises(evalsvc.InputError, match="do not match yolo_layout=v3_heads") as raised:
        evalsvc.evaluate(ground_truth, content, anchors=[[100, 100]], frame="letterbox:640x640")
    assert raised.value.fix == {"yolo_layout": "v5_heads"}


def test_ambiguous_layout_is_reported():
    ground_truth = GROUND_TRUTH | {
        "annotations": [{"image_id": 7, "category_id": 1, "bbox": [700, 300, 9, 9]}]
    }
    content = make_npz(**{f"a.jpg/{n}": head for n, head in enumerate(make_heads())})
    report = evalsvc.evaluate(ground_truth, content, **OPTIONS)
    (finding,) = (each for each in report.findings if each.code == "yolo_layout_unclear")
    assert finding.fix == {"yolo_layout": "v3_heads"}
    assert finding.code not in get_finding_codes(
        evalsvc.evaluate(ground_truth, content, **OPTIONS, **finding.fix)
    )
