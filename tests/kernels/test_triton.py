"""What is particular to the Triton backend. The tests of all backends also run on it."""

import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from polymoe.kernels import RowContext, interface, triton_backend
from polymoe.kernels.activations import NAMED
from polymoe.kernels.postponed import PostponedGradients
from polymoe.kernels.triton_backend import LazyFactors, Rows
from tests.kernels import cases
from tests.kernels.cases import GATED, PLAIN, TRITON_DEVICE, needs_cuda, needs_triton

pytestmark = needs_triton
Case = partial(cases.Case, device=TRITON_DEVICE)
TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@pytest.mark.parametrize("activation", [*GATED, *PLAIN])
def test_every_activation_equals_the_oracle(activation):
    case = Case(e=1, activation=activation, frozen=["gate_up"])
    case.check(case.run("triton"))


@pytest.mark.usefixtures("nan_buffers")
@pytest.mark.parametrize("examples", [5, pytest.param(80, marks=pytest.mark.slow)])
def test_awkward_sizes_and_skewed_routing_over_several_tiles(use_tiles, examples):
    use_tiles()

    @settings(max_examples=examples)
    @given(st.randoms(use_true_random=True))
    def check(random):
        sizes = [random.randint(*span) for span in ((9, 30), (17, 45), (9, 35), (2, 4), (1, 3))]
        dtype = random.choice(list(TOLERANCES))
        case = Case(
            *sizes,
            activation=random.choice(["swiglu", "swiglu", "geglu", "silu"]),
            bias=random.random() < 0.5,
            rank=random.choice([0, 0, 3, 35]),
            transposed=random.random() < 0.5,
            frozen=random.sample(["x", "weight", "gate_up", "down", "down_lora_a"], random.randint(0, 2)),
            dtype=dtype,
            seed=random.randrange(1000),
        )
        # One crowded expert, one idle one, and ids that are skipped on both sides.
        popularity = [1, *random.sample([12, 0, *[2] * (sizes[3] - 2)], sizes[3]), 1]
        ids = random.choices(range(-1, sizes[3] + 1), popularity, k=case.index.numel())
        case.index = case.index.new_tensor(ids).view_as(case.index)
        groups = case.index.new_tensor(random.choices(range(-1, 3), k=sizes[0]))
        output = case.run("triton", context=RowContext(groups, 3))
        case.index = case.index.masked_fill(groups[:, None] < 0, -1)
        case.check(output, TOLERANCES[dtype])

    check()


@pytest.mark.parametrize("number", range(3))
@pytest.mark.parametrize("kind", ["HOPPER", pytest.param("AMPERE", marks=pytest.mark.slow)])
def test_every_tile_equals_the_oracle(use_tiles, kind, number):
    from polymoe.kernels.triton_backend import tiles

    if TRITON_DEVICE == "cuda" and torch.cuda.get_device_capability() not in {(9, 0), (8, 0)}:
        pytest.skip("some of these tiles need more shared memory")
    if TRITON_DEVICE == "cuda" and torch.cuda.get_device_capability() == (8, 0):
        kind = "AMPERE"
    *lists, monitor = getattr(tiles, kind)
    assert max(map(len, lists)) == 3
    use_tiles(tiles.TileSet(*((each[number % len(each)],) for each in lists), monitor))
    case = Case(140, 272, 144, e=1, k=1, dtype=torch.float16)
    case.check(case.run("triton"), TOLERANCES[torch.float16])


def test_inputs_and_weights_with_any_strides():
    case = Case(e=2, bias=True, rank=2)
    for name, tensor in case.tensors.items():
        case.tensors[name] = torch.stack([tensor.detach()] * 2, dim=-1)[..., 0].requires_grad_()
    case.index, case.grad = (tensor.T.contiguous().T for tensor in (case.index, case.grad))
    case.check(case.run("triton"))


