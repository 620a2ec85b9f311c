"""`COCOeval` gives pycocotools' arrays, values and lines, bit for bit."""

import json
import pickle
import random

import numpy as np
import pytest
from pycocotools import cocoeval, mask
from pycocotools.coco import COCO

from api_tests.support.coco_objects import (
    assert_matches_pycocotools,
    assert_same_arrays,
    assert_same_evaluation,
    make_coco,
    make_coco_pair,
    run_cocoeval,
)
from api_tests.support.paths import PUBLIC_DATA_DIRECTORY
from api_tests.support.scenes import (
    make_edge_case_dataset,
    make_power_law_ground_truth,
    simulate_model,
)
from evalsvc.coco import COCOeval

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # edge cases trigger warnings
requires_public_data = pytest.mark.skipif(
    not PUBLIC_DATA_DIRECTORY.exists(), reason="the public data is not available"
)


def read_public_json(name):
    return json.loads((PUBLIC_DATA_DIRECTORY / name).read_text())


def make_random_params(rng, ground_truth):
    images = [each["id"] for each in ground_truth["images"]]
    unlisted_image = "other" if isinstance(images[0], str) else 999
    classes = [each["id"] for each in ground_truth["categories"]]
    edges = [0, 50.5, 256, 1024, 4000, 9216, 1e10]
    choices = {
        "imgIds": rng.choices([*images, unlisted_image], k=rng.randint(1, 9)),
        "catIds": rng.choices([*classes, 77], k=rng.randint(1, 5)),
        "useCats": 0,
        "iouThrs": np.array(rng.choices([0.1, 0.5, 0.75, 0.3, 1.0], k=rng.randint(1, 4))),
        "maxDets": rng.choice([[100, 300, 1000], [100, 2, 1], [1, 3, 5, 100]]),
        "recThrs": rng.choice(
            [
                np.linspace(0, 1, 11),
                np.linspace(0, 1, 101, dtype=np.float32),
                [step / 100 for step in range(101)],
                rng.choices([-0.5, 0, 0.1, 1 / 3, 0.5, 0.7, 1, 1.5], k=6),
                [0.5],
            ]
        ),
    }
    params = {name: value for name, value in choices.items() if rng.random() < 0.5}
    if rng.random() < 0.5:
        names = ["all", "small", "medium", "large", *"abcdefghijklmnop"]
        labels = rng.sample(names, rng.choice([1, 4, 20]))
        ranges = [sorted(rng.sample(edges, 2)) for _ in labels]
        params |= {"areaRngLbl": labels, "areaRng": ranges}
    return params


@pytest.mark.parametrize("seed", range(150))
def test_edge_cases_with_random_params_match_pycocotools(seed):
    ground_truth, predictions = make_edge_case_dataset(seed)
    assert_matches_pycocotools(
        *make_coco_pair(ground_truth, predictions),
        **make_random_params(random.Random(seed), ground_truth),
    )


def test_ids_missing_from_ground_truth_are_evaluated():
    ground_truth = make_power_law_ground_truth(0, images=10, classes=3, objects=60)
    _, results = make_coco_pair(ground_truth, simulate_model(ground_truth, 0))
    coco = make_coco(
        ground_truth
        | {"images": ground_truth["images"][2:], "categories": ground_truth["categories"][1:]}
    )
    assert_matches_pycocotools(coco, results)
    actual = assert_matches_pycocotools(coco, results, imgIds=list(range(10)), catIds=[1, 2, 3])
    assert actual.eval["recall"][0, 0, 0, -1] > 0


@pytest.mark.parametrize("params", [{"imgIds": []}, {"catIds": []}, {"catIds": 2}, {"imgIds": 3}])
def test_empty_and_scalar_ids_are_accepted(params):
    ground_truth = make_power_law_ground_truth(0, images=10, classes=3, objects=60)
    assert_matches_pycocotools(
        *make_coco_pair(ground_truth, simulate_model(ground_truth, 0)), **params
    )


def test_result_areas_and_numpy_scalars_are_supported():
    ground_truth = make_power_law_ground_truth(1, images=10, classes=3, objects=80)
    predictions = [
        {
            "image_id": np.int64(each["image_id"]),
            "category_id": np.int32(each["category_id"]),
            "bbox": list(np.float32(each["bbox"])),
            "score": np.float32(each["score"]),
        }
        for each in simulate_model(ground_truth, 1)
    ]
    predictions[0]["category_id"] = 50
    coco, results = make_coco_pair(ground_truth, predictions)
    before = assert_matches_pycocotools(coco, results)
    for each in results.anns.values():
        each["area"] /= 4
    assert assert_matches_pycocotools(coco, results).stats[4] != before.stats[4]


