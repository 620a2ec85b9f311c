"""Compare the gallery, the image page and the counts that link to them with the API's values."""

import io
import json
import re
from itertools import combinations

import lxml.html
import pytest
from PIL import Image
from playwright.sync_api import expect
from pycocotools import mask as coco_mask

from api_tests.support.browsing import locate_section
from api_tests.support.paths import EXAMPLES
from api_tests.support.scenes import (
    EXPLICIT_OPTIONS,
    drop_half_of_class,
    make_power_law_ground_truth,
    simulate_model,
)
from api_tests.support.servers import on_both_stores
from evalsvc.render.pages import PANEL_TITLES

MARKUP = "<b>a, b</b> & [c]"
RARE_CLASS_ID = 22


def make_many_class_dataset():
    """Return ground truth, baseline predictions, and predictions that confuse a rare class.

    The ground truth has duplicate and markup class names, slices and crowd annotations.
    """
    ground_truth = make_power_law_ground_truth(0, images=40, classes=24, objects=700)
    for category, name in zip(
        ground_truth["categories"],
        [MARKUP, "duplicate", "duplicate", "background", "2"],
        strict=False,
    ):
        category["name"] = name
    for image in ground_truth["images"][5:]:
        image["light"] = ["day", "a=b, c"][image["id"] % 2]
    for annotation in ground_truth["annotations"][::40]:
        annotation["iscrowd"] = 1
    worse = [
        each | {"category_id": RARE_CLASS_ID + 1} if each["category_id"] == RARE_CLASS_ID else each
        for each in drop_half_of_class(simulate_model(ground_truth, 1), 1)
    ]
    worse[::15] = [each | {"category_id": 1 + index % 21} for index, each in enumerate(worse[::15])]
    return ground_truth, simulate_model(ground_truth, 0), worse


def make_jpeg(size, orientation=1):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.new("RGB", size, "gray").save(file := io.BytesIO(), "JPEG", exif=exif)
    return file.getvalue()


def fetch_html(http, path):
    return lxml.html.fromstring(http.get(path).raise_for_status().text)


def parse_count(element):
    return int(element.text_content().strip().replace(",", "") or 0)


def fetch_linked_total(http, link):
    return http.get(f"/v1{link.get('href')}&limit=1").raise_for_status().json()["total"]


def get_drawn_boxes(shapes):
    """Return the rendered bounding boxes of `shapes` as xywh in image coordinates."""
    return shapes.evaluate_all(
        "all => all.map(each => each.getBBox()).map(b => [b.x, b.y, b.width, b.height])"
    )


def assert_drawn(shapes, boxes):
    expect(shapes).to_have_count(len(boxes))
    assert get_drawn_boxes(shapes) == [pytest.approx(box, abs=0.01) for box in boxes]


@pytest.fixture
def confused_run(client, dataset):
    ground_truth, baseline, candidate = make_many_class_dataset()
    client.push(dataset, ground_truth)
    client.submit(dataset, baseline, branch="main", commit="a", **EXPLICIT_OPTIONS)
    return client.submit(dataset, candidate, branch="b", commit="b", **EXPLICIT_OPTIONS).id


@pytest.fixture
def run(client, dataset):
    return client.submit(dataset, EXAMPLES / "predictions.json", branch="main", commit="a").id


def test_every_count_equals_total_of_linked_cases(http, confused_run):
    paths = [f"/runs/{confused_run}/panels/{name}" for name in PANEL_TITLES]
    paths += [f"/runs/{confused_run}", f"/compare?run={confused_run}&baseline=main"]
    pages_with_counts = 0
    for path in paths:
        links = fetch_html(http, path).xpath("//a[@data-count]")
        pages_with_counts += bool(links)
        assert [fetch_linked_total(http, link) for link in links] == list(
            map(parse_count, links)
        ), path
    assert pages_with_counts == 7


