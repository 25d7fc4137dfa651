"""Task files to packed, task-labelled batches. docs/data.md gives the rules."""

from polymoe.data.mixture import Mixture, Sample, eval_samples
from polymoe.data.packing import IGNORE, Batch, microbatches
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
    "eval_samples",
    "microbatches",
    "prepare_tasks",
    "summarize",
]
