"""The options, declared once. Form fields, CLI flags, keywords and the docs derive from here."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from evalsvc import limits
from evalsvc.errors import InputError, LimitError, quote_value
from evalsvc.runtime.encoding import decode_text
from evalsvc.schemas.option_types import (
    AnalysisNames,
    Anchors,
    Angle,
    AreaRanges,
    BoxFormat,
    ClassMapValue,
    CsvText,
    FrameName,
    GroundTruthFormat,
    ImageSubset,
    InputSize,
    IouType,
    JoinImages,
    MaxDetections,
    Names,
    NmsValues,
    PredictionFormat,
    ProtocolName,
    Score,
    ScoreThreshold,
    Sigmas,
    StringList,
    Thresholds,
    UnitInterval,
    YoloLayout,
)

# On the command line and in Python, these may be the path of a file that contains the value.
FROM_FILE = frozenset({"class_map", "image_sizes", "images", "classes"})
# In a form, a query or a command, these take several values by being repeated.
REPEATABLE = frozenset(
    {
        "iou_thresholds",
        "max_detections",
        "area_ranges",
        "class_map",
        "anchors",
        "strides",
        "include",
        "nms_values",
        "slice_by",
        "keypoint_sigmas",
        "images",
        "classes",
        "ancestors",
        "metadata",
        "outcome",
        "change",
        "slice",
        "not_taken_for",
        "among",
    }
)


def _read_option_file(name: str, value: object) -> object:
    """Read `value` if it is a `Path`. An HTTP request cannot produce one, so it opens no file."""
    if name not in FROM_FILE or not isinstance(value, Path):
        return value
    try:
        return decode_text(value.read_bytes()) + "\n"
    except OSError as error:
        detail = f"Cannot read {name}={value}: {error.strerror}."
        raise InputError("unreadable_file", detail) from None


def _format_first_error(error: ValidationError, raw_values: Mapping[str, object]) -> str:
    first = error.errors()[0]
    location = first["loc"]
    name = str(location[0]) if location else "options"
    if first["type"] == "missing" and raw_values.get(name) is None:
        return f"The option {name} is required."
    reason = first["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    is_in_list_item = len(location) > 2 and isinstance(location[1], int)
    if is_in_list_item:
        reason = f"{location[2]}: {reason}"
    return f"Invalid {name}={quote_value(raw_values.get(name))}: {reason}."


class OptionsModel(BaseModel):
    """The base class of option models, which are parsed from keyword arguments or text fields."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    @classmethod
    def get_option_names(cls) -> list[str]:
        """Return the public option names, with aliases applied."""
        return [field.alias or name for name, field in cls.model_fields.items()]

    @classmethod
    def parse(cls, raw_values: Mapping[str, Any]) -> Self:
        """Validate `raw_values`, in which None means unset.

        Raises `InputError` for an unknown option or an invalid value.
        """
        if unknown := raw_values.keys() - cls.get_option_names():
            name = min(unknown)
            nearest = get_close_matches(name[:100].lower(), cls.get_option_names(), n=1, cutoff=0)[
                0
            ]
            raise InputError(
                "unknown_option", f"Unknown option {quote_value(name)}. Did you mean {nearest}?"
            )
        values = {
            name: _read_option_file(name, value)
            for name, value in raw_values.items()
            if value is not None
        }
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError("invalid_option", _format_first_error(error, raw_values)) from None
        except RecursionError:
            detail = "An option's value is nested too deeply. Flatten its lists or mappings."
            raise LimitError("nested_too_deeply", detail) from None

    def get_declared_values(self) -> dict[str, Any]:
        """Return the options that the caller set explicitly, by field name."""
        return {name: getattr(self, name) for name in self.model_fields_set}

    def select_options[Model: OptionsModel](self, model: type[Model]) -> Model:
        """Return an instance of `model` with the explicitly set options that it defines."""
        return model.model_construct(
            **{
                name: value
                for name, value in self.get_declared_values().items()
                if name in model.model_fields
            }
        )

    @classmethod
    def from_text(cls, fields: Iterable[tuple[str, str]]) -> Self:
        """Parse the (name, value) pairs of a form or a query. An empty value counts as unset."""
        grouped: dict[str, list[str]] = {}
        for name, value in fields:
            if value.strip():
                grouped.setdefault(name, []).append(value)
        for name, values in grouped.items():
            if name in cls.get_option_names() and name not in REPEATABLE and len(set(values)) > 1:
                detail = (
                    f"The option {name} has conflicting values {quote_value(values)}. Set it once."
                )
                raise InputError("invalid_option", detail)
        return cls.parse(
            {
                name: values if name in REPEATABLE and len(values) > 1 else values[0]
                for name, values in grouped.items()
            }
        )


