import pickle
import re
import subprocess
import sys
from copy import deepcopy
from pathlib import Path
from uuid import UUID

import numpy as np
import pytest

import evalsvc
from api_tests.support.records import make_multi_shape_dataset, select_shape, to_image_records
from api_tests.support.reference import run_pycocotools, to_coco_stats
from evalsvc import MeanAveragePrecision
from evalsvc.evaluation.metric import torch_support

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

GROUND_TRUTH, PREDICTIONS = make_multi_shape_dataset(1, image_count=23)


def make_records(**options):
    sides = PREDICTIONS, GROUND_TRUTH["annotations"]
    return [
        to_image_records(GROUND_TRUTH, rows, masks=True, corners=True, **options) for rows in sides
    ]


def make_updated_metric(outputs, targets, images=None, **arguments):
    metric = MeanAveragePrecision(**arguments)
    images = list(range(len(targets)) if images is None else images)
    for start in range(0, len(images), 4):
        batch = images[start : start + 4]
        metric.update([outputs[each] for each in batch], [targets[each] for each in batch])
    return metric


def get_summary_values(result, prefix=""):
    keys = [key for key in result if key.startswith(f"{prefix}ma") and "per_class" not in key]
    return [result[key].item() for key in keys]


def run_reference(iou_type="bbox", **parameters):
    return run_pycocotools(
        GROUND_TRUTH, select_shape(PREDICTIONS, iou_type), iou_type, **parameters
    )


EXPECTED = run_reference().stats.tolist()


@pytest.mark.parametrize("ids", [True, False])
def test_multiple_iou_types_match_pycocotools(ids):
    iou_types = ("bbox", "segm", "keypoints")
    result = make_updated_metric(*make_records(ids=ids), iou_type=iou_types).compute()
    for iou_type in iou_types:
        assert get_summary_values(result, f"{iou_type}_") == run_reference(iou_type).stats.tolist()
    assert result["classes"].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("iou_type", ["bbox", "segm", "keypoints"])
def test_extended_summary_and_class_metrics_match_pycocotools(iou_type):
    recalls = [0, 0.13, 0.5, 0.77]
    arguments = {"extended_summary": True, "class_metrics": True, "rec_thresholds": recalls}
    result = make_updated_metric(*make_records(), iou_type=iou_type, **arguments).compute()
    expected = run_reference(iou_type, recThrs=np.array(recalls))
    assert get_summary_values(result) == expected.stats.tolist()
    for name in ("precision", "recall", "scores"):
        np.testing.assert_array_equal(result[name], expected.eval[name])
    by_class = expected.eval["precision"][..., 0, -1].mean(axis=(0, 1))
    np.testing.assert_allclose(result["map_per_class"], by_class, atol=1e-12)
    assert result["ious"].keys() == expected.ious.keys()
    for key, matrix in expected.ious.items():
        np.testing.assert_allclose(np.ravel(result["ious"][key]), np.ravel(matrix), atol=1e-12)


def test_micro_pools_the_classes():
    def pool_classes(rows):
        return [row | {"category_id": 1} for row in rows]

    ground_truth = GROUND_TRUTH | {"annotations": pool_classes(GROUND_TRUTH["annotations"])}
    expected = run_pycocotools(ground_truth, pool_classes(PREDICTIONS)).stats.tolist()
    assert (
        get_summary_values(make_updated_metric(*make_records(), average="micro").compute())
        == expected
    )


def test_update_copies_input_and_forward_evaluates_one_batch():
    outputs, targets = make_records()
    metric = make_updated_metric(outputs, targets, range(20))
    batch_result = make_updated_metric(outputs, targets, range(20, 23)).compute()
    assert metric.to("cuda").float()(outputs[20:], targets[20:])["map"] == batch_result["map"]
    for record in outputs + targets:
        for name in record.keys() - {"image_id"}:
            record[name][:] = 0
    assert get_summary_values(metric.compute()) == EXPECTED


def test_state_supports_pickle_clone_merge_and_reset():
    first = make_updated_metric(*make_records(), range(12, 23))
    cloned = first.clone()
    before = get_summary_values(first.compute())
    first.merge_state(pickle.loads(pickle.dumps(make_updated_metric(*make_records(), range(15)))))
    assert get_summary_values(deepcopy(first).compute()) == EXPECTED
    assert get_summary_values(cloned.compute()) == before != EXPECTED
    first.reset()
    assert get_summary_values(first.compute()) == [-1] * 12


