"""Questions to the autograd graph while it is being built."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

_VIEWS = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "ToCopy", "Clone", "Alias")
_FSDP_INPUTS = "RegisterPostBackwardFunction"  # hands all of a unit's inputs on, in their order
_GATHERS = ("IndexBackward0", "IndexSelectBackward0", "GatherBackward0")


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


def is_gathered(tensor: Tensor) -> bool:
    """Whether its rows were picked by an index, from anything but a table of weights."""
    node, place = tensor.grad_fn, tensor.output_nr
    while node is not None and node.name().startswith((*_VIEWS, _FSDP_INPUTS)):
        node, place = node.next_functions[place]
    if node is None or node.name() not in _GATHERS:
        return False
    return not isinstance(_weight_of(next(_inputs(node))), nn.Parameter)
