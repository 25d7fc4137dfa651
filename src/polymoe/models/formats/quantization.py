"""The quantised checkpoints that polymoe reads: what their config says, and which stored tensors make up a weight."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from polymoe.errors import UserError
from polymoe.kernels.packed import Format, PackedWeight
from polymoe.kernels.quantize import empty_packed
from polymoe.models.formats.weight_files import StoredTensors

SETTING = "quantization_config"
_MXFP4_GROUP, _NIBBLES_IN_A_WORD = 32, 8
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
# What a weight's name ends in, for each of its stored parts.
_ENDINGS: dict[Format, dict[str, str]] = {
    "mxfp4": {"codes": "_blocks", "scales": "_scales"},
    "fp8": {"codes": "", "scales": "_scale_inv"},
    "int4": {"codes": "_packed", "scales": "_scale", "zeros": "_zero_point", "shape": "_shape", "order": "_g_idx"},
}


class _Block(NamedTuple):
    """The values that share a scale."""

    rows: int
    columns: int | None  # None for a whole row
    has_zeros: bool = False


@dataclass(frozen=True)
class Scheme:
    format: Format
    blocks: tuple[_Block, ...]  # compressed-tensors may give some layers other groups than the rest

    def empty(self, like: Tensor) -> PackedWeight:
        """Returns the shapes of a weight [experts, out, in], as far as a config tells them."""
        scale_dtype = {"mxfp4": torch.uint8, "fp8": torch.float32, "int4": torch.bfloat16}[self.format]
        _, columns, has_zeros = self.blocks[0]
        return empty_packed(like, self.format, columns or like.shape[-1], scale_dtype, has_zeros)


def scheme_of(architecture: Any) -> Scheme | None:
    sections = (architecture, architecture.get_text_config())
    return read_scheme(next(filter(None, (getattr(section, SETTING, None) for section in sections)), None), "model")


def read_scheme(settings: Mapping[str, Any] | None, place: str) -> Scheme | None:
    """Refuses any other scheme by what config.json says of it, before weights are fetched."""
    if not settings:
        return None
    method = str(settings.get("quant_method", "bitsandbytes" if "load_in_4bit" in settings else SETTING)).lower()

    def require(section: Mapping[str, Any], key: str, *allowed: object) -> None:
        if section.get(key) not in allowed:
            raise _refusal(place, f"{method} with {key} {section.get(key)!r}")

    if method == "mxfp4":
        return Scheme("mxfp4", (_Block(1, _MXFP4_GROUP),))
    if method == "fp8":
        require(settings, "fmt", None, "e4m3", "float8_e4m3fn")
        require(settings, "expert_dtype", None, "fp8")
        require(settings, "activation_scheme", None, "dynamic")
        size = settings.get("weight_block_size")
        if not (isinstance(size, list | tuple) and len(size) == 2 and all(map(_is_size, size))):
            raise _refusal(place, f"fp8 with weight_block_size {size!r}")
        return Scheme("fp8", (_Block(*size),))
    if method != "compressed-tensors":
        raise _refusal(place, method)
    require(settings, "format", "pack-quantized")
    require(settings.get("sparsity_config") or {}, "format", None, "dense")
    if settings.get("transform_config"):  # the weights are then stored rotated
        raise _refusal(place, f"{method} with a transform_config")
    blocks = []
    for group in settings["config_groups"].values():
        if group.get("input_activations"):
            raise _refusal(place, f"{method} with input_activations")
        require(weights := group["weights"], "num_bits", 4)
        require(weights, "type", None, "int")
        require(weights, "strategy", None, "group", "channel")
        require(weights, "actorder", None, False, "weight", "static")
        is_by_row = weights.get("strategy") == "channel" or weights.get("group_size") == -1
        columns = None if is_by_row else weights.get("group_size")
        if not (is_by_row or _is_size(columns)):
            raise _refusal(place, f"{method} with group_size {columns!r}")
        blocks.append(_Block(1, columns, not weights.get("symmetric", True)))
    if not blocks:
        raise _refusal(place, f"{method} without config_groups")
    return Scheme("int4", tuple(blocks))


def _is_size(value: object) -> bool:
    return isinstance(value, int) and value > 0


def _refusal(place: str, scheme: str) -> UserError:
    return UserError(
        f"{place}: is quantised as {scheme}, which polymoe cannot read. It reads the quant_method mxfp4, fp8 in "
        "blocks, and compressed-tensors with int4. Use one of those, or the model's bf16 weights, which "
        "model.quantize can pack."
    )


def without_scheme(config: dict[str, Any]) -> None:
    """Edits the JSON of a config, or the attributes of its parts."""
    text = config.get("text_config") or {}
    for section in (config, text if isinstance(text, dict) else vars(text)):
        section.pop(SETTING, None)


def is_fp8_scale(name: str) -> bool:
    return name.endswith(_ENDINGS["fp8"]["scales"])


class _PackedEntry(NamedTuple):
    parts: dict[str, str]  # the stored names, by the keys of `_ENDINGS`
    shape: tuple[int, ...]  # [..., out, in]
    block: _Block


class WideView:
    """Shows a checkpoint under the names that it would have if it were wide. Making one checks all that is packed."""

    def __init__(self, stored: StoredTensors, scheme: Scheme | None) -> None:
        self._stored, self._scheme = stored, scheme
        # gpt-oss packs its experts as [out, in], and keeps wide ones as [in, out].
        self.is_transposed = scheme is not None and scheme.format == "mxfp4"
        self.packed = {} if scheme is None else _Checks(stored, scheme).entries()
        parts = {name for entry in self.packed.values() for name in entry.parts.values()}
        self.shapes = {name: like for name, like in stored.shapes.items() if name not in parts}
        for name, like in self.shapes.items():
            if like.dtype in _FP8:
                raise _damaged(stored, name, f"is in {like.dtype}, but config.json names no block FP8")
        for name, entry in self.packed.items():
            self.shapes[name] = self._oriented(torch.empty(entry.shape, dtype=torch.bfloat16, device="meta"))

    def read(self, names: Iterable[str], mapped: bool = False) -> Iterator[tuple[str, Tensor | PackedWeight]]:
        """Yields each weight as soon as all its parts are read."""
        wanted = {name: self.packed[name].parts if name in self.packed else {"wide": name} for name in names}
        owners = {key: (name, part) for name, parts in wanted.items() for part, key in parts.items()}
        pending: dict[str, dict[str, Tensor]] = {}
        for key, tensor in self._stored.read(owners, mapped):
            name, part = owners[key]
            pending.setdefault(name, {})[part] = tensor
            if len(pending[name]) == len(wanted[name]):
                yield name, self._weight(name, pending.pop(name))

    def are_packed_alike(self, names: Iterable[str]) -> bool:
        entries = [self.packed.get(name) for name in names]
        kinds = {(e.block, self._stored.shapes[e.parts["scales"]].dtype, "zeros" in e.parts) for e in entries if e}
        return all(entries) and len(kinds) == 1

    def widened(self, weight: Tensor | PackedWeight, dtype: torch.dtype) -> Tensor:
        """Returns what `read` gave, as a wide checkpoint would hold it."""
        return self._oriented(weight.widen(dtype)) if isinstance(weight, PackedWeight) else weight

    def _oriented(self, matrices: Tensor) -> Tensor:
        return matrices.mT if self.is_transposed else matrices

    def _weight(self, name: str, parts: Mapping[str, Tensor]) -> Tensor | PackedWeight:
        if self._scheme is None or "wide" in parts:
            return parts["wide"]
        format, (_, (*_, size_out, size_in), block) = self._scheme.format, self.packed[name]
        codes, scales, zeros = parts["codes"], parts["scales"], parts.get("zeros")
        if scales.dtype == torch.float8_e8m0fnu:
            scales = scales.view(torch.uint8)
        if block.rows > 1:  # with a scale for each row, matrices can be joined whatever their edges are
            scales = scales.repeat_interleave(block.rows, dim=-2)[..., :size_out, :].contiguous()
        if zeros is not None:  # a word holds those of eight rows
            shifts = torch.arange(0, 32, 4, dtype=torch.int32)[:, None]
            zeros = (zeros[..., None, :] >> shifts & 15).flatten(-3, -2)[..., :size_out, :].byte()
        codes = codes.flatten(-2) if format == "mxfp4" else codes.view(torch.uint8)
        return PackedWeight(format, codes, scales, zeros, size_in, block.columns or size_in)


class _Checks:
    """Finds the packed weights, and requires each part to have the shape and dtype that the scheme gives it."""

    def __init__(self, stored: StoredTensors, scheme: Scheme) -> None:
        self._stored, self._scheme, self._endings = stored, scheme, _ENDINGS[scheme.format]
        is_shape = [name for name in stored.shapes if scheme.format == "int4" and name.endswith("weight_shape")]
        self._sizes = {name: tensor.flatten().tolist() for name, tensor in stored.read(is_shape)}

    def entries(self) -> dict[str, _PackedEntry]:
        weights = dict.fromkeys(filter(None, (self._weight_of(*item) for item in self._stored.shapes.items())))
        return {weight: self._entry(weight) for weight in weights}

    def _weight_of(self, name: str, like: Tensor) -> str | None:
        """Either part shows a packed weight, so the other is missed by name."""
        if self._scheme.format == "fp8" and like.dtype in _FP8:
            return name
        for ending in filter(None, (self._endings["codes"], self._endings["scales"])):
            # Other tensors, such as a router's scale, have such endings too.
            if (weight := name.removesuffix(ending)) != name and weight.endswith(("weight", "proj")):
                return weight
        return None

    def _entry(self, weight: str) -> _PackedEntry:
        names, format = {part: weight + ending for part, ending in self._endings.items()}, self._scheme.format
        if format == "fp8" and (short := weight.removesuffix("weight") + "scale") in self._stored.shapes:
            names["scales"] = short  # as DeepSeek-V4 has it
        parts = {part: name for part, name in names.items() if name in self._stored.shapes}
        if "order" in parts:
            raise _refusal(f"model.path: {self._stored.source}", f"int4 with reordered columns, in {parts['order']}")
        code_dtype = {"mxfp4": torch.uint8, "fp8": torch.float8_e4m3fn, "int4": torch.int32}[format]
        codes = self._part(names["codes"], code_dtype)
        scale_dtypes = {"mxfp4": (torch.uint8,), "fp8": (*_FLOATS, torch.float8_e8m0fnu), "int4": _FLOATS}[format]
        scales = self._part(names["scales"], *scale_dtypes)

        *stack, size_out, size_in = shape = self._shape(codes, names)

        def scale_shape(block: _Block) -> list[int]:
            return [*stack, math.ceil(size_out / block.rows), math.ceil(size_in / (block.columns or size_in))]

        fitting = [block for block in self._scheme.blocks if scale_shape(block) == list(scales.shape)]
        if not fitting:
            raise self._misshapen(names["scales"], scale_shape(self._scheme.blocks[0]))
        block = next((block for block in fitting if block.has_zeros == ("zeros" in parts)), fitting[0])
        if block.has_zeros or "zeros" in parts:
            wanted = [*stack, math.ceil(size_out / _NIBBLES_IN_A_WORD), scales.shape[-1]]
            if list(self._part(names["zeros"], torch.int32).shape) != wanted:
                raise self._misshapen(names["zeros"], wanted)
        return _PackedEntry(parts, tuple(shape), block)

    def _shape(self, codes: Tensor, names: Mapping[str, str]) -> list[int]:
        format, stored = self._scheme.format, list(codes.shape)
        if len(stored) - (format == "mxfp4") not in (2, 3) or not codes.numel():
            raise _damaged(self._stored, names["codes"], f"has the shape {stored}, which is that of no matrix")
        if format == "fp8":
            return stored
        if format == "mxfp4":
            shape, wanted = [*stored[:-2], stored[-2] * _MXFP4_GROUP], [*stored[:-1], _MXFP4_GROUP // 2]
        else:
            shape = self._sizes.get(names["shape"]) or [*stored[:-1], stored[-1] * _NIBBLES_IN_A_WORD]
            wanted = [*shape[:-1], math.ceil(shape[-1] / _NIBBLES_IN_A_WORD)]
        if stored != wanted:
            raise self._misshapen(names["codes"], wanted)
        return shape

    def _part(self, name: str, *dtypes: torch.dtype) -> Tensor:
        if (like := self._stored.shapes.get(name)) is None:
            raise _damaged(self._stored, name, "is missing")
        if like.dtype not in dtypes:
            raise _damaged(self._stored, name, f"is in {like.dtype}, where {self._scheme.format} has {dtypes[0]}")
        return like

    def _misshapen(self, name: str, wanted: list[int]) -> UserError:
        found = list(self._stored.shapes[name].shape)
        return _damaged(self._stored, name, f"has the shape {found}, but must have {wanted}")


def _damaged(stored: StoredTensors, name: str, fault: str) -> UserError:
    return UserError(f"model.path: in {stored.source}, {name} {fault}. Download the checkpoint again, with its config.")
