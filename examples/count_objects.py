"""Run a pretrained DETR on images, submit its boxes, and choose a threshold to count a class.

    pip install torch torchvision transformers timm
    python examples/count_objects.py PHOTOS GROUND_TRUTH.json person

A service must be running. The COCO ground truth may cover more images than the directory PHOTOS.
"""

import argparse
import json
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForObjectDetection

import evalsvc

CHECKPOINT = "facebook/detr-resnet-50"


def detect_objects(image_paths):
    """Yield the boxes, scores and class names that DETR predicts for each of `image_paths`."""
    processor = AutoImageProcessor.from_pretrained(CHECKPOINT)
    model = AutoModelForObjectDetection.from_pretrained(CHECKPOINT).eval()
    for path in image_paths:
        image = Image.open(path).convert("RGB")
        with torch.inference_mode():
            output = model(**processor(images=image, return_tensors="pt"))
        [detections] = processor.post_process_object_detection(output, 0.01, [image.size[::-1]])
        # Class names from the checkpoint match the ground truth regardless of its category IDs.
        names = [model.config.id2label[label] for label in detections["labels"].tolist()]
        yield detections | {"image_id": path.name, "labels": names}


def main():
    """Submit the predictions, and print the best counting threshold for `class_name`."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", type=Path)
    parser.add_argument("ground_truth", type=Path)
    parser.add_argument("class_name")
    parser.add_argument("--dataset", default="photos")
    args = parser.parse_args()

    ground_truth = json.loads(args.ground_truth.read_bytes())
    ground_truth["images"] = [
        image for image in ground_truth["images"] if (args.photos / image["file_name"]).is_file()
    ]
    image_ids = {image["id"] for image in ground_truth["images"]}
    ground_truth["annotations"] = [
        each for each in ground_truth["annotations"] if each["image_id"] in image_ids
    ]
    if not image_ids or args.class_name not in {
        each["name"] for each in ground_truth["categories"]
    }:
        parser.error(
            f"{args.ground_truth} must list at least one image file in {args.photos} "
            f"and a category named {args.class_name!r}"
        )
    predictions = list(
        detect_objects(args.photos / image["file_name"] for image in ground_truth["images"])
    )

    with evalsvc.Client() as client:
        client.push(args.dataset, ground_truth)
        run = client.submit(args.dataset, predictions, model=CHECKPOINT)
        counts = {each.name: each for each in client.analyse(run.id, "counting").classes}
    print(f"Run {run.id}: mAP {run.summary.map:.3f} on {len(image_ids)} images")
    if class_counts := counts.get(args.class_name):
        print(
            f"Count {class_counts.name} at score threshold {class_counts.threshold}: "
            f"mean absolute error {class_counts.mae:.2f} per image"
        )
    else:
        print(f"Class {args.class_name!r} has no ground truth or predictions in these images")


if __name__ == "__main__":
    main()
