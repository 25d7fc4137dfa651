"""An export is its base with the trained weights changed."""

import os
import shutil
import weakref
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoTokenizer, GenerationConfig

from polymoe.errors import UserError
from polymoe.models.formats import config_files, merged, peft
from polymoe.run.checkpoint.saved_model import SavedModel
from polymoe.run.export import export
from polymoe.store.files import filling
from tests.helpers import bases
from tests.helpers.bases import END, LORA, QUICK, assert_as_trained, layout_of, read_json, stock, stored_in
from tests.helpers.projects import Project, stop_at
from tests.helpers.texts import CHATML, byte_tokenizer
from tests.run.jobs import steady_project, stored


def exported(project, name="out", **options):
    export(project.folder / "run", project.folder / name, **options)
    return project.folder / name


def train_as_format1(project, *overrides):
    """Runs of format 1 recorded nothing of their base, and left its config tied."""
    with pytest.MonkeyPatch.context() as earlier:
        earlier.setattr("polymoe.run.checkpoint.saved_model.save_origin", lambda *_: None)
        earlier.setattr("polymoe.models.pretrained.untie_head", lambda _: None)
        project.train(*QUICK, "train.steps=1", *overrides)


@pytest.fixture(scope="module")
def chatting(tmp_path_factory):
    """A LoRA run that teaches an end of turn at which its base does not stop."""
    project = steady_project(tmp_path_factory.mktemp("chatting"))
    bases.give_chat_template(project)
    project.train(*QUICK, LORA, "cache=cache")
    return project


@pytest.mark.parametrize("kind", [(LORA,), pytest.param((), marks=pytest.mark.slow)], ids=["lora", "full"])
def test_it_has_the_files_names_and_config_of_its_base(tmp_path, kind):
    project, base = Project(tmp_path, "deepseek_v3"), tmp_path / "model"
    bases.add_prediction_layer(project)
    bases.edit_json(base / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    (base / "LICENSE").write_text("terms")
    files, config = {path.name for path in base.iterdir()}, read_json(base / "config.json")
    bases.edit_json(base / "config.json", auto_map={"AutoModel": "modeling.Model"})
    for name in ("modeling.py", "pytorch_model.bin", "consolidated.safetensors.old", "model.gguf", "private.json"):
        (base / name).write_text("{}")
    project.train(*QUICK, *kind)
    out = exported(project)

    assert {path.name for path in out.iterdir()} == files
    assert layout_of(out) == layout_of(base)
    assert read_json(out / "config.json") == config
    for name in ("LICENSE", "tokenizer_config.json"):
        assert (out / name).read_bytes() == (base / name).read_bytes()
    before, after = stored_in(base), stored_in(out)
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert "model.layers.1.mlp.experts.0.up_proj.weight" in changed
    assert not any(name.startswith("model.layers.2") for name in changed)
    assert_as_trained(stock(out), project)


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("qwen3_5_moe", (LORA,)),
        pytest.param("qwen3_5_moe", (), marks=pytest.mark.slow),
        pytest.param("gemma4", (LORA,), marks=pytest.mark.slow),
        pytest.param("gemma4", (), marks=pytest.mark.slow),
    ],
)
def test_a_multimodal_base_keeps_its_class_tower_and_processor(project, family, kind):
    bases.make_multimodal(project, family)
    project.train(*QUICK, *kind)
    base, out = project.folder / "model", exported(project)
    assert layout_of(out) == layout_of(base)
    for name in ("config.json", "preprocessor_config.json"):
        assert read_json(out / name) == read_json(base / name)
    before, after = stored_in(base), stored_in(out)
    assert all(torch.equal(before[name], after[name]) for name in before if "vis" in name or "mtp" in name)
    assert_as_trained(stock(out, AutoModelForImageTextToText), project)
    if kind:
        adapter = exported(project, "adapter", adapter=True)
        assert read_json(adapter / "adapter_config.json")["task_type"] == "CAUSAL_LM"
        assert_as_trained(PeftModel.from_pretrained(stock(base, AutoModelForImageTextToText), adapter), project)
    if kind and family == "qwen3_5_moe":  # and its text model does not run as if it had the adapter
        with pytest.raises(ValueError, match=r"not found|No "):
            PeftModel.from_pretrained(stock(base), adapter)


