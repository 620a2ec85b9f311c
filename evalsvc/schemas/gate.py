"""The gate's requests and responses."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, model_validator

from evalsvc import limits
from evalsvc.schemas.option_types import Label
from evalsvc.schemas.options import OptionsModel
from evalsvc.schemas.report import Finding

Verdict = Literal["pass", "fail", "inconclusive"]
CheckVerdict = Literal["fail", "inconclusive", "pass", "skipped", "too_few_objects"]  # by urgency
CONFIDENCE = 0.95
MISS_RATE = "miss_rate"  # the only metric for which lower is better
THRESHOLD_METRICS = ("precision", "recall", "f1")  # measured at a run's score_threshold
RuleKind = Literal["max_drop", "min", "max"]
Bounds = tuple[float, float]
_Fraction = Annotated[float, Field(ge=0, le=1, strict=True)]


def to_improvement(metric: str, change: float) -> float:
    """Return `change` with the sign that makes an improvement in `metric` positive."""
    return -change if metric == MISS_RATE else change


class Rule(BaseModel):
    """A limit on a metric, overall or for one class or slice."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, serialize_by_alias=True, use_attribute_docstrings=True
    )

    metric: str = Field(max_length=50)
    """A summary value such as map or ap_small; class_ap for the AP of every class; miss_rate; or
    precision, recall or f1 at the run's score_threshold."""
    class_: int | str | None = Field(default=None, alias="class")
    """A class's name or id, to apply the rule to that class alone."""
    slice: dict[str, str | bool | int | float] | None = Field(default=None, max_length=10)
    """Image attributes, such as {"weather": "rain"}, to apply the rule to those images alone."""
    max_drop: _Fraction | None = None
    """The largest allowed drop from the baseline. It is absolute: 0.005 allows 0.400 to become
    0.395. For miss_rate, where lower is better, it is the largest allowed rise."""
    min: _Fraction | None = None
    """The minimum allowed value."""
    max: _Fraction | None = None
    """The maximum allowed miss_rate."""

    @property
    def needs_threshold(self) -> bool:
        return self.metric in THRESHOLD_METRICS

    @model_validator(mode="after")
    def _validate_limits(self) -> Self:
        is_miss_rate = self.metric == MISS_RATE
        if (self.min if is_miss_rate else self.max) is not None:
            raise ValueError("miss_rate takes max, and every other metric takes min")
        if self.max_drop is None and self.min is None and self.max is None:
            raise ValueError(f"a rule needs max_drop or {'max' if is_miss_rate else 'min'}")
        return self


class Resampling(OptionsModel):
    """Settings of the bootstrap."""

    resamples: int = Field(default=1000, ge=100, le=limits.RESAMPLES)
    """The number of bootstrap resamples."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """The same seed gives the same intervals."""


class Criteria(Resampling):
    """The rules of a gate, and how they are tested."""

    rules: list[Rule] = Field(
        default=[Rule(metric="map", max_drop=0)], min_length=1, max_length=limits.GATE_RULES
    )
    """By default, any real drop in mAP fails."""
    min_objects: int = Field(default=10, ge=1)
    """A class with fewer objects is listed, but not tested."""
    strict: bool = False
    """Treat an inconclusive verdict as a failure."""

    def select_blocking_checks(self, checks: Iterable[Check]) -> list[Check]:
        """Return the checks that make the command exit with 1."""
        verdicts = ("fail", "inconclusive") if self.strict else ("fail",)
        return [check for check in checks if check.verdict in verdicts]


class GateRequest(Criteria):
    """The rules of a gate, and the baseline to compare with."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"baseline": "main", "rules": [{"metric": "map", "max_drop": 0.005}]}]
        }
    )

    baseline: Annotated[Label, Field(min_length=1)] | None = None
    """A branch, a tag, a commit or a run's id."""
    baseline_model: Label | None = None
    """Look for the baseline among the runs of this model. Default: the run's own."""

    @property
    def needs_baseline(self) -> bool:
        return any(rule.max_drop is not None for rule in self.rules)

    def dump_criteria_json(self) -> str:
        """Return the criteria as the comparison page's `criteria` parameter."""
        return self.model_dump_json(include=set(Criteria.model_fields), exclude_defaults=True)


class CheckKey(NamedTuple):
    """Identifies a check across gates."""

    metric: str
    class_name: str | None
    slice: str | None
    rule: RuleKind
    limit: float


class Check(BaseModel):
    """One limit on one value."""

    model_config = ConfigDict(serialize_by_alias=True, validate_by_name=True)

    metric: str
    class_: str | None = Field(default=None, validation_alias="class", serialization_alias="class")
    class_id: int | str | None = None
    slice: str | None = None
    rule: RuleKind
    limit: float
    verdict: CheckVerdict
    value: float
    baseline: float | None = None
    difference: float | None = None
    interval: Bounds | None = Field(
        default=None, description="Of the difference; joint over the classes of its rule."
    )
    message: str

    @property
    def title(self) -> str:
        title = self.metric
        if self.class_ is not None:
            title += f" of {self.class_}"
        if self.slice:
            title += f" where {self.slice}"
        return title

    @property
    def severity_key(self) -> tuple[int, float]:
        """A sort key that puts failures first, and of those the largest."""
        return get_args(CheckVerdict).index(self.verdict), -self.loss

    @property
    def loss(self) -> float:
        """How much worse the value is than the baseline's, or than a minimum or maximum."""
        change = self.difference if self.rule == "max_drop" else self.value - self.limit
        return -to_improvement(self.metric, change or 0)

    @property
    def is_violation(self) -> bool:
        return self.verdict in ("fail", "inconclusive")

    @property
    def subject(self) -> tuple[str, str | None, str | None]:
        """The value that is checked."""
        return self.metric, self.class_, self.slice

    @property
    def key(self) -> CheckKey:
        return CheckKey(*self.subject, self.rule, self.limit)


