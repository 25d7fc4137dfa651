"""Attention by document on PyTorch's variable-length flash attention, which builds no mask and plans for no shape.

This file alone calls the two private operators behind `torch.nn.attention.varlen`. That wrapper keeps the gathered keys
for backward, and does not let sinks correct what its backward pass reads.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from polymoe.kernels import devices
from polymoe.nn.attention.documents import Documents
from polymoe.nn.attention.sequences import FlashCall

_ALIGNMENT, _WIDEST_HEAD = 8, 256
# On consumer GPUs, backward refuses some of the sizes between this one and the widest.
_WIDEST_UNPADDED_HEAD = 192


def flash_can_serve(query: Tensor, value: Tensor, dtype: torch.dtype) -> bool:
    return devices.has_flash_attention(query.device, dtype) and max(query.shape[-1], value.shape[-1]) <= _WIDEST_HEAD


def attend_in_flash(
    parts: list[Tensor],
    documents: Documents,
    dtype: torch.dtype,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
) -> Tensor:
    """`parts` are the query, the key and the value."""
    value_size, size = parts[2].shape[-1], max(part.shape[-1] for part in parts)
    size = size + -size % _ALIGNMENT if size <= _WIDEST_UNPADDED_HEAD else _WIDEST_HEAD
    parts = [x if x.shape[-1] == size else F.pad(x, (0, size - x.shape[-1])) for x in parts]
    options = {"scale": scale} | ({} if window is None else {"window_size_left": window - 1, "window_size_right": 0})
    result = _FlashAttention.apply(documents.flash_calls(parts[0].device), dtype, options, sinks, *parts)
    return result if size == value_size else result[..., :value_size]


class _FlashAttention(torch.autograd.Function):
    """Inside, tensors are [tokens, heads, head size], and the logarithm of each softmax's sum is [heads, tokens]."""

    @staticmethod
    def forward(
        ctx: Any, calls: list[FlashCall], dtype: torch.dtype, options: dict[str, Any], sinks: Tensor | None, *parts: Any
    ) -> Tensor:
        ctx.calls, ctx.options, ctx.shape = calls, options, parts[0].shape[::2]
        query, key, value = (_by_token(x, dtype) for x in parts)
        outs, log_sums, ctx.states = [], [], []
        for call in calls:
            out, log_sum, *state, _ = torch.ops.aten._flash_attention_forward.default(
                *_inputs(call, query, key, value), *call.bounds, 0.0, True, False, **options
            )
            outs.append(out)
            log_sums.append(log_sum)
            ctx.states.append(state)
        out, log_sum_HN = joined(outs, 0), joined(log_sums, 1)
        if sinks is not None:
            # A sink only enlarges the softmax's sum. With that sum and this output, the kernel's backward is right.
            with_sink_HN = torch.logaddexp(log_sum_HN, sinks.float()[:, None])
            out.mul_((log_sum_HN - with_sink_HN).exp_().T[:, :, None])
            log_sum_HN = with_sink_HN
        out = out.unflatten(0, ctx.shape)
        ctx.save_for_backward(sinks, query, key, value, out, log_sum_HN)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sinks, query, key, value, out, log_sum_HN = ctx.saved_tensors
        grad, out, grad_sinks = grad.contiguous().flatten(0, 1), out.flatten(0, 1), None
        if ctx.needs_input_grad[3]:
            dots_HN = (grad.float() * out).sum(dim=2).T
            grad_sinks = -((sinks.float()[:, None] - log_sum_HN).exp_() * dots_HN).sum(dim=1)

        # A prefix's gradient is a sum over many sequences.
        is_shared, grad_queries = ctx.calls[0].sizes.gathered_keys > 0, []
        others = [x.new_zeros(2 * len(x), *x.shape[1:], dtype=torch.float32) for x in (key, value) if is_shared]
        for call, state in zip(ctx.calls, ctx.states, strict=True):
            own = call.queries
            tensors = grad[own], *_inputs(call, query, key, value), out[own], log_sum_HN[:, own].contiguous()
            grad_query, *found = torch.ops.aten._flash_attention_backward.default(
                *tensors, *call.bounds, 0.0, True, *state, **ctx.options
            )
            grad_queries.append(grad_query)
            if is_shared:
                for total, part in zip(others, found, strict=True):
                    total.index_add_(0, call.gather[1], part.float())
            else:
                others = found
        grads = (x[: len(query)].unflatten(0, ctx.shape).transpose(1, 2) for x in (joined(grad_queries, 0), *others))
        return None, None, None, grad_sinks, *grads


def _by_token(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.transpose(1, 2).to(dtype, memory_format=torch.contiguous_format).contiguous().flatten(0, 1)


def _inputs(call: FlashCall, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if not call.sizes.gathered_keys:
        return query, key, value
    token_K, _ = call.gather
    return query[call.queries], key.index_select(0, token_K), value.index_select(0, token_K)


def joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
