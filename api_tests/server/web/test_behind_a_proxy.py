"""Token authentication behind nginx with TLS, which does not forward the public URL."""

import io
import os
import subprocess

import httpx
import pytest
from PIL import Image
from playwright.sync_api import expect

import evalsvc
from api_tests.support.browsing import expect_summary, locate_chart, sign_in
from api_tests.support.histories import BAD, GOOD, GROUND_TRUTH, RULES
from api_tests.support.paths import EXAMPLES
from api_tests.support.proxy import Nginx
from api_tests.support.service import Service, find_free_ports, parse_problem
from evalsvc.server.settings import read_settings

pytestmark = pytest.mark.slow

PREFIX = "/tools/evalsvc"
TOKEN = "secret"


@pytest.fixture(scope="module")
def upstream_service(tmp_path_factory):
    """Yield the service and the port of its public URL."""
    [port] = find_free_ports(1)
    settings = {"write_token": TOKEN, "public_url": f"https://127.0.0.1:{port}{PREFIX}/"}
    with Service(tmp_path_factory.mktemp("service"), **settings) as service:
        yield service, port


@pytest.fixture(params=["/", ""], ids=["prefix stripped", "prefix forwarded"])
def proxy(request, upstream_service, tmp_path):
    service, port = upstream_service
    upstream = service.url + request.param
    location = f"location {PREFIX}/ {{ proxy_pass {upstream}; proxy_redirect off; }}"
    with Nginx(tmp_path, port, location) as nginx:
        yield nginx


@pytest.fixture
def public_url(proxy):
    return proxy.origin + PREFIX


@pytest.fixture
def proxy_client(public_url, proxy):
    headers = {"Authorization": f"Bearer {TOKEN}"}
    with httpx.Client(
        base_url=public_url, headers=headers, verify=proxy.ssl_context, timeout=60
    ) as http:
        yield http
        for dataset in http.get("/v1/datasets").json()["items"]:
            http.delete(f"/v1/datasets/{dataset['name']}?with_runs=true").raise_for_status()


def assert_links_have_prefix(page, public_url):
    urls = page.eval_on_selector_all(
        "a[href], form[action]", "all => all.map(each => each.href ?? each.action)"
    )
    assert urls
    assert [each for each in urls if not each.startswith(f"{public_url}/")] == []


def test_links_on_all_pages_keep_path_prefix(page, public_url, proxy_client):
    proxy_client.put("/v1/datasets/val", json=GROUND_TRUTH)
    Image.new("L", (4, 3)).save(file := io.BytesIO(), "PNG")
    for image in GROUND_TRUTH["images"][:20]:
        proxy_client.put(f"/v1/datasets/val/photos/{image['file_name']}", content=file.getvalue())
    stored = proxy_client.post("/v1/datasets/val/runs?branch=main", json=GOOD)
    assert stored.headers["location"] == f"{PREFIX}/v1/runs/{stored.json()['id']}"
    run = proxy_client.post("/v1/datasets/val/runs?branch=pr:1", json=BAD).json()
    gate = proxy_client.post(
        f"/v1/runs/{run['id']}/gate", json={"baseline": "main", "rules": RULES}
    )
    assert proxy_client.get("/v1/datasets/").headers["location"] == f"{public_url}/v1/datasets"

    page.goto(gate.json()["url"])
    sign_in(page, TOKEN)
    expect(page.locator(".alert.fail")).to_contain_text("FAIL")
    [cookie] = page.context.cookies()
    assert (cookie["secure"], cookie["path"]) == (True, PREFIX)
    assert_links_have_prefix(page, public_url)
    with page.expect_response(f"{public_url}/v1/datasets/val/photos/*") as image_response:
        page.locator(".figures a").first.click()
    assert image_response.value.ok
    assert_links_have_prefix(page, public_url)
    page.locator(".gallery a").first.click()
    expect(page.locator(".viewer")).to_have_count(2)
    assert_links_have_prefix(page, public_url)

    page.get_by_role("link", name="val", exact=True).click()
    chart = locate_chart(page, "mAP over time")
    assert_links_have_prefix(page, public_url)
    chart.locator(".scatterlayer .point").first.click(force=True)
    locate_chart(page, "Precision and recall")
    expect(page.locator("[aria-busy=true]")).to_have_count(0)
    assert_links_have_prefix(page, public_url)

    page.get_by_role("link", name="API").click()
    page.locator("#operations-Health-healthz").get_by_text("/healthz").click()
    with page.expect_response(f"{public_url}/healthz"):
        page.get_by_role("button", name="Execute").click()


