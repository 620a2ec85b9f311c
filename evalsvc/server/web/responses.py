"""HTML and SVG responses."""

from fastapi import APIRouter, Response

from evalsvc.render.pages import PAGE_HEADERS, render_template


def render_page_response(template: str, status: int = 200, /, **values: object) -> Response:
    """Render `template` with `values` as a response with the security headers for pages."""
    media_type = "image/svg+xml" if template.endswith(".svg") else "text/html"
    return Response(render_template(template, **values), status, PAGE_HEADERS, media_type)


def create_page_router() -> APIRouter:
    """Create a router whose routes are omitted from the OpenAPI document."""
    return APIRouter(include_in_schema=False)