@pytest.mark.parametrize("iou_type", ["bbox", "segm", "keypoints"])
def test_empty_predictions_score_zero_and_empty_targets_are_undefined(iou_type):
    outputs, targets = make_records()
    empty_records = [{"boxes": [], "labels": [], "scores": []}] * len(targets)
    assert make_updated_metric(empty_records, targets, iou_type=iou_type).compute()["map"] == 0
    assert make_updated_metric(outputs, empty_records, iou_type=iou_type).compute()["map"] == -1


def compute_across_ranks(monkeypatch, metrics):
    states = []
    monkeypatch.setattr(
        torch_support, "gather_from_ranks", lambda state, _: states.append(state) or [state]
    )
    for metric in metrics:
        metric.distributed_available_fn = lambda: True
        metric.clone().predictions()
    monkeypatch.setattr(torch_support, "gather_from_ranks", lambda *_: states)
    return get_summary_values(metrics[0].compute())


@pytest.mark.parametrize("ids", [True, False])
@pytest.mark.parametrize("rank_count", [2, 5, 7, 23, 50])
@pytest.mark.parametrize("is_padded", [True, False])
def test_result_is_independent_of_rank_count(monkeypatch, ids, rank_count, is_padded):
    sampled = np.resize(range(23), 23 + -23 % rank_count) if is_padded else range(23)
    record_lists = make_records(ids=ids)
    metrics = [
        make_updated_metric(*record_lists, sampled[rank::rank_count]) for rank in range(rank_count)
    ]
    assert compute_across_ranks(monkeypatch, metrics) == EXPECTED


def test_equal_targets_alone_are_not_padding(monkeypatch):
    outputs, targets = make_records(ids=False)
    outputs.append(outputs[5])
    targets.append(targets[0])
    expected = get_summary_values(make_updated_metric(outputs, targets).compute())
    metrics = [make_updated_metric(outputs, targets, range(rank, 24, 2)) for rank in range(2)]
    with pytest.warns(UserWarning, match="Add .image_id. to each target"):
        assert compute_across_ranks(monkeypatch, metrics) == expected != EXPECTED


def add_noise(output):
    """Simulate another batch: perturb the boxes and scores, and drop the lowest score."""
    kept = np.argsort(-output["scores"])[:-1]
    return {
        "boxes": output["boxes"][kept] + 0.5,
        "scores": output["scores"][kept] * 0.98,
        "labels": output["labels"][kept],
    }


def make_metrics_with_noisy_padding(outputs, targets, rank_count):
    padding = -len(targets) % rank_count
    outputs = outputs + [add_noise(each) for each in outputs[:padding]]
    targets = targets + targets[:padding]
    return [
        make_updated_metric(outputs, targets, range(rank, len(targets), rank_count))
        for rank in range(rank_count)
    ]


@pytest.mark.parametrize("rank_count", [2, 5, 7])
def test_padding_with_noisy_predictions_is_removed(monkeypatch, rank_count):
    assert (
        compute_across_ranks(
            monkeypatch, make_metrics_with_noisy_padding(*make_records(ids=False), rank_count)
        )
        == EXPECTED
    )


@pytest.mark.parametrize("first_image", ["has duplicate targets", "has no annotations"])
def test_ambiguous_padding_is_kept_with_warning(monkeypatch, first_image):
    outputs, targets = make_records(ids=False)
    if first_image == "has duplicate targets":
        targets[9] = targets[0]
    else:
        targets[0] = {"boxes": np.zeros((0, 4)), "labels": np.zeros(0, int)}
    expected = get_summary_values(
        make_updated_metric([*outputs, add_noise(outputs[0])], [*targets, targets[0]]).compute()
    )
    with pytest.warns(UserWarning, match="may be DistributedSampler padding"):
        assert (
            compute_across_ranks(monkeypatch, make_metrics_with_noisy_padding(outputs, targets, 2))
            == expected
        )


def test_low_ap_warning_does_not_mention_files():
    outputs, targets = make_records()
    outputs = [each | {"boxes": np.tile([0, 0, 1, 1], (len(each["boxes"]), 1))} for each in outputs]
    with pytest.warns(UserWarning, match="AP50 is 0.000, as it is for an untrained") as caught:
        make_updated_metric(outputs, targets).compute()
    assert not re.search("file|gt_box_format", str(caught[0].message))