PUBLIC_DATASET_CASES = [
    ("coco-val2014-100", "predictions", "bbox"),
    ("coco-val2014-100", "predictions_segm", "segm"),
    ("coco-val2014-100", "predictions_segm", "bbox"),
    ("coco-val2014-100", "predictions", "segm"),
    ("coco-val2017-effdet", "predictions", "bbox"),
    ("coco-keypoints-crowd", "predictions", "keypoints"),
    ("d2-objects-segm", "predictions", "segm"),
    ("cartucho-85", "predictions", "bbox"),
    ("padilla-7", "predictions", "bbox"),
]


@requires_public_data
@pytest.mark.parametrize(("directory", "name", "iou_type"), PUBLIC_DATASET_CASES)
@pytest.mark.slow
def test_public_datasets_match_as_objects_and_paths(directory, name, iou_type):
    coco, results = make_coco_pair(
        read_public_json(f"{directory}/gt.json"), read_public_json(f"{directory}/{name}.json")
    )
    actual = assert_matches_pycocotools(coco, results, iou_type)
    after_pycocotools = COCOeval(coco, results, iou_type)  # which has rewritten the masks
    from_paths = COCOeval(
        PUBLIC_DATA_DIRECTORY / directory / "gt.json",
        f"{PUBLIC_DATA_DIRECTORY}/{directory}/{name}.json",
        iou_type,
    )
    for other in (after_pycocotools, from_paths):
        run_cocoeval(other)
        assert_same_evaluation(other, actual)


@requires_public_data
def test_custom_keypoint_sigmas_match_pycocotools():
    pair = make_coco_pair(
        *(read_public_json(f"coco-keypoints-crowd/{n}.json") for n in ("gt", "predictions"))
    )
    actual = assert_matches_pycocotools(*pair, "keypoints", kpt_oks_sigmas=np.full(17, 0.03))
    assert 0 < actual.stats[0] < 0.5


class SnakeCaseCoco(COCO):
    """mmdetection wraps `COCO` in this way."""

    def get_img_ids(self):
        return self.getImgIds()


@requires_public_data
@pytest.mark.parametrize("metric", ["bbox", "segm", "proposal"])
def test_mmdetection_usage_matches_pycocotools(metric):
    coco = make_coco(read_public_json("coco-val2014-100/gt.json"), SnakeCaseCoco)
    predictions = read_public_json("coco-val2014-100/predictions_segm.json")
    for each in predictions:
        each["segmentation"]["counts"] = each["segmentation"]["counts"].encode()
        if metric != "segm":
            each["bbox"] = mask.toBbox(each["segmentation"]).tolist()
    assert_matches_pycocotools(
        coco,
        coco.loadRes(predictions),
        "segm" if metric == "segm" else "bbox",
        catIds=coco.getCatIds(catNms=["person", "dog", "chair", "car"])[::-1],
        imgIds=coco.get_img_ids(),
        maxDets=[100, 300, 1000],
        iouThrs=np.linspace(0.5, 0.95, 10),
        useCats=int(metric != "proposal"),
    )


def test_sahi_usage_matches_pycocotools():
    """SAHI sets one `maxDets` value, custom area ranges and a threshold list, and reads `eval`."""
    ground_truth = make_power_law_ground_truth(2, images=20, objects=200)
    pair = make_coco_pair(ground_truth, simulate_model(ground_truth, 2))
    evaluations = COCOeval(*pair, "bbox"), cocoeval.COCOeval(*pair, "bbox")
    for each in evaluations:
        each.params.areaRng = [[0, 1e10], [0, 2000], [2000, 6000], [6000, 1e10]]
        each.params.catIds = list(pair[0].cats)
        each.params.maxDets = [500]
        each.params.iouThrs = [0.5]
        each.evaluate()
        each.accumulate()
    assert_same_arrays(*evaluations)


def test_instance_can_be_reused_and_pickled():
    ground_truth = make_power_law_ground_truth(3, images=20, classes=3, objects=100)
    pair = make_coco_pair(ground_truth, simulate_model(ground_truth, 3))
    actual = COCOeval(*pair, "bbox")
    expected = cocoeval.COCOeval(*pair, "bbox")
    for label in (1, 2, 3):
        assert run_cocoeval(actual, catIds=[label]) == run_cocoeval(expected, catIds=[label])
        actual = pickle.loads(pickle.dumps(actual))
        assert_same_evaluation(actual, expected)
    for each in (actual, expected):
        each.params.recThrs = np.linspace(0, 1, 11)
        each.accumulate()
    assert_same_arrays(actual, expected)
    assert actual.eval["params"] is actual.params
