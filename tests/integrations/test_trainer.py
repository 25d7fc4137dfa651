import json
import os
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from datasets import Dataset
from transformers import DataCollatorForSeq2Seq, DataCollatorWithFlattening, Trainer, TrainingArguments

import polymoe
from tests.helpers.ranks import run_ranks
from tests.helpers.texts import TOKENIZER
from tests.helpers.tiny import tiny_model

TASKS = ["math", "数学"]
ROWS = [
    {
        "input_ids": (tokens := list(range(3 + row, 7 + row + row % 3))),
        "labels": tokens,
        "task": TASKS[row % 2],
        "note": "x",
    }
    for row in range(16)
]


def pad(examples):
    tokenizer = TOKENIZER.__class__(tokenizer_object=TOKENIZER.backend_tokenizer, pad_token=TOKENIZER.eos_token)
    return DataCollatorForSeq2Seq(tokenizer)(examples)


def make_trainer(folder, data=ROWS, collator=pad, **changes):
    settings = {"max_steps": 4, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "save_steps": 2}
    settings |= {"logging_steps": 1, "eval_strategy": "steps", "eval_steps": 2, "optim": "sgd", "learning_rate": 0.1}
    arguments = TrainingArguments(folder, use_cpu=True, report_to=[], disable_tqdm=True, **settings | changes)
    model = tiny_model("mixtral", "eager", use_cache=False)
    return Trainer(model, arguments, collator, data, eval_dataset={"math": Dataset.from_list(ROWS[::2])})


def monitored(trainer, **options):
    trainer.add_callback(callback := polymoe.MonitorCallback(trainer, **{"every": 1, "exact": True} | options))
    return callback


