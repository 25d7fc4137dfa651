"""Chooses and loads the compiled kernel, and mirrors its interface, `csrc/interface.h`."""

import ctypes
from collections.abc import Sequence
from ctypes import Structure, c_double, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from polymoe.kernels.cpu.build import INSTRUCTION_SETS, library_path
from polymoe.kernels.packed import PackedWeight

TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_SCALE_TYPES = TYPES | {torch.uint8: 3}
_FORMATS = {"mxfp4": 0, "int4": 1, "fp8": 2}
_RUN = 32
FUNCTIONS = {"identity": 0, "silu": 1, "gelu": 2, "gelu_tanh": 3, "relu": 4, "relu2": 5, "clamped_swiglu": 6}
_OPENMP = ("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads")


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Stack(Structure):
    _fields_ = (("data", c_void_p), *_fields(c_int64, "row_bytes matrix_bytes"))


class _Packing(Structure):
    _fields_ = (*_fields(c_int64, "format scale_type group"), *_fields(_Stack, "codes scales zeros"))


class Matrix(Structure):
    _fields_ = (
        ("data", c_void_p),
        *_fields(c_int64, "type rows columns row_bytes matrix_bytes is_transposed"),
        ("index", c_void_p),
        ("packing", ctypes.POINTER(_Packing)),
    )


class _OpenMP(Structure):
    _fields_ = (*_fields(c_void_p, "parallel barrier rank size"), ("threads", c_int64))


class Product(Structure):
    _fields_ = _fields(Matrix, "left right start out")


class Side(Structure):
    _fields_ = (*_fields(Matrix * 4, "weights gradients"), *_fields(Matrix, "low grad_low"), ("lora_scale", c_double))


class Layer(Structure):
    _fields_ = (
        *_fields(c_int64, "experts tokens choices"),
        *_fields(c_void_p, "ends choice routing grad_routing"),
        *_fields(c_int64, "function is_gated"),
        *_fields(c_double, "alpha limit"),
        *_fields(Side, "up down"),
        *_fields(Matrix, "x grad_y pre grad_pre act rows total"),
    )


class Attention(Structure):
    _fields_ = (
        *_fields(c_int64, "heads groups"),
        ("scale", c_double),
        *_fields(c_void_p, "sees rows"),
        *_fields(Matrix, "query key value out grad_out grad_query grad_key grad_value"),
    )


def are_plain(*tensors: Tensor | None) -> bool:
    """Tells whether the kernel can go by these tensors' addresses. A subclass may keep its values elsewhere."""
    return all(t is None or (type(t) in (Tensor, nn.Parameter) and t.is_cpu) for t in tensors)


def readable(matrices: Tensor) -> Tensor:
    """The kernel needs the values of either a row or a column side by side. Usual layouts pass without a copy."""
    return matrices if 1 in matrices.stride()[-2:] or 1 in matrices.shape[-2:] else matrices.contiguous()


def matrix(tensor: Tensor | None) -> Matrix:
    """Describes a `readable` matrix, or a stack of them. The caller keeps the tensor alive."""
    if tensor is None or not tensor.numel():
        return Matrix()
    (*stack, rows, columns), (*_, row_step, column_step), size = tensor.shape, tensor.stride(), tensor.itemsize
    if is_transposed := column_step != 1 and columns != 1:
        rows, columns, row_step = columns, rows, column_step
    matrix_bytes = tensor.stride(0) * size if stack else 0
    return Matrix(_address(tensor), TYPES[tensor.dtype], rows, columns, row_step * size, matrix_bytes, is_transposed)


def can_widen(weight: PackedWeight) -> bool:
    """The kernel widens runs of codes that share a scale."""
    has_runs = weight.group % _RUN == 0 or weight.group >= weight.size_in
    return has_runs and weight.codes.ndim in (2, 3) and weight.shape.numel() > 0 and are_plain(*weight.tensors)


