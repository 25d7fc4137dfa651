"""The files under examples/."""

import pytest

from polymoe.config import load_config
from polymoe.tune.spec import SearchSpec
from tests.docs.manual import ROOT


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.yaml")), ids=lambda path: path.name)
def test_a_config_is_valid(path):
    config = load_config(path)
    assert config.tune is None or SearchSpec.of(config, path, 1).settings.space
