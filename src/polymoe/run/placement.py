"""Where a model runs: its device, precision and backend, and how it lies on the ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from polymoe.config import ModelConfig, ParallelConfig, TrainConfig
from polymoe.errors import UserError
from polymoe.kernels import triton_backend
from polymoe.kernels.precision import has_fast_bf16
from polymoe.models.language_model import LanguageModel
from polymoe.nn.block import find_blocks
from polymoe.parallel.exchange.overlap import Overlap
from polymoe.parallel.mesh import check_expert_ranks
from polymoe.parallel.parallelize import parallelize
from polymoe.parallel.splitting import check_splittable
from polymoe.ranks.collectives import Ranks
from polymoe.ranks.failures import failing_together
from polymoe.run.model_spec import ModelSpec


@dataclass(frozen=True)
class Placement:
    device: torch.device
    bf16: bool
    parallel: ParallelConfig
    seed: int
    backend: str

    @classmethod
    def choose(
        cls, settings: TrainConfig, parallel: ParallelConfig | None = None, ranks: int | None = None
    ) -> "Placement":
        """With several ranks, "cuda" is the device that the job has made current. A dry run gives their number."""
        parallel = parallel or ParallelConfig()
        check_expert_ranks(parallel.experts, ranks or Ranks.world().size, "parallel.experts")
        overlap = Overlap(parallel.overlap, parallel.shard, "parallel.overlap")
        if settings.recompute:
            overlap.rule_out_recomputation()
        name = settings.device if settings.device != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
        try:
            probe = torch.zeros(1, device=name)
            device, _ = probe.device, probe.item()
        except (RuntimeError, AssertionError, ImportError):
            raise UserError(f"train.device: {name!r} is not available here. Use 'auto', 'cpu' or 'cuda:N'.") from None
        native = device.type == "cuda" and has_fast_bf16(device)
        bf16 = settings.precision == "bf16" or (settings.precision == "auto" and native)
        if settings.backend == "triton":
            try:
                triton_backend.check(probe)
            except UserError as error:
                raise UserError(f"train.backend: {error}") from None
        return cls(device, bf16, parallel, settings.seed, settings.backend)

    def check(self, spec: ModelSpec) -> None:
        if self.parallel.experts > 1:
            check_splittable(spec.skeleton(), self.parallel.experts, "parallel.experts")

    def build(self, spec: ModelSpec, blank: bool = False) -> Any:
        """After `check`, on all ranks together, each with only its own share of the experts."""
        part = Ranks.world().rank % self.parallel.experts, self.parallel.experts
        with failing_together(Ranks.world(), "loading the model"):
            return spec.build(self.base_dtype(spec.settings), blank, part)

    def base_dtype(self, model: ModelConfig) -> torch.dtype:
        """Weights that train stay in fp32 under autocast, since small updates vanish in bf16."""
        return torch.bfloat16 if self.bf16 and model.lora is not None else torch.float32

    def place(self, module: Any, tasks: Sequence[str] = ()) -> LanguageModel:
        settings = self.parallel
        spread = partial(
            parallelize,
            **settings.model_dump(exclude={"timeout"}),
            seed=self.seed,
            device=self.device,
            timeout=timedelta(seconds=settings.timeout),
        )
        # A model that is to be sharded may not fit on the device before that.
        module = module if settings.shard else module.to(self.device)
        model = LanguageModel(module, autocast=self.bf16, tasks=tasks, spread=spread)
        for block in model.blocks if self.backend != "auto" else ():
            cast(Any, block.experts.module).backend = self.backend
        return model

    def describe(self, module: Any, ranks: int, whole: Callable[[str, Tensor], Tensor] = lambda _, w: w) -> str:
        """`whole` gives the tensor that a rank's weight is a part of."""
        blocks, sizes = find_blocks(module), {w: whole(name, w).numel() for name, w in module.named_parameters()}
        learning = sum(size for weight, size in sizes.items() if weight.requires_grad)
        text = (
            f"{type(module).__name__.removeprefix('FSDP')} on {self}: {len(blocks)} MoE layers of "
            f"{blocks[0].num_experts} experts. Training {learning:,} of {sum(sizes.values()):,} parameters."
        )
        if ranks == 1:
            return text
        parts = self.parallel.experts
        split = f"Experts are split over {parts}, and the rest is" if parts > 1 else "The model is"
        return f"{text}\nThere are {ranks} ranks. {split} {'sharded' if self.parallel.shard else 'replicated'}."

    def __str__(self) -> str:
        return f"{self.device}, {'bf16' if self.bf16 else 'fp32'}"
