"""How labels reach the layers inside a model, and their decisions get out."""

from typing import NamedTuple

from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from polymoe.errors import UserError
from polymoe.nn.context import recording_of
from polymoe.nn.moe.labels import Labels
from polymoe.nn.moe.router import Choices

_TRACKER = ModuleTracker()


class Run(NamedTuple):
    """One call of a layer. Losses are computed from it later, so that a checkpointed layer does the same operations
    both times, whether or not it is being recorded."""

    choices: Choices
    kept_NK: Tensor  # the chosen experts, with -1 for padding and dropped choices
    is_real_N: Tensor
    pool_N: Tensor | None
    example_N: Tensor | None
    orthogonality: Tensor | None
    had_grad: bool


class Recording(NamedTuple):
    labels: Labels
    runs: list[tuple[nn.Module, Run]] | None  # None when nothing is to be counted


class Listener:
    """A layer's end of the recording, which is attached to its experts."""

    def __init__(self) -> None:
        self._had_labels = False

    def listen(self, experts: nn.Module) -> Recording:
        """The recording for this call. A recomputation gets the labels, and counts nothing."""
        recording: Recording | None = recording_of(experts)
        if recording is None and not self._had_labels:
            return Recording(Labels(), None)
        if not _TRACKER.is_bw:
            self._had_labels = recording is not None and recording.labels.are_given()
            return Recording(Labels(), None) if recording is None else recording
        if recording is None:
            raise UserError(
                "MoE: a checkpointed layer is being recomputed without its mask or ids. Call backward() inside "
                "`with routers.record(...)`, or checkpoint with context_fn=routers.checkpoint_contexts."
            )
        return Recording(recording.labels, None)
