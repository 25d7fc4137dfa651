"""Forward + backward of the routed experts, as a share of the machine's rate and beside transformers' backends.

All candidates take turns in one process. A speed-up is the median over rounds of that round's ratio.
"""

import argparse
import statistics
from functools import partial

import torch
from peer import BACKENDS
from timing import DTYPES, describe_machine, machine_rate, median_ratio, take_turns
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import polymoe
from polymoe.kernels.devices import has_fast_bf16

SHAPES = {  # tokens, hidden size, expert width, experts, choices
    "A": (2048, 1024, 512, 32, 8),
    "B": (4096, 512, 128, 64, 8),
    "C": (4096, 512, 1024, 8, 2),
    "D": (4096, 256, 128, 16, 2),
}
# A layer of Qwen3-30B-A3B, whose experts get 64 rows each. Its weights take 1.1 GiB in bf16.
LORA_SHAPE, RANK = (1024, 2048, 768, 128, 8), 8
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.02}  # of a tensor's norm


def draw_routing(tokens, experts, choices, skewed):
    popularity = 1 / torch.arange(1, experts + 1) if skewed else torch.ones(experts)  # Zipf's law
    return torch.multinomial(popularity.expand(tokens, -1), choices)


class Layer:
    """One transformers experts module and its inputs, which every backend runs."""

    def __init__(self, tokens, hidden, width, experts, choices, skewed, dtype=torch.float32):
        config = MixtralConfig(hidden_size=hidden, intermediate_size=width, num_local_experts=experts)
        self.module = MixtralExperts(config).to(dtype)
        for weight in self.module.parameters():
            torch.nn.init.normal_(weight, std=0.02)
        self.index = draw_routing(tokens, experts, choices, skewed)
        self.weight = torch.randn(tokens, choices).softmax(-1).requires_grad_()
        self.x, self.grad_y = (torch.randn(tokens, hidden, dtype=dtype) for _ in range(2))
        self.x.requires_grad_()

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


def require_close(results, expected_results, tolerance):
    for found, expected in zip(results, expected_results, strict=True):
        error = (found.float() - expected.float()).norm() / expected.float().norm()
        assert error < tolerance, f"a result of shape {list(found.shape)} is off by {error:.2g}"


def speed(seconds, shape, flops_per_weight):
    """Returns the median time, and the FLOP/s in it."""
    (tokens, hidden, width, _, choices), median = shape, statistics.median(seconds)
    return median, flops_per_weight * tokens * choices * 3 * hidden * width / median


def measure(name, skewed, dtype, options):
    layer = Layer(*SHAPES[name], skewed, dtype)
    require_close(layer.step("polymoe"), layer.step("grouped_mm"), TOLERANCES[dtype])
    candidates = {backend: partial(layer.step, backend) for backend in ("polymoe", *BACKENDS)}
    seconds = take_turns(candidates, options.rounds, options.seconds)
    ratio, best = min((median_ratio(seconds[peer], seconds["polymoe"]), peer) for peer in BACKENDS)
    kept = f"{layer.kept_mib('polymoe'):.0f} / {layer.kept_mib('grouped_mm'):.0f}"
    return *speed(seconds["polymoe"], SHAPES[name], 6), f"{ratio:.2f}× {best}", kept


def measure_lora(skewed, dtype, options):
    """The adapters are fp32, as in training. Their products take time, but do not count as work."""
    (tokens, _, _, experts, choices), layer = LORA_SHAPE, Layer(*LORA_SHAPE, skewed, dtype)
    weights = [layer.module.gate_up_proj.detach(), layer.module.down_proj.detach()]
    shapes = [shape for w in weights for shape in ((RANK, w.shape[2]), (w.shape[1], RANK))]
    factors = [(0.02 * torch.randn(experts, *shape)).requires_grad_() for shape in shapes]
    adapters = {"gate_up_lora": (*factors[:2], 1.0), "down_lora": (*factors[2:], 1.0)}

    def step():
        y = polymoe.experts(layer.x, *weights, draw_routing(tokens, experts, choices, skewed), layer.weight, **adapters)
        torch.autograd.grad(y, [layer.x, layer.weight, *factors], layer.grad_y)

    return *speed(take_turns({"polymoe": step}, options.rounds, options.seconds)["polymoe"], LORA_SHAPE, 4), "", ""


def main():
    parser, shapes = argparse.ArgumentParser(description=__doc__), [*SHAPES, "LoRA"]
    parser.add_argument("--shapes", nargs="+", choices=shapes, default=shapes)
    parser.add_argument("--routing", nargs="+", choices=["even", "skewed"], default=["even", "skewed"])
    parser.add_argument("--dtype", choices=DTYPES, default="bf16" if has_fast_bf16(torch.device("cpu")) else "fp32")
    parser.add_argument("--rounds", type=int, default=5, help="at least this many")
    parser.add_argument("--seconds", type=float, default=10, help="at least this long for each row")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    polymoe.register()
    # A shared machine has slow spells. The best rate of the whole run is the one that cannot flatter a row.
    rate, rows = machine_rate(), {}
    for routing in options.routing:
        for name in options.shapes:
            run = measure_lora if name == "LoRA" else partial(measure, name)
            rows[name, routing] = run(routing == "skewed", DTYPES[options.dtype], options)
            rate = max(rate, machine_rate())
    print(f"{describe_machine()}, {options.dtype}. The machine's rate is {rate}.\n")
    print("| Shape | Routing | ms | GFLOP/s | Share | Speed-up | Kept, MiB: ours / grouped_mm |")
    print("|---" * 7 + "|")
    for row, (seconds, flops, *others) in rows.items():
        cells = *row, f"{1000 * seconds:.0f}", f"{flops / 1e9:.0f}", f"{flops / rate.flops:.0%}", *others
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
