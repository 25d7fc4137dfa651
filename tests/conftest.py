import gc
import os
import sys
from importlib import import_module

import pytest
from hypothesis import settings

from polymoe import cli

# Test workers share the cores, and idle OpenMP threads spin. Tests of threading ask for their own count.
os.environ["OMP_NUM_THREADS"] = "1"
# Here and not in a hook, which would come after the imports of other conftest files.
import_module("tests.kernels.interpreter").interpret_without_a_gpu()

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_collection_finish():
    # Every full collection would otherwise walk all that was imported, for about half a second.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(autouse=True)
def _seeded():
    import torch

    torch.manual_seed(0)


@pytest.fixture
def project(tmp_path):
    from tests.helpers.projects import Project

    return Project(tmp_path)


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command in this process, and returns its exit status, standard output and standard error."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["polymoe", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        return ending.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def browser():
    from tests.helpers.browser import start_browser

    driver = start_browser()
    if driver is None:
        give_up = pytest.fail if os.environ.get("POLYMOE_REQUIRE_BROWSER") else pytest.skip
        give_up("chromium and chromedriver are not both on PATH")
    yield driver
    driver.quit()


@pytest.fixture
def show(browser):
    """Opens a report. Whatever the test then does, the console must stay empty and only the file be requested."""
    from tests.helpers.browser import Page

    pages = []

    def open_page(path, **options):
        pages.append(Page(browser, path, **options))
        return pages[-1]

    yield open_page
    for page in pages:
        page.assert_no_messages()
        assert page.requests() == [page.address]
