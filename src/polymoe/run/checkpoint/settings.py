"""What a run's defaults came to. It keeps those values when it resumes, whatever the defaults are by then."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

from polymoe.config import Config, load_config
from polymoe.config.load import keeping_left_out
from polymoe.run.checkpoint.format1 import changed_defaults, former_meanings
from polymoe.store.checkpoints import Checkpoint
from polymoe.store.folder import RunFolder

Values = dict[str, Any]  # nested, as in a config

# Adding such a section asks for another run, so its absence is no default to keep.
_SECTIONS = ("lora", "moe", "upcycle", "generate")
# These go by the machine on which the run resumes, and by the memory that it is given there.
_CHOSEN_AGAIN = (("output",), ("cache",), ("train", "device"), ("monitor", "mode"))
# What `auto` came to is kept only while it fits, which the forecast decides.
_MICROBATCH = ("train", "microbatch_tokens")
# These decide what examples a task has.
_OF_EXAMPLES = (("tasks",), ("train", "seq_len"), ("eval", "max_examples"))
_OPEN = (None, "auto")


@dataclass(frozen=True)
class Settings:
    """`config` is as it was given at the start. `defaults` has a value for each key that was left out, or `auto`."""

    config: Values
    defaults: Values

    @classmethod
    def given(cls, config: Config) -> "Settings":
        values, given = config.model_dump(mode="json"), config.model_dump(mode="json", exclude_unset=True)
        return cls(values, _left_out(values, given))

    @classmethod
    def read(cls, folder: RunFolder, checkpoint: Checkpoint, now: Config) -> "Settings":
        """`now` says where the data is today."""
        if (saved := checkpoint.settings) is not None:
            return cls(load_config(saved["config"]).model_dump(mode="json"), saved["defaults"])
        config = load_config(folder.config)
        defaults = _merged(changed_defaults(config), former_meanings(config, folder, now.tasks, folder.log))
        return cls(config.model_dump(mode="json"), defaults)

    @property
    def precision(self) -> str:
        """Returns the one that the run trains in. It is `auto` only for a run of format 1 on a GPU."""
        given = self.config["train"]["precision"]
        return self.defaults.get("train", {}).get("precision", given) if given == "auto" else given

    @property
    def chosen_microbatch(self) -> int | None:
        """Returns what `train.microbatch_tokens: auto` came to, if the run has that setting."""
        value = _at(self.defaults, _MICROBATCH)
        return value if _at(self.config, _MICROBATCH) == "auto" and isinstance(value, int) else None

    def continued(self, config: Config) -> "Settings":
        """Returns the settings of this run as it resumes with `config`, which may have changed what is free to."""
        return Settings(self.as_given(config), _merged(Settings.given(config).defaults, self._fixed_defaults()))

    def resolving(self, found: Values) -> "Settings":
        """Takes from `found` what each `auto` and each null came to."""
        chosen = _selected(found, lambda path: _at(self.config, path) in _OPEN)
        return Settings(self.config, _merged(self.defaults, chosen))

    def of_examples(self) -> "Settings":
        """Keeps what `eval`, `predict` and `inspect` need. The precision, and whether to generate, are up to them."""

        def is_kept(path: tuple[str, ...]) -> bool:
            return path[-1] not in _SECTIONS and any(path[: len(start)] == start for start in _OF_EXAMPLES)

        return Settings(self.config, _selected(self.defaults, is_kept))

    def keep(self, config: Config) -> Config:
        """Returns `config` with the run's own value wherever it still leaves the choice to polymoe."""
        values, given = config.model_dump(mode="json"), config.model_dump(mode="json", exclude_unset=True)
        for path, value in _leaves(self._fixed_defaults()):
            is_open = _at(given, path) is ... or _at(values, path) == _at(self.config, path) in _OPEN
            is_replaced = path == ("train", "steps") and None in (value, config.train.steps)  # by epochs, then or now
            if is_open and not is_replaced and path not in _CHOSEN_AGAIN:
                _replace(values, path, value)
        kept = load_config(values).model_copy(update={"tune": config.tune, "ray": config.ray})
        return keeping_left_out(config, kept)

    def as_given(self, config: Config) -> Values:
        """Undoes `keep`, so that the result compares with `self.config`."""
        values = config.model_dump(mode="json")
        for path, value in _leaves(self._fixed_defaults()):
            if _at(values, path) == value and _at(self.config, path) in _OPEN and path not in _CHOSEN_AGAIN:
                _replace(values, path, _at(self.config, path))
        return values

    def _fixed_defaults(self) -> Values:
        return _selected(self.defaults, lambda path: path != _MICROBATCH or self.chosen_microbatch is None)


def saved_settings(config: Config) -> Settings | None:
    """Returns those of the run in the config's output, if it has a checkpoint to resume from."""
    folder = RunFolder(config.output)
    folder.check_usable()
    return None if (checkpoint := folder.checkpoints.last()) is None else Settings.read(folder, checkpoint, config)


def _left_out(values: Values, given: Values) -> Values:
    found = {}
    for key, value in values.items():
        if isinstance(value, dict):
            if inner := _left_out(value, given.get(key, {})):
                found[key] = inner
        elif key not in given and key not in _SECTIONS:
            found[key] = value
    return found


def _selected(values: Values, is_wanted: Callable[[tuple[str, ...]], bool]) -> Values:
    found: Values = {}
    for path, value in _leaves(values):
        if is_wanted(path):
            found = _merged(found, reduce(lambda inner, key: {key: inner}, reversed(path), value))
    return found


def _merged(first: Values, second: Values) -> Values:
    both = [key for key in first if isinstance(first[key], dict) and isinstance(second.get(key), dict)]
    return first | second | {key: _merged(first[key], second[key]) for key in both}


def _leaves(values: Values, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in values.items():
        yield from _leaves(value, (*path, key)) if isinstance(value, dict) else [((*path, key), value)]


def _at(values: Any, path: tuple[str, ...]) -> Any:
    """Returns `...` where there is no such key."""
    for key in path:
        values = values.get(key, ...) if isinstance(values, dict) else ...
    return values


def _replace(values: Values, path: tuple[str, ...], value: Any) -> None:
    if _at(values, path) is not ...:
        _at(values, path[:-1])[path[-1]] = value
