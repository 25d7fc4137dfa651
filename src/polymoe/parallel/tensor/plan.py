"""Reads a transformers model's `tp_plan`, and refuses a model that it cannot split. It needs no weights."""

import inspect
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from polymoe.errors import UserError
from polymoe.nn.linear import KernelLinear
from polymoe.nn.lora import LoraAdapter, LoraLinear
from polymoe.parallel.mesh import divisors
from polymoe.parallel.splitting import all_blocks


class Style(NamedTuple):
    dim: int  # of the weight [out, in], along which it is split
    is_whole_inside: bool = False  # the block's own code gets all the outputs, or gives all the inputs

    def weights_of(self, linear: nn.Module) -> dict[str, nn.Parameter]:
        """Returns those that are split. An adapter's other factor is not, nor is a bias of results that add up."""
        names = ("weight", "lora.a") if self.dim else ("weight", "bias", "lora.b")
        return {name: weight for name, weight in linear.named_parameters() if name in names}


_STYLES = {
    "colwise": Style(0),
    "colwise_gather_output": Style(0, True),
    "rowwise": Style(1),
    "rowwise_split_input": Style(1, True),
}
# These only ask for a sum of gradients over the ranks, which every weight that is not split gets anyway.
_REPLICATED = ("replicated_with_grad_allreduce", "mla_kv_a_proj")
# With these settings, DeepSeek-V4 and Gemma 4 hand their layers more by token than the hidden state that is cut.
_BESIDE_THE_TOKENS = ("hc_mult", "hidden_size_per_layer_input")


class BlockPlan(NamedTuple):
    """A block is a module that runs on all a microbatch's tokens, such as attention. It may have nothing to split."""

    name: str
    module: nn.Module
    styles: dict[nn.Linear, Style]


class TensorPlan(NamedTuple):
    model: nn.Module
    body: nn.Module
    layers: list[nn.Module]
    blocks: list[BlockPlan]

    @property
    def styles(self) -> dict[nn.Linear, Style]:
        return {linear: style for block in self.blocks for linear, style in block.styles.items()}

    @property
    def split_weights(self) -> set[nn.Parameter]:
        return {weight for linear, style in self.styles.items() for weight in style.weights_of(linear).values()}


def read_plan(model: nn.Module, parts: int, place: str) -> TensorPlan:
    return _Reader(model, parts, place).plan()


class _Reader:
    def __init__(self, model: nn.Module, parts: int, place: str) -> None:
        self._parts, self._place = parts, place
        self._model: Any = next((part for part in model.modules() if "tp_plan" in dir(type(part))), model)
        self._names = {module: name for name, module in self._model.named_modules()}
        moe = all_blocks(model)
        self._routed = {
            module
            for block in moe
            for part in (block.experts, block.router)
            if part
            for module in part.module.modules()
        }
        self._moe_layers = {block.layer.module for block in moe if block.layer}

    def plan(self) -> TensorPlan:
        styles = self._styles()
        bodies = (part for part in self._names if isinstance(getattr(part, "layers", None), nn.ModuleList))
        body: Any = next((part for part in bodies if not styles.keys().isdisjoint(part.layers.modules())), None)
        if body is None:
            raise self._refusal("has no tp_plan for its layers")
        for key in (key for key in _BESIDE_THE_TOKENS if getattr(body.config, key, None)):
            raise self._refusal(f"gives its layers more than one hidden state for each token, by {key}")
        blocks = [block for layer in body.layers for block in self._blocks(layer, styles)]
        placed = {linear for block in blocks for linear in block.styles}
        for module in body.layers.modules():
            if module in styles and module not in placed:
                raise self._refusal(f"splits {self._names[module]} outside any attention or dense block")
        for block in blocks:
            self._check(block, styles)
        return TensorPlan(self._model, body, list(body.layers), blocks)

    def _styles(self) -> dict[nn.Module, str]:
        """The routed experts are left to expert parallelism."""
        plan = getattr(self._model, "tp_plan", None) or {}
        found = {module: plan.get(re.sub(r"\.\d+\b", ".*", name)) for module, name in self._names.items()}
        return {m: style for m, style in found.items() if style and style not in _REPLICATED and m not in self._routed}

    def _blocks(self, module: nn.Module, styles: dict[nn.Module, str]) -> Iterator[BlockPlan]:
        for child in module.children():
            if child in self._routed:
                continue
            planned: dict[Any, Any] = {part: _STYLES.get(styles[part]) for part in child.children() if part in styles}
            if child in self._moe_layers or isinstance(child, nn.ModuleList):
                yield from self._blocks(child, styles)
            elif planned or (module not in self._moe_layers and not _is_token_wise(child)):
                yield BlockPlan(self._names[child], child, planned)

    def _check(self, block: BlockPlan, styles: dict[nn.Module, str]) -> None:
        for linear, style in block.styles.items():
            if style is None:
                raise self._refusal(f"splits {self._names[linear]} as {styles[linear]!r}, which polymoe does not know")
            if type(linear) not in (nn.Linear, KernelLinear, LoraLinear):
                kind = f"{type(linear).__module__}.{type(linear).__name__}"
                raise self._refusal(
                    f"has a {kind} at {self._names[linear]}, which is neither an nn.Linear nor from add_lora"
                )
        kinds = list(block.styles.values())
        has_own_heads = _STYLES["colwise"] in kinds
        if has_own_heads != (_STYLES["rowwise"] in kinds) or sum(style.dim for style in kinds) > 1:
            raise self._refusal(f"has a tp_plan whose columns and rows do not pair up in {block.name}")
        if has_own_heads and "Attention" in type(block.module).__name__:
            heads = _count_heads(block)
            self._require_divisible(heads, "attention heads")
            self._require_divisible(heads // getattr(block.module, "num_key_value_groups", 1), "key-value heads")
        for linear, style in block.styles.items():
            side = "inputs" if style.dim else "outputs"
            self._require_divisible(linear.weight.shape[style.dim], f"{side} of {self._names[linear]}")

    def _require_divisible(self, size: int, what: str) -> None:
        if size % self._parts:
            raise UserError(
                f"{self._place}: found {self._parts}, which does not divide the {size} {what}. Choose from "
                f"{divisors(size)}."
            )

    def _refusal(self, reason: str) -> UserError:
        name = type(self._model).__name__
        return UserError(
            f"{self._place}: found {self._parts}, but {name} {reason}. Use 1, and spread its weights with "
            "the settings `experts` and `shard`."
        )


def _count_heads(attention: BlockPlan) -> int:
    """The config would not do, since it may give each layer another number."""
    module = attention.module
    width = next(linear.in_features for linear, style in attention.styles.items() if style.dim)
    return getattr(module, "num_heads", 0) or width // getattr(module, "v_head_dim", getattr(module, "head_dim", 1))


def _is_token_wise(module: nn.Module) -> bool:
    """It recognises norms and MLPs. Any other module may mix tokens, so it gets them all."""
    owners = [part for part in module.modules() if list(part.parameters(recurse=False))]
    is_mlp = all(isinstance(part, nn.Linear | LoraAdapter) for part in owners)
    takes_only_tokens = len(inspect.signature(module.forward).parameters) == 1
    return "Norm" in type(module).__name__ or (is_mlp and takes_only_tokens)
