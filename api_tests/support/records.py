"""Converts COCO data to training loop records, and generates masks and keypoints."""

import numpy as np
from pycocotools import mask as coco_mask


def decode_mask(segmentation, height, width):
    if isinstance(segmentation, list):
        segmentation = coco_mask.merge(coco_mask.frPyObjects(segmentation, height, width))
    elif isinstance(segmentation["counts"], list):
        segmentation = coco_mask.frPyObjects(segmentation, height, width)
    return coco_mask.decode(segmentation).astype(bool)


def to_image_records(ground_truth, rows, *, masks=False, ids=True, corners=False):
    """Return one record per image, in id order. Boxes are xywh, or xyxy with `corners`."""
    images = sorted(ground_truth["images"], key=lambda image: image["id"])
    by_image = {image["id"]: [] for image in images}
    for row in rows:
        by_image[row["image_id"]].append(row)
    names = {"bbox": "boxes", "category_id": "labels", "score": "scores"}
    fields = [*names, "area", "iscrowd", "keypoints"]

    records = []
    for image in images:
        image_rows = by_image[image["id"]]
        record = {
            names.get(field, field): np.array([row[field] for row in image_rows])
            for field in fields
            if field in rows[0]
        }
        record["labels"] = record["labels"].astype(np.int64)
        if "boxes" in record:
            record["boxes"] = record["boxes"].reshape(-1, 4).astype(np.float64)
            if corners:
                record["boxes"][:, 2:] += record["boxes"][:, :2]
        if masks:
            size = image["height"], image["width"]
            decoded = [decode_mask(row["segmentation"], *size) for row in image_rows]
            record["masks"] = np.array(decoded, bool).reshape(-1, *size)
        if ids:
            record["image_id"] = image["id"]
        records.append(record)
    return records


def make_multi_shape_dataset(seed, image_count=9):
    """Return instances with a box, a mask and keypoints, with tied scores and empty images."""
    rng = np.random.default_rng(seed)
    height, width = 120, 150

    def make_instance(image, label, box, points):
        x, y, w, h = box
        mask = np.zeros((height, width), np.uint8, order="F")
        mask[y : y + h, x : x + w] = 1
        mask[y : y + h // 2, x : x + w // 2] = 0
        return {
            "image_id": image,
            "category_id": label,
            "bbox": [x, y, w, h],
            "segmentation": coco_mask.encode(mask),
            "keypoints": np.column_stack([points, np.full(17, 2)]).ravel().tolist(),
        }

    objects = []
    predictions = []
    for image in range(1, image_count + 1):
        for _ in range(0 if image % 4 == 0 else rng.integers(2, 6)):
            box = np.array([*rng.integers(4, 20, 2), *rng.integers(15, 100, 2)])
            points = box[:2] + rng.random((17, 2)) * box[2:]
            label = int(rng.integers(1, 4))
            row = make_instance(image, label, box.tolist(), points)
            area = float(coco_mask.area(row["segmentation"]))
            extra = {"area": area, "iscrowd": int(rng.random() < 0.1), "num_keypoints": 17}
            objects.append(row | extra | {"id": len(objects) + 1})
            for _ in range(rng.integers(0, 4)):
                perturbed_box = (box + rng.integers(-4, 5, 4)).tolist()
                predicted_label = label if rng.random() < 0.85 else int(rng.integers(1, 5))
                row = make_instance(
                    image, predicted_label, perturbed_box, points + rng.normal(0, 2, (17, 2))
                )
                predictions.append(row | {"score": int(rng.integers(1, 8)) / 8})
    ground_truth = {
        "info": {},
        "images": [{"id": n + 1, "height": height, "width": width} for n in range(image_count)],
        "categories": [{"id": label, "name": f"class {label}"} for label in range(1, 5)],
        "annotations": objects,
    }
    return ground_truth, predictions


def select_shape(predictions, iou_type):
    """Keep only the geometry for `iou_type`, as torchvision's script does for pycocotools."""
    shape = {"bbox": "bbox", "segm": "segmentation", "keypoints": "keypoints"}[iou_type]
    kept = ("image_id", "category_id", "score", shape)
    return [{name: row[name] for name in kept} for row in predictions]
