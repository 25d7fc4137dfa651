"""Writes a pruned checkpoint from the whole one's files, a tensor at a time. Kept values keep their bits and format."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from torch import Tensor
from transformers.utils import CONFIG_NAME

from polymoe.errors import UserError
from polymoe.models.formats.config_files import disclaim_prediction_layers, write_json
from polymoe.models.formats.quantization import WideView
from polymoe.models.formats.stored_experts import ONE_EXPERT
from polymoe.models.formats.stored_names import StoredNames
from polymoe.models.formats.weight_files import WEIGHTS_SETTING, StoredTensors, write_weights
from polymoe.models.pruning.shapes import Prunable
from polymoe.models.pruning.trial import Selection, differing_axes

_PREDICTION = re.compile(r"(^|[._])(mtp|nextn)[._]")
_LAYER = re.compile(r".*?layers\.(?=\d)")


class _Cut(NamedTuple):
    """It says what becomes of one axis of a weight."""

    axis: int
    size: int  # before, in values
    new_size: int
    kept: Tensor | None  # [new_size], or [E, new_size] for a stack. None pads the axis with zeros.

    def apply(self, part: Tensor) -> Tensor:
        """One entry of a packed weight's codes or scales stands for several values, or for a whole row."""
        if (entries := part.shape[self.axis]) == 1 < self.size:
            return part
        step = self.size // entries
        shape = [self.new_size // step if axis == self.axis else size for axis, size in enumerate(part.shape)]
        if part.is_meta:
            return part.new_empty(shape)
        if self.kept is None:
            padded = part.new_zeros(shape)
            padded.narrow(self.axis, 0, entries).copy_(part)
            return padded
        if (kept := self.kept[..., ::step] // step).ndim == 1:
            return part.index_select(self.axis, kept)
        return torch.stack([own.index_select(self.axis - 1, rows) for own, rows in zip(part, kept, strict=True)])


class _Part(NamedTuple):
    stored: str
    cuts: list[_Cut]
    values: Tensor | None = None  # in place of the stored ones


class PrunedCheckpoint:
    """Making this checks the files' names and shapes, and reads no weights."""

    def __init__(self, source: str, prunable: Prunable) -> None:
        self._stored, self._prunable = StoredTensors(source), prunable
        self._view = WideView(self._stored, prunable.scheme)
        self._weights = StoredNames(prunable.skeleton, self._view.shapes).weights
        # Multi-token prediction has experts too, which transformers never runs, so they cannot be scored.
        stems = tuple({match[0] for name in self._weights if (match := _LAYER.match(name))})
        others = [name for name in self._view.shapes if name not in self._weights]
        self.left_out = {n for n in others if _PREDICTION.search(n) or (n.startswith(stems) and self._is_beyond(n))}
        routers = tuple(f"{block.router.name}." for block in prunable.blocks if block.router)
        for name in self._view.packed:
            if name in self._weights and self._weights[name][0].startswith(routers):
                raise UserError(
                    f"model.path: in {source}, the router {name} is quantised, so its rows cannot be taken apart. "
                    "Prune the model's bf16 weights."
                )

    @property
    def size(self) -> int:
        return sum(like.nbytes for like in self._stored.shapes.values())

    def write(self, folder: Path, selections: Sequence[Selection]) -> int:
        """Writes the weights and config.json, and returns the weights' bytes."""
        parts = self._plan(selections)

        def cut(name: str, tensor: Tensor) -> Tensor:
            dtype = tensor.dtype
            tensor = tensor.view(torch.uint8) if dtype.itemsize == 1 else tensor  # few operators take 8-bit floats
            for step in parts[name].cuts:
                tensor = step.apply(tensor)
            return tensor.view(dtype)

        def values(name: str) -> Tensor:
            stored, _, given = parts[name]
            return cut(name, read(stored)) if given is None else given

        shapes = {name: cut(name, self._stored.shapes[parts[name].stored]) for name in sorted(parts)}
        files = split_torch_state_dict_into_shards(shapes).filename_to_tensors
        with self._stored.reader() as read:
            write_weights(folder, {file: {n: shapes[n] for n in names} for file, names in files.items()}, values)
        config = self._prunable.config(selections[0].shape)
        config.pop(WEIGHTS_SETTING, None)
        disclaim_prediction_layers(config)
        write_json(folder / CONFIG_NAME, config)
        return sum(like.nbytes for like in shapes.values())

    def _is_beyond(self, name: str) -> bool:
        number = re.search(r"layers\.(\d+)", name)
        return (
            number is not None and int(number[1]) >= self._prunable.skeleton.config.get_text_config().num_hidden_layers
        )

    def _plan(self, selections: Sequence[Selection]) -> dict[str, _Part]:
        """Returns each new tensor by its name. Where it is cut follows from its shape in the smaller class."""
        layers = {f"{b.layer.name}.": s for b, s in zip(self._prunable.blocks, selections, strict=True) if b.layer}
        sources: dict[str, tuple[str, Selection | None]] = {}
        for name in self._view.shapes.keys() - self.left_out:
            weight = self._weights.get(name, ("",))[0]
            selection = next((own for layer, own in layers.items() if weight.startswith(layer)), None)
            if selection is None or not (number := ONE_EXPERT.search(name)):
                sources[name] = name, selection
            elif (old := int(number[0])) in (kept := selection.experts_E.tolist()):
                place = kept.index(old)
                sources[ONE_EXPERT.sub(str(place), name)] = name, selection._replace(units_EI=selection.units_EI[place])

        smaller = self._prunable.skeleton_of(selections[0].shape)
        names, state, parts = StoredNames(smaller, sources), smaller.state_dict(), {}
        for new in sorted(sources, key=lambda name: names.weights.get(name, ())):
            name, selection = sources[new]
            old_shape = self._view.shapes[name].shape
            shape = names.tensor(new, state).shape if new in names.weights else old_shape
            cuts = [
                self._cut(name, selection, axis, old_shape[axis], shape[axis])
                for axis in differing_axes(old_shape, shape)
            ]
            if name not in self._view.packed:
                parts[new] = _Part(name, cuts)
                continue
            if self._view.is_transposed:  # its parts have the last two axes the other way round
                cuts = [cut._replace(axis=3 - cut.axis) if cut.axis else cut for cut in cuts]
            for kind, stored in self._view.packed[name].parts.items():
                renamed = ONE_EXPERT.sub(number[0], stored) if (number := ONE_EXPERT.search(new)) else stored
                parts[renamed] = _Part(stored, [], torch.tensor(shape)) if kind == "shape" else _Part(stored, cuts)
        return parts

    def _cut(self, name: str, selection: Selection | None, axis: int, size: int, new_size: int) -> _Cut:
        prunable, weight = self._prunable, self._weights[name][0]
        if prunable.is_shared(weight):
            return _Cut(axis, size, new_size, None)
        assert selection is not None
        is_routed = any(weight.startswith(f"{block.experts.name}.") for block in prunable.blocks)
        if not is_routed or (axis == 0 and not ONE_EXPERT.search(name)):
            return _Cut(axis, size, new_size, selection.experts_E)
        units = selection.units_EI
        return _Cut(axis, size, new_size, units if size == prunable.whole.width else prunable.rows(units))
