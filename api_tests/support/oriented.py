"""Synthetic oriented box datasets, their file formats, and reference IoUs from Shapely."""

import io
import math
import random
from contextlib import redirect_stdout
from copy import deepcopy

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from shapely import Polygon

from api_tests.support.writers import zip_files

CLASSES = ["plane", "ship", "small-vehicle"]
WIDTH = 800
HEIGHT = 600


def compute_corners(x, y, width, height, radians):
    """Return the 8 corner coordinates of a box rotated clockwise in image coordinates."""
    cos, sin = math.cos(radians), math.sin(radians)
    signs = [(-1, -1), (1, -1), (1, 1), (-1, 1)]
    offsets = [(across * width / 2, down * height / 2) for across, down in signs]
    return [value for u, v in offsets for value in (x + u * cos - v * sin, y + u * sin + v * cos)]


def make_polygon(coordinates):
    return Polygon(np.reshape(coordinates, (4, 2)))


def compute_polygon_iou(predicted, actual, *, is_crowd=False):
    prediction, target = make_polygon(predicted), make_polygon(actual)
    intersection = prediction.intersection(target).area
    return intersection / (
        prediction.area if is_crowd else prediction.area + target.area - intersection
    )


def compute_enclosing_box(coordinates):
    left, top, right, bottom = make_polygon(coordinates).bounds
    return [left, top, right - left, bottom - top]


def make_oriented_dataset(seed, images=8, objects=12, crowds=False):
    """Return ground truth and predictions. A record has `five` (x, y, w, h, angle) and `poly`."""
    rng = random.Random(seed)

    def make_record(image, label, xywhr):
        return {
            "image_id": image,
            "category_id": label,
            "five": xywhr,
            "poly": compute_corners(*xywhr),
        }

    def make_random_box():
        length = rng.uniform(20, 180)
        centre = [rng.uniform(100, WIDTH - 100), rng.uniform(100, HEIGHT - 100)]
        return [*centre, length, length * rng.uniform(0.2, 0.5), rng.uniform(-1.5, 1.5)]

    def perturb_box(x, y, width, height, radians):
        shift = [rng.gauss(0, 0.06 * height) for _ in range(2)]
        sizes = [side * rng.gauss(1, 0.06) for side in (width, height)]
        return [x + shift[0], y + shift[1], *sizes, radians + rng.gauss(0, 0.04)]

    annotations = []
    predictions = []
    for image in range(1, images + 1):
        for _ in range(objects):
            label = rng.randrange(len(CLASSES))
            xywhr = make_random_box()
            flags = {"id": len(annotations) + 1, "iscrowd": int(crowds and rng.random() < 0.1)}
            annotations.append(
                make_record(image, label, xywhr) | flags | {"area": xywhr[2] * xywhr[3]}
            )
            for _ in range(rng.choice([0, 1, 1, 1, 1, 2])):
                predictions.append(
                    make_record(image, label, perturb_box(*xywhr)) | {"score": rng.random()}
                )
            predictions.append(
                make_record(image, label, make_random_box()) | {"score": rng.random() / 2}
            )
    ground_truth = {
        "images": [
            {"id": n, "file_name": f"P{n:04}.png", "width": WIDTH, "height": HEIGHT}
            for n in range(1, images + 1)
        ],
        "categories": [{"id": n, "name": name} for n, name in enumerate(CLASSES)],
        "annotations": annotations,
    }
    return ground_truth, predictions


def evaluate_with_shapely(ground_truth, predictions):
    """Return pycocotools' summary statistics, with IoUs and areas computed by Shapely."""

    class OrientedCocoEval(COCOeval):
        def computeIoU(self, image, label):  # noqa: N802
            ranked = sorted(self._dts[image, label], key=lambda each: -each["score"])[:100]
            objects = self._gts[image, label]
            rows = [
                [
                    compute_polygon_iou(prediction["poly"], each["poly"], is_crowd=each["iscrowd"])
                    for each in objects
                ]
                for prediction in ranked
            ]
            return np.array(rows).reshape(len(ranked), len(objects))

    with redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = deepcopy(ground_truth)
        coco.createIndex()
        results = coco.loadRes(
            [each | {"bbox": compute_enclosing_box(each["poly"])} for each in predictions]
        )
        for each in results.anns.values():
            each["area"] = make_polygon(each["poly"]).area
        evaluation = OrientedCocoEval(coco, results, "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation.stats.tolist()


def replace_geometry(records, fields):
    """Return `records` with `fields(record)` instead of `five` and `poly`."""
    return [
        {name: value for name, value in each.items() if name not in ("five", "poly")} | fields(each)
        for each in records
    ]


def join_numbers(coordinates):
    return " ".join(map(repr, coordinates))


def to_dota_labels(ground_truth, is_difficult=lambda make_record: 0):
    files = {
        f"P{each['id']:04}.txt": "imagesource:GoogleEarth\ngsd:0.14\n"
        for each in ground_truth["images"]
    }
    for each in ground_truth["annotations"]:
        row = f"{join_numbers(each['poly'])} {CLASSES[each['category_id']]} {is_difficult(each)}\n"
        files[f"P{each['image_id']:04}.txt"] += row
    return files


def to_dota_results(predictions):
    files = {f"Task1_{name}.txt": "" for name in CLASSES}
    for each in predictions:
        row = f"P{each['image_id']:04} {each['score']!r} {join_numbers(each['poly'])}\n"
        files[f"Task1_{CLASSES[each['category_id']]}.txt"] += row
    return files


def to_yolo_obb_zip(records):
    files = {"classes.txt": "\n".join(CLASSES)}
    for each in records:
        coordinates = (np.array(each["poly"]) / ([WIDTH, HEIGHT] * 4)).tolist()
        coordinates += [each["score"]] if "score" in each else []
        name = f"P{each['image_id']:04}.txt"
        files[name] = files.get(name, "") + f"{each['category_id']} {join_numbers(coordinates)}\n"
    return zip_files(files)
