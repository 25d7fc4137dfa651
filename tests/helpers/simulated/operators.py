"""Runs an operator of the device with its CPU kernel, under CUDA's rules and with CUDA's waits."""

import math
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch

from tests.helpers import flash_attention
from tests.helpers.simulated.counts import count_operator, count_wait
from tests.helpers.simulated.memory import DEVICE, device_alias, host_alias, is_on_device

GENERATOR = torch.Generator()

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index", "_unsafe_index_put"}
# The host needs a value, or the size of the result.
_WAITING = {
    *("_local_scalar_dense", "equal", "allclose", "_linalg_check_errors", "_linalg_eigh", "_linalg_svd"),
    *("nonzero", "masked_select", "bincount", "_unique", "_unique2", "unique_dim", "unique_consecutive"),
}
_FLASH_KERNELS = {
    "_flash_attention_forward": flash_attention.forward,
    "_flash_attention_backward": flash_attention.backward,
}
_MOST_GROUPS = 1023


class Features(NamedTuple):
    grouped_products: bool
    flash_attention: bool
    fp64: bool

    def has_grouped_products(self, dtype):
        return self.grouped_products and dtype == torch.bfloat16

    def has_flash_attention(self, dtype):
        return self.flash_attention and dtype in (torch.bfloat16, torch.float16)


def run(features, operator, args, kwargs):
    name, target = operator._opname, kwargs.get("device")
    stays = target is None or target.type == DEVICE
    _refuse_what_cuda_does(name, args, kwargs)
    if not features.fp64 and _converts_to_fp64(name, args, kwargs):
        raise TypeError(f"{name}: the device has no float64")
    if _waits(name, args, kwargs):
        count_wait()
    if name not in _ALLOCATIONS and name != "resize_":
        count_operator(name)

    originals = {}

    def to_host(tensor):
        alias = host_alias(tensor) if is_on_device(tensor) else tensor
        originals[id(alias)] = tensor, alias
        return alias

    def to_device(tensor):
        if id(tensor) in originals and (operator._schema.is_mutable or operator.namespace == "c10d"):
            return originals[id(tensor)][0]
        if stays and not features.fp64 and tensor.dtype == torch.float64:
            raise TypeError(f"{name}: the device has no float64")
        return device_alias(tensor) if stays else tensor

    args, kwargs = _map_tensors(to_host, args), {key: _map_tensors(to_host, value) for key, value in kwargs.items()}
    if target is not None and stays:
        kwargs["device"] = torch.device("cpu")
    with _own_random_state() if torch.Tag.nondeterministic_seeded in operator.tags else nullcontext():
        result = _compute(features, operator, args, kwargs)
    if operator._schema.is_mutable:
        for tensor, alias in originals.values():
            if (tensor.shape, tensor.stride()) != (alias.shape, alias.stride()):  # it was resized, as `out` may be
                device_alias(alias, into=tensor)
    return _map_tensors(to_device, result)


def _compute(features, operator, args, kwargs):
    name = operator._opname
    if name == "_grouped_mm":
        return _grouped_products(features, *args, **kwargs)
    if name in _FLASH_KERNELS and features.flash_attention:
        return _FLASH_KERNELS[name](*args, **kwargs)
    result = operator(*args, **kwargs)
    if name in _ALLOCATIONS and result.is_floating_point() and result.is_cpu:
        result.untyped_storage().fill_(255)  # NaN, so that reading it before it is written shows
    return result


def _grouped_products(features, left, right, offs=None, bias=None, out_dtype=None):
    groups = len(left if offs is None else offs)
    if not features.has_grouped_products(left.dtype):
        count_operator("mm", groups)
        count_operator("_grouped_mm", -1)
        if offs is not None:
            count_wait()
    elif groups > _MOST_GROUPS:
        raise RuntimeError(f"_grouped_mm: cannot process more than {_MOST_GROUPS} groups")
    result = torch._grouped_mm(left, right, offs, bias, out_dtype)
    if left.ndim != right.ndim:
        (result if left.ndim == 2 else result.T)[int(offs[-1]) :] = math.nan
    return result


def _refuse_what_cuda_does(name, args, kwargs):
    values = [*args, *kwargs.values()]
    if any(isinstance(value, torch.Generator) for value in values):
        raise RuntimeError(f"{name}: expected a generator of the device, but found one of the CPU")
    if name in ("copy_", "_to_copy", "_foreach_copy_") or name.endswith("_like") or name.startswith("new_"):
        return
    if name in _INDEXING:  # indices may be on the host
        values = [args[0], *args[2:]]
    strangers = [tensor for tensor in _tensors(values) if not is_on_device(tensor)]
    is_written = name.endswith("_") or name in _INDEXING
    targets = _tensors([args[0] if is_written else None, kwargs.get("out")])
    if any(tensor.ndim for tensor in strangers) or not all(map(is_on_device, targets)):
        raise RuntimeError(f"{name}: expected all tensors to be on the same device, but found {DEVICE} and the CPU")


def _converts_to_fp64(name, args, kwargs):
    """MPS cannot do that even on the way to the host."""
    if name == "copy_":
        return args[0].dtype == torch.float64
    return name == "_to_copy" and kwargs.get("dtype") == torch.float64


def _waits(name, args, kwargs):
    """A copy to the host always counts, since its result cannot be read without a wait."""
    if name == "copy_":
        return args[0].is_cpu or (_is_on_host(args[1]) and not any(args[2:]))
    if name == "_to_copy":
        target = kwargs.get("device")
        return (target is not None and target.type == "cpu") or (args[0].is_cpu and not kwargs.get("non_blocking"))
    if name in _INDEXING:
        indices = _tensors(args[1])
        masks = [index for index in indices if index.dtype == torch.bool]
        is_masked_fill = len(indices) == len(masks) == 1 and len(args) > 2 and args[2].ndim == 0
        return any(index.is_cpu for index in indices) or (bool(masks) and not is_masked_fill)
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return name in _WAITING


@contextmanager
def _own_random_state():
    of_the_cpu = torch.get_rng_state()
    torch.set_rng_state(GENERATOR.get_state())
    try:
        yield
    finally:
        GENERATOR.set_state(torch.get_rng_state())
        torch.set_rng_state(of_the_cpu)


def _is_on_host(value):
    return isinstance(value, torch.Tensor) and value.is_cpu


def _tensors(value):
    found = []
    _map_tensors(found.append, value)
    return found


def _map_tensors(function, value):
    """PyTorch's `tree_map` would take most of a test's time."""
    if isinstance(value, (list, tuple)):
        mapped = [_map_tensors(function, item) for item in value]
        return mapped if isinstance(value, list) else tuple(mapped)
    return function(value) if isinstance(value, torch.Tensor) else value