@pytest.mark.parametrize("shifted", ["predictions", "targets"])
def test_warning_suggests_only_options_that_report_accepts(shifted):
    rng = np.random.default_rng(0)
    corners = rng.integers(5, 400, (500, 2))
    boxes = np.hstack([corners, corners + rng.integers(15, 60, (500, 2))])
    one_based = boxes + np.array([1, 1, 0, 0])
    predicted, annotated = (one_based, boxes) if shifted == "predictions" else (boxes, one_based)
    outputs = [{"boxes": [box], "labels": [1], "scores": [0.5]} for box in predicted.tolist()]
    metric = make_updated_metric(
        outputs, [{"boxes": [box], "labels": [1]} for box in annotated.tolist()]
    )
    with pytest.warns(UserWarning, match="counted from 1") as caught:
        metric.compute()
    suggested = re.findall(r"(\w+)='?(\w+)", str(caught[0].message))
    assert suggested == ([("box_format", "xyxy_one_based")] if shifted == "predictions" else [])


def compute_with_one_warning(metric, pattern):
    with pytest.warns(UserWarning, match=pattern) as caught:
        result = metric.compute()
    assert len(caught) == 1
    assert get_summary_values(metric.compute()) == get_summary_values(
        result
    )  # and it does not warn again
    assert metric.report(iou_type=metric.iou_type[0]).summary.map == result["map"]
    return result


def test_non_unique_image_ids_are_ignored():
    outputs, targets = make_records()
    targets = [each | {"image_id": each["image_id"] % 4} for each in targets]
    assert (
        get_summary_values(
            compute_with_one_warning(make_updated_metric(outputs, targets), "share the image_id")
        )
        == EXPECTED
    )


@pytest.mark.parametrize("repeated_count", [23, 2], ids=["an epoch", "a sanity check"])
def test_missing_reset_warns(repeated_count):
    outputs, targets = make_records()
    metric = make_updated_metric(outputs, targets)
    new_outputs = [each | {"scores": 1 - each["scores"]} for each in outputs]
    metric.update(new_outputs[:repeated_count], targets[:repeated_count])
    assert get_summary_values(compute_with_one_warning(metric, r"reset\(\)")) == EXPECTED


@pytest.mark.parametrize(
    ("to_id", "epochs"),
    [
        (lambda image: Path(f"{image:02}.jpg"), 2),
        (lambda image: UUID(int=image), 2),
        (lambda image: [image, image], 1),
        (lambda image: image + 0.5, 1),
    ],
    ids=["path", "uuid", "one for each box", "fraction"],
)
def test_any_image_id_type_is_accepted(to_id, epochs):
    outputs, targets = make_records()
    targets = [each | {"image_id": to_id(each["image_id"])} for each in targets]
    assert (
        get_summary_values(make_updated_metric(outputs * epochs, targets * epochs).compute())
        == EXPECTED
    )


def test_one_rank_reports_without_the_others(monkeypatch):
    metric = make_updated_metric(
        *make_records(), compute_with_cache=False, distributed_available_fn=lambda: True
    )
    gathers = []
    monkeypatch.setattr(
        torch_support, "gather_from_ranks", lambda state, _: gathers.append(1) or [state]
    )
    metric.compute()
    metric.compute()
    assert to_coco_stats(metric.report().summary) == EXPECTED
    assert len(gathers) == 2


def test_repeated_max_detections_are_accepted_and_updates_are_counted():
    metric = make_updated_metric(*make_records(), max_detection_thresholds=[1, 100, 100])
    assert metric.compute()["mar_100"] == EXPECTED[8]
    assert metric.update_count == 6
    metric.reset()
    assert not metric.update_called


def test_setting_read_only_attribute_raises():
    with pytest.raises(AttributeError, match="Pass it to MeanAveragePrecision"):
        MeanAveragePrecision().clone().max_detection_thresholds = [1, 10, 300]


def test_keypoint_count_mismatch_raises_at_first_batch():
    outputs, targets = (
        [each | {"keypoints": each["keypoints"].reshape(-1, 17, 3)[:, :5]} for each in side]
        for side in make_records()
    )
    with pytest.raises(ValueError, match="5 keypoints for each instance"):
        make_updated_metric(outputs, targets, iou_type="keypoints")
    assert make_updated_metric(
        outputs, targets, iou_type="keypoints", keypoint_sigmas=[0.1] * 5
    ).update_called


def test_batches_with_different_box_shapes_are_rejected():
    metric = MeanAveragePrecision(iou_type="obb")
    for box in ([0, 0, 9, 9], [0, 0, 9, 0, 9, 9, 0, 9]):
        record = {"boxes": [box], "labels": [1], "scores": [1]}
        metric.update([record], [record])
    with pytest.raises(evalsvc.InputError, match="boxes have another shape"):
        metric.compute()


def to_xywh(boxes):
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])


