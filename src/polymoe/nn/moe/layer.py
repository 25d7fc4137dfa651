"""`polymoe.MoE`, and the recording by which labels reach it inside a model and its decisions get out."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from polymoe.errors import UserError
from polymoe.nn.context import checkpoint_contexts, is_recomputing, recording_of
from polymoe.nn.moe.experts import Dispatcher, ExpertList, Experts, SharedExpert, dispatch_locally
from polymoe.nn.moe.gating import Router, RouterOutput, count_slots, drop_overflow, read_router_output
from polymoe.nn.moe.labels import LayerLabels, Pools
from polymoe.nn.moe.losses import LoadBalancingLoss, OrthogonalityLoss
from polymoe.nn.moe.options import check_parts, read_options


class MoE(nn.Module):
    """A Mixture-of-Experts feed-forward layer, [..., H] to [..., H]. `Routers` supplies its auxiliary losses.

    Args:
        hidden_size: H.
        expert_size: the width of each built-in expert.
        num_experts: routed experts.
        top_k: how many of them each token chooses.
        router: replaces the built-in one. It maps [N, H] to logits [N, E], weights [N, K] and expert ids [N, K].
        experts: replace the built-in ones: a list of modules from [rows, H] to [rows, H], or one module that is called
            with tokens [N, H], expert ids [N, K] and weights [N, K].
        dispatcher: `(experts, tokens, expert ids, weights, shared)` to [N, H].
        options: see docs/reference/moe-layer.md.
    """

    def __init__(
        self,
        hidden_size: int,
        expert_size: int | None = None,
        num_experts: int = 8,
        top_k: int = 2,
        *,
        router: nn.Module | None = None,
        experts: Sequence[nn.Module] | nn.Module | None = None,
        dispatcher: Dispatcher = dispatch_locally,
        **options: Any,
    ) -> None:
        super().__init__()
        sizes = {"hidden_size": hidden_size, "expert_size": expert_size, "num_experts": num_experts, "top_k": top_k}
        self.options = settings = read_options(sizes | options)
        self.pools = Pools(settings)
        check_parts(settings, router, experts)

        self.router = Router(settings, self.pools) if router is None else router
        self.dispatcher = dispatcher
        if isinstance(experts, Sequence | nn.ModuleList):
            experts = ExpertList(experts)
        self.experts = Experts(settings) if experts is None else experts
        self.shared_expert = SharedExpert(settings) if settings.shared_expert_size else None
        self.shared_expert_gate = nn.Linear(hidden_size, 1, bias=False) if settings.gate_shared_expert else None
        self.balance = LoadBalancingLoss(settings, self.pools)
        groups = settings.num_groups if settings.orthogonality_per_group else 1
        self.orthogonality = (
            OrthogonalityLoss(num_experts, self.pools, groups) if settings.orthogonality_coefficient else None
        )
        self._recordings = _RecordingReader()

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        task_ids: Tensor | None = None,
        example_ids: Tensor | None = None,
        token_types: Tensor | None = None,
    ) -> Tensor:
        """Labels have the shape of `x` without its last dimension, or only its first ones, and override those of
        `Routers.record`. Padding, whose output is zero, has a false mask or a negative task or type."""
        if x.shape[-1:] != (self.options.hidden_size,):
            raise UserError(f"MoE: found an input of shape {list(x.shape)}. Give [..., {self.options.hidden_size}].")
        recording = self._recordings.read(self.experts)
        labels = LayerLabels(mask, task_ids, example_ids, token_types).over(recording.labels).per_token(x)
        # Zeroed, since even a zero gradient would carry a NaN in the padding into the weights.
        x_NH = _zero_padding(x.reshape(-1, x.shape[-1]), labels.mask)
        is_real_N = x_NH.new_ones(len(x_NH), dtype=torch.bool) if labels.mask is None else labels.mask

        pool_N = self.pools.of(labels)
        routed = self._route(x_NH, pool_N, labels)
        kept_NK = self._keep(routed, pool_N, is_real_N)
        # Here and not with the other losses, since a sharded weight is whole only while its layer runs.
        orthogonality = self.orthogonality(self.router.weight) if self.orthogonality and self.training else None
        y_NH = self._compute(x_NH, kept_NK, routed.weight_NK.masked_fill(kept_NK < 0, 0), labels.mask)

        if recording.calls is not None and self.training:
            example_N = _examples(labels, x) if self.options.balance_scope == "example" else None
            call = LayerCall(routed, kept_NK, is_real_N, pool_N, example_N, orthogonality, torch.is_grad_enabled())
            recording.calls.append((self, call))
        return y_NH.to(x.dtype).reshape(x.shape)

    def _route(self, x_NH: Tensor, pool_N: Tensor | None, labels: LayerLabels) -> RouterOutput:
        label: Any = getattr(self.router, "routes_by", None)
        id_N = pool_N if label is None else labels.require(label, "the router").clamp(min=0)
        output = self.router(x_NH) if id_N is None else self.router(x_NH, id_N)
        return read_router_output(output, len(x_NH), self.options)

    def _keep(self, routed: RouterOutput, pool_N: Tensor | None, is_real_N: Tensor) -> Tensor:
        """Returns the chosen experts, with -1 for padding and for choices beyond an expert's capacity."""
        options, expert_NK = self.options, routed.expert_NK.masked_fill(~is_real_N[:, None], -1)
        factor = options.capacity_factor if self.training else options.eval_capacity_factor
        if factor is None:
            return expert_NK
        even_E = self.pools.even_load(self.pools.holds_PN(pool_N, is_real_N).sum(dim=1) * options.top_k)
        priority_N = routed.scores_NE.detach().amax(dim=1) if options.batch_priority else None
        return drop_overflow(expert_NK, count_slots(even_E, factor), priority_N)

    def _compute(self, x_NH: Tensor, expert_NK: Tensor, weight_NK: Tensor, is_real_N: Tensor | None) -> Tensor:
        def run(x_NH: Tensor, weight_NK: Tensor) -> Tensor:
            shared = None if self.shared_expert is None else partial(self._shared, x_NH, is_real_N)
            return self.dispatcher(self.experts, x_NH, expert_NK, weight_NK, shared)

        if not (self.options.recompute and torch.is_grad_enabled()):
            return run(x_NH, weight_NK)
        if torch.compiler.is_compiling():  # the compiler recomputes within its graph, and takes no such context
            return checkpoint(run, x_NH, weight_NK, use_reentrant=False)
        contexts = partial(checkpoint_contexts, [self.experts])
        return checkpoint(run, x_NH, weight_NK, use_reentrant=False, context_fn=contexts)

    def _shared(self, x_NH: Tensor, is_real_N: Tensor | None) -> Tensor:
        assert self.shared_expert is not None
        y_NH = self.shared_expert(x_NH)
        if self.shared_expert_gate is not None:
            y_NH = y_NH * self.shared_expert_gate(x_NH).sigmoid()
        return _zero_padding(y_NH, is_real_N)

    def extra_repr(self) -> str:
        given = vars(self.options).items()
        return ", ".join(f"{key}={value!r}" for key, value in given if value != getattr(type(self.options), key, None))


