"""Runs the manual's Python, a section at a time."""

import os
from functools import partial
from pathlib import Path

import pytest
import torch
import trl
from transformers import AutoModelForCausalLM

import polymoe
from polymoe.config import load_config
from tests.balance.oracle import balanced_step, examples, net, split
from tests.docs.manual import PAGES, blocks, sections
from tests.helpers.projects import WORDS
from tests.helpers.ranks import run_ranks
from tests.helpers.texts import CHATML, byte_tokenizer, jsonl
from tests.helpers.tiny import some_tokens, tiny_model
from tests.integrations.test_trainer import make_trainer
from tests.monitor.oracle import Text

OWN_LOOP, SEARCH = "docs/guides/own-loop.md", "docs/guides/search.md"
MONITOR = OWN_LOOP, "Monitor each task's gradient"
BALANCER = OWN_LOOP, "Balance the tasks"
PARALLEL = OWN_LOOP, "Split the experts over ranks"
OPTUNA = SEARCH, "Use your own Optuna study"
TRL = "docs/guides/trl.md"
SFT = [(TRL, heading) for heading in ("Use the kernel", "Add the monitor", "Pack the examples", "Train adapters")]
RAY = SEARCH, "Use your own Ray Tune trainable"  # runs in tests/tune/test_ray.py, which isolates Ray from the network
# These use variables that the reader brings, so each has its own test.
INCOMPLETE = {MONITOR, BALANCER, PARALLEL, OPTUNA, RAY, *SFT}
WITH_PYTHON = [(name, heading) for name in PAGES for heading in sections(name) if blocks(name, "python", heading)]


def run(name, heading, **variables):
    exec("\n".join(blocks(name, "python", heading)), variables)
    return variables


@pytest.fixture(autouse=True)
def _in_a_project(project, monkeypatch):
    (project.folder / "my-moe").symlink_to("model")
    monkeypatch.chdir(project.folder)


@pytest.mark.parametrize(("name", "heading"), [section for section in WITH_PYTHON if section not in INCOMPLETE])
def test_a_section_runs_on_its_own(name, heading):
    run(name, heading)


def test_the_metric_scores():
    score = run("docs/guides/evaluate.md", "Use your own metric")["score"]
    assert score(["it is 7", "no"], [{"answer": "7"}] * 2) == {"contains_answer": 0.5}


def test_the_monitor_writes_both_reports(tmp_path):
    text, model = Text(), tiny_model("mixtral", num_hidden_layers=4)
    found = run(
        *MONITOR,
        model=model,
        steps=[[({"input_ids": text.tokens, "labels": text.targets}, text.task_ids % 2)]] * 4,
        trainer=make_trainer(tmp_path),
        optimizer=torch.optim.SGD(model.parameters(), lr=0.01),
        losses_of=lambda model, batch: model(batch["input_ids"]).logits[..., :2].square().mean(1).unbind(-1),
    )
    assert (tmp_path / "report.html").exists()
    assert (tmp_path / "polymoe/report.html").exists()
    assert found["result"].tasks == ["reward", "value"]
    assert found["result"].norms("model.layers.3.mlp").min() > 0


def test_the_balancer_also_takes_the_guides_own_method():
    model, microbatches = net(), split(examples(), 4)
    found = run(*BALANCER, model=model, steps=[microbatches] * 3, optimizer=torch.optim.SGD(model.parameters(), 0.001))
    method = run("docs/guides/task-balancing.md", "Write your own method")["EqualNorms"]
    balancer = found["polymoe"].Balancer(found["monitor"], method())
    balanced_step(model, found["monitor"], balancer, microbatches)
    assert sum(1 / weight for weight in balancer.weights.values()) == pytest.approx(3)
    assert len(set(balancer.weights.values())) == 3


@pytest.mark.slow
def test_sft_trainer_runs_on_the_kernel_with_the_monitor(monkeypatch):
    """The page's steps are shortened, and each is measured."""
    byte_tokenizer(CHATML).save_pretrained("my-moe")
    chats = [[{"role": "user", "content": word}, {"role": "assistant", "content": "a tree"}] for word in WORDS]
    rows = [{"messages": chat, "task": ["math", "code"][row % 2]} for row, chat in enumerate(chats)]
    Path("chats.jsonl").write_text(jsonl(*rows))
    monkeypatch.setattr("trl.SFTConfig", partial(trl.SFTConfig, use_cpu=True, num_train_epochs=1))
    monkeypatch.setattr("polymoe.MonitorCallback", partial(polymoe.MonitorCallback, every=1))
    found = {}
    for section, output in zip(SFT, (None, "sft", "sft-packed", "sft-lora"), strict=True):
        found = run(*section, **found)
        assert found["trainer"].model.config._experts_implementation == "polymoe"
        if output is not None:
            assert Path(output, "polymoe/report.html").exists()
            assert found["callback"].monitor.diagnosis().examples == [6, 6]
    assert Path("my-adapter/adapter_config.json").exists()


def parallel_section(folder):
    os.chdir(folder)
    model = tiny_model("mixtral")
    found = run(*PARALLEL, model=model, steps=[[some_tokens(width=5 + torch.distributed.get_rank())] * 2] * 2)
    return found["norm"].item(), len(model.model.layers[0].mlp.experts.down_proj)


def test_the_experts_are_split(tmp_path):
    first, second = run_ranks(2, parallel_section, tmp_path)
    assert len(AutoModelForCausalLM.from_pretrained(tmp_path / "trained").model.layers[0].mlp.experts.down_proj) == 4
    assert first == second
    assert first[0] > 0
    assert first[1] == 2


def test_the_optuna_study_gets_each_evaluation(project):
    study = run(*OPTUNA, config=load_config(project.config).model_dump(mode="json"))["study"]
    trial, logged = study.trials[1], project.metrics("runs/optuna-1")
    assert trial.intermediate_values == {4: logged[4]["eval/loss"], 8: logged[8]["eval/loss"]}
    assert trial.value == logged[8]["eval/loss"]
