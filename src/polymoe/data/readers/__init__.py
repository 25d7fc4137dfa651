"""A file or a hub data set to a stream of records."""

from polymoe.data.readers.prompts_file import read_prompts_file
from polymoe.data.readers.source import open_source

__all__ = ["open_source", "read_prompts_file"]
