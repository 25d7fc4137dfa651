"""Exact evaluation of any model with any metric, on any number of ranks. docs/evaluation.md gives the rules."""
