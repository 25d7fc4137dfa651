"""Parses each command's arguments and prints its result. The library is imported only once they are good."""

import os
import pkgutil
import re
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from polymoe import __version__
from polymoe.cli.streams import printing_to_stderr
from polymoe.config import Config, load_config
from polymoe.errors import UserError, hide_passwords, require
from polymoe.ranks.launch import launch
from polymoe.store.versioned import to_json
from polymoe.tune.spec import SearchSpec

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as train.lr=1e-4.")]
Best = Annotated[bool, typer.Option("--best", help="Use the checkpoint with the lowest eval loss, not the last.")]
FromRun = Annotated[Path | None, typer.Option(metavar="RUN", help="Use this run's model.")]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
Nproc = Annotated[int, typer.Option(metavar="N", min=1, help="Run N ranks on this host, one for each GPU.")]
Ray = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="Run the ranks on Ray: 'local' starts it, 'auto' or HOST:PORT joins it."),
]


class _PasswordHidingGroup(TyperGroup):
    """The parser's own complaints quote arguments, which may hold a password."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            if isinstance(message := vars(error).get("message"), str):
                vars(error)["message"] = hide_passwords(message)
            raise


app = typer.Typer(
    cls=_PasswordHidingGroup,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.callback(invoke_without_command=True)
def polymoe(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Train Mixture-of-Experts models on several tasks at once."""
    if version:
        print(__version__)
        raise typer.Exit


@app.command("demo")
def demo_command(
    overrides: Overrides = None,
    output: Annotated[Path, typer.Option(help="The run folder.")] = Path("runs/demo"),
    nproc: Nproc = 1,
) -> None:
    """Train a small MoE on text that ships with Python."""
    from polymoe.run.demo import write_demo

    train_command(write_demo(output), overrides, nproc)


@app.command("train")
def train_command(
    config: ConfigFile,
    overrides: Overrides = None,
    nproc: Nproc = 1,
    ray: Ray = None,
    is_dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check and show the plan, without loading weights.")
    ] = False,
) -> None:
    """Train as the config says. The same command again resumes."""
    settings = load_config(config, overrides or ())
    if is_dry_run and (ray is not None or is_rank()):
        raise UserError("--dry-run: it plans for this host alone. Run it with --nproc, without --ray or torchrun.")
    _check_data(settings)
    if is_dry_run:
        from polymoe.run.forecast.dry_run import dry_run

        dry_run(settings, nproc)
    elif ray is None:
        _on_ranks(nproc, "polymoe.run.train.train:train", settings)
    else:
        _refuse_torchrun("--ray")
        require("ray", "ray", "--ray")
        from polymoe.tune.ray_train import train_on_ray

        train_on_ray(ray, nproc, settings)


@app.command("eval")
def eval_command(
    config: ConfigFile,
    overrides: Overrides = None,
    checkpoint: FromRun = None,
    best: Best = False,
    json: Json = False,
    predictions: Annotated[
        Path | None, typer.Option(metavar="FILE", help="By default, evaluation/predictions.jsonl in the output folder.")
    ] = None,
    nproc: Nproc = 1,
) -> None:
    """Print each task's eval loss, and the scores of those that generate."""
    _require_run(best, checkpoint)
    settings = load_config(config, overrides or ())
    _check_data(settings, eval_only=True)
    scores = _on_ranks(nproc, "polymoe.run.evaluate.commands:evaluate_config", settings, checkpoint, best, predictions)
    if scores is not None and json:
        print(to_json({"tasks": scores}))
    elif scores is not None:
        from polymoe.run.output.console import plain_console, scores_table

        plain_console().print(scores_table(scores))


@app.command("predict")
def predict_command(
    config: ConfigFile,
    prompts: Annotated[Path, typer.Argument(metavar="PROMPTS", help="Records with the columns of a task's prompt.")],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The JSON Lines file to write.")],
    overrides: Overrides = None,
    task: Annotated[str | None, typer.Option(metavar="NAME", help="By default, the one that fits the records.")] = None,
    checkpoint: FromRun = None,
    best: Best = False,
    nproc: Nproc = 1,
) -> None:
    """Answer unlabelled prompts with greedy decoding."""
    _require_run(best, checkpoint)
    settings = load_config(config, overrides or ())
    _check_data(prompts.absolute())
    arguments = prompts.absolute(), out, task, checkpoint, best
    if (count := _on_ranks(nproc, "polymoe.run.evaluate.commands:predict_file", settings, *arguments)) is not None:
        print(f"Wrote {count:,} prediction{'s' * (count != 1)} to {out}")


@app.command("chat")
def chat_command(
    model: Annotated[str, typer.Argument(metavar="MODEL_OR_RUN", help="A hub name, a model, a run or an export.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as train.device=cpu.")
    ] = None,
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The system prompt. By default, the one that a run trained with.")
    ] = None,
    task: Annotated[
        str | None, typer.Option(metavar="NAME", help="Ask with this task's system prompt, prompt and experts.")
    ] = None,
    think: Annotated[
        bool | None, typer.Option(help="Switch reasoning on or off, if the chat template can.", show_default=False)
    ] = None,
    best: Best = False,
    max_new_tokens: Annotated[int | None, typer.Option(metavar="N", min=1, help="The longest answer.")] = None,
) -> None:
    """Talk to a model. Each line is a message, also from a pipe."""
    if is_rank():
        raise UserError("chat: runs in one process, but RANK and WORLD_SIZE are set. Start it without torchrun.")
    from polymoe.cli.chat import chat

    chat(model, overrides or (), system=system, task=task, think=think, best=best, max_new_tokens=max_new_tokens)


