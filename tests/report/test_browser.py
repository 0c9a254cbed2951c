"""The report page in headless Chromium."""

import json
import os
import shutil

import pytest
from helpers.report import HTML_INJECTION, UNSAFE_NAMES, write_random_submission

from casebench.report.boards import Board, Standing
from casebench.report.page import Section, write_report
from casebench.report.page.markup import render_template
from casebench.report.scorecards import scorecards

webdriver = pytest.importorskip("selenium.webdriver")
CHROMIUM_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)
LEADERBOARD_SELECTOR = "#part-1 table.sortable"


@pytest.fixture(scope="module")
def browser():
    chromium_path = shutil.which("chromium")
    driver_path = shutil.which("chromedriver")
    if not (chromium_path and driver_path):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium_path
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    for flag in CHROMIUM_FLAGS.split():
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("SE_AVOID_STATS", "true")
        monkeypatch.setenv("SE_OFFLINE", "true")
        with webdriver.Chrome(options, webdriver.ChromeService(driver_path)) as driver:
            yield driver


@pytest.fixture(scope="module")
def page_url(dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("page")
    submissions = [
        write_random_submission(directory / f"{seed}.npz", dataset, identity_weight=seed / 2, seed=seed)
        for seed in range(4)
    ]
    standings = [
        Standing(name, [scorecard, scorecard], {name: name})
        for name, scorecard in zip(UNSAFE_NAMES, scorecards(submissions, dataset), strict=True)
    ]
    board = Board(HTML_INJECTION, dataset, standings, (1, "Div-Market", "clothes_changing"), UNSAFE_NAMES)
    html = render_template("board.html", leaderboard=None, paper=None, notes=UNSAFE_NAMES)
    path = directory / "a.html"
    write_report(path, [board], [Section(HTML_INJECTION, html)], title=HTML_INJECTION, photos=True)
    return path.as_uri()


def find_header_cell(browser, column_name):
    table = browser.find_element("css selector", LEADERBOARD_SELECTOR)
    cells = table.find_elements("css selector", "thead th")
    return next(cell for cell in cells if cell.get_property("textContent") == column_name)


def read_column(browser, column_name):
    index = find_header_cell(browser, column_name).get_property("cellIndex")
    table = browser.find_element("css selector", LEADERBOARD_SELECTOR)
    cells = table.find_elements("css selector", f"tbody tr > :nth-child({index + 1})")
    return [cell.get_property("textContent") for cell in cells]


def click_header(browser, column_name):
    find_header_cell(browser, column_name).find_element("tag name", "button").click()


def test_page_makes_no_request_and_escapes_names(browser, page_url):
    browser.get("about:blank")
    browser.get_log("performance")
    browser.get(page_url)
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    requests = [
        event["params"]["request"] for event in events if event["method"] == "Network.requestWillBeSent"
    ]
    assert {request["url"] for request in requests if not request["url"].startswith("data:")} == {page_url}
    assert not browser.get_log("browser")
    assert browser.title == HTML_INJECTION
    assert sorted(read_column(browser, "method")) == sorted(UNSAFE_NAMES)
    assert len(browser.find_elements("css selector", "script")) == 1
    assert not browser.find_elements("css selector", "[onerror], figcaption b")
    image_widths = browser.execute_script("return [...document.images].map(image => image.naturalWidth)")
    assert len(image_widths) > 200
    assert min(image_widths) > 0


def test_header_click_sorts_with_missing_values_last(browser, page_url):
    browser.get(page_url)
    for is_descending in (True, False):
        click_header(browser, "rank-5")
        values = list(map(float, read_column(browser, "rank-5")))
        assert len(set(values)) > 1
        assert values == sorted(values, reverse=is_descending)
    for _ in range(2):
        click_header(browser, "p vs leader")
        assert read_column(browser, "p vs leader")[-1] == "-"


def test_tables_render_without_javascript(browser, page_url):
    browser.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": True})
    try:
        browser.get(page_url)
    finally:
        browser.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": False})
    assert not browser.find_elements("tag name", "button")
    scores = [float(text.split()[0]) for text in read_column(browser, "mAP")]
    assert len(scores) == 4
    assert scores == sorted(scores, reverse=True)
    assert str(scores[0]) in browser.find_element("css selector", LEADERBOARD_SELECTOR).text


@pytest.mark.parametrize("width", [360, 1400])
def test_page_fits_viewport_with_map_visible(browser, page_url, width):
    viewport = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", viewport)
    browser.get(page_url)
    browser.execute_script("for (const element of document.querySelectorAll('details')) element.open = true")
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    box = find_header_cell(browser, "mAP").rect
    assert box["x"] + box["width"] < width
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
