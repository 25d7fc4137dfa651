"""Compares the files of an export with the trained model, which is freed before they load."""

import zlib
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from polymoe.errors import UserError
from polymoe.kernels.quantize import Quantization
from polymoe.models.formats.weight_files import bytes_of
from polymoe.models.internals import build_options
from polymoe.models.lora import trained_tokens
from polymoe.models.pretrained import load_streamed
from polymoe.models.streaming import materialize
from polymoe.models.upcycling import polymoe_layers
from polymoe.nn.moe import Routers

# Several short texts, since rounding may tip a token over to another expert, which changes the rest of its text.
_TOKENS_SHAPE = 8, 6
_TOLERANCE = 2e-4  # of a token's largest logit


class ExportMismatch(Exception):
    """The message says how the files differ from the trained model."""


class UncheckedExport(NamedTuple):
    check: Callable[[], None]  # it holds no reference to the trained model
    notes: list[str]
    obstacle: str | None = None  # what kept the model from a stock class


class ExpectedLogits:
    """They are a model's logits on a few random tokens."""

    def __init__(self, model: Any) -> None:
        size, rows = model.config.get_text_config().vocab_size, trained_tokens(model)
        self._tokens = torch.randint(size, _TOKENS_SHAPE, generator=torch.Generator().manual_seed(0))
        if rows:
            self._tokens[:, 1] = torch.tensor(rows * len(self._tokens))[: len(self._tokens)]
        self._logits = self._compute(model)

    def check(self, model: Any) -> None:
        difference = (self._compute(model) - self._logits).abs().amax(dim=-1)
        if (error := (difference / self._logits.abs().amax(dim=-1).clamp(min=1e-12)).median()) > _TOLERANCE:
            raise ExportMismatch(f"its logits differ from the trained model's by {error:.2%}")

    @torch.no_grad()
    def _compute(self, model: Any) -> Tensor:
        tasks = torch.zeros(len(self._tokens), dtype=torch.long)
        with Routers(model).record(tasks) if polymoe_layers(model) else nullcontext():
            logits = model.eval()(input_ids=self._tokens, use_cache=False, return_dict=True).logits
        return logits.float().nan_to_num(0, 0, 0)


def checksums(model: Any) -> dict[str, int]:
    """A few tokens reach only some experts, and these reach all."""
    state = model.state_dict(keep_vars=True)
    return {name: zlib.crc32(bytes_of(materialize(tensor).float())) for name, tensor in state.items()}


def require_checksums(model: Any, expected: dict[str, int]) -> None:
    found = checksums(model)
    if wrong := [name for name in expected | found if expected.get(name) != found.get(name)]:
        raise ExportMismatch(f"{wrong[0]} does not load as it was trained ({len(wrong)} such weights in all)")


def load_stock(
    source: str, model_class: Any = None, streamed: bool = False, quantization: Quantization | None = None
) -> Any:
    """By default it loads a causal language model. A `streamed` one widens a layer's experts while that layer runs."""
    try:
        architecture = AutoConfig.from_pretrained(source, trust_remote_code=False)
        options = build_options(architecture) | {"experts_implementation": "eager", "dtype": torch.float32}
        if streamed:
            return load_streamed(source, architecture, options, quantization, model_class)
        return (model_class or AutoModelForCausalLM).from_pretrained(source, use_kernels=False, **options)
    except (UserError, ValueError, RuntimeError, KeyError, TypeError) as error:
        raise ExportMismatch(f"transformers cannot load it ({str(error)[:300]})") from error
