"""Puts a model's plain linear layers on the CPU kernel."""

from torch import Tensor, nn

from polymoe.kernels.linear import linear


class KernelLinear(nn.Linear):
    """Computes what `nn.Linear` does. On a CPU it is faster with few rows, and with 16-bit weights on any processor."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def use_kernel_linears(model: nn.Module) -> None:
    """The layers stay the same objects, so their weights, ties and hooks do too."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = KernelLinear
