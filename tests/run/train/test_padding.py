"""On an accelerator, microbatches are padded to a few widths, which changes no result."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from polymoe.config import TrainConfig
from polymoe.data import Example, Sample
from polymoe.data.packing import standard_width
from polymoe.models.language_model import LanguageModel
from polymoe.monitor.monitor import Monitor
from polymoe.ranks.collectives import Ranks
from polymoe.run.train.batches import eval_microbatches, local_microbatches
from polymoe.run.train.step import ForwardBackward
from tests.helpers.tiny import gradients
from tests.run.train.steps import TASKS
from tests.run.train.test_sharing import ROUTERS, SAMPLES

MANY = np.arange(1, 70_000, 7)


def stand_in(device="mps", rank=0, ranks=1, can_pack=True, longest_packed=math.inf, context=None):
    """Packing needs only these of a model."""
    data, text = Ranks(), SimpleNamespace(max_position_embeddings=context)
    data.rank, data.size = rank, ranks
    return SimpleNamespace(
        device=torch.device(device),
        module=SimpleNamespace(config=SimpleNamespace(get_text_config=lambda: text)),
        parallel=SimpleNamespace(mesh=SimpleNamespace(data=data)),
        obstacles_to_sharing=dict.fromkeys((False, True), None if can_pack else "its attention"),
        routes_by_task=False,
        can_pack=can_pack,
        longest_packed=longest_packed,
    )


def draw_step(random, tokens):
    """Each of four tasks has an instruction, and examples of about 200 tokens."""
    samples = []
    while True:
        task = int(random.integers(4))
        text = np.r_[np.full(20 * task + 10, task), random.integers(9, 999, int(random.lognormal(4.8, 0.7)) + 1)]
        if (tokens := tokens - len(text)) < 0:
            return samples
        samples.append(Sample(task, len(samples), Example(text, text > 500)))


@pytest.mark.parametrize("ranks", [1, 8])
def test_200_default_steps_meet_at_most_12_shapes(ranks):
    random, settings, shapes = np.random.default_rng(0), TrainConfig(), {"cpu": set(), "mps": set()}
    for step in range(settings.steps):
        samples, salt = draw_step(random, settings.tokens_per_step), None if step % 25 else step
        for device, found in shapes.items():
            batches = local_microbatches(samples, stand_in(device, step % ranks, ranks), settings, salt)
            found |= {batch.input_ids.shape for batch in batches}
    assert len(shapes["mps"]) <= 12 < 50 < len(shapes["cpu"])


def test_there_are_few_widths_and_large_ones_waste_at_most_an_eighth():
    packed, unpacked = (np.array([standard_width(int(width), kind) for width in MANY]) for kind in (True, False))
    assert (np.minimum(packed, unpacked) >= MANY).all()
    assert len(set(packed[MANY <= 4096])) == 11
    assert max((packed / MANY)[MANY > 4096].max(), (unpacked / MANY)[MANY > 128].max()) <= 1.125


def test_padding_keeps_to_the_limits_of_tokens_and_positions():
    def shapes(tokens, **model):
        batches = eval_microbatches(SAMPLES, stand_in(**model), TrainConfig(microbatch_tokens=tokens))
        longest = [int((batch.example_ids[batch.task_ids >= 0].bincount()).max()) for batch in batches]
        assert [int(batch.position_ids.max()) + 1 for batch in batches] == longest
        return [tuple(batch.input_ids.shape) for batch in batches]

    assert shapes(100) == [(1, 100)]
    assert shapes(1024, longest_packed=8) == [(1, 128)] * 3
    assert shapes(1024, can_pack=False) == [(8, 16)]
    assert shapes(100, can_pack=False) == shapes(1024, can_pack=False, context=12) == [(8, 12)]


@pytest.mark.parametrize(("kind", "share"), [("a correction bias", True), ("polymoe's", True), ("by task", False)])
def test_padding_changes_no_loss_gradient_count_or_evidence(kind, share):
    results = []
    for width in (0, 128):
        model = LanguageModel(ROUTERS[kind](), tasks=TASKS)
        settings = TrainConfig(balance_coefficient=0.5, correction_rate=0.01, share_prefixes=share)
        monitor = Monitor(model.module, TASKS, exact=True)
        passes = ForwardBackward(model, settings, TASKS, monitor)
        (batch,) = local_microbatches(SAMPLES, model, settings, monitor.salt_of_halves())
        step = passes.start([batch.padded(width)])
        metrics = passes.metrics(passes.run(step, torch.tensor([0.5, 2.0, 1.0])), step)
        metrics |= passes.router_losses.finish(update=True) | monitor.finish().metrics()
        assert (metrics["train/saved_share"] > 0) == share
        results.append((metrics, gradients(model.module), model.module.state_dict(), monitor.state_dict()))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)
