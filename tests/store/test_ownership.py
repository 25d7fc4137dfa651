"""polymoe removes or overwrites only what it wrote."""

import shutil

import pytest

import polymoe
from polymoe import UserError
from polymoe.config import load_config
from polymoe.store.folder import RunFolder, SearchFolder
from tests.helpers.fixtures import unpack
from tests.helpers.projects import edit, stop_at

SHORT = ("train.steps=1", "monitor.every=0")
GENERATE = "tasks.sums.generate.max_new_tokens=1"
MINE = '{"step": 1, "note": "mine"}\n'


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def put(path, text=MINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def failed_once(path):
    with RunFolder(path).claimed():
        return path


@pytest.mark.parametrize("has_weights", [True, False])
def test_a_base_model_in_the_folder_of_a_failed_run_stays(project, command, has_weights):
    output = failed_once(project.folder / "here")
    shutil.copytree(project.folder / "model", output / "model")
    if not has_weights:
        (output / "model/model.safetensors").unlink()
    before = contents(output / "model")
    status, _, errors = command("train", project.config, "output=here", "model.path=./here/model")
    assert (status, f"{output / 'model'}: exists" in errors) == (2, True)
    assert contents(output / "model") == before


def test_a_run_without_a_checkpoint_replaces_its_own_model_folder_unless_that_has_changed(project):
    for _ in range(2):
        project.train(*SHORT)
        shutil.rmtree(project.folder / "run/checkpoints")
    notes = put(project.folder / "run/model/notes.txt")
    with pytest.raises(UserError, match="run/model: exists"):
        project.train(*SHORT)
    assert notes.read_text() == MINE


@pytest.mark.parametrize("is_upgraded", [False, True])
def test_a_model_folder_of_format_1_is_replaced_only_if_it_has_no_other_file(tmp_path, is_upgraded):
    unpack("format1-preformatted", tmp_path)
    folder = RunFolder(tmp_path / "run")
    shutil.rmtree(folder.checkpoints.folder)
    if is_upgraded:
        folder.note(defaults={})
    folder.require_own_files()
    put(folder.model / "notes.txt")
    with pytest.raises(UserError, match="run/model: exists"):
        folder.require_own_files()


def test_a_copy_of_another_runs_files_is_not_a_failed_runs_own(tmp_path):
    unpack("format1-preformatted", tmp_path)
    folder = RunFolder(failed_once(tmp_path / "here"))
    shutil.copytree(tmp_path / "run/model", folder.model)
    shutil.copy(tmp_path / "run/config.yaml", folder.config)
    with pytest.raises(UserError, match="here/model: exists"):
        folder.require_own_files()


@pytest.mark.parametrize(
    "name",
    [
        "config.yaml",
        "run.json",
        "summary.json",
        "metrics.jsonl",
        "report.html",
        "predictions/step-00000004.jsonl",
        "checkpoints/step-00000002/notes.txt",
    ],
)
def test_a_users_file_where_a_run_would_write_is_refused_before_weights_load(project, name):
    (project.folder / "model/model.safetensors").unlink()
    text = project.config.read_text() if name == "config.yaml" else MINE
    path = put(failed_once(project.folder / "run") / name, text)
    with pytest.raises(UserError, match=f"run/{name.removesuffix('/notes.txt')}: .*another output"):
        project.train()
    assert path.read_text() == text


def test_a_users_files_beside_and_inside_checkpoints_outlast_pruning_and_export(project, command):
    settings, run = ("checkpoint.keep=1", "eval.every=0", "train.steps=4", "monitor.every=0"), project.folder / "run"
    project.train(*settings, callbacks=stop_at(2))
    shutil.copytree(run / "checkpoints/step-00000002", run / "checkpoints/step-2")
    shutil.copytree(run / "checkpoints/step-00000002", run / "checkpoints/step-00000003.unfinished")  # by a kill
    names = ["checkpoints/step-00000002/notes.txt", "checkpoints/step-00000004.unfinished/a", "model.unfinished/a"]
    names += ["config.yaml.unfinished", "predictions/mine.jsonl", ".visible-notes", "../export.unfinished/a"]
    paths = [put(run / name) for name in names]
    project.train(*settings)
    assert command("export", run, project.folder / "export")[0] == 0
    assert [path.read_text() for path in paths] == [MINE] * len(paths)
    assert [checkpoint.step for checkpoint in RunFolder(run).checkpoints.all()] == [4]
    assert list(paths[0].parent.iterdir()) == [paths[0]]
    assert not (run / "checkpoints/step-00000003.unfinished").exists()
    RunFolder(run).checkpoints.remove_all()
    assert project.checkpoints() == ["step-00000002", "step-00000004.unfinished", "step-2"]


def test_predictions_replace_only_predictions(project, command):
    prompts, out = project.folder / "sums_eval.jsonl", project.folder / "out.jsonl"
    default = put(project.folder / "run/evaluation/predictions.jsonl")
    before = contents(project.folder)
    for arguments in (
        ("predict", project.config, prompts, project.config),
        ("predict", project.config, prompts, project.folder / "model/model.safetensors"),
        ("eval", project.config, "--predictions", project.folder / "model/config.json"),
        ("eval", project.config),
    ):
        status, _, errors = command(*arguments, GENERATE)
        assert (status, "exists, and is no earlier output" in errors) == (2, True)
    assert before.items() <= contents(project.folder).items()
    default.unlink()
    for _ in range(2):
        assert command("predict", project.config, prompts, out, GENERATE)[0] == 0
    assert command("eval", project.config, "--predictions", out, GENERATE)[0] == 0
    assert '"reference"' in out.read_text()
    edit(out, '"reference"', '"grade": 1, "reference"')
    assert command("predict", project.config, prompts, out, GENERATE)[0] == 2
    assert '"grade"' in out.read_text()


def test_graded_predictions_of_the_checkpoints_step_do_not_stop_a_resume(project):
    settings = ("train.steps=2", "eval.every=1", "monitor.every=0", GENERATE)
    project.train(*settings, callbacks=stop_at(1))
    edit(graded := RunFolder(project.folder / "run").predictions(1), '"reference"', '"grade": 1, "reference"')
    assert project.train(*settings)["status"] == "finished"
    assert '"grade"' in graded.read_text()


def test_reports_and_searches_replace_only_their_own(project):
    run, page = failed_once(project.folder / "run"), put(project.folder / "index.html", "<!doctype html>")
    put(run / "metrics.jsonl", '{"step": 0}\n')
    with pytest.raises(UserError, match=r"index\.html: exists"):
        polymoe.write_report(run, page)
    assert page.read_text() == "<!doctype html>"
    assert polymoe.write_report(run) == polymoe.write_report(run)
    search = SearchFolder(load_config(project.config).output)
    search.open()
    for path in (search.best, search.report):
        put(path)
        with pytest.raises(UserError, match=f"{path.name}: exists"):
            search.open()
        path.unlink()
