"""The monitor's per-task products on the Triton backend."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import polymoe
from polymoe.kernels.triton_backend import LazyFactors, Rows
from polymoe.monitor.catalog import Slot, Unit
from polymoe.monitor.gram import accumulator, batched_exact, sketch
from polymoe.monitor.gram import factors as plain
from polymoe.monitor.gram.batched_sketch import BatchedSketchSums
from polymoe.monitor.gram.factors import Segments, TritonFactors
from tests.helpers.ranks import run_ranks
from tests.kernels.cases import TRITON_DEVICE, needs_cuda, needs_triton
from tests.kernels.interpreter import interpret_without_a_gpu
from tests.monitor.oracle import TASKS, assert_grams, task_gradients
from tests.stages.cases import TASK_IDS, Training, inputs, losses_of, trained

pytestmark = needs_triton
GROUPS = 3  # and one more for padding
DEPTHS = [2, pytest.param(30, marks=pytest.mark.slow)]


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    """Also under the interpreter, and with weights so small that their factors would never be kept."""
    monkeypatch.setattr(accumulator, "is_batched", lambda _: True)
    monkeypatch.setattr(batched_exact, "_SMALL_SUMS", 0)


def microbatch(counts_EG, size_out, size_in, dtype=torch.float32):
    """Factors with one gathered side, and each counted group's gradient in fp64. What must not count is NaN."""
    counts = torch.tensor(counts_EG)
    num_rows = int(counts.sum())
    left, tokens = torch.randn(num_rows + 3, size_out).to(dtype), torch.randn(9, size_in).to(dtype)
    index = torch.randint(9, (num_rows + 3,), dtype=torch.int32)
    parts = (rows[:num_rows].split(counts.flatten().tolist()) for rows in (left, tokens[index]))
    gradients = []
    for number, (lefts, rights) in enumerate(zip(*parts, strict=True)):
        gradients.append(lefts.double().T @ rights.double())
        if number % counts.shape[1] == counts.shape[1] - 1:
            lefts.fill_(torch.nan)
    left[num_rows:] = torch.nan
    left, tokens, index, ends = (t.to(TRITON_DEVICE) for t in (left, tokens, index, counts.flatten().cumsum(0)))
    lazy = LazyFactors("gate_up", 0, left, Rows(tokens, index), ends.view_as(counts))
    factors = TritonFactors(lazy, Segments(lazy.ends, len(left)))
    return factors, torch.stack(gradients).unflatten(0, counts.shape)[:, :-1]


def random_counts(random, num_experts):
    """Groups that are empty, that share a tile and that span several."""
    return [random.choices([0, 0, 1, 5, 19], k=GROUPS + 1) for _ in range(num_experts)]


def assert_close(actual, expected):
    atol = 1e-5 * max(expected.abs().max().item(), 1)
    torch.testing.assert_close(actual.cpu().double(), expected.cpu().double(), rtol=0, atol=atol)


def slot_for(gradients_EGOI):
    unit = Unit(len(gradients_EGOI))
    unit.slots.append(Slot("weight", gradients_EGOI[:, 0].float().to(TRITON_DEVICE), unit, is_stack=True))
    return unit.slots[0]


def exact_gram(batches):
    gradients_EGOI = sum(expected for _, expected in batches)
    slot, flat_EGD = slot_for(gradients_EGOI), gradients_EGOI.flatten(2)
    sums = batched_exact.BatchedExactSums(slot.unit, gradients_EGOI.shape[1])
    for factors, _ in batches:
        sums.add_factors(slot, factors)
    assert_close(sums.gram(), flat_EGD @ flat_EGD.mT)
    return sums._stacks[slot]


@pytest.mark.parametrize("examples", DEPTHS)
@pytest.mark.parametrize("way", ["pairs", "pairs in one lane", "tiles", "sums"])
def test_exact_grams_over_microbatches(use_tiles, monkeypatch, way, examples):
    from polymoe.kernels.triton_backend import grams, outer

    use_tiles()
    monkeypatch.setattr(grams, "_COST_OF_A_VALUE", 1e9 if "pairs" in way else -1e9)
    monkeypatch.setattr(*((outer, "add_group_gradients") if "pairs" in way else (grams, "cross_gram")), None)
    monkeypatch.setattr(plain, "SCRATCH_VALUES", 3 * GROUPS * 16 * 32)
    monkeypatch.setattr(batched_exact, "_DEEPEST_PRODUCT", 300)
    monkeypatch.setattr(batched_exact, "_PART_DEPTH", 100)
    monkeypatch.setattr(grams, "_MAX_LANES", 1 if "one lane" in way else 4)

    @settings(max_examples=examples)
    @given(st.randoms(use_true_random=True))
    def check(random):
        sizes = [random.randint(*((1, 3) if way == "sums" else (25, 32))) for _ in range(2)]
        dtype = random.choice([torch.float32, torch.float16, torch.bfloat16])
        counts = [[*random_counts(random, 1), [0] * (GROUPS + 1), [2, 17, 0, 19]] for _ in range(2)]
        gradients = exact_gram([microbatch(each, *sizes, dtype) for each in counts])
        assert (gradients._sums_SOI is not None) == (way == "sums")

    check()


