"""Modules and losses for MoE blocks, whether transformers' or anyone else's."""
