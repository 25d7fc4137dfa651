import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import polymoe
from polymoe.monitor.budget import StepSize, kept_bytes
from polymoe.monitor.catalog import Catalog
from polymoe.monitor.gram import sketch
from polymoe.monitor.gram.accumulator import Accumulator, Buckets
from tests.helpers.tiny import tiny_model
from tests.monitor.oracle import TASKS, Text, measure


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 300), st.sampled_from([8, 1 << 18]))
def test_factors_rows_and_whole_gradients_land_on_the_same_buckets(num_out, num_in, buckets, chunk):
    """A tied weight gets all three, and they must add up."""
    (unit,) = Catalog(nn.Linear(num_in, num_out, bias=False), [""], []).units
    (slot,), left, right, counts = unit.slots, torch.randn(37, num_out), torch.randn(37, num_in), [20, 0, 17]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sketch, "_CHUNK_VALUES_CPU", chunk)
        by_factors, by_whole = (sketch.SketchSums(unit, 3, buckets, seed=5) for _ in range(2))
    by_factors.add_product(slot, 0, left, right, counts)
    for half, (lefts, rights) in enumerate(zip(left.split(counts), right.split(counts), strict=True)):
        by_whole.add_whole(slot, half, (lefts.T @ rights)[None])
    torch.testing.assert_close(by_factors._buckets_CGD, by_whole._buckets_CGD, rtol=1e-3, atol=1e-3)


def test_the_sketch_is_unbiased_and_its_error_is_new_on_every_step():
    model, text = tiny_model("granitemoe", num_hidden_layers=1), Text(width=3)
    exact, monitor, steps = text.measure(model, watch=[""]), polymoe.Monitor(model, TASKS, watch=[""], buckets=32), []
    for _ in range(150):
        with monitor.record(text.task_ids):
            text.token_losses(model).sum().backward()
        steps.append(monitor.finish().gram)
    for name, expected in exact.gram.items():
        grams = torch.stack([step[name] for step in steps])
        error = grams.std(dim=0) / len(steps) ** 0.5
        assert ((grams.mean(dim=0) - expected).abs() <= 4 * error + 1e-7).all(), name
        assert error.max() < 0.03 * expected.max()
        assert error.max() > 0


def cosine_errors(exact, sketched, names):
    first, second = torch.triu_indices(len(exact.tasks), len(exact.tasks), 1)
    errors = [(exact.conflict(name).matrix - sketched.conflict(name).matrix)[..., first, second] for name in names]
    return torch.cat([error.flatten() for error in errors]).abs()


def test_cosines_at_the_default_size_are_within_0_025():
    model = tiny_model("olmoe", hidden_size=256, intermediate_size=256, num_experts=8, initializer_range=0.05)
    text, tasks = Text(task_ids=range(12), width=24), list("abcdefghijkl")
    exact, sketched = (text.measure(model, tasks=tasks, exact=mode) for mode in (True, False))
    errors = cosine_errors(exact, sketched, [name for name in exact.gram if name.endswith("experts")])
    assert errors.isfinite().sum() > 600
    assert 0 < errors.nanquantile(0.99) < 0.025


def test_rank_one_gradients_with_a_few_large_features_are_no_worse():
    """Real activations look like this, and it is where a two-sided projection fails."""
    model, tasks = nn.Linear(512, 512, bias=False), [str(task) for task in range(30)]
    x, target = (torch.randn(30, 512) * (1 + 10 * (torch.arange(512) % 100 == 0)) + 1 for _ in range(2))
    results = [
        measure(model, lambda: (model(x) * target).sum(), range(30), tasks, watch=[""], exact=not seed, seed=seed)
        for seed in range(11)
    ]
    assert torch.cat([cosine_errors(results[0], result, [""]) for result in results[1:]]).quantile(0.99) < 0.025


def test_groups_that_fit_in_the_buckets_stay_exact():
    model, text = tiny_model("mixtral"), Text()
    exact, sketched = text.measure(model), text.measure(model, exact=False, buckets=64)
    torch.testing.assert_close(sketched.gram["model.layers.0.mlp.gate"], exact.gram["model.layers.0.mlp.gate"])
    assert not torch.allclose(sketched.gram["model.layers.0.mlp.experts"], exact.gram["model.layers.0.mlp.experts"])


def test_memory_does_not_grow_with_the_experts():
    for width in (12, 1200):
        catalog = Catalog(tiny_model("mixtral", intermediate_size=width), [], [])
        sums = Accumulator(catalog, 6, Buckets(None, 32), 0, []).sums.values()
        held = sum(part._buckets_CGD.nbytes for part in sums)
        step = StepSize(tasks=3, tokens=100, choices=2)
        assert held == kept_bytes(catalog, step, 32, catalog.units) == 2 * (4 + 1) * 6 * 32 * 4
