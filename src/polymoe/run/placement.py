"""Where a model runs: its device, precision and backend, and how it lies on the ranks."""

import ctypes
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, cast

import torch
from torch import Tensor

from polymoe.config import ParallelConfig, TrainConfig
from polymoe.errors import UserError
from polymoe.kernels import triton_backend
from polymoe.kernels.interface import describe_backend
from polymoe.models.internals import blamed_on
from polymoe.models.language_model import LanguageModel
from polymoe.models.norms import fuse_norms
from polymoe.models.precision import (
    building_norms_and_routers_in_fp32,
    keep_norms_and_routers_in_fp32,
    narrow_exact_weights,
)
from polymoe.models.rotary import narrow_rotary_tables
from polymoe.models.upcycling import polymoe_layers
from polymoe.nn.block import find_blocks
from polymoe.nn.linear import use_kernel_linears
from polymoe.nn.packed_experts import packed_weights, weight_shapes
from polymoe.parallel.exchange.overlap import Overlap
from polymoe.parallel.mesh import check_axis
from polymoe.parallel.splitting import check_splittable
from polymoe.parallel.tensor.plan import TensorPlan, read_plan
from polymoe.parallel.units import ShardingPolicy, require_sharding_of_codes
from polymoe.ranks.collectives import Ranks
from polymoe.ranks.failures import failing_together
from polymoe.run.device import choose_device
from polymoe.run.model_spec import ModelSpec
from polymoe.run.precision import FP32, Precision

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's names
_MIB = 1 << 20