def test_confusion_matrix_shows_rare_confusion_and_preserves_row_totals(client, http, confused_run):
    matrix = fetch_html(http, f"/runs/{confused_run}/panels/confusion")
    columns = [each.text_content() for each in matrix.xpath("//thead//th")]
    rows = {
        row[0].text_content(): list(map(parse_count, row[1:])) for row in matrix.xpath("//tbody/tr")
    }
    assert columns[-2:] == ["other classes", "background"]
    assert rows[f"class {RARE_CLASS_ID}"][columns.index(f"class {RARE_CLASS_ID + 1}")] > 0
    for each in client.run(confused_run).classes:
        if each.name.startswith("class") and each.name in rows:
            assert sum(rows[each.name]) == each.objects


def test_failed_check_links_to_lost_objects(client, http, confused_run):
    rule = {"metric": "ap_medium", "class": MARKUP, "slice": {"light": "a=b, c"}, "max_drop": 0}
    gate = client.gate(confused_run, "main", [rule])
    assert gate.verdict == "fail"
    [link] = fetch_html(http, gate.url).xpath("//section[h2='Checks']//a")
    filters = {"class_": 1, "slice": "light=a=b, c", "size": "medium", "change": "lost"}
    assert (
        fetch_linked_total(http, link)
        == client.cases(confused_run, baseline="main", **filters).total
    )
    assert fetch_linked_total(http, link) > 0


@pytest.mark.parametrize("metric", ["map", "ar_1", "miss_rate", "class_ap"])
def test_drop_from_new_false_positives_links_to_them(client, http, dataset, metric):
    ground_truth, baseline, _ = make_many_class_dataset()
    background_box = [0, 0, 2, 2]
    duplicate_name_predictions = [each for each in baseline if each["category_id"] == 3]
    false_positives = [
        each | {"bbox": background_box, "score": 1 - index / 1e6}
        for index, each in enumerate(duplicate_name_predictions)
    ]
    client.push(dataset, ground_truth)
    client.submit(dataset, baseline, branch="main", commit="a", **EXPLICIT_OPTIONS)
    run = client.submit(
        dataset, baseline + false_positives, branch="b", commit="b", **EXPLICIT_OPTIONS
    )
    gate = client.gate(run.id, "main", [{"metric": metric, "max_drop": 0}], resamples=100)
    assert gate.changes.objects_lost == 0
    link = fetch_html(http, gate.url).xpath("//section[h2='Checks']//a/@href")[0]
    cases = http.get(f"/v1{link}&limit=1000").json()["items"]
    assert [case["prediction"]["bbox"] for case in cases] == [background_box] * len(false_positives)
    assert client.cases(run.id, baseline="main", outcome="fp").total > len(false_positives)


def test_drop_from_lower_scores_links_to_all_false_positives(client, http, dataset):
    ground_truth = make_power_law_ground_truth(0, images=10, classes=2, objects=40)
    false_positives = [
        each | {"bbox": [0, 0, 2, 2], "score": 0.5} for each in ground_truth["annotations"]
    ]

    def submit_run(score, branch):
        true_positives = [each | {"score": score} for each in ground_truth["annotations"]]
        return client.submit(
            dataset,
            true_positives + false_positives,
            branch=branch,
            commit=branch,
            **EXPLICIT_OPTIONS,
        )

    client.push(dataset, ground_truth)
    submit_run(0.9, "main")
    gate = client.gate(submit_run(0.1, "b").id, "main")
    [link] = fetch_html(http, gate.url).xpath("//section[h2='Checks']//a")
    assert fetch_linked_total(http, link) == len(false_positives)


def test_drop_from_small_iou_decrease_links_to_affected_cases(client, http, dataset):
    ground_truth = make_power_law_ground_truth(0, images=10, classes=2, objects=40)

    def scale_box_widths(factor):
        return [
            each | {"bbox": [*each["bbox"][:2], each["bbox"][2] * factor, each["bbox"][3]]}
            for each in (annotation | {"score": 0.9} for annotation in ground_truth["annotations"])
        ]

    client.push(dataset, ground_truth)
    client.submit(dataset, scale_box_widths(0.91), branch="main", commit="a", **EXPLICIT_OPTIONS)
    run = client.submit(dataset, scale_box_widths(0.89), branch="b", commit="b", **EXPLICIT_OPTIONS)
    link = fetch_html(http, client.gate(run.id, "main").url).xpath(
        "//section[h2='Checks']//a/@href"
    )[0]
    first = http.get(f"/v1{link}").json()["items"][0]
    assert (first["baseline"]["overlap"], first["overlap"]) == pytest.approx((0.91, 0.89))


