import pytest
from playwright.sync_api import expect

from api_tests.support.browsing import locate_chart, locate_section
from api_tests.support.histories import BAD, GOOD, GROUND_TRUTH, MID
from api_tests.support.scenes import drop_half_of_class
from api_tests.support.servers import on_both_stores

LONG_BRANCH = "feature/<b>" + "long-" * 80


def get_chart_traces(page):
    data = locate_chart(page, "mAP over time").evaluate("chart => chart.data")
    return {trace["name"]: trace["y"] for trace in data}


def expect_runs(page, runs, metric="map"):
    rows = page.locator("#runs tbody tr")
    expect(rows.get_by_role("link")).to_have_text([run.id[:8] for run in runs])
    expect(rows.locator(".primary-metric")).to_have_text(
        [f"{run.summary[metric]:.3f}" for run in runs]
    )
    page.wait_for_load_state()  # the filters require dataset.js


@on_both_stores
def test_filters_ranking_and_versions(page, service, client, dataset, history):
    old = history.submit_run(GOOD, "main", "0")
    client.push(dataset, GROUND_TRUTH | {"annotations": GROUND_TRUTH["annotations"][1:]})
    first = history.submit_run(GOOD, "main", "a", metadata={"latency_ms": 12.5})
    history.submit_run(GOOD, "main", "a", model="other")
    failed = history.submit_and_gate(BAD, "pr:1", "b", "a").run
    accepted = history.submit_and_gate(MID, "pr:1", "c", "a", metadata={"note": "<i>"}).run
    client.accept(accepted, "It is <i>faster")
    client.tag(first.id, "v1.0")
    series_runs = list(client.runs(dataset, series=first.series, version=first.version))

    page.goto(f"{service.url}/datasets/{dataset}?utm_source=mail")
    expect_runs(page, series_runs)
    expect(page.locator(f"[data-run='{first.id}']")).to_contain_text("v1.0")
    expect(page.locator(f"[data-run='{first.id}']")).to_contain_text("12.5")
    expect(page.locator(f"[data-run='{failed}'] .pill")).to_have_text("fail")
    expect(page.locator(f"[data-run='{accepted}']")).to_contain_text("accepted It is <i>faster")

    page.get_by_label("Sort by").select_option("ar_100")
    expect_runs(page, list(client.runs(dataset, series=first.series, sort="ar_100")), "ar_100")
    page.get_by_label("Branch").select_option("pr:1")
    branch_runs = list(client.runs(dataset, branch="pr:1", sort="ar_100"))
    expect_runs(page, branch_runs, "ar_100")
    chronological_maps = [client.run(each).summary.map for each in (failed, accepted)]
    assert get_chart_traces(page) == {"main": [first.summary.map], "pr:1": chronological_maps}
    page.go_back()
    expect(page.get_by_label("Branch")).to_have_value("")
    expect(page.locator("#runs tbody tr")).to_have_count(3)

    page.get_by_label("Series").select_option(label="other, COCO boxes")
    expect_runs(page, list(client.runs(dataset, model="other")))
    versions = locate_section(page, "Versions")
    expect(versions.locator("td:nth-child(2)")).to_have_text(["4", "1"])
    versions.get_by_role("link", name=old.version[:8]).click()
    expect_runs(page, [old])

    chart = locate_chart(page, "mAP over time")
    low, high = chart.evaluate("chart => chart.layout.yaxis.range")
    assert old.summary.map - 0.1 < low < old.summary.map < high < old.summary.map + 0.1
    chart.locator(".scatterlayer .point").click(force=True)
    expect(page).to_have_url(f"{service.url}/runs/{old.id}")


def test_pagination_with_many_runs_and_branches(page, service, client, dataset, history):
    baseline = history.submit_run(GOOD, "main", "a")
    for index in range(51):
        history.submit_run(
            drop_half_of_class(GOOD, 1, seed=index), f"{LONG_BRANCH}{index % 9}", f"c{index}"
        )
    runs = list(client.runs(dataset))
    candidate = runs[4]

    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(f"{service.url}/datasets/{dataset}")
    traces = get_chart_traces(page)
    assert next(iter(traces.items())) == ("main", [baseline.summary.map])
    values = sorted(value for trace in traces.values() for value in trace)
    assert values == sorted(run.summary.map for run in runs)
    assert page.locator(".nsewdrag").bounding_box()["width"] > 240
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    mean_ap = page.locator("td.primary-metric").first.bounding_box()
    assert mean_ap["x"] + mean_ap["width"] < 370

    page.get_by_label(f"Candidate: {candidate.id}").check()
    page.get_by_role("link", name="Next").click()
    expect_runs(page, runs[50:])
    page.get_by_label(f"Baseline: {baseline.id}").check()
    page.get_by_role("button", name="Compare").click()
    expect(page).to_have_url(f"{service.url}/compare?baseline={baseline.id}&run={candidate.id}")
    expected_text = f"{baseline.summary.map:.3f} → {candidate.summary.map:.3f}"
    expect(page.locator(".figures dd").first).to_have_text(expected_text)
    page.go_back()
    expect(page.get_by_label(f"Candidate: {candidate.id}")).to_be_checked()
    expect(page.get_by_label(f"Baseline: {baseline.id}")).to_be_checked()


@pytest.mark.parametrize(
    "query", ["page=9", "branch=none", "run=gone&baseline=gone", "sort=ar_1&branch=none"]
)
def test_stale_urls_still_render(http, dataset, history, query):
    assert "no runs yet" in http.get(f"/datasets/{dataset}?{query}").text
    history.submit_run(GOOD, "main", "a")
    assert http.get(f"/datasets/{dataset}?{query}").status_code == 200


def test_runs_of_different_models_and_versions_can_be_compared(http, client, dataset, history):
    old = history.submit_run(GOOD, "main", "a", model="one")
    client.push(dataset, GROUND_TRUTH | {"annotations": GROUND_TRUTH["annotations"][1:]})
    new = history.submit_run(BAD, "main", "b", model="two")
    selected_runs = {"baseline": old.id, "run": new.id}
    assert (
        http.get(f"/datasets/{dataset}", params=selected_runs).text.count("required checked") == 2
    )
    assert "FAIL: " in http.get("/compare", params=selected_runs).text
