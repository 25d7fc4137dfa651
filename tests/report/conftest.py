import os

import pytest

from polymoe.evidence.diagnosis import diagnose
from tests.report.browser import Page, start_browser
from tests.report.folders import small_history


@pytest.fixture(scope="package")
def browser():
    driver = start_browser()
    if driver is None:
        give_up = pytest.fail if os.environ.get("POLYMOE_REQUIRE_BROWSER") else pytest.skip
        give_up("chromium and chromedriver are not both on PATH")
    yield driver
    driver.quit()


@pytest.fixture
def show(browser):
    """Opens a report. Whatever the test then does, the console must stay empty and only the file be requested."""
    pages = []

    def open_page(path, **options):
        pages.append(Page(browser, path, **options))
        return pages[-1]

    yield open_page
    for page in pages:
        page.assert_no_messages()
        assert page.requests() == [page.address]


@pytest.fixture(scope="package")
def history():
    return small_history()


@pytest.fixture(scope="package")
def diagnosis(history):
    return diagnose(history)
