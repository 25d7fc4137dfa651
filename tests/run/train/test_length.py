"""A run's length: epochs in place of steps, and going on for longer."""

import json
import os
import signal
from collections import Counter
from itertools import chain

import pytest
import torch

import polymoe
from polymoe import UserError
from polymoe.config import load_config
from polymoe.run.train.step import Trainer
from tests.helpers.fixtures import unpack
from tests.helpers.projects import At, Project, edit, stop_at
from tests.helpers.ranks import run_ranks
from tests.run.jobs import steady_project

EPOCHS = "train.steps=null", "tasks.words.holdout=0", "eval.every=0"
STEADY_RATE = "train.decay=constant", "train.warmup_steps=1"


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path, num_hidden_layers=1)


def train_noting_examples(project, *settings, die_at=None):
    """Writes down the examples that the ranks' passes get. A step that is repeated replaces its file."""
    step = Trainer.step

    def noting(trainer, number, batches, **options):
        world = trainer.model.parallel.mesh.world
        pairs = [torch.stack([batch.task_ids, batch.example_ids], -1).flatten(0, -2) for batch in batches]
        by_rank = world.gather([pair for own in pairs for pair in own.unique(dim=0).tolist() if pair[0] >= 0], "")
        if world.rank == 0:
            (project.folder / f"seen-{number}").write_text(json.dumps([*chain(*by_rank)]))
        return step(trainer, number, batches, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "step", noting)
        return project.train(*settings, callbacks=[At(die_at, lambda _: os.kill(os.getpid(), signal.SIGKILL))])


def seen(project, steps):
    files = [project.folder / f"seen-{step}" for step in steps]
    return Counter(tuple(pair) for file in files for pair in json.loads(file.read_text()))


ONCE = Counter([(0, id_) for id_ in range(20)] + [(1, id_) for id_ in range(12)])


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_an_epoch_has_each_example_once_on_any_ranks_and_across_a_kill(tmp_path, ranks):
    project, settings = steady_project(tmp_path, num_hidden_layers=1), (*EPOCHS, "train.epochs=2")
    with pytest.raises(Exception, match="killed by signal 9"):
        run_ranks(ranks, train_noting_examples, project, *settings, die_at=5)
    last = train_noting_examples(project, *settings)["step"]
    assert "Resuming after step" in (tmp_path / "run/log.txt").read_text()
    lines = project.metrics()[1:]
    middle = next(line["step"] for line in lines if line["train/epochs/sums"] == line["train/epochs/words"] == 1)
    assert seen(project, range(1, middle + 1)) == seen(project, range(middle + 1, last + 1)) == ONCE


def test_a_run_of_one_epoch_that_goes_on_equals_a_run_of_two(project, command):
    settings = *EPOCHS, *STEADY_RATE, "model.lora.rank=2"
    status, output, _ = command("train", project.config, *settings, "train.epochs=1", "--dry-run")
    first = train_noting_examples(project, *settings, "train.epochs=1")
    assert (status, first["status"]) == (0, "finished")
    assert f"1 epoch takes {first['step']} steps" in output
    assert seen(project, range(1, first["step"] + 1)) == ONCE
    assert project.train(*settings, "train.epochs=1") == first

    project.train(*settings, "train.epochs=2")
    project.train(*settings, "train.epochs=2", "output=straight")
    assert "train.epochs rose from 1 to 2" in (project.folder / "run/log.txt").read_text()
    torch.testing.assert_close(project.weights(), project.weights("straight"), rtol=0, atol=0)


@pytest.mark.slow
def test_a_run_that_ended_inside_an_epoch_still_sees_the_rest_once(project):
    train_noting_examples(project, *EPOCHS, "train.epochs=0.3")
    last = train_noting_examples(project, *EPOCHS, "train.epochs=1")["step"]
    assert seen(project, range(1, last + 1)) == ONCE
    assert project.metrics()[-1]["train/lr"] == pytest.approx(0.001)


