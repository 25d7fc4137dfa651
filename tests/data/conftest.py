import pytest

from polymoe.config import TaskConfig
from polymoe.data import prepare_tasks
from tests.helpers.texts import TOKENIZER


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def prepare(tmp_path):
    """Prepares one task, named t. Nothing is held out unless asked."""

    def prepare(train, *, tokenizer=TOKENIZER, **settings):
        names = ("seq_len", "context", "max_eval_examples", "eval_only", "stop_tokens")
        options = {name: settings.pop(name) for name in names if name in settings}
        tasks = {"t": TaskConfig(train=train, **{"holdout": 0} | settings)}
        return prepare_tasks(tasks, tokenizer, cache=tmp_path / "cache", **options)[0]

    return prepare
