"""Estimates a run's memory and disk before it loads weights."""
