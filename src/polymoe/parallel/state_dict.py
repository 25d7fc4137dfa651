"""Shows a rank's share of a weight as its part of the whole tensor, so that checkpoints fit any number of ranks."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from polymoe.errors import UserError
from polymoe.nn.local_experts import local_experts
from polymoe.nn.slices import Slice, slices_of
from polymoe.parallel.gradients import is_sharded, local_part

_Slices = Callable[[nn.Module], Mapping[str, Slice]]


def as_part_of_whole(mesh: DeviceMesh, kept: Slice, share: Tensor) -> Tensor:
    """Returns a DTensor on the same memory. `share` may itself be sharded, over the mesh's second axis."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    whole = torch.empty(kept.whole_shape(share.shape), device="meta")
    placements = [Shard(kept.dim), share.placements[0] if isinstance(share, DTensor) else Replicate()]
    return DTensor.from_local(local_part(share.detach()), mesh, placements, shape=whole.shape, stride=whole.stride())


def describe_in_state_dict(module: nn.Module, slices: _Slices, mesh: Callable[[], DeviceMesh]) -> None:
    """As plain tensors, every rank's shares would pass for copies of the first rank's. `slices` is asked each time,
    since adapters may have been merged."""

    def saving(_: nn.Module, state: dict[str, Any], prefix: str, __: object) -> None:
        for name, kept in slices(module).items():
            state[prefix + name] = as_part_of_whole(mesh(), kept, state[prefix + name])

    module.register_state_dict_post_hook(saving)
    module.register_load_state_dict_pre_hook(partial(_loading, slices))


def _loading(slices: _Slices, module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    from torch.distributed.tensor import DTensor

    for name, kept in slices(module).items():
        weight, value = module.get_parameter(name), state.get(prefix + name)
        if value is None or value.shape != kept.whole_shape(weight.shape):
            continue
        local = value.to_local() if isinstance(value, DTensor) else kept.of(value)
        if isinstance(weight, DTensor) and isinstance(value, DTensor):
            local = DTensor.from_local(
                local, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride()
            )
        state[prefix + name] = local


def refuse_partial_saves(model: nn.Module) -> None:
    """transformers would take this rank's part for the model, and replace what the folder holds."""
    for module in model.modules():
        if callable(save := getattr(module, "save_pretrained", None)) and holds_a_part(module):
            vars(module)["save_pretrained"] = partial(_save_if_whole, save)


def _save_if_whole(
    save: Callable[..., Any], *args: Any, state_dict: Mapping[str, Any] | None = None, **options: Any
) -> Any:
    if state_dict is None or any(map(is_sharded, state_dict.values())):
        raise partial_save_error()
    return save(*args, state_dict=state_dict, **options)


def holds_a_part(model: nn.Module) -> bool:
    return is_split(model) or any(map(is_sharded, model.parameters()))


def is_split(model: nn.Module) -> bool:
    return any(local_experts(module) or slices_of(module) for module in model.modules())


def partial_save_error() -> UserError:
    return UserError(
        "save_pretrained: this rank has only a part of the weights. Gather them as docs/reference/python.md shows, "
        "or for a run use `polymoe export`."
    )
