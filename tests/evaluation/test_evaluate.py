import re
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, TensorDataset

import polymoe
from polymoe import UserError
from polymoe.ranks.collectives import LostRank, Ranks
from tests.helpers.ranks import run_ranks
from tests.helpers.tiny import tiny_model
from tests.parallel.parity import HIDDEN, Net

FIVE = [{"id": number, "label": 0} for number in range(5)]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(FIVE)

    def __len__(self):
        return len(FIVE)


@dataclass
class Boxes:
    corners: torch.Tensor


def ids(examples):
    return [example["id"] for example in examples]


def everything(predictions, examples):
    return {"predictions": predictions, "examples": examples}


def _counts_once(with_tables=False):
    """Five examples, of which one is right."""
    world, kinds = Ranks.world(), [FIVE, tuple(FIVE), iter(FIVE), Stream()]
    if with_tables:
        import datasets  # seconds on each rank

        kinds += [table := datasets.Dataset.from_list(FIVE), table.to_iterable_dataset()]
    for dataset in kinds:
        batches, calls = [], []

        def predict(examples, batches=batches):
            batches.append(ids(examples))
            return ids(examples)

        def metric(predictions, examples, calls=calls):
            calls.append((predictions, examples))
            right = [prediction == example["label"] for prediction, example in zip(predictions, examples, strict=True)]
            return {"accuracy": sum(right) / len(right), "count": len(right)}

        assert polymoe.evaluate(predict, dataset, metric, batch_size=2) == {"accuracy": 0.2, "count": 5}
        assert calls == ([] if world.rank else [([0, 1, 2, 3, 4], FIVE)])
        assert {len(batch) for batch in batches} <= {1, 2}
        assert sorted(n for own in world.gather(batches, "") for batch in own for n in batch) == [0, 1, 2, 3, 4]

    for size in (0, 1):
        assert polymoe.evaluate(ids, FIVE[:size], everything) == {"predictions": [0][:size], "examples": FIVE[:size]}
    rows = TensorDataset(torch.arange(8.0).view(4, 2).bfloat16(), torch.arange(4))
    found = polymoe.evaluate(lambda batch: torch.stack([x for x, _ in batch]).sum(dim=1), rows, everything)
    assert found["predictions"] == [1, 5, 9, 13]


def _fails_on_all(culprit, error, text, *args, **options):
    """Others are told the cause. A user's mistake is one on every rank."""
    is_own = error is UserError or dist.get_rank() == culprit
    with pytest.raises(error if is_own else LostRank, match=text if is_own else f"(?s)Rank {culprit} failed.*{text}"):
        polymoe.evaluate(*args, **options)


def _failures():
    rank = dist.get_rank()
    _fails_on_all(1, KeyError, "absent", lambda batch: [{}["absent"]] if rank == 1 else batch, FIVE, everything)
    _fails_on_all(0, ZeroDivisionError, "division", ids, FIVE, lambda *_: {"mean": 1 / 0})
    _fails_on_all(1, ZeroDivisionError, "division", list, (1 / (rank - 1) for _ in FIVE), everything)
    _fails_on_all(1, UserError, "1 predictions for 2 examples", lambda batch: batch[rank == 1 :], FIVE, everything)
    _fails_on_all(1, UserError, "rank 0 has 5 examples, rank 1 has 4", ids, FIVE[rank:], everything)
    for data in ([{"id": 2 * rank}, {"id": 2 * rank + 1}], [Boxes(torch.full((2,), rank))] * 2):
        _fails_on_all(1, UserError, "example 1 differs between rank 0 and rank 1", list, data, everything)
    assert polymoe.evaluate(ids, FIVE, everything)["predictions"] == [0, 1, 2, 3, 4]


