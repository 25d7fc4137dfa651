"""The part of a layer's experts that one rank holds."""

from typing import NamedTuple

from torch import nn

_SHARE = "polymoe_share"


class Share(NamedTuple):
    first: int
    size: int
    total: int

    @classmethod
    def of(cls, total: int, part: int, parts: int) -> "Share":
        assert total % parts == 0
        return cls(total // parts * part, total // parts, total)

    @property
    def held(self) -> slice:
        return slice(self.first, self.first + self.size)


def share_of(experts: nn.Module) -> Share | None:
    """None while the module has all its experts."""
    return getattr(experts, _SHARE, None)


def split_weights(experts: nn.Module) -> dict[str, nn.Parameter]:
    """The weights that belong to single experts. Any others, such as an activation's, stay whole on every rank."""
    is_list = isinstance(experts, nn.ModuleList)
    return {name: weight for name, weight in experts.named_parameters() if is_list or weight.ndim > 1}


def keep_share(experts: nn.Module, share: Share) -> None:
    """Drops the other experts. Parameters keep their identity, and the modules of a list their names."""
    if isinstance(experts, nn.ModuleList):
        for number in set(range(share.total)) - set(range(share.total)[share.held]):
            experts[number] = nn.Identity()
    else:
        for weight in split_weights(experts).values():
            weight.data, weight.grad = weight.data[share.held].clone(), None
    setattr(experts, _SHARE, share)
