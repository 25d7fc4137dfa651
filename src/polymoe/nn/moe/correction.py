"""Load balancing without a loss (Wang et al., arXiv 2408.15664), for our router or anyone else's."""

import torch
from torch import Tensor


@torch.no_grad()
def update_correction_bias(bias: Tensor, counts_E: Tensor, rate: float, even_E: Tensor | None = None) -> None:
    """Moves each expert's bias, [E] or [1, E], by `rate` toward its even load, which by default is the mean."""
    if bias.dtype.itemsize < 4:
        bias.data = bias.float()  # a step this small vanishes in 16 bits
    shortfall_E = counts_E.sum() - counts_E * len(counts_E) if even_E is None else even_E - counts_E
    bias.add_(shortfall_E.sign().to(bias), alpha=rate)
