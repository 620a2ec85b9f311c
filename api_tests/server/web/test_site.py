"""Behaviour shared by all pages: errors, unknown query parameters and Swagger UI."""

import json

import pytest

from api_tests.support.histories import GOOD, GROUND_TRUTH, MID
from api_tests.support.service import parse_problem
from evalsvc.evaluation.warm_up import EXAMPLE_REQUEST

BROWSER_HEADERS = {"Accept": "text/html,application/xhtml+xml,*/*;q=0.8"}
IMAGE_SIZES_CSV = "file_name,width,height\nstreet_001.jpg,1280,960\n"


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/nope", 404),
        ("/datasets", 404),
        ("/datasets/none", 404),
        ("/datasets/none?page=0", 422),
        ("/compare", 422),
        ("/report", 405),
        ("/static/none.js", 404),
    ],
)
def test_errors_are_html_for_browsers(http, path, status):
    response = http.get(path, headers=BROWSER_HEADERS)
    assert response.status_code == status
    assert response.headers["content-type"].startswith("text/html")
    assert f"<code>{parse_problem(http.get(path), status)['code']}</code>" in response.text


def test_api_errors_are_problem_json_for_browsers(http):
    parse_problem(http.get("/v1/nope", headers=BROWSER_HEADERS), 404)


def test_only_pages_ignore_unknown_parameters(http, dataset, history):
    old = history.submit_run(GOOD, "main", "a").id
    new = history.submit_run(MID, "main", "b").id
    for url in (
        "/?",
        "/docs?",
        "/sign-in?",
        f"/datasets/{dataset}?",
        f"/datasets/{dataset}/badge.svg?",
        f"/runs/{new}?",
        f"/runs/{new}/image?image=1&",
        f"/compare?run={new}&baseline={old}&",
    ):
        assert http.get(f"{url}utm_source=a&fbclid=b").status_code == 200, url
    assert parse_problem(http.get("/v1/datasets?utm_source=a"))["code"] == "unknown_option"


def execute_request(page):
    with page.expect_response("**/v1/**") as response:
        page.get_by_role("button", name="Execute").click()
    assert response.value.ok
    return response.value


def test_swagger_ui_switches_between_json_and_files(page, service, tmp_path):
    (tmp_path / "gt.json").write_text(json.dumps(GROUND_TRUTH))
    (tmp_path / "model.json").write_text(json.dumps(GOOD))
    page.goto(f"{service.url}/docs")
    page.get_by_text("/v1/evaluate", exact=True).click()
    media_type = page.get_by_label("Request content type")
    media_type.select_option("multipart/form-data")
    page.locator("[type=file]").first.set_input_files(tmp_path / "gt.json")
    page.locator("[type=file]").last.set_input_files(tmp_path / "model.json")
    page.get_by_placeholder("image_sizes").fill(IMAGE_SIZES_CSV)
    assert execute_request(page).json()["image_count"] == len(GROUND_TRUTH["images"])
    media_type.select_option("application/json")
    assert execute_request(page).json()["image_count"] == len(
        EXAMPLE_REQUEST["ground_truth"]["images"]
    )


def test_swagger_ui_accepts_image_sizes_in_query(page, service, client, dataset, tmp_path):
    (tmp_path / "gt.json").write_text(json.dumps(GROUND_TRUTH))
    page.goto(f"{service.url}/docs#/Datasets/push_dataset")
    page.get_by_placeholder("name", exact=True).fill(dataset)
    page.get_by_placeholder("image_sizes").fill(IMAGE_SIZES_CSV)
    page.locator("[type=file]").set_input_files(tmp_path / "gt.json")
    execute_request(page)
    [version] = {each.version for each in client.datasets() if each.name == dataset}
    assert (
        version == client.push(dataset, tmp_path / "gt.json", image_sizes=IMAGE_SIZES_CSV).version
    )
    assert version != client.push(dataset, tmp_path / "gt.json").version