@pytest.mark.parametrize("fate", ["gone", pytest.param("replaced", marks=pytest.mark.slow)])
def test_without_its_base_the_config_claims_no_prediction_layer(tmp_path, fate, command):
    project, base = Project(tmp_path, "deepseek_v3"), tmp_path / "model"
    bases.add_prediction_layer(project)
    project.train(*QUICK)
    names = {name for name in stored_in(base) if not name.startswith("model.layers.2")}
    shutil.rmtree(base)
    if fate == "replaced":
        bases.add_prediction_layer(Project(tmp_path, "deepseek_v3", initializer_range=0.1))
    status, output, _ = command("export", tmp_path / "run", out := tmp_path / "out")
    assert (status, "is gone or changed" in output) == (0, True)
    assert (set(stored_in(out)), read_json(out / "config.json")["num_nextn_predict_layers"]) == (names, 0)
    assert_as_trained(stock(out), project)


@pytest.mark.slow
def test_without_its_base_a_multimodal_run_is_its_text_model(project):
    bases.make_multimodal(project, "qwen3_5_moe")
    project.train(*QUICK)
    shutil.rmtree(project.folder / "model")
    config = read_json((out := exported(project)) / "config.json")
    assert (config["architectures"], config["mtp_num_hidden_layers"]) == (["Qwen3_5MoeForCausalLM"], 0)
    assert ("vision_config" in config, (out / "preprocessor_config.json").exists()) == (False, False)
    assert_as_trained(stock(out), project)


@pytest.mark.slow
def test_layers_that_the_config_cuts_off_are_left_out(project):
    project.train(*QUICK, "model.config.num_hidden_layers=1")
    out = exported(project)
    assert not any("layers.1" in name for name in stored_in(out))
    assert_as_trained(stock(out), project)


@pytest.mark.slow
def test_the_dtype_in_the_config_is_that_of_the_weights(tmp_path):
    project, base = Project(tmp_path, "deepseek_v3", num_mtp_layers=0), tmp_path / "model"
    wide = {name for name in stored_in(base) if ".gate." in name} | {"model.norm.weight"}
    weights = {name: w if name in wide else w.bfloat16() for name, w in stored_in(base).items()}
    (base / "model.safetensors").unlink()
    torch.save(weights | {"mtp.weight": torch.ones(2).bfloat16()}, base / "pytorch_model.bin")
    bases.edit_json(base / "config.json", dtype=None, torch_dtype="bfloat16")
    project.train(*QUICK, LORA)
    whole, small = exported(project), exported(project, "small", bf16=True)
    assert {name: t.dtype for name, t in stored_in(whole).items()} == dict.fromkeys(
        [*weights, "mtp.weight"], torch.float
    )
    assert {name for name, tensor in stored_in(small).items() if tensor.dtype != torch.bfloat16} == wide
    assert (stock(whole).dtype, stock(small).dtype) == (torch.float32, torch.bfloat16)


@pytest.mark.slow
def test_a_config_with_an_infinite_setting_is_exported(tmp_path):
    project = Project(tmp_path, "nemotron_h")
    train_as_format1(project)
    assert layout_of(out := exported(project)) == layout_of(tmp_path / "model")
    assert stock(out).config.time_step_limit[1] == float("inf")


