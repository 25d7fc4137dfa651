"""Gives the parts of a model their dtypes, where one does not suit all."""

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from polymoe.nn.block import ROUTER_NAMES, expert_stacks, find_blocks
from polymoe.nn.linear import KernelLinear
from polymoe.nn.lora import LoraLinear
from polymoe.nn.moe.gating import Router, full_precision


def building_norms_and_routers_in_fp32() -> AbstractContextManager[object]:
    """transformers then loads them without rounding, also from a checkpoint in bf16 that has them in fp32."""

    def widen(_parent: nn.Module, name: str, module: nn.Module | None) -> None:
        if module is not None and (name in ROUTER_NAMES or _is_norm(module)):
            for weight in module.parameters(recurse=name in ROUTER_NAMES):
                weight.data = weight.data.float() if weight.is_meta and weight.is_floating_point() else weight.data

    return register_module_module_registration_hook(widen)


def keep_norms_and_routers_in_fp32(model: Any) -> None:
    """Prepares a model for autocast, in place. One stored in bf16 then computes what its fp32 copy would."""
    routers = [block.router.module for block in find_blocks(model) if block.router is not None]
    norms = [module for module in model.modules() if _is_norm(module)]
    weights = [weight for router in routers for weight in router.parameters()]
    for weight in weights + [weight for norm in norms for weight in norm.parameters(recurse=False)]:
        if weight.is_floating_point():
            weight.data = weight.data.float()
    for router in routers:
        if not isinstance(router, Router):  # polymoe's own leaves autocast by itself
            router.forward = partial(_route, router.forward)
    # The residual stream takes the embedding's dtype, and a norm rounds its result to that.
    if (embedding := model.get_input_embeddings()).weight.dtype != torch.float32:
        embedding.register_forward_hook(_widen, prepend=True)
        for entry in (model, model.base_model):  # its dtypes now fit together only under autocast, whoever calls it
            entry.forward = update_wrapper(partial(_under_autocast, entry), entry.forward)


def narrow_exact_weights(model: Any) -> None:
    """Holds in bf16, and freezes, the matrices that only the CPU kernel reads and whose values are all exact in it."""
    stacks = [getattr(experts, side.attribute) for experts, side in expert_stacks(model).values()]
    for weight in filter(Tensor.is_floating_point, stacks + _private_linear_weights(model)):
        if all(torch.equal(part.bfloat16().float(), part) for part in weight.detach().chunk(32)):
            weight.requires_grad_(False).data = weight.data.bfloat16()


def _private_linear_weights(model: Any) -> list[Tensor]:
    """Some families reach into a linear layer, to multiply by its weight or to round their input to its dtype."""
    source = inspect.getsource(sys.modules[type(model.base_model).__module__])
    return [
        layer.weight
        for path, layer in model.base_model.named_modules()
        if isinstance(layer, KernelLinear | LoraLinear)
        and set(path.split(".")).isdisjoint(ROUTER_NAMES)
        and f"{path.rpartition('.')[2]}.weight" not in source
    ]


def _is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__ and not isinstance(module, nn.Embedding)


def _widen(_module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
    return output.float()


def _under_autocast(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A pair of hooks would leave autocast open after Ctrl-C, and its cached copies of weights would go stale."""
    with torch.autocast(model.device.type, torch.bfloat16):
        return type(model).forward(model, *args, **kwargs)


def _route(forward: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Logits in bf16 often tie, and the choice of experts then goes by their order."""
    with full_precision(x.device):
        return forward(x.float(), *args, **kwargs)
