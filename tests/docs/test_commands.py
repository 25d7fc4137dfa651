"""Runs the manual's commands as they are written, but on a tiny model and for two steps."""

import io
import json
import runpy
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from polymoe.config import dump_yaml
from polymoe.config.yaml_text import parse_yaml
from tests.docs.manual import blocks, commands
from tests.helpers.projects import WORDS
from tests.helpers.texts import CHATML, byte_tokenizer, jsonl
from tests.helpers.tiny import some_tokens, tiny_model

WALKTHROUGH, FINE_TUNE = "docs/walkthrough.md", "docs/guides/fine-tune.md"


@pytest.fixture(autouse=True)
def _beside_a_tiny_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_model("granitemoe", max_position_embeddings=256).save_pretrained("model")
    byte_tokenizer(CHATML).save_pretrained("model")


@pytest.fixture
def follow(command):
    """Runs a page's polymoe commands in their order."""

    def run(name):
        for program, *arguments in commands(name):
            if program == "polymoe":
                status, _, error = command(*arguments)
                assert status == 0, error

    return run


def write_config(name, file):
    config = parse_yaml(blocks(name, "yaml")[0], name)
    config["model"]["path"] = "model"
    config["train"] = config.get("train", {}) | {"steps": 2, "tokens_per_step": 256, "device": "cpu"}
    Path(file).write_text(dump_yaml(config))


def write_data():
    (chat,) = map(json.loads, blocks("docs/guides/chats.md", "json"))
    others = [[{"role": "user", "content": word}, {"role": "assistant", "content": "a tree"}] for word in WORDS]
    Path("chats.jsonl").write_text(jsonl(chat, *({"messages": messages} for messages in others)))
    for table in ("tickets.csv", "math.csv"):
        Path(table).write_text("question,answer\n" + "".join(f"{word}?,yes\n" for word in WORDS))
    Path("questions.csv").write_text("question\nlime?\n")
    Path("questions.jsonl").write_text(jsonl({"question": "lime?"}))


def assert_trained(export):
    before, after = (AutoModelForCausalLM.from_pretrained(name)(some_tokens()).logits for name in ("model", export))
    assert not torch.equal(before, after)


def test_the_walkthrough_ends_in_a_model_that_takes_its_request(follow):
    Path("make_data.py").write_text(blocks(WALKTHROUGH, "python")[0])
    runpy.run_path("make_data.py")
    write_config(WALKTHROUGH, "shop.yaml")
    follow(WALKTHROUGH)
    assert Path("runs/shop/report.html").exists()

    # The server needs packages that polymoe does not, so the request goes straight to the export.
    (request,) = (json.loads(words[-1]) for words in commands(WALKTHROUGH) if words[0] == "curl")
    export = request["model"]
    assert_trained(export)
    prompt = AutoTokenizer.from_pretrained(export).apply_chat_template(
        request["messages"], add_generation_prompt=True, return_tensors="pt"
    )
    written = AutoModelForCausalLM.from_pretrained(export).generate(**prompt, max_new_tokens=2)
    assert written.shape[1] > prompt["input_ids"].shape[1]


def test_the_readme_fine_tunes(command, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b""), encoding="utf-8"))
    write_data()
    write_config("README.md", "config.yaml")
    for words in commands("README.md"):
        if words[0] == "polymoe" and words[1] != "demo":
            assert command(*words[1:])[0] == 0
    assert_trained("my-model")


def test_the_guide_chats(command, monkeypatch):
    write_data()
    write_config(FINE_TUNE, "config.yaml")
    assert (
        command("train", "config.yaml", "output=runs/first")[0] == command("export", "runs/first", "my-model")[0] == 0
    )
    for _, *words in commands("docs/guides/chat.md"):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"lime?"), encoding="utf-8"))
        arguments = ["model" if "granite" in word else word for word in words]
        status, answer, error = command(*arguments, "--max-new-tokens", 2)
        assert (status, answer[-1:]) == (0, "\n"), error


def test_the_guide_fine_tunes(follow):
    write_data()
    write_config(FINE_TUNE, "config.yaml")
    follow(FINE_TUNE)
    assert json.loads(Path("answers.jsonl").read_text())["example"] == {"question": "lime?"}
    assert_trained("my-model")


@pytest.mark.parametrize("guide", ["evaluate", "export", "monitor", "resume", "go-on", "prune"])
def test_a_guide_goes_on_from_a_run(guide, follow, command):
    write_data()
    write_config(FINE_TUNE, "config.yaml")
    for run in ["first"] if guide == "go-on" else ["first", "second"]:
        assert command("train", "config.yaml", f"output=runs/{run}")[0] == 0
    follow(f"docs/guides/{guide}.md")
