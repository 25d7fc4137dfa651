"""Task files to packed, task-labelled batches. docs/data.md gives the rules."""

from polymoe.data.batch import IGNORE, Batch
from polymoe.data.mixture import Mixture, Sample
from polymoe.data.packing import deal, microbatches
from polymoe.data.store import Example, TokenStore
from polymoe.data.summary import summarize
from polymoe.data.tasks import Task, prepare_tasks

__all__ = [
    "IGNORE",
    "Batch",
    "Example",
    "Mixture",
    "Sample",
    "Task",
    "TokenStore",
    "deal",
    "microbatches",
    "prepare_tasks",
    "summarize",
]
