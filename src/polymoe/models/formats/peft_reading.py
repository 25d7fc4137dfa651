"""Reads the tensors of a PEFT adapter as changes to the weights of its base. Each is either used or refused.

All is checked against a skeleton of the base, so that a misfit shows before weights load.
"""

import re
from collections import defaultdict
from functools import cached_property
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME, ADAPTER_WEIGHTS_NAME

from polymoe.config import LoraConfig
from polymoe.errors import UserError
from polymoe.models.formats.peft_settings import DELTA, PREFIX, AdapterSettings, find_file, misfit, unsupported
from polymoe.models.formats.stored_names import StoredNames
from polymoe.models.formats.weight_files import StoredTensors
from polymoe.models.internals import blamed_on
from polymoe.models.lora import adaptable_weights, adapted_weights, add_token_rows, layers_with_rows, set_trained_rows
from polymoe.nn.block import expert_stacks
from polymoe.nn.local_experts import local_experts
from polymoe.nn.lora import LoraAdapter

_FACTOR = re.compile(r"(.+)\.lora_(A\.weight|embedding_A)")
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter)(?=\.|$)")
_ONE_EXPERT = re.compile(r"\.(\d+)\.(\w+)$")
# How the classes around a text model lead to it.
_DECODER = re.compile(r"^(model\.)?(language_model\.)?(model\.)?")
_GATES = ("gate_proj", "w1")
# A saved embedding with more changed rows than this was trained whole, or is another model's.
_MOST_ROWS = 1024


class _Part(NamedTuple):
    """One pair of the file's factors, and the place in a weight that it changes."""

    a: Tensor  # [..., rank, in]
    b: Tensor  # [..., out, rank]
    scale: float
    expert: int | None = None
    outputs: slice = slice(None)
    first: int = 0  # of the ranks that it takes

    def equals(self, other: "_Part") -> bool:
        return self.scale == other.scale and torch.equal(self.a, other.a) and torch.equal(self.b, other.b)

    def write(self, adapter: LoraAdapter, held: range | None) -> None:
        """`held` has the experts of this rank, if they are split. Other ranks of the adapter keep their random A."""
        (own_a, own_b, scale), a, b = adapter.factors, self.a, self.b
        if self.expert is not None:
            if held is not None and self.expert not in held:
                return
            own_a, own_b = (factor[self.expert - (held.start if held else 0)] for factor in (own_a, own_b))
        elif held is not None:
            a, b = a[held.start : held.stop], b[held.start : held.stop]
        ranks = slice(self.first, self.first + a.shape[-2])
        own_a[..., ranks, :] = a
        own_b = own_b[..., self.outputs, ranks][..., : b.shape[-2], :]  # vocabularies may differ in their padding
        own_b.copy_(b[..., : own_b.shape[-2], :].float() * (self.scale / scale))