def test_verdict_counts_match_links_after_ground_truth_revert(client, http, dataset, run):
    ground_truth = json.loads((EXAMPLES / "gt.json").read_text())
    client.push(dataset, ground_truth | {"annotations": ground_truth["annotations"][40:]})
    worse = client.submit(dataset, EXAMPLES / "worse.json", branch="b", commit="b").id
    gate = client.gate(worse, "main")
    client.push(dataset, EXAMPLES / "gt.json")
    links = fetch_html(http, gate.url).xpath("//a[@data-count]")
    assert [fetch_linked_total(http, link) for link in links] == list(map(parse_count, links))
    assert parse_count(links[0]) > gate.changes.objects_lost


def test_class_changes_and_undefined_metrics(page, service, client, dataset):
    ground_truth = make_power_law_ground_truth(0, images=30, classes=30, objects=300)
    ground_truth["categories"].append({"id": 31, "name": "unused"})
    baseline = simulate_model(ground_truth, 0)
    candidate = [
        each | {"category_id": 31} if each["category_id"] == 28 else each for each in baseline
    ]
    client.push(dataset, ground_truth)
    client.submit(dataset, baseline, branch="main", commit="a")
    run = client.submit(dataset, candidate, branch="b", commit="b")
    page.set_viewport_size({"width": 390, "height": 700})
    page.goto(f"{service.url}/runs/{run.id}")
    expect(page.locator(".figures dd").first).to_be_in_viewport(ratio=1)
    classes = locate_section(page, "Classes")
    for _ in ("descending", "ascending"):
        classes.get_by_role("button", name="AP", exact=True).click()
        expect(classes.locator("tbody tr").last).to_contain_text("unused")
    expect(classes.locator("tbody td").nth(1)).to_have_text("0.000")
    classes.locator("tbody tr").first.evaluate("row => row.scrollIntoView({block: 'center'})")
    expect(classes.locator("tbody td").nth(1)).to_be_in_viewport(ratio=1)

    page.get_by_role("link", name="Compare with the baseline").click()
    expect(page.locator(".figures dd").first).to_contain_text(f"{run.summary.map:.3f}")
    expect(page.locator(".figures dd").first).to_be_in_viewport(ratio=1)
    changes_section = locate_section(page, "Largest changes")
    expect(changes_section.locator(".ytick")).to_have_text(["class 28"])
    page.locator("[data-figure-select]").select_option("class 2")
    page.locator(".figures a").first.click()
    page.wait_for_url("**/cases?*")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page.go_back()
    selected_figure = page.locator("[data-figure-select] option:checked").get_attribute(
        "data-figure"
    )
    expect(page.locator("label + .chart")).to_have_attribute("data-figure", selected_figure)


@on_both_stores
def test_navigation_from_count_to_image_and_back(page, service, client, dataset, run):
    location = client.cases(run, error="location", score_threshold="all")
    first, second, *_ = location.items
    client.push_photo(dataset, first.file_name, make_jpeg((640, 480)))
    page.goto(f"{service.url}/runs/{run}")
    page.locator(".error-costs tr", has_text="location").get_by_role("link").click()
    expect(page.locator("[data-total]")).to_have_text(str(location.total))
    expect(page.locator(".gallery .reason")).to_have_text([each.reason for each in location.items])
    assert_drawn(
        page.locator(".gallery .overlay-fp"), [each.prediction.bbox for each in location.items]
    )
    assert_drawn(
        page.locator(".gallery .overlay-gt"), [each.object.bbox for each in location.items]
    )

    with page.expect_response(re.compile("/photos/")) as response:
        page.locator(".gallery a").first.click()
    assert response.value.status in (200, 304)
    for case, key in ((first, "ArrowRight"), (second, "ArrowLeft"), (first, "Escape")):
        expect(page.get_by_role("heading", level=1)).to_have_text(case.file_name)
        expect(page.locator(".overlay-list [aria-current=true]")).to_contain_text(case.reason)
        assert_drawn(page.locator(".viewer .selected.overlay-fp"), [case.prediction.bbox])
        page.wait_for_load_state()  # the key bindings require image.js
        page.keyboard.press(key)
    expect(page.locator(".viewer .selected")).to_have_count(0)

    page.get_by_role("link", name="cases").click()
    expect(page.get_by_label("Error type")).to_have_value("location")
    page.wait_for_load_state()
    page.get_by_label("Error type").select_option("background")
    page.wait_for_url("**/cases?error=background&score_threshold=all")
    page.get_by_role("link", name="Next").click()
    second_page = client.cases(run, error="background", score_threshold="all", offset=30)
    expect(page.locator(".pager")).to_contain_text(f"31 to 60 of {second_page.total}")
    page.wait_for_load_state()
    assert_drawn(
        page.locator(".gallery .overlay-fp"), [each.prediction.bbox for each in second_page.items]
    )
    page.locator("[name=class]").select_option("car")
    page.wait_for_url("**/cases?error=background&class=car&score_threshold=all")
    page.go_back()
    expect(page.locator("[name=class]")).to_have_value("")
    expect(page.locator("[data-total]")).to_have_text(str(second_page.total))


