"""Processes, with no model: collectives, launch, logs and failing together. All of it also works in one process."""
