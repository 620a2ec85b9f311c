"""A drop-in replacement for the `CocoEvaluator` in torchvision's and DETR's scripts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from evalsvc.coco.cocoeval import COCOeval
from evalsvc.coco.inputs import CocoLike, FilePath, list_ids
from evalsvc.coco.internals import OverrideGuard, UnsupportedAttribute, reject_overrides
from evalsvc.errors import InputError, quote_value
from evalsvc.evaluation.metric.distributed import index_first_occurrences
from evalsvc.evaluation.metric.torch_support import gather_from_ranks, is_distributed
from evalsvc.formats.in_memory.batches import Record, concatenate_batches, read_batch, select_images
from evalsvc.formats.in_memory.fields import SHAPE_FIELDS
from evalsvc.formats.in_memory.layouts import ImageBatch, ImageRecords
from evalsvc.schemas.option_types import IouType
from evalsvc.structures.categorical import Key


class CocoEvaluator(OverrideGuard):
    """Collect a model's outputs, and evaluate them with one `COCOeval` for each IoU type.

    Only the images passed to `update` are evaluated, each with its first output.

    Args:
        coco_gt: The ground truth, as a `COCO` object or a path. It is not modified.
        iou_types: A list of "bbox", "segm" or "keypoints".

    Attributes:
        coco_eval: The `COCOeval` of each IoU type, with its `params`, `stats` and `eval`.
        img_ids: The image ids that this process passed to `update`.

    Raises:
        InputError: `iou_types` is invalid, or `coco_gt` is a path to invalid ground truth.
        TypeError: A subclass overrides an unsupported internal, such as `prepare`.
    """

    eval_imgs = UnsupportedAttribute()
    prepare = UnsupportedAttribute()
    prepare_for_coco_detection = UnsupportedAttribute()
    prepare_for_coco_segmentation = UnsupportedAttribute()
    prepare_for_coco_keypoint = UnsupportedAttribute()

    def __init__(self, coco_gt: CocoLike | FilePath, iou_types: Sequence[IouType]) -> None:
        reject_overrides(type(self))
        if isinstance(iou_types, str):
            detail = (
                f"iou_types={quote_value(iou_types)} is a string. Pass a list: "
                f"[{quote_value(iou_types)}]."
            )
            raise InputError("invalid_option", detail)
        self.coco_gt = coco_gt
        self.iou_types = iou_types
        self.coco_eval = {iou_type: COCOeval(coco_gt, iouType=iou_type) for iou_type in iou_types}
        self.img_ids: list[Key | None] = []  # the ids that this process passed to `update`
        image_ids, _ = list_ids(coco_gt)
        self._known_image_ids = set(image_ids)
        self._batches = [self._read_outputs({})]
        self._has_unmatched_outputs = False

    def update(self, predictions: Mapping[Key, Record]) -> None:
        """Add a copy of one batch of outputs.

        Args:
            predictions: The output for each image id, with `labels` (N,), `scores` (N,) and the
                xyxy `boxes` (N, 4), `masks` (N, 1, H, W) or `keypoints` (N, K, 3) that `iou_types`
                requires. An empty output means no detections.

        Raises:
            InputError: An image is not in `coco_gt`, or a field is missing or has the wrong shape.
        """
        batch = self._read_outputs(predictions)
        for image_id in batch.ids:
            if image_id not in self._known_image_ids:
                detail = (
                    f"predictions has image {quote_value(image_id)}, which is not in coco_gt. Use "
                    "the image ids of coco_gt as the keys of predictions."
                )
                raise InputError("unknown_image", detail)
        self._batches.append(batch)
        self.img_ids.extend(batch.ids)
        self._has_unmatched_outputs = True

    def synchronize_between_processes(self) -> None:
        """Gather the outputs of all ranks and match them. Every rank must call this."""
        batch = concatenate_batches(self._batches)
        if is_distributed():
            batch = concatenate_batches(gather_from_ranks(batch, group=None))
        self._evaluate_batch(batch)

    def accumulate(self) -> None:
        """Fill `eval` for each IoU type, first matching any outputs that are not yet matched."""
        if self._has_unmatched_outputs:
            self._evaluate_batch(concatenate_batches(self._batches))
        for evaluation in self.coco_eval.values():
            evaluation.accumulate()

    def summarize(self) -> None:
        """Print the summary and set `stats` for each IoU type."""
        for iou_type, evaluation in self.coco_eval.items():
            print(f"IoU metric: {iou_type}")
            evaluation.summarize()

    def _read_outputs(self, predictions: Mapping[Key, Record]) -> ImageBatch:
        # In torchvision's scripts, an empty output means an image without detections.
        outputs = [output or {"labels": []} for output in predictions.values()]
        names = ["labels", "scores", *(SHAPE_FIELDS[each].name for each in self.iou_types)]
        batch = read_batch(ImageRecords(outputs, list(predictions)), "predictions", names, names)
        if "boxes" in batch.columns:
            # Subtract in the model's dtype, as the scripts do, to get bit-identical results.
            boxes = batch.columns["boxes"]
            with np.errstate(invalid="ignore", over="ignore"):
                boxes[:, 2:] -= boxes[:, :2]
        return replace(batch, box_format="xywh")

    def _evaluate_batch(self, batch: ImageBatch) -> None:
        batch = select_images(batch, list(index_first_occurrences(batch.ids).values()))
        for evaluation in self.coco_eval.values():
            evaluation.cocoDt = batch
            evaluation.params.imgIds = batch.ids
            evaluation.evaluate()
        self._has_unmatched_outputs = False
