"""Test comparisons of runs stored on different ground truth versions."""

import pytest

from api_tests.support.histories import GOOD, GROUND_TRUTH, MID, RULES, capture_error
from api_tests.support.reference import run_pycocotools
from api_tests.support.servers import on_both_stores

pytestmark = on_both_stores
ORIGINAL_IMAGE_IDS = [each["id"] for each in GROUND_TRUTH["images"]]


def offset_image_ids(records):
    return [each | {"image_id": each["image_id"] + 1000} for each in records]


def assign_annotation_ids(annotations):
    return [each | {"id": annotation_id} for annotation_id, each in enumerate(annotations, start=1)]


def test_corrected_labels_and_new_images_do_not_mask_drop(history, client, http):
    base = history.submit_and_gate(GOOD, "main", "a")
    new_images = [
        each | {"id": each["id"] + 1000, "file_name": f"new_{each['file_name']}"}
        for each in GROUND_TRUTH["images"]
    ]
    added = offset_image_ids(GROUND_TRUTH["annotations"])
    ground_truth = GROUND_TRUTH | {
        "images": GROUND_TRUTH["images"] + new_images,
        "annotations": assign_annotation_ids(GROUND_TRUTH["annotations"][5:] + added),
    }
    client.push(history.dataset, ground_truth)
    run = history.submit_run(MID + [each | {"score": 1} for each in added], "pr:1", "b")
    assert run.summary.map > client.run(base.run).summary.map

    gate = client.gate(run.id, "main", [*RULES, {"metric": "map", "min": 0.1}])
    drop, minimum = gate.checks
    assert (gate.verdict, gate.baseline) == ("fail", base.run)
    assert (gate.left_out.images, gate.left_out.classes) == (len(new_images), 0)
    assert f"{len(new_images)} images and 0 classes" in gate.pair.dataset
    assert drop.baseline == run_pycocotools(ground_truth, GOOD, imgIds=ORIGINAL_IMAGE_IDS).stats[0]
    assert drop.value == run_pycocotools(ground_truth, MID, imgIds=ORIGINAL_IMAGE_IDS).stats[0]
    assert minimum.value == run.summary.map
    assert "scored again" in http.get(gate.url).text


def test_renumbered_images_and_classes_are_matched_by_name(history, client):
    history.submit_and_gate(GOOD, "main", "a")
    max_image_id = max(ORIGINAL_IMAGE_IDS)

    def remap_ids(records):
        return [
            each
            | {"image_id": max_image_id - each["image_id"], "category_id": 9 - each["category_id"]}
            for each in records
        ]

    ground_truth = {
        "images": [each | {"id": max_image_id - each["id"]} for each in GROUND_TRUTH["images"]],
        "categories": [each | {"id": 9 - each["id"]} for each in GROUND_TRUTH["categories"]],
        "annotations": remap_ids(GROUND_TRUTH["annotations"]),
    }
    client.push(history.dataset, ground_truth)
    gate = history.submit_and_gate(remap_ids(GOOD), "pr:1", "b")
    assert (gate.verdict, gate.checks[0].difference) == ("pass", 0)
    assert (gate.left_out.images, gate.left_out.classes) == (0, 0)


def test_new_class_is_excluded(history, client):
    history.submit_and_gate(GOOD, "main", "a")
    added = [each | {"category_id": 77} for each in GROUND_TRUTH["annotations"]]
    ground_truth = GROUND_TRUTH | {
        "categories": [*GROUND_TRUTH["categories"], {"id": 77, "name": "tram"}],
        "annotations": assign_annotation_ids(GROUND_TRUTH["annotations"] + added),
    }
    client.push(history.dataset, ground_truth)
    gate = history.submit_and_gate(MID + [each | {"score": 1} for each in added], "pr:1", "b")
    assert (gate.verdict, gate.left_out.classes) == ("fail", 1)
    assert gate.checks[0].value == run_pycocotools(GROUND_TRUTH, MID).stats[0]
    rule = {"metric": "ap", "class": "tram", "max_drop": 0}
    assert "both runs cover" in capture_error(client.gate, gate.run, "main", [rule]).detail


def test_renamed_classes_and_moved_files_are_matched_by_boxes(history, client):
    base = history.submit_and_gate(GOOD, "main", "a")
    first, *others = GROUND_TRUTH["images"]
    images = [first, *(each | {"file_name": f"val/{each['file_name']}"} for each in others)]
    categories = [each | {"name": f"new {each['id']}"} for each in GROUND_TRUTH["categories"]]
    client.push(history.dataset, GROUND_TRUTH | {"images": images, "categories": categories})
    gate = history.submit_and_gate(MID, "pr:1", "b")
    assert (gate.verdict, gate.left_out.classes) == ("fail", 0)
    assert gate.checks[0].baseline == pytest.approx(client.run(base.run).summary.map, abs=0.01)


def test_class_agnostic_comparison_excludes_no_class(history, client):
    history.submit_and_gate(GOOD, "main", "a", class_agnostic=True)
    client.push(
        history.dataset, GROUND_TRUTH | {"categories": [*GROUND_TRUTH["categories"], {"id": 77}]}
    )
    relabelled = [each | {"category_id": 77} for each in GOOD]
    assert history.submit_and_gate(relabelled, "pr:1", "b", class_agnostic=True).verdict == "pass"


def test_disjoint_versions_are_rejected(history, client):
    history.submit_and_gate(GOOD, "main", "a")
    images = [each | {"width": each["width"] * 2} for each in GROUND_TRUTH["images"]]
    client.push(history.dataset, GROUND_TRUTH | {"images": images})
    assert capture_error(history.submit_and_gate, GOOD, "pr:1", "b").code == "different_versions"
    precheck_error = capture_error(
        client.check_gate, history.dataset, {"baseline": "main"}, branch="pr:1"
    )
    assert precheck_error.code == "different_versions"


def test_older_run_is_compared_on_current_ground_truth(history, client):
    run = history.submit_run(MID, "pr:1", "b")
    ground_truth = GROUND_TRUTH | {"annotations": GROUND_TRUTH["annotations"][5:]}
    client.push(history.dataset, ground_truth)
    history.submit_run(GOOD, "main", "a")
    assert (
        client.gate(run.id, "main").checks[0].value == run_pycocotools(ground_truth, MID).stats[0]
    )
