"""A released version's store opens, and returns the responses that the release returned.

fixtures/write.py wrote each store and recorded its responses. Never regenerate one.
"""

import json
import lzma
import shutil
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import psycopg
import pytest

from api_tests.support.codes import assert_rejected, run_cli_or_raise
from api_tests.support.command import run_cli
from api_tests.support.oriented import evaluate_with_shapely
from api_tests.support.reference import run_pycocotools, to_coco_stats
from api_tests.support.scenes import EXPLICIT_OPTIONS
from api_tests.support.service import Service, Worker, wait_until
from api_tests.support.stores import flip_bit

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).with_name("fixtures")
STORES = sorted(path.parent for path in FIXTURES.glob("*/*/answers.json.xz"))
STORES_WITH_A_QUEUE = [store for store in STORES if store.name == "postgresql"]
STORES_IN_SQLITE = [store for store in STORES if store.name == "sqlite"]
FIRST_RELEASE_STORE = FIXTURES / "0.1.0" / "sqlite"
PANELS = ["curves", "operating_point", "errors", "counting", "calibration", "confusion", "slices"]


class ReleasedStore:
    """A service on a copy of a fixture."""

    def __init__(self, http, recording, worker, release):
        self.http = http
        self.release = release
        self.recording = recording
        self.worker = worker
        self.reports = {run["report"]["id"]: run["report"] for run in recording["runs"]}

    def send_request(self, method, path, **request):
        response = self.http.request(method, path, **request)
        assert response.status_code == 200, f"{method} {path}: {response.text}"
        return response

    def get_json(self, path):
        return self.send_request("GET", path).json()

    def get_page(self, path):
        return self.send_request("GET", path).text

    def post_gate(self, run, request):
        return self.send_request("POST", f"/v1/runs/{run}/gate", json=request).json()

    def list_baseline_gates(self):
        return [gate for gate in self.recording["gates"] if gate["request"]["baseline"]]


def format_store_id(store):
    return f"{store.parent.name}-{store.name}"


@contextmanager
def open_fixture(fixture, directory, request):
    data = shutil.copytree(fixture, directory / "data")
    shutil.unpack_archive(data / "blobs.tar.xz", data, filter="data")
    settings = {}
    if fixture.name == "postgresql":
        settings["database_url"] = request.getfixturevalue("postgres").create_database()
        with psycopg.connect(settings["database_url"]) as connection:
            connection.execute((data / "database.sql").read_bytes())
    recording = json.loads(lzma.decompress((data / "answers.json.xz").read_bytes()))
    service = Service(directory, **settings)
    with service, httpx.Client(base_url=service.url, timeout=120) as http:
        yield ReleasedStore(http, recording, Worker(directory, **settings), fixture.parent.name)


@pytest.fixture(scope="module", params=STORES, ids=format_store_id)
def released_store(request, tmp_path_factory):
    with open_fixture(request.param, tmp_path_factory.mktemp("released"), request) as store:
        yield store


def assert_as_recorded(actual, recorded, location):
    """Compare only the recorded fields, because a response may gain new ones."""
    if isinstance(recorded, dict):
        assert isinstance(actual, dict), location
        for key, value in recorded.items():
            assert key in actual, f"{location} has lost {key}"
            assert_as_recorded(actual[key], value, f"{location}.{key}")
    elif isinstance(recorded, list):
        assert isinstance(actual, list), location
        assert len(actual) == len(recorded), location
        for index, value in enumerate(recorded):
            assert_as_recorded(actual[index], value, f"{location}[{index}]")
    elif isinstance(recorded, float):
        assert actual == pytest.approx(recorded, rel=0, abs=1e-12), location
    else:
        assert actual == recorded, location


def format_run_label(report):
    return f"{report['dataset']}/{report['id']}"


def omit_keys(record, *keys):
    return {key: value for key, value in record.items() if key not in keys}


def extract_estimates(response):
    """Return the summary and classes, independent of the resampler and of class order."""
    return {
        "summary": {
            name: omit_keys(each, "interval") for name, each in response["summary"].items()
        },
        "classes": {each["id"]: omit_keys(each, "interval") for each in response["classes"]},
    }


