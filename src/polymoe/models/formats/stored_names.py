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
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key, revert_weight_conversion


class Source(NamedTuple):
    """What a stored tensor is a part of."""

    weights: tuple[str, ...]
    converter: Any = None
    # The same weights, and this tensor, as the converter names them.
    inputs: tuple[str, ...] = ()
    output: str = ""


class StoredNames:
    def __init__(self, model: Any, names: Iterable[str]) -> None:
        self._model, self.sources = copy.copy(model), dict[str, Source]()
        self._last: tuple[object, dict[str, Tensor]] = None, {}
        state, prefix, conversions = model.state_dict(), model.base_model_prefix, get_model_conversion_mapping(model)
        renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        for name in names:
            weight, pattern = rename_source_key(name, renamings, converters, prefix, state)
            if weight not in state:
                if name in state:
                    self.sources[name] = Source((name,))
            elif pattern is None:
                self.sources[name] = Source((weight,))
            else:
                converter, renamed = by_pattern[pattern], rename_source_key(name, renamings, [])[0]
                targets = converter.target_patterns
                weights, inputs = (
                    tuple(first.replace(targets[0], target) for target in targets)
                    for first in (weight, rename_source_key(renamed, [], converters)[0])
                )
                self.sources[name] = Source(weights, converter, inputs, renamed)

    def tensor(self, name: str, state: Mapping[str, Tensor]) -> Tensor:
        """Only the last conversion is kept, so ask for the parts of one weight in a row."""
        weights, converter, inputs, output = self.sources[name]
        if converter is None:
            return state[weights[0]]
        if (wanted := (weights, state[weights[0]].is_meta)) != self._last[0]:
            self._model._weight_conversions = [converter]
            parts = {key: state[weight] for key, weight in zip(inputs, weights, strict=True)}
            self._last = wanted, revert_weight_conversion(self._model, parts)
        return self._last[1][output]


def usual_tensors(model: Any, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`state` as transformers stores it for a new model of this class."""
    model = copy.copy(model)
    model._weight_conversions = None
    return revert_weight_conversion(model, dict(state))


def expert_naming(model_type: str | None) -> str | None:
    """The family after which checkpoints of this type name their experts."""
    return _MODEL_TO_CONVERSION_PATTERN.get(str(model_type), model_type)
