"""A file or a hub data set to a stream of records."""

from polymoe.data.readers.source import open_source, read_prompts_file

__all__ = ["open_source", "read_prompts_file"]
