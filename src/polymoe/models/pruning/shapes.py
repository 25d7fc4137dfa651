"""Works out which numbers and widths of experts a model's class can have, by building it without weights."""

import copy
import math
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from polymoe.errors import UserError
from polymoe.kernels.activations import resolve_activation
from polymoe.models.architecture import require_blocks
from polymoe.models.formats.config_files import parse
from polymoe.models.formats.quantization import Scheme, scheme_of
from polymoe.models.internals import blamed_on, build_skeleton
from polymoe.nn.block import Block, stacked_weights
from polymoe.nn.stacked_experts import activation_of

# The families' names for each setting.
_COUNT = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_WIDTH = ("moe_intermediate_size", "expert_ffn_hidden_size", "intermediate_size")
_SHARED = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
_CHOICES = ("num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_topk", "top_k_experts")
_GROUPS, _CHOSEN_GROUPS = ("n_group", "num_expert_group"), ("topk_group",)
# A gate this low shuts its unit, under any activation that `_row_order` accepts.
SHUT = -1e4


class Shape(NamedTuple):
    experts: int
    width: int

    def __str__(self) -> str:
        return f"{self.experts} experts of {self.width:,} units"


class Prunable:
    """Knows how the model of a config.json can shrink. A model that cannot is refused.

    A stock class has one number of experts and one width for all its layers.
    """

    def __init__(self, config: dict[str, Any]) -> None:
        self._config, architecture = config, parse(config)
        self._text, self.scheme = architecture.get_text_config(), scheme_of(architecture)
        self.skeleton = build_skeleton(architecture)
        self.blocks, family = require_blocks(self.skeleton, "model"), type(self.skeleton).__name__
        shapes = {_shape_of(block) for block in self.blocks}
        if len(shapes) > 1:
            raise UserError(f"model: the layers of this {family} differ in their experts, so polymoe cannot prune it.")
        self.whole = shapes.pop()
        self.groups = self._setting(_GROUPS) or 1
        self.units_together = _units_together(self.scheme)
        self._rows_UI = _row_order(self.blocks[0], self.whole.width)
        # What keeps the experts from being fewer, and from being narrower.
        self.obstacles = self._obstacle_to_fewer(), self._obstacle_to_narrower()
        if all(self.obstacles):
            raise UserError(f"model: polymoe cannot prune this {family}. {' '.join(self.limits())}")

    def limits(self) -> Iterator[str]:
        for what, obstacle in zip(("keeps all its experts", "keeps their width"), self.obstacles, strict=True):
            if obstacle:
                yield f"The model {what}, because {obstacle}."

    def shapes_within(self, keep: float, multiple: int = 1) -> list[Shape]:
        """Returns those with at most this share of the experts' weights that could not have more experts or more
        width, from the widest on. The number of experts is a multiple of `multiple`, if it changes."""
        total, width = self.whole
        step = math.lcm(self.groups, multiple)
        counts = [total, *(() if self.obstacles[0] else (n for n in range(step, total, step) if self._can_route(n)))]
        # Kernels and quantised formats want multiples of 32, and the default experts of transformers need 8.
        step = math.lcm(self.units_together, 32 if width >= 256 else 8)
        widths = [width, *(() if self.obstacles[1] else filter(self._is_cheaper, reversed(range(step, width, step))))]
        shapes: list[Shape] = []
        for size in widths:
            most = max((n for n in counts if n * size <= keep * total * width + 1e-6), default=0)
            if most > (shapes[-1].experts if shapes else 0):
                shapes.append(Shape(most, size))
        if not shapes:
            least = Shape(min(counts), widths[-1])
            share = math.ceil(1000 * self.share(least)) / 1000
            fix = " ".join([*self.limits(), f"Keep at least {share:g}."])
            raise UserError(f"--keep: found {keep:g}, but the least that this model can have is {least}. {fix}")
        return shapes

    def share(self, shape: Shape) -> float:
        return math.prod(shape) / math.prod(self.whole)

    def config(self, shape: Shape) -> dict[str, Any]:
        """Where the width is also that of the shared experts, there are more of those, so that they lose nothing."""
        config = copy.deepcopy(self._config)
        text = config.get("text_config") or config

        def change(names: Sequence[str], value: int) -> None:
            # A class may know a setting by several names, and its file may have any of them, or none.
            known = [name for name in names if getattr(self._text, name, None) == self._setting(names)]
            text.update(dict.fromkeys([name for name in known if name in text] or known[:1], value))

        if shape.experts != self.whole.experts:
            change(_COUNT, shape.experts)
        if shape.width != self.whole.width:
            text[str(self._name(_WIDTH))] = shape.width
            if self._tied_shared:
                change(_SHARED, self._shared_at(shape.width))
        return config

    def skeleton_of(self, shape: Shape) -> Any:
        return _build(self.config(shape))

    def rows(self, units: Tensor) -> Tensor:
        """Returns the rows of the first projection that feed these units [..., I], in the order of its layout."""
        assert self._rows_UI is not None
        rows_UI = self._rows_UI[:, units].movedim(0, -2)
        return rows_UI.flatten(-2).sort().values

    def gates(self, units: Tensor) -> Tensor:
        assert self._rows_UI is not None
        return self._rows_UI[0, units]

    def _name(self, names: Sequence[str]) -> str | None:
        return next((name for name in names if type(getattr(self._text, name, None)) is int), None)

    def _setting(self, names: Sequence[str]) -> int | None:
        return getattr(self._text, name) if (name := self._name(names)) else None

    def _can_route(self, experts: int) -> bool:
        """Grouped routers rate a group by its best two experts."""
        in_group, chosen = experts // self.groups, self._setting(_CHOSEN_GROUPS) or self.groups
        return in_group >= 2 and in_group * min(chosen, self.groups) >= (self._setting(_CHOICES) or math.inf)

    def _changes(self, other: Any) -> dict[str, tuple[torch.Size, torch.Size]]:
        """Lists the tensors outside the routed experts whose shapes differ in the other skeleton."""
        routed, theirs = tuple(f"{block.experts.name}." for block in self.blocks), other.state_dict()
        return {
            name: (tensor.shape, theirs[name].shape)
            for name, tensor in self.skeleton.state_dict().items()
            if not name.startswith(routed) and tensor.shape != theirs[name].shape
        }

    @cached_property
    def _tied_shared(self) -> int:
        """Counts the shared experts that have the width of the routed ones."""
        config = copy.deepcopy(self._config)
        (config.get("text_config") or config)[str(self._name(_WIDTH))] = self.whole.width - 1
        shared = self._setting(_SHARED)
        return shared if shared and any(map(self.is_shared, self._changes(_build(config)))) else 0

    def _shared_at(self, width: int) -> int:
        return -(-self._tied_shared * self.whole.width // width)

    def _is_cheaper(self, width: int) -> bool:
        """The zeros that fill up the shared experts can cost a token more than a slightly lower width saves."""
        choices = self._setting(_CHOICES) or 1
        return (choices + self._shared_at(width)) * width <= (choices + self._tied_shared) * self.whole.width

    def is_shared(self, weight: str) -> bool:
        return any(weight.startswith(f"{part.name}.") for block in self.blocks for part in block.shared)

    def _obstacle_to_fewer(self) -> str | None:
        total = self.whole.experts
        if self._setting(_COUNT) != total or self._setting(_CHOICES) is None:
            return "polymoe does not know the settings of its routing"
        if re.search(r"experts\\*\.\d", str(self._config)):
            return "its quantization_config names single experts"
        if not self._can_route(fewer := total - self.groups):
            return "each token needs them all"
        layers = tuple(f"{block.layer.name}." for block in self.blocks if block.layer)
        for name, tensor in self.skeleton.state_dict().items():
            if name.startswith(layers) and not tensor.is_floating_point():
                return f"{name} names experts by their numbers"
        for name, (old, new) in self._changes(self.skeleton_of(self.whole._replace(experts=fewer))).items():
            if not name.startswith(layers) or _differences(old, new) != [(total, fewer)]:
                return f"{name} does not have one entry for each"
        return None

    def _obstacle_to_narrower(self) -> str | None:
        width = self.whole.width
        if self._setting(_WIDTH) != width:
            return "polymoe does not know its setting"
        if self._rows_UI is None:
            return "their activation does not treat each unit by itself"
        if width % self.units_together:
            return f"{width:,} units do not fill the quantised blocks of {self.units_together}"
        shared = (self._setting(_SHARED) or 0) * width
        for name, (old, new) in self._changes(self.skeleton_of(self.whole._replace(width=width - 1))).items():
            if not (self.is_shared(name) and all(was == shared < now for was, now in _differences(old, new))):
                return f"{self._name(_WIDTH)} is also the width of {name}"
        return None


def _build(config: dict[str, Any]) -> Any:
    with blamed_on("model: its class refuses fewer or narrower experts", "Choose another model."):
        return build_skeleton(parse(config))


def _shape_of(block: Block) -> Shape:
    experts, _, width = stacked_weights(block.experts.module)[1].matrix.shape
    return Shape(experts, width)


def _differences(old: torch.Size, new: torch.Size) -> list[tuple[int, int]]:
    return [(was, now) for was, now in zip(old, new, strict=True) if was != now]


def _units_together(scheme: Scheme | None) -> int:
    """Units that share a scale or a word of codes stay or go together, so that no value is rounded again."""
    return 1 if scheme is None else math.lcm(8, *(size or 1 for block in scheme.blocks for size in block[:2]))


def _row_order(block: Block, width: int) -> Tensor | None:
    """Finds the rows [1 or 2, I] of the first projection that feed each unit, with the gate first, by trying the
    known layouts on the activation."""
    experts, size = block.experts.module, stacked_weights(block.experts.module)[0].matrix.shape[1]
    learns = isinstance(function := getattr(experts, "act_fn", None), nn.Module) and function.state_dict()
    if size not in (width, 2 * width) or learns:
        return None
    activation, rows = resolve_activation(activation_of(experts)), torch.arange(size)
    pre = torch.rand(1, size, generator=torch.Generator().manual_seed(0)) / 4 + 0.1
    for rows_UI in (rows.view(-1, width), rows.view(width, -1).T):
        rolled, shut = pre.clone(), pre.clone()
        rolled[0, rows_UI], shut[0, rows_UI[0]] = pre[0, rows_UI.roll(1, 1)], SHUT
        if torch.allclose(activation(rolled), activation(pre).roll(1, 1)) and not activation(shut).any():
            return rows_UI
    return None
