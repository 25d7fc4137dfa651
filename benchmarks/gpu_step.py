"""A training step on a GPU, of a random model with the shape of granite-3.1-1b-a400m, beside transformers.

Every side trains all weights in bf16 with clipping and a fused AdamW, in the same plain loop, without recomputation.
Only the experts' implementation differs.
"""

import argparse

import torch
from gpu_timing import DEVICE, print_row, take_turns
from transformers import AutoModelForCausalLM, GraniteMoeConfig

import polymoe

GRANITE = {
    "vocab_size": 49155,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "tie_word_embeddings": True,
    "attention_multiplier": 0.015625,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
}
TINY = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 16, "num_hidden_layers": 1, "num_local_experts": 8}
BATCH, TINY_BATCH = (8, 1024), (1, 8)
SIDES = {"transformers, grouped_mm": "grouped_mm", "polymoe": "polymoe"}


def training_step(implementation, tokens, tiny):
    """Returns the step, and the list that gets its losses."""
    torch.manual_seed(0)
    config = GraniteMoeConfig(**GRANITE | (TINY if tiny else {}))
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, experts_implementation=implementation)
    optimizer, losses = torch.optim.AdamW(model.train().parameters(), lr=1e-4, fused=True), []

    def step():
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())

    return step, losses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    tiny = parser.parse_args().tiny
    torch.manual_seed(0)
    sizes, batch = (TINY, TINY_BATCH) if tiny else (GRANITE, BATCH)
    tokens = torch.randint(sizes["vocab_size"], batch).to(DEVICE)
    polymoe.register()
    sides = {name: training_step(implementation, tokens, tiny) for name, implementation in SIDES.items()}
    timings, (peer, _) = take_turns({name: step for name, (step, _) in sides.items()}, tiny), SIDES
    print(f"{tokens.shape[0]} × {tokens.shape[1]} tokens a step.\n")
    print_row("", "ms", "Tokens/s", "Speed", "Peak, MiB", "First loss", "Last loss", header=True)
    for name, (ms, peak) in timings.items():
        losses = torch.stack(sides[name][1])
        speed = f"{1000 * tokens.numel() / ms:.0f}", f"{timings[peer].ms / ms:.2f}×"
        print_row(name, f"{ms:.1f}", *speed, f"{peak:.0f}", f"{losses[0]:.3f}", f"{losses[-1]:.3f}")
        assert losses.isfinite().all()
        assert abs(losses[0] - sides[peer][1][0]) < 0.02, "the sides do not compute the same model"


if __name__ == "__main__":
    main()
