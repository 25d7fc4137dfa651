"""Where a study is kept: a journal in the search's folder, or a database."""

from pathlib import Path
from typing import Any

from optuna.exceptions import OptunaError
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend
from sqlalchemy import make_url
from sqlalchemy.exc import SQLAlchemyError

from polymoe.errors import UserError, hide_passwords
from polymoe.tune.plan import Plan


def open_storage(plan: Plan) -> BaseStorage:
    if plan.settings.storage is None:
        # Optuna's own lock outlives a killed process.
        lock: Any = plan.folder.lock("journal")
        with lock:
            _drop_torn_line(plan.folder.journal)
        return JournalStorage(JournalFileBackend(str(plan.folder.journal), lock))
    try:
        url = make_url(plan.settings.storage)
        if "@" in (url.host or ""):
            raise ValueError("write an @ in the password as %40")
        if url.get_backend_name() == "sqlite":
            if url.database in (None, "", ":memory:"):
                raise ValueError("other processes cannot read a database in memory")
            url = url.set(database=str(plan.home / str(url.database)))
        return RDBStorage(url.render_as_string(hide_password=False), engine_kwargs={"pool_pre_ping": True})
    except (SQLAlchemyError, OptunaError, ImportError, RuntimeError, ValueError) as error:
        reason = without_password(str(error.__cause__ or error).strip().partition("\n")[0], plan)
        raise UserError(
            f"tune.storage: cannot open the database ({reason}). Give a URL such as postgresql://USER@HOST/NAME, and "
            "install its driver."
        ) from None


def without_password(text: str, plan: Plan) -> str:
    return hide_passwords(text, plan.settings.storage or "")


def _drop_torn_line(journal: Path) -> None:
    """The next line would join it, and make the whole file unreadable."""
    with journal.open("a+b") as file:
        file.seek(0)
        if not (content := file.read()).endswith(b"\n"):
            file.truncate(content.rfind(b"\n") + 1)
