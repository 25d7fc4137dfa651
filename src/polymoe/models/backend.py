"""polymoe as an implementation of transformers' experts interface."""

from transformers.integrations.moe import ExpertsInterface

from polymoe.nn.stacked_experts import IMPLEMENTATION, experts_forward


def register() -> None:
    """Makes `experts_implementation="polymoe"` available to transformers models. It changes no other model."""
    ExpertsInterface.register(IMPLEMENTATION, experts_forward)
