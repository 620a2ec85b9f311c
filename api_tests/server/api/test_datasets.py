import gzip
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import evalsvc
from api_tests.support.reference import run_pycocotools, to_coco_stats
from api_tests.support.scenes import convert_box_format, load_example
from api_tests.support.servers import on_both_stores
from api_tests.support.service import parse_problem, to_bytes

pytestmark = on_both_stores
GROUND_TRUTH, PREDICTIONS = load_example()
BODY = to_bytes(PREDICTIONS)


def test_version_depends_on_content_and_input_options(http, dataset):
    def put_dataset(content, **options):
        response = http.put(f"/v1/datasets/{dataset}", content=content, params=options)
        return response.status_code, response.json()["version"]

    status, first = put_dataset(to_bytes(GROUND_TRUTH))
    assert put_dataset(to_bytes(GROUND_TRUTH)) == (200, first)
    assert put_dataset(gzip.compress(to_bytes(GROUND_TRUTH)), gt_box_format="xywh") == (200, first)
    status, second = put_dataset(to_bytes(GROUND_TRUTH), gt_box_format="cxcywh")
    assert (status, http.get(f"/v1/datasets/{dataset}").json()["version"]) == (201, second)
    old = http.post(f"/v1/datasets/{dataset}/evaluate", content=BODY, params={"version": first})
    assert old.json()["summary"] == evalsvc.evaluate(GROUND_TRUTH, PREDICTIONS).summary
    assert put_dataset(to_bytes(GROUND_TRUTH)) == (200, first)
    assert http.get(f"/v1/datasets/{dataset}").json()["version"] == first
    assert len(http.get(f"/v1/datasets/{dataset}/versions").json()["items"]) == 3


@pytest.mark.parametrize("content_type", ["application/x-www-form-urlencoded", "application/json"])
def test_run_contains_report_and_round_trips(http, dataset, content_type):
    labels = {"branch": "fix/é & <b>", "commit": "abc", "model": "a'; --"}
    response = http.post(
        f"/v1/datasets/{dataset}/runs",
        content=BODY,
        params=labels,
        headers={"Content-Type": content_type},
    )
    run = response.json()
    assert response.status_code == 201
    assert (
        run.items()
        >= (evalsvc.evaluate(GROUND_TRUTH, PREDICTIONS).model_dump(mode="json") | labels).items()
    )
    assert http.get(response.headers["location"]).json() == run
    assert (
        http.get(f"/v1/datasets/{dataset}/runs", params=labels).json()["items"][0]["id"]
        == run["id"]
    )


def test_rejected_requests_and_evaluations_store_nothing(http, client, dataset):
    before = http.get(f"/v1/datasets/{dataset}").json()
    parse_problem(http.put(f"/v1/datasets/{dataset}", content=b"{"))
    parse_problem(http.post(f"/v1/datasets/{dataset}/runs", content=b"[1]"))
    parse_problem(http.post(f"/v1/datasets/{dataset}/runs?brnch=main", content=BODY))
    assert (
        "--data-binary"
        in parse_problem(http.post(f"/v1/datasets/{dataset}/runs", files={"a": BODY}))["detail"]
    )
    client.evaluate(dataset, PREDICTIONS)
    assert (http.get(f"/v1/datasets/{dataset}").json(), list(client.runs(dataset))) == (before, [])


@pytest.mark.parametrize("name", ["a%20b", ".hidden", "%00", "x" * 101])
def test_invalid_names_are_rejected(http, name):
    assert (
        parse_problem(http.put(f"/v1/datasets/{name}", content=to_bytes(GROUND_TRUTH)))["code"]
        == "invalid_name"
    )
    parse_problem(http.get(f"/v1/runs/{name}"), 404)


def test_lists_are_paged_and_filtered(http, client, dataset):
    ids = [client.submit(dataset, [], branch="ab"[n % 2], model=f"m{n}").id for n in range(5)]
    assert [run.id for run in client.runs(dataset, limit="2")] == ids[::-1]
    assert [run.id for run in client.runs(dataset, branch="b")] == [ids[3], ids[1]]
    assert [run.id for run in client.runs(dataset, model="m4", branch="a")] == [ids[4]]
    client.push(f"{dataset}-next", GROUND_TRUTH)
    page = http.get("/v1/datasets", params={"limit": 1, "cursor": dataset[:-1]}).json()
    assert page["next"] == dataset
    parse_problem(http.get(f"/v1/datasets/{dataset}/runs?cursor=x"))


def test_one_idempotency_key_makes_one_run(http, client, dataset):
    def submit_run(body=BODY):
        return http.post(
            f"/v1/datasets/{dataset}/runs", content=body, headers={"Idempotency-Key": "k"}
        )

    with ThreadPoolExecutor(6) as pool:
        responses = list(pool.map(submit_run, [BODY] * 6))
    assert {(response.status_code, response.text) for response in responses} == {
        (201, submit_run().text)
    }
    assert parse_problem(submit_run(b"[]"))["code"] == "idempotency_key_reused"
    assert len(list(client.runs(dataset))) == 1


def test_export_gives_pycocotools_the_same_result(client, dataset):
    converted, _ = convert_box_format("cxcywh_normalized", PREDICTIONS, GROUND_TRUTH["images"])
    converted = [each | {"category_id": each["category_id"] - 1} for each in converted]
    run = client.submit(dataset, converted, box_format="cxcywh_normalized", class_map="position")
    assert run_pycocotools(
        GROUND_TRUTH, json.loads(client.export(run.id))
    ).stats.tolist() == to_coco_stats(run.summary)
    assert client.export(client.submit(dataset, []).id) == b"[]"


def test_deletion(http, client, dataset):
    first, second = (client.submit(dataset, PREDICTIONS).id for _ in range(2))
    client.delete_run(first)
    parse_problem(http.get(f"/v1/runs/{first}"), 404)
    assert parse_problem(http.delete(f"/v1/datasets/{dataset}"), 409)["fix"] == {"with_runs": True}
    assert client.evaluate(dataset, PREDICTIONS).summary == client.run(second).summary
    client.delete_dataset(dataset, with_runs=True)
    parse_problem(http.get(f"/v1/runs/{second}"), 404)
    parse_problem(http.post(f"/v1/datasets/{dataset}/evaluate", content=BODY), 404)
