"""A run keeps what its defaults came to, and knows its own config, base and data."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import polymoe
from polymoe import UserError
from polymoe.config import TrainConfig, load_config
from polymoe.data.encode import Encoder
from polymoe.models.fingerprints import architecture_changes, weights_digest
from polymoe.run.evaluate.commands import evaluate_config
from polymoe.run.train import optimizer, router_losses
from tests.helpers.bases import edit_json
from tests.helpers.projects import Project, edit, stop_at
from tests.helpers.texts import NO_END, byte_tokenizer
from tests.helpers.tiny import tiny_model

LORA = ("model.lora.rank=2", "train.steps=3", "monitor.every=0")


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("stopped"))
    project.train(*LORA, callbacks=stop_at(2))
    return project


@pytest.fixture
def stopped(template, tmp_path):
    shutil.copytree(template.folder, tmp_path, dirs_exist_ok=True)
    project = Project.__new__(Project)
    project.folder, project.config = tmp_path, tmp_path / "config.yaml"
    return project


def test_the_folder_says_what_the_defaults_came_to(template):
    defaults = json.loads((template.folder / "run/run.json").read_text())["defaults"]
    expected = {"precision": "fp32", "warmup_steps": 1, "balance_coefficient": 0.02, "decay": "cosine"}
    assert defaults["train"].items() >= expected.items()
    assert (defaults["model"]["lora"]["alpha"], "lr" in defaults["train"]) == (2, False)


def test_a_later_release_with_other_defaults_ends_the_run_as_it_began(stopped, monkeypatch):
    stopped.train(*LORA, "output=straight")
    monkeypatch.setattr(optimizer, "_DEFAULT_WARMUP_SHARE", 1.0)
    monkeypatch.setattr(router_losses, "stated_balance_coefficient", lambda _: 5.0)
    config = load_config(stopped.config, LORA)
    later = TrainConfig.model_construct(config.train.model_fields_set, **dict(config.train) | {"weight_decay": 0.5})
    polymoe.train(config.model_copy(update={"train": later}), quiet=True)
    stopped.assert_same_runs("straight", "run")


def test_a_free_setting_follows_the_command_on_every_resume(stopped):
    seen = []
    for overrides in (["checkpoint.keep=7"], ["checkpoint.keep=7"], []):
        stopped.train(*LORA, *overrides)
        seen.append(load_config(stopped.folder / "run/config.yaml").checkpoint.keep)
    assert seen == [7, 7, 2]


@pytest.mark.parametrize(
    ("file", "old", "new", "override", "message"),
    [
        ("run/config.yaml", "lr: 0.01", "lr: 0.5", "train.lr=0.5", r"config\.yaml: train\.lr was edited to 0\.5"),
        ("run/config.yaml", "steps: 3", "steps: 1", "train.steps=1", r"train\.steps was edited to 1"),
        ("run/config.yaml", "alpha: null", "alpha: 9", "train.steps=3", r"model\.lora\.alpha was edited"),
        ("run/checkpoints/step-00000002/checkpoint.json", '"lr": 0.01', '"lr": 0.5', "train.lr=0.5", "has changed"),
        ("run/model/config.json", "1e-06", "0.1", "train.steps=3", r"model/config\.json: has changed"),
        ("model/config.json", "1e-06", "0.1", "train.steps=3", r"config\.json has rms_norm_eps 0\.1"),
        ("model/config.json", '"tie_word_embeddings": true', '"tie_word_embeddings": false', "train.steps=3", "tie_w"),
        ("sums.jsonl", "}", ', "unused": 1}', "train.steps=3", r"tasks\.sums\.train: the data"),
        ("sums_eval.jsonl", '"7"', '"8"', "train.steps=3", r"tasks\.sums\.eval: the data"),
    ],
)
def test_an_edit_is_refused_by_name(stopped, file, old, new, override, message):
    edit(stopped.folder / file, old, new)
    with pytest.raises(UserError, match=message):
        stopped.train(*LORA, override)
    assert stopped.metrics()[-1]["step"] == 2


@pytest.mark.parametrize(
    ("override", "message"),
    [("tasks.sums.eval=null", "sums.eval: was removed"), ("tasks.words.eval=words.txt", "words.eval: was added")],
)
def test_an_eval_file_cannot_come_or_go(stopped, override, message):
    with pytest.raises(UserError, match=message):
        stopped.train(*LORA, override)


def test_a_full_run_follows_its_renamed_base_but_not_another_model(tmp_path):
    (tmp_path / "old").mkdir()
    project, settings = Project(tmp_path / "old"), ("train.steps=1", "monitor.every=0", "model.tokenizer=.")
    for file in (project.folder / "model").glob("token*"):
        shutil.copy(file, project.folder)
    project.train(*settings)
    project.folder = project.folder.rename(tmp_path / "new")
    project.config, stored = project.folder / "config.yaml", project.folder / "run/config.yaml"
    for _ in range(2):  # the first writes the new places to the run's config
        assert project.train(*settings)["status"] == "finished"

    base = (project.folder / "model").rename(project.folder / "base")
    edit(stored, "new/model", "new/base")
    assert project.weights()
    assert project.train(*settings, "model.path=./base")["status"] == "finished"
    tensors = load_file(base / "model.safetensors")
    save_file({name: tensor + 1 for name, tensor in tensors.items()}, base / "model.safetensors")
    with pytest.raises(UserError, match=r"model\.path: the weights differ"):
        project.train(*settings, "model.path=./base")
    edit(stored, "new/base", "new/base/config.json")
    with pytest.raises(UserError, match=r"model\.path was edited"):
        project.weights()


@pytest.mark.parametrize("kind", ["model.lora=null", "model.lora.rank=2"])
def test_a_checkpoint_is_evaluated_on_the_stop_tokens_that_it_was_trained_on(project, kind):
    """As in GLM, only the generation config says that the model stops by opening the user's turn."""
    byte_tokenizer(NO_END).save_pretrained(project.folder / "model")
    edit_json(project.folder / "model/generation_config.json", eos_token_id=[0, 2], _from_model_config=False)
    trained = project.train(kind, "train.steps=1", "monitor.every=0")["tasks"]["sums"]["after"]
    scores = evaluate_config(load_config(project.config, [kind]), project.folder / "run")
    assert scores["sums"]["loss"] == pytest.approx(trained, rel=1e-5)


