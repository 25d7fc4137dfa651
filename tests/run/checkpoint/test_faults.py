"""Nothing finished is lost, and nothing wrong is silently used.

Truncated checkpoints, torn lines, changed data and a death at each stage of a save are in test_resume.py.
"""

import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from itertools import count

import numpy as np
import pytest
import torch
from tqdm import tqdm

import polymoe
import tests.helpers.ranks
from polymoe import UserError
from polymoe.evidence.history import History
from polymoe.run.export import export
from polymoe.store.folder import RunFolder
from tests.helpers.projects import At, Project, stop_at
from tests.run.jobs import stored

FORKS = multiprocessing.get_context("forkserver")
SHORT = "train.steps=4", "cache=cache"


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path, num_hidden_layers=1)


def last_step(project):
    checkpoint = RunFolder(project.folder / "run").checkpoints.last()
    return checkpoint.step if checkpoint else 0


def evidence(project, run):
    return History.load(RunFolder(project.folder / run).monitor_file()).arrays()


def train_until_killed(project, overrides, in_start_up, operations, delay):
    """The moment is counted in operations on the run's files, so that a slow machine gets as far as a fast one. The
    delay then moves it into a write, or into a step."""
    seen, run, is_counting = count(1), str(project.folder / "run"), in_start_up

    def watch(event, arguments):
        nonlocal is_counting
        if event.startswith(("open", "os.", "shutil.")) and run in str(arguments):
            is_counting |= "metrics.jsonl" in str(arguments)
            if is_counting and next(seen) == operations:
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()

    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which would outlive the kill
    sys.addaudithook(watch)
    project.train(*overrides)


@pytest.mark.slow
def test_twenty_kills_at_random_moments_change_nothing(project):
    overrides = "train.steps=30", "checkpoint.every=1", "checkpoint.keep=1", "monitor.every=3", "cache=cache"
    project.train(*overrides, "output=straight")
    chance, steps = random.Random(0), []
    for _ in range(20):
        moment = chance.random() < 0.25, chance.randint(1, 120), chance.uniform(0, 0.003)
        (process := FORKS.Process(target=train_until_killed, args=(project, overrides, *moment))).start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        steps.append(last_step(project))
    assert steps == sorted(steps)
    assert len(set(steps)) > 3
    project.train(*overrides)
    project.assert_same_runs("straight", "run")
    torch.testing.assert_close(stored(project, "run"), stored(project, "straight"), rtol=0, atol=0)
    np.testing.assert_equal(evidence(project, "run"), evidence(project, "straight"))
    assert sorted(os.listdir(project.folder / "run")) == sorted(os.listdir(project.folder / "straight"))  # noqa: PTH208
    assert project.checkpoints() == project.checkpoints("straight")


@contextmanager
def files_up_to(size):
    """Writes then fail in the system call, as they do on a full disk, whichever library makes them."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def meet_full_disks(project):
    """In a process of its own, since the limit would also hit pytest's files."""
    project.train(*SHORT, callbacks=stop_at(2))
    run, messages = project.folder / "run", {}
    sizes = {"log": 100, "metrics": (run / "metrics.jsonl").stat().st_size + 50, "checkpoint": 50_000}
    for name, size in sizes.items():
        if name == "metrics":  # so that it is the largest file
            (run / "metrics.jsonl").write_text(" " * 20_000 + (run / "metrics.jsonl").read_text())
            size += 20_000
        with pytest.raises(UserError) as failure, files_up_to(size):
            project.train(*SHORT)
        messages[name] = str(failure.value)
        assert project.checkpoints() == ["step-00000002"]
        assert (run / "metrics.jsonl").read_text().endswith("\n") == (name != "metrics")
    others = {
        "export": lambda: export(run, project.folder / "export"),
        "report": lambda: polymoe.write_report(run),
        "cache": lambda: project.train("cache=other", "output=other-run"),
    }
    report = (run / "report.html").read_bytes()
    for name, write in others.items():
        with pytest.raises(UserError) as failure, files_up_to(500 if name == "cache" else 10_000):
            write()
        messages[name] = str(failure.value)
    assert (run / "report.html").read_bytes() == report
    return messages


def test_a_full_disk_gets_one_message_and_loses_nothing(project):
    (messages,) = tests.helpers.ranks.run_ranks(1, meet_full_disks, project)
    places = {"checkpoint": "run/checkpoints", "export": "export", "report": "run/report.html"}
    for name, message in messages.items():
        start = "cache: cannot write" if name == "cache" else f"{project.folder / places.get(name, 'run')}: cannot be"
        assert (message.startswith(start), "(File too large)" in message) == (True, True), message
    assert [*project.folder.rglob("*.unfinished"), *project.folder.glob("export")] == []
    project.train("train.steps=4", "cache=other")
    project.train(*SHORT, "output=straight")
    project.assert_same_runs("straight", "run")


