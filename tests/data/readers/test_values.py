"""A cell reaches the example as its file has it."""

import copy
import json
from decimal import Decimal

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from polymoe.data.records import as_json
from polymoe.errors import UserError
from tests.helpers.texts import CHATML, PAIR, byte_tokenizer, jsonl, marked, read

NUMBERS = ["4.50", "4.5", "1e3", "0.00001", "12345678901234567.89", "1e400", "-0", "7", '[1.10, {"é": 2E-2}]']


def answers(task):
    return [text.removeprefix("?«").removesuffix("<eos>»") for text in marked(task.train)]


@pytest.mark.parametrize(("name", "layout", "between"), [("a.jsonl", "{}", "\n"), ("a.json", "[{}]", ",")])
def test_json_numbers_stay_as_written(write, prepare, name, layout, between):
    content = layout.format(between.join(f'{{"q": "?", "a": {number}}}' for number in NUMBERS))
    assert answers(prepare(write(name, content), **PAIR)) == NUMBERS


def test_a_written_number_is_still_a_number(write):
    line = '{"price": 4.50, "more": [1e3, true, null, "4.50"]}'
    (record,) = copy.deepcopy(read(write("a.jsonl", line)))
    assert (record["price"] * 2, f"{record['price']}", f"{record['price']:.1f}") == (9, "4.50", "4.5")
    assert record == json.loads(json.dumps(record)) == json.loads(line)
    assert as_json(record) == line


@pytest.mark.parametrize(
    ("value", "kind", "text"),
    [
        (4.2, pa.float32(), "4.2"),
        (0.1, pa.float16(), "0.1"),
        (0.1 + 0.2, pa.float64(), "0.30000000000000004"),
        (Decimal("0.00000010"), pa.decimal128(12, 8), "0.00000010"),
        ([4.2, None], pa.large_list(pa.float32()), "[4.2, null]"),
        ([("k", 4.2)], pa.map_(pa.string(), pa.float32()), '[["k", 4.2]]'),
        ({"x": [Decimal("4.50")]}, pa.struct({"x": pa.list_(pa.decimal128(5, 2), 1)}), '{"x": [4.50]}'),
    ],
)
def test_parquet_numbers_have_the_digits_of_their_type(tmp_path, prepare, value, kind, text):
    pq.write_table(pa.table({"q": ["?"], "a": pa.array([value], kind)}), tmp_path / "a.parquet")
    assert answers(prepare(tmp_path / "a.parquet", **PAIR)) == [text]


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="this version of datasets has no Json feature")
@pytest.mark.parametrize("settings", [PAIR, {"messages": "messages"}], ids=["pairs", "chats"])
def test_json_features_give_the_examples_of_the_jsonl(write, prepare, tmp_path, monkeypatch, settings):
    messages = [{"role": "user", "content": "Sky?"}, {"role": "assistant", "content": "blue", "weight": 1}]
    records = [{"q": "?", "a": answer, "messages": messages} for answer in ("Lima", 2, {"x": None})]
    features = {"q": datasets.Value("string"), "a": datasets.Json(), "messages": datasets.List(datasets.Json())}
    dataset = datasets.Dataset.from_list(records, datasets.Features(features))
    dataset.to_parquet(tmp_path / "a.parquet")
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: {"train": dataset})
    sources = write("a.jsonl", jsonl(*records)), tmp_path / "a.parquet", "org/set"
    plain, *others = (marked(prepare(it, tokenizer=byte_tokenizer(CHATML), **settings).train) for it in sources)
    assert others == [plain, plain]
    assert ("«Lima<" if settings is PAIR else "«blue<") in plain[0]


def test_a_broken_json_cell_names_its_place(tmp_path):
    pq.write_table(pa.table({"a": pa.array(["1", "{oops"], pa.json_())}), tmp_path / "a.parquet")
    with pytest.raises(UserError, match=r"a.parquet, row 2: the column 'a' is not valid JSON"):
        read(tmp_path / "a.parquet")
