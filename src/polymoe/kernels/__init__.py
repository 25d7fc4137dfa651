"""Tensors in, tensors out: the routed experts of an MoE layer, behind one interface.

Shape suffixes: N tokens, K choices a token, E experts, G groups, H hidden size, I expert width, P width before the
activation (2I when gated, else I), L LoRA rank, R rows. A row is one (token, choice) pair.
"""

from polymoe.kernels.activations import ActivationLike
from polymoe.kernels.arguments import GradientFactors, GradientSink, LoraFactors, RowContext
from polymoe.kernels.interface import experts

__all__ = ["ActivationLike", "GradientFactors", "GradientSink", "LoraFactors", "RowContext", "experts"]
