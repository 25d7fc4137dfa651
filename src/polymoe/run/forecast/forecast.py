"""Whether a run will fit its memory and its disk, and use its devices well.

An estimate warns. A run is refused when what it certainly needs, or one example alone, exceeds all that there is.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from polymoe.config import Config
from polymoe.data import Task
from polymoe.errors import UserError, in_units
from polymoe.kernels import cpu
from polymoe.kernels.devices import has_fast_bf16
from polymoe.run.checkpoint.settings import Settings
from polymoe.run.forecast.demands import Demand, demands_on, packing_that_fits, room_for_a_microbatch
from polymoe.run.forecast.memory import ACTIVATIONS, OF_A_MICROBATCH, MemoryEstimate, MemoryPart
from polymoe.run.forecast.microbatch import MARGIN, MicrobatchSizes, pairs_passes
from polymoe.run.forecast.misfits import misfits
from polymoe.run.forecast.out_of_memory import TooLarge, remedies
from polymoe.run.forecast.resources import Pool
from polymoe.run.placement import Placement
from polymoe.run.train.plan import TrainingPlan
from polymoe.store.checkpoints import Checkpoint
from polymoe.store.files import free_space
from polymoe.store.folder import RunFolder

# With fewer tokens in a step, an accelerator mostly waits for the host. With a narrower model it does so anyway.
_BUSY_TOKENS, _BUSY_WIDTH = 4096, 512
# Of the memory that is left over, the rest stays for what is not estimated, such as generation's cache.
_SPENDABLE = 0.75
# Of the largest part's size.
_HELPFUL_SHARE = 0.2


class Disk(NamedTuple):
    checkpoint: int  # the size of one
    at_once: int  # checkpoints that may exist together
    free: float
    used: int  # by this run's checkpoints so far
    last: int  # by the one that must stay until the next is whole

    @property
    def growth(self) -> int:
        return max(self.at_once * self.checkpoint - self.used, 0)


@dataclass(frozen=True)
class Forecast:
    config: Config
    placement: Placement
    tasks: Sequence[Task]
    ranks: int
    steps_left: int
    parts: list[MemoryPart]
    demands: list[Demand]
    disk: Disk
    misfits: list[str]
    estimate: MemoryEstimate
    hidden_size: int
    kept_microbatch: int | None  # what `auto` came to before, on as many devices of this kind

    @classmethod
    def make(
        cls,
        plan: TrainingPlan,
        checkpoint: Checkpoint | None,
        pools_by_rank: Sequence[Sequence[Pool]],
        host_share: float = math.inf,
    ) -> "Forecast":
        """`host_share` is the most of a host's memory that `auto` may count on, where other jobs are yet to grow."""
        config, placement, tasks = plan.config, plan.placement, plan.trained
        ranks, step = len(pools_by_rank), checkpoint.step if checkpoint else 0
        estimate = MemoryEstimate(plan)
        kept = None
        if config.train.microbatch_tokens == "auto":
            kept, stores = _kept_microbatch(plan, checkpoint), [task.train for task in tasks]
            sizes = MicrobatchSizes(
                estimate.passes, placement, stores, config.train.tokens_per_step, pairs=pairs_passes(config)
            )
            room = room_for_a_microbatch(demands_on(estimate.parts(), placement, pools_by_rank), host_share)
            estimate.microbatch_tokens = sizes.choose(room, kept)
        estimate.packing = packing_that_fits(plan, estimate, pools_by_rank)
        demands = demands_on(parts := estimate.parts(), placement, pools_by_rank)
        disk = _disk(config, estimate.checkpoint_bytes, checkpoint)
        # A published model has run as it is, and so has one with a checkpoint.
        is_untried = config.model.config and checkpoint is None
        text, steps_left = plan.spec.architecture.get_text_config(), config.train.last_step - step
        odd = list(misfits(text, estimate.most_experts)) if is_untried else []
        return cls(
            config, placement, tasks, ranks, steps_left, parts, demands, disk, odd, estimate, text.hidden_size, kept
        )

    def describe_microbatch(self) -> str:
        tokens, kept = self.estimate.microbatch_tokens, self.kept_microbatch
        text = f"A microbatch has up to {tokens:,} tokens"
        if self.config.train.microbatch_tokens != "auto":
            return f"{text}."
        if kept is None:
            return f"{text}, which auto chose for the memory that is free."
        return f"{text}, as before." if kept == tokens else f"{text}, since the former {kept:,} no longer fit."

    def spare_bytes(self) -> float:
        """Returns what each rank may spend on speed, of the memory of its accelerator."""
        if self.placement.device.type == "cpu":
            return 0
        microbatch = sum(part.size for part in self.parts if part.name in OF_A_MICROBATCH)
        return _SPENDABLE * max(room_for_a_microbatch(self.demands, math.inf) - MARGIN * microbatch, 0)

    @property
    def _started(self) -> Config | None:
        """Returns the config of a run that has a checkpoint, and so cannot change every setting."""
        return self.config if self.steps_left < self.config.train.last_step else None

    def refusal(self) -> UserError | None:
        """A finished run only writes its report again."""
        if not self.steps_left:
            return None
        for demand in self.demands:
            if demand.least > demand.pool.ceiling:
                certain = [part._replace(size=part.least) for part in demand.parts]
                return TooLarge(
                    f"model: would run out of memory. {_who(demand).capitalize()} at least {in_units(demand.least)}, "
                    f"and {demand.pool.name} has {in_units(demand.pool.ceiling)} in all. "
                    f"{advice(certain, self._started)}"
                )
            if refusal := self._too_long(demand):
                return refusal
        disk = self.disk
        if disk.checkpoint > disk.free + disk.used - disk.last:
            smaller = "add model.lora" if self.config.model.lora is None else "lower model.lora.rank"
            return UserError(
                f"output: a checkpoint takes {in_units(disk.checkpoint)}, and the disk of {self.config.output} has "
                f"{in_units(disk.free)} free. Free some space, {smaller}, or choose an output on another disk."
            )
        return None

    def _too_long(self, demand: Demand) -> TooLarge | None:
        """No microbatch is smaller than one example, so the run would fail at whichever step draws it."""
        alone, settings, pool = self.estimate.alone, self.config.train, demand.pool
        others = [part for part in demand.parts if part.name != ACTIVATIONS]
        longest = max(self.estimate.longest_examples(), key=lambda it: alone(it.tokens, it.is_trained), default=None)
        if longest is None or len(others) == len(demand.parts):
            return None
        size = alone(longest.tokens, longest.is_trained)
        state = demand.ranks * sum(part.least for part in others if not part.on_host)
        # The estimate may be too high, so a length that the user has chosen gets the benefit of the doubt.
        if state + size / (2 if settings.seq_len else 1) <= pool.ceiling:
            return None
        room = pool.free / demand.ranks - sum(part.size for part in others)
        fitting = bisect_right(range(1, longest.tokens), room, key=lambda tokens: alone(tokens, longest.is_trained))
        recompute = "train.recompute=true, or set " if longest.is_trained and not settings.recompute else ""
        anew = ", in a new run with another output" if self._started else ""
        return TooLarge(
            f"tasks.{longest.task}: its longest {'training' if longest.is_trained else 'eval'} example has "
            f"{longest.tokens:,} tokens. With it the run needs about {in_units(state + size)}, and {pool.name} has "
            f"{in_units(pool.ceiling)} in all. Set {recompute}train.seq_len to cut such examples{anew}"
            + (f": about {fitting:,} tokens fit." if fitting > 1 else ".")
        )

    def warnings(self) -> list[str]:
        if not self.steps_left:
            return []
        found = [*self.misfits, *self._memory(), *self._space(), *self._precision(), *self._idle_devices()]
        if self.config.parallel.fp8_dispatch and self.config.parallel.experts == 1:
            found.append("parallel.fp8_dispatch has no effect, since with parallel.experts=1 no tokens are sent.")
        return [f"Warning: {text}" for text in found]

    def examples_per_step(self) -> float:
        by_epochs = self.config.train.epochs is not None
        shares = [task.weight * (len(task.train) if by_epochs else 1) for task in self.tasks]
        length = float(np.average([task.train.lengths.mean() for task in self.tasks], weights=shares))
        # A step ends before the first example that would overfill it, which leaves about half an example's room.
        return max(self.config.train.tokens_per_step / length - 0.5, 1)

    def _memory(self) -> Iterator[str]:
        """Warns once for the hosts and once for the GPUs, however many there are."""
        for on_host in (True, False):
            short = [d for d in self.demands if d.pool.on_host == on_host and d.size > d.pool.free]
            if demand := max(short, key=lambda demand: demand.size - demand.pool.free, default=None):
                yield (
                    f"{_who(demand)} about {in_units(demand.size)} of memory, and {demand.pool.name} has "
                    f"{in_units(demand.pool.free)} free. {advice(demand.parts, self._started)}"
                )

    def _space(self) -> Iterator[str]:
        if self.disk.growth > self.disk.free:
            lower = "lower checkpoint.keep, " if self.config.checkpoint.keep > 1 else ""
            yield (
                f"up to {self.disk.at_once} checkpoints at once need {in_units(self.disk.growth)} more, and the disk "
                f"of {self.config.output} has {in_units(self.disk.free)} free. Free some space, {lower}or choose an "
                "output on another disk."
            )

    def _precision(self) -> Iterator[str]:
        device, bf16 = self.placement.device, self.placement.precision.bf16
        is_native = has_fast_bf16(device)
        # A run keeps its precision when it resumes.
        fix = "For speed, set" if self.steps_left == self.config.train.last_step else "For speed, start a new run with"
        is_widened = device.type == "cpu" and cpu.is_compiled(torch.bfloat16)
        if bf16 and not (is_native or is_widened) and device.type in ("cpu", "cuda"):
            yield f"{device} has no instructions for bf16, which makes it slow. {fix} train.precision=fp32."
        if not bf16 and is_native and device.type == "cuda":
            yield f"fp32 leaves the tensor cores of {device} idle. {fix} train.precision=bf16."

    def _idle_devices(self) -> Iterator[str]:
        share, is_accelerator = self.config.train.tokens_per_step // self.ranks, self.placement.device.type != "cpu"
        if (examples := round(self.examples_per_step())) < self.placement.data_ranks:
            yield (
                f"a step has about {examples} example{'s' * (examples > 1)}, so some of the {self.ranks} ranks get "
                "none. Raise train.tokens_per_step, or start fewer ranks."
            )
        elif is_accelerator and share < _BUSY_TOKENS and self.hidden_size >= _BUSY_WIDTH:
            fix = "start a new run with" if self._started else "set"
            yield (
                f"a GPU gets about {share:,} tokens of a step, so it is likely to wait for the host most of the time. "
                f"For speed, {fix} train.tokens_per_step={_BUSY_TOKENS * self.ranks} or more"
                + (", or start fewer ranks." if self.ranks > 1 else ".")
            )


