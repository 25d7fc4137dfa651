"""Low-rank adapters (Hu et al., arXiv 2106.09685) that stay factored.

Dropout before a linear layer's adapter is PEFT's, with a mask for each token. The kernel and a family's router take an
adapter only as a change to their weight, so there a call draws one mask for each matrix, on the columns of `a`. Each
token then loses inputs with the same chance, and tokens that meet the same matrix in one call lose the same ones.
"""

from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from polymoe.kernels import LoraFactors
from polymoe.kernels.linear import linear
from polymoe.kernels.packed import PackedWeight
from polymoe.nn.local_experts import LocalExperts

UPDATE = "polymoe_lora_update"


class LoraAdapter(nn.Module):
    """Holds the update `scale * b @ a` to one matrix [out, in], or to a stack of them [experts, out, in]."""

    def __init__(
        self,
        weight: Tensor | PackedWeight,
        rank: int,
        alpha: float,
        dropout: float = 0.0,
        local: LocalExperts | None = None,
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
        self.rank, self.alpha, self.dropout = rank, alpha, dropout

    @property
    def factors(self) -> LoraFactors:
        return LoraFactors(self.a, self.b, self.alpha / self.rank)

    @property
    def drops(self) -> bool:
        return self.training and self.dropout > 0

    def forward(self, x: Tensor) -> Tensor:
        """Returns what the update to one matrix adds to its output."""
        a, b, scale = self.factors
        return linear(scale * linear(x, a.to(x.dtype)), b.to(x.dtype))

    def draw_mask(self) -> Tensor | None:
        """Returns dropout's factor on each column of `a`, as [1, in] or [experts, 1, in], if any are to be dropped."""
        return F.dropout(torch.ones_like(self.a[..., :1, :]), self.dropout) if self.drops else None

    def masked(self, mask: Tensor | None) -> LoraFactors:
        return self.factors if mask is None else self.factors._replace(a=self.a * mask)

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
        return f"rank={self.rank}, alpha={self.alpha}, dropout={self.dropout}"


class EmbeddingAdapter(LoraAdapter):
    """It sees the table as a head does, as [vocabulary, hidden]. As in PEFT, no token is dropped."""

    def __init__(self, embedding: nn.Embedding, rank: int, alpha: float) -> None:
        super().__init__(embedding.weight, rank, alpha)
        self.padding_idx = embedding.padding_idx

    def forward(self, x: Tensor) -> Tensor:
        """Returns the update's rows for these tokens."""
        a, b, scale = self.factors
        return (scale * F.embedding(x, b, self.padding_idx)) @ a


def add_to_embeddings(embedding: Any, args: tuple[Tensor], output: Tensor) -> Tensor:
    """This is a forward hook, since families have embeddings of their own, some of which scale the rows."""
    return output + (embedding.lora(args[0]) * getattr(embedding, "embed_scale", 1)).to(output.dtype)


class Update(NamedTuple):
    """An adapted weight's node in autograd's graph has this under `UPDATE`, where the monitor finds its factors."""

    adapter: LoraAdapter
    mask: Tensor | None


def with_adapted_weight(router: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a module that multiplies by its `weight` in code of its own, with the update added to that."""
    if not hasattr(router, "lora"):  # it was merged, and a wrapper from later on still calls this
        return type(router).forward(router, *args, **kwargs)
    weight, mask = router.weight, router.lora.draw_mask()
    a, b, scale = router.lora.masked(mask)
    with torch.autocast("cpu" if a.is_meta else a.device.type, enabled=False):
        adapted = torch.addmm(weight.to(a.dtype), b, a, alpha=scale)
    if not torch.compiler.is_compiling() and adapted.grad_fn is not None:
        cast(Any, adapted.grad_fn).metadata[UPDATE] = Update(router.lora, mask)
    vars(router)["weight"] = adapted.to(weight.dtype)
    try:
        return type(router).forward(router, *args, **kwargs)
    finally:
        del vars(router)["weight"]  # it has only hidden the parameter


class LoraLinear(nn.Linear):
    """Adds an adapter to a linear layer. The base's weights keep their names in the state dict."""

    def __init__(self, base: nn.Linear, rank: int, alpha: float, dropout: float = 0.0) -> None:
        super().__init__(base.in_features, base.out_features, bias=False, device="meta")
        self.weight, self.bias = base.weight, base.bias
        self.lora = LoraAdapter(base.weight, rank, alpha, dropout)

    def forward(self, input: Tensor) -> Tensor:
        if self.lora.drops:
            return linear(input, self.weight, self.bias) + self.lora(F.dropout(input, self.lora.dropout))
        return linear(input, self.weight, self.bias, self.lora.factors)

    def without_adapter(self) -> nn.Linear:
        base = nn.Linear(self.in_features, self.out_features, bias=False, device="meta")
        base.weight, base.bias = self.weight, self.bias
        return base
