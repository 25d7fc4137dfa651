import sys
from contextlib import contextmanager

import pytest

import tests.helpers.ranks  # noqa: F401  (it tells the fork server what to import)
from polymoe.config import dump_yaml, load_config
from polymoe.tune import local
from polymoe.tune.space import Plan
from polymoe.tune.study import open_study
from tests.run.jobs import steady_project

# The config's own rate is the upper end, so the first trial is hard to beat.
RATES = "tune.space={train.lr: {low: 1e-6, high: 1e-2, log: true}}"
# No estimate foresees what a user's own code allocates, and no machine has the addresses for this.
GREEDY_SOURCE = """
import polymoe, torch

class Greedy(polymoe.BalanceMethod):
    def weights(self, situation):
        return torch.empty(2**50)
"""


@pytest.fixture
def project(tmp_path):
    project = steady_project(tmp_path)
    settings = {"cache": "cache", "tune": {"trials": 2}}
    project.config.write_text(project.config.read_text() + dump_yaml(settings))
    return project


@pytest.fixture
def greedy(project):
    """A `balance.method` that runs out of memory in the first step."""
    (path := project.folder / "greedy.py").write_text(GREEDY_SOURCE)
    return f"{path}:Greedy"


@pytest.fixture(autouse=True)
def _shared_fork_server(monkeypatch):
    monkeypatch.setattr(local, "start_importing", lambda: None)


def plan_of(project, *overrides, ranks=1):
    return Plan.of(load_config(project.config, overrides), project.config, ranks)


@contextmanager
def study_of(project, *overrides):
    with open_study(plan_of(project, *overrides)) as study:
        yield study


def trials_of(project, *overrides):
    with study_of(project, *overrides) as study:
        return study.trials()


def polymoe_command(*arguments):
    return [sys.executable, "-m", "polymoe", *map(str, arguments)]
