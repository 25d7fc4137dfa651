"""Shards a model with FSDP2: experts over the ranks that hold the same ones, and everything else over all ranks.

Under tensor parallelism, the layers have different weights on each tensor rank, so they are sharded over the data axis.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from polymoe.nn.block import is_experts, kernel_weights, stacked_weights
from polymoe.nn.local_experts import local_experts, split_weights
from polymoe.nn.moe import MoE
from polymoe.nn.packed_experts import packed_weights
from polymoe.nn.replacing import replaced
from polymoe.parallel.mesh import Mesh
from polymoe.parallel.splitting import all_blocks
from polymoe.parallel.units import ShardingPolicy, find_layers, require_sharding_of_codes

# Only the copy that is gathered is rounded. The shards, and the sum of their gradients, stay in fp32.
_IN_BF16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32, cast_forward_inputs=False)


class Sharding:
    """A unit is a module whose weights are gathered together: a layer of the model, the rest, and experts that need a
    mesh or a dtype of their own.

    FSDP moves a unit's whole weights to the device before it cuts them. So nothing may keep hold of those, or the
    device would end up with the whole model.
    """

    def __init__(self, model: nn.Module, mesh: Mesh, device: torch.device, split_layers: Sequence[nn.Module]) -> None:
        self._model, policy = model, ShardingPolicy.of(model)
        experts = [block.experts.module for block in all_blocks(model)]
        # FSDP takes no list as a unit in torch 2.11. Over one rank it would only copy the weights in every pass.
        is_alone = mesh.replicas.size == 1 and policy.groups_by_mesh
        unsharded = [part for part in experts if local_experts(part) and (is_alone or isinstance(part, nn.ModuleList))]
        narrow = [part for part in experts if policy.casts_experts and _is_cast_as_a_whole(part)]
        wider = [part for part in experts if split_layers and not isinstance(part, nn.ModuleList)]
        apart = [part for part in experts if part not in unsharded and (local_experts(part) or part in narrow + wider)]
        layers = [layer for layer in split_layers or find_layers(model) if layer not in apart + unsharded]
        self.units: list[Any] = [*apart, *layers, model]
        self.used: set[str] = set()  # the weights that got a gradient on this rank
        self._watched: set[Tensor] = set()

        # FSDP takes no scalars, and a unit has only one mesh.
        self._replicated = {weight for weight in model.parameters() if not weight.ndim}
        self._replicated.update(weight for module in unsharded for weight in module.parameters())
        for unit in filter(local_experts, apart):
            self._replicated |= set(unit.parameters()) - set(split_weights(unit).values())
        if any(weight.codes not in self._replicated for weight in packed_weights(model)):
            require_sharding_of_codes("parallelize: shard")
        for weight in self._replicated:
            weight.data = weight.data.to(device)
        self._unclaimed = {w: name for name, w in model.named_parameters() if w not in self._replicated}
        replicas, data, world = map(mesh.device_mesh, (mesh.replicas, mesh.data, mesh.world))
        for unit in apart:
            precision = _IN_BF16 if unit in narrow else MixedPrecisionPolicy()
            dimension = partial(_even_dimension, mesh.replicas.size)
            self._shard(unit, mesh=replicas, shard_placement_fn=dimension, mp_policy=precision)
        for unit in layers:
            self._shard(unit, mesh=data)
        self._shard(model, mesh=world)

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs the function as if it were the model's `forward`, whose hooks gather the outermost weights."""
        with replaced(self._model, "forward", function):
            return self._model(*args, **kwargs)

    def _shard(self, unit: Any, **options: Any) -> None:
        places = {
            self._unclaimed.pop(weight): (owner, key)
            for owner in unit.modules()
            for key, weight in owner.named_parameters(recurse=False)
            if weight in self._unclaimed
        }
        fully_shard(unit, ignored_params=self._replicated, **options)
        # The loss is already divided by the whole step's count, and an average would scale experts differently.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        if _reduces_unused(unit):
            unit.set_reduce_scatter_unused_params(True, recurse=False)
        unit.register_forward_hook(partial(self._after_forward, places), prepend=True)

    def _after_forward(self, places: dict[str, tuple[nn.Module, str]], unit: Any, _: object, output: Any) -> Any:
        gathered = {name: getattr(owner, key) for name, (owner, key) in places.items()}
        learning = {name: weight for name, weight in gathered.items() if weight.requires_grad}
        for name, weight in learning.items():
            if weight not in self._watched:
                self._watched.add(weight)
                weight.register_hook(lambda _, name=name: self.used.add(name))
        if isinstance(unit, MoE):
            output = output.clone()  # it is a view, on which an in-place change would drop FSDP's hook
        if not _reduces_unused(unit):
            parts = output.values() if isinstance(output, Mapping) else output
            for part in parts if isinstance(output, Mapping | tuple | list) else [output]:
                if isinstance(part, Tensor) and part.requires_grad:
                    part.register_hook(partial(_give_gradients, list(learning.values())))
        return output


def _reduces_unused(unit: nn.Module) -> bool:
    """Ranks that use different weights of a unit would get those gradients silently mixed. torch 2.11 has no switch."""
    return hasattr(unit, "set_reduce_scatter_unused_params")


def _give_gradients(weights: list[Tensor], _: Tensor) -> None:
    for weight in weights:
        if weight.grad is None:
            weight.grad = torch.zeros(weight.shape, dtype=weight.dtype, device=weight.device)


def _is_cast_as_a_whole(experts: nn.Module) -> bool:
    """A unit has one dtype, and the kernel casts only its own operands, not the weights of a norm or an activation."""
    if not is_experts(experts) or any(
        getattr(experts, s.attribute).dtype != torch.float32 for s in stacked_weights(experts)
    ):
        return False
    return set(experts.parameters()) == set(kernel_weights(experts).values())


def _even_dimension(parts: int, weight: Tensor) -> Shard:
    """A rank may hold fewer experts than there are replicas."""
    return Shard(next((dim for dim, size in enumerate(weight.shape) if size % parts == 0), 0))
