"""The service's routes as Python methods."""

import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, Self
from urllib.parse import quote

import httpx

from evalsvc import errors
from evalsvc.client.ci import find_checkout
from evalsvc.client.transport import Transport, convert_problem, parse_response
from evalsvc.client.uploads import ProgressCallback, Uploadable, UploadBody, open_upload
from evalsvc.runtime.encoding import format_field_value
from evalsvc.schemas.analyses import Analyses
from evalsvc.schemas.cases import CaseQuery, Cases
from evalsvc.schemas.gate import Gate, GateRequest, Intervals, RecordedGate, Rule
from evalsvc.schemas.option_types import AnalysisName
from evalsvc.schemas.options import OptionsModel
from evalsvc.schemas.report import Report
from evalsvc.schemas.runs import (
    AcceptRequest,
    AnalysisQuery,
    Dataset,
    Job,
    Page,
    PushOptions,
    RequiredRuns,
    Run,
    RunInfo,
    RunOptions,
    Series,
    StoredOptions,
)


class Client:
    """A client for an evalsvc service. Use it as a context manager to close its connections.

    Besides the errors that it lists, each method raises `InputError` for rejected input,
    `UnauthorizedError` or `ForbiddenError` for a missing or insufficient token, and
    `UnavailableError` if the service cannot be reached. All derive from `EvalsvcError`.

    Args:
        url: URL of the service. Default: EVALSVC_URL, or else http://127.0.0.1:8000.
        token: Bearer token. Default: EVALSVC_TOKEN.
        retries: Maximum number of retries after a network error or a transient HTTP status.
        timeout: Timeout in seconds for a response, and for a queued job.
        progress: Called with the bytes sent and the total bytes during an upload.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        retries: int = 5,
        timeout: float = 600,
        progress: ProgressCallback | None = None,
    ) -> None:
        self._transport = Transport(url, token, retries=retries, timeout=timeout)
        self._timeout = timeout
        self._progress = progress

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._transport.close()

    def push(self, dataset: str, ground_truth: Uploadable, **options: Any) -> Dataset:
        """Store ground truth as the dataset's current version.

        Args:
            dataset: Name of the dataset, which is created if it does not exist.
            ground_truth: A file or directory path, a file's bytes, or in-memory data.
            **options: Ground truth input options, such as `gt_format` and `split`.

        Returns:
            The stored version, with its counts and findings.

        Raises:
            InputError: The name, the ground truth or an option is invalid.
        """
        path = _make_path("datasets", dataset)
        return parse_response(
            Dataset, self._upload_data("PUT", path, ground_truth, PushOptions.parse(options))
        )

    def push_photo(self, dataset: str, file_name: str, content: bytes) -> None:
        """Store an image file, which the web pages show under the annotations.

        Args:
            dataset: Name of the stored dataset.
            file_name: The image's `file_name` in the ground truth.
            content: The encoded image.

        Raises:
            NotFoundError: The dataset does not exist, or has no image named `file_name`.
        """
        self._transport.send_request(
            "PUT", _make_path("datasets", dataset, "photos", file_name), content=content
        )

    def evaluate(self, dataset: str, predictions: Uploadable, **options: Any) -> Report:
        """Evaluate predictions against a stored dataset, without storing a run.

        Args:
            dataset: Name of the stored dataset.
            predictions: A file or directory path, a file's bytes, or in-memory data.
            **options: Prediction input, scoring and analysis options, and `version`.

        Returns:
            The report.

        Raises:
            InputError: The predictions or an option are invalid.
            NotFoundError: The dataset does not exist.
        """
        path = _make_path("datasets", dataset, "evaluate")
        return parse_response(
            Report, self._upload_data("POST", path, predictions, StoredOptions.parse(options))
        )

    def submit(
        self, dataset: str, predictions: Uploadable, *, queued: bool = False, **options: Any
    ) -> Run:
        """Evaluate predictions and store them as a run.

        Args:
            dataset: Name of the stored dataset.
            predictions: A file or directory path, a file's bytes, or in-memory data.
            queued: Evaluate in a worker if the service has a queue, and wait for the result.
            **options: The options of `evaluate`, and `model`, `metadata`, `branch`, `commit` and
                `ancestors`. The last three are detected from the CI job or git by default.

        Returns:
            The stored run, with its report.

        Raises:
            InputError: The predictions or an option are invalid, or the branch is ambiguous.
            NotFoundError: The dataset does not exist.
            UnavailableError: A queued job did not finish within `timeout`.
        """
        headers = {"Idempotency-Key": uuid.uuid4().hex}
        if queued:
            headers["Prefer"] = "respond-async"
        path = _make_path("datasets", dataset, "runs")
        response = self._upload_data(
            "POST", path, predictions, _parse_run_options(options), headers
        )
        if response.status_code == 202:
            return self._wait_for_run(parse_response(Job, response))
        return parse_response(Run, response)

    def check_gate(self, dataset: str, gate: dict[str, Any], **options: Any) -> None:
        """Validate a gate request before the run is submitted.

        Args:
            dataset: Name of the stored dataset.
            gate: The keyword arguments that will be passed to `gate`.
            **options: The options that will be passed to `submit`.

        Raises:
            InputError: `gate(run, **gate)` would raise it after that submission.
        """
        self._transport.send_request(
            "POST",
            _make_path("datasets", dataset, "check_gate"),
            params=_make_query(_parse_run_options(options)),
            json=_make_gate_body(gate),
        )

    def gate(
        self,
        run: str,
        baseline: str | None = None,
        rules: Sequence[Rule | dict[str, Any]] | None = None,
        **settings: Any,
    ) -> Gate:
        """Check a stored run against rules and a baseline.

        Args:
            run: Id of the stored run.
            baseline: A branch, tag, commit or run id. `max_drop` rules require it.
            rules: Rules such as `{"metric": "map", "max_drop": 0.005}`. By default, any
                statistically significant drop in mAP fails.
            **settings: `baseline_model`, `strict`, `min_objects`, `resamples` and `seed`.

        Returns:
            The verdict and its checks. A failed gate does not raise an exception.

        Raises:
            InputError: A rule or a setting is invalid, or the baseline cannot be used.
            NotFoundError: The run does not exist.
        """
        body = _make_gate_body(settings | {"baseline": baseline, "rules": rules})
        return parse_response(
            Gate, self._transport.send_request("POST", _make_path("runs", run, "gate"), json=body)
        )

    def gates(self, run: str) -> list[RecordedGate]:
        """List a run's recorded gates.

        Args:
            run: Id of the stored run.

        Returns:
            The gates, oldest first.

        Raises:
            NotFoundError: The run does not exist.
        """
        response = self._transport.send_request("GET", _make_path("runs", run, "gates"))
        return parse_response(Page[RecordedGate], response).items

    def required_runs(self, dataset: str) -> list[str]:
        """List the runs that later gates will use as baselines.

        Args:
            dataset: Name of the stored dataset.

        Returns:
            The run ids.

        Raises:
            NotFoundError: The dataset does not exist.
        """
        response = self._transport.send_request(
            "GET", _make_path("datasets", dataset, "required_runs")
        )
        return parse_response(RequiredRuns, response).runs

    def accept(self, run: str, reason: str) -> RunInfo:
        """Accept a run's drop, so that its gate passes.

        Args:
            run: Id of the stored run.
            reason: Why the drop is acceptable. Stored with the run.

        Returns:
            The run, with its `acceptance`.

        Raises:
            InputError: `reason` is blank or too long.
            NotFoundError: The run does not exist.
        """
        body = AcceptRequest.parse({"reason": reason}).model_dump()
        return parse_response(
            RunInfo,
            self._transport.send_request("POST", _make_path("runs", run, "accept"), json=body),
        )

    def tag(self, run: str, tag: str) -> RunInfo:
        """Add a tag to a run, and remove it from any other run of the same series.

        Args:
            run: Id of the stored run.
            tag: The tag, such as `v1.0`.

        Returns:
            The run, with its `tags`.

        Raises:
            InputError: `tag` is not a valid tag name.
            NotFoundError: The run does not exist.
        """
        return parse_response(
            RunInfo, self._transport.send_request("PUT", _make_path("runs", run, "tags", tag))
        )

    def delete_tag(self, run: str, tag: str) -> None:
        """Remove a tag from a run.

        Args:
            run: Id of the stored run.
            tag: The tag to remove.

        Raises:
            NotFoundError: The run does not exist.
        """
        self._transport.send_request("DELETE", _make_path("runs", run, "tags", tag))

    def run(self, run: str) -> Run:
        """Fetch a stored run.

        Args:
            run: Id of the stored run.

        Returns:
            The run, with its report.

        Raises:
            NotFoundError: The run does not exist.
        """
        return parse_response(Run, self._transport.send_request("GET", _make_path("runs", run)))

    def interval(self, run: str, **settings: int) -> Intervals:
        """Compute bootstrap confidence intervals for a run's summary values.

        Args:
            run: Id of the stored run.
            **settings: `resamples` and `seed`.

        Returns:
            The intervals.

        Raises:
            NotFoundError: The run does not exist.
        """
        return parse_response(
            Intervals,
            self._transport.send_request(
                "GET", _make_path("runs", run, "interval"), params=settings
            ),
        )

    def analyse(self, run: str, name: AnalysisName, **options: Any) -> Any:
        """Compute one analysis of a stored run.

        Args:
            run: Id of the stored run.
            name: The analysis, such as `confusion`.
            **options: Analysis options, and `thresholds_from`. Omitted ones default to the run's.

        Returns:
            The same type of object as the attribute `name` of `Report.analyses`.

        Raises:
            InputError: An option is invalid.
            NotFoundError: The run does not exist.
        """
        response = self._transport.send_request(
            "GET", _make_path("runs", run, name), params=_make_query(AnalysisQuery.parse(options))
        )
        return getattr(Analyses.model_validate({name: response.json()}), name)

    def cases(self, run: str, **filters: Any) -> Cases:
        """List a run's individual predictions and ground truth objects, with their outcomes.

        Args:
            run: Id of the stored run.
            **filters: The fields of `CaseQuery`. `class` may be written as `class_`.

        Returns:
            One page of cases, selected by `offset` and `limit`, and the total count.

        Raises:
            InputError: A filter is invalid.
            NotFoundError: The run does not exist.
        """
        query = CaseQuery.parse({name.removesuffix("_"): value for name, value in filters.items()})
        response = self._transport.send_request(
            "GET", _make_path("runs", run, "cases"), params=query.to_query()
        )
        return parse_response(Cases, response)

    def export(self, run: str) -> bytes:
        """Download a run's predictions.

        Args:
            run: Id of the stored run.

        Returns:
            The content of a COCO results JSON file.

        Raises:
            NotFoundError: The run does not exist.
        """
        return self._transport.send_request("GET", _make_path("runs", run, "predictions")).content

    def datasets(self) -> Iterator[Dataset]:
        """List the stored datasets.

        Returns:
            An iterator over each dataset's current version, which fetches pages on demand.

        Raises:
            EvalsvcError: A request fails during iteration.
        """
        return self._iterate_pages(Page[Dataset], _make_path("datasets"), {})

    def runs(self, dataset: str, **filters: str) -> Iterator[RunInfo]:
        """List a dataset's runs.

        Args:
            dataset: Name of the stored dataset.
            **filters: `branch`, `commit`, `model`, `series`, `iou_type`, `protocol`, `version`
                and `tag`, and `sort`, which names a summary value.

        Returns:
            An iterator that fetches pages on demand: newest first, or best first by `sort`.

        Raises:
            NotFoundError: The dataset does not exist. Raised during iteration.
        """
        return self._iterate_pages(Page[RunInfo], _make_path("datasets", dataset, "runs"), filters)

    def series(self, dataset: str, **filters: str) -> list[Series]:
        """List a dataset's series. A series is the runs of one model with one scoring.

        Args:
            dataset: Name of the stored dataset.
            **filters: The filters of `runs`, without `sort`.

        Returns:
            Each series, with its run count and last run.

        Raises:
            NotFoundError: The dataset does not exist.
        """
        response = self._transport.send_request(
            "GET", _make_path("datasets", dataset, "series"), params=filters
        )
        return parse_response(Page[Series], response).items

    def delete_run(self, run: str) -> None:
        """Delete a run.

        Args:
            run: Id of the stored run.

        Raises:
            NotFoundError: The run does not exist.
            ConflictError: The run has a tag.
        """
        self._transport.send_request("DELETE", _make_path("runs", run))

    def delete_dataset(self, dataset: str, *, with_runs: bool = False) -> None:
        """Delete a dataset and all its versions.

        Args:
            dataset: Name of the stored dataset.
            with_runs: Also delete its runs.

        Raises:
            NotFoundError: The dataset does not exist.
            ConflictError: The dataset has runs and `with_runs` is false.
        """
        self._transport.send_request(
            "DELETE", _make_path("datasets", dataset), params={"with_runs": with_runs}
        )

    def _wait_for_run(self, job: Job) -> Run:
        start = time.monotonic()
        while job.run is None:
            if job.problem:
                raise convert_problem(job.problem)
            elapsed = time.monotonic() - start
            if elapsed > self._timeout:
                detail = f"Job {job.id} is still {job.status} after {elapsed:.0f} seconds."
                raise errors.UnavailableError(
                    "job_timeout", f"{detail} Check that a worker is running."
                )
            time.sleep(min(0.05 + elapsed / 10, 2))
            job = parse_response(
                Job, self._transport.send_request("GET", _make_path("jobs", job.id))
            )
        return self.run(job.run)

    def _iterate_pages[Model](
        self, page_type: type[Page[Model]], path: str, query: dict[str, str]
    ) -> Iterator[Model]:
        cursor: str | None = ""
        while cursor is not None:
            page = parse_response(
                page_type,
                self._transport.send_request("GET", path, params=query | {"cursor": cursor}),
            )
            yield from page.items
            cursor = page.next

    def _upload_data(
        self,
        method: str,
        path: str,
        data: Uploadable,
        options: OptionsModel,
        headers: dict[str, str] | None = None,
    ) -> httpx.Response:
        role = "ground_truth" if isinstance(options, PushOptions) else "predictions"
        with open_upload(data, role) as file:
            body = UploadBody(file, self._progress, is_remote=self._transport.is_remote)
            headers = body.headers | (headers or {})
            return self._transport.send_request(
                method, path, params=_make_query(options), content=body, headers=headers
            )


def _parse_run_options(values: dict[str, Any]) -> RunOptions:
    checkout = find_checkout(values.get("branch"), values.get("commit"))
    ancestors = checkout.ancestors if values.get("ancestors") is None else values["ancestors"]
    return RunOptions.parse(
        values | {"branch": checkout.branch, "commit": checkout.commit, "ancestors": ancestors}
    )


def _make_gate_body(values: dict[str, Any]) -> dict[str, Any]:
    return GateRequest.parse(values).model_dump(exclude_unset=True)


def _make_path(*parts: str) -> str:
    if not all(part.strip(".") for part in parts):
        detail = (
            f"A dataset name, run id or tag is empty or only dots: {errors.quote_value(parts)}."
        )
        raise errors.InputError("invalid_name", detail)
    return "/v1/" + "/".join(quote(part, safe="") for part in parts)


def _make_query(options: OptionsModel) -> dict[str, str]:
    values = options.model_dump(mode="json", exclude_unset=True).items()
    return {name: format_field_value(value) for name, value in values}
