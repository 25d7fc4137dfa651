"""Folders that earlier versions wrote still open, and go on as they would have then. See tests/fixtures/write.py."""

import json
import shutil
from pathlib import Path

import pytest

import polymoe
from polymoe.config import load_config
from polymoe.evidence.history import History
from polymoe.store.folder import RunFolder
from polymoe.tune import search
from polymoe.tune.spec import SearchSpec
from polymoe.tune.study import open_study
from tests.helpers.fixtures import NAMES, unpack
from tests.helpers.projects import At, edit, stop_at

TOLERANCE = {"rel": 1e-4, "abs": 1e-5}


def eval_losses(command, *arguments):
    status, output, errors = command("eval", *arguments, "--json")
    assert status == 0, errors
    return {f"eval/loss/{name}": score["loss"] for name, score in json.loads(output)["tasks"].items()}


def as_stored(line):
    return pytest.approx({key: value for key, value in line.items() if key.startswith("eval/loss/")}, **TOLERANCE)


def assert_history(run, expected):
    """Later versions may log more."""
    for text, line in zip((run / "metrics.jsonl").read_text().splitlines(), expected, strict=True):
        assert {key: json.loads(text)[key] for key in line} == pytest.approx(line, **TOLERANCE)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "format1-chats"])
def test_a_stored_run_is_reported_evaluated_and_exported(name, tmp_path, command):
    expected = unpack(name, tmp_path)
    run, config, line = tmp_path / expected["run"], tmp_path / "config.yaml", expected["history"][expected["step"]]
    page = polymoe.write_report(run).read_text(encoding="utf-8")
    assert f"{line['eval/loss/sums']:.2f}" in page.partition("<main>")[2].partition("</main>")[0]
    assert History.load(RunFolder(run).monitor_file()).evidence.num_steps == expected["step"]
    as_then = [f"train.seq_len={load_config(run / 'config.yaml').train.seq_len or 'null'}"]
    as_then += ["tasks.turns.special_tokens=keep"] * (name == "format1-preformatted")
    assert eval_losses(command, config, "--checkpoint", run) == as_stored(line)
    assert command("export", run, tmp_path / "new")[0] == 0
    assert eval_losses(command, config, *as_then, "model={path: new}") == as_stored(line)


@pytest.mark.parametrize("name", [name for name in NAMES if "search" not in name and name != "format1-chats"])
def test_a_stored_run_resumes(name, tmp_path):
    expected = unpack(name, tmp_path)
    assert polymoe.train(tmp_path / "config.yaml", quiet=True)["status"] == "finished"
    assert_history(tmp_path / "run", expected["history"])
    assert History.load(RunFolder(tmp_path / "run").monitor_file()).evidence.num_steps == 6
    assert f"Resuming after step {expected['step']}." in (tmp_path / "run/log.txt").read_text(encoding="utf-8")
    assert load_config(tmp_path / "run/config.yaml").train.microbatch_tokens == 1024


@pytest.mark.parametrize("name", ["format1-defaults-full", pytest.param("format1-upcycled", marks=pytest.mark.slow)])
def test_old_defaults_outlast_a_crash_and_the_first_new_checkpoint(name, tmp_path):
    expected, config = unpack(name, tmp_path), tmp_path / "config.yaml"
    with pytest.raises(ZeroDivisionError):
        polymoe.train(config, callbacks=[At(4, lambda _: 1 / 0)], quiet=True)
    polymoe.train(config, callbacks=stop_at(4), quiet=True)
    polymoe.train(config, quiet=True)
    assert_history(tmp_path / "run", expected["history"])


def test_an_old_run_refuses_settings_that_are_given_now_and_an_edited_base(tmp_path, command):
    unpack("format1-defaults-full", tmp_path)

    def refusal(*overrides):
        status, _, errors = command("train", tmp_path / "config.yaml", *overrides, "--dry-run")
        assert status == 2
        return errors

    assert "model.lora: found" in refusal("model.lora={}")
    assert "train.seq_len: found None" in refusal("train.seq_len=null")
    assert "train.balance_coefficient: found 0.02" in refusal("train.balance_coefficient=0.02")
    assert "tasks.sums.eval: was removed" in refusal("tasks.sums.eval=null")
    edit(tmp_path / "model/config.json", '"rms_norm_eps": 1e-06', '"rms_norm_eps": 0.1')
    assert "its config.json has rms_norm_eps 0.1" in refusal()
    edit(tmp_path / "run/config.yaml", "decay: cosine", "decay: constant")
    assert "train.lr or the schedule was edited" in refusal("train.decay=constant")
    edit(tmp_path / "run/config.yaml", "steps: 6", "steps: 2")
    assert "train.steps: found 2, but the run" in refusal("train.steps=2")


def test_a_bare_generate_stays_off_in_an_old_run_that_evaluation_steers(tmp_path, command):
    unpack("format1-preformatted", tmp_path)
    edit(tmp_path / "run/config.yaml", "target: null", "target: {loss: 0.001}")
    edit(tmp_path / "config.yaml", "chat: false", "chat: false\n    target: {loss: 0.001}\n    generate:")
    status, _, errors = command("train", tmp_path / "config.yaml", "--dry-run")
    assert status == 0, errors


