"""Tasks are compared on their own tokens, and `gram` keeps the whole gradient."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import polymoe
from polymoe.monitor.budget import StepSize, kept_bytes
from polymoe.monitor.prefix import CommonPrefix, Text
from tests.helpers.tiny import gradients, tiny_model
from tests.monitor import oracle
from tests.monitor.oracle import TASKS, assert_grams

LENGTHS = [3, 0, 5]
SYSTEM, OTHER_SYSTEM = list(range(1000, 1030)), [1000, 1001, *range(2000, 2020)]


def gradients_by_position(model, loss):
    """Gives [tokens, V] on all MoE layers. Each token runs through a copy of the layer's weights of its own."""
    copies = []

    def one_by_one(layer, args, output):
        rows = args[0].flatten(0, 1)[:, None, None]
        copies.append([{k: w.detach().clone().requires_grad_() for k, w in layer.named_parameters()} for _ in rows])
        hooks[layer].remove()
        outputs = [torch.func.functional_call(layer, own, row) for own, row in zip(copies[-1], rows, strict=True)]
        return torch.cat(outputs).view_as(output)

    hooks = {block.mlp: block.mlp.register_forward_hook(one_by_one) for block in model.model.layers}
    total = loss()
    weights = [weight for token in zip(*copies, strict=True) for own in token for weight in own.values()]
    found = torch.autograd.grad(total, weights, materialize_grads=True)
    return torch.cat([part.flatten() for part in found]).view(len(copies[0]), -1).double()


def measure(model, text, steps=1, **options):
    monitor = polymoe.Monitor(model, TASKS, **{"exact": True, "prefix": LENGTHS} | options)
    for _ in range(steps):
        with monitor.record(text.task_ids[:, None].expand(text.tokens.shape)):
            text.token_losses(model).sum().backward()
        result = monitor.finish()
    return monitor, result


def cosines(halves_2TV):
    """De-biased: the product of a task's halves stands for its square."""
    norm_T = (4 * (halves_2TV[0] * halves_2TV[1]).sum(dim=1)).sqrt()
    whole_TV = halves_2TV.sum(dim=0)
    return (whole_TV @ whole_TV.T / norm_T / norm_T[:, None]).fill_diagonal_(1).clamp(-1, 1)


@pytest.fixture(scope="module")
def by_position():
    """Returns a batch, and the oracle's gradients of the own tokens and of the prefix, as [half, task, V]."""
    text, model = oracle.Text(task_ids=(0, 1, 2, 0, 1, 2), width=7), tiny_model("mixtral", "eager")
    text.tokens[3:, :5], text.targets[3:] = text.tokens[:3, :5], text.targets[:3]  # so that each task has a signal
    rows_2TSV = gradients_by_position(model, lambda: text.token_losses(model).sum()).view(2, 3, 7, -1)
    is_prefix_TS1 = (torch.arange(7) < torch.tensor(LENGTHS)[:, None])[..., None]
    return text, (rows_2TSV * ~is_prefix_TS1).sum(dim=2), (rows_2TSV * is_prefix_TS1).sum(dim=2)


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(("options", "tolerance"), [({}, 1e-4), ({"exact": False, "buckets": 512}, 0.1)])
def test_both_cosines_and_the_share_equal_per_position_autograd(by_position, monkeypatch, batched, options, tolerance):
    monkeypatch.setattr("polymoe.monitor.gram.accumulator.is_batched", lambda _: batched)
    text, own_2TV, prefix_2TV = by_position
    monitor, result = measure(tiny_model("mixtral"), text, steps=2, **options)
    diagnosis, whole_2TV, close = (
        monitor.diagnosis(),
        own_2TV + prefix_2TV,
        partial(np.testing.assert_allclose, atol=tolerance),
    )
    close(diagnosis.of_kind("all")[0].cosine, cosines(own_2TV))
    close(diagnosis.prefix.whole.cosine, cosines(whole_2TV))
    along = (prefix_2TV * whole_2TV.flip(0)).sum(dim=(0, 2)) / (whole_2TV * whole_2TV.flip(0)).sum(dim=(0, 2))
    close(diagnosis.prefix.share, along)
    assert along[0] > 0.2
    assert (diagnosis.prefix.tokens, diagnosis.prefix.whole.kind, diagnosis.includes_prefix) == (LENGTHS, "all", False)
    for found, parts in ((result.own_overall, own_2TV), (result.overall, whole_2TV)):
        expected = parts.sum(dim=0) @ parts.sum(dim=0).T
        close(found / expected.max(), expected / expected.max())


