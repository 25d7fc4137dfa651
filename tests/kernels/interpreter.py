"""Without a GPU, the tests run Triton's kernels under its interpreter."""

import os
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import torch


def interpret_without_a_gpu():
    """Triton reads its switch when it is first imported, which importing transformers does."""
    if torch.cuda.is_available() or find_spec("triton") is None:
        return
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter

    # It swaps the whole language for its own at every call, which is most of its time. Once is enough here.
    for uses_the_language in (tl.sum.fn, SimpleNamespace(__globals__={"tl": tl})):
        interpreter._patch_lang(uses_the_language)
    interpreter._patch_lang = lambda _: interpreter._LangPatchScope()
    # Its overflow checks are computed and then ignored. Offsets still wrap around as on a GPU.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    # Its own way to read a loop's bound is deprecated in NumPy, and gone from 2.4.
    tl.tensor.__index__ = lambda scalar: int(scalar.handle.data.item())
