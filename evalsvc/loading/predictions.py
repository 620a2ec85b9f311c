"""Build `Predictions` from raw predictions: join the images, then apply the other options."""

from dataclasses import replace
from itertools import compress
from typing import NamedTuple, cast

import numpy as np

from evalsvc.engine.columns import Detections
from evalsvc.engine.nms import apply_nms
from evalsvc.errors import InputError, format_count, format_examples
from evalsvc.geometry.box_formats import is_normalized
from evalsvc.geometry.boxes import Boxes
from evalsvc.geometry.frames import Frame
from evalsvc.geometry.registry import SHAPE_KINDS
from evalsvc.loading.class_join import (
    check_unmatched_names,
    format_class_list,
    get_class_display_names,
    join_classes,
)
from evalsvc.loading.coordinates import get_scaling_sizes, resolve_box_format, to_image_coordinates
from evalsvc.loading.duplicates import drop_duplicates
from evalsvc.loading.image_join import ImageJoin, join_images
from evalsvc.loading.lookup import check_id_types
from evalsvc.runtime.compute import Float64Array, IndexArray, find_true_indices, make_index_mask
from evalsvc.schemas.option_types import BoxFormat, ClassMap, IouType, JoinImages
from evalsvc.schemas.options import PredictionOptions, ResolvedPredictionOptions
from evalsvc.schemas.report import Finding
from evalsvc.structures.categorical import Categorical
from evalsvc.structures.ground_truth import GroundTruth
from evalsvc.structures.key_index import UNKNOWN, find_indices_by_id
from evalsvc.structures.predictions import Predictions
from evalsvc.structures.raw import DecodedShapes, RawBoxes, RawPredictions, convert_boxes_to_shapes
from evalsvc.structures.validation import warn_if_any
from evalsvc.structures.yolo_heads import JoinedHeads


class JoinedPredictions(NamedTuple):
    """Raw predictions with a ground truth image and four box coordinates for every row."""

    raw: RawPredictions
    ground_truth: GroundTruth
    images: ImageJoin
    boxes: RawBoxes
    boxes_from: IouType = "bbox"
    shapes: DecodedShapes | None = None  # set if the boxes were derived from shapes


def join_predictions(
    raw: RawPredictions, ground_truth: GroundTruth, method: JoinImages | None
) -> JoinedPredictions:
    """Join `raw` to the images of `ground_truth` by `method`, deriving any missing boxes.

    Raises `InputError` for an unknown or ambiguous image, or an invalid shape.
    """
    images = join_images(raw, ground_truth.images, method)
    if raw.boxes is not None:
        return JoinedPredictions(raw, ground_truth, images, raw.boxes)
    iou_type, raw_shapes = next(iter(raw.shapes.items()))
    rows = np.arange(len(raw), dtype=np.int32)
    decoded = raw_shapes.read_shapes(rows, ground_truth.images.sizes[images.rows], fallback=None)
    boxes = RawBoxes(decoded.shapes.bounds.xywh, "xywh")
    return JoinedPredictions(raw, ground_truth, images, boxes, iou_type, decoded)


def load_predictions(
    joined: JoinedPredictions, declared: PredictionOptions, iou_type: IouType
) -> Predictions:
    """Map classes, convert coordinates, and apply `min_score`, NMS and the duplicate policy.

    Args:
        joined: The result of `join_predictions`.
        declared: The caller's options, which override the defaults of the format.
        iou_type: The type of shape to decode.

    Raises:
        InputError: An option does not apply, or the predictions are invalid.
    """
    raw = joined.raw
    options = _resolve_options(joined, declared)
    label, class_findings = _join_labels(raw, joined.ground_truth, options.class_map)
    boxes, box_findings = _clamp_negative_sizes(_convert_boxes(joined, options), raw)
    detections = Detections(
        boxes=boxes,
        shapes=boxes,
        image=joined.images.rows,
        label=label,
        area=boxes.area if joined.shapes is None else joined.shapes.shapes.area,
        score=np.require(raw.score, requirements=["C", "W"]),
    )
    findings = [*raw.findings, *joined.images.findings, *class_findings, *box_findings]
    if joined.shapes is not None:
        findings += joined.shapes.findings

    detections, rows = _filter_detections(detections, options.min_score)
    # Masks are expensive to decode, so NMS on their boxes runs first.
    is_nms_on_shapes = SHAPE_KINDS[iou_type].replaces_boxes
    if not is_nms_on_shapes:
        detections, rows = _apply_nms(detections, rows, options, iou_type)
    area_from = joined.boxes_from
    if iou_type != "bbox":
        decoded = _load_shapes(joined, iou_type, detections, rows, options)
        detections = replace(detections, shapes=decoded.shapes)
        findings += decoded.findings
        area = decoded.area
        if area is None and (raw.uses_shape_area or is_nms_on_shapes):
            area = decoded.shapes.area
        if area is not None:
            detections = replace(detections, area=area)
            area_from = iou_type
    if is_nms_on_shapes:
        detections, _ = _apply_nms(detections, rows, options, iou_type)
    if options.duplicates == "drop":
        detections = drop_duplicates(detections)
    return Predictions(
        detections=detections,
        covered_images=make_index_mask(joined.images.listed_rows, len(joined.ground_truth.images)),
        area_from=SHAPE_KINDS[area_from].name,
        options=options,
        findings=tuple(findings),
    )


