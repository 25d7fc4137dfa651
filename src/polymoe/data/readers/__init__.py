"""A file or a hub data set to a stream of records."""

from polymoe.data.readers.source import Source, open_source

__all__ = ["Source", "open_source"]
