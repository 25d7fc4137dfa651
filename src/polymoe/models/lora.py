"""Adds factored LoRA adapters to a transformers MoE, and merges them back."""

import re
from collections.abc import Collection
from typing import Any, TypeVar

from torch import nn

from polymoe.errors import UserError
from polymoe.models.architecture import require_blocks
from polymoe.models.backend import register
from polymoe.models.token_rows import merge_token_rows
from polymoe.nn.block import is_experts, stacked_weights
from polymoe.nn.local_experts import local_experts
from polymoe.nn.lora import LoraAdapter, LoraLinear
from polymoe.nn.stacked_experts import IMPLEMENTATION, implementation_of, switch_to_kernel
from polymoe.parallel.parallelize import parallel_of

_Model = TypeVar("_Model", bound=nn.Module)

_TARGETS = ("attention", "experts")
_HOOKS = "polymoe_lora_hooks"
_BLOCK_NAME = re.compile(r"\w+(?=\.experts\.lora\.)")


def add_lora(
    model: _Model, rank: int = 8, *, alpha: float | None = None, targets: Collection[str] = _TARGETS
) -> _Model:
    """Freezes `model` and gives it trainable adapters, in place. The experts switch to the polymoe backend.

    Args:
        rank: of each adapter. Every routed expert has one on each of its projections.
        alpha: the update is scaled by `alpha / rank`. By default it equals the rank.
        targets: "attention" for the linear layers of attention modules, "experts" for the routed experts.
    """
    alpha = rank if alpha is None else alpha
    if not isinstance(rank, int) or rank < 1 or not alpha > 0:
        raise UserError(f"add_lora: found rank={rank!r} and alpha={alpha!r}. Give a positive integer and number.")
    if not targets or not set(targets) <= set(_TARGETS):
        raise UserError(f"add_lora: found targets={targets!r}. Give a list with 'attention', 'experts' or both.")
    if has_lora(model):
        raise UserError("add_lora: this model already has adapters. Call merge_lora first.")
    if parallel_of(model) is not None:
        raise UserError("add_lora: this model is spread over ranks already. Call add_lora before parallelize.")
    blocks = require_blocks(model, "add_lora")
    linears = _attention_linears(model) if "attention" in targets else {}
    if not linears and "experts" not in targets:
        raise UserError("add_lora: found no attention layers to adapt. Add 'experts' to the targets.")

    register()
    model.requires_grad_(False)
    for name, linear in linears.items():
        model.set_submodule(name, LoraLinear(linear, rank, alpha).train(linear.training))
    hooks = [model.register_load_state_dict_pre_hook(_restore_adapter_names)]
    for block in blocks:
        experts: Any = block.experts.module
        switch_to_kernel(experts)
        if "experts" in targets:
            sides, local = stacked_weights(experts), local_experts(experts)
            experts.lora = nn.ModuleDict({s.attribute: LoraAdapter(s.matrix, rank, alpha, local) for s in sides})
            if hasattr(experts, "config"):  # those of `polymoe.MoE` have no other backends
                hooks.append(experts.register_forward_pre_hook(_refuse_other_backends))
    setattr(model, _HOOKS, hooks)
    return model


def merge_lora(model: _Model) -> _Model:
    """Adds the adapters into the weights and removes them, in place, which leaves a stock transformers model."""
    if not has_lora(model):
        raise UserError("merge_lora: this model has no adapters from add_lora.")
    merge_token_rows(model)
    modules: list[tuple[str, Any]] = list(model.named_modules())
    for name, module in modules:
        if isinstance(module, LoraLinear):
            model.set_submodule(name, module.merged().train(module.training))
        elif is_experts(module) and hasattr(module, "lora"):
            for side in stacked_weights(module):
                module.lora[side.attribute].merge_into(side.matrix)
            del module.lora
        for hook in vars(module).pop(_HOOKS, ()):
            hook.remove()
    return model


def has_lora(model: nn.Module) -> bool:
    return any(isinstance(module, LoraAdapter) for module in model.modules())


def _attention_linears(model: nn.Module) -> dict[str, nn.Linear]:
    # Subclasses of Linear override forward, which an adapter would replace.
    return {
        f"{name}.{key}".lstrip("."): child
        for name, module in model.named_modules()
        if type(module).__name__.endswith(("Attention", "MLA", "DeltaNet"))
        for key, child in module.named_children()
        if type(child) is nn.Linear
    }


def _restore_adapter_names(model: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """`save_pretrained` gives some families' blocks their old names, and `Trainer` resumes without changing them
    back, which would leave the experts' adapters at zero."""
    current = {_BLOCK_NAME.sub("*", name): name for name, _ in model.named_parameters(prefix.removesuffix("."))}
    for saved in list(state):
        if (name := current.get(_BLOCK_NAME.sub("*", saved), saved)) not in state:
            state[name] = state.pop(saved)


def _refuse_other_backends(experts: Any, _: object) -> None:
    if implementation_of(experts) != IMPLEMENTATION:
        raise UserError(
            f"The experts implementation {implementation_of(experts)!r} would ignore the adapters. "
            "Switch back to 'polymoe', or call merge_lora first."
        )