def test_offsets_are_right_at_row_524288_of_width_4096():
    """Each kernel starts at the row whose offset is 2³¹. On a CPU, the pages between are never touched."""
    from polymoe.kernels.triton_backend import fold, grams, outer, project, row_tables, tiles

    first, count, wide, narrow, device = 524_288, 5, 4096, 16, TRITON_DEVICE

    def far(width):
        rows = torch.empty(first + count, width, dtype=torch.float16, device=device)
        rows[first:] = torch.randn(count, width)
        rows[0] = 0  # a tile's spare rows read it, and the interpreter warns if what they discard overflows
        return rows

    def close(actual, expected):
        torch.testing.assert_close(actual.float(), expected, rtol=0, atol=4e-3 * expected.abs().max().item())

    wide_rows, narrow_rows = far(wide), far(narrow)
    x, small = wide_rows[first:].float(), narrow_rows[first:].float()
    row_R = torch.arange(first + count, dtype=torch.int32, device=device)
    table = row_R.new_tensor([[0, first, first + count]])
    tile = tiles.Tile(16, 64, 64, 4, 2) if device == "cuda" else tiles.Tile(16, wide, wide, 4, 2)
    choices = tiles.TileSet((tile,), (tile,), (tile,), tile)
    last_rows = row_tables.RowTables(
        choices, table, row_R, torch.ones(first + count, device=device), row_R[first:, None].clone()
    )
    weight = torch.randn(1, narrow, wide, device=device).half()

    for rows in (Rows(wide_rows), Rows(wide_rows, row_R)):
        close(project.Product(last_rows, rows, weight).plain()[first:], x @ weight[0].float().T)
    close(row_tables.sum_by_token(wide_rows, last_rows.row_NK), x)

    bounds, gradient = table[:, 1:].long(), small.T @ x
    factors = LazyFactors("down", 0, narrow_rows, Rows(wide_rows, row_R), bounds[:, 1:])
    factors.bounds = bounds
    sums, buckets = torch.zeros(2, 1, 1, narrow, wide, device=device)
    outer.add_group_gradients(*factors.sides, bounds, sums)
    close(sums[0, 0], gradient)
    signs = sums.new_ones(1, narrow), sums.new_ones(1, wide)
    fold.add_folded(factors, buckets, (bounds.new_zeros(1),) * 2, signs)
    close(buckets[0, 0], gradient)
    close(grams.cross_gram(factors, factors, 1, count)[0, 0, 0], gradient.square().sum())

    widening, product = project.Product(last_rows, Rows(narrow_rows), weight.mT), small @ weight[0].float()
    close(widening.plain()[first:], product)
    close(widening.activated(NAMED["relu"], wide_rows)[first:], product.relu())
    close(wide_rows[first:], product)
    small_weight = torch.randn(1, wide // 2, narrow, device=device).half()
    wide_rows[first:], grad = x, small @ small_weight[0].float().T
    _, grad_pre, _ = widening._replace(weight=small_weight).pulled_back(NAMED["reglu"], wide_rows, False)
    gate, up = x.chunk(2, dim=1)
    close(grad_pre[first:], torch.cat([grad * up * (gate > 0), grad * gate.relu()], dim=1))


@pytest.mark.parametrize("transposed", [False, True])
def test_a_postponed_weight_gradient_is_filled_later_whatever_became_of_the_inputs(transposed):
    case = Case(e=3, bias=not transposed, rank=2 * transposed, transposed=transposed)
    case.index[case.index == 1] = 3
    expected, groups = case.results(case.oracle()), torch.arange(19, device=TRITON_DEVICE) % 2
    names = case.tensors.keys() - {"x", "weight"}
    sink = PostponedGradients(names)
    output = case.run("triton", context=RowContext(groups, 2, sink, sink_only=True))
    outs = {name: torch.full_like(case.tensors.pop(name), torch.nan) for name in names}
    actual = case.results(output)
    case.tensors["x"].detach().zero_()
    case.grad.zero_()
    sink.multiply({name: torch.atleast_3d(out) for name, out in outs.items()})
    torch.testing.assert_close(actual | outs, expected, check_dtype=False, rtol=1e-4, atol=1e-5)


@pytest.mark.usefixtures("nan_buffers")
@pytest.mark.parametrize("share", [0.5, 1])
def test_a_bound_on_the_rows_and_gradients_for_the_sink_only(share):
    """As with experts on other ranks, to which this share of the choices goes."""
    case, names = Case(e=2), {"gate_up", "down"}
    case.index[torch.rand(case.index.shape) < share] = -1
    expected, sink = case.results(case.oracle()), PostponedGradients(names)
    output = case.run("triton", context=RowContext(sink=sink, max_rows=int((case.index >= 0).sum()), sink_only=True))
    outs = {name: torch.empty_like(case.tensors.pop(name)) for name in names}
    actual = case.results(output)
    sink.multiply(outs)
    torch.testing.assert_close(actual | outs, expected, check_dtype=False, rtol=1e-4, atol=1e-5)


def test_the_host_reads_no_value(monkeypatch):
    """Fake tensors have none to read."""
    from torch._subclasses import FakeTensorMode
    from triton.runtime import KernelInterface

    launched = []
    monkeypatch.setattr(KernelInterface, "__getitem__", lambda kernel, _: lambda *_, **__: launched.append(kernel))
    case, mode = cases.Case(bias=True, rank=2), FakeTensorMode()
    monkeypatch.setattr(triton_backend, "check", lambda _: None)
    case.tensors = {name: mode.from_tensor(tensor) for name, tensor in case.tensors.items()}
    case.index, case.grad = mode.from_tensor(case.index), mode.from_tensor(case.grad)
    with mode:
        assert case.results(case.run("triton")).keys() == {"output", *case.tensors}
    assert len(set(launched)) == 4


@pytest.mark.skipif(TRITON_DEVICE == "cuda", reason="a GPU's tuning is kept on disk")
def test_tiles_are_timed_once_and_not_again_for_other_token_counts(monkeypatch):
    from triton.runtime import Autotuner

    from polymoe.kernels.triton_backend import tiles

    timed = []

    def time_it(run, quantiles):
        timed.append(run())
        return [-len(timed)] * len(quantiles)

    monkeypatch.setattr(tiles, "INTERPRETED", False)
    monkeypatch.setattr(Autotuner, "do_bench", staticmethod(time_it))
    counts = []
    for tokens, deterministic in ((3, False), (70, True), (70, False), (131, False), (300, False)):
        monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda value=deterministic: value)
        case = Case(tokens, 64, 64, e=1, k=1, dtype=torch.float16)
        case.check(case.run("triton"), TOLERANCES[torch.float16])
        counts.append(len(timed))
    assert counts == [0, 0, 15, 15, 15]  # six products, with two or three tiles each