def test_one_changed_bit_of_an_embedding_row_is_refused(stopped):
    tensors = load_file(path := stopped.folder / "model/model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    tensors["model.embed_tokens.weight"].view(torch.int32)[200, 3] ^= 1
    save_file(tensors, path, metadata={"format": "pt"})
    with pytest.raises(UserError, match=r"model\.path: the weights differ"):
        stopped.train(*LORA)


def test_the_same_base_in_other_shards_or_under_a_newer_transformers_is_the_same(tmp_path):
    model = tiny_model("mixtral")
    model.save_pretrained(tmp_path / "whole")
    model.save_pretrained(tmp_path / "shards", max_shard_size="10KB")
    assert len(list(tmp_path.glob("shards/*.safetensors"))) > 1
    assert weights_digest(str(tmp_path / "whole")) == weights_digest(str(tmp_path / "shards"))
    old, new = {"rope": {"theta": 1}}, {"rope": {"theta": 1, "factor": 2}}
    assert list(architecture_changes(old, new, all_keys=False)) == []
    assert list(architecture_changes(old, new, all_keys=True)) == [("rope.factor", None, 2)]


def test_other_tokens_of_the_same_data_are_a_correction(stopped, monkeypatch):
    encode = Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda self, drafts: list(encode(self, drafts))[1:])
    summary = stopped.train(*LORA, "cache=later")
    assert (summary["status"], summary["best_step"]) == ("finished", 3)
    assert "tasks.sums: this polymoe makes other train and eval" in (stopped.folder / "run/log.txt").read_text()
