"""Attention by document on any device: flash attention, or else the CPU kernel or PyTorch's attention on each tile."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from polymoe.kernels.cpu.attention import attention, kernel_for
from polymoe.kernels.cpu.library import Library
from polymoe.kernels.devices import has_fast_bf16
from polymoe.nn.attention.documents import Documents, Tile
from polymoe.nn.attention.flash import attend_in_flash, flash_can_serve, joined
from polymoe.nn.context import SameDraws

# Documents that share a tile pay for all its pairs. That decides on a CPU, and elsewhere the number of launches does.
_TILE_CPU, _TILE_GPU = 128, 1024
# A fused kernel holds no scores, so a long document's tiles can be this many times as tall.
_TALLER = 4
# CUDA's fused kernels take heads of a multiple of this width.
_ALIGNMENT = 8


def tile_size(on_cpu: bool, is_tall: bool = False) -> int:
    return (_TILE_CPU if on_cpu else _TILE_GPU) * (_TALLER if is_tall else 1)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    documents: Documents,
    *,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Maps [rows, heads, width, head size] to [rows, width, heads, the value's head size].

    Args:
        key: like `value`, it may have fewer heads than the query.
        window: how many tokens a token sees, itself included.
        sinks: a logit for each head that takes part in the softmax, and has no value.
        softcap: scores become `softcap * tanh(score / softcap)`.
    """
    device, (rows, heads, width, _), value_size = query.device, query.shape, value.shape[-1]
    result_dtype = torch.get_autocast_dtype(device.type) if _is_autocast(device) else query.dtype
    if not (softcap or dropout) and flash_can_serve(query, value, result_dtype):
        return attend_in_flash([query, key, value], documents, result_dtype, scale, window, sinks)
    parts = [x.transpose(0, 1).flatten(1, 2)[None].to(result_dtype) for x in (query, key, value)]
    compiled = None if softcap or dropout else kernel_for(*parts)
    is_slow = compiled is None and query.is_cpu and result_dtype == torch.bfloat16 and not has_fast_bf16(device)
    multiple = 1 if query.is_cpu else min(_TILE_GPU, rows * width)
    kernel = _Kernel(documents, scale, window, sinks is not None, softcap, dropout, compiled, is_slow, multiple)

    with _without_autocast(device):
        sink_H = None if sinks is None else sinks.to(torch.promote_types(sinks.dtype, torch.float32)) / scale
        parts = _of_one_size(parts, sink_H)
        size, cut = tile_size(query.is_cpu), tile_size(query.is_cpu, is_tall=kernel.is_fused and window is None)
        tiles = documents.tiles(size, cut, window, triangles=kernel.is_fused and sinks is None)
        if kernel.is_fused and not kernel.widens and not any(tile.earlier for tile in tiles):
            # Unlike a slice for each tile, a split has one gradient of the full size.
            sizes = [tile.queries.stop - tile.queries.start for tile in tiles]
            pieces = zip(tiles, *(x.split(sizes, dim=2) for x in parts), strict=True)
            result = joined([kernel(*piece).transpose(1, 2) for piece in pieces], dim=1)
        else:
            result = _RecomputedTiles.apply(kernel, tiles, *parts)
    return result[..., :value_size].reshape(rows, width, heads, value_size)


def _of_one_size(parts: list[Tensor], sink_H: Tensor | None) -> list[Tensor]:
    """Fused kernels want heads of one size, and know no sinks. So a sink's logit becomes the last entry of its head's
    queries, where every key has 0 but the one that `_Kernel` adds."""
    query, key, value = parts
    size = max(query.shape[-1] + (sink_H is not None), value.shape[-1])
    if sink_H is not None:
        size += -size % _ALIGNMENT
        column = sink_H.to(query).view(1, -1, 1, 1).expand(*query.shape[:-1], 1)
        query = torch.cat([F.pad(query, (0, size - 1 - query.shape[-1])), column], dim=-1)
    return [x if x.shape[-1] == size else F.pad(x, (0, size - x.shape[-1])) for x in (query, key, value)]


