"""Adds LoRA to a transformers MoE and merges it back: factored adapters, and a few rows of the embedding and head.

A base model often has the tokens of its chat template without having been trained on them. Their rows in the head are
then alike, so that no hidden state, and so no adapter, can favour one of them. That is why those rows train too.
"""

import re
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from polymoe.errors import UserError
from polymoe.kernels.packed import PackedWeight
from polymoe.models.architecture import require_blocks
from polymoe.models.internals import register
from polymoe.models.streaming import edit, widen_stack
from polymoe.nn.block import expert_stacks, is_experts, stacked_weights
from polymoe.nn.local_experts import local_experts
from polymoe.nn.lora import LoraAdapter, LoraLinear
from polymoe.nn.packed_experts import packed_weights, set_frozen_weight
from polymoe.nn.stacked_experts import IMPLEMENTATION, implementation_of, switch_to_kernel
from polymoe.parallel.parallelize import parallel_of

_Model = TypeVar("_Model", bound=nn.Module)

_TARGETS = ("attention", "experts")
_HOOKS = "polymoe_lora_hooks"
_BLOCK_NAME = re.compile(r"\w+(?=\.experts\.lora\.)")

ROWS = "token_rows"
# As a share of a typical row's distance from the mean row. The chat tokens of SmolLM2-135M are within 0.03 of another
# row. In its instruct model they are 0.17 away, and those of Granite 3.1 instruct at least 0.07 from any such point.
_ALIKE = 0.05
_CHUNK_ROWS = 4096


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
                hooks.append(experts.register_forward_pre_hook(require_kernel))
    setattr(model, _HOOKS, hooks)
    return model


def merge_lora(model: _Model) -> _Model:
    """Adds the adapters into the weights and removes them, in place, which leaves a stock transformers model.

    Packed experts are widened first, since their codes are too coarse to take the update.
    """
    if not has_lora(model):
        raise UserError("merge_lora: this model has no adapters from add_lora.")
    _merge_token_rows(model)
    for experts, side in expert_stacks(model).values():
        if isinstance(side.matrix, PackedWeight):
            dtype = next(weight.dtype for weight in model.parameters() if weight.is_floating_point())
            set_frozen_weight(experts, side.attribute, widen_stack(side.matrix, dtype, experts.is_transposed))
    modules: list[tuple[str, Any]] = list(model.named_modules())
    for name, module in modules:
        if isinstance(module, LoraLinear):
            model.set_submodule(name, module.merged().train(module.training))
        elif is_experts(module) and hasattr(module, "lora"):
            for attribute, adapter in module.lora.items():
                edit(getattr(module, attribute), partial(_merge_stack, adapter, module.is_transposed))
            del module.lora
        for hook in vars(module).pop(_HOOKS, ()):
            hook.remove()
    return model


def _merge_stack(adapter: LoraAdapter, is_transposed: bool, weight: Tensor) -> None:
    adapter.merge_into(weight.mT if is_transposed else weight)


def adapted_weights(model: nn.Module) -> dict[Tensor, LoraAdapter]:
    adapters: dict[Tensor, Any] = {part.weight: part.lora for part in model.modules() if isinstance(part, LoraLinear)}
    stacks = ((experts, side.attribute) for experts, side in expert_stacks(model).values() if hasattr(experts, "lora"))
    return adapters | {getattr(experts, attribute): experts.lora[attribute] for experts, attribute in stacks}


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


@torch.no_grad()
def untrained_tokens(model: Any, candidates: Collection[int]) -> list[int]:
    """Finds those whose row in the head hardly differs from another token's, from the mean row or from zero."""
    head_VH, tokens = model.get_output_embeddings().weight, sorted(candidates)
    if not tokens:
        return []
    chunks, rows_TH = head_VH.split(_CHUNK_ROWS), head_VH[tokens].float()
    mean_H = sum(chunk.float().sum(0) for chunk in chunks) / len(head_VH)
    typical = torch.cat([(chunk.float() - mean_H).norm(dim=1) for chunk in chunks]).median()
    limit = _ALIKE * typical
    alike_T = sum((torch.cdist(rows_TH, chunk.float()) < limit).sum(1) for chunk in chunks)  # each counts itself
    is_untrained_T = (alike_T > 1) | ((rows_TH - mean_H).norm(dim=1) < limit) | (rows_TH.norm(dim=1) < limit)
    return [token for token, is_untrained in zip(tokens, is_untrained_T.tolist(), strict=True) if is_untrained]


def add_token_rows(model: Any, tokens: Sequence[int]) -> None:
    """What trains is a change to each row, in fp32. Plain layers hold it, since the monitor knows their gradients."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    zeros = [torch.zeros(len(tokens), part.weight.shape[1], device=part.weight.device) for part in (embedding, head)]
    inputs = nn.Embedding.from_pretrained(zeros[0], freeze=False)
    outputs = nn.Linear(head.weight.shape[1], len(tokens), bias=False, device="meta")
    outputs.weight = inputs.weight if head.weight is embedding.weight else nn.Parameter(zeros[1])
    for part, rows, hook in ((embedding, inputs, _change_embeddings), (head, outputs, _change_logits)):
        rows.register_buffer("tokens", torch.tensor(tokens, device=part.weight.device))
        part.add_module(ROWS, rows)
        part.token_rows_hook = part.register_forward_hook(hook)


def _change_embeddings(embedding: Any, args: tuple[Tensor], output: Tensor) -> Tensor:
    has_row, row = (args[0][..., None] == embedding.token_rows.tokens).max(dim=-1)
    change = embedding.token_rows(row) * has_row[..., None] * getattr(embedding, "embed_scale", 1)
    return output + change.to(output.dtype)


def _change_logits(head: Any, args: tuple[Tensor], logits: Tensor) -> Tensor:
    change = head.token_rows(args[0].to(head.token_rows.weight.dtype))
    return logits.index_add(-1, head.token_rows.tokens, change.to(logits.dtype))


def layers_with_rows(model: nn.Module) -> dict[str, Any]:
    """Finds the embedding, and the head unless it is tied to that, if rows of theirs train."""
    by_weight = {part.token_rows.weight: (name, part) for name, part in reversed(_with_rows(model))}
    return dict(reversed(by_weight.values()))


def _with_rows(model: nn.Module) -> list[tuple[str, Any]]:
    return [(name, part) for name, part in model.named_modules() if hasattr(part, ROWS)]


def trained_tokens(model: nn.Module) -> list[int]:
    return next((part.token_rows.tokens.tolist() for _, part in _with_rows(model)), [])


def trained_rows(layer: Any) -> Tensor:
    return (layer.weight[layer.token_rows.tokens] + layer.token_rows.weight).detach()


@torch.no_grad()
def _merge_token_rows(model: nn.Module) -> None:
    for layer in layers_with_rows(model).values():
        layer.weight[layer.token_rows.tokens] = trained_rows(layer).to(layer.weight.dtype)
    for _, part in _with_rows(model):
        part.token_rows_hook.remove()
        del part.token_rows, part.token_rows_hook
