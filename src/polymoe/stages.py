"""`polymoe.Stages` grows a model by an adapter for each stage, as ScaleZero does (arXiv 2509.07945)."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from polymoe.errors import UserError, require_integer, suggest
from polymoe.monitor.catalog import matching_modules
from polymoe.monitor.monitor import check_task_names
from polymoe.nn.block import find_blocks, is_experts, stacked_weights
from polymoe.nn.linear import KernelLinear
from polymoe.nn.lora import LoraAdapter
from polymoe.nn.moe import MoE
from polymoe.nn.packed_experts import packed_weights
from polymoe.nn.stacked_experts import experts_forward
from polymoe.nn.staged_lora import StagedLinear, StagedLora
from polymoe.parallel.parallelize import parallel_of
from polymoe.ranks.collectives import Ranks
from polymoe.store.versioned import require_known_format

_FORMAT = 1


class Stages:
    """Stage 0 trains the model. Each later stage freezes what has been learnt, and trains a new adapter on every
    linear layer and expert, with a scale on the base and on each earlier adapter.

        optimizer.step()
        stages.step(solved)  # the names of any tasks that have reached their targets

    A `Monitor` follows the stages by itself. In a process group, make this on every rank, after `parallelize`.

    Args:
        optimizer: the layers that it trains get adapters, which join their weights' parameter groups.
        heads: names or patterns of the modules that train in all stages, and get no adapters.
        adapters: the most stages after stage 0.
        min_steps: the least length of stage 0.
        max_steps: a stage ends after so many steps, even if no task was solved.
        seed: for the adapters' first weights. No global generator is used.
    """

    def __init__(
        self,
        model: nn.Module,
        tasks: Sequence[str],
        optimizer: Optimizer,
        *,
        heads: Sequence[str] = (),
        adapters: int = 4,
        rank: int = 8,
        min_steps: int = 0,
        max_steps: int | None = None,
        seed: int = 0,
    ) -> None:
        numbers = ("adapters", adapters, 1), ("rank", rank, 1), ("min_steps", min_steps, 0), ("seed", seed, 0)
        for name, value, least in numbers:
            require_integer("Stages", name, value, least)
        if max_steps is not None:
            require_integer("Stages", "max_steps", max_steps, 1)
        _check_parts(model, optimizer)
        self.tasks = check_task_names(tasks, "Stages")
        self._model, self._optimizer = model, optimizer
        self._adapters, self._min_steps, self._max_steps = adapters, min_steps, max_steps or math.inf
        in_heads = {part for _, head in matching_modules(model, heads, "heads", True) for part in head.modules()}
        groups = {
            weight: group for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad
        }
        if not (layers := list(_adaptable(model, in_heads, groups))):
            raise UserError(
                f"Stages: the optimizer trains no linear layer or experts of this {type(model).__name__} outside the "
                "heads, so nothing would get an adapter."
            )
        of_heads = {weight for module in in_heads for weight in module.parameters()}
        self._base = [weight for weight in model.parameters() if weight.requires_grad and weight not in of_heads]
        moe_layers = (layer for layer in model.modules() if isinstance(layer, MoE) and layer.router not in in_heads)
        self._options = {layer: layer.options for layer in moe_layers}
        self._layers, self._undo = layers, list[Callable[[], None]]()
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(seed)
            for layer in layers:
                self._adapt(layer, adapters, rank)
        for encoder in (part for part in model.modules() if isinstance(part, nn.TransformerEncoder)):
            self._set_until_merge(encoder, "use_nested_tensor", False)  # adapters cannot take those
        self._staged = [staged for layer in layers for staged in _adapters_of(layer)]
        _add_to_optimizer(groups, model, layers)
        self._solved: set[str] = set()
        self._begin(0)

    @property
    def unsolved(self) -> list[str]:
        """These tasks are still in training."""
        return [task for task in self.tasks if task not in self._solved]

    def step(self, solved: Iterable[str] = ()) -> bool:
        """Counts an optimizer step, and returns whether a new stage begins. A task that is solved stays so.

        All ranks call it together, and a task is solved once any of them says so.
        """
        self._require_adapters()
        if (loaded := max(staged.loaded_stage for staged in self._staged)) > self.stage:
            raise UserError(
                f"Stages.step: the model's weights are from stage {loaded}, and this is stage {self.stage}. To resume, "
                "load the state of Stages too. To begin again from those weights, merge them and make a new Stages."
            )
        # All of a dict's keys would count, whatever their values.
        if isinstance(solved, Mapping) or not isinstance(solved, Iterable):
            raise UserError(f"Stages.step: found a {type(solved).__name__}. Give a list of the solved tasks' names.")
        names = [solved] if isinstance(solved, str) else list(solved)
        for name in (name for name in names if name not in self.tasks):
            raise UserError(f"Stages.step: {name!r} is not one of the tasks. {suggest(str(name), self.tasks)}")
        flags_T = torch.tensor([task in names for task in self.tasks], dtype=torch.int32, device="cpu")
        flags = Ranks.world().max(flags_T, "the solved tasks").tolist()
        self._solved |= {task for task, flag in zip(self.tasks, flags, strict=True) if flag}
        self._steps += 1

        unsolved, adapters_left = len(self.unsolved), self._adapters - self.stage
        if not unsolved or not adapters_left or (self.stage == 0 and self._steps < self._min_steps):
            return False
        has_solved_enough = len(self._solved) - self._solved_before >= math.ceil(unsolved / adapters_left)
        if begins := has_solved_enough or self._steps >= self._max_steps:
            self._begin(self.stage + 1)
        return begins

    def state_dict(self) -> dict[str, Any]:
        """Holds only JSON's types. The adapters are in the model's state dict."""
        counts = {"stage": self.stage, "steps": self._steps, "solved_before": self._solved_before}
        return {"format": _FORMAT, "solved": [task for task in self.tasks if task in self._solved], **counts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._require_adapters()
        if missing := self.state_dict().keys() - state.keys():
            raise UserError(f"Stages: the state has no {min(missing)!r}. Give what `state_dict` returned.")
        require_known_format(state["format"], "The state of Stages", _FORMAT)
        if unknown := set(state["solved"]) - set(self.tasks):
            raise UserError(f"Stages: the state has the task {min(unknown)!r}. Give the same tasks as before.")
        if state["stage"] > self._adapters:
            raise UserError(f"Stages: the state is in stage {state['stage']}. Give the same `adapters` as before.")
        self._solved = set(state["solved"])
        self._begin(state["stage"])
        self._steps, self._solved_before = state["steps"], state["solved_before"]

    def merge(self) -> nn.Module:
        """Folds the adapters and scales into the weights, and returns the model, whose base can then train again."""
        self._require_adapters()
        for layer in self._layers:
            for staged, (_, matrix) in _adapters_of(layer).items():
                staged.merge_into(matrix)
        self._train_in(0)
        _remove_from_optimizer(self._optimizer, {weight for staged in self._staged for weight in staged.parameters()})
        for undo in self._undo:
            undo()
        self._staged = []
        return self._model

    def _require_adapters(self) -> None:
        if not self._staged:
            raise UserError("Stages: the adapters have been merged. Make a new Stages to go on.")

    def _adapt(self, layer: Any, adapters: int, rank: int) -> None:
        if is_experts(layer):
            sides = {side.attribute: side.matrix for side in stacked_weights(layer) if isinstance(side.matrix, Tensor)}
            layer.staged = nn.ModuleDict({name: StagedLora(matrix, adapters, rank) for name, matrix in sides.items()})
            if hasattr(layer, "config"):  # transformers' own implementations would ignore the adapters
                layer.forward = partial(experts_forward, layer)
                self._undo.append(partial(delattr, layer, "forward"))
        else:
            layer.staged = StagedLora(layer.weight, adapters, rank)
            self._set_until_merge(layer, "__class__", StagedLinear)
            # In evaluation, PyTorch's transformer layer reads the weights itself, unless one of its parts has a hook.
            self._undo.append(layer.register_forward_pre_hook(_do_nothing).remove)
        self._undo.append(partial(delattr, layer, "staged"))

    def _set_until_merge(self, module: nn.Module, name: str, value: object) -> None:
        self._undo.append(partial(setattr, module, name, getattr(module, name)))
        setattr(module, name, value)

    def _begin(self, stage: int) -> None:
        self.stage, self._steps, self._solved_before = stage, 0, len(self._solved)
        for staged in self._staged:
            staged.stage = stage
        self._train_in(stage)

    def _train_in(self, stage: int) -> None:
        trained = {weight for staged in self._staged for weight in staged.trained_in(stage)} if stage else {*self._base}
        for weight in (*self._base, *(weight for staged in self._staged for weight in staged.parameters())):
            if not weight.requires_grad_(weight in trained).requires_grad:
                weight.grad = None  # with any gradient, even zero, momentum and weight decay would move it
                self._optimizer.state.pop(weight, None)
        for layer, options in self._options.items():
            layer.options = replace(options, correction_rate=0.0) if stage else options


def _do_nothing(*_: object) -> None:
    pass


def _adaptable(model: nn.Module, in_heads: set[nn.Module], trained: Collection[Tensor]) -> Iterator[nn.Module]:
    """Leaves out routers, linear layers with code of their own, and weights that a merge would change for others."""
    routers = (block.router.module for block in find_blocks(model, any_storage=True) if block.router is not None)
    left_out = in_heads.union(*(router.modules() for router in routers))
    owners = Counter(weight for module in model.modules() for weight in module.parameters(recurse=False))
    for module in (module for module in model.modules() if module not in left_out):
        if is_experts(module):
            weights = [getattr(module, side.attribute) for side in stacked_weights(module)]
        else:
            weights = [module.weight] if type(module) in (nn.Linear, KernelLinear) else []
        if weights and all(weight in trained and owners[weight] == 1 for weight in weights):
            yield module


def _adapters_of(layer: Any) -> dict[StagedLora, tuple[Tensor, Tensor]]:
    """Each comes with the parameter that it adapts, and a view of that as [..., out, in]."""
    if not is_experts(layer):
        return {layer.staged: (layer.weight, layer.weight)}
    weights = {staged: getattr(layer, name) for name, staged in layer.staged.items()}
    return {staged: (weight, weight.mT if layer.is_transposed else weight) for staged, weight in weights.items()}


def _add_to_optimizer(groups: Mapping[Tensor, dict[str, Any]], model: nn.Module, layers: Sequence[nn.Module]) -> None:
    """A new group would be unknown to a scheduler of the learning rate."""
    names = {weight: name for name, weight in model.named_parameters()}
    for staged, (base, _) in (item for layer in layers for item in _adapters_of(layer).items()):
        group = groups[base]
        group["params"] += staged.parameters()
        if "param_names" in group:
            group["param_names"] += [names[weight] for weight in staged.parameters()]


def _remove_from_optimizer(optimizer: Optimizer, weights: set[Tensor]) -> None:
    for group in optimizer.param_groups:
        stays = [weight not in weights for weight in group["params"]]
        for key in {"params", "param_names"} & group.keys():
            group[key][:] = compress(group[key], stays)


def _check_parts(model: nn.Module, optimizer: object) -> None:
    # These two keep lists of the weights besides their parameter groups.
    if not isinstance(optimizer, Optimizer) or type(optimizer).__name__ in ("LBFGS", "ZeroRedundancyOptimizer"):
        raise UserError(f"Stages: found a {type(optimizer).__name__} as the optimizer. Give one such as AdamW or SGD.")
    if any(isinstance(module, LoraAdapter) for module in model.modules()):
        raise UserError("Stages: this model has adapters already. Merge them first.")
    if packed_weights(model):
        raise UserError("Stages: this model has quantised experts, which cannot train. Use add_lora.")
    # DistributedDataParallel sums only the gradients of the weights that trained when it was made.
    if Ranks.world().size > 1 and ((parallel := parallel_of(model)) is None or parallel.needs_all_ranks):
        raise UserError(
            "Stages: each rank needs a whole copy of the model. Call polymoe.parallelize(model) first, without "
            "splitting or sharding, and instead of DistributedDataParallel."
        )
