"""`polymoe.experts` checks a call, settles its dtype and picks its backend."""

from collections.abc import Sequence

import torch
from torch import Tensor

from polymoe.errors import UserError, suggest
from polymoe.kernels import cpu, devices, grouped, triton_backend
from polymoe.kernels.activations import Activation, ActivationLike, Custom, Gated, resolve_activation
from polymoe.kernels.arguments import WEIGHT_NAMES, LoraFactors, Projection, RowContext, flatten, unflatten
from polymoe.kernels.function import BACKENDS, ExpertsFunction, KernelOptions
from polymoe.kernels.packed import PackedWeight, Weight
from polymoe.kernels.reference import reference_experts
from polymoe.kernels.rounded import rounded_if_shared
from polymoe.kernels.rows import sort_rows


def experts(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    expert_index: Tensor,
    expert_weight: Tensor,
    backend: str = "auto",
    *,
    activation: ActivationLike = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_up_lora: LoraFactors | None = None,
    down_lora: LoraFactors | None = None,
    context: RowContext | None = None,
) -> Tensor:
    """Runs each token through its chosen experts and returns their weighted sum, with the shape and dtype of `x`.

    Args:
        x: [N, H].
        gate_up: [E, 2I, H], gate first; [E, I, H] for an activation without a gate. Transposed views are not copied.
        down: [E, H, I]. Either may be a `PackedWeight`, which is frozen.
        expert_index: [N, K]. An id outside 0..E-1 is a choice that is skipped.
        expert_weight: [N, K], of any floating dtype.
        backend: "auto", "cpu", "triton", "grouped_mm", "loop" or "reference".
        activation: "swiglu", "geglu", "geglu_tanh" or "reglu" (gated); "silu", "gelu", "gelu_tanh", "relu" or
            "relu2" (plain); or any deterministic function of rows, from the first projection's width to I.
        gate_up_bias, down_bias: [E, out].
        gate_up_lora, down_lora: `(a, b, scale)` with a [E, rank, in] and b [E, out, rank]. They stay factored.
        context: internal; see docs/architecture.md.
    """
    up_side = Projection("gate_up", gate_up, gate_up_bias, gate_up_lora)
    down_side = Projection("down", down, down_bias, down_lora)
    # The compiler's operators carry only tensors and plain values; anything else runs outside its graph.
    traceable = isinstance(activation, str) and (context is None or context.sink is None)
    traceable = traceable and isinstance(gate_up, Tensor) and isinstance(down, Tensor)
    run = _run if traceable or not torch.compiler.is_compiling() else torch.compiler.disable(_run)
    return run(x, expert_index, expert_weight, up_side, down_side, backend, activation, context or RowContext())


def _run(
    x_NH: Tensor,
    expert_NK: Tensor,
    weight_NK: Tensor,
    up: Projection,
    down: Projection,
    backend: str,
    activation: ActivationLike,
    context: RowContext,
) -> Tensor:
    _check_packed(up, down)
    _check_shapes(x_NH, expert_NK, weight_NK, up, down)
    weights, lora_scales = flatten(up, down)
    _check_devices(x_NH, expert_NK, weight_NK, weights)
    dtype = _compute_dtype(x_NH, up, down)
    function = resolve_activation(activation)
    learns = _check_activation(function, up, down, dtype)
    backend = choose_backend(backend, x_NH.device, dtype)
    if learns:  # only autograd can reach an activation's own parameters
        backend = "reference"
    if backend == "grouped_mm" and not grouped.can_take(weight_NK.numel(), dtype, up.weight, down.weight):
        backend = "loop"
    weights = [None if weight is None else _as_operand(weight, backend, dtype, context) for weight in weights]

    if backend == "reference":
        up, down = unflatten(weights, lora_scales)
        return reference_experts(x_NH.to(dtype), expert_NK, weight_NK, up, down, function, context).to(x_NH.dtype)

    order = sort_rows(expert_NK, len(up.weight), context.groups, context.num_groups)
    inputs = [rounded_if_shared(x_NH, dtype).to(dtype), weight_NK, *order, *weights]
    keep = torch.is_grad_enabled() and any(isinstance(tensor, Tensor) and tensor.requires_grad for tensor in inputs)
    options = KernelOptions(backend, activation, lora_scales, keep, context.sink, context.max_rows)
    return ExpertsFunction.apply(options, *inputs).to(x_NH.dtype)


def _as_operand(weight: Weight, backend: str, dtype: torch.dtype, context: RowContext) -> Weight:
    if isinstance(weight, Tensor) and context.sink_only:
        weight = weight.detach()
    if backend == "cpu":
        return cpu.as_operand(weight, dtype)
    return weight.to(dtype) if isinstance(weight, Tensor) else weight


