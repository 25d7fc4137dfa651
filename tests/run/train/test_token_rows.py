"""Under LoRA, a token that the base never learnt can be learnt."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, GenerationConfig

from polymoe.errors import UserError
from polymoe.models.lora import trained_tokens, untrained_tokens
from polymoe.run.checkpoint.saved_model import SavedModel
from polymoe.run.export import export
from polymoe.run.train import train
from tests.helpers import bases
from tests.helpers.bases import END, LORA, QUICK, assert_as_trained, read_json, stock
from tests.helpers.projects import stop_at
from tests.helpers.ranks import run_ranks
from tests.helpers.texts import jsonl
from tests.helpers.tiny import tiny_model
from tests.run.jobs import assert_close_runs, steady_project, stored


def base_with_chat_tokens(folder, family="qwen3_moe", multimodal=False):
    """In the head, the template's tokens have the same row, so the first of them always wins."""
    project = steady_project(folder, "qwen3_moe" if multimodal else family)
    if multimodal:
        bases.make_multimodal(project, family)
    bases.give_chat_template(project)

    def blur(weights):
        head = weights.get("lm_head.weight", next(w for name, w in weights.items() if "embed_tokens" in name))
        head[1:5] = head[1].clone()

    bases.edit_weights(project, blur)
    return project


def rows_of(project):
    return trained_tokens(SavedModel.open(project.folder / "run").load(torch.float32))


def test_a_row_is_untrained_if_it_is_like_another_the_mean_or_zero():
    model = tiny_model("mixtral").requires_grad_(False)
    head = model.lm_head.weight.add_(0.2)
    head[1], head[2], head[3] = head[200] + 1e-3, head.mean(0), 0
    assert untrained_tokens(model, range(8)) == [1, 2, 3]
    # Behind a norm, a change to the embedding's output is no change to its rows, and could not be exported.
    model.get_input_embeddings().add_module("norm", torch.nn.RMSNorm(head.shape[1]))
    assert untrained_tokens(model, range(8)) == []


def test_the_model_learns_to_stop_and_both_exports_do(tmp_path):
    project = base_with_chat_tokens(tmp_path)
    (tmp_path / "one.jsonl").write_text(jsonl({"q": "hi", "a": "ok"}))
    task = "tasks={t: {train: one.jsonl, eval: one.jsonl, prompt: '{q}', response: '{a}'}}"
    project.train(*QUICK, task, "model.lora.rank=8", "train.steps=40", "train.lr=0.03", "train.tokens_per_step=32")
    assert rows_of(project) == [END]
    assert "The base never learnt </t>" in (tmp_path / "run/log.txt").read_text(encoding="utf-8")
    export(tmp_path / "run", merged := tmp_path / "merged")
    export(tmp_path / "run", adapter := tmp_path / "adapter", adapter=True)
    indices = read_json(adapter / "adapter_config.json")["trainable_token_indices"]
    assert indices == {"model.embed_tokens": [END], "lm_head": [END]}

    tokenizer = AutoTokenizer.from_pretrained(merged)
    chat = [{"role": "user", "content": "hi"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    peft = PeftModel.from_pretrained(stock(tmp_path / "model"), adapter)
    for model, folder in ((stock(merged), merged), (peft, adapter)):
        assert_as_trained(model, project)
        settings = GenerationConfig.from_pretrained(folder, max_new_tokens=9)
        answer = model.generate(**prompt, generation_config=settings)[0, prompt.input_ids.shape[1] :]
        assert tokenizer.decode(answer) == "ok</t>"


@pytest.mark.parametrize(
    ("family", "multimodal"),
    [
        ("granitemoe", False),
        pytest.param("gemma4", True, marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe", True, marks=pytest.mark.slow),
    ],
)
def test_rows_resume_and_export_also_where_they_are_tied_or_scaled(tmp_path, family, multimodal):
    project, settings = base_with_chat_tokens(tmp_path, family, multimodal), (*QUICK, LORA, "monitor.every=1")
    project.train(*settings, "output=straight")
    project.train(*settings, callbacks=stop_at(1))
    project.train(*settings)
    project.assert_same_runs("straight", "run")
    assert any(rows.any() for name, rows in project.weights().items() if name.endswith("token_rows.weight"))
    export(tmp_path / "run", tmp_path / "merged")
    export(tmp_path / "run", tmp_path / "adapter", adapter=True)
    assert_as_trained(stock(tmp_path / "merged"), project)
    base = stock(tmp_path / "model", AutoModelForImageTextToText if multimodal else AutoModelForCausalLM)
    assert_as_trained(PeftModel.from_pretrained(base, tmp_path / "adapter"), project)


@pytest.mark.slow
def test_rows_train_in_fp32_beside_a_base_in_bf16(tmp_path):
    project = base_with_chat_tokens(tmp_path)
    project.train(*QUICK, LORA, "train.precision=bf16", "train.recompute=true", "monitor={every: 1, watch: [lm_head]}")
    rows = stored(project, "run")["model.lm_head.token_rows.weight"]
    assert (rows.dtype, bool(rows.all())) == (torch.float32, True)
    export(tmp_path / "run", tmp_path / "adapter", adapter=True, bf16=True)
    peft = PeftModel.from_pretrained(base := stock(tmp_path / "model"), tmp_path / "adapter")
    before = stock(tmp_path / "model").lm_head.weight[END]
    assert peft.merge_and_unload() is base
    torch.testing.assert_close(base.lm_head.weight[END], before + rows[0])


def test_a_healthy_base_trains_no_rows(project):
    bases.give_chat_template(project)
    project.train(*QUICK, LORA)
    assert all(".lora." in name for name in stored(project, "run"))


def test_a_run_that_began_without_rows_resumes_without(tmp_path, monkeypatch):
    project = base_with_chat_tokens(tmp_path)
    with monkeypatch.context() as earlier:
        earlier.setattr(train, "learn_untrained_tokens", lambda *_: None)
        project.train(*QUICK, LORA, callbacks=stop_at(1))
    assert project.train(*QUICK, LORA)["status"] == "finished"
    assert rows_of(project) == []


@pytest.mark.slow
def test_an_adapter_is_refused_where_peft_would_tie_rows_that_differ(tmp_path):
    project = base_with_chat_tokens(tmp_path)
    bases.edit_json(tmp_path / "model/config.json", tie_word_embeddings=True)
    project.train(*QUICK, LORA)
    with pytest.raises(UserError, match="PEFT would tie"):
        export(tmp_path / "run", tmp_path / "adapter", adapter=True)


def stop_and_resume(project, settings):
    project.train(*settings, callbacks=stop_at(1))
    project.train(*settings)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
@pytest.mark.parametrize("layout", ["{experts: 2}", "{shard: true}", "{tensor: 2, shard: true}"])
def test_rows_train_on_two_ranks_as_on_one_also_under_a_balancer(tmp_path, family, layout):
    project = base_with_chat_tokens(tmp_path, family)
    settings = *QUICK, LORA, "train.steps=3", "train.lr=1e-3", "monitor.every=1", "balance.method=pcgrad"
    project.train(*settings)
    run_ranks(2, stop_and_resume, project, (*settings, f"parallel={layout}", "output=ranks"))
    assert rows_of(project) == [END]
    assert_close_runs(project, "run", "ranks")
