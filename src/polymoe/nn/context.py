"""Attaches to experts modules what belongs to the running microbatch, and tells whether that is being recomputed.

The modules get a row context, which they hand to the kernel. Those of `polymoe.MoE` also get a recording.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.module_tracker import ModuleTracker

from polymoe.kernels import RowContext

_CONTEXT = "polymoe_row_context"
_RECORDING = "polymoe_recording"
_TRACKER = ModuleTracker()

_Values = dict[tuple[nn.Module, str], Any]


def context_of(experts: nn.Module) -> RowContext | None:
    return getattr(experts, _CONTEXT, None)


def recording_of(experts: nn.Module) -> Any:
    return getattr(experts, _RECORDING, None)


class _Attached(AbstractContextManager[None]):
    def __init__(self, values: _Values) -> None:
        self._values = values
        self._replaced: list[_Values] = []

    def __enter__(self) -> None:
        self._replaced.append({(module, name): getattr(module, name, None) for module, name in self._values})
        self._set(self._values)

    def __exit__(self, *exception: object) -> None:
        self._set(self._replaced.pop())

    @staticmethod
    def _set(values: _Values) -> None:
        for (module, name), value in values.items():
            setattr(module, name, value)


class AttachedContexts(_Attached):
    """Gives each module its context for the length of a `with` block. It can be entered more than once."""

    def __init__(self, contexts: dict[nn.Module, RowContext | None]) -> None:
        super().__init__({(module, _CONTEXT): context for module, context in contexts.items()})


class AttachedRecording(_Attached):
    """Gives all the modules one recording for the length of a `with` block."""

    def __init__(self, modules: Sequence[nn.Module], recording: object) -> None:
        super().__init__({(module, _RECORDING): recording for module in modules})


def checkpoint_contexts(
    modules: Sequence[nn.Module],
) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """This is a `context_fn` for activation checkpointing.

    It is called at forward, so a recomputation sees the recording and the contexts of its microbatch, whatever is
    attached by the time backward runs.
    """
    again = {(module, name): getattr(module, name, None) for module in modules for name in (_CONTEXT, _RECORDING)}
    return nullcontext(), _Attached(again)


class SameDraws(AbstractContextManager[None]):
    """Inside, the device's generator is where it was when this was made. It enters `inner` too, and can be entered
    more than once."""

    def __init__(self, device: torch.device, inner: AbstractContextManager[object] | None = None) -> None:
        module = torch if device.type == "cpu" else torch.get_device_module(device)
        where = {} if device.type == "cpu" else {"device": device}
        self._read, self._write = partial(module.get_rng_state, **where), partial(module.set_rng_state, **where)
        self._inner, self._then, self._outside = inner or nullcontext(), self._read(), list[torch.Tensor]()

    def __enter__(self) -> None:
        self._inner.__enter__()
        self._outside.append(self._read())
        self._write(self._then)

    def __exit__(self, *exception: object) -> None:
        self._write(self._outside.pop())
        self._inner.__exit__(None, None, None)


def is_recomputing() -> bool:
    """Activation checkpointing runs a forward pass again inside backward, whether it is reentrant or not."""
    return _TRACKER.is_bw


def has_saved_tensors_hooks() -> bool:
    """Checkpointing that is not reentrant sets such hooks, so they show in forward that a recomputation may follow."""
    try:  # PyTorch has no public query for them, but refuses to disable them while they are set.
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True
