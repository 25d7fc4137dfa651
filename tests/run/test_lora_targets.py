"""Whole jobs with each LoRA target, chosen layers, dropout and new tokens, and their exports in stock libraries."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from transformers import AutoModelForImageTextToText, AutoTokenizer

from polymoe.config import load_config
from polymoe.errors import UserError
from polymoe.models import loading
from polymoe.run.checkpoint.saved_model import SavedModel
from polymoe.run.evaluate.commands import evaluate_config
from polymoe.run.export import export
from polymoe.run.inspect import inspect
from tests.helpers import bases
from tests.helpers.bases import QUICK, stock
from tests.helpers.projects import stop_at
from tests.helpers.ranks import run_ranks
from tests.helpers.texts import byte_tokenizer, jsonl
from tests.helpers.tiny import VOCAB, some_tokens
from tests.run.jobs import assert_close_runs, steady_project, stored

NEW_TOKENS = "model.new_tokens=[grows, '+7=']"
ALL = "attention, experts, mlp, router, embeddings"
WITHOUT_MLP = ALL.replace(" mlp,", "")


def lora(targets=ALL, **more):
    options = "".join(f", {key}: {value}" for key, value in more.items())
    return f"model.lora={{rank: 2, alpha: 6, targets: [{targets}]{options}}}"


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@torch.no_grad()
def logits(model):
    """The text has the last two tokens of the tokenizer."""
    tokens, size = some_tokens(), min(len(model.get_input_embeddings().weight), VOCAB + 2)
    tokens[:, 2], tokens[:, 5] = size - 1, size - 2
    return model.eval()(input_ids=tokens, use_cache=False).logits


def assert_exports_as_trained(project, adapter=True):
    run = project.folder / "run"
    assert all(factor.any() for name, factor in stored(project, "run").items() if name.endswith(".b"))
    expected = logits(SavedModel.open(run).load(torch.float32))
    export(run, merged := project.folder / "merged")
    torch.testing.assert_close(logits(stock(merged)), expected, rtol=1e-4, atol=1e-4)
    if adapter:
        export(run, folder := project.folder / "adapter", adapter=True)
        peft = AutoPeftModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
        torch.testing.assert_close(logits(peft), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "changes", "settings"),
    [
        ("qwen2_moe", {"mlp_only_layers": [0]}, [lora(), NEW_TOKENS]),
        slow("granitemoe", {}, [lora("experts, router", layers=[1]), NEW_TOKENS]),
        slow("granitemoeshared", {"tie_word_embeddings": True}, [lora(), NEW_TOKENS]),
        slow("granitemoe", {"vocab_size": VOCAB + 3}, [lora(WITHOUT_MLP), NEW_TOKENS]),
        slow("granitemoe", {}, [lora("embeddings")]),
        slow("glm4_moe", {"vocab_size": VOCAB + 3}, [lora("mlp, experts"), NEW_TOKENS]),
        slow("glm4_moe", {}, [lora(layers=[1], dropout=0.1)]),
        slow("gpt_oss", {"vocab_size": VOCAB + 1}, [lora("router", layers=[0]), NEW_TOKENS]),
        slow("mixtral", {}, [lora(WITHOUT_MLP, layers=[1])]),
    ],
)
def test_a_monitored_run_exports_to_transformers_and_peft(tmp_path, family, changes, settings):
    project = steady_project(tmp_path, family, **changes)
    project.train(*QUICK, *settings, "monitor.every=1")
    assert_exports_as_trained(project)
    for folder in ("merged", "adapter") if NEW_TOKENS in settings else ():
        assert AutoTokenizer.from_pretrained(tmp_path / folder).encode("grows+7=") == [VOCAB, VOCAB + 1]


@pytest.mark.slow
def test_tokens_that_had_no_row_train_too(tmp_path):
    """Some tokenizers have more tokens than their model. PEFT would give those random rows."""
    project = steady_project(tmp_path, "qwen3_moe")
    (tokenizer := byte_tokenizer()).add_tokens(["<image>"])
    tokenizer.save_pretrained(tmp_path / "model")
    project.train(*QUICK, lora("experts"), "model.new_tokens=grows")
    assert_exports_as_trained(project)


@pytest.mark.slow
def test_a_text_model_within_a_multimodal_one_exports(tmp_path):
    project = steady_project(tmp_path, "qwen3_moe")
    bases.make_multimodal(project, "gemma4")
    project.train(*QUICK, lora(), NEW_TOKENS)
    expected = logits(SavedModel.open(tmp_path / "run").load(torch.float32))
    export(tmp_path / "run", tmp_path / "merged")
    export(tmp_path / "run", tmp_path / "adapter", adapter=True)
    (base := stock(tmp_path / "model", AutoModelForImageTextToText)).resize_token_embeddings(VOCAB + 2)
    for model in (stock(tmp_path / "merged"), PeftModel.from_pretrained(base, tmp_path / "adapter")):
        torch.testing.assert_close(logits(model), expected, rtol=1e-4, atol=1e-4)


def test_a_new_token_is_learnt_and_no_other_row_changes(tmp_path):
    project = steady_project(tmp_path, "qwen3_moe")
    (tmp_path / "one.jsonl").write_text(jsonl({"q": "<ask>", "a": "<order><end>"}))
    task = "tasks={t: {train: one.jsonl, eval: one.jsonl, prompt: '{q}', response: '{a}'}}"
    settings = "train.steps=30", "train.lr=0.03", "train.tokens_per_step=4", "checkpoint.every=0"
    project.train(*QUICK, task, *settings, "model.lora.rank=8", "model.new_tokens=[<ask>, <order>, <end>]")
    export(tmp_path / "run", merged := tmp_path / "merged")
    model, base, tokenizer = stock(merged), stock(tmp_path / "model"), AutoTokenizer.from_pretrained(merged)
    answer = model.generate(**tokenizer("<ask>", return_tensors="pt"), max_new_tokens=2)
    assert tokenizer.decode(answer[0], skip_special_tokens=True) == "<ask><order><end>"
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        assert torch.equal(model.state_dict()[name][:VOCAB], base.state_dict()[name])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("granitemoe", []),
        ("qwen3_moe", ["model.path=model/config.json", "model.lora.rank=2"]),
        ("llama", ["model.upcycle={experts: 4}", lora("experts, embeddings")]),
    ],
    ids=["full", "from scratch", "upcycled"],
)
def test_new_tokens_resume_and_export_in_other_kinds_of_run(tmp_path, family, settings):
    project, settings = steady_project(tmp_path, family), (*QUICK, NEW_TOKENS, *settings)
    project.train(*settings, "output=straight")
    stop_and_resume(project, settings)
    project.assert_same_runs("straight", "run")
    assert_exports_as_trained(project, adapter=False)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_all_of_it_trains_and_exports_on_packed_experts(tmp_path, precision):
    project = steady_project(tmp_path, "qwen2_moe", hidden_size=32, moe_intermediate_size=32)
    settings = lora(layers=[1], dropout=0.1), NEW_TOKENS, "model.quantize=int4", f"train.precision={precision}"
    stop_and_resume(project, (*QUICK, *settings, "monitor.every=1"))
    assert_exports_as_trained(project, adapter=False)
    export(tmp_path / "run", tmp_path / "adapter", adapter=True)


@pytest.mark.slow
def test_inspect_takes_them_without_a_run(tmp_path):
    config = load_config(steady_project(tmp_path, "glm4_moe").config, [lora(), NEW_TOKENS, "inspect.tokens=200"])
    assert inspect(config).exists()


def stop_and_resume(project, settings):
    project.train(*settings, callbacks=stop_at(1))
    project.train(*settings)


DROPOUT = *QUICK, lora(dropout=0.3), NEW_TOKENS, "train.steps=3", "train.lr=1e-3", "train.balance_coefficient=0.1"
BUSY = "train.recompute=true", "monitor={every: 1, watch: ['']}", "eval.every=1"


def assert_same_training(project, first, second):
    torch.testing.assert_close(stored(project, first), stored(project, second), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_dropout_does_not_depend_on_resuming_measuring_or_recomputing_and_is_off_in_evaluation(tmp_path):
    project = steady_project(tmp_path, "qwen2_moe")
    summary = project.train(*DROPOUT, "output=plain")
    stop_and_resume(project, (*DROPOUT, *BUSY))
    assert_same_training(project, "plain", "run")
    export(tmp_path / "run", tmp_path / "merged")
    scores = evaluate_config(load_config(project.config, [*QUICK, "model.path=merged"]))
    assert scores["sums"]["loss"] == pytest.approx(summary["tasks"]["sums"]["after"], rel=1e-4)


@pytest.mark.slow
def test_balancing_on_a_sketch_drops_the_same_inputs_in_both_passes(tmp_path):
    project = steady_project(tmp_path, "qwen2_moe")
    for mode in ("exact", "sketch"):
        project.train(*DROPOUT, "train.steps=1", f"balance={{method: mgda, mode: {mode}}}", f"output={mode}")
    exact, sketched = (
        torch.cat([t.flatten() for name, t in sorted(stored(project, mode).items()) if name.endswith("exp_avg")])
        for mode in ("exact", "sketch")
    )
    assert (sketched - exact).norm() < 0.05 * exact.norm()


def train_all(project, jobs):
    for settings in jobs:
        stop_and_resume(project, settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes", "adapters"),
    [("granitemoeshared", {"tie_word_embeddings": True}, lora()), ("qwen2_moe", {}, lora("mlp, router", layers=[1]))],
)
def test_two_ranks_train_like_one_under_a_balancer(tmp_path, family, changes, adapters):
    project, layouts = steady_project(tmp_path, family, **changes), ("experts=2", "shard=true")
    settings = *QUICK, adapters, NEW_TOKENS, "train.lr=1e-3", "monitor.every=1", "balance.method=pcgrad"
    project.train(*settings)
    run_ranks(2, train_all, project, [(*settings, f"parallel.{one}", f"output=on-{one[0]}") for one in layouts])
    for layout in layouts:
        assert_close_runs(project, "run", f"on-{layout[0]}")


@pytest.mark.slow
def test_dropout_on_split_experts_does_not_depend_on_overlap_sharding_or_recomputing(tmp_path):
    project = steady_project(tmp_path, "qwen2_moe")
    jobs = {
        "plain": ["parallel={experts: 2, overlap: none}"],
        "postponed": ["parallel={experts: 2, overlap: [weights, resend]}"],
        "busy": ["parallel={experts: 2, overlap: none, shard: true}", *BUSY],
    }
    run_ranks(2, train_all, project, [(*DROPOUT, *own, f"output={name}") for name, own in jobs.items()])
    assert_same_training(project, "plain", "postponed")
    assert_same_training(project, "plain", "busy")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (lora("mlp"), "model.lora: the target 'mlp' reaches nothing.*Choose among attention, experts, router, embed"),
        (lora("router", layers=[2]), "model.lora: layers has 2, but the model's layers are 0 to 1"),
        ("model.new_tokens=[naïve]", "model.new_tokens: this tokenizer would decode"),
    ],
)
def test_a_mistake_is_named_before_data_or_weights_are_read(project, setting, message, monkeypatch):
    monkeypatch.setattr(loading, "load_wide", None)
    monkeypatch.setattr("polymoe.run.model_spec.prepare_tasks", None)
    with pytest.raises(UserError, match=message):
        project.train(setting)