def _who(demand: Demand) -> str:
    return "training needs" if demand.ranks == 1 else f"{demand.ranks} ranks need"


def advice(parts: Sequence[MemoryPart], started: Config | None, first: str | None = None) -> str:
    """Names the two largest parts that can shrink. The part called `first` leads, unless it is too small to help."""
    ordered = sorted((part for part in parts if part.advice and part.size), key=lambda part: -part.size)
    named = ordered[:2]
    if preferred := next((part for part in ordered if part.name == first), None):
        others = [part for part in ordered if part is not preferred]
        named = (
            [preferred, *others[:1]] if preferred.size >= _HELPFUL_SHARE * ordered[0].size else [*others[:2], preferred]
        )
    sizes = ", ".join(f"{part.name} {in_units(part.size)}" for part in named)
    changes = remedies((change for part in named for change in part.advice), "them", started)
    return f"A rank's {'parts include' if first else 'largest parts'}: {sizes}. {changes}" if ordered else changes


def layout(placement: Placement) -> dict[str, Any]:
    """A checkpoint keeps this, since a size of microbatch that suited one layout would waste another."""
    tensor = {"tensor": placement.parallel.tensor} if placement.parallel.tensor > 1 else {}
    return {"device": placement.device.type, "ranks": placement.ranks} | tensor


def _kept_microbatch(plan: TrainingPlan, checkpoint: Checkpoint | None) -> int | None:
    if checkpoint is None or checkpoint.state.get("layout") != layout(plan.placement):
        return None
    return Settings.read(RunFolder(plan.config.output), checkpoint, plan.config).chosen_microbatch


def _disk(config: Config, size: int, last: Checkpoint | None) -> Disk:
    folder, steps, done = RunFolder(config.output).checkpoints, config.train.last_step, last.step if last else 0
    # An evaluation saves if it is the best so far, and the last step always does.
    saves = sum((steps - 1) // n - done // n for n in (config.checkpoint.every, config.eval.every) if n) + 1
    # Besides the last few, there may be the best one and the one that is being written.
    count = min(len(folder.all()) + (saves if done < steps else 0), config.checkpoint.keep + 2)
    free = free_space(folder.folder)
    return Disk(size, count, free, _bytes_in(folder.folder), sum(last.sizes.values()) if last else 0)


def _bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("step-*/*"))
