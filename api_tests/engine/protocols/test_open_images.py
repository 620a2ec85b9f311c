"""The Open Images protocol against a brute-force reference implementation and worked examples."""

import json
import random

import pytest

import evalsvc
from api_tests.support.brute_force import compute_box_iou
from api_tests.support.scenes import get_finding_codes
from api_tests.support.writers import zip_files

ANCESTORS = {
    "cat": ["pet", "animal"],
    "dog": ["pet", "animal"],
    "pet": ["animal"],
    "animal": [],
    "car": [],
}


def make_node(name, *children):
    return {"LabelName": name, "Subcategory": list(children)}


HIERARCHY = make_node(
    "entity",
    make_node("animal", make_node("pet", make_node("cat"), make_node("dog"))),
    make_node("car"),
)


def format_csv(rows, last_column):
    lines = [f"ImageID,LabelName,XMin,XMax,YMin,YMax,{last_column}"]
    for image, label, (x, y, w, h), value in rows:
        lines.append(f"{image},{label},{x},{x + w},{y},{y + h},{value}")
    return "\n".join(lines)


def make_ground_truth(annotations, labels=(), hierarchy=HIERARCHY):
    verified = "".join(f"{image},verification,{label},{flag}\n" for image, label, flag in labels)
    return zip_files(
        {
            "validation-annotations-bbox.csv": format_csv(annotations, "IsGroupOf"),
            "validation-imagelabels.csv": f"ImageID,Source,LabelName,Confidence\n{verified}",
            "bbox_labels_600_hierarchy.json": json.dumps(hierarchy),
            "class-descriptions-boxable.csv": "cat,Cat\ndog,Dog\n",
        }
    )


def evaluate_csv(gt_file, predictions, **options):
    options = {"protocol": "open_images", "class_map": "identity", "frame": "original"} | options
    return evalsvc.evaluate(gt_file, format_csv(predictions, "Score").encode(), **options)


def quantize_box(box):
    """Round to multiples of 1/1024, so that a box inside two groups is an exact IoU tie."""
    return [round(value * 1024) / 1024 for value in box]


def compute_reference_ap(name, annotations, labels, predictions):
    class_annotations = [each for each in annotations if name in (each[1], *ANCESTORS[each[1]])]
    verified_images = {each[0] for each in class_annotations}
    verified_images |= {
        image for image, label, flag in labels if flag and name in (label, *ANCESTORS[label])
    }
    verified_images |= {
        image for image, label, flag in labels if not flag and label in (name, *ANCESTORS[name])
    }
    matched_rows = set()
    tp_flags = []
    for image, label, box, _ in sorted(predictions, key=lambda each: -each[3]):
        if label != name or image not in verified_images:
            continue

        def find_best_match(is_group, image=image, box=box):
            rows = [
                n
                for n, each in enumerate(class_annotations)
                if each[0] == image and each[3] == is_group
            ]
            overlaps = [
                (compute_box_iou(box, class_annotations[n][2], is_crowd=is_group), n) for n in rows
            ]
            overlap, row = max(overlaps, key=lambda each: each[0], default=(0, None))
            return row if overlap >= 0.5 else None

        single, group = find_best_match(0), find_best_match(1)
        if single is not None and single not in matched_rows:
            matched_rows.add(single)
            tp_flags.append(True)
        elif group is None:
            tp_flags.append(False)
        elif group not in matched_rows:
            matched_rows.add(group)
            tp_flags.append(True)
    precisions = [sum(tp_flags[: n + 1]) / (n + 1) for n in range(len(tp_flags))]
    return sum(
        max(precisions[n:]) for n, is_true_positive in enumerate(tp_flags) if is_true_positive
    ) / len(class_annotations)


@pytest.mark.parametrize("seed", range(8))
def test_equals_reference_implementation(seed):
    rng = random.Random(seed)
    images = [f"img{letter}" for letter in "abcdefghij"]

    def sample_box(size):
        sides = [rng.uniform(0.1, size) for _ in "wh"]
        return quantize_box([rng.uniform(0, 0.4), rng.uniform(0, 0.4), *sides])

    annotations = []
    for _ in range(40):
        is_group = int(rng.random() < 0.25)
        annotations.append(
            (
                rng.choice(images[:8]),
                rng.choice([*ANCESTORS]),
                sample_box(0.3 + 0.3 * is_group),
                is_group,
            )
        )
    labels = [(image, rng.choice([*ANCESTORS]), rng.randrange(2)) for image in images]
    predictions = [
        (rng.choice(images), rng.choice([*ANCESTORS]), sample_box(0.3), rng.random())
        for _ in range(80)
    ]
    for image, label, true_box, _ in annotations * 2:
        jittered = quantize_box([abs(value + rng.gauss(0, 0.02)) for value in true_box])
        predictions.append((image, rng.choice([label, *ANCESTORS[label]]), jittered, rng.random()))

    report = evaluate_csv(make_ground_truth(annotations, labels), predictions)
    expected = {
        name: compute_reference_ap(name, annotations, labels, predictions) for name in ANCESTORS
    }
    assert {each.id: each.ap for each in report.classes} == pytest.approx(expected, abs=1e-12)
    assert {"Cat", "car"} <= {each.name for each in report.classes}


