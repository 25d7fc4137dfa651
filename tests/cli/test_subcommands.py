import gzip
import json
import shutil
import subprocess
import sys

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

import polymoe
from polymoe.run import model_spec
from tests.helpers.projects import SUMS, At, Project, stop_at
from tests.helpers.texts import jsonl
from tests.helpers.tiny import tiny_model


def stock_loss(model, folder):
    """The sums task's eval loss, by nothing but transformers."""
    tokenizer, total, count = AutoTokenizer.from_pretrained(folder), 0.0, 0
    for record in SUMS[:5]:
        prompt = tokenizer(record["q"]).input_ids
        response = [*tokenizer(record["a"], add_special_tokens=False).input_ids, tokenizer.eos_token_id]
        loss = model(torch.tensor([prompt + response]), labels=torch.tensor([[-100] * len(prompt) + response])).loss
        total, count = total + loss.item() * len(response), count + len(response)
    return total / count


def test_eval_prints_only_json_and_equals_stock_transformers(project):
    arguments = [sys.executable, "-m", "polymoe", "eval", project.config, "--json"]
    tasks = json.loads(subprocess.run(arguments, capture_output=True, check=True).stdout)["tasks"]
    expected = stock_loss(AutoModelForCausalLM.from_pretrained(project.folder / "model"), project.folder / "model")
    assert tasks["sums"] == {"loss": pytest.approx(expected, abs=1e-5), "examples": 5, "tokens": 12}
    assert list(tasks) == ["sums", "words"]


def test_eval_of_the_last_and_best_checkpoints_equals_the_history(project, command):
    project.train(callbacks=[At(5, lambda run: run.model.model.norm.weight.data.neg_())])
    for flags, step in (([], 8), (["--best"], 4)):
        _, output, _ = command("eval", project.config, "--checkpoint", project.folder / "run", "--json", *flags)
        assert json.loads(output)["tasks"]["words"]["loss"] == project.metrics()[step]["eval/loss/words"]


def test_eval_takes_a_dense_model_and_a_limit(project, command):
    tiny_model("llama").save_pretrained(project.folder / "model")
    status, output, _ = command("eval", project.config, "eval.max_examples=2", "--json")
    assert (status, json.loads(output)["tasks"]["sums"]["examples"]) == (0, 2)


def test_a_full_run_exports_without_its_base_and_from_anywhere(project, command):
    after = project.train()["tasks"]["sums"]["after"]
    shutil.rmtree(project.folder / "model")
    run, exported = (project.folder / "run").rename(project.folder / "moved"), project.folder / "out/merged"
    assert command("export", run, exported)[0] == 0
    assert stock_loss(AutoModelForCausalLM.from_pretrained(exported), exported) == pytest.approx(after, abs=1e-5)
    assert "not an empty folder" in command("export", run, exported)[2]
    assert "has no adapter" in command("export", run, project.folder / "adapter", "--adapter")[2]
    command("export", run, project.folder / "small", "--bf16")
    assert AutoModelForCausalLM.from_pretrained(project.folder / "small").dtype == torch.bfloat16


def test_a_lora_run_exports_for_transformers_and_for_peft(project, command):
    after = project.train("model.lora={rank: 2, alpha: 6}")["tasks"]["sums"]["after"]
    merged, adapter = project.folder / "merged", project.folder / "adapter"
    command("export", project.folder / "run", merged)
    command("export", project.folder / "run", adapter, "--adapter")
    peft = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(project.folder / "model"), adapter)
    assert stock_loss(AutoModelForCausalLM.from_pretrained(merged), merged) == pytest.approx(after, abs=1e-5)
    assert stock_loss(peft, adapter) == pytest.approx(after, abs=1e-5)


@pytest.mark.parametrize("family", ["ernie4_5_moe", "deepseek_v3"])
def test_a_correction_bias_is_exported_whole_also_in_bf16(tmp_path, command, family):
    after = Project(tmp_path, family).train("train.steps=2", "train.balance_coefficient=0")["tasks"]["sums"]["after"]
    command("export", tmp_path / "run", tmp_path / "fp32")
    command("export", tmp_path / "run", tmp_path / "bf16", "--bf16")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "fp32")
    assert stock_loss(exported, tmp_path / "fp32") == pytest.approx(after, abs=1e-5)
    before, rounded = (load_file(tmp_path / folder / "model.safetensors") for folder in ("model", "bf16"))
    name = next(name for name in before if "correction_bias" in name)
    assert before[name].any()
    assert torch.equal(rounded[name], before[name])


def test_a_lora_run_moves_with_its_project_and_names_a_base_that_is_gone(tmp_path, command):
    (tmp_path / "old").mkdir()
    Project(tmp_path / "old").train("model.lora.rank=2", callbacks=stop_at(1))
    new = (tmp_path / "old").rename(tmp_path / "new")
    assert command("export", new / "run", new / "early")[0] == 0
    assert "Resuming after step 1" in command("train", new / "config.yaml", "model.lora.rank=2")[1]
    shutil.rmtree(new / "model")
    assert "run/config.yaml: the adapters' base" in command("export", new / "run", new / "late")[2]