class GroundTruthOptions(OptionsModel):
    """Options for reading the ground truth."""

    gt_box_format: BoxFormat | None = None
    """Box format of the ground truth. Default: the file format's convention."""
    gt_format: GroundTruthFormat | None = None
    """File format of the ground truth. Default: detected from the content."""
    gt_angle: Angle | None = None
    """Angle convention of the ground truth's five-number oriented boxes."""
    crowd_masks: Literal["crowds", "objects"] | None = None
    """Whether RLE masks with iscrowd=1 are crowd regions or ordinary objects. Default: objects in a
    CVAT export, otherwise crowds."""
    image_sizes: CsvText | None = None
    """Image sizes, as a CSV table with the columns file_name, width and height."""
    split: str | None = None
    """Ground truth split to evaluate, such as `val`, or `all` for every split."""


class NmsOptions(OptionsModel):
    """Options that `nms_iou` and the NMS sweep share, so that their results agree."""

    nms_class_agnostic: bool = False
    """Apply NMS across classes instead of per class."""


class PredictionOptions(NmsOptions):
    """Options for reading the predictions."""

    box_format: BoxFormat | None = None
    """Box format of the predictions. Default: the file format's convention."""
    format: PredictionFormat | None = None
    """File format of the predictions. Default: detected from the content."""
    angle: Angle | None = None
    """Angle convention of five-number predicted oriented boxes. With `_swapped`, the height
    precedes the width. Default: radians_clockwise for the fields `rbox` and `obb`."""
    frame: FrameName | None = None
    """Coordinate frame of the predictions: original (the default), resize:WxH, letterbox:WxH,
    letterbox_rect:WxH, letterbox_topleft:WxH, shorter_side:MINxMAX, square, square_stretched or
    square_topleft_stretched."""
    class_map: ClassMapValue | None = None
    """Mapping from predicted classes to ground truth classes: a rule, class names in index order,
    or an explicit mapping. Default: identity, or minus_one for one-based COCO results against YOLO
    labels."""
    join_images: JoinImages | None = None
    """Key that joins predictions to ground truth images. Default: the one that matches
    one-to-one. `plus_one` and `minus_one` first renumber the predicted images."""
    min_score: Score | None = None
    """Drop predictions with a score below this. Default: no minimum, or 0.001 for raw YOLO
    output."""
    nms_iou: UnitInterval | None = None
    """NMS threshold: drop a box whose IoU with a higher-scoring box exceeds this. Default: no NMS,
    or 0.7 for raw YOLO output."""
    duplicates: Literal["keep", "drop"] | None = None
    """Keep or drop exact duplicate predictions; pycocotools keeps them. Default: keep them, but
    reject the file if an image appears to have been added twice."""
    anchors: Anchors | None = None
    """For raw YOLO heads: width and height of each anchor in input pixels, finest grid first."""
    input_size: InputSize | None = None
    """For raw YOLO heads: the network's input size, as WxH. Default: the size in `frame`."""
    yolo_layout: YoloLayout | None = None
    """For raw YOLO output: the tensor layout. Default: the one whose shape matches the number of
    classes, and v3_heads for heads."""


class ResolvedPredictionOptions(PredictionOptions):
    """The prediction options as applied to one file, with the defaults resolved."""

    box_format: BoxFormat
    frame: FrameName
    class_map: ClassMapValue
    join_images: JoinImages