def _lockstep(**layout):
    """An example is a number of passes, as a generated answer's length is."""

    def predict_with(model):
        return lambda batch: [sum(model(torch.ones(n, HIDDEN) / step, 0) for step in range(1, n + 1)) for n in batch]

    torch.manual_seed(0)
    whole = Net()
    torch.manual_seed(0)
    model = Net()
    parallel = polymoe.parallelize(model, **layout)
    for passes in ([3, 1], [1, 3, 1], [2], []):
        found = polymoe.evaluate(predict_with(model), passes, everything, batch_size=1, model=model)
        torch.testing.assert_close(found["predictions"], [y.detach() for y in predict_with(whole.eval())(passes)])

    def fail(*_):
        raise KeyError("between the layers")

    def after_a_pass(batch):
        return predict_with(model)(batch) + [{}["after a pass"] for n in batch if n == 1]

    _fails_on_all(1, KeyError, "after a pass", after_a_pass, [3, 1], everything, model=model)
    # Training goes on from there.
    parallel.backward(lambda x: model(x, 0), [torch.ones(2, HIDDEN)])
    assert parallel.finish() > 0
    if dist.get_rank() == 1:
        model.layers[1].mix.register_forward_hook(fail)
    _fails_on_all(1, KeyError, "between the layers", predict_with(model), [3, 1], everything, model=model)


def _on_two_ranks():
    _counts_once()
    _failures()
    for layout in ({}, {"experts": 2}, {"shard": True}, {"experts": 2, "shard": True}):
        _lockstep(**layout)
    model = Net()
    polymoe.parallelize(model, experts=2)
    layer, x = model.layers[dist.get_rank()], torch.ones(1, HIDDEN)
    _fails_on_all(0, UserError, "different parts", lambda _: layer(x), [0, 1], everything, model=model)


def test_one_process_counts_each_example_once():
    _counts_once(with_tables=True)


def test_two_ranks_count_once_stay_in_step_and_fail_together():
    run_ranks(2, _on_two_ranks)


@pytest.mark.parametrize("with_tables", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_three_ranks_count_each_example_once(with_tables):
    run_ranks(3, _counts_once, with_tables)


@pytest.mark.slow
@pytest.mark.parametrize("shard", [False, True])
def test_replicas_of_split_experts_stay_in_step(shard):
    run_ranks(4, _lockstep, experts=2, shard=shard)


def test_the_model_and_the_random_state_are_left_as_they_were():
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.BatchNorm1d(1).eval())
    before = torch.get_rng_state()

    def predict(batch):
        return [(model.training, model[0].training, torch.is_grad_enabled(), torch.rand(())) for _ in batch]

    assert polymoe.evaluate(predict, [0], everything, model=model)["predictions"][0][:3] == (False, False, False)
    assert [part.training for part in model.modules()] == [True, True, False]
    assert torch.equal(torch.get_rng_state(), before)


def test_tensors_are_copied_to_the_cpu_without_their_graph_or_their_batch():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    output = torch.ones(100, 4, device=device, requires_grad=True) * 2
    found = polymoe.evaluate(lambda batch: [{"boxes": Boxes(output[n])} for n in batch], range(3), everything)
    for corners in (prediction["boxes"].corners for prediction in found["predictions"]):
        assert (corners.is_cpu, corners.requires_grad, corners.untyped_storage().nbytes()) == (True, False, 16)
        assert corners.tolist() == [2] * 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dataset": {"test": FIVE}}, "found a dict as the data set"),
        ({"dataset": "eval.jsonl"}, "found a str as the data set"),
        ({"batch_size": 0}, "batch_size=0"),
        ({"predict": lambda _: None}, "predict returned one NoneType"),
        ({"predict": lambda _: "12345"}, "predict returned one str"),
        ({"predict": lambda _: torch.zeros(())}, "predict returned one Tensor"),
        ({"predict": lambda batch: [lambda: 0] * len(batch)}, "predict returned something that cannot be pickled"),
        ({"metric": lambda *_: 0.5}, "the metric returned a float"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(UserError, match=re.escape(message)):
        polymoe.evaluate(**{"predict": ids, "dataset": FIVE, "metric": everything} | changes)


def _batches_before_a_replica_fails():
    model, rank, batches = tiny_model("mixtral"), dist.get_rank(), []
    polymoe.parallelize(model, experts=2)

    def predict(batch):
        batches.append(batch)
        if rank == 1:
            raise KeyError("absent")
        model(torch.tensor([batch]))
        return batch

    _fails_on_all(1, KeyError, "absent", predict, range(40), everything, batch_size=1, model=model)
    return len(batches)


@pytest.mark.slow
def test_a_failure_stops_the_other_replicas_of_split_experts_at_once():
    assert run_ranks(4, _batches_before_a_replica_fails) == [1] * 4
