"""Puts a model's plain linear layers on `kernels.linear`."""

from torch import Tensor, nn

from polymoe.kernels.linear import linear


class KernelLinear(nn.Linear):
    """Computes what `nn.Linear` does. It is faster on a CPU with few rows or 16-bit weights, and on a GPU with an odd
    number of outputs."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def use_kernel_linears(model: nn.Module) -> None:
    """The layers stay the same objects, so their weights, ties and hooks do too."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = KernelLinear
