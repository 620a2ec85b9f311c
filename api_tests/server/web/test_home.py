import json
import shutil

import pytest
from playwright.sync_api import expect

import evalsvc
from api_tests.support.browsing import drop_files, expect_summary
from api_tests.support.paths import CASES, EXAMPLES, ROOT
from api_tests.support.scenes import drop_half_of_class, load_example, make_triangle_mask_example
from api_tests.support.service import wait_until

GROUND_TRUTH, PREDICTIONS = load_example()
EXAMPLE_FILES = EXAMPLES / "gt.json", EXAMPLES / "predictions.json"
XYXY_FILES = CASES / "xyxy-as-xywh/gt.json", CASES / "xyxy-as-xywh/predictions.json"
YOLO = ROOT / "api_tests/user_files/yolo-segment-labels"


@pytest.fixture
def home_page(page, service):
    page.goto(f"{service.url}/?utm_source=mail")
    return page


def get_drop_zone(page, role):
    return page.locator(f"[data-role={role}]")


def click_button(page, name):
    page.get_by_role("button", name=name).click()


def select_files(page, ground_truth, predictions):
    page.get_by_label("Ground truth").set_input_files(ground_truth)
    page.get_by_label("Predictions").set_input_files(predictions)


def write_json(path, document):
    path.write_text(json.dumps(document))
    return path


def test_fix_can_be_applied_and_removed_and_resets_with_new_files(home_page):
    def apply_fix():
        click_button(home_page, "Apply box_format=xyxy")
        expect_summary(home_page, evalsvc.evaluate(*XYXY_FILES, box_format="xyxy"))

    select_files(home_page, *XYXY_FILES)
    click_button(home_page, "Evaluate")
    apply_fix()
    click_button(home_page, "Remove box_format=xyxy")
    expect(home_page.get_by_role("alert")).to_contain_text("With box_format=xyxy")
    apply_fix()
    click_button(home_page, "Try the example")
    expect_summary(home_page, evalsvc.evaluate(*EXAMPLE_FILES))

    select_files(home_page, *XYXY_FILES)
    click_button(home_page, "Evaluate")
    apply_fix()
    select_files(home_page, *EXAMPLE_FILES)
    expect(home_page.locator("#result")).to_be_empty()
    expect(home_page.locator("[data-clear-option]")).to_have_count(0)


def test_scoring_options(home_page):
    home_page.get_by_label("Protocol").select_option("voc")
    home_page.get_by_text("More options").click()
    home_page.get_by_label("iou_thresholds").fill("0.3, 0.6")
    home_page.get_by_label("class_agnostic", exact=False).first.select_option("true")
    select_files(home_page, *EXAMPLE_FILES)
    click_button(home_page, "Evaluate")
    options = {"iou_thresholds": [0.3, 0.6], "class_agnostic": True}
    expect_summary(home_page, evalsvc.evaluate(*EXAMPLE_FILES, protocol="voc", **options))
    expect(home_page.locator("[data-clear-option]")).to_have_count(3)
    click_button(home_page, "Remove protocol=voc")
    expect_summary(home_page, evalsvc.evaluate(*EXAMPLE_FILES, **options))


def test_image_sizes_option(home_page, tmp_path):
    images = GROUND_TRUTH["images"]
    rows = [f"{each['file_name']},{each['width']},{each['height']}" for each in images]
    (tmp_path / "sizes.csv").write_text("\n".join(["file_name,width,height", *rows]))
    images_without_sizes = [{"id": each["id"], "file_name": each["file_name"]} for each in images]
    select_files(
        home_page,
        write_json(tmp_path / "gt.json", GROUND_TRUTH | {"images": images_without_sizes}),
        EXAMPLE_FILES[1],
    )
    home_page.get_by_text("More options").click()
    home_page.locator("[name=frame]").fill("resize:650x490")
    home_page.locator("[name=image_sizes]").set_input_files(tmp_path / "sizes.csv")
    click_button(home_page, "Evaluate")
    expect_summary(home_page, evalsvc.evaluate(*EXAMPLE_FILES, frame="resize:650x490"))
    click_button(home_page, "Remove image_sizes=sizes.csv")
    expect(home_page.get_by_role("alert")).to_contain_text("size")


