"""Files or a hub data set to a stream of records."""

from polymoe.data.readers.files import files_on_disk, find_files, is_read_from
from polymoe.data.readers.source import Source, open_prompts, open_source

__all__ = ["Source", "files_on_disk", "find_files", "is_read_from", "open_prompts", "open_source"]