def _compute_dtype(x_NH: Tensor, up: Projection, down: Projection) -> torch.dtype:
    device = x_NH.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and x_NH.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    widened = (torch.bfloat16, torch.float16) if x_NH.dtype == torch.float32 else ()
    kinds = [side.weight.dtype if isinstance(side.weight, Tensor) else "packed" for side in (up, down)]
    if not (x_NH.is_floating_point() and all(kind in (x_NH.dtype, *widened, "packed") for kind in kinds)):
        found = f"x is {x_NH.dtype}, gate_up {kinds[0]} and down {kinds[1]}"
        raise UserError(f"{found}. Give them one floating dtype, or use autocast.")
    return x_NH.dtype


def _check_activation(function: Activation, up: Projection, down: Projection, dtype: torch.dtype) -> bool:
    """Checks the widths on both sides of the activation, and returns whether it has parameters to train."""
    width, learns = up.weight.shape[1], False
    if not isinstance(function, Custom):
        fits = width == down.weight.shape[2] * (2 if isinstance(function, Gated) else 1)
    else:
        sample = function(torch.zeros(1, width, dtype=dtype, device=up.weight.device))
        fits, learns = sample.shape[1] == down.weight.shape[2], sample.requires_grad
    if not fits:
        raise UserError(
            f"gate_up gives {width} features and down takes {down.weight.shape[2]}, which the activation does not "
            "connect. A gated activation halves the width; a plain one, such as 'gelu', keeps it."
        )
    return learns


def choose_backend(backend: str, device: torch.device, dtype: torch.dtype) -> str:
    if backend == "auto":
        if device.type == "cpu":
            return "cpu"
        if device.type == "cuda" and dtype != torch.float64 and triton_backend.suits(device.index):
            return "triton"
        return "grouped_mm" if devices.has_grouped_products(device, dtype) else "loop"
    if backend != "reference" and backend not in BACKENDS:
        raise UserError(f"Unknown backend {backend!r}. {suggest(backend, ['auto', 'reference', *BACKENDS])}")
    if backend == "cpu" and device.type != "cpu":
        raise UserError(f"The 'cpu' backend was given tensors on {device}. Use backend='auto'.")
    return backend


def describe_backend(backend: str, device: torch.device, dtype: torch.dtype) -> str:
    if (chosen := choose_backend(backend, device, dtype)) == "cpu":
        return cpu.describe(dtype)
    missing = triton_backend.missing_on(device) if backend == "auto" else None
    return f"the backend {chosen!r}" + (f". The faster 'triton' {missing}" if missing else "")


def _check_packed(up: Projection, down: Projection) -> None:
    for name, weight, _, _ in (up, down):
        if isinstance(weight, PackedWeight):
            weight.check(name)
            if weight.scales.requires_grad and torch.is_grad_enabled():
                raise UserError(f"{name}.scales requires a gradient, but a packed weight is frozen. Train LoRA on it.")


def _check_shapes(x: Tensor, expert_index: Tensor, expert_weight: Tensor, up: Projection, down: Projection) -> None:
    _expect("x", x, "[tokens, hidden]", (None, None))
    num_tokens, hidden = x.shape
    _expect("expert_index", expert_index, "[tokens, choices]", (num_tokens, None))
    _expect("expert_weight", expert_weight, "[tokens, choices]", expert_index.shape)
    if expert_index.is_floating_point():
        raise UserError(f"expert_index has dtype {expert_index.dtype}, but must hold integers.")
    _expect("gate_up", up.weight, "[experts, out, hidden]", (None, None, hidden))
    _expect("down", down.weight, "[experts, hidden, width]", (up.weight.shape[0], hidden, None))
    for name, weight, bias, lora in (up, down):
        num_experts, size_out, size_in = weight.shape
        if bias is not None:
            _expect(f"{name}_bias", bias, "[experts, out]", (num_experts, size_out))
        if lora is not None:
            _expect(f"{name}_lora.a", lora[0], "[experts, rank, in]", (num_experts, None, size_in))
            _expect(f"{name}_lora.b", lora[1], "[experts, out, rank]", (num_experts, size_out, lora[0].shape[1]))


def _check_devices(x: Tensor, expert_index: Tensor, expert_weight: Tensor, weights: Sequence[Weight | None]) -> None:
    names = "expert_index", "expert_weight", *WEIGHT_NAMES
    for name, tensor in zip(names, (expert_index, expert_weight, *weights), strict=True):
        if tensor is not None and tensor.device != x.device:
            raise UserError(f"{name} is on {tensor.device} and x on {x.device}. Move them to one device.")


def _expect(name: str, tensor: Weight, legend: str, shape: Sequence[int | None]) -> None:
    if len(tensor.shape) != len(shape) or any(w is not None and w != n for w, n in zip(shape, tensor.shape)):  # noqa: B905
        sizes = ", ".join("any" if size is None else str(size) for size in shape)
        raise UserError(f"{name} has shape {list(tensor.shape)}, but must be {legend} = [{sizes}].")
