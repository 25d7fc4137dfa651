"""One folder, one console and one ending for all ranks."""

import ctypes
import os
import signal
import sys
import threading
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import polymoe
from polymoe.config import load_config
from polymoe.data import token_store
from polymoe.ranks import launch
from polymoe.ranks.collectives import Ranks
from polymoe.ranks.launch import RankFailed
from polymoe.ranks.logs import rank_log
from polymoe.run import model_spec
from polymoe.run.checkpoint.saved_model import model_tensors
from polymoe.store.checkpoints import MONITOR_FILE, Checkpoint
from tests.helpers.processes import forked
from tests.helpers.projects import At
from tests.helpers.ranks import run_ranks
from tests.run.jobs import stored

QUICK = "eval.every=0", "checkpoint.every=0", "monitor.every=0", "cache=cache"


def print_in_every_way(word):
    print(f"{word} from Python")
    print(f"{word} from Python's stderr", file=sys.stderr)
    os.write(2, f"{word} from descriptor 2\n".encode())
    ctypes.CDLL(None).puts(f"{word} from C".encode())


def test_prints_are_captured_until_the_log_closes(tmp_path, capfd):
    def fail_in_a_log():
        with rank_log() as log:
            print_in_every_way("early")
            log.move_to(tmp_path / "log.txt")
            print_in_every_way("late")
            print("for the user", file=log.console)
            kept.append(sys.stderr)
            raise KeyError("the end")

    kept = []
    with pytest.raises(KeyError):
        fail_in_a_log()
    print("afterwards", file=kept[0])
    assert capfd.readouterr() == ("for the user\n", "afterwards\n")
    text = (tmp_path / "log.txt").read_text()
    assert (text.count("early from"), text.count("late from"), text.splitlines()[-1]) == (4, 4, "KeyError: 'the end'")


class Noisy(polymoe.Callback):
    """Makes the model print, as another library would. Rank 1 alone stops the run."""

    def __init__(self):
        self.events, self.draws = [], []

    def on_start(self, run):
        print(f"a callback on rank {run.rank}")
        run.optimizer.register_step_post_hook(lambda *_: print_in_every_way(f"rank {run.rank}"))

    def on_step(self, run, metrics):
        self.events.append(run.step)
        self.draws.append(torch.initial_seed())
        if (run.rank, run.step) == (1, 2):
            run.stop()

    def on_checkpoint(self, run, path):
        self.events.append(path)


def train_noisily(project):
    rank, write_store, tokenised = Ranks.world().rank, token_store.write_store, []
    token_store.write_store = lambda *arguments: tokenised.append(write_store(*arguments))
    with (project.folder / f"console-{rank}.txt").open("w") as console:
        for descriptor in (1, 2):
            os.dup2(console.fileno(), descriptor)
    config = load_config(project.config, [*QUICK, f"output=at-12-00-0{2 * rank}"])  # clocks two seconds apart
    summary = polymoe.train(config, callbacks=[noisy := Noisy()])
    sys.stdout.flush()
    return summary, noisy, len(tokenised), dist.is_initialized()


def test_ranks_share_a_folder_and_a_console_and_keep_their_own_logs(project):
    summaries, callbacks, tokenised, still_joined = zip(*run_ranks(2, train_noisily, project), strict=True)
    (folder,) = project.folder.glob("at-*")
    assert (folder.name, summaries[0]["output"], summaries[0]["step"]) == ("at-12-00-00", str(folder), 2)
    assert (summaries[1], sum(tokenised), still_joined) == (summaries[0], 3, (True, True))
    assert callbacks[0].events == callbacks[1].events == [0, 1, 2, folder / "checkpoints/step-00000002"]
    assert len({*callbacks[0].draws[1:], *callbacks[1].draws[1:]}) == 4
    assert [line["step"] for line in project.metrics(folder.name)] == [0, 1, 2]
    assert len(list((folder / "tensorboard").iterdir())) == 1

    first, second = ((project.folder / f"console-{rank}.txt").read_text() for rank in (0, 1))
    assert ("Stopped at step 2" in first, "a callback on rank 0" in first, "rank 0 from" in first) == (
        True,
        True,
        False,
    )
    assert second == ""
    for rank, name in enumerate(["log.txt", "log.rank1.txt"]):
        text = (folder / name).read_text()
        assert (text.count(f"rank {rank} from"), text.count(f"rank {1 - rank} from")) == (8, 0)


def mistakes_of_rank_one(project, mistakes):
    model_spec.load_model = lambda *_, **__: pytest.fail("weights were loaded")
    rank, messages = Ranks.world().rank, []
    (project.folder / f"host-{rank}").mkdir()
    os.chdir(project.folder / f"host-{rank}")
    for overrides in mistakes:
        # This path leads each rank to another folder, as on hosts with their own disks.
        config = load_config(project.config, [*QUICK, "output=/proc/self/cwd/run", *(overrides if rank else ())])
        with pytest.raises(polymoe.UserError) as mistake:
            polymoe.train(config)
        messages.append(str(mistake.value))
    return messages


