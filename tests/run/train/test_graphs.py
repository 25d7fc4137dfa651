"""Steps that replay graphs, beside the same steps without. A simulated device replays a list of its operators."""

import io
from contextlib import ExitStack, redirect_stdout, suppress
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import polymoe
from polymoe.config import TrainConfig
from polymoe.data import Example, Sample
from polymoe.models.generation import generate
from polymoe.run.placement import Placement
from polymoe.run.precision import Precision
from polymoe.run.train import recorder
from polymoe.run.train.batches import local_microbatches
from polymoe.run.train.step import Trainer
from tests.helpers.simulated import DEVICE, counting, on_simulated_device
from tests.helpers.tiny import VOCAB, gradients, randomize, tiny_model
from tests.kernels.cases import needs_cuda

TASKS, AMPLE = ["a", "b"], 2**33


class OperatorList(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.calls.append((operator, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, recorded in self.calls:
            for old, new in zip(tree_leaves(recorded), tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.data.copy_(new)


class SimulatedRecorder:
    taken_bytes = 0

    def __init__(self, device):
        self._allocated = iter(range(0, 10**9, 1000))

    def allocated_bytes(self):
        return next(self._allocated)

    def can_record(self, run):
        with suppress(RuntimeError), counting() as counts:
            run()
            return not counts.waits
        return False

    def record(self, run):
        with OperatorList() as operators:
            run()
        return operators.replay


def simulated(function, *args, grouped_products=True, flash_attention=True):
    options = {"grouped_products": grouped_products, "flash_attention": flash_attention}
    return on_simulated_device(_with_recorder, function, *args, **options)


def _with_recorder(function, *args):
    recorder.recorder_for = SimulatedRecorder
    return function(DEVICE, *args)


def on_cuda(function, *args):
    return function("cuda", *args)


everywhere = pytest.mark.parametrize("call", [simulated, pytest.param(on_cuda, marks=needs_cuda, id="cuda")])


def build(device, family="granitemoe", lora=True, spare_bytes=AMPLE, **settings):
    module = tiny_model(family, hidden_size=32, tie_word_embeddings=not lora)
    if lora:
        randomize(polymoe.add_lora(module, 4, **{} if lora is True else lora), "b")
    settings = {"device": device, "balance_coefficient": 0.5, "microbatch_tokens": 128, "lr": 0.01} | settings
    placement = Placement.choose(settings := TrainConfig(**settings))
    model = replace(placement, precision=Precision(True, torch.float32)).place(module, TASKS)
    monitor = polymoe.Monitor(model.module, TASKS, every=5)
    return Trainer(model, settings, TASKS, monitor, spare_bytes=spare_bytes), monitor, settings


def draw(step):
    """Steps differ in the number and the length of their documents, and in whether these share a prefix."""
    random, (count, length, shared) = np.random.default_rng(step), [(9, 25, 0), (3, 60, 0), (20, 12, 6)][step % 3]
    prefix = random.integers(VOCAB, size=shared)
    tokens = [np.append(prefix, random.integers(VOCAB, size=length - number % 4)) for number in range(count)]
    return [Sample(n % 2, n, Example(own, np.arange(len(own)) > shared)) for n, own in enumerate(tokens)]


def train(trainer, monitor, settings, steps):
    results = []
    for step in range(1, steps + 1):
        salt = monitor.salt_of_halves() if monitor.is_due() else None
        results.append(trainer.step(step, local_microbatches(draw(step), trainer.model, settings, salt)))
    return results


def compare(device, family, lora):
    """Both sides have the same weights at each step, and plain SGD moves them, so that a stale copy would show."""
    sides = [build(device, family, lora, spare_bytes) for spare_bytes in (AMPLE, 0)]
    kept = []
    for step in range(1, 9):
        results = []
        for trainer, monitor, settings in sides:
            salt = monitor.salt_of_halves() if monitor.is_due() else None
            metrics = trainer.passes(local_microbatches(draw(step), trainer.model, settings, salt))
            metrics |= trainer.router_losses.finish(update=True)
            counts = {name: layer.counts for name, layer in monitor.finish().routing.items()}
            results.append((metrics, counts, gradients(trainer.model.module)))
        (metrics, counts, found), (expected_metrics, expected_counts, expected) = results
        assert metrics == pytest.approx(expected_metrics, rel=1e-5)
        torch.testing.assert_close(counts, expected_counts)
        assert found.keys() == expected.keys()
        for name, gradient in expected.items():
            assert (found[name] - gradient).norm() <= 0.01 * gradient.norm(), (step, name)
        kept += [(gradient, gradient.clone()) for gradient in found.values()]
        if device == "cuda":  # whatever a replaced graph has freed is now gone
            torch.cuda.empty_cache()
        for trainer, _, _ in sides:
            with torch.no_grad():
                for name, gradient in expected.items():
                    trainer.model.module.get_parameter(name).sub_(gradient, alpha=0.1)
            trainer.optimizer.zero_grad()
    assert all(torch.equal(*pair) for pair in kept), "a later step has overwritten a gradient"
    return [trainer.passes.graphs.replays for trainer, _, _ in sides]


@everywhere
@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("granitemoe", True),
        ("gpt_oss", False),
        ("glm4_moe", True),
        pytest.param("qwen2_moe", {"targets": ["mlp", "router", "embeddings"]}, marks=pytest.mark.slow),
        pytest.param("granitemoe", {"targets": ["experts", "router"], "layers": [1]}, marks=pytest.mark.slow),
    ],
)
def test_replayed_steps_give_the_same_losses_counts_and_gradients(call, family, lora):
    replays, without = call(compare, family, lora)
    assert replays >= 10
    assert without == 0


def replays_with(device, change):
    with ExitStack() as hooks:
        return _replays_with(device, change, hooks)


def _replays_with(device, change, hooks):
    """Returns the replays of two steps, for a model that is changed after three others."""
    trainer, monitor, settings = build(device)
    with redirect_stdout(said := io.StringIO()):
        train(trainer, monitor, settings, 3)
    assert said.getvalue() == "Steps now replay CUDA graphs.\n"
    before, seen, layer = trainer.passes.graphs.replays, [], trainer.model.module.model.layers[0]
    assert before
    if change == "hook":
        layer.register_forward_hook(lambda *_: seen.append(1))
    elif change == "global hook":
        hooks.enter_context(register_module_forward_hook(lambda own, *_: seen.append(1) if own is layer else None))
    elif change == "setting":
        layer.residual_multiplier = 0.5
    elif change == "freeze":
        layer.requires_grad_(False)
    else:
        trainer.model.module.eval()
        generate(trainer.model, [[1, 2]], task=0, max_new_tokens=2, batch_size=1, is_finished=lambda _: False)
    monitor.every = 1 if change == "generate" else 0
    train(trainer, monitor, settings, 1)
    monitor.every = 0
    train(trainer, monitor, settings, 1)
    assert bool(seen) == ("hook" in change)
    return trainer.passes.graphs.replays - before


@everywhere
@pytest.mark.parametrize("change", ["hook", "global hook", "setting", "freeze", "generate"])
def test_only_a_users_change_to_the_model_ends_the_replays(call, change):
    assert bool(call(replays_with, change)) == (change == "generate")


def replays_of(device, options):
    trainer, monitor, settings = build(device, **options)
    assert all(np.isfinite(metrics["train/grad_norm"]) for metrics in train(trainer, monitor, settings, 3))
    return trainer.passes.graphs.replays


@everywhere
@pytest.mark.parametrize("options", [{"backend": "loop"}, {"spare_bytes": 1000}, {"recompute": True}], ids=str)
def test_a_pass_that_waits_or_does_not_fit_runs_as_usual(call, options):
    assert call(replays_of, options) == 0


@pytest.mark.slow
@everywhere
def test_a_pass_in_which_adapters_drop_inputs_runs_as_usual(call):
    assert call(replays_of, {"lora": {"targets": ["experts"], "dropout": 0.1}}) == 0


def test_attention_on_tiles_runs_as_usual():
    assert simulated(replays_of, {}, flash_attention=False) == 0
