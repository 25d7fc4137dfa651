"""The command, with real trials on real Optuna."""

import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import optuna
import pytest
import torch.distributed as dist

import polymoe
from polymoe.config import load_config
from polymoe.run.train.step import Trainer
from tests.helpers.processes import polymoe_command, wait_until
from tests.helpers.projects import edit
from tests.helpers.ranks import run_ranks
from tests.tune.studies import RATES, study_of, trials_of


def test_two_rank_trials_are_pruned_together_and_the_search_goes_on(project, command):
    """With split experts, and a rate that fp32 cannot hold."""
    arguments = "tune", project.config, RATES, "parallel.experts=2", "--nproc", 2
    assert command(*arguments, "train.lr=1e-3", "tune.trials=1")[0] == 0
    rate = 0.009876543210987654
    with study_of(project, RATES) as study:
        study.inner.enqueue_trial({"train.lr": 1e-6})
        study.inner.enqueue_trial({"train.lr": rate})
    status, output, _ = command(*arguments, "train.lr=1e-3", "tune.trials=3")
    assert status == 0
    assert [(t.state, t.step) for t in trials_of(project, RATES)] == [("finished", 8), ("pruned", 4), ("finished", 8)]
    assert re.findall(r"^Trial (\d \w+)", output, re.MULTILINE) == ["1 pruned", "2 finished"]
    for log in ("log.txt", "log.rank1.txt"):
        text = (project.folder / "run/search/trial-1" / log).read_text()
        assert ("Experts are split over 2" in text, "Stopped at step 4" in text) == (True, True)
    # Training itself refuses ranks whose configs differ.
    assert load_config(project.folder / "run/search/trial-2/config.yaml").train.lr == rate
    assert [path.parent.name for path in project.folder.glob("run/search/*/checkpoints")] == ["trial-2"]

    changes = "train.lr=0.5", "tune.space.train.lr.high=1", "model.path=./other", "tune.objective=train/loss"
    for override in (*changes, "eval.every=1", "tune.prune_after=7", "tasks.sums.generate={max_new_tokens: 2}"):
        status, _, errors = command(*arguments, "train.lr=1e-3", override)
        assert (status, f"{override.partition('=')[0]}: found" in errors) == (2, True)


def test_best_yaml_repeats_its_trial_and_training_can_share_the_folder(project, command):
    space = "tune.space={train.lr: {low: 0.02, high: 0.05}, tasks.sums.weight: {low: 1, high: 3}}"
    status, output, _ = command("tune", project.config, space, "tune.trials=1")
    assert (status, "The best is trial 0" in output) == (0, True)
    assert command("train", project.folder / "run/best.yaml")[0] == 0
    project.assert_same_runs("run/search/trial-0", "run/best-0")
    assert command("train", project.config, space, "train.steps=1")[0] == 0
    assert command("tune", project.config, space, "tune.trials=1")[0] == 0


def test_failures_are_printed_and_stored_and_can_be_debugged(project, command, greedy):
    edit(Path(greedy.rpartition(":")[0]), "2**50", "-1")
    arguments = "tune", project.config, f"tune.space={{balance.method: ['{greedy}']}}"
    status, output, errors = command(*arguments)
    assert (status, errors.startswith("error: No trial of 2 finished.")) == (1, True)
    for number in (0, 1):
        stored = (project.folder / f"run/search/trial-{number}/error.txt").read_text()
        assert stored.startswith(f'balance.method="{greedy}"\nRank 0 failed:\nTraceback')
        assert "torch.empty(-1)" in stored
        assert f"Trial {number} failed, with {stored}" in output
    assert not (project.folder / "run/best.yaml").exists()
    with pytest.raises(RuntimeError, match="negative dimension"):
        command(*arguments, "--debug")


def test_a_trial_that_runs_out_of_memory_gets_the_message_and_logs_the_place(project, command, greedy):
    status, output, _ = command("tune", project.config, f"tune.space={{balance.method: ['{greedy}']}}", "tune.trials=1")
    assert status == 1
    assert f'Trial 0 out of memory, with balance.method="{greedy}"\nmodel: this host ran out of memory' in output
    assert "torch.empty(2**50)" in (project.folder / "run/search/trial-0/log.txt").read_text()


def test_a_trial_that_cannot_fit_is_out_of_memory_before_it_starts(project, command):
    status, output, _ = command("tune", project.config, f"tune.space={{model.lora.rank: [{2**46}]}}", "tune.trials=1")
    assert status == 1
    assert f"Trial 0 out of memory, with model.lora.rank={2**46}\nmodel: would run out of memory" in output


