"""Task files to packed, task-labelled batches. docs/reference/data.md gives the rules."""

from polymoe.data.batch import IGNORE, Batch
from polymoe.data.mixture import EpochMixture, Mixture, Sample
from polymoe.data.packing import deal, microbatches
from polymoe.data.summary import summarize
from polymoe.data.tasks import Task, prepare_tasks
from polymoe.data.token_store import Example, TokenStore

__all__ = [
    "IGNORE",
    "Batch",
    "EpochMixture",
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