class AdapterTensors:
    """`lora` has the least settings that hold them. `new_tokens` are those beyond the base's vocabulary."""

    def __init__(self, source: str, settings: AdapterSettings, base: str, skeleton: Any, tokenizer_size: int) -> None:
        self._source, self._settings, self._base, self._skeleton = source, settings, base, skeleton
        self._weights = dict(skeleton.named_parameters(remove_duplicate=False))
        self._stacks = expert_stacks(skeleton)
        of_tokens = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
        self._embedding, self._head = (f"{_name_of(skeleton, layer)}.weight" for layer in of_tokens)
        self._base_size, self._tokenizer_size = len(self._weights[self._embedding]), tokenizer_size
        # Both go by the weights' names. An embedding's update is [tokens, hidden], and a row replaces its token's.
        self._updates: dict[str, list[_Part]] = {}
        self._rows: dict[str, dict[int, Tensor]] = defaultdict(dict)

        tensors = self._read()
        self._pairs = _take_pairs(tensors)
        keys = [*(f"{name}.weight" for name in self._pairs), *tensors]
        # An adapter has the names of the class and the transformers that it was made on, as a checkpoint does.
        self._names = StoredNames(skeleton, {name for key in keys for name in self._spellings(key)})
        for name, (a, b) in self._pairs.items():
            self._add_pair(name, a, b)
        # The trained rows come last, since they replace those of a saved layer.
        for key in sorted(tensors, key=lambda key: key.endswith(DELTA)):
            (self._add_rows if key.endswith(DELTA) else self._add_saved)(key, tensors[key])
        if self._weights[self._embedding] is self._weights[self._head]:
            self._fit_to_tied_head()
        self.lora = self._least_settings()
        self._tokens = {token for rows in self._rows.values() for token in rows}
        self.new_tokens = sorted(token for token in self._tokens if token >= self._base_size)

    @torch.no_grad()
    def fill(self, model: Any) -> None:
        """`model` is the base with new adapters, of `lora` or of wider settings, and with the new tokens."""
        weights, adapters = dict(model.named_parameters(remove_duplicate=False)), adapted_weights(model)
        for name, parts in self._updates.items():
            local = local_experts(model.get_submodule(name.rpartition(".")[0]))
            for part in parts:
                part.write(adapters[weights[name]], local and range(local.total)[local.held])
        if self._tokens:
            add_token_rows(model, self._tokens)
        for name, layer in layers_with_rows(model).items():
            if rows := self._rows[f"{name}.weight"]:
                set_trained_rows(layer, list(rows), torch.stack([row.float() for row in rows.values()]))

    def _least_settings(self) -> LoraConfig:
        adaptable, settings = adaptable_weights(self._skeleton), self._settings
        for name in sorted(self._updates.keys() - adaptable.keys()):
            if any(part.b.any() for part in self._updates.pop(name)):
                raise unsupported(self._source, f"adapts {name}")
        if not any(self._updates.values()):
            raise UserError(
                f"model.path: the adapter {self._source} has no LoRA factors. Save it again, gathered whole."
            )
        reached = {adaptable[name] for name, parts in self._updates.items() if parts}
        targets = [target for target in dict(adaptable.values()) if target in dict(reached)]
        layers = {layer for _, layer in reached if layer is not None}
        is_everywhere = layers >= {layer for target, layer in adaptable.values() if target in targets} - {None}
        rank = max(part.first + part.a.shape[-2] for parts in self._updates.values() for part in parts)
        values = {"rank": rank, "alpha": settings.scale() * rank, "dropout": settings.lora_dropout, "targets": targets}
        return LoraConfig.model_validate(values | {"layers": None if is_everywhere else sorted(layers)})

    def _fit_to_tied_head(self) -> None:
        """A base whose files have another head is untied as it loads, but PEFT ties by what its config says."""
        layers = self._embedding, self._head
        has_rows = any(self._rows[name] for name in layers)
        if not has_rows and self._updates.keys().isdisjoint(layers):
            return
        if torch.equal(*map(self._in_base, layers)):
            self._require_tied()
        elif has_rows or self._settings.ensure_weight_tying:
            raise unsupported(self._source, f"ties the embedding to the head, although they differ in {self._base}")

    def _require_tied(self) -> None:
        """In polymoe, a head that is tied to the embedding stays so."""
        first, second = (self._updates.get(name, []) for name in (self._embedding, self._head))
        is_tied = len(first) == len(second) and all(map(_Part.equals, first, second))
        if self._settings.ensure_weight_tying:  # PEFT then gives the head the embedding's factors
            is_tied = is_tied or not second
        if not is_tied and any(part.a.any() and part.b.any() for part in first + second):
            raise unsupported(self._source, "has other factors for the embedding than for the head that is tied to it")
        if not is_tied:
            self._updates |= {self._embedding: [], self._head: []}
        rows, of_head = self._rows[self._embedding], self._rows[self._head]
        is_copied = self._settings.modules_to_save and not self._settings.ensure_weight_tying
        if (of_head or is_copied) and not (
            rows.keys() == of_head.keys() and all(torch.equal(rows[token], of_head[token]) for token in rows)
        ):
            raise unsupported(self._source, "has other rows for the embedding than for the head that is tied to it")

    def _read(self) -> dict[str, Tensor]:
        if (file := find_file(self._source, ADAPTER_SAFE_WEIGHTS_NAME)) is None:
            is_pickled = find_file(self._source, ADAPTER_WEIGHTS_NAME) is not None
            raise UserError(
                f"model.path: the adapter {self._source} has no {ADAPTER_SAFE_WEIGHTS_NAME}. "
                + (f"{ADAPTER_WEIGHTS_NAME} is a pickle: save it again with PEFT." if is_pickled else "Restore it.")
            )
        self.file, fix = file, "It may be cut short or damaged, so download or restore it."
        with blamed_on(f"model.path: cannot read {file}", fix), safe_open(file, "pt") as opened:
            return {key.removeprefix(PREFIX): opened.get_tensor(key) for key in opened.offset_keys()}

    def _spellings(self, key: str) -> list[str]:
        key, decoder = _WRAPPERS.sub("", key.replace(DELTA, ".weight")), self._embedding.rsplit(".", 2)[0]
        names = [key, _DECODER.sub(f"{decoder}.", key), key.removeprefix("language_model.")]
        return names + [name.removesuffix("weight") + "down_proj" for name in names if name.endswith("experts.weight")]

    def _weight(self, key: str) -> str | None:
        """Finds the weight that a tensor of this name would be, or be a part of. For experts it is `down_proj`."""
        found = (self._names.weights.get(name, ()) for name in self._spellings(key))
        return next((weights[0] for weights in found if len(weights) == 1 and weights[0] in self._weights), None)

    def _add_pair(self, name: str, a: Tensor, b: Tensor) -> None:
        if (weight := self._weight(f"{name}.weight")) is None:
            if not b.any():  # it changes nothing, as in a vision tower after training on text
                return
            raise self._misfit(f"it adapts {name}, which that model lacks")
        if weight not in self._stacks:
            self._add_matrix(name, weight, a, b)
        elif _WRAPPERS.sub("", name).endswith(".experts"):
            self._add_of_experts(name, weight.rpartition(".")[0], a, b)
        elif match := _ONE_EXPERT.search(name):
            self._add_expert(name, weight, int(match[1]), match[2], a, b)
        else:  # in transformers 4, Granite had a module for each stack
            self._add_stack(f"{name}.weight", weight, a, b, self._settings.flips_own_module)

    def _add_matrix(self, name: str, weight: str, a: Tensor, b: Tensor) -> None:
        is_parameter = any(_targets(target, f"{name}.weight") for target in self._settings.target_parameters or ())
        key, shape = f"{name}.weight" if is_parameter else name, self._weights[weight].shape
        if weight == self._embedding:  # to PEFT, tokens are the inputs
            a, b = b.t(), a.t()
        # A vocabulary may have been resized, or padded otherwise.
        if weight in (self._embedding, self._head) and len(b) >= min(self._base_size, self._tokenizer_size):
            shape = torch.Size([len(b), shape[1]])
        self._require_shapes(name, a, b, self._settings.rank(key), shape)
        if weight in self._updates:
            raise unsupported(self._source, f"adapts {weight} twice")
        self._updates[weight] = [_Part(a, b, self._settings.scale(key))]

    def _add_expert(self, name: str, weight: str, expert: int, projection: str, a: Tensor, b: Tensor) -> None:
        """transformers 4 had a module for each projection. A gate and an up share ranks only if they share their A."""
        shape = self._stacks[weight][1].matrix.shape
        pieces = max(self._names.pieces_of_an_expert(one) or 0 for one in self._spellings(f"{name}.weight"))
        if not pieces or expert >= shape[0]:
            raise self._misfit(f"it adapts {name}, which that model lacks")
        size = shape[1] // pieces
        self._require_shapes(name, a, b, self._settings.rank(name), torch.Size([size, shape[2]]))
        parts, start = self._updates.setdefault(weight, []), 0 if projection in _GATES else shape[1] - size
        other = next((part.a for part in parts if part.expert == expert), None)
        first = 0 if other is None or torch.equal(other, a) else len(other)
        parts.append(_Part(a, b, self._settings.scale(name), expert, slice(start, start + size), first))

    def _add_of_experts(self, name: str, place: str, a: Tensor, b: Tensor) -> None:
        """PEFT wraps the experts once for each targeted parameter, the last one outermost."""
        experts, theirs = self._skeleton.get_submodule(place), _WRAPPERS.sub("", name)
        # polymoe's exports name the block as checkpoints do in their tensors, and as the model does in their targets.
        places = theirs, place, re.sub(r"\w+(?=\.experts$)", place.split(".")[-2], theirs)
        targeted = [
            key
            for key, _ in experts.named_parameters(recurse=False)
            if any(
                _targets(target, f"{one}.{key}") for one in places for target in self._settings.target_parameters or ()
            )
        ]
        if (depth := name.count(".base_layer")) >= len(targeted):
            raise self._misfit(f"it has factors for {name}, but its target_parameters name no such weight there")
        attribute = targeted[-1 - depth]
        if (weight := f"{place}.{attribute}") not in self._stacks:
            raise unsupported(self._source, f"adapts {weight}")
        self._add_stack(f"{theirs}.{attribute}", weight, a, b, self._is_flipped(theirs, place, targeted))

    def _add_stack(self, key: str, weight: str, a: Tensor, b: Tensor, is_flipped: bool) -> None:
        shape = self._stacks[weight][1].matrix.shape
        count, rank, matrix = shape[0], self._settings.rank(key), shape[1:]
        self._require_shapes(key, a, b, count * rank, torch.Size(matrix[::-1]) if is_flipped else matrix)
        a, b = a.unflatten(0, (count, rank)), b.unflatten(1, (rank, count)).permute(2, 0, 1)
        a, b = (b.mT, a.mT) if is_flipped else (a, b)
        self._updates[weight] = [_Part(a, b, self._settings.scale(key))]

    def _is_flipped(self, theirs: str, place: str, targeted: list[str]) -> bool:
        """Some versions of PEFT trained the transpose. The shapes tell, unless the matrices are square."""
        for depth, attribute in enumerate(reversed(targeted)):
            pair, stack = self._pairs.get(theirs + ".base_layer" * depth), self._stacks.get(f"{place}.{attribute}")
            if pair and stack and (shape := stack[1].matrix.shape)[1] != shape[2]:
                return pair[0].shape[-1:] == shape[1:2]
        return self._settings.flips(self._skeleton.get_submodule(place).is_transposed)

    def _add_rows(self, key: str, rows: Tensor) -> None:
        weight, layer, tokens = self._weight(key), key.removesuffix(DELTA), self._settings.trainable_token_indices
        if isinstance(tokens, dict):
            tokens = next((own for name, own in tokens.items() if layer.endswith(name)), None)
        if weight not in (self._embedding, self._head) or not tokens:
            raise self._misfit(f"it has rows of {layer}, for which that model or its config has no tokens")
        size, width = max(self._base_size, self._tokenizer_size), self._weights[weight].shape[1]
        if rows.shape != (len(tokens), width):
            raise self._misfit(f"it has {list(rows.shape)} rows of {layer}, and that needs {[len(tokens), width]}")
        if unknown := [token for token in tokens if not 0 <= token < size]:
            raise self._unknown_token(unknown[0])
        self._rows[weight] |= dict(zip(tokens, rows, strict=True))

    def _add_saved(self, key: str, saved: Tensor) -> None:
        """PEFT saves some layers whole, also if they did not train. Only some tokens' rows may differ."""
        if (weight := self._weight(key)) is None:
            raise unsupported(self._source, f"has the tensor {key}")
        original = self._in_base(weight)
        if saved.shape[1:] != original.shape[1:]:
            raise self._misfit(f"its {key} is {list(saved.shape)}, not {list(original.shape)}")
        if weight in (self._embedding, self._head):
            if len(saved) > self._base_size >= self._tokenizer_size:
                raise self._unknown_token(self._base_size)
            known = min(len(saved), self._base_size)
            changed = (saved[:known] != original[:known].to(saved.dtype)).any(1).nonzero().flatten().tolist()
            if len(changed) <= min(_MOST_ROWS, known // 2):
                added = range(self._base_size, min(len(saved), self._tokenizer_size))
                self._rows[weight] |= {token: saved[token].clone() for token in (*changed, *added)}
                return
        if not torch.equal(saved, original.to(saved.dtype)):
            raise unsupported(self._source, f"has all of {weight}, with other values than {self._base} has")

    @cached_property
    def _base_files(self) -> tuple[StoredTensors, StoredNames]:
        stored = StoredTensors(self._base)
        return stored, StoredNames(self._skeleton, stored.shapes)

    def _in_base(self, weight: str) -> Tensor:
        """Maps it from the base's files, which may have a tied weight under the other's name."""
        stored, names = self._base_files
        same = {
            own: name for name, (own, *_) in names.weights.items() if self._weights.get(own) is self._weights[weight]
        }
        name = same.get(weight) or next(iter(same.values()), None)
        if name is None or names.is_converted(name):
            raise unsupported(self._source, f"has all of {weight}")
        return dict(stored.read([name], mapped=True))[name]

    def _require_shapes(self, name: str, a: Tensor, b: Tensor, rank: int, shape: torch.Size) -> None:
        if len(shape) != 2:
            raise unsupported(self._source, f"adapts {name}")
        found, needed = [list(a.shape), list(b.shape)], [[rank, shape[1]], [shape[0], rank]]
        if found != needed:
            raise self._misfit(f"the factors of {name} are {found[0]} and {found[1]}, not {needed[0]} and {needed[1]}")

    def _misfit(self, reason: str) -> UserError:
        return misfit(self._source, self._base, reason)

    def _unknown_token(self, token: int) -> UserError:
        return UserError(
            f"model.path: the adapter {self._source} has a row for the token {token}, which the tokenizer lacks. Set "
            "model.tokenizer to the one that it was trained with."
        )


def _take_pairs(tensors: dict[str, Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
    """Removes each module's A and B from `tensors`."""
    matches = filter(None, map(_FACTOR.fullmatch, sorted(tensors)))
    keys = {match[1]: (match[0], f"{match[1]}.lora_{match[2].replace('A', 'B')}") for match in matches}
    return {name: (tensors.pop(a), tensors.pop(b)) for name, (a, b) in keys.items() if b in tensors}


def _targets(target: str, name: str) -> bool:
    return f".{name}".endswith(f".{target}")


def _name_of(model: Any, module: Any) -> str:
    return next(name for name, part in model.named_modules() if part is module)
