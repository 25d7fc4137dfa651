"""How much of the exchanges' time each kind of overlap hides on a slow link, and what it costs on plain loopback.

A step is the forward and backward passes of a transformers model on two expert ranks, or two tensor ranks.
"No exchange" is the blocking step with every message replayed from memory. "Busy" is the processor time of the first
rank, which includes its share of the network's. It needs Linux, with `unshare`, `ip` and `tc`.
"""

import argparse
import statistics
import time
from itertools import cycle

import torch
from ranks import launch, limit_link, show, take_turns
from transformers import AutoConfig, AutoModelForCausalLM

import polymoe
from polymoe.ranks.collectives import InFlight

MODEL = {
    "vocab_size": 1024,
    "hidden_size": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "num_experts": 16,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
}
SEQUENCE = 256
EXCHANGE_SHARE = 0.35


class Step:
    def __init__(self, overlap, arguments):
        polymoe.register()
        torch.manual_seed(0)
        config = AutoConfig.for_model("qwen2_moe", **MODEL, num_hidden_layers=arguments.layers)
        self.model = AutoModelForCausalLM.from_config(config, experts_implementation="polymoe")
        self.parallel = polymoe.parallelize(self.model, **{arguments.axis: 2}, overlap=overlap.split("+"))
        self.ranks, mesh = getattr(self.parallel.mesh, arguments.axis), self.parallel.mesh
        torch.manual_seed(mesh.data.rank)
        rows = arguments.tokens * mesh.tensor.size // SEQUENCE
        self.batches = torch.randint(1024, (arguments.microbatches, rows, SEQUENCE))
        self.busy = []

    def __call__(self):
        start = time.process_time()
        self.model.zero_grad()
        self.parallel.backward(lambda tokens: self.model(tokens, labels=tokens, use_cache=False).loss, self.batches)
        self.busy.append(time.process_time() - start)

    def replay_messages(self):
        """Returns the bits that a step puts on the link."""
        ranks, messages, bits = self.ranks, [], torch.zeros(())
        exchange = ranks.exchange

        def record(rows, sent, *rest):
            bits.add_(8 * sent[1 - ranks.rank] * rows.shape[1] * rows.itemsize)
            messages.append(exchange(rows, sent, *rest).wait())
            return InFlight(messages[-1].detach)

        ranks.exchange = record
        self()
        replayed = cycle(messages)
        ranks.exchange = lambda *_: InFlight(next(replayed).detach)
        return self.parallel.mesh.world.sum(bits).item()


def measure(arguments):
    steps = {name: Step(name, arguments) for name in ("none", *arguments.overlap)}
    steps["no exchange"] = Step("none", arguments)
    bits = steps["no exchange"].replay_messages()
    for step in steps.values():
        step()
        torch.testing.assert_close(*([w.grad for w in s.model.parameters()] for s in (step, steps["none"])))

    def median(formula, seconds, name):
        return statistics.median(map(formula, seconds[name], seconds["none"], seconds["no exchange"]))

    def table(link):
        seconds = take_turns(steps, arguments.rounds)
        share = median(lambda _, blocking, free: 1 - free / blocking, seconds, "none")
        for name in steps:
            cost = median(lambda own, blocking, _: own / blocking, seconds, name)
            hidden = median(lambda own, blocking, free: 1 - (own - free) / (blocking - free), seconds, name)
            wall, busy = (
                1000 * statistics.median(own[-arguments.rounds :]) for own in (seconds[name], steps[name].busy)
            )
            times = f"{wall:.0f}", f"{busy:.0f}", f"{cost:.3f}"
            show(link, f"{share:.0%}", name, *times, "" if link == "loopback" else f"{hidden:.0%}")

    show("Link", "Exchanges in a blocking step", "Overlap", "ms", "Busy, ms", "Over blocking", "Hidden")
    show(*["---"] * 7)
    if "loopback" in arguments.links:
        table("loopback")
    if "slow" in arguments.links:
        pair = {name: steps[name] for name in ("none", "no exchange")}
        megabits = bits / 1e6 / statistics.median(take_turns(pair, 1)["no exchange"]) * (1 / EXCHANGE_SHARE - 1)
        limit_link(megabits)
        seconds = take_turns(pair, 3)
        megabits *= median(lambda _, blocking, free: blocking / free - 1, seconds, "none") * (1 / EXCHANGE_SHARE - 1)
        limit_link(megabits)
        table(f"{megabits:.0f} Mbit/s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    kinds = ["shared", "chunks", "weights", "paired", "auto", "auto+resend"]
    parser.add_argument("--overlap", nargs="+", default=kinds, help="settings to compare; + joins kinds")
    parser.add_argument("--axis", default="experts", choices=["experts", "tensor"], help="what the two ranks split")
    parser.add_argument("--links", nargs="+", default=["loopback", "slow"], choices=["loopback", "slow"])
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--microbatches", type=int, default=4, help="of a step")
    parser.add_argument("--tokens", type=int, default=512, help="of a microbatch, for each rank")
    parser.add_argument("--rounds", type=int, default=9)
    launch(measure, parser.parse_args())
