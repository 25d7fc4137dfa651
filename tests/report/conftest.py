import pytest

from polymoe.evidence.diagnosis import diagnose
from tests.report.folders import small_history


@pytest.fixture(scope="package")
def history():
    return small_history()


@pytest.fixture(scope="package")
def diagnosis(history):
    return diagnose(history)