def normalize_gate(gate):
    """Return `gate` without its intervals, messages, check order and worst images."""
    checks = {}
    for check in gate["checks"]:
        key = check["metric"], check["class"], check["slice"], check["rule"]
        checks[key] = omit_keys(check, "interval", "message")
    kept = {key: gate[key] for key in ("verdict", "run", "baseline")}
    kept |= {"checks": checks, "check_count": len(gate["checks"])}
    if changes := gate["changes"]:
        kept |= extract_estimates(changes)
        kept |= {key: changes[key] for key in ("objects_lost", "objects_gained")}
    return kept


def test_datasets_versions_and_runs_are_listed(released_store):
    for path, recorded in released_store.recording["lists"].items():
        assert_as_recorded(released_store.get_json(path), recorded, path)


def test_reports_are_unchanged(released_store):
    for run, report in released_store.reports.items():
        assert_as_recorded(
            released_store.get_json(f"/v1/runs/{run}"), report, format_run_label(report)
        )


def test_exports_are_unchanged(released_store):
    for run in released_store.recording["runs"]:
        export = released_store.get_json(f"/v1/runs/{run['report']['id']}/predictions")
        assert_as_recorded(export, run["export"], format_run_label(run["report"]))


def test_analyses_are_unchanged(released_store):
    for run in released_store.recording["runs"]:
        for name, recorded in run["analyses"].items():
            analysis = released_store.get_json(f"/v1/runs/{run['report']['id']}/{name}")
            assert_as_recorded(analysis, recorded, f"{format_run_label(run['report'])}/{name}")


def test_interval_estimates_are_unchanged(released_store):
    for run in released_store.recording["runs"]:
        response = released_store.get_json(f"/v1/runs/{run['report']['id']}/interval")
        assert_as_recorded(
            extract_estimates(response),
            extract_estimates(run["interval"]),
            format_run_label(run["report"]),
        )


def test_summaries_equal_pycocotools_on_the_export(released_store):
    """Check every run whose ground truth is COCO JSON, the only format that pycocotools reads."""
    iou_types = set()
    for run, report in released_store.reports.items():
        ground_truth = released_store.recording["truths"].get(report["version"])
        if ground_truth is None or report["options"]["protocol"] != "coco":
            continue
        if (
            report["dataset"] == "cvat-coco-rotation-attribute"
            and released_store.release != "0.1.0"
        ):
            continue  # pycocotools ignores attributes.rotation, as 0.1.0 did
        iou_type = report["options"]["iou_type"]
        export = released_store.get_json(f"/v1/runs/{run}/predictions")
        if iou_type == "obb":
            expected = pytest.approx(evaluate_with_shapely(ground_truth, export), abs=1e-12)
        else:
            expected = run_pycocotools(ground_truth, export, iou_type).stats.tolist()
        assert to_coco_stats(released_store.get_json(f"/v1/runs/{run}")["summary"]) == expected, (
            format_run_label(report)
        )
        iou_types.add(iou_type)
    assert iou_types >= {"bbox", "segm", "keypoints"}


def test_stored_versions_parse_as_when_pushed(released_store):
    for run in released_store.recording["runs"]:
        report = run["report"]
        if report["dataset"] == "sampler-duplicated-images":
            continue  # as a new upload, its repeated predictions may be rejected
        options = {key: report["options"][key] for key in ("iou_type", "protocol")}
        options |= EXPLICIT_OPTIONS | {"version": report["version"]}
        if options["iou_type"] == "obb":  # corners have no box format
            del options["box_format"]
        if report["dataset"] == "open-images-group":  # it has no image sizes
            options["box_format"] = "xywh_normalized"
        path = f"/v1/datasets/{report['dataset']}/evaluate"
        reevaluated = released_store.send_request(
            "POST", path, json=run["export"], params=options
        ).json()
        recorded = {key: report[key] for key in ("summary", "classes")}
        assert_as_recorded(reevaluated, recorded, format_run_label(report))


