"""A model's files: transformers' checkpoints, PEFT's adapters and polymoe's own export."""
