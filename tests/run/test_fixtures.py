"""Folders that earlier versions wrote still open, and go on as they would have then. See tests/fixtures/write.py."""

import json
import tarfile
from pathlib import Path

import pytest

import polymoe
from polymoe.config import load_config
from polymoe.monitor.history import History
from polymoe.store.folder import RunFolder

FIXTURES = Path(__file__).parent.parent / "fixtures"
NAMES = sorted(path.stem for path in FIXTURES.glob("*.json"))
TOLERANCE = {"rel": 1e-4, "abs": 1e-5}


def unpack(name, folder):
    with tarfile.open(FIXTURES / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return json.loads((FIXTURES / f"{name}.json").read_text())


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


@pytest.mark.parametrize("name", [name for name in NAMES if name != "chats" and "defaults" not in name])
def test_a_stored_run_is_reported_evaluated_and_exported(name, tmp_path, command):
    expected = unpack(name, tmp_path)
    run, config, line = tmp_path / expected["run"], tmp_path / "config.yaml", expected["history"][expected["step"]]
    page = polymoe.write_report(run).read_text(encoding="utf-8")
    assert f"{line['eval/loss/sums']:.2f}" in page.partition("<main>")[2].partition("</main>")[0]
    assert History.load(RunFolder(run).monitor_file()).evidence.num_steps == expected["step"]
    assert eval_losses(command, config, "--checkpoint", run) == as_stored(line)
    assert command("export", run, tmp_path / "new")[0] == 0
    assert eval_losses(command, config, "model={path: new}") == as_stored(line)


@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("search", "chats")])
def test_a_stored_run_resumes(name, tmp_path):
    expected = unpack(name, tmp_path)
    assert polymoe.train(tmp_path / "config.yaml", quiet=True)["status"] == "finished"
    assert_history(tmp_path / "run", expected["history"])
    assert History.load(RunFolder(tmp_path / "run").monitor_file()).evidence.num_steps == 6
    assert f"Resuming after step {expected['step']}." in (tmp_path / "run/log.txt").read_text(encoding="utf-8")


def test_a_stored_export_of_own_layers_loads(tmp_path, command):
    expected = unpack("upcycled", tmp_path)
    assert json.loads((tmp_path / "export/config.json").read_text())["model_type"] == "polymoe"
    assert isinstance(polymoe.load(tmp_path / "export").model.layers[0].mlp, polymoe.MoE)
    losses = eval_losses(command, tmp_path / "config.yaml", "model={path: export}")
    assert losses == as_stored(expected["history"][expected["step"]])


def test_a_stored_study_has_its_trials_and_its_best_config_trains(tmp_path, command, monkeypatch):
    expected = unpack("search", tmp_path)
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
    expected = unpack("search", tmp_path)
    assert command("tune", tmp_path / "config.yaml", "tune.trials=3")[0] == 0
    assert sorted(path.name for path in tmp_path.glob("run/search/trial-*")) == ["trial-0", "trial-1", "trial-2"]
    assert_history(tmp_path / expected["run"], expected["history"])
