"""granite-3.1-1b-a400m-instruct on four public tasks.

POLYMOE_TASKS names a folder with gsm8k, mbpp, banking77 and tatoeba_en_zh, as listed in docs/benchmarks.md.
"""

import os
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import polymoe
from polymoe.config import load_config
from polymoe.run.evaluate.commands import evaluate_config
from polymoe.run.export import export
from polymoe.run.model_spec import ModelSpec

pytestmark = [pytest.mark.slow, pytest.mark.skipif("POLYMOE_TASKS" not in os.environ, reason="set POLYMOE_TASKS")]

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TURN = "<|start_of_role|>user<|end_of_role|>%s<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>"
TASKS = {  # extension, prompt, response, and the loss and targets of the first 16 eval records
    "gsm8k": ("jsonl", "{question}", "{answer}", 0.76092, 2396),
    "mbpp": ("jsonl", "{text}", "{code}", 1.22296, 1067),
    "banking77": ("csv", "Classify the intent: {text}", "{category}", 4.40720, 106),
    "tatoeba_en_zh": ("tsv", "Translate to Chinese: {en}", "{zh}", 1.31259, 176),
}


@pytest.fixture
def config(tmp_path):
    tasks = {
        name: {side: Path(os.environ["POLYMOE_TASKS"], name, f"{side}.{extension}") for side in ("train", "eval")}
        | {"prompt": TURN % prompt, "response": response, "chat": False}
        for name, (extension, prompt, response, *_) in TASKS.items()
    }
    # Its answers are short: at weight 1 it has 5% of the targets.
    tasks["tatoeba_en_zh"] |= {"columns": ["en", "zh", "credit"], "weight": 4}
    threads = torch.get_num_threads()
    torch.set_num_threads(os.cpu_count())
    yield load_config(
        {
            "model": {"path": MODEL, "lora": {"rank": 8}},
            "tasks": tasks,
            "train": {"steps": 12, "tokens_per_step": 1024, "lr": 3e-4, "precision": "fp32"},
            "eval": {"max_examples": 16},
            "output": tmp_path / "run",
        }
    )
    torch.set_num_threads(threads)


@torch.no_grad()
def stock_losses(model, tasks):
    losses = {}
    for task in tasks:
        total = 0.0
        for example in task.eval:
            tokens, is_target = torch.tensor(example.tokens)[None].long(), torch.tensor(example.is_target)
            total += model(tokens, labels=tokens.where(is_target, -100)).loss.item() * is_target.sum().item()
        losses[task.name] = total / task.eval.num_targets
    return losses


def test_eval_gives_the_known_losses(config):
    scores = evaluate_config(config)
    print(scores)
    for name, (*_, loss, targets) in TASKS.items():
        assert scores[name] == {"loss": pytest.approx(loss, abs=1e-3), "examples": 16, "tokens": targets}


def test_a_short_run_lowers_every_loss_and_its_exports_agree(config, tmp_path):
    summary = polymoe.train(config)
    assert all(task["after"] < task["before"] for task in summary["tasks"].values())
    after = {name: task["after"] for name, task in summary["tasks"].items()}
    tasks = ModelSpec.read(config.model, seed=0).tasks(config)

    export(config.output, tmp_path / "merged")
    export(config.output, tmp_path / "adapter", adapter=True)
    merged = stock_losses(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), tasks)
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with_peft = stock_losses(PeftModel.from_pretrained(base, tmp_path / "adapter"), tasks)
    print(after, merged, with_peft, sep="\n")
    assert merged == pytest.approx(after, abs=1e-4)
    assert with_peft == pytest.approx(after, abs=1e-4)
