"""A complete MoE layer: a router chooses, a dispatcher delivers, and experts compute.

Shape suffixes: N tokens, K choices a token, E experts, H hidden size, G groups of experts, P pools, M places in a
pool, R rows. A pool is the set of experts open to one task or token type; by default there is one, of all experts.
"""

from polymoe.nn.moe.layer import MoE
from polymoe.nn.moe.routers import Routers

__all__ = ["MoE", "Routers"]
