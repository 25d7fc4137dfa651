"""Finds each token's half from task and example ids, and the halves of a tensor's rows from its shape."""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from polymoe.errors import UserError
from polymoe.evidence.sums import Array
from polymoe.kernels.devices import to_device
from polymoe.monitor.prefix import CommonPrefix, Text
from polymoe.nn.slices import Slice

# It is found in each example's text, or has a length for each task.
PrefixRule = CommonPrefix | Array


class Packing(NamedTuple):
    """Says how the tokens that have ids are computed."""

    position_ids: Tensor  # of the computed tokens
    sources: Tensor | None  # the computed token for each that has ids, if examples share any


class ExampleSplit:
    """Splits each task's examples of one step in two, and counts them and their prefixes' tokens.

    Routing counts always keep the prefix apart. Gradients do if the split `parts_prefix`.
    """

    def __init__(
        self, num_tasks: int, salt: int, rank: int = 0, prefix: PrefixRule | None = None, parts_prefix: bool = False
    ) -> None:
        self.examples_T2, self.prefix_tokens_T = np.zeros((num_tasks, 2), np.int64), np.zeros(num_tasks, np.int64)
        self._salt, self._prefix, self.parts_prefix = salt, prefix, parts_prefix
        self.first_half = rank % 2  # or ranks with one example each would fill only one half

    def label(
        self,
        task_ids: Any,
        example_ids: Any,
        is_outermost: bool = True,
        packing: Packing | None = None,
        text: Text | None = None,
    ) -> "MicrobatchLabels":
        """The rows of an inner `record` have been counted already, and have no prefix."""
        num_tasks, task = len(self.examples_T2), _integers(task_ids, "task_ids")
        if task.ndim not in (1, 2):
            raise UserError(f"task_ids: found the shape {list(task.shape)}. Give [batch] or [batch, sequence].")
        if len(unknown := task[(task < -1) | (task >= num_tasks)]):
            raise UserError(f"task_ids: found {unknown[0]}. Give 0 to {num_tasks - 1} for a task, or -1 for padding.")
        is_real = task >= 0
        row = np.nonzero(is_real)[0]
        example = row
        if example_ids is not None:
            ids = _integers(example_ids, "example_ids")
            if ids.shape not in (task.shape, task.shape[:1]):
                raise UserError(f"example_ids: found the shape {list(ids.shape)}, but task_ids has {list(task.shape)}.")
            example = ids[is_real] if ids.shape == task.shape else ids[row]

        sources = None if packing is None or packing.sources is None else packing.sources.numpy()
        if packing is not None:
            # An example that comes twice in a step counts twice, whether or not both are in one row.
            positions = packing.position_ids.numpy()
            row = ((positions if sources is None else positions[:, sources])[is_real] == 0).cumsum()

        # Equal neighbours are dropped before sorting: there are far fewer examples than tokens.
        keys, is_start = (task[is_real], example, row), np.ones(len(row), bool)
        is_start[1:] = np.logical_or.reduce([key[1:] != key[:-1] for key in keys])
        examples, of_start = np.unique(np.stack([key[is_start] for key in keys], axis=1), axis=0, return_inverse=True)
        task_X = examples[:, 0]
        if example_ids is None:
            earlier = np.arange(len(task_X)) - task_X.searchsorted(task_X) + self.examples_T2.sum(axis=1)[task_X]
            half = (earlier + self.first_half) % 2
        else:
            half = half_by_id(examples[:, 1], self._salt)
        if is_outermost:
            np.add.at(self.examples_T2, (task_X, half), 1)
        halves = np.full(task.shape, 2 * num_tasks)
        halves[is_real] = (2 * task_X + half)[of_start.ravel()][is_start.cumsum() - 1]
        is_prefix = np.zeros(task.shape, bool)
        if is_outermost and self._prefix is not None:
            is_prefix[is_real] = self._find_prefix(self._prefix, task, is_start, text)
            self.prefix_tokens_T += np.bincount(task[is_prefix], minlength=num_tasks)
        return MicrobatchLabels(halves, 2 * num_tasks, is_prefix, self.parts_prefix, sources)

    @staticmethod
    def _find_prefix(rule: PrefixRule, task: Array, is_start_N: Array, text: Text | None) -> Array:
        """N counts the tokens that are no padding."""
        is_real, (start_X,) = task >= 0, np.nonzero(is_start_N)
        task_X = task[is_real][start_X]
        if not isinstance(rule, CommonPrefix):
            if task.ndim == 1:
                raise UserError("task_ids: found [batch], but the monitor has a prefix. Give [batch, sequence].")
            length_X = rule[task_X]
        elif text is None or not len(start_X):
            length_X = np.zeros_like(start_X)
        else:
            examples = map(Text, *(np.split(values[is_real], start_X[1:]) for values in text))
            length_X = np.array(list(map(rule.length, task_X, examples)))
        return np.arange(len(is_start_N)) < (start_X + length_X)[is_start_N.cumsum() - 1]


