"""Attaches a row context to experts modules, which hand it to the kernel when they run."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from torch import nn

from polymoe.kernels import RowContext

_ATTRIBUTE = "polymoe_row_context"


def context_of(experts: nn.Module) -> RowContext | None:
    return getattr(experts, _ATTRIBUTE, None)


class AttachedContexts(AbstractContextManager[None]):
    """Gives each module its context for the length of a `with` block. It can be entered more than once."""

    def __init__(self, contexts: dict[nn.Module, RowContext | None]) -> None:
        self._contexts = contexts
        self._replaced: list[dict[nn.Module, RowContext | None]] = []

    def __enter__(self) -> None:
        self._replaced.append({module: context_of(module) for module in self._contexts})
        self._set(self._contexts)

    def __exit__(self, *exception: object) -> None:
        self._set(self._replaced.pop())

    @staticmethod
    def _set(contexts: dict[nn.Module, RowContext | None]) -> None:
        for module, context in contexts.items():
            setattr(module, _ATTRIBUTE, context)


def checkpoint_contexts(modules: Sequence[nn.Module]) -> tuple[AbstractContextManager[None], AttachedContexts]:
    """A `context_fn` for activation checkpointing.

    It is called at forward, so a recomputation sees the contexts of its own microbatch, flagged as such, whatever
    is attached by the time backward runs.
    """
    again = {module: replace(context_of(module) or RowContext(), recomputing=True) for module in modules}
    return nullcontext(), AttachedContexts(dict(again))
