"""`aten._flash_attention_forward` and its backward in their variable-length form, as plain functions on the CPU.

They take the operators' own arguments. Queries are [tokens, heads, d], and keys and values [tokens, kv_heads, d].
"""

import math
from itertools import pairwise

import torch


def forward(query, key, value, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, return_debug_mask, **options):
    _check(query, key, value, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p)
    _require(not return_debug_mask, "the debug mask is not simulated")
    out, logsumexp = torch.zeros_like(query), torch.empty(query.shape[1], len(query), dtype=torch.float32)
    for queries, keys in _segments(cum_seq_q, cum_seq_k):
        q, k, v = (_by_head(x, query) for x in (query[queries], key[keys], value[keys]))
        scores = _scores(q, k, is_causal, **options)
        # A query that sees no key gives zeros, and the kernel reports +inf for it.
        logsumexp[:, queries] = scores.logsumexp(-1).nan_to_num(math.nan, math.inf, math.inf)
        out[queries] = ((scores - logsumexp[:, queries, None]).exp() @ v).transpose(0, 1)
    return out, logsumexp, torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64), query.new_empty(0)


def backward(
    grad_out, query, key, value, out, logsumexp, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, *_, **options
):
    """Like the real kernel, it trusts `out` and `logsumexp`, and does not compute them again."""
    _check(query, key, value, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p)
    _require(all((x.shape, x.dtype) == (query.shape, query.dtype) for x in (out, grad_out)), "out must be like query")
    is_laid_out = logsumexp.shape == (query.shape[1], len(query)) and logsumexp.is_contiguous()
    _require(is_laid_out and logsumexp.dtype == torch.float32, "logsumexp must be contiguous fp32 [heads, tokens]")
    # The keys after the last segment get no gradient, so theirs is whatever the memory held.
    grad_query, grad_key, grad_value = (torch.full_like(x, math.nan) for x in (query, key, value))
    scale = _scale(query, options.get("scale"))
    for queries, keys in _segments(cum_seq_q, cum_seq_k):
        parts = query[queries], key[keys], value[keys], out[queries], grad_out[queries]
        q, k, v, o, grad_o = (_by_head(x, query) for x in parts)
        weights = (_scores(q, k, is_causal, **options) - logsumexp[:, queries, None]).exp()
        grad_scores = scale * weights * (grad_o @ v.mT - (grad_o * o).sum(-1, keepdim=True))
        grad_query[queries] = (grad_scores @ k).transpose(0, 1)
        for grad, by_head in ((grad_key, grad_scores.mT @ q), (grad_value, weights.mT @ grad_o)):
            grad[keys] = by_head.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)
    return grad_query, grad_key, grad_value


def _segments(cum_seq_q, cum_seq_k):
    for queries, keys in zip(pairwise(cum_seq_q.tolist()), pairwise(cum_seq_k.tolist()), strict=True):
        yield slice(*queries), slice(*keys)


def _by_head(x, query):
    """Returns fp32 [heads, tokens, d], with a head for each of the query's."""
    return x.float().transpose(0, 1).repeat_interleave(query.shape[1] // x.shape[1], 0)


def _scale(query, scale):
    return query.shape[-1] ** -0.5 if scale is None else scale


def _scores(q, k, is_causal, scale=None, window_size_left=None, window_size_right=None):
    """The last query is aligned with the last key. A window of None or -1 has no limit."""
    ahead = torch.arange(-k.shape[1], 0) - torch.arange(-q.shape[1], 0)[:, None]
    left, right = (math.inf if size is None or size < 0 else size for size in (window_size_left, window_size_right))
    is_hidden = (ahead < -left) | (ahead > (0 if is_causal else right))
    return (_scale(q, scale) * q @ k.mT).masked_fill(is_hidden, -math.inf)


def _check(query, key, value, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p):
    _require(query.dtype == key.dtype == value.dtype in (torch.bfloat16, torch.float16), "only bf16 or fp16")
    _require(query.ndim == key.ndim == 3 and key.shape == value.shape, "only [tokens, heads, d], and values like keys")
    _require(query.shape[2] == key.shape[2] in range(8, 257, 8), "d must be one multiple of 8, up to 256")
    _require(query.shape[1] % key.shape[1] == 0, "the keys' heads must divide the queries'")
    _require(all(x.stride(2) == 1 for x in (query, key, value)), "the last dimension must be contiguous")
    _require(dropout_p == 0, "dropout is not simulated")
    _require(len(cum_seq_q) == len(cum_seq_k) > 1, "queries and keys need the same number of segments, at least one")
    for offsets, x, longest in ((cum_seq_q, query, max_q), (cum_seq_k, key, max_k)):
        _require(offsets.dtype == torch.int32 and offsets.is_contiguous(), "offsets must be contiguous int32")
        # The real kernel checks none of what follows, and gives a wrong result.
        _require(offsets[0] == 0 and offsets[-1] <= len(x), "the segments must lie within the tokens")
        _require(0 <= offsets.diff().min() <= offsets.diff().max() <= longest, "a segment is too long or negative")
    _require(cum_seq_q[-1] == len(query), "the segments must cover all queries")


def _require(condition, message):
    if not condition:
        raise RuntimeError(f"flash attention: {message}")