def test_masks_evaluated_as_boxes_offer_segm_fix(home_page, tmp_path):
    ground_truth, masks = make_triangle_mask_example()
    select_files(
        home_page,
        write_json(tmp_path / "gt.json", ground_truth),
        write_json(tmp_path / "masks.json", masks),
    )
    click_button(home_page, "Evaluate")
    expect(home_page.locator(".figures dt").first).to_have_text("Box mAP")
    click_button(home_page, "Apply iou_type=segm")
    expect_summary(home_page, evalsvc.evaluate(ground_truth, masks, iou_type="segm"))
    expect(home_page.locator(".figures dt").first).to_have_text("Mask mAP")
    expect(home_page.locator("#result-title")).to_have_text("masks.json against gt.json")
    expect(home_page.locator(".report-context dd")).to_have_text(
        ["COCO masks", "60 images, 207 objects"]
    )


def test_superseded_request_is_aborted(home_page):
    pending_routes = []
    home_page.route("**/report", lambda route: pending_routes.append(route), times=1)
    select_files(home_page, *XYXY_FILES)
    click_button(home_page, "Evaluate")
    wait_until(
        lambda: home_page.wait_for_timeout(1) or pending_routes
    )  # Playwright routes only during its calls
    with home_page.expect_event("requestfailed"):
        click_button(home_page, "Try the example")
    expect_summary(home_page, evalsvc.evaluate(*EXAMPLE_FILES))
    assert len(pending_routes) == 1


def test_file_modified_after_selection(home_page, tmp_path):
    path = write_json(tmp_path / "model.json", PREDICTIONS)
    select_files(home_page, EXAMPLE_FILES[0], path)
    click_button(home_page, "Evaluate")
    expect_summary(home_page, evalsvc.evaluate(*EXAMPLE_FILES))
    write_json(path, drop_half_of_class(PREDICTIONS, 1))
    click_button(home_page, "Evaluate")
    expect(home_page.get_by_role("alert")).to_contain_text("model.json has been changed")

    drop_files(get_drop_zone(home_page, "predictions"), path)
    for label in (2, 3):
        write_json(path, drop_half_of_class(PREDICTIONS, label))
        click_button(home_page, "Evaluate")
        expect_summary(home_page, evalsvc.evaluate(EXAMPLE_FILES[0], path))


def test_directories_can_be_dropped_or_selected(home_page, tmp_path):
    directory = tmp_path / "gt"
    shutil.copytree(YOLO / "gt", directory / ("größe-" * 20))
    (directory / ".env").write_text("must not be uploaded")
    expected = evalsvc.evaluate(YOLO / "gt", YOLO / "predictions")
    home_page.evaluate("""() => {
        const send = fetch;
        window.fetch = (url, request) => send(url, window.sent = request);
    }""")

    def evaluate_and_check_upload():
        click_button(home_page, "Evaluate")
        expect_summary(home_page, expected)
        assert "must not be uploaded" not in home_page.evaluate(
            "sent.body.get('ground_truth').text()"
        )

    drop_files(get_drop_zone(home_page, "ground_truth"), directory)
    drop_files(get_drop_zone(home_page, "predictions"), YOLO / "predictions")
    evaluate_and_check_upload()
    home_page.locator("#ground_truth-directory").set_input_files(directory)
    drop_files(get_drop_zone(home_page, "predictions"), *(YOLO / "predictions").iterdir())
    expect(get_drop_zone(home_page, "predictions")).to_contain_text("6 files")
    evaluate_and_check_upload()


@pytest.mark.parametrize("order", [1, -1])
def test_roles_are_inferred_for_two_dropped_files(home_page, tmp_path, order):
    files = [
        write_json(tmp_path / "a.json", GROUND_TRUTH),
        write_json(tmp_path / "labels.json", PREDICTIONS),
    ]
    drop_files(home_page.locator("h1"), *files[::order])
    expect(home_page.locator(".drop-zone output")).to_have_text(["a.json", "labels.json"])
    click_button(home_page, "Evaluate")
    expect_summary(home_page, evalsvc.evaluate(*EXAMPLE_FILES))
    click_button(home_page, "Swap inputs")
    expect(home_page.locator(".drop-zone output")).to_have_text(["labels.json", "a.json"])