@dataclass(frozen=True)
class _Kernel:
    """Computes one tile. Tensors are [1, heads, tokens, head size]."""

    documents: Documents
    scale: float
    window: int | None
    has_sinks: bool
    softcap: float | None
    dropout: float
    compiled: Library | None
    widens: bool  # computes in fp32 where bf16 is slow, and is run again so that no wide copies are kept
    multiple: int  # of which a tile's sides are padded to be, since some devices plan anew for every shape

    @property
    def is_fused(self) -> bool:
        """No fused kernel caps scores. A CPU's has no dropout, and a GPU's need not draw the same when run again."""
        return not (self.softcap or self.dropout)

    def __call__(self, tile: Tile, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        sees_QK = None if tile.is_triangle else self.documents.mask(tile, self.window, query.device)
        if self.widens:
            return self._attend(sees_QK, query.float(), key.float(), value.float()).to(query.dtype)
        more_queries, more_keys = (-x.shape[2] % self.multiple for x in (query, key))
        if not (more_queries or more_keys):
            return self._attend(sees_QK, query, key, value)
        if sees_QK is not None:  # a query that saw nothing would give NaN
            sees_QK = F.pad(F.pad(sees_QK, (0, more_keys)), (0, 0, 0, more_queries), value=True)
        padded = (
            F.pad(x, (0, 0, 0, more)) for x, more in ((query, more_queries), (key, more_keys), (value, more_keys))
        )
        return self._attend(sees_QK, *padded)[:, :, : query.shape[2]]

    def _attend(self, sees_QK: Tensor | None, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self.has_sinks and sees_QK is not None:
            key, value = F.pad(key, (0, 0, 0, 1)), F.pad(value, (0, 0, 0, 1))
            key[..., -1, -1].fill_(1)
            sees_QK = F.pad(sees_QK, (0, 1), value=True)
        if self.compiled is not None:
            query, key, value = (x.squeeze(0) for x in (query, key, value))  # unlike an index, it has a free gradient
            return attention(self.compiled, query, key, value, sees_QK, self.scale)[None]
        groups = query.shape[1] // key.shape[1]
        if groups > 1 and not (self.is_fused and query.is_cpu):  # on a GPU, some kernels take no grouped heads
            key, value, groups = *(x[:, :, None].expand(-1, -1, groups, -1, -1).flatten(1, 2) for x in (key, value)), 1
        if self.is_fused:
            return F.scaled_dot_product_attention(
                query, key, value, sees_QK, is_causal=sees_QK is None, scale=self.scale, enable_gqa=groups > 1
            )
        assert sees_QK is not None
        scores = query @ key.mT * self.scale
        if self.softcap:
            capped = torch.tanh(scores / self.softcap) * self.softcap
            scores = torch.cat([capped[..., :-1], scores[..., -1:]], dim=-1) if self.has_sinks else capped
        wide = torch.promote_types(scores.dtype, torch.float32)
        weights = scores.masked_fill(~sees_QK, -torch.inf).softmax(dim=-1, dtype=wide).to(value.dtype)
        return F.dropout(weights, self.dropout) @ value


class _RecomputedTiles(torch.autograd.Function):
    """Keeps only its inputs, and runs each tile again in backward. Autograd would keep every tile's keys, mask and
    perhaps scores, which add up to the square of a long document."""

    @staticmethod
    def forward(ctx: Any, kernel: _Kernel, tiles: Sequence[Tile], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.kernel, ctx.tiles = kernel, tiles
        ctx.same_draws = SameDraws(query.device) if kernel.dropout else nullcontext()
        result = query.new_empty(query.transpose(1, 2).shape)
        for tile in tiles:
            result[:, tile.queries] = kernel(tile, *_inputs(tile, query, key, value)).transpose(1, 2)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = whole = [x.detach() for x in ctx.saved_tensors]
        wide = torch.promote_types(key.dtype, torch.float32)  # a prefix's gradient is a sum over many tiles
        grad_query, sums = torch.empty_like(query), [torch.zeros_like(x, dtype=wide) for x in (key, value)]
        with ctx.same_draws, _without_autocast(query.device):
            for tile in ctx.tiles:
                inputs = [x.requires_grad_() for x in _inputs(tile, *whole)]
                with torch.enable_grad():
                    result = ctx.kernel(tile, *inputs)
                found = torch.autograd.grad(result, inputs, grad[:, tile.queries].transpose(1, 2))
                grad_query[:, :, tile.queries] = found[0]
                sizes = [span.stop - span.start for span in tile.keys]
                for total, of_tile in zip(sums, found[1:], strict=True):
                    for span, part in zip(tile.keys, of_tile.split(sizes, dim=2), strict=True):
                        total[:, :, span].add_(part)
        return None, None, grad_query, *(total.to(key.dtype) for total in sums)


def _inputs(tile: Tile, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    gathered = (joined([x[:, :, span] for span in tile.keys], dim=2) for x in (key, value))
    return [query[:, :, tile.queries], *gathered]


def _is_autocast(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


def _without_autocast(device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if _is_autocast(device) else nullcontext()
