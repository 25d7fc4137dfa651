"""Saves and loads checkpoints, and decides whether a config may resume from one."""
