"""Content negotiation and response rendering."""

from collections.abc import Callable, Mapping
from typing import Any

from fastapi import Request, Response
from multipart import parse_options_header
from pydantic import BaseModel

from evalsvc.render.markdown import format_report_markdown
from evalsvc.render.text import format_report_text
from evalsvc.schemas.report import Report

type Renderers[Model: BaseModel] = Mapping[str, Callable[[Model], str]]

JSON = "application/json"
REPORT_RENDERERS: Renderers[Report] = {
    "text/plain": format_report_text,
    "text/markdown": format_report_markdown,
}


def document_media_types(
    renderers: Renderers[Any], status: int = 200
) -> dict[int | str, dict[str, Any]]:
    """Return the OpenAPI `responses` entry that lists the media types of `renderers`."""
    return {
        status: {
            "content": {media_type: {"schema": {"type": "string"}} for media_type in renderers}
        }
    }


def negotiate_media_type(request: Request, renderers: Renderers[Any]) -> str:
    """Return the media type in `renderers` that the Accept header prefers, or JSON by default."""
    quality: dict[str, float] = {}
    for entry in request.headers.get("accept", "").split(","):
        media_type, parameters = parse_options_header(entry.strip())
        try:
            weight = float(parameters.get("q", 1))
        except ValueError:
            continue
        if weight > 0 and (media_type in renderers or media_type == JSON):
            quality[media_type] = weight
    return max(quality, key=lambda media_type: quality[media_type], default=JSON)


def render_response[Model: BaseModel](
    content: Model, renderers: Renderers[Model], media_type: str, status: int = 200
) -> Response:
    """Render `content` as `media_type`, which is JSON or a key of `renderers`."""
    body = content.model_dump_json() if media_type == JSON else renderers[media_type](content)
    headers = {"Vary": "Accept", "X-Content-Type-Options": "nosniff"}
    return Response(body, status, headers, media_type=media_type)


def to_json_response(content: BaseModel) -> Response:
    """Serialize `content` as a JSON response."""
    return Response(content.model_dump_json(), media_type=JSON)
