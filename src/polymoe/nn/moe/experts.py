"""The layer's experts: stacked ones on the kernel, the user's modules and the shared one, and how tokens reach them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from polymoe import kernels
from polymoe.errors import UserError
from polymoe.kernels.activations import resolve_activation
from polymoe.kernels.rows import sort_rows
from polymoe.nn.block import stacked_weights
from polymoe.nn.context import context_of
from polymoe.nn.moe.options import Options
from polymoe.nn.stacked_experts import run_on_kernel

# Computes the shared expert's output. It is passed as a function, so that it can run while tokens are in flight.
Shared = Callable[[], Tensor] | None
Dispatcher = Callable[[nn.Module, Tensor, Tensor, Tensor, Shared], Tensor]


def dispatch_locally(experts: nn.Module, x_NH: Tensor, expert_NK: Tensor, weight_NK: Tensor, shared: Shared) -> Tensor:
    """This is the default dispatcher, which expert parallelism replaces."""
    y_NH = experts(x_NH, expert_NK, weight_NK)
    return y_NH if shared is None else y_NH + shared()


class Experts(nn.Module):
    """Weights are named and laid out as in transformers."""

    is_transposed = False

    def __init__(self, options: Options) -> None:
        super().__init__()
        hidden, size = options.hidden_size, options.expert_size
        assert size is not None
        self.activation, self.backend = options.activation, options.backend
        self.has_gate, self.has_bias = _is_gated(options.activation, size), options.expert_bias
        up = ("gate_up_proj", 2 * size, hidden) if self.has_gate else ("up_proj", size, hidden)
        for name, size_out, size_in in (up, ("down_proj", hidden, size)):
            self.register_parameter(name, nn.Parameter(torch.empty(options.num_experts, size_out, size_in)))
            if self.has_bias:
                self.register_parameter(f"{name}_bias", nn.Parameter(torch.empty(options.num_experts, size_out)))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Each expert starts as `nn.Linear` layers would."""
        for _, matrix, bias in stacked_weights(self):
            assert isinstance(matrix, Tensor)
            bound = matrix.shape[-1] ** -0.5
            for weight in (matrix,) if bias is None else (matrix, bias):
                nn.init.uniform_(weight, -bound, bound)

    def forward(self, x_NH: Tensor, expert_NK: Tensor, weight_NK: Tensor) -> Tensor:
        return run_on_kernel(self, self.activation, x_NH, expert_NK, weight_NK, context_of(self))


class ExpertList(nn.ModuleList):
    """The experts are any modules from [rows, H] to [rows, H]. Each gets its tokens in their order."""

    def forward(self, x_NH: Tensor, expert_NK: Tensor, weight_NK: Tensor) -> Tensor:
        choice_R, ends_E1 = sort_rows(expert_NK, len(self), None, 1)
        *ends, total = ends_E1.flatten().tolist()
        token_R = choice_R[:total] // expert_NK.shape[1]
        outputs = []
        # Idle experts run too: a zero gradient, unlike none, keeps optimizers and reductions in step across ranks.
        for number, rows in enumerate(x_NH.index_select(0, token_R).tensor_split(ends)):
            outputs.append(self[number](rows.clone()))  # a copy, which the expert may change in place
            if getattr(outputs[-1], "shape", None) != rows.shape:
                found = list(outputs[-1].shape) if isinstance(outputs[-1], Tensor) else type(outputs[-1]).__name__
                raise UserError(f"MoE: expert {number} turned {list(rows.shape)} into {found}. It must keep the shape.")
        y_RH = torch.cat(outputs) * weight_NK.flatten()[choice_R[:total], None]
        return y_RH.new_zeros(x_NH.shape).index_add(0, token_R, y_RH).to(x_NH.dtype)


class SharedExpert(nn.Module):
    """Several shared experts add up to one that is as wide as all of them."""

    def __init__(self, options: Options) -> None:
        super().__init__()
        hidden, size, bias = options.hidden_size, options.shared_expert_size, options.expert_bias
        assert size is not None
        self.activation = options.activation
        self.gate_proj = nn.Linear(hidden, size, bias) if _is_gated(options.activation, size) else None
        self.up_proj = nn.Linear(hidden, size, bias)
        self.down_proj = nn.Linear(size, hidden, bias)

    def forward(self, x_NH: Tensor) -> Tensor:
        pre = self.up_proj(x_NH) if self.gate_proj is None else torch.cat([self.gate_proj(x_NH), self.up_proj(x_NH)], 1)
        return self.down_proj(resolve_activation(self.activation)(pre))


def _is_gated(activation: kernels.ActivationLike, size: int) -> bool:
    width = resolve_activation(activation)(torch.zeros(1, 2 * size, device="cpu")).shape[-1]
    if width not in (size, 2 * size):
        raise UserError(f"MoE: the activation turns {2 * size} features into {width}. It must keep or halve them.")
    return width == size
