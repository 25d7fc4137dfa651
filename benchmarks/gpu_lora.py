"""LoRA steps on a GPU, of a random model with the shape of granite-3.1-1b-a400m: polymoe beside transformers + PEFT.

Every side trains rank-8 adapters on attention and experts of the same bf16 weights, with clipping and a fused AdamW,
without recomputation or a load-balancing loss. All go round the same four steps of examples, in which every token is a
target. Each side packs them in its own best way, outside the timing. The sides take turns at each step, in one process.
The first rounds compile, tune and record, and are shown apart.

PEFT gives the experts a new class in every pass, so the compiled peer soon runs them uncompiled.
"""

import argparse
import gc
import statistics
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from gpu_step import GRANITE, TINY
from gpu_timing import DEVICE, clock, count_waits, print_row
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, GraniteMoeConfig

import polymoe
from polymoe.config import MonitorConfig, TrainConfig
from polymoe.data import Example, Sample
from polymoe.data.batch import collate
from polymoe.data.packing import fewest_rows
from polymoe.kernels.quantize import quantize
from polymoe.models.language_model import WithoutCudnnAttention
from polymoe.nn.block import expert_stacks
from polymoe.nn.packed_experts import set_frozen_weight
from polymoe.run.placement import Placement
from polymoe.run.precision import Precision
from polymoe.run.train.batches import local_microbatches
from polymoe.run.train.monitoring import build_monitor
from polymoe.run.train.step import Trainer

RANK, LR, SEQ_LEN, TASKS = 8, 1e-4, 512, ["a", "b", "c", "d"]
SIZES = (4096, 16384)  # tokens a step; the first is the default
STEPS, WARM_ROUNDS, ROUNDS = 4, 2, 3


def draw_step(random, tokens, vocabulary):
    """Examples of about 200 tokens, until the next would not fit."""
    samples, longest = [], min(SEQ_LEN, tokens)
    while (length := int(np.clip(random.lognormal(5.1, 0.6), 2, longest))) <= tokens:
        example = Example(random.integers(vocabulary, size=length), np.arange(length) > 0)
        samples.append(Sample(len(samples) % len(TASKS), len(samples), example))
        tokens -= length
    return samples


def base_model(sizes, implementation):
    torch.manual_seed(0)
    with torch.device(DEVICE):
        options = {"dtype": torch.bfloat16, "experts_implementation": implementation, "attn_implementation": "sdpa"}
        return AutoModelForCausalLM.from_config(GraniteMoeConfig(**sizes), **options)


