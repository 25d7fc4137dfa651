"""A device with real values and a GPU's rules, for tests on machines without a GPU.

It refuses mixed devices, NumPy and CPU generators, has a random state and an autograd thread of its own, and counts
operators and the host's waits. It says nothing about speed, races between streams, or a GPU's own kernels.

    def waits_of_a_sum():
        x = torch.ones(3, device=DEVICE)
        with counting() as counts:
            x.sum().item()
        return counts.waits

    assert on_simulated_device(waits_of_a_sum).total() == 1
"""

from tests.helpers.simulated.children import on_simulated_device, on_simulated_ranks
from tests.helpers.simulated.counts import counting
from tests.helpers.simulated.memory import DEVICE

__all__ = ["DEVICE", "counting", "on_simulated_device", "on_simulated_ranks"]
