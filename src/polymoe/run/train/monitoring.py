"""Builds the monitor of a run or an inspection, in the mode that the config and its memory budgets call for."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from polymoe.config import MonitorConfig, TrainConfig
from polymoe.config.balance import BalanceConfig
from polymoe.data import Task, TokenStore
from polymoe.errors import UserError, in_units
from polymoe.models.language_model import LanguageModel
from polymoe.monitor.budget import StepSize, kept_bytes, most_buckets
from polymoe.monitor.catalog import Catalog, Scope, Unit, matching_modules
from polymoe.monitor.monitor import Monitor, RunMonitor
from polymoe.monitor.prefix import SAMPLE_SIZE, CommonPrefix, Text
from polymoe.ranks.failures import failing_together
from polymoe.run.forecast.resources import free_bytes
from polymoe.run.model_spec import ModelSpec

_GIB = 2**30


class GramMode(NamedTuple):
    """Whether some weights' gradients are kept exactly or in a sketch, and the memory that this takes."""

    exact: bool
    buckets: int
    size: int  # in bytes
    exact_size: int

    def __str__(self) -> str:
        if self.exact:
            return f"in exact mode, with up to {in_units(self.size)}."
        sketch = f"with a sketch of {self.buckets:,} buckets, in {in_units(self.size)}."
        return f"{sketch} Exact mode would take {in_units(self.exact_size)}."


def build_monitor(
    model: LanguageModel,
    tasks: Sequence[str],
    settings: MonitorConfig,
    *,
    tokens: int,
    seed: int,
    prefix: CommonPrefix | None = None,
    balance: BalanceConfig | None = None,
    uses_gradients: bool = False,
) -> tuple[Monitor, str]:
    """Returns the monitor for steps of up to `tokens`, and a sentence on its mode. All ranks call it together.

    A run also gives its `balance` section, and whether that section's method `uses_gradients`.
    """
    balance, module = balance or BalanceConfig(), model.module
    catalog = Catalog(module, settings.watch, (), balanced_scope(balance, uses_gradients))
    step = StepSize(len(tasks), tokens, model.choices_per_token, prefix is not None)
    balanced, others = choose_modes(catalog, step, settings, balance)
    if catalog.scope is None:
        mode, when = others, "every step" if settings.every == 1 else f"every {settings.every} steps"
        sentence = f"The monitor measures {when} {mode}" if settings.every else "The monitor counts routing only."
    else:
        _require_room(model, balanced, balance)
        mode, sentence = balanced, f"Balancing and the monitor work {balanced}"
        if uses_gradients and not balanced.exact:
            sentence += " A step takes two passes."
        if settings.every and others.size and not others.exact:
            sentence += f" On other weights, the monitor works {others}"
    monitor = RunMonitor(
        module,
        tasks,
        mode.exact,
        watch=settings.watch,
        prefix=prefix,
        buckets=mode.buckets,
        every=settings.every,
        seed=seed,
        # Frozen experts, which only the monitor looks at, can take a hundred times what the adapters do.
        other_buckets=None if others.exact else others.buckets,
        leaks={module.base_model: not model.can_pack},
    )
    return monitor, sentence


def common_prefix(stores: Sequence[TokenStore]) -> CommonPrefix | None:
    """It goes by the tasks' examples alone, so it is the same on every rank, with any seed, and after a resume."""

    def sample(store: TokenStore) -> list[Text]:
        chosen = np.random.default_rng(0).choice(len(store), min(len(store), SAMPLE_SIZE), replace=False)
        return [Text(example.tokens, np.roll(example.is_target, -1)) for example in map(store.__getitem__, chosen)]

    return CommonPrefix.find(list(map(sample, stores)))


def choose_modes(
    catalog: Catalog, step: StepSize, settings: MonitorConfig, balance: BalanceConfig
) -> tuple[GramMode, GramMode]:
    """Returns the modes of the weights that balancing needs, and of all others. Each goes by its own section.

    The choice never depends on the machine, so that a run does the same on any. Nor does balancing's depend on the
    prefix, which only adds to its size on the steps that the monitor measures.
    """
    unsplit = step._replace(has_prefix=False)
    largest = step if settings.every else unsplit

    def choose(
        units: Collection[Unit], section: MonitorConfig | BalanceConfig, budgeted: StepSize, must_be_exact: bool
    ) -> GramMode:
        bytes_with, budgeted_with = (partial(kept_bytes, catalog, size, units=units) for size in (largest, budgeted))
        budget, exact_size = section.memory_gib * _GIB, bytes_with(None)
        if must_be_exact or section.mode == "exact" or (section.mode == "auto" and budgeted_with(None) <= budget):
            return GramMode(True, section.buckets, exact_size, exact_size)
        buckets = most_buckets(budgeted_with, section.buckets, budget)
        return GramMode(False, buckets, bytes_with(buckets), exact_size)

    others = set(catalog.units) - catalog.balanced_units
    return choose(catalog.balanced_units, balance, unsplit, balance.per_expert), choose(others, settings, step, False)


def balanced_scope(settings: BalanceConfig, uses_gradients: bool) -> Scope | None:
    """Says on which weights balancing needs the tasks' gradients, if on any."""
    if not uses_gradients and not settings.sampling.every:
        return None
    return "experts" if settings.per_expert else "model"


def less_to_keep(settings: BalanceConfig, exact: bool) -> list[str]:
    """Lists the changes that would make balancing take less memory."""
    if not exact:
        return ["lower balance.buckets"]
    approximate = "balance.per_expert=false" if settings.per_expert else "balance.mode=sketch"
    return [f"set {approximate}", "lower train.tokens_per_step"]


def largest_step(settings: TrainConfig, tasks: Sequence[Task]) -> int:
    """The size is in tokens. An example that exceeds `tokens_per_step` makes a step by itself."""
    return max(settings.tokens_per_step, *(int(task.train.lengths.max(initial=0)) for task in tasks))


def check_watch(settings: MonitorConfig, spec: ModelSpec) -> None:
    """The check runs on a model without weights, so that a misspelt name costs no loading."""
    if settings.watch:
        list(matching_modules(spec.skeleton(), settings.watch, "monitor.watch", need_weights=True))


def _require_room(model: LanguageModel, mode: GramMode, settings: BalanceConfig) -> None:
    world = model.parallel.mesh.world
    free = free_bytes(model.device, world)
    with failing_together(world, "finding room for balancing"):
        # This much is certain: each rank keeps a whole sketch, but may keep the factors of its tokens alone.
        if (needed := mode.size // (world.size if mode.exact else 1)) > free:
            raise UserError(
                f"balance: the tasks' gradients need {in_units(needed)} on {model.device}, where {in_units(free)} is "
                f"free. To shrink them: {'; or '.join(less_to_keep(settings, mode.exact))}."
            )
