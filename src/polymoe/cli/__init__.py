"""The `polymoe` command. Each command imports the library only once its arguments are known to be good."""

import io
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from polymoe import __version__
from polymoe.cli.arguments import Best, Commands, ConfigFile, Overrides, require_run
from polymoe.cli.evaluation import evaluate, predict
from polymoe.cli.processes import Nproc, fail, is_rank, on_ranks
from polymoe.cli.search import Ray, train_on_ray, tune
from polymoe.config import Config, load_config
from polymoe.errors import UserError
from polymoe.ranks.launch import RankFailed

app = typer.Typer(
    cls=Commands, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)


@app.callback(invoke_without_command=True)
def polymoe(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Train Mixture-of-Experts models on several tasks at once."""
    if version:
        print(__version__)
        raise typer.Exit


@app.command()
def demo(
    overrides: Overrides = None,
    output: Annotated[Path, typer.Option(help="The run folder.")] = Path("runs/demo"),
    nproc: Nproc = 1,
) -> None:
    """Train a small MoE on text that ships with Python."""
    from polymoe.run.demo import write_demo

    train(write_demo(output), overrides, nproc)


@app.command()
def train(
    config: ConfigFile,
    overrides: Overrides = None,
    nproc: Nproc = 1,
    ray: Ray = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check and show the plan, without loading weights.")
    ] = False,
) -> None:
    """Train as the config says. The same command again resumes."""
    settings = load_config(config, overrides or ())
    if dry_run and (ray is not None or is_rank()):
        raise UserError("--dry-run: it plans for this host alone. Run it with --nproc, without --ray or torchrun.")
    if dry_run:
        from polymoe.run.forecast.dry_run import dry_run as show_plan

        show_plan(settings, nproc)
    elif ray is None:
        on_ranks(nproc, _train, settings)
    else:
        train_on_ray(ray, nproc, settings)


def _train(config: Config) -> None:
    from polymoe.run.train import train as training

    training.train(config)


app.command("eval")(evaluate)
app.command()(predict)


@app.command()
def inspect(
    config: ConfigFile,
    overrides: Overrides = None,
    checkpoint: Annotated[Path | None, typer.Option(metavar="RUN", help="Inspect this run's model.")] = None,
    best: Best = False,
    nproc: Nproc = 1,
) -> None:
    """Show where the tasks conflict and which experts they use, without training."""
    require_run(best, checkpoint)
    on_ranks(nproc, _inspect, load_config(config, overrides or ()), checkpoint, best)


def _inspect(config: Config, run: Path | None, best: bool) -> None:
    from polymoe.run import inspect as inspection

    inspection.inspect(config, run, best)


app.command()(tune)


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Several are compared side by side.")],
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="By default, in the first run.")] = None,
) -> None:
    """Write a run's findings and figures as one HTML file."""
    from polymoe.report import write_report

    print(f"The report is {write_report(runs, output)}")


@app.command()
def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    adapter: Annotated[bool, typer.Option("--adapter", help="Write only the LoRA adapter, for PEFT.")] = False,
    best: Best = False,
    bf16: Annotated[bool, typer.Option("--bf16", help="Half the size; rounding changes the losses a little.")] = False,
) -> None:
    """Write a run's model as its base with the trained weights, and check it."""
    from polymoe.run.export import export as export_run

    step, obstacle, notes = export_run(run, folder, adapter=adapter, best=best, bf16=bf16)
    print(f"Exported step {step} of {run} to {folder}, and checked it against the trained model.")
    for note in notes:
        print(note)
    if obstacle is not None:
        print(
            f"No transformers class computes this model, because of {obstacle}. Load it with polymoe.load, or as a "
            "config's model.path."
        )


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