@on_both_stores
def test_navigation_from_verdict_to_lost_objects(page, service, client, dataset, run):
    worse = client.submit(dataset, EXAMPLES / "worse.json", branch="b", commit="b").id
    gate = client.gate(worse, "main")
    client.accept(worse, MARKUP)
    client.tag(worse, "v1.0")
    page.goto(f"{service.url}/runs/{worse}")
    accepted_message = gate.message.replace("FAIL: ", "ACCEPTED: ")
    expect(page.locator(".alert.pass")).to_contain_text(accepted_message)
    expect(page.locator(".alert.pass")).to_contain_text(MARKUP)
    expect(page.locator(".pill")).to_have_text("v1.0")
    page.get_by_role("link", name="Compare with the baseline").click()

    first, second, *_ = gate.changes.worst_images
    page.get_by_role("link", name=first.file_name).click()
    page.get_by_role("link", name="Next").click()
    expect(page.get_by_role("heading", level=1)).to_have_text(second.file_name)
    page.wait_for_load_state()
    for panel, run_id in zip(page.locator(".run-panel").all(), (run, worse), strict=True):
        false_negatives = client.cases(
            run_id, outcome="fn", image_id=second.id, score_threshold="all"
        )
        assert_drawn(
            panel.locator(".viewer > .overlay-fn"),
            [each.object.bbox for each in false_negatives.items],
        )

    page.goto(gate.url)
    page.locator(".figures a").click()
    lost = client.cases(worse, baseline=run, change="lost").items
    expect(page.locator(".gallery .badge")).to_have_text(["Lost"] * gate.changes.objects_lost)
    baseline_boxes = [each.baseline.prediction.bbox for each in lost]
    assert_drawn(page.locator(".gallery .overlay-baseline"), baseline_boxes)


def test_threshold_zoom_selection_and_labels(page, service, client, confused_run):
    def format_expected_counts(**options):
        rows = client.analyse(confused_run, "images", **options).rows
        [row] = [each for each in rows if each.image_id == 7]
        return f"TP: {row.tp} · FP: {row.fp} · FN: {row.fn}"

    page.goto(f"{service.url}/runs/{confused_run}/image?image=7")
    expect(page.locator("[data-outcome-counts]")).to_have_text(format_expected_counts())
    for threshold in (0.8, 0):
        page.get_by_label("Score threshold").fill(str(threshold))
        expect(page.locator("[data-outcome-counts]")).to_have_text(
            format_expected_counts(score_threshold=threshold)
        )
    labels = [each.bounding_box() for each in page.locator(".labels rect").all()]
    assert len(labels) > 10
    for a, b in combinations(labels, 2):
        intersection = [
            min(a[start] + a[length], b[start] + b[length]) - max(a[start], b[start])
            for start, length in (("x", "width"), ("y", "height"))
        ]
        assert min(intersection) < 0.1

    [true_positive] = client.cases(
        confused_run, outcome="tp", image_id=7, sort="smallest", limit=1
    ).items
    shape = page.locator(f"[data-key=prediction-{true_positive.prediction.row}]")
    list_item = page.locator(f"[data-overlay-key=prediction-{true_positive.prediction.row}]")
    for _ in range(4):  # other overlays may cover it
        if list_item.get_attribute("aria-current") != "true":
            shape.click(force=True)
    expect(page.locator(".overlay-list [aria-current=true]")).to_contain_text(true_positive.reason)
    expect(page.locator(".labels text")).to_have_text(
        [f"{true_positive.class_} {true_positive.prediction.score:.3f}"]
    )
    width = shape.bounding_box()["width"]
    page.get_by_role("button", name="Zoom in").click()
    page.keyboard.press("+")
    assert shape.bounding_box()["width"] > 2 * width
    expect(shape).to_be_in_viewport()
    page.keyboard.press("0")
    assert shape.bounding_box()["width"] == pytest.approx(width)