@pytest.mark.parametrize("stop", [pytest.param(2, marks=pytest.mark.slow), None], ids=["stopped", "finished"])
def test_more_steps_take_the_rates_that_the_run_states(project, stop):
    done = project.train("train.steps=3", "train.decay=linear", callbacks=stop_at(stop))["step"]
    project.train("train.steps=21", "train.decay=linear", callbacks=stop_at(4))
    # The warm-up stays one step, where a new run of 21 would have two.
    rates = [0.01 * (1 - 0.9 * (step - 1) / 20) for step in range(done + 1, 5)]
    assert [line["train/lr"] for line in project.metrics()[done + 1 :]] == pytest.approx(rates)
    stated = f"The learning rate is {rates[0]:.3g} at step {done + 1} and falls linearly to 0.001 by step 21."
    assert stated in (project.folder / "run/log.txt").read_text()

    for settings, message in [
        (["train.steps=10"], "has 21, and can only be made longer"),
        (["train.steps=3"], "is at step 4 already"),
        (["train.steps=null", "train.epochs=9"], "counts its length in steps"),
    ]:
        with pytest.raises(UserError, match=message):
            project.train("train.decay=linear", *settings)


@pytest.mark.slow
def test_a_longer_run_has_the_same_examples(project):
    project.train("train.steps=1")
    for key, value in [("system", "Add."), ("max_examples", 5)]:
        with pytest.raises(UserError, match=f"tasks.sums.{key}: found"):
            project.train(f"tasks.sums.{key}={value}")


@pytest.mark.slow
def test_a_longer_run_that_saved_nothing_leaves_the_old_one_usable(project):
    project.train("train.steps=2")
    with pytest.raises(ZeroDivisionError):
        project.train("train.steps=9", callbacks=[At(3, lambda _: 1 / 0)])
    assert project.weights()
    assert project.train("train.steps=4")["step"] == 4
    edit(project.folder / "run/config.yaml", "steps: 4", "steps: 5")
    assert polymoe.train(project.folder / "run/config.yaml", quiet=True)["step"] == 5


@pytest.mark.slow
def test_a_run_of_format_1_goes_on_also_after_a_start_that_saved_nothing(tmp_path):
    unpack("format1-lora", tmp_path)
    config = load_config(tmp_path / "config.yaml", ["train.steps=9"])

    class Failing(polymoe.Callback):
        def on_start(self, run):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        polymoe.train(config, callbacks=[Failing()], quiet=True)
    assert polymoe.train(config, quiet=True)["step"] == 9


@pytest.mark.slow
def test_a_run_of_format_1_keeps_its_warm_up(tmp_path, command):
    unpack("format1-lora", tmp_path)
    status, output, _ = command("train", tmp_path / "config.yaml", "train.steps=1000", "--dry-run")
    assert (status, "along a cosine" in " ".join(output.split()), "rises" in output) == (0, True, False)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["train.epochs=1"], "train: found both 'steps' and 'epochs'"),
        (["train.steps=null"], "train: found neither"),
        ([*EPOCHS, "train.epochs=1", "balance.sampling.every=2"], "balance.sampling.every would change that"),
        ([*EPOCHS, "train.epochs=1", "tasks.sums.target.loss=1"], "tasks.sums.target would change that"),
    ],
)
def test_a_length_that_is_unclear(project, settings, message):
    with pytest.raises(UserError, match=message):
        load_config(project.config, settings)


@pytest.mark.parametrize("source", ["shards", "shards/**/*.jsonl"])
def test_a_run_inside_its_data_folder_is_no_data(project, source):
    (project.folder / "shards").mkdir()
    (project.folder / "shards/0.jsonl").write_bytes((project.folder / "sums.jsonl").read_bytes())
    settings = f"tasks.sums.train={source}", "monitor.every=0", "eval.every=0"
    for steps in (1, 2):
        assert project.train(*settings, "output=shards/run", f"train.steps={steps}")["step"] == steps
    with pytest.raises(UserError, match="output: the task 'sums' looks for its data in"):
        project.train(*settings, "output=shards")
