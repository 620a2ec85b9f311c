"""The main user flows in Debian's Firefox, which Selenium supports and Playwright does not."""

import json

import pytest
from selenium import webdriver
from selenium.common import StaleElementReferenceException
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

import evalsvc
from api_tests.support.browsing import format_summary_values
from api_tests.support.histories import BAD, GOOD, MID
from api_tests.support.paths import CASES, EXAMPLES, ROOT
from api_tests.support.servers import find_program

pytestmark = pytest.mark.slow

XYXY_FILES = CASES / "xyxy-as-xywh/gt.json", CASES / "xyxy-as-xywh/predictions.json"
VOC = ROOT / "api_tests/user_files/yolo-predictions-own-classes-txt"


class FirefoxSession:
    def __init__(self, driver):
        self.driver = driver
        self._wait = WebDriverWait(driver, 30, 0.05, [StaleElementReferenceException])

    def wait_until(self, condition):
        return self._wait.until(lambda _: condition())

    def wait_for_scripts(self):
        self.wait_until(
            lambda: self.driver.execute_script("return document.readyState") == "complete"
        )

    def find_element(self, selector):
        return self.wait_until(lambda: self.driver.find_element(By.CSS_SELECTOR, selector))

    def get_texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.driver.execute_script(script, selector)

    def expect_summary(self, report):
        self.wait_until(lambda: self.get_texts(".figures dd") == format_summary_values(report))

    def expect_boxes(self, selector, boxes):
        script = """return [...document.querySelectorAll(arguments[0])]
            .map(each => each.getBBox()).map(box => [box.x, box.y, box.width, box.height])"""
        expected = [pytest.approx(box, abs=0.01) for box in boxes]
        self.wait_until(lambda: self.driver.execute_script(script, selector) == expected)

    def get_first_chart_values(self):
        chart = self.find_element(".js-plotly-plot")
        return self.driver.execute_script("return arguments[0].data.map(t => t.y)", chart)

    def submit_files(self, **paths):
        for field, path in paths.items():
            self.find_element(f"[id='{field}']").send_keys(str(path))
        self.find_element("#upload .primary").click()


@pytest.fixture(scope="module")
def firefox():
    options = webdriver.FirefoxOptions()
    options.binary_location = find_program("firefox-esr")
    options.add_argument("--headless")
    options.set_preference("network.dns.disabled", True)  # prevents connections to other hosts
    options.set_preference("network.proxy.type", 0)
    options.set_preference("dom.ipc.processPrelaunch.enabled", False)
    service = webdriver.FirefoxService(find_program("geckodriver"))
    with webdriver.Firefox(options, service) as driver:
        yield FirefoxSession(driver)


def test_upload_form(firefox, service):
    firefox.driver.get(service.url)
    firefox.submit_files(ground_truth=XYXY_FILES[0], predictions=XYXY_FILES[1])
    firefox.find_element("[data-fix]").click()
    firefox.expect_summary(evalsvc.evaluate(*XYXY_FILES, box_format="xyxy"))
    assert firefox.get_texts("[data-clear-option]") == ["box_format=xyxy"]

    firefox.find_element("[data-example]").click()
    report = evalsvc.evaluate(EXAMPLES / "gt.json", GOOD, curves="all")
    firefox.expect_summary(report)
    curves = report.curves.mean_precision
    assert firefox.get_first_chart_values() == [pytest.approx(curve, abs=1e-3) for curve in curves]

    def join_file_paths(directory):
        return "\n".join(map(str, directory.iterdir()))

    firefox.submit_files(
        ground_truth=join_file_paths(VOC / "gt"), predictions=join_file_paths(VOC / "predictions")
    )
    firefox.expect_summary(evalsvc.evaluate(VOC / "gt", VOC / "predictions"))


@pytest.mark.parametrize("rewritten", [BAD, GOOD], ids=["shorter", "longer"])
def test_modified_file_is_not_uploaded_partially(firefox, service, tmp_path, rewritten):
    path = tmp_path / "model.json"
    path.write_text(json.dumps(MID))
    firefox.driver.get(service.url)
    firefox.submit_files(ground_truth=EXAMPLES / "gt.json", predictions=path)
    firefox.expect_summary(evalsvc.evaluate(EXAMPLES / "gt.json", MID))
    path.write_text(json.dumps(rewritten))
    firefox.submit_files()
    assert "model.json has been changed" in firefox.find_element("[role=alert]").text


def test_navigation_from_dataset_to_run_and_comparison(firefox, service, client, dataset, history):
    old = history.submit_run(GOOD, "main", "a")
    new = history.submit_run(BAD, "pr:1", "b")
    firefox.driver.get(f"{service.url}/datasets/{dataset}")
    assert firefox.get_first_chart_values() == [[old.summary.map], [new.summary.map]]
    point = firefox.find_element(".scatterlayer .point")
    webdriver.ActionChains(firefox.driver).move_to_element(point).pause(0.2).click().perform()
    firefox.wait_until(lambda: "/runs/" in firefox.driver.current_url)
    firefox.expect_summary(client.run(firefox.driver.current_url.rpartition("/")[2]))
    firefox.driver.back()

    firefox.find_element(f"[name=baseline][value='{old.id}']").click()
    Select(firefox.find_element("[name=branch]")).select_by_value("pr:1")
    firefox.wait_until(lambda: firefox.get_texts("#runs tbody a") == [new.id[:8]])
    firefox.driver.back()
    firefox.wait_until(lambda: firefox.find_element("[name=branch]").get_property("value") == "")
    assert firefox.find_element(f"[name=baseline][value='{old.id}']").is_selected()
    firefox.find_element(f"[name=run][value='{new.id}']").click()
    firefox.find_element("#run-selection .primary").click()

    lost_count = str(client.gate(new.id, old.id).changes.objects_lost)
    firefox.wait_until(lambda: lost_count in firefox.get_texts(".figures a"))
    firefox.find_element(".figures a").click()
    firefox.wait_until(lambda: firefox.get_texts("[data-total]") == [lost_count])


def test_navigation_from_run_to_gallery_and_images(firefox, service, client, history):
    run = history.submit_run(GOOD, "main", "a").id
    cases = client.cases(run, error="location", score_threshold="all").items
    firefox.driver.get(f"{service.url}/runs/{run}")
    firefox.find_element(".error-costs a[href*='error=location']").click()
    firefox.expect_boxes(".gallery .overlay-fp", [case.prediction.bbox for case in cases])

    firefox.find_element(".gallery a").click()
    for case in cases[:2]:
        firefox.wait_until(lambda case=case: firefox.get_texts("h1") == [case.file_name])
        firefox.expect_boxes(".viewer .selected.overlay-fp", [case.prediction.bbox])
        firefox.wait_for_scripts()
        firefox.find_element("body").send_keys(Keys.ARROW_RIGHT)
