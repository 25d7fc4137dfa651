"""Shared prefixes change no result: against each example alone through the stock model, and in whole runs."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from polymoe.config import TrainConfig
from polymoe.data import Example, Sample
from polymoe.evidence.history import History
from polymoe.models.language_model import LanguageModel
from polymoe.models.upcycling import SETTINGS_KEY, replace_feed_forwards
from polymoe.monitor.monitor import Monitor
from polymoe.run.evaluate.tasks import _example_losses
from polymoe.run.train.batches import eval_microbatches, local_microbatches
from polymoe.run.train.sharing import describe_sharing
from polymoe.run.train.step import ForwardBackward
from polymoe.store.folder import RunFolder
from tests.helpers.projects import stop_at
from tests.helpers.ranks import run_ranks
from tests.helpers.texts import jsonl
from tests.helpers.tiny import gradients, tiny_model
from tests.monitor.oracle import assert_grams, task_gradients
from tests.run.jobs import assert_close_runs, steady_project
from tests.run.train.steps import TASKS

SYSTEM = [7, 8, 9, 10, 11]
# One comes twice, one is the start of another, one shares nothing, and some have targets inside a prefix.
TEXTS = [
    (0, [*SYSTEM, 20, 21, 30, 31], 2),
    (1, [*SYSTEM, 20, 21, 32], 7),
    (0, [*SYSTEM, 20, 21, 30, 31], 5),
    (1, [*SYSTEM, 20], 3),
    (0, [*SYSTEM[:2], 40, 41, 42], 4),
    (1, [50, 51, 52], 1),
    (0, [*SYSTEM, 22, 23], 1),
    (1, [*SYSTEM, 24, 25, 26], 2),
]
SAMPLES = [
    Sample(task, 3 * index, Example(np.array(text), np.arange(len(text)) >= len(text) - targets))
    for index, (task, text, targets) in enumerate(TEXTS)
]
NUM_TOKENS, NUM_TARGETS = sum(len(text) for _, text, _ in TEXTS), sum(targets for *_, targets in TEXTS)


def stock_model(family):
    module = tiny_model(family, "eager")
    module.set_attn_implementation("eager")
    return module


def losses_alone(module):
    texts = [(torch.tensor(text), targets) for _, text, targets in TEXTS]
    logits = [module(tokens[None], use_cache=False).logits[0, :-1] for tokens, _ in texts]
    pairs = zip(logits, texts, strict=True)
    return torch.stack([F.cross_entropy(rows[-n:], tokens[-n:], reduction="sum") for rows, (tokens, n) in pairs])


def by_task(losses):
    return [sum(loss for loss, (owner, *_) in zip(losses, TEXTS, strict=True) if owner == task) for task in (0, 1)]


@pytest.mark.parametrize(("family", "tokens", "recompute"), [("granitemoe", 64, False), ("gpt_oss", 12, True)])
def test_losses_gradients_and_shares_are_those_of_each_example_alone(family, tokens, recompute):
    model, stock, weights_T = LanguageModel(tiny_model(family)), stock_model(family), torch.tensor([0.5, 2.0, 1.0])
    settings = TrainConfig(balance_coefficient=0.5, microbatch_tokens=tokens, recompute=recompute)
    evaluated = _example_losses(model, SAMPLES, settings)
    passes = ForwardBackward(model, settings, TASKS)
    step = passes.start(local_microbatches(SAMPLES, model, settings))
    metrics = passes.metrics(passes.run(step, weights_T), step) | passes.router_losses.finish(update=True)

    logits = [[], []]
    for found, router in zip(logits, (m for name, m in stock.named_modules() if name.endswith("router")), strict=True):
        router.register_forward_pre_hook(
            lambda m, x, found=found: found.append(F.linear(x[0].flatten(0, -2), m.weight, getattr(m, "bias", None)))
        )
    losses = losses_alone(stock)
    logits_LNE = torch.stack([torch.cat(found) for found in logits])
    shares_LE = F.one_hot(logits_LNE.topk(2).indices, 4).float().mean(dim=(1, 2))
    balance_N = 4 * (shares_LE[:, None] * logits_LNE.softmax(-1)).sum(-1).mean(0)
    weight_N = weights_T[[task for task, text, _ in TEXTS for _ in text]]
    first, second = by_task(losses)
    ((0.5 * first + 2 * second) / NUM_TARGETS + 0.5 * (weight_N * balance_N).mean()).backward()

    assert (metrics["train/tokens"], metrics["train/saved_share"] > 0.35) == (NUM_TOKENS, True)
    expected = {"loss/a": first / 12, "loss/b": second / 13, "balance_loss": balance_N.mean()}
    assert {key: metrics[f"train/{key}"] for key in expected} == pytest.approx(
        {key: value.item() for key, value in expected.items()}, abs=1e-5
    )
    torch.testing.assert_close(torch.tensor(passes.router_losses.state_dict()["expert_shares"]), shares_LE)
    torch.testing.assert_close(gradients(model.module), gradients(stock), rtol=1e-5, atol=1e-5)
    assert sum(batch.num_computed for batch in eval_microbatches(SAMPLES, model, settings)) < NUM_TOKENS
    np.testing.assert_allclose(evaluated, np.c_[losses.detach(), [targets for *_, targets in TEXTS]], rtol=1e-5)


def test_a_long_example_does_not_change_the_rotary_scaling_of_short_ones():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    rope |= {"original_max_position_embeddings": 8, "factor": 4.0}
    module = tiny_model("mixtral", rope_parameters=rope, head_dim=8, max_position_embeddings=32)
    found = _example_losses(LanguageModel(module), SAMPLES, TrainConfig())
    assert [loss for loss, _ in found] == pytest.approx(losses_alone(module).tolist(), rel=1e-5)


def own_layers(**options):
    module = tiny_model("llama")
    setattr(module.config, SETTINGS_KEY, {"experts": 4, "top_k": 2, "upcycle": False} | options)
    replace_feed_forwards(module, fill=True)
    return module


ALL_LOSSES = {"z_coefficient": 0.1, "orthogonality_coefficient": 0.1, "correction_bias": True}
ROUTERS = {
    "a correction bias": lambda: tiny_model("deepseek_v3"),
    "polymoe's": lambda: own_layers(**ALL_LOSSES),
    "by task": lambda: own_layers(**ALL_LOSSES, experts_by_task={"a": [0, 1, 2], "b": [1, 2, 3], "absent": [0, 1]}),
}


@pytest.mark.parametrize("kind", ROUTERS)
def test_routers_and_the_monitor_count_a_shared_token_as_often_as_it_occurs(kind):
    results, saved = [], []
    for share in (True, False):
        model = LanguageModel(ROUTERS[kind](), tasks=TASKS)
        settings = TrainConfig(balance_coefficient=0.5, correction_rate=0.01, share_prefixes=share)
        passes = ForwardBackward(model, settings, TASKS, monitor := Monitor(model.module, TASKS, every=0))
        step = passes.start(local_microbatches(SAMPLES, model, settings))
        metrics = passes.metrics(passes.run(step, torch.tensor([0.5, 2.0, 1.0])), step)
        metrics |= passes.router_losses.finish(update=True) | monitor.finish().metrics()
        saved.append(metrics.pop("train/saved_share"))
        results.append((metrics, gradients(model.module), model.module.state_dict(), monitor.state_dict()))
    assert saved[0] > 0.4 > saved[1] == 0
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


def test_a_measured_step_shares_within_halves_and_gives_each_tasks_gradient():
    model, settings = LanguageModel(tiny_model("gpt_oss")), TrainConfig(balance_coefficient=0)
    monitor = Monitor(model.module, TASKS[:2], exact=True, watch=["*"])
    passes = ForwardBackward(model, settings, monitor.tasks, monitor)
    assert passes(local_microbatches(SAMPLES, model, settings, monitor.salt_of_halves()))["train/saved_share"] > 0.1
    result = monitor.finish()
    expected = task_gradients(model.module, lambda: by_task(losses_alone(model.module) / NUM_TARGETS))
    assert_grams(model.module, result, expected)
    with pytest.raises(RuntimeError, match="two halves share"):
        passes(local_microbatches(SAMPLES, model, settings))


@pytest.mark.parametrize(
    ("build", "said"),
    [
        (lambda: tiny_model("mixtral", attention_dropout=0.1), "in training, because of dropout"),
        (lambda: tiny_model("mixtral", router_jitter_noise=0.1), "in training, because of dropout or router noise"),
        (lambda: own_layers(capacity_factor=1.0), "in training, because of the experts' capacity"),
        (lambda: own_layers(eval_capacity_factor=1.0), "in evaluation, because of the experts' capacity"),
        (lambda: own_layers(balance_scope="example"), "in training, because of the layers' balance_scope"),
        (lambda: tiny_model("nemotron_h"), "each row holds one example"),
    ],
)
def test_sharing_is_off_where_it_is_not_exact(build, said):
    module, settings = build(), TrainConfig()
    state = torch.get_rng_state()
    model = LanguageModel(module)
    assert (torch.equal(torch.get_rng_state(), state), module.training) == (True, False)
    assert said in describe_sharing(model, settings)
    shares = [pack(SAMPLES, model, settings)[0].sources is not None for pack in (local_microbatches, eval_microbatches)]
    assert shares == ["in evaluation" in said, "in training" in said]


SHORT = "train.steps=4", "train.lr=1e-3", "monitor.every=2", "checkpoint.every=0", "train.tokens_per_step=200"


def project_with_prefixes(folder):
    project = steady_project(folder, "granitemoe")
    (folder / "words.jsonl").write_text(jsonl(*({"text": f"Add the word {n * n} to it"} for n in range(30))))
    return project, (*SHORT, "tasks.sums.prompt='Add these: {q}'", "tasks.words={train: words.jsonl, text: '{text}'}")


def saved_shares(project, run):
    lines = (project.folder / run / "metrics.jsonl").read_text().splitlines()[1:]
    return [json.loads(line)["train/saved_share"] for line in lines]


def assert_same_results(project, run):
    assert min(saved_shares(project, run)) > 0
    assert_close_runs(project, "off", run)
    found, expected = (History.load(RunFolder(project.folder / name).monitor_file()).arrays() for name in (run, "off"))
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, rtol=1e-3, atol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    "balance",
    [
        "{sampling: {every: 3}}",
        pytest.param("{method: pcgrad, mode: sketch}", marks=pytest.mark.slow),
    ],
)
def test_a_run_gives_the_same_results_and_shows_what_it_saves(tmp_path, balance):
    project, settings = project_with_prefixes(tmp_path)
    project.train(*settings, f"balance={balance}", "train.share_prefixes=false", "output=off")
    project.train(*settings, f"balance={balance}")
    assert_same_results(project, "run")
    assert saved_shares(project, "off") == [0] * 4
    assert "% saved by sharing" in (tmp_path / "run/log.txt").read_text()


def train_all(project, jobs):
    for settings in jobs:
        project.train(*settings)


@pytest.mark.slow
def test_two_ranks_give_the_same_results_and_the_key_may_change_on_resuming(tmp_path):
    project, settings = project_with_prefixes(tmp_path)
    project.train(*settings, "output=off", callbacks=stop_at(1))
    project.train(*settings, "output=off", "train.share_prefixes=false")
    layouts = {
        "replicated": "{}",
        "paired": "{experts: 2, overlap: paired}",
        "sharded": "{experts: 2, shard: true}",
        "tensor": "{tensor: 2, experts: 2}",
        "dropped": "{experts: 2, exchange_dropout: 0.5}",
    }
    jobs = [(*settings, f"parallel={layout}", f"output={name}") for name, layout in layouts.items()]
    run_ranks(2, train_all, project, jobs)
    for name in ("replicated", "paired", "sharded", "tensor"):
        assert_same_results(project, name)
    assert saved_shares(project, "dropped") == [0] * 4
