"""The layer's options. Those that are out of range, contradict each other or would be ignored are refused."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, NoReturn

from torch import nn

from polymoe.errors import UserError, suggest
from polymoe.kernels import ActivationLike
from polymoe.kernels.activations import NAMED
from polymoe.kernels.function import BACKENDS

_COUNTS = ("hidden_size", "expert_size", "num_experts", "top_k", "shared_expert_size", "groups", "top_groups")
_POSITIVE = ("scale", "correction_rate", "capacity_factor", "eval_capacity_factor")
_COEFFICIENTS = ("balance_coefficient", "z_coefficient", "orthogonality_coefficient")
_CHOICES = {
    "scores": ("softmax", "sigmoid"),
    "balance_scope": ("step", "microbatch", "example"),
    "backend": ("auto", "reference", *BACKENDS),
    "activation": tuple(NAMED),
}
# Each option on the left does nothing unless one of those on the right is set.
_NEEDS = {
    "gate_shared_expert": ("shared_expert_size",),
    "correction_rate": ("correction_bias",),
    "groups": ("top_groups",),
    "top_groups": ("groups",),
    "batch_priority": ("capacity_factor", "eval_capacity_factor"),
    "orthogonality_per_group": ("groups", "one_per_group"),
}
_POOLS = ("experts_by_type", "experts_by_task")
_OF_THE_ROUTER = ("scores", "normalize", "scale", "correction_bias", "groups", "one_per_group", *_POOLS)


@dataclass(frozen=True)
class Options:
    """docs/reference/moe-layer.md defines each option."""

    hidden_size: int
    expert_size: int | None
    num_experts: int
    top_k: int

    activation: ActivationLike = "swiglu"
    expert_bias: bool = False
    shared_expert_size: int | None = None
    gate_shared_expert: bool = False
    backend: str = "auto"
    recompute: bool = False

    scores: str = "softmax"
    normalize: bool | None = None
    scale: float = 1.0
    correction_bias: bool = False
    correction_rate: float = 0.001
    groups: int | None = None
    top_groups: int | None = None
    one_per_group: bool = False
    experts_by_type: Sequence[Sequence[int]] | None = None
    experts_by_task: Sequence[Sequence[int]] | None = None

    capacity_factor: float | None = None
    eval_capacity_factor: float | None = None
    batch_priority: bool = False

    balance_coefficient: float = 0.01
    balance_scope: str = "step"
    z_coefficient: float = 0.0
    orthogonality_coefficient: float = 0.0
    orthogonality_per_group: bool = False

    @property
    def normalizes(self) -> bool:
        return self.top_k > 1 if self.normalize is None else self.normalize

    @property
    def num_groups(self) -> int:
        return self.top_k if self.one_per_group else self.groups or 1

    @property
    def has_losses(self) -> bool:
        return bool(self.balance_coefficient or self.z_coefficient or self.orthogonality_coefficient)


_DEFAULTS = {field.name: field.default for field in fields(Options)}
_FLAGS = [name for name, default in _DEFAULTS.items() if isinstance(default, bool)] + ["normalize"]


class OptionError(UserError):
    """It keeps the parts of its message, for a caller that knows the layer and its options by other names."""

    def __init__(self, option: str, detail: str) -> None:
        super().__init__(f"MoE: found {option}={detail}")
        self.option, self.detail = option, detail

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return type(self), (self.option, self.detail)


def read_options(given: dict[str, Any]) -> Options:
    for name, value in given.items():
        if name not in _DEFAULTS:
            raise UserError(f"MoE: found the unknown option {name!r}. {suggest(name, _DEFAULTS)}")
        if not (value is None and (_DEFAULTS[name] is None or name == "expert_size")):
            _check_value(name, value, given["num_experts"])
    options = Options(**given)
    _check_combinations(options)
    return options


def _refuse(options: Options, name: str, problem: str) -> NoReturn:
    raise OptionError(name, f"{getattr(options, name)!r}{problem}")


def _is_set(options: Options, name: str) -> bool:
    return getattr(options, name) != _DEFAULTS[name]


def _is_a(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _check_value(name: str, value: Any, num_experts: int) -> None:
    fix = None
    if name in _COUNTS and not (_is_a(value, Integral) and value > 0):
        fix = "Give a positive integer."
    elif name in _POSITIVE and not (_is_a(value, Real) and 0 < value < math.inf):
        fix = "Give a positive number."
    elif name in _COEFFICIENTS and not (_is_a(value, Real) and 0 <= value < math.inf):
        fix = "Give a number of at least 0."
    elif name in _FLAGS and not isinstance(value, bool):
        fix = "Give True or False."
    elif name in _CHOICES and value not in _CHOICES[name] and not (name == "activation" and callable(value)):
        fix = suggest(str(value), _CHOICES[name])
    elif name in _POOLS and not (
        isinstance(value, Sequence) and value and all(_are_ids(v, num_experts) for v in value)
    ):
        fix = f"Give a list of different expert ids below {num_experts} for each, such as [[0, 1], [2, 3]]."
    if fix:
        raise OptionError(name, f"{value!r}. {fix}")


def _are_ids(ids: Any, num_experts: int) -> bool:
    in_range = isinstance(ids, Sequence) and all(_is_a(one, Integral) and 0 <= one < num_experts for one in ids)
    return in_range and len(set(ids)) == len(ids)


def _check_combinations(options: Options) -> None:
    for name, needed in _NEEDS.items():
        if _is_set(options, name) and not any(_is_set(options, other) for other in needed):
            _refuse(options, name, f", which does nothing alone. Set {' or '.join(needed)} too.")
    if options.orthogonality_per_group and not options.orthogonality_coefficient:
        _refuse(options, "orthogonality_per_group", ", but that loss is off. Set orthogonality_coefficient too.")
    if options.top_k > options.num_experts:
        _refuse(options, "top_k", f" with {options.num_experts} experts. Lower it, or add experts.")
    if options.normalize and options.top_k == 1:
        _refuse(
            options, "normalize", " with top_k=1: every weight would be 1, so the router cannot learn. Leave it out."
        )
    if options.one_per_group and options.groups:
        _refuse(options, "groups", " with one_per_group, which makes top_k groups itself. Choose one of them.")
    if isinstance(options.activation, nn.Module):
        _refuse(options, "activation", ". Give a name or a plain function, or put the module in experts of your own.")


def check_pools(options: Options, pools: Mapping[str, Sequence[int]]) -> None:
    """`pools` has each pool's experts by its name."""
    for name, members in pools.items():
        if len(members) < options.top_k:
            _refuse(options, "top_k", f", but {name} has {len(members)} experts. Lower it, or give {name} more.")
    if unused := sorted(set(range(options.num_experts)).difference(*pools.values())):
        _refuse(options, "num_experts", f", but no task or type may use experts {unused}. List them, or lower it.")
    if options.groups or options.one_per_group:
        _check_groups(options, sorted({len(members) for members in pools.values()}))