@pytest.fixture
def gpu(monkeypatch):
    """A Hopper GPU on a host that has all that Triton needs, until a test takes something away."""
    import triton

    host = SimpleNamespace(capability=(9, 0), driver=SimpleNamespace(get_current_target=lambda: None))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: host.capability)
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=host.driver))
    monkeypatch.setattr(triton_backend, "_obstacle", triton_backend._obstacle.__wrapped__)
    monkeypatch.setenv("CC", sys.executable)
    return host


def auto(dtype=torch.bfloat16, device="cuda:0"):
    return interface.choose_backend("auto", torch.device(device), dtype)


def test_auto_takes_triton_on_the_gpus_that_its_tiles_are_made_for(gpu, monkeypatch):
    expected = {(7, 5): "loop", (8, 0): "triton", (8, 9): "triton", (10, 0): "grouped_mm", (12, 0): "triton"}
    for gpu.capability, backend in (expected | {(9, 0): "triton"}).items():
        assert auto() == backend
    assert [auto(torch.float32), auto(torch.float64), auto(device="mps")] == ["triton", "loop", "loop"]
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert auto() == "loop"


@pytest.mark.parametrize("missing", ["pip install triton", "C compiler", "Python's headers"])
def test_where_triton_cannot_run_auto_takes_grouped_mm_and_a_request_is_told_why(gpu, monkeypatch, missing):
    from polymoe.kernels.triton_backend import blocks

    if missing == "pip install triton":
        monkeypatch.setattr(triton_backend, "find_spec", lambda _: None)
    elif missing == "C compiler":
        monkeypatch.delenv("CC")
        monkeypatch.setenv("PATH", "")
    else:
        gpu.driver.get_current_target = Mock(side_effect=subprocess.CalledProcessError(1, "gcc"))
    assert auto() == "grouped_mm"
    assert missing in interface.describe_backend("auto", torch.device("cuda:0"), torch.bfloat16)
    monkeypatch.setattr(blocks, "INTERPRETED", False)
    with pytest.raises(ValueError, match=missing):
        triton_backend.check(SimpleNamespace(dtype=torch.bfloat16, is_cuda=True, device=torch.device("cuda:0")))


def test_what_it_cannot_run_is_refused_with_the_fix(monkeypatch):
    from polymoe.kernels.triton_backend import blocks

    with pytest.raises(ValueError, match=r"torch\.float64\. Use bf16"):
        Case(dtype=torch.float64).run("triton")
    monkeypatch.setattr(blocks, "INTERPRETED", False)
    with pytest.raises(ValueError, match="given tensors on cpu"):
        cases.Case().run("triton")


@needs_cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("options", [{}, {"bias": True, "rank": 8, "transposed": True}])
def test_on_a_gpu_tuned_tiles_are_right_repeat_exactly_and_never_wait(options):
    case = Case(2000, 512, 320, e=16, k=4, dtype=torch.bfloat16, **options)
    case.check(case.run("triton"), TOLERANCES[torch.bfloat16])
    torch.cuda.set_sync_debug_mode("error")
    try:
        first, second = (case.results(case.run("triton")) for _ in range(2))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.slow
def test_the_gpu_benchmarks_run_at_tiny_sizes(tmp_path):
    script = Path(__file__).parents[2] / "benchmarks/gpu.py"
    subprocess.run([sys.executable, script, "G1", "step", "lora", "--tiny", "--out", tmp_path / "gpu.md"], check=True)
    assert (tmp_path / "gpu.md").read_text(encoding="utf-8").count("| polymoe") == 11
