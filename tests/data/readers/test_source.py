import csv
import io
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from polymoe.config import load_config
from polymoe.data import records
from polymoe.errors import UserError
from tests.helpers.texts import PAIR, jsonl, marked, read

CLEAN = ["é, 1«x<eos>»", "b«y<eos>»"]
ROWS = [{"q": "é, 1", "a": "x"}, {"q": "b", "a": "y"}]
CSV = 'q,a\n"é, 1",x\nb,y\n'


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("a.csv", CSV, {}),
        ("UPPER.CSV", CSV, {}),
        ("bom.csv", "\ufeff" + CSV, {}),
        ("bom_utf8.csv", "\ufeff" + CSV, {"encoding": "UTF8"}),
        ("crlf.csv", CSV.replace("\n", "\r\n"), {}),
        ("cr.csv", CSV.replace("\n", "\r"), {}),
        ("semicolons.csv", "q;a\né, 1;x\nb;y", {}),
        ("quoted_semicolons.csv", 'sep=;\n"q";"a"\n"é, 1";"x"\n"b";"y"', {}),
        ("header.csv", CSV.replace("q,a", " Q , A"), {}),
        ("empty_rows.csv", '\n,\nq,a\n\n"é, 1",x\n , \nb,y\n,\n', {}),
        ("title.csv", "My export,\n\n" + CSV, {}),
        ("empty_columns.csv", ',q,a,,\n0,"é, 1",x,,\n1,b,y\n', {}),
        ("joined.csv", 'q,a\n"é, 1",x\n\ufeffq,a\nb,y\n', {}),
        ("cp1252.csv", CSV.encode("cp1252"), {"encoding": "cp1252"}),
        ("utf16.csv", CSV.encode("utf-16"), {"encoding": "utf-16"}),
        ("named_twice.csv", CSV, {"columns": ["q", "a"]}),
        ("a.dat", "q~a\né, 1~x\nb~y", {"format": "csv", "delimiter": "~"}),
        ("spaced.csv", 'a, q\nx, "é, 1"\ny, b\n', {}),
        ("quoted_header.tsv", '"q"\t"a"\n"é, 1"\t"x"\nb\ty\n', {}),
        ("a.tsv", "q\ta\né, 1\tx\nb\ty\n", {}),
        ("headless.tsv", "é, 1\tx\r\nb\ty\r\n", {"columns": ["q", "a"]}),
        ("quoted.tsv", 'q\ta\n"é, 1"\t"x"\nb\ty\n', {"format": "csv", "delimiter": "\\t"}),
        ("a.jsonl", "\ufeff" + jsonl(*ROWS).replace("\n", "\r\n\r\n"), {}),
        ("keys.jsonl", jsonl({"Q ": "é, 1", "A": "x"}, {"a": "y", "q": "b", "other": None}), {}),
        ("a.json", json.dumps(ROWS, indent=2), {}),
        ("lines.json", jsonl(*ROWS), {}),
        ("joined.json", "".join("\ufeff" + jsonl(row) for row in ROWS), {}),
        ("joined.jsonl", "".join("\ufeff" + jsonl(row) for row in ROWS), {}),
        ("from_a_table.jsonl", jsonl(*({"\ufeffq": row["q"], "a": row["a"]} for row in ROWS)), {}),
        ("utf16.jsonl", ("\ufeff" + jsonl(*ROWS)).encode("utf-16-be"), {"encoding": "utf-16-be"}),
        ("cp1252.json", json.dumps(ROWS, ensure_ascii=False).encode("cp1252"), {"encoding": "cp1252"}),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_files_as_people_save_them(write, prepare, name, content, settings):
    assert marked(prepare(write(name, content), **PAIR, **settings).train) == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "q,anwser\n1,2\n", r"a.csv, line 1: no column 'a'; found 'q', 'anwser'"),
        ("a.csv", "hello,there\n1,2\n", r"line 1: .*if the file has no header, set 'columns'"),
        ("a.csv", "Export,May\nq,a\n1,2\n", r"line 1: .*If that line is a title, remove it"),
        ("a.csv", 'q,a\n"two\nlines",x\none, too,many\n', r"a.csv, line 4: found 3 cells"),
        ("a.csv", "q,a\n1,2\nshort\n", r"line 3: found 1 cells"),
        ("a.csv", 'q,a\n1,2\n"open,3\n4,5\n', r"line 3: not valid CSV"),
        ("a.csv", "q,a,a\n1,2,3\n", r"line 1: the column 'a' appears twice"),
        ("a.csv", "q,A, a\n1,2,3\n", r"line 2: 'a' could mean any of 'A', ' a'"),
        ("a.csv", "q,a\n", r"tasks.t.train: .*a.csv holds no records"),
        ("a.csv", "", r"holds no records"),
        ("a.csv", b"q,a\n" + b"1,2\n" * 5000 + b"caf\xe9,3\n", r"line 5002: not utf-8 text.*'encoding'"),
        ("a.csv", CSV.encode("utf-16"), r"line 1: not utf-8 text.*utf-16"),
        ("a.csv", "q,a\n1,2\n".encode("utf-16-le"), r"line 1: found a NUL.*utf-16"),
        ("a.tsv", 'q\ta\n"say ""hi"""\tx\n', r"line 2: .* is quoted as in CSV"),
        ("a.tsv", 'q\ta\n"two\nlines"\tx\n', r"line 2: .* is quoted as in CSV"),
        ("a.jsonl", jsonl(*ROWS) + '{"q": "cut', r"a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", json.dumps(ROWS), r"line 1: found \[.*'format: json'"),
        ("a.jsonl", jsonl(*ROWS, {"q": "c"}), r"line 3: no column 'a'; found 'q'"),
        ("a.jsonl", jsonl(*ROWS, {"q": "c", "a": None}), r"line 3: found null in column 'a'"),
        ("a.jsonl", '{"q": "c", "a": NaN}', r"line 1: found NaN in column 'a'"),
        ("a.jsonl", '{"q": "c", "a": "1", "a": "2"}', r"line 1: .*the key 'a' appears twice"),
        ("a.jsonl", '{"q": "c", "a": "\\ud83d"}', r"line 1: .*half of a character"),
        ("a.jsonl", "[" * 100_000, r"line 1: .*nested too deeply"),
        ("a.jsonl", '{"q": "1", "a": "2"} {"q": "3", "a": "4"}', r"line 1: not valid JSON \(Extra data"),
        ("a.json", b'[{"q": "1",\n"a": "caf\xe9"}]', r"a.json, line 2: not utf-8 text.*'encoding'"),
        ("a.txt", b"one\n\ncaf\xe9", r"a.txt, line 3: not utf-8 text.*'encoding'"),
        ("a.json", '[\n{"q": "1", "a": "2"},\n{"q": "1",\n "a": oops}]', r"a.json, line 4: not valid JSON"),
        ("a.json", '[\n{"q": "1", "a": "2"}\n', r"line 3: found the end of the file where ',' or ']' belongs"),
        ("a.json", json.dumps(ROWS) * 2, r"line 1: .* where the end of the file belongs"),
        ("a.json", '["text"]', r"line 1: found 'text', not an object"),
        ("a.json", "[]", r"holds no records"),
        ("a.parquet", "q,a\n", r"a.parquet: not a readable Parquet file"),
        ("a.xlsx", "", r"tasks.t.train: cannot tell the format"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_broken_file_names_the_place_and_the_cause(write, prepare, name, content, message):
    with pytest.raises(UserError, match=message):
        prepare(write(name, content), **PAIR)


def test_a_missing_file_suggests_its_neighbour(write, prepare, tmp_path):
    write("train.csv", CSV)
    with pytest.raises(UserError, match=r"tasks.t.eval: .*trian.csv does not exist. Did you mean 'train.csv'"):
        prepare(tmp_path / "train.csv", eval=tmp_path / "trian.csv", **PAIR)


@pytest.mark.parametrize(("key", "value"), [("encoding", "utf-9"), ("encoding", "hex"), ("delimiter", "tab")])
def test_reading_settings_are_checked_with_the_config(key, value):
    with pytest.raises(UserError, match=f"tasks.t.{key}: found '{value}'"):
        load_config({"model": {"path": "m"}, "tasks": {"t": {"train": "a.csv", key: value}}})


def test_cells_are_never_interpreted(write):
    cells = ["NA", "null", "007", '"Go," she said', '"Hi."', " 1e3 ", "true", "a\\tb", "x\u2028y"]
    expected = [{"q": cell, "a": "-"} for cell in cells]
    assert read(write("a.tsv", "".join(f"{cell}\t-\n" for cell in cells)), columns=["q", "a"]) == expected
    assert read(write("a.csv", "q,a\nNA,007\nnull,1.50\n")) == [{"q": "NA", "a": "007"}, {"q": "null", "a": "1.50"}]


def test_an_explicit_tsv_format_keeps_all_quotes(write):
    assert read(write("a.tsv", '"a ""b"""\t"c"\n'), format="tsv", columns=["q", "a"]) == [
        {"q": '"a ""b"""', "a": '"c"'}
    ]


def test_rows_with_different_nested_keys_gain_no_nulls(write, tmp_path):
    rows = [{"m": [{"x": 1}]}, {"m": [{"y": "2024-01-01"}]}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert read(write("a.jsonl", jsonl(*rows))) == rows
    assert read(write("a.json", json.dumps(rows))) == rows
    assert read(tmp_path / "a.parquet") == rows


_CELL = st.text(st.sampled_from('ab7 é字",;\t\r\n\\{}[]\u2028\x85'), max_size=12)


@given(st.lists(st.fixed_dictionaries({"q": _CELL, "a": _CELL.map("x{}".format)}), min_size=1, max_size=8))
def test_any_text_survives_each_format(tmp_path_factory, rows):
    folder = tmp_path_factory.mktemp("formats")
    table = io.StringIO()
    csv.writer(table).writerows([["q", "a"], *((row["q"], row["a"]) for row in rows)])
    (folder / "a.csv").write_bytes(table.getvalue().encode())
    (folder / "a.json").write_bytes(json.dumps(rows, ensure_ascii=False, indent=1).encode())
    (folder / "a.jsonl").write_bytes("\n".join(json.dumps(row, ensure_ascii=False) for row in rows).encode())
    pq.write_table(pa.Table.from_pylist(rows), folder / "a.parquet")
    for name in ("a.json", "a.jsonl", "a.parquet"):
        assert read(folder / name, ["q", "a"]) == rows
    # In a table, a line break in a cell is one of the file's line ends, and changes with them.
    with_line_feeds = [{key: re.sub(r"\r\n?", "\n", cell) for key, cell in row.items()} for row in rows]
    assert read(folder / "a.csv", ["q", "a"]) == with_line_feeds


def test_a_json_array_is_read_through_a_moving_window(write, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_CHARS", 50)
    rows = [{"q": "x" * (number % 30)} for number in range(200)]
    text = json.dumps(rows, indent=1).replace("},", "}" + " " * 120 + ",", 3)
    assert read(write("a.json", text)) == rows
    with pytest.raises(UserError, match="line 602: found the end of the file"):
        read(write("a.json", text[:-1]))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", jsonl({"text": "a"}, {"text": "x" * 500})),
        ("a.json", '[{"text": "a"},\n{"text": "' + "x" * 500 + '"}]'),
        ("a.json", '[{"text": "a"},\n{"text": [' + "1," * 500 + "1]}]"),
        ("a.csv", 'text\n"' + "x\n" * 500 + '"\n'),
        ("a.csv", "text\n" + '"x\n",' * 500),
        ("a.txt", "\n" + "x\n" * 500),
    ],
    ids=lambda value: value[:7],
)
def test_a_record_past_the_limit_is_refused(write, prepare, monkeypatch, name, content):
    monkeypatch.setattr(records, "MAX_RECORD_CHARS", 100)
    with pytest.raises(UserError, match="line 2: a record is past the limit of 100 characters"):
        prepare(write(name, content))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_json_may_be_nested_100_levels_deep(write, prepare, name):
    def nested(lists):
        return write(name, '\n{"text": ' + "[" * lists + "1" + "]" * lists + "}")

    assert len(prepare(nested(99)).train[0]) == 2 * 99 + 2
    with pytest.raises(UserError, match=r"line 2: .*the limit is 100 levels"):
        prepare(nested(100))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ([("q", ["1"]), ("a", ["2"]), ("a", ["3"])], r"a.parquet: the column 'a' appears twice"),
        ([("q", ["1", None]), ("a", ["2", None])], r"a.parquet, row 2: found null in column 'a'"),
        ([("q", ["1"]), ("a", [b"2"])], r"row 1: found binary data in column 'a'"),
        ([("q", ["1"]), ("a", pa.array([2**31 - 1], pa.date32()))], r"not a readable Parquet file"),
        ([("q", ["1"]), ("a", ["x" * 101])], r"row 1: a record is past the limit of 100 characters"),
    ],
)
def test_mistakes_in_parquet_files(prepare, tmp_path, monkeypatch, columns, message):
    monkeypatch.setattr(records, "MAX_RECORD_CHARS", 100)
    names, cells = zip(*columns, strict=True)
    pq.write_table(pa.table(list(map(pa.array, cells)), names=list(names)), tmp_path / "a.parquet")
    with pytest.raises(UserError, match=message):
        prepare(tmp_path / "a.parquet", **PAIR)


def test_blank_lines_separate_documents(write):
    path = write("a.txt", "\ufeff\r\n  one\r\ntwo \r\n \t\r\n\r\n\ufeffthree")
    assert read(path) == [{"text": "  one\ntwo "}, {"text": "three"}]
