"""Forward + backward of `polymoe.MoE`: beside its own experts alone, and beside DeepSpeed's and fairscale's layers.

All candidates take turns in one process. Each figure is the median over rounds of that round's ratio. The peers are
no dependencies of polymoe:

    pip install --no-deps --target PEERS deepspeed fairscale einops hjson msgpack ninja psutil py-cpuinfo
    PYTHONPATH=PEERS python benchmarks/moe_layer.py
"""

import argparse
import os
import resource
import statistics
import time
from functools import partial

import torch
import torch.nn.functional as F
from layer import SHAPES
from timing import median_ratio, take_turns
from torch import nn

from polymoe import MoE, Routers

# Much of what DeepSeek-V3 and GShard use, all at once.
MANY_OPTIONS = {
    "scores": "sigmoid",
    "correction_bias": True,
    "groups": 4,
    "top_groups": 2,
    "capacity_factor": 1.25,
    "batch_priority": True,
    "z_coefficient": 1e-3,
    "orthogonality_coefficient": 1e-2,
}


def matmul_bound(tokens, hidden, width, experts, choices):
    """The six products alone, per expert, on evenly sized, gathered inputs with preallocated outputs."""
    rows = tokens * choices // experts
    x, grad_y, pre, act = (torch.randn(rows, size) for size in (hidden, hidden, 2 * width, width))
    out_hidden, out_pre, out_act = map(torch.zeros_like, (x, pre, act))
    gate_up, down = torch.randn(experts, 2 * width, hidden), torch.randn(experts, hidden, width)
    grad_gate_up, grad_down = torch.zeros_like(gate_up), torch.zeros_like(down)

    def run():
        for expert in range(experts):
            torch.mm(x, gate_up[expert].T, out=out_pre)
            torch.mm(act, down[expert].T, out=out_hidden)
        for expert in range(experts):
            torch.mm(grad_y, down[expert], out=out_act)
            torch.mm(grad_y.T, act, out=grad_down[expert])
            torch.mm(pre, gate_up[expert], out=out_hidden)
            torch.mm(pre.T, x, out=grad_gate_up[expert])

    return run


class Step:
    """Everything a training step asks of the layer: routing, losses, all gradients, statistics and updates."""

    def __init__(self, tokens, *sizes, **options):
        self.layer = MoE(*sizes, **options)
        self.routers = Routers(self.layer)
        self.x, self.grad_y = torch.randn(tokens, sizes[0], requires_grad=True), torch.randn(tokens, sizes[0])
        with self.layer.experts.register_forward_pre_hook(self._note_routing):
            self.whole()

    def _note_routing(self, _, inputs):
        self.expert_NK, self.weight_NK = inputs[1], inputs[2].detach().requires_grad_()

    def whole(self):
        with self.routers.record():
            outputs = self.layer(self.x), self.routers.loss()
        gradients = torch.autograd.grad(outputs, [self.x, *self.layer.parameters()], (self.grad_y, None))
        self.routers.finish()
        if self.layer.options.correction_bias:
            self.layer.router.correction_bias.zero_()  # so that both sides keep the same routing
        return gradients

    def experts_alone(self):
        y = self.layer.experts(self.x, self.expert_NK, self.weight_NK)
        torch.autograd.grad(y, [self.x, self.weight_NK, *self.layer.experts.parameters()], self.grad_y)


class ExpertsClock:
    """Times the experts inside whole steps. Drift of the host, which can exceed all of routing, then cancels."""

    def __init__(self, step):
        self.step, self.added = step, []

    def run(self):
        self.inside, experts, start = 0, self.step.layer.experts, time.perf_counter()
        with experts.register_forward_pre_hook(self._start), experts.register_forward_hook(self._after_forward):
            gradients = self.step.whole()
        self.added.append((time.perf_counter() - start) / self.inside - 1)
        return gradients  # freeing them is no part of routing

    def _start(self, *_):
        self.inside -= time.perf_counter()

    def _stop(self, *_):
        self.inside += time.perf_counter()

    def _after_forward(self, _module, _inputs, y):
        self._stop()
        y.grad_fn.register_prehook(self._start)
        y.grad_fn.register_hook(self._stop)


def measure_overhead(name, rounds):
    steps = {"default": Step(*SHAPES[name]), "many": Step(*SHAPES[name], **MANY_OPTIONS)}
    clocks = {options: ExpertsClock(step) for options, step in steps.items()}
    # No layer runs twice in a row, which would favour the second.
    alone = {options: f"experts alone, {options}" for options in steps}
    candidates = {alone[options]: step.experts_alone for options, step in steps.items()}
    seconds = take_turns(candidates | {options: clock.run for options, clock in clocks.items()}, rounds)
    for options, clock in clocks.items():
        base = seconds[alone[options]]
        cells = [name, options, str(len(base)), f"{1000 * statistics.median(base):.0f}"]
        cells += [f"{median_ratio(seconds[options], base) - 1:.1%}", f"{statistics.median(clock.added[1:]):.1%}"]
        print(f"| {' | '.join(cells)} |", flush=True)


