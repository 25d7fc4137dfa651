"""Some layers' weight gradients have known factors, so splitting them by task needs no further backward pass."""

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from polymoe.monitor.gram.accumulator import Accumulator
from polymoe.nn.linear import KernelLinear
from polymoe.nn.lora import LoraLinear

_Product = tuple[Tensor, Tensor, Tensor]  # a weight, and its gradient's left and right factors


def _runs(module: nn.Module, kind: type[nn.Module]) -> bool:
    return type(module).forward is kind.forward and "forward" not in vars(module)


def _is_transposed_linear(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def known_weights(module: Any) -> set[Tensor]:
    """Returns the parameters that `attribute_layer` can handle."""
    if _runs(module, LoraLinear):
        return set(module.parameters())
    is_embedding = _runs(module, nn.Embedding) and not module.scale_grad_by_freq
    if is_embedding or _runs(module, nn.Linear) or _runs(module, KernelLinear) or _is_transposed_linear(module):
        return {weight for name, weight in module.named_parameters(recurse=False) if name in ("weight", "bias")}
    return set()


def attribute_layer(
    accumulator: Accumulator, module: Any, weights: Collection[Tensor], x: Tensor, halves: Tensor, gradient: Tensor
) -> None:
    slots, grad_RO = accumulator.catalog.slots, gradient.reshape(-1, gradient.shape[-1])
    half_R = halves.flatten().repeat_interleave(len(grad_RO) // max(halves.numel(), 1))
    if isinstance(module, nn.Embedding):
        row_R, grad_RO = x.flatten().long(), grad_RO.float()
        if module.padding_idx is not None:
            grad_RO = grad_RO.masked_fill((row_R == module.padding_idx)[:, None], 0)
        accumulator.add_rows(slots[module.weight], half_R.to(row_R.device), row_R, grad_RO)
        return

    def products(grad_RO: Tensor, x_RI: Tensor) -> list[tuple[Any, Tensor, Tensor]]:
        return [(slots[w], left, right) for w, left, right in _products(module, grad_RO, x_RI) if w in weights]

    accumulator.add_products(half_R, products, grad_RO, x.reshape(-1, x.shape[-1]))


def _products(module: Any, grad_RO: Tensor, x_RI: Tensor) -> list[_Product]:
    products = [(module.weight, x_RI, grad_RO) if _is_transposed_linear(module) else (module.weight, grad_RO, x_RI)]
    if module.bias is not None:
        products.append((module.bias, grad_RO, x_RI.new_ones(len(x_RI), 1)))
    if isinstance(module, LoraLinear):
        a, b, scale = module.lora.factors
        products += [(a, (scale * b.float().T @ grad_RO.T).T, x_RI), (b, grad_RO, (scale * a.float() @ x_RI.T).T)]
    return products
