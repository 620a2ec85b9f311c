import shutil

import pytest
from playwright.sync_api import sync_playwright

NO_BACKGROUND_NETWORK_ARGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=NO_BACKGROUND_NETWORK_ARGS)


@pytest.fixture
def page_errors():
    """Collect the errors of `page`. A test must remove those that it expects."""
    errors = []
    yield errors
    assert errors == []


@pytest.fixture
def page(browser, page_errors):
    """Yield a page that fails the test on any console error or request to another host."""
    page = browser.new_page(ignore_https_errors=True)
    page.on("console", lambda message: message.type == "error" and page_errors.append(message.text))
    page.on("pageerror", page_errors.append)
    local_url_prefixes = ("http://127.0.0.1:", "https://127.0.0.1:", "data:", "blob:", "file:")
    page.on(
        "request",
        lambda request: (
            request.url.startswith(local_url_prefixes) or page_errors.append(request.url)
        ),
    )
    yield page
    page.close()
