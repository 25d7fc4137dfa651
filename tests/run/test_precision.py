"""What `auto` comes to, who keeps it, and what stays in fp32. The processor's instructions are pretended."""

import copy
import json
import pickle
from inspect import signature
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import polymoe
from polymoe.config import load_config
from polymoe.kernels import cpu, linear
from polymoe.models.language_model import LanguageModel
from polymoe.models.norms import fuse_norms
from polymoe.models.precision import keep_norms_and_routers_in_fp32, narrow_exact_weights
from polymoe.models.router_probe import read_output
from polymoe.nn.block import find_blocks
from polymoe.nn.linear import use_kernel_linears
from polymoe.ranks.collectives import Ranks
from polymoe.run import precision
from polymoe.run.evaluate.commands import evaluate_config
from polymoe.run.export import export
from polymoe.run.precision import FP32, Precision
from polymoe.run.session import open_session
from polymoe.run.train.loss import _cross_entropy
from polymoe.tune import search
from polymoe.tune.spec import SearchSpec
from polymoe.tune.study import open_study
from tests.helpers.fixtures import unpack
from tests.helpers.projects import At, Project, edit, stop_at
from tests.helpers.ranks import run_ranks
from tests.helpers.tiny import MOE_FAMILIES, randomize, some_tokens, tiny_model

MIXED, NARROW = Precision(True, torch.float32), Precision(True, torch.bfloat16)
LORA, QUICK = "model.lora.rank=2", ("train.steps=2", "train.tokens_per_step=32", "eval.max_examples=2")


def pretend(patch, is_fast):
    """Tiny models count as wide enough."""
    patch.setattr(precision, "has_fast_bf16", lambda _: is_fast)
    patch.setattr(precision, "_MIN_CPU_WIDTH", 0)


def stored_in(dtype, folder, family="granitemoe"):
    project = Project(folder, family)
    polymoe.load(folder / "model", dtype).save_pretrained(folder / "model")
    return project


def chosen(config, *overrides, **job):
    with open_session(load_config(config, overrides), quiet=True, **job) as session:
        return session.placement.precision


def recorded(run):
    return json.loads((run / "run.json").read_text())["defaults"]["train"]["precision"]


@pytest.mark.parametrize(
    ("dtype", "frozen"), [(torch.bfloat16, NARROW), (torch.float32, FP32), (torch.float16, FP32)], ids=str
)
def test_auto_takes_bf16_on_a_cpu_unless_it_would_round_the_base(tmp_path, monkeypatch, dtype, frozen):
    config = stored_in(dtype, tmp_path).config
    pretend(monkeypatch, True)
    assert chosen(config, LORA, training=True) == chosen(config) == frozen
    assert chosen(config, training=True) == chosen(config, gradients=True) == MIXED
    assert chosen(config, "train.precision=fp32", training=True) == FP32
    pretend(monkeypatch, False)
    assert chosen(config, LORA, training=True) == chosen(config, training=True) == FP32
    assert chosen(config, LORA, "train.precision=bf16", training=True) == NARROW


@pytest.mark.skipif(not cpu.is_compiled(torch.float32), reason="needs the compiled kernel")
def test_without_gradients_fp32_holds_weights_in_bf16_only_if_no_value_changes(tmp_path, monkeypatch):
    config = stored_in(torch.bfloat16, tmp_path).config
    weights = load_file(path := tmp_path / "model/model.safetensors")
    inexact = max(name for name, weight in weights.items() if weight.ndim == 3)
    save_file(weights | {inexact: weights[inexact].float() * 1.001}, path)
    with open_session(load_config(config, ["train.precision=fp32"]), quiet=True) as session:
        model = session.load_model(["any"]).module
    stacks = [weight.dtype for weight in model.parameters() if weight.ndim == 3]
    assert (stacks.count(torch.float32), stacks.count(torch.bfloat16)) == (1, len(stacks) - 1)
    assert model.model.layers[0].self_attn.q_proj.weight.dtype == torch.bfloat16
    wide, tokens = polymoe.load(tmp_path / "model"), some_tokens()
    use_kernel_linears(wide)
    fuse_norms(wide)
    monkeypatch.setattr(linear, "_LEAST_WORK", 0)
    with torch.no_grad():
        assert torch.equal(model(tokens).logits, wide(tokens).logits)
    assert not chosen(config, LORA, training=True).narrows


@pytest.mark.parametrize("family", MOE_FAMILIES)
@torch.no_grad()
def test_narrowed_weights_give_the_logits_of_wide_ones(tmp_path, family):
    tiny_model(family).bfloat16().save_pretrained(tmp_path)
    model, tokens = polymoe.load(tmp_path), some_tokens()
    expected = model(tokens).logits
    use_kernel_linears(model)
    narrow_exact_weights(model)
    assert torch.bfloat16 in {weight.dtype for weight in model.parameters() if weight.ndim == 2}
    torch.testing.assert_close(model(tokens).logits, expected)


