import bz2
import gzip
import hashlib
import io
import lzma
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from polymoe.errors import UserError
from tests.helpers.texts import PAIR, jsonl, marked, read

ROWS = [{"q": hashlib.sha256(bytes([number])).hexdigest(), "a": "é"} for number in range(150)]
LINES = jsonl(*ROWS).encode()


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), buffer := io.BytesIO())
    return buffer.getvalue()


STREAMS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}


def packed(kind, name, content):
    return zipped({name: content}) if kind == "zip" else STREAMS[kind](content)


@pytest.mark.parametrize("kind", [*STREAMS, "zip"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_a_compressed_file_reads_like_the_plain_one(write, kind, name):
    table = "\ufeffq;a\r\n" + "".join(f"{row['q']};é\r\n" for row in ROWS)
    content = {"a.jsonl": LINES, "a.csv": table.encode(), "a.parquet": parquet(ROWS)}[name]
    assert read(write(f"{name}.{kind}", packed(kind, name, content)), ["q", "a"]) == ROWS


@pytest.mark.parametrize("kind", STREAMS)
def test_joined_streams_are_all_read_or_refused(write, kind):
    one = STREAMS[kind](LINES)
    assert read(write(f"a.jsonl.{kind}", one + one)) == ROWS * 2
    with pytest.raises(UserError, match="the archive is damaged"):
        read(write(f"a.jsonl.{kind}", one + b"?" + one[1:]))


DAMAGE = {
    "cut": lambda data: data[: len(data) * 9 // 10],
    "zeroed": lambda data: data[: len(data) // 2] + bytes(300) + data[len(data) // 2 + 300 :],
    "empty": lambda _: b"",
    "a web page": lambda _: b"<html>404</html>",
}


@pytest.mark.parametrize("kind", [*STREAMS, "zip"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_archive_is_named_as_such(write, prepare, tmp_path, kind, damage):
    write(f"data/1.jsonl.{kind}", data := packed(kind, "a.jsonl", LINES))
    path = write(f"data/2.jsonl.{kind}", DAMAGE[damage](data))
    for source in (path, tmp_path / "data"):
        with pytest.raises(UserError, match=rf"2.jsonl.{kind}\S*: the archive is damaged.* download it again"):
            prepare(source, **PAIR)


def test_a_broken_record_in_a_whole_archive_has_its_line(write, prepare):
    with pytest.raises(UserError, match=r"a.jsonl.gz, line 151: not valid JSON"):
        prepare(write("a.jsonl.gz", gzip.compress(LINES + b"{oops\n")), **PAIR)


def test_a_zip_is_a_folder(write, prepare):
    members = {
        "set/README.md": "About.",
        "set/train.csv": "q,a\n1,x\n",
        "set/test.csv": "q,a\n2,y\n",
        "__MACOSX/set/._train.csv": b"\0",
    }
    path = write("a.zip", zipped(members))
    task = prepare(path, eval=path, **PAIR)
    assert (marked(task.train), marked(task.eval)) == (["1«x<eos>»"], ["2«y<eos>»"])
    assert read(path / "set" / "test.csv") == read(path / "set" / "te*") == [{"q": "2", "a": "y"}]


def test_another_kind_of_archive_is_to_be_unpacked(write, prepare):
    with pytest.raises(UserError, match=r"a.tar.gz from its name. Unpack it"):
        prepare(write("a.tar.gz", gzip.compress(LINES)), **PAIR)


def test_a_plain_file_has_the_digest_that_stored_runs_know(write, prepare):
    path = write("data/a.jsonl", LINES)
    for source in (path, [path], path.parent):
        assert prepare(source, **PAIR).sources == {"train": f"jsonl:{hashlib.sha256(LINES).hexdigest()}"}
