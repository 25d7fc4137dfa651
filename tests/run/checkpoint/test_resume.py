import fractions
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp

from polymoe import Callback, UserError
from polymoe.run.checkpoint.saved_model import SavedModel
from polymoe.store import checkpoints, files
from tests.helpers.projects import SUMS, At, stop_at
from tests.helpers.tiny import tiny_model


class Died(BaseException):
    pass


@pytest.mark.parametrize("lora", ["model.lora=null", pytest.param("model.lora.rank=2", marks=pytest.mark.slow)])
def test_stopping_after_every_step_gives_the_same_run(project, lora):
    project.train(lora, "output=straight")
    for step in range(1, 9):
        summary = project.train(lora, callbacks=stop_at(step))
        assert (summary["step"], summary["status"]) == (step, "finished" if step == 8 else "stopped")
    project.assert_same_runs("straight", "run")
    assert project.train(lora) == summary
    project.assert_same_runs("straight", "run")


def test_stopping_at_an_epochs_edge_and_inside_the_second(project):
    # Ten examples of equal length and five a step: an epoch ends with step 2.
    (project.folder / "even.txt").write_text("\n\n".join(f"line {n}" for n in range(10)))
    overrides = ["tasks={even: {train: even.txt, eval: even.txt}}", "train.tokens_per_step=35"]
    project.train(*overrides, "output=straight")
    project.train(*overrides, callbacks=stop_at(2))
    assert SavedModel.open(project.folder / "run").checkpoint.state["mixture"]["taken"] == {"even": 10}
    project.train(*overrides, callbacks=stop_at(3))
    project.train(*overrides)
    project.assert_same_runs("straight", "run")


def test_sigkill_and_a_torn_line_leave_the_same_weights_and_one_history(project):
    script = (
        "import os, signal, sys, time, polymoe\n"
        "class Kill(polymoe.Callback):\n"
        "    def on_step(self, run, metrics):\n"
        "        fourth = run.config.output / 'checkpoints/step-00000004'\n"
        "        while run.step == 6 and not fourth.exists(): time.sleep(0.01)\n"
        "        if run.step == 6: os.kill(os.getpid(), signal.SIGKILL)\n"
        "polymoe.train(sys.argv[1], callbacks=[Kill()])"
    )
    assert subprocess.run([sys.executable, "-c", script, project.config], check=False).returncode == -signal.SIGKILL
    assert (project.metrics()[-1]["step"], project.checkpoints()[-1]) == (6, "step-00000004")
    with (project.folder / "run/metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "train/lo')
    project.train()
    project.train("output=straight")
    project.assert_same_runs("straight", "run")


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_in_mid_step_saves_that_step_and_exits(project, number, raised):
    def signal_in_next_step(run):
        hook = run.model.lm_head.register_forward_hook(lambda *_: hook.remove() or os.kill(os.getpid(), number))

    handler = signal.getsignal(number)
    with pytest.raises(raised):
        project.train(callbacks=[At(2, signal_in_next_step)])
    assert project.checkpoints()[-1] == "step-00000003"
    assert signal.getsignal(number) is handler
    project.train()
    project.train("output=straight")
    project.assert_same_runs("straight", "run")


@pytest.mark.parametrize(
    ("module", "function", "last_whole"),
    [
        (dcp.FileSystemWriter, "write_data", 2),
        (checkpoints, "write_versioned", 2),
        (files, "sync", 2),
        (checkpoints, "discard", 4),
    ],
)
@pytest.mark.parametrize("after", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_dying_at_any_stage_of_a_save_leaves_the_last_whole_checkpoint(
    project, monkeypatch, module, function, last_whole, after
):
    overrides, original = ["checkpoint.keep=1", "eval.every=0"], getattr(module, function)

    def die(*arguments):
        if after:
            original(*arguments)
        # As a kill would leave it, before any clean-up runs.
        shutil.copytree(project.folder / "run", project.folder / "crashed")
        raise Died

    class AfterTheFirstCheckpoint(Callback):
        def on_checkpoint(self, run, path):
            monkeypatch.setattr(module, function, die)

    with pytest.raises(Died):
        project.train(*overrides, callbacks=[AfterTheFirstCheckpoint()])
    monkeypatch.setattr(module, function, original)
    assert SavedModel.open(project.folder / "crashed").checkpoint.step == last_whole
    project.train(*overrides, "output=crashed")
    project.train(*overrides, "output=straight")
    project.assert_same_runs("straight", "crashed")
    assert project.checkpoints("crashed") == ["step-00000008"]


@pytest.mark.slow
def test_ctrl_c_saves_although_it_has_also_ended_the_reader_of_the_output(project):
    script = (
        "import os, signal, sys, polymoe\n"
        "def ctrl_c(*_):\n"
        "    reader, writer = os.pipe()\n"
        "    os.close(reader), os.dup2(writer, 1), os.dup2(writer, 2), os.kill(os.getpid(), signal.SIGINT)\n"
        "class InStepFour(polymoe.Callback):\n"
        "    def on_step(self, run, metrics):\n"
        "        if run.step == 3: run.optimizer.register_step_post_hook(ctrl_c)\n"
        "polymoe.train(sys.argv[1], callbacks=[InStepFour()])"
    )
    assert subprocess.run([sys.executable, "-c", script, project.config], check=False).returncode == -signal.SIGINT
    assert project.checkpoints()[-1] == "step-00000004"


@pytest.mark.slow
def test_repeated_ctrl_c_ends_the_command_although_a_checkpoints_write_hangs(project):
    script = (
        "import os, signal, time, polymoe.cli, torch.distributed.checkpoint as dcp\n"
        "def hang(*_):\n"
        "    for _ in range(3): time.sleep(1), os.kill(os.getpid(), signal.SIGINT)\n"
        "    time.sleep(600)\n"
        "dcp.FileSystemWriter.write_data = hang\n"
        "polymoe.cli.main()"
    )
    arguments = [sys.executable, "-c", script, "train", project.config, "checkpoint.every=1"]
    assert subprocess.run(arguments, check=False, timeout=200).returncode == 130
    project.train()
    assert project.checkpoints()[-1] == "step-00000008"


def test_the_last_few_and_the_best_are_kept(project):
    def spoil(run):
        run.model.model.norm.weight.data.neg_()

    summary = project.train("eval.every=1", "checkpoint.every=2", "checkpoint.keep=2", callbacks=[At(4, spoil)])
    best = min(project.metrics()[1:], key=lambda line: line["eval/loss"])["step"]
    assert summary["best_step"] == best == 4
    assert project.checkpoints() == ["step-00000004", "step-00000006", "step-00000008"]


def test_a_lora_checkpoint_is_a_distributed_checkpoint_without_the_base(project):
    project.train("model.lora.rank=2", "train.steps=1")
    names = dcp.FileSystemReader(project.folder / "run/checkpoints/step-00000001").read_metadata().state_dict_metadata
    assert len(names) == 2 * 6 * 2 * 4  # layers, adapters, factors, and the weight with AdamW's three entries
    assert all(".lora." in name for name in names)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.lr=0.02", r"train\.lr: found 0\.02, but the run in .* was started with 0\.01"),
        ("tasks.words.weight=2", r"tasks\.words\.weight: found 2"),
        ("model.lora.rank=2", r"model\.lora: found"),
        ("tasks.more.train=words.txt", r"tasks: found \['sums', 'words', 'more'\]"),
    ],
)
def test_a_changed_config_is_refused_by_name(project, override, message):
    project.train(callbacks=stop_at(1))
    before = project.metrics()
    with pytest.raises(UserError, match=message):
        project.train(override)
    assert project.metrics() == before


