"""Attention by document as its formula has it, for one token at a time."""

import torch


def positions_of(branches):
    """A branch keeps up to so many tokens of the document before it, and adds so many."""
    positions = []
    for kept, added in branches:
        kept = min(kept, positions[-1] + 1) if positions else 0
        positions += range(kept, kept + added)
    return torch.tensor([positions])


def plain(query, key, value, position_ids, scale, window=None, sinks=None, softcap=None):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    results = []
    for row, positions in enumerate(position_ids.tolist()):
        path = []
        for index, position in enumerate(positions):
            path = [*path[:position], index]
            seen = path[-window:] if window else path
            scores = torch.einsum("hd,hkd->hk", query[row, :, index], key[row][:, seen]) * scale
            terms = (softcap * torch.tanh(scores / softcap) if softcap else scores).exp()
            total = terms.sum(dim=1) + (0 if sinks is None else sinks.exp())
            results.append(torch.einsum("hk,hkd->hd", terms / total[:, None], value[row][:, seen]))
    return torch.stack(results).unflatten(0, position_ids.shape)
