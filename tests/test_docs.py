import re
from pathlib import Path

import torch
from pydantic import BaseModel

from polymoe.config import Config, LoraConfig, MoeConfig, TaskConfig, load_config
from polymoe.config.yaml_text import parse_yaml
from tests.integrations.test_trainer import make_trainer
from tests.monitor.oracle import Text
from tests.run.conftest import Project
from tests.tiny import tiny_model

ROOT = Path(__file__).parent.parent


def page(name):
    return (ROOT / name).read_text(encoding="utf-8")


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", page(name), flags=re.DOTALL)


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
    exec("\n".join(blocks("docs/monitor.md", "python")), names)
    assert "This rests on 4 measured steps" in (tmp_path / "report.html").read_text()
    assert (tmp_path / "polymoe/report.html").exists()


def test_the_readmes_config_is_valid():
    (text,) = blocks("README.md", "yaml")
    assert list(load_config(parse_yaml(text, "README.md")).tasks) == ["math", "chinese", "support", "plays"]


def test_every_config_key_is_documented():
    keys = {f"model.lora.{key}" for key in LoraConfig.model_fields}
    for name, field in Config.model_fields.items():
        is_section = isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel)
        keys |= {f"{name}.{key}" for key in field.annotation.model_fields} if is_section else {name}
    keys -= {"model.moe", "model.upcycle"}
    assert [key for key in MoeConfig.model_fields if f"`{key}`" not in page("docs/upcycling.md")] == []
    assert set(re.findall(r"^\| `([\w.]+)` \|", page("docs/training.md"), re.MULTILINE)) == keys - {
        "tasks",
        "model.lora",
    }
    assert [key for key in TaskConfig.model_fields if f"`{key}`" not in page("docs/data.md")] == []