def test_debugging_runs_here_with_the_console(project, command, monkeypatch):
    step = Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *args, **kw: print("(Pdb)", os.getpid()) or step(*args, **kw))
    status, output, _ = command("tune", project.config, RATES, "train.steps=1", "parallel.experts=2", "--debug")
    assert (status, f"(Pdb) {os.getpid()}" in output, "step 1: eval/loss" in output) == (0, True, True)
    assert trials_of(project, RATES) == []


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tune.space={model.config.attention_dropout: {low: 0, high: 1}}", "would take only whole numbers"),
        ("tune.objective=eval/loss/sum", "logs no 'eval/loss/sum'. Did you mean 'eval/loss/sums'?"),
        ("tasks.words.train=nowhere.txt", "tasks.words.train"),
    ],
)
def test_mistakes_that_only_a_step_shows_come_before_any_trial(project, command, override, message):
    status, _, errors = command("tune", project.config, RATES, override)
    assert (status, errors.count("\n"), message in errors) == (2, 1, True)
    with study_of(project, RATES) as study:
        assert study.definition() is None


def train_and_prune_the_first(config):
    """Returns the last step of each run, and the trials' states where they are known."""
    study, steps = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=5.4)), []

    def train(*callbacks):
        overrides = ["parallel.experts=2", f"output=own-{len(steps)}", f"train.lr={[1e-6, 0.05][len(steps)]}"]
        steps.append(polymoe.train(load_config(config, overrides), callbacks=callbacks, quiet=True)["step"])

    def objective(trial):
        train(callback := polymoe.OptunaCallback(trial))
        return callback.result()

    if dist.get_rank() == 0:
        study.optimize(objective, n_trials=2)
    else:
        train(), train()
    return steps, [trial.state.name for trial in study.trials]


@pytest.mark.slow
def test_the_callback_on_one_rank_prunes_all(project):
    first, second = run_ranks(2, train_and_prune_the_first, project.config)
    assert (first, second) == (([4, 8], ["PRUNED", "COMPLETE"]), ([4, 8], []))


@pytest.mark.slow
def test_concurrent_trials_need_no_port(project):
    # Each trial waits for the other at its first evaluation, so they can finish only if they run at once.
    (project.folder / "sitecustomize.py").write_text(MEETING)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(taken.getsockname()[1])}
        path = os.pathsep.join([str(project.folder), *sys.path])
        arguments = "tune", project.config, RATES, "tune.concurrent=2", "tune.prune=false", "--nproc", 2
        job = subprocess.run(
            polymoe_command(*arguments), env=os.environ | port | {"PYTHONPATH": path}, capture_output=True, text=True
        )
    assert (job.returncode, job.stderr) == (0, "")
    assert [(trial.state, trial.step) for trial in trials_of(project, RATES)] == [("finished", 8)] * 2


MEETING = """
import time
from polymoe.tune.study import Study

record = Study.record

def meet(study, *args):
    record(study, *args)
    deadline = time.monotonic() + 200
    while sum(trial.step > 0 for trial in study.trials()) < 2:
        assert time.monotonic() < deadline
        time.sleep(0.1)

Study.record = meet
"""


@pytest.mark.slow
def test_an_interrupted_or_killed_search_loses_and_repeats_nothing(project, command):
    settings = RATES, "tune.trials=5", "tune.prune=false", "train.steps=40"

    def stop_in_trial(number, how):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(polymoe_command("tune", project.config, *settings), process_group=0, **pipes) as job:
            wait_until(lambda: list(project.folder.glob(f"run/search/trial-{number}/checkpoints/step-*[0-9]")))
            how(job)
            errors = job.communicate(timeout=120)[1]
        assert [trial.state for trial in trials_of(project, RATES)] == ["finished"] * number + ["running"]
        return job.returncode, errors

    # A terminal and a scheduler signal every process of the search.
    for number, sent in enumerate([signal.SIGINT, signal.SIGTERM, signal.SIGHUP], start=1):
        status, errors = stop_in_trial(number, lambda job, sent=sent: os.killpg(job.pid, sent))
        assert (status, "Traceback" in errors) == (128 + sent, False)
        assert "Interrupted after step" in (project.folder / f"run/search/trial-{number}/log.txt").read_text()
    assert stop_in_trial(4, lambda job: job.kill())[0] == -signal.SIGKILL
    assert command("tune", project.config, *settings)[0] == 0
    logs = [(project.folder / f"run/search/trial-{number}/log.txt").read_text() for number in range(5)]
    assert [(log.count("Resuming after"), log.count("Finished at")) for log in logs] == [(0, 1)] + [(1, 1)] * 4
    assert command("tune", project.config, *settings, "output=whole")[0] == 0
    assert trials_of(project, RATES) == trials_of(project, RATES, "output=whole")
