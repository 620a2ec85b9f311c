"""Seeded synthetic datasets and predictions."""

import json
import random

from api_tests.support.paths import EXAMPLES

# Explicit options, so that edge-case inputs are not diagnosed as an option mismatch.
EXPLICIT_OPTIONS = {
    "box_format": "xywh",
    "frame": "original",
    "class_map": "identity",
    "duplicates": "keep",
}


def load_example():
    return tuple(json.loads((EXAMPLES / f"{n}.json").read_text()) for n in ("gt", "predictions"))


def get_finding_codes(report):
    return [finding.code for finding in report.findings]


def make_crowded_image(spread):
    """Return 100,000 50x50 boxes within `spread` pixels, as ground truth and as predictions."""
    rng = random.Random(0)
    boxes = [
        {"image_id": 1, "category_id": 1, "bbox": [*(rng.uniform(0, spread) for _ in "xy"), 50, 50]}
        for _ in range(100_000)
    ]
    ground_truth = {"images": [{"id": 1}], "categories": [{"id": 1}], "annotations": boxes}
    return ground_truth, [box | {"score": 1} for box in boxes]


def make_edge_case_dataset(seed, images=6, max_objects=14):
    """Return data with score and IoU ties, crowds, boundary areas, and empty images and classes."""
    rng = random.Random(seed)
    step = rng.choice([8, 8, 0.1])  # a coarse grid makes IoUs tie and land on thresholds
    image_ids = rng.sample(range(10 * images), rng.randint(max(1, images // 2), images))
    if rng.random() < 0.2:
        image_ids = [f"cam_{number}" for number in image_ids]
    class_ids = rng.sample(range(9), rng.randint(1, 4))
    scores = rng.choice([[0.5], [0.2, 0.5, 0.9], [-3.0, -0.0, 0.0, 1e-300, 7.0], None])

    def make_random_box():
        corner = [rng.randrange(int(80 / step)) * step for _ in "xy"]
        return corner + [rng.choice([0, 8, 16, 32, 32, 48, 96, 96, 120]) for _ in "wh"]

    def perturb_box(original):
        moved = [value + rng.choice([0, 0, 0, 1, -1, 2]) * step for value in original]
        return moved[:2] + [max(value, 0) for value in moved[2:]]

    annotations, predictions = [], []
    for image in image_ids:
        predicted_boxes = [
            (rng.choice(class_ids), make_random_box()) for _ in range(rng.choice([0, 1, 4, 30]))
        ]
        for _ in range(rng.choice([0, 1, 5, max_objects])):
            label, bbox = rng.choice(class_ids[:3]), make_random_box()
            for each in [bbox] + [perturb_box(bbox)] * (rng.random() < 0.3):
                annotations.append(
                    {
                        "image_id": image,
                        "category_id": label,
                        "bbox": each,
                        "area": rng.choice([each[2] * each[3]] * 3 + [1024, 9216, 50.5]),
                        "iscrowd": int(rng.random() < 0.15),
                    }
                )
            predicted_boxes += [(label, perturb_box(bbox)) for _ in range(rng.choice([0, 1, 1, 3]))]
        for label, bbox in predicted_boxes or [(class_ids[0], make_random_box())] * (
            not predictions
        ):
            score = rng.choice(scores) if scores else rng.random()
            predictions.append(
                {"image_id": image, "category_id": label, "bbox": bbox, "score": score}
            )
    rng.shuffle(annotations)
    rng.shuffle(predictions)
    ground_truth = {
        "images": [
            {"id": image, "width": rng.choice([333, 640]), "height": 480} for image in image_ids
        ],
        "categories": [{"id": label, "name": f"class {label}"} for label in class_ids],
        "annotations": [each | {"id": number} for number, each in enumerate(annotations, start=1)],
    }
    return ground_truth, predictions


def convert_box_format(box_format, records, images):
    """Return `records` in `box_format`, and the result of converting those back to xywh."""
    sizes = {image["id"]: (image["width"], image["height"]) * 2 for image in images}
    layout = box_format.partition("_")[0]
    normalized = box_format.endswith("_normalized")
    origin = 1 if box_format.endswith("_one_based") else 0
    written, converted = [], []
    for record in records:
        x, y, w, h = record["bbox"]
        box = {
            "xywh": [x, y, w, h],
            "xyxy": [x, y, x + w, y + h],
            "cxcywh": [x + w / 2, y + h / 2, w, h],
            "yxyx": [y, x, y + h, x + w],
        }[layout]
        scale = sizes[record["image_id"]] if normalized else (1, 1, 1, 1)
        scale = scale[::-1] if layout == "yxyx" else scale
        box = [value / size for value, size in zip(box, scale, strict=True)]
        box[:2] = [value + origin for value in box[:2]]
        a, b, c, d = (value * size for value, size in zip(box, scale, strict=True))
        a, b = a - origin, b - origin
        xywh_by_layout = {
            "xywh": [a, b, c, d],
            "xyxy": [a, b, c - a, d - b],
            "cxcywh": [a - c / 2, b - d / 2, c, d],
            "yxyx": [b, a, d - b, c - a],
        }
        written.append(record | {"bbox": box})
        converted.append(record | {"bbox": xywh_by_layout[layout]})
    return written, converted


def make_power_law_ground_truth(seed, images=150, classes=8, objects=1200, exponent=1):
    """Return ground truth in which class n has annotations in proportion to 1 / n ** exponent."""
    rng = random.Random(seed)
    labels = rng.choices(
        range(1, classes + 1), [1 / n**exponent for n in range(1, classes + 1)], k=objects
    )
    boxes = [
        [rng.uniform(0, 500), rng.uniform(0, 350), *(rng.uniform(15, 130) for _ in "wh")]
        for _ in labels
    ]
    return {
        "images": [{"id": n, "width": 640, "height": 480} for n in range(images)],
        "categories": [{"id": n, "name": f"class {n}"} for n in range(1, classes + 1)],
        "annotations": [
            {"id": n + 1, "image_id": rng.randrange(images), "category_id": label, "bbox": box}
            | {"area": box[2] * box[3], "iscrowd": 0}
            for n, (label, box) in enumerate(zip(labels, boxes, strict=True))
        ],
    }


def simulate_model(ground_truth, seed):
    """Return one of many equally accurate sets of predictions, with errors clustered by image."""
    rng = random.Random(f"model {seed}")
    noise_by_image = {image["id"]: rng.uniform(0.03, 0.12) for image in ground_truth["images"]}
    predictions = []
    for each in ground_truth["annotations"]:
        box, noise = each["bbox"], noise_by_image[each["image_id"]]
        record = {"image_id": each["image_id"], "category_id": each["category_id"]}
        if rng.random() > 2 * noise:
            noisy = [v + rng.gauss(0, noise * s) for v, s in zip(box, box[2:] * 2, strict=True)]
            predictions.append(record | {"bbox": noisy, "score": rng.betavariate(3, 1.5)})
        if rng.random() < 0.7:
            random_box = [rng.uniform(0, 500), rng.uniform(0, 350), *box[2:]]
            predictions.append(record | {"bbox": random_box, "score": rng.betavariate(1, 3)})
    return predictions


def drop_half_of_class(predictions, label, seed=0):
    rng = random.Random(seed)
    return [each for each in predictions if each["category_id"] != label or rng.random() < 0.5]


def make_triangle_mask_example():
    """Return the example with a triangular mask in each box. The predictions have no boxes."""

    def add_triangle(record):
        x, y, width, height = record["bbox"]
        return record | {"segmentation": [[x, y, x + width, y, x, y + height]]}

    ground_truth, predictions = load_example()
    ground_truth["annotations"] = list(map(add_triangle, ground_truth["annotations"]))
    masks = list(map(add_triangle, predictions))
    for record in masks:
        del record["bbox"]
    return ground_truth, masks
