"""/v1/runs/{id}/<analysis>: one route for each analysis, and one for the cases behind them."""

from typing import Annotated, get_args

from fastapi import Request, Response

from evalsvc import limits
from evalsvc.render.analyses import format_images_csv
from evalsvc.schemas.analyses import Analyses, ImageTable
from evalsvc.schemas.cases import CaseQuery, Cases
from evalsvc.schemas.option_types import AnalysisName
from evalsvc.schemas.runs import AnalysisQuery
from evalsvc.server.api import responses
from evalsvc.server.api.context import run_in_worker
from evalsvc.server.api.routing import create_api_router, from_query
from evalsvc.server.services.analyses import analyze_run
from evalsvc.server.services.cases import get_cases_page
from evalsvc.server.services.store import Store

router = create_api_router("/v1/runs", tag="Analyses", errors=(401, 403, 404, 413, 422))


@router.get("/{id}/cases", response_model=Cases)
async def get_cases(
    id: str, query: Annotated[CaseQuery, from_query(CaseQuery)], request: Request
) -> Response:
    """List individual predictions and ground-truth objects, each with its outcome and reason."""
    return await run_in_worker(request, _render_cases, id, query)


def _render_cases(store: Store, run_id: str, query: CaseQuery) -> Response:
    return responses.to_json_response(get_cases_page(store, run_id, query))


def _get_renderers(name: AnalysisName) -> responses.Renderers[ImageTable]:
    return {"text/csv": format_images_csv} if name == "images" else {}


def _render_analysis(
    store: Store, run_id: str, name: AnalysisName, query: AnalysisQuery, media_type: str
) -> Response:
    result = getattr(analyze_run(store, run_id, name, query), name)
    return responses.render_response(result, _get_renderers(name), media_type)


def _add_analysis_route(name: AnalysisName) -> None:
    model = get_args(Analyses.model_fields[name].annotation)[0]
    renderers = _get_renderers(name)

    async def get_analysis(
        id: str, query: Annotated[AnalysisQuery, from_query(AnalysisQuery)], request: Request
    ) -> Response:
        media_type = responses.negotiate_media_type(request, renderers)
        if media_type != responses.JSON and "rows" not in query.get_declared_values():
            query = query.model_copy(update={"rows": limits.TABLE_PAGE_ROWS})
        return await run_in_worker(request, _render_analysis, id, name, query, media_type)

    router.add_api_route(
        f"/{{id}}/{name}",
        get_analysis,
        name=name,
        response_model=model,
        responses=responses.document_media_types(renderers),
    )


for _name in get_args(AnalysisName):
    _add_analysis_route(_name)
