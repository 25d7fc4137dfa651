"""Activations, each with a derivative that needs only the pre-activation."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from polymoe.errors import UserError, suggest

ActivationLike = str | Callable[[Tensor], Tensor]
Pullback = Callable[[Tensor], Tensor]


class Activation(Protocol):
    """Both methods return a fresh tensor. The caller may overwrite it after using the pullback, which works once."""

    def __call__(self, pre: Tensor) -> Tensor: ...

    def with_pullback(self, pre: Tensor) -> tuple[Tensor, Pullback]: ...


class Plain:
    def __init__(
        self, name: str, function: Callable[[Tensor], Tensor], backward: Callable[[Tensor, Tensor], Tensor]
    ) -> None:
        self.name, self.function, self.backward = name, function, backward

    def __call__(self, pre: Tensor) -> Tensor:
        return self.function(pre)

    def with_pullback(self, pre: Tensor) -> tuple[Tensor, Pullback]:
        return self.function(pre), lambda grad: self.backward(grad, pre)


class Gated:
    def __init__(self, inner: Plain) -> None:
        self.inner = inner

    def __call__(self, pre: Tensor) -> Tensor:
        gate, up = pre.chunk(2, dim=-1)
        opened = self.inner(gate)
        return opened * up if opened.requires_grad else opened.mul_(up)

    def with_pullback(self, pre: Tensor) -> tuple[Tensor, Pullback]:
        gate, up = pre.chunk(2, dim=-1)
        opened = self.inner(gate)
        return opened * up, lambda grad: torch.cat([self.inner.backward(grad * up, gate), grad * opened], dim=-1)


class SwiGLU(Gated):
    """The exponential is most of the element-wise time, so value and derivative share one."""

    def with_pullback(self, pre: Tensor) -> tuple[Tensor, Pullback]:
        gate, up = pre.chunk(2, dim=-1)
        # The gradient's two halves serve as scratch space first, which keeps more of the expert in cache.
        grad_pre = torch.empty_like(pre)
        grad_gate, grad_up = grad_pre.chunk(2, dim=-1)
        sigmoid = torch.sigmoid(gate, out=grad_gate)
        value = torch.mul(gate, sigmoid, out=grad_up) * up
        torch.lerp(value, up, sigmoid, out=grad_gate)  # up * silu'(gate) = up * sigmoid + value * (1 - sigmoid)

        def pullback(grad: Tensor) -> Tensor:
            grad_gate.mul_(grad)
            grad_up.mul_(grad)
            return grad_pre

        return value, pullback


class Custom:
    """Wraps any deterministic row-wise function. Autograd finds its derivative when it runs again in backward."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self.function = function

    def __call__(self, pre: Tensor) -> Tensor:
        # A copy, since the function may work in place or return a view.
        return self.function(pre.clone())

    def with_pullback(self, pre: Tensor) -> tuple[Tensor, Pullback]:
        with torch.enable_grad():
            leaf = pre.detach().requires_grad_()
            value = self(leaf)
        return value.detach(), lambda grad: torch.autograd.grad(value, leaf, grad)[0]


@dataclass(frozen=True)
class ClampedSwiGLU:
    """gpt-oss's activation, whose gates and values alternate. Only the CPU kernel tells it from a custom function."""

    alpha: float
    limit: float

    def __call__(self, pre: Tensor) -> Tensor:
        gate, up = pre.unflatten(-1, (-1, 2)).unbind(dim=-1)
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return (up + 1) * (gate * torch.sigmoid(gate * self.alpha))


_aten = torch.ops.aten
_FUNCTIONS = (
    Plain("silu", F.silu, _aten.silu_backward),
    Plain("gelu", F.gelu, _aten.gelu_backward),
    Plain("gelu_tanh", partial(F.gelu, approximate="tanh"), partial(_aten.gelu_backward, approximate="tanh")),
    Plain("relu", F.relu, lambda grad, pre: _aten.threshold_backward(grad, pre, 0)),
    Plain("relu2", lambda pre: F.relu(pre).square(), lambda grad, pre: F.relu(pre).mul_(grad).mul_(2)),
)
_PLAIN = {function.name: function for function in _FUNCTIONS}
# What each is called when it opens a gate.
WITH_GATE = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh", "relu": "reglu"}

NAMED: dict[str, Activation] = {
    **{name: (SwiGLU if name == "swiglu" else Gated)(_PLAIN[plain]) for plain, name in WITH_GATE.items()},
    **_PLAIN,
}


def resolve_activation(activation: ActivationLike) -> Activation:
    if not isinstance(activation, str):
        return Custom(activation)
    if activation not in NAMED:
        raise UserError(f"Unknown activation {activation!r}. {suggest(activation, NAMED)}")
    return NAMED[activation]