def test_repeated_push_creates_version_only_if_parsed_differently(tmp_path, request):
    """This adds a version, so it has a copy of its own."""
    with open_fixture(FIRST_RELEASE_STORE, tmp_path, request) as released_store:
        database = tmp_path / "data" / "evalsvc.sqlite"
        with closing(sqlite3.connect(database)) as connection:
            blob_prefixes = dict(connection.execute("SELECT version, folder FROM versions"))
        for name, is_new in {"csv-gbk-both-sides": True, "streets": False}.items():
            path = f"/v1/datasets/{name}"
            before = released_store.get_json(path)["version"]
            file = tmp_path / "data" / "blobs" / blob_prefixes[before] / "ground_truth"
            pushed = released_store.http.put(path, content=file.read_bytes()).json()
            assert (pushed["version"] != before) == is_new


@pytest.mark.parametrize("fixture", STORES_IN_SQLITE, ids=format_store_id)
def test_corruption_is_detected_without_migrating(fixture, tmp_path):
    data = shutil.copytree(fixture, tmp_path / "data")
    shutil.unpack_archive(data / "blobs.tar.xz", data, filter="data")
    env = {"EVALSVC_DATA_DIR": str(data)}
    assert run_cli("store", "check", env=env).exit_code == 0
    corrupted = [next(data.glob(f"blobs/*/*/{name}")) for name in ("ground_truth", "*.npz")]
    for path in corrupted:
        flip_bit(path)
    corrupted.append(next(data.glob("blobs/*/*/report.json")))
    report = json.loads(corrupted[-1].read_bytes())
    report["summary"]["map"] = 0.123
    corrupted[-1].write_text(json.dumps(report))
    lines = run_cli("store", "check", env=env).stdout.splitlines()[:-1]
    assert {data / "blobs" / line.split()[0] for line in lines} == set(corrupted)
    if fixture == FIRST_RELEASE_STORE:
        assert_rejected(
            lambda: run_cli_or_raise("store", "hold", env=env), "older_store", "no holds"
        )


def test_versions_in_every_format_keep_their_objects(released_store):
    for sample in released_store.recording.get("samples", []):
        cases = released_store.get_json(sample["cases_path"])["items"]
        assert_as_recorded(cases, sample["objects"], sample["dataset"])


def test_runs_on_every_format_keep_their_reports_and_score_the_same(released_store):
    for sample in released_store.recording.get("samples", []):
        for run in sample["runs"]:
            path = f"/v1/runs/{run['report']['id']}"
            assert_as_recorded(released_store.get_json(path), run["report"], sample["dataset"])
            summary = released_store.get_json(f"{path}/interval?resamples=100")["summary"]
            values = {name: estimate["value"] for name, estimate in summary.items()}
            assert_as_recorded(values, run["rescored_summary"], sample["dataset"])


def test_verdicts_acceptances_and_tags_are_kept(released_store):
    for run in released_store.recording.get("history", []):
        assert_as_recorded(
            released_store.get_json(f"/v1/runs/{run['id']}"), run, format_run_label(run)
        )


def test_gate_results_are_unchanged(released_store):
    for gate in released_store.recording["gates"]:
        run = gate["reply"]["run"]
        response = released_store.post_gate(run, gate["request"])
        assert_as_recorded(
            normalize_gate(response),
            normalize_gate(gate["reply"]),
            format_run_label(released_store.reports[run]),
        )


def test_a_branch_finds_the_baseline_in_the_runs_own_series(released_store):
    for gate in released_store.list_baseline_gates():
        run = gate["reply"]["run"]
        response = released_store.post_gate(run, gate["request"] | {"baseline": "main"})
        assert_as_recorded(
            normalize_gate(response),
            normalize_gate(gate["reply"]),
            format_run_label(released_store.reports[run]),
        )


def test_image_file_is_unchanged(released_store):
    image_file = released_store.recording["photo"]
    assert released_store.send_request("GET", image_file["path"]).content == bytes.fromhex(
        image_file["hex"]
    )


