"""The ways to hide an exchange, and which of them apply at the moment."""

from collections.abc import Sequence

from polymoe.errors import UserError, suggest
from polymoe.parallel.pairing import Pairing
from polymoe.parallel.routes import MAX_CHUNKS

HIDING = ("shared", "chunks", "weights", "paired")
KINDS = (*HIDING, "resend")
# An expert's part of a chunk needs this many rows and multiply-adds, or a fast link loses more than a slow one gains.
_MIN_ROWS, _MIN_WORK = 512, 1 << 28
# Where only a step's first and last microbatch are chunked, smaller chunks cost as little.
_MIN_ROWS_AT_ENDS, _MIN_WORK_AT_ENDS = 96, 1 << 25


class Overlap:
    """One for all layers of a model."""

    def __init__(self, setting: str | Sequence[str], shard: bool, place: str) -> None:
        names = {setting} if isinstance(setting, str) else set(setting)
        for name in names - {"auto", "none", *KINDS}:
            raise UserError(f"{place}: found {name!r}. {suggest(str(name), ['auto', 'none', *KINDS])}")
        if "none" in names and len(names) > 1:
            raise UserError(f"{place}: found 'none' beside other kinds. Give it alone.")
        self._place, self._asked = place, names & set(KINDS)
        self._kinds = self._asked | set(HIDING if "auto" in names else ())
        if shard:
            self.rule_out_pairing("sharding, which holds a layer's whole weights for one pass at a time")
        self.pairing = Pairing()
        self.is_suspended = False
        self.paired_passes = 0  # of the two of the microbatch that is running

    def uses(self, kind: str) -> bool:
        return kind in self._kinds and not self.is_suspended

    def chunks(self, rows_per_expert: float, expert_size: int) -> int:
        if not self.uses("chunks"):
            return 1
        most = min(rows_per_expert / _MIN_ROWS, rows_per_expert * expert_size / _MIN_WORK)
        fitting = MAX_CHUNKS if most >= MAX_CHUNKS else 2 if most >= 2 else 1
        halves_fit = rows_per_expert >= 2 * max(_MIN_ROWS_AT_ENDS, _MIN_WORK_AT_ENDS / max(expert_size, 1))
        if "chunks" in self._asked or (self.paired_passes == 1 and halves_fit):
            return max(fitting, 2)
        return 1 if self.paired_passes == 2 else fitting

    def rule_out_pairing(self, reason: str) -> None:
        if "paired" in self._asked:
            raise UserError(f"{self._place}: 'paired' cannot work with {reason}. Leave it out, or use 'auto'.")
        self._kinds.discard("paired")

    def rule_out_recomputation(self) -> None:
        self.rule_out_pairing("recomputation, which would run two forward passes through one layer at once")
