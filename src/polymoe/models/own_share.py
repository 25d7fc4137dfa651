"""Loads a pretrained model with only this rank's share of the experts. The others are never read."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from polymoe.models.checkpoint_files import weight_files
from polymoe.nn.block import is_experts
from polymoe.nn.share import Share, keep_share, share_of

_ONE_EXPERT = re.compile(r"(?<=\.experts\.)\d+(?=\.)")


@contextmanager
def building_only(share: Share) -> Iterator[None]:
    """Experts modules are cut down as they join a model, while transformers still has them on the meta device."""

    def cut(_parent: nn.Module, _name: str, module: nn.Module | None) -> None:
        if module is not None and is_experts(module) and share_of(module) is None:
            keep_share(module, share)

    with register_module_module_registration_hook(cut):
        yield


def read_share(source: str, share: Share) -> dict[str, Tensor] | None:
    """The checkpoint as if it had only these experts, mapped and not read. None if it is not in safetensors files."""
    if (files := weight_files(source))[0].suffix != ".safetensors":
        return None
    tensors = {}
    for path in files:
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                if number := _ONE_EXPERT.search(key):
                    if 0 <= (own := int(number[0]) - share.first) < share.size:
                        tensors[_ONE_EXPERT.sub(str(own), key)] = file.get_tensor(key)
                    continue
                tensor = file.get_tensor(key)
                is_stack = tensor.ndim > 1 and len(tensor) == share.total and (".experts." in key or tensor.ndim == 3)
                tensors[key] = tensor[share.held] if is_stack else tensor
    return tensors
