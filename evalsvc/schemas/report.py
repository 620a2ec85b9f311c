"""The evaluation report, as Python objects and as the JSON response."""

from http import HTTPStatus
from typing import Any, Self

from pydantic import BaseModel, Field, GetCoreSchemaHandler, field_validator
from pydantic_core import CoreSchema, core_schema

from evalsvc.errors import EvalsvcError
from evalsvc.schemas.analyses import Analyses
from evalsvc.schemas.option_types import ShapeName
from evalsvc.schemas.options import Options


class Summary(dict[str, float | None]):
    """The summary values in pycocotools' order. `summary.map` is `summary["map"]`."""

    def __getattr__(self, name: str) -> float | None:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"Summary has no {name!r}. Available: {', '.join(self)}") from None

    @classmethod
    def __get_pydantic_core_schema__(cls, _: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_after_validator_function(cls, handler(dict[str, float | None]))


class Finding(BaseModel, frozen=True):
    """A property of the input that skews the result, or that pycocotools handles differently."""

    code: str
    message: str
    fix: dict[str, Any] | None = Field(default=None, description="Option values that would fix it.")


class ClassResult(BaseModel):
    """The metrics of one class. They are null if the class has no ground truth objects."""

    id: int | str | None = Field(description="Null when all classes are pooled.")
    name: str
    objects: int = Field(description="Ground truth count, excluding crowd and ignored objects.")
    predictions: int
    ap: float | None
    ap50: float | None
    ap75: float | None
    ar: float | None


class ClassCurves(BaseModel):
    """The precision-recall curves of one class, indexed [IoU threshold][recall point]."""

    id: int | str | None
    precision: list[list[float]]
    score: list[list[float]] = Field(description="The score threshold at each point.")


class PrCurves(BaseModel):
    """Precision against recall, indexed [IoU threshold][recall point]."""

    recall: list[float]
    iou_thresholds: list[float]
    mean_precision: list[list[float]]
    classes: list[ClassCurves]


class CrossCheck(BaseModel):
    """The result of comparing the metrics with a reference implementation."""

    reference: str
    max_abs_difference: float = Field(
        description="Maximum over the summary and the full precision and recall arrays."
    )


class Report(BaseModel):
    """The result of an evaluation."""

    summary: Summary = Field(
        description="map, ap50, ap75, AP by area range, AR by max detections, and AR by area "
        "range. Null means undefined.",
        examples=[{"map": 0.505, "ap50": 0.697, "ap75": 0.573, "ar_100": 0.595}],
    )
    summary_caps: dict[str, int | None] = Field(
        description="Max detections for each summary value."
    )
    # Reports that 0.1.0 wrote lack these two.
    scoring: str = Field(default="", description="What was measured, such as: COCO masks.")
    image_count: int | None = Field(default=None, description="Number of evaluated images.")
    prediction_area: ShapeName = Field(
        default="box", description="The shape whose area assigns a prediction to an area range."
    )
    classes: list[ClassResult] = Field(repr=False)
    curves: PrCurves | None = Field(repr=False)
    findings: list[Finding]
    cross_check: CrossCheck | None
    analyses: Analyses | None = Field(
        default=None, description="The analyses in `include`.", repr=False
    )
    options: Options = Field(description="The options as applied, defaults included.", repr=False)

    @field_validator("options", mode="before")
    @classmethod
    def _drop_unknown_options(cls, options: object) -> object:
        """Drop options that a newer service added. They are an error only in a request."""
        if not isinstance(options, dict):
            return options
        return {name: value for name, value in options.items() if name in Options.model_fields}

    def get_class_names(self) -> dict[int | str | None, str]:
        """Return a mapping from class id to class name."""
        return {each.id: each.name for each in self.classes}


class Problem(BaseModel):
    """An error response, as RFC 9457 problem details."""

    type: str = "about:blank"
    title: str
    status: int
    code: str = Field(description="Stable, machine-readable error code.")
    detail: str = Field(description="Names the file, the record, the field and the count.")
    fix: dict[str, Any] | None = Field(default=None, description="Option values that would fix it.")

    @classmethod
    def from_error(cls, error: Exception, status: int | None = None) -> Self:
        """Convert `error`. Any exception other than `EvalsvcError` becomes `internal_error`."""
        if not isinstance(error, EvalsvcError):
            error = EvalsvcError("internal_error", "Internal error. See the service's log.")
        status = status or error.status
        title = HTTPStatus(status).phrase
        return cls(title=title, status=status, code=error.code, detail=error.detail, fix=error.fix)
