import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from polymoe.config import TaskConfig
from polymoe.data import prepare_tasks, token_store
from polymoe.errors import UserError
from tests.helpers.texts import CHATML, PAIR, TOKENIZER, byte_tokenizer, jsonl, marked


def numbered(count):
    return "q,a\n" + "".join(f"{number},x\n" for number in range(count))


def numbers(store):
    return [int(text.partition("«")[0]) for text in marked(store)]


@pytest.fixture
def builds(monkeypatch):
    """One item for each time that a source is tokenised."""
    folders, write_store = [], token_store.write_store

    def counted(folder, items):
        folders.append(folder)
        time.sleep(0.02)
        write_store(folder, items)

    monkeypatch.setattr(token_store, "write_store", counted)
    return folders


def test_the_held_out_split_is_spread_and_in_file_order(write, prepare):
    task = prepare(write("a.csv", numbered(400)), **PAIR, holdout=0.1)
    held = numbers(task.eval)
    assert len(held) == 40
    assert held == sorted(held)
    assert {number // 100 for number in held} == {0, 1, 2, 3}
    assert sorted(held + numbers(task.train)) == list(range(400))


def test_max_examples_samples_every_class_of_a_sorted_file(write, prepare):
    path = write("a.csv", numbered(500))
    held, sample = (numbers(prepare(path, **PAIR, holdout=0.2, max_eval_examples=most).eval) for most in (None, 10))
    assert (len(sample), set(sample) <= set(held)) == (10, True)
    assert {number // 100 for number in sample} == {0, 1, 2, 3, 4}


def test_the_split_does_not_move_with_the_wording_or_the_length(write, prepare):
    path = write("a.csv", numbered(400))
    held = numbers(prepare(path, **PAIR, holdout=0.1).eval)
    assert numbers(prepare(path, prompt=" {q}", response="{a}!", holdout=0.1).eval) == held
    assert numbers(prepare(path, **PAIR, holdout=0.1, seq_len=3).eval) == [number for number in held if number < 100]


def test_pieces_and_identical_records_stay_on_one_side(write, prepare):
    documents = [{"id": index, "text": letter * 20} for index, letter in enumerate("abcdfghi" * 3)]
    task = prepare(write("a.jsonl", jsonl(*documents)), holdout=0.5, seq_len=6)
    train, held = ({text[0] for text in marked(store)} for store in (task.train, task.eval))
    assert (len(train), len(held), train & held) == (4, 4, set())


@pytest.mark.parametrize(
    ("count", "holdout", "sizes"),
    [(1, 0.5, (1, 0)), (2, 0.01, (1, 1)), (2, 0.99, (1, 1)), (9, 0, (9, 0)), (100, 0.5, (80, 20))],
)
def test_held_out_size(write, prepare, monkeypatch, count, holdout, sizes):
    monkeypatch.setattr("polymoe.data.holdout.MAX_HELD_OUT_RECORDS", 20)
    task = prepare(write("a.csv", numbered(count)), **PAIR, holdout=holdout)
    assert (len(task.train), len(task.eval)) == sizes


def test_dropped_records_do_not_empty_a_side(write, prepare):
    path = write("a.csv", numbered(2) + "".join(f"{number},\n" for number in range(50)))
    task = prepare(path, **PAIR, holdout=0.01)
    assert (len(task.train), len(task.eval), task.train.num_dropped + task.eval.num_dropped) == (1, 1, 50)


def test_by_default_nothing_is_cut_and_documents_are_split(write, prepare):
    pairs = prepare(write("a.csv", f"q,a\n{'q' * 600},a\nq,{'a' * 900}\n"), **PAIR, context=902).train
    assert (pairs.lengths.tolist(), pairs.num_truncated, pairs.num_dropped) == ([602, 902], 0, 0)
    path = write("a.txt", "x" * 600)
    assert prepare(path, context=902).train.lengths.tolist() == [512, 90]
    assert prepare(path, context=400).train.lengths.tolist() == [400, 202]


def test_an_example_past_the_context_is_refused_unless_seq_len_is_set(write, prepare):
    path = write("a.csv", f"q,a\nq,x\nq,{'a' * 900}\n")
    prepare(path, **PAIR, context=902)
    with pytest.raises(UserError, match=r"a.csv, line 3: has 902 tokens, .* 901\. .*train.seq_len"):
        prepare(path, **PAIR, context=901)
    assert prepare(path, **PAIR, context=901, seq_len=2000).train.lengths.tolist() == [3, 902]


def test_examples_know_their_records(write, prepare):
    task = prepare(write("a.csv", "q,a\n0,\n" + numbered(40).removeprefix("q,a\n0,x\n")), **PAIR, holdout=0.2)
    assert [store.kept_rows.tolist() for store in (task.train, task.eval)] == [numbers(task.train), numbers(task.eval)]


def test_eval_only_does_not_open_the_train_file(write, prepare, tmp_path):
    task = prepare(
        tmp_path / "absent.csv", eval=write("e.csv", numbered(5)), **PAIR, eval_only=True, max_eval_examples=3
    )
    assert (len(task.train), numbers(task.eval), task.eval.num_targets) == (0, [0, 1, 2], 6)


@pytest.mark.parametrize("last", ["absent.csv", "a.jsonl"])
def test_all_tasks_are_checked_before_any_is_tokenised(write, tmp_path, builds, last):
    write("a.jsonl", jsonl({"other": 1}))
    config = {"a": TaskConfig(train=write("a.txt", "fine")), "b": TaskConfig(train=tmp_path / last, **PAIR)}
    with pytest.raises(UserError, match=last):
        prepare_tasks(config, TOKENIZER, seq_len=8, cache=tmp_path / "cache")
    assert builds == []


def test_a_copy_of_a_file_shares_its_entry_and_fingerprint(write, prepare, builds):
    first = prepare(write("a.csv", numbered(9)), **PAIR)
    second = prepare(write("b.csv", numbered(9)), **PAIR, weight=3)
    assert len(builds) == 1
    other_format = prepare(write("c.tsv", numbered(9).replace(",", "\t")), **PAIR)
    assert first.train.fingerprint == second.train.fingerprint == other_format.train.fingerprint


def test_whatever_changes_the_examples_changes_the_fingerprint(write, prepare):
    path = write("a.csv", numbered(20))
    changes = [
        {},
        {"seq_len": 3},
        {"holdout": 0.2},
        {"prompt": "{q}?"},
        {"prompt": "{q}{a}", "response": "{a}"},
        {"tokenizer": byte_tokenizer(bos=True)},
        {"tokenizer": byte_tokenizer(CHATML)},
        {"tokenizer": byte_tokenizer("!" + CHATML)},
    ]
    fingerprints = [prepare(path, **PAIR | change).train.fingerprint for change in changes]
    before = path.stat()
    write("a.csv", numbered(20).replace("7,x", "7,y"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    fingerprints.append(prepare(path, **PAIR).train.fingerprint)
    assert len(set(fingerprints)) == len(changes) + 1


@pytest.mark.parametrize("name", ["tokens.bin", "is_target.bin", "rows.bin", "origins.bin", "manifest.json"])
@pytest.mark.parametrize(
    "damage", [lambda data: data[:-3], lambda data: data[::-1], None], ids=["cut", "mixed", "gone"]
)
def test_a_damaged_entry_is_rebuilt(write, prepare, tmp_path, builds, name, damage):
    path = write("a.csv", numbered(3))
    expected = marked(prepare(path, **PAIR).train)
    (file,) = (tmp_path / "cache").rglob(name)
    data = file.read_bytes()
    file.unlink()
    if damage:
        file.write_bytes(damage(data))
    assert marked(prepare(path, **PAIR).train) == expected
    assert len(builds) == 2


def test_simultaneous_preparations_build_once(write, prepare, builds):
    path = write("a.csv", numbered(50))
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: prepare(path, **PAIR, tokenizer=byte_tokenizer()), range(3)))
    assert len(builds) == 1
    assert [numbers(task.train) for task in results] == [list(range(50))] * 3


def test_a_failed_build_leaves_no_entry(write, prepare, tmp_path):
    with pytest.raises(UserError, match="line 602"):
        prepare(write("a.csv", numbered(600) + "short\n"), **PAIR)
    assert list((tmp_path / "cache").rglob("*.bin")) == []


def test_a_file_that_changes_while_it_is_read_is_refused(write, prepare, monkeypatch):
    write_store = token_store.write_store
    monkeypatch.setattr(token_store, "write_store", lambda *args: (write("a.csv", numbered(4)), write_store(*args)))
    with pytest.raises(UserError, match="changed while it was read"):
        prepare(write("a.csv", numbered(3)), **PAIR)


def test_an_unwritable_cache_names_its_setting(write, prepare):
    write("cache", "a file in the way")
    with pytest.raises(UserError, match=r"cache: cannot write to .* set 'cache'"):
        prepare(write("a.txt", "text"))


@pytest.mark.parametrize("eval_only", [False, True])
def test_a_watched_task_has_only_eval_examples(write, prepare, eval_only):
    task = prepare(None, eval=write("e.csv", numbered(3)), holdout=0.05, eval_only=eval_only, **PAIR)
    assert (task.is_watched, len(task.train), numbers(task.eval), list(task.sources)) == (True, 0, [0, 1, 2], ["eval"])


def test_a_shared_question_is_known_under_another_system_prompt(write, tmp_path):
    config = {
        "a": TaskConfig(train=write("a.csv", numbered(9)), system="One.", holdout=0, **PAIR),
        "b": TaskConfig(eval=write("b.csv", "q,a\n3,y\n77,y\n"), system="Two.", **PAIR),
    }
    assert prepare_tasks(config, byte_tokenizer(CHATML), cache=tmp_path / "cache")[1].num_overlapping == 1