def test_run_pages_show_summary(released_store):
    for run, report in released_store.reports.items():
        values = [value for value in report["summary"].values() if value is not None]
        for path in (f"/runs/{run}", f"/runs/{run}/report.html"):
            page = released_store.get_page(path)
            assert run in page
            for value in values:
                assert f">{value:.3f}<" in page, f"{format_run_label(report)}: {path}"


def test_panels_show_recorded_values(released_store):
    for run in released_store.recording["runs"]:
        path, analyses = f"/runs/{run['report']['id']}/panels", run["analyses"]
        panels = {name: released_store.get_page(f"{path}/{name}") for name in PANELS}
        assert f"{analyses['operating_point']['overall']['f1']:.3f}" in panels["operating_point"]
        assert f"{analyses['calibration']['ece']:.3f}" in panels["calibration"]
        for each in analyses["slices"]["slices"]:
            assert f"{each['summary']['map']:.3f}" in panels["slices"]


def test_image_pages_show_predictions(released_store):
    for run in released_store.recording["runs"]:
        path = f"/runs/{run['report']['id']}"
        worst = run["analyses"]["images"]["rows"][0]
        name = worst["file_name"] or str(worst["image_id"])
        assert name in released_store.get_page(f"{path}/panels/images")
        page = released_store.send_request(
            "GET", f"{path}/image", params={"image": worst["image_id"]}
        ).text
        assert name in page
        for each in run["export"]:
            if each["image_id"] == worst["image_id"]:
                assert f"{each['score']:.3f}" in page, format_run_label(run["report"])


def test_image_page_links_image_file(released_store):
    run = next(
        run for run, report in released_store.reports.items() if report["dataset"] == "streets"
    )
    assert released_store.recording["photo"]["path"] in released_store.get_page(
        f"/runs/{run}/image?image=1"
    )


def test_comparison_pages_show_map_change(released_store):
    for gate in released_store.list_baseline_gates():
        response = gate["reply"]
        page = released_store.get_page(
            f"/compare?run={response['run']}&baseline={response['baseline']}"
        )
        change = response["changes"]["summary"]["map"]
        assert f"{change['baseline']:.3f}" in page
        assert f"{change['value']:.3f}" in page


def test_dataset_pages_list_newest_runs(released_store):
    home = released_store.get_page("/?limit=1000")
    newest = {report["version"]: report for report in released_store.reports.values()}
    for version, report in newest.items():
        assert f"/datasets/{report['dataset']}" in home
        page = released_store.get_page(f"/datasets/{report['dataset']}?version={version}")
        assert report["id"] in page
        assert f"{report['summary']['map']:.3f}" in page


def test_badge_shows_newest_map(released_store):
    newest = released_store.recording["lists"]["/v1/datasets/poses/runs?branch=main"]["items"][0]
    assert f"{newest['summary']['map']:.3f}" in released_store.get_page(
        "/datasets/poses/badge.svg?branch=main"
    )


@pytest.mark.parametrize("fixture", STORES_WITH_A_QUEUE, ids=format_store_id)
def test_a_worker_finishes_the_queued_job(fixture, tmp_path, request):
    """This adds a run, so it has a copy of its own."""
    with open_fixture(fixture, tmp_path, request) as released_store:
        [queued] = released_store.recording["jobs"]
        job, labels = queued["job"], queued["labels"]
        assert_as_recorded(released_store.get_json(job["status_url"]), job, "job")
        # A job this old may be deleted as soon as it is done, so wait for its run.
        path = f"/v1/datasets/{job['dataset']}/runs?branch={labels['branch']}"
        with released_store.worker:
            [run] = wait_until(lambda: released_store.get_json(path)["items"])
        export = released_store.get_json(f"/v1/runs/{run['id']}/predictions")
    expected = labels | {"version": job["version"], "summary": queued["summary"]}
    assert_as_recorded(run, expected, "run")
    reference = run_pycocotools(released_store.recording["truths"][job["version"]], export)
    assert to_coco_stats(run["summary"]) == reference.stats.tolist()
