"""Checks that a fix which improves mAP is right for every class and image size."""

from dataclasses import replace

import numpy as np

from evalsvc.diagnosis.candidates import CandidateEvaluator, CandidateResult
from evalsvc.diagnosis.groups import group_by_image_size
from evalsvc.diagnosis.interpretation import Interpretation, OptionFix
from evalsvc.diagnosis.offsets import BoxPairs, compute_paired_z_score
from evalsvc.errors import quote_value
from evalsvc.geometry.box_formats import decode_boxes, encode_boxes
from evalsvc.geometry.boxes import Boxes
from evalsvc.geometry.frames import LETTERBOX_STRIDE, Frame
from evalsvc.runtime.compute import IndexArray, Int64Array, find_true_indices

_MAX_LOSS_Z = 2.5
_OFFSET_TOLERANCE = 0.015  # of mAP
_FRAME_OFFSET_FRACTION = 0.1
_FORMAT_OFFSET_FRACTION = 0.25  # of a box format's gain; no two formats are nearly equal
# A model's own bias may be as large as these.
_MAX_SMALL_SHIFT = 16  # pixels
_MAX_SMALL_FRACTION = 0.05  # of a scale, and of the image size for a shift
_MIN_SMALL_IMAGE_FRACTION = 0.9
_MIN_Z_OVER_BIAS = 2
_MIN_MAP_OVER_BIAS = 0.01


def find_objection(
    interpretation: Interpretation, current_result: CandidateResult, candidate: CandidateResult
) -> str | None:
    """Return a sentence that says where the fix of `candidate` does not hold, or None."""
    ground_truth = interpretation.ground_truth
    annotations = ground_truth.annotations
    labels = annotations.label.astype(np.int64)
    sizes = ground_truth.images.sizes
    size_groups = group_by_image_size(sizes)[annotations.image]
    gains = candidate.ap_contribution - current_result.ap_contribution

    def find_losses(groups: Int64Array) -> Int64Array:
        """Return the annotations of the groups whose gain is significantly negative."""
        limits = -_MAX_LOSS_Z * np.sqrt(np.bincount(groups, gains**2))
        return np.flatnonzero((np.bincount(groups, gains) < limits)[groups])

    if len(rows := find_losses(labels)):
        name = quote_value(ground_truth.classes.get_display_name(labels[rows[0]]))
        return f"But the class {name} then matches worse, so these options are not the cause."
    failing_images = annotations.image[find_losses(size_groups)].tolist()
    if "frame" in candidate.fix:
        failing_images += np.flatnonzero(candidate.weak_images).tolist()
    if failing_images:
        width, height = sizes[failing_images[0]]
        return f"But the boxes do not match in some image sizes, such as {width:g}x{height:g}."

    if not candidate.fix.keys() & {"frame", "box_format", "gt_box_format"}:
        return None
    gain = candidate.mean_ap - current_result.mean_ap
    checks = [(np.zeros_like(labels), max(_OFFSET_TOLERANCE, _FORMAT_OFFSET_FRACTION * gain), "")]
    if "frame" in candidate.fix:
        # Opposite offsets in two groups cancel in the fit to all boxes.
        tolerance = min(_OFFSET_TOLERANCE, _FRAME_OFFSET_FRACTION * gain)
        checks = [
            (np.zeros_like(labels), tolerance, ""),
            (size_groups, tolerance, " in images of some sizes"),
            (labels, _FORMAT_OFFSET_FRACTION * gain, " in some classes"),
        ]
    for groups, max_cost, scope in checks:
        costs = candidate.box_pairs.estimate_group_costs(groups[candidate.paired_gt_index])
        if sum(cost for cost, _ in costs) * candidate.ap50 > max_cost:
            offset = max(costs, key=lambda each: each[0])[1].fit_offset()
            return f"The boxes are then still {offset}{scope}, which no option fixes."
    return None


def is_small_shift(interpretation: Interpretation, fix: OptionFix) -> bool:
    """Return whether `fix` only changes `frame`, and barely moves or resizes the boxes."""
    all_sizes = interpretation.ground_truth.images.sizes
    image = find_true_indices(all_sizes[:, 0] > 0)
    if fix.keys() != {"frame"} or not len(image):
        return False
    sizes = all_sizes[image]
    whole_images = Boxes(np.hstack([np.zeros_like(sizes), sizes]))
    changes = np.abs(_undo_frame(interpretation, fix, whole_images, image).xywh - whole_images.xywh)
    max_shifts = np.maximum(_MAX_SMALL_SHIFT, _MAX_SMALL_FRACTION / 2 * sizes)
    is_small = changes <= np.hstack([max_shifts, _MAX_SMALL_FRACTION * sizes])
    return bool(is_small.all(axis=1).mean() >= _MIN_SMALL_IMAGE_FRACTION)


def _undo_frame(
    interpretation: Interpretation, fix: OptionFix, boxes: Boxes, image: IndexArray
) -> Boxes:
    """Convert `boxes`, as loaded with the frame in `fix`, to those of the current frame."""
    box_format, current_frame = interpretation.encoding
    sizes = interpretation.ground_truth.images.sizes
    coordinates = encode_boxes(
        boxes, box_format, Frame.from_string(str(fix["frame"])), image, sizes
    )
    return decode_boxes(coordinates, box_format, Frame.from_string(current_frame), image, sizes)


def is_model_bias(
    evaluator: CandidateEvaluator, candidate: CandidateResult, *, is_estimated: bool
) -> bool:
    """Return whether a bias of the model explains the gain of the frame in `candidate`.

    A frame of a usual size need only match as well as the boxes do without their bias. Any other
    frame that `is_estimated` from the boxes can imitate a bias, so it must match better.
    """
    interpretation = evaluator.interpretation
    ground_truth = interpretation.ground_truth
    if candidate.fix.keys() != {"frame"} or ground_truth.has_no_image_sizes:
        return False
    frame = Frame.from_string(str(candidate.fix["frame"]))
    is_usual = (
        not is_estimated or frame.width % LETTERBOX_STRIDE == frame.height % LETTERBOX_STRIDE == 0
    )
    # The current matches lack the boxes that the bias affects most.
    predicted, gt_boxes = candidate.box_pairs
    image = ground_truth.annotations.image[candidate.paired_gt_index]
    pairs = BoxPairs(_undo_frame(interpretation, candidate.fix, predicted, image), gt_boxes)
    detections = interpretation.predictions.detections
    boxes = pairs.remove_model_bias(detections.boxes)
    unbiased = evaluator.evaluate_detections(replace(detections, boxes=boxes), {}, clipped=True)
    z = compute_paired_z_score(candidate.ap_contribution - unbiased.ap_contribution)
    advantage = candidate.mean_ap - unbiased.mean_ap
    is_significant = abs(z) >= _MIN_Z_OVER_BIAS and abs(advantage) >= _MIN_MAP_OVER_BIAS
    return advantage < 0 if is_significant else not is_usual
