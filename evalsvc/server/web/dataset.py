"""The dataset page and its badge."""

from typing import Annotated

from fastapi import Request, Response

from evalsvc.schemas.runs import RunFilter
from evalsvc.server.api.context import get_settings, get_store, run_in_worker
from evalsvc.server.api.routes.datasets import DatasetName
from evalsvc.server.api.routing import from_query
from evalsvc.server.services import run_lists
from evalsvc.server.services.dataset_page import DatasetView, build_dataset_page
from evalsvc.server.services.store import Store
from evalsvc.server.settings import Settings
from evalsvc.server.web.responses import create_page_router, render_page_response

router = create_page_router()


@router.get("/datasets/{name}")
async def show_dataset(
    name: DatasetName, view: Annotated[DatasetView, from_query(DatasetView)], request: Request
) -> Response:
    """Render the page of dataset `name`, filtered by `view`."""
    return await run_in_worker(request, _render_dataset_page, get_settings(request), name, view)


def _render_dataset_page(
    store: Store, settings: Settings, name: str, view: DatasetView
) -> Response:
    content = build_dataset_page(store, settings, name, view)
    return render_page_response("dataset.html", view=view, **content._asdict())


@router.get("/datasets/{name}/badge.svg")
def get_badge(
    name: DatasetName, filters: Annotated[RunFilter, from_query(RunFilter)], request: Request
) -> Response:
    """Render the SVG badge of dataset `name`. `filters.branch` defaults to main."""
    branch_filters = filters.model_copy(update={"branch": filters.branch or "main"})
    label, value = run_lists.get_badge_content(get_store(request), name, branch_filters)
    return render_page_response("badge.svg", label=label, value=value)