def test_a_weight_that_the_family_reads_itself_stays_wide():
    use_kernel_linears(model := tiny_model("nemotron_h").bfloat16().float())
    narrow_exact_weights(model)
    dtypes = {name.split(".")[-2]: weight.dtype for name, weight in model.named_parameters() if weight.ndim == 2}
    assert (dtypes["out_proj"], dtypes["gate"], dtypes["q_proj"]) == (torch.float32, torch.float32, torch.bfloat16)


def test_a_model_in_bf16_has_its_fp32_weights_as_stored_and_runs_and_pickles_for_a_callback(tmp_path):
    config = stored_in(torch.bfloat16, tmp_path).config
    weights = load_file(path := tmp_path / "model/model.safetensors")
    wide = {name: weight.float() * 1.001 for name, weight in weights.items() if "router" in name or "norm" in name}
    save_file(weights | wide, path)
    with open_session(load_config(config, [LORA, "train.precision=bf16"]), training=True, quiet=True) as session:
        model = session.load_model(["any"]).module
    stored, tokens = polymoe.load(tmp_path / "model"), some_tokens()
    names = [name for name, _ in stored.named_parameters() if "router" in name or "norm" in name]
    assert len(names) == len(wide)
    assert all(torch.equal(model.get_parameter(name), stored.get_parameter(name)) for name in names)
    with torch.no_grad():
        logits = model(tokens).logits
        assert (logits.dtype, torch.is_autocast_enabled("cpu")) == (torch.bfloat16, False)
        assert torch.equal(model.base_model(tokens)[0], model(tokens, output_hidden_states=True).hidden_states[-1])
    pickle.dumps(model.get_input_embeddings())


