"""A microbatch's tensors, and how examples become them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F

from polymoe.data.mixture import Sample
from polymoe.data.prefixes import Tree
from polymoe.kernels.devices import to_device
from polymoe.nn.attention import Documents
from polymoe.nn.slices import Slice

IGNORE = -100


@dataclass(frozen=True, eq=False)
class Batch:
    """Tensors are int64 [rows, width]. Positions restart with each document, and with the trailing padding.

    The ids and positions are what the model computes. Labels, tasks and examples are given for each token of the data.
    These are the same tokens, unless examples share a prefix: then `sources` says where each is computed.
    """

    input_ids: torch.Tensor
    position_ids: torch.Tensor
    # Already shifted: the token that each position must predict, or IGNORE.
    labels: torch.Tensor
    # Both -1 on padding.
    task_ids: torch.Tensor
    example_ids: torch.Tensor
    num_tokens: int
    num_targets: int
    sources: torch.Tensor | None = None  # [the data's tokens]
    # A task for each computed token: of one of the examples that share it.
    source_task_ids: torch.Tensor | None = None
    # `to` reads them from the positions, while those are still on the host.
    documents: Documents | None = None
    num_shared: int = 0  # of the data's tokens, those that need no computing of their own

    @property
    def num_computed(self) -> int:
        """Padding is not counted."""
        return self.num_tokens - self.num_shared

    @property
    def computed_task_ids(self) -> torch.Tensor:
        return self.task_ids if self.source_task_ids is None else self.source_task_ids

    @classmethod
    def filler(cls) -> Self:
        """This batch is only padding, for a rank that has run out but must take part in the others' passes."""
        input_ids, labels, task_ids = (torch.full((1, 2), padding) for padding in (0, IGNORE, -1))
        return cls(input_ids, torch.arange(2)[None], labels, task_ids, task_ids, num_tokens=0, num_targets=0)

    def padded(self, width: int) -> Self:
        """Adds columns until it computes so many. With `sources`, each is also a token of the data, of no task."""
        rows, before = self.input_ids.shape
        if width <= before:
            return self
        # The highest position must stay, since a rotary scaling may go by it, and learned positions have a limit.
        positions = torch.arange(width - before) % (self.position_ids.max() + 1)
        fills = {"input_ids": 0, "labels": IGNORE, "task_ids": -1, "example_ids": -1, "source_task_ids": -1}
        tensors: dict[str, Any] = {
            name: F.pad(value, (0, width - before), value=fill)
            for name, fill in fills.items()
            if (value := getattr(self, name)) is not None
        }
        tensors["position_ids"] = torch.cat([self.position_ids, positions.expand(rows, -1)], dim=1)
        if self.sources is not None:
            tensors["sources"] = torch.cat([self.sources, torch.arange(before, width)])
        return replace(self, documents=None, **tensors)

    def scored_in(self, own: Slice) -> Self:
        """A tensor rank computes the whole batch with the others, but gets the results of its `own` tokens. This keeps
        only the data's tokens that are computed there, with `sources` that count from the first of those."""
        if own.parts == 1:
            return self
        total = self.input_ids.numel()
        is_own, sources = own.locate(torch.arange(total) if self.sources is None else self.sources, total)
        labels, task_ids, example_ids = (
            t.flatten()[None, is_own] for t in (self.labels, self.task_ids, self.example_ids)
        )
        return replace(
            self,
            labels=labels,
            task_ids=task_ids,
            example_ids=example_ids,
            num_targets=int((labels != IGNORE).sum()),
            sources=sources,
            source_task_ids=self.computed_task_ids,
        )

    def to(self, device: torch.device | str) -> Self:
        """The host goes on while a GPU copies."""
        target = torch.device(device)
        tensors = {name: to_device(value, target) for name, value in vars(self).items() if torch.is_tensor(value)}
        documents = self.documents or Documents(self.position_ids)
        return replace(self, documents=documents, **tensors)  # type: ignore[arg-type]


def collate(rows: Sequence[Sequence[Sample]]) -> Batch:
    lengths = [sum(len(sample.example) for sample in row) for row in rows]
    shape = len(rows), max(lengths)
    input_ids, position_ids, labels, task_ids, example_ids = (
        np.full(shape, padding, np.int64) for padding in (0, 0, IGNORE, -1, -1)
    )
    for index, row in enumerate(rows):
        end = 0
        for sample in row:
            example = sample.example
            start, end = end, end + len(example)
            input_ids[index, start:end] = example.tokens
            position_ids[index, start:end] = np.arange(len(example))
            labels[index, start : end - 1] = np.where(example.is_target[1:], example.labels[1:], IGNORE)
            task_ids[index, start:end] = sample.task
            example_ids[index, start:end] = sample.example_id
        position_ids[index, end:] = np.arange(shape[1] - end)
    return Batch(
        input_ids=torch.from_numpy(input_ids),
        position_ids=torch.from_numpy(position_ids),
        labels=torch.from_numpy(labels),
        task_ids=torch.from_numpy(task_ids),
        example_ids=torch.from_numpy(example_ids),
        num_tokens=sum(lengths),
        num_targets=int((labels != IGNORE).sum()),
    )


def collate_tree(tree: Tree) -> Batch:
    """Makes one row, in which each example adds only the tokens that it does not share."""
    batch = collate([[branch.sample for branch in tree]])
    if not any(branch.shared for branch in tree):
        return batch
    paths, end = [np.empty(0, np.int64)], 0
    for branch in tree:
        start, end = end, end + branch.own
        paths.append(np.concatenate([paths[-1][: branch.shared], np.arange(start, end)]))
    sources = np.concatenate(paths)
    first = torch.from_numpy(np.unique(sources, return_index=True)[1])
    return replace(
        batch,
        input_ids=batch.input_ids[:, first],
        position_ids=batch.position_ids[:, first],
        sources=torch.from_numpy(sources),
        source_task_ids=batch.task_ids[:, first],
        num_shared=len(sources) - len(first),
    )
