import gzip
import json

import pytest

from polymoe.config import HubSource, dump_yaml, load_config
from polymoe.data.readers import files_on_disk, find_files
from polymoe.errors import UserError
from tests.helpers.texts import PAIR, jsonl, marked, read


@pytest.fixture
def found(write, tmp_path):
    """Writes the files, and returns the names of those that the source stands for."""

    def found(names, source="", side="train", has_format=False):
        for name in names.split():
            write(f"data/{name}", "")
        files = find_files(tmp_path / "data" / source, f"tasks.t.{side}", has_format)
        return " ".join(file.path.relative_to(tmp_path / "data").as_posix() for file in files)

    return found


@pytest.mark.parametrize(
    ("names", "train", "evaluated"),
    [
        ("10.csv 9.csv.gz sub/1.csv", "9.csv.gz 10.csv sub/1.csv", None),
        ("a.txt README.md LICENSE.txt .hidden.txt .git/a.txt load.py", "a.txt", None),
        ("a.json metadata.json dataset_info.json manifest.json stats.json _SUCCESS", "a.json", None),
        ("train.csv test.csv labels.txt", "train.csv", "test.csv"),
        ("my_train.csv my_test.csv MyDevSet.csv", "my_train.csv", "MyDevSet.csv"),
        ("train/1.csv train/2.csv val/1.csv", "train/1.csv train/2.csv", "val/1.csv"),
        (
            "d/train-00000-of-00001.csv d/test-00000-of-00001.csv",
            "d/train-00000-of-00001.csv",
            "d/test-00000-of-00001.csv",
        ),
        ("contest.csv latest.csv", "contest.csv latest.csv", None),
    ],
)
def test_a_folder_gives_the_data_of_its_split(found, names, train, evaluated):
    assert (found(names), found(names, side="eval")) == (train, evaluated or train)


@pytest.mark.parametrize(
    ("names", "source", "message"),
    [
        ("a.jsonl", "*.csv", r"tasks.t.train: the pattern .*\*.csv matches no data file; .* holds 'a.jsonl'"),
        ("1.csv 2.csv", "{1,2}.csv", "has braces"),
        ("README.md", "", "holds no data file; found 'README.md'"),
        ("a.csv b.jsonl", "", "holds several formats"),
        ("a.csv b.csv.part", "", "holds several formats"),
        ("a.csv a.csv.gz", "", "seem to be copies"),
        ("data.csv test.csv", "", r"has no train split; found test \(test.csv\)"),
        ("train.csv more.csv", "", "more.csv is not"),
        ("en/train.csv de/train.csv", "", "several subsets"),
        ("train.csv test.csv", "*.csv", "matches .*test.csv as well as .*train.csv"),
    ],
)
def test_a_source_that_is_empty_or_unclear_is_refused(found, names, source, message):
    with pytest.raises(UserError, match=message):
        found(names, source)


def test_a_format_does_not_make_data_of_everything(found):
    assert found("1.log 2.log README _SUCCESS", has_format=True) == "1.log 2.log"
    with pytest.raises(UserError, match="several formats"):
        found("load.py", has_format=True)


def test_patterns(found):
    assert found("a/10.csv a/2.csv a/b/1.csv a/.3.csv", "a/*.csv") == "a/2.csv a/10.csv"
    assert found("", "**/*.csv") == found("", "**") == "a/2.csv a/10.csv a/b/1.csv"
    assert found("[1].csv 1.csv", "[1].csv") == "[1].csv"


@pytest.mark.parametrize("held", ["held.csv", "test.csv"])
@pytest.mark.parametrize("source", ["", "*.csv"])
def test_a_folder_or_a_pattern_leaves_out_the_tasks_eval_files(write, prepare, held, source):
    folder = write("data/part.csv", "q,a\n1,x\n").parent
    task = prepare(folder / source, eval=write(f"data/{held}", "q,a\n2,y\n"), **PAIR)
    assert marked(task.train) == ["1«x<eos>»"]


def test_a_card_declares_the_splits(write, found):
    splits = "  - {split: train, path: a*}\n  - {split: test, path: [b.csv]}"
    write("data/README.md", f"---\nconfigs:\n- config_name: default\n  data_files:\n{splits}\n---\n")
    assert (found("a1.csv a2.csv b.csv"), found("", side="eval")) == ("a1.csv a2.csv", "b.csv")


