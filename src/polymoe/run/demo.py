"""Writes the config, data and tokenizer of `polymoe demo`."""

from pathlib import Path

from filelock import FileLock

from polymoe.config import dump_yaml
from polymoe.data.demo_corpus import write_demo_corpus
from polymoe.store.files import atomic, make_folder

MODEL = {
    "model_type": "olmoe",
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
}
_TRAIN = {"steps": 300, "tokens_per_step": 2048, "microbatch_tokens": 2560, "seq_len": 128, "lr": 5e-3}


def write_demo(output: Path) -> Path:
    """Returns the config's path. Inputs that are already there stay, so that the demo resumes like any run."""
    inputs = output / "inputs"
    make_folder(output)
    with FileLock(output / ".inputs.lock"):  # under torchrun, every rank comes here
        if not inputs.exists():
            _write_inputs(inputs)
    return inputs / "demo.yaml"


def _write_inputs(inputs: Path) -> None:
    with atomic(inputs) as draft:
        draft.mkdir()
        config = {
            "model": {"config": MODEL, "tokenizer": "./tokenizer"},
            "tasks": write_demo_corpus(draft),
            "train": _TRAIN,
            "eval": {"every": 100, "max_examples": 100},
            "checkpoint": {"every": 100},
            "monitor": {"every": 4},
            "output": "..",
            "cache": "cache",
        }
        (draft / "demo.yaml").write_text(dump_yaml(config), encoding="utf-8")