def are_checks_covered(checks: Iterable[Check], accepted: Iterable[Check]) -> bool:
    """Whether each check tests the same value as an accepted one, with a bound no stricter."""
    accepted_limits: dict[object, list[float]] = defaultdict(list)
    for check in accepted:
        accepted_limits[check.subject, check.rule].append(check.limit)
    return all(
        any(_is_limit_covered(check, limit) for limit in accepted_limits[check.subject, check.rule])
        for check in checks
    )


def _is_limit_covered(check: Check, accepted_limit: float) -> bool:
    match check.rule:
        case "max_drop":
            return True  # the accepted drop is the same under any limit
        case "min":
            return check.limit <= accepted_limit
        case "max":
            return check.limit >= accepted_limit


def find_worst_verdict(checks: Iterable[Check]) -> Verdict:
    """Return fail if any check fails, else inconclusive if any is, else pass."""
    verdicts = {check.verdict for check in checks}
    if "fail" in verdicts:
        return "fail"
    return "inconclusive" if "inconclusive" in verdicts else "pass"


def sort_by_severity(checks: Iterable[Check]) -> list[Check]:
    """Return the checks with failures first, and of those the largest."""
    return sorted(checks, key=lambda check: check.severity_key)


class Change(BaseModel):
    """The change in one value from the baseline to the run."""

    baseline: float | None
    value: float | None
    difference: float | None
    interval: Bounds | None = Field(description="Of the difference; 95% for this value alone.")


class ClassChange(Change):
    """The change in one class's AP."""

    id: int | str | None
    name: str
    objects: int
    too_few_objects: bool
    lost: int
    gained: int


class ImageChange(BaseModel):
    """One image's contribution to a drop."""

    id: int | str
    file_name: str | None
    drop: float = Field(description="About how much the image adds to the drop in `ranked_by`.")
    lost: int
    gained: int

    @property
    def title(self) -> str:
        return self.file_name or str(self.id)


class Changes(BaseModel):
    """What changed. An object counts as matched at the first IoU threshold, at any score."""

    summary: dict[str, Change]
    classes: list[ClassChange] = Field(description="The largest drop comes first.")
    objects_lost: int
    objects_gained: int
    ranked_by: str = Field(
        description="The value that decreased most among the failed, or else map."
    )
    worst_images: list[ImageChange] = Field(description="The images that add most to its drop.")


class LeftOut(BaseModel):
    """Counts of the images and classes that were not compared."""

    images: int
    classes: int


class Pair(BaseModel):
    """A description of what was compared."""

    dataset: str
    version: str | None = Field(default=None, description="The ground truth version that was used.")
    run: str
    baseline: str | None
    reason: str = Field(description="Why that is the baseline, or why there is none.")


class Acceptance(BaseModel):
    """The recorded decision that a drop is acceptable."""

    reason: str
    accepted_at: datetime
    run: str = Field(
        description="The run that was accepted: this one, or an earlier one that covers it."
    )


class Gate(BaseModel):
    """A verdict and its evidence. It is false exactly when the command would exit with 1."""

    verdict: Verdict
    message: str = Field(description="Starts with PASS, FAIL, INCONCLUSIVE or ACCEPTED.")
    strict: bool = Field(default=False, description="Whether inconclusive counts as a failure.")
    checks: list[Check]
    changes: Changes | None = Field(description="Null without a baseline.")
    findings: list[Finding] = Field(default=[], description="About the run and the comparison.")
    run: str | None = None
    baseline: str | None = Field(
        default=None, description="The id of the run that `checks` and `changes` compare with."
    )
    reference: str | None = Field(
        default=None,
        description="The id of the series' reference run, if the run was gated against its own "
        "branch. It is also the `baseline` if the verdict against it is worse.",
    )
    pair: Pair | None = None
    left_out: LeftOut | None = Field(
        default=None,
        description="Null unless the runs were stored on different versions or images.",
    )
    acceptance: Acceptance | None = Field(
        default=None, description="If there is one, the verdict is pass whatever the checks say."
    )
    confidence: float = Field(default=CONFIDENCE, description="The level of the checks' intervals.")
    url: str | None = Field(default=None, description="The page that shows this comparison.")
    resamples: int
    seed: int

    def __bool__(self) -> bool:
        return self.verdict == "pass" or (self.verdict == "inconclusive" and not self.strict)

    def with_acceptance(self, acceptance: Acceptance | None) -> Gate:
        """Return the gate as it passes under `acceptance`. Its checks still show the drop."""
        if acceptance is None:
            return self
        violations = self.message.removeprefix(f"{self.verdict.upper()}: ")
        message = (
            f"ACCEPTED: {violations} Accepted on {acceptance.accepted_at:%Y-%m-%d %H:%M} UTC: "
            f"{acceptance.reason}"
        )
        update = {"verdict": "pass", "message": message, "acceptance": acceptance}
        return self.model_copy(update=update)


class RecordedGate(BaseModel):
    """One gate of a stored run."""

    created_at: datetime
    request: dict[str, Any] = Field(description="The gate's request body, with its rules.")
    gate: Gate


class Estimate(BaseModel):
    """A value with its 95% interval."""

    value: float | None
    interval: Bounds | None


class ClassEstimate(Estimate):
    """A class's AP with its 95% interval."""

    id: int | str | None
    name: str


class Intervals(BaseModel):
    """How much one run's values depend on the choice of images, as 95% intervals."""

    summary: dict[str, Estimate]
    classes: list[ClassEstimate] = Field(description="Each class's AP.")
    resamples: int
    seed: int
