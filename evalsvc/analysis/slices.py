"""Summary metrics for each value of an image attribute. A slice weights each image 0 or 1."""

from collections.abc import Mapping, Sequence

import numpy as np

from evalsvc import limits
from evalsvc.analysis.context import AnalysisContext
from evalsvc.engine.accumulation import restrict_to_images
from evalsvc.engine.summary import compute_metrics
from evalsvc.errors import InputError, LimitError, format_examples, quote_value
from evalsvc.runtime.compute import BoolArray, map_in_parallel
from evalsvc.runtime.encoding import format_field_value
from evalsvc.schemas.analyses import Slice, Slices
from evalsvc.structures.ground_truth import GroundTruth

_METADATA_ATTRIBUTES = (
    "id",
    "file_name",
    "width",
    "height",
    "license",
    "date_captured",
    "coco_url",
    "flickr_url",
)
_MAX_DEFAULT_CARDINALITY = 20


def _get_attribute_values(ground_truth: GroundTruth, name: str) -> list[str | None]:
    if name not in ground_truth.image_attributes:
        known = format_examples(ground_truth.image_attributes, 20)
        detail = (
            f"The ground truth images have no attribute {quote_value(name)}. "
            f"Available attributes: {known}."
        )
        raise InputError("unknown_attribute", detail)
    return list(map(ground_truth.image_attributes[name].get, range(len(ground_truth.images))))


def find_images_by_attributes(
    ground_truth: GroundTruth, requested: Mapping[str, str | float]
) -> BoolArray:
    """Return the mask of images whose attributes equal all the `requested` values.

    Raises `InputError` if no image has one of the attributes or values.
    """
    is_selected = np.ones(len(ground_truth.images), np.bool_)
    for name, value in requested.items():
        values = _get_attribute_values(ground_truth, name)
        text = format_field_value(value)
        if text not in values:
            detail = (
                f"No image has the value {quote_value(value)} for the attribute "
                f"{quote_value(name)}. Available values: "
                f"{format_examples(dict.fromkeys(values), 20)}."
            )
            raise InputError("unknown_attribute", detail)
        is_selected &= np.array(values, object) == text
    return is_selected


def find_images_in_slice(ground_truth: GroundTruth, condition: str) -> BoolArray:
    """Return the mask of images that match `condition`.

    `condition` is "name=value", or "name" for the images that lack that attribute.
    """
    if condition in ground_truth.image_attributes:
        return np.array([value is None for value in _get_attribute_values(ground_truth, condition)])
    # An attribute name may itself contain "=", so the longest matching name is used.
    matching_names = (
        name for name in ground_truth.image_attributes if condition.startswith(f"{name}=")
    )
    name = max(matching_names, key=len, default=condition.partition("=")[0])
    return find_images_by_attributes(ground_truth, {name: condition[len(name) + 1 :]})


def list_slices(
    ground_truth: GroundTruth, names: Sequence[str] | None
) -> list[tuple[str, str | None]]:
    """List the (attribute, value) pairs of `names`; by default, of low-cardinality attributes."""
    return [
        (name, value)
        for name in names or _find_default_attributes(ground_truth)
        for value in sorted(
            set(_get_attribute_values(ground_truth, name)), key=str
        )  # one may be None
    ]


def _find_default_attributes(ground_truth: GroundTruth) -> list[str]:
    names = []
    for name, by_row in ground_truth.image_attributes.items():
        values: set[str | None] = set(by_row.values())
        if len(by_row) < len(ground_truth.images):
            values.add(None)
        if name not in _METADATA_ATTRIBUTES and 2 <= len(values) <= _MAX_DEFAULT_CARDINALITY:
            names.append(name)
    return names


def compute_slice_metrics(context: AnalysisContext) -> Slices:
    """Compute the summary of each slice. Raises `LimitError` above `limits.SLICES` slices."""
    ground_truth = context.run.ground_truth
    match_result = context.run.match_result
    names = context.options.slice_by or _find_default_attributes(ground_truth)
    requested = list_slices(ground_truth, names)
    if len(requested) > limits.SLICES:
        detail = (
            f"The slice_by attributes {format_examples(names)} produce {len(requested):,} slices, "
            f"which exceeds the limit of {limits.SLICES}. Use attributes with fewer distinct "
            "values."
        )
        raise LimitError("too_many_slices", detail)
    metrics = match_result.protocol.get_summary_metrics()
    annotation_counts = np.bincount(
        match_result.annotations.image[match_result.is_counted], minlength=len(ground_truth.images)
    )

    def evaluate_slice(pair: tuple[str, str | None]) -> Slice:
        name, value = pair
        images = np.array([each == value for each in _get_attribute_values(ground_truth, name)])
        scores = compute_metrics(restrict_to_images(match_result, images), metrics.values())
        summary = {key: scores.compute_mean(metric) for key, metric in metrics.items()}
        return Slice(
            attribute=name,
            value=value,
            images=images.sum(),
            objects=int(annotation_counts[images].sum()),
            summary=summary,
        )

    return Slices(
        slices=map_in_parallel(evaluate_slice, requested, row_count=len(match_result.detections))
    )