def _check_groups(options: Options, sizes: list[int]) -> None:
    name = "one_per_group" if options.one_per_group else "groups"
    if len(sizes) > 1:
        _refuse(options, name, f" with sets of {sizes} experts. Give every task or type equally many.")
    per_group, left_over = divmod(sizes[0], options.num_groups)
    if left_over:
        _refuse(options, name, f", but {sizes[0]} experts make no {options.num_groups} equal groups. Use a multiple.")
    if per_group == 1:
        _refuse(options, name, " with one expert in each group, which leaves nothing to choose. Add experts.")
    if options.top_groups and not options.top_k <= options.top_groups * per_group <= sizes[0]:
        least = math.ceil(options.top_k / per_group)
        _refuse(options, "top_groups", f". With top_k={options.top_k}, give {least} to {options.groups}.")


def check_parts(options: Options, router: object, experts: object) -> None:
    """The options of a built-in part would be ignored by the part that replaces it."""
    if router is not None:
        if not isinstance(router, nn.Module):
            raise UserError(f"MoE: found router={router!r}. Give an nn.Module.")
        for name in filter(lambda name: _is_set(options, name), _OF_THE_ROUTER):
            _refuse(options, name, ", an option of the built-in router, beside your own. Leave one of them out.")
        if options.orthogonality_coefficient and getattr(getattr(router, "weight", None), "ndim", 0) != 2:
            _refuse(options, "orthogonality_coefficient", ", but the router has no matrix `weight`. Add one.")
    if (experts is None) == (options.expert_size is None):
        given = "no experts" if experts is None else "experts"
        _refuse(options, "expert_size", f" and {given} of your own. Give exactly one of expert_size and experts.")
    if experts is None:
        return
    for name in ("backend",) if options.shared_expert_size else ("backend", "activation", "expert_bias"):
        if _is_set(options, name):
            _refuse(options, name, ", an option of the built-in experts, beside your own. Leave one of them out.")
    modules = list(experts) if isinstance(experts, Sequence | nn.ModuleList) else None
    if not all(isinstance(module, nn.Module) for module in ([experts] if modules is None else modules)):
        raise UserError(f"MoE: found experts={experts!r}. Give a list of modules, or one module for all experts.")
    if modules is not None and len(modules) != options.num_experts:
        _refuse(options, "num_experts", f" and {len(modules)} modules in experts. Make them agree.")