def with_peft(sizes, cudnn, compiled=False):
    """Adapters in bf16 and no autocast, which spares it every cast. polymoe keeps its adapters in fp32."""
    lora = LoraConfig(
        r=RANK,
        lora_alpha=RANK,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    model = get_peft_model(base := base_model(sizes, "grouped_mm"), lora, autocast_adapter_dtype=False).train()
    for layer in base.model.layers if compiled else ():
        layer.compile()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=LR, betas=(0.9, 0.95), weight_decay=0, fused=True)

    def step(batch):
        batch = batch.to(DEVICE)
        inputs = {"input_ids": batch.input_ids, "position_ids": batch.position_ids, "use_cache": False}
        with nullcontext() if cudnn else WithoutCudnnAttention():
            loss = model(**inputs, labels=batch.labels, shift_labels=batch.labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    def prepare(samples):
        """Stock attention pays for the square of a row, so the rows stay short. One width spares it new plans."""
        batch = collate(fewest_rows(samples, SEQ_LEN))
        return partial(step, batch.padded(SEQ_LEN) if DEVICE == "cuda" else batch)

    return model, prepare


def with_polymoe(sizes, backend="auto", graphs=True, every=0, packed=None):
    """The step of `polymoe train`. Its monitor counts the routing, and measures gradients if `every` is 1."""
    polymoe.register()
    schedule = {"steps": 10**6, "lr": LR, "warmup_steps": 0, "decay": "constant"}
    settings = TrainConfig(**schedule, balance_coefficient=0, backend=backend, tokens_per_step=max(SIZES))
    placement = replace(Placement.choose(settings), precision=Precision(True, torch.bfloat16))
    base = base_model(sizes, "polymoe")
    for experts, side in expert_stacks(base).values() if packed else ():
        set_frozen_weight(experts, side.attribute, quantize(side.matrix.detach(), packed))
    model = placement.place(polymoe.add_lora(base, RANK), TASKS)
    monitor, _ = build_monitor(model, TASKS, MonitorConfig(every=every), tokens=SIZES[0], seed=0)
    trainer = Trainer(model, settings, TASKS, monitor, say=lambda _: None, spare_bytes=2**35 * graphs)

    def step(batches):
        return trainer.step(1, batches)["train/loss"]

    def prepare(samples):
        return partial(step, local_microbatches(samples, model, settings, monitor.salt_of_halves() if every else None))

    return model.module, prepare


SIDES = {
    "transformers + PEFT": partial(with_peft, cudnn=True),
    "transformers + PEFT, without cuDNN": partial(with_peft, cudnn=False),
    "transformers + PEFT, compiled": partial(with_peft, cudnn=True, compiled=True),
    "polymoe": with_polymoe,
}
# These run at the default size only. At the larger one, all sides together would not fit into 80 GB.
VARIANTS = {
    "polymoe, without CUDA graphs": partial(with_polymoe, graphs=False),
    "polymoe, a measured step": partial(with_polymoe, every=1),
    "polymoe, grouped_mm": partial(with_polymoe, backend="grouped_mm"),
    "polymoe, loop": partial(with_polymoe, backend="loop"),
    "polymoe, experts in int4": partial(with_polymoe, packed="int4"),
    "polymoe, experts in fp8": partial(with_polymoe, packed="fp8"),
}


def compare(sides, steps, warm_rounds, rounds):
    times, losses = defaultdict(list), defaultdict(list)
    for samples in steps * (warm_rounds + rounds):
        for name, prepare in sides.items():
            step, start = prepare(samples), clock()
            losses[name].append(step())
            times[name].append(1000 * (clock() - start))
    first = [own[0] for own in losses.values()]
    assert np.isfinite(list(losses.values())).all()
    assert max(first) - min(first) < 0.02, f"the sides do not compute the same model: {first}"

    warm = warm_rounds * len(steps)
    medians = {name: statistics.median(values[warm:]) for name, values in times.items()}
    peer = min(median for name, median in medians.items() if "PEFT" in name)
    print_row("", "ms (range)", "Speed", "Host waits", f"First {warm} steps, s", "Last loss", header=True)
    for name, values in times.items():
        known = f"{medians[name]:.0f} ({min(values[warm:]):.0f}–{max(values[warm:]):.0f})"
        speed, waits = f"{peer / medians[name]:.2f}×", str(count_waits(sides[name](steps[0])))
        print_row(name, known, speed, waits, f"{sum(values[:warm]) / 1000:.1f}", f"{losses[name][-1]:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    sizes, random = GRANITE | (TINY if options.tiny else {}), np.random.default_rng(0)
    built = {
        name: build(sizes) for name, build in (SIDES | VARIANTS).items() if not (options.tiny and "compiled" in name)
    }
    trained = {sum(w.numel() for w in model.parameters() if w.requires_grad) for model, _ in built.values()}
    assert len(trained) == 1, "the sides train different adapters"
    count, *rounds = (1, 1, 1) if options.tiny else (STEPS, WARM_ROUNDS, ROUNDS)
    for tokens in [8] if options.tiny else SIZES:
        print(f"\n{tokens:,} tokens a step.\n")
        steps = [draw_step(random, tokens, sizes["vocab_size"]) for _ in range(count)]
        compare({name: prepare for name, (_, prepare) in built.items()}, steps, *rounds)
        built = {name: side for name, side in built.items() if name not in VARIANTS}
        gc.collect()


if __name__ == "__main__":
    main()