def test_settings_that_do_not_fit_together_get_one_message(project, command):
    status, _, error = command("train", project.config, "model.config.num_experts_per_tok=9")
    assert (status, "fails on a short text" in error) == (2, True)
    GPT2Config(n_positions=8).save_pretrained(project.folder / "model")
    assert "train.seq_len: the model has only 8 positions" in command("eval", project.config)[2]


def test_train_shows_the_data_first_and_the_table_last_with_names_as_text(project, command):
    name = "[/b]:cat:数学"
    status, output, _ = command("train", project.config, f"tasks={{'{name}': {{train: words.txt}}}}", "train.steps=2")
    assert status == 0
    assert output.index("grows") < output.index("tokens/s") < output.index("Eval loss before") < output.rindex(name)


def quantise(folder):
    path = folder / "model/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": {"quant_method": "gptq"}}))


@pytest.mark.parametrize(
    ("mistake", "expected"),
    [
        ("tasks.sums.train=nowhere.jsonl", ["tasks.sums.train", "nowhere.jsonl"]),
        ('tasks.sums.prompt="{question}"', ["sums.jsonl", "question"]),
        (lambda folder: (folder / "sums.jsonl").write_text('{"q": "1", "a": "2"}\n{"q": '), ["sums.jsonl", "line 2"]),
        (lambda folder: (folder / "words.txt").write_text("\n"), ["tasks.words", "no records"]),
        ("train.setps=3", ["train.setps", "Did you mean 'steps'"]),
        (quantise, ["quantised", "gptq"]),
        (lambda folder: tiny_model("llama").save_pretrained(folder / "model"), ["LlamaForCausalLM", "dense"]),
        (lambda folder: tiny_model("jetmoe").save_pretrained(folder / "model"), ["JetMoe", "experts interface"]),
        ("model.path=./nowhere", ["model.path", "does not exist"]),
        ("model.config.vocab_size=50", ["model.tokenizer", "vocab_size"]),
        ("model.config.hidden_size=wide", ["hidden_size", "wide"]),
        ("train.device=abacus", ["train.device", "abacus"]),
        ("train.device=meta", ["train.device", "meta"]),
        ("model.config.hidden_act=nope", ["unknown name 'nope'"]),
        ("model.config.quantization_config=x", ["quantization_config"]),
        ("output=words.txt", ["words.txt", "Choose another output"]),
    ],
)
def test_a_mistake_gets_one_message_before_weights_load(project, command, monkeypatch, mistake, expected):
    monkeypatch.setattr(model_spec, "load_model", lambda *_, **__: pytest.fail("weights were loaded"))
    if callable(mistake):
        mistake(project.folder)
    status, output, error = command("train", project.config, *[] if callable(mistake) else [mistake])
    assert (status, output, error.count("\n")) == (2, "", 1)
    assert [part for part in expected if part not in error] == []
    assert not (project.folder / "run").exists()


@pytest.mark.parametrize("subcommand", ["train", "eval", "inspect", "tune", "predict"])
def test_a_mistake_in_a_file_does_not_wait_for_torch(project, subcommand):
    with (project.folder / "sums_eval.jsonl").open("a") as file:
        file.write(jsonl(*SUMS) + '{"q": ')
    (prompts := project.folder / "prompts.jsonl.gz").write_bytes(gzip.compress(jsonl(*SUMS).encode())[:-9])
    others = {"tune": ["tune.space={train.lr: [0.1, 0.2]}"], "predict": [prompts, project.folder / "out.jsonl"]}
    arguments = [sys.executable, "-X", "importtime", "-m", "polymoe", subcommand, project.config]
    done = subprocess.run(arguments + others.get(subcommand, []), capture_output=True, text=True, check=False)
    *imports, error = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (2, "")
    assert ("prompts.jsonl.gz" if subcommand == "predict" else "sums_eval.jsonl, line 26") in error
    assert not {"torch", "transformers"} & {line.split()[-1] for line in imports}


def test_predictions_never_replace_a_file_that_a_pattern_names(project, command):
    files = project.folder / "sums.jsonl", project.folder / "sums_eval.jsonl"
    error = command("predict", project.config, *files, "tasks.sums.eval=sums_*.jsonl")[2]
    assert "is an input" in error


def test_a_folder_that_is_no_run_is_named(project, command):
    status, _, error = command("export", project.folder / "model", project.folder / "out")
    assert status == 2
    assert "not a run folder" in error


def test_the_demo_trains_on_several_tasks_and_resumes(tmp_path, command):
    arguments = ["demo", "--output", tmp_path / "demo", "train.steps=5", "eval.max_examples=5"]
    assert command(*arguments)[0] == 0
    tasks = json.loads((tmp_path / "demo/summary.json").read_text())["tasks"]
    assert len(tasks) >= 3
    assert all(task["after"] < task["before"] for task in tasks.values())
    assert "Resuming after step 5" in command(*arguments)[1]


@pytest.mark.parametrize("name", ["./missing", "runs/first/missing"])
def test_loading_a_missing_folder_names_it(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(polymoe.UserError, match=rf"^load: there is no folder {tmp_path / name}, and the hub"):
        polymoe.load(name)
