"""Replays the body's forward and backward passes as CUDA graphs, since launching their kernels one by one takes the
host several times as long as the GPU takes to run them.

A graph holds one width, and serves any documents that fit its tables. The head, the losses and the monitor's counts
stay outside, where the host does them while the GPU works. Whatever cannot be replayed runs as usual.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, compress
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from polymoe.data import Batch
from polymoe.models.language_model import LanguageModel
from polymoe.models.router_probe import on_choices
from polymoe.monitor.capture.hooks import map_tensors, tensors_in
from polymoe.nn.attention.documents import FixedDocuments
from polymoe.nn.attention.sequences import Sequences, Sizes
from polymoe.nn.replacing import replaced
from polymoe.run.train import recorder
from polymoe.run.train.loss import Body, hidden_states

# A pass needs about this many times what its forward half keeps.
_PEAK = 1.5
# The hooks that PyTorch runs for every module. It has no public query for them.
_GLOBAL_HOOKS = [
    getattr(nn.modules.module, f"_global_{kind}_hooks")
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
]


class BodyGraphs:
    """Records and replays a model's graphs, one for each width.

    Make it before a user's code can reach the model. Once that has changed anything but values, no graph runs.
    """

    def __init__(self, model: LanguageModel, spare_bytes: float) -> None:
        is_suited = model.is_repeatable and model.routers is None and not model.parallel.needs_all_ranks
        self._recorder = recorder.recorder_for(model.device) if is_suited and spare_bytes > 0 else None
        self._as_built = self._recorder and _Snapshot(model.module.base_model)
        self._model, self._spare_bytes = model, spare_bytes
        self._gradients = _Gradients([w for w in model.module.base_model.parameters() if w.requires_grad])
        self._graphs: dict[torch.Size, _Graph] = {}
        self._seen: dict[torch.Size, Sizes] = {}
        self._too_large: set[torch.Size] = set()
        self.replays = 0

    def body_for(self, batches: Sequence[Batch]) -> Body:
        """Records what is missing, so call it before a pass, while no hooks of the pass are on the model."""
        # The number of empty sequences changes the order of attention's deterministic sums.
        if torch.are_deterministic_algorithms_enabled():
            return hidden_states
        if not (self._recorder and self._as_built and self._as_built.holds()):
            return hidden_states
        # An earlier pass has tuned the kernels for these, and a width that comes only once is never recorded.
        recordable = self._seen.keys() - self._too_large
        for batch in batches:
            if (sequences := _sequences_if_one_call(batch)) is not None:
                shape = batch.input_ids.shape
                sizes = self._seen[shape] = sequences.sizes.joined(self._seen.get(shape, sequences.sizes))
                if shape in recordable and self._graph_for(batch) is None:
                    self._record(batch, FixedDocuments(sequences, sizes, self._model.device))
        return self._body

    def _graph_for(self, batch: Batch) -> "_Graph | None":
        graph, sequences = self._graphs.get(batch.input_ids.shape), _sequences_if_one_call(batch)
        fits = graph and sequences and graph.documents.sizes.joined(sequences.sizes) == graph.documents.sizes
        return graph if fits else None

    def _body(self, model: LanguageModel, batch: Batch) -> Tensor:
        if (graph := self._graph_for(batch)) is None:
            return hidden_states(model, batch)
        self.replays += 1
        return graph.run(batch)

    def _record(self, batch: Batch, documents: FixedDocuments) -> None:
        if (own := self._recorder) is None:
            return
        room = self._spare_bytes - own.taken_bytes - sum(weight.nbytes for weight in self._gradients.weights)
        graph, kept_bytes = _Graph(self._model, batch, documents, self._gradients), 0

        def trial() -> None:
            nonlocal kept_bytes
            before = own.allocated_bytes()
            graph.forward()
            kept_bytes = own.allocated_bytes() - before
            graph.backward()

        with self._gradients.set_aside():
            if room > 0 and not own.can_record(trial):
                self._graphs, self._recorder = {}, None
            elif room > _PEAK * kept_bytes:
                self._gradients.put_buffers_in_place()
                graph.replay_forward, graph.replay_backward = own.record(graph.forward), own.record(graph.backward)
                self._graphs[batch.input_ids.shape] = graph
            else:
                self._too_large.add(batch.input_ids.shape)


def _sequences_if_one_call(batch: Batch) -> Sequences | None:
    assert batch.documents is not None
    first, *others = batch.documents.sequences
    return None if others else first


class _Gradients:
    """All graphs write the same buffers. `.grad` gets copies, since whoever reads it may keep it."""

    def __init__(self, weights: list[nn.Parameter]) -> None:
        self.weights = weights
        self._buffers: dict[nn.Parameter, Tensor] = {}

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        gradients = [weight.grad for weight in self.weights]
        try:
            for weight in self.weights:
                weight.grad = None
            yield
        finally:
            for weight, gradient in zip(self.weights, gradients, strict=True):
                weight.grad = gradient

    def put_buffers_in_place(self) -> None:
        """The first trial's gradients become them. A weight that got none must get no zeros, or AdamW would move it."""
        self._buffers = self._buffers or {weight: weight.grad for weight in self.weights if weight.grad is not None}
        for weight, buffer in self._buffers.items():
            weight.grad = buffer

    def clear_buffers(self) -> None:
        if self._buffers:
            torch._foreach_zero_(list(self._buffers.values()))

    def add_to_weights(self) -> None:
        if begun := {weight.grad: buffer for weight, buffer in self._buffers.items() if weight.grad is not None}:
            torch._foreach_add_(list(begun), list(begun.values()))
        if fresh := {weight: buffer for weight, buffer in self._buffers.items() if weight.grad is None}:
            for weight, copy in zip(fresh, torch._foreach_mul(list(fresh.values()), 1), strict=True):
                weight.grad = copy


