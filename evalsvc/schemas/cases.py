"""Query and response models for cases: individual predictions and ground truth objects."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Literal, Protocol

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema

from evalsvc import limits
from evalsvc.runtime.encoding import format_field_value
from evalsvc.schemas.option_types import (
    IouType,
    Label,
    Score,
    ScoreThreshold,
    split_comma_separated,
)
from evalsvc.schemas.options import OptionsModel

CaseOutcome = Literal["tp", "fp", "fn", "ignored", "confused"]
ErrorName = Literal["class", "location", "both", "duplicate", "background", "missed"]
ChangeName = Literal["lost", "gained", "loosened", "new"]
CaseOrder = Literal["highest_score", "lowest_score", "largest", "smallest", "loosest", "image"]
AppliedThreshold = float | dict[str, float] | Literal["all"]
QueryValue = str | list[str]

_COMMA_SEPARATED = ("outcome", "change")


def get_overlap_name(iou_type: IouType) -> str:
    """Return the name of the overlap measure for `iou_type`: "OKS" or "IoU"."""
    return "OKS" if iou_type == "keypoints" else "IoU"


def format_rounded_down(value: float) -> str:
    """Format a score or IoU to 3 decimals, rounded down so that it never overstates `value`."""
    nearest = round(value, 3)
    return f"{nearest - 0.001 if nearest > round(value, 12) else nearest:.3f}"


def wrap_in_list(value: object) -> object:
    """Wrap a single string or integer in a list. Other values are returned as is."""
    return [value] if isinstance(value, str | int) else value


ClassKeys = Annotated[list[int | str], Field(max_length=100), BeforeValidator(wrap_in_list)]
# Declared as a string, or Swagger UI would accept only a number.
_ThresholdOrAll = Annotated[ScoreThreshold | Literal["all"], WithJsonSchema({"type": "string"})]


ClassId = int | str | None


class NamedClass(Protocol):
    """A class with an id and a name."""

    @property
    def id(self) -> ClassId: ...

    @property
    def name(self) -> str: ...


def make_class_keys(classes: Sequence[NamedClass]) -> dict[ClassId, str]:
    """Return the filter value for each class id: the name, plus the id if the name is ambiguous.

    An id alone is not enough, because it may equal another class's name.
    """
    name_counts = Counter(each.name for each in classes)
    keys = {}
    for each in classes:
        is_distinct = name_counts[each.name] == 1 and each.name.strip()
        keys[each.id] = each.name if is_distinct else f"{each.name} (id {each.id})".strip()
    return keys


class CaseQuery(OptionsModel):
    """Filters, sort order and pagination for a run's cases."""

    outcome: Annotated[list[CaseOutcome], BeforeValidator(split_comma_separated)] | None = None
    """Comma-separated outcomes: tp, fp, fn, ignored, confused. Default: all except ignored."""
    error: ErrorName | None = None
    """Only cases with this error type."""
    class_: str | int | None = Field(default=None, alias="class")
    """Class name or id of the ground truth object, or of the prediction if it is unmatched."""
    taken_for: str | int | None = None
    """Only ground truth objects that were predicted as this class. Implies across_classes."""
    not_taken_for: ClassKeys | None = None
    """Exclude predictions of these classes."""
    across_classes: bool = False
    """Match predictions to ground truth of any class, as the confusion matrix does."""
    size: Label | None = None
    """One of the run's area ranges, such as small."""
    min_score: Score | None = None
    """Only predictions with at least this score."""
    max_score: Score | None = None
    """Only predictions with at most this score."""
    slice: Annotated[list[str], Field(max_length=10), BeforeValidator(wrap_in_list)] | None = None
    """An image attribute and its value, such as weather=rain. A name with no value selects the
    images that lack the attribute."""
    image_id: str | int | None = None
    """Only this image."""
    baseline: Label | None = None
    """A run id, branch, tag or commit to compare with."""
    change: Annotated[list[ChangeName], BeforeValidator(split_comma_separated)] | None = None
    """Any of lost, gained, loosened (IoU now below the threshold) and new. Default with a baseline
    and no outcome or error: all."""
    score_threshold: _ThresholdOrAll | None = None
    """Minimum score of a counted prediction: a number, a mapping from class to number, or `all`.
    Default: the run's own, or else the one with the best F1; with a baseline, all."""
    analysis_iou: Annotated[float, Field(gt=0, le=1)] | None = None
    """IoU threshold for a true positive. Default: the run's own; with a baseline, its first."""
    sort: CaseOrder = "highest_score"
    """Sort order. `loosest` puts the lowest IoU first, or with a baseline the largest IoU drop."""
    offset: int = Field(default=0, ge=0, le=2**31)
    """Number of cases to skip."""
    limit: int = Field(default=30, ge=1, le=limits.PAGE_ITEMS)
    """Maximum number of cases to return."""

    @property
    def is_across_classes(self) -> bool:
        """Whether matching ignores classes, explicitly or because a filter implies it."""
        is_implied = self.taken_for is not None or "confused" in (self.outcome or [])
        return self.across_classes or is_implied

    def to_query(self) -> dict[str, QueryValue]:
        """Return the URL query parameters, omitting those that have their default value."""
        values = self.model_dump(by_alias=True, exclude_defaults=True)
        return {name: _format_query_value(name, value) for name, value in values.items()}


def _format_query_value(name: str, value: object) -> QueryValue:
    if isinstance(value, list):
        items = list(map(str, value))
        return ",".join(items) if name in _COMMA_SEPARATED else items
    return format_field_value(value)


class _ClassFieldsMixin(BaseModel):
    model_config = ConfigDict(serialize_by_alias=True, validate_by_name=True)

    class_: str = Field(validation_alias="class", serialization_alias="class")


class CaseObject(_ClassFieldsMixin):
    """The ground truth object of a case."""

    row: int = Field(description="Row index, which identifies it within the run.")
    bbox: list[float] = Field(description="As xywh in original image coordinates.")


class CasePrediction(CaseObject):
    """The prediction of a case."""

    score: float


class BaselineHit(BaseModel):
    """The baseline's prediction for a ground truth object, and their IoU or OKS."""

    prediction: CasePrediction
    overlap: float


class Case(_ClassFieldsMixin):
    """An unmatched prediction, an unmatched ground truth object, or a matched pair."""

    outcome: CaseOutcome
    error: ErrorName | None
    image_id: int | str
    file_name: str | None
    prediction: CasePrediction | None = Field(
        description="For a false negative, the closest prediction."
    )
    object: CaseObject | None = Field(
        description="For a false positive, the nearby ground truth object."
    )
    overlap: float | None = Field(
        description="IoU (OKS for keypoints) of the prediction and the object."
    )
    reason: str
    change: ChangeName | None
    baseline: BaselineHit | None = Field(description="The baseline's match for the object.")


class Cases(BaseModel):
    """One page of cases, and the thresholds that were applied."""

    iou_type: IouType
    iou: float
    score_threshold: AppliedThreshold
    baseline: str | None = Field(description="The id of the baseline run.")
    total: int = Field(description="Number of cases that match the filters.")
    items: list[Case]