def test_predict_and_inspect_read_special_tokens_as_the_old_run_did(tmp_path, command):
    unpack("format1-preformatted", tmp_path)
    config, turns, run = tmp_path / "config.yaml", tmp_path / "turns.jsonl", ("--checkpoint", tmp_path / "run")
    predict = ("predict", config, turns, tmp_path / "out.jsonl", "--task", "turns")
    predict += ("tasks.turns.generate.max_new_tokens=1",)
    assert "the name of a special token" in command(*predict)[2]
    for arguments in (predict, (*predict, "tasks.turns.train=gone.jsonl"), ("inspect", config)):
        status, _, errors = command(*arguments, *run)
        assert status == 0, errors


@pytest.mark.parametrize("has_cache", [True, False])
def test_an_old_run_goes_on_with_corrected_tokens_and_says_so(tmp_path, has_cache):
    expected, folder = unpack("format1-chats", tmp_path), RunFolder(tmp_path / "run")
    if not has_cache:
        shutil.rmtree(tmp_path / "cache")
    old = folder.checkpoint()
    summary = polymoe.train(tmp_path / "config.yaml", quiet=True)
    notes = {line.partition(":")[0]: line for line in folder.log.read_text().splitlines() if "goes on with" in line}
    corrected = {"tasks.sums", "tasks.chats", "tasks.prices", "tasks.counts"}
    assert corrected <= notes.keys()
    assert {task for task, note in notes.items() if "cannot rule out" in note} == (set() if has_cache else corrected)
    assert "not comparable" in notes["tasks.chats"]
    assert (summary["status"], summary["best_step"], summary["tasks"]["chats"]["before"]) == ("finished", 6, None)

    lines = [json.loads(line) for line in folder.metrics.path.read_text().splitlines()]
    assert lines[3]["eval/loss"] == pytest.approx(expected["history"][3]["eval/loss"])
    before, after = (checkpoint.state["mixture"]["taken"] for checkpoint in (old, folder.checkpoint()))
    assert all(after[task] > before[task] for task in before)
    assert lines[3]["train/epochs/counts"] == before["counts"] / 3
    assert lines[6]["train/epochs/counts"] == after["counts"] / 4  # with the row "total"


@pytest.mark.parametrize(
    ("name", "has_cache", "file", "old", "new"),
    [
        ("format1-chats", True, "chats.jsonl", "a 0", "a 7"),
        ("format1-chats", True, "prices.jsonl", "2", "3"),
        ("format1-chats", False, "letters.txt", "a a a a", "a a a b"),
        ("format1-chats", False, "prices.jsonl", "}", '}\n{"price": 5}'),
        ("format1-chats", False, "model/chat_template.jinja", "> {{", "> = {{"),
        ("format1-defaults-lora", False, "sums.jsonl", '"a": "8"', '"a": "9"'),
    ],
)
def test_an_edit_of_an_old_runs_data_is_refused(tmp_path, name, has_cache, file, old, new):
    unpack(name, tmp_path)
    if not has_cache:
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    edit(tmp_path / file, old, new)
    task = "sums" if "template" in file else Path(file).stem
    with pytest.raises(polymoe.UserError, match=rf"tasks\.{task}\.train: the data, or its tokenizer, has changed"):
        polymoe.train(tmp_path / "config.yaml", quiet=True)


def test_new_trials_of_an_old_search_have_its_balance_loss(tmp_path):
    unpack("format1-search", tmp_path)
    with open_study(SearchSpec.of(load_config(tmp_path / "config.yaml"), tmp_path / "config.yaml", 1)) as study:
        assert search._as_begun(study).trial_config(2, {}).train.balance_coefficient == 0.01
        assert search._as_begun(study).trial_config(2, {}).train.microbatch_tokens == 1024


def test_a_stored_native_export_loads(tmp_path, command):
    expected = unpack("format1-upcycled", tmp_path)
    assert json.loads((tmp_path / "export/config.json").read_text())["model_type"] == "polymoe"
    assert isinstance(polymoe.load(tmp_path / "export").model.layers[0].mlp, polymoe.MoE)
    losses = eval_losses(command, tmp_path / "config.yaml", "model={path: export}")
    assert losses == as_stored(expected["history"][expected["step"]])


@pytest.mark.parametrize("name", ["format1-search", pytest.param("format2-search", marks=pytest.mark.slow)])
def test_a_stored_study_has_its_trials_and_its_best_config_trains(name, tmp_path, command, monkeypatch):
    expected = unpack(name, tmp_path)
    (tmp_path / "run/best.yaml").unlink()
    status, output, errors = command("tune", tmp_path / "config.yaml")
    assert (status, errors) == (0, "")
    assert f"The best is trial {expected['run'][-1]}," in output
    assert (tmp_path / "run/search.html").exists()
    monkeypatch.chdir(tmp_path)  # where the stored paths lead
    summary = polymoe.train(load_config(tmp_path / "run/best.yaml"), quiet=True)
    assert_history(Path(summary["output"]), expected["history"])


@pytest.mark.slow
def test_a_stored_search_goes_on(tmp_path, command):
    expected = unpack("format1-search", tmp_path)
    assert command("tune", tmp_path / "config.yaml", "tune.trials=3")[0] == 0
    assert sorted(path.name for path in tmp_path.glob("run/search/trial-*")) == ["trial-0", "trial-1", "trial-2"]
    assert_history(tmp_path / expected["run"], expected["history"])
