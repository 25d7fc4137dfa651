"""Adds adapters to a model, and merges them back."""

from collections.abc import Collection
from functools import partial
from typing import Any, TypeVar, get_args

from torch import Tensor, nn
from transformers import PreTrainedModel

from polymoe.config.model import LoraTarget
from polymoe.errors import UserError
from polymoe.kernels.packed import PackedWeight
from polymoe.models.architecture import require_blocks
from polymoe.models.formats.stored_names import StoredNames
from polymoe.models.internals import declare_tied, register
from polymoe.models.lora.targets import find_targets
from polymoe.models.lora.token_rows import merge_token_rows
from polymoe.models.streaming import edit, widen_stack
from polymoe.nn.block import expert_stacks, is_experts, stacked_weights
from polymoe.nn.local_experts import local_experts
from polymoe.nn.lora import EmbeddingAdapter, LoraAdapter, LoraLinear, add_to_embeddings, with_adapted_weight
from polymoe.nn.packed_experts import packed_weights, set_frozen_weight
from polymoe.nn.slices import sliced_weights
from polymoe.nn.stacked_experts import IMPLEMENTATION, implementation_of, switch_to_kernel
from polymoe.nn.staged_lora import refuse_stages
from polymoe.parallel.parallelize import parallel_of

_Model = TypeVar("_Model", bound=nn.Module)

_HOOKS = "polymoe_lora_hooks"


def add_lora(
    model: _Model,
    rank: int = 8,
    *,
    alpha: float | None = None,
    targets: Collection[str] = ("attention", "experts"),
    layers: Collection[int] | None = None,
    dropout: float = 0.0,
) -> _Model:
    """Freezes `model` and gives it trainable adapters, in place. The experts switch to the polymoe backend.

    Args:
        rank: of each adapter. Every routed expert has one on each of its projections.
        alpha: the update is scaled by `alpha / rank`. By default it equals the rank.
        targets: "attention" for the linear layers of attention modules, "experts" for the routed experts, "mlp" for
            dense blocks and shared experts, "router", and "embeddings" for the embedding and the head.
        layers: the numbers of the layers that get adapters, from 0. By default all do.
        dropout: the chance that an input of an adapter is dropped in training.
    """
    alpha = rank if alpha is None else alpha
    _check_arguments(rank, alpha, targets, layers, dropout)
    refuse_stages(model, "add_lora")
    if has_lora(model):
        raise UserError("add_lora: this model already has adapters. Call merge_lora first.")
    if parallel_of(model) is not None:
        raise UserError("add_lora: this model is spread over ranks already. Call add_lora before parallelize.")
    blocks = require_blocks(model, "add_lora")
    found = find_targets(model, blocks, targets, layers, "add_lora")

    register()
    model.requires_grad_(False)
    for block in blocks:
        switch_to_kernel(block.experts.module)
    hooks = [model.register_load_state_dict_pre_hook(_restore_adapter_names)]
    module: Any
    for name, module in (item for modules in found.values() for item in modules.items()):
        is_training = module.training
        if is_experts(module):
            sides, local = stacked_weights(module), local_experts(module)
            module.lora = nn.ModuleDict(
                {s.attribute: LoraAdapter(s.matrix, rank, alpha, dropout, local) for s in sides}
            )
            if hasattr(module, "config"):  # those of `polymoe.MoE` have no other backends
                hooks.append(module.register_forward_pre_hook(require_kernel))
        elif type(module) is nn.Linear:
            model.set_submodule(name, module := LoraLinear(module, rank, alpha, dropout).train(is_training))
        elif isinstance(module, nn.Embedding):
            module.lora = EmbeddingAdapter(module, rank, alpha)
            hooks.append(module.register_forward_hook(add_to_embeddings))
        else:
            module.lora = LoraAdapter(module.weight, rank, alpha, dropout)
            module.forward = partial(with_adapted_weight, module)
        module.lora.train(is_training)
    _tie_adapters(model)
    setattr(model, _HOOKS, hooks)
    return model


def _tie_adapters(model: nn.Module) -> None:
    """A head that is tied to the embedding shares its factors, and so stays tied when they are merged."""
    by_weight: dict[Tensor, LoraAdapter] = {}
    for layer in layers_with_adapters(model).values():
        if (first := by_weight.setdefault(layer.weight, layer.lora)) is not layer.lora:
            layer.lora.a, layer.lora.b = first.a, first.b
            declare_tied(layer.lora, "a", "b")


