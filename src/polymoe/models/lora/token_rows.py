"""Trains a few rows of the embedding and the head, beside the adapters: those of new tokens, and of untrained ones.

A base model often has the tokens of its chat template without having been trained on them. Their rows in the head are
then alike, so that no hidden state, and so no adapter, can favour one of them. That is why those rows train too.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from polymoe.models.lora.targets import has_plain_embedding

ROWS = "token_rows"
# As a share of a typical row's distance from the mean row. The chat tokens of SmolLM2-135M are within 0.03 of another
# row. In its instruct model they are 0.17 away, and those of Granite 3.1 instruct at least 0.07 from any such point.
_ALIKE = 0.05
_CHUNK_ROWS = 4096


@torch.no_grad()
def untrained_tokens(model: Any, candidates: Collection[int]) -> list[int]:
    """Finds those whose row in the head hardly differs from another token's, from the mean row or from zero."""
    head_VH, tokens = model.get_output_embeddings().weight, sorted(candidates)
    if not tokens or not has_plain_embedding(model):
        return []
    chunks, rows_TH = head_VH.split(_CHUNK_ROWS), head_VH[tokens].float()
    mean_H = sum(chunk.float().sum(0) for chunk in chunks) / len(head_VH)
    typical = torch.cat([(chunk.float() - mean_H).norm(dim=1) for chunk in chunks]).median()
    limit = _ALIKE * typical
    alike_T = sum((torch.cdist(rows_TH, chunk.float()) < limit).sum(1) for chunk in chunks)  # each counts itself
    is_untrained_T = (alike_T > 1) | ((rows_TH - mean_H).norm(dim=1) < limit) | (rows_TH.norm(dim=1) < limit)
    return [token for token, is_untrained in zip(tokens, is_untrained_T.tolist(), strict=True) if is_untrained]


def add_token_rows(model: Any, tokens: Collection[int]) -> None:
    """What trains is a change to each row, in fp32. Plain layers hold it, since the monitor knows their gradients.

    Rows that train already keep their changes, and all are in the order of their tokens.
    """
    embedding, head, earlier = model.get_input_embeddings(), model.get_output_embeddings(), trained_tokens(model)
    tokens = sorted({*tokens, *earlier})
    changes = [torch.zeros(len(tokens), part.weight.shape[1], device=part.weight.device) for part in (embedding, head)]
    for part, change in zip((embedding, head), changes, strict=True) if earlier else ():
        change[[tokens.index(token) for token in earlier]] = part.token_rows.weight.detach()
    _remove_token_rows(model)
    inputs = nn.Embedding.from_pretrained(changes[0], freeze=False)
    outputs = nn.Linear(head.weight.shape[1], len(tokens), bias=False, device="meta")
    outputs.weight = inputs.weight if head.weight is embedding.weight else nn.Parameter(changes[1])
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
def set_trained_rows(layer: Any, tokens: Sequence[int], rows_TH: Tensor) -> None:
    """Gives these values to some of the rows that train. The frozen weight stays as it is."""
    places = [layer.token_rows.tokens.tolist().index(token) for token in tokens]
    layer.token_rows.weight[places] = rows_TH.float() - layer.weight[list(tokens)].float()


@torch.no_grad()
def merge_token_rows(model: nn.Module) -> None:
    for layer in layers_with_rows(model).values():
        layer.weight[layer.token_rows.tokens] = trained_rows(layer).to(layer.weight.dtype)
    _remove_token_rows(model)


def _remove_token_rows(model: nn.Module) -> None:
    for _, part in _with_rows(model):
        part.token_rows_hook.remove()
        del part.token_rows, part.token_rows_hook
