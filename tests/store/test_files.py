import subprocess
import sys

import pytest

from polymoe import UserError
from polymoe.store.files import atomic, discard, filling, write_text


def test_a_dead_writers_draft_is_cleared_and_a_live_ones_is_not(tmp_path):
    script = (
        "import os, pathlib, sys\nfrom polymoe.store.files import atomic\n"
        "with atomic(pathlib.Path(sys.argv[1])) as draft: draft.mkdir(); (draft / 'half').touch(); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "dead"], check=True)
    assert list(tmp_path.glob("dead*/half"))
    with atomic(tmp_path / "live") as draft:
        draft.write_text("whole")
        write_text(tmp_path / ("long" * 63), "other")
        discard(tmp_path / ("long" * 63))
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("live", "whole")]


def test_a_file_that_appears_during_a_write_stays(tmp_path):
    def write():
        with atomic(tmp_path / "out") as draft:
            draft.write_text("polymoe's")
            (tmp_path / "out").write_text("user")

    with pytest.raises(UserError, match="out: exists"):
        write()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user"]


@pytest.mark.parametrize("exists", [False, True])
def test_what_a_user_puts_into_the_folder_meanwhile_is_kept(tmp_path, exists):
    def write(out):
        with filling(out) as draft:
            (draft / "config.json").write_text("export")
            out.mkdir(exist_ok=True)
            (out / "config.json").write_text("user")

    if exists:
        (tmp_path / "out").mkdir()
    with pytest.raises(UserError):
        write(tmp_path / "out")
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["user"]
