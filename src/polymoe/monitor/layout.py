"""What follows for the monitor from the way a model lies on the ranks."""

from collections.abc import Callable
from typing import TypeVar

from torch import nn

from polymoe.errors import UserError
from polymoe.nn.share import share_of
from polymoe.parallel.gradients import is_sharded
from polymoe.parallel.plan import parallel_of
from polymoe.parallel.ranks import Ranks

T = TypeVar("T")


class Layout:
    """Without `parallelize`, every rank has a whole copy of the model."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        plans = set(map(parallel_of, model.modules())) - {None} if Ranks.world().size > 1 else set()
        if len(plans) > 1:
            raise UserError("Monitor: parts of this model were parallelized one by one. Parallelize it as a whole.")
        self.parallel = parallel = next(iter(plans), None)
        self.sharded_units: list[nn.Module] = [] if not parallel or not parallel.sharding else parallel.sharding.units
        self.split = {module for module in model.modules() if share_of(module) is not None}
        if parallel is not None:
            parallel.named_parameters()  # an evaluation may have left gathered weights in their place
        self.check()

    def check(self) -> None:
        """Splitting and sharding change the weights under a catalog that was made before."""
        is_split = self.parallel is None and any(map(share_of, self._model.modules()))
        if is_split or (not self.sharded_units and any(map(is_sharded, self._model.parameters()))):
            raise UserError(
                "Monitor: the model is split or sharded in a way that the monitor does not know of. Call "
                "polymoe.parallelize first, and then make the monitor, for the same module."
            )

    def holders(self, is_split: bool) -> Ranks:
        """The ranks that each have a part of the gradient of the same weights."""
        return self.parallel.mesh.replicas if self.parallel is not None and is_split else Ranks.world()

    def needs_other_ranks(self, module: nn.Module) -> bool:
        """Whether its `forward` communicates. A unit's own weights are gathered before that."""
        return any(
            part in self.split
            or (part is not module and part in self.sharded_units)
            or (isinstance(part, nn.SyncBatchNorm) and part.training and Ranks.world().size > 1)
            for part in module.modules()
        )

    def probe(self, run: Callable[[], T]) -> T:
        """Runs passes of the monitor's own, on all ranks at once, and leaves no trace in the gradients."""
        if self.parallel is None:
            return run()
        # FSDP would sum zeros for every weight that trains.
        learning = [weight for weight in self.parallel.named_parameters().values() if weight.requires_grad]
        try:
            for weight in learning:
                weight.requires_grad_(False)
            with self.parallel.without_overlap():
                return self.parallel.call(run)
        finally:
            self.parallel.named_parameters()
            for weight in learning:
                weight.requires_grad_()
