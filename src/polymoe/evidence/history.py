"""`History` holds all that a monitor has learnt so far, and reads and writes its stored form."""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Literal, NamedTuple, Self
from zipfile import BadZipFile

import numpy as np

from polymoe.errors import UserError
from polymoe.evidence.routing import Routing, RoutingWindows
from polymoe.evidence.sums import Array, Evidence
from polymoe.store.versioned import FORMAT, require_known_format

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
    def __init__(self, tasks: Sequence[str], groups: Sequence[Group], step: int = 0) -> None:
        self.tasks, self.groups = list(tasks), list(groups)
        self.cells = dict(zip(groups, spans([group.num_cells for group in groups]), strict=True))
        self.routed = [group for group in groups if group.kind == "experts"]
        self.evidence = Evidence(sum(group.num_cells for group in groups), len(tasks))
        self.windows = RoutingWindows(len(tasks), sum(group.num_experts for group in self.routed))
        self.step = step

    def add_step(self, counts_T2E: Array) -> None:
        """Every step brings its routing counts. A measured one also adds to `evidence`."""
        self.step += 1
        self.windows.add(counts_T2E)

    def by_layer(self, counts_T2E: Array) -> dict[str, Routing]:
        """Leaves out layers whose choices were not seen."""
        columns = spans([group.num_experts for group in self.routed])
        layers = {group.name: counts_T2E[..., span] for group, span in zip(self.routed, columns, strict=True)}
        return {name: Routing(counts) for name, counts in layers.items() if counts.any()}

    def arrays(self) -> dict[str, Array]:
        header = {"format": FORMAT, "step": self.step, "tasks": self.tasks, "groups": self.groups}
        return {
            "header": np.frombuffer(json.dumps(header).encode(), np.uint8),
            **{f"evidence.{name}": array for name, array in self.evidence.arrays().items()},
            **{f"routing.{name}": array for name, array in self.windows.arrays().items()},
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], source: object) -> Self:
        def section(prefix: str) -> dict[str, Array]:
            return {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}

        header = json.loads(arrays["header"].tobytes())
        require_known_format(header["format"], source)
        history = cls(header["tasks"], [Group(*group) for group in header["groups"]], header["step"])
        history.evidence.restore(section("evidence."))
        history.windows.restore(section("routing."))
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
