"""CUDA's rules for autocast, from `ATen/autocast_mode.h`, for the operators that language models use."""

from functools import partial

import torch

from tests.helpers.simulated.memory import DEVICE, is_on_device

_KEY = "AutocastPrivateUse1"
_NARROWED = """addbmm addmm addmv addr baddbmm bmm conv1d conv2d convolution einsum linalg_multi_dot linalg_vecdot
    linear matmul mm mv prelu scaled_dot_product_attention"""
_WIDENED = """acos asin binary_cross_entropy_with_logits cdist cosh cosine_similarity dist erfinv exp expm1 group_norm
    kl_div l1_loss layer_norm log log10 log1p log2 logsumexp mse_loss native_layer_norm nll_loss nll_loss2d pow.Scalar
    pow.Tensor_Scalar pow.Tensor_Tensor reciprocal renorm rms_norm rsqrt sinh softplus tan"""
_SUMMED_IN_FP32 = "cumprod cumsum linalg_vector_norm log_softmax.int prod prod.dim_int softmax.int sum sum.dim_IntList"
_PROMOTED = "addcdiv addcmul atan2 bilinear cross dot index_put scatter_add tensordot vdot"


def register(library, fallbacks):
    fallbacks.fallback(torch.library.fallthrough_kernel, _KEY)
    rules = {_NARROWED: _narrow, _WIDENED: _widen, _SUMMED_IN_FP32: _sum_in_fp32, _PROMOTED: _promote}
    for names, rule in rules.items():
        for name in names.split():
            if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "AutocastCUDA"):  # releases differ
                packet, _, overload = name.partition(".")
                operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
                library.impl(name, partial(_apply, rule, operator), _KEY)


def _apply(rule, operator, *args, **kwargs):
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, _KEY))):
        return rule(operator, args, kwargs)


def _narrow(operator, args, kwargs):
    return operator(*_cast(args, torch.get_autocast_dtype(DEVICE)), **kwargs)


def _widen(operator, args, kwargs):
    return operator(*_cast(args, torch.float32), **kwargs)


def _sum_in_fp32(operator, args, kwargs):
    has_dtype = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
    return operator(*args, **(kwargs if has_dtype or not _is_eligible(args[0]) else kwargs | {"dtype": torch.float32}))


def _promote(operator, args, kwargs):
    has_fp32 = any(_is_eligible(value) and value.dtype == torch.float32 for value in args)
    return (_widen if has_fp32 else _narrow)(operator, args, kwargs)


def _cast(value, dtype):
    if isinstance(value, (list, tuple)):
        return [_cast(item, dtype) for item in value]
    return value.to(dtype) if _is_eligible(value) else value


def _is_eligible(value):
    return is_on_device(value) and value.is_floating_point() and value.dtype != torch.float64
