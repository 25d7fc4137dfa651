"""A transformers causal language model, seen as the two functions that training needs."""

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from polymoe.errors import UserError
from polymoe.kernels import RowContext
from polymoe.models.attention import document_arguments, longest_packed, use_document_attention
from polymoe.models.fingerprints import frozen_fingerprint
from polymoe.models.internals import blamed_on
from polymoe.models.router_probe import probe_routers
from polymoe.models.upcycling import layer_settings, polymoe_layers
from polymoe.nn.attention import Documents
from polymoe.nn.block import find_blocks
from polymoe.nn.context import AttachedContexts, SameDraws, checkpoint_contexts
from polymoe.nn.moe import Routers
from polymoe.nn.probing import draws_in_training, probe_document
from polymoe.nn.slices import Slice
from polymoe.parallel.parallelize import parallelize
from polymoe.parallel.tensor.sequence import promise_to_score_own_tokens
from polymoe.parallel.units import probed_on
from polymoe.ranks.collectives import Ranks


class LanguageModel:
    def __init__(self, module: Any, *, autocast: bool = False, tasks: Sequence[str] = (), **parallel: Any) -> None:
        """`parallel` holds the arguments of `parallelize`. The checks come first, so that they need no other rank.
        They run on its `device`, also while the model is still on the host."""
        self.module, self._uses_bf16 = module, autocast
        self.device = torch.device(parallel.get("device") or module.device)
        self.blocks = find_blocks(module)
        self._experts = [block.experts.module for block in self.blocks]
        self.routers = Routers(module, Ranks.world().sum) if polymoe_layers(module) else None
        self._head = _without_body(module)
        for config in (module.config, module.config.get_text_config()):
            if getattr(config, "output_router_logits", False):
                config.output_router_logits = False  # transformers' load-balancing loss would count padding
        module.eval()
        failure = f"model: {type(module).__name__} fails on a short text"
        as_first_task = nullcontext() if self.routers is None else self.routers.record(torch.zeros(1, dtype=torch.long))
        on_device = nullcontext() if module.device == self.device else probed_on(module, self.device)
        with on_device, blamed_on(failure, "Check that its settings fit together."), as_first_task:
            self.can_pack = False  # the head's check needs the same attention in both of its passes
            self._check_head()
            with self.computing():
                self.can_pack = use_document_attention(module.base_model)
            probe = probe_routers(self.blocks, lambda: self._body(*probe_document(module, 0)))
            obstacles = [self._obstacle_to_sharing(mode, parallel) for mode in (False, True)]
        self.choices_per_token, self.score_functions = probe
        self.longest_packed = longest_packed(module.config)
        self.fingerprint = frozen_fingerprint(module)
        promise_to_score_own_tokens(module)
        self.parallel = parallelize(module, **parallel)
        self.device, tensor = self.parallel.device, self.parallel.mesh.tensor
        self.own_tokens = Slice(0, tensor.rank, tensor.size)  # of a flattened microbatch
        # By whether the model trains. Each rank deals a step's examples by itself, so all must go by the same.
        by_rank = self.parallel.mesh.world.gather(obstacles, "the other ranks' models")
        self.obstacles_to_sharing = {
            mode: next(filter(None, (own[mode] for own in by_rank)), None) for mode in (False, True)
        }
        self.routes_by_task = any(layer.pools.restricts for layer in polymoe_layers(module).values())
        self._routed_as_T = _task_numbers(module.config, tasks).to(self.device)

    @property
    def is_repeatable(self) -> bool:
        """Whether a training pass is a function of its tokens and their `Documents` alone, as sharing also needs."""
        return self.obstacles_to_sharing[True] is None

    def hidden(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        context: RowContext | None = None,
        documents: Documents | None = None,
    ) -> Tensor:
        """Maps [rows, width] to [rows, width, hidden]. If the model `can_pack`, the positions say which tokens see
        which. Without their `documents`, the host waits to read them. A tensor rank gets one row, of `own_tokens`."""
        sequence = self.parallel.sequence
        with self.with_context(context), nullcontext() if sequence is None else sequence.without_gathering():
            return self.parallel.call(self._body, input_ids, position_ids, documents)

    def with_context(self, context: RowContext | None) -> AbstractContextManager[None]:
        """Gives the experts a context, whose groups are those of all the microbatch's tokens."""
        if context is not None and context.groups is not None:
            context = replace(context, groups=self.own_tokens.of(context.groups, -1))
        return AttachedContexts(dict.fromkeys(self._experts, context))

    def _body(self, input_ids: Tensor, position_ids: Tensor, documents: Documents | None = None) -> Tensor:
        packing = document_arguments(input_ids, documents or Documents(position_ids.cpu())) if self.can_pack else {}
        with self.computing():
            return self.module.base_model(input_ids=input_ids, position_ids=position_ids, use_cache=False, **packing)[0]

    def computing(self) -> AbstractContextManager[None]:
        """Sets the precision and the attention kernels of every forward pass."""
        return WithoutCudnnAttention(torch.autocast(self.device.type, torch.bfloat16, enabled=self._uses_bf16))

    def labelled(self, task_ids: Tensor, position_ids: Tensor) -> AbstractContextManager[None]:
        """Tells `polymoe.MoE` layers each token's task and document. A task id of -1 is padding."""
        if self.routers is None:
            return nullcontext()
        documents = (position_ids == 0).flatten().cumsum(0).view_as(position_ids)
        if self.own_tokens.parts > 1:
            task_ids, documents = (self.own_tokens.of(ids.flatten(), -1)[None] for ids in (task_ids, documents))
        routed_as = self._routed_as_T[task_ids.clamp(0, len(self._routed_as_T) - 1)]
        return self.routers.record(routed_as, mask=task_ids >= 0, example_ids=documents)

    def logits(self, hidden_NH: Tensor) -> Tensor:
        with self.computing():
            return self._head.forward(inputs_embeds=hidden_NH[None], return_dict=True).logits.squeeze(0)

    def enable_recomputation(self) -> None:
        if not self.module.supports_gradient_checkpointing:
            raise UserError(f"train.recompute: {type(self.module).__name__} does not support it. Set it to false.")
        enable = getattr(self.module, "activation_checkpointing_enable", self.module.gradient_checkpointing_enable)
        enable({"use_reentrant": False, "context_fn": partial(_checkpoint_contexts, self._experts, self.device)})

    def _obstacle_to_sharing(self, is_training: bool, parallel: dict[str, Any]) -> str | None:
        """Names what would make equal prefixes differ, or make a token's result depend on the others."""
        if not self.can_pack:
            return "the family's own attention"
        options = [layer.options for layer in polymoe_layers(self.module).values()]
        if any(layer.capacity_factor if is_training else layer.eval_capacity_factor for layer in options):
            return "the experts' capacity"
        if not is_training:
            return None
        if any(layer.balance_scope != "step" for layer in options):
            return "the layers' balance_scope"
        if parallel.get("exchange_dropout") and parallel.get("experts", 1) > 1:
            return "parallel.exchange_dropout"
        tokens, positions = probe_document(self.module, 0)
        with torch.no_grad(), nullcontext() if self.routers is None else self.routers.record(torch.zeros_like(tokens)):
            is_random = draws_in_training(self.module, self.device, lambda: self._body(tokens, positions))
        return "dropout or router noise" if is_random else None

    @torch.no_grad()
    def _check_head(self) -> None:
        tokens, positions = probe_document(self.module, 0)
        with self.computing():
            whole = self.module(input_ids=tokens, position_ids=positions, use_cache=False, return_dict=True).logits[0]
        if not torch.allclose(self.logits(self._body(tokens, positions)[0]), whole, 1e-2, 1e-3, equal_nan=True):
            name = type(self.module).__name__
            raise UserError(f"model: the logits of {name} do not follow from its last hidden state. Choose another.")


