"""/v1/datasets: ground-truth versions, and evaluating, submitting and listing runs."""

import secrets
from typing import Annotated

from fastapi import Depends, Header, Request, Response
from fastapi.concurrency import run_in_threadpool

from evalsvc import limits
from evalsvc.errors import LimitError
from evalsvc.render.urls import build_url
from evalsvc.schemas.analyses import AnchorFit, AnchorOptions
from evalsvc.schemas.gate import GateRequest
from evalsvc.schemas.report import Report
from evalsvc.schemas.runs import (
    Dataset,
    DeleteDatasetOptions,
    Job,
    Page,
    Paging,
    PushOptions,
    RequiredRuns,
    Run,
    RunFilter,
    RunInfo,
    RunOptions,
    RunQuery,
    Series,
    StoredOptions,
)
from evalsvc.server.api import problems, responses
from evalsvc.server.api.access import check_branch_permission
from evalsvc.server.api.bodies import receive_body, receive_fields
from evalsvc.server.api.context import get_store, run_in_worker
from evalsvc.server.api.openapi import document_file_body, document_json_body
from evalsvc.server.api.routes.jobs import is_async_preferred, make_queued_response
from evalsvc.server.api.routing import create_api_router, from_query
from evalsvc.server.services import datasets, jobs, run_lists, runs
from evalsvc.server.services.analyses import fit_dataset_anchors
from evalsvc.server.services.gating import pairs, verdicts
from evalsvc.server.services.store import Store

router = create_api_router("/v1/datasets", tag="Datasets", errors=(401, 403, 404, 422))


async def _validate_dataset_name(name: str) -> str:
    return datasets.validate_dataset_name(name)


DatasetName = Annotated[str, Depends(_validate_dataset_name)]
_PREDICTIONS_DESCRIPTION = "The predictions file."


@router.get("")
def list_datasets(paging: Annotated[Paging, from_query(Paging)], request: Request) -> Page[Dataset]:
    """List the current version of each dataset, sorted by name."""
    return datasets.list_datasets(get_store(request), paging)


@router.put(
    "/{name}",
    responses={201: {"model": Dataset}} | problems.document_errors(413, 507),
    openapi_extra=document_file_body("The ground-truth file."),
)
async def push_dataset(
    name: DatasetName,
    options: Annotated[PushOptions, from_query(PushOptions)],
    request: Request,
    response: Response,
) -> Dataset:
    """Store a ground-truth version and make it current. Returns 201 if it is new, or 200."""
    body = await receive_body(request)
    push = datasets.push_dataset_version
    try:
        dataset, is_new = await run_in_worker(request, push, name, body, options)
    except LimitError as error:
        if error.code != "too_large_for_memory":
            raise
        dataset, is_new = await run_in_worker(request, push, name, body, options, boxes_only=True)
    response.status_code = 201 if is_new else 200
    return dataset


@router.get("/{name}")
def get_dataset(name: DatasetName, request: Request) -> Dataset:
    """Get the dataset's current version."""
    return datasets.describe_dataset(get_store(request), name)


@router.get("/{name}/versions")
def list_versions(name: DatasetName, request: Request) -> Page[Dataset]:
    """List the dataset's versions, newest first."""
    return datasets.list_versions(get_store(request), name)


@router.delete("/{name}", status_code=204, responses=problems.document_errors(409))
def delete_dataset(
    name: DatasetName,
    deletion: Annotated[DeleteDatasetOptions, from_query(DeleteDatasetOptions)],
    request: Request,
) -> None:
    """Delete the dataset and all its versions."""
    datasets.delete_dataset(get_store(request), name, with_runs=deletion.with_runs)


@router.post(
    "/{name}/evaluate",
    response_model=Report,
    responses=responses.document_media_types(responses.REPORT_RENDERERS)
    | problems.document_errors(413),
    openapi_extra=document_file_body(_PREDICTIONS_DESCRIPTION),
)
async def evaluate_on_dataset(
    name: DatasetName,
    options: Annotated[StoredOptions, from_query(StoredOptions)],
    request: Request,
) -> Response:
    """Evaluate predictions against the stored ground truth without storing a run."""
    body = await receive_body(request)
    media_type = responses.negotiate_media_type(request, responses.REPORT_RENDERERS)
    return await run_in_worker(request, _evaluate_and_render, name, body, options, media_type)


