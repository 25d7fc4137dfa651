"""`polymoe eval` and `polymoe predict`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from polymoe.cli.arguments import Best, ConfigFile, Overrides, require_run
from polymoe.cli.processes import Nproc, on_ranks
from polymoe.config import Config, load_config
from polymoe.store.versioned import to_json

Checkpoint = Annotated[Path | None, typer.Option(metavar="RUN", help="Use this run's model.")]


def evaluate(
    config: ConfigFile,
    overrides: Overrides = None,
    checkpoint: Checkpoint = None,
    best: Best = False,
    json: Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")] = False,
    predictions: Annotated[
        Path | None, typer.Option(metavar="FILE", help="By default, evaluation/predictions.jsonl in the output folder.")
    ] = None,
    nproc: Nproc = 1,
) -> None:
    """Print each task's eval loss, and the scores of those that generate."""
    require_run(best, checkpoint)
    scores = on_ranks(nproc, _evaluate, load_config(config, overrides or ()), checkpoint, best, predictions)
    if scores is not None and json:
        print(to_json({"tasks": scores}))
    elif scores is not None:
        from polymoe.run.output.console import plain_console, scores_table

        plain_console().print(scores_table(scores))


def _evaluate(config: Config, *args: Any) -> dict[str, Any]:
    from polymoe.run.evaluate.commands import evaluate_config

    return evaluate_config(config, *args)


def predict(
    config: ConfigFile,
    prompts: Annotated[Path, typer.Argument(metavar="PROMPTS", help="Records with the columns of a task's prompt.")],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The JSON Lines file to write.")],
    overrides: Overrides = None,
    task: Annotated[str | None, typer.Option(metavar="NAME", help="By default, the one that fits the records.")] = None,
    checkpoint: Checkpoint = None,
    best: Best = False,
    nproc: Nproc = 1,
) -> None:
    """Answer unlabelled prompts with greedy decoding."""
    require_run(best, checkpoint)
    settings = load_config(config, overrides or ())
    if (count := on_ranks(nproc, _predict, settings, prompts.absolute(), out, task, checkpoint, best)) is not None:
        print(f"Wrote {count:,} prediction{'s' * (count != 1)} to {out}")


def _predict(config: Config, *args: Any) -> int:
    from polymoe.run.evaluate.commands import predict_file

    return predict_file(config, *args)