def _resolve_options(
    joined: JoinedPredictions, declared: PredictionOptions
) -> ResolvedPredictionOptions:
    raw = joined.raw
    box_format = resolve_box_format(declared.box_format, joined.boxes, raw.format, "predictions")
    values = {
        "frame": "original",
        "class_map": "identity",
        "angle": None if raw.angles is None else raw.angles.convention,
        **raw.default_options,
        **declared.get_declared_values(),
        "box_format": box_format,
        "format": raw.format,
        "join_images": joined.images.method,
    }
    return ResolvedPredictionOptions.model_construct(**values)


def _join_labels(
    raw: RawPredictions, ground_truth: GroundTruth, class_map: ClassMap
) -> tuple[IndexArray, list[Finding]]:
    """Return each row's ground truth class index or UNKNOWN, and the findings."""
    rows = join_classes(raw, ground_truth.joinable_classes, class_map)
    label = rows.take(raw.label.codes)
    findings = []
    if class_map == "identity" and not raw.classes:
        ids = ground_truth.classes.ids
        findings += check_id_types("category", raw.label.values, rows, ids, "the predictions")
    if class_map == "identity" and (rows != UNKNOWN).any():
        findings += check_unmatched_names(raw, ground_truth.joinable_classes)
    if unknown := list(compress(get_class_display_names(raw), rows == UNKNOWN)):
        if class_map == "identity" and (
            ambiguous := set(unknown) & set(ground_truth.classes.names)
        ):
            raise InputError(
                "ambiguous_class",
                f"Several classes in the ground truth have the name {format_examples(ambiguous)}. "
                "Set class_map to a mapping to their ids.",
            )
        dropped_count = format_count(np.count_nonzero(label == UNKNOWN), "prediction")
        message = (
            f"Skipped {dropped_count} of classes that are not in the ground truth "
            f"({format_examples(unknown)}). Its classes are "
            f"{format_class_list(ground_truth.classes)}. Set class_map to map them."
        )
        findings.append(Finding(code="unknown_classes", message=message))
    return label, findings


def _convert_boxes(joined: JoinedPredictions, options: ResolvedPredictionOptions) -> Boxes:
    ground_truth = joined.ground_truth
    raw_coordinates = joined.boxes.coordinates
    box_format = options.box_format
    frame = Frame.from_string(options.frame)
    if joined.shapes is not None and (box_format != "xywh" or not frame.is_original):
        detail = (
            "The predictions have no bbox, so box_format and frame cannot apply "
            f"(box_format={box_format}, frame={options.frame}). Omit both options."
        )
        raise InputError("not_applicable", detail)

    is_in_pixels = frame.is_original and not is_normalized(box_format)
    if (
        ground_truth.has_no_image_sizes
        and is_in_pixels
        and (sizes := _get_prediction_image_sizes(joined.raw)) is not None
    ):
        raw_coordinates = raw_coordinates / np.tile(sizes, 2)
        box_format = cast(BoxFormat, f"{box_format}_normalized")
    return to_image_coordinates(
        joined.raw,
        raw_coordinates,
        box_format,
        frame,
        joined.images.rows,
        ground_truth.images,
        has_no_image_sizes=ground_truth.has_no_image_sizes,
    )


def _get_prediction_image_sizes(raw: RawPredictions) -> Float64Array | None:
    """Return the (N, 2) image size of each row, or None unless `raw` declares all of them."""
    if not raw.images or raw.images.sizes.min() <= 0:
        return None
    rows = find_indices_by_id(raw.image.values, raw.images.ids)
    return None if (rows == UNKNOWN).any() else raw.images.sizes[rows][raw.image.codes]


