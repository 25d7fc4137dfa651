import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import polymoe
from polymoe.kernels import RowContext
from tests.kernels.cases import BACKENDS, GATED, ON_CUDA, OWN_BACKWARD, PLAIN, Case, needs_cuda, slow_on_triton

every_backend = pytest.mark.parametrize(("backend", "device"), BACKENDS)


@pytest.mark.parametrize(("backend", "device"), slow_on_triton(BACKENDS, also_on_a_gpu=True))
@pytest.mark.parametrize("activation", [*GATED, *PLAIN])
def test_every_activation_equals_the_oracle(backend, device, activation):
    case = Case(activation=activation, bias=True, rank=3, device=device)
    case.check(case.run(backend))


@pytest.mark.parametrize(("backend", "device"), slow_on_triton(BACKENDS, also_on_a_gpu=True))
@given(
    sizes=st.tuples(st.integers(0, 40), st.integers(1, 70), st.integers(1, 40), st.integers(1, 7), st.integers(1, 4)),
    activation=st.sampled_from(["swiglu", "geglu", "silu", "custom"]),
    bias=st.booleans(),
    rank=st.sampled_from([0, 1, 8, 40]),
    transposed=st.booleans(),
    frozen=st.sets(st.sampled_from(["x", "weight", "gate_up", "down", "down_bias", "gate_up_lora_a", "down_lora_b"])),
    seed=st.integers(0, 1000),
)
def test_any_shape_and_options_equal_the_oracle(
    backend, device, sizes, activation, bias, rank, transposed, frozen, seed
):
    case = Case(
        *sizes,
        activation=activation,
        bias=bias,
        rank=rank,
        transposed=transposed,
        frozen=frozen,
        device=device,
        seed=seed,
    )
    case.check(case.run(backend))


@every_backend
@pytest.mark.usefixtures("nan_buffers")
@pytest.mark.parametrize("routing", ["one expert", "some skipped", "all skipped", "no tokens"])
@pytest.mark.parametrize("choices", [2, 3])
def test_unwritten_rows_never_reach_a_result(backend, device, routing, choices):
    case = Case(0 if routing == "no tokens" else 19, 40, 36, k=choices, bias=True, rank=2, device=device)
    case.index = {
        "one expert": torch.full_like(case.index, 3),
        "some skipped": case.index * 3 - 1,
        "all skipped": case.index + 5,
    }.get(routing, case.index)
    assert torch.empty(1).isnan().all()
    case.check(case.run(backend))


@pytest.mark.usefixtures("nan_buffers")
@pytest.mark.parametrize(
    ("backend", "device"), [("loop", "cpu"), *ON_CUDA, pytest.param("triton", "cuda", marks=needs_cuda)]
)
@pytest.mark.parametrize("routing", ["one expert", "every other expert", "some skipped", "all skipped", "NaN padding"])
@pytest.mark.parametrize("tokens", [19, 701])
def test_empty_experts_and_skipped_rows_in_bf16(backend, device, routing, tokens):
    """Only in bf16 does a GPU's grouped matmul have a kernel of its own."""
    case = Case(tokens, 256, 128, e=8, rank=8, dtype=torch.bfloat16, device=device)
    groups = torch.arange(tokens, device=device) % 3 - int(routing == "NaN padding")
    case.index = {
        "one expert": torch.full_like(case.index, 3),
        "every other expert": case.index // 2 * 2 + 1,
        "some skipped": case.index * 3 - 1,
        "all skipped": case.index + 8,
    }.get(routing, case.index)
    expected = case.results(case.oracle() * (groups >= 0)[:, None])
    with torch.no_grad():
        case.tensors["x"][groups < 0] = torch.nan
    for name, actual in case.results(case.run(backend, context=RowContext(groups, 3))).items():
        assert (actual.double() - expected[name]).norm() <= 0.015 * expected[name].double().norm(), name


@every_backend
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 3e-2), (torch.float16, 4e-3)])
def test_half_precision_with_fp32_routing_weights_and_adapters(backend, device, dtype, tolerance):
    case = Case(h=40, i=36, bias=True, rank=2, dtype=dtype, device=device)
    for name in ("weight", "down_lora_a", "down_lora_b"):
        case.tensors[name] = case.tensors[name].detach().float().requires_grad_()
    output = case.run(backend)
    assert output.dtype == dtype
    case.check(output, tolerance)


@pytest.mark.parametrize("backend", ["auto", "grouped_mm", "loop"])
def test_fp64_is_not_narrowed(backend):
    case = Case(bias=True, rank=2, dtype=torch.float64)
    case.check(case.run(backend), 1e-13)