def test_a_mistake_on_one_rank_is_raised_on_all_before_weights_load(project):
    mistakes = {
        ("tasks.sums.train=nowhere.jsonl",): "tasks.sums.train",
        ("train.lr=0.5",): "train.lr: found 0.01 on rank 0 and 0.5 on rank 1",
        ("tasks.sums.train=sums_eval.jsonl",): "tasks.sums.train: ranks 0 and 1 have different data",
        (): "output: rank 1 does not see the folder /proc/self/cwd/run of rank 0",
    }
    first, second = run_ranks(2, mistakes_of_rank_one, project, list(mistakes))
    assert first == second
    for message, start in zip(first, mistakes.values(), strict=True):
        assert message.startswith(start)


def train_until(project, step, action, *overrides):
    project.train(*QUICK, *overrides, callbacks=[At(step, action)] if Ranks.world().rank else [])


def divide_by_zero(_):
    return 1 / 0


def test_a_failed_rank_ends_training_with_its_traceback_and_the_checkpoint_it_had_begun(project):
    with pytest.raises(RankFailed, match=r"(?s)^Rank 1 failed:.*in divide_by_zero.*division by zero$"):
        forked(partial(train_until, project, 3, divide_by_zero, "checkpoint.every=2", "parallel.experts=2"), 2)
    assert "in divide_by_zero" in (project.folder / "run/log.rank1.txt").read_text()
    assert "Rank 0 gave up waiting for" in (project.folder / "run/log.txt").read_text()
    assert project.checkpoints() == ["step-00000002"]


def signal_twice(_):
    for _ in range(2):  # as a scheduler and then a launcher do
        signal.raise_signal(signal.SIGTERM)


def test_a_signal_to_one_rank_stops_all_with_a_checkpoint(project):
    with pytest.raises(SystemExit, match="143"):
        forked(partial(train_until, project, 2, signal_twice), 2)
    assert (project.checkpoints(), project.metrics()[-1]["step"]) == (["step-00000002"], 2)
    assert "Interrupted after step 2" in (project.folder / "run/log.txt").read_text()


class BlockedWriter(polymoe.Callback):
    """Holds the checkpoint of step 2 back until step 3 is over."""

    def __init__(self, monkeypatch):
        self.release, self.events, save = threading.Event(), [], dcp.FileSystemWriter.write_data
        monkeypatch.setattr(
            dcp.FileSystemWriter, "write_data", lambda *arguments: self.release.wait(60) and save(*arguments)
        )

    def on_step(self, run, metrics):
        self.events.append((run.step, model_tensors(run.model)["model.model.norm.weight"].clone()))
        if run.step == 3:
            assert not (run.config.output / "checkpoints/step-00000002").exists()
            self.release.set()


def test_a_background_save_holds_the_earlier_values(project, monkeypatch):
    settings = *QUICK, "train.steps=4", "checkpoint.every=2"
    project.train(*settings, "output=stopped", callbacks=[At(2, lambda run: run.stop())])
    project.train(*settings, callbacks=[writer := BlockedWriter(monkeypatch)])
    names, values = zip(*writer.events, strict=True)
    assert names == (0, 1, 2, 3, 4)
    assert project.checkpoints() == ["step-00000002", "step-00000004"]
    saved = stored(project, "run", 2)
    assert torch.equal(saved["model.model.norm.weight"], values[2])
    assert not torch.equal(values[3], values[2])
    torch.testing.assert_close(saved, stored(project, "stopped", 2), rtol=0, atol=0)
    first, second = (Checkpoint.read(project.folder / run / "checkpoints/step-00000002") for run in ("run", "stopped"))
    assert first.state == second.state
    assert (first.path / MONITOR_FILE).read_bytes() == (second.path / MONITOR_FILE).read_bytes()


def spoil_writing(how, _):
    dcp.FileSystemWriter.write_data = how


def fill_the_disk(*_):
    raise OSError(28, "No space left on device")


def never_finish(*_):
    threading.Event().wait()


@pytest.mark.parametrize(
    ("how", "timeout", "expected"),
    [
        (fill_the_disk, 120, r"run/checkpoints: cannot be written \(No space left on device\)"),
        (never_finish, 5, r"(?s)^Rank 0 gave up waiting for the other ranks' parts of a checkpoint.*Rank 1 did not"),
    ],
    ids=["full disk", "hang"],
)
def test_one_ranks_failure_to_write_ends_the_job_without_a_checkpoint(project, monkeypatch, how, timeout, expected):
    monkeypatch.setattr(launch, "_SECONDS_AFTER_FAILURE", 1)
    settings = "train.steps=2", "checkpoint.every=1", f"parallel.timeout={timeout}"
    with pytest.raises(polymoe.UserError if how is fill_the_disk else RankFailed, match=expected):
        forked(partial(train_until, project, 0, partial(spoil_writing, how), *settings), 2)
    assert project.checkpoints() == []


def message_of_each_rank(project):
    with pytest.raises(polymoe.UserError) as raised:
        train_until(project, 0, partial(spoil_writing, fill_the_disk), "train.steps=1")
    return Ranks.world().gather(str(raised.value), "the messages")


def test_all_ranks_name_the_same_full_disk(project):
    first, second = forked(partial(message_of_each_rank, project), 2)
    assert first == second
    assert "run/checkpoints: cannot be written" in first
