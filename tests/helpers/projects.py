import json

import torch

import polymoe
from polymoe.config import dump_yaml, load_config
from polymoe.run.checkpoint.saved_model import SavedModel
from tests.helpers.texts import TOKENIZER, jsonl
from tests.helpers.tiny import tiny_model

SUMS = [{"q": f"{a}+{b}=", "a": str(a + b)} for a in range(4) for b in range(7, 12)]
WORDS = ["ash", "birch", "cedar", "elm", "fir", "hazel", "larch", "maple", "oak", "pine", "rowan", "yew"]


class Project:
    """A user's folder: a tiny pretrained model, two tasks and a config."""

    def __init__(self, folder, family="granitemoe", **model_changes):
        self.folder, self.config = folder, folder / "config.yaml"
        tiny_model(family, **{"attention_dropout": 0.1, "router_aux_loss_coef": 0.01} | model_changes).save_pretrained(
            folder / "model"
        )
        TOKENIZER.save_pretrained(folder / "model")
        (folder / "sums.jsonl").write_text(jsonl(*SUMS))
        (folder / "sums_eval.jsonl").write_text(jsonl(*SUMS[:5]))
        (folder / "words.txt").write_text("\n\n".join(f"the {word} grows" for word in WORDS))
        config = {
            "model": {"path": "model"},
            "tasks": {
                "sums": {"train": "sums.jsonl", "eval": "sums_eval.jsonl", "prompt": "{q}", "response": "{a}"},
                "words": {"train": "words.txt"},
            },
            "train": {
                "steps": 8,
                "tokens_per_step": 96,
                "microbatch_tokens": 64,
                "seq_len": 32,
                "lr": 0.01,
                "device": "cpu",
            },
            "eval": {"every": 4},
            "checkpoint": {"every": 2},
            "output": "run",
        }
        self.config.write_text(dump_yaml(config))

    def train(self, *overrides, callbacks=()):
        return polymoe.train(load_config(self.config, overrides), callbacks=callbacks, quiet=True)

    def weights(self, run="run"):
        return SavedModel.open(self.folder / run).load(torch.float32).state_dict()

    def metrics(self, run="run"):
        """Without the figures that depend on the clock, or on how the examples are packed."""
        lines = [json.loads(line) for line in (self.folder / run / "metrics.jsonl").read_text().splitlines()]
        left_out = "train/tokens_per_second", "train/saved_share", "train/peak_gpu_gib"
        return [{key: value for key, value in line.items() if key not in left_out} for line in lines]

    def checkpoints(self, run="run"):
        return sorted(path.name for path in (self.folder / run / "checkpoints").iterdir())

    def assert_same_runs(self, first, second):
        torch.testing.assert_close(self.weights(first), self.weights(second), rtol=0, atol=0)
        assert self.metrics(first) == self.metrics(second)


class At(polymoe.Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, run, metrics):
        if run.step == self.step:
            self.action(run)


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))


def stop_at(step):
    return [At(step, lambda run: run.stop())]