def readable_codes(weight: PackedWeight) -> PackedWeight:
    """The kernel needs a row's codes side by side, and its scales too. Usual layouts pass without a copy."""
    codes, scales, zeros = weight.tensors
    zeros = None if zeros is None else _by_rows(zeros)
    return PackedWeight(weight.format, _by_rows(codes), _by_rows(scales), zeros, weight.size_in, weight.group)


def _by_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def packed_matrix(weight: PackedWeight, dtype: torch.dtype) -> Matrix:
    """Describes `readable_codes` whose values are rounded to `dtype`. The caller keeps the weight alive."""
    (rows, columns), group = weight.shape[-2:], min(weight.group, weight.size_in)
    stacks = (_stack(tensor) for tensor in weight.tensors if tensor is not None)
    packing = _Packing(_FORMATS[weight.format], _SCALE_TYPES[weight.scales.dtype], group + -group % _RUN, *stacks)
    sizes = rows, columns, columns * dtype.itemsize, rows * columns * dtype.itemsize
    return Matrix(ctypes.addressof(packing), TYPES[dtype], *sizes, packing=ctypes.pointer(packing))


def _stack(tensor: Tensor) -> _Stack:
    return _Stack(_address(tensor), tensor.stride(-2) * tensor.itemsize, tensor.stride(0) * tensor.itemsize)


def _address(tensor: Tensor) -> int:
    if (address := tensor.data_ptr()) == tensor.storage_offset() * tensor.itemsize:
        raise RuntimeError(f"A tensor of shape {list(tensor.shape)} has no memory. It may have been freed by sharding.")
    return address


class Library:
    """Each call is one parallel region on PyTorch's threads, and releases the interpreter lock."""

    def __init__(self, name: str, path: Path) -> None:
        self.title, self._functions = INSTRUCTION_SETS[name].title, ctypes.CDLL(str(path))

    def forward(self, layer: Layer) -> None:
        self._call("polymoe_forward", ctypes.byref(layer))

    def backward(self, layer: Layer) -> None:
        self._call("polymoe_backward", ctypes.byref(layer))

    def multiply(self, products: Sequence[Product]) -> None:
        """The products may run at once, so no two may have the same `out`."""
        self._call("polymoe_multiply", (Product * len(products))(*products), c_int64(len(products)))

    def widen(self, weight: PackedWeight, out: Tensor) -> None:
        """`out` is contiguous."""
        weight = readable_codes(weight)
        matrices = packed_matrix(weight, out.dtype), matrix(out)
        self._call("polymoe_widen", *map(ctypes.byref, matrices), c_int64(out.shape[:-2].numel()))

    def attend(self, attention: Attention) -> None:
        self._call("polymoe_attend", ctypes.byref(attention))

    def _call(self, name: str, *arguments: object) -> None:
        if getattr(self._functions, name)(ctypes.byref(_OpenMP(*_openmp(), torch.get_num_threads())), *arguments):
            raise MemoryError("The CPU kernel found no memory for its scratch space.")


@cache
def library_for(dtype: torch.dtype) -> Library | None:
    """Returns the kernel that computes in this dtype, unless PyTorch's products are to."""
    has, is_bf16 = torch.cpu.get_capabilities().get, dtype == torch.bfloat16
    if dtype not in TYPES or (is_bf16 and has("amx_bf16")) or not all(_openmp()):
        return None
    for name, candidate in INSTRUCTION_SETS.items():
        if all(map(has, candidate.needs)) and is_bf16 >= candidate.in_bf16 and library_path(name).exists():
            return Library(name, library_path(name))
    return None


@cache
def _openmp() -> list[int | None]:
    # Looking through PyTorch's own library finds the OpenMP runtime that it is linked to, whatever else is loaded.
    library = ctypes.CDLL(torch._C.__file__)
    return [ctypes.cast(getattr(library, name, 0), c_void_p).value for name in _OPENMP]
