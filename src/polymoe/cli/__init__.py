"""The `polymoe` command. Each command imports the library only once its arguments are known to be good."""

import io
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from polymoe import __version__
from polymoe.config import load_config
from polymoe.errors import UserError
from polymoe.store.files import to_json

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as train.lr=1e-4.")]
Best = Annotated[bool, typer.Option("--best", help="Use the checkpoint with the lowest eval loss, not the last.")]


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
) -> None:
    """Train a small MoE on text that ships with Python."""
    from polymoe.run.demo import write_demo

    train(write_demo(output), overrides)


@app.command()
def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train as the config says. The same command again resumes."""
    settings = load_config(config, overrides or ())
    from polymoe.run import training

    training.train(settings)


@app.command("eval")
def evaluate(
    config: ConfigFile,
    overrides: Overrides = None,
    checkpoint: Annotated[Path | None, typer.Option(metavar="RUN", help="Evaluate this run's model.")] = None,
    best: Best = False,
    json: Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")] = False,
) -> None:
    """Print each task's eval loss."""
    _require_run(best, checkpoint)
    settings = load_config(config, overrides or ())
    with redirect_stdout(sys.stderr):
        from polymoe.run.display import plain_console, scores_table
        from polymoe.run.evaluation import evaluate_config

        scores = evaluate_config(settings, checkpoint, best)
    if json:
        print(to_json({"tasks": scores}))
    else:
        plain_console().print(scores_table(scores))


@app.command()
def inspect(
    config: ConfigFile,
    overrides: Overrides = None,
    checkpoint: Annotated[Path | None, typer.Option(metavar="RUN", help="Inspect this run's model.")] = None,
    best: Best = False,
) -> None:
    """Show where the tasks conflict and which experts they use, without training."""
    _require_run(best, checkpoint)
    settings = load_config(config, overrides or ())
    from polymoe.run import inspection

    inspection.inspect(settings, checkpoint, best)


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
    """Write a run's model for stock transformers, with LoRA merged."""
    from polymoe.run.export import export as export_run

    step, obstacle = export_run(run, folder, adapter=adapter, best=best, bf16=bf16)
    print(f"Exported step {step} of {run} to {folder}")
    if obstacle is not None:
        print(
            f"No transformers class computes this model, because of {obstacle}. Load it with polymoe.load, or as a "
            "config's model.path."
        )


def _require_run(best: bool, checkpoint: Path | None) -> None:
    if best and checkpoint is None:
        raise UserError("--best: there is no run to choose from. Add --checkpoint RUN.")


def main() -> None:
    # transformers would put its own reports and bars in front of the one message that a mistake gets.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a run must not die of a character it cannot print
    try:
        app(prog_name="polymoe")
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
