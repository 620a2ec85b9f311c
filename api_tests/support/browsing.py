"""Playwright helpers that locate page elements and simulate user input."""

from playwright.sync_api import expect

expect.set_options(timeout=30_000)


def locate_section(page, heading):
    return page.locator("section", has=page.get_by_role("heading", name=heading))


def locate_chart(page, heading):
    chart = locate_section(page, heading).locator(".chart.js-plotly-plot")
    expect(chart).to_be_visible()
    return chart


def format_summary_values(report):
    return ["-" if value is None else f"{value:.3f}" for value in report.summary.values()]


def expect_summary(page, report):
    expect(page.locator(".figures dd")).to_have_text(format_summary_values(report))


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()
    page.wait_for_load_state()  # a page is displayed before its scripts have run


def drop_files(target, *paths):
    """Drop `paths` on `target` through CDP, since a scripted event cannot contain a directory."""
    target.scroll_into_view_if_needed()
    box = target.bounding_box()
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    event = {"x": box["x"] + 5, "y": box["y"] + 5, "data": data}
    session = target.page.context.new_cdp_session(target.page)
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", event | {"type": kind})