def fill_a_real_disk(project):
    """Every size of disk up to one that is enough, so that each of the run's writes gets to be the one that fails."""
    disk, failures = project.folder / "disk", 0
    project.train(*SHORT, "output=straight")
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "none", disk], check=True)
    for kib in count(4, 8):
        subprocess.run(["mount", "-o", f"remount,size={kib}k", disk], check=True)
        try:
            project.train(*SHORT, "output=disk/run")
            break
        except UserError as error:
            failures += "No space left on device" in str(error)
        subprocess.run(["mount", "-o", "remount,size=10m", disk], check=True)
        project.train(*SHORT, "output=disk/run")
        project.assert_same_runs("straight", "disk/run")
        shutil.rmtree(disk / "run")
    return failures


@pytest.mark.slow
def test_a_disk_of_any_size_ends_with_a_message_and_then_resumes(tmp_path):
    isolated = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"], check=False).returncode:
        pytest.skip("needs a mount namespace")
    script = (
        "import pathlib, sys; from tests.run.checkpoint.test_faults import Project, fill_a_real_disk; "
        "print(fill_a_real_disk(Project(pathlib.Path(sys.argv[1]), num_hidden_layers=1)))"
    )
    root = tests.helpers.ranks.__file__.removesuffix("tests/helpers/ranks.py")
    assert int(subprocess.check_output([*isolated, sys.executable, "-c", script, tmp_path], cwd=root)) > 20


def flip_a_bit(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


def test_one_flipped_bit_in_any_file_of_a_checkpoint_is_refused(project, command):
    project.train(*SHORT, callbacks=stop_at(2))
    run, before = project.folder / "run", project.metrics()
    files = sorted((run / "checkpoints/step-00000002").iterdir())
    assert len(files) == 4
    for file in files:
        content = file.read_bytes()
        # In the record, the last digit of a position in the data, which leaves it valid JSON.
        taken = file.suffix == ".json" and content.index(b",", content.index(b'"taken"')) - 1
        flip_a_bit(file, taken or len(content) // 2)
        uses = [("train", project.config, *SHORT), ("eval", project.config, "--checkpoint", run)]
        for arguments in (*uses, ("export", run, project.folder / "export")):
            status, _, errors = command(*arguments)
            assert (status, errors.startswith(f"error: {file}: has changed since it was saved.")) == (2, True)
        file.write_bytes(content)
    assert project.metrics() == before


def resume_with_the_other_ranks_file_damaged(project):
    project.train(*SHORT, "parallel.experts=2", callbacks=stop_at(1))
    if torch.distributed.get_rank() == 0:
        flip_a_bit(project.folder / "run/checkpoints/step-00000001/__1_0.distcp", 1000)
    with pytest.raises(UserError, match=r"__1_0\.distcp: has changed"):
        project.train(*SHORT)


def test_every_ranks_file_has_a_checksum_and_all_ranks_refuse(project):
    tests.helpers.ranks.run_ranks(2, resume_with_the_other_ranks_file_damaged, project)
    checkpoint = RunFolder(project.folder / "run").checkpoint()
    assert checkpoint.checksums.keys() == checkpoint.sizes.keys()


def test_history_that_is_missing_before_the_checkpoint_is_named(project):
    project.train(*SHORT, callbacks=stop_at(2))
    metrics = project.folder / "run/metrics.jsonl"
    os.truncate(metrics, metrics.stat().st_size - 10)
    project.train(*SHORT)
    assert [line["step"] for line in project.metrics()] == [0, 1, 3, 4]
    assert "metrics.jsonl lacks the steps from 2 to 2" in (project.folder / "run/log.txt").read_text()


@pytest.mark.parametrize("own_layers", [False, True])
def test_a_batch_that_is_not_finite_changes_no_state_and_the_run_resumes_across_it(tmp_path, own_layers):
    project = Project(tmp_path, "llama" if own_layers else "deepseek_v3", num_hidden_layers=2 - own_layers)
    overrides = ["train.steps=4", "eval.every=0", "checkpoint.every=1", "checkpoint.keep=4", "monitor.every=1"]
    overrides += ["train.correction_rate=0.01", "train.balance_coefficient=0.01"]
    overrides += ["model.upcycle={experts: 4, correction_bias: true}"] * own_layers

    def poison_one_microbatch(run):
        embeddings = run.model.get_input_embeddings()
        hook = embeddings.register_forward_hook(lambda _, __, output: hook.remove() or output * torch.nan)

    project.train(*overrides, "output=straight", callbacks=[At(1, poison_one_microbatch)])
    project.train(*overrides, callbacks=[At(1, poison_one_microbatch), *stop_at(2)])
    torch.testing.assert_close(stored(project, "run", 2), stored(project, "run", 1), rtol=0, atol=0)
    first, second = (History.load(c.path / "monitor.npz") for c in RunFolder(tmp_path / "run").checkpoints.all())
    np.testing.assert_equal(second.evidence.arrays(), first.evidence.arrays())
    project.train(*overrides)
    project.assert_same_runs("straight", "run")
    assert ["train/skipped" in line for line in project.metrics()] == [False, False, True, False, False]
    assert "null" not in json.dumps(project.metrics()[3:])
