"""Checks a config's `tune` section, and makes the config of each trial."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from polymoe.config import Config
from polymoe.config.load import checked, keeping_left_out, locate
from polymoe.config.tune import Dimension, TuneConfig
from polymoe.errors import UserError, suggest
from polymoe.store.folder import RunFolder, SearchFolder

Values = dict[str, Any]  # by dotted key

# The folder of an interrupted trial has this file from when it is taken again until its run has loaded the checkpoint.
RESUMING = ".resuming"
_NOT_SEARCHABLE = ("output", "cache", "tune", "ray", "train.device")


@dataclass(frozen=True)
class SearchSpec:
    config: Config
    settings: TuneConfig
    config_folder: Path  # paths in the space are relative to it too
    ranks: int
    is_format_1: bool = False  # of the study, once that is open

    @classmethod
    def of(cls, config: Config, file: Path, ranks: int) -> "SearchSpec":
        if not (config.tune and isinstance(config.tune, dict)):
            raise UserError(
                f"{file}: tune: no such section. Add one, such as "
                "tune: {space: {train.lr: {low: 1e-5, high: 1e-3, log: true}}}"
            )
        config_folder = file.absolute().parent
        settings = checked(TuneConfig, config.tune, config_folder, f"{file}: tune.")
        spec = cls(config.model_copy(update={"tune": None}), settings, config_folder, ranks)
        for key in settings.space:
            spec._check_key(key, f"{file}: tune.space")
        space = {key: spec._typed(key, f"{file}: tune.space: ") for key in settings.space}
        return replace(spec, settings=settings.model_copy(update={"space": space}))

    @property
    def folder(self) -> SearchFolder:
        return SearchFolder(self.config.output)

    def configure(self, values: Values, prefix: str = "") -> Config:
        settings = self.config.model_dump(mode="json")
        for key, value in values.items():
            section, name = locate(settings, key, prefix + key)
            section[name] = copy.deepcopy(value)
        config = keeping_left_out(self.config, checked(Config, settings, self.config_folder, prefix))
        if (lora := config.model.lora) is not None:  # a drawn value that is the default must not yield to a source's
            whole = values.get("model.lora") or {}
            lora.model_fields_set.update(key for key in dict(lora) if key in whole or f"model.lora.{key}" in values)
        return config

    def trial_config(self, number: int, values: Values) -> Config:
        fixed = {"output": str(self.folder.trial(number).path), "checkpoint.keep": 1}
        return self.like_first_trials(self.configure(values | fixed))

    def like_first_trials(self, config: Config, run: RunFolder | None = None) -> Config:
        """Gives null and `auto` their meaning in the first trials. It goes by the model and tasks, which may vary."""
        if not self.is_format_1:
            return config
        from polymoe.run.checkpoint.format1 import former_meanings
        from polymoe.run.checkpoint.settings import Settings

        tasks = config.tasks if run is None else self.config.tasks
        meanings = former_meanings(config, run, tasks, (run or self.folder.trial(0)).log)
        return Settings(config.model_dump(mode="json"), meanings).keep(config)

    def configured_values(self) -> Values:
        """Returns the config's values, where they lie in the space. The first trial has them, as the one to beat."""
        values = {}
        for key, dimension in self.settings.space.items():
            value = _read(self.config, key)
            if dimension.choices is not None:
                if same := [choice for choice in dimension.choices if _read(self.corner(key, choice), key) == value]:
                    values[key] = same[0]
            elif isinstance(value, int | float) and dimension.corners[0] <= value <= dimension.corners[1]:
                values[key] = value
        return values

    def corner(self, key: str, value: Any, prefix: str = "") -> Config:
        """The other keys of the space are set too, since one may be valid only with another."""
        others = {name: dimension.corners[0] for name, dimension in self.settings.space.items()}
        return self.configure(others | {key: value}, prefix)

    def _check_key(self, key: str, place: str) -> None:
        if any(f"{key}.".startswith(f"{name}.") for name in _NOT_SEARCHABLE):
            raise UserError(f"{place}: {key} cannot differ between trials. Remove it from the space.")
        if outer := next((name for name in self.settings.space if key.startswith(f"{name}.")), None):
            raise UserError(f"{place}: {key} is a part of {outer}, which is searched too. Keep one.")
        if key.startswith("tasks.") and not any(f"{key}.".startswith(f"tasks.{name}.") for name in self.config.tasks):
            name = key.split(".")[1]
            raise UserError(f"{place}: {key}: there is no task {name!r}. {suggest(name, self.config.tasks)}")

    def _typed(self, key: str, prefix: str) -> Dimension:
        """The schema, not the way that its ends are written, says whether a range is of whole numbers."""
        dimension = self.settings.space[key]
        corners = [_read(self.corner(key, value, prefix), key) for value in dimension.corners]
        if dimension.choices is not None:
            return dimension
        if not all(isinstance(value, int | float) and not isinstance(value, bool) for value in corners):
            raise UserError(f"{prefix}{key}: found a range, but this setting is no number. Give a list of choices.")
        kind = int if all(isinstance(value, int) for value in corners) else float
        return dimension.model_copy(update={"low": kind(corners[0]), "high": kind(corners[1])})


def as_json(config: Config) -> str:
    """The keys that `model.lora` leaves out stay so, since a run or an adapter in `model.path` fills them in."""
    if (lora := config.model.lora) is None:
        return config.model_dump_json(exclude={"model": {"lora"} - config.model.model_fields_set})
    return config.model_dump_json(exclude={"model": {"lora": dict(lora).keys() - lora.model_fields_set}})


def _read(config: Config, key: str) -> Any:
    section, name = locate(config.model_dump(mode="json"), key, key)
    return section.get(name)
