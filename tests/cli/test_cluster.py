"""The command as users start it: with `--nproc`, and under `torchrun` on two hosts that are network namespaces."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.helpers.processes import is_alive, polymoe_command, wait_until
from tests.run.jobs import assert_close_runs, steady_project

pytestmark = pytest.mark.slow

SETTINGS = "train.lr=1e-3", "cache=cache"
LONG = "train.steps=40", "train.lr=1e-4", "cache=cache", "eval.every=0"

# The outer namespace is host 0. Neither has a route to anywhere but the other.
TWO_HOSTS = """
set -e
unshare -n sleep 600 & second=$!
trap 'kill $second' EXIT
until [ "$(readlink /proc/$second/ns/net)" != "$(readlink /proc/self/ns/net)" ]; do sleep 0.05; done
ip link add link0 type veth peer name link1 netns $second
up='ip link set lo up && ip address add 10.77.0.$((1 + $0))/24 dev link$0 && ip link set link$0 up'
bash -c "$up" 0
nsenter -t $second -n bash -c "$up" 1
set +e
GLOO_SOCKET_IFNAME=link1 nsenter -t $second -n bash -c "$2" > host-1.out 2> host-1.err & job=$!
GLOO_SOCKET_IFNAME=link0 bash -c "$1" > host-0.out 2> host-0.err
first=$?
wait $job
echo $first $?
"""


@pytest.fixture
def project(tmp_path):
    return steady_project(tmp_path)


@pytest.fixture
def start_hosts(project):
    def start(first, second):
        command = ["unshare", "-n", "bash", "-c", TWO_HOSTS, "hosts", first, second]
        return subprocess.Popen(command, cwd=project.folder, stdout=subprocess.PIPE, text=True)

    try:
        is_possible = start("true", "true").communicate()[0] == "0 0\n"
    except FileNotFoundError:
        is_possible = False
    if not is_possible:
        pytest.skip("no network namespaces can be made here")
    return start


def torchrun(host, *arguments):
    launcher = f"--nnodes 2 --node-rank {host} --nproc-per-node 1 --master-addr 10.77.0.1 --master-port 29500"
    return shlex.join([sys.executable, "-m", "torch.distributed.run", *launcher.split(), *map(str, arguments)])


def on_both(*arguments):
    return [torchrun(host, "-m", "polymoe", *arguments) for host in (0, 1)]


def printed(project, stream):
    return [(project.folder / f"host-{host}.{stream}").read_text() for host in (0, 1)]


def ranks_in(project):
    """The processes that have a log of the run open, by rank."""
    logs = {str(project.folder / "run" / name): rank for rank, name in enumerate(["log.txt", "log.rank1.txt"])}
    found = {}
    for link in Path("/proc").glob("[0-9]*/fd/1"):
        try:
            found[logs[str(link.readlink())]] = int(link.parts[2])
        except (OSError, KeyError):
            continue
    return found


def wait_for_a_checkpoint(project):
    wait_until(lambda: list(project.folder.glob("run/checkpoints/step-*[0-9]")))
    ranks = {}
    wait_until(lambda: ranks.update(ranks_in(project)) or len(ranks) == 2)
    return ranks


def test_training_and_evaluating_on_two_hosts_match_one_process(project, start_hosts, command):
    project.train(*SETTINGS, "output=alone")
    hosts = start_hosts(*on_both("train", project.config, *SETTINGS, "parallel.experts=2"))
    assert hosts.communicate()[0] == "0 0\n", printed(project, "err")
    assert_close_runs(project, "alone", "run")
    first, second = printed(project, "out")
    assert (first.count("Finished at step 8"), second) == (1, "")

    arguments = "eval", project.config, "--json", "--checkpoint", "run", "parallel.experts=2"
    hosts = start_hosts(*(on_both(*arguments, f"output=out-{n}", f"cache=cache-{n}")[n] for n in (0, 1)))
    assert hosts.communicate()[0] == "0 0\n", printed(project, "err")
    first, second = printed(project, "out")
    expected = json.loads(command("eval", project.config, "--json", "--checkpoint", project.folder / "alone")[1])
    assert json.loads(first)["tasks"] == {name: pytest.approx(s, abs=1e-5) for name, s in expected["tasks"].items()}
    assert second == ""


def test_one_hosts_mistake_gets_one_message(project, start_hosts):
    good, bad = (on_both("train", project.config, *more) for more in ([], ["tasks.sums.train=nowhere.jsonl"]))
    assert "0" not in start_hosts(good[0], bad[1]).communicate()[0].split()
    errors = printed(project, "err")
    assert "".join(errors).count("error: tasks.sums.train") == 1
    assert all("exitcode  : 2" in text and "polymoe/run" not in text for text in errors)


def test_a_script_trains_twice_under_torchrun_and_one_ranks_error_is_named(project, start_hosts):
    (project.folder / "script.py").write_text(
        "import os, sys, polymoe, polymoe.cli, polymoe.run.train.step\n"
        "from polymoe.config import load_config\n"
        "for output in ('a', 'b'):\n"
        "    print(polymoe.train(load_config('config.yaml', ['train.steps=1', f'output={output}']), quiet=True))\n"
        "if os.environ['RANK'] == '1':\n"
        "    polymoe.run.train.step.Trainer.step = lambda *_, **__: 1 / 0\n"
        "sys.argv[1:] = ['train', 'config.yaml']\n"
        "polymoe.cli.main()\n"
    )
    assert "0" not in start_hosts(torchrun(0, "script.py"), torchrun(1, "script.py")).communicate()[0].split()
    first, second = (text.splitlines()[:2] for text in printed(project, "out"))
    assert (first, ["'finished'" in line for line in first]) == (second, [True, True])
    first, second = printed(project, "err")
    assert ("Rank 1 failed:\nTraceback" in second, "ZeroDivisionError" in second) == (True, True)
    assert "gave up" not in first + second


def test_a_killed_rank_ends_both_hosts_and_one_process_resumes(project, start_hosts):
    hosts = start_hosts(*on_both("train", project.config, *LONG, "parallel.experts=2"))
    os.kill(wait_for_a_checkpoint(project)[1], signal.SIGKILL)
    assert "0" not in hosts.communicate(timeout=60)[0].split()
    assert project.metrics()[-1]["step"] < 40
    project.train(*LONG)
    assert "Resuming after step" in (project.folder / "run/log.txt").read_text()
    project.train(*LONG, "output=alone")
    assert_close_runs(project, "alone", "run")


def test_nproc_survives_ctrl_c_and_a_killed_rank_on_other_numbers_of_ranks(project):
    def start(*more):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(polymoe_command("train", project.config, *LONG, *more), process_group=0, **pipes)

    job = start("--nproc", 2, "parallel.shard=true")
    ranks = wait_for_a_checkpoint(project)
    os.killpg(job.pid, signal.SIGINT)  # as a terminal does
    output, errors = job.communicate(timeout=60)
    step = project.metrics()[-1]["step"]
    assert (job.returncode, output.count(f"Interrupted after step {step}.")) == (130, 1), errors
    assert (project.checkpoints()[-1], "Traceback" in errors) == (f"step-{step:08d}", False)

    job = start("--nproc", 2, "parallel.experts=2")
    wait_until(lambda: (project.folder / "run/metrics.jsonl").read_text().count("\n") > step + 4)
    ranks, started = wait_for_a_checkpoint(project), time.monotonic()
    os.kill(ranks[1], signal.SIGKILL)
    _, errors = job.communicate(timeout=60)
    assert time.monotonic() - started < 60
    assert (job.returncode, errors.partition(" (")[0]) == (1, "error: Rank 1 was killed by signal 9")
    assert not is_alive(ranks[0])

    job = start("--nproc", 3)
    output, errors = job.communicate()
    assert (job.returncode, errors, output.count("Resuming after step")) == (0, "", 1)
    project.train(*LONG, "output=alone")
    assert_close_runs(project, "alone", "run")


def test_nproc_gives_one_message_for_a_mistake(project):
    arguments = polymoe_command("train", project.config, "--nproc", 2, "parallel.experts=4")
    job = subprocess.run(arguments, capture_output=True, text=True, check=False)
    assert (job.returncode, job.stdout, job.stderr.count("\n")) == (2, "", 1)
    assert job.stderr.startswith("error: parallel.experts: found 4, which does not divide the number of ranks, 2.")
