"""Fits the commands that do not train into memory. They choose their microbatches once the model is loaded."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from polymoe.config import TrainConfig
from polymoe.data import TokenStore
from polymoe.models.language_model import LanguageModel
from polymoe.run.forecast.memory import smaller_passes, spreading
from polymoe.run.forecast.microbatch import MicrobatchSizes
from polymoe.run.forecast.out_of_memory import naming_full_memory, remedies
from polymoe.run.forecast.passes import PassEstimate
from polymoe.run.forecast.resources import free_bytes
from polymoe.run.session import Session


def load_within_memory(session: Session, tasks: Sequence[str]) -> LanguageModel:
    placement = session.placement
    narrower = [] if placement.precision.bf16 else ["set train.precision=bf16"]
    narrower += ["set model.quantize=int4"] if session.spec.can_pack and session.saved is None else []

    def advice(on_host: bool) -> str:
        is_beside_gpu = on_host and placement.device.type == "cuda" and placement.ranks > 1
        return remedies(["start fewer ranks on a host"] if is_beside_gpu else narrower + spreading(placement))

    with naming_full_memory("loading the model", placement.device, advice):
        return session.load_model(tasks)


@contextmanager
def fitted_passes(
    session: Session, doing: str, stores: Sequence[TokenStore], step_tokens: int, monitor_bytes: int | None = None
) -> Iterator[TrainConfig]:
    """Yields the `train` section with a number for `auto`. All ranks enter together, and get the same.

    Passes that need gradients come with the memory that their monitor is yet to take.
    """
    config, placement, settings = session.config, session.placement, session.config.train
    needs_gradients = monitor_bytes is not None
    if (tokens := settings.microbatch_tokens) == "auto":
        estimate = PassEstimate(session.spec.skeleton(), placement, settings)
        room = free_bytes(placement.device, session.world) - (monitor_bytes or 0)
        own = MicrobatchSizes(estimate, placement, stores, step_tokens, needs_gradients).choose(room)
        tokens = min(session.world.gather(own, "the other ranks' size of a microbatch"))
    longest = max(int(store.lengths.max(initial=0)) for store in stores)
    used = min(tokens, -(-step_tokens // placement.data_ranks)) if needs_gradients else tokens
    changes = smaller_passes(config, used, longest, needs_gradients)
    changes += ["lower monitor.memory_gib"] * needs_gradients + spreading(placement)
    with naming_full_memory(doing, placement.device, lambda _: remedies(changes)):
        yield settings.model_copy(update={"microbatch_tokens": tokens})
