"""LoRA training steps of a real MoE: polymoe beside transformers + PEFT, in alternating fresh processes.

Every side trains rank-8 adapters on attention and experts with AdamW and clipping, in fp32, on 4 × 256 tokens of
Python's documentation a step, every token a target, without recomputation. A process's first step is not timed.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

ROWS, WIDTH, RANK, LR = 4, 256, 8, 1e-4
UNTIL_EXIT = ExitStack()


def plain_loop(model):
    model.train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=LR, betas=(0.9, 0.95), weight_decay=0, fused=True)

    def step(_number, tokens):
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return model, step


def with_peft(name, backend):
    from peft import LoraConfig, get_peft_model

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, experts_implementation=backend)
    lora = LoraConfig(
        r=RANK,
        lora_alpha=RANK,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    return plain_loop(get_peft_model(model, lora))


def with_library(name):
    import polymoe

    polymoe.register()
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, experts_implementation="polymoe")
    return plain_loop(polymoe.add_lora(model, rank=RANK))


def with_trainer(name):
    """The step that `polymoe train` runs."""
    from polymoe.config import ModelConfig, TrainConfig
    from polymoe.data import IGNORE, Batch
    from polymoe.run.model_spec import ModelSpec
    from polymoe.run.placement import Placement, reusing_memory
    from polymoe.run.train.step import Trainer

    settings = TrainConfig(lr=LR, warmup_steps=0, decay="constant", device="cpu")
    module = ModelSpec.read(ModelConfig(path=name, lora={"rank": RANK}), seed=0).build(torch.float32)
    trainer = Trainer(Placement.choose(settings).place(module), settings, ["text"])
    UNTIL_EXIT.enter_context(reusing_memory())

    def step(number, tokens):
        labels = torch.nn.functional.pad(tokens[:, 1:], (0, 1), value=IGNORE)
        positions, zeros = torch.arange(WIDTH).repeat(ROWS, 1), torch.zeros_like(tokens)
        batch = Batch(tokens, positions, labels, zeros, zeros, ROWS * WIDTH, ROWS * (WIDTH - 1))
        return trainer.step(number, [batch])["train/loss"]

    return module, step


SIDES = {
    "polymoe train": with_trainer,
    "transformers + PEFT, grouped_mm": lambda name: with_peft(name, "grouped_mm"),
    "polymoe.add_lora in a plain loop": with_library,
    "transformers + PEFT, eager": lambda name: with_peft(name, "eager"),
}


def run_side(arguments):
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    text = "\n".join(topics[key] for key in sorted(topics))
    tokens = torch.tensor(AutoTokenizer.from_pretrained(arguments.model)(text[:100_000]).input_ids)
    model, step = SIDES[arguments.side](arguments.model)
    seconds, losses = [], []
    for number, chunk in enumerate(tokens.split(ROWS * WIDTH)[: arguments.steps + 1], start=1):
        start = time.perf_counter()
        losses.append(step(number, chunk.view(ROWS, WIDTH)))
        seconds.append(time.perf_counter() - start)
    trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    print(json.dumps({"seconds": seconds[1:], "peak_gib": peak_gib, "first_loss": losses[0], "trainable": trainable}))


def compare(arguments):
    # transformers' eager backend is far slower in training, so it runs only on request.
    runs = {side: [] for side in SIDES if arguments.eager or "eager" not in side}
    for _ in range(arguments.rounds):
        for side, results in runs.items():
            command = [sys.executable, __file__, *sys.argv[1:], "--side", side]
            output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
            results.append(json.loads(output.splitlines()[-1]))
            print(side, results[-1], file=sys.stderr)
    everything = [result for results in runs.values() for result in results]
    assert len({result["trainable"] for result in everything}) == 1, "the sides train different adapters"
    assert all(abs(result["first_loss"] - everything[0]["first_loss"]) < 1e-3 for result in everything)

    seconds = {side: [s for result in results for s in result["seconds"]] for side, results in runs.items()}
    median = {side: statistics.median(times) for side, times in seconds.items()}
    peak = {side: max(result["peak_gib"] for result in results) for side, results in runs.items()}
    peer = min((side for side in runs if "PEFT" in side), key=median.get)
    print("| | Seconds a step, median (range) | Tokens/s | Speed | Peak memory, GiB | Memory |\n" + "|---" * 6 + "|")
    for side in sorted(runs, key=median.get):
        print(
            f"| {side} | {median[side]:.1f} ({min(seconds[side]):.1f}–{max(seconds[side]):.1f}) "
            f"| {ROWS * WIDTH / median[side]:.1f} | {median[peer] / median[side]:.2f}× "
            f"| {peak[side]:.1f} | {peak[side] / peak[peer]:.2f}× |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=2, help="timed steps in each process")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--eager", action="store_true", help="also run PEFT on transformers' eager backend")
    parser.add_argument("--side", choices=SIDES, help="run one side in this process")
    options = parser.parse_args()
    run_side(options) if options.side else compare(options)
