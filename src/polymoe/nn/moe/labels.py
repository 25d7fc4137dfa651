"""What the layer is told about its tokens besides their values, and which experts that opens to each of them."""

from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from polymoe.errors import UserError
from polymoe.kernels.devices import wide_float
from polymoe.nn.moe.options import Options, check_pools


class LayerLabels(NamedTuple):
    mask: Tensor | None = None
    task_ids: Tensor | None = None
    example_ids: Tensor | None = None
    token_types: Tensor | None = None

    def are_given(self) -> bool:
        return any(label is not None for label in self)

    def over(self, defaults: "LayerLabels") -> "LayerLabels":
        return LayerLabels(
            *[default if given is None else given for given, default in zip(self, defaults, strict=True)]
        )

    def per_token(self, x: Tensor) -> "LayerLabels":
        """Returns each label as [N]. The mask then also covers tokens with a negative task or type."""
        mask, task_N, example_N, type_N = [_flatten(*pair, x) for pair in zip(self._fields, self, strict=True)]
        is_real_N = None if mask is None else mask != 0
        for id_N in (task_N, type_N):
            if id_N is not None:
                is_real_N = id_N >= 0 if is_real_N is None else is_real_N & (id_N >= 0)
        return LayerLabels(is_real_N, task_N, example_N, type_N)

    def require(self, name: str, reason: str) -> Tensor:
        if getattr(self, name) is None:
            raise UserError(f"MoE: found no {name}, which {reason} needs. Pass them to the layer or to Routers.record.")
        return getattr(self, name)


class Pools:
    """There is a pool of experts for each task, each type, or each pair of them (ERNIE 4.5's modality isolation).

    The tables are no buffers, since they follow from the options: they need no saving, and survive a model that is
    built on the meta device.
    """

    def __init__(self, options: Options) -> None:
        axes = (("task", "task_ids", options.experts_by_task), ("type", "token_types", options.experts_by_type))
        given = [(word, label, sets) for word, label, sets in axes if sets is not None]
        self._axes = [(label, f"experts_by_{word}", len(sets)) for word, label, sets in given]
        self.restricts = bool(given)
        self.names, self.members = [], []
        for parts in product(*([(f"{word}{i}", ids) for i, ids in enumerate(sets)] for word, _, sets in given)):
            self.names.append("/".join(name for name, _ in parts))
            self.members.append(sorted(set(range(options.num_experts)).intersection(*(ids for _, ids in parts))))
        check_pools(options, dict(zip(self.names, self.members, strict=True)))

        width, experts = max(map(len, self.members)), range(options.num_experts)
        self._member_PM = torch.tensor([ids + [-1] * (width - len(ids)) for ids in self.members], device="cpu")
        self._is_open_PE = torch.tensor([[e in ids for e in experts] for ids in map(set, self.members)], device="cpu")

    def __len__(self) -> int:
        return len(self.members)

    def member_PM(self, device: torch.device) -> Tensor:
        """Smaller pools are filled up with -1."""
        return self._member_PM.to(device, non_blocking=True)

    def is_open_PE(self, device: torch.device) -> Tensor:
        return self._is_open_PE.to(device, non_blocking=True)

    def of(self, labels: LayerLabels) -> Tensor | None:
        """Returns each token's pool, or None where there is only one. Padding gets any."""
        pool_N = None
        for label, option, size in self._axes:
            id_N = labels.require(label, option)
            assert labels.mask is not None
            id_N = id_N.masked_fill(~labels.mask, 0)
            try:  # The lookup checks the range without making the host wait for a GPU.
                id_N = torch.arange(size, device=id_N.device)[id_N]
            except IndexError:
                raise UserError(
                    f"MoE: found {label} up to {int(id_N.max())}, but {option} has {size} entries. Add more."
                ) from None
            pool_N = id_N if pool_N is None else pool_N * size + id_N
        return pool_N

    def holds_PN(self, pool_N: Tensor | None, is_real_N: Tensor) -> Tensor:
        if pool_N is None:
            return is_real_N[None]
        return (torch.arange(len(self), device=pool_N.device)[:, None] == pool_N) & is_real_N

    def even_load(self, choices_P: Tensor) -> Tensor:
        """Returns, as [E], what each expert would get if every pool spread its choices evenly."""
        is_open_PE = self.is_open_PE(choices_P.device)
        each_P = choices_P.to(wide_float(choices_P.device)) / is_open_PE.sum(dim=1)
        return (each_P[:, None] * is_open_PE).sum(dim=0)


def _flatten(name: str, label: Tensor | None, x: Tensor) -> Tensor | None:
    if label is None:
        return None
    label, shape = torch.as_tensor(label, device=x.device), x.shape[:-1]
    if name != "mask":
        if label.is_floating_point():
            raise UserError(f"MoE: found {name} of dtype {label.dtype}. Give integers.")
        label = label.long()
    if label.shape == shape[: label.ndim]:
        return label.reshape(label.shape + (1,) * (len(shape) - label.ndim)).expand(shape).flatten()
    if len(shape) == 1 and label.numel() == shape[0]:  # the model has flattened its tokens
        return label.flatten()
    raise UserError(
        f"MoE: found {name} of shape {list(label.shape)} for an input of shape {list(x.shape)}. "
        f"Give one for each token, {list(shape)}, or for each row, {list(shape[:1])}."
    )
