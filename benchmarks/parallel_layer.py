"""Forward + backward of `polymoe.MoE` on two expert ranks, beside DeepSpeed's layer, on plain loopback.

Both have the same weights and tokens, drop none, and so route alike, which is checked. benchmarks/moe_layer.py says how
to install DeepSpeed.
"""

import argparse
import statistics

import torch
import torch.distributed as dist
from layer import SHAPES
from moe_layer import SwiGLU
from ranks import launch, show, take_turns
from timing import median_ratio
from torch import nn

import polymoe

SKEW = 0.25


def deepspeed_layer(ours, name):
    import deepspeed
    from deepspeed.moe.layer import MoE as Peer

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or start-up compiles for minutes
    deepspeed.init_distributed("gloo", verbose=False)
    _, hidden, _, num_experts, top_k = SHAPES[name]
    experts = nn.ModuleList(SwiGLU(ours.experts, number) for number in range(num_experts // 2))
    for weight in experts.parameters():
        weight.allreduce = False
    peer = Peer(hidden, experts[0], num_experts, 2, top_k, drop_tokens=False, top2_2nd_expert_sampling=False)
    peer.deepspeed_moe.experts.deepspeed_experts = experts
    peer.deepspeed_moe.gate.wg.weight.data.copy_(ours.router.weight)
    peer.set_deepspeed_parallelism()
    return peer


def measure_shape(name, skewed, rounds):
    tokens, *sizes = SHAPES[name]
    torch.manual_seed(0)
    ours = polymoe.MoE(*sizes)
    # The tokens' first feature is a constant, which makes the router's first column a bias.
    ours.router.weight.data[:, 0] = -SKEW * torch.arange(1, sizes[2] + 1).log()[torch.randperm(sizes[2])] * skewed
    parallel = polymoe.parallelize(ours, experts=2)
    routers = polymoe.Routers(ours, parallel.sum)
    peer = deepspeed_layer(ours, name)
    torch.manual_seed(dist.get_rank())
    x, grad_y = torch.randn(tokens, sizes[0], requires_grad=True), torch.randn(tokens, sizes[0])
    x.data[:, 0] = 1
    load_E = parallel.sum(ours.router(x).expert_NK.flatten().bincount(minlength=sizes[2])).float()
    torch.testing.assert_close(peer(x)[0], ours(x), rtol=1e-3, atol=1e-4)

    def our_step():
        with routers.record():
            outputs = ours(x), routers.loss()
        torch.autograd.grad(outputs, [x, *ours.parameters()], (grad_y, None))
        routers.finish()

    def peer_step():
        y, balance_loss, _ = peer(x)
        torch.autograd.grad((y, 0.01 * balance_loss), [x, *peer.parameters()], (grad_y, None))

    seconds = take_turns({"polymoe": our_step, "DeepSpeed": peer_step}, rounds)
    times = [f"{1000 * statistics.median(times):.0f}" for times in seconds.values()]
    show(
        name,
        f"{load_E.max() / load_E.mean():.1f}",
        *times,
        f"{median_ratio(seconds['DeepSpeed'], seconds['polymoe']):.2f}×",
    )


def measure(arguments):
    show("Shape", "Busiest expert over the mean", "polymoe, ms", "DeepSpeed, ms", "Speed-up")
    show(*["---"] * 5)
    for name in arguments.shapes:
        for skewed in (False, True):
            measure_shape(name, skewed, arguments.rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", default="ABCD", help="those of benchmarks/layer.py, with that many tokens a rank")
    parser.add_argument("--rounds", type=int, default=15)
    launch(measure, parser.parse_args())
