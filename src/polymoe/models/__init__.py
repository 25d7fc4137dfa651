"""Everything that knows transformers or PEFT's file format."""
