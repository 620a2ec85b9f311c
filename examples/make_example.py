"""Write the synthetic street dataset to this directory: python examples/make_example.py"""

import json
import random
from pathlib import Path

CLASSES = {1: ("person", 0.4), 2: ("car", 1.6), 3: ("bicycle", 1.1)}  # name, aspect ratio
WIDTH, HEIGHT = 640, 480


def generate_box(rng, label):
    """Return a random xywh box with the aspect ratio of class `label`."""
    height = rng.choice([24, 60, 150]) * rng.uniform(0.7, 1.4)
    width = height * CLASSES[label][1]
    return [rng.uniform(0, WIDTH - width), rng.uniform(0, HEIGHT - height), width, height]


def generate_ground_truth(rng):
    """Return a COCO dataset of 60 images with 1 to 6 annotations each."""
    images = [
        {"id": n, "file_name": f"street_{n:03}.jpg", "width": WIDTH, "height": HEIGHT}
        for n in range(1, 61)
    ]
    annotations = []
    for image in images:
        for label in rng.choices(list(CLASSES), weights=[3, 2, 2], k=rng.randint(1, 6)):
            box = [round(value) for value in generate_box(rng, label)]
            record = {"id": len(annotations) + 1, "image_id": image["id"], "category_id": label}
            annotations.append(record | {"bbox": box, "area": box[2] * box[3], "iscrowd": 0})
    categories = [{"id": label, "name": name} for label, (name, _) in CLASSES.items()]
    return {"images": images, "categories": categories, "annotations": annotations}


def generate_predictions(rng, ground_truth):
    """Yield a jittered box for about 92% of the annotations, and two random boxes per image."""

    def make_prediction(image, label, box, score):
        box = [round(value, 1) for value in box]
        return {"image_id": image, "category_id": label, "bbox": box, "score": round(score, 4)}

    for annotation in ground_truth["annotations"]:
        if rng.random() < 0.92:
            size = annotation["bbox"][2:] * 2
            box = [
                v + rng.gauss(0, 0.05 * s + 0.3)
                for v, s in zip(annotation["bbox"], size, strict=True)
            ]
            yield make_prediction(
                annotation["image_id"], annotation["category_id"], box, rng.betavariate(4, 1.5)
            )
    for image in ground_truth["images"]:
        for label in rng.choices(list(CLASSES), k=2):
            yield make_prediction(
                image["id"], label, generate_box(rng, label), rng.betavariate(1, 3.5)
            )


def write_json(name, data, *directories):
    """Write `data` to the file `name` in each of `directories`, one record per line."""
    for directory in directories:
        (directory / name).write_text(json.dumps(data).replace("}, {", "},\n{") + "\n")


if __name__ == "__main__":
    rng, examples_directory = random.Random(1), Path(__file__).parent
    static_directory = examples_directory.parent / "evalsvc/render/static/example"
    ground_truth = generate_ground_truth(rng)
    predictions = list(generate_predictions(rng, ground_truth))
    write_json("gt.json", ground_truth, examples_directory, static_directory)
    write_json("predictions.json", predictions, examples_directory, static_directory)
    # Remove the car predictions of every second image.
    degraded_predictions = [r for r in predictions if r["category_id"] != 2 or r["image_id"] % 2]
    write_json("worse.json", degraded_predictions, examples_directory)