def test_curl_examples_and_session_expiry(page, page_errors, proxy, public_url, proxy_client):
    page.goto(f"{public_url}/")
    sign_in(page, TOKEN)
    variables = {"EVALSVC_TOKEN": TOKEN, "CURL_CA_BUNDLE": str(proxy.certificate)}
    script = page.locator("pre").inner_text()
    subprocess.run(["sh", "-ec", script], cwd=EXAMPLES, env=os.environ | variables, check=True)
    [run] = proxy_client.get("/v1/datasets/val/runs?branch=main").json()["items"]
    expected = evalsvc.evaluate(GROUND_TRUTH, GOOD)
    assert run["summary"] == expected.summary

    page.context.clear_cookies()
    page.get_by_role("button", name="Try the example").click()
    page.get_by_role("alert").get_by_role("link", name="Sign in").click()
    assert "401" in page_errors.pop()
    sign_in(page, TOKEN)
    page.get_by_role("button", name="Try the example").click()
    expect_summary(page, expected)

    page.get_by_role("button", name="Sign out").click()
    expect(page).to_have_url(f"{public_url}/sign-in")
    assert page.context.cookies() == []


def test_access_rules_apply_under_path_prefix(proxy, public_url):
    with httpx.Client(base_url=public_url, verify=proxy.ssl_context, timeout=60) as http:
        parse_problem(http.get("/v1/datasets"), 401)
        form = {"token": TOKEN}
        cross_origin_response = http.post(
            "/sign-in", data=form, headers={"Origin": "https://127.0.0.1:1"}
        )
        assert parse_problem(cross_origin_response, 403)["code"] == "foreign_origin"
        for external_path in ("/neighbour", "//example.test", f"{PREFIX}/../neighbour"):
            response = http.post("/sign-in", params={"next": external_path}, data=form)
            assert response.headers["location"] == f"{PREFIX}/"
        parse_problem(
            http.put("/v1/datasets/val", json=GROUND_TRUTH), 403
        )  # the cookie is read-only


def test_rejected_upload_returns_401_instead_of_502(proxy, public_url):
    upload = b" " * 20_000_000  # exceeds the socket buffers, so nginx is still sending
    with httpx.Client(base_url=public_url, verify=proxy.ssl_context, timeout=60) as http:
        for _ in range(5):
            parse_problem(http.post("/v1/evaluate", content=upload), 401)


def test_public_url_without_prefix_or_token(tmp_path):
    with Service(tmp_path, public_url="https://Evals.test:443") as service:

        def post_sign_out(**headers):
            return httpx.post(f"{service.url}/sign-out", headers=headers, timeout=60)

        assert post_sign_out(Origin="https://evals.test").headers["location"] == "/sign-in"
        assert post_sign_out(Origin="https://evals.test", Host="evals.test").status_code == 303
        assert (
            parse_problem(post_sign_out(Origin="http://evals.test"), 403)["code"]
            == "foreign_origin"
        )
        assert parse_problem(post_sign_out(Host="other.test"), 403)["code"] == "foreign_host"


@pytest.mark.parametrize(
    "url",
    ["", "evals.test", "ftp://a.test", "https://a.test/?b", "https://u:p@a.test", "http://a/v1"],
)
def test_invalid_public_url_is_rejected(monkeypatch, url):
    monkeypatch.setenv("EVALSVC_PUBLIC_URL", url)
    with pytest.raises(evalsvc.InputError, match=r"^EVALSVC_PUBLIC_URL: [^\n]+$"):
        read_settings()
