"""Runs attention or a dense block on all of a microbatch's tokens, with a rank's slice of its weights.

The family's own code runs, on [B, S, H]. The tokens are gathered before it, and its last linear layer reduce-scatters
them again. Chunks run that layer, and those that read the block's input, once for each rank's tokens.
"""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from polymoe.errors import UserError
from polymoe.nn.replacing import replaced
from polymoe.nn.slices import Slice, keep_slices
from polymoe.parallel.exchange.all_to_all import for_sending
from polymoe.parallel.exchange.overlap import Overlap
from polymoe.parallel.tensor.collectives import Collectives
from polymoe.parallel.tensor.plan import BlockPlan
from polymoe.parallel.tensor.sequence import SplitSequence
from polymoe.ranks.collectives import Ranks


class SplitBlock:
    """Takes the place of the module's `forward`. Hooks on the module see this rank's own tokens."""

    def __init__(self, plan: BlockPlan, sequence: SplitSequence, ranks: Ranks, overlap: Overlap) -> None:
        self._name, self._sequence, self._ranks, self._overlap = plan.name, sequence, ranks, overlap
        self._collectives, self._run = Collectives(ranks, overlap, plan.name), plan.module.forward
        self._argument = next(iter(inspect.signature(self._run).parameters))
        self._last: Any = next((linear for linear, style in plan.styles.items() if style.dim), None)
        self._others = [
            part for part in plan.module.children() if isinstance(part, nn.Linear) and part is not self._last
        ]
        for linear, style in plan.styles.items():
            kept = Slice(style.dim, ranks.rank, ranks.size)
            keep_slices(linear, dict.fromkeys(style.weights_of(linear), kept))
            linear.out_features, linear.in_features = linear.weight.shape
            if style.is_whole_inside and style.dim:
                linear.register_forward_pre_hook(self._cut_inputs)
            elif style.is_whole_inside:
                linear.register_forward_hook(self._gather_outputs)
        if self._last is not None:
            self._last.register_forward_hook(self._after_last)
        self._size = sum(linear.weight.numel() for linear in plan.styles)
        self._is_chunked = False
        plan.module.forward = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        run = torch.compiler.disable(self._forward) if torch.compiler.is_compiling() else self._forward
        return run(args[0] if args else kwargs.pop(self._argument), *args[1:], **kwargs)

    def _forward(self, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        shape, own = self._sequence.shape, self._sequence.own
        if shape is None or x.shape[:-1].numel() != len(own.span(shape.numel())):
            raise UserError(f"{self._name} is split over tensor ranks, so it runs only in its model, on all tokens.")
        self._overlap.note_pass(self)
        self._is_chunked = self._overlap.chunks_products(x.shape[:-1].numel(), self._size)
        with self._sequence.split_as(None), ExitStack() as changes:
            x_BSH = self._gather(for_sending(x.flatten(0, -2)), shape, changes)
            if self._last is not None and self._ranks.rank:
                changes.enter_context(replaced(self._last, "bias", None))  # the first rank adds it
            if self._last is not None and self._is_chunked:
                in_chunks = partial(self._reduce_scatter, product=self._last.forward)
                changes.enter_context(replaced(self._last, "forward", in_chunks))
            output = self._run(x_BSH, *args, **kwargs)
        y, *rest = output if isinstance(output, tuple) else [output]
        y = (own.of(y.flatten(0, 1)) if self._last is None else y).reshape(*x.shape[:-1], -1)
        return (y, *rest) if isinstance(output, tuple) else y

    def _gather(self, own_MH: Tensor, shape: torch.Size, changes: ExitStack) -> Tensor:
        """Layers that may read the input get their results ahead, and return them if they are called on it."""
        first = [linear for linear in self._others if self._is_chunked and linear.in_features == own_MH.shape[1]]
        chunks = self._collectives.gather(own_MH, lambda rows: [rows, *(linear.forward(rows) for linear in first)])
        x_BSH, *results = (_joined(parts, shape) for parts in zip(*chunks, strict=True))
        for linear, y_BSO in zip(first, results, strict=True):
            changes.enter_context(replaced(linear, "forward", partial(_known, x_BSH, y_BSO, linear.forward)))
        return x_BSH

    def _after_last(self, _: nn.Module, __: object, y_BSO: Tensor) -> Tensor:
        """This is a hook, so that the monitor finds a plain linear layer on the steps that it measures."""
        return y_BSO if self._is_chunked else self._reduce_scatter(y_BSO)

    def _reduce_scatter(self, x_BSI: Tensor, **product: Any) -> Tensor:
        x_NI, bias = x_BSI.flatten(0, -2), self._last._parameters["bias"]
        if missing := -len(x_NI) % self._ranks.size:
            x_NI = F.pad(x_NI, (0, 0, 0, missing))
        # If only the bias trains, the other ranks must still take part in the first one's backward pass.
        differentiate = bias is not None and bias.requires_grad
        return self._collectives.reduce_scatter(x_NI, differentiate=differentiate, **product)[None]

    def _cut_inputs(self, _: nn.Module, args: tuple[Tensor]) -> Tensor:
        return args[0].chunk(self._ranks.size, dim=-1)[self._ranks.rank]

    def _gather_outputs(self, _: nn.Module, __: object, y: Tensor) -> Tensor:
        return torch.cat(self._collectives.gather(y.flatten(0, -2)), dim=1).unflatten(0, y.shape[:-1])


def _joined(chunks: Sequence[Tensor], shape: torch.Size) -> Tensor:
    rows_NO = torch.cat(tuple(chunks))
    return (rows_NO[: shape.numel()] if len(rows_NO) > shape.numel() else rows_NO).unflatten(0, shape)


def _known(x: Tensor, y: Tensor, forward: Any, input: Tensor) -> Tensor:
    return y if input is x else forward(input)
