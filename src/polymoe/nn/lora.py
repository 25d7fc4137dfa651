"""Low-rank adapters (Hu et al., arXiv 2106.09685) that stay factored."""

import torch
from torch import Tensor, nn

from polymoe.kernels import LoraFactors
from polymoe.kernels.linear import linear
from polymoe.kernels.packed import PackedWeight
from polymoe.nn.local_experts import LocalExperts


class LoraAdapter(nn.Module):
    """Holds the update `scale * b @ a` to one matrix [out, in], or to a stack of them [experts, out, in]."""

    def __init__(
        self, weight: Tensor | PackedWeight, rank: int, alpha: float, local: LocalExperts | None = None
    ) -> None:
        super().__init__()
        *stack, size_out, size_in = weight.shape
        # Small updates vanish in 16 bits, so adapters are at least fp32 whatever the base is.
        dtype = torch.promote_types(weight.dtype, torch.float32) if isinstance(weight, Tensor) else torch.float32
        bound = size_in**-0.5
        # Drawn on the CPU and for all experts, so that a seed gives the same adapters on any devices and ranks.
        a = torch.empty(*(stack if local is None else [local.total]), rank, size_in, dtype=dtype)
        a.uniform_(-bound, bound)
        self.a = nn.Parameter((a if local is None else a[local.held]).to(weight.device, copy=True))
        self.b = nn.Parameter(torch.zeros(*stack, size_out, rank, dtype=dtype, device=weight.device))
        self.rank, self.alpha = rank, alpha

    @property
    def factors(self) -> LoraFactors:
        return LoraFactors(self.a, self.b, self.alpha / self.rank)

    @torch.no_grad()
    def merge_into(self, weight: Tensor) -> None:
        a, b, scale = self.factors
        # One expert at a time, in the weight's own layout, which spares memory and a slow transposition.
        for matrix, left, right in zip(weight, b, a, strict=True) if weight.ndim == 3 else [(weight, b, a)]:
            if matrix.stride(0) == 1:
                matrix, left, right = matrix.T, right.T, left.T
            matrix.copy_(torch.addmm(matrix.to(a.dtype), left, right, alpha=scale))

    @torch.no_grad()
    def squared_norm(self) -> float:
        """Returns that of the update, without making it."""
        a, b, scale = self.factors
        return scale**2 * float(((b.mT @ b) * (a @ a.mT)).sum())

    def extra_repr(self) -> str:
        return f"rank={self.rank}, alpha={self.alpha}"


class LoraLinear(nn.Linear):
    """Adds an adapter to a linear layer. The base's weights keep their names in the state dict."""

    def __init__(self, base: nn.Linear, rank: int, alpha: float) -> None:
        super().__init__(base.in_features, base.out_features, bias=False, device="meta")
        self.weight, self.bias = base.weight, base.bias
        self.lora = LoraAdapter(base.weight, rank, alpha)

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, self.lora.factors)

    def merged(self) -> nn.Linear:
        self.lora.merge_into(self.weight)
        base = nn.Linear(self.in_features, self.out_features, bias=False, device="meta")
        base.weight, base.bias = self.weight, self.bias
        return base
