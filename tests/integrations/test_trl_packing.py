"""TRL's `SFTTrainer`, against each task's gradient from one plain pass for each example."""

import json

import pytest
import torch
from datasets import Dataset, concatenate_datasets
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer, pack_dataset

import polymoe
from tests.helpers.texts import CHATML, byte_tokenizer
from tests.helpers.tiny import tiny_model

TOKENIZER = byte_tokenizer(CHATML)
TASKS = ["code", "math", "web"]
# The last two differ only in their task.
TEXTS = ["def f(x):", "1+2=3", "hello there, world", "x = 1", "7*8=56 and so on", "ok", "return", "same", "same"]
DATA = Dataset.from_list([{"text": text, "task": TASKS[row % 3]} for row, text in enumerate(TEXTS)])
LAYER = "model.layers.1.mlp"


def sft_trainer(folder, data=DATA, family="mixtral", model=None, peft_config=None, **changes):
    """One step takes all the data, and changes no weight."""
    settings = {"max_steps": 1, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 8, "max_length": 24}
    settings |= {"learning_rate": 0.0, "bf16": False, "router_aux_loss_coef": 0.0, "pad_to_multiple_of": 16}
    arguments = SFTConfig(folder, use_cpu=True, report_to=[], disable_tqdm=True, **settings | changes)
    model = model or tiny_model(family)
    return SFTTrainer(model, arguments, train_dataset=data, processing_class=TOKENIZER, peft_config=peft_config)


def measured(trainer, **options):
    """Returns the result of the last step."""
    trainer.add_callback(callback := polymoe.MonitorCallback(trainer, every=1, exact=True, **options))
    results, finish = [], polymoe.Monitor.finish
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(polymoe.Monitor, "finish", lambda *a, **k: results.append(finish(*a, **k)) or results[-1])
        trainer.train()
    return results[-1], callback.monitor.diagnosis()


def documents(length=24, split=False):
    for row in DATA:
        tokens = [*TOKENIZER(row["text"])["input_ids"], 0]
        for start in range(0, len(tokens) if split else 1, length):
            yield row["task"], torch.tensor([tokens[start : start + length]])


def plain_gram(model, examples):
    """[tasks, tasks], on the weights of one MoE layer that train."""
    weights = [weight for name, weight in model.named_parameters() if LAYER in name and weight.requires_grad]
    targets, gradients = sum(tokens.numel() - 1 for _, tokens in examples), dict.fromkeys(TASKS, 0)
    for task, tokens in examples:
        logits = model(input_ids=tokens, use_cache=False).logits[0, :-1]
        loss = torch.nn.functional.cross_entropy(logits, tokens[0, 1:], reduction="sum") / targets
        gradients[task] += torch.cat([part.flatten() for part in torch.autograd.grad(loss, weights)])
    stacked = torch.stack(list(gradients.values()))
    return stacked @ stacked.T


def assert_plain(result, diagnosis, model, examples):
    (gram,) = (gram for name, gram in result.gram.items() if name.endswith(LAYER))
    torch.testing.assert_close(gram.float(), plain_gram(model, examples), rtol=1e-4, atol=1e-7)
    assert diagnosis.examples == [sum(task == name for task, _ in examples) for name in TASKS]
    (routing,) = (layer for name, layer in diagnosis.routing[None].layers.items() if LAYER in name)
    tokens = [sum(tokens.numel() for task, tokens in examples if task == name) for name in TASKS]
    assert routing.counts.sum(axis=1).tolist() == [2 * count for count in tokens]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"packing": True},
        {"packing": True, "per_device_train_batch_size": 1, "shuffle_dataset": True},
        {"packing": True, "padding_free": True},
        {"packing": True, "max_length": 8},
        {"packing": True, "max_length": 8, "packing_strategy": "bfd_split"},
        {"padding_free": True},
        {"padding_free": True, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 9},
    ],
    ids=json.dumps,
)
def test_each_task_gets_its_plain_gradient(tmp_path, settings):
    found = measured(sft_trainer(tmp_path, **settings), dataset=DATA)
    examples = list(documents(settings.get("max_length", 24), split="packing_strategy" in settings))
    assert_plain(*found, tiny_model("mixtral", "eager"), examples)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "olmoe", "gpt_oss"])
def test_other_families_pack(tmp_path, family):
    found = measured(sft_trainer(tmp_path, family=family, packing=True), dataset=DATA)
    assert_plain(*found, tiny_model(family, "eager"), list(documents()))


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["polymoe", "peft"])
def test_adapters_pack(tmp_path, tool):
    model, stacks = tiny_model("mixtral"), ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    if tool == "polymoe":
        polymoe.add_lora(model, rank=2)
    config = LoraConfig(r=2, target_modules=["q_proj"], target_parameters=stacks) if tool == "peft" else None
    trainer = sft_trainer(tmp_path, model=model, peft_config=config, packing=True)
    for weight in trainer.model.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.2)
    assert_plain(*measured(trainer, dataset=DATA), trainer.model, list(documents()))