def half_by_id(ids: Array, salt: int) -> Array:
    """Ids 2k and 2k + 1 part ways, so consecutive ids split evenly; which goes where is random, so any others split
    too. The multipliers are SplitMix64's."""
    mixed = ((ids >> 1).astype(np.uint64) + np.uint64(salt)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (ids & 1) ^ (mixed >> np.uint64(63)).astype(np.int64)


def _integers(ids: Any, name: str) -> Array:
    array = ids.detach().cpu().numpy() if isinstance(ids, Tensor) and not ids.is_floating_point() else ids
    if isinstance(array, Tensor) or ((array := np.asarray(array)).dtype.kind not in "iu" and array.size):
        raise UserError(f"{name}: found values of type {array.dtype}. Give integers.")
    return array.astype(np.int64)


class MicrobatchLabels:
    """Holds the half of each token or sample of one microbatch. The id `padding` follows all others.

    `halves` and `is_prefix` are given for each token of the data, with `num_halves` for padding. Where examples share
    tokens, `sources` says where each is computed. Routing is counted by ids of its own, in which all padding is
    `num_halves` and all prefixes are the id after it.
    """

    def __init__(
        self, halves: Array, num_halves: int, is_prefix: Array, parts_prefix: bool, sources: Array | None
    ) -> None:
        counted = np.where(is_prefix, num_halves + 1, halves)
        self._occurrences, self.shares_across_halves = None, False
        if sources is not None:
            self._occurrences = torch.from_numpy(np.stack([sources, counted[0]]))
            computed, all_prefix = np.empty((1, sources.max() + 1), halves.dtype), np.ones((1, sources.max() + 1), bool)
            computed[:, sources] = halves
            all_prefix[:, sources[~is_prefix[0]]] = False  # it may predict a target in only one of its examples
            self.shares_across_halves = bool((computed[:, sources] != halves).any())
            halves, counted, is_prefix = computed, computed, all_prefix
        self._counted, self._num_halves = torch.from_numpy(counted).flatten(), num_halves
        self.shape, self.padding = halves.shape, (padding := num_halves * (1 + parts_prefix))
        halves = np.where(halves == num_halves, padding, halves)
        rows = halves.reshape(len(halves), math.prod(halves.shape[1:]))
        least, most = rows.min(axis=1, initial=padding), np.where(rows == padding, -1, rows).max(axis=1, initial=-1)
        self.mixes_tasks = bool((most // 2 > least // 2).any())
        if parts_prefix:  # what has one entry for a whole row stays with the own tokens
            halves = halves + num_halves * is_prefix
        if halves.ndim == 2 and halves.size:
            # With shifted labels, the last pad on the left predicts the row's first token, and has its gradient.
            start = (halves != padding).argmax(axis=1, keepdims=True)
            halves = np.take_along_axis(halves, np.maximum(np.arange(halves.shape[1]), start), axis=1)
        self._of_token = torch.from_numpy(halves) if halves.ndim == 2 else None
        self._of_row = None if (most > least).any() else torch.from_numpy(least)
        self._flattened = {halves.size: torch.from_numpy(halves).flatten()}
        self._is_square = halves.ndim == 2 and halves.shape[0] == halves.shape[1] > 1
        self._on_device: dict[tuple[int, torch.device, bool], tuple[Tensor, Tensor]] = {}
        self._slices: dict[torch.Size, MicrobatchLabels] = {}

    def of_slice(self, shape: torch.Size, own: Slice) -> "MicrobatchLabels":
        """Returns the labels of a tensor rank's own tokens, as one row. If the microbatch does not have this `shape`,
        they fit no tensor."""
        if shape in self._slices:
            return self._slices[shape]
        self._slices[shape] = part = copy.copy(self)
        part._of_token, part._of_row, part._flattened, part._on_device, part._slices = None, None, {}, {}, {}
        if self.of(shape) is None or (found := self.for_experts(shape.numel(), torch.device("cpu"))) is None:
            return part
        half_M, part._counted = own.of(found[0], self.padding), own.of(found[1], self._num_halves)
        part.shape, part._of_token, part._flattened = (1, len(half_M)), half_M[None], {len(half_M): half_M}
        if self._occurrences is not None:
            is_own, sources = own.locate(self._occurrences[0], shape.numel())
            part._occurrences = torch.stack([sources, self._occurrences[1, is_own]])
        return part

    def of(self, shape: Sequence[int]) -> Tensor | None:
        """Returns the halves for the leading one or two dimensions of a tensor, if those are the microbatch's."""
        if not shape:
            return None
        if self._of_token is not None and tuple(shape[:2]) == self.shape:
            return self._of_token
        if shape[0] == self.shape[0] and self._of_row is not None:
            # With as many positions as rows, a table of positions would pass for a table of rows.
            return None if self._is_square and len(shape) > 1 and shape[1] != shape[0] else self._of_row
        source = self._flattened.get(shape[0])
        return None if source is None else source.repeat_interleave(shape[0] // max(len(source), 1))

    def of_tokens(self, num_tokens: int) -> Tensor | None:
        """Returns the halves of rows that are known to be all the tokens, in order."""
        if self._of_token is not None and num_tokens == self._of_token.numel():
            return self._of_token.flatten()
        source = self._flattened.get(num_tokens, self._of_row)
        if source is None or (num_tokens % len(source) if len(source) else num_tokens):
            return None
        return source.repeat_interleave(num_tokens // max(len(source), 1))

    def leads(self, x: Tensor) -> bool:
        """Says whether an input can be this microbatch's. A flat one has only its number of rows to go by."""
        if x.ndim > 2 and len(self.shape) == 1:
            return self.shape[0] in (len(x), x.shape[:-1].numel())
        if x.ndim > 2:
            return tuple(x.shape[:2]) == self.shape or (len(x) == self.shape[0] and self._of_row is not None)
        return x.ndim == 2 and self.of_tokens(len(x)) is not None

    def for_experts(self, num_tokens: int, device: torch.device) -> tuple[Tensor, Tensor] | None:
        """Returns `of_tokens` on the device, where all layers share one copy. A second tensor has the ids for counting,
        in which padding on the left belongs to no task either."""
        key = num_tokens, device, num_tokens in self._flattened
        if key not in self._on_device and (half_N := self.of_tokens(num_tokens)) is not None:
            counted_N = self._counted
            if num_tokens != len(counted_N):  # the experts get other rows than the tokens, so none counts as prefix
                counted_N = torch.where(half_N == self.padding, self._num_halves, half_N % self._num_halves)
            half_N, counted_N = to_device(torch.stack([half_N, counted_N]), device)
            self._on_device[key] = half_N, counted_N
        return self._on_device.get(key)

    def by_occurrence(self, half_N: Tensor, expert_LNK: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the halves and choices to count, in which a shared token comes once for each example that has it."""
        if self._occurrences is None:
            return half_N, expert_LNK
        source_M, half_M = self._occurrences = to_device(self._occurrences, expert_LNK.device)
        return half_M, expert_LNK[:, source_M]

    def restart_at_each_task(self, position_ids: Tensor) -> bool:
        assert self._of_token is not None
        task = self._of_token % self._num_halves // 2
        changes = (task.diff() != 0) & (self._of_token[:, 1:] != self.padding)
        return not (changes & (position_ids.cpu().diff() == 1)).any()

    def note(self, tensor: Tensor) -> bool:
        """Says whether a tensor has a shape of the microbatch. If so, learns the sizes that it can be flattened to."""
        shape = tensor.shape
        if (halves := self.of(shape)) is None:
            return False
        is_sequence = len(shape) > (2 if tensor.is_floating_point() else 1)
        self._is_square |= is_sequence and shape[0] == shape[1] == self.shape[0] > 1
        sizes = [math.prod(shape[:end]) for end in range(halves.ndim, len(shape))]
        if halves.ndim == 1 and len(shape) > 2:
            sizes.append(shape[0] * math.prod(shape[2:]))  # channels first
        for size in sizes:
            self._flattened.setdefault(size, halves.flatten())
        return True
