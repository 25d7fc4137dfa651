"""What a job knows of its start. Every checkpoint keeps this, so that a run soon needs its source no more."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from polymoe.config import ModelConfig
from polymoe.models.formats.base_checkpoint import BaseCheckpoint
from polymoe.models.formats.peft_settings import find_file
from polymoe.store.checkpoints import Checkpoint
from polymoe.store.folder import RunFolder


class Source(Protocol):
    """It is the run or adapter that `model.path` names."""

    def verify(self, part: int, parts: int) -> None:
        """Checks its files and its base. Processes that see the same files may each take a part."""

    def fill(self, module: Any) -> None:
        """Gives its values to a newly built model. All ranks call this together."""

    def origin(self) -> tuple[list[int], BaseCheckpoint | None]:
        """Returns the tokens that end its answers, and what a full run has kept of its base for exports."""


@dataclass(frozen=True)
class Start:
    path: str  # of the source
    digest: str  # of its weights
    description: str
    settings: ModelConfig  # as if the job were on the source's own base
    output: Path  # the job's, from which the base is found if both move
    base_seed: int | None = None  # if frozen weights were drawn from it
    has_moved_biases: bool = False
    source: Source | None = None  # only until the job has a checkpoint

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "Start | None":
        if (record := checkpoint.state.get("base", {}).get("start")) is None:
            return None
        return cls(**record | {"settings": ModelConfig(**record["settings"]), "output": Path(record["output"])})

    def record(self) -> dict[str, Any]:
        values = {key: value for key, value in vars(self).items() if key != "source"}
        return values | {"settings": self.settings.model_dump(mode="json"), "output": str(self.output)}


def is_run(path: str) -> bool:
    """A model or an adapter stays one, also with a `run.json` in its folder."""
    if not Path(path).is_absolute() or find_file(path, CONFIG_NAME) or is_adapter(path):
        return False
    return RunFolder(Path(path)).is_run()


def is_adapter(path: str) -> bool:
    return find_file(path, ADAPTER_CONFIG_NAME) is not None


def is_start(path: str) -> bool:
    """Tells a run or an adapter from a model. `path` is absolute, or a hub name."""
    return is_run(path) or is_adapter(path)
