"""Each test that takes `dtypes` runs on every instruction set, and on PyTorch's products."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import polymoe
from polymoe.kernels import LoraFactors, RowContext, cpu, memory
from polymoe.kernels.activations import ClampedSwiGLU
from polymoe.kernels.cpu import build, compiled, fallback, library
from polymoe.kernels.cpu.attention import attention
from polymoe.kernels.linear import linear
from polymoe.nn.stacked_experts import activation_of
from tests.helpers.tiny import tiny_model
from tests.kernels import instruction_sets
from tests.kernels.cases import GATED, PLAIN, Case

pytestmark = pytest.mark.usefixtures("nan_buffers")
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 3e-2, torch.float16: 4e-3}
# Around the edges of a vector, a tile, and the rows that decoding's products take.
SIZES = st.sampled_from([1, 2, 3, 4, 6, 7, 8, 9, 12, 13, 15, 16, 17, 24, 31, 32, 33, 47, 49, 65])


def integers(*shape, dtype, transposed=False):
    """Their sums are exact in fp32 in any order, so one misplaced value shows in any dtype."""
    values = torch.randint(-3, 4, shape).to(dtype)
    return values.T.contiguous().T if transposed else values


def check_product(rows, columns, depth, dtype, out_dtype, transposed, add):
    shapes = (rows, depth), (columns, depth), (rows, columns)
    kinds = zip(shapes, (dtype, dtype, out_dtype), transposed, strict=True)
    left, right, out = (integers(*shape, dtype=kind, transposed=t) for shape, kind, t in kinds)
    expected = (left.double() @ right.double().T + add * out.double()).to(out_dtype)
    cpu.multiply([(left, right, out if add else out.fill_(torch.nan))], add)
    assert torch.equal(out, expected)


@settings(max_examples=120)
@given(st.data(), SIZES, SIZES, st.just(0) | SIZES, st.tuples(*[st.booleans()] * 3), st.booleans())
def test_small_products_are_exact_in_every_layout(dtypes, data, rows, columns, depth, transposed, add):
    dtype = data.draw(st.sampled_from(dtypes))
    check_product(rows, columns, depth, dtype, data.draw(st.sampled_from([dtype, torch.float32])), transposed, add)


@pytest.mark.parametrize("sizes", [(397, 21, 801), (13, 1101, 37), (2, 541, 1601), (50, 173, 1571)])
def test_products_of_several_blocks_are_exact(dtypes, sizes):
    for layout in range(8):
        transposed = [bool(layout >> bit & 1) for bit in range(3)]
        check_product(*sizes, dtypes[layout % len(dtypes)], torch.float32, transposed, add=layout % 3 == 0)


@settings(max_examples=25)
@given(
    data=st.data(),
    sizes=st.tuples(st.just(0) | SIZES, SIZES, SIZES, st.integers(1, 7), st.integers(1, 4)),
    activation=st.sampled_from(["swiglu", "geglu", "silu", "custom"]),
    rank=st.sampled_from([0, 1, 8, 40]),
    flags=st.fixed_dictionaries({"bias": st.booleans(), "transposed": st.booleans()}),
    frozen=st.sets(st.sampled_from(["x", "weight", "gate_up", "down", "down_bias", "gate_up_lora_a", "down_lora_b"])),
)
def test_awkward_layers_equal_the_oracle(dtypes, data, sizes, activation, rank, flags, frozen):
    # Rounding can carry a value across the custom activation's clamp, where its derivative jumps.
    dtype = data.draw(st.sampled_from(dtypes))
    activation = "swiglu" if activation == "custom" and dtype != torch.float32 else activation
    case = Case(*sizes, activation=activation, rank=rank, frozen=frozen, dtype=dtype, **flags)
    case.check(case.run("cpu"), TOLERANCES[dtype])


def skewed(dtype, **options):
    """One expert has several blocks of rows and is split over the threads. Two are idle, and some choices skipped."""
    case = Case(430, 70, 52, 7, 3, bias=True, rank=5, dtype=dtype, **options)
    case.index[:, 1:] = torch.tensor([5, 5]).where(case.index[:, 1:] != 0, -1)
    case.index[:, 0].clamp_(max=3)
    return case


@pytest.mark.parametrize("activation", ["swiglu", F.tanh])
@pytest.mark.parametrize("transposed", [False, True])
def test_skew_and_idle_experts_equal_the_oracle(dtypes, monkeypatch, activation, transposed):
    monkeypatch.setitem(PLAIN, F.tanh, F.tanh)
    for dtype in dtypes:
        case = skewed(dtype, activation=activation, transposed=transposed)
        expected = case.results(case.oracle())
        for name, actual in case.results(case.run("cpu")).items():
            error = (actual.double() - expected[name]).norm() / expected[name].double().norm()
            assert error < TOLERANCES[dtype] / 3, (name, dtype)


def test_results_repeat_exactly_on_any_number_of_threads(dtypes):
    case, results = skewed(dtypes[0]), []
    for threads in (2, 2) if library.library_for(dtypes[0]) is None else (1, 3, 5, 2):
        torch.set_num_threads(threads)
        results.append(case.results(case.run("cpu")))
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)


@pytest.mark.parametrize("activation", [name for name in PLAIN | GATED if name != "custom"])
def test_activations_hold_far_from_zero_and_pass_a_nan_on(dtypes, activation):
    dtype, width = dtypes[0], 1 + (activation in GATED)
    values = torch.cat([torch.linspace(-12, 12, 193), torch.tensor([-1e4, -100, -81, 81, 100, 1e4, torch.nan])])
    x = values.to(dtype)[:, None].requires_grad_()
    weights, routing = [torch.ones(1, size, 1, dtype=dtype) for size in (width, 1)], torch.ones(len(x), 1)
    y = polymoe.experts(x, *weights, routing.long() - 1, routing, activation=activation)
    expected = (PLAIN | GATED)[activation](x.double().expand(-1, width))
    assert y[-1].isnan()
    for actual, wanted in [(y, expected), [torch.autograd.grad(result.sum(), x)[0] for result in (y, expected)]]:
        tolerance = TOLERANCES[dtype]
        torch.testing.assert_close(actual[:-1].double(), wanted[:-1].double(), rtol=tolerance, atol=tolerance)


def test_under_autocast_weights_keep_their_dtype_and_have_no_second_copy(dtypes):
    case, kept = Case(40, 48, 40, bias=True, rank=2), []
    keeping = torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda x: x)
    with torch.autocast("cpu", torch.bfloat16), keeping:
        output = case.run("cpu")
    case.check(output, 3e-2)
    stacks = {tensor.data_ptr() for tensor in case.tensors.values() if tensor.ndim == 3}
    assert {tensor.data_ptr() for tensor in kept if tensor.ndim == 3} == stacks


def test_weights_with_any_strides(dtypes):
    case = Case(bias=True, rank=2, dtype=dtypes[0])
    for name, tensor in case.tensors.items():
        case.tensors[name] = torch.stack([tensor.detach()] * 2, dim=-1)[..., 0].requires_grad_()
    case.check(case.run("cpu"), TOLERANCES[dtypes[0]])


def test_a_sink_gets_factors_that_give_the_gradients(dtypes):
    class Sink:
        def wants(self, weight):
            return True

        def receive(self, factors):
            ends = factors.ends[:, -1].tolist()
            for expert, rows in enumerate(map(slice, [0, *ends], ends), start=factors.first_expert):
                product = factors.left[rows].double().T @ factors.right[rows].double()
                sums[factors.weight][expert] = product.view(sums[factors.weight].shape[1:])

    case = skewed(dtypes[0])
    sums = {name: torch.zeros_like(t, dtype=torch.float64) for name, t in case.tensors.items() if len(t) == 7}
    case.run("cpu", context=RowContext(torch.arange(430) % 3, 3, Sink(), sink_only=True)).backward(case.grad)
    expected = case.results(case.oracle())
    for name, actual in sums.items():
        assert (actual - expected[name]).norm() < TOLERANCES[dtypes[0]] / 3 * expected[name].double().norm(), name


def test_more_rows_than_were_promised_are_refused(dtypes):
    with pytest.raises(RuntimeError, match="max_rows"):
        Case(dtype=dtypes[0]).run("cpu", context=RowContext(max_rows=5))


@pytest.mark.parametrize(("rows", "rank", "has_bias"), [(1, 0, False), (3, 4, True), (37, 0, True), (400, 8, False)])
@pytest.mark.parametrize("learns", ["all", "adapter", "input"])
def test_a_linear_layer_equals_the_merged_one(dtypes, rows, rank, has_bias, learns):
    for dtype in dtypes:
        x = torch.randn(1, rows, 45, dtype=dtype, requires_grad=learns != "adapter" or not rank)
        weight, bias = (torch.randn(shape, dtype=dtype, requires_grad=learns == "all") for shape in [(70, 45), 70])
        a, b = (torch.randn(shape, requires_grad=learns != "input") for shape in [(rank, 45), (70, rank)])
        bias, lora = bias if has_bias else None, LoraFactors(a, b, 0.5) if rank else None
        leaves = [t for t in (x, weight, bias, *(lora or ())[:2]) if t is not None and t.requires_grad]
        merged = F.linear(
            x.double(), weight.double() + 0.5 * b.double() @ a.double(), bias.double() if has_bias else None
        )
        y, grad = linear(x, weight, bias, lora), torch.randn(1, rows, 70, dtype=dtype)
        assert y.dtype == dtype
        results = [[out, *torch.autograd.grad(out, leaves, grad.to(out.dtype))] for out in (y, merged)]
        for actual, expected in zip(*results, strict=True):
            assert (actual.double() - expected).norm() < TOLERANCES[dtype] / 2 * expected.double().norm()


def test_a_linear_layer_has_second_derivatives(monkeypatch):
    monkeypatch.setattr("polymoe.kernels.linear._LEAST_WORK", 0)
    x, weight, a, b = (torch.randn(shape, requires_grad=True) for shape in [(5, 7), (6, 7), (2, 7), (6, 2)])
    found = []
    for y in (linear(x, weight, None, LoraFactors(a, b, 2)), F.linear(x, weight + 2 * b @ a)):
        first = torch.autograd.grad(y.tanh().sum(), [x, a], create_graph=True)
        found.append(torch.autograd.grad(sum(gradient.square().sum() for gradient in first), [x, weight, a, b]))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)


def test_a_linear_layer_leaves_a_wrong_call_to_pytorch(dtypes):
    x, weight = torch.zeros(3, 4, dtype=dtypes[0]), torch.zeros(5, 4, dtype=dtypes[0])
    for wrong in [(x[:, :3], weight), (x, weight, x[0]), (x, weight, None, LoraFactors(x, weight))]:
        with pytest.raises(RuntimeError):
            linear(*wrong)


def attention_on(dtype, key_heads, groups, queries, earlier, size, spread=1.0):
    """Returns the result and all gradients, from the kernel and from the formula. `earlier` keys bring a mask."""
    if (kernel := library.library_for(dtype)) is None:
        pytest.skip("needs the kernel")
    keys, generator = queries + (earlier or 0), torch.Generator().manual_seed(0)
    shapes = (queries, key_heads * groups), (keys, key_heads), (keys, key_heads), (queries, key_heads * groups)
    *inputs, grad = (torch.randn(*shape, size, generator=generator).to(dtype).transpose(0, 1) for shape in shapes)
    sees, scale = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries), spread * size**-0.5
    if earlier is not None:
        sees &= torch.rand(queries, keys, generator=generator) < 0.7
        sees[::2, :earlier] = False
        sees.diagonal(earlier).fill_(True)
    query, key, value = exact = [x.requires_grad_().double() for x in inputs]
    scores = (query @ key.repeat_interleave(groups, 0).mT * scale).masked_fill(~sees, -torch.inf)
    expected = scores.softmax(-1) @ value.repeat_interleave(groups, 0)
    found = attention(kernel, *inputs, None if earlier is None else sees, scale)
    return [[y, *torch.autograd.grad(y, x, grad.to(y.dtype))] for y, x in [(found, inputs), (expected, exact)]]


def check_attention(dtype, *sizes, spread=1.0):
    for actual, expected in zip(*attention_on(dtype, *sizes, spread), strict=True):
        assert actual.dtype == dtype
        assert (actual - expected).abs().max() < TOLERANCES[dtype] * spread * max(expected.abs().max(), 1)


@settings(max_examples=40)
@given(st.data(), st.integers(1, 2), st.integers(1, 3), SIZES, st.none() | st.just(0) | SIZES, SIZES)
def test_awkward_attention_equals_the_formula(dtypes, data, key_heads, groups, queries, earlier, size):
    check_attention(data.draw(st.sampled_from(dtypes)), key_heads, groups, queries, earlier, size)


@pytest.mark.parametrize(("queries", "earlier", "size"), [(530, None, 24), (257, None, 270), (101, 500, 40)])
def test_attention_over_several_blocks_equals_the_formula(dtypes, queries, earlier, size):
    for dtype in dtypes:
        check_attention(dtype, 1, 3, queries, earlier, size)
    if torch.float32 in dtypes:  # the exponentials of such scores overflow
        check_attention(torch.float32, 1, 3, queries, earlier, size, spread=60)


def test_attention_repeats_exactly_on_any_number_of_threads(dtypes):
    results = []
    for threads in (1, 3, 5, 2):
        torch.set_num_threads(threads)
        results.append(attention_on(dtypes[0], 1, 3, 100, 200, 40)[0])
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)


def test_attention_passes_a_nan_on_and_refuses_shapes_that_do_not_fit(dtypes):
    if (kernel := library.library_for(dtypes[0])) is None:
        pytest.skip("needs the kernel")
    x = torch.ones(2, 5, 4, dtype=dtypes[0])
    key = x.index_fill(1, torch.tensor(3), torch.nan)
    assert attention(kernel, x, key, x, None, 1.0).isnan().all(2).tolist() == [[False] * 3 + [True] * 2] * 2
    for wrong in [(x[:1], x, x, None), (x, x, x[:, :4], None), (x[:, :4], x, x, None), (x, x, x, x[0] > 0)]:
        with pytest.raises(ValueError, match="do not fit"):
            attention(kernel, *wrong, 1.0)


def test_buffers_on_huge_pages_equal_the_oracle(monkeypatch):
    monkeypatch.setattr(memory, "_NUMPY_HUGE_PAGE_THRESHOLD", 1)
    case = Case(50, 40, 36, bias=True, rank=2, transposed=True)
    case.check(case.run("cpu").mul_(1))


def test_rows_are_padded_to_a_few_sizes_and_by_little():
    padded = {count: fallback.padded_rows(count, torch.bfloat16) for count in range(1, 4097)}
    assert len(set(padded.values())) <= 36
    assert all(count <= size < max(count + 16, 1.25 * count) for count, size in padded.items())


LIBRARY_FOR = library.library_for.__wrapped__  # without its cache
AVX512 = build.INSTRUCTION_SETS["avx512"].needs


@pytest.mark.skipif(not instruction_sets.can_run("avx2"), reason="needs Linux and AVX2")
@pytest.mark.parametrize(
    ("flags", "in_fp32", "in_bf16"),
    [
        ((), "PyTorch's products", "PyTorch's products"),
        (build.INSTRUCTION_SETS["avx2"].needs, "AVX2", "AVX2"),
        (AVX512, "AVX-512", "AVX-512"),
        ((*AVX512, "avx512_bf16"), "AVX-512", "AVX-512 BF16"),
        ((*AVX512, "avx512_bf16", "amx_bf16"), "AVX-512", "PyTorch's products"),
    ],
)
def test_the_processor_decides_what_computes(monkeypatch, flags, in_fp32, in_bf16):
    assert set(flags) <= set(torch.cpu.get_capabilities())
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(flags, True))
    monkeypatch.setattr(library, "library_for", LIBRARY_FOR)
    assert cpu.describe(torch.float32).endswith(in_fp32)
    assert cpu.describe(torch.bfloat16).endswith(in_bf16)
    assert cpu.describe(torch.float64) == "PyTorch's products"
    monkeypatch.setattr(library, "library_path", lambda name: build.FOLDER / "absent.so")
    assert cpu.describe(torch.float32) == "PyTorch's products"


def test_the_kernel_reads_no_memory_that_a_tensor_lacks(dtypes):
    case = Case(bias=True, rank=2, dtype=dtypes[0])
    for name, tensor in list(case.tensors.items())[1:]:
        case.tensors[name] = tensor.to("meta")
        with pytest.raises(ValueError, match="is on meta"):
            case.run("cpu")
        case.tensors[name] = tensor
    if cpu.is_compiled(dtypes[0]):
        case.tensors["down"].untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="has no memory"):
            case.run("cpu")


def test_a_tensor_subclass_is_left_to_pytorch(monkeypatch):
    class Subclass(torch.Tensor):
        pass

    case = Case(rank=2)
    case.tensors["down"] = case.tensors["down"].detach().as_subclass(Subclass)
    monkeypatch.delattr(cpu.compiled, "forward")
    torch.testing.assert_close(case.run("cpu"), case.oracle().float())


@pytest.mark.parametrize("width", [1, 4, 8, 13, 16, 41])
def test_gpt_oss_activation_is_fused(dtypes, monkeypatch, width):
    for dtype in dtypes:
        case = Case(19, 12, width, activation="custom", bias=True, rank=2, dtype=dtype)
        if dtype != torch.float32:  # the clamps' derivatives jump, so no value may be near them
            case.tensors["x"].data /= 64
            case.tensors["gate_up_bias"].data = torch.randint(-1, 2, (5, 2 * width)).to(dtype) * 0.75 + 0.125
        if library.library_for(dtype):
            monkeypatch.setattr(compiled._Rows, "activate", None)
        case.check(case.run("cpu", activation=ClampedSwiGLU(1.702, 0.5)), TOLERANCES[dtype])


def test_gpt_oss_gets_the_fused_activation_unless_its_gate_is_replaced():
    module = tiny_model("gpt_oss").model.layers[0].mlp.experts
    fused, pre = activation_of(module), torch.randn(5, 12)
    assert isinstance(fused, ClampedSwiGLU)
    assert torch.equal(fused(pre), module._apply_gate(pre))
    module._apply_gate = torch.tanh
    assert activation_of(module) is torch.tanh
