"""Runs a model aside from its training: in evaluation mode, and on short texts that show how it behaves."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from polymoe.kernels.devices import keeping_random_state

# Layer types in which a token reaches another only through the attention mask.
_MASKED_LAYERS = {"full_attention", "sliding_attention", "attention", "moe", "mlp"}
_PROBE_LENGTH = 6


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Afterwards each module has its earlier mode again, where `model.train()` would give all the same."""
    modes = {part: part.training for part in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for part, training in modes.items():
            part.training = training


def draws_in_training(model: nn.Module, device: torch.device, run: Callable[[], object]) -> bool:
    """Tells whether `run` draws random numbers while the model trains. Generators and modes stay as they are."""
    devices = [] if device.type == "cpu" else [device]

    def states() -> list[Tensor]:
        return [torch.get_rng_state(), *(torch.get_device_module(each).get_rng_state(each) for each in devices)]

    with keeping_random_state(device), evaluation_mode(model):
        before = states()
        model.train()
        run()
        return not all(map(torch.equal, before, states()))


def probe_document(model: Any, seed: int) -> tuple[Tensor, Tensor]:
    """Returns the tokens and the positions of a short random text."""
    size = model.config.get_text_config().vocab_size
    tokens = torch.randint(size, (1, _PROBE_LENGTH), generator=torch.Generator().manual_seed(seed))
    return tokens.to(model.device), torch.arange(_PROBE_LENGTH, device=model.device)[None]


def has_only_masked_layers(body: Any) -> bool:
    """Recurrent and convolutional layers carry state across documents, and sparse ones pick keys across them."""
    layer_types = getattr(body.config.get_text_config(), "layer_types", None) or ()
    return set(layer_types) <= _MASKED_LAYERS and not any(isinstance(part, nn.Conv1d) for part in body.modules())


def isolates_documents(body: Any) -> bool:
    """Tells whether the body of a transformers model, known by duck typing, keeps packed documents apart.

    Some families never look at the positions when they build their mask. So besides the structure, this tests that no
    gradient flows back from a second document to the first.
    """
    if not has_only_masked_layers(body):
        return False
    embedded: list[Tensor] = []

    def track(_module: object, _inputs: object, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    documents = (probe_document(body, seed) for seed in (0, 1))
    tokens, positions = (torch.cat(pair, dim=1) for pair in zip(*documents, strict=True))
    with evaluation_mode(body), torch.enable_grad(), body.get_input_embeddings().register_forward_hook(track):
        second = body(input_ids=tokens, position_ids=positions, use_cache=False)[0][:, _PROBE_LENGTH:]
        (gradient,) = torch.autograd.grad(second[..., 0].sum(), embedded[0])
    return not gradient[:, :_PROBE_LENGTH].any()
