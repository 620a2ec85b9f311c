import asyncio
import urllib.request
from urllib.error import HTTPError

import httpx
import pytest
from fastapi import FastAPI

from api_tests.support.scenes import load_example
from api_tests.support.service import parse_problem, post_files
from evalsvc.server.api.access import AccessControlMiddleware
from evalsvc.server.api.app import health_router
from evalsvc.server.settings import Settings


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:8000", "127.0.0.1:1", "[::1]:8000"])
def test_loopback_hosts_are_allowed(http, host):
    assert http.get("/healthz", headers={"Host": host}).status_code == 200


@pytest.mark.parametrize("host", ["example.test", "localhost.example.test", "127.0.0.1.test:80"])
def test_other_hosts_are_rejected(http, host):
    assert parse_problem(http.get("/docs", headers={"Host": host}), 403)["code"] == "foreign_host"


@pytest.mark.parametrize("origin", ["https://example.test", "null", "http://127.0.0.1:1"])
def test_cross_origin_post_is_rejected(http, origin):
    response = post_files(http, *load_example(), {"Origin": origin})
    assert parse_problem(response, 403)["code"] == "foreign_origin"


def test_same_origin_post_is_allowed(http, service):
    assert post_files(http, *load_example(), {"Origin": service.url}).status_code == 200


def test_open_without_token_still_checks_host():
    settings = Settings(open_without_token=True, allowed_hosts="Evalsvc, other")
    app = FastAPI()
    app.state.settings = settings
    app.include_router(health_router)
    app.add_middleware(AccessControlMiddleware, settings=settings)

    async def get_status(host):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            return (await client.get(f"http://{host}/healthz")).status_code

    statuses = {host: asyncio.run(get_status(host)) for host in ("evalsvc:8000", "other", "third")}
    assert statuses == {"evalsvc:8000": 200, "other": 200, "third": 403}


def test_error_response_reaches_client_during_upload(service):
    """urllib asks for the connection to be closed, and reads only once it has sent everything."""
    headers = {"Origin": "https://example.test"}
    request = urllib.request.Request(f"{service.url}/v1/evaluate", b" " * 20_000_000, headers)
    with pytest.raises(HTTPError, match="403") as raised:
        urllib.request.urlopen(request)
    assert b"foreign_origin" in raised.value.read()
