"""Against the real W&B, in its offline mode."""

import pytest

from tests.helpers.projects import At

wandb = pytest.importorskip("wandb")
pytestmark = pytest.mark.slow


@pytest.fixture
def endings(project, monkeypatch):
    """The id and the exit code of each run that is finished."""
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off"}
    for name, value in (settings | dict.fromkeys(("DIR", "CONFIG_DIR", "CACHE_DIR"), project.folder)).items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    found, finish = [], wandb.Run.finish

    def noting(run, exit_code=None):
        found.append((run.id, exit_code))
        finish(run, exit_code)

    monkeypatch.setattr(wandb.Run, "finish", noting)
    yield found
    wandb.teardown()


def test_a_crash_is_a_failed_run_and_the_callers_own_run_is_left_alone(project, endings):
    settings, callers = ("wandb.project=p", "train.steps=2"), wandb.init(project="mine")
    with pytest.raises(ZeroDivisionError):
        project.train(*settings, callbacks=[At(1, lambda _: 1 / 0)])
    project.train(*settings)
    own = (project.folder / "run/wandb_id.txt").read_text()
    assert endings == [(own, 1), (own, None)]
    assert (wandb.run is callers, callers.step, own == callers.id) == (True, 0, False)
    callers.finish()
