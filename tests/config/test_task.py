import pytest

from polymoe.config import load_config
from polymoe.errors import UserError


def task(*overrides, **settings):
    tasks = {"main": {"train": "a.txt"}, "t": settings}
    return load_config({"model": {"path": "m"}, "tasks": tasks}, [f"tasks.t.{each}" for each in overrides]).tasks["t"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"text": "{text}"}, "has no records"),
        ({"train": []}, r"train: found \[\]. Give a file, a folder, a pattern or a list"),
        ({"train": ["a.txt", {"hub": "a/b"}]}, "Give a file, a folder"),
        ({"eval": "a.txt", "weight": 2}, "'weight', but without 'train' it is only watched"),
        ({"eval": "a.txt", "target": {"loss": 1}}, "'target', but without 'train' it is only watched"),
        ({"train": "a.txt", "text": "{text}", "system": "Hi."}, "a document has no system prompt"),
    ],
)
def test_mistakes(settings, message):
    with pytest.raises(UserError, match=f"tasks.t.*{message}"):
        task(**settings)


def test_overrides_need_no_second_pair_of_quotes():
    given = task("train=*.csv", "eval=[a.csv, b/*.csv]", "system=Rule #1: answer as {json}")
    assert [path.name for path in (given.train, *given.eval)] == ["*.csv", "a.csv", "*.csv"]
    assert given.system == "Rule #1: answer as {json}"


def test_a_system_prompt_is_not_cut_at_a_hash(tmp_path):
    (path := tmp_path / "c.yaml").write_text("tasks:\n  t:\n    system: You are agent #1 here\n")
    with pytest.raises(UserError, match="line 3: YAML takes '#1 here' for a comment"):
        load_config(path)
