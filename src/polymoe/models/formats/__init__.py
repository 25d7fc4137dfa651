"""A model's files: transformers' checkpoints, PEFT's adapters and polymoe's native format.

`weight_files.py` reads and writes stored tensors, and `quantization.py` knows which of them make up a packed weight.
"""
