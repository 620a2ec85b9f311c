"""The pages of stored runs: report, analysis panels, comparison, case gallery and image."""

from typing import Annotated, Any, NamedTuple

from fastapi import Depends, Request, Response

from evalsvc.errors import NotFoundError, quote_value
from evalsvc.formats.json.records import decode_json, translate_decode_errors
from evalsvc.render.pages import PANEL_TITLES, render_report_html
from evalsvc.schemas.cases import CaseQuery
from evalsvc.schemas.gate import GateRequest
from evalsvc.server.api.context import run_in_worker
from evalsvc.server.api.routing import from_query
from evalsvc.server.services import run_pages
from evalsvc.server.services.explorer import ImageView, build_gallery_page, build_image_page
from evalsvc.server.services.run_pages import build_run_page
from evalsvc.server.services.store import Store
from evalsvc.server.web.responses import create_page_router, render_page_response

router = create_page_router()

_DEFAULT_RULES = [{"metric": name, "max_drop": 0} for name in ("map", "class_ap")]


@router.get("/runs/{id}")
async def show_run(id: str, request: Request) -> Response:
    """Render the page of run `id`."""
    return await run_in_worker(request, _render_run_page, id)


def _render_run_page(store: Store, id: str) -> Response:
    return render_page_response("run.html", **build_run_page(store, id)._asdict())


@router.get("/runs/{id}/panels/{name}")
async def show_panel(id: str, name: str, request: Request) -> Response:
    """Render the analysis panel `name` as an HTML fragment. Raises NotFoundError if unknown."""
    if name not in PANEL_TITLES:
        detail = f"Unknown panel {quote_value(name)}. Expected one of: {', '.join(PANEL_TITLES)}."
        raise NotFoundError("not_found", detail)
    return await run_in_worker(request, _render_panel_fragment, id, name)


def _render_panel_fragment(store: Store, id: str, name: str) -> Response:
    return render_page_response(
        "fragment.html", panel=name, report=run_pages.load_run_with_panels(store, id, [name])
    )


@router.get("/runs/{id}/report.html")
async def download_report(id: str, request: Request) -> Response:
    """Return the report of run `id` as a self-contained HTML attachment."""
    return await run_in_worker(request, _render_report_file, id)


def _render_report_file(store: Store, id: str) -> Response:
    report = run_pages.load_run_with_panels(store, id, PANEL_TITLES)
    headers = {"Content-Disposition": f'attachment; filename="evalsvc-{id}.html"'}
    return Response(
        render_report_html(report, f"Run {id}"), headers=headers, media_type="text/html"
    )


class _ComparisonQuery(NamedTuple):
    run_id: str
    gate: GateRequest


async def _parse_comparison_query(run: str, baseline: str, criteria: str = "") -> _ComparisonQuery:
    gate_fields: dict[str, Any] = {"rules": _DEFAULT_RULES}
    if criteria:
        with translate_decode_errors("criteria", criteria.encode()):
            gate_fields = decode_json(criteria.encode(), dict[str, Any])
    return _ComparisonQuery(run, GateRequest.parse(gate_fields | {"baseline": baseline}))


@router.get("/compare")
async def show_comparison(
    query: Annotated[_ComparisonQuery, Depends(_parse_comparison_query)], request: Request
) -> Response:
    """Render the comparison of a run with its baseline."""
    return await run_in_worker(request, _render_comparison_page, query)


def _render_comparison_page(store: Store, query: _ComparisonQuery) -> Response:
    content = run_pages.build_comparison_page(store, query.run_id, query.gate)
    return render_page_response("comparison.html", **content._asdict())


@router.get("/runs/{id}/cases")
async def show_gallery(
    id: str, query: Annotated[CaseQuery, from_query(CaseQuery)], request: Request
) -> Response:
    """Render the cases of run `id` that match `query`."""
    return await run_in_worker(request, _render_gallery_page, id, query)


def _render_gallery_page(store: Store, id: str, query: CaseQuery) -> Response:
    return render_page_response(
        "gallery.html", asked=query, **build_gallery_page(store, id, query)._asdict()
    )


@router.get("/runs/{id}/image")
async def show_image(
    id: str, view: Annotated[ImageView, from_query(ImageView)], request: Request
) -> Response:
    """Render the image that `view` selects, with its ground truth and predictions."""
    return await run_in_worker(request, _render_image_page, id, view)


def _render_image_page(store: Store, id: str, view: ImageView) -> Response:
    return render_page_response(
        "image.html", asked=view, **build_image_page(store, id, view)._asdict()
    )
