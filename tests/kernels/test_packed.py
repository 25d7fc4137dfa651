"""Packed weights, against a decoding in NumPy that shares nothing with the product's."""

import ctypes
import gc
import mmap
import random
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import polymoe
from polymoe.errors import UserError
from polymoe.kernels import RowContext, packed
from polymoe.kernels.cpu import fallback, library
from polymoe.kernels.packed import PackedWeight
from tests.helpers.simulated import DEVICE, counting, on_simulated_device
from tests.kernels.cases import BACKENDS, Case
from tests.kernels.test_arguments import GROUPS, PerGroupSink

FORMATS = ["mxfp4", "int4", "int4 with zeros", "fp8"]
SCALE_DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.uint8]
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 4e-2, torch.float16: 6e-3}
SIDES = "gate_up", "down"


def decode(weight, dtype):
    codes, scales, zeros = (None if t is None else t.cpu().double().numpy() for t in weight.tensors)
    column = np.arange(weight.size_in)
    if weight.format == "fp8":
        code = codes[..., column]
        exponent, mantissa = code % 128 // 8, code % 8
        size = np.where(exponent > 0, (8 + mantissa) * 2 ** (exponent - 10), mantissa / 512)
        values = np.where(code % 128 == 127, np.nan, np.where(code > 127, -size, size))
    else:
        code = codes[..., column // 2] // 16 ** (column % 2) % 16
        exponent, mantissa = code % 8 // 2, code % 2
        size = np.where(exponent > 0, (2 + mantissa) * 2 ** (exponent - 2), mantissa / 2)
        zero = 8 if zeros is None else zeros[..., column // weight.group]
        values = code - zero if weight.format == "int4" else np.where(code > 7, -size, size)
    if weight.scales.dtype == torch.uint8:
        scales = np.where(scales == 255, np.nan, 2 ** (scales - 127))
    return torch.from_numpy(values * scales[..., column // weight.group]).float().to(dtype).contiguous()


def random_weight(shape, kind, group=32, scale_dtype=torch.float32, padding=0, device="cpu"):
    """Its values are about as large as `Case` makes them."""
    (*rows, size_in), format = shape, kind.split()[0]
    codes = torch.randint(256, (*rows, (size_in if format == "fp8" else (size_in + 1) // 2) + padding))
    if format == "fp8":
        codes[..., :size_in] -= (codes[..., :size_in] % 128 == 127).long()  # only the padding has NaN
    scales = (torch.rand(*rows, -(-size_in // group)) + 0.5) / size_in**0.5 / (100 if format == "fp8" else 5)
    scales = scales.log2().round() + 127 if scale_dtype == torch.uint8 else scales * torch.randn_like(scales).sign()
    zeros = torch.randint(16, scales.shape).to(device, torch.uint8) if "zeros" in kind else None
    return PackedWeight(format, codes.to(device, torch.uint8), scales.to(device, scale_dtype), zeros, size_in, group)


class PackedCase(Case):
    """`tensors` has the decoded weights, for the oracle."""

    def pack(self, side, *arguments, **options):
        wide = self.tensors[side]
        self.packed[side] = random_weight(wide.shape, *arguments, device=wide.device, **options)
        self.tensors[side] = decode(self.packed[side], wide.dtype).to(wide.device)

    def __init__(self, *sizes, kinds=("mxfp4", "int4 with zeros"), **options):
        super().__init__(*sizes, **options)
        torch.manual_seed(options.get("seed", 0))
        self.packed = {}
        for side, kind in zip(SIDES, kinds, strict=True):
            if kind is not None:
                self.pack(side, kind)

    def run(self, backend, function=polymoe.experts, **options):
        def with_packed(x, gate_up, down, *others, **options):
            return function(x, self.packed.get("gate_up", gate_up), self.packed.get("down", down), *others, **options)

        return super().run(backend, with_packed, **options)

    def run_wide(self, backend, **options):
        return super().run(backend, **options)


def random_case(seed, dtypes, sizes, device="cpu"):
    draw = random.Random(seed)
    dtype = draw.choice(dtypes)
    # Rounding can carry a value across the custom activation's clamp, where its derivative jumps.
    activation = draw.choice(["swiglu", "silu", "custom" if dtype.itemsize > 2 else "geglu"])
    options = {"bias": draw.random() < 0.5, "rank": draw.choice([0, 3]), "dtype": dtype, "device": device}
    case = PackedCase(*map(draw.choice, sizes), kinds=(None, None), activation=activation, seed=seed, **options)
    for side in draw.choice([SIDES, SIDES, SIDES[:1], SIDES[1:]]):
        group = draw.choice([32, 32, 32, 64, 96, 128, 1001, 24])
        case.pack(side, draw.choice(FORMATS), group, draw.choice(SCALE_DTYPES), draw.choice([0, 0, 1, 19]))
    case.index[torch.rand(case.index.shape) < 0.1] = -1
    return case


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def every_code(kind, scales):
    """Each row has every byte, and its own scale."""
    format, codes = kind.split()[0], torch.arange(256).byte().expand(1, len(scales), -1)
    size_in = 256 if format == "fp8" else 512
    scales = scales[None, :, None].repeat(1, 1, size_in // 32)
    zeros = (torch.arange(scales.numel()) % 16).byte().view(scales.shape) if "zeros" in kind else None
    return PackedWeight(format, codes, scales, zeros, size_in, 32)


@pytest.mark.parametrize("kind", FORMATS)
def test_every_code_widens_exactly_under_any_scale(dtypes, kind):
    torch.manual_seed(0)
    floats = torch.cat([torch.randn(40), torch.tensor([0, 1e-42, 1e-38, 1e-7, 3e38, torch.inf, torch.nan])])
    for scales in (torch.arange(256).byte(), floats, floats.bfloat16(), floats.half()):
        weight = every_code(kind, scales)
        for dtype in TOLERANCES:
            with np.errstate(invalid="ignore"):
                assert_equal(weight.widen(dtype), decode(weight, dtype))


@pytest.mark.parametrize(("backend", "device"), [each for each in BACKENDS if "triton" in str(each)])
@pytest.mark.parametrize("kind", FORMATS)
def test_triton_widens_exactly(backend, device, kind):
    from polymoe.kernels.triton_backend.widen import widen

    torch.manual_seed(0)
    # The interpreter cuts bf16 off instead of rounding it.
    for dtype in [torch.float32, torch.float16] + [torch.bfloat16] * (device == "cuda"):
        for scale_dtype, group in zip(SCALE_DTYPES, (24, 32, 128, 32), strict=True):
            weight = random_weight((3, 7, 141), kind, group, scale_dtype, padding=group // 32, device=device)[1:]
            assert_equal(widen(weight.mT, dtype).cpu(), decode(weight, dtype).mT)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("tokens", [1, 20])
def test_products_see_every_code_rounded_once(dtypes, kind, tokens):
    """Each row of `down` has one code that is not zero, so a sum of ones gives its value, or NaN."""
    torch.manual_seed(0)
    weight = random_weight((1, 256, 64), kind)
    zero = weight.zeros.repeat_interleave(16, -1) * 17 if "zeros" in kind else 0x88 * (kind == "int4")
    is_own = torch.arange(256)[:, None] * 7 % weight.codes.shape[-1] == torch.arange(weight.codes.shape[-1])
    weight = replace(weight, codes=torch.where(is_own, torch.arange(256)[:, None], zero).byte().view_as(weight.codes))
    for dtype in dtypes:
        x, index = torch.ones(tokens, 256, dtype=dtype), torch.zeros(tokens, 1, dtype=torch.long)
        up = torch.eye(256, dtype=dtype)[None, :64]
        actual = polymoe.experts(x, up, weight, index, x[:, :1], activation="relu")
        assert_equal(actual, decode(weight, dtype).float().sum(dim=-1).to(dtype).expand(tokens, -1))


@pytest.mark.parametrize("group", [1, 24, 32, 128, 5000])
def test_widening_takes_any_shape_and_strides(dtypes, monkeypatch, group):
    monkeypatch.setattr(packed, "_PIECE_VALUES", 500)
    for kind, size_in in zip(FORMATS * 2, (1, 31, 33, 75, 129, 200, 64, 161), strict=True):
        weight = random_weight((3, 7, size_in), kind, group, padding=size_in % 3)
        codes, scales, zeros = (t if t is None else t.mT.contiguous().mT for t in weight.tensors)
        strided = replace(weight, codes=codes, scales=scales, zeros=zeros)
        for part in (weight, strided, weight[1], weight[1][2], weight[::2], weight[:0], weight[torch.tensor([[2, 0]])]):
            assert_equal(part.widen(dtypes[-1]), decode(part, dtypes[-1]))


@pytest.mark.usefixtures("nan_buffers")
def test_the_cpu_backend_gives_the_bits_of_the_widened_weights(dtypes):
    widths = [1, 7, 31, 32, 33, 64, 75, 130, 160]
    for seed in range(40):
        case = random_case(seed, dtypes, ([1, 1, 2, 5, 13, 40], widths, widths, [1, 3, 5], [1, 2]))
        dtype = case.grad.dtype
        if all(map(library.can_widen, case.packed.values())) and library.library_for(dtype):
            assert_equal(case.results(case.run("cpu")), case.results(case.run_wide("cpu")))
        else:
            case.check(case.run("cpu"), TOLERANCES[dtype])


@pytest.mark.parametrize("tokens", [1, 2, 30])
@pytest.mark.parametrize(("kind", "group"), [("mxfp4", 32), ("int4 with zeros", 96), ("fp8", 128)])
def test_weights_of_several_blocks_are_split_over_threads(dtypes, monkeypatch, kind, group, tokens):
    case = PackedCase(tokens, 1120, 421, 1, 1, kinds=(None, None), dtype=dtypes[tokens % 7 % len(dtypes)])
    for side in SIDES:
        case.pack(side, kind, group)
    if library.library_for(case.grad.dtype):
        monkeypatch.delattr(fallback, "forward")
    assert_equal(case.results(case.run("cpu")), case.results(case.run_wide("cpu")))


def before_a_closed_page(tensor):
    size = tensor.numel() * tensor.itemsize
    end = size + -size % mmap.PAGESIZE
    pages = torch.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), dtype=torch.uint8)
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.data_ptr() + end), mmap.PAGESIZE, 0)
    return pages[end - size : end].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.mark.skipif(sys.platform != "linux", reason="needs mprotect")
@pytest.mark.parametrize("kind", FORMATS)
def test_nothing_is_read_past_the_end(dtypes, kind):
    for tokens, hidden in ((1, 37), (20, 37), (20, 64)):
        case = PackedCase(tokens, hidden, 35, 1, 1, kinds=(kind, kind), dtype=dtypes[0])
        for side, weight in case.packed.items():
            parts = [t if t is None else before_a_closed_page(t) for t in weight.tensors]
            case.packed[side] = PackedWeight(weight.format, *parts, weight.size_in, weight.group)
            assert_equal(case.packed[side].widen(dtypes[0]), case.tensors[side])
        case.check(case.run("cpu"), TOLERANCES[dtypes[0]])


@pytest.mark.usefixtures("nan_buffers")
@pytest.mark.parametrize(("backend", "device"), BACKENDS)
def test_every_backend_equals_the_oracle(backend, device):
    dtypes = [dtype for dtype in TOLERANCES if dtype != torch.float64 or backend != "triton"]
    for seed in range(2 if backend == "triton" else 30):
        case = random_case(seed, dtypes, ([1, 9, 30], [7, 33, 40], [9, 32, 35], [1, 3, 9], [1, 2]), device)
        context = RowContext(max_rows=int((case.index >= 0).sum()))
        case.check(case.run(backend, context=context), TOLERANCES[case.grad.dtype])


@pytest.mark.parametrize(("backend", "device"), BACKENDS)
def test_a_sink_gets_the_gradient_that_a_packed_weight_would_have(backend, device):
    case = PackedCase(20, 12, 10, 2, bias=True, rank=2, device=device)
    groups, sink = torch.randint(-1, GROUPS, (20,), device=device), PerGroupSink(case)
    case.results(case.run(backend, context=RowContext(groups, GROUPS, sink)))
    for side in SIDES:
        case.tensors[side].requires_grad_()
    for group in range(GROUPS):
        expected = case.results(case.oracle() * (groups == group)[:, None])
        for name, sums in sink.sums.items():
            torch.testing.assert_close(sums[group], expected[name], rtol=1e-4, atol=1e-5)


class PeakOfFloats(TorchDispatchMode):
    """Follows the most floating-point values that operators' results hold at once."""

    def __init__(self, existing):
        super().__init__()
        self.peak, self._sizes = 0, {StorageWeakRef(tensor.untyped_storage()): 0 for tensor in existing}

    def __enter__(self):
        gc.freeze()
        return super().__enter__()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        gc.collect()  # Triton's interpreter leaves its arguments in cycles
        result = operator(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                storage = tensor.untyped_storage()
                self._sizes.setdefault(StorageWeakRef(storage), storage.nbytes() // tensor.itemsize)
        self._sizes = {storage: size for storage, size in self._sizes.items() if not storage.expired()}
        self.peak = max(self.peak, sum(self._sizes.values()))
        return result


@pytest.mark.parametrize(("backend", "device"), BACKENDS)
@pytest.mark.parametrize("group", [32, 48])
def test_no_wide_copy_of_all_experts_exists_and_none_is_saved(monkeypatch, backend, device, group):
    monkeypatch.setattr(packed, "MOST_WIDENED_VALUES", 2 * 96 * 96)
    case, saved = PackedCase(3, 96, 96, 12, 1, activation="silu", kinds=(None, None), device=device), []
    for side in SIDES:
        case.pack(side, "int4", group, torch.uint8)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t)
    with PeakOfFloats(case.tensors.values()) as floats, hooks:
        case.results(case.run(backend))
    assert floats.peak < case.tensors["down"].numel() / 2
    assert sum(tensor.numel() for tensor in saved if tensor.is_floating_point()) < 96 * 96
    assert any(tensor.data_ptr() == case.packed["down"].codes.data_ptr() for tensor in saved)


@pytest.mark.parametrize(("backend", "device"), BACKENDS)
def test_the_codes_may_be_freed_and_refilled_before_backward(backend, device):
    case = PackedCase(5, 12, 10, 2, device=device)
    output, decoys = case.run(backend), []
    for tensor in (t for weight in case.packed.values() for t in weight.tensors if t is not None):
        storage, values = tensor.untyped_storage(), tensor.clone()
        tensor.data.zero_()
        storage.resize_(0)
        decoys.append(torch.zeros_like(values))
        storage.resize_(values.nbytes)
        tensor.data.copy_(values)
    case.check(output)


@pytest.mark.parametrize("backend", ["cpu", "loop", "grouped_mm", "reference"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_autocast(backend, reentrant):
    case = PackedCase(bias=True, rank=2)
    x = case.tensors["x"]

    def run(x):
        case.tensors["x"] = x
        return case.run(backend)

    with torch.autocast("cpu", torch.bfloat16):
        expected, output = case.results(case.run_wide(backend)), checkpoint(run, x, use_reentrant=reentrant)
    output.backward(case.grad)
    case.tensors["x"] = x
    actual = {name: tensor.grad for name, tensor in case.tensors.items() if tensor.requires_grad}
    torch.testing.assert_close(actual | {"output": output}, expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute of a Tensor that is not a leaf")
def test_it_runs_outside_a_compiled_graph():
    torch.compiler.reset()
    case = PackedCase(bias=True, rank=2)
    case.check(case.run("auto", torch.compile(polymoe.experts, backend="aot_eager")))


def test_the_reference_has_second_derivatives():
    case = PackedCase(3, 4, 3, 2, bias=True, dtype=torch.float64)

    def run(x):
        case.tensors["x"] = x
        return case.run("reference")

    assert torch.autograd.gradgradcheck(run, case.tensors["x"])


def waits_by_backend():
    found = {}
    for backend in ("grouped_mm", "loop"):
        options = {"rank": 8, "kinds": ("fp8", "int4 with zeros"), "dtype": torch.bfloat16}
        case, on_cpu = PackedCase(30, 40, 16, 9, **options), PackedCase(30, 40, 16, 9, **options)
        case.tensors = {name: t.detach().to(DEVICE).requires_grad_(t.requires_grad) for name, t in case.tensors.items()}
        case.index, case.grad = case.index.to(DEVICE), case.grad.to(DEVICE)
        for side, weight in case.packed.items():
            parts = [t if t is None else t.to(DEVICE) for t in weight.tensors]
            case.packed[side] = PackedWeight(weight.format, *parts, weight.size_in, weight.group)
        with counting() as counts:
            results = case.results(case.run(backend))
        for name, value in on_cpu.results(on_cpu.oracle()).items():
            assert (results[name].cpu().double() - value).norm() < 0.02 * value.double().norm(), name
        found[backend] = counts.waits.total()
    return found


def test_the_host_waits_no_more_than_for_wide_weights():
    assert on_simulated_device(waits_by_backend, grouped_products=True) == {"grouped_mm": 0, "loop": 2}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: {"format": "int5"}, "down has the unknown format 'int5'"),
        (lambda w: {"format": "mxfp4"}, "down has zeros, which only int4 takes"),
        (lambda w: {"group": 0}, "group 0"),
        (lambda w: {"group": 4}, r"down.scales has shape \[5, 12, 1\], but must be \[5, 12, 3\]"),
        (lambda w: {"size_in": 11}, "a row of 11 values in int4 takes 6 bytes"),
        (lambda w: {"size_in": 9}, "down takes 9"),
        (lambda w: {"codes": w.codes.char()}, "down.codes is torch.int8"),
        (lambda w: {"codes": w.codes[:, 1:]}, "down.scales has shape"),
        (lambda w: {"scales": None}, "down.scales is NoneType"),
        (lambda w: {"scales": w.scales.double()}, "down.scales is torch.float64"),
        (lambda w: {"scales": w.scales.to("meta")}, "down.scales is on meta"),
        (lambda w: {"scales": w.scales.requires_grad_()}, "a packed weight is frozen"),
        (lambda w: {"zeros": w.zeros[1:]}, "down.zeros has shape"),
        (lambda w: {"zeros": w.zeros.int()}, "down.zeros is torch.int32"),
        (lambda w: vars(w[0]), r"down has shape \[12, 10\]"),
        (lambda w: {"codes": w.codes.to("meta"), "scales": w.scales.to("meta"), "zeros": None}, "down is on meta"),
    ],
)
def test_a_malformed_weight_is_refused_by_name(change, message):
    case = PackedCase()
    case.packed["down"] = replace(case.packed["down"], **change(case.packed["down"]))
    with pytest.raises(UserError, match=message):
        case.run("auto")


def test_widening_refuses_a_malformed_weight_and_one_without_memory():
    weight = random_weight((2, 3, 64), "fp8")
    with pytest.raises(UserError, match=r"weight\.scales has shape"):
        replace(weight, scales=weight.scales[:1]).widen(torch.float32)
    if library.library_for(torch.float32):
        weight.scales.untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="has no memory"):
            weight.widen(torch.float32)
