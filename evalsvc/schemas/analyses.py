"""Response models of the analyses."""

from typing import Literal

from pydantic import BaseModel, Field

from evalsvc.schemas.option_types import Anchors, FrameName, Strides
from evalsvc.schemas.options import OptionsModel

Id = int | str | None


class OfClass(BaseModel):
    """The id and name of a class."""

    id: Id
    name: str


class Point(BaseModel):
    """Counts and metrics at a minimum score. `threshold` is null if none meets the constraint."""

    threshold: float | None
    tp: int
    fp: int
    fn: int
    precision: float | None
    recall: float | None
    f1: float | None


class ClassPoint(Point, OfClass):
    """The operating point of one class."""


class OperatingPoint(BaseModel):
    """The chosen score thresholds, with their precision, recall and F1."""

    iou: float
    goal: Literal["f1", "precision_floor", "recall_floor", "given"]
    overall: Point = Field(description="At one threshold, unless score_threshold is per class.")
    classes: list[ClassPoint] = Field(
        description="Each class at its optimal threshold, or at score_threshold."
    )
    thresholds: dict[str, float] = Field(description="Per-class values to pass as score_threshold.")
    curve: list[Point] = Field(description="All classes pooled, on a grid of thresholds.")


class CountErrorStatistics(BaseModel):
    """Statistics of the per-image count error: predicted count minus ground truth count."""

    threshold: float
    mae: float
    rmse: float
    bias: float


class ClassCount(CountErrorStatistics, OfClass):
    """The count error of one class, with its curves over the threshold grid."""

    objects: int
    mae_curve: list[float]
    rmse_curve: list[float]
    bias_curve: list[float]


class Counting(BaseModel):
    """The object counting accuracy of each class."""

    classes: list[ClassCount] = Field(
        description="Each class at the threshold that minimizes MAE, or at score_threshold."
    )
    thresholds: dict[str, float] = Field(description="Per-class values to pass as score_threshold.")
    grid: list[float] = Field(description="The score thresholds of the curves.")


class NmsTrial(Point):
    """The metrics at one NMS threshold."""

    nms_iou: float | None = Field(description="Null for no additional NMS.")
    map: float | None


class NmsSweep(BaseModel):
    """The metrics at each NMS threshold, and the recommended one."""

    recommended: NmsTrial
    trials: list[NmsTrial]


class ErrorKind(BaseModel):
    """The count and AP cost of one error type."""

    count: int
    ap_cost: float = Field(description="The AP gain if only these errors were fixed.")


class Errors(BaseModel):
    """The breakdown of errors by type."""

    iou: float
    ap: float | None
    kinds: dict[str, ErrorKind] = Field(
        description="By error type: class, location, both, duplicate, background and missed."
    )


class ConfusionCell(BaseModel):
    """The count for one pair of ground truth class and predicted class."""

    actual: int = Field(description="An index into `classes`.")
    predicted: int
    count: int


class Confusion(BaseModel):
    """A sparse confusion matrix."""

    iou: float
    threshold: float | None
    classes: list[OfClass] = Field(description="The last entry is the background.")
    cells: list[ConfusionCell] = Field(description="The nonzero cells, largest first.")


class CalibrationBin(BaseModel):
    """The mean score and the precision of the predictions in one score bin."""

    low: float
    high: float
    predictions: int
    mean_score: float | None
    precision: float | None


class Calibration(BaseModel):
    """A reliability diagram and the expected calibration error (ECE)."""

    iou: float
    ece: float | None
    bins: list[CalibrationBin]


class ImageRow(BaseModel):
    """The TP, FP and FN counts of one image."""

    image_id: int | str
    file_name: str | None
    objects: int
    tp: int
    fp: int
    fn: int
    f1: float | None
    count_error: int


class ImageTable(BaseModel):
    """One page of per-image results."""

    iou: float
    threshold: float | None
    total: int
    rows: list[ImageRow]


class Slice(BaseModel):
    """The summary of the images that have one attribute value."""

    attribute: str
    value: str | None = Field(description="Null for the images that lack the attribute.")
    images: int
    objects: int
    summary: dict[str, float | None]


class Slices(BaseModel):
    """The summaries by image attribute."""

    slices: list[Slice]


class LabelError(BaseModel):
    """A confident prediction that suggests a missing or wrong ground truth label."""

    kind: Literal["unlabelled", "wrong_class"]
    image_id: int | str
    file_name: str | None
    score: float
    predicted: str
    labelled: str | None
    bbox: list[float] = Field(description="The predicted box, as xywh.")


class LabelErrors(BaseModel):
    """One page of suspected label errors."""

    threshold: float | None
    total: int
    rows: list[LabelError] = Field(description="Sorted by descending score.")


class ClassMissRate(OfClass):
    """The miss rate curve of one class."""

    objects: int
    log_average: float
    miss_rate: list[float] = Field(description="The miss rate at each value of fppi.")


class MissRate(BaseModel):
    """The miss rate against false positives per image (FPPI)."""

    iou: float
    log_average: float | None = Field(
        description="MR-2, as the mean over the classes that have objects. Lower is better."
    )
    fppi: list[float] = Field(description="False positives per image.")
    classes: list[ClassMissRate]


class LossTerms(BaseModel):
    """YOLO loss terms: summed over each image's anchors, weighted, and averaged over images."""

    objects: int = Field(description="Number of objects that are assigned to an anchor.")
    centre: float
    size: float
    confidence: float
    classification: float
    total: float


class HeadLoss(LossTerms):
    """The loss terms of one detection head, or of all heads."""

    no_object: float = Field(description="Confidence loss of the anchors with no object.")


class ClassLoss(LossTerms, OfClass):
    """The loss terms of one class."""


class YoloLoss(BaseModel):
    """The YOLO loss: overall, per head and per class."""

    overall: HeadLoss
    heads: list[HeadLoss] = Field(description="One entry per head, finest grid first.")
    classes: list[ClassLoss]


class Analyses(BaseModel):
    """The results of the requested analyses. The others are null."""

    operating_point: OperatingPoint | None = None
    counting: Counting | None = None
    nms_sweep: NmsSweep | None = None
    errors: Errors | None = None
    confusion: Confusion | None = None
    calibration: Calibration | None = None
    images: ImageTable | None = None
    slices: Slices | None = None
    label_errors: LabelErrors | None = None
    miss_rate: MissRate | None = None
    yolo_loss: YoloLoss | None = None


class AnchorOptions(OptionsModel):
    """The anchors, strides and input frame of a YOLO model."""

    anchors: Anchors
    """Width and height of each anchor in input pixels, finest grid first."""
    strides: Strides = Field(default=[8, 16, 32])
    """Stride of each head. The anchors are divided evenly among the heads. Default: 8, 16, 32."""
    frame: FrameName
    """The network's input frame, such as letterbox:416x416."""


class Collision(BaseModel):
    """Objects that are assigned to the same anchor and grid cell, which predicts only one."""

    image_id: int | str
    anchor: int
    cell: tuple[int, int] = Field(description="Column and row.")
    boxes: list[list[float]] = Field(description="As xywh in original image coordinates.")


class AnchorFit(BaseModel):
    """How well a set of anchors fits the ground truth boxes."""

    objects: int
    best_possible_recall: float | None = Field(
        description="Fraction of objects that are assigned to an anchor."
    )
    mean_iou: float | None = Field(
        description="Mean IoU of each object's shape with its best anchor."
    )
    objects_by_anchor: list[int]
    colliding_objects: int
    collisions: list[Collision] = Field(description="The first 100 collisions.")
