"""Forward + backward of the routed experts, beside the matmul bound and transformers' backends.

All candidates take turns in one process. Each figure is the median over rounds of that round's ratio.
"""

import argparse
import statistics
import time

import torch
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import polymoe

SHAPES = {  # tokens, hidden size, expert width, experts, choices
    "A": (2048, 1024, 512, 32, 8),
    "B": (4096, 512, 128, 64, 8),
    "C": (4096, 512, 1024, 8, 2),
    "D": (4096, 256, 128, 16, 2),
}
# The third, batched_mm, copies an expert's weights for every choice: from 3 GiB on D to 96 GiB on A.
PEERS = ("grouped_mm", "eager")
MIN_SECONDS = 40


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


class Layer:
    """One transformers experts module and its inputs, which every backend runs."""

    def __init__(self, tokens, hidden, width, experts, choices, skewed):
        config = MixtralConfig(hidden_size=hidden, intermediate_size=width, num_local_experts=experts)
        self.module = MixtralExperts(config)
        for weight in self.module.parameters():
            torch.nn.init.normal_(weight, std=0.02)
        popularity = 1 / torch.arange(1, experts + 1) if skewed else torch.ones(experts)  # Zipf's law
        self.index = torch.multinomial(popularity.expand(tokens, -1), choices)
        self.weight = torch.randn(tokens, choices).softmax(-1).requires_grad_()
        self.x, self.grad_y = torch.randn(tokens, hidden, requires_grad=True), torch.randn(tokens, hidden)

    def forward(self, backend):
        self.module.config._experts_implementation = backend
        return self.module(self.x, self.index, self.weight)

    def step(self, backend):
        return torch.autograd.grad(self.forward(backend), [self.x, self.weight, *self.module.parameters()], self.grad_y)

    def kept_mib(self, backend):
        """Storage that autograd holds for backward, without the weights."""
        kept = {}

        def note(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            self.forward(backend)
        weights = {weight.untyped_storage().data_ptr() for weight in self.module.parameters()}
        return sum(size for address, size in kept.items() if address not in weights) / 2**20


def take_turns(candidates, rounds):
    """After one untimed round. Quick shapes get more rounds, since single timings are noisy."""
    seconds, deadline = {name: [] for name in candidates}, time.perf_counter() + MIN_SECONDS
    while min(map(len, seconds.values())) <= rounds or time.perf_counter() < deadline:
        for name, run in candidates.items():
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return {name: times[1:] for name, times in seconds.items()}


def median_ratio(numerators, denominators):
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


def measure(name, skewed, rounds):
    layer = Layer(*SHAPES[name], skewed)
    torch.testing.assert_close(layer.step("polymoe"), layer.step("grouped_mm"), rtol=1e-3, atol=1e-3)
    candidates = {"bound": matmul_bound(*SHAPES[name])}
    candidates |= {backend: lambda backend=backend: layer.step(backend) for backend in ("polymoe", *PEERS)}
    seconds = take_turns(candidates, rounds)
    cells = [name, "skewed" if skewed else "even", f"{1000 * statistics.median(seconds['bound']):.0f}"]
    cells += [f"{median_ratio(seconds[backend], seconds['bound']):.2f}" for backend in ("polymoe", *PEERS)]
    cells.append(f"{min(median_ratio(seconds[peer], seconds['polymoe']) for peer in PEERS):.2f}×")
    cells.append(f"{layer.kept_mib('polymoe'):.0f} / {layer.kept_mib('grouped_mm'):.0f}")
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", default="ABCD")
    parser.add_argument("--rounds", type=int, default=9, help="at least this many")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    polymoe.register()
    print("| Shape | Routing | Bound, ms | polymoe | grouped_mm | eager | Speed-up | Kept, MiB: ours / grouped_mm |")
    print("|---" * 8 + "|")
    for skewed in (False, True):
        for name in arguments.shapes:
            measure(name, skewed, arguments.rounds)


if __name__ == "__main__":
    main()
