"""SmolLM2-135M, upcycled and trained on two public tasks. POLYMOE_TASKS is as in test_real_model.py."""

import os
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import polymoe
from polymoe.config import load_config
from polymoe.run.evaluate.commands import evaluate_config
from polymoe.run.export import export
from polymoe.run.model_spec import ModelSpec

pytestmark = [pytest.mark.slow, pytest.mark.skipif("POLYMOE_TASKS" not in os.environ, reason="set POLYMOE_TASKS")]

TASKS = {"gsm8k": ("jsonl", "{question}\n", "{answer}"), "banking77": ("csv", "{text}\nIntent: ", "{category}")}


@torch.no_grad()
def stock_loss(model, examples):
    total, count = 0, 0
    for example in examples:
        tokens, is_target = torch.tensor(example.tokens).long(), torch.tensor(example.is_target)
        targets = int(is_target[1:].sum())
        total += targets * model(tokens[None], labels=tokens.masked_fill(~is_target, -100)[None]).loss.item()
        count += targets
    return total / count


@pytest.mark.parametrize(("options", "stock_type"), [({}, "mixtral"), ({"shared_expert_size": 512}, "qwen2_moe")])
def test_it_starts_at_the_dense_loss_learns_and_exports(tmp_path, options, stock_type):
    tasks = {
        name: {side: Path(os.environ["POLYMOE_TASKS"], name, f"{side}.{extension}") for side in ("train", "eval")}
        | {"prompt": prompt, "response": response}
        for name, (extension, prompt, response) in TASKS.items()
    }
    values = {"tasks": tasks, "train": {"steps": 8, "tokens_per_step": 512, "lr": 2e-4}, "eval": {"max_examples": 8}}
    values |= {"model": {"path": "HuggingFaceTB/SmolLM2-135M"}, "monitor": {"every": 8}, "output": tmp_path / "run"}
    dense = evaluate_config(load_config(values))
    values["model"]["upcycle"] = {"experts": 4, "top_k": 2} | options
    config = load_config(values)
    summary = polymoe.train(config)

    assert export(config.output, tmp_path / "out")[1] is None
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "out", experts_implementation="eager")
    assert stock.config.model_type == stock_type
    for task in ModelSpec.read(config.model, seed=0).tasks(config):
        losses, exported = summary["tasks"][task.name], stock_loss(stock, task.eval)
        print(task.name, "dense", dense[task.name]["loss"], losses, "exported", exported)
        assert losses["before"] == pytest.approx(dense[task.name]["loss"], abs=1e-4)
        assert losses["after"] < losses["before"]
        assert exported == pytest.approx(losses["after"], abs=1e-4)
