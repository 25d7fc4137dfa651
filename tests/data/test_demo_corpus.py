from transformers import AutoTokenizer

from polymoe.config import TaskConfig
from polymoe.data import prepare_tasks
from polymoe.data.demo_corpus import write_demo_corpus


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_demo_corpus_is_repeatable_and_fits_128_tokens(tmp_path):
    folder = tmp_path / "first"
    section = write_demo_corpus(folder)
    assert write_demo_corpus(tmp_path / "second") == section
    assert contents(folder) == contents(tmp_path / "second")

    tokenizer = AutoTokenizer.from_pretrained(folder / "tokenizer")
    assert (len(tokenizer), tokenizer.eos_token_id, tokenizer.chat_template) == (1024, 0, None)
    assert tokenizer.decode(tokenizer("def f():\n    return '字'")["input_ids"]) == "def f():\n    return '字'"

    config = {name: TaskConfig(**task | {"train": folder / task["train"]}) for name, task in section.items()}
    tasks = prepare_tasks(config, tokenizer, seq_len=128, cache=tmp_path / "cache")
    assert [task.name for task in tasks] == ["code", "docs", "docstrings", "unicode"]
    for task in tasks:
        assert task.train.num_targets > 25_000
        assert len(task.eval) > 30
        assert task.train.num_truncated + task.train.num_dropped < len(task.train) / 100
