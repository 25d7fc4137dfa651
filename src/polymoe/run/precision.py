"""Decides a job's precision, and the dtype in which it holds the model's base."""

from typing import NamedTuple

import torch

from polymoe.kernels import cpu
from polymoe.kernels.devices import has_fast_bf16
from polymoe.models.formats.quantization import scheme_of
from polymoe.ranks.collectives import Ranks
from polymoe.run.model_spec import ModelSpec

# Products grow with the square of the width, and casts only with the width. Narrow models have little to gain.
_MIN_CPU_WIDTH = 512


class Precision(NamedTuple):
    bf16: bool  # whether products run in it
    base: torch.dtype
    narrows: bool = False  # whether an fp32 base holds those matrices in bf16 that lose nothing by it

    def __str__(self) -> str:
        return "bf16" if self.bf16 else "fp32"


FP32 = Precision(False, torch.float32)


def choose_precision(
    asked: str, device: torch.device, spec: ModelSpec, world: Ranks, *, gradients: bool, trained_in: str | None = None
) -> Precision:
    """All ranks call this together, and `auto` is bf16 only if it would be so for each.

    Args:
        asked: the config's `train.precision`.
        gradients: whether the job needs any.
        trained_in: the precision of the run whose checkpoint the job reads.
    """
    is_frozen, is_exact = spec.settings.lora is not None or spec.is_packed, _is_stored_in_bf16(spec)
    bf16 = asked == "bf16"
    if asked == "auto":
        bf16 = has_fast_bf16(device)
        if device.type == "cpu" and trained_in in ("fp32", "bf16"):  # so that the run's scores repeat
            bf16 = trained_in == "bf16" and (bf16 or cpu.is_compiled(torch.bfloat16))
        elif device.type == "cpu":
            # A frozen base would have to be rounded, or else cast anew in every pass.
            is_suited = is_exact or (gradients and not is_frozen)
            is_wide = spec.architecture.get_text_config().hidden_size >= _MIN_CPU_WIDTH
            bf16 = bf16 and is_suited and is_wide
        bf16 = all(world.gather(bf16, "the other ranks' precision"))
    # Weights that train stay in fp32, since small updates vanish in bf16.
    is_narrow = bf16 and (is_frozen or (is_exact and not gradients))
    # Decoding waits for memory, so it gains from smaller weights even where bf16 products would be no faster.
    narrows = not bf16 and not gradients and device.type == "cpu" and cpu.is_compiled(torch.float32)
    return Precision(bf16, torch.bfloat16 if is_narrow else torch.float32, narrows and is_exact)


def _is_stored_in_bf16(spec: ModelSpec) -> bool:
    """Random weights are drawn in fp32, and upcycling makes new ones. The config of gpt-oss names no dtype."""
    is_loaded = not spec.settings.from_scratch and spec.settings.upcycle is None
    unnamed = torch.bfloat16 if scheme_of(spec.architecture) else None
    return is_loaded and (spec.architecture.dtype or unnamed) == torch.bfloat16
