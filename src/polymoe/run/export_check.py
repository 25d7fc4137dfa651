"""Checks written files against the trained model, of which only a small record is still in memory by then."""

import zlib
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from polymoe.errors import UserError
from polymoe.models.checkpoint_files import bytes_of
from polymoe.models.own_layers import own_layers
from polymoe.models.token_rows import trained_tokens
from polymoe.nn.moe import Routers

# Several short texts, since rounding may tip a token over to another expert, which changes the rest of its text.
_PROBE_SHAPE = 8, 6
_TOLERANCE = 2e-4  # of a token's largest logit


class Probe(NamedTuple):
    tokens: Tensor
    logits: Tensor

    @classmethod
    def of(cls, model: Any) -> "Probe":
        size, rows = model.config.get_text_config().vocab_size, trained_tokens(model)
        tokens = torch.randint(size, _PROBE_SHAPE, generator=torch.Generator().manual_seed(0))
        if rows:
            tokens[:, 1] = torch.tensor(rows * len(tokens))[: len(tokens)]
        return cls(tokens, _logits(model, tokens))

    def require_same(self, model: Any, folder: Path) -> None:
        difference = (_logits(model, self.tokens) - self.logits).abs().amax(dim=-1)
        if (error := (difference / self.logits.abs().amax(dim=-1).clamp(min=1e-12)).median()) > _TOLERANCE:
            raise failed_check(folder, f"its logits differ from the trained model's by {error:.2%}")


@torch.no_grad()
def _logits(model: Any, tokens: Tensor) -> Tensor:
    tasks = torch.zeros(len(tokens), dtype=torch.long)
    with Routers(model).record(tasks) if own_layers(model) else nullcontext():
        logits = model.eval()(input_ids=tokens, use_cache=False, return_dict=True).logits
    return logits.float().nan_to_num(0, 0, 0)


def checksums(model: Any) -> dict[str, int]:
    """A probe reaches only some experts, and these reach all."""
    return {name: zlib.crc32(bytes_of(tensor.float())) for name, tensor in model.state_dict().items()}


def require_same_weights(model: Any, expected: dict[str, int], folder: Path) -> None:
    found = checksums(model)
    if wrong := [name for name in expected | found if expected.get(name) != found.get(name)]:
        raise failed_check(folder, f"{wrong[0]} does not load as it was trained ({len(wrong)} such weights in all)")


def failed_check(folder: Path, fault: str) -> UserError:
    return UserError(
        f"{folder}: the export failed its check and was removed: {fault}. If the base or the run's files were "
        "changed after training, restore them."
    )