def make_single_object_dataset(**shape):
    record = {"image_id": 1, "category_id": 1, **shape}
    ground_truth = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 200, "height": 100}],
        "categories": [{"id": 1, "name": "thing"}],
        "annotations": [{"id": 1, "bbox": [20, 10, 80, 80], "area": 3200} | record],
    }
    return ground_truth, [record | {"score": 0.9}]


DIAMOND = [60, 10, 100, 50, 60, 90, 20, 50]
[DIAMOND_MASK] = coco_mask.frPyObjects([DIAMOND], 100, 200)
DIAMOND_MASK["counts"] = DIAMOND_MASK["counts"].decode()
LEFT_ARM = [0, 0, 0] * 5 + [20, 10, 2, 0, 0, 0, 100, 90, 2] + [0, 0, 0] * 9


@pytest.mark.parametrize(
    ("iou_type", "shape", "expected_text"),
    [
        ("segm", {"segmentation": DIAMOND_MASK}, "masks. A true positive requires IoU ≥ 0.5"),
        ("obb", {"segmentation": [DIAMOND]}, "oriented boxes. A true positive requires IoU ≥ 0.5"),
        ("keypoints", {"keypoints": LEFT_ARM}, "keypoints. A true positive requires OKS ≥ 0.5"),
    ],
)
def test_overlay_geometry_matches_iou_type(
    page, service, client, dataset, iou_type, shape, expected_text
):
    ground_truth, predictions = make_single_object_dataset(**shape)
    client.push(dataset, ground_truth)
    run = client.submit(dataset, predictions, iou_type=iou_type).id
    contains_point_script = """(path, [x, y]) => ["isPointInFill", "isPointInStroke"].some(
        (test) => path[test](new DOMPoint(x, y)))"""
    for path in ("cases", "image?image=1"):
        page.goto(f"{service.url}/runs/{run}/{path}")
        expect(page.get_by_text(expected_text)).to_be_visible()
        for overlay_type in ("tp", "gt"):
            outline = page.locator(f".image-canvas > .overlay-{overlay_type} path")
            assert outline.evaluate(contains_point_script, [60, 50])
            assert not outline.evaluate(
                contains_point_script, [95, 15]
            )  # inside the bounding box, outside the shape


@pytest.mark.parametrize("is_normalised", [False, True])
def test_image_file_keeps_aspect_ratio_without_image_sizes(
    page, service, client, dataset, is_normalised
):
    ground_truth, predictions = make_single_object_dataset(
        bbox=[0.1, 0.2, 0.3, 0.4] if is_normalised else [30, 20, 90, 40]
    )
    ground_truth["images"] = [{"id": 1, "file_name": "a.jpg"}]
    box_format = "xywh_normalized" if is_normalised else "xywh"
    client.push(dataset, ground_truth, gt_box_format=box_format)
    client.push_photo(
        dataset, "a.jpg", make_jpeg((100, 300), orientation=6)
    )  # 300x100 after the EXIF rotation
    run = client.submit(dataset, predictions, box_format=box_format).id
    for path in ("cases", "image?image=1"):
        page.goto(f"{service.url}/runs/{run}/{path}")
        assert_drawn(page.locator(".image-canvas image"), [[0, 0, 300, 100]])
        assert_drawn(page.locator(".image-canvas > .overlay-tp"), [[30, 20, 90, 40]])
