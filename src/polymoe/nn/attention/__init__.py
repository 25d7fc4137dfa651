"""Causal attention within each document of a packed row, where documents may share their leading tokens."""

from polymoe.nn.attention.documents import Documents
from polymoe.nn.attention.tiled import attend

__all__ = ["Documents", "attend"]