def test_training_is_unchanged_and_ends_with_a_report(tmp_path):
    plain, watched = (make_trainer(tmp_path / name, Dataset.from_list(ROWS)) for name in "ab")
    callback = monitored(watched)
    plain.train()
    watched.train()
    torch.testing.assert_close(watched.model.state_dict(), plain.model.state_dict())

    diagnosis = callback.monitor.diagnosis()
    assert (diagnosis.tasks, diagnosis.steps, diagnosis.examples) == (TASKS, 4, [16, 16])
    counts = diagnosis.routing[None].layers["model.layers.0.mlp.experts"].counts.sum(axis=1)
    assert counts.tolist() == [2 * 2 * sum(len(row["input_ids"]) for row in ROWS[task::2]) for task in (0, 1)]
    lines = [json.loads(line) for line in (tmp_path / "b/polymoe/metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == [1, 2, 3, 4]
    assert {"train/loss", "eval/loss/math", "routing/entropy/数学", "monitor/conflict_max"} < set(lines[1])
    assert (tmp_path / "b/polymoe/report.html").exists()


def test_flattened_rows_give_the_same_evidence_as_padded_ones(tmp_path):
    evidence = []
    for collator in (pad, DataCollatorWithFlattening()):
        trainer = make_trainer(tmp_path, collator=collator, save_strategy="no")
        callback = monitored(trainer)
        trainer.train()
        evidence.append(callback.monitor.history.evidence.products_BCP)
    np.testing.assert_allclose(*evidence, rtol=1e-3, atol=1e-6)


def test_evidence_survives_a_resume(tmp_path):
    def train(folder=tmp_path, **options):
        trainer = make_trainer(folder)
        polymoe.add_lora(trainer.model, rank=2)
        callback = monitored(trainer)
        trainer.train(**options)
        return callback.monitor.state_dict()

    whole = train()
    torch.testing.assert_close(train(resume_from_checkpoint=str(tmp_path / "checkpoint-2")), whole)
    torch.testing.assert_close(train(tmp_path / "other", resume_from_checkpoint=str(tmp_path / "checkpoint-2")), whole)
    assert len((tmp_path / "polymoe/metrics.jsonl").read_text().splitlines()) == 4


def train_on_ranks(folder):
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")  # only read: the group exists already
    states = []
    for options in ({}, {"resume_from_checkpoint": str(folder / "checkpoint-2")}):
        trainer = make_trainer(folder, per_device_train_batch_size=2, ddp_find_unused_parameters=False)
        polymoe.add_lora(trainer.model, rank=2)
        callback = monitored(trainer)
        trainer.train(**options)
        assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
        states.append(callback.monitor.state_dict())
    return states


@pytest.mark.slow
def test_two_ranks_give_the_evidence_and_the_folder_of_one(tmp_path):
    trainer = make_trainer(tmp_path / "one", per_device_train_batch_size=2, gradient_accumulation_steps=4)
    polymoe.add_lora(trainer.model, rank=2)
    callback = monitored(trainer)
    trainer.train()
    for states in run_ranks(2, train_on_ranks, tmp_path / "two"):
        torch.testing.assert_close(states, [callback.monitor.state_dict()] * 2, rtol=1e-3, atol=1e-5)
    one, two = ((tmp_path / name / "polymoe/metrics.jsonl").read_text().splitlines() for name in ("one", "two"))
    for expected, found in zip(map(json.loads, one), map(json.loads, two), strict=True):
        assert "monitor/grad_norm/math" in found
        assert {key: found[key] for key in found if "eval" not in key} == pytest.approx(
            {key: expected[key] for key in expected if "eval" not in key}, rel=1e-3
        )
    assert (tmp_path / "two/polymoe/report.html").exists()


def test_task_names_come_from_class_labels_or_numbers(tmp_path):
    labelled = Dataset.from_list(ROWS).class_encode_column("task")
    numbered = [row | {"task": 10 - 8 * (number % 2)} for number, row in enumerate(ROWS)]
    for data, names in ((labelled, TASKS), (numbered, ["2", "10"])):
        trainer = make_trainer(tmp_path, data, max_steps=2)
        callback = monitored(trainer)
        trainer.train()
        assert (callback.monitor.tasks, callback.monitor.diagnosis().examples) == (names, [8, 8])


def test_mistakes_are_named(tmp_path):
    new = partial(make_trainer, tmp_path, Dataset.from_list(ROWS))
    with pytest.raises(polymoe.UserError, match=r"no column 'tasks'\. Did you mean 'task'"):
        monitored(new(), column="tasks")
    monitored(trainer := new(), tasks=["math"])
    with pytest.raises(polymoe.UserError, match=r"no 'task' that is one of \['math'\]"):
        trainer.train()
    polymoe.MonitorCallback(trainer := new())
    with pytest.raises(polymoe.UserError, match="add_callback"):
        trainer.train()


def with_labels_and_noise(examples):
    """The last two tokens are the answer."""
    tokens = torch.tensor([example["input_ids"] for example in examples])
    labels = tokens.masked_fill(torch.arange(tokens.shape[1]) < tokens.shape[1] - 2, -100)
    tokens[:, -3] = torch.randint(50, [len(tokens)])
    return {"input_ids": tokens, "labels": labels}


@pytest.mark.parametrize("is_stream", [False, True])
def test_the_prefix_is_found_where_only_the_collator_makes_labels(tmp_path, is_stream):
    data = Dataset.from_list([row | {"input_ids": [1, 2, 3, *row["input_ids"][:4]]} for row in ROWS])
    data = data.remove_columns("labels").to_iterable_dataset() if is_stream else data.remove_columns("labels")
    new = partial(make_trainer, tmp_path, data, with_labels_and_noise, eval_strategy="no", save_strategy="no")
    (plain := new()).train()
    callback = monitored(watched := new(), tasks=TASKS)
    watched.train()
    assert callback.monitor.diagnosis().prefix.tokens == [3, 3]
    torch.testing.assert_close(watched.model.state_dict(), plain.model.state_dict())


def test_padding_on_the_left_does_not_hide_the_prefix(tmp_path):
    def padded(number, row):
        pads, tokens = number % 3, [1, 2, 3, *row["input_ids"][:2], *range(10 + number, 14 + number - number % 3)]
        mask, labels = [0] * pads + [1] * len(tokens), [-100] * 7 + tokens[-2:]
        return row | {"input_ids": [0] * pads + tokens, "attention_mask": mask, "labels": labels}

    def stacked(rows):
        return {key: torch.tensor([row[key] for row in rows]) for key in ("input_ids", "attention_mask", "labels")}

    data = Dataset.from_list([padded(number, row) for number, row in enumerate(ROWS)])
    callback = monitored(trainer := make_trainer(tmp_path, data, stacked, eval_strategy="no", save_strategy="no"))
    trainer.train()
    assert callback.monitor.diagnosis().prefix.tokens == [3, 3]