@pytest.mark.parametrize("upcycled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_format1_run_takes_nothing_from_another_model_in_the_place_of_its_base(tmp_path, upcycled):
    project, base = Project(tmp_path, "llama" if upcycled else "granitemoe"), tmp_path / "model"
    (base / "LICENSE").write_text("terms")
    train_as_format1(project, *["model.upcycle={experts: 4}"] * upcycled)
    first = exported(project, "first")
    assert (first / "LICENSE").exists()
    for number, (name, changes) in enumerate(
        [
            ("config.json", {"rms_norm_eps": 0.1}),
            ("config.json", {"hidden_size": "wide"}),
            ("generation_config.json", {"eos_token_id": 7, "do_sample": True}),
        ]
    ):
        before = (base / name).read_bytes()
        bases.edit_json(base / name, **changes)
        assert "gone or changed" in export(tmp_path / "run", out := tmp_path / str(number)).notes[0]
        assert not (out / "LICENSE").exists()
        assert GenerationConfig.from_pretrained(out) == GenerationConfig.from_pretrained(first)
        (base / name).write_bytes(before)


def test_a_tensor_that_did_not_train_is_copied_only_while_all_of_it_is_unchanged(project):
    bases.edit_weights(project, lambda w: w.update({"mtp.weight": torch.ones(1000)}))
    project.train(*QUICK)
    assert "mtp.weight" in stored_in(exported(project))
    bases.edit_weights(project, lambda w: w["mtp.weight"][-1].zero_())
    assert "mtp.weight" not in stored_in(exported(project, "changed"))
    (project.folder / "model/model.safetensors").write_text("damaged")
    assert "mtp.weight" not in stored_in(exported(project, "damaged"))


@pytest.mark.parametrize("kind", [(LORA,), pytest.param((), marks=pytest.mark.slow)], ids=["lora", "full"])
def test_a_base_whose_config_names_its_weights_is_exported(project, kind):
    base = project.folder / "model"
    (base / "model.safetensors").rename(base / "named.safetensors")
    bases.edit_json(base / "config.json", transformers_weights="named.safetensors")
    project.train(*QUICK, *kind)
    out = exported(project)
    assert layout_of(out) == layout_of(base)
    assert_as_trained(stock(out), project)


@pytest.mark.slow
def test_it_has_the_tokenizer_of_the_run(project):
    byte_tokenizer(CHATML).save_pretrained(project.folder / "instruct")
    project.train(*QUICK, "model.tokenizer=instruct")
    assert AutoTokenizer.from_pretrained(exported(project)).chat_template == CHATML


@pytest.mark.parametrize("kind", [(), pytest.param((LORA,), marks=pytest.mark.slow)], ids=["full", "lora"])
def test_a_head_that_differs_stays_untied_whatever_the_config_says(tmp_path, kind):
    project = steady_project(tmp_path)
    bases.edit_weights(project, lambda w: w.update({"lm_head.weight": w["model.embed_tokens.weight"].roll(1, 0)}))
    straight = project.train(*QUICK, *kind, "output=straight")
    project.train(*QUICK, *kind, callbacks=stop_at(1))
    assert project.train(*QUICK, *kind)["tasks"] == straight["tasks"]
    model = stock(out := exported(project))
    assert read_json(out / "config.json")["tie_word_embeddings"] is False
    assert not torch.allclose(model.lm_head.weight, model.model.embed_tokens.weight, atol=0.1)
    assert_as_trained(model, project)


@pytest.mark.slow
def test_a_format1_run_that_stored_a_separate_head_under_a_tied_config_exports_it(project):
    bases.edit_weights(project, lambda w: w.update({"lm_head.weight": w["model.embed_tokens.weight"].roll(1, 0)}))
    train_as_format1(project)
    assert read_json(project.folder / "run/model/config.json")["tie_word_embeddings"]
    assert torch.equal(stock(exported(project)).lm_head.weight, stored(project, "run")["model.lm_head.weight"])


def test_it_stops_at_the_end_tokens_that_were_trained(chatting, tmp_path, command):
    whole = exported(chatting, tmp_path / "merged")
    assert GenerationConfig.from_pretrained(whole).eos_token_id == stock(whole).config.eos_token_id == [0, END]
    _, output, _ = command("export", chatting.folder / "run", tmp_path / "adapter", "--adapter")
    assert "The base does not stop at </t>" in output
    assert GenerationConfig.from_pretrained(tmp_path / "adapter").eos_token_id == [0, END]


def test_a_run_that_recorded_no_end_tokens_stops_at_those_of_its_tokenizer(project):
    bases.give_chat_template(project)
    train_as_format1(project)
    assert GenerationConfig.from_pretrained(exported(project)).eos_token_id == [0, END]


def test_an_adapter_that_would_lose_a_setting_is_refused(project, command):
    project.train(*QUICK, LORA, "model.config={num_experts_per_tok: 4}")
    status, _, error = command("export", project.folder / "run", project.folder / "out", "--adapter")
    assert (status, "num_experts_per_tok from 2 to 4" in error, "merged" in error) == (2, True, True)
    assert not (project.folder / "out").exists()
    assert_as_trained(stock(exported(project)), project)

    project.train(*QUICK, LORA, "model.config={num_experts_per_tok: 2, attention_dropout: 0.3}", "output=harmless")
    assert command("export", project.folder / "harmless", project.folder / "adapter", "--adapter")[0] == 0


def test_an_adapter_is_as_readable_as_its_other_files_and_has_no_card_of_the_base(project, tmp_path):
    (project.folder / "model/README.md").write_text("base_model: another")
    project.train(*QUICK, LORA)
    exported(project, tmp_path / "out", adapter=True)
    assert len({path.stat().st_mode for path in (tmp_path / "out").iterdir()}) == 1
    assert not (tmp_path / "out/README.md").exists()


def test_a_setting_that_transformers_moves_is_refused_before_weights_load(project, monkeypatch):
    config = read_json(path := project.folder / "model/config.json")
    bases.edit_json(path, rope_parameters=None, rope_theta=config["rope_parameters"]["rope_theta"])
    project.train(*QUICK, LORA, "model.config={rope_theta: 100.0}")
    monkeypatch.delattr(SavedModel, "load")
    with pytest.raises(UserError, match=r"rope_theta from .* to 100\.0.* as a merged model"):
        exported(project, adapter=True)


def spoil_an_expert(monkeypatch):
    write = merged.write_weights

    def spoilt(folder, shards, values):
        write(folder, shards, lambda key: values(key) + (1e-6 if "layers.1.block_sparse_moe.out" in key else 0))

    monkeypatch.setattr(merged, "write_weights", spoilt)


def spoil_the_config(monkeypatch):
    monkeypatch.setattr(config_files, "set_dtype", lambda config, _: config.update(num_experts_per_tok=1))


def spoil_the_adapter(monkeypatch):
    fused = peft._fused
    monkeypatch.setattr(peft, "_fused", lambda *args: ((n, (a, b.roll(1, 1))) for n, (a, b) in fused(*args)))


@pytest.mark.parametrize("spoil", [spoil_an_expert, spoil_the_config, spoil_the_adapter])
def test_a_failed_check_leaves_no_export(chatting, tmp_path, monkeypatch, spoil):
    spoil(monkeypatch)
    with pytest.raises(UserError, match="failed its check"):
        exported(chatting, tmp_path / "out", adapter=spoil is spoil_the_adapter, bf16=spoil is spoil_the_config)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("adapter", [False, True])
def test_the_trained_model_is_freed_before_the_check_loads_one(chatting, tmp_path, monkeypatch, adapter):
    load, load_stock, weights, alive = SavedModel.load, merged.load_stock, [], []

    def noting(*args, **options):
        module = load(*args, **options)
        weights.extend(weakref.ref(weight.untyped_storage()) for weight in module.parameters())
        return module

    def counting(*args, **options):
        alive.append(sum(weight() is not None for weight in weights))
        return load_stock(*args, **options)

    monkeypatch.setattr(SavedModel, "load", noting)
    monkeypatch.setattr(peft if adapter else merged, "load_stock", counting)
    exported(chatting, tmp_path / "out", adapter=adapter)
    assert (bool(weights), alive) == (True, [0])


def test_an_empty_folder_is_filled_and_not_replaced(chatting, tmp_path, monkeypatch, command):
    """So it may be a mount point, which no file can be renamed into from outside, or the working directory."""
    (out := tmp_path / "out").mkdir()
    (out / "lost+found").mkdir()
    identity, parent = out.stat().st_ino, tmp_path.stat().st_mtime_ns
    monkeypatch.chdir(out)
    assert command("export", chatting.folder / "run", ".")[0] == 0
    assert (out.stat().st_ino, tmp_path.stat().st_mtime_ns) == (identity, parent)
    assert set(os.listdir()) == {"lost+found", *os.listdir(chatting.folder / "model")}  # noqa: PTH208
    assert_as_trained(stock(Path()), chatting)


@pytest.mark.parametrize("exists", [False, True])
def test_a_second_export_at_once_is_refused_at_its_start(chatting, tmp_path, monkeypatch, exists):
    out = tmp_path / "out"
    if exists:
        out.mkdir()
    monkeypatch.delattr(SavedModel, "load")
    with filling(out) as draft:
        (draft / "first").touch()
        with pytest.raises(UserError, match="another export is writing it"):
            exported(chatting, out)
    assert sorted(tmp_path.rglob("*")) == [out, out / "first"]


def test_a_folder_beside_it_is_left_alone(chatting, tmp_path):
    (tmp_path / "out.unfinished").mkdir()
    (tmp_path / "out.unfinished/notes.txt").write_text("mine")
    assert load_file(exported(chatting, tmp_path / "out") / "model.safetensors")
    assert (tmp_path / "out.unfinished/notes.txt").read_text() == "mine"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "out.unfinished"]
