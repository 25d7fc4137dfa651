"""Splits a microbatch's tokens over the tensor ranks, from the first layer to the end of the model's body.

The tokens are flattened first, so that any batch divides, down to the single token of a step of generation. A rank's
own tokens have the shape [1, M, H]. Norms, routers and the exchange with the experts get only those.
"""

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from functools import cache, partial, update_wrapper
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn

from polymoe.errors import UserError
from polymoe.kernels.devices import to_device
from polymoe.nn.slices import Slice
from polymoe.parallel.exchange.overlap import Overlap
from polymoe.parallel.tensor.collectives import Collectives
from polymoe.parallel.tensor.plan import TensorPlan
from polymoe.ranks.collectives import Ranks

_SCORES_OWN_TOKENS = "polymoe_scores_own_tokens"
_INPUTS = ("input_ids", "inputs_embeds", "attention_mask", "position_ids")


def promise_to_score_own_tokens(model: nn.Module) -> None:
    """A run's loop takes each rank's loss from its own tokens. In a user's loop, they all compute the same one."""
    setattr(model, _SCORES_OWN_TOKENS, True)


def scores_own_tokens(model: nn.Module) -> bool:
    return getattr(model, _SCORES_OWN_TOKENS, False)


class SplitSequence:
    def __init__(self, plan: TensorPlan, ranks: Ranks, overlap: Overlap) -> None:
        self.own, self._overlap = Slice(0, ranks.rank, ranks.size), overlap
        self.shape: torch.Size | None = None  # the microbatch's [B, S], while the running module has only own tokens
        self._collectives = Collectives(ranks, overlap, type(plan.body).__name__)
        self._is_in_body, self._gathers = False, True
        self._labels: Tensor | None = None  # of the call that is on its way to the body
        plan.model.register_forward_pre_hook(self._note_labels, with_kwargs=True)
        plan.body.forward = update_wrapper(partial(self._run_body, plan.body.forward), plan.body.forward)
        for layer in plan.layers:
            layer.__class__, vars(layer)["polymoe_sequence"] = _on_own_tokens(cast(Any, type(layer))), self

    def __reduce__(self) -> NoReturn:
        raise UserError("This model is split over ranks, so it cannot be copied or pickled. Use its state_dict.")

    @contextmanager
    def split_as(self, shape: torch.Size | None) -> Iterator[None]:
        before, self.shape = self.shape, shape
        try:
            yield
        finally:
            self.shape = before

    @contextmanager
    def without_gathering(self) -> Iterator[None]:
        """Inside, the body returns only this rank's tokens, and trusts that all tensor ranks have the same batch."""
        before, self._gathers = self._gathers, False
        try:
            yield
        finally:
            self._gathers = before

    def enter_layer(self, x: Tensor) -> Tensor:
        """Cuts the first layer's input."""
        if not self._is_in_body:
            raise UserError("A layer that is split over tensor ranks runs only inside its model.")
        if x.ndim != 3:
            raise UserError(f"Tensor ranks cannot split hidden states of the shape {list(x.shape)}. Set tensor to 1.")
        if self.shape is not None:
            return x
        self.shape = x.shape[:2]
        return self.own.of(x.flatten(0, 1))[None].clone()  # a view would keep all tokens in memory

    def _note_labels(self, _: nn.Module, __: object, kwargs: dict[str, Any]) -> None:
        self._labels = kwargs.get("labels")

    def _run_body(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        labels, self._labels = self._labels, None
        if self._gathers:
            self._require_same_call([*args, *map(kwargs.get, _INPUTS), labels])
        self._is_in_body = True
        try:
            output = forward(*args, **kwargs)
            return self._gathered(output) if self._gathers else output
        finally:
            self._is_in_body, self.shape = False, None

    def _require_same_call(self, inputs: list[Any]) -> None:
        """Different batches of one shape would be mixed without any error."""
        if not (tensors := [x for x in inputs if isinstance(x, Tensor)]):
            return
        modes = [torch.is_grad_enabled(), self._overlap.is_suspended, *tensors[0].shape[:2]]
        values_V = to_device(torch.tensor([*modes, 0], device="cpu"), tensors[0].device)
        values_V[-1] = torch.stack([_checksum(x) for x in tensors]).sum()
        by_rank = self._collectives.compare(values_V)
        if any(other[2:] != by_rank[0][2:] for other in by_rank):
            raise UserError(
                "The tensor ranks have different batches, but they compute one together. Choose each rank's data by "
                "parallel.mesh.data.rank, and seed any sampling by it."
            )
        if any(other != by_rank[0] for other in by_rank):
            raise UserError(
                "The tensor ranks differ in no_grad, or in being inside a monitor's `record`. Use it alike."
            )

    def _gathered(self, output: Any) -> Any:
        """Hidden states are [1, M, H], and routers' logits [M, E]."""
        if isinstance(output, MutableMapping):
            for key, value in list(output.items()):
                output[key] = self._gathered(value)
        if isinstance(output, tuple):
            return tuple(map(self._gathered, output))
        if not isinstance(output, Tensor) or self.shape is None:
            return output
        if output.ndim > 3:
            raise UserError("output_attentions: each tensor rank has only some of the heads. Leave it out.")
        rows_NO = torch.cat(self._collectives.gather(output.flatten(0, -2)))[: self.shape.numel()]
        return rows_NO.unflatten(0, self.shape) if output.ndim == 3 else rows_NO


def _checksum(x: Tensor) -> Tensor:
    """Of embeddings, and of a mask for each pair of tokens, it takes one value for each token."""
    values_N = (x[..., 0] if x.ndim > 2 else x).detach().flatten()
    values_N = values_N.float().contiguous().view(torch.int32) if x.is_floating_point() else values_N
    return (values_N * torch.arange(1, len(values_N) + 1, device=x.device)).sum()


@cache
def _on_own_tokens(kind: Any) -> type[nn.Module]:
    """The microbatch's shape goes along as an argument, so that a recomputation has it too. This takes a subclass,
    since transformers recomputes the class's `forward`, without hooks."""

    def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
        sequence = layer.polymoe_sequence
        x = sequence.enter_layer(args[0] if args else kwargs.pop("hidden_states"))
        return kind.__call__(layer, x, *args[1:], polymoe_shape=sequence.shape, **kwargs)

    def forward(layer: Any, *args: Any, polymoe_shape: torch.Size, **kwargs: Any) -> Any:
        with layer.polymoe_sequence.split_as(polymoe_shape):
            return kind.forward(layer, *args, **kwargs)

    return type(kind.__name__, (kind,), {"__call__": call, "forward": forward, "__module__": kind.__module__})
