"""`polymoe train --dry-run`: a run's checks and its plan, without weights, ranks or a run folder."""

from collections.abc import Iterator

import psutil
import torch
from rich import box
from rich.console import RenderableType
from rich.table import Table

from polymoe.config import Config
from polymoe.data import summarize
from polymoe.errors import in_units
from polymoe.ranks.group import RankInfo
from polymoe.run.checkpoint.resume import find_resume
from polymoe.run.forecast.forecast import Forecast
from polymoe.run.forecast.resources import Pool, pools, shares_host
from polymoe.run.placement import Placement
from polymoe.run.session import open_session
from polymoe.run.train.batches import describe_epochs
from polymoe.run.train.plan import plan_training
from polymoe.store.folder import RunFolder


def dry_run(config: Config, ranks: int) -> None:
    """Plans for so many ranks on this host, and raises what the run would raise. It writes only the token cache, and
    runs no code that the config names."""
    with open_session(config, training=True, planned_ranks=ranks) as session:
        plan, folder, say = plan_training(session, run_code=False), RunFolder(config.output), session.console.print
        resume = find_resume(session.config, plan.spec, plan.tasks, folder, read_weights=False)
        checkpoint = resume.checkpoint if resume else None
        plan = plan.resuming(checkpoint)
        forecast = Forecast.make(plan, checkpoint, _pools_by_rank(_devices(config, plan.placement, ranks)))

        say(summarize(plan.tasks, plan.spec.tokenizer, by_epochs=config.train.epochs is not None))
        say("")
        say(plan.placement.describe(plan.spec.skeleton()))
        if plan.spec.start and not resume:
            say(plan.spec.start.description)
        for message in _plan(forecast):
            say(message)
        if refusal := forecast.refusal():
            raise refusal
        for warning in (*forecast.warnings(), *(resume.remarks(plan.config.train) if resume else ())):
            say(warning)
        if checkpoint is None:
            if too_few := plan.monitor_warning():
                say(too_few)
            say(f"Without --dry-run, a new run would start in {folder.path}")
        elif forecast.steps_left:
            say(f"Without --dry-run, the run in {folder.path} would resume after step {checkpoint.step}.")
        else:
            say(f"The run in {folder.path} has finished already.")


def _devices(config: Config, placement: Placement, ranks: int) -> list[torch.device]:
    if ranks == 1:
        return [placement.device]
    return [torch.device(RankInfo(rank, ranks, rank, ranks).device(config.train.device)) for rank in range(ranks)]


def _pools_by_rank(devices: list[torch.device]) -> list[list[Pool]]:
    """A real run sees what is free once every rank has imported what this process has."""
    others = (len(devices) - 1) * psutil.Process().memory_info().rss
    return [
        [pool._replace(free=max(pool.free - others, 0)) if pool.on_host else pool for pool in pools(device)]
        for device in devices
    ]


def _plan(forecast: Forecast) -> Iterator[RenderableType]:
    settings, tasks, disk = forecast.config.train, forecast.tasks, forecast.disk
    if settings.epochs is None:
        draws = settings.last_step * forecast.examples_per_step() / sum(task.weight for task in tasks)
        epochs = ", ".join(f"{task.name} {draws * task.weight / len(task.train):,.2f}" for task in tasks)
        yield f"{settings.last_step:,} steps of up to {settings.tokens_per_step:,} tokens. Expected epochs: {epochs}."
    else:
        yield describe_epochs(settings)
    yield forecast.describe_microbatch()

    table = Table("Memory of one rank", "Where", box=box.SIMPLE_HEAD)
    table.add_column("Estimate", justify="right")
    for part in forecast.parts:
        is_on_gpu = not (part.on_host or shares_host(forecast.placement.device))
        table.add_row(part.name, "GPU" if is_on_gpu else "host", in_units(part.size))
    yield table
    for demand in forecast.demands:
        pool, users = demand.pool, f" for {demand.ranks} ranks" if demand.ranks > 1 else ""
        yield f"Memory of {pool.name}: about {in_units(demand.size)}{users}, of {in_units(pool.free)} free."
    yield (
        f"Disk: {in_units(disk.checkpoint)} for a checkpoint, and up to {disk.at_once} at once. That takes "
        f"{in_units(disk.growth)} more, of {in_units(disk.free)} free."
    )
