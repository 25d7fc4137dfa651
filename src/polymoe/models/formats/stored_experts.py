"""Reads the routed experts of a checkpoint one weight at a time, so that they never all have to be wide."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from polymoe.errors import UserError
from polymoe.kernels.packed import PackedWeight
from polymoe.kernels.quantize import Quantization, quantize
from polymoe.models.formats.quantization import WideView
from polymoe.models.formats.stored_names import StoredNames
from polymoe.nn.block import expert_stacks
from polymoe.nn.local_experts import LocalExperts

ONE_EXPERT = re.compile(r"(?<=\.experts\.)\d+(?=\.)")


class _Stack(NamedTuple):
    stored: list[str]  # under their wide names
    shape: torch.Size  # [experts, out, in]
    is_transposed: bool  # in the model
    is_by_expert: bool  # whether each stored tensor is some rows of one expert


class StoredExperts:
    """`skeleton` is the stock model. Making this checks the experts' names and shapes, and reads no values."""

    def __init__(self, source: str, view: WideView, skeleton: Any, quantization: Quantization | None) -> None:
        self._source, self._view, self._quantization = source, view, quantization
        self._names, stacks = StoredNames(skeleton, view.shapes), expert_stacks(skeleton)
        stored = defaultdict(list)
        for name, weights in self._names.weights.items():
            for weight in weights:
                stored[weight].append(name)
        # The stored tensors of all other weights.
        self.others = [name for name, weights in self._names.weights.items() if stacks.keys().isdisjoint(weights)]
        self._stacks = {}
        for weight, (experts, side) in stacks.items():
            is_by_expert = not experts.is_transposed and all(map(self._is_rows_of_one, stored[weight]))
            self._stacks[weight] = _Stack(stored[weight], side.matrix.shape, experts.is_transposed, is_by_expert)
            self._check(weight)
        self._in_place: dict[str, Tensor | PackedWeight] = {}

    def map_in_place(self) -> None:
        """Stacks that are stored packed are then used where they lie, and ranks on one host share their memory."""
        whole = [name for stack in self._stacks.values() if not stack.is_by_expert for name in stack.stored]
        self._in_place = dict(self._view.read(filter(self._view.packed.__contains__, whole), mapped=True))

    def read(self, weight: str, dtype: torch.dtype, local: LocalExperts | None = None) -> Tensor | PackedWeight:
        """A weight that the checkpoint has left wide, in whole or in part, comes in `dtype` and the model's layout."""
        stack, held = self._stacks[weight], slice(None) if local is None else local.held
        if stack.is_by_expert:
            numbers = range(stack.shape[0])[held]
            names = [name for name in stack.stored if _number(name) in numbers]
            # It goes by all experts, since every rank must hold the weight in the same form.
            if self._quantization or self._view.are_packed_alike(stack.stored):
                return self._join_packed(weight, {name: self._packed(piece) for name, piece in self._view.read(names)})
            return self._join_wide(weight, dict(self._view.read(names)), dtype).to(dtype)
        pieces = self._in_place if stack.stored[0] in self._in_place else dict(self._view.read(stack.stored))
        if isinstance(first := pieces[stack.stored[0]], PackedWeight):
            return first[held]
        wide = self._join_wide(weight, pieces, dtype)[held]
        if self._quantization is None:
            return wide.to(dtype, copy=local is not None)  # a view would keep the other ranks' experts
        return quantize(wide.mT if stack.is_transposed else wide, self._quantization)

    def _packed(self, piece: Tensor | PackedWeight) -> PackedWeight:
        if isinstance(piece, PackedWeight):
            return piece
        assert self._quantization is not None
        return quantize(piece, self._quantization)

    def _join_wide(self, weight: str, pieces: Mapping[str, Tensor | PackedWeight], dtype: torch.dtype) -> Tensor:
        return self._names.join(weight, {name: self._view.widened(piece, dtype) for name, piece in pieces.items()})

    def _join_packed(self, weight: str, packed: Mapping[str, PackedWeight]) -> PackedWeight:
        first = next(iter(packed.values()))
        parts = [part for part in ("codes", "scales", "zeros") if getattr(first, part) is not None]
        joined: dict[str, Any] = {
            part: self._names.join(weight, {name: getattr(piece, part) for name, piece in packed.items()})
            for part in parts
        }
        return replace(first, **joined)

    def _is_rows_of_one(self, name: str) -> bool:
        return ONE_EXPERT.search(name) is not None and self._names.pieces_of_an_expert(name) is not None

    def _check(self, weight: str) -> None:
        stack, shapes = self._stacks[weight], self._view.shapes
        num_experts, size_out, size_in = stack.shape
        if not stack.stored:
            raise self._misfit(weight, "is missing")
        if stack.is_by_expert:
            rows = size_out // (self._names.pieces_of_an_expert(stack.stored[0]) or 1)
            patterns = {ONE_EXPERT.sub("{}", name) for name in stack.stored}
            for name in (pattern.format(number) for pattern in sorted(patterns) for number in range(num_experts)):
                if name not in shapes:
                    raise self._misfit(name, "is missing")
                self._require_shape(name, shapes[name].shape, (rows, size_in))
            found = len(stack.stored) // len(patterns), rows * len(patterns), size_in
            self._require_shape(weight, found, stack.shape)
        elif packed := [name for name in stack.stored if name in self._view.packed]:
            is_as_in_model = self._view.is_transposed == stack.is_transposed and not self._names.is_converted(packed[0])
            if not is_as_in_model:
                raise UserError(
                    f"model.path: in {self._source}, {packed[0]} is quantised in a layout that polymoe cannot read. "
                    "Use the model's bf16 weights, which model.quantize can pack."
                )
            self._require_shape(packed[0], self._view.packed[packed[0]].shape, stack.shape)
        else:
            wide = self._names.join(weight, {name: shapes[name] for name in stack.stored})
            self._require_shape(stack.stored[0], (wide.mT if stack.is_transposed else wide).shape, stack.shape)

    def _require_shape(self, name: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
        if tuple(found) != tuple(wanted):
            raise self._misfit(name, f"is of another shape, {list(found)}, than the model's {list(wanted)}")

    def _misfit(self, name: str, fault: str) -> UserError:
        return UserError(
            f"model.path: in {self._source}, {name} {fault}. Use a complete checkpoint, and a model.config that "
            "matches it."
        )


def _number(name: str) -> int:
    return int(ONE_EXPERT.findall(name)[0])
