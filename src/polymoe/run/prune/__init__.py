"""`polymoe prune`: a smaller model for the tasks of a config. `prune.py` reads from top to bottom."""
