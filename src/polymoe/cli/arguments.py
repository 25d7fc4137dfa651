"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from polymoe.errors import UserError

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as train.lr=1e-4.")]
Best = Annotated[bool, typer.Option("--best", help="Use the checkpoint with the lowest eval loss, not the last.")]


def require_run(best: bool, checkpoint: Path | None) -> None:
    if best and checkpoint is None:
        raise UserError("--best: there is no run to choose from. Add --checkpoint RUN.")
