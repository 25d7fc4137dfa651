"""Everything that knows transformers, PEFT or the layout of a model's files."""
