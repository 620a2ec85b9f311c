"""POST /v1/evaluate: stateless evaluation of uploaded files."""

from collections.abc import Mapping
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from multipart import parse_options_header

from evalsvc import limits
from evalsvc.errors import InputError, format_examples
from evalsvc.evaluation.pipeline import run_evaluation
from evalsvc.evaluation.warm_up import EXAMPLE_REQUEST
from evalsvc.formats.json.records import decode_json, translate_decode_errors
from evalsvc.io.source import to_utf8
from evalsvc.schemas.options import Options
from evalsvc.schemas.report import Report
from evalsvc.server.api import problems, responses
from evalsvc.server.api.bodies import (
    MultipartForm,
    make_options_too_large_error,
    receive_body,
    receive_form,
)
from evalsvc.server.api.context import run_in_worker
from evalsvc.server.api.openapi import BINARY_FILE_SCHEMA, build_field_schemas
from evalsvc.server.services.store import Store

router = APIRouter(tags=["Evaluate"])

type EvaluationBody = MultipartForm | memoryview

_FILE_FIELDS = ("ground_truth", "predictions")


def _make_body_schema(files: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    return {
        "schema": {"type": "object", "required": list(_FILE_FIELDS), "properties": files | options}
    }


_JSON_FILES = {
    "ground_truth": {"type": "object", "description": "A COCO document."},
    "predictions": {
        "type": "array",
        "items": {"type": "object"},
        "description": "COCO results, or one record for each image with boxes, labels and scores.",
    },
}
# JSON comes first, so that Execute in Swagger UI works before any file is selected.
_REQUEST_BODY = {
    "required": True,
    "content": {
        responses.JSON: _make_body_schema(_JSON_FILES, Options.model_json_schema()["properties"])
        | {"example": EXAMPLE_REQUEST},
        "multipart/form-data": _make_body_schema(
            dict.fromkeys(_FILE_FIELDS, BINARY_FILE_SCHEMA), build_field_schemas(Options)
        ),
    },
}


@router.post(
    "/v1/evaluate",
    response_model=Report,
    responses=responses.document_media_types(responses.REPORT_RENDERERS)
    | problems.document_errors(401, 403, 413, 422),
    openapi_extra={"requestBody": _REQUEST_BODY},
)
async def evaluate(request: Request) -> Response:
    """Evaluate predictions against ground truth without storing anything.

    To upload files, select **multipart/form-data** next to "Request body".
    """
    body = await receive_evaluation(request)
    query = request.query_params.multi_items()
    media_type = responses.negotiate_media_type(request, responses.REPORT_RENDERERS)
    return await run_in_worker(request, _evaluate_and_render, body, query, media_type)


def _evaluate_and_render(
    _: Store, body: EvaluationBody, query: list[tuple[str, str]], media_type: str
) -> Response:
    report = run_evaluation(*parse_evaluation(body, query)).report
    return responses.render_response(report, responses.REPORT_RENDERERS, media_type)


async def receive_evaluation(request: Request) -> EvaluationBody:
    """Receive the multipart or JSON body of an evaluation request."""
    media_type, parameters = parse_options_header(request.headers.get("content-type", ""))
    if media_type == "multipart/form-data":
        return await receive_form(request, parameters.get("boundary", ""), _FILE_FIELDS)
    return await receive_body(request)


def parse_evaluation(
    body: EvaluationBody, query: list[tuple[str, str]]
) -> tuple[memoryview, memoryview, Options]:
    """Return the ground truth, the predictions and the options in `body` and `query`."""
    if isinstance(body, MultipartForm):
        _require_files(body.files, other_fields=dict(body.fields))
        files = {name: body.content[span] for name, span in body.files.items()}
        options = Options.from_text(query + body.fields)
    else:
        files, body_options = _split_json_body(body)
        options = Options.parse(Options.from_text(query).get_declared_values() | body_options)
    return files["ground_truth"], files["predictions"], options


def _split_json_body(body: memoryview) -> tuple[dict[str, memoryview], dict[str, Any]]:
    """Find the two files in a JSON body without decoding them, and decode the options."""
    content = to_utf8(body)
    with translate_decode_errors("The request body", content):
        fields = decode_json(content, dict[str, msgspec.Raw]) if content else {}
        files = {name: memoryview(fields.pop(name)) for name in _FILE_FIELDS if name in fields}
        _require_files(files, other_fields=fields)
        if sum(len(name) + len(raw) for name, raw in fields.items()) > limits.OPTION_BYTES:
            largest = max(fields, key=lambda name: len(fields[name]))
            raise make_options_too_large_error(largest, _FILE_FIELDS)
        return files, {name: msgspec.json.decode(raw) for name, raw in fields.items()}


def _require_files(files: Mapping[str, object], other_fields: Mapping[str, object]) -> None:
    missing = [name for name in _FILE_FIELDS if name not in files]
    if not missing:
        return
    detail = f"The request is missing {' and '.join(missing)}"
    if other_fields:
        detail += f"; its other fields are {format_examples(other_fields)}"
    advice = "Provide ground_truth and predictions as multipart files or keys of one JSON object."
    raise InputError("missing_file", f"{detail}. {advice}")
