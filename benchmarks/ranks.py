"""Runs a benchmark on ranks of one thread each, in a network namespace whose loopback may be slowed down."""

import os
import subprocess
import sys
import tempfile
import time

import torch
import torch.distributed as dist

from polymoe.run.placement import reusing_memory

_INSIDE = "POLYMOE_BENCHMARK_NAMESPACE"


def _rank(rank, size, folder, function, arguments):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=size)
    with reusing_memory():  # as the trainer does, for every candidate alike
        function(arguments)
    dist.destroy_process_group()


def launch(function, arguments, size=2):
    if _INSIDE not in os.environ:
        command = ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv]
        os.execvpe("unshare", command, os.environ | {_INSIDE: "1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"})
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (size, folder, function, arguments), nprocs=size)


def limit_link(megabits):
    """Both ranks and directions share the rate."""
    if dist.get_rank() == 0:
        shaper = f"tbf rate {megabits:.0f}mbit burst 256kb latency 200ms"
        subprocess.run(f"tc qdisc replace dev lo root {shaper}".split(), check=True)
    dist.barrier()


def take_turns(candidates, rounds):
    """After one untimed round, in alternating order. A time is that of the slower rank."""
    seconds = {name: [] for name in candidates}
    for number in range(rounds + 1):
        for name in list(candidates)[:: 1 if number % 2 else -1]:
            dist.barrier()
            start = time.perf_counter()
            candidates[name]()
            elapsed = torch.tensor(time.perf_counter() - start)
            dist.all_reduce(elapsed, dist.ReduceOp.MAX)
            seconds[name].append(elapsed.item())
    return {name: times[1:] for name, times in seconds.items()}


def show(*cells):
    if dist.get_rank() == 0:
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
