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
from polymoe.run.forecast.forecast import Forecast
from polymoe.run.forecast.resources import Pool, pools
from polymoe.run.output.console import open_display
from polymoe.run.placement import Placement
from polymoe.run.train.plan import check_run, checkpoint_to_resume, saved_settings
from polymoe.store.folder import RunFolder


def dry_run(config: Config, ranks: int) -> None:
    """For so many ranks on this host. Raises what the run would raise. It writes only the token cache, and runs no code
    that the config names."""
    with open_display(None, quiet=False) as display:
        folder = RunFolder(config.output)
        config = saved.keep(config) if (saved := saved_settings(config)) else config
        plan = check_run(config, ranks, display.waiting("Reading and tokenising the tasks"), run_code=False)
        placement, spec, tasks = plan.placement, plan.spec, plan.tasks
        checkpoint, notes = checkpoint_to_resume(plan, folder, read_weights=False)
        forecast = Forecast.make(plan, checkpoint, _pools_by_rank(_devices(config, placement, ranks)))

        display.print(summarize(tasks, spec.tokenizer))
        display.print("")
        display.print(placement.describe(spec.skeleton(), ranks))
        for message in _plan(forecast):
            display.print(message)
        if refusal := forecast.refusal():
            raise refusal
        for warning in (*forecast.warnings(), *notes):
            display.print(warning)
        if checkpoint is None:
            display.print(f"Without --dry-run, a new run would start in {folder.path}")
        elif forecast.steps_left:
            display.print(f"Without --dry-run, the run in {folder.path} would resume after step {checkpoint.step}.")
        else:
            display.print(f"The run in {folder.path} has finished already.")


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
    draws = settings.steps * forecast.examples_per_step() / sum(task.weight for task in tasks)
    epochs = ", ".join(f"{task.name} {draws * task.weight / len(task.train):,.2f}" for task in tasks)
    yield f"{settings.steps:,} steps of up to {settings.tokens_per_step:,} tokens. Expected epochs: {epochs}."

    table = Table("Memory of one rank", "Where", box=box.SIMPLE_HEAD)
    table.add_column("Estimate", justify="right")
    for part in forecast.parts:
        is_on_gpu = forecast.placement.device.type == "cuda" and not part.on_host
        table.add_row(part.name, "GPU" if is_on_gpu else "host", in_units(part.size))
    yield table
    for demand in forecast.demands:
        pool, users = demand.pool, f" for {demand.ranks} ranks" if demand.ranks > 1 else ""
        yield f"Memory of {pool.name}: about {in_units(demand.size)}{users}, of {in_units(pool.free)} free."
    yield (
        f"Disk: {in_units(disk.checkpoint)} for a checkpoint, and up to {disk.at_once} at once. That takes "
        f"{in_units(disk.growth)} more, of {in_units(disk.free)} free."
    )