def _evaluate_and_render(
    store: Store, name: str, body: memoryview, options: StoredOptions, media_type: str
) -> Response:
    report = datasets.evaluate_on_dataset(store, name, body, options)
    return responses.render_response(report, responses.REPORT_RENDERERS, media_type)


@router.post(
    "/{name}/runs",
    status_code=201,
    response_model=Run,
    responses=responses.document_media_types(responses.REPORT_RENDERERS, 201)
    | {202: {"model": Job, "description": "The submission was queued."}}
    | problems.document_errors(413, 503, 507),
    openapi_extra=document_file_body(_PREDICTIONS_DESCRIPTION),
)
async def submit_run(
    name: DatasetName,
    options: Annotated[RunOptions, from_query(RunOptions)],
    request: Request,
    idempotency_key: Annotated[
        str | None,
        Header(
            max_length=limits.LABEL_CHARACTERS,
            description="A retry with the same key returns the existing run.",
        ),
    ] = None,
) -> Response:
    """Evaluate predictions and store them as a run. A 201 means that the run is durably stored.

    With `Prefer: respond-async`, a service with a job queue stores the file and returns 202.
    """
    check_branch_permission(request, options.branch)
    body = await receive_body(request)
    key = idempotency_key or None
    store = get_store(request)
    if is_async_preferred(request) and store.jobs is not None:
        job = await run_in_threadpool(jobs.enqueue_run, store, store.jobs, name, body, options, key)
        if job is not None:
            return make_queued_response(job)
    media_type = responses.negotiate_media_type(request, responses.REPORT_RENDERERS)
    run_id = secrets.token_hex(8)  # assigned here, so that a repeated task finds its run
    return await run_in_worker(
        request, _record_and_render_run, name, body, options, key, run_id, media_type
    )


def _record_and_render_run(
    store: Store,
    name: str,
    body: memoryview,
    options: RunOptions,
    key: str | None,
    run_id: str,
    media_type: str,
) -> Response:
    if row := store.runs.find_run(id=run_id):
        run = runs.read_run(store, row)
    else:
        run = runs.record_run(store, name, body, options, key, run_id=run_id)
    response = responses.render_response(run, responses.REPORT_RENDERERS, media_type, 201)
    response.headers["Location"] = build_url(f"/v1/runs/{run.id}")
    return response


@router.post(
    "/{name}/check_gate",
    status_code=204,
    responses=problems.document_errors(413),
    openapi_extra=document_json_body(GateRequest),
)
async def check_gate(
    name: DatasetName, options: Annotated[RunOptions, from_query(RunOptions)], request: Request
) -> None:
    """Validate the gate's rules and baseline before submitting a run with these options."""
    gate = await receive_fields(request, GateRequest)
    await run_in_worker(request, verdicts.check_gate, name, options, gate)


@router.get("/{name}/anchor_fit", responses=problems.document_errors(413))
async def get_anchor_fit(
    name: DatasetName,
    options: Annotated[AnchorOptions, from_query(AnchorOptions)],
    request: Request,
) -> AnchorFit:
    """Compute the best possible recall of a YOLO head with these anchors on the ground truth."""
    return await run_in_worker(request, fit_dataset_anchors, name, options)


@router.get("/{name}/runs")
def list_runs(
    name: DatasetName, query: Annotated[RunQuery, from_query(RunQuery)], request: Request
) -> Page[RunInfo]:
    """List the dataset's runs, newest first or ranked by `sort`."""
    return run_lists.list_runs(get_store(request), name, query)


@router.get("/{name}/required_runs")
def get_required_runs(name: DatasetName, request: Request) -> RequiredRuns:
    """List the runs that later gates compare against. Deleting one may let a regression pass."""
    return RequiredRuns(runs=pairs.find_required_runs(get_store(request), name))


@router.get("/{name}/series")
def list_series(
    name: DatasetName, filters: Annotated[RunFilter, from_query(RunFilter)], request: Request
) -> Page[Series]:
    """List the series, one for each model and set of scoring options, oldest first."""
    return Page(items=run_lists.list_series(get_store(request), name, filters), next=None)
