"""A model's files: transformers' checkpoints, PEFT's adapters and polymoe's native format.

`weight_files.py` reads and writes stored weights, so a new way to store them starts there.
"""