@pytest.mark.parametrize(
    ("field", "transform", "pattern"),
    [
        ("boxes", lambda boxes: boxes * np.nan, "NaN"),
        ("boxes", lambda boxes: boxes * 1e30, "out-of-range"),
        ("boxes", lambda boxes: boxes[:, [2, 3, 0, 1]], "negative"),
        ("boxes", to_xywh, "xywh"),
        ("scores", lambda scores: np.where(scores > 0.5, np.nan, -np.inf), "NaN"),
        ("labels", lambda labels: labels + 1, "minus_one"),
        ("keypoints", lambda points: points * np.inf, "infinite"),
        ("masks", lambda masks: masks[:, ::2, ::2], "Resize them"),
    ],
)
def test_invalid_outputs_are_evaluated_with_one_warning(field, transform, pattern):
    outputs, targets = make_records()
    outputs = [each | {field: transform(each[field])} for each in outputs]
    iou_type = {"keypoints": "keypoints", "masks": "segm"}.get(field, "bbox")
    result = compute_with_one_warning(
        make_updated_metric(outputs, targets, iou_type=iou_type), pattern
    )
    assert 0 <= result["map"] != run_reference(iou_type).stats[0]


def test_nan_keypoint_does_not_invalidate_other_keypoints():
    outputs, targets = make_records()

    def replace_first_coordinate(value):
        replaced = deepcopy(outputs)
        for output in replaced:
            output["keypoints"] = output["keypoints"].astype(float).reshape(-1, 17, 3)
            output["keypoints"][:, 0, 0] = value
        return make_updated_metric(replaced, targets, iou_type="keypoints")

    result = compute_with_one_warning(replace_first_coordinate(np.nan), "set to 0")
    assert result["map"] == replace_first_coordinate(0).compute()["map"] > 0


def test_duplicate_predictions_match_pycocotools():
    duplicated = PREDICTIONS + PREDICTIONS
    metric = make_updated_metric(
        to_image_records(GROUND_TRUTH, duplicated, corners=True), make_records()[1]
    )
    assert (
        get_summary_values(compute_with_one_warning(metric, "duplicated"))
        == run_pycocotools(GROUND_TRUTH, duplicated).stats.tolist()
    )


def test_wrong_box_format_warns():
    compute_with_one_warning(
        make_updated_metric(*make_records(), box_format="xywh"), "set box_format=xyxy"
    )
    sides = [
        to_image_records(GROUND_TRUTH, rows) for rows in (PREDICTIONS, GROUND_TRUTH["annotations"])
    ]
    compute_with_one_warning(make_updated_metric(*sides), "Check box_format")


def test_report_and_exported_batches_match_compute():
    metric = make_updated_metric(*make_records(), range(22, -1, -1))
    report = metric.report(include=["confusion"])
    assert to_coco_stats(report.summary) == EXPECTED
    assert report.analyses.confusion is not None
    assert (
        to_coco_stats(evalsvc.evaluate(metric.ground_truth(), metric.predictions()).summary)
        == EXPECTED
    )


@pytest.mark.parametrize(
    "arguments",
    [
        {"average": "weighted"},
        {"box_format": "corners"},
        {"iou_type": ("bbox", "mask")},
        {"rec_thresholds": [0.5, 0.1]},
        {"dist_sync_fn": print},
    ],
)
def test_constructor_rejects_invalid_arguments(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        MeanAveragePrecision(**arguments)


def test_unsupported_attribute_and_missing_field_raise():
    with pytest.raises(AttributeError, match="plot is not supported"):
        MeanAveragePrecision().plot()
    with pytest.raises(ValueError, match=r"preds\[0\].masks is missing"):
        make_updated_metric(
            to_image_records(GROUND_TRUTH, PREDICTIONS), make_records()[1], iou_type="segm"
        )


@pytest.mark.slow
def test_torch_is_never_imported():
    script = """
import sys, evalsvc
class Spy:
    def find_spec(self, name, *_):
        assert not name.startswith("torch")
sys.meta_path.insert(0, Spy())
record = {"boxes": [[0, 0, 9, 9]], "labels": [1], "scores": [1]}
assert evalsvc.MeanAveragePrecision()([record], [record])["mar_1"] == 1
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_partly_duplicated_predictions_warn():
    duplicated = PREDICTIONS + [each for each in PREDICTIONS if each["score"] == 7 / 8][:3]
    outputs = to_image_records(GROUND_TRUTH, duplicated, corners=True)
    compute_with_one_warning(make_updated_metric(outputs, make_records()[1]), "duplicated")


def test_report_warns_that_it_ignores_recall_thresholds():
    metric = make_updated_metric(*make_records(), rec_thresholds=[0.1, 0.5])
    with pytest.warns(UserWarning, match="rec_thresholds applies only to compute"):
        assert metric.report().summary.map != metric.compute()["map"]