@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss"])
def test_gram_is_the_whole_gradients_on_every_weight(family):
    model, text = tiny_model(family), oracle.Text()
    assert_grams(model, measure(model, text, watch=["*"])[1], text.gradients(model))


@pytest.mark.parametrize("every", [0, 1])
def test_routing_leaves_the_prefix_out_but_the_load_does_not(every):
    model, text, chosen = tiny_model("mixtral"), oracle.Text(), []
    name = "model.layers.1.mlp.experts"
    model.get_submodule(name).register_forward_pre_hook(lambda _, args: chosen.append(args[1]))
    monitor, result = measure(model, text, every=every)
    counts_BSE = F.one_hot(chosen[0], 4).sum(dim=1).view(*text.tokens.shape, 4)
    own = [counts_BSE[text.task_ids == task, length:].sum(dim=(0, 1)).tolist() for task, length in enumerate(LENGTHS)]
    for routing in (result.routing[name], monitor.diagnosis().routing[None].layers[name]):
        assert routing.counts.tolist() == own
        np.testing.assert_allclose(routing.load, counts_BSE.sum(dim=(0, 1)) / counts_BSE.sum(), rtol=1e-6)
    assert (monitor.diagnosis().prefix.whole is None) == (not every)


def test_the_prefix_is_counted_from_each_examples_start_in_padded_and_packed_rows():
    model = tiny_model("mixtral")
    monitor = polymoe.Monitor(model, ["a", "b"], prefix=2, every=0)
    with monitor.record([[-1, -1, 0, 0, 0, 0, 0, 0, 1]], [[0, 0, 0, 0, 0, 1, 1, 1, 0]]):
        model(torch.arange(9)[None])
    assert monitor.finish().routing["model.layers.0.mlp.experts"].counts.sum(axis=1).tolist() == [2 * 2, 0]
    assert monitor.diagnosis().prefix.tokens == [2, 1]


@pytest.mark.parametrize("options", [{"exact": True}, {"exact": True, "every": 2}, {"buckets": 64}])
def test_a_balancer_makes_the_same_update(options):
    text, updates = oracle.Text(), []
    for prefix in (None, LENGTHS):
        model = tiny_model("mixtral")
        monitor = polymoe.Monitor(model, TASKS, prefix=prefix, **options)
        for weights in polymoe.Balancer(monitor, "imtl").passes():
            with monitor.record(text.task_ids[:, None].expand(text.tokens.shape)):
                (weights[text.task_ids, None] * text.token_losses(model)).sum().backward()
        monitor.finish()
        updates.append(gradients(model))
    torch.testing.assert_close(*updates, rtol=1e-3, atol=1e-5)


def test_the_estimate_is_what_a_sketch_holds():
    monitor = polymoe.Monitor(tiny_model("mixtral"), TASKS, prefix=2, buckets=32)
    held = sum(sums._buckets_CGD.nbytes for sums in monitor._current_step().accumulator.sums.values())
    assert held == kept_bytes(monitor.catalog, StepSize(3, 100, 2, has_prefix=True), 32, monitor.catalog.units)


def test_a_state_is_carried_over_and_never_mixed_with_the_other_kind():
    model, text = tiny_model("mixtral"), oracle.Text()
    own, whole = (measure(model, text, prefix=prefix)[0].state_dict() for prefix in (LENGTHS, None))
    (monitor := polymoe.Monitor(model, TASKS, prefix=LENGTHS)).load_state_dict(own)
    torch.testing.assert_close(monitor.state_dict(), own)
    monitor.load_state_dict(whole)
    assert (monitor.diagnosis().prefix, monitor.diagnosis().includes_prefix) == (None, True)
    with pytest.raises(polymoe.UserError, match="the same `prefix`"):
        polymoe.Monitor(model, TASKS).load_state_dict(own)


