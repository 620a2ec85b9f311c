"""Routers whose handlers declare their query once, for both parsing and OpenAPI."""

from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter, Request, params
from fastapi.routing import APIRoute

from evalsvc.schemas.options import OptionsModel
from evalsvc.server.api import problems
from evalsvc.server.api.openapi import build_query_parameters
from evalsvc.server.api.public_url import is_page_request


@dataclass(frozen=True)
class _QueryParser:
    model: type[OptionsModel]

    async def __call__(self, request: Request) -> OptionsModel:
        query_items = request.query_params.multi_items()
        if is_page_request(request):  # ignore tracking parameters, such as utm_source
            query_items = [
                (name, value)
                for name, value in query_items
                if name in self.model.get_option_names()
            ]
        return self.model.from_text(query_items)


def from_query(model: type[OptionsModel]) -> params.Depends:
    """Return a dependency that parses the query string as `model`.

    For example: `paging: Annotated[Paging, from_query(Paging)]`.
    """
    return params.Depends(_QueryParser(model))


class _DocumentedRoute(APIRoute):
    """A route that lists the fields of its `from_query` model as OpenAPI parameters."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for dependency in self.dependant.dependencies:
            if isinstance(dependency.call, _QueryParser):
                parameters = build_query_parameters(dependency.call.model)
                self.openapi_extra = {"parameters": parameters} | (self.openapi_extra or {})


def create_api_router(prefix: str, *, tag: str, errors: tuple[int, ...]) -> APIRouter:
    """Create a router under `prefix`. `errors` are the statuses that all its routes can return."""
    return APIRouter(
        prefix=prefix,
        tags=[tag],
        responses=problems.document_errors(*errors),
        route_class=_DocumentedRoute,
    )
