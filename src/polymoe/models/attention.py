"""Puts attention by document in the place of a transformers model's own, where a probe shows that it is the same.

A call asks for it with `document_arguments`. Any other call, such as generation's, gets the family's own attention and
mask. transformers does not save the name of a model's attention, so an export has no trace of it.
"""

import math
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from polymoe.nn.attention import Documents, attend
from polymoe.nn.block import find_blocks
from polymoe.nn.probing import has_only_masked_layers, probe_document

_PREFIX = "polymoe_"
_STOCK = ("sdpa", "eager")


class _MaskRule:
    """A layer gets this in place of a mask. Not every family tells its attention the window, but all tell the mask."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments, self.window = arguments, arguments.get("local_size")


def document_arguments(input_ids: Tensor, documents: object) -> dict[str, Any]:
    """A mask function sees no keyword of the call, so a padding mask without columns tells it to build nothing."""
    no_mask = input_ids.new_empty(len(input_ids), 0, dtype=torch.bool)
    return {"attention_mask": no_mask, "polymoe_documents": documents}


def use_document_attention(body: Any) -> bool:
    """Returns whether the body of a model, which must be in evaluation mode, now takes `document_arguments`."""
    config = body.config.get_text_config()
    own = str(config._attn_implementation).removeprefix(_PREFIX)
    if own not in _STOCK or not has_only_masked_layers(body):
        return False
    AttentionInterface.register(_PREFIX + own, partial(_attention, own))
    AttentionMaskInterface.register(_PREFIX + own, partial(_mask, own))
    config._attn_implementation = _PREFIX + own
    if not (is_served := _Probe(own).passes(body)):
        config._attn_implementation = own
    return is_served


def longest_packed(architecture: Any) -> float:
    """Beyond this length, some rotary scalings change for all the tokens of a call, by its highest position."""
    text = architecture.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    limits = [math.inf]
    for settings in (rope, *(by_layer for by_layer in rope.values() if isinstance(by_layer, dict))):
        if settings.get("rope_type") == "longrope":
            limits.append(settings["original_max_position_embeddings"])
        if settings.get("rope_type") == "dynamic":
            limits.append(text.max_position_embeddings)
    return min(limits)


def _mask(own: str, attention_mask: Tensor | None = None, **arguments: Any) -> Any:
    if attention_mask is not None and not attention_mask.numel():
        return _MaskRule(arguments | {"kv_length": arguments["q_length"]})
    return AttentionMaskInterface()[own](attention_mask=attention_mask, **arguments)


def _attention(
    own: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    polymoe_documents: Any = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    if isinstance(attention_mask, _MaskRule) != (polymoe_documents is not None):
        raise RuntimeError(f"{type(module).__name__} got only one of the documents' bounds and the rule for its mask")
    if polymoe_documents is None:
        return _own_attention(own, module)(module, query, key, value, attention_mask, **options)
    if isinstance(polymoe_documents, _Probe):
        return polymoe_documents.check(module, query, key, value, attention_mask, options), None
    return _by_document(query, key, value, polymoe_documents, attention_mask.window, options), None


def _own_attention(own: str, module: nn.Module) -> Callable[..., tuple[Tensor, Tensor | None]]:
    """Each family defines its eager attention beside its layer, of which FSDP or a user may have made a subclass."""
    if own != "eager":
        return AttentionInterface()[own]
    files = (vars(sys.modules[kind.__module__]) for kind in type(module).__mro__)
    return next(file["eager_attention_forward"] for file in files if "eager_attention_forward" in file)


def _by_document(
    query: Tensor, key: Tensor, value: Tensor, documents: Documents, window: int | None, options: dict[str, Any]
) -> Tensor:
    scale = options.get("scaling")
    return attend(
        query,
        key,
        value,
        documents,
        scale=query.shape[-1] ** -0.5 if scale is None else scale,
        window=window,
        sinks=options.get("s_aux"),
        softcap=options.get("softcap"),
        dropout=options.get("dropout") or 0.0,
    )


class _Probe:
    """Runs a row that holds one text twice, in which attention and the routed experts give zeros.

    Every token must then come out as its twin does, or the family mixes tokens in some other way, or goes by their
    places instead of their positions. Each layer's attention is compared with its own on random inputs in fp32. Whole
    passes could not be compared in bf16, where rounding changes the choices of experts.
    """

    def __init__(self, own: str) -> None:
        self._own, self._findings = own, list[bool]()

    @torch.no_grad()
    def passes(self, body: Any) -> bool:
        tokens, positions = (part.repeat(1, 2) for part in probe_document(body, 0))
        inputs = {"input_ids": tokens, "position_ids": positions, **document_arguments(tokens, self)}
        try:
            with ExitStack() as hooks:
                for block in find_blocks(body):
                    hooks.enter_context(block.experts.module.register_forward_hook(lambda _, __, y: 0 * y))
                output = body(**inputs, use_cache=False)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception:  # the family works on its mask itself, or does not pass the documents on
            return False
        return bool(self._findings) and all(self._findings) and _are_twins(output[0])

    def check(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, rule: _MaskRule, options: dict[str, Any]
    ) -> Tensor:
        self._findings += map(_are_twins, (query, key, value))
        with torch.autocast(query.device.type, enabled=False):
            self._findings += [_is_plain(rule), self._agrees(module, [query, key, value], rule, options)]
        return value.new_zeros(len(query), query.shape[2], query.shape[1], value.shape[-1])

    def _agrees(self, module: nn.Module, like: list[Tensor], rule: _MaskRule, options: dict[str, Any]) -> bool:
        generator = torch.Generator().manual_seed(0)
        query, key, value = (torch.randn(x.shape, generator=generator, device="cpu").to(x.device) for x in like)
        # Scores of about 3, at which a cap shows, and a sink still does.
        query *= 3 * query.shape[-1] ** -0.5 / (options.get("scaling") or query.shape[-1] ** -0.5)
        in_full: dict[str, Any] = {"dtype": torch.float32, "allow_is_causal_skip": False}
        mask = _mask(self._own, **rule.arguments | in_full)
        expected, _ = _own_attention(self._own, module)(module, query, key, value, mask, **options)
        documents = Documents(torch.arange(query.shape[2], device="cpu")[None])
        return _is_close(_by_document(query, key, value, documents, rule.window, options), expected, 2e-3)


def _is_plain(rule: _MaskRule) -> bool:
    """Looks at the mask where its window begins to hide tokens, which is far beyond the end of the probe's text."""
    first, count = rule.window or 0, rule.arguments["q_length"]
    sizes: dict[str, Any] = {"q_offset": first, "kv_length": first + count, "allow_is_causal_skip": False}
    found = _mask("sdpa", **rule.arguments | sizes)
    if found is None or rule.arguments.get("use_vmap"):  # the family has added a rule of its own
        return False
    expected = torch.ones_like(found).tril(first)
    return torch.equal(found, expected if rule.window is None else expected.triu(1))


def _are_twins(x: Tensor) -> bool:
    first, second = x.chunk(2, dim=-2)
    is_rounded = x.dtype.itemsize < 4 or torch.is_autocast_enabled(x.device.type)
    return _is_close(first, second, 3e-2 if is_rounded else 2e-3)


def _is_close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    return bool((found.float() - expected.float()).norm() <= tolerance * expected.float().norm())
