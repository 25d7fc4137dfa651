"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from polymoe.errors import UserError, hide_passwords

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as train.lr=1e-4.")]
Best = Annotated[bool, typer.Option("--best", help="Use the checkpoint with the lowest eval loss, not the last.")]


class Commands(TyperGroup):
    """The parser's own complaints quote arguments, which may hold a password."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            if isinstance(message := vars(error).get("message"), str):
                vars(error)["message"] = hide_passwords(message)
            raise


def require_run(best: bool, checkpoint: Path | None) -> None:
    if best and checkpoint is None:
        raise UserError("--best: there is no run to choose from. Add --checkpoint RUN.")
