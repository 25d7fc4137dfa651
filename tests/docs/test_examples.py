"""The files under examples/."""

import pytest

from examples.world_model import train
from polymoe.config import load_config
from polymoe.tune.spec import SearchSpec
from tests.docs.manual import ROOT


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.yaml")), ids=lambda path: path.name)
def test_a_config_is_valid(path):
    config = load_config(path)
    assert config.tune is None or SearchSpec.of(config, path, 1).settings.space


def test_the_world_model_learns_every_environment(tmp_path):
    assert max(train(steps=150, transitions=2000, report=tmp_path / "report.html")) < 0.3
    assert "Acrobot-v1" in (tmp_path / "report.html").read_text()
