"""Task files to packed, task-labelled batches. docs/reference/data.md gives the rules.

Names are imported on first use, so that `polymoe.data.check` finds a mistake in a file without waiting for torch.
"""

from typing import TYPE_CHECKING

from polymoe import lazy

if TYPE_CHECKING:
    from polymoe.data.batch import IGNORE as IGNORE
    from polymoe.data.batch import Batch as Batch
    from polymoe.data.mixture import EpochMixture as EpochMixture
    from polymoe.data.mixture import Mixture as Mixture
    from polymoe.data.mixture import Sample as Sample
    from polymoe.data.packing import deal as deal
    from polymoe.data.packing import microbatches as microbatches
    from polymoe.data.summary import summarize as summarize
    from polymoe.data.tasks import Task as Task
    from polymoe.data.tasks import prepare_tasks as prepare_tasks
    from polymoe.data.token_store import Example as Example
    from polymoe.data.token_store import TokenStore as TokenStore

_HOMES = {
    "IGNORE": "batch",
    "Batch": "batch",
    "EpochMixture": "mixture",
    "Mixture": "mixture",
    "Sample": "mixture",
    "deal": "packing",
    "microbatches": "packing",
    "summarize": "summary",
    "Task": "tasks",
    "prepare_tasks": "tasks",
    "Example": "token_store",
    "TokenStore": "token_store",
}
__all__ = list(_HOMES)
__getattr__ = lazy.importing_on_use(globals(), _HOMES)