@app.command("inspect")
def inspect_command(
    config: ConfigFile,
    overrides: Overrides = None,
    checkpoint: Annotated[Path | None, typer.Option(metavar="RUN", help="Inspect this run's model.")] = None,
    best: Best = False,
    json: Json = False,
    nproc: Nproc = 1,
) -> None:
    """Show where the tasks conflict and which experts they use, without training."""
    _require_run(best, checkpoint)
    settings = load_config(config, overrides or ())
    _check_data(settings)
    if not json:
        _on_ranks(nproc, "polymoe.run.inspect:inspect", settings, checkpoint, best)
        return
    with printing_to_stderr():
        figures = _on_ranks(nproc, "polymoe.run.inspect:inspect_to_json", settings, checkpoint, best)
    if figures is not None:
        print(to_json(figures))


@app.command("tune")
def tune_command(
    config: ConfigFile,
    overrides: Overrides = None,
    nproc: Nproc = 1,
    ray: Ray = None,
    debug: Annotated[bool, typer.Option("--debug", help="Run one trial in this process, for breakpoints.")] = False,
) -> None:
    """Search the config's tune.space, and write best.yaml. The same command again resumes."""
    _refuse_torchrun("tune")
    spec = SearchSpec.of(load_config(config, overrides or ()), Path(config), nproc)
    if ray is not None and not debug:
        require("ray", "ray", "--ray")  # first, since this extra includes the other
    require("optuna", "tune", "tune")
    _check_data(spec.config)
    from polymoe.tune.search import debug_trial, search

    if debug:
        debug_trial(spec)
    else:
        search(spec, ray)


@app.command("report")
def report_command(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Several are compared side by side.")],
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="By default, in the first run.")] = None,
) -> None:
    """Write a run's findings and figures as one HTML file."""
    from polymoe.report import write_report

    print(f"The report is {write_report(runs, output)}")


@app.command("export")
def export_command(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    adapter: Annotated[bool, typer.Option("--adapter", help="Write only the LoRA adapter, for PEFT.")] = False,
    best: Best = False,
    bf16: Annotated[bool, typer.Option("--bf16", help="Half the size; rounding changes the losses a little.")] = False,
) -> None:
    """Write a run's model as its base with the trained weights, and check it."""
    from polymoe.run.export import export

    step, obstacle, notes = export(run, folder, adapter=adapter, best=best, bf16=bf16)
    print(f"Exported step {step} of {run} to {folder}, and checked it against the trained model.")
    for note in notes:
        print(note)
    if obstacle is not None:
        print(
            f"No transformers class computes this model, because of {obstacle}. Load it with polymoe.load, or as a "
            "config's model.path."
        )


@app.command("prune")
def prune_command(
    config: ConfigFile,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    overrides: Overrides = None,
    keep: Annotated[
        float, typer.Option(metavar="SHARE", help="The most to keep of the routed experts' weights.")
    ] = 0.5,
    checkpoint: Annotated[Path | None, typer.Option(metavar="RUN", help="Prune this run's model.")] = None,
    best: Best = False,
) -> None:
    """Write a smaller model for the config's tasks, with fewer and narrower experts."""
    if is_rank():
        raise UserError("prune: runs in one process, but RANK and WORLD_SIZE are set. Start it without torchrun.")
    if (override := re.match(r"(\w+)[^=/]*=", str(folder))) and override[1] in Config.model_fields:
        raise UserError(f"DIR: found {folder}, which is an override. Give the folder for the pruned model before it.")
    if not 0 < keep <= 1:
        raise UserError(f"--keep: found {keep:g}. Give a share above 0 and up to 1, such as 0.5 for half.")
    _require_run(best, checkpoint)
    settings = load_config(config, overrides or ())
    _check_data(settings)
    from polymoe.run.prune.prune import prune

    prune(settings, folder, keep, checkpoint, best)


def _check_data(data: Config | Path, eval_only: bool = False) -> None:
    """Reads a config's tasks or a file of prompts, so that a mistake in them does not wait for torch to be imported."""
    if is_rank():  # those read their files once they have met, and so fail together
        return
    from rich.console import Console

    from polymoe.data.check import check_prompts, check_sources

    with Console(stderr=True).status("Checking the data"):
        if isinstance(data, Path):
            check_prompts(data)
        else:
            check_sources(data.tasks, data.cache, eval_only)


def _on_ranks(nproc: int, function: str, config: Config, *args: Any) -> Any:
    """Calls `function(config, *args)` here, on `--nproc` new processes, or as one of the ranks of `torchrun`.

    It is given by name, so that a launcher need not import it. Only the process that has the console gets the result,
    and the others get None.
    """
    call = partial(_call_by_name, function, config, *args)
    if not is_rank():
        timeout = timedelta(seconds=config.parallel.timeout)
        return call() if nproc == 1 else launch(call, nproc, devices=config.train.device, timeout=timeout)
    if nproc > 1:
        raise UserError("--nproc: RANK and WORLD_SIZE make this process a rank already. Drop the flag, or unset them.")
    from polymoe.run.session import joined

    with joined(config) as world:
        result = call()
    return None if world.rank else result


def _call_by_name(function: str, *args: Any) -> Any:
    return pkgutil.resolve_name(function)(*args)


def is_rank() -> bool:
    return "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def _require_run(best: bool, checkpoint: Path | None) -> None:
    if best and checkpoint is None:
        raise UserError("--best: there is no run to choose from. Add --checkpoint RUN.")


def _refuse_torchrun(place: str) -> None:
    if is_rank():
        raise UserError(f"{place}: starts its own ranks, but RANK and WORLD_SIZE are set. Use --nproc, not torchrun.")
