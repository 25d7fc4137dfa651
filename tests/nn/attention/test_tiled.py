import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from polymoe.nn.attention import Documents, attend, tiled
from tests.nn.attention.formula import plain, positions_of


def inputs_for(positions, groups=2, value_size=4, dtype=torch.float64):
    rows, width = positions.shape
    shapes = (rows, 2 * groups, width, 4), (rows, 2, width, 4), (rows, 2, width, value_size)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


@settings(max_examples=80)
@given(
    branches=st.lists(st.tuples(st.just(0) | st.integers(0, 14), st.integers(1, 11)), min_size=1, max_size=6),
    rows=st.integers(1, 2),
    tile=st.sampled_from([1, 2, 5, 16]),
    groups=st.integers(1, 2),
    value_size=st.sampled_from([2, 4, 6]),
    window=st.none() | st.integers(1, 8),
    has_sinks=st.booleans(),
    softcap=st.sampled_from([None, None, 1.5]),
)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])  # only the second reaches the CPU kernel
def test_outputs_and_gradients_are_the_formulas(
    dtype, branches, rows, tile, groups, value_size, window, has_sinks, softcap
):
    positions = positions_of(branches).repeat(rows, 1)
    inputs = inputs_for(positions, groups, value_size, dtype)
    sinks = torch.randn(2 * groups, dtype=dtype, requires_grad=True) if has_sinks else None
    options = {"scale": 0.7, "window": window, "sinks": sinks, "softcap": softcap}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiled, "_TILE_CPU", tile)
        found, expected = attend(*inputs, Documents(positions), **options), plain(*inputs, positions, **options)
    leaves, grad = inputs + [sinks] * has_sinks, torch.randn_like(expected)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(result, leaves, grad) for result in (found, expected)))


def test_backward_drops_what_forward_dropped_and_leaves_the_generator_alone(monkeypatch):
    monkeypatch.setattr(tiled, "_TILE_CPU", 3)
    positions = positions_of([(0, 5), (2, 3)])
    inputs, documents = inputs_for(positions, groups=1), Documents(positions)

    def run(*inputs):
        torch.manual_seed(1)
        return attend(*inputs, documents, scale=0.5, dropout=0.4)

    assert torch.autograd.gradcheck(run, inputs, fast_mode=True)
    result = run(*inputs)
    assert not torch.allclose(result, plain(*inputs, positions, 0.5))
    torch.rand(1)
    state = torch.get_rng_state()
    result.sum().backward()
    assert torch.equal(torch.get_rng_state(), state)


class Allocations(TorchDispatchMode):
    """Notes the size of every new tensor, and the dtypes in which the fused kernel runs."""

    def __init__(self):
        super().__init__()
        self.sizes, self.fused = [], set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if "flash" in function.__name__:
            self.fused.add(args[0].dtype)
        if not function.is_view and not function._schema.is_mutable:
            self.sizes += [x.numel() for x in (result if isinstance(result, tuple) else [result]) if torch.is_tensor(x)]
        return result


def measure(branches, **options):
    """Returns the values that are kept for backward, the largest tensor, and all tensors together."""
    positions, kept = positions_of(branches), []
    inputs = inputs_for(positions, value_size=2, dtype=torch.float32)
    with Allocations() as made:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            result = attend(*inputs, Documents(positions), scale=0.5, **options)
        result.sum().backward()
    return torch.tensor([sum(x.numel() for x in kept), max(made.sizes), sum(made.sizes)])


@pytest.mark.parametrize("kept", [0, 10])
def test_short_documents_cost_in_proportion_to_their_number(kept):
    assert (measure([(kept, 30)] * 64) < 4.3 * measure([(kept, 30)] * 16)).all()


@pytest.mark.parametrize(
    "options", [{}, {"window": 100}, {"sinks": torch.zeros(4)}, {"softcap": 5.0}, {"dropout": 0.1}], ids=str
)
def test_a_long_document_never_holds_its_square(options):
    assert (measure([(0, 1024)], **options) < 2.1 * measure([(0, 512)], **options))[:2].all()


@pytest.mark.parametrize(("is_fast", "dtype"), [(False, torch.float32), (True, torch.bfloat16)])
def test_bf16_is_widened_where_it_is_slow(monkeypatch, is_fast, dtype):
    monkeypatch.setattr(tiled, "has_fast_bf16", lambda _: is_fast)
    monkeypatch.setattr(tiled, "kernel_for", lambda *_: None)
    positions = positions_of([(0, 5), (2, 3)])
    inputs = inputs_for(positions, dtype=torch.float32)
    with Allocations() as made, torch.autocast("cpu", torch.bfloat16):
        found = attend(*inputs, Documents(positions), scale=0.5)
    assert (found.dtype, made.fused) == (torch.bfloat16, {dtype})
    torch.testing.assert_close(found.float(), plain(*inputs, positions, 0.5), rtol=0, atol=0.03)


@pytest.mark.parametrize("options", [{}, {"window": 100, "sinks": torch.zeros(4, device="meta")}, {"softcap": 5.0}])
def test_no_value_is_read_from_the_device(options):
    positions = positions_of([(0, 1500), (700, 900), (0, 30)])
    inputs = [x.detach().to("meta").requires_grad_() for x in inputs_for(positions)]
    attend(*inputs, Documents(positions), scale=0.5, **options).sum().backward()
    assert all(x.grad.shape == x.shape for x in inputs)
