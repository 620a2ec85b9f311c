"""/v1/boxes: IoU, NMS and box format conversion."""

import msgspec
from fastapi import Request, Response
from pydantic import BaseModel

from evalsvc.evaluation.boxes import ConvertRequest, IouRequest, NmsRequest
from evalsvc.server.api import responses
from evalsvc.server.api.bodies import parse_fields, receive_body
from evalsvc.server.api.context import run_in_worker
from evalsvc.server.api.openapi import document_json_body
from evalsvc.server.api.routing import create_api_router
from evalsvc.server.services.store import Store

router = create_api_router("/v1/boxes", tag="Boxes", errors=(401, 403, 413, 422))


class IouResponse(BaseModel):
    """Pairwise overlaps, with a row for each box in `a` and a column for each box in `b`."""

    matrix: list[list[float]]


class NmsResponse(BaseModel):
    """The indices of the boxes that NMS keeps, by descending score."""

    keep: list[int]


class ConvertResponse(BaseModel):
    """The converted boxes, in input order."""

    boxes: list[list[float]]


@router.post("/iou", response_model=IouResponse, openapi_extra=document_json_body(IouRequest))
async def iou(request: Request) -> Response:
    """Compute the IoU or GIoU of every box in `a` with every box in `b`."""
    return await run_in_worker(
        request, _run_box_operation, await receive_body(request), IouRequest, "matrix"
    )


@router.post("/nms", response_model=NmsResponse, openapi_extra=document_json_body(NmsRequest))
async def nms(request: Request) -> Response:
    """Apply non-maximum suppression, and return the kept indices by descending score.

    A box is suppressed if its IoU with a kept box is above the threshold.
    """
    return await run_in_worker(
        request, _run_box_operation, await receive_body(request), NmsRequest, "keep"
    )


@router.post(
    "/convert", response_model=ConvertResponse, openapi_extra=document_json_body(ConvertRequest)
)
async def convert(request: Request) -> Response:
    """Convert boxes to another box format and, optionally, another coordinate frame."""
    return await run_in_worker(
        request, _run_box_operation, await receive_body(request), ConvertRequest, "boxes"
    )


def _run_box_operation(
    store: Store, body: memoryview, model: type[IouRequest | NmsRequest | ConvertRequest], key: str
) -> Response:
    result = parse_fields(store, body, model).run()
    return Response(msgspec.json.encode({key: result.tolist()}), media_type=responses.JSON)
