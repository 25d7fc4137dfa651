"""`polymoe tune`, and `--ray`."""

from pathlib import Path
from typing import Annotated

import typer

from polymoe.cli.arguments import ConfigFile, Overrides
from polymoe.cli.processes import Nproc, is_rank
from polymoe.config import Config, load_config
from polymoe.errors import UserError, require
from polymoe.tune.space import Plan

Ray = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="Run the ranks on Ray: 'local' starts it, 'auto' or HOST:PORT joins it."),
]


def tune(
    config: ConfigFile,
    overrides: Overrides = None,
    nproc: Nproc = 1,
    ray: Ray = None,
    debug: Annotated[bool, typer.Option("--debug", help="Run one trial in this process, for breakpoints.")] = False,
) -> None:
    """Search the config's tune.space, and write best.yaml. The same command again resumes."""
    _refuse_torchrun("tune")
    plan = Plan.of(load_config(config, overrides or ()), Path(config), nproc)
    if ray is not None and not debug:
        require("ray", "ray", "--ray")  # first, since this extra includes the other
    require("optuna", "tune", "tune")
    from polymoe.tune import search

    if debug:
        search.debug(plan)
    else:
        search.search(plan, ray)


def train_on_ray(address: str, nproc: int, config: Config) -> None:
    _refuse_torchrun("--ray")
    require("ray", "ray", "--ray")
    from polymoe.tune import cluster

    cluster.train(address, nproc, config)


def _refuse_torchrun(place: str) -> None:
    if is_rank():
        raise UserError(f"{place}: starts its own ranks, but RANK and WORLD_SIZE are set. Use --nproc, not torchrun.")