class ScoringOptions(OptionsModel):
    """Options that define the metrics."""

    iou_type: IouType = "bbox"
    """IoU type: boxes, masks, keypoints or oriented boxes. The DOTA protocol changes the default to
    obb."""
    keypoint_sigmas: Sigmas | None = None
    """OKS standard deviation of each keypoint, as a fraction of the object's scale. Default: COCO's
    17 values."""
    protocol: ProtocolName = "coco"
    """Evaluation protocol, which defines matching and averaging. voc uses all-point interpolation,
    and voc07 uses 11 points."""
    pixel_inclusive: bool | None = None
    """Use inclusive pixel coordinates, as the VOC devkit does: a box from 0 to 9 is 10 pixels wide.
    Default: true for the VOC protocols."""
    iou_thresholds: Thresholds | None = None
    """IoU thresholds, each above 0 and at most 1. Default: 0.50 to 0.95 in steps of 0.05."""
    max_detections: MaxDetections | None = None
    """Max detections per image and class, as in AR@100. Default: 1, 10, 100."""
    area_ranges: AreaRanges | None = None
    """Area ranges in square pixels, each as name:low:high. Default: COCO's small, medium, large."""
    class_agnostic: bool = False
    """Pool all classes, so that a prediction can match ground truth of any class."""
    honor_ignore: bool = False
    """Ignore ground truth objects whose `ignore` field is set. pycocotools does not."""
    images: ImageSubset | None = None
    """Evaluate only these images, by id or file name. `predicted` selects the images that occur in
    the predictions. Default: all."""
    classes: Names | None = None
    """Evaluate only these classes, by name or id. Default: all."""

    @model_validator(mode="before")
    @classmethod
    def _default_to_obb_for_dota(cls, raw_values: object) -> object:
        if isinstance(raw_values, dict) and raw_values.get("protocol") == "dota":
            return {"iou_type": "obb"} | raw_values
        return raw_values


class Scoring(ScoringOptions):
    """Scoring options with the protocol's defaults. None means no limit, or no area ranges."""

    pixel_inclusive: bool
    iou_thresholds: Thresholds


class AnalysisOptions(NmsOptions):
    """Options for the analyses."""

    analysis_iou: Annotated[float, Field(gt=0, le=1)] | None = None
    """IoU threshold for a true positive in the analyses and in the gate's precision, recall and f1.
    Default: the first IoU threshold."""
    score_threshold: ScoreThreshold | None = None
    """Minimum score for the analyses and for the gate's precision, recall and f1: a number, or a
    mapping from class to number. Default for analyses: the optimal threshold."""
    precision_floor: UnitInterval | None = None
    """Choose the score threshold that maximizes recall at this minimum precision, instead of F1."""
    recall_floor: UnitInterval | None = None
    """Choose the score threshold that maximizes precision at this minimum recall, instead of F1."""
    nms_values: NmsValues | None = None
    """IoU thresholds for the NMS sweep. Default: 0.3 to 0.9 in steps of 0.1."""
    calibration_bins: int = Field(default=10, ge=1, le=1000)
    """Number of equal-width score bins for calibration."""
    lambda_coord: float = Field(default=5, ge=0, le=1e6)
    """Weight of the box coordinate terms in the YOLO loss."""
    lambda_noobj: float = Field(default=0.5, ge=0, le=1e6)
    """Weight of the no-object confidence term in the YOLO loss."""
    slice_by: StringList | None = None
    """Image attributes to slice by. Default: every attribute with 2 to 20 distinct values."""
    sort: Literal["errors", "fp", "fn", "tp", "f1", "objects", "count_error", "image"] = "errors"
    """Sort key of the per-image table, worst first."""
    offset: int = Field(default=0, ge=0, le=2**31)
    """Number of rows to skip in the per-image table and the label errors."""
    rows: int = Field(default=100, ge=1, le=limits.TABLE_PAGE_ROWS)
    """Maximum number of rows in the per-image table and the label errors."""


class ComparisonSideOptions(PredictionOptions):
    """The options that may differ between the two sides of a comparison."""

    score_threshold: ScoreThreshold | None = None
    """The score threshold at which this side is deployed."""


class ReportOptions(AnalysisOptions):
    """Options that select the report's content."""

    curves: Literal["first", "all", "none"] = "first"
    """IoU thresholds for which the report includes precision-recall curves."""
    include: AnalysisNames | None = None
    """Analyses to add to the report."""
    cross_check: bool = False
    """Also run pycocotools on the normalized input, and report the maximum difference."""


class Options(ReportOptions, ScoringOptions, PredictionOptions, GroundTruthOptions):
    """All options of an evaluation."""
