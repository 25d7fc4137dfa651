"""The memory that grows with a microbatch, from a model without weights."""

import math
from typing import Any

import torch
from torch import nn

from polymoe.config import TrainConfig
from polymoe.data.packing import standard_width
from polymoe.kernels.devices import has_flash_attention
from polymoe.kernels.interface import choose_backend
from polymoe.models.upcycling import polymoe_layers
from polymoe.nn.attention.tiled import tile_size
from polymoe.nn.block import Block, find_blocks, stacked_weights
from polymoe.nn.lora import LoraLinear
from polymoe.nn.probing import has_only_masked_layers
from polymoe.run.placement import Placement
from polymoe.run.train.loss import chunk_targets

FP32 = 4
TOP_K_NAMES = ("top_k", "num_experts_per_tok", "moe_k", "moe_topk", "top_k_experts")

# Measured: the copies of attention's scores that a layer makes and drops again, in either pass.
_PASSING_SCORES = 2
# The same for one tile of attention by document, or for its mask. Its backward pass has none of them from forward.
_TILE_SCORES = 5
# An allowance for the gaps that an accelerator's allocator leaves between tensors of changing sizes.
_GAPS = 0.1


class PassEstimate:
    """Sizes are in bytes, for one rank. Tokens are those of a whole microbatch, which tensor ranks share."""

    def __init__(self, skeleton: Any, placement: Placement, settings: TrainConfig) -> None:
        self._model, self._placement, self._settings = skeleton, placement, settings
        self._text, self._blocks = skeleton.config.get_text_config(), find_blocks(skeleton)
        self._on_cpu, self._width = placement.device.type == "cpu", 2 if placement.precision.bf16 else FP32
        self._is_by_document = has_only_masked_layers(skeleton)  # only running the model would tell for certain
        self._dtype = torch.bfloat16 if placement.precision.bf16 else torch.float32
        self._has_flash = has_flash_attention(placement.device, self._dtype)
        self._parts = placement.parallel.tensor
        self._kept = self._kept_for_a_token() / self._parts + self._gathered_for_a_token()
        self._passing_in_experts = max(map(self._passing_for_a_token, self._blocks), default=0) / self._parts
        self.choices = max(map(self._choices, self._blocks), default=0)

    def total(self, tokens: int, longest: int, is_trained: bool) -> float:
        """Returns all that a microbatch of so many tokens takes, whose examples have up to `longest`."""
        size = self.packed(tokens, longest, is_trained) + self.logits(tokens)
        return size + self.gaps(size)

    def packed(self, tokens: int, longest: int, is_trained: bool = True) -> float:
        return self._activations(tokens, min(longest, tokens), True, is_trained) + self._gathered_keys(tokens)

    def alone(self, tokens: int, is_trained: bool) -> float:
        """Returns the activations of one example. It needs no mask, unless some layers see only a window."""
        is_masked = any(getattr(self._text, name, None) for name in ("sliding_window", "attention_chunk_size"))
        return self._activations(tokens if self._on_cpu else standard_width(tokens), tokens, is_masked, is_trained)

    def logits(self, tokens: int) -> float:
        """A family may scale its logits into a copy. An accelerator takes their softmax all at once, and first copies
        bf16 to fp32."""
        copies = self._width if self._on_cpu else FP32 * (2 if self._width < FP32 else 1)
        return min(tokens, chunk_targets(self._on_cpu)) * self._text.vocab_size * (self._width + copies)

    def gaps(self, size: float) -> float:
        return 0 if self._on_cpu else _GAPS * size

    def _activations(self, tokens: int, row: int, is_masked: bool, is_trained: bool) -> float:
        layers = self._text.num_hidden_layers
        kept_scores, passing_scores = self._scores_for_a_token(tokens, row, is_masked)
        by_layer = self._kept / layers + FP32 * kept_scores
        passing = FP32 * passing_scores + self._passing_in_experts
        if not is_trained:
            return tokens * (by_layer + passing)
        # A layer's backward pass needs about as much again as the layer has kept.
        inputs = layers * FP32 * self._text.hidden_size / self._parts
        kept = by_layer + inputs if self._settings.recompute else layers * by_layer
        return tokens * (kept + by_layer + passing)

    def _scores_for_a_token(self, tokens: int, row: int, is_masked: bool) -> tuple[float, float]:
        """Counts the scores and mask entries that a layer keeps, and those that it makes and drops again. Without a
        fused kernel, attention makes each head's scores."""
        text = self._text
        heads = getattr(text, "num_attention_heads", 1) / self._parts
        has_dropout = bool(getattr(text, "attention_dropout", 0))
        if self._is_by_document:
            is_plain = has_dropout or getattr(text, "attn_logit_softcapping", None)
            if self._has_flash and not is_plain:
                return 0, 0
            height = min(tile_size(self._on_cpu, is_tall=not is_plain), row)
            return 0, _TILE_SCORES * (heads if is_plain else is_masked) * height * row / tokens
        if text._attn_implementation == "eager" or (self._on_cpu and has_dropout):
            return row * heads * (2 if has_dropout else 1), _PASSING_SCORES * row * heads
        return row * is_masked, 0

    def _gathered_keys(self, tokens: int) -> float:
        """With shared prefixes, flash attention gathers keys, values and their gradients for each token of the data.
        At worst, one microbatch has a rank's whole share of a step."""
        if not (self._has_flash and self._is_by_document and self._settings.share_prefixes):
            return 0
        text, share = self._text, self._settings.tokens_per_step / self._placement.data_ranks
        heads = getattr(text, "num_attention_heads", 1)
        head_size = getattr(text, "head_dim", None) or text.hidden_size // heads
        own_heads = (getattr(text, "num_key_value_heads", None) or heads) / self._parts
        return max(tokens, share) * 4 * self._width * own_heads * head_size

    def _kept_for_a_token(self) -> float:
        """Counts all layers. Families differ, so this goes by the usual layer: two norms, and about one value for
        each output of a projection. A norm's input and result are kept in fp32, or on a CPU only its result in bf16."""
        text, body = self._text, self._model.base_model
        outputs = sum(m.out_features for m in body.modules() if isinstance(m, nn.Linear))
        by_norm = self._width if self._on_cpu and self._width < FP32 else 2 * FP32
        dense = text.num_hidden_layers * 2 * by_norm * text.hidden_size
        # Under dropout an adapter keeps an input of its own, and a mask, which a CPU holds in fp32.
        dropped = sum(m.in_features for m in body.modules() if isinstance(m, LoraLinear) and m.lora.dropout)
        dense += dropped * (self._width + (FP32 if self._on_cpu else 1))
        return dense + self._width * (outputs + sum(map(self._kept_by_experts, self._blocks)))

    def _gathered_for_a_token(self) -> float:
        """Counts what tensor ranks do not divide: each split block's input, and the results that all get whole."""
        if (plan := self._placement.tensor_plan(self._model)) is None:
            return 0
        divided = {linear for linear, style in plan.styles.items() if style.dim or not style.is_whole_inside}
        inside = (m for block in plan.blocks for m in block.module.modules() if isinstance(m, nn.Linear))
        whole = sum(linear.out_features for linear in inside if linear not in divided)
        return self._width * (len(plan.blocks) * self._text.hidden_size + whole * (1 - 1 / self._parts))

    def _kept_by_experts(self, block: Block) -> float:
        total, choices, parts = block.num_experts, self._choices(block), self._placement.parallel.experts
        _, num_out, num_in = stacked_weights(block.experts.module)[0].matrix.shape
        reach = 1 - math.comb(total - total // parts, choices) / math.comb(total, choices)
        return reach * parts * num_in + choices * num_out

    def _passing_for_a_token(self, block: Block) -> float:
        """Returns the buffers of one experts call. The CPU kernel works through small blocks instead."""
        if self._on_cpu:
            return 0
        _, num_out, num_in = stacked_weights(block.experts.module)[0].matrix.shape
        on_triton = choose_backend(self._placement.backend, self._placement.device, self._dtype) == "triton"
        return self._width * self._choices(block) * (num_in + 1.5 * num_out if on_triton else 4 * num_in)

    def _choices(self, block: Block) -> int:
        """Families have many names for it. Only running the model would tell for certain."""
        owners = [vars(self._text)]
        owners += [vars(layer.options) for layer in polymoe_layers(self._model).values()]
        owners += [vars(part.module) for part in (block.router, block.layer) if part is not None]
        values = (owner.get(name) for owner in reversed(owners) for name in TOP_K_NAMES)
        return min(next((value for value in values if isinstance(value, int)), 2), block.num_experts)