def test_multiplying_out_never_holds_more_than_the_scratch_buffer(monkeypatch):
    from polymoe.kernels.triton_backend import grams, outer

    sizes, add = [], outer.add_group_gradients
    monkeypatch.setattr(outer, "add_group_gradients", lambda *given: (sizes.append(given[3].numel()), add(*given)))
    monkeypatch.setattr(grams, "_COST_OF_A_VALUE", -1e9)
    monkeypatch.setattr(plain, "SCRATCH_VALUES", 2 * GROUPS * 16 * 16 + 1)
    exact_gram([microbatch([[1, 2, 0, 1]] * 2, 16, 40)])
    assert sizes == [2 * GROUPS * 16 * width for width in (16, 16, 8)]


@pytest.mark.parametrize("sizes", [(25, 32), (32, 25)])
def test_a_weighted_sum_of_kept_factors(use_tiles, sizes):
    """The weights go onto the narrower side, which is the gathered one in the second case."""
    use_tiles()
    factors, gradients_EGOI = microbatch([[2, 17, 0, 3], [0] * 4, [0, 1, 5, 0]], *sizes)
    stack, weight_EG = exact_gram([(factors, gradients_EGOI)]), torch.randn(3, GROUPS)
    assert stack._kept
    assert_close(stack.weighted_sum(weight_EG.to(TRITON_DEVICE)), (weight_EG[..., None, None] * gradients_EGOI).sum(1))


def sketches(factors, gradients_EGOI, buckets):
    """From the kernel, added twice, and from the CPU's code given whole gradients."""
    slot, num_groups = slot_for(gradients_EGOI), gradients_EGOI.shape[1]
    fused, whole = (kind(slot.unit, num_groups, buckets, seed=1) for kind in (BatchedSketchSums, sketch.SketchSums))
    for _ in range(2):
        fused.add_factors(slot, factors)
    for half, gradient_COI in enumerate(gradients_EGOI.to(TRITON_DEVICE).unbind(1)):
        whole.add_whole(slot, half, 2 * gradient_COI.float())
    return fused._buckets_CGD, whole._buckets_CGD


@pytest.mark.parametrize("examples", DEPTHS)
def test_the_kernel_folds_onto_the_same_buckets_as_the_monitor(use_tiles, monkeypatch, examples):
    from polymoe.kernels.triton_backend import fold

    use_tiles()
    monkeypatch.setattr(fold, "_ENOUGH_PROGRAMS", 2 * 2 * GROUPS)

    @settings(max_examples=examples)
    @given(st.randoms(use_true_random=True))
    def check(random):
        sizes = random.randint(20, 40), random.choice([1, 19, 25, 37])
        factors, gradients = microbatch([*random_counts(random, 1), [0, 19, 0, 2]], *sizes)
        assert_close(*sketches(factors, gradients, random.randint(260, 600)))

    check()


@needs_cuda
@pytest.mark.parametrize("cost", [1e9, -1e9])
def test_on_a_gpu_at_full_tile_size(monkeypatch, cost):
    from polymoe.kernels.triton_backend import grams

    monkeypatch.setattr(grams, "_COST_OF_A_VALUE", cost)
    batches = [microbatch(torch.randint(100, (8, 17)).tolist(), 512, 384, torch.bfloat16) for _ in range(2)]
    exact_gram(batches)
    assert_close(*sketches(*batches[0], 16384))


