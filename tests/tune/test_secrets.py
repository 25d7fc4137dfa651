import pytest

from polymoe import UserError
from polymoe.errors import brief

URL = "postgresql://someone:hun.ter2@db/studies"


@pytest.mark.parametrize(
    "arguments",
    [
        ["tune", "CONFIG", f"tune.storage:{URL}"],
        ["tune", "CONFIG", f"tune.storage:{URL}?sslmode=require"],
        ["tune", "CONFIG", "tune.storage", URL],
        ["tune", "CONFIG", "tune.storage:postgresql://db/x?password=hun.ter2"],
        ["tune", "CONFIG", f"tune.storage=[{URL}]", "tune.space.train.lr=[1]"],
        ["train", "CONFIG", f"train.steps={URL}"],
        ["train", URL],
        ["report", f"tune.storage={URL}"],
        ["export", "run", "out", f"tune.storage={URL}"],
    ],
)
def test_no_message_shows_a_password(project, command, arguments):
    status, output, errors = command(*(project.config if word == "CONFIG" else word for word in arguments))
    assert (status, "hun" in output + errors, "ter2" in output + errors) == (2, False, False), errors


def test_other_text_stays_as_it_is():
    for text in ("a.jsonl, line 3: write to me@example.org", "http://host:80/a", "train.lr: found '@'"):
        assert str(UserError(text)) == text
    assert "ter2" not in brief({"storage": [URL]})
