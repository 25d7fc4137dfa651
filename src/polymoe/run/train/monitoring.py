"""The monitor as `train` and `inspect` use it: set up from the config, and fed a step's batches."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from polymoe.config import Config, MonitorConfig, TrainConfig
from polymoe.config.balance import BalanceConfig
from polymoe.data import Task
from polymoe.errors import UserError
from polymoe.models.language_model import LanguageModel
from polymoe.monitor.budget import StepSize, kept_bytes, most_buckets
from polymoe.monitor.catalog import Catalog, Scope, matching_modules
from polymoe.monitor.monitor import Monitor
from polymoe.run.model_spec import ModelSpec

_GIB = 2**30


def check_watch(settings: MonitorConfig, spec: ModelSpec) -> None:
    """On a model without weights, so that a misspelt name costs no loading."""
    if settings.watch:
        list(matching_modules(spec.skeleton(), settings.watch, "monitor.watch", need_weights=True))


def largest_step(settings: TrainConfig, tasks: Sequence[Task]) -> int:
    """In tokens. An example that exceeds `tokens_per_step` makes a step by itself."""
    return max(settings.tokens_per_step, *(int(task.train.lengths.max(initial=0)) for task in tasks))


class Keeping(NamedTuple):
    """How a step's gradients are kept. It never depends on the machine, so that a run does the same on any."""

    exact: bool
    buckets: int
    size: int  # in bytes
    exact_size: int


def choose_keeping(catalog: Catalog, step: StepSize, settings: MonitorConfig | BalanceConfig) -> Keeping:
    """Balancing's settings decide for the weights that it needs, and the monitor's for all others."""
    is_balancing = isinstance(settings, BalanceConfig)
    units = catalog.balanced_units if is_balancing else set(catalog.units) - catalog.balanced_units
    bytes_with = partial(kept_bytes, catalog, step, units=units)
    budget, exact_size = settings.memory_gib * _GIB, bytes_with(None)
    is_asked = settings.mode == "exact" or (isinstance(settings, BalanceConfig) and settings.per_expert)
    if is_asked or (settings.mode == "auto" and exact_size <= budget):
        return Keeping(True, settings.buckets, exact_size, exact_size)
    buckets = most_buckets(bytes_with, settings.buckets, budget)
    return Keeping(False, buckets, bytes_with(buckets), exact_size)


def balanced_scope(settings: BalanceConfig, uses_gradients: bool) -> Scope | None:
    """The weights on which balancing needs the tasks' gradients, if any."""
    if not uses_gradients and not settings.sampling.every:
        return None
    return "experts" if settings.per_expert else "model"


def less_to_keep(settings: BalanceConfig, exact: bool) -> list[str]:
    if not exact:
        return ["lower balance.buckets"]
    approximate = "balance.per_expert=false" if settings.per_expert else "balance.mode=sketch"
    return [f"set {approximate}", "lower train.tokens_per_step"]


def build_monitor(
    model: LanguageModel, tasks: Sequence[str], settings: MonitorConfig, *, tokens: int, seed: int
) -> tuple[Monitor, str]:
    """Also returns a sentence on the mode that was chosen for steps of this many tokens."""
    monitor = Monitor(model.module, tasks, watch=settings.watch, every=settings.every, seed=seed)
    monitor.catalog.leaks[model.module.base_model] = not model.can_pack
    if not settings.every:
        return monitor, "The monitor counts routing only."
    keeping = choose_keeping(monitor.catalog, StepSize(len(tasks), tokens, model.choices_per_token), settings)
    monitor.exact, monitor.buckets = keeping.exact, keeping.buckets
    when = "every step" if settings.every == 1 else f"every {settings.every} steps"
    return monitor, f"The monitor measures {when} {_describe(keeping)}"


def cover_balancing(
    monitor: Monitor, model: LanguageModel, config: Config, uses_gradients: bool, tokens: int, free_bytes: int
) -> str | None:
    """If balancing needs the tasks' gradients, its settings decide their mode. Returns a sentence on that."""
    if (scope := balanced_scope(config.balance, uses_gradients)) is None:
        return None
    step = StepSize(len(config.tasks), tokens, model.choices_per_token)
    catalog = monitor.coverage(scope, is_due=True).catalog
    keeping, others = choose_keeping(catalog, step, config.balance), choose_keeping(catalog, step, config.monitor)
    monitor.exact, monitor.buckets = keeping.exact, keeping.buckets
    # Frozen experts, which only the monitor looks at, can take a hundred times what the adapters do.
    monitor.unbalanced_buckets = None if others.exact else others.buckets
    # The least that is certain: each rank keeps a whole sketch, but may keep only its own tokens' factors.
    if (needed := keeping.size // (model.parallel.mesh.world.size if keeping.exact else 1)) > free_bytes:
        raise UserError(
            f"balance: the tasks' gradients need {_size(needed)} on {model.device}, where {_size(free_bytes)} is "
            f"free. To shrink them: {'; or '.join(less_to_keep(config.balance, keeping.exact))}."
        )
    passes = " A step takes two passes." if uses_gradients and not keeping.exact else ""
    rest = f" On other weights, the monitor works {_describe(others)}" if monitor.every and not others.exact else ""
    return f"Balancing and the monitor work {_describe(keeping)}{passes}{rest if others.size else ''}"


def _describe(keeping: Keeping) -> str:
    if keeping.exact:
        return f"in exact mode, with up to {_size(keeping.size)}."
    sketch = f"with a sketch of {keeping.buckets:,} buckets, in {_size(keeping.size)}."
    return f"{sketch} Exact mode would take {_size(keeping.exact_size)}."


def _size(num_bytes: int) -> str:
    return f"{num_bytes / _GIB:.1f} GiB" if num_bytes >= _GIB else f"{-(-num_bytes // 2**20)} MiB"
