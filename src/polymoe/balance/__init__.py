"""Turns Gram matrices or scores into task weights and sampling shares.

Shape suffixes: T tasks, P tasks present, C cells (experts, or 1).
"""
