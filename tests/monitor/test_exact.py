"""The exact sums on a CPU, where they may be held in bf16."""

import pytest
import torch

from polymoe.kernels import cpu
from polymoe.monitor.catalog import Slot, Unit
from polymoe.monitor.gram.exact import ExactSums

HALVES, ROWS, SHAPE = 4, 20, (8, 500)


@pytest.mark.skipif(not cpu.is_compiled(torch.bfloat16), reason="needs the compiled kernel")
@pytest.mark.parametrize(("passes", "may_round"), [(4, True), (16, True), (600, True), (4, False)])
@pytest.mark.parametrize("through_chunks", [False, True])
def test_rounded_sums_give_the_gram_matrix_of_fp64_however_many_passes_add_to_them(passes, may_round, through_chunks):
    unit = Unit(1)
    unit.slots.append(slot := Slot("weight", torch.zeros(1, *SHAPE), unit, is_stack=True))
    sums, total_GOI = ExactSums(unit, HALVES, may_round), torch.zeros(HALVES, *SHAPE, dtype=torch.float64)
    common = [torch.randn(size) for size in SHAPE]  # sums then grow evenly, and small additions to them would be lost
    for _ in range(passes):
        left, right = ((part + torch.randn(HALVES, ROWS, len(part))).bfloat16() for part in common)
        sums.add_product(slot, 0, left.flatten(0, 1), right.flatten(0, 1), [ROWS] * HALVES)
        total_GOI += left.double().mT @ right.double()
    assert sums._cells[0][slot]._sums_GOI.itemsize == (2 if may_round and passes <= 16 else 4)
    if through_chunks:
        other, sums = sums, ExactSums(unit, HALVES, may_round)
        for chunk in other.pop_chunks(0, 5000):
            sums.add_chunk(0, chunk)
    expected = total_GOI.flatten(1) @ total_GOI.flatten(1).T
    torch.testing.assert_close(sums.gram()[0].double(), expected, rtol=3e-3 if may_round else 1e-5, atol=0)
