"""/v1/runs: stored runs, and their confidence intervals, gates and tags."""

from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from evalsvc.render.gate import format_gate_junit, format_gate_markdown
from evalsvc.schemas.gate import Gate, GateRequest, Intervals, RecordedGate, Resampling
from evalsvc.schemas.runs import AcceptRequest, Page, Run, RunInfo
from evalsvc.server.api import problems, responses
from evalsvc.server.api.access import make_branch_predicate
from evalsvc.server.api.bodies import receive_fields
from evalsvc.server.api.context import get_settings, get_store, run_in_worker
from evalsvc.server.api.openapi import document_json_body
from evalsvc.server.api.routing import create_api_router, from_query
from evalsvc.server.services import analyses, runs
from evalsvc.server.services.gating import verdicts
from evalsvc.server.services.gating.verdicts import MaySubmitTo, gate_run
from evalsvc.server.services.store import Store

router = create_api_router("/v1/runs", tag="Runs", errors=(401, 403, 404, 413, 422))

_GATE_RENDERERS: responses.Renderers[Gate] = {
    "text/markdown": format_gate_markdown,
    "application/xml": format_gate_junit,
    "application/junit+xml": format_gate_junit,
    "text/xml": format_gate_junit,
}


@router.get(
    "/{id}",
    response_model=Run,
    responses=responses.document_media_types(responses.REPORT_RENDERERS),
)
async def get_run(id: str, request: Request) -> Response:
    """Get the run's report as returned at submission, with its verdict, acceptance and tags."""
    media_type = responses.negotiate_media_type(request, responses.REPORT_RENDERERS)
    return await run_in_worker(request, _render_run, id, media_type)


def _render_run(store: Store, run_id: str, media_type: str) -> Response:
    return responses.render_response(
        runs.get_run(store, run_id), responses.REPORT_RENDERERS, media_type
    )


@router.delete("/{id}", status_code=204, responses=problems.document_errors(409))
def delete_run(id: str, request: Request) -> None:
    """Delete the run. Returns 409 if it is tagged."""
    runs.delete_run(get_store(request), id)


@router.get("/{id}/predictions", response_model=list[dict[str, Any]])
async def export_predictions(id: str, request: Request) -> Response:
    """Export the predictions as they were evaluated, in COCO results format."""
    chunks = await run_in_worker(request, runs.export_predictions, id)
    headers = {"Content-Length": str(sum(map(len, chunks)))}
    return StreamingResponse(chunks, headers=headers, media_type=responses.JSON)


@router.get("/{id}/interval", response_model=Intervals)
async def get_interval(
    id: str, resampling: Annotated[Resampling, from_query(Resampling)], request: Request
) -> Response:
    """Compute 95% confidence intervals for mAP, AP50, AP75 and class AP by resampling images."""
    return await run_in_worker(request, _render_intervals, id, resampling)


def _render_intervals(store: Store, run_id: str, resampling: Resampling) -> Response:
    return responses.to_json_response(analyses.compute_run_intervals(store, run_id, resampling))


@router.post(
    "/{id}/gate",
    response_model=Gate,
    responses=responses.document_media_types(_GATE_RENDERERS),
    openapi_extra=document_json_body(GateRequest),
)
async def gate(id: str, request: Request) -> Response:
    """Evaluate the gate for the run. Every verdict returns 200 and the Evalsvc-Verdict header.

    The gate is recorded if the caller may submit to the run's branch.
    """
    parameters = await receive_fields(request, GateRequest)
    media_type = responses.negotiate_media_type(request, _GATE_RENDERERS)
    base_url = str(request.base_url)
    return await run_in_worker(
        request,
        _evaluate_and_render_gate,
        id,
        parameters,
        make_branch_predicate(request),
        base_url,
        media_type,
    )


def _evaluate_and_render_gate(
    store: Store,
    run_id: str,
    parameters: GateRequest,
    can_submit: MaySubmitTo,
    base_url: str,
    media_type: str,
) -> Response:
    result = gate_run(store, run_id, parameters, can_submit)
    if result.baseline:
        result.url = _build_comparison_url(base_url, run_id, result.baseline, parameters)
    response = responses.render_response(result, _GATE_RENDERERS, media_type)
    response.headers["Evalsvc-Verdict"] = result.verdict
    return response


def _build_comparison_url(
    base_url: str, run_id: str, baseline_id: str, parameters: GateRequest
) -> str:
    query = urlencode(
        {"run": run_id, "baseline": baseline_id, "criteria": parameters.dump_criteria_json()}
    )
    return f"{base_url}compare?{query}"


@router.get("/{id}/gates")
def list_gates(id: str, request: Request) -> Page[RecordedGate]:
    """List the run's recorded gates, oldest first."""
    return Page(items=verdicts.list_gates(get_store(request), id), next=None)


@router.post("/{id}/accept", openapi_extra=document_json_body(AcceptRequest))
async def accept_run(id: str, request: Request) -> RunInfo:
    """Accept the run's regression. It no longer fails its gate, and becomes a branch baseline."""
    parameters = await receive_fields(request, AcceptRequest)
    return await run_in_worker(request, verdicts.accept_run, id, parameters.reason)


@router.put("/{id}/tags/{tag}")
def put_tag(id: str, tag: str, request: Request) -> RunInfo:
    """Tag the run, removing the tag from any other run of the same series."""
    return runs.put_tag(get_store(request), get_settings(request), id, tag)


@router.delete("/{id}/tags/{tag}", status_code=204)
def delete_tag(id: str, tag: str, request: Request) -> None:
    """Remove the tag from the run."""
    runs.delete_tag(get_store(request), id, tag)