def test_mistakes_are_named():
    new = partial(polymoe.Monitor, tiny_model("mixtral"), TASKS)
    for prefix in (-1, [1, 2], 1.5, True, {"a": 1}):
        with pytest.raises(polymoe.UserError, match="found prefix="):
            new(prefix=prefix)
    with pytest.raises(polymoe.UserError, match=r"Give \[batch, sequence\]"), new(prefix=2).record([0, 1]):
        pass
    with pytest.raises(polymoe.UserError, match="Leave out `prefix`"):
        new(prefix=2).record_losses({})


def chats(count, opening, seed, is_document=False):
    """The first of a question's tokens has few values, as a first word has. The last three tokens are the answer."""
    random = np.random.default_rng(seed)
    rows = [np.array([*opening, random.integers(3), *random.integers(100, size=12)]) for _ in range(count)]
    return [Text(row, np.arange(len(row)) >= (0 if is_document else len(row) - 4)) for row in rows]


def lengths(*tasks):
    prefix = CommonPrefix.find(tasks)
    return prefix and [sorted({prefix.length(task, text) for text in texts}) for task, texts in enumerate(tasks)]


def test_the_prefix_is_what_a_task_shares_with_any_other():
    instructed = chats(50, [*SYSTEM, 7, 8, 9], 1)
    assert lengths(chats(50, SYSTEM, 0), instructed, chats(50, OTHER_SYSTEM, 2)) == [[30], [30], [2]]
    assert lengths(instructed) is None


def test_other_system_prompts_do_not_shorten_it():
    odd = [text for seed in range(5) for text in chats(1, [1000, 3000 + seed], seed)]
    assert lengths(chats(95, SYSTEM, 0) + odd, chats(100, SYSTEM, 1)) == [[1, 30], [30]]
    mixed = [chats(share, SYSTEM, share) + chats(100 - share, OTHER_SYSTEM, share) for share in (50, 90)]
    assert lengths(*mixed) == [[22, 30], [22, 30]]
    assert lengths(mixed[0], chats(100, SYSTEM, 1)) == [[2, 30], [30]]


def test_two_tasks_on_one_file_keep_their_questions():
    assert lengths(*[chats(10, SYSTEM, 0) * 20] * 2) == [[30], [30]]


def test_a_position_that_predicts_an_own_token_is_never_prefix():
    assert lengths(chats(50, [1], 0, is_document=True), chats(50, [1], 1, is_document=True)) is None
    assert lengths(chats(50, SYSTEM, 0, is_document=True), chats(50, SYSTEM, 1)) == [[29], [30]]
    assert lengths(*[chats(1, SYSTEM, 0, is_document=True)] * 2) is None
    assert lengths(*[chats(1, SYSTEM, 0)] * 2) == [[39], [39]]


@pytest.mark.parametrize(("sign", "verdict"), [(-1, "conflict"), (0, "no clear effect")])
def test_a_prefix_that_makes_tasks_agree_leaves_their_verdict(sign, verdict):
    """A token's gradient on the bias is its row of the data."""
    model, generator = torch.nn.Linear(1, 32), torch.Generator().manual_seed(0)
    common, first, second = torch.eye(32)[:3]
    mean_BSH = torch.stack([first, sign * first + second]).repeat(4, 1)[:, None].repeat(1, 12, 1)
    mean_BSH[:, :10] = common
    monitor = polymoe.Monitor(model, ["a", "b"], exact=True, watch=[""], prefix=10)
    for _ in range(16):
        with monitor.record(torch.arange(8)[:, None].expand(8, 12) % 2):
            noise_BSH = 0.3 * torch.randn(mean_BSH.shape, generator=generator)
            (model(torch.zeros(8, 12, 1)) * (mean_BSH + noise_BSH)).sum().backward()
        metrics = monitor.finish().metrics()
    diagnosis = monitor.diagnosis()
    assert (diagnosis[""].verdict[0, 1], diagnosis.prefix.whole.verdict[0, 1]) == (verdict, "agreement")
    np.testing.assert_allclose(diagnosis.prefix.share, [100 / 104, 100 / (104 + 4 * sign**2)], atol=0.02)
    assert metrics["monitor/conflict_mean"] > -0.5
