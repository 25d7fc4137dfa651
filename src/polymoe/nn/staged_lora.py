"""The adapters and scales that `polymoe.Stages` gives a matrix, or each matrix of a stack of experts.

α₀·W + Σ αⱼ·Bⱼ·Aⱼ equals α₀·(W + B·A), where A joins all the Aⱼ, and B all the αⱼ/α₀·Bⱼ. So any number of stages
run as one factored adapter, on rows that are scaled by α₀.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from polymoe.errors import UserError
from polymoe.kernels import GradientFactors, LoraFactors
from polymoe.kernels.arguments import GradientSink
from polymoe.kernels.linear import linear
from polymoe.nn.lora import LoraAdapter

# A scale stays within this distance of 1.
_REACH = 0.2


class StagedLora(nn.Module):
    """Holds the adapters of all stages from the start. Until its stage, an adapter is zero and its scale is 1."""

    def __init__(self, weight: Tensor, adapters: int, rank: int) -> None:
        super().__init__()
        made = [LoraAdapter(weight, rank, alpha=rank) for _ in range(adapters)]
        self.adapters: Any = nn.ModuleList(made)
        # The first is the base's. The last adapter needs none, since only a later stage would train it.
        self.thetas = nn.ParameterList(torch.zeros_like(adapter.b[..., :1, :1]) for adapter in made)
        self.requires_grad_(False)
        self.stage = self.loaded_stage = 0
        self.register_load_state_dict_post_hook(_note_loaded_stage)

    @property
    def in_use(self) -> int:
        """Later adapters are known to add nothing, and are skipped."""
        return max(self.stage, self.loaded_stage)

    def __getstate__(self) -> dict[str, Any]:
        """A copy skips nothing: it may be a target network, whose weights follow the model's into later stages."""
        return super().__getstate__() | {"stage": len(self.adapters)}

    def trained_in(self, stage: int) -> list[nn.Parameter]:
        return [*self.adapters[stage - 1].parameters(), *list(self.thetas)[:stage]]

    def _scales(self) -> list[Tensor]:
        scales = 1 + _REACH * torch.stack(list(self.thetas)[: self.in_use or 1]).tanh()
        return [*scales, torch.ones_like(scales[0])]

    def joined(self) -> tuple[Tensor, LoraFactors]:
        """Returns α₀, as [1, 1] or [experts, 1, 1], and the factors A and B."""
        (first, *others), adapters = self._scales(), list(self.adapters)[: self.in_use or 1]
        b = torch.cat([scale * adapter.b for scale, adapter in zip(others, adapters, strict=True)], dim=-1) / first
        return first, LoraFactors(torch.cat([adapter.a for adapter in adapters], dim=-2), b)

    def products(
        self, base: Tensor, grad_RO: Tensor, x_RI: Tensor, expert: int | slice = slice(None)
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yields each weight with its gradient's two factors, given those of the whole matrix α₀·W + Σ αⱼ·Bⱼ·Aⱼ."""
        scales, ones_R1 = [scale[expert].to(x_RI.dtype) for scale in self._scales()], x_RI.new_ones(len(x_RI), 1)
        yield base, scales[0] * grad_RO, x_RI
        terms = [grad_RO * (x_RI @ base[expert].to(x_RI.dtype).T)]
        for scale, adapter in zip(scales[1:], self.adapters, strict=False):
            back_RL, low_RL = grad_RO @ adapter.b[expert].to(x_RI.dtype), x_RI @ adapter.a[expert].to(x_RI.dtype).T
            yield adapter.a, scale * back_RL, x_RI
            yield adapter.b, grad_RO, scale * low_RL
            terms.append(back_RL * low_RL)
        for theta, term in zip(self.thetas, terms[:-1], strict=False):
            slope = _REACH * (1 - theta[expert].tanh().square())
            yield theta, slope.to(x_RI.dtype) * term.sum(dim=1, keepdim=True), ones_R1

    @torch.no_grad()
    def merge_into(self, weight: Tensor) -> None:
        if self.in_use:
            scale, (a, b, _) = self.joined()
            weight.copy_(scale * (weight + b @ a))


def _note_loaded_stage(staged: StagedLora, _: object) -> None:
    """The weights alone decide the outputs, even if the state of `Stages` is never loaded."""
    pairs = enumerate(zip(staged.thetas, staged.adapters, strict=True), start=1)
    staged.loaded_stage = max((stage for stage, (theta, adapter) in pairs if theta.any() or adapter.b.any()), default=0)


class StagedLinear(nn.Linear):
    """A linear layer gets this class in place, so its weights keep their names. The bias is not scaled."""

    staged: StagedLora

    def forward(self, input: Tensor) -> Tensor:
        if not self.staged.in_use:
            return linear(input, self.weight, self.bias)
        scale_11, factors = self.staged.joined()
        return linear((scale_11[0] * input).to(input.dtype), self.weight, self.bias, factors)


def staged_modules(model: nn.Module) -> set[nn.Module]:
    """Returns all the modules that `Stages` has added."""
    added = (child for module in model.modules() for name, child in module.named_children() if name == "staged")
    return {
        part for child in added if any(isinstance(m, StagedLora) for m in child.modules()) for part in child.modules()
    }


def refuse_stages(model: nn.Module, place: str) -> None:
    if staged_modules(model):
        raise UserError(f"{place}: this model has the adapters of Stages. Call Stages.merge first.")


def staged_weights(projection: str, staged: nn.Module) -> dict[str, Tensor]:
    """Returns the weights by the names under which `StagedSink` delivers their gradients."""
    return {f"{projection}.{name}": weight for name, weight in staged.named_parameters()}


@dataclass(frozen=True)
class StagedSink:
    """Derives the factors of the adapters and scales from those of the experts' own matrices, which the kernel gives.

    `sides` has each projection's adapters, matrices and α₀, by the kernel's name for it.
    """

    sink: GradientSink
    sides: dict[str, tuple[StagedLora, Any, Tensor]]

    def wants(self, weight: str) -> bool:
        return self.sink.wants(weight) or (weight in self.sides and bool(self._wanted(weight)))

    def _wanted(self, projection: str) -> dict[Tensor, str]:
        staged, base, _ = self.sides[projection]
        named = {projection: base} | staged_weights(projection, staged)
        return {weight: name for name, weight in named.items() if self.sink.wants(name)}

    @torch.no_grad()
    def receive(self, factors: GradientFactors) -> None:
        if factors.weight == "gate_up_bias":  # the only weight that α₀ does not reach
            self.sink.receive(factors)
            return
        projection, start = factors.weight.removesuffix("_bias"), 0
        (staged, base, scale_E11), wanted = self.sides[projection], self._wanted(projection)
        for row, end in enumerate(factors.ends[:, -1].tolist()):
            expert, ends_1G = factors.first_expert + row, factors.ends[row, None] - start
            grad_RO, x_RI = factors.left[start:end] / scale_E11[expert], factors.right[start:end].to(scale_E11.dtype)
            start = end
            if factors.weight == "down_bias":
                self.sink.receive(GradientFactors(factors.weight, expert, grad_RO, x_RI, ends_1G))
                continue
            with torch.autocast(x_RI.device.type, enabled=False):
                products = list(staged.products(base, grad_RO, x_RI, expert))
            for weight, left, right in products:
                if weight in wanted:
                    self.sink.receive(GradientFactors(wanted[weight], expert, left, right, ends_1G))
