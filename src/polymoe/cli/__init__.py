"""The `polymoe` command parses arguments and prints. Its errors all end here."""

import io
import os
import sys
import threading
import time
import traceback
from contextlib import suppress
from datetime import timedelta
from typing import NoReturn

from polymoe.cli.heap import restart_without_heap_gaps
from polymoe.cli.subcommands import app, is_rank
from polymoe.errors import UserError, hide_passwords
from polymoe.ranks.launch import RankFailed
from polymoe.ranks.processes import exit_at_once

_SECONDS_FOR_THE_CAUSE = 5
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")


def main() -> None:
    if sys.argv[1:2] == ["train"]:
        restart_without_heap_gaps()
    # transformers would put its own reports and bars in front of the one message that a mistake gets.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # Tensors of changing sizes would otherwise leave gaps in a GPU's memory. Other systems lack the option, and warn.
    if sys.platform == "linux" and not any(name in os.environ for name in _ALLOCATOR_VARIABLES):
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a run must not die of a character it cannot print
    try:
        app(prog_name="polymoe")
    except SystemExit as ending:
        # After a signal, Python would still wait for the thread of a checkpoint that the user has given up on.
        if isinstance(ending.code, int) and ending.code > 128 and sum(not t.daemon for t in threading.enumerate()) > 1:
            exit_at_once(ending.code)
        raise
    except Exception as error:
        if is_rank():
            _fail_as_rank(error)
        if not isinstance(error, UserError | OSError | RankFailed):
            raise
        print(hide_passwords(f"error: {error}"), file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)


def _fail_as_rank(error: Exception) -> NoReturn:
    """Of a job's ranks, only the first to fail speaks."""
    from polymoe.ranks.collectives import LostRank

    message = f"error: {error}"
    if isinstance(error, LostRank):
        time.sleep(_SECONDS_FOR_THE_CAUSE)  # the rank that has failed should be the one to speak
    elif not isinstance(error, UserError):
        message = f"error: Rank {os.environ['RANK']} failed:\n{''.join(traceback.format_exception(error)).rstrip()}"
    _print_once(hide_passwords(message))
    exit_at_once(2 if isinstance(error, UserError) else 1)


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