class WithoutCudnnAttention(AbstractContextManager[None]):
    """On Hopper, PyTorch prefers cuDNN, which plans anew for every shape, and packing and decoding keep making new
    ones. Its backward can also give NaN under a mask (pytorch/pytorch#196678).

    It enters `inner` too, and like the context of a recomputation it can be entered more than once.
    """

    def __init__(self, inner: AbstractContextManager[object] | None = None) -> None:
        self._inner = inner or nullcontext()
        self._were_enabled: list[bool] = []

    def __enter__(self) -> None:
        self._inner.__enter__()
        self._were_enabled.append(torch.backends.cuda.cudnn_sdp_enabled())
        torch.backends.cuda.enable_cudnn_sdp(False)

    def __exit__(self, *exception: object) -> None:
        torch.backends.cuda.enable_cudnn_sdp(self._were_enabled.pop())
        self._inner.__exit__(None, None, None)


class _BodyOutput:
    """Stands in for any family's model output: the hidden states, and nothing in every other field."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


class _SkippedBody(nn.Module):
    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> _BodyOutput:
        return _BodyOutput(inputs_embeds)


def _without_body(model: Any) -> Any:
    """Families scale, cap or trim their logits in `forward`. This shallow copy runs that very code on hidden states,
    since its body passes its input through."""
    head = copy.copy(model)
    vars(head).pop("forward", None)  # a wrapper would call the original
    head._modules = {key: _SkippedBody() if part is model.base_model else part for key, part in model.named_children()}
    return head


def _task_numbers(architecture: Any, tasks: Sequence[str]) -> Tensor:
    """Finds each task's set of experts under `experts_by_task`. Sets are in the order of their sorted names."""
    sets = sorted((layer_settings(architecture) or {}).get("experts_by_task", ()))
    return torch.tensor([sets.index(task) for task in tasks if sets] or [0])


def _checkpoint_contexts(
    experts: Sequence[Any], device: torch.device
) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """A layer is recomputed in backward, outside `computing`. PyTorch itself restores only the precision, and the
    generators of some devices: on MPS, dropout would draw anew."""
    first, again = checkpoint_contexts(experts)
    return first, WithoutCudnnAttention(again if device.type in ("cpu", "cuda") else SameDraws(device, again))
