"""Gives the parts of a model their dtypes, where one does not suit all."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from polymoe.nn.block import find_blocks, is_experts, stacked_weights
from polymoe.nn.moe.gating import Router, full_precision


def keep_norms_and_routers_in_fp32(model: Any) -> None:
    """Prepares a model for autocast, in place. One stored in bf16 then computes what its fp32 copy would."""
    routers = [block.router.module for block in find_blocks(model) if block.router is not None]
    norms = [module for module in model.modules() if "Norm" in type(module).__name__]
    weights = [weight for router in routers for weight in router.parameters()]
    for weight in weights + [weight for norm in norms for weight in norm.parameters(recurse=False)]:
        if weight.is_floating_point():
            weight.data = weight.data.float()
    for router in routers:
        if not isinstance(router, Router):  # polymoe's own leaves autocast by itself
            router.forward = partial(_route, router)
    # The residual stream takes the embedding's dtype, and a norm rounds its result to that.
    if (embedding := model.get_input_embeddings()).weight.dtype != torch.float32:
        embedding.register_forward_hook(lambda _, __, output: output.float(), prepend=True)


def narrow_exact_experts(model: Any) -> None:
    """Holds in bf16, and freezes, the experts' matrices whose values are all exact in it. The kernel widens them."""
    for block in find_blocks(model):
        for side in stacked_weights(block.experts.module) if is_experts(block.experts.module) else ():
            weight = getattr(block.experts.module, side.attribute).requires_grad_(False)
            if all(torch.equal(matrix.bfloat16().float(), matrix) for matrix in weight):
                weight.data = weight.data.bfloat16()


def _route(router: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Logits in bf16 often tie, and the choice of experts then goes by their order."""
    with full_precision(x.device):
        return type(router).forward(router, x.float(), *args, **kwargs)
