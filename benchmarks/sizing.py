"""The formulas of docs/reference/memory.md, beside measurements on four ranks and for two large models."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.distributed as dist
from ranks import launch, show
from transformers import AutoConfig, AutoModelForCausalLM

import polymoe
from polymoe.nn.block import find_blocks
from polymoe.parallel.gradients import local_part

SMALL = AutoConfig.for_model(
    "qwen3_moe",
    vocab_size=1024,
    hidden_size=256,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_experts=16,
    num_experts_per_tok=4,
    moe_intermediate_size=128,
)
QWEN = AutoConfig.for_model("qwen3_moe", num_hidden_layers=48, head_dim=128)  # the other defaults are 30B-A3B's
DEEPSEEK = AutoConfig.for_model("deepseek_v3")


@dataclass(frozen=True)
class Plan:
    """Sizes are in bytes, for one rank."""

    config: object
    ranks: int
    experts: int
    shard: bool
    tokens: int  # of a microbatch
    width: int  # bytes of an activation

    def sizes(self):
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(self.config)
        blocks, config = find_blocks(model), self.config
        routed = sum(weight.numel() for block in blocks for weight in block.experts.module.parameters())
        dense = sum(map(torch.numel, model.parameters())) - routed
        outer = dense + routed - sum(map(torch.numel, model.model.layers.parameters()))
        total, choices, replicas = blocks[0].num_experts, config.num_experts_per_tok, self.ranks // self.experts
        reach = 1 - math.comb(total - total // self.experts, choices) / math.comb(total, choices)
        own, rows = routed / self.experts, self.tokens * len(blocks)
        row = 4 * self.width * config.hidden_size + 8 * (2 * choices + 1)
        kept = reach * self.experts * config.hidden_size + 2 * choices * config.moe_intermediate_size
        dense_sent, own_sent = 4 * (1 - 1 / self.ranks), 4 * (1 - 1 / replicas)
        sharded_sent = dense_sent * (3 * dense - outer) + own_sent * 3 * own
        return {
            "parameters": (dense, routed),
            "state": 16 * ((dense + routed) / self.ranks if self.shard else dense + own),
            "gathered": 8 * (outer + (dense - outer + own) / len(blocks)) if self.shard else 0,
            "copies": 2 * (dense + own),
            "kept": rows * self.width * kept,
            "tokens sent": rows * reach * (self.experts - 1) * row,
            "weights sent": sharded_sent if self.shard else 2 * (dense_sent * dense + own_sent * own),
        }


def on_the_link(run):
    """Bytes for each rank, as the kernel counts them."""

    def transmitted():
        dist.barrier()
        count = next(line for line in Path("/proc/net/dev").read_text().splitlines() if "lo:" in line).split()[9]
        dist.barrier()
        return int(count)

    before = transmitted()
    run()
    return (transmitted() - before) / dist.get_world_size()


def measure(plan):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(plan.config, experts_implementation="polymoe")
    parallel = polymoe.parallelize(model, plan.experts, shard=plan.shard)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(dist.get_rank())
    tokens = torch.randint(plan.config.vocab_size, (plan.tokens, 1))  # one token a row, so that routing is near even
    kept, inside = [], []
    for block in find_blocks(model):
        block.experts.module.register_forward_pre_hook(lambda *_: inside.append(True))
        block.experts.module.register_forward_hook(lambda *_: inside.clear())

    def note(tensor):
        if inside and tensor.ndim == 2:  # the weights have three dimensions
            kept.append(tensor.nbytes)
        return tensor.detach()

    def step():
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(tokens, use_cache=False).logits.sum().backward()
        parallel.finish()

    sent = on_the_link(step)
    optimizer.step()
    state = [(w, w.grad, optimizer.state[w]["exp_avg"], optimizer.state[w]["exp_avg_sq"]) for w in model.parameters()]
    own = torch.tensor([sum(local_part(tensor).nbytes for tensors in state for tensor in tensors), sum(kept)])
    return *(parallel.sum(own) / plan.ranks).tolist(), sent


def main(_):
    polymoe.register()
    show("Expert ranks", "Sharded", "State, MiB", "Kept by the experts, MiB", "Sent in a step, MiB")
    show(*["---"] * 5)
    small = Plan(SMALL, ranks=4, experts=2, shard=False, tokens=2048, width=4)
    for plan in (replace(small, experts=experts, shard=shard) for experts in (2, 4) for shard in (False, True)):
        sizes = plan.sizes()
        pairs = zip(
            (sizes["state"], sizes["kept"], sizes["tokens sent"] + sizes["weights sent"]), measure(plan), strict=True
        )
        show(plan.experts, "yes" if plan.shard else "no", *(f"{a / 2**20:.1f} / {b / 2**20:.1f}" for a, b in pairs))
    if dist.get_rank() == 0:
        for name, plan in {
            "Qwen3-30B-A3B": Plan(QWEN, ranks=8, experts=8, shard=True, tokens=4096, width=2),
            "DeepSeek-V3": Plan(DEEPSEEK, ranks=256, experts=64, shard=True, tokens=4096, width=2),
        }.items():
            sizes = plan.sizes()
            print(name, *(f"{count / 1e9:.2f}B" for count in sizes.pop("parameters")), "dense and routed parameters")
            print(*(f"  {key}: {size / 2**30:.1f} GiB" for key, size in sizes.items()), sep="\n")


if __name__ == "__main__":
    launch(main, None, size=4)
