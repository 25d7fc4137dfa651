"""A real browser, and a reader's view of a report in it."""

import json
import os
import shutil

from selenium.webdriver import ActionChains, Chrome, ChromeOptions, ChromeService
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import Select, WebDriverWait

FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--host-resolver-rules=MAP * ~NOTFOUND",
)


def start_browser():
    """None if it is not installed. With both paths given, selenium downloads nothing."""
    binary, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    if not (binary and driver):
        return None
    options = ChromeOptions()
    options.binary_location = binary
    for flag in (*FLAGS, *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else [])):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    return Chrome(options, ChromeService(driver))


class Page:
    def __init__(self, browser, path, width=1280, section=None):
        self.browser, self.address = browser, path.resolve().as_uri()
        browser.get("about:blank")
        self.resize(width)
        self.console()
        self.requests()
        browser.get(self.address if section is None else f"{self.address}#{section}")
        self.wait_for("return document.body.classList.contains('ready')")

    def wait_for(self, script):
        WebDriverWait(self.browser, 30, 0.02).until(
            lambda browser: browser.execute_script(script) or self.assert_no_messages()
        )

    def assert_no_messages(self):
        messages = self.console()
        assert messages == [], messages

    def resize(self, width):
        metrics = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    def console(self):
        return [entry["message"] for entry in self.browser.get_log("browser")]

    def requests(self):
        events = (json.loads(entry["message"])["message"] for entry in self.browser.get_log("performance"))
        return [e["params"]["request"]["url"] for e in events if e["method"] == "Network.requestWillBeSent"]

    def find(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def each(self, selector, expression):
        script = f"return [...document.querySelectorAll(arguments[0])].map((element) => {expression})"
        return self.browser.execute_script(script, selector)

    def texts(self, selector):
        return self.each(selector, "element.textContent.trim()")

    def rows(self, figure):
        return self.each(f"#{figure} tbody tr", "[...element.cells].map((c) => c.textContent.trim()).filter(Boolean)")

    def figures(self):
        return set(self.each("figure", "element.id"))

    def choose(self, control, label, within="choices"):
        selector = f"#{within} select[name={control}]"
        value = self.each(f"{selector} option", "element.value")[self.texts(f"{selector} option").index(label)]
        Select(self.find(selector)).select_by_value(value)

    def cell(self, figure, row, column):
        return self.find(f'#{figure} [data-cell="{row},{column}"]')

    def hover(self, element):
        """The lines of the tip."""
        self.browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", element)
        ActionChains(self.browser, duration=0).move_to_element(element).perform()
        return self.tip()

    def tip(self):
        return self.texts("#tip:not([hidden]) div")

    def top(self, selector):
        """How far below the top of the window an element begins."""
        return self.each(selector, "element.getBoundingClientRect().top")[0]

    def fits(self):
        return self.browser.execute_script("const d = document.documentElement; return d.scrollWidth <= d.clientWidth")

    def tips(self, figure, selector="[data-cell]"):
        """Points at each mark of a figure in turn. A real pointer would take a second for every few."""
        return self.each(
            f"#{figure} svg[tabindex] {selector}",
            """{
                const { x, y, width, height } = element.getBoundingClientRect();
                const place = { clientX: x + width / 2, clientY: y + height / 2, bubbles: true };
                element.dispatchEvent(new PointerEvent("pointermove", place));
                return [...document.getElementById("tip").children].map((line) => line.textContent);
            }""",
        )