def _clamp_negative_sizes(boxes: Boxes, raw: RawPredictions) -> tuple[Boxes, list[Finding]]:
    def describe_row(row: int) -> str:
        side = "width" if boxes.size[row, 0] < 0 else "height"
        return f"{raw.locate(row, 'box')} has negative {side}"

    advice = (
        "Such boxes are treated as empty and count as false positives; "
        "pycocotools would silently ignore them."
    )
    if findings := warn_if_any(
        boxes.has_negative_size, "negative_size", describe_row, advice=advice
    ):
        return Boxes(np.maximum(boxes.xywh, [-np.inf, -np.inf, 0, 0])), findings
    return boxes, []


def _filter_detections(
    detections: Detections, min_score: float | None
) -> tuple[Detections, IndexArray]:
    """Drop unknown classes and scores below `min_score`. Also return the remaining indices."""
    is_selected = detections.label != UNKNOWN
    if min_score is not None:
        is_selected &= detections.score >= min_score
    if is_selected.all():
        return detections, np.arange(len(detections), dtype=np.int32)
    rows = find_true_indices(is_selected)
    return detections.take(rows), rows


def _apply_nms(
    detections: Detections, rows: IndexArray, options: PredictionOptions, iou_type: IouType
) -> tuple[Detections, IndexArray]:
    if options.nms_iou is None:
        return detections, rows
    kept_rows = apply_nms(
        detections, options.nms_iou, class_agnostic=options.nms_class_agnostic, iou_type=iou_type
    )
    return detections.take(kept_rows), rows[kept_rows]


def _load_shapes(
    joined: JoinedPredictions,
    iou_type: IouType,
    detections: Detections,
    rows: IndexArray,
    options: ResolvedPredictionOptions,
) -> DecodedShapes:
    """Decode the shapes of `detections`, whose indices in the raw predictions are `rows`."""
    if joined.shapes is not None and joined.boxes_from == iou_type:
        return DecodedShapes(joined.shapes.shapes.take(rows))
    raw_shapes = joined.raw.shapes.get(iou_type) or joined.raw.find_shapes(iou_type, options.angle)
    if raw_shapes is None:
        return convert_boxes_to_shapes(iou_type, detections.boxes, "predictions")
    frame = Frame.from_string(options.frame)
    sizes = joined.ground_truth.images.sizes
    are_normalized = joined.boxes.format is not None and is_normalized(joined.boxes.format)
    if frame.is_original:
        if joined.ground_truth.has_no_image_sizes and not are_normalized and len(rows):
            detail = "The predictions are in pixels, but the ground truth has no image sizes."
            raise InputError("missing_image_size", f"{detail} Set image_sizes.")
        return raw_shapes.read_shapes(rows, sizes[detections.image], fallback=detections.boxes)

    scaling_sizes = get_scaling_sizes(
        sizes, "xywh", frame, has_no_image_sizes=joined.ground_truth.has_no_image_sizes
    )
    if are_normalized:
        sizes = frame.compute_extents(
            scaling_sizes
        )  # the shapes are normalized to the frame, like the boxes
    decoded = raw_shapes.read_shapes(rows, sizes[detections.image], fallback=detections.boxes)
    transformed = decoded.shapes.to_image_coordinates(
        frame.compute_transform(scaling_sizes), detections.image
    )
    return decoded._replace(
        shapes=transformed, area=None if decoded.area is None else transformed.area
    )


def join_heads(joined: JoinedPredictions, options: ResolvedPredictionOptions) -> JoinedHeads | None:
    """Join raw YOLO heads as their predictions were joined. Returns None if there are none."""
    raw = joined.raw
    ground_truth = joined.ground_truth
    if raw.heads is None:
        return None
    # An image or a class need not have any prediction above min_score.
    all_images = replace(raw, image=Categorical.from_values(raw.heads.images))
    all_classes = replace(raw, label=Categorical.from_values(np.arange(raw.heads.class_count)))
    image_rows = join_images(all_images, ground_truth.images, options.join_images).rows
    class_rows = join_classes(all_classes, ground_truth.joinable_classes, options.class_map)
    return JoinedHeads(
        decode=raw.heads.decode,
        image_ids=[ground_truth.images.ids[row] for row in image_rows.tolist()],
        class_ids=[None if row == UNKNOWN else ground_truth.classes.ids[row] for row in class_rows],
        anchors=np.array(options.anchors),
        frame=options.frame,
    )
