"""/v1/datasets/{name}/photos: the dataset's image files."""

from fastapi import Request, Response

from evalsvc.server.api import problems
from evalsvc.server.api.bodies import receive_body
from evalsvc.server.api.context import get_store, run_in_worker
from evalsvc.server.api.openapi import document_file_body
from evalsvc.server.api.routes.datasets import DatasetName
from evalsvc.server.api.routing import create_api_router
from evalsvc.server.services import image_files

router = create_api_router("/v1/datasets", tag="Datasets", errors=(401, 403, 404, 422))


@router.put(
    "/{name}/photos/{file_name:path}",
    status_code=204,
    responses=problems.document_errors(413, 507),
    openapi_extra=document_file_body("A JPEG, PNG, WebP, GIF or BMP image."),
)
async def put_photo(name: DatasetName, file_name: str, request: Request) -> None:
    """Store the image file of one ground-truth image, for the web UI to draw annotations on."""
    body = await receive_body(request)
    await run_in_worker(request, image_files.add_image_file, name, file_name, body)


@router.get("/{name}/photos/{file_name:path}", response_class=Response)
def get_photo(name: DatasetName, file_name: str, request: Request) -> Response:
    """Get a stored image file by its file name in the ground truth."""
    content, media_type = image_files.read_image_file(get_store(request), name, file_name)
    return Response(content, media_type=media_type, headers={"X-Content-Type-Options": "nosniff"})
