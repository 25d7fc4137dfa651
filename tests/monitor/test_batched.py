"""The sums for devices other than the CPU, against products taken one at a time in fp64."""

from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from polymoe.monitor.catalog import Slot, Unit
from polymoe.monitor.gram import batched_exact, factors
from polymoe.monitor.gram.batched_exact import BatchedExactSums
from polymoe.monitor.gram.batched_sketch import BatchedSketchSums
from polymoe.monitor.gram.factors import Factors, Segments, Tile
from polymoe.monitor.gram.sketch import SketchSums
from tests.kernels.cases import needs_cuda

HALVES = 3
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])


class Gradients:
    """Random parts of one weight's gradient, in all the ways that they can arrive. What must not count is NaN."""

    def __init__(self, random, device):
        self.random, self.device, self.dtype = random, device, random.choice([torch.float32, torch.bfloat16])
        self.shape = random.choice([1, 4]), HALVES, random.randint(1, 40), random.randint(1, 40)
        self.total_CGOI, self.calls = torch.zeros(self.shape, dtype=torch.float64), []
        self.slot, self.slot_on_host = self._slot(device), self._slot("cpu")
        for add in random.choices([self._factors, self._rows, self._whole], [6, 2, 1], k=random.randint(0, 3)):
            add()

    def _slot(self, device):
        unit = Unit(self.shape[0])
        unit.slots.append(Slot("weight", self.total_CGOI[:, 0].float().to(device), unit, is_stack=True))
        return unit.slots[0]

    def _factors(self):
        num_cells, random = self.shape[0], self.random
        cells = random.choice([range(num_cells), range(num_cells // 2, num_cells // 2 + 1)])
        counts = random.choices([0, 0, 1, 3, 19], k=len(cells) * (HALVES + 1))
        sides = [torch.full((sum(counts) + 2, size), torch.nan, dtype=self.dtype) for size in self.shape[2:]]
        parts = (side[:-2].split(counts) for side in sides)
        for (cell, half), left, right in zip(product(cells, range(HALVES + 1)), *parts, strict=True):
            if half < HALVES:
                self.total_CGOI[cell, half] += left.normal_().double().T @ right.normal_().double()
        ends = torch.tensor(counts, device=self.device).cumsum(0).view(len(cells), -1)
        segments = Segments(ends, len(sides[0]), cells.start, num_cells)
        self.calls.append(("add_factors", Factors(*(side.to(self.device) for side in sides), segments)))

    def _rows(self):
        if self.shape[0] == 1:
            rows = torch.randint(HALVES, (9,)), torch.randint(self.shape[2], (9,)), torch.randn(9, self.shape[3])
            self.total_CGOI[0].index_put_(rows[:2], rows[2].double(), accumulate=True)
            self.calls.append(("add_rows", *(part.to(self.device) for part in rows)))

    def _whole(self):
        gradient_COI = torch.randn(self.total_CGOI[:, 1].shape)
        self.total_CGOI[:, 1] += gradient_COI
        self.calls.append(("add_whole", 1, gradient_COI.to(self.device)))

    def on_two_ranks(self, make):
        """Some parts may reach the sums as chunks from another rank."""
        own, other = make(), make()
        for name, *arguments in self.calls:
            getattr(self.random.choice([own, other]), name)(self.slot, *arguments)
        for chunk in other.pop_chunks(0, self.random.choice([200, 10_000])):
            own.add_chunk(0, chunk)
        assert not other.gram().any()
        return own


def assert_close(found, expected, tolerance=1e-5):
    atol = tolerance * max(expected.abs().max().item(), 1)
    torch.testing.assert_close(found.cpu().double(), expected.double(), rtol=0, atol=atol)


@on_each_device
@settings(max_examples=100)
@given(random=st.randoms(use_true_random=True))
def test_exact_grams_and_weighted_sums(device, random):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(factors, "SCRATCH_VALUES", random.choice([2000, 1 << 20]))
        patch.setattr(factors, "_NARROWEST_STRIP", 8)
        patch.setattr(batched_exact, "_SMALL_SUMS", 0)
        patch.setattr(batched_exact, "_DEEPEST_PRODUCT", 100)
        patch.setattr(batched_exact, "_PART_DEPTH", 30)
        gradients = Gradients(random, device)
        sums = gradients.on_two_ranks(lambda: BatchedExactSums(gradients.slot.unit, HALVES))
        flat_CGV, weight_CG = gradients.total_CGOI.flatten(2), torch.randn(gradients.shape[:2])
        assert_close(sums.gram(), flat_CGV @ flat_CGV.mT)
        total = sums.weighted_sum(gradients.slot, weight_CG.to(device))
    expected = (weight_CG[..., None, None] * gradients.total_CGOI).sum(dim=1)
    # The weighted factor is rounded to its dtype again.
    tolerance = 1e-5 if gradients.dtype == torch.float32 else 1e-2
    assert_close(torch.zeros_like(expected) if total is None else total, expected, tolerance)


@on_each_device
@given(random=st.randoms(use_true_random=True))
def test_the_sketch_fills_the_same_buckets_as_on_a_cpu(device, random):
    gradients, buckets = Gradients(random, device), random.randint(8, 300)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(factors, "SCRATCH_VALUES", random.choice([2000, 1 << 20]))
        sums = gradients.on_two_ranks(lambda: BatchedSketchSums(gradients.slot.unit, HALVES, buckets, seed=1))
    expected = SketchSums(gradients.slot_on_host.unit, HALVES, buckets, seed=1)
    for half, gradient_COI in enumerate(gradients.total_CGOI.float().unbind(1)):
        expected.add_whole(gradients.slot_on_host, half, gradient_COI)
    assert_close(sums._buckets_CGD, expected._buckets_CGD)


@given(st.integers(1, 70), st.integers(1, 70), st.integers(0, 5000), st.integers(1, 80))
def test_tiles_cover_a_matrix_once_and_keep_to_their_bounds(height, width, area, longest):
    covered = torch.zeros(height, width)
    for tile in Tile.whole(height, width).split(area, longest):
        covered[tile].add_(1)
        assert covered[tile].numel() <= max(area, 1)
        assert max(tile.shape) <= longest
    assert (covered == 1).all()


@given(st.lists(st.sampled_from([0, 1, 9, 500]), min_size=8, max_size=8).filter(any))
def test_skewed_routing_pads_the_rows_to_about_twice_their_number(counts):
    blocks = Segments(torch.tensor(counts).cumsum(0).view(2, HALVES + 1), sum(counts)).blocks
    assert blocks.row_BR.numel() <= 2 * sum(counts) + 8 * 2 * HALVES