def test_a_folder_of_save_to_disk(tmp_path, prepare):
    import datasets

    features = datasets.Features({"q": datasets.Value("string"), "a": datasets.ClassLabel(names=["no", "yes"])})
    rows = {"train": {"q": ["1", "2"], "a": [0, 1]}, "test": {"q": ["3"], "a": [1]}}
    splits = {name: datasets.Dataset.from_dict(columns, features) for name, columns in rows.items()}
    datasets.DatasetDict(splits).save_to_disk(path := tmp_path / "saved", num_shards={"train": 2, "test": 1})
    datasets.load_from_disk(path).filter(bool)  # leaves its result beside the shards
    task = prepare(path, eval=path, **PAIR)
    assert (marked(task.train), marked(task.eval)) == (["1«no<eos>»", "2«yes<eos>»"], ["3«yes<eos>»"])


def test_shards_give_the_examples_and_the_holdout_of_one_file(write, prepare, tmp_path):
    rows = [{"q": str(number), "a": "x"} for number in range(44)]
    whole = prepare(write("whole.jsonl", jsonl(*rows)), holdout=0.2, **PAIR)
    paths = [write(f"parts/{n}.jsonl.gz", gzip.compress(jsonl(*rows[4 * n : 4 * n + 4]).encode())) for n in range(12)]
    for source in (paths, tmp_path / "parts", tmp_path / "parts" / "*.gz"):
        task = prepare(source, holdout=0.2, **PAIR)
        assert (task.train.fingerprint, task.eval.fingerprint) == (whole.train.fingerprint, whole.eval.fingerprint)
    paths[5].unlink()
    assert len(prepare(tmp_path / "parts", **PAIR).train) == 40


def test_a_list_keeps_its_order_and_each_file_its_own_format(write):
    paths = [write("b.csv", "A ;q\r\nx;1\r\n"), write("a.json", json.dumps([{"q": "2", "a": "y"}]))]
    assert read([*paths, paths[0]], ["q", "a"]) == [{"A ": "x", "q": "1"}, {"q": "2", "a": "y"}]


@pytest.mark.parametrize("odd", [0, 1])
@pytest.mark.parametrize("extension", ["jsonl", "csv"])
def test_shards_whose_columns_differ_are_refused(write, prepare, odd, extension):
    def shards(*columns):
        tables = [dict.fromkeys(columns if number == odd else "qa", "x") for number in range(2)]
        texts = [f"{','.join(t)}\n{','.join(t.values())}\n" if extension == "csv" else jsonl(t) for t in tables]
        return [write(f"{number}.{extension}", text) for number, text in enumerate(texts)]

    with pytest.raises(
        UserError, match=rf"{1 - odd}.{extension}: has the columns 'q', 'a', but .*{odd}.{extension} has"
    ):
        prepare(shards("q", "a", "more"), **PAIR)
    with pytest.raises(UserError, match=rf"{odd}.{extension}.*'q', 'answer'"):
        prepare(shards("q", "answer"), **PAIR)


def test_a_column_that_records_have_only_when_needed_may_be_absent(write, prepare):
    records = [{"instruction": "a", "output": "b"}, {"instruction": "c", "input": "d", "output": "e"}]
    paths = [write(f"{n}.jsonl", jsonl(record)) for n, record in enumerate(records)]
    assert marked(prepare(paths).train) == ["a«b<eos>»", "c\nd«e<eos>»"]


def test_a_stored_config_finds_its_files_from_anywhere(write, tmp_path, monkeypatch):
    paths = [write(f"job [1]/{name}", "text") for name in ("a.txt", "parts/b.txt", "more/c.txt")]
    write("job [1]/job.yaml", "model: {path: m}\ntasks: {t: {train: [a.txt, parts, more/*.txt]}}")
    monkeypatch.chdir(tmp_path)
    stored = write("run/config.yaml", dump_yaml(load_config("job [1]/job.yaml").model_dump(mode="json")))
    monkeypatch.chdir(stored.parent)
    source = load_config(stored).tasks["t"].train
    assert [file.path for file in find_files(source, "tasks.t.train")] == files_on_disk(source) == paths
    assert files_on_disk(None) == files_on_disk(HubSource(hub="a/b")) == files_on_disk(tmp_path / "absent") == []
