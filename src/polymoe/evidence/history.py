"""`History` holds all that a monitor has learnt so far, and reads and writes its stored form."""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Literal, NamedTuple, Self
from zipfile import BadZipFile

import numpy as np

from polymoe.errors import UserError
from polymoe.evidence.prefix import PrefixSums
from polymoe.evidence.routing import Routing, RoutingWindows
from polymoe.evidence.sums import Array, Evidence, in_section, section
from polymoe.store.versioned import require_known_format

# Format 1 set no prefix apart.
FORMAT = 2

Kind = Literal["experts", "layer", "router", "shared", "input", "module"]


class Group(NamedTuple):
    """A group has one Gram matrix, or one for each expert."""

    name: str  # as in `named_modules()`
    kind: Kind
    layer: int | None = None  # its place among the model's MoE layers
    num_experts: int = 0

    @property
    def num_cells(self) -> int:
        return max(self.num_experts, 1)


def spans(sizes: Iterable[int]) -> list[slice]:
    return [slice(start, end) for start, end in pairwise(accumulate(sizes, initial=0))]


class History:
    """With `has_prefix`, `evidence` and `windows` are of the tasks' own tokens, and `prefix` has the rest."""

    def __init__(self, tasks: Sequence[str], groups: Sequence[Group], step: int = 0, has_prefix: bool = False) -> None:
        self.tasks, self.groups = list(tasks), list(groups)
        self.cells = dict(zip(groups, spans([group.num_cells for group in groups]), strict=True))
        self.routed = [group for group in groups if group.kind == "experts"]
        self.evidence = Evidence(sum(group.num_cells for group in groups), len(tasks))
        num_experts = sum(group.num_experts for group in self.routed)
        self.windows = RoutingWindows(len(tasks), 2, num_experts)
        self.prefix = PrefixSums(len(tasks), num_experts) if has_prefix else None
        self.includes_prefix = False  # see `Diagnosis`
        self.step = step

    @property
    def overall(self) -> list[Group]:
        """These groups stand for the model: all its MoE layers, or without any the first group."""
        return [group for group in self.groups if group.kind == "layer"] or self.groups[:1]

    def add_step(self, counts_T2E: Array) -> None:
        """Every step brings its routing counts. A measured one also adds to `evidence`."""
        self.step += 1
        self.windows.add(counts_T2E)

    def by_layer(self, counts_T2E: Array, prefix_counts_E: Array | None = None) -> dict[str, Routing]:
        """Leaves out layers whose choices were not seen."""
        columns = spans([group.num_experts for group in self.routed])
        return {
            group.name: Routing(counts_T2E[..., span], 0 if prefix_counts_E is None else prefix_counts_E[span])
            for group, span in zip(self.routed, columns, strict=True)
            if counts_T2E[..., span].any()
        }

    def arrays(self) -> dict[str, Array]:
        header = {"format": FORMAT, "step": self.step, "tasks": self.tasks, "groups": self.groups}
        header |= {"has_prefix": self.prefix is not None, "includes_prefix": self.includes_prefix}
        return {
            "header": np.frombuffer(json.dumps(header).encode(), np.uint8),
            **in_section("evidence", self.evidence.arrays()),
            **in_section("routing", self.windows.arrays()),
            **in_section("prefix", self.prefix.arrays() if self.prefix else {}),
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], source: object) -> Self:
        header = json.loads(arrays["header"].tobytes())
        require_known_format(header["format"], source, FORMAT)
        if header["format"] == 1:
            header |= {"has_prefix": False, "includes_prefix": True}
        history = cls(
            header["tasks"], [Group(*group) for group in header["groups"]], header["step"], header["has_prefix"]
        )
        history.includes_prefix = header["includes_prefix"]
        history.evidence.restore(section("evidence", arrays))
        history.windows.restore(section("routing", arrays))
        if history.prefix:
            history.prefix.restore(section("prefix", arrays))
        return history

    def save(self, path: Path) -> None:
        with path.open("wb") as file:
            np.savez(file, **self.arrays())  # type: ignore[arg-type]

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
                return cls.from_arrays(arrays, path)
        except UserError:
            raise
        except (BadZipFile, EOFError, ValueError, KeyError, TypeError):
            raise UserError(f"{path}: damaged. Restore it from a copy.") from None
