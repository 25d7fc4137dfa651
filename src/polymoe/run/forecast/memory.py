"""One rank's memory in training, by part, from a model without weights. docs/reference/memory.md has the formulas."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from polymoe.config import Config, ParallelConfig
from polymoe.data.packing import standard_width
from polymoe.evidence.sums import MAX_BLOCKS
from polymoe.kernels import cpu
from polymoe.kernels.packed import few_at_a_time
from polymoe.models.upcycling import layer_settings
from polymoe.monitor.budget import StepSize
from polymoe.monitor.catalog import Catalog
from polymoe.monitor.gram.factors import SCRATCH_VALUES
from polymoe.nn.block import expert_stacks, find_blocks
from polymoe.nn.lora import LoraAdapter
from polymoe.nn.packed_experts import packed_weights
from polymoe.run.forecast.passes import FP32, PassEstimate
from polymoe.run.forecast.resources import shares_host
from polymoe.run.placement import Placement
from polymoe.run.train.batches import microbatch_limit
from polymoe.run.train.monitoring import balanced_scope, choose_modes, common_prefix, largest_step, less_to_keep
from polymoe.run.train.plan import TrainingPlan

ACTIVATIONS = "Activations"
_LOGITS, _GAPS = "Logits", "Gaps between tensors"
LOADING = "Loading"
OF_A_MICROBATCH = (ACTIVATIONS, _LOGITS, _GAPS)

# An allowance for all of a rank's communicators.
_NCCL_BYTES = 2**30
# Measured, for each pair of tasks and each group or expert: a step's Gram matrices, and one block's part in intervals.
_GRAM_BYTES, _INTERVAL_BYTES = 280, 40
_WIDENING_BYTES = 10  # for each value: its code as an index, in fp32, and in the product's dtype
_TILES = 4  # that exist at once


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
        self._tasks, self._trained, self._uses_gradients = plan.tasks, plan.trained, plan.method.uses_gradients
        self._has_prefix = bool(config.monitor.every and common_prefix([task.train for task in self._trained]))
        self._text, self._blocks = skeleton.config.get_text_config(), find_blocks(skeleton)
        self._routed = {weight for block in self._blocks for weight in block.experts.module.parameters()}
        split = placement.tensor_plan(skeleton)
        self._sliced: set[Any] = split.split_weights if split else set()
        in_layers = {weight for layer in (split.layers if split else ()) for weight in layer.parameters()}
        self._per_tensor_rank = in_layers - self._sliced - self._routed  # sharded only over the data axis
        self._learning = [weight for weight in skeleton.parameters() if weight.requires_grad]
        self._frozen = [weight for weight in skeleton.parameters() if not weight.requires_grad]
        self._is_sharded = placement.parallel.shard and placement.ranks > 1
        self._on_cpu, self._shares_host = placement.device.type == "cpu", shares_host(placement.device)
        self._base_width = placement.precision.base.itemsize
        self._packed = {part: weight.format for weight in packed_weights(skeleton) for part in weight.tensors}
        self.packing: list[str] = []  # the advice to pack the experts, if that would do
        self.passes = PassEstimate(skeleton, placement, config.train)
        self.microbatch_tokens = microbatch_limit(config.train, placement.device)

    @property
    def checkpoint_bytes(self) -> int:
        """A checkpoint holds the weights that train, and two moments for each."""
        return 3 * FP32 * _count(self._learning)

    @property
    def choices(self) -> int:
        """Returns how many experts a token chooses."""
        return self.passes.choices

    @property
    def most_experts(self) -> int:
        return max(block.num_experts for block in self._blocks)

    def parts(self) -> list[MemoryPart]:
        parts = [*self._state(), *self._microbatch(), *self._buffers(), *self._task_gradients()]
        # Loading is over before the other parts exist, so only its excess counts.
        on_host = sum(part.size for part in parts if part.on_host or self._shares_host)
        parts.append(
            MemoryPart(LOADING, max(self._loaded() - on_host, 0), ["start fewer ranks on a host"], on_host=True)
        )
        return [part for part in parts if part.size]

    def _state(self) -> list[MemoryPart]:
        model, learning = self._config.model, FP32 * self._held(self._learning)
        spread = spreading(self._placement)
        fewer = ["add model.lora" if model.lora is None else "lower model.lora.rank"]
        narrower = ["set train.precision=bf16"] if self._base_width == FP32 and model.lora else []
        frozen, copy = self._held(self._frozen, self._bytes), self.checkpoint_bytes / self._ranks
        # On a CPU, frozen weights may be mapped from their files, and the gradients are gone when a save begins.
        # Elsewhere, a weight outside the experts may never get a gradient. Of packed ones, only MXFP4 is used in place.
        is_mapped = self._on_cpu and not model.from_scratch
        unmapped = [weight for weight in self._frozen if not is_mapped or self._packed.get(weight, "mxfp4") != "mxfp4"]
        certain_gradients = 0 if self._on_cpu else FP32 * self._held(self._routed.intersection(self._learning))
        return [
            MemoryPart("Frozen weights", frozen, narrower + self.packing + spread, self._held(unmapped, self._bytes)),
            MemoryPart("Trained weights", learning, fewer + spread, learning),
            MemoryPart("Gradients", learning, fewer + spread, certain_gradients),
            MemoryPart(
                "AdamW's moments", 2 * learning, fewer + ([] if model.lora else self.packing) + spread, 2 * learning
            ),
            MemoryPart("Copy for a checkpoint", copy, fewer, copy, on_host=True),
        ]

    def longest_examples(self) -> list[LongestExample]:
        """Returns each task's longest training example and eval example, where that needs a microbatch to itself."""
        found = [
            LongestExample(task.name, is_trained, int(store.lengths.max(initial=0)))
            for task in self._tasks
            for store, is_trained in ((task.train, True), (task.eval, False))
        ]
        return [longest for longest in found if longest.tokens > self.microbatch_tokens]

    def alone(self, tokens: int, is_trained: bool) -> float:
        return self.passes.alone(tokens, is_trained)

    def _microbatch(self) -> list[MemoryPart]:
        config, limit = self._config, self.microbatch_tokens
        longest = max(int(task.train.lengths.max()) for task in self._trained)
        share = math.ceil(config.train.tokens_per_step / self._placement.data_ranks)
        tokens = max(min(limit, share if self._on_cpu else standard_width(share)), longest)
        together = min(tokens, limit)
        packed = self.passes.packed(together, longest)
        alone = max((self.alone(it.tokens, it.is_trained) for it in self.longest_examples()), default=0)
        activations, logits = max(packed, alone), self.passes.logits(tokens)
        changes = smaller_passes(config, together, together if alone > packed else longest)
        return [
            MemoryPart(ACTIVATIONS, activations, changes),
            MemoryPart(_LOGITS, logits, changes[:1]),
            MemoryPart(_GAPS, self.passes.gaps(activations + logits), []),
        ]

    def _buffers(self) -> list[MemoryPart]:
        config, placement = self._config, self._placement
        # The compiled kernel converts a weight as it reads it.
        is_cast = placement.precision.bf16 and not (self._on_cpu and cpu.is_compiled(torch.bfloat16))
        copies = torch.bfloat16.itemsize * self._split(self._learning) if is_cast else 0
        layers = self._text.num_hidden_layers if config.train.recompute else 1
        adapters = (part for part in self._model.modules() if isinstance(part, LoraAdapter) and part.dropout)
        masked = FP32 * self._split(adapter.a for adapter in adapters if adapter.a in self._routed)
        widened = [weight[few_at_a_time(weight)[0]].shape.numel() for weight in packed_weights(self._model)]
        return [
            MemoryPart("One gradient, before it is added", FP32 * max(self._split([w]) for w in self._learning), []),
            MemoryPart("bf16 copies", copies / layers, _recomputing(config)),
            MemoryPart("Experts' adapters after dropout", masked / layers, _recomputing(config)),
            MemoryPart("Widened experts", 0 if self._on_cpu else _WIDENING_BYTES * max(widened, default=0), []),
            MemoryPart("Gathered weights", self._gathered() if self._is_sharded else 0, ["raise parallel.experts"]),
            MemoryPart("NCCL's buffers", _NCCL_BYTES if self._ranks > 1 and not self._shares_host else 0, []),
        ]

    def _gathered(self) -> float:
        """Counts the weights outside the layers, and one layer's, each with its gradient. Experts that a single rank
        holds are not gathered."""
        ends = (self._model.get_input_embeddings(), self._model.get_output_embeddings())
        outer = {weight for end in ends if end is not None for weight in end.parameters()}
        return sum(
            (2 * FP32 * self._split([weight]) if weight.requires_grad else self._split([weight], self._bytes))
            / (1 if weight in outer else self._text.num_hidden_layers)
            for weight in self._model.parameters()
            if weight not in self._routed or self._placement.parallel.experts < self._ranks
        )

    def _task_gradients(self) -> list[MemoryPart]:
        config, settings = self._config, self._config.monitor
        step = StepSize(len(self._trained), largest_step(config.train, self._trained), self.choices, self._has_prefix)
        catalog = Catalog(self._model, settings.watch, (), balanced_scope(config.balance, self._uses_gradients))
        balanced, others = choose_modes(catalog, step, settings, config.balance)
        advice = "set monitor.mode=sketch" if settings.mode == "exact" else "lower monitor.memory_gib"
        # Off the CPU, a gradient by half is worked through in tiles.
        largest = step.halves * max(slot.shape.numel() for slot in catalog.slots.values())
        has_tiles = not self._on_cpu and (settings.every or balanced.size)
        return [
            MemoryPart("Monitor's tiles", _TILES * FP32 * min(largest, SCRATCH_VALUES) if has_tiles else 0, []),
            MemoryPart("Balancing", balanced.size, less_to_keep(config.balance, balanced.exact)),
            MemoryPart("Monitor", others.size if settings.every else 0, [advice]),
            self._evidence(catalog),
        ]

    def _evidence(self, catalog: Catalog) -> MemoryPart:
        """It grows with the square of the tasks: a sum for each pair, each group or expert, and each block of steps."""
        every, pairs = self._config.monitor.every, math.comb(len(self._trained) + 1, 2)
        blocks = min(self._config.train.last_step // every, MAX_BLOCKS) if every else 0
        cells = [group.num_cells for group in catalog.groups]
        kept = FP32 * blocks * sum(cells) * pairs
        # A checkpoint and the report take a copy, and intervals are worked out for one group at a time.
        gram_bytes = _GRAM_BYTES * (1 + self._has_prefix) ** 2
        working = pairs * (gram_bytes * sum(cells) + _INTERVAL_BYTES * blocks * (max(cells) + 4))
        return MemoryPart(
            "Monitor's evidence", 2 * kept + working if blocks else 0, ["set monitor.every=0"], kept, True
        )

    def _loaded(self) -> float:
        """Random and upcycled weights are made whole before they are cut, and one stack is wide before it is packed."""
        model, weights = self._config.model, list(self._model.parameters())
        if model.from_scratch or layer_settings(self._model.config) is not None:
            return (FP32 if model.from_scratch else self._base_width) * _count(weights)
        stacks = [side.matrix.shape.numel() for _, side in expert_stacks(self._model).values() if model.quantize]
        dropped = sum(map(self._bytes, self._sliced)) - self._split(self._sliced, self._bytes)  # once they are loaded
        return self._split(weights, self._bytes) + dropped + self._base_width * max(stacks, default=0)

    def _bytes(self, weight: Tensor) -> int:
        """Returns those of a weight of the base."""
        return weight.nbytes if weight in self._packed else self._base_width * weight.numel()

    def _split(self, weights: Iterable[Tensor], size: Callable[[Tensor], int] = Tensor.numel) -> float:
        """Counts how much of these a rank computes with, by default in values."""
        experts, tensor = self._placement.parallel.experts, self._placement.parallel.tensor
        return sum(size(w) / (experts if w in self._routed else tensor if w in self._sliced else 1) for w in weights)

    def _held(self, weights: Iterable[Tensor], size: Callable[[Tensor], int] = Tensor.numel) -> float:
        if not self._is_sharded:
            return self._split(weights, size)
        return sum(
            size(w) / (self._placement.data_ranks if w in self._per_tensor_rank else self._ranks) for w in weights
        )


def smaller_passes(config: Config, tokens: int, longest: int, needs_gradients: bool = True) -> list[str]:
    """Lists the changes that shrink microbatches of so many tokens. None is smaller than the `longest` example."""
    cut = "lower train.seq_len" if config.train.seq_len else "set train.seq_len"
    shorter = cut if longest >= tokens else f"set train.microbatch_tokens={tokens // 2}"
    return [shorter, *(_recomputing(config) if needs_gradients else ())]


def spreading(placement: Placement) -> list[str]:
    """Lists the changes that leave a rank with fewer weights."""
    parallel, ranks = placement.parallel, placement.ranks
    if parallel.shard and ranks > 1:
        return []
    # Further ranks on one host's CPU would draw on the same memory.
    more = "" if ranks > 1 else ", on several hosts" if shares_host(placement.device) else ", with more ranks"
    shard = f"set parallel.shard=true{_without_pairing(parallel)}{more}"
    return [shard, *(["raise parallel.experts"] if parallel.experts < ranks else ())]


def _recomputing(config: Config) -> list[str]:
    return [] if config.train.recompute else [f"set train.recompute=true{_without_pairing(config.parallel)}"]


def _without_pairing(settings: ParallelConfig) -> str:
    """Sharding and recomputation are refused beside paired passes that the config asks for by name."""
    return " and parallel.overlap=auto" if "paired" in settings.overlap else ""


def _count(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)