@every_backend
def test_autocast_computes_in_bf16_and_returns_the_input_dtype(backend, device):
    case = Case(bias=True, rank=2, device=device)
    with torch.autocast(device, torch.bfloat16):
        output = case.run(backend)
    assert output.dtype == torch.float32
    assert torch.equal(output, output.bfloat16().float())
    case.check(output, 3e-2)


@pytest.mark.parametrize(("backend", "device"), slow_on_triton(BACKENDS))
@pytest.mark.parametrize("activation", ["swiglu", "custom"])
def test_checkpointing_changes_nothing(backend, device, activation):
    case = Case(activation=activation, bias=True, rank=2, device=device)
    recomputed = case.results(checkpoint(lambda: case.run(backend), use_reentrant=False))
    torch.testing.assert_close(recomputed, case.results(case.run(backend)), rtol=0, atol=0)


@pytest.mark.parametrize(("backend", "device"), OWN_BACKWARD)
def test_backward_twice_and_with_an_expanded_gradient(backend, device):
    case = Case(rank=2, device=device)
    total, leaves = case.run(backend).sum(), list(case.tensors.values())
    first = torch.autograd.grad(total, leaves, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(total, leaves), first, rtol=0, atol=0)
    torch.testing.assert_close(first, torch.autograd.grad(case.oracle().sum(), leaves))


@every_backend
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(backend, device, mode):
    case = Case(bias=True, rank=2, device=device)
    with mode():
        torch.testing.assert_close(case.run(backend), case.oracle().float())


@pytest.mark.parametrize(("backend", "device"), OWN_BACKWARD)
def test_only_the_input_and_pre_activation_are_kept(backend, device):
    case, kept = Case(n=64, h=48, i=8, k=4, device=device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.detach()), lambda _: None):
        case.run(backend)
    inputs = {tensor.data_ptr() for tensor in case.tensors.values()}
    assert sum(t.numel() for t in kept if t.is_floating_point() and t.data_ptr() not in inputs) == 64 * 4 * 16


def test_an_activation_with_parameters_gets_its_gradient():
    case, activation = Case(activation="relu"), torch.nn.PReLU(init=0.0)
    gradients = [
        torch.autograd.grad(case.run(backend, activation=activation).sum(), activation.weight)[0]
        for backend in ("cpu", "reference")
    ]
    assert gradients[0] != 0
    torch.testing.assert_close(*gradients)


def test_an_in_place_activation_leaves_the_kept_values_alone():
    case = Case(activation="silu")
    case.check(case.run("cpu", activation=torch.nn.SiLU(inplace=True)))


def test_second_derivatives_are_refused_rather_than_wrong():
    case = Case()
    with pytest.raises(RuntimeError, match="reference"):
        torch.autograd.grad(case.run("cpu").sum(), case.tensors["x"], create_graph=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.zeros(2, 3, 4)}, r"x has shape \[2, 3, 4\]"),
        ({"gate_up": torch.zeros(2, 4, 6)}, r"gate_up has shape \[2, 4, 6\].*\[any, any, 4\]"),
        ({"down": torch.zeros(3, 4, 3)}, "down has shape"),
        ({"expert_weight": torch.zeros(5, 1)}, "expert_weight has shape"),
        ({"expert_index": torch.zeros(5, 2)}, "must hold integers"),
        ({"down_bias": torch.zeros(4)}, "down_bias has shape"),
        ({"down_lora": (torch.zeros(2, 1, 3), torch.zeros(2, 4, 2), 1)}, "down_lora.b has shape"),
        ({"x": torch.zeros(5, 4).bfloat16()}, "one floating dtype"),
        ({"activation": "gelu"}, "gate_up gives 6 features and down takes 3"),
        ({"activation": torch.tanh}, "gate_up gives 6 features and down takes 3"),
        ({"activation": "swigul"}, "Did you mean 'swiglu'"),
        ({"backend": "refrence"}, "Did you mean 'reference'"),
    ],
)
def test_bad_calls_name_the_argument(changes, message):
    call = {"x": torch.zeros(5, 4), "gate_up": torch.zeros(2, 6, 4), "down": torch.zeros(2, 4, 3)}
    call |= {"expert_index": torch.zeros(5, 2, dtype=torch.long), "expert_weight": torch.ones(5, 2)}
    with pytest.raises(ValueError, match=message):
        polymoe.experts(**call | changes)
