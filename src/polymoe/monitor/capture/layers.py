"""Some layers' weight gradients have known factors, so splitting them by task needs no further backward pass."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor, nn

from polymoe.monitor.capture.graph import LinearUse
from polymoe.monitor.gram.accumulator import Accumulator
from polymoe.nn.linear import KernelLinear
from polymoe.nn.lora import EmbeddingAdapter, LoraAdapter, LoraLinear
from polymoe.nn.moe.gating import Router
from polymoe.nn.staged_lora import StagedLinear

_Product = tuple[Tensor, Tensor, Tensor]  # a weight, and its gradient's left and right factors


def _runs(module: nn.Module, kind: type[nn.Module]) -> bool:
    return type(module).forward is kind.forward and "forward" not in vars(module)


def _is_transposed_linear(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def known_weights(module: Any) -> set[Tensor]:
    """Returns the parameters that `attribute_layer` can handle."""
    if any(_runs(module, kind) for kind in (LoraLinear, LoraAdapter, EmbeddingAdapter, StagedLinear)):
        return set(module.parameters())
    is_embedding = _runs(module, nn.Embedding) and not module.scale_grad_by_freq
    if is_embedding or _runs(module, nn.Linear) or _runs(module, KernelLinear) or _is_transposed_linear(module):
        return {weight for name, weight in module.named_parameters(recurse=False) if name in ("weight", "bias")}
    return set()


def routes_each_token(router: nn.Module) -> bool:
    """In these routers a token's logits get a gradient from that token alone. A user's own may mix the tokens."""
    return type(router).forward is Router.forward or type(router).forward.__module__.startswith("transformers.")


def halves_of_rows(halves: Tensor, num_rows: int) -> Tensor:
    """`halves` is for the leading dimensions of a tensor that was flattened to this many rows."""
    return halves.flatten().repeat_interleave(num_rows // max(halves.numel(), 1))


def attribute_layer(
    accumulator: Accumulator, module: Any, weights: Collection[Tensor], x: Tensor, halves: Tensor, gradient: Tensor
) -> None:
    slots, grad_RO = accumulator.catalog.slots, gradient.reshape(-1, gradient.shape[-1])
    half_R = halves_of_rows(halves, len(grad_RO))
    if isinstance(module, nn.Embedding | EmbeddingAdapter):
        _attribute_table(accumulator, module, weights, x.flatten().long(), half_R, grad_RO.float())
        return

    def products(grad_RO: Tensor, x_RI: Tensor) -> list[tuple[Any, Tensor, Tensor]]:
        return [(slots[w], left, right) for w, left, right in _products(module, grad_RO, x_RI) if w in weights]

    accumulator.add_products(half_R, products, grad_RO, x.reshape(-1, x.shape[-1]))


def _attribute_table(
    accumulator: Accumulator, module: Any, weights: Collection[Tensor], row_R: Tensor, half_R: Tensor, grad_RO: Tensor
) -> None:
    slots = accumulator.catalog.slots
    if isinstance(module, EmbeddingAdapter):
        a, table, scale = module.factors
        if a in weights:
            accumulator.add_products(half_R, lambda grad, low: [(slots[a], low, grad)], grad_RO, scale * table[row_R])
        grad_RO = grad_RO @ (scale * a.float()).T
    else:
        table = module.weight
    if module.padding_idx is not None:
        grad_RO = grad_RO.masked_fill((row_R == module.padding_idx)[:, None], 0)
    if table in weights:
        accumulator.add_rows(slots[table], half_R, row_R, grad_RO)


def attribute_linear_use(
    accumulator: Accumulator,
    use: LinearUse,
    weights: Collection[Tensor],
    x: Tensor,
    halves: Tensor,
    gradients: Sequence[Any],
) -> None:
    def products(grad_RO: Tensor, x_RI: Tensor) -> list[tuple[Any, Tensor, Tensor]]:
        rights = {use.weight: x_RI} | ({} if use.bias is None else {use.bias: x_RI.new_ones(len(x_RI), 1)})
        return [(accumulator.catalog.slots[w], grad_RO, right) for w, right in rights.items() if w in weights]

    if weights and use.update is not None:
        adapter, mask_1I = use.update
        attribute_layer(accumulator, adapter, weights, x if mask_1I is None else x * mask_1I, halves, gradients[0])
    elif weights:
        accumulator.add_products(halves_of_rows(halves, len(gradients[0])), products, gradients[0], x.flatten(0, -2))


def _products(module: Any, grad_RO: Tensor, x_RI: Tensor) -> list[_Product]:
    if isinstance(module, LoraAdapter):
        a, b, scale = module.factors
        scaled_a, scaled_b = (scale * factor.to(x_RI.dtype) for factor in (a, b))
        return [(a, (scaled_b.T @ grad_RO.T).T, x_RI), (b, grad_RO, (scaled_a @ x_RI.T).T)]
    products = [(module.weight, x_RI, grad_RO) if _is_transposed_linear(module) else (module.weight, grad_RO, x_RI)]
    if isinstance(module, StagedLinear) and module.staged.in_use:
        products = list(module.staged.products(module.weight, grad_RO, x_RI))
    if module.bias is not None:
        products.append((module.bias, grad_RO, x_RI.new_ones(len(x_RI), 1)))
    return products + (_products(module.lora, grad_RO, x_RI) if isinstance(module, LoraLinear) else [])
