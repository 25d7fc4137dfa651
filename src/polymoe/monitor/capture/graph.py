"""Reads the autograd graph: which weights a tensor comes from, and how a module used them."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from polymoe.nn.lora import UPDATE, Update

_VIEWS = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "ToCopy", "Clone", "Alias")
_FSDP_INPUTS = "RegisterPostBackwardFunction"  # hands all of a sharded module's inputs on, in their order
_GATHERS = ("IndexBackward0", "IndexSelectBackward0", "GatherBackward0")
_PRODUCTS = ("MmBackward0", "AddmmBackward0")


class WeightFinder:
    """Finds the watched weights that tensors were computed from, through nodes that it has not met before."""

    def __init__(self, watched: Collection[Tensor]) -> None:
        self._watched = watched
        self._met: set[Any] = set()

    def restart(self, boundary: Iterable[Tensor] = ()) -> None:
        """Nodes are let go as soon as possible: those of a recomputation hold its activations."""
        self._met = {tensor.grad_fn for tensor in boundary}

    def behind(self, tensors: Iterable[Tensor]) -> set[Tensor]:
        found, waiting = set(), [tensor.grad_fn for tensor in tensors]
        while waiting:
            node = waiting.pop()
            if node is None or node in self._met:
                continue
            if (weight := _weight_of(node)) is not None:
                if weight in self._watched:
                    found.add(weight)
                continue
            self._met.add(node)
            waiting += _inputs(node)
        return found


def _inputs(node: Any) -> Iterator[Any]:
    return (source for source, _ in node.next_functions)


def _weight_of(node: Any) -> Tensor | None:
    """Autocast reuses one cast for all uses of a weight, so the cast stands for the weight."""
    return getattr(next(_inputs(node)) if node.name() == "ToCopyBackward0" else node, "variable", None)


def is_indexed(tensor: Tensor) -> bool:
    """Says whether its rows were picked by an index, from anything but a table of weights."""
    node, place = tensor.grad_fn, tensor.output_nr
    while node is not None and node.name().startswith((*_VIEWS, _FSDP_INPUTS)):
        node, place = node.next_functions[place]
    if node is None or node.name() not in _GATHERS:
        return False
    return not isinstance(_weight_of(next(_inputs(node))), nn.Parameter)


class LinearUse(NamedTuple):
    node: Any  # its incoming gradient is that of the product
    weight: Tensor
    bias: Tensor | None
    update: Update | None  # if LoRA's was added to the weight, in which case `weight` is its `a`


def only_linear_use(x: Tensor, outputs: Iterable[Tensor], weights: Collection[Tensor]) -> LinearUse | None:
    """Returns the call `F.linear(x, weight, bias)`, if the outputs depend on `weights` through it alone."""
    if x.grad_fn is None:
        return None
    users, met, waiting = list[Any](), {None, x.grad_fn}, list[Any](tensor.grad_fn for tensor in outputs)
    while waiting:
        if (node := waiting.pop()) not in met and _weight_behind(node) is None:
            met.add(node)
            users += [node for source in _inputs(node) if _weight_behind(source) in weights]
            waiting += _inputs(node)
    if len(set(users)) != 1 or (node := users[0]).name() not in _PRODUCTS:
        return None
    *added, rows, (transposed, _) = node.next_functions
    while rows != (x.grad_fn, x.output_nr):
        if rows[0] is None or not rows[0].name().startswith(_VIEWS):
            return None
        rows = rows[0].next_functions[0]
    if transposed is None or transposed.name() != "TBackward0":
        return None
    weight, bias = _cast_weight(next(_inputs(transposed))), _cast_weight(added[0][0]) if added else None
    is_scaled = bool(added) and (node._saved_alpha, node._saved_beta) != (1, 1)
    if weight is None or is_scaled or weight.shape[1:] != x.shape[-1:]:
        return None
    if (update := _before_casts(next(_inputs(transposed))).metadata.get(UPDATE)) is not None:
        return LinearUse(node, weight, None, update) if set(weights) <= set(update.adapter.parameters()) else None
    is_plain = set(weights) <= {weight, bias} and (bias is None or bias.shape == weight.shape[:1])
    return LinearUse(node, weight, bias, None) if is_plain else None


def _before_casts(node: Any) -> Any:
    while node is not None and node.name() == "ToCopyBackward0":
        node = next(_inputs(node))
    return node


def _cast_weight(node: Any) -> Tensor | None:
    if (node := _before_casts(node)) is not None and UPDATE in node.metadata:
        return node.metadata[UPDATE].adapter.a
    return getattr(node, "variable", None)


def _weight_behind(node: Any) -> Tensor | None:
    """Looks through casts and one transposition."""
    return _cast_weight(next(_inputs(node)) if node is not None and node.name() == "TBackward0" else node)
