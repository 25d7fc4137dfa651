"""Refuses an experts call whose tensors do not fit together."""

from collections.abc import Sequence

from torch import Tensor

from polymoe.errors import UserError
from polymoe.kernels.weights import Projection


def _expect(name: str, tensor: Tensor, legend: str, shape: Sequence[int | None]) -> None:
    if tensor.ndim != len(shape) or any(w is not None and w != size for w, size in zip(shape, tensor.shape)):  # noqa: B905
        sizes = ", ".join("any" if size is None else str(size) for size in shape)
        raise UserError(f"{name} has shape {list(tensor.shape)}, but must be {legend} = [{sizes}].")


def check_shapes(x: Tensor, expert_index: Tensor, expert_weight: Tensor, up: Projection, down: Projection) -> None:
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
        if weight.device != x.device:
            raise UserError(f"{name} is on {weight.device} and x on {x.device}. Move them to one device.")
        if bias is not None:
            _expect(f"{name}_bias", bias, "[experts, out]", (num_experts, size_out))
        if lora is not None:
            _expect(f"{name}_lora.a", lora[0], "[experts, rank, in]", (num_experts, None, size_in))
            _expect(f"{name}_lora.b", lora[1], "[experts, out, rank]", (num_experts, size_out, lora[0].shape[1]))