class LayerCall(NamedTuple):
    """The losses are computed from this after the call, so that a checkpointed layer does the same operations both
    times, whether or not it is being recorded."""

    routed: RouterOutput
    kept_NK: Tensor  # the chosen experts, with -1 for padding and dropped choices
    is_real_N: Tensor
    pool_N: Tensor | None
    example_N: Tensor | None
    orthogonality: Tensor | None
    had_grad: bool


class Recording(NamedTuple):
    labels: LayerLabels
    calls: list[tuple[MoE, LayerCall]] | None  # None when nothing is to be counted


class _RecordingReader:
    """Finds the recording that is attached to a layer's experts, and notices when a recomputation has lost it."""

    def __init__(self) -> None:
        self._had_labels = False

    def read(self, experts: nn.Module) -> Recording:
        """A recomputation gets the labels, and counts nothing."""
        recording: Recording | None = recording_of(experts)
        if recording is None and not self._had_labels:
            return Recording(LayerLabels(), None)
        if not is_recomputing():
            self._had_labels = recording is not None and recording.labels.are_given()
            return Recording(LayerLabels(), None) if recording is None else recording
        if recording is None:
            raise UserError(
                "MoE: a checkpointed layer is being recomputed without its mask or ids. Call backward() inside "
                "`with routers.record(...)`, or checkpoint with context_fn=routers.checkpoint_contexts."
            )
        return Recording(recording.labels, None)


def _zero_padding(x_NH: Tensor, is_real_N: Tensor | None) -> Tensor:
    return x_NH if is_real_N is None else torch.where(is_real_N[:, None], x_NH, 0)


def _examples(labels: LayerLabels, x: Tensor) -> Tensor:
    """Without ids, each row of a batch of sequences is an example."""
    if labels.example_ids is None and x.ndim > 2:
        labels = LayerLabels(example_ids=torch.arange(len(x), device=x.device)).per_token(x)
    return labels.require("example_ids", "balance_scope='example' on a flat input")
