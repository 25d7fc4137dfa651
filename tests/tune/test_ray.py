"""Real Ray. It contacts outside addresses when it starts, so it runs only in a network namespace with just loopback."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.docs.manual import blocks
from tests.helpers.processes import polymoe_command, wait_until
from tests.run.jobs import assert_close_runs
from tests.tune.studies import RATES, study_of, trials_of

pytestmark = pytest.mark.slow

SECONDS = 1500  # on busy cores, each job takes minutes to start
ISOLATED = ["unshare", "-n", "bash", "-c", 'ip link set lo up && exec "$@"', "isolated"]
ON_A_CLUSTER = """
import ray, subprocess, sys
address = ray.init("local", num_cpus=2, include_dashboard=False).address_info["gcs_address"]
sys.exit(subprocess.call([*sys.argv[1:], "--ray", address]))
"""
# Holds the ranks in their first step, when every port is open.
WAITING = """
import pathlib, time, polymoe, torch

class Waiting(polymoe.BalanceMethod):
    uses_gradients = False

    def weights(self, situation):
        here = pathlib.Path(__file__)
        here.with_name("home").write_text(str(pathlib.Path.home()))
        while not here.with_name("go").exists():
            time.sleep(0.1)
        return torch.ones(len(situation.tasks))
"""


@pytest.fixture
def start(project):
    try:
        subprocess.run([*ISOLATED, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("no network namespace can be made here")

    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as home:  # short, for Ray's sockets
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        private = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        environment = os.environ | private | {"HOME": home, "RAY_TMPDIR": home, "GLOO_SOCKET_IFNAME": "lo"}

        @contextmanager
        def run(*command):
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            with subprocess.Popen([*ISOLATED, *command], env=environment, cwd=project.folder, **pipes) as job:
                try:
                    yield job
                finally:
                    job.terminate()

        yield run


def finish(job, status=0):
    output = job.communicate(timeout=SECONDS)[0]
    print(output, file=sys.stderr)
    assert job.returncode == status
    return output


def listening_addresses(pid):
    tables = [Path(f"/proc/{pid}/net/{name}") for name in ("tcp", "tcp6")]
    rows = [line.split() for table in tables if table.exists() for line in table.read_text().splitlines()[1:]]
    return {row[1] for row in rows if row[3] == "0A"}


def test_local_ray_listens_on_loopback_alone_and_has_a_home_that_keeps_it_from_probing(project, start):
    (project.folder / "waiting.py").write_text(WAITING)
    arguments = "train", project.config, "train.steps=1", "balance.method=waiting.py:Waiting", "--nproc", 2
    with start(*polymoe_command(*arguments, "--ray", "local")) as job:
        wait_until(lambda: (project.folder / "home").exists() or job.poll() is not None, SECONDS)
        addresses, driver = listening_addresses(job.pid), psutil.Process(job.pid)
        (dashboard,) = (child for child in driver.children() if "dashboard.py" in " ".join(child.cmdline()))
        home, own_home = Path(dashboard.environ()["HOME"]), Path(driver.environ()["HOME"])
        assert (home != own_home, (home / "ray_bootstrap_config.yaml").read_text()) == (True, "{}")
        (project.folder / "go").touch()
        finish(job)
    assert addresses
    assert [address for address in addresses if not address.partition(":")[0].endswith("0100007F")] == []
    assert (project.folder / "home").read_text() == str(own_home)
    assert not (own_home / ".ray").exists()
    assert not home.exists()


def test_two_rank_trials_with_split_experts_finish_and_are_pruned(project, start):
    arguments = "tune", project.config, RATES, "parallel.experts=2", "--nproc", 2, "--ray", "local"
    with start(*polymoe_command(*arguments)) as job:
        wait_until(lambda: list(project.folder.glob("run/.ray-*")) or job.poll() is not None, SECONDS)
        addresses = listening_addresses(job.pid)
        output = finish(job)
    assert addresses
    assert [address for address in addresses if not address.partition(":")[0].endswith("0100007F")] == []

    first, second = trials_of(project, RATES)
    assert [(trial.state, trial.step) for trial in (first, second)] == [("finished", 8), ("pruned", 4)]
    assert "Trial 1 pruned at step 4" in output
    assert [line["step"] for line in project.metrics("run/search/trial-1")] == [0, 1, 2, 3, 4]
    assert "Experts are split over 2" in (project.folder / "run/search/trial-1/log.rank1.txt").read_text()
    assert sorted(path.name for path in (project.folder / "run").iterdir()) == ["best.yaml", "search", "search.html"]
    project.train("output=alone")
    assert first.metrics["eval/loss"] == pytest.approx(project.metrics("alone")[-1]["eval/loss"], abs=1e-5)


def test_a_search_moves_to_a_running_cluster_and_shows_a_failure(project, start, command, greedy):
    space = f"tune.space={{train.lr: [0.01, 1e-6], balance.method: [sum, '{greedy}']}}"
    assert command("tune", project.config, space, "tune.trials=1")[0] == 0
    with study_of(project, space) as study:
        study.inner.enqueue_trial({"train.lr": "0.01", "balance.method": json.dumps(greedy)})
        study.inner.enqueue_trial({"train.lr": "1e-06", "balance.method": json.dumps("sum")})
    arguments = "tune", project.config, space, "tune.trials=3", "tune.concurrent=2"
    with start(sys.executable, "-c", ON_A_CLUSTER, *polymoe_command(*arguments)) as job:
        output = finish(job)
    # Only the first trial, which Ray never saw, can have pruned the last.
    assert [trial.status for trial in trials_of(project, space)] == ["finished", "out of memory", "pruned"]
    assert re.search(r"Trial 1 out of memory, with train.lr=0.01 .*\nmodel: this host ran out of memory", output)
    assert "torch.empty(2**50)" in (project.folder / "run/search/trial-1/log.txt").read_text()


def holder_of(path):
    """The process that has a file of this test open."""
    for link in Path("/proc").glob("[0-9]*/fd/*"):
        try:
            if link.readlink() == path:
                return int(link.parts[2])
        except OSError:
            continue
    raise AssertionError(f"no process has {path} open")


def test_training_resumes_when_a_worker_dies(project, start):
    settings = "train.steps=40", "train.lr=1e-4", "eval.every=0"
    arguments = "train", project.config, *settings, "parallel.experts=2", "--nproc", 2, "--ray", "local"
    with start(*polymoe_command(*arguments)) as job:
        wait_until(lambda: list(project.folder.glob("run/checkpoints/step-*[0-9]")) or job.poll() is not None, SECONDS)
        os.kill(holder_of(project.folder / "run/log.rank1.txt"), signal.SIGKILL)
        output = finish(job)
    assert "A worker was lost. Restart 1 of 3." in output
    assert "\nResuming after step" in output
    assert "\nFinished at step 40" in output
    assert "Traceback" not in output
    project.train(*settings, "output=alone")
    assert_close_runs(project, "alone", "run")


def test_the_documented_trainable_runs(project, start):
    script = [
        "import ray",
        "from polymoe.config import load_config",
        "config = load_config('config.yaml').model_dump(mode='json')",
        "ray.init('local', num_cpus=2, include_dashboard=False)",
        *blocks("docs/guides/search.md", "python", "Use your own Ray Tune trainable"),
        "print('BEST', best.config, best.metrics['step'], best.metrics['training_iteration'])",
    ]
    with start(sys.executable, "-c", "\n".join(script)) as job:
        assert "BEST {'lr': 0.01} 8 2" in finish(job)
