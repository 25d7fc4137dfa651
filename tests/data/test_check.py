import subprocess
import sys
from contextlib import nullcontext

import pytest

from polymoe.config import HubSource, TaskConfig
from polymoe.data.check import check_prompts, check_sources
from polymoe.data.task_source import TaskSource
from polymoe.errors import UserError
from tests.helpers.texts import PAIR

TABLE = "q,a\n" + "1,x\n" * 300


@pytest.fixture
def check(tmp_path):
    return lambda eval_only=False, **task: check_sources({"t": TaskConfig(**task)}, tmp_path / "cache", eval_only)


def test_it_needs_no_slow_import(write, tmp_path):
    program = (
        "import pathlib, sys; from polymoe.config import TaskConfig; from polymoe.data.check import check_sources\n"
        "check_sources({'t': TaskConfig(train=sys.argv[1], max_examples=1)}, pathlib.Path(sys.argv[2]))\n"
        "assert not {'torch', 'transformers', 'datasets'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program, write("a.txt", "text"), tmp_path / "cache"], check=True)


@pytest.mark.parametrize("most", [None, 5])
def test_a_mistake_in_the_last_record_is_found(write, check, most):
    check(train=write("a.csv", TABLE), max_examples=most, **PAIR)
    with pytest.raises(UserError, match=r"a.csv, line 302"):
        check(train=write("a.csv", TABLE + "short\n"), max_examples=most, **PAIR)


def test_files_that_have_passed_are_not_read_again(write, check, monkeypatch):
    check(train=(path := write("a.csv", TABLE)), **PAIR)
    monkeypatch.delattr(TaskSource, "check_records")
    check(train=path, **PAIR)


def test_it_opens_only_what_is_needed_and_at_hand(write, check, tmp_path):
    check(train=HubSource(hub="no/such"), eval=(path := write("a.csv", TABLE)), **PAIR)
    check(eval_only=True, train=tmp_path / "absent.csv", eval=path, **PAIR)
    with pytest.raises(UserError, match=r"tasks.t.eval: .* does not exist"):
        check(eval=tmp_path / "absent.csv", **PAIR)


@pytest.mark.parametrize(
    ("train", "evaluated", "task", "is_refused"),
    [
        (".", "b.csv", "watched", True),
        ("*.csv", ["b.csv"], "watched", True),
        ("a.csv", "*.csv", "t", True),
        ("a.csv", ".", "t", True),
        ("*.csv", "b.csv", "t", False),
        ("*.csv", "*.csv", "t", False),
        (["a.csv", "b.csv"], "b.csv", "watched", False),
    ],
)
def test_no_folder_or_pattern_takes_in_a_file_of_the_other_side(write, tmp_path, train, evaluated, task, is_refused):
    write("data/a.csv", TABLE)
    folder = write("data/b.csv", TABLE).parent
    tasks = {"t": {"train": train}}
    tasks.setdefault(task, {})["eval"] = evaluated
    tasks = {name: TaskConfig.model_validate(keys | PAIR, context={"folder": folder}) for name, keys in tasks.items()}
    message = rf"tasks.t.train: includes .*[ab].csv, which tasks.{task}.eval evaluates"
    with pytest.raises(UserError, match=message) if is_refused else nullcontext():
        check_sources(tasks, tmp_path / "cache")


def test_prompts(write, tmp_path):
    check_prompts(write("a.anything", "text"))
    with pytest.raises(UserError, match=r"PROMPTS: .* does not exist"):
        check_prompts(tmp_path / "absent.csv")
    with pytest.raises(UserError, match="the archive is damaged"):
        check_prompts(write("a.csv.gz", TABLE))
