"""Runs a command on one process, on `--nproc` new ones, or as one of the ranks that `torchrun` has started."""

import os
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn, TypeVar

from polymoe.config import Config
from polymoe.errors import UserError, hide_passwords
from polymoe.ranks.launch import launch
from polymoe.ranks.processes import exit_at_once

T = TypeVar("T")

_SECONDS_FOR_THE_CAUSE = 5


def on_ranks(nproc: int, function: Callable[..., T], config: Config, *args: Any) -> T | None:
    """Calls the importable `function(config, *args)` on every rank. Only the process that has the console gets the
    result, so print it unless it is None."""
    if not is_rank():
        if nproc == 1:
            return function(config, *args)
        timeout = timedelta(seconds=config.parallel.timeout)
        return launch(partial(function, config, *args), nproc, devices=config.train.device, timeout=timeout)
    if nproc > 1:
        raise UserError("--nproc: RANK and WORLD_SIZE make this process a rank already. Drop the flag, or unset them.")
    from polymoe.run.session import joined

    with joined(config) as world:
        result = function(config, *args)
    return None if world.rank else result


def is_rank() -> bool:
    return "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def fail(error: Exception, message: str | None) -> NoReturn:
    """Ends the command with the message, or else the traceback. Of a job's ranks, only the first to fail speaks."""
    status = 2 if isinstance(error, UserError) else 1
    if not is_rank():
        if message is None:
            raise error
        print(hide_passwords(message), file=sys.stderr)
        sys.exit(status)
    from polymoe.ranks.collectives import LostRank

    if isinstance(error, LostRank):
        time.sleep(_SECONDS_FOR_THE_CAUSE)  # the rank that has failed should be the one to speak
        message = f"error: {error}"
    elif status == 1:
        message = f"error: Rank {os.environ['RANK']} failed:\n{''.join(traceback.format_exception(error)).rstrip()}"
    _print_once(hide_passwords(str(message)))
    exit_at_once(status)


def _print_once(message: str) -> None:
    from polymoe.ranks.group import environment_store

    store = None
    # Only torchrun's own store is sure to be there without rank 0. Any other might be waited for in vain.
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        with suppress(RuntimeError):
            if (store := environment_store()).add("failures", 1) > 1:
                store.wait(["told"], timedelta(seconds=_SECONDS_FOR_THE_CAUSE))  # an exit makes torchrun end the rest
                return
    print(message, file=sys.stderr, flush=True)
    if store is not None:
        with suppress(RuntimeError):
            store.set("told", "")
