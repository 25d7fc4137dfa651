"""Gram matrices or scores in; task weights and sampling shares out.

Shape suffixes: T tasks, P tasks present, G halves (2T), C cells (experts, or 1).
"""
