"""Says which slice of a weight, or of a microbatch's tokens, a rank holds under tensor parallelism."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_ATTRIBUTE = "polymoe_slices"


class Slice(NamedTuple):
    """This is one of so many equal parts along a dimension. Where that does not divide, the last ones are filled up."""

    dim: int
    part: int
    parts: int

    def span(self, total: int) -> range:
        size = -(-total // self.parts)
        return range(self.part * size, (self.part + 1) * size)

    def of(self, whole: Tensor, fill: int = 0) -> Tensor:
        span = self.span(total := whole.shape[self.dim])
        start, stop = min(span.start, total), min(span.stop, total)
        return self._padded(whole.narrow(self.dim, start, stop - start), 0, len(span) - (stop - start), fill)

    def locate(self, index: Tensor, total: int) -> tuple[Tensor, Tensor]:
        """Returns which of these places in the whole lie in this part, and where those are within it."""
        span = self.span(total)
        is_own = (index >= span.start) & (index < span.stop)
        return is_own, index[is_own] - span.start

    def among_zeros(self, own: Tensor) -> Tensor:
        """Returns a whole tensor, with zeros for the other parts."""
        size = own.shape[self.dim]
        return self._padded(own, self.part * size, (self.parts - 1 - self.part) * size, 0)

    def whole_shape(self, own: torch.Size) -> torch.Size:
        return torch.Size(size * self.parts if dim == self.dim else size for dim, size in enumerate(own))

    def _padded(self, x: Tensor, before: int, after: int, fill: int) -> Tensor:
        return F.pad(x, (0, 0) * (x.ndim - 1 - self.dim) + (before, after), value=fill) if before or after else x


def keep_slices(module: nn.Module, slices: Mapping[str, Slice]) -> None:
    """Drops the rest of the module's weights of these names. Parameters keep their identity."""
    for name, kept in slices.items():
        weight = module.get_parameter(name)
        weight.data, weight.grad = kept.of(weight.data).clone(memory_format=torch.contiguous_format), None
    setattr(module, _ATTRIBUTE, dict(slices))


def slices_of(module: nn.Module) -> dict[str, Slice]:
    """Returns what `keep_slices` was given for this module."""
    return getattr(module, _ATTRIBUTE, {})


def sliced_weights(model: nn.Module) -> dict[str, Slice]:
    return {
        f"{place}.{name}".removeprefix("."): kept
        for place, module in model.named_modules()
        for name, kept in slices_of(module).items()
    }
