"""Runs the forward pass of an experts module whose experts are split over ranks.

Each chunk of tokens is dispatched, computed where its experts live, and combined where it came from. Its routing and
its row groups travel with it, so that a sink sees every token of its own experts.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from polymoe.errors import UserError
from polymoe.kernels import RowContext, memory
from polymoe.kernels.postponed import PostponedGradients
from polymoe.nn.block import kernel_weights, stacked_weights
from polymoe.nn.context import AttachedContexts, context_of, is_recomputing
from polymoe.nn.local_experts import LocalExperts
from polymoe.nn.stacked_experts import experts_forward
from polymoe.parallel.exchange.all_to_all import (
    AllToAll,
    CallInfo,
    Lockstep,
    Route,
    TokenCounts,
    Transfer,
    for_sending,
    in_backward,
)
from polymoe.parallel.exchange.overlap import Overlap
from polymoe.ranks.collectives import InFlight, Ranks


class Savings(NamedTuple):
    """These make a training pass send less, and change its result."""

    is_dropped: Callable[[], bool]  # whether exchange dropout keeps this step's tokens on their ranks
    fp8_dispatch: bool


class Exchange:
    """Takes the place of the module's `forward`. Hooks on the module still see this rank's tokens and global ids."""

    def __init__(
        self,
        experts: nn.Module,
        local: LocalExperts,
        name: str,
        layer: int,
        ranks: Ranks,
        overlap: Overlap,
        savings: Savings,
    ) -> None:
        self._experts, self._local, self._name, self._layer = experts, local, name, layer
        self._ranks, self._overlap, self._savings = ranks, overlap, savings
        self._is_list = isinstance(experts, nn.ModuleList)
        # The modules of a list may differ between ranks, which must agree on the chunks.
        self._expert_size = (
            0 if self._is_list else sum(side.matrix.shape[1:].numel() for side in stacked_weights(experts))
        )
        self._run_here = partial(experts_forward, experts) if hasattr(experts, "config") else experts.forward
        self._scheduled: Callable[[], object] | None = None
        self.lockstep: Lockstep | None = None
        self._signature = inspect.signature(experts.forward)

    def __call__(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        run = torch.compiler.disable(self._forward) if torch.compiler.is_compiling() else self._forward
        return run(*self._signature.bind(*args, **kwargs).args if kwargs else args)

    def schedule(self, work: Callable[[], object] | None) -> None:
        """The next call does this work, such as the shared expert, while its combine is in flight. None cancels it."""
        self._scheduled = work

    @property
    def has_scheduled(self) -> bool:
        return self._scheduled is not None

    def __reduce__(self) -> NoReturn:
        raise UserError(f"{self._name} is split over ranks, so it cannot be copied or pickled. Use its state_dict.")

    def _forward(self, x_NH: Tensor, expert_NK: Tensor, weight_NK: Tensor) -> Tensor:
        (scheduled, self._scheduled), local = (self._scheduled, None), self._local
        context = context_of(self._experts) or RowContext()
        is_skipped_NK = (expert_NK < 0) | (expert_NK >= local.total)
        if context.groups is not None:
            is_skipped_NK |= context.groups[:, None] < 0
        expert_NK = expert_NK.long().masked_fill(is_skipped_NK, local.total)
        self._overlap.note_pass(self)
        if self._experts.training and self._savings.is_dropped():
            local_NK = torch.where(is_skipped_NK, expert_NK, expert_NK % local.size + local.first)
            return self._compute(x_NH, local_NK, weight_NK, context)

        has_grad_mode = torch.is_grad_enabled()
        needs_gradient = has_grad_mode and (x_NH.requires_grad or weight_NK.requires_grad)
        is_measured, is_busy = self._overlap.is_suspended, self.lockstep is None or self.lockstep.is_busy
        call = CallInfo(self._layer, has_grad_mode, needs_gradient, expert_NK.numel(), is_measured, is_busy)
        call = call._replace(sends_fp8=self._savings.fp8_dispatch and (self._experts.training or has_grad_mode))
        counts = TokenCounts(
            self._ranks, self._name, expert_NK // local.size, call, self._overlap.pairing.do_spare_work
        )
        if self.lockstep is not None:
            self.lockstep.hear(counts.calls)
        counts.require_like_calls()
        rows_per_expert = sum(other.num_choices for other in counts.calls) / local.total
        routes = counts.routes(self._overlap.chunks(rows_per_expert, self._expert_size))
        needs_gradient = any(other.needs_input_gradient for other in counts.calls)
        tokens = [for_sending(x_NH), _pack_routing(expert_NK, weight_NK, context.groups)]
        in_fp8 = all(other.sends_fp8 for other in counts.calls)
        return self._run_chunks(routes, tokens, in_fp8, context, needs_gradient, scheduled).to(x_NH.dtype)

    def _run_chunks(
        self,
        routes: list[Route],
        tokens: list[Tensor],
        in_fp8: bool,
        context: RowContext,
        needs_gradient: bool,
        scheduled: Callable[[], object] | None,
    ) -> Tensor:
        overlap, sizes = self._overlap, [len(route.first_row_N) for route in routes]
        chunks = list(zip(*(part.split(sizes) if len(sizes) > 1 else [part] for part in tokens), strict=True))
        dispatches = [
            AllToAll(Transfer(_sender(route, in_fp8), route.combine), Transfer(route.dispatch, route.combine))
            for route in routes
        ]
        handles: Sequence[Tensor] = [
            dispatch.start(*chunk, differentiate=needs_gradient)
            for dispatch, chunk in zip(dispatches, chunks, strict=True)
        ]
        if needs_gradient:
            handles, context = self._behind_input_gradients(handles, context)
        overlap.pairing.pause()

        combines, results = [], []
        for route, dispatch, (x_NH, _), handle in zip(routes, dispatches, chunks, handles, strict=True):
            x_RH, routing_RW = dispatch.wait(handle)
            expert_RK, weight_RK, group_R = _unpack_routing(routing_RW)
            groups = None if context.groups is None else group_R
            received = replace(context, groups=groups, max_rows=route.received_choices)
            y_RH = self._compute(x_RH, expert_RK, weight_RK, received)
            resends = overlap.uses("resend") and y_RH.requires_grad and not is_recomputing()
            send_gradient = _Resend(route, in_fp8, x_NH, x_RH) if resends else route.dispatch
            combines.append(AllToAll(Transfer(route.combine, send_gradient)))
            results.append(combines[-1].start(y_RH, differentiate=needs_gradient))

        if scheduled is not None:
            scheduled()
        handles = in_backward(results, overlap.pairing.pause)
        overlap.pairing.pause()
        outputs = [combine.wait(handle)[0] for combine, handle in zip(combines, handles, strict=True)]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _compute(self, x_RH: Tensor, expert_RK: Tensor, weight_RK: Tensor, context: RowContext) -> Tensor:
        local_RK = expert_RK - self._local.first  # the kernel skips ids outside its stack
        if self._is_list:
            local_RK = expert_RK.masked_fill((local_RK < 0) | (local_RK >= self._local.size), -1)
        with AttachedContexts({self._experts: context}):
            return self._run_here(x_RH, local_RK, weight_RK)

    def _behind_input_gradients(
        self, handles: Sequence[Tensor], context: RowContext
    ) -> tuple[Sequence[Tensor], RowContext]:
        """Backward pauses while those are in flight. It also multiplies out the weights' gradients then, of which the
        kernel only hands over the factors."""
        pairing, postpones = self._overlap.pairing, self._overlap.uses("weights") and context.sink is None
        weights = kernel_weights(self._experts) if postpones and not self._is_list else {}
        if not (weights := {name: weight for name, weight in weights.items() if weight.requires_grad}):
            return in_backward(handles, pairing.pause), context
        sink, transposed = PostponedGradients(set(weights)), ("gate_up", "down") if self._experts.is_transposed else ()

        @torch.no_grad()
        @torch.autocast(handles[0].device.type, enabled=False)
        def multiply() -> list[Tensor]:
            outs = {name: memory.gradient_buffer(weight) for name, weight in weights.items()}
            sink.multiply({name: out.mT if name in transposed else torch.atleast_3d(out) for name, out in outs.items()})
            return list(outs.values())

        handles = in_backward(handles, partial(pairing.pause_before, multiply), list(weights.values()))
        return handles, replace(context, sink=sink, sink_only=True)


class _Resend:
    """Frees the rows that a rank received, and fetches them again along with the gradient of their results."""

    def __init__(self, route: Route, in_fp8: bool, x_NH: Tensor, x_RH: Tensor) -> None:
        self._route, self._send = route, _sender(route, in_fp8)
        self._size, self._version = x_RH.untyped_storage().nbytes(), x_NH._version
        self._tokens: Any = x_NH.detach(), x_RH.data  # autograd is not to count the refill as a change
        x_RH.untyped_storage().resize_(0)

    def __call__(self, grad_NH: Tensor) -> InFlight:
        if self._tokens is None:  # a second pass through a retained graph
            return self._route.dispatch(grad_NH)
        (x_NH, x_RH), self._tokens = self._tokens, None
        if x_NH._version != self._version:
            raise UserError(
                "overlap: 'resend' needs an MoE's input again, which was changed in place. Write x = x + ..."
            )
        x_RH.untyped_storage().resize_(self._size)
        refill, gradient = self._send(x_NH, out=x_RH), self._route.dispatch(grad_NH)
        return refill.then(lambda _: gradient.wait())


def _sender(route: Route, in_fp8: bool) -> Callable[..., InFlight]:
    """Gradients pass the rounding as if it were not there."""
    return route.dispatch_in_fp8 if in_fp8 else route.dispatch


def _pack_routing(expert_NK: Tensor, weight_NK: Tensor, group_N: Tensor | None) -> Tensor:
    """The routing travels as one message instead of three. fp32 holds ids exactly up to 16 million."""
    dtype = torch.promote_types(weight_NK.dtype, torch.float32)
    group_N1 = expert_NK.new_zeros(len(expert_NK), 1) if group_N is None else group_N[:, None]
    return torch.cat([part.to(dtype) for part in (weight_NK, expert_NK, group_N1)], dim=1)


def _unpack_routing(routing_RW: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    choices = routing_RW.shape[1] // 2
    ids = routing_RW.detach()[:, choices:].long()
    return ids[:, :-1], routing_RW[:, :choices].contiguous(), ids[:, -1]
