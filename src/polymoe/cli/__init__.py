"""The `polymoe` command parses arguments and prints."""

import io
import os
import sys

from polymoe.cli.running import fail
from polymoe.cli.subcommands import app
from polymoe.errors import UserError
from polymoe.ranks.launch import RankFailed


def main() -> None:
    # transformers would put its own reports and bars in front of the one message that a mistake gets.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a run must not die of a character it cannot print
    try:
        app(prog_name="polymoe")
    except Exception as error:
        fail(error, f"error: {error}" if isinstance(error, UserError | OSError | RankFailed) else None)
