"""LoRA steps on a GPU, of a random model with the shape of granite-3.1-1b-a400m: polymoe beside transformers + PEFT.

Every side trains rank-8 adapters on attention and experts of the same bf16 weights, with clipping and a fused AdamW,
without recomputation. All get the same packed rows, whose width changes from step to step, and every token is a
target. The sides take turns at each step, in one process. The first round meets each shape anew, and is shown apart.
"""

import argparse
import statistics
from collections import defaultdict
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from gpu_step import GRANITE, TINY
from gpu_timing import DEVICE, clock, print_row
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, GraniteMoeConfig

import polymoe
from polymoe.config import MonitorConfig, TrainConfig
from polymoe.data import Example, Sample
from polymoe.data.batch import collate
from polymoe.data.packing import fewest_rows
from polymoe.models.language_model import LanguageModel, WithoutCudnnAttention
from polymoe.models.precision import keep_norms_and_routers_in_fp32
from polymoe.run.train.monitoring import build_monitor
from polymoe.run.train.step import Trainer

RANK, LR, SEQ_LEN, TASKS = 8, 1e-4, 512, ["a", "b", "c", "d"]
SIZES = [(4096, 1024), (4096, 4608), (16384, 18432)]  # tokens a step, and the positions that a microbatch may have
STEPS, ROUNDS = 4, 3


def draw_step(random, tokens, microbatch_tokens, vocabulary):
    """Examples of about 200 tokens, until the next would not fit."""
    samples, longest = [], min(SEQ_LEN, tokens)
    while (length := int(np.clip(random.lognormal(5.1, 0.6), 2, longest))) <= tokens:
        example = Example(random.integers(vocabulary, size=length), np.arange(length) > 0)
        samples.append(Sample(len(samples) % len(TASKS), len(samples), example))
        tokens -= length
    # Stock attention pays for the square of a row, so the rows stay short.
    rows, count = fewest_rows(samples, min(SEQ_LEN, microbatch_tokens)), max(microbatch_tokens // SEQ_LEN, 1)
    return [collate(rows[start : start + count]) for start in range(0, len(rows), count)]


def base_model(sizes, implementation):
    torch.manual_seed(0)
    with torch.device(DEVICE):
        options = {"dtype": torch.bfloat16, "experts_implementation": implementation, "attn_implementation": "sdpa"}
        return AutoModelForCausalLM.from_config(GraniteMoeConfig(**sizes), **options)


def with_peft(sizes, cudnn):
    """Adapters in bf16 and no autocast, which spares it every cast. polymoe keeps its adapters in fp32."""
    lora = LoraConfig(
        r=RANK,
        lora_alpha=RANK,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    model = get_peft_model(base_model(sizes, "grouped_mm"), lora, autocast_adapter_dtype=False).train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=LR, betas=(0.9, 0.95), weight_decay=0, fused=True)

    def step(batches):
        total, targets = 0, sum(batch.num_targets for batch in batches)
        for batch in [batch.to(DEVICE) for batch in batches]:
            inputs = {"input_ids": batch.input_ids, "position_ids": batch.position_ids, "use_cache": False}
            with nullcontext() if cudnn else WithoutCudnnAttention():
                loss = model(**inputs, labels=batch.labels, shift_labels=batch.labels, num_items_in_batch=targets).loss
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return total.item()

    return model, step


def with_polymoe(sizes, backend, every=0):
    """The step of `polymoe train`. Its monitor counts the routing, and measures gradients if `every` is 1."""
    polymoe.register()
    module = polymoe.add_lora(base_model(sizes, "polymoe"), RANK)
    keep_norms_and_routers_in_fp32(module)
    model = LanguageModel(module, autocast=True, tasks=TASKS)
    for block in model.blocks:
        block.experts.module.backend = backend
    monitor, _ = build_monitor(model, TASKS, MonitorConfig(every=every), tokens=SIZES[0][0], seed=0)
    settings = TrainConfig(steps=10**6, lr=LR, warmup_steps=0, decay="constant", balance_coefficient=0)
    trainer = Trainer(model, settings, TASKS, monitor)

    def step(batches):
        return trainer.step(1, batches)["train/loss"]

    return module, step


SIDES = {
    "transformers + PEFT, cuDNN attention": partial(with_peft, cudnn=True),
    "transformers + PEFT, without cuDNN": partial(with_peft, cudnn=False),
    "polymoe, grouped_mm": partial(with_polymoe, backend="grouped_mm"),
    "polymoe, triton": partial(with_polymoe, backend="triton"),
    "polymoe, triton, a measured step": partial(with_polymoe, backend="triton", every=1),
}


def compare(sides, steps, rounds):
    """`steps[0]` is not timed: kernels are compiled and tuned in it."""
    losses = [step(steps[0]) for step in sides.values()]
    assert max(losses) - min(losses) < 0.02, f"the sides do not compute the same model: {losses}"
    times, peaks = defaultdict(list), defaultdict(float)
    for batches in steps[1:] * (1 + rounds):
        for name, step in sides.items():
            held = torch.cuda.memory_allocated() if DEVICE == "cuda" else 0
            if DEVICE == "cuda":
                torch.cuda.reset_peak_memory_stats()
            start = clock()
            assert np.isfinite(step(batches)), name
            times[name].append(1000 * (clock() - start))
            peaks[name] = max(peaks[name], torch.cuda.max_memory_allocated() - held if DEVICE == "cuda" else 0)

    count = len(steps) - 1
    medians = {name: statistics.median(values[count:]) for name, values in times.items()}
    peer = min(median for name, median in medians.items() if "PEFT" in name)
    print_row("", "New shapes, ms", "Known shapes, ms (range)", "Speed", "Peak, GiB", header=True)
    for name, values in times.items():
        known = f"{medians[name]:.0f} ({min(values[count:]):.0f}–{max(values[count:]):.0f})"
        new, speed = statistics.median(values[:count]), peer / medians[name]
        print_row(name, f"{new:.0f}", known, f"{speed:.2f}×", f"{peaks[name] / 2**30:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--without-triton", action="store_true")
    options = parser.parse_args()
    sizes, random = GRANITE | (TINY if options.tiny else {}), np.random.default_rng(0)
    built = {name: build(sizes) for name, build in SIDES.items() if not (options.without_triton and "triton" in name)}
    trained = {sum(w.numel() for w in model.parameters() if w.requires_grad) for model, _ in built.values()}
    assert len(trained) == 1, "the sides train different adapters"
    count, rounds = (1, 1) if options.tiny else (STEPS, ROUNDS)
    for tokens, microbatch_tokens in [(8, 8)] if options.tiny else SIZES:
        steps = [draw_step(random, tokens, microbatch_tokens, sizes["vocab_size"]) for _ in range(1 + count)]
        shapes = [[f"{rows}×{width}" for rows, width in (batch.input_ids.shape for batch in step)] for step in steps]
        print(f"\n{tokens} tokens a step, as {'; '.join(' + '.join(step) for step in shapes[1:])}.\n")
        compare({name: step for name, (_, step) in built.items()}, steps, rounds)


if __name__ == "__main__":
    main()
