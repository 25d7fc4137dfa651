"""Registers the device with PyTorch, through its experimental Python backend for the PrivateUse1 key."""

import math
import os
import sys
import warnings
from contextlib import nullcontext
from functools import cache, partial

import torch
from torch.nn.attention import SDPBackend
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from polymoe.kernels import devices
from tests.helpers.simulated import autocast, operators
from tests.helpers.simulated.counts import count_wait
from tests.helpers.simulated.memory import CPU_KERNEL, DEVICE, host_alias, resize_storage

_KEY = "PrivateUse1"
# These touch no values, though their schemas do not say so.
_METADATA = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "is_set_to", "is_pinned", "is_same_size"}
_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
_libraries = []  # a library's kernels last as long as it does


class _Stream:
    """All work is done as soon as it is asked for, so a stream has nothing to order. It also serves as an event."""

    def __init__(self, *_, **__):
        pass

    def record(self, *_):
        return self

    record_event = wait = wait_event = wait_stream = record

    def query(self):
        return True

    def synchronize(self):
        count_wait()


class _DeviceModule(_DummyBackendModule):
    """The counterpart of `torch.cuda`."""

    Stream = Event = current_stream = _Stream
    device = stream = nullcontext
    # Like MPS, it has no `_initialized`, without which activation checkpointing leaves its random state alone.

    def set_device(self, device):
        pass

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def manual_seed(self, seed):
        operators.GENERATOR.manual_seed(seed)

    manual_seed_all = manual_seed

    def get_rng_state(self, device=None):
        return operators.GENERATOR.get_state()

    def set_rng_state(self, state, device=None):
        operators.GENERATOR.set_state(state)

    def synchronize(self, device=None):
        count_wait()


def register(features):
    _setup_privateuseone_for_python_backend(DEVICE, _DeviceModule())
    libraries = {namespace: torch.library.Library(namespace, "IMPL") for namespace in ("aten", "c10d", "_")}
    _libraries.extend(libraries.values())
    with warnings.catch_warnings(action="ignore"):  # that the collectives had kernels already
        for name in filter(_needs_kernel, torch._C._dispatch_get_all_op_names()):
            namespace, _, short_name = name.partition("::")
            libraries[namespace].m.impl(short_name, _KEY, partial(_kernel, features, name), False)
    for key in (_KEY, f"Autograd{_KEY}"):
        libraries["aten"].impl("scaled_dot_product_attention", _attention, key)
        # As on CUDA, `Module.to` then keeps each parameter's identity, and with it tied weights.
        libraries["aten"].impl("_has_compatible_shallow_copy_type", lambda *_: True, key)
    torch.UntypedStorage.resize_ = resize_storage
    autocast.register(libraries["aten"], libraries["_"])

    os.environ["USE_HUB_KERNELS"] = "0"  # transformers would look for this device's kernels, and fail at its name
    _answer("has_grouped_products", features.has_grouped_products)
    _answer("has_flash_attention", features.has_flash_attention)
    _answer("has_fast_bf16", lambda: True)
    devices.wide_float(torch.device(DEVICE, 0))  # it tries once, which no test should count


def _needs_kernel(name):
    """What CUDA runs as one operator is one here too, and is not taken apart."""
    if name.startswith("c10d::"):
        return _has_kernel(name, _KEY)
    if not name.startswith("aten::") or _has_kernel(name, "CPU"):
        return name.startswith("aten::")
    results = torch._C._get_schema(*name.partition(".")[::2]).returns
    is_view = any(result.alias_info and not result.alias_info.is_write for result in results)
    return not (is_view or _has_kernel(name, "CompositeImplicitAutograd"))


def _kernel(features, name, /, *args, **kwargs):
    operator, is_metadata = _look_up(name)
    with torch._C.DisableTorchFunction():
        if is_metadata:
            return operator.redispatch(CPU_KERNEL, *args, **kwargs)
        with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
            return operators.run(features, operator, args, kwargs)


@cache
def _look_up(name):
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    operator = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
    changes_view = torch.Tag.inplace_view in operator.tags and not packet.startswith("resize")
    return operator, operator.is_view or changes_view or packet in _METADATA


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """PyTorch would take its unfused path on this device, with many more operators than a GPU has."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -math.inf).to(query.dtype)
    aliases = [
        x if x is None else host_alias(x).requires_grad_(x.requires_grad) for x in (query, key, value, attn_mask)
    ]
    if torch._fused_sdp_choice(*aliases, dropout_p, is_causal, **options) == SDPBackend.MATH.value:
        return torch._scaled_dot_product_attention_math(query, key, value, attn_mask, dropout_p, is_causal, **options)[
            0
        ]
    fused = torch._scaled_dot_product_flash_attention_for_cpu
    return fused(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=options.get("scale"))[0]


def _answer(name, for_this_device):
    """Answers one of the questions in `polymoe.kernels.devices`, also where it has been imported by name."""
    original = getattr(devices, name)

    def answer(device, *args):
        return for_this_device(*args) if device.type == DEVICE else original(device, *args)

    for module_name, module in list(sys.modules.items()):
        if module_name.startswith(("polymoe", "tests")) and vars(module).get(name) is original:
            setattr(module, name, answer)