class Layer:
    """Two microbatches with padding, through an MoE layer with biases."""

    TASK_IDS = torch.tensor([[0, 0, 0, -1], [1, 1, 1, 1], [2, 2, -1, -1], [0, 0, 0, 0], [1, 1, 2, 2]])
    MICROBATCHES = slice(0, 3), slice(3, 5)

    def __init__(self):
        self.model = nn.Sequential(polymoe.MoE(12, 7, 2, top_k=1, normalize=False, expert_bias=True)).to(TRITON_DEVICE)
        self.x, self.task_ids = torch.randn(5, 4, 12, device=TRITON_DEVICE), self.TASK_IDS.to(TRITON_DEVICE)

    def measure(self, backends, microbatches=MICROBATCHES, **options):
        monitor, buffer = polymoe.Monitor(self.model, TASKS, **options), torch.empty_like(self.x[:3])
        for backend, rows in zip(backends, microbatches, strict=True):
            self.model[0].experts.backend = backend
            with monitor.record(self.task_ids[rows]):
                self.model(buffer[: len(self.x[rows])].copy_(self.x[rows])).sin().sum().backward()
        self.model[0].experts.backend = "reference"
        return monitor.finish()

    def task_gradients(self):
        def losses():
            return [self.model(self.x).sin()[task == self.task_ids].sum() for task in range(len(TASKS))]

        return {weight: gradient.cpu() for weight, gradient in task_gradients(self.model, losses).items()}


@pytest.mark.parametrize("backends", [("triton", "triton"), ("triton", "reference")])
def test_the_exact_monitor_equals_a_backward_pass_per_task(backends, monkeypatch):
    """The microbatches share an input buffer, and the second may reach the same weights in another way."""
    layer, add, cells = Layer(), plain.Factors.add_to, []
    monkeypatch.setattr(
        plain.Factors, "add_to", lambda *given: (cells.append(given[0].segments.all_cells), add(*given))
    )
    result = layer.measure(backends, exact=True)
    assert (2 in cells) == ("reference" in backends)
    assert_grams(layer.model, result, layer.task_gradients())


def test_balancing_copes_with_an_idle_expert():
    model = nn.Sequential(polymoe.MoE(12, 7, 8, top_k=1)).to(TRITON_DEVICE)
    x, gradients = torch.randn(3, 12, device=TRITON_DEVICE), []
    for backend in ("triton", "reference"):
        model[0].experts.backend = backend
        model.zero_grad()
        monitor = polymoe.Monitor(model, TASKS, exact=True)
        for _ in polymoe.Balancer(monitor, "mgda").passes():
            with monitor.record([0, 1, 2]):
                model(x).sin().sum().backward()
        gradients.append([weight.grad for weight in model.parameters()])
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("mode", [{"exact": True}, pytest.param({"buckets": 32}, marks=pytest.mark.slow)])
def test_stages_are_measured_as_by_another_backend(mode):
    training = Training("biased", TRITON_DEVICE, backend="reference").run(range(5))
    found = []
    for backend in ("triton", "reference"):
        training.model.moe.experts.backend = backend
        training.model.zero_grad()
        monitor = polymoe.Monitor(training.model, TASKS, **mode)
        with monitor.record(TASK_IDS):
            losses_of(training.model(inputs(0, TRITON_DEVICE))).sum().backward()
        found.append((monitor.finish().gram, [weight.grad for weight in trained(training.model).values()]))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-5)


def test_the_sketch_equals_that_of_another_backend():
    layer = Layer()
    fused, other = (layer.measure([backend] * 2, buckets=128).gram for backend in ("triton", "reference"))
    assert not torch.allclose(other["0.experts"], layer.measure(["reference"] * 2, exact=True).gram["0.experts"])
    torch.testing.assert_close(fused, other, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mode", [{"exact": True}, {"buckets": 128}])
def test_a_prefix_is_set_apart_as_by_another_backend(mode):
    layer = Layer()
    fused, other = (layer.measure([backend] * 2, prefix=1, **mode) for backend in ("triton", "reference"))
    assert not torch.allclose(other.own_overall, other.overall)
    torch.testing.assert_close((fused.own_overall, fused.gram), (other.own_overall, other.gram), rtol=1e-4, atol=1e-4)


@mock.patch.object(accumulator, "is_batched", mock.Mock(return_value=True))
@mock.patch.object(batched_exact, "_SMALL_SUMS", 0)
def on_a_rank():
    interpret_without_a_gpu()
    layer = Layer()
    return layer.measure(["triton"], [layer.MICROBATCHES[torch.distributed.get_rank()]], exact=True)


@pytest.mark.skipif(TRITON_DEVICE == "cuda", reason="the ranks are processes on a CPU")
def test_ranks_are_summed_before_the_inner_products():
    layer = Layer()
    for result in run_ranks(2, on_a_rank):
        assert_grams(layer.model, result, layer.task_gradients())