BOX = [0.1, 0.1, 0.2, 0.2]
CAT = ("a", "cat", BOX, 0)


def test_a_file_that_is_already_expanded_is_not_expanded_again():
    predictions = [("a", name, BOX, 0.9) for name in ("cat", "pet", "animal")]
    expanded = [(*each[:3], 0) for each in predictions]
    report = evaluate_csv(make_ground_truth(expanded), predictions)
    assert report.summary.map == pytest.approx(1)
    assert "hierarchy_already_applied" in get_finding_codes(report)


def test_copy_that_equals_an_existing_row_is_kept():
    annotations = [CAT, ("a", "pet", BOX, 0), ("a", "animal", [0.5, 0.5, 0.2, 0.2], 0)]
    predictions = [("a", "pet", BOX, 0.9)]
    report = evaluate_csv(make_ground_truth(annotations), predictions)
    expected = compute_reference_ap("pet", annotations, [], predictions)
    assert {each.id: each.ap for each in report.classes}["pet"] == pytest.approx(expected)
    assert expected == 0.5


def test_zero_area_predictions_are_dropped_with_a_finding():
    predictions = [("a", "cat", [0.5, 0.5, 0, 0.25], 0.9), ("a", "cat", BOX, 0.8)]
    gt_file = format_csv([CAT], "IsGroupOf").encode()
    report = evaluate_csv(gt_file, predictions)
    assert report.summary.map == pytest.approx(1)
    assert "empty_boxes_skipped" in get_finding_codes(report)
    assert evaluate_csv(gt_file, predictions, protocol="coco").summary.map == pytest.approx(0.5)


def test_machine_labels_are_counted_in_a_finding():
    report = evaluate_csv(make_ground_truth([CAT], [("a", "dog", 0.7), ("a", "car", 0)]), [])
    messages = {each.code: each.message for each in report.findings}
    assert "Skipped 1 row of" in messages["image_labels_skipped"]


@pytest.mark.parametrize(
    ("header", "box", "box_format", "is_open_images"),
    [
        ("ImageID,LabelName,XMin,YMin,XMax,YMax", "0,0,0.5,1", "xyxy_normalized", True),
        ("ImageID,LabelName,XMin,YMin,XMax,YMax", "0,0,50,100", "xyxy", False),
        ("image_id,label_name,x1,y1,x2,y2", "0,0,0.5,1", "xyxy_normalized", False),
        ("image_id,label_name,x1,y1,x2,y2", "0,0,50,100", "xyxy", False),
    ],
)
def test_detection_needs_exact_header_and_normalized_values(
    header, box, box_format, is_open_images
):
    predictions = f"{header},score\na,cat,{box},0.9".encode()
    report = evalsvc.evaluate(f"{header}\na,cat,{box}".encode(), predictions)
    assert (report.options.gt_box_format, report.options.box_format) == (box_format, box_format)
    assert ("open_images_as_coco" in get_finding_codes(report)) == is_open_images


def test_missing_label_table_produces_finding_under_any_protocol():
    gt_file = format_csv([CAT], "IsGroupOf").encode()
    assert get_finding_codes(evaluate_csv(gt_file, [(*CAT[:3], 0.9)])) == ["no_verified_labels"]
    assert get_finding_codes(evaluate_csv(gt_file, [(*CAT[:3], 0.9)], protocol="coco")) == [
        "open_images_as_coco"
    ]


def test_class_subset_must_include_subcategories():
    with pytest.raises(evalsvc.InputError, match='must also list "cat"'):
        evaluate_csv(make_ground_truth([CAT]), [("a", "pet", BOX, 0.9)], classes=["pet"])


def test_class_subset_keeps_the_labels_of_superclasses():
    """Image b has no animal, so a cat is a false positive there."""
    gt_file = make_ground_truth([CAT], labels=[("b", "animal", 0)])
    predictions = [("b", "cat", BOX, 0.9), ("a", "cat", BOX, 0.8)]
    assert evaluate_csv(gt_file, predictions, classes=["cat"]).summary.map == pytest.approx(0.5)


def test_hierarchy_cycle_is_reported():
    cyclic = make_node(
        "entity", make_node("pet", make_node("cat")), make_node("cat", make_node("pet"))
    )
    with pytest.raises(evalsvc.InputError) as raised:
        evaluate_csv(make_ground_truth([CAT], hierarchy=cyclic), [])
    assert raised.value.code == "hierarchy_cycle"
    assert all(
        substring in raised.value.detail for substring in ("hierarchy.json", '"pet" > "cat"')
    )
