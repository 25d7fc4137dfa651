"""What the ranks send each other, and what they do when one of them cannot go on. Checks run on the ranks."""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import polymoe
from polymoe.monitor.gram import across_ranks
from polymoe.monitor.monitor import NotAttributable
from polymoe.ranks.collectives import Ranks
from tests.helpers.ranks import run_ranks
from tests.helpers.tiny import some_tokens, tiny_model
from tests.monitor.cases import NAMES, TEXT, Case, MoeNet, assert_same, deal, numbers, row_losses
from tests.monitor.oracle import assert_grams, task_gradients


@contextmanager
def traffic():
    """Yields the bytes of each collective that is called."""
    sizes = []

    def counting(real, place):
        def collective(*args, **kwargs):
            sizes.append(args[place].nbytes if place is not None else 0)
            return real(*args, **kwargs)

        return collective

    with ExitStack() as stack:
        for name, place in (("all_reduce", 0), ("broadcast", 0), ("all_to_all_single", 1), ("all_gather_object", None)):
            stack.enter_context(mock.patch.object(dist, name, counting(getattr(dist, name), place)))
        yield sizes


def step(model, monitor, rows=None, penalty=lambda: 0):
    rows = deal("mixed", dist.get_rank(), dist.get_world_size()) if rows is None else rows
    with monitor.record(TEXT.task_ids[rows], rows):
        (row_losses(model, rows).sum() + penalty()).backward()


def gradients_are_summed_before_any_product():
    """Each rank alone would find a cosine of 0.6."""
    layer, sign = nn.Linear(2, 1, bias=False), 1 - 2 * dist.get_rank()
    monitor = polymoe.Monitor(layer, ["A", "B"], watch=[""])
    with monitor.record([0, 1]):
        layer(torch.tensor([[1.0, 2 * sign], [-1.0, 2 * sign]])).sum().backward()
    result = monitor.finish()
    assert result.gram[""].tolist() == [[4, -4], [-4, 4]]
    assert result.conflict("").matrix[0, 1] == 1
    # One example of a task on each rank, without ids, makes two halves.
    assert monitor.history.evidence.weights_BP[0].tolist() == [2, 4, 2]


def example_weights_are_those_of_the_ranks_that_have_the_task():
    layer, rank = nn.Linear(1, 1, bias=False), dist.get_rank()
    monitor, examples_T = polymoe.Monitor(layer, ["A", "B"], watch=[""]), torch.tensor([[2, 0], [0, 4]])[rank]
    with monitor.record([rank] * examples_T[rank]):
        layer(torch.full((examples_T[rank], 1), 3.0)).mean().backward()
    monitor.finish(example_weights=1 / examples_T)
    evidence = monitor.history.evidence
    assert (evidence.products_BCP[0, 0] / evidence.weights_BP[0]).tolist() == pytest.approx([9, 9, 9])


