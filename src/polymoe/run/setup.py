"""From a config to a model on its device, and to the data for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from polymoe.config import Config, ModelConfig, ParallelConfig, TrainConfig
from polymoe.data import Task, prepare_tasks
from polymoe.errors import UserError, suggest
from polymoe.kernels import triton_backend
from polymoe.models.architecture import load_architecture, load_stop_tokens, load_tokenizer
from polymoe.models.generation import position_limit
from polymoe.models.language_model import LanguageModel
from polymoe.models.loading import load_model
from polymoe.models.own_layers import layer_settings
from polymoe.nn.block import find_blocks
from polymoe.parallel.lockstep import failing_together
from polymoe.parallel.mesh import check_expert_ranks
from polymoe.parallel.overlap import Overlap
from polymoe.parallel.plan import parallelize
from polymoe.parallel.ranks import Ranks
from polymoe.parallel.splitting import check_splittable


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
        native = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
        bf16 = settings.precision == "bf16" or (settings.precision == "auto" and native)
        if settings.backend == "triton":
            try:
                triton_backend.check(probe)
            except UserError as error:
                raise UserError(f"train.backend: {error}") from None
        return cls(device, bf16, parallel, settings.seed, settings.backend)

    def check(self, blueprint: "Blueprint") -> None:
        if self.parallel.experts > 1:
            check_splittable(blueprint.skeleton(), self.parallel.experts, "parallel.experts")

    def build(self, blueprint: "Blueprint", blank: bool = False) -> Any:
        """After `check`, on all ranks together, each with only its own share of the experts."""
        part = Ranks.world().rank % self.parallel.experts, self.parallel.experts
        with failing_together(Ranks.world(), "loading the model"):
            return blueprint.build(self.base_dtype(blueprint.settings), blank, part)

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


@dataclass(frozen=True)
class Blueprint:
    """A model before its weights are loaded."""

    settings: ModelConfig
    architecture: Any
    tokenizer: Any
    seed: int
    stop_tokens: frozenset[int]

    @classmethod
    def read(cls, settings: ModelConfig, seed: int, generation: str | None = None) -> "Blueprint":
        """`generation` is the folder of the generation config, if that is not the model's own."""
        architecture, own = load_architecture(settings), None if settings.from_scratch else settings.path
        stop_tokens = load_stop_tokens(generation or own, architecture)
        return cls(settings, architecture, load_tokenizer(settings), seed, stop_tokens)

    @property
    def context(self) -> int | None:
        """The most tokens that the model was made to read. A config may leave that to its rotary scaling."""
        text = self.architecture.get_text_config()
        if not (positions := position_limit(self.architecture) or getattr(text, "max_position_embeddings", None)):
            return None
        rope = getattr(text, "rope_parameters", None) or {}
        if rope.get("rope_type") not in ("yarn", "linear", "dynamic"):
            return positions
        return max(positions, int((rope.get("factor") or 1) * rope.get("original_max_position_embeddings", positions)))

    def build(self, dtype: torch.dtype, blank: bool = False, part: tuple[int, int] = (0, 1)) -> Any:
        return load_model(self.settings, self.architecture, dtype=dtype, seed=self.seed, blank=blank, part=part)

    def skeleton(self) -> Any:
        with torch.device("meta"):
            return self.build(torch.float32, blank=True)

    def check_task_names(self, names: Sequence[str]) -> None:
        sets = (layer_settings(self.architecture) or {}).get("experts_by_task")
        if sets and (name := next((name for name in names if name not in sets), None)):
            raise UserError(f"tasks.{name}: the model's experts_by_task has no experts for it. {suggest(name, sets)}")

    def tasks(self, config: Config, eval_only: bool = False) -> list[Task]:
        self.check_task_names(list(config.tasks))
        tasks = prepare_tasks(
            config.tasks,
            self.tokenizer,
            seq_len=config.train.seq_len,
            context=self.context,
            cache=config.cache,
            max_eval_examples=config.eval.max_examples,
            eval_only=eval_only,
            stop_tokens=self.stop_tokens,
        )
        vocab_size, positions = self.architecture.get_text_config().vocab_size, position_limit(self.architecture)
        for task in tasks:
            if (largest := max(task.train.max_token_id, task.eval.max_token_id)) >= vocab_size:
                raise UserError(
                    f"model.tokenizer: task {task.name!r} has the token {largest}, but the model's vocab_size is "
                    f"{vocab_size}. Use the model's own tokenizer, or raise vocab_size when starting from scratch."
                )
            if positions and max(task.train.lengths.max(initial=0), task.eval.lengths.max(initial=0)) > positions:
                raise UserError(f"train.seq_len: the model has only {positions} positions. Lower it to that.")
        return tasks
