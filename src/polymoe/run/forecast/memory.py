"""One rank's memory in training, by part, from a model without weights. docs/reference/memory.md has the formulas."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from polymoe.evidence.sums import MAX_BLOCKS
from polymoe.kernels import cpu
from polymoe.models.upcycling import layer_settings, polymoe_layers
from polymoe.monitor.budget import StepSize
from polymoe.monitor.catalog import Catalog
from polymoe.nn.attention.tiled import tile_size
from polymoe.nn.block import Block, find_blocks, stacked_weights
from polymoe.nn.probing import has_only_masked_layers
from polymoe.run.train.loss import chunk_targets
from polymoe.run.train.monitoring import balanced_scope, choose_modes, largest_step, less_to_keep
from polymoe.run.train.plan import TrainingPlan

ACTIVATIONS = "Activations"

TOP_K_NAMES = ("top_k", "num_experts_per_tok", "moe_k", "moe_topk", "top_k_experts")
_FP32 = 4
# Measured: the copies of attention's scores that a layer makes and drops again, in either pass.
_PASSING_SCORES = 2
# The same for one tile of attention by document, or for its mask. Its backward pass has none of them from forward.
_TILE_SCORES = 5
# Measured, for each pair of tasks and each group or expert: a step's Gram matrices, and one block's part in intervals.
_GRAM_BYTES, _INTERVAL_BYTES = 280, 40


class MemoryPart(NamedTuple):
    name: str
    size: float  # in bytes, for one rank
    advice: Sequence[str]  # what would shrink it, such as "lower train.seq_len"
    least: float = 0  # how much of it is certainly needed, at the same moment as the others' `least`
    on_host: bool = False  # even when the rank has a GPU


class LongestExample(NamedTuple):
    task: str
    is_trained: bool
    tokens: int


class MemoryEstimate:
    def __init__(self, plan: TrainingPlan) -> None:
        placement, skeleton, config = plan.placement, plan.spec.skeleton(), plan.config
        self._config, self._placement, self._model, self._ranks = config, placement, skeleton, placement.ranks
        self._tasks, self._uses_gradients = plan.tasks, plan.method.uses_gradients
        self._text, self._blocks = skeleton.config.get_text_config(), find_blocks(skeleton)
        self._routed = {weight for block in self._blocks for weight in block.experts.module.parameters()}
        self._learning = [weight for weight in skeleton.parameters() if weight.requires_grad]
        self._frozen = [weight for weight in skeleton.parameters() if not weight.requires_grad]
        self._is_sharded = placement.parallel.shard and placement.ranks > 1
        self._on_cpu, self._width = placement.device.type != "cuda", 2 if placement.precision.bf16 else _FP32
        self._base_width = placement.precision.base.itemsize
        self._is_by_document = has_only_masked_layers(skeleton)  # only running the model would tell for certain

    @property
    def checkpoint_bytes(self) -> int:
        """A checkpoint holds the weights that train, and two moments for each."""
        return 3 * _FP32 * _count(self._learning)

    @property
    def choices(self) -> int:
        """Returns how many experts a token chooses."""
        return max(map(self._choices, self._blocks))

    @property
    def most_experts(self) -> int:
        return max(block.num_experts for block in self._blocks)

    def parts(self) -> list[MemoryPart]:
        parts = [*self._state(), *self._passes(), *self._task_gradients()]
        # Loading is over before the other parts exist, so only its excess counts.
        on_host = sum(part.size for part in parts if part.on_host or self._on_cpu)
        parts.append(
            MemoryPart("Loading", max(self._loaded() - on_host, 0), ["start fewer ranks on a host"], on_host=True)
        )
        return [part for part in parts if part.size]

    def _state(self) -> list[MemoryPart]:
        model, learning = self._config.model, _FP32 * self._held(self._learning)
        # Further ranks on one host's CPU would draw on the same memory.
        more = "" if self._ranks > 1 else ", on several hosts" if self._on_cpu else ", with more ranks"
        spread = [] if self._is_sharded else [f"set parallel.shard=true{more}"]
        if self._placement.parallel.experts < self._ranks and not self._is_sharded:
            spread.append("raise parallel.experts")
        fewer = ["add model.lora" if model.lora is None else "lower model.lora.rank"]
        narrower = ["set train.precision=bf16"] if self._base_width == _FP32 and model.lora else []
        frozen, copy = self._base_width * self._held(self._frozen), self.checkpoint_bytes / self._ranks
        # On a CPU, frozen weights may be mapped from their files, and the gradients are gone when a save begins.
        # Elsewhere, a weight outside the experts may never get a gradient.
        is_mapped = self._on_cpu and not model.from_scratch
        certain_gradients = 0 if self._on_cpu else _FP32 * self._held(self._routed.intersection(self._learning))
        return [
            MemoryPart("Frozen weights", frozen, narrower + spread, 0 if is_mapped else frozen),
            MemoryPart("Trained weights", learning, fewer + spread, learning),
            MemoryPart("Gradients", learning, fewer + spread, certain_gradients),
            MemoryPart("AdamW's moments", 2 * learning, fewer + spread, 2 * learning),
            MemoryPart("Copy for a checkpoint", copy, fewer, copy, on_host=True),
        ]

    def longest_examples(self) -> list[LongestExample]:
        """Returns each task's longest training example and eval example, where that needs a microbatch to itself."""
        found = [
            LongestExample(task.name, is_trained, int(store.lengths.max(initial=0)))
            for task in self._tasks
            for store, is_trained in ((task.train, True), (task.eval, False))
        ]
        return [longest for longest in found if longest.tokens > self._config.train.microbatch_tokens]

    def alone(self, tokens: int, is_trained: bool) -> float:
        """Returns the activations of one example. It needs no mask, unless some layers see only a window."""
        is_masked = any(getattr(self._text, name, None) for name in ("sliding_window", "attention_chunk_size"))
        return self._activations(tokens, tokens, is_masked, is_trained)

    def _activations(self, tokens: int, row: int, is_masked: bool = True, is_trained: bool = True) -> float:
        layers = self._text.num_hidden_layers
        kept_scores, passing_scores = self._scores_for_a_token(tokens, row, is_masked)
        by_layer, passing = self._kept_for_a_token() / layers + _FP32 * kept_scores, _FP32 * passing_scores
        if not is_trained:
            return tokens * (by_layer + passing)
        # A layer's backward pass needs about as much again as the layer has kept.
        inputs = layers * _FP32 * self._text.hidden_size
        kept = by_layer + inputs if self._config.train.recompute else layers * by_layer
        return tokens * (kept + by_layer + passing)

    def _scores_for_a_token(self, tokens: int, row: int, is_masked: bool) -> tuple[float, float]:
        """Counts the scores and mask entries that a layer keeps, and those that it makes and drops again. Without a
        fused kernel, attention makes each head's scores."""
        text = self._text
        heads, has_dropout = getattr(text, "num_attention_heads", 1), bool(getattr(text, "attention_dropout", 0))
        if self._is_by_document:
            is_plain = has_dropout or getattr(text, "attn_logit_softcapping", None)
            height = min(tile_size(self._on_cpu, is_tall=not is_plain), row)
            return 0, _TILE_SCORES * (heads if is_plain else is_masked) * height * row / tokens
        if text._attn_implementation == "eager" or (self._on_cpu and has_dropout):
            return row * heads * (2 if has_dropout else 1), _PASSING_SCORES * row * heads
        return row * is_masked, 0

    def _passes(self) -> list[MemoryPart]:
        settings, layers = self._config.train, self._text.num_hidden_layers
        longest = max(int(task.train.lengths.max()) for task in self._tasks)
        tokens = max(min(settings.microbatch_tokens, math.ceil(settings.tokens_per_step / self._ranks)), longest)
        recompute = [] if settings.recompute else ["set train.recompute=true"]

        together = min(tokens, settings.microbatch_tokens)
        packed = self._activations(together, min(longest, together))
        alone = max((self.alone(it.tokens, it.is_trained) for it in self.longest_examples()), default=0)
        cut = "lower train.seq_len" if settings.seq_len else "set train.seq_len"
        shorter = [cut if alone > packed or longest >= settings.microbatch_tokens else "lower train.microbatch_tokens"]
        chunk = min(tokens, chunk_targets(self._on_cpu))
        logits = chunk * self._text.vocab_size * (self._width + _FP32)
        # The compiled kernel converts a weight as it reads it.
        is_cast = self._placement.precision.bf16 and not (self._on_cpu and cpu.is_compiled(torch.bfloat16))
        copies = self._width * self._split(self._learning) if is_cast else 0
        return [
            MemoryPart(ACTIVATIONS, max(packed, alone), shorter + recompute),
            MemoryPart("Logits", logits, shorter),
            MemoryPart("One gradient, before it is added", _FP32 * max(self._split([w]) for w in self._learning), []),
            MemoryPart("bf16 copies", copies / (layers if settings.recompute else 1), recompute),
            MemoryPart("Gathered weights", self._gathered() if self._is_sharded else 0, ["raise parallel.experts"]),
        ]

    def _kept_for_a_token(self) -> float:
        """Counts all layers. Families differ, so this goes by the usual layer: two norms that keep two tensors each,
        and about one value for each output of a projection."""
        text, body = self._text, self._model.base_model
        outputs = sum(m.out_features for m in body.modules() if isinstance(m, nn.Linear))
        dense = text.num_hidden_layers * _FP32 * 4 * text.hidden_size
        return dense + self._width * (outputs + sum(map(self._kept_by_experts, self._blocks)))

    def _kept_by_experts(self, block: Block) -> float:
        total, choices, parts = block.num_experts, self._choices(block), self._placement.parallel.experts
        _, num_out, num_in = stacked_weights(block.experts.module)[0].matrix.shape
        reach = 1 - math.comb(total - total // parts, choices) / math.comb(total, choices)
        return reach * parts * num_in + choices * num_out

    def _choices(self, block: Block) -> int:
        """Families have many names for it. Only running the model would tell for certain."""
        owners = [vars(self._text)]
        owners += [vars(layer.options) for layer in polymoe_layers(self._model).values()]
        owners += [vars(part.module) for part in (block.router, block.layer) if part is not None]
        values = (owner.get(name) for owner in reversed(owners) for name in TOP_K_NAMES)
        return min(next((value for value in values if isinstance(value, int)), 2), block.num_experts)

    def _gathered(self) -> float:
        """Counts the weights outside the layers, and one layer's, each with its gradient."""
        ends = (self._model.get_input_embeddings(), self._model.get_output_embeddings())
        outer = {weight for end in ends if end is not None for weight in end.parameters()}
        return sum(
            (2 * _FP32 if weight.requires_grad else self._base_width)
            * self._split([weight])
            / (1 if weight in outer else self._text.num_hidden_layers)
            for weight in self._model.parameters()
        )

    def _task_gradients(self) -> list[MemoryPart]:
        config, settings = self._config, self._config.monitor
        step = StepSize(len(self._tasks), largest_step(config.train, self._tasks), self.choices)
        catalog = Catalog(self._model, settings.watch, (), balanced_scope(config.balance, self._uses_gradients))
        balanced, others = choose_modes(catalog, step, settings, config.balance)
        advice = "set monitor.mode=sketch" if settings.mode == "exact" else "lower monitor.memory_gib"
        return [
            MemoryPart("Balancing", balanced.size, less_to_keep(config.balance, balanced.exact)),
            MemoryPart("Monitor", others.size if settings.every else 0, [advice]),
            self._evidence(catalog),
        ]

    def _evidence(self, catalog: Catalog) -> MemoryPart:
        """It grows with the square of the tasks: a sum for each pair, each group or expert, and each block of steps."""
        every, pairs = self._config.monitor.every, math.comb(len(self._tasks) + 1, 2)
        blocks = min(self._config.train.steps // every, MAX_BLOCKS) if every else 0
        cells = [group.num_cells for group in catalog.groups]
        kept = _FP32 * blocks * sum(cells) * pairs
        # A checkpoint and the report take a copy, and intervals are worked out for one group at a time.
        working = pairs * (_GRAM_BYTES * sum(cells) + _INTERVAL_BYTES * blocks * (max(cells) + 4))
        return MemoryPart(
            "Monitor's evidence", 2 * kept + working if blocks else 0, ["set monitor.every=0"], kept, True
        )

    def _loaded(self) -> float:
        """Random and upcycled weights are made whole before they are cut."""
        is_whole = self._config.model.from_scratch or layer_settings(self._model.config) is not None
        width = _FP32 if self._config.model.from_scratch else self._base_width
        return width * (_count if is_whole else self._split)(self._model.parameters())

    def _split(self, weights: Iterable[Tensor]) -> float:
        """Counts how many of these values a rank computes with."""
        return sum(w.numel() / (self._placement.parallel.experts if w in self._routed else 1) for w in weights)

    def _held(self, weights: Iterable[Tensor]) -> float:
        return _count(weights) / self._ranks if self._is_sharded else self._split(weights)


def _count(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)