def bytes_sent(rows, width=256, tasks=(0, 1, 2, 3), **options):
    layer = nn.Linear(width, width, bias=False)
    monitor = polymoe.Monitor(layer, NAMES, watch=[""], **options)
    for _ in range(2):
        with monitor.record(torch.tensor(tasks).repeat(rows // len(tasks))):
            layer(torch.randn(rows, width)).square().sum().backward()
        with traffic() as sizes:
            monitor.finish()
    return sizes


def little_is_sent():
    def most(*args, **options):
        return max(Ranks.world().gather(sum(bytes_sent(*args, **options)), "the test's bytes"))

    gradient, halves, slack = 4 * 256 * 256, 2 * len(NAMES), 4096
    assert 0 < most(2048, buckets=128) - 4 * 128 * halves < slack < gradient / 50
    assert 0 < most(16, exact=True) - 4 * 16 * 2 * 256 < slack  # the factors
    assert 0 < most(2048, exact=True) - halves * gradient < slack  # the sums
    assert 0 < most(512, tasks=(dist.get_rank(),), exact=True) - 2 * gradient < slack  # those of the rank's own task
    with mock.patch.object(across_ranks, "_ROUND_VALUES", 10_000):
        for rows in (512, 2048):
            assert max(bytes_sent(rows, exact=True)) <= 4 * 2 * 10_000
    (unmeasured,) = bytes_sent(16, every=0)
    assert unmeasured < 200


def losses_are_recorded(experts):
    torch.manual_seed(0)
    whole, model = Case().build(), Case().build()
    polymoe.parallelize(model, experts)
    monitor, rows = polymoe.Monitor(model, NAMES, exact=True), deal("mixed", dist.get_rank(), 2)

    def losses(model, rows):
        loss_B = row_losses(model, rows)
        return loss_B, loss_B.square(), (loss_B * TEXT.task_ids[rows]).sin()

    own = losses(model, rows)
    names = ["a", "b"] if dist.get_rank() else ["c", "a"]
    monitor.record_losses({name: own[NAMES.index(name)] for name in names})
    sum(own).sum().backward()
    result = monitor.finish()

    def expected():
        (a, b, c), first, second = losses(whole, slice(None)), deal("mixed", 0, 2), deal("mixed", 1, 2)
        return [a.sum(), b[second].sum(), c[first].sum(), 0 * a.sum()]

    assert result.present.tolist() == [True, True, True, False]
    assert_grams(whole, result, task_gradients(whole, expected))


def one_rank_refuses_for_all(weights, **spread):
    model = Case(weights=weights).build()
    polymoe.parallelize(model, **spread)
    monitor = polymoe.Monitor(model, NAMES)
    with monitor.record([0, 1] + [2] * dist.get_rank()):
        row_losses(model, slice(2)).sum().backward()
    with pytest.raises(NotAttributable, match=r"layers\.0 gets an input of shape \[2, 7, 8\].*task_ids \[3\]"):
        monitor.finish()
    step(model, monitor)
    assert monitor.finish().gram


def the_audit_is_of_all_ranks():
    model = Case().build()
    monitor, router = polymoe.Monitor(model, NAMES), model.layers[1].router.weight
    rows = deal("idle", dist.get_rank(), 2)
    step(model, monitor, rows, lambda: dist.get_rank() * 1e-9 * router.sum())
    assert monitor.finish().gram
    step(model, monitor, rows, lambda: dist.get_rank() * router.sum())
    with pytest.raises(NotAttributable, match=r"layers\.1\.router\.weight is not the sum"):
        monitor.finish()


class Borrowing(MoeNet):
    def forward(self, input_ids):
        return super().forward(input_ids) * self.norm.weight.sum()


def what_needs_other_ranks_is_not_replayed():
    for spread in ({"experts": 2}, {"shard": True}):
        polymoe.parallelize(model := Borrowing(), **spread)
        step(model, monitor := polymoe.Monitor(model, NAMES, watch=["norm"]))
        with pytest.raises(NotAttributable, match=r"gradient of norm\.weight by task, the model would have to run"):
            monitor.finish()

    polymoe.parallelize(model := MoeNet(is_list=True), 2)
    step(model, monitor := polymoe.Monitor(model, NAMES))
    with pytest.raises(NotAttributable, match=r"0\.experts is split over ranks") as refusal:
        monitor.finish()
    assert refusal.value.result.routing["layers.0.experts"].counts.sum(axis=1).tolist() == [56, 56, 42, 0]


def a_wrapper_of_data_parallelism_is_never_replayed():
    model = nn.parallel.DistributedDataParallel(Borrowing())
    step(
        model,
        monitor := polymoe.Monitor(model, NAMES, exact=True, watch=["module.norm"]),
        deal("idle", dist.get_rank(), 2),
    )
    result = monitor.finish()

    def losses():
        return [(row_losses(model.module, slice(None)) * (TEXT.task_ids == task)).sum() for task in range(len(NAMES))]

    assert_grams(model, result, task_gradients(model, losses))


def frozen_weights_of_another_dtype_stay_out_of_the_sums():
    results = []
    for shard in (False, True):
        model = tiny_model("granitemoe", use_cache=False).bfloat16()
        polymoe.add_lora(model, rank=2)
        parallel = polymoe.parallelize(model, 2, shard=shard)
        step(model, monitor := polymoe.Monitor(model, NAMES, exact=True))
        results.append(monitor.finish().gram)
        assert all((weight.grad is None) != weight.requires_grad for weight in parallel.named_parameters().values())
    assert results[0]["model.layers.0.block_sparse_moe.router"].any()
    torch.testing.assert_close(*results)


def mistakes_are_named():
    rank = dist.get_rank()
    for spread in ({"experts": 2}, {"shard": True}):
        early = polymoe.Monitor(model := Case().build(), NAMES)
        polymoe.parallelize(model, **spread)
        with pytest.raises(polymoe.UserError, match=r"Call polymoe\.parallelize first"):
            step(model, early)
        with pytest.raises(polymoe.UserError, match="for the same module"):
            polymoe.Monitor(model.layers, NAMES)
    with pytest.raises(polymoe.UserError, match="shard=False"):
        polymoe.Monitor(model, NAMES).record_losses({"a": row_losses(model, slice(2))})

    model = Case().build()
    with pytest.raises(polymoe.UserError, match=r"tasks=\['a'\] on rank 0, but \['a', 'b'\] on rank 1"):
        polymoe.Monitor(model, NAMES[: rank + 1]).finish()
    (monitor := polymoe.Monitor(model, NAMES)).finish()
    with pytest.raises(polymoe.UserError, match=r"loss_scale=1\.0 on rank 0, but 2\.0"):
        monitor.finish(loss_scale=1 + rank)

    polymoe.parallelize(model, 2)
    monitor = polymoe.Monitor(model, NAMES)
    with pytest.raises(polymoe.UserError, match="only some ranks are inside"):
        step(model, monitor) if rank else row_losses(model, slice(0))


CHECKS = {
    "gradients are summed before any product": gradients_are_summed_before_any_product,
    "example weights": example_weights_are_those_of_the_ranks_that_have_the_task,
    "little is sent": little_is_sent,
    "losses, whole experts": partial(losses_are_recorded, 1),
    "losses, split experts": partial(losses_are_recorded, 2),
    "one rank refuses for all": partial(one_rank_refuses_for_all, "full", experts=2),
    "one rank refuses for all, sharded": partial(one_rank_refuses_for_all, "frozen", experts=2, shard=True),
    "the audit is of all ranks": the_audit_is_of_all_ranks,
    "no replay that needs other ranks": what_needs_other_ranks_is_not_replayed,
    "no replay of DDP": a_wrapper_of_data_parallelism_is_never_replayed,
    "frozen weights of another dtype": frozen_weights_of_another_dtype_stay_out_of_the_sums,
    "mistakes are named": mistakes_are_named,
}


def run_checks(names, passed):
    for name in names:
        torch.manual_seed(0)
        CHECKS[name]()
        dist.barrier()
        (passed / name).touch()


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    """The checks share one start of the ranks. A failure may leave a rank waiting, so the rest then get new ranks."""
    passed, failed, waiting = tmp_path_factory.mktemp("passed"), {}, list(CHECKS)
    while waiting:
        try:
            run_ranks(2, run_checks, waiting, passed)
            break
        except Exception as error:
            name, *waiting = [name for name in waiting if not (passed / name).exists()]
            failed[name] = error
    return failed


@pytest.mark.parametrize("name", CHECKS)
def test_on_two_ranks(name, failures):
    if name in failures:
        raise failures[name]


def packed_steps(family, **spread):
    """Only the first rank has a row with two tasks, but finding out whether they leak takes all ranks."""
    model = tiny_model(family, use_cache=False).train()
    polymoe.add_lora(model.requires_grad_(False), rank=2)
    parallel, optimizer = polymoe.parallelize(model, **spread), torch.optim.SGD(model.parameters(), lr=0.1)
    monitor, results = polymoe.Monitor(model, NAMES, exact=True), []
    task_ids, positions = torch.tensor([[0] * 5 + [1] * 6, [2] * 11]), torch.tensor([[*range(5), *range(6)], range(11)])
    rows = [dist.get_rank()] if dist.is_initialized() else [0, 1]
    for _ in range(2):
        with monitor.record(task_ids[rows], 0 * task_ids[rows]):
            model(some_tokens()[rows], position_ids=positions[rows]).logits.square().mean(dim=(1, 2)).sum().backward()
        try:
            results.append(monitor.finish())
        except NotAttributable as refusal:
            return str(refusal)
        parallel.finish()
        optimizer.step()
        optimizer.zero_grad()
    return numbers(results, monitor.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("shard", [False, True])
def test_packed_rows_on_one_rank(shard):
    for found in run_ranks(2, packed_steps, "granitemoe", experts=2, shard=shard):
        assert_same(found, packed_steps("granitemoe"), "packed")
    for refusal in run_ranks(2, packed_steps, "nemotron_h", experts=2, shard=shard):
        assert "reach each other whatever the positions are" in refusal
