"""Spreads a model over the ranks, and gives its training loop the backward passes, gradient sums and state."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from polymoe.errors import UserError
from polymoe.nn.local_experts import split_weights
from polymoe.nn.moe import MoE
from polymoe.nn.slices import Slice, sliced_weights, slices_of
from polymoe.parallel.equality import make_equal
from polymoe.parallel.exchange.exchange import Savings
from polymoe.parallel.exchange.overlap import Overlap
from polymoe.parallel.gradients import drop_unused, is_sharded, local_part, sum_gradients, sum_in_buckets, total_norm
from polymoe.parallel.lockstep import in_lockstep
from polymoe.parallel.mesh import Mesh
from polymoe.parallel.splitting import check_splittable, split_experts
from polymoe.parallel.state_dict import as_part_of_whole, describe_in_state_dict, refuse_partial_saves
from polymoe.parallel.tensor.blocks import SplitBlock
from polymoe.parallel.tensor.plan import TensorPlan, read_plan
from polymoe.parallel.tensor.sequence import SplitSequence, scores_own_tokens
from polymoe.ranks.collectives import Ranks

if TYPE_CHECKING:
    from polymoe.parallel.sharding import Sharding

T = TypeVar("T")
_ATTRIBUTE = "polymoe_parallel"


def parallelize(
    model: nn.Module,
    experts: int = 1,
    *,
    shard: bool = False,
    overlap: str | Sequence[str] = "auto",
    exchange_dropout: float = 0.0,
    seed: int = 0,
    device: torch.device | str | None = None,
    timeout: timedelta | None = None,
    tensor: int = 1,
    fp8_dispatch: bool = False,
) -> "Parallel":
    """Spreads `model` over the ranks of the default process group, in place. Without a group it changes nothing.

    Call it on every rank, after `add_lora` and before making the optimizer. See docs/reference/python.md.

    Args:
        experts: how many ranks each layer's experts are split over.
        shard: also shard weights, gradients and optimizer state with FSDP2, instead of replicating them.
        overlap: "auto", "none", or a list from "shared", "chunks", "weights", "paired", "resend" and "auto".
        exchange_dropout: the chance that a training step keeps every token on its own rank, drawn from `seed`.
        device: where the rank's part of the model goes. By default it stays where it is. A GPU becomes the current one.
        timeout: for the exchanges. By default PyTorch's.
        tensor: how many neighbouring ranks compute each batch together, by the model's `tp_plan`.
        fp8_dispatch: in training, send tokens to split experts in e4m3, which rounds them.
    """
    if parallel_of(model) is not None:
        raise UserError("parallelize: this model is spread over the ranks already. Call it once.")
    if not 0 <= exchange_dropout <= 1:
        raise UserError(f"parallelize: found exchange_dropout={exchange_dropout!r}. Give a probability.")
    if not isinstance(fp8_dispatch, bool):
        raise UserError(f"parallelize: found fp8_dispatch={fp8_dispatch!r}. Give True or False.")
    kinds = Overlap(overlap, shard, "parallelize: overlap")
    device = torch.device(device or next((weight.device for weight in model.parameters()), "cpu"))
    if device.type == "cuda" and device.index is not None and Ranks.world().size > 1:
        torch.cuda.set_device(device)  # FSDP, and NCCL's messages from the host, go by the current device
    mesh = Mesh(experts, tensor, device.type, timeout)
    check_splittable(model, experts, "parallelize: experts")
    if exchange_dropout and experts > 1 and any(isinstance(m, MoE) and m.pools.restricts for m in model.modules()):
        raise UserError("exchange_dropout would give tokens to experts of other tasks or types. Set it to 0.")
    plan = read_plan(model, tensor, "parallelize: tensor") if tensor > 1 else None
    if plan and not scores_own_tokens(model) and any(isinstance(module, MoE) for module in model.modules()):
        raise UserError(
            f"parallelize: found tensor={tensor}, but `Routers` cannot label the tokens of a polymoe.MoE that gets "
            "only some of them. Use 1, or train this model with `polymoe train`."
        )
    return Parallel(model, mesh, plan, kinds, device, shard, exchange_dropout, fp8_dispatch, seed)


def parallel_of(model: nn.Module) -> "Parallel | None":
    return next(filter(None, (getattr(module, _ATTRIBUTE, None) for module in model.modules())), None)


def _owners_by_name(model: nn.Module, experts: Iterable[nn.Module]) -> dict[str, nn.Module]:
    """Returns the names of the split weights, each with its module."""
    names = {weight: name for name, weight in model.named_parameters()}
    return {names[weight]: part for part in experts for weight in split_weights(part).values()}


class Parallel:
    """A training loop takes the steps of a model on many ranks through this object.

        parallel.backward(loss_of, microbatches)  # or call loss_of(batch).backward() for each
        norm = parallel.finish(max_norm=1.0)
        optimizer.step()

    Gradients are summed over ranks, so divide each loss by the whole step's count, which `sum` gives. Tensor ranks
    take the same microbatches, and count as one.
    """

    step = 0  # The finished steps decide exchange dropout, so set this when resuming.

    def __init__(
        self,
        model: nn.Module,
        mesh: Mesh,
        plan: TensorPlan | None,
        overlap: Overlap,
        device: torch.device,
        shard: bool,
        exchange_dropout: float,
        fp8_dispatch: bool,
        seed: int,
    ) -> None:
        self._model, self.mesh, self.plan, self.overlap, self.device = model, mesh, plan, overlap, device
        self._exchange_dropout, self._seed = exchange_dropout, seed
        # So many ranks compute the same loss, and their gradients add up to as many times its own.
        self.loss_copies = 1 if scores_own_tokens(model) else mesh.tensor.size
        blocks, savings = plan.blocks if plan else [], Savings(self._drops_exchanges, fp8_dispatch)
        self._exchanges = (
            split_experts(model, mesh.experts, overlap, savings, {block.module for block in blocks})
            if mesh.experts.size > 1
            else {}
        )
        self._split = _owners_by_name(model, self._exchanges)
        self._agree_on_weights()
        self.sequence: SplitSequence | None = None
        if plan is not None:
            self.sequence = SplitSequence(plan, mesh.tensor, overlap)
            for block in blocks:
                SplitBlock(block, self.sequence, mesh.tensor, overlap)
        self._sliced, self._own_experts = sliced_weights(model), Slice(0, mesh.experts.rank, mesh.experts.size)
        self.sharding: Sharding | None = None
        if shard and mesh.world.size > 1:
            from polymoe.parallel import sharding  # FSDP takes a second to import

            self.sharding = sharding.Sharding(model, mesh, device, plan.layers if plan else [])
        else:
            model.to(device)
        self._describe_in_state_dict()
        if self.needs_all_ranks:
            refuse_partial_saves(model)
        if mesh.world.size > 1:
            setattr(model, _ATTRIBUTE, self)

    def _agree_on_weights(self) -> None:
        tensors = dict(chain(self._model.named_parameters(), self._model.named_buffers()))
        for ranks, is_split in ((self.mesh.world, False), (self.mesh.replicas, True)):
            make_equal(ranks, {name: t.detach() for name, t in tensors.items() if (name in self._split) == is_split})

    def _describe_in_state_dict(self) -> None:
        def of_experts(stack: nn.Module) -> dict[str, Slice]:
            return dict.fromkeys(split_weights(stack), self._own_experts)

        for stack in (part for part in self._exchanges if not isinstance(part, nn.ModuleList)):
            describe_in_state_dict(stack, of_experts, lambda: self.mesh.experts_by_replicas)
        for linear in filter(slices_of, self._model.modules()):
            describe_in_state_dict(linear, slices_of, lambda: self.mesh.tensor_by_data)

    def __reduce__(self) -> Any:
        """A copy of a replicated model is a plain model."""
        return type(None), ()

    def _drops_exchanges(self) -> bool:
        """Every rank and every layer gets the same answer in a step."""
        if not self._exchange_dropout:
            return False
        draw = np.random.SeedSequence([self._seed, self.step], spawn_key=[0]).generate_state(1)[0] / 2**32
        return draw < self._exchange_dropout

    @property
    def needs_all_ranks(self) -> bool:
        """Whether every rank must take part in every pass."""
        return self._sends_tokens or self.sharding is not None

    @property
    def _sends_tokens(self) -> bool:
        return bool(self._exchanges) or self.plan is not None

    def sum(self, tensor: Tensor) -> Tensor:
        """Returns the sum over all ranks, in which those that compute the same loss count once. It suits the `reduce`
        of `Routers`."""
        return (self.mesh.world if self.loss_copies == 1 else self.mesh.data).sum(tensor.detach().clone())

    def backward(
        self,
        loss_of: Callable[[T], Tensor],
        microbatches: Sequence[T],
        record: Callable[[T], AbstractContextManager[Any]] = lambda _: nullcontext(),
    ) -> None:
        """Runs `loss_of(batch).backward()` inside `with record(batch)` for each, pairing the passes where it can."""
        if self.needs_all_ranks:
            counts = torch.tensor([len(microbatches), -len(microbatches)], device="cpu")
            most, minus_least = self.mesh.world.max(counts, "the number of microbatches").tolist()
            if most != -minus_least:
                raise UserError(
                    f"backward: the ranks have {-minus_least} to {most} microbatches. Fill up with ones of padding, "
                    "since every rank takes part in every pass."
                )

        def forward(batch: T) -> Tensor | None:
            with record(batch):
                loss = loss_of(batch)
                if self._sends_tokens and self.overlap.may_pair():
                    return loss
                loss.backward()
                return None

        waiting: Tensor | None = None
        for number, batch in enumerate(microbatches, start=1):
            with self.overlap.microbatch(number, len(microbatches)):
                run = partial(forward, batch)
                waiting = run() if waiting is None else self.overlap.pairing.run(run, waiting)
        if waiting is not None:
            waiting.backward()

    @torch.no_grad()
    def finish(self, max_norm: float | None = None) -> Tensor:
        """Ends a step's backward passes: sums the gradients, clips them, and returns their norm before clipping."""
        weights = {name: weight for name, weight in self.named_parameters().items() if weight.requires_grad}
        groups = [
            group
            for ranks in dict.fromkeys([self.mesh.world, self.mesh.replicas, self.mesh.data])
            for group in self._sum_gradients(ranks, {n: w for n, w in weights.items() if self.holders(n) is ranks})
        ]
        if self.sharding is not None:
            self.sharding.used.clear()
        for weight in weights.values() if self.loss_copies > 1 else ():
            if weight.grad is not None:
                local_part(weight.grad).div_(self.loss_copies)
        norm = total_norm(self.mesh.world, groups, self.device)
        if max_norm is not None:
            for _, group in groups:  # one call cannot take tensors of several meshes
                nn.utils.clip_grads_with_norm_(group, max_norm, norm)
        self.step += 1
        return norm

    def holders(self, name: str) -> Ranks:
        """Returns the ranks that compute with the same values under this weight's name."""
        return (
            self.mesh.replicas if name in self._split else self.mesh.data if name in self._sliced else self.mesh.world
        )

    def _sum_gradients(self, ranks: Ranks, weights: dict[str, Any]) -> list[tuple[int, list[nn.Parameter]]]:
        """Returns the weights in groups of one mesh, each with the number of ranks that hold the same values."""
        sharded = {name: weight for name, weight in weights.items() if is_sharded(weight)}
        replicated = [weight for name, weight in weights.items() if name not in sharded]
        sum_gradients(ranks, replicated)
        if self.sharding is not None:
            drop_unused(ranks, sharded, self.sharding.used)
        # FSDP sums a split layer's norms and routers only over the data axis, like the weights beside them.
        per_tensor_rank = [weight for weight in sharded.values() if weight.device_mesh.size() < ranks.size]
        sum_in_buckets(self.mesh.tensor, [local_part(w.grad) for w in per_tensor_rank if w.grad is not None])
        summed = [weight for weight in sharded.values() if weight.device_mesh.size() == ranks.size]
        return [(1, summed), (self.mesh.tensor.size, per_tensor_rank), (ranks.size, replicated)]

    def state_dict(self, optimizer: torch.optim.Optimizer | None = None) -> dict[str, Tensor]:
        """Returns views of the weights and of the optimizer's state, for `torch.distributed.checkpoint` to save or
        to fill, on any number of ranks."""
        state = {f"model.{name}": tensor for name, tensor in self._model.state_dict().items()}
        moments = {} if optimizer is None else optimizer.state
        for name, weight in self.named_parameters().items():
            for key, value in moments.get(weight, {}).items():
                if isinstance(value, Tensor):
                    state[f"optimizer.{name}.{key}"] = self.whole(name, value) if value.shape == weight.shape else value
        return state

    def reshard(self) -> None:
        """Puts the sharded weights back where a pass without backward has left gathered ones."""
        for unit in self.sharding.units if self.sharding is not None else ():
            unit.reshard()

    def named_parameters(self) -> dict[str, nn.Parameter]:
        """Returns the weights that the optimizer has, never the gathered ones."""
        self.reshard()
        return dict(self._model.named_parameters())

    def whole(self, name: str, like_weight: Tensor) -> Tensor:
        """Returns a tensor that is laid out like this weight as a checkpoint is to see it."""
        if name in self._sliced:
            return as_part_of_whole(self.mesh.tensor_by_data, self._sliced[name], like_weight)
        if name in self._split and not isinstance(self._split[name], nn.ModuleList):
            return as_part_of_whole(self.mesh.experts_by_replicas, self._own_experts, like_weight)
        return like_weight

    def call(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Runs a pass that does not go through the model's own `forward`, such as one of its parts alone."""
        return function(*args, **kwargs) if self.sharding is None else self.sharding.call(function, *args, **kwargs)

    @contextmanager
    def in_lockstep(self, idle: Callable[[], object]) -> Iterator[None]:
        """Inside, each rank may run any number of passes without backward. `idle` runs one on anything."""
        units = [] if self.sharding is None else self.sharding.units
        with in_lockstep(self.mesh, self._exchanges, units, self.plan, self.device, idle):
            yield
        self.reshard()

    def without_overlap(self) -> AbstractContextManager[None]:
        """Every module then runs where the model calls it, and each backward pass directly after its forward pass."""
        return self.overlap.suspended()