def _check_arguments(rank: int, alpha: float, targets: Collection[str], layers: Any, dropout: float) -> None:
    if not isinstance(rank, int) or rank < 1 or not alpha > 0:
        raise UserError(f"add_lora: found rank={rank!r} and alpha={alpha!r}. Give a positive integer and number.")
    if not targets or not set(targets) <= set(known := get_args(LoraTarget)):
        raise UserError(f"add_lora: found targets={targets!r}. Give a list with some of {', '.join(map(repr, known))}.")
    are_numbers = isinstance(layers, Collection) and all(isinstance(number, int) and number >= 0 for number in layers)
    if layers is not None and not (are_numbers and layers):
        raise UserError(f"add_lora: found layers={layers!r}. Give a list of numbers from 0, or None for all layers.")
    if not isinstance(dropout, int | float) or not 0 <= dropout < 1:
        raise UserError(f"add_lora: found dropout={dropout!r}. Give a number from 0 to below 1.")


def merge_lora(model: _Model) -> _Model:
    """Adds the adapters into the weights and removes them, in place, which leaves a stock transformers model.

    Packed experts are widened first, since their codes are too coarse to take the update.
    """
    refuse_stages(model, "merge_lora")
    if not has_lora(model):
        raise UserError("merge_lora: this model has no adapters from add_lora.")
    if sliced_weights(model):
        raise UserError(
            "merge_lora: this rank has only a part of the adapters. Gather them as docs/reference/python.md shows."
        )
    merge_token_rows(model)
    for experts, side in expert_stacks(model).values():
        if isinstance(side.matrix, PackedWeight):
            dtype = next(weight.dtype for weight in model.parameters() if weight.is_floating_point())
            set_frozen_weight(experts, side.attribute, widen_stack(side.matrix, dtype, experts.is_transposed))
    for weight, adapter in _adapted_matrices(model).items():
        adapter.merge_into(weight)
    modules: list[tuple[str, Any]] = list(model.named_modules())
    for name, module in modules:
        if isinstance(module, LoraLinear):
            model.set_submodule(name, module.without_adapter().train(module.training))
        elif is_experts(module) and hasattr(module, "lora"):
            for attribute, adapter in module.lora.items():
                edit(getattr(module, attribute), partial(_merge_stack, adapter, module.is_transposed))
            del module.lora
        elif isinstance(getattr(module, "lora", None), LoraAdapter):
            del module.lora
            if getattr(module.forward, "func", None) is with_adapted_weight:
                del module.forward
        for hook in vars(module).pop(_HOOKS, ()):
            hook.remove()
    return model


def _merge_stack(adapter: LoraAdapter, is_transposed: bool, weight: Tensor) -> None:
    adapter.merge_into(weight.mT if is_transposed else weight)


def adapted_weights(model: nn.Module) -> dict[Tensor, LoraAdapter]:
    """Returns the adapter of each weight that has one. An embedding and the head that is tied to it are one weight."""
    stacks = ((experts, side.attribute) for experts, side in expert_stacks(model).values() if hasattr(experts, "lora"))
    return _adapted_matrices(model) | {getattr(experts, key): experts.lora[key] for experts, key in stacks}


def _adapted_matrices(model: nn.Module) -> dict[Tensor, LoraAdapter]:
    return {layer.weight: layer.lora for layer in layers_with_adapters(model).values()}


def layers_with_adapters(model: nn.Module) -> dict[str, Any]:
    """Finds the linear layers, routers and embeddings that have one. Experts have theirs by the name of each weight."""
    return {name: part for name, part in model.named_modules() if isinstance(getattr(part, "lora", None), LoraAdapter)}


def has_lora(model: nn.Module) -> bool:
    return any(isinstance(module, LoraAdapter) for module in model.modules())


def _restore_adapter_names(model: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """`save_pretrained` gives some families' modules their old names, and `Trainer` resumes without changing them
    back, which would leave the adapters in them at zero."""
    if isinstance(model, PreTrainedModel):
        names = StoredNames(model, [key.removeprefix(prefix) for key in state if ".lora." in key])
        for saved, (name, *_others) in names.weights.items():
            if prefix + name not in state:
                state[prefix + name] = state.pop(prefix + saved)


def require_kernel(experts: Any, _: object) -> None:
    """This is a forward pre-hook for experts that have adapters or packed weights."""
    if (name := implementation_of(experts)) == IMPLEMENTATION:
        return
    if hasattr(experts, "lora"):
        raise UserError(
            f"The experts implementation {name!r} would ignore the adapters. Switch back to 'polymoe', or call "
            "merge_lora first."
        )
    if packed_weights(experts):
        raise UserError(f"The experts implementation {name!r} cannot read packed weights. Switch back to 'polymoe'.")
