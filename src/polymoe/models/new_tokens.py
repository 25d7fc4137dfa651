"""Gives the tokens of `model.new_tokens` their rows in the embedding and the head."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from polymoe.config import ModelConfig
from polymoe.errors import UserError
from polymoe.models.architecture import add_tokens, load_tokenizer
from polymoe.models.lora import add_token_rows, has_lora, layers_with_rows, set_trained_rows
from polymoe.models.lora.targets import has_plain_embedding

# A new row starts this far along the way from the mean row to the mean of its pieces. Its logit is then as far between
# theirs, so even where those pieces are certain, its chance is below the square root of 1 / vocabulary.
_TOWARDS_PIECES = 0.5
# As a share of the rows' spread. It parts tokens that have the same pieces, or nearly so.
_NOISE = 0.25
_CHUNK_ROWS = 4096


@dataclass(frozen=True)
class NewTokens:
    ids: list[int]  # of all that the config names, also those that the tokenizer had
    pieces: dict[int, list[int]]  # for each that it lacked, how it used to spell that text
    seeds: dict[int, int]
    size_before: int
    size: int

    @classmethod
    def read(cls, settings: ModelConfig) -> "NewTokens | None":
        if not settings.new_tokens:
            return None
        tokenizer = load_tokenizer(settings.model_copy(update={"new_tokens": []}))
        size_before, texts = len(tokenizer), settings.new_tokens
        spelt = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
        ids = add_tokens(tokenizer, texts)
        pieces = {token: old for token, old in zip(ids, spelt, strict=True) if token >= size_before}
        seeds = {token: zlib.crc32(text.encode()) for token, text in zip(ids, texts, strict=True)}
        return cls(ids, pieces, seeds, size_before, len(tokenizer))

    def with_those_beyond(self, rows: int) -> "NewTokens":
        """A tokenizer may have had tokens that its model has no rows for. They get some now, and so are new too."""
        beyond = range(rows, self.size_before)
        return replace(
            self,
            ids=sorted({*self.ids, *beyond}),
            pieces={token: [] for token in beyond} | self.pieces,
            seeds={token: token for token in beyond} | self.seeds,
        )


@torch.no_grad()
def grow_vocabulary(model: Any, size: int) -> None:
    """Appends rows of zeros, if the spare ones do not suffice. The layers stay the same objects, and stay tied."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if size <= len(embedding.weight):
        return
    own = {id(weight) for part in (embedding, head) for weight in part.parameters()}
    for name, table in (*model.named_parameters(), *model.named_buffers()):
        if table.shape[:1] == embedding.weight.shape[:1] and id(table) not in own:
            raise UserError(
                f"model.new_tokens: they need {size - len(table)} more rows than the model has, and polymoe cannot add "
                f"any to {name}. Name fewer tokens."
            )
    is_tied = head.weight is embedding.weight
    embedding.weight, embedding.num_embeddings = _grown(embedding.weight, size), size
    head.weight, head.out_features = embedding.weight if is_tied else _grown(head.weight, size), size
    if head.bias is not None:  # the mean, as `resize_token_embeddings` gives it to an adapter's base
        head.bias = _grown(head.bias, size, head.bias.float().mean())
    model.config.get_text_config().vocab_size = size
    for part in (part for part in (model, model.base_model) if hasattr(part, "vocab_size")):
        part.vocab_size = size


def _grown(weight: Tensor, size: int, fill: Tensor | float = 0.0) -> nn.Parameter:
    more = weight.new_zeros(size - len(weight), *weight.shape[1:]).add_(fill)
    return nn.Parameter(torch.cat([weight, more]), weight.requires_grad)


@torch.no_grad()
def start_new_tokens(model: Any, tokens: NewTokens, fill: bool) -> None:
    """Lets their rows train, and with `fill` gives those that the tokenizer lacked their first values.

    Under LoRA these values are part of what trains. So the frozen base is the same with any later tokenizer.
    """
    fresh = list(tokens.pieces) if fill else []
    if has_lora(model):
        if not has_plain_embedding(model):
            raise UserError(
                f"model.new_tokens: the embedding of {type(model).__name__} is no plain table, so its rows cannot "
                "train beside adapters. Remove the tokens, or remove model.lora."
            )
        add_token_rows(model, tokens.ids)
        for layer in layers_with_rows(model).values() if fresh else ():
            set_trained_rows(layer, fresh, _first_rows(layer.weight, tokens))
    elif fresh:
        for weight in {model.get_input_embeddings().weight, model.get_output_embeddings().weight}:
            weight[fresh] = _first_rows(weight, tokens).to(weight.dtype)


def _first_rows(weight_VH: Tensor, tokens: NewTokens) -> Tensor:
    """All goes through bf16, so that the rows are the same in whichever dtype the base is held."""
    chunks: Sequence[Tensor] = weight_VH[: tokens.size_before].split(_CHUNK_ROWS)
    count = sum(map(len, chunks))
    mean_H = torch.stack([chunk.bfloat16().double().sum(0) for chunk in chunks]).sum(0) / count
    squares_H = torch.stack([(chunk.bfloat16().double() - mean_H).square().sum(0) for chunk in chunks]).sum(0)
    rows = []
    for token, pieces in tokens.pieces.items():
        of_pieces_H = weight_VH[pieces].bfloat16().double().mean(0) if pieces else mean_H
        noise_H = torch.randn(len(mean_H), generator=torch.Generator().manual_seed(tokens.seeds[token]))
        rows.append(mean_H.lerp(of_pieces_H, _TOWARDS_PIECES) + _NOISE * (squares_H / count).sqrt() * noise_H)
    return torch.stack(rows).bfloat16()
