"""Says which of a layer's experts a rank holds under expert parallelism."""

from typing import NamedTuple

from torch import nn

_ATTRIBUTE = "polymoe_local_experts"


class LocalExperts(NamedTuple):
    first: int
    size: int
    total: int

    @classmethod
    def of(cls, total: int, part: int, parts: int) -> "LocalExperts":
        assert total % parts == 0
        return cls(total // parts * part, total // parts, total)

    @property
    def held(self) -> slice:
        return slice(self.first, self.first + self.size)


def local_experts(experts: nn.Module) -> LocalExperts | None:
    """Returns None while the module has all its experts."""
    return getattr(experts, _ATTRIBUTE, None)


def split_weights(experts: nn.Module) -> dict[str, nn.Parameter]:
    """Returns the weights of single experts. Any others, such as an activation's, stay whole on every rank."""
    is_list = isinstance(experts, nn.ModuleList)
    return {name: weight for name, weight in experts.named_parameters() if is_list or weight.ndim > 1}


def keep_local_experts(experts: nn.Module, local: LocalExperts) -> None:
    """Drops the other experts. Parameters keep their identity, and the modules of a list their names."""
    if isinstance(experts, nn.ModuleList):
        for number in set(range(local.total)) - set(range(local.total)[local.held]):
            experts[number] = nn.Identity()
    else:
        for weight in split_weights(experts).values():
            weight.data, weight.grad = weight.data[local.held].clone(), None
    setattr(experts, _ATTRIBUTE, local)
