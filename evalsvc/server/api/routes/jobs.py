"""/v1/jobs, and the 202 response for a queued submission."""

import re

from fastapi import Request, Response

from evalsvc.schemas.runs import Job
from evalsvc.server.api import responses
from evalsvc.server.api.context import get_store
from evalsvc.server.api.routing import create_api_router
from evalsvc.server.services import jobs

router = create_api_router("/v1/jobs", tag="Runs", errors=(401, 403, 404, 422))


@router.get("/{id}")
def get_job(id: str, request: Request) -> Job:
    """Get the status of a queued submission. When it is done, `run` is the run's id."""
    return jobs.describe_job(get_store(request), id)


def is_async_preferred(request: Request) -> bool:
    """Return whether the Prefer header contains respond-async."""
    preferences = ",".join(request.headers.getlist("prefer")).lower()
    return "respond-async" in re.split(r"[\s,;]+", preferences)


def make_queued_response(job: Job) -> Response:
    """Return a 202 response whose Location is the status URL of `job`."""
    headers = {"Location": job.status_url, "Preference-Applied": "respond-async"}
    return Response(job.model_dump_json(), 202, headers, responses.JSON)