@pytest.mark.parametrize("entry", ["", "model"])
def test_an_interrupted_model_in_bf16_leaves_autocast_and_its_cache_of_weights(entry):
    keep_norms_and_routers_in_fp32(model := tiny_model("granitemoe").bfloat16())
    model.model.layers[1].register_forward_pre_hook(Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        model.get_submodule(entry)(some_tokens())
    assert not torch.is_autocast_enabled("cpu")
    layer = torch.nn.Linear(1, 1, bias=False)
    for value in (1, 2):
        torch.nn.init.constant_(layer.weight, value)
        with torch.autocast("cpu"):
            assert layer(torch.ones(1)).item() == value


def test_a_model_in_bf16_keeps_its_signature_and_a_copy_of_it_is_independent():
    model = tiny_model("granitemoe").bfloat16()
    before = signature(model.forward)  # generation reads it
    keep_norms_and_routers_in_fp32(model)
    twin = copy.deepcopy(model)
    torch.nn.init.zeros_(twin.model.norm.weight)
    assert signature(model.forward) == signature(twin.forward) == before
    assert [bool(module(some_tokens()).logits.any()) for module in (model, twin)] == [True, False]


def test_an_embedding_with_a_norm_is_no_norm():
    model = tiny_model("granitemoe").bfloat16()
    model.get_input_embeddings().__class__ = type("NormedEmbedding", (torch.nn.Embedding,), {})
    keep_norms_and_routers_in_fp32(model)
    assert model.get_input_embeddings().weight.dtype == model(some_tokens()).logits.dtype == torch.bfloat16


def test_auto_leaves_a_narrow_model_in_fp32(project, monkeypatch):
    monkeypatch.setattr(precision, "has_fast_bf16", lambda _: True)
    assert chosen(project.config, "model.config.hidden_size=256", training=True) == FP32
    assert chosen(project.config, "model.config.hidden_size=512", training=True) == MIXED


@pytest.mark.parametrize("is_fast", [True, False])
def test_a_run_keeps_its_precision_on_another_processor(tmp_path, monkeypatch, is_fast):
    project, run = stored_in(torch.bfloat16, tmp_path), tmp_path / "run"
    pretend(monkeypatch, is_fast)
    project.train(LORA, *QUICK, callbacks=stop_at(1))
    pretend(monkeypatch, not is_fast)
    dtypes = []
    note = At(2, lambda state: dtypes.append(state.model.lm_head.weight.dtype))
    summary = project.train(LORA, *QUICK, callbacks=[note])
    assert (recorded(run), *dtypes) == (("bf16", torch.bfloat16) if is_fast else ("fp32", torch.float32))

    assert chosen(project.config, run=run).bf16 == (is_fast and cpu.is_compiled(torch.bfloat16))
    pretend(monkeypatch, True)
    scores = evaluate_config(load_config(project.config, QUICK), run)
    assert scores["sums"]["loss"] == pytest.approx(summary["tasks"]["sums"]["after"], rel=1e-6)


@pytest.mark.parametrize("log", [None, "GraniteMoeForCausalLM on cpu, fp32: 2 MoE layers of 4 experts."])
def test_a_released_run_on_a_cpu_stays_in_fp32(tmp_path, monkeypatch, log):
    unpack("format1-full", tmp_path)
    edit(tmp_path / "run/config.yaml", "device: cpu", "device: auto")
    if log:
        (tmp_path / "run/log.txt").write_text(log)
    pretend(monkeypatch, True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(log))
    assert chosen(tmp_path / "config.yaml", training=True) == FP32
    assert chosen(tmp_path / "config.yaml", run=tmp_path / "run", gradients=True) == FP32
    assert chosen(tmp_path / "config.yaml", "output=new", training=True) == MIXED


def test_new_trials_of_a_released_search_stay_in_fp32(tmp_path):
    unpack("format1-search", tmp_path)
    with open_study(SearchSpec.of(load_config(tmp_path / "config.yaml"), tmp_path / "config.yaml", 1)) as study:
        assert search._as_begun(study).trial_config(2, {}).train.precision == "fp32"


def on_unlike_processors(project):
    with pytest.MonkeyPatch.context() as patch:
        pretend(patch, Ranks.world().rank == 0)
        unlike = chosen(project.config, training=True)
        pretend(patch, True)
        scores = evaluate_config(load_config(project.config, [*QUICK, "parallel.shard=true"]))
        return unlike, chosen(project.config), scores["sums"]["loss"]


@pytest.mark.slow
def test_ranks_take_bf16_only_if_all_have_it(tmp_path):
    project = stored_in(torch.bfloat16, tmp_path)
    loss = evaluate_config(load_config(project.config, [*QUICK, "train.precision=bf16"]))["sums"]["loss"]
    assert run_ranks(2, on_unlike_processors, project) == [(FP32, NARROW, pytest.approx(loss, rel=1e-3))] * 2


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe", "gpt_oss", "deepseek_v3"])
@pytest.mark.parametrize("overrides", [[], [LORA]], ids=["full", "lora"])
def test_norms_routers_and_what_trains_are_fp32(tmp_path, family, overrides):
    project, seen, states = stored_in(torch.bfloat16, tmp_path, family), set(), []

    def check_router(router, inputs, output):
        bias = getattr(router, "bias", None)
        exact = inputs[0].flatten(0, -2).double() @ router.weight.double().T + (0 if bias is None else bias)
        torch.testing.assert_close(read_output(output)[0], exact.float(), rtol=1e-5, atol=1e-5)
        seen.update(("router", part.dtype) for part in output if part.is_floating_point())

    def watch(run):
        states.append(run)
        run.model.lm_head.register_forward_hook(lambda _, __, output: seen.add(("head", output.dtype)))
        for block in find_blocks(run.model):
            block.router.module.register_forward_hook(check_router)
        for name, module in run.model.named_modules():
            if name.endswith(("input_layernorm", "post_attention_layernorm", ".norm")):
                module.register_forward_hook(lambda _, x, y: seen.update(("norm", t.dtype) for t in (*x, y)))

    settings = *QUICK, "train.steps=1", "train.precision=bf16", "monitor.every=1"
    project.train(*settings, *overrides, callbacks=[At(0, watch)])
    assert seen == {("router", torch.float32), ("norm", torch.float32), ("head", torch.bfloat16)}
    moments = [moment for state in states[0].optimizer.state.values() for moment in state.values()]
    weights = [weight for name, weight in states[0].model.named_parameters() if weight.requires_grad or "norm" in name]
    assert {tensor.dtype for tensor in weights + moments} == {torch.float32}


def test_the_loss_of_bf16_logits_is_taken_in_fp32():
    logits, labels = torch.randn(5, 261).bfloat16(), torch.arange(5)
    expected = torch.nn.functional.cross_entropy(logits.double(), labels, reduction="none")
    torch.testing.assert_close(_cross_entropy(logits, labels[:, None], None), expected.float())


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_a_base_held_in_bf16_computes_what_its_fp32_copy_does(tmp_path, family):
    randomize(model := tiny_model(family), "norm.weight")
    model.save_pretrained(tmp_path)
    narrow, tokens = polymoe.load(tmp_path, torch.bfloat16), some_tokens()
    states = []
    for module in (copy.deepcopy(narrow).float(), narrow):
        keep_norms_and_routers_in_fp32(module)
        states.append(LanguageModel(module, autocast=True).hidden(tokens, torch.arange(11).expand(2, -1)))
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_an_export_has_the_stored_base_although_training_rounded_it(project):
    project.train("model.lora={rank: 2, targets: [experts]}", "train.precision=bf16", *QUICK)
    export(project.folder / "run", project.folder / "export")
    base, merged = (load_file(project.folder / name / "model.safetensors") for name in ("model", "export"))
    untrained = [name for name in base if "self_attn" in name or "norm" in name or "router" in name]
    assert untrained
    assert all(torch.equal(merged[name], base[name]) for name in untrained)
