"""Says how the monitored model is spread over the ranks."""

from collections.abc import Callable
from typing import TypeVar

from torch import nn

from polymoe.errors import UserError
from polymoe.monitor.labels import MicrobatchLabels
from polymoe.nn.local_experts import local_experts
from polymoe.parallel.gradients import is_sharded
from polymoe.parallel.parallelize import parallel_of
from polymoe.parallel.state_dict import is_split
from polymoe.ranks.collectives import Ranks

T = TypeVar("T")


class RankLayout:
    """Without `parallelize`, every rank has a whole copy of the model."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        plans = set(map(parallel_of, model.modules())) - {None} if Ranks.world().size > 1 else set()
        if len(plans) > 1:
            raise UserError("Monitor: parts of this model were parallelized one by one. Parallelize it as a whole.")
        self.parallel = parallel = next(iter(plans), None)
        self.sharded_modules: list[nn.Module] = [] if not parallel or not parallel.sharding else parallel.sharding.units
        self.split = {module for module in model.modules() if local_experts(module) is not None}
        # Tensor ranks record the same examples, and may each compute their whole loss.
        self.tensor, self.data = (parallel.mesh.tensor, parallel.mesh.data) if parallel else (Ranks(), Ranks.world())
        self.loss_copies = parallel.loss_copies if parallel else 1
        self._split_blocks = {block.module for block in parallel.plan.blocks} if parallel and parallel.plan else set()
        if parallel is not None:
            parallel.reshard()  # an evaluation may have left gathered weights in their place
        self.check()

    def check(self) -> None:
        """Splitting and sharding change the weights under a catalog that was made before."""
        is_unknown = self.parallel is None and is_split(self._model)
        if is_unknown or (not self.sharded_modules and any(map(is_sharded, self._model.parameters()))):
            raise UserError(
                "Monitor: the model is split or sharded in a way that the monitor does not know of. Call "
                "polymoe.parallelize first, and then make the monitor, for the same module."
            )

    def weights(self) -> list[nn.Parameter]:
        """Gives the weights as the optimizer knows them, and not any gathered copies."""
        return list(self._model.parameters() if self.parallel is None else self.parallel.named_parameters().values())

    def trained(self) -> set[nn.Parameter]:
        return {weight for weight in self.weights() if weight.requires_grad}

    def holders(self, of_split_experts: bool) -> Ranks:
        """Returns the ranks that each have a part of the gradient of the same whole weights."""
        return self.parallel.mesh.replicas if self.parallel is not None and of_split_experts else Ranks.world()

    def here(self, labels: MicrobatchLabels) -> MicrobatchLabels:
        """Returns the labels of the tokens that the running module has on this rank."""
        sequence = None if self.parallel is None else self.parallel.sequence
        return labels if sequence is None or sequence.shape is None else labels.of_slice(sequence.shape, sequence.own)

    def is_inside_split_block(self, module: nn.Module) -> bool:
        return any(module is not block and module in set(block.modules()) for block in self._split_blocks)

    def needs_other_ranks(self, module: nn.Module) -> bool:
        """Says whether its `forward` communicates. If it is itself sharded, its weights are gathered before that."""
        return any(
            part in self.split
            or part in self._split_blocks
            or (part is not module and part in self.sharded_modules)
            or (isinstance(part, nn.SyncBatchNorm) and part.training and Ranks.world().size > 1)
            for part in module.modules()
        )

    def probe(self, run: Callable[[], T]) -> T:
        """Runs passes that only the monitor needs, on all ranks at once, and leaves no trace in the gradients."""
        if self.parallel is None:
            return run()
        # FSDP would sum zeros for every weight that trains.
        learning = self.trained()
        try:
            for weight in learning:
                weight.requires_grad_(False)
            with self.parallel.without_overlap():
                return self.parallel.call(run)
        finally:
            self.parallel.reshard()
            for weight in learning:
                weight.requires_grad_()
