import pytest

SOURCE = """
import pathlib, polymoe
pathlib.Path(__file__).with_name("ran").touch()

def score(texts, records):
    return {}

class Mine(polymoe.BalanceMethod):
    uses_gradients = False
"""
METRIC, METHOD = "tasks.sums.generate.metric=mine.py:score", "balance.method=mine.py:Mine"


def test_a_dry_run_runs_none_of_the_configs_code(project, command):
    (project.folder / "mine.py").write_text(SOURCE)
    status, output, _ = command("train", project.config, METRIC, METHOD, "--dry-run")
    assert (status, "a new run would start" in output, (project.folder / "ran").exists()) == (0, True, False)


@pytest.mark.parametrize(
    ("override", "more", "message"),
    [
        (METRIC + "s", "", "has no function or class 'scores'. Did you mean 'score'?"),
        (METHOD, "def broken(:", "mine.py cannot be read as Python"),
        ("balance.method=gone.py:Mine", "", "gone.py does not exist"),
    ],
)
def test_it_finds_the_mistakes_that_the_text_shows(project, command, override, more, message):
    (project.folder / "mine.py").write_text(SOURCE + more)
    status, _, errors = command("train", project.config, override, "--dry-run")
    assert (status, message in errors, (project.folder / "ran").exists()) == (2, True, False)
