"""A training step on a GPU, of a random model with the shape of granite-3.1-1b-a400m, beside transformers.

Every side trains all weights in bf16 with clipping and a fused AdamW, in the same plain loop, without recomputation.
"""

import argparse

import torch
from gpu_timing import DEVICE, PEER, SIDES, measure, print_row, side
from transformers import AutoModelForCausalLM, GraniteMoeConfig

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


def run_side(implementation, tokens, tiny):
    """Milliseconds a step, peak MiB beyond the weights and the optimizer's state, and the first and last loss."""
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

    milliseconds, peak = measure(step, tiny)
    assert torch.stack(losses).isfinite().all()
    return milliseconds, peak, losses[0].item(), losses[-1].item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    tiny = parser.parse_args().tiny
    torch.manual_seed(0)
    sizes, batch = (TINY, TINY_BATCH) if tiny else (GRANITE, BATCH)
    tokens, results = torch.randint(sizes["vocab_size"], batch), {}
    print(f"{tokens.shape[0]} × {tokens.shape[1]} tokens a step.\n")
    print_row("", "ms", "Tokens/s", "Speed", "Peak, MiB", "First loss", "Last loss", header=True)
    for name in SIDES:
        with side(name) as implementation:
            time, peak, first, last = results[name] = run_side(implementation, tokens.to(DEVICE), tiny)
        speed = f"{1000 * tokens.numel() / time:.0f}", f"{results[PEER][0] / time:.2f}×"
        print_row(name, f"{time:.1f}", *speed, f"{peak:.0f}", f"{first:.3f}", f"{last:.3f}")
        assert abs(first - results[PEER][2]) < 0.02, "the sides do not compute the same model"


if __name__ == "__main__":
    main()
