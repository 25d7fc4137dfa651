"""A published dense model, upcycled."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import polymoe
from polymoe.config import load_config
from polymoe.run.export import export
from tests.real_models.reference import download, stock_losses, write_tasks

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M"


def losses_of(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    return stock_losses(model, AutoTokenizer.from_pretrained(folder), "{}\n".format)


@pytest.mark.parametrize(("options", "stock_type"), [({}, "mixtral"), ({"shared_expert_size": 512}, "qwen2_moe")])
def test_it_starts_at_the_dense_loss_learns_and_exports(tmp_path, options, stock_type):
    values = {
        "model": {"path": download(MODEL), "upcycle": {"experts": 4, "top_k": 2} | options},
        "tasks": write_tasks(tmp_path, lambda q, a: {"q": q, "a": a}, prompt="{q}\n", response="{a}"),
        "train": {"steps": 4, "tokens_per_step": 128, "lr": 2e-4, "device": "cpu", "precision": "fp32"},
        "monitor": {"every": 4},
        "output": tmp_path / "run",
    }
    tasks = polymoe.train(load_config(values), quiet=True)["tasks"]
    before, after = ({name: task[key] for name, task in tasks.items()} for key in ("before", "after"))
    assert before == pytest.approx(losses_of(download(MODEL)), abs=1e-4)
    assert all(after[name] < before[name] for name in tasks)

    assert export(tmp_path / "run", tmp_path / "out").obstacle is None
    assert AutoConfig.from_pretrained(tmp_path / "out").model_type == stock_type
    assert losses_of(tmp_path / "out") == pytest.approx(after, abs=1e-4)
