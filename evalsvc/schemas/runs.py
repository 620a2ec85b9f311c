"""Request and response models for stored datasets and runs."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from evalsvc import limits
from evalsvc.errors import quote_value
from evalsvc.schemas.gate import Acceptance, Verdict
from evalsvc.schemas.option_types import (
    GroundTruthFormat,
    IouType,
    Label,
    Metadata,
    ProtocolName,
    split_comma_separated,
)
from evalsvc.schemas.options import (
    AnalysisOptions,
    GroundTruthOptions,
    OptionsModel,
    PredictionOptions,
    ReportOptions,
    ScoringOptions,
)
from evalsvc.schemas.report import Finding, Problem, Report, Summary

DATASET_NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}"
TAG_NAME = r"[A-Za-z0-9][A-Za-z0-9._+-]{0,99}"
# Git forbids colons in branch names, so this prefix cannot collide with a branch.
PULL_REQUEST_PREFIX = "pr:"
_Commits = Annotated[
    list[Label], Field(max_length=limits.ANCESTORS), BeforeValidator(split_comma_separated)
]


class PushOptions(GroundTruthOptions):
    """Options for storing ground truth."""

    format: GroundTruthFormat | None = None
    """Alias of gt_format."""


class RunLabels(OptionsModel):
    """The labels that identify a run's origin."""

    branch: Label | None = None
    """Git branch of the run. A gate can use a branch as its baseline."""
    commit: Label | None = None
    """Git commit of the run."""
    model: Label | None = None
    """Model name. Each model has its own history and baselines."""


class StoredOptions(ReportOptions, ScoringOptions, PredictionOptions):
    """The options of an evaluation against a stored dataset."""

    version: Label | None = None
    """Dataset version. Default: the most recently stored."""


class RunOptions(StoredOptions, RunLabels):
    """Options for evaluating and storing a run."""

    ancestors: _Commits | None = None
    """Ancestors of the run's commit, nearest first."""
    metadata: Metadata | None = None
    """Metadata to store with the run, such as its latency: a JSON object, or NAME=VALUE."""


class AnalysisQuery(AnalysisOptions):
    """Options for an analysis of a stored run."""

    thresholds_from: Label | None = None
    """Id of another run on which to choose the score thresholds that are applied to this run."""


class Paging(OptionsModel):
    """Cursor pagination parameters."""

    limit: int = Field(default=100, ge=1, le=limits.PAGE_ITEMS)
    """Maximum number of items per page."""
    cursor: Label | None = None
    """The `next` value of the previous page."""


class RunFilter(RunLabels):
    """Filters on a dataset's runs."""

    series: Label | None = None
    """Only runs of the series with this id. A series is one model with one scoring."""
    iou_type: IouType | None = None
    """Only runs with this IoU type."""
    protocol: ProtocolName | None = None
    """Only runs with this evaluation protocol."""
    version: Label | None = None
    """Only runs that were evaluated on this dataset version."""
    tag: Label | None = None
    """Only runs with this tag."""


class RunOrder(RunFilter):
    """Filters and sort order for a dataset's runs."""

    sort: Label | None = None
    """Summary value to rank by, among runs of one scoring and version. Default: newest first."""


class RunQuery(Paging, RunOrder):
    """The query parameters for listing runs."""


class AcceptRequest(OptionsModel):
    """A request to accept a run's drop."""

    reason: str = Field(max_length=limits.REASON_CHARACTERS, pattern=r"^[^\x00]*[^\s\x00][^\x00]*$")
    """Why the drop is acceptable. Stored with the run."""


class DeleteDatasetOptions(OptionsModel):
    """Options for deleting a dataset."""

    with_runs: bool = False
    """Also delete the dataset's runs. Otherwise a dataset that has runs is not deleted."""


class Page[Item](BaseModel):
    """One page of a list."""

    items: list[Item]
    next: str | None = Field(description="Cursor of the next page. Null on the last page.")


class Dataset(BaseModel):
    """One version of a dataset."""

    name: str
    version: str = Field(description="A hash of the content and the input options.")
    created_at: datetime
    images: int
    classes: int
    objects: int
    findings: list[Finding]


class RunInfo(BaseModel):
    """A stored run, without its full report."""

    id: str
    dataset: str
    version: str
    branch: str | None
    commit: str | None
    model: str | None
    created_at: datetime
    summary: Summary
    series: str = Field(description="Id of the series: the runs with this model and scoring.")
    scoring: str = Field(description="Summary of the scoring options, such as: COCO boxes.")
    commit_seen_at: datetime = Field(description="Time of this commit's first run on the branch.")
    metadata: dict[str, Any]
    verdict: Verdict | None = Field(description="The worst verdict of the run's recorded gates.")
    acceptance: Acceptance | None = Field(description="Null while any failure is not accepted.")
    tags: list[str]

    @property
    def has_unaccepted_failure(self) -> bool:
        """Whether the run has an unaccepted failure, so that its branch skips it as a baseline."""
        return self.verdict == "fail" and self.acceptance is None

    @property
    def status(self) -> str:
        """The verdict, or "accepted", or "" if the run was never gated."""
        if self.acceptance:
            return "accepted"
        return self.verdict or ""

    @property
    def series_title(self) -> str:
        """The display name of the run's series."""
        return f"{self.model}, {self.scoring}" if self.model else self.scoring

    @property
    def metadata_text(self) -> str:
        """The metadata as space-separated name=value pairs."""
        return " ".join(f"{name}={quote_value(value)}" for name, value in self.metadata.items())


class Run(Report, RunInfo):
    """A stored run, with its report."""

    ancestors: list[str] = Field(repr=False)


class Series(BaseModel):
    """The runs of one model with one scoring."""

    id: str
    model: str | None
    scoring: str
    runs: int
    last_run: RunInfo


class RequiredRuns(BaseModel):
    """The runs that gates against a baseline branch still need, and that pruning keeps."""

    runs: list[str]


class Job(BaseModel):
    """A queued submission, which a worker evaluates."""

    id: str
    dataset: str
    version: str
    created_at: datetime
    status: Literal["queued", "running", "done", "failed"]
    run: str | None = Field(default=None, description="Id of the run, once the job is done.")
    problem: Problem | None = Field(default=None, description="The error, if the job failed.")
    status_url: str = Field(description="URL to poll, as an absolute path.")
