import pytest

import tests.helpers.processes  # noqa: F401  (it tells the fork server what to import)
from polymoe.config import dump_yaml
from polymoe.tune import local
from tests.run.jobs import steady_project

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