def test_changed_data_is_refused_and_moved_data_is_not(project):
    project.train(callbacks=stop_at(1))
    (project.folder / "sums.jsonl").rename(project.folder / "moved.jsonl")
    (project.folder / "sums.jsonl").write_text(json.dumps(SUMS[0]))
    with pytest.raises(UserError, match=r"tasks\.sums\.train: the data.* has changed"):
        project.train()
    assert project.train("tasks.sums.train=moved.jsonl", "train.microbatch_tokens=32")["status"] == "finished"


def test_another_base_under_the_adapters_is_refused(project):
    project.train("model.lora.rank=2", callbacks=stop_at(1))
    tiny_model("granitemoe", initializer_range=0.1).save_pretrained(project.folder / "model")
    with pytest.raises(UserError, match=r"model\.path: the weights differ"):
        project.train("model.lora.rank=2")


def test_a_second_run_in_the_same_folder_is_refused(project):
    def second(_):
        with pytest.raises(UserError, match=r"run is in use by another process"):
            project.train()

    project.train(callbacks=[At(3, second)])
    assert [line["step"] for line in project.metrics()] == list(range(9))


def test_a_folder_with_someone_elses_files_is_not_overwritten(project):
    with pytest.raises(UserError, match=r"would overwrite its config\.yaml"):
        project.train("output=.")


@pytest.mark.parametrize("damage", ["truncated", "foreign index", "newer format"])
def test_a_checkpoint_that_cannot_be_trusted_is_named(project, damage):
    project.train(callbacks=stop_at(3))
    last = project.folder / "run/checkpoints/step-00000003"
    if damage == "truncated":
        os.truncate(last / "__0_0.distcp", 100)
    elif damage == "foreign index":
        size = (last / ".metadata").stat().st_size
        (last / ".metadata").write_bytes(pickle.dumps(fractions.Fraction(1, 2)).ljust(size))
        record = json.loads((last / "checkpoint.json").read_text())  # whoever made that index can also sign it
        record["checksums"] |= checkpoints.checksums([last / ".metadata"])
        (last / "checkpoint.json").write_text(json.dumps(record))
    else:
        (last / "checkpoint.json").write_text('{"format": 3}')
    cause = {"truncated": "bytes that were saved", "foreign index": "fractions.Fraction", "newer format": "Upgrade"}
    with pytest.raises(UserError, match=f"step-00000003.*{cause[damage]}"):
        project.train()
    shutil.rmtree(last)
    assert project.train()["status"] == "finished"
    assert torch.stack([weight.isfinite().all() for weight in project.weights().values()]).all()
