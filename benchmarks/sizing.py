"""The formulas of docs/reference/memory.md, beside measurements on four ranks and for two large models."""

import math
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import torch
import torch.distributed as dist
from ranks import launch, show
from transformers import AutoConfig, AutoModelForCausalLM

import polymoe
from polymoe.nn.block import find_blocks
from polymoe.parallel.gradients import local_part
from polymoe.parallel.tensor.plan import read_plan

SMALL = AutoConfig.for_model(
    "qwen3_moe",
    vocab_size=1024,
    hidden_size=256,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=4,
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
    tokens: int  # of a microbatch, for each tensor rank
    width: int  # bytes of an activation
    tensor: int = 1
    fp8: bool = False

    def sizes(self):
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(self.config)
        blocks, config, tensor = find_blocks(model), self.config, self.tensor
        routed = sum(weight.numel() for block in blocks for weight in block.experts.module.parameters())
        dense = sum(map(torch.numel, model.parameters())) - routed
        outer = dense + routed - sum(map(torch.numel, model.model.layers.parameters()))
        plan = read_plan(model, tensor, "tensor")
        split = sum(map(torch.numel, plan.split_weights))
        total, choices, replicas = blocks[0].num_experts, config.num_experts_per_tok, self.ranks // self.experts
        reach = 1 - math.comb(total - total // self.experts, choices) / math.comb(total, choices)
        own, rows, hidden = routed / self.experts, self.tokens * len(blocks), config.hidden_size
        whole, in_layers = dense - outer - split, dense - outer - split + split / tensor
        row = (3 * self.width + (1 + 1 / 128 if self.fp8 else self.width)) * hidden + 8 * (2 * choices + 1)
        kept = reach * self.experts * hidden + 2 * choices * config.moe_intermediate_size
        over_all, over_data, over_replicas = (
            4 * (1 - 1 / size) for size in (self.ranks, self.ranks / tensor, replicas)
        )
        sharded_sent = 2 * over_all * outer + 3 * over_data * in_layers + 3 * over_replicas * own
        sharded_sent += 8 * (tensor - 1) * whole / self.ranks
        replicated_sent = 2 * (over_all * (dense - split) + over_data * split / tensor + over_replicas * own)
        inputs = len(plan.blocks) * self.tokens * self.width * hidden
        sharded = (dense + routed + (tensor - 1) * whole) / self.ranks
        return {
            "parameters": (dense, routed),
            "state": 16 * (sharded if self.shard else outer + in_layers + own),
            "gathered": 8 * (outer + (in_layers + own) / len(blocks)) if self.shard else 0,
            "copies": 2 * (outer + in_layers + own),
            "kept": rows * self.width * kept,
            "inputs": tensor * inputs,
            "tokens sent": rows * reach * (self.experts - 1) * row,
            "between tensor ranks": (tensor - 1) * (4 * inputs + 8 * self.tokens * hidden),
            "weights sent": sharded_sent if self.shard else replicated_sent,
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
    settings = {"tensor": plan.tensor, "shard": plan.shard, "fp8_dispatch": plan.fp8}
    parallel = polymoe.parallelize(model, plan.experts, overlap="none", **settings)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(parallel.mesh.data.rank)
    # One token a row, so that routing is near even.
    tokens = torch.randint(plan.config.vocab_size, (plan.tokens * plan.tensor, 1))
    kept, inputs, inside = [], [], []
    for layer in model.model.layers:
        for module, sizes in ((layer.mlp.experts, kept), (layer.self_attn.q_proj, inputs)):
            module.register_forward_pre_hook(lambda *_, sizes=sizes: inside.append(sizes))
            module.register_forward_hook(lambda *_: inside.clear())

    def note(tensor):
        if inside and tensor.ndim == 2 and len(tensor) > plan.config.hidden_size:  # so it is no weight
            inside[0].append(tensor.nbytes)
        return tensor.detach()

    def step():
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(tokens, use_cache=False).logits.sum().backward()
        parallel.finish()

    sent = on_the_link(step)
    optimizer.step()
    state = [(w, w.grad, optimizer.state[w]["exp_avg"], optimizer.state[w]["exp_avg_sq"]) for w in model.parameters()]
    held = sum(local_part(tensor).nbytes for tensors in state for tensor in tensors)
    return *(parallel.mesh.world.sum(torch.tensor([held, sum(kept), sum(inputs)])) / plan.ranks).tolist(), sent


def main(_):
    polymoe.register()
    show("Tensor ranks", "Expert ranks", "Options", "State", "Kept by the experts", "Blocks' inputs", "Sent in a step")
    show(*["---"] * 7)
    small = Plan(SMALL, ranks=4, experts=2, shard=False, tokens=2048, width=4)
    layouts = product([(1, 2), (1, 4), (2, 2), (2, 4), (4, 4)], [False, True])
    plans = [replace(small, tensor=tensor, experts=experts, shard=shard) for (tensor, experts), shard in layouts]
    for plan in (*plans, replace(small, experts=4, fp8=True)):
        sizes = plan.sizes()
        sent = sizes["tokens sent"] + sizes["between tensor ranks"] + sizes["weights sent"]
        pairs = zip((sizes["state"], sizes["kept"], sizes["inputs"], sent), measure(plan), strict=True)
        options = "Sharded" if plan.shard else "FP8" if plan.fp8 else ""
        show(plan.tensor, plan.experts, options, *(f"{a / 2**20:.1f} / {b / 2**20:.1f}" for a, b in pairs))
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