class _Graph:
    """`forward` and `backward` read and write only the weights, and tensors that this object keeps."""

    replay_forward: Callable[[], None]
    replay_backward: Callable[[], None]

    def __init__(self, model: LanguageModel, first: Batch, documents: FixedDocuments, gradients: _Gradients) -> None:
        self._model, self.documents, self.gradients = model, documents, gradients
        ids, positions, tasks = self._inputs = [tensor.clone() for tensor in _inputs(first)]
        self._batch = replace(first, input_ids=ids, position_ids=positions, source_task_ids=tasks, documents=documents)
        self._choices: list[tuple[nn.Module, Tensor]] = []  # each experts module's
        self._results: Any = None  # the hidden states, and each router with what it returned
        self._is_output: list[bool] = []  # whether each tensor in those takes a gradient
        self.outputs: list[Tensor] = []
        self.grad_outputs: list[Tensor] = []

    def forward(self) -> None:
        self._choices, routed = [], list[tuple[nn.Module, Any]]()
        with ExitStack() as hooks:
            for block in self._model.blocks:
                experts = block.experts.module
                hooks.enter_context(on_choices(experts, partial(self._note_choices, experts)))
                if block.router is not None:
                    router = block.router.module
                    hooks.enter_context(router.register_forward_hook(lambda m, _, out: routed.append((m, out))))
            self._results = hidden_states(self._model, self._batch), routed
        self._is_output = [tensor.requires_grad for tensor in tensors_in(self._results)]
        self.outputs = list(compress(tensors_in(self._results), self._is_output))
        # The trial makes them, so that they lie outside the memory that the graphs share.
        self.grad_outputs = self.grad_outputs or [torch.zeros_like(tensor) for tensor in self.outputs]

    def _note_choices(self, experts: nn.Module, expert_NK: Tensor) -> None:
        self._choices.append((experts, expert_NK))

    def backward(self) -> None:
        self.gradients.clear_buffers()
        torch.autograd.backward(self.outputs, self.grad_outputs)
        # Autograd's nodes are let go, since they would tie the weights to the recorder's stream.
        self._results, self.outputs = map_tensors(Tensor.detach, (self._results, self.outputs))

    def run(self, batch: Batch) -> Tensor:
        sequences = _sequences_if_one_call(batch)
        assert sequences is not None
        self.documents.load(sequences)
        torch._foreach_copy_(self._inputs, _inputs(batch))
        outputs, is_output = iter(_Replay.apply(self, torch.empty(0, requires_grad=True))), iter(self._is_output)
        hidden_NH, routed = map_tensors(lambda tensor: next(outputs) if next(is_output) else tensor, self._results)
        for router, output in routed:
            _run_hooks(router, (), output)
        for experts, expert_NK in self._choices:
            _run_hooks(experts, (None, expert_NK), None)
        return hidden_NH


def _inputs(batch: Batch) -> list[Tensor]:
    return [batch.input_ids, batch.position_ids, batch.computed_task_ids]


def _run_hooks(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
    """The step counts choices and reads the routers' scores through hooks, which a replay does not call."""
    with replaced(module, "forward", lambda *_: output):
        module(*args)


class _Replay(torch.autograd.Function):
    """Its tensor argument only makes autograd call `backward`, which leaves the weights' gradients in `.grad`."""

    @staticmethod
    def forward(ctx: Any, graph: _Graph, _: Tensor) -> tuple[Tensor, ...]:
        ctx.graph = graph
        ctx.set_materialize_grads(False)
        graph.replay_forward()
        return tuple(tensor.detach() for tensor in graph.outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, None]:
        pairs = list(zip(ctx.graph.grad_outputs, grads, strict=True))
        if unused := [buffer for buffer, grad in pairs if grad is None]:
            torch._foreach_zero_(unused)
        for buffer, grad in pairs:
            if grad is not None:
                buffer.copy_(grad)
        ctx.graph.replay_backward()
        ctx.graph.gradients.add_to_weights()
        return None, None


class _Snapshot:
    """Notes all that a recording takes for granted: modules, settings, hooks, and where each tensor lies.

    The GPU waits while it is checked, so attributes are compared by identity alone.
    """

    def __init__(self, body: Any) -> None:
        self._owners, self._tensors = [*body.modules(), body.config], [*body.parameters(), *body.buffers()]
        attributes: list[Any] = list(map(vars, self._owners))
        self._dicts = attributes + [value for own in attributes for value in own.values() if isinstance(value, dict)]
        was_training = body.training
        body.train()
        self._objects, self._places = self._find_objects(), self._find_places()
        body.train(was_training)

    def holds(self) -> bool:
        objects = self._find_objects()
        is_same = len(objects) == len(self._objects) and all(map(is_, objects, self._objects))
        return is_same and self._find_places() == self._places and not any(_GLOBAL_HOOKS)

    def _find_objects(self) -> list[object]:
        """A pass leaves some attributes behind as None."""
        values = chain.from_iterable(map(dict.values, self._dicts))
        return [*map(type, self._owners), *(value for value in values if value is not None)]

    def _find_places(self) -> list[tuple[int, bool, bool]]:
        return [
            (
                tensor.data_ptr(),
                tensor.requires_grad,
                bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks),
            )
            for tensor in self._tensors
        ]