def test_rows_that_were_packed_for_each_task_and_streams(tmp_path):
    tokenised = DATA.map(lambda row: {"input_ids": [*TOKENIZER(row["text"])["input_ids"], 0]})
    parts = [tokenised.filter(lambda row, task=task: row["task"] == task) for task in TASKS]
    parts = [pack_dataset(part.select_columns("input_ids"), 24) for part in parts]
    by_task = concatenate_datasets([p.add_column("task", [t] * len(p)) for p, t in zip(parts, TASKS, strict=True)])
    trainer = sft_trainer(tmp_path, by_task, packing=True, dataset_kwargs={"skip_prepare_dataset": True})
    assert_plain(*measured(trainer), tiny_model("mixtral", "eager"), list(documents()))

    stream = DATA.to_iterable_dataset()
    trainer = sft_trainer(tmp_path, stream, packing=True, per_device_train_batch_size=8, gradient_accumulation_steps=1)
    assert_plain(*measured(trainer, dataset=stream, tasks=TASKS), tiny_model("mixtral", "eager"), list(documents()))


def test_packed_training_is_unchanged_under_the_defaults(tmp_path):
    """Those are bf16, recomputation, and a load-balancing loss that counts the padding."""
    turns = [[{"role": "user", "content": text[::-1]}, {"role": "assistant", "content": text}] for text in TEXTS]
    chats = DATA.remove_columns("text").add_column("messages", turns).class_encode_column("task")
    settings = {"bf16": True, "router_aux_loss_coef": 0.5, "pad_to_multiple_of": 128, "max_length": 128}
    settings |= {"max_steps": 2, "learning_rate": 0.1, "optim": "sgd", "packing": True}
    plain = sft_trainer(tmp_path / "plain", chats, **settings)
    plain.train()
    watched = sft_trainer(tmp_path / "watched", chats, **settings)
    _, diagnosis = measured(watched, dataset=chats)
    torch.testing.assert_close(watched.model.state_dict(), plain.model.state_dict(), rtol=0, atol=2e-3)
    assert (diagnosis.tasks, diagnosis.steps, diagnosis.examples) == (TASKS, 2, [6, 6, 6])
    assert watched.evaluate(chats)["eval_loss"] == pytest.approx(plain.evaluate(chats)["eval_loss"], rel=1e-2)


@pytest.mark.slow
def test_a_model_whose_examples_reach_each_other_is_not_measured(tmp_path):
    trainer = sft_trainer(tmp_path, packing=True)
    # As a short convolution would, this mixes each token with the one before.
    trainer.model.model.layers[0].input_layernorm.register_forward_hook(lambda _, __, x: x + x.roll(1, dims=1))
    trainer.add_callback(callback := polymoe.MonitorCallback(trainer, dataset=DATA, every=1))
    with pytest.warns(UserWarning, match="counts only routing.*reach each other"):
        trainer.train()
    assert callback.monitor.diagnosis().steps == 0


def test_mistakes_name_their_cause(tmp_path):
    trainer = sft_trainer(tmp_path, packing=True)
    for options, message in (
        ({}, "packing=True, SFTTrainer has dropped .* dataset=dataset"),
        ({"tasks": TASKS}, "packing=True"),
        ({"dataset": DATA, "column": "tasks", "tasks": TASKS}, "no column 'tasks'"),
        ({"dataset": DATA.select(range(8))}, "other rows than the trainer has"),
    ):
        with pytest.raises(polymoe.UserError, match=message):
            polymoe.MonitorCallback(trainer, **options)
    with pytest.raises(polymoe.UserError, match=r"no 'task' that is one of \['code'\]"):
        measured(trainer, dataset=DATA, tasks=["code"])
    with pytest.raises(polymoe.UserError, match="'wrapped', the examples in a row attend to each other"):
        polymoe.MonitorCallback(sft_trainer(tmp_path, packing=True, packing_strategy="wrapped"), dataset=DATA)


@pytest.mark.parametrize("settings", [{}, {"packing": True}, {"padding_free": True}], ids=json.dumps)
def test_a_common_system_prompt_is_set_apart(tmp_path, settings):
    system = "Be brief: "
    rows = [
        {"prompt": f"{system}{row}?", "completion": each["text"], "task": each["task"]} for row, each in enumerate(DATA)
    ]
    data = Dataset.from_list(rows)
    result, diagnosis = measured(sft_trainer(tmp_path, data, max_length=64, **settings), dataset=data)
    assert diagnosis.prefix.tokens == [len(system)] * 3

    model = tiny_model("mixtral")
    monitor = polymoe.Monitor(model, TASKS, exact=True, prefix=len(system))
    for row in rows:
        tokens = torch.tensor([[*TOKENIZER(row["prompt"] + row["completion"])["input_ids"], 0]])
        with monitor.record(torch.full_like(tokens, TASKS.index(row["task"]))):
            logits, start = model(input_ids=tokens).logits[0], len(row["prompt"])
            torch.nn.functional.cross_entropy(logits[start - 1 : -1], tokens[0, start:], reduction="sum").backward()
    plain, targets = monitor.finish(), sum(len(text) + 1 for text in TEXTS)
    torch.testing.assert_close(result.own_overall, plain.own_overall / targets**2, rtol=1e-3, atol=1e-6)
    assert all((result.routing[name].counts == layer.counts).all() for name, layer in plain.routing.items())
