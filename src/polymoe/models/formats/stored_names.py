"""How the tensors in a checkpoint's files make up a model's weights. All use of transformers' conversions is here.

In memory a layer's experts are one tensor, and a checkpoint may hold them one by one and under older names.
`save_pretrained` undoes a conversion for all tensors or none, and only in a model that it loaded itself. So this
follows each stored name forwards, as loading does.
"""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from transformers.conversion_mapping import _MODEL_TO_CONVERSION_PATTERN, get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from polymoe.models.streaming import materialize


class _Conversion(NamedTuple):
    converter: Any
    pattern: str  # the one of its sources that the stored tensor matches
    # The model's weights, and the stored tensor, as the converter names them.
    inputs: tuple[str, ...]
    output: str


class StoredNames:
    """`weights` has the model's weights that each stored tensor is a part of. It omits tensors that the model lacks."""

    def __init__(self, model: Any, names: Iterable[str]) -> None:
        self.weights: dict[str, tuple[str, ...]] = {}
        self._model, self._conversions = model, dict[str, _Conversion]()
        self._last: tuple[object, dict[str, Tensor]] = None, {}
        state, prefix, conversions = model.state_dict(), model.base_model_prefix, get_model_conversion_mapping(model)
        renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        for name in names:
            weight, pattern = rename_source_key(name, renamings, converters, prefix, state)
            if weight not in state:
                if name in state:
                    self.weights[name] = (name,)
            elif pattern is None:
                self.weights[name] = (weight,)
            else:
                converter, renamed = by_pattern[pattern], rename_source_key(name, renamings, [])[0]
                targets = converter.target_patterns
                self.weights[name], inputs = (
                    tuple(first.replace(targets[0], target) for target in targets)
                    for first in (weight, rename_source_key(renamed, [], converters)[0])
                )
                self._conversions[name] = _Conversion(converter, pattern, inputs, renamed)

    def tensor(self, name: str, state: Mapping[str, Tensor]) -> Tensor:
        """Only the last conversion is kept, so ask for the parts of one weight in a row."""
        weights = self.weights[name]
        if name not in self._conversions:
            return materialize(state[weights[0]])
        converter, _, inputs, output = self._conversions[name]
        if (wanted := (weights, state[weights[0]].is_meta)) != self._last[0]:
            self._last = None, {}  # freed first
            parts = {key: materialize(state[weight]) for key, weight in zip(inputs, weights, strict=True)}
            self._last = wanted, _revert(self._model, parts, [converter])
        return self._last[1][output]

    def join(self, weight: str, tensors: Mapping[str, Tensor]) -> Tensor:
        """Makes a weight of its stored tensors, as loading does."""
        if not self.is_converted(first := next(iter(tensors))):
            return tensors[first]
        converter = copy.deepcopy(self._conversions[first].converter)
        for name in sorted(tensors, key=dot_natural_key):
            converter.add_tensor(weight, name, self._conversions[name].pattern, tensors[name])
        joined = converter.convert(self.weights[first][0], model=self._model, config=self._model.config)[weight]
        return joined[0] if isinstance(joined, list) else joined

    def is_converted(self, name: str) -> bool:
        return name in self._conversions

    def pieces_of_an_expert(self, name: str) -> int | None:
        """Returns how many tensors like this one make up an expert's matrix, if `join` only stacks their rows."""
        if not self.is_converted(name):
            return None
        converter = self._conversions[name].converter
        steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
        is_by_rows = steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])
        return len(converter.source_patterns) if is_by_rows else None


def usual_tensors(model: Any, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns `state` as transformers stores it for a new model of this class."""
    return _revert(model, state, None)


def _revert(model: Any, state: Mapping[str, Tensor], converters: list[Any] | None) -> dict[str, Tensor]:
    model = copy.copy(model)
    model._weight_conversions = converters
    return revert_weight_conversion(model, dict(state))


def expert_naming(model_type: str | None) -> str | None:
    """Returns the family after which checkpoints of this type name their experts."""
    return _MODEL_TO_CONVERSION_PATTERN.get(str(model_type), model_type)
