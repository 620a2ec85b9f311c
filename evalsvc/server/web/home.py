"""The home page and its evaluation form."""

from typing import Annotated, NamedTuple

from fastapi import Request, Response

from evalsvc.errors import InputError
from evalsvc.evaluation.pipeline import run_evaluation
from evalsvc.evaluation.report import add_report_panels
from evalsvc.render.pages import PANEL_TITLES
from evalsvc.schemas.options import (
    GroundTruthOptions,
    OptionsModel,
    PredictionOptions,
    ScoringOptions,
)
from evalsvc.schemas.runs import Paging
from evalsvc.server.api.context import get_store, run_in_worker
from evalsvc.server.api.openapi import build_field_schemas
from evalsvc.server.api.routes.evaluate import EvaluationBody, parse_evaluation, receive_evaluation
from evalsvc.server.api.routing import from_query
from evalsvc.server.services import datasets
from evalsvc.server.services.store import Store
from evalsvc.server.web.responses import create_page_router, render_page_response

router = create_page_router()


class _FormField(NamedTuple):
    name: str
    description: str
    choices: list[str]  # empty for a free-text field


def _build_form_fields(options: type[OptionsModel]) -> list[_FormField]:
    fields = []
    for name, schema in build_field_schemas(options).items():
        is_flag = schema.get("type") == "boolean"
        choices = ["true", "false"] if is_flag else schema.get("enum", [])
        fields.append(_FormField(name, schema["description"].replace("`", ""), choices))
    return fields


# Every option that a fix can name has a field, so the form shows all effective options.
_OPTION_GROUPS = {
    "Scoring": _build_form_fields(ScoringOptions),
    "Prediction input options": _build_form_fields(PredictionOptions),
    "Ground truth input options": _build_form_fields(GroundTruthOptions),
}


@router.get("/")
def show_home(paging: Annotated[Paging, from_query(Paging)], request: Request) -> Response:
    """Render one page of the dataset list, and the evaluation form."""
    return render_page_response(
        "home.html",
        datasets=datasets.list_datasets(get_store(request), paging),
        option_groups=_OPTION_GROUPS,
        service_url=request.base_url,
    )


@router.post("/report")
async def evaluate_form(request: Request) -> Response:
    """Evaluate the form's files. An InputError also returns 200, so that the form displays it."""
    try:
        body = await receive_evaluation(request)
        query = request.query_params.multi_items()
        return await run_in_worker(request, _render_report_fragment, body, query)
    except InputError as error:
        return render_page_response("fragment.html", error=error, can_fix=True)


def _render_report_fragment(
    _: Store, body: EvaluationBody, query: list[tuple[str, str]]
) -> Response:
    run, result = run_evaluation(*parse_evaluation(body, query))
    return render_page_response(
        "fragment.html", report=add_report_panels(result, run, PANEL_TITLES)
    )
