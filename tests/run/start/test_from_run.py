"""A job may start from a run, and then lives without it."""

import json
import shutil
from functools import partial

import pytest
from transformers import AutoTokenizer

from polymoe.config import load_config
from polymoe.run.export import export
from polymoe.store.folder import RunFolder
from tests.helpers.bases import END, add_prediction_layer, give_chat_template, layout_of, read_json, stock
from tests.helpers.fixtures import unpack
from tests.helpers.projects import Project, edit, stop_at
from tests.helpers.tiny import tiny_model
from tests.run.jobs import steady_project
from tests.run.start.starting import QUICK, assert_same_logits, at_start, refusal, trained

slow = partial(pytest.param, marks=pytest.mark.slow)

FROM, LORA = "model.path=run", "model.lora={rank: 2, alpha: 6, layers: [1]}"
WIDER = "model.lora={rank: 3, alpha: 2, layers: null, targets: [attention, experts, router]}"
UPCYCLE = "model.upcycle={experts: 4, shared_expert_size: 4}"


@pytest.mark.parametrize(
    ("family", "first", "then"),
    [
        ("granitemoe", [LORA, "model.new_tokens=grows"], [WIDER, "model.new_tokens=[a, oak]"]),
        slow("olmoe", ["model.new_tokens=grows"], ["model.new_tokens=oak", "model.tokenizer=model"]),
        slow("llama", [UPCYCLE, LORA], []),
        slow("mixtral", ["model.path=model/config.json", LORA], ["model.config.attention_dropout=0.1"]),
        slow("ernie4_5_moe", [LORA, "train.correction_rate=0.1"], []),
    ],
)
def test_a_job_begins_with_the_logits_of_its_source_and_resumes_without_it(tmp_path, family, first, then):
    (project := steady_project(tmp_path, family)).train(*QUICK, *first)
    then = FROM, "train.seed=7", *then
    assert_same_logits(at_start(project, *then)[1], trained(project))

    project.train(*QUICK, *then, "output=straight")
    project.train(*QUICK, *then, "output=next", callbacks=stop_at(1))
    shutil.rmtree(tmp_path / "run")
    project.train(*QUICK, *then, "output=next")
    project.assert_same_runs("straight", "next")
    if export(tmp_path / "next", tmp_path / "out").obstacle is None:
        assert_same_logits(stock(tmp_path / "out"), trained(project, "next"))


@pytest.mark.parametrize("name", ["format1-lora", slow("format1-full"), slow("format1-upcycled")])
def test_a_run_of_the_first_release_is_a_source(tmp_path, name):
    """It begins with the eval losses that that release logged."""
    stored, project = unpack(name, tmp_path), object.__new__(Project)
    step, history = stored["step"], stored["history"]
    project.folder, project.config = tmp_path, tmp_path / "config.yaml"
    at_start(project, FROM, "model.new_tokens=oak")  # its base is known by a fingerprint, also with more rows
    project.train(*QUICK, FROM, "eval={}", "output=next")
    expected = {key: loss for key, loss in history[step].items() if key.startswith("eval/loss")}
    assert {key: project.metrics("next")[0][key] for key in expected} == pytest.approx(expected, rel=1e-4)
    assert f"step {step} of the run" in RunFolder(tmp_path / "next").checkpoint().state["base"]["start"]["description"]
    export(tmp_path / "next", tmp_path / "out", adapter=name == "format1-lora")


@pytest.fixture(scope="module")
def _source(tmp_path_factory):
    project = steady_project(tmp_path_factory.mktemp("source"))
    give_chat_template(project)
    project.train(*QUICK, LORA, "cache=cache")
    return project.folder


@pytest.fixture
def project(_source, tmp_path):
    project = steady_project(tmp_path)
    shutil.copytree(_source, tmp_path, dirs_exist_ok=True)
    edit(tmp_path / "run/config.yaml", str(_source / "model"), str(tmp_path / "model"))
    return project