@dataclass(frozen=True)
class Placement:
    device: torch.device
    parallel: ParallelConfig
    seed: int
    backend: str
    world: Ranks
    ranks: int  # the world's, or those that a dry run plans for
    precision: Precision = FP32  # a session chooses it, once it knows the model

    @classmethod
    def choose(
        cls,
        settings: TrainConfig,
        parallel: ParallelConfig | None = None,
        world: Ranks | None = None,
        planned_ranks: int | None = None,
    ) -> "Placement":
        parallel, world = parallel or ParallelConfig(), world or Ranks()
        check_axis(parallel.experts, ranks := planned_ranks or world.size, "parallel.experts")
        check_axis(parallel.tensor, ranks, "parallel.tensor")
        overlap = Overlap(parallel.overlap, parallel.shard, "parallel.overlap")
        if settings.recompute:
            overlap.rule_out_recomputation()
        device = choose_device(settings.device)
        if settings.backend == "triton":
            try:
                triton_backend.check(torch.empty(0, device=device))
            except UserError as error:
                raise UserError(f"train.backend: {error}") from None
        return cls(device, parallel, settings.seed, settings.backend, world, ranks)

    @property
    def data_ranks(self) -> int:
        """So many shares of a step's examples are dealt. Tensor ranks get the same one."""
        return self.ranks // self.parallel.tensor

    def check(self, spec: ModelSpec) -> None:
        # Building it also finds the targets, layers and new tokens that do not suit the model.
        if self.parallel.experts > 1 or self.parallel.tensor > 1 or spec.settings.lora or spec.settings.new_tokens:
            with blamed_on("model", "Correct the model's settings."):
                skeleton = spec.skeleton()
            check_splittable(skeleton, self.parallel.experts, "parallel.experts")
            if self.tensor_plan(skeleton) is not None:
                _require_token_wise_routing(skeleton)
        if self.parallel.shard and self.ranks > self.parallel.experts and spec.is_packed:
            require_sharding_of_codes("parallel.shard")

    def tensor_plan(self, model: Any) -> TensorPlan | None:
        return read_plan(model, self.parallel.tensor, "parallel.tensor") if self.parallel.tensor > 1 else None

    def build(self, spec: ModelSpec, blank: bool = False) -> Any:
        """All ranks call this together, after `check`. Each builds only its own share of the experts."""
        part = self.world.rank % self.parallel.experts, self.parallel.experts
        with failing_together(self.world, "loading the model"), building_norms_and_routers_in_fp32():
            return spec.build(self.precision.base, blank=blank, part=part)

    def place(self, module: Any, tasks: Sequence[str] = ()) -> LanguageModel:
        settings, bf16 = self.parallel, self.precision.bf16
        if bf16:
            keep_norms_and_routers_in_fp32(module)
            for weight in module.parameters():
                if weight.dtype == torch.bfloat16:  # these never train, and FSDP wants one dtype of those that do
                    weight.requires_grad_(False)
        use_kernel_linears(module)
        fuse_norms(module)
        if bf16 and self.device.type == "cpu":
            narrow_rotary_tables(module)
        # A model that is to be split or sharded may not fit on the device before that.
        module = module if (settings.shard or settings.tensor > 1) and self.world.size > 1 else module.to(self.device)
        # The CPU kernel casts no weight, and so gives gradients that a copy in bf16 would round.
        ShardingPolicy(casts_experts=bf16 and self.device.type != "cpu", groups_by_mesh=True).attach(module)
        options = settings.model_dump() | {"timeout": timedelta(seconds=settings.timeout)}
        model = LanguageModel(module, autocast=bf16, tasks=tasks, seed=self.seed, device=self.device, **options)
        if self.precision.narrows and not settings.shard:
            narrow_exact_weights(module)
        for block in model.blocks if self.backend != "auto" else ():
            cast(Any, block.experts.module).backend = self.backend
        return model

    def describe(self, module: Any, whole: Callable[[str, Tensor], Tensor] = lambda _, w: w) -> str:
        """`whole` gives the tensor that a rank's weight is a part of."""
        blocks, shapes = find_blocks(module), weight_shapes(module)
        sizes = {
            weight: whole(name, weight).numel() * shapes[weight].numel() // weight.numel()
            for name, weight in module.named_parameters()
            if weight in shapes and weight.numel()
        }
        learning = sum(size for weight, size in sizes.items() if weight.requires_grad)
        text = (
            f"{type(module).__name__.removeprefix('FSDP')} on {self}: {len(blocks)} MoE layers of "
            f"{blocks[0].num_experts} experts. Training {learning:,} of {sum(sizes.values()):,} parameters."
        )
        dtype = torch.bfloat16 if self.precision.bf16 else torch.float32
        packed = "".join(f", packed as {format}," for format in {weight.format for weight in packed_weights(module)})
        text += f"\nThe experts{packed} run on {describe_backend(self.backend, self.device, dtype)}."
        if self.ranks == 1:
            return text
        axes = {"experts": self.parallel.experts, "dense layers": self.parallel.tensor}
        splits = [f"{name} are split over {parts}" for name, parts in axes.items() if parts > 1]
        split = f"{', '.join(splits).capitalize()}, and the rest is" if splits else "The model is"
        text += f"\nThere are {self.ranks} ranks. {split} {'sharded' if self.parallel.shard else 'replicated'}."
        return text + " Tokens go to their experts in FP8." * (self.parallel.fp8_dispatch and self.parallel.experts > 1)

    def __str__(self) -> str:
        return f"{self.device}, {self.precision}"


def _require_token_wise_routing(model: Any) -> None:
    for options in (layer.options for layer in polymoe_layers(model).values()):
        found = {key: getattr(options, key) for key in ("capacity_factor", "eval_capacity_factor")}
        found["balance_scope"] = None if options.balance_scope == "step" else options.balance_scope
        for key in filter(found.get, found):
            raise UserError(
                f"parallel.tensor: the MoE layers have {key}={found[key]}, which needs an example's tokens together, "
                "and tensor ranks divide those. Set parallel.tensor=1, or leave that option out."
            )


@contextmanager
def reusing_memory() -> Iterator[None]:
    """glibc hands a step's activations back to the kernel, and the next step faults them in again page by page.
    On a CPU that is a tenth of the step or more. Other C libraries are left alone."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    libc.mallopt(_M_MMAP_THRESHOLD, 256 * _MIB)
    try:
        yield
    finally:
        # The settings cannot be read. These are where glibc's own settle in a process that frees large blocks.
        libc.mallopt(_M_TRIM_THRESHOLD, 64 * _MIB)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)
        libc.malloc_trim(0)
