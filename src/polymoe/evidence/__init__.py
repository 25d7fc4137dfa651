"""Keeps what a monitor has learnt over steps, and derives intervals, verdicts and findings. It needs no torch.

Words and shape suffixes are those of `polymoe.monitor`.
"""