class SwiGLU(nn.Module):
    """One of our experts as the peers take it. Gate and up are one product, as in ours."""

    def __init__(self, experts, number):
        super().__init__()
        self.gate_up = nn.Parameter(experts.gate_up_proj[number].detach().clone())
        self.down = nn.Parameter(experts.down_proj[number].detach().clone())

    def forward(self, x):
        gate, up = F.linear(x, self.gate_up).chunk(2, dim=-1)
        return F.linear(F.silu(gate) * up, self.down)


def deepspeed_layer(ours, experts):
    from deepspeed.moe.layer import MoE as Peer

    peer = Peer(ours.options.hidden_size, experts[0], len(experts), k=2, top2_2nd_expert_sampling=False)
    peer.deepspeed_moe.experts.deepspeed_experts = experts
    peer.deepspeed_moe.gate.wg.weight.data.copy_(ours.router.weight)
    return peer, lambda x: peer(x)[:2]


def fairscale_layer(ours, experts):
    from fairscale.nn.moe import MOELayer, Top2Gate

    if not torch.distributed.is_initialized():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    peer = MOELayer(Top2Gate(ours.options.hidden_size, len(experts)), experts)
    peer.gate.wg.weight.data.copy_(ours.router.weight)
    return peer, lambda x: (peer(x.unflatten(0, (len(experts), -1))).flatten(0, 1), peer.l_aux)


def peer_step(peer, forward, step):
    y, balance_loss = forward(step.x)
    torch.autograd.grad((y, 0.01 * balance_loss), [step.x, *peer.parameters()], (step.grad_y, None))


def count_faults(run, counts):
    """Whether the C library keeps a peer's freed buffers varies between runs, and moves its time by a quarter."""
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    run()
    counts.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)


def measure_peers(name, builders, rounds):
    """All have the same weights, two choices a token and 2N/E slots an expert, which fairscale cannot change."""
    step = Step(*SHAPES[name], capacity_factor=1.0)
    candidates = {"bound": matmul_bound(*SHAPES[name]), "our experts alone": step.experts_alone}
    candidates["polymoe"] = step.whole
    for peer_name, build in builders.items():
        experts = nn.ModuleList(SwiGLU(step.layer.experts, number) for number in range(step.layer.options.num_experts))
        peer, forward = build(step.layer, experts)
        if peer_name == "DeepSpeed":  # It renormalises what is left after a drop. fairscale samples its second choice.
            whole = (step.expert_NK >= 0).all(dim=1)
            torch.testing.assert_close(forward(step.x)[0][whole], step.layer(step.x)[whole], rtol=1e-3, atol=1e-4)
        candidates[peer_name] = partial(peer_step, peer, forward, step)
    faults = {candidate: [] for candidate in candidates}
    seconds = take_turns({key: partial(count_faults, run, faults[key]) for key, run in candidates.items()}, rounds)
    for candidate, times in seconds.items():
        cells = [name, candidate, str(len(times)), f"{1000 * statistics.median(times):.1f}"]
        cells.append(f"{statistics.median(faults[candidate]):.0f}")
        print(f"| {' | '.join(cells)} | {median_ratio(times, seconds['polymoe']):.2f}× |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", default="ABC", help="for the cost of routing")
    parser.add_argument("--peer-shapes", default="D", help="C and D have the two choices that fairscale needs")
    parser.add_argument("--peers", nargs="+", default=["DeepSpeed", "fairscale"], choices=["DeepSpeed", "fairscale"])
    parser.add_argument("--rounds", type=int, default=9, help="at least this many")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    if arguments.shapes:
        print("| Shape | Options | Rounds | Experts alone, ms | Added, between calls | Added, within a call |")
        print("|---" * 6 + "|")
    for name in arguments.shapes:
        measure_overhead(name, arguments.rounds)
    if arguments.peer_shapes:
        print("\n| Shape | Layer | Rounds | ms | Page faults | Time over polymoe's |\n" + "|---" * 6 + "|")
    builders = {"DeepSpeed": deepspeed_layer, "fairscale": fairscale_layer}
    for name in arguments.peer_shapes:
        measure_peers(name, {peer: builders[peer] for peer in arguments.peers}, arguments.rounds)


if __name__ == "__main__":
    main()
