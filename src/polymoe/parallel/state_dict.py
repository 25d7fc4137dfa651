"""Shows a rank's share of the experts as its part of the whole tensor, so that checkpoints fit any number of ranks."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from polymoe.errors import UserError
from polymoe.nn.local_experts import LocalExperts, local_experts, split_weights
from polymoe.parallel.gradients import is_sharded, local_part
from polymoe.parallel.mesh import Mesh


def as_part_of_whole(mesh: Mesh, share: Tensor) -> Tensor:
    """Returns a DTensor on the same memory. `share` may itself be sharded over the replicas."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    whole = torch.empty(len(share) * mesh.experts.size, *share.shape[1:], device="meta")
    placements = [Shard(0), share.placements[0] if isinstance(share, DTensor) else Replicate()]
    local = local_part(share.detach())
    return DTensor.from_local(local, mesh.experts_by_replicas, placements, shape=whole.shape, stride=whole.stride())


def describe_in_state_dict(experts: nn.Module, kept: LocalExperts, mesh: Mesh) -> None:
    """As plain tensors, every rank's experts would pass for copies of the first rank's."""

    def saving(_: nn.Module, state: dict[str, Any], prefix: str, __: object) -> None:
        for name in split_weights(experts):
            state[prefix + name] = as_part_of_whole(mesh, state[prefix + name])

    experts.register_state_dict_post_hook(saving)
    experts.register_load_state_dict_pre_hook(partial(_loading, kept))


def _loading(kept: LocalExperts, experts: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    from torch.distributed.tensor import DTensor

    for name, weight in split_weights(experts).items():
        value = state.get(prefix + name)
        if value is None or len(value) != kept.total:
            continue
        local = value.to_local() if isinstance(value, DTensor) else value[kept.held]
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
    return any(map(local_experts, model.modules())) or any(map(is_sharded, model.parameters()))


def partial_save_error() -> UserError:
    return UserError(
        "save_pretrained: this rank has only a part of the weights. Gather them as docs/reference/python.md shows, "
        "or for a run use `polymoe export`."
    )
