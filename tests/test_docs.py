"""Runs the code in the docs. test_doc_text.py checks the rest."""

import json

import torch
from transformers import AutoModelForCausalLM

from polymoe.config import dump_yaml
from polymoe.config.yaml_text import parse_yaml
from polymoe.nn.block import find_blocks
from tests.helpers.projects import WORDS, Project
from tests.helpers.ranks import run_ranks
from tests.helpers.texts import byte_tokenizer, jsonl
from tests.helpers.tiny import some_tokens, tiny_model
from tests.integrations.test_trainer import make_trainer
from tests.manual import PAGES, all_blocks, blocks, commands, page
from tests.monitor.oracle import Text

# The tests that run each page's Python. One test runs all of a page's blocks; several run one each.
RUN_BY = {
    "README.md": ["tests/test_docs.py::test_the_readme_runs"],
    "docs/balancing.md": ["tests/balance/test_page.py::test_its_code_runs"],
    "docs/evaluation.md": ["tests/test_docs.py::test_the_evaluation_page_runs"],
    "docs/layer.md": ["tests/nn/moe/test_routers.py::test_the_manual_runs_and_covers_every_option_and_statistic"],
    "docs/library.md": ["tests/test_docs.py::test_the_library_page_runs"],
    "docs/monitor.md": ["tests/test_docs.py::test_the_monitor_page_runs"],
    "docs/parallel.md": ["tests/test_docs.py::test_the_parallel_page_runs"],
    "docs/search.md": [
        "tests/tune/test_search.py::test_the_search_page_runs",
        "tests/tune/test_ray.py::test_the_documented_trainable_runs",
    ],
}
CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</t>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)


def test_no_block_goes_untested():
    assert {(name, kind) for name in PAGES for kind, _ in all_blocks(name) if kind not in ("sh", "yaml")} == {
        (name, "python") for name in RUN_BY
    }
    for name, tests in RUN_BY.items():
        assert len(tests) in (1, len(blocks(name, "python")))
        for file, function in (test.split("::") for test in tests):
            assert f"\ndef {function}(" in page(file)


def test_the_readme_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(Project(tmp_path).folder)
    names = {"name": "model"}
    exec("\n".join(blocks("README.md", "python")), names)
    model = names["model"]
    model(tokens := some_tokens(), labels=tokens).loss.backward()
    assert all(weight.grad is not None for weight in find_blocks(model)[0].experts.module.lora.parameters())


def test_the_commands_that_fine_tune_a_model_run(tmp_path, monkeypatch, command):
    """As written, but for a tiny model and a few short steps."""
    monkeypatch.chdir(tmp_path)
    tiny_model("granitemoe").save_pretrained("model")
    byte_tokenizer(CHAT_TEMPLATE).save_pretrained("model")
    chats = [[{"role": "user", "content": word}, {"role": "assistant", "content": "a tree"}] for word in WORDS]
    (tmp_path / "chats.jsonl").write_text(jsonl(*({"messages": chat} for chat in chats)))
    (tmp_path / "tickets.csv").write_text("question,answer\n" + "".join(f"{word}?,yes\n" for word in WORDS))
    (tmp_path / "questions.csv").write_text("question\nlime?\n")
    config = parse_yaml(blocks("docs/training.md", "yaml")[0], "training.md")
    config["model"]["path"] = "model"
    config["train"] |= {"steps": 2, "tokens_per_step": 128, "device": "cpu"}
    (tmp_path / "config.yaml").write_text(dump_yaml(config))

    for _, *arguments in commands(blocks("docs/training.md", "sh")[0]):
        status, _, error = command(*arguments)
        assert status == 0, error
    assert (tmp_path / "runs/first/report.html").exists()
    assert json.loads((tmp_path / "answers.jsonl").read_text())["example"] == {"question": "lime?"}
    before, after = (AutoModelForCausalLM.from_pretrained(name)(some_tokens()).logits for name in ("model", "my-model"))
    assert not torch.equal(before, after)


def test_the_library_page_runs(tmp_path, monkeypatch):
    Project(tmp_path)
    (tmp_path / "my-moe").symlink_to("model")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(blocks("docs/library.md", "python")), names)
    assert names["summary"]["status"] == "finished"
    assert (tmp_path / "my-adapter/adapter_model.safetensors").exists()


def test_the_monitor_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, model = Text(), tiny_model("mixtral", num_hidden_layers=4)
    batch = {"input_ids": text.tokens, "labels": text.targets}
    names = {"model": model, "steps": [[(batch, text.task_ids % 2)]] * 4, "trainer": make_trainer(tmp_path)}
    names["optimizer"] = torch.optim.SGD(model.parameters(), lr=0.01)
    names["losses_of"] = lambda model, batch: model(batch["input_ids"]).logits[..., :2].square().mean(1).unbind(-1)
    exec("\n".join(blocks("docs/monitor.md", "python")), names)
    assert "This rests on 4 measured steps" in (tmp_path / "report.html").read_text()
    assert (tmp_path / "polymoe/report.html").exists()
    assert names["result"].tasks == ["reward", "value"]
    assert names["result"].norms("model.layers.3.mlp").min() > 0


def test_the_evaluation_page_runs():
    names = {}
    exec("\n".join(blocks("docs/evaluation.md", "python")), names)
    assert names["metrics"] == names["metric"](names["predict"](names["dataset"]), names["dataset"])
    assert names["score"](["it is 7", "no"], [{"answer": "7"}] * 2) == {"contains_answer": 0.5}


def parallel_page():
    model = tiny_model("mixtral")
    names = {"model": model, "steps": [[some_tokens(width=5 + torch.distributed.get_rank())] * 2] * 2}
    exec("\n".join(blocks("docs/parallel.md", "python")), names)
    return names["norm"].item(), len(model.model.layers[0].mlp.experts.down_proj)


def test_the_parallel_page_runs():
    first, second = run_ranks(2, parallel_page)
    assert first == second
    assert first[0] > 0
    assert first[1] == 2
