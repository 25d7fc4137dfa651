import pytest
import torch

from polymoe.kernels import RowContext
from tests.kernels.cases import BACKENDS, Case

GROUPS = 3


class PerGroupSink:
    """Multiplies out every group's gradient."""

    def __init__(self, case):
        shapes = {name: t.shape for name, t in case.tensors.items() if name not in ("x", "weight")}
        self.sums = {name: torch.zeros(GROUPS, *shape, device=case.grad.device) for name, shape in shapes.items()}

    def wants(self, weight):
        return True

    def receive(self, factors):
        start, sums = 0, self.sums[factors.weight]
        for offset, ends in enumerate(factors.ends.tolist()):
            expert = factors.first_expert + offset
            for group, end in enumerate(ends):
                product = factors.left[start:end].T @ factors.right[start:end]
                sums[group, expert], start = product.view(sums.shape[2:]), end


@pytest.mark.parametrize(("backend", "device"), BACKENDS)
def test_a_sink_gets_each_groups_gradient_also_of_frozen_weights(backend, device):
    case = Case(40, bias=True, rank=2, frozen=["down"], device=device)
    groups, sink = torch.randint(GROUPS, (40,), device=device), PerGroupSink(case)
    case.check(case.run(backend, context=RowContext(groups, GROUPS, sink)))

    case.tensors["down"].requires_grad_()
    for group in range(GROUPS):
        expected = case.results(case.oracle() * (groups == group)[:, None])
        for name, sums in sink.sums.items():
            torch.testing.assert_close(sums[group], expected[name], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("backend", "device"), BACKENDS)
def test_padding_is_skipped_even_when_it_holds_nan(backend, device):
    case = Case(bias=True, rank=2, device=device)
    groups = torch.arange(19, device=device) % 3 - 1
    expected = case.results(case.oracle() * (groups >= 0)[:, None])
    with torch.no_grad():
        case.tensors["x"][groups < 0] = torch.nan
    actual = case.results(case.run(backend, context=RowContext(groups, 2)))
    torch.testing.assert_close(actual, expected, check_dtype=False, rtol=1e-4, atol=1e-5)
