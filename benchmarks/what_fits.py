"""The memory estimate of a default LoRA run on large models, on a CPU in bf16. It needs no weights."""

import tempfile
from functools import partial
from pathlib import Path

from gpt_oss import write_side_files
from peer import GRANITE
from sizing import QWEN
from transformers import AutoTokenizer
from whole_model import write_config

from polymoe.config import load_config
from polymoe.run.forecast.memory import MemoryEstimate
from polymoe.run.session import open_session
from polymoe.run.train.plan import plan_training


def write_qwen(folder):
    QWEN.save_pretrained(folder)
    AutoTokenizer.from_pretrained(GRANITE).save_pretrained(folder)


FP8 = "model.config.quantization_config={quant_method: fp8, weight_block_size: [128, 128]}"
MODELS = {
    "gpt-oss-20b, MXFP4": (partial(write_side_files, layers=24),),
    "gpt-oss-120b, MXFP4": (partial(write_side_files, layers=36, experts=128),),
    "Qwen3-30B-A3B, bf16": (write_qwen,),
    "Qwen3-30B-A3B, block FP8": (write_qwen, FP8),
    "Qwen3-30B-A3B, `quantize: int4`": (write_qwen, "model.quantize=int4"),
}
# The number of ranks, and the settings.
LAYOUTS = {
    "One rank": (1,),
    "With `recompute`": (1, "train.recompute=true"),
    "Each of 4 expert ranks": (4, "parallel.experts=4", "train.tokens_per_step=4096"),
}


def estimate(values, ranks, *overrides):
    config = load_config(values, ["train.precision=bf16", "train.steps=200", *overrides])
    with open_session(config, training=True, planned_ranks=ranks, quiet=True) as session:
        return {part.name: part.size / 2**30 for part in MemoryEstimate(plan_training(session)).parts()}


def main():
    print("| Model | Frozen weights |", " | ".join(LAYOUTS), "|\n" + "|---" * (2 + len(LAYOUTS)) + "|")
    for name, (write, *settings) in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder))
            values = write_config(folder, 4, Path(folder)) | {"output": Path(folder) / "run"}
            parts = [estimate(values, *layout, *settings) for layout in LAYOUTS.values()]
        sizes = parts[0]["Frozen weights"], *(sum(each.values()) for each in parts)
        print(f"| {name} |", " | ".join(f"{size:.1f}" for size in sizes), "|")


if __name__ == "__main__":
    main()
