"""Tiny checkpoints in the shipped formats, each with a wide twin whose values come from the format's own library."""

import shutil

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from tests.helpers.bases import edit_json, stored_in

# With blocks of 32, both sides of every matrix end in a partial one.
SIZES = {
    "gpt_oss": {"hidden_size": 64, "intermediate_size": 32},
    "qwen3_moe": {"hidden_size": 80, "moe_intermediate_size": 40, "head_dim": 8},
    "deepseek_v3": {"hidden_size": 80, "moe_intermediate_size": 40},
}
# compressed-tensors takes only whole groups.
_WHOLE = {"hidden_size": 64, "moe_intermediate_size": 32}
CASES = {
    "gpt_oss-mxfp4": ("gpt_oss", "mxfp4", SIZES["gpt_oss"]),
    "qwen3_moe-fp8": ("qwen3_moe", "fp8", SIZES["qwen3_moe"]),
    "deepseek_v3-fp8": ("deepseek_v3", "fp8", SIZES["deepseek_v3"]),
    "qwen3_moe-int4_zeros": ("qwen3_moe", "int4_zeros", SIZES["qwen3_moe"] | _WHOLE),
    "deepseek_v3-int4": ("deepseek_v3", "int4", _WHOLE),
}


def ship(folder, twin, format, keep_wide=lambda name: False, **options):
    """Quantises the wide checkpoint in `folder` in place, and writes what it then stands for to `twin`."""
    torch.manual_seed(0)
    pack, stored, wide = _PACKERS[format], {}, stored_in(folder)
    for name, weight in wide.items():
        parts, settings = (None, None) if keep_wide(name) else pack(name, weight, **options)
        if parts is None:
            stored[name] = weight
        else:
            wide[name], config = parts.pop(None), settings
            stored |= parts
    wide, stored = ({name: t.contiguous().clone() for name, t in tensors.items()} for tensors in (wide, stored))
    shutil.copytree(folder, twin)
    save_file(wide, twin / "model.safetensors", {"format": "pt"})
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", quantization_config=config)


def _is_linear(name, weight):
    return weight.ndim == 2 and "proj" in name and name.endswith("weight")


def _mxfp4(name, weight):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    if weight.ndim != 3:
        return None, None
    experts, size_in, size_out = weight.shape
    blocks = torch.randint(256, (experts, size_out, size_in // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 125, blocks.shape[:-1], dtype=torch.uint8)
    wide = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {None: wide, f"{name}_blocks": blocks, f"{name}_scales": scales}, {"quant_method": "mxfp4"}


def _fp8(name, weight, block=(32, 32), scale_dtype=torch.float32):
    from transformers.integrations import finegrained_fp8

    if not _is_linear(name, weight):
        return None, None
    scales = torch.rand(-(-weight.shape[0] // block[0]), -(-weight.shape[1] // block[1])).add(0.5).div(256)
    codes, scales = (weight * 256).to(torch.float8_e4m3fn), scales.to(scale_dtype)
    if hasattr(finegrained_fp8, "_dequantize_fp8_weight"):
        wide = finegrained_fp8._dequantize_fp8_weight(codes, scales, list(block), torch.float32)
    else:  # transformers 5.17 cannot widen partial blocks
        wide = codes.float() * torch.kron(scales.float(), torch.ones(block))[: len(codes), : codes.shape[1]]
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}
    return {None: wide, name: codes, f"{name}_scale_inv": scales}, settings


def _int4(name, weight, symmetric=True, group=32, scale_dtype=torch.bfloat16):
    from compressed_tensors.compressors.pack_quantized import PackedQuantizationCompressor as Compressor
    from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme

    if not _is_linear(name, weight) or weight.shape[1] % (group or 1):
        return None, None
    grouping = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    scheme = QuantizationScheme(targets=["Linear"], weights={"num_bits": 4, "symmetric": symmetric, **grouping})
    scales = (F.max_pool1d(weight.float().abs(), group or weight.shape[1]) / 7).to(scale_dtype)
    state = {"weight": weight.float(), "weight_scale": scales.float()}
    state |= {} if symmetric else {"weight_zero_point": torch.randint(-8, 8, scales.shape, dtype=torch.int8)}
    parts = Compressor.compress(state, scheme)
    wide = Compressor.decompress(parts, scheme)["weight"]
    parts = {name.removesuffix("weight") + key: part for key, part in (parts | {"weight_scale": scales}).items()}
    config = QuantizationConfig(config_groups={"group_0": scheme}, format="pack-quantized")
    return parts | {None: wide}, config.model_dump(mode="json")


_PACKERS = {
    "mxfp4": _mxfp4,
    "fp8": _fp8,
    "int4": _int4,
    "int4_zeros": lambda *args, **options: _int4(*args, symmetric=False, **options),
}