def test_every_command_takes_a_run_and_says_so(project, command):
    said = f"The starting point is step 2 of the run {project.folder / 'run'}"
    for name, *more in (["train", "--dry-run"], ["inspect", "inspect.tokens=400"], ["train"]):
        status, output, errors = command(name, project.config, *QUICK, FROM, "output=next", *more)
        assert (status, said in " ".join((output + errors).split())) == (0, True), errors
    stored = load_config(project.folder / "next/config.yaml").model
    assert (stored.path, stored.lora.rank, stored.lora.layers) == (str(project.folder / "run"), 2, [1])
    scores = [command("eval", project.config, *way, "--json")[1] for way in ([FROM], ["--checkpoint", stored.path])]
    assert json.loads(scores[0])["tasks"] == json.loads(scores[1])["tasks"]


@pytest.mark.slow
def test_a_run_keeps_its_start_when_the_source_trains_on_and_finds_a_base_that_moved(project, command):
    then, folder = (*QUICK, FROM, "output=next"), project.folder
    project.train(*then, "output=straight")
    project.train(*then, callbacks=stop_at(1))
    project.train(*QUICK, LORA, "train.steps=3")
    assert "model.lora.rank: found 4" in refusal(command, project, *then, "model.lora.rank=4")
    assert "model.path: found" in refusal(command, project, *then, "model.path=straight")
    project.train(*then)
    project.assert_same_runs("straight", "next")

    shutil.rmtree(folder / "run")
    (folder / "model").rename(folder / "moved")
    assert "Set model.path there to its new place" in refusal(command, project, *then)
    edit(folder / "next/config.yaml", f"path: {folder / 'run'}", f"path: {folder / 'moved'}")
    assert project.train(*then, "model.path=moved", "train.steps=3")["step"] == 3
    export(folder / "next", folder / "out", adapter=True)
    assert read_json(folder / "out/adapter_config.json")["base_model_name_or_path"] == str(folder / "moved")


@pytest.mark.slow
def test_the_end_of_a_turn_that_the_source_learnt_stays_one_down_a_chain(project):
    export(project.folder / "run", project.folder / "adapter", adapter=True)
    for source, output in (("run", "second"), ("second", "third"), ("adapter", "other")):
        project.train(*QUICK, "tasks={words: {train: words.txt}}", f"model.path={source}", f"output={output}")
        notes = export(project.folder / output, out := project.folder / f"{output}-out", adapter=True).notes
        assert read_json(out / "generation_config.json")["eos_token_id"] == [0, END]
        assert any("The base does not stop at" in note for note in notes)


def test_settings_that_would_lose_a_part_of_the_source_are_refused(project, command):
    tokenizer = AutoTokenizer.from_pretrained(project.folder / "model", extra_special_tokens=[])
    tokenizer.save_pretrained(project.folder / "other")
    edit(project.folder / "other/tokenizer.json", '"q":', '"qq":')
    for setting, message in (
        ("model.lora=null", "model.lora: is null, but"),
        ("model.path=run/checkpoints/step-00000002", f"is a checkpoint. Give its run, {project.folder / 'run'},"),
        ("model.lora.rank=1", "model.lora.rank: found 1, but"),
        ("model.lora.targets=[attention]", "model.lora.targets: lacks 'experts'"),
        ("model.lora.layers=[0]", "has adapters in [1]"),
        ("model.config.num_experts_per_tok=1", "model.config.num_experts_per_tok: found 1"),
        ("model.upcycle={}", "model.upcycle:"),
        ("model.tokenizer=other", "model.tokenizer: has other tokens"),
        ("output=run", "To train that run for longer"),
        ("output=run/model/next", "is among the files of model.path"),
        ("output=run/checkpoints/step-00000009", "is among the files of model.path"),
    ):
        assert message in refusal(command, project, FROM, setting)
    tiny_model("granitemoe", hidden_size=32).save_pretrained(project.folder / "model")
    assert "is another model now" in refusal(command, project, FROM)


@pytest.mark.slow
def test_a_full_run_hands_on_what_exports_need_and_is_no_base_for_adapters(tmp_path, command):
    add_prediction_layer(project := steady_project(tmp_path, "deepseek_v3"))
    project.train(*QUICK)
    assert "Export it with `polymoe export`" in refusal(command, project, FROM, LORA)
    project.train(*QUICK, FROM, "output=next")
    shutil.rmtree(tmp_path / "run")
    export(tmp_path / "next", tmp_path / "out")
    assert layout_of(tmp_path / "out") == layout_of(tmp_path / "model")
