"""Everything that can be set on the layer. docs/layer.md defines each option."""

from collections.abc import Sequence
from dataclasses import dataclass

from polymoe.kernels import ActivationLike


@dataclass(frozen=True)
class Options:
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
