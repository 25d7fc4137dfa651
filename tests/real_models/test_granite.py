"""A published MoE with its chat template. Each test takes about 10 GiB of memory."""

import gc
import json
import resource
import subprocess
import sys
from functools import partial
from unittest import mock

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import polymoe
from polymoe.config import dump_yaml, load_config
from polymoe.models.language_model import LanguageModel
from polymoe.run.evaluate.commands import evaluate_config
from polymoe.run.export import export
from tests.helpers.ranks import run_ranks
from tests.real_models.reference import download, stock_losses, write_tasks

pytestmark = pytest.mark.slow

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
SYSTEM = {"role": "system", "content": "Be brief."}  # without one, the template writes today's date


def as_chat(question, answer):
    return {"messages": [SYSTEM, {"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def losses_of(folder, adapter=None):
    gc.collect()  # the last model refers to itself
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    if adapter is not None:
        model = PeftModel.from_pretrained(model, adapter).merge_and_unload()
    render = partial(tokenizer.apply_chat_template, add_generation_prompt=True, tokenize=False)
    return stock_losses(model, tokenizer, lambda question: render(as_chat(question, "")["messages"][:-1]))


@pytest.fixture(scope="module")
def base_losses():
    losses = losses_of(download(MODEL))
    gc.collect()
    return losses


@pytest.fixture
def config(tmp_path):
    values = {
        "model": {"path": download(MODEL)},
        "tasks": write_tasks(tmp_path, as_chat),
        "train": {"steps": 4, "tokens_per_step": 192, "lr": 5e-4, "device": "cpu", "precision": "fp32"},
        "output": "run",
    }
    (tmp_path / "config.yaml").write_text(dump_yaml(values))
    return tmp_path / "config.yaml"


def evaluate(config, *overrides):
    """Returns the scores, the bytes of this rank's experts, and its peak resident bytes."""
    with mock.patch.object(LanguageModel, "__init__", autospec=True, side_effect=LanguageModel.__init__) as spy:
        scores = evaluate_config(load_config(config, overrides))
    weights = [weight for block in spy.call_args.args[0].blocks for weight in block.experts.module.parameters()]
    held = sum(weight.untyped_storage().nbytes() for weight in weights)
    return scores, held, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def test_one_rank_and_two_with_half_the_experts_each_give_the_losses_of_transformers(config, base_losses):
    alone = ["tasks.shouting.generate.max_new_tokens=4"]
    split = [*alone, "parallel.experts=2", "output=split"]
    ((scores, whole, peak_alone),) = run_ranks(1, evaluate, config, *alone)
    assert {name: score["loss"] for name, score in scores.items()} == pytest.approx(base_losses, abs=1e-4)

    command = [sys.executable, "-m", "polymoe", "eval", config, *split, "--nproc", "2", "--json"]
    found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["tasks"]
    assert found == {name: pytest.approx(score, abs=1e-5) for name, score in scores.items()}
    answers = [(config.parent / run / "evaluation/predictions.jsonl").read_text() for run in ("run", "split")]
    assert answers[0] == answers[1]
    for _, held, peak in run_ranks(2, evaluate, config, *split):
        assert held == whole / 2
        assert peak < peak_alone - 0.4 * whole


def test_two_tensor_ranks_give_the_losses_of_transformers(config, base_losses):
    for scores, _, _ in run_ranks(2, evaluate, config, "parallel={tensor: 2, experts: 2}"):
        assert {name: score["loss"] for name, score in scores.items()} == pytest.approx(base_losses, abs=1e-4)


def test_a_short_lora_run_lowers_every_loss_and_its_exports_agree(config, base_losses, tmp_path):
    tasks = polymoe.train(load_config(config, ["model.lora={rank: 8}"]), quiet=True)["tasks"]
    before, after = ({name: task[key] for name, task in tasks.items()} for key in ("before", "after"))
    assert before == pytest.approx(base_losses, abs=1e-4)
    assert all(after[name] < before[name] for name in tasks)

    for name in ("merged", "adapter"):
        gc.collect()
        export(tmp_path / "run", tmp_path / name, adapter=name == "adapter")
    assert losses_of(tmp_path / "merged") == pytest.approx(after, abs=1e-4)
    assert losses_of(download(MODEL), tmp_path / "adapter") == pytest.approx(after, abs=1e-4)
