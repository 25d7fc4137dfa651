"""Runs `polymoe tune`: it checks all that it can, then runs the trials here or on Ray."""

import json
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from polymoe.config import load_config
from polymoe.errors import UserError
from polymoe.ranks.launch import RankFailed
from polymoe.report.search_page import ranked
from polymoe.store.folder import RunFolder
from polymoe.tune import local
from polymoe.tune.spec import SearchSpec
from polymoe.tune.study import Study, open_study


def search(spec: SearchSpec, ray_address: str | None) -> None:
    with open_study(spec) as study:
        if ray_address is None and study.has_work():
            local.start_importing()  # while this process does the same
        spec = _as_begun(study)
    from polymoe.tune.results import following

    with open_study(spec) as study, ExitStack() as stack:
        is_new = _require_same_search(study)
        start, run_trials = None, lambda: None
        if study.has_work():
            _require_same_start(study, start := _start(spec))
            run_trials = _prepare(spec, ray_address, stack)
        if is_new:
            study.begin(_definition(spec) | ({"start": start} if start else {}))
            _require_same_search(study)  # another process may have begun it meanwhile
        with following(spec):
            run_trials()
        _conclude(study)


def _prepare(spec: SearchSpec, ray_address: str | None, stack: ExitStack) -> Callable[[], None]:
    import torch

    from polymoe.run.device import unused_gpu_warning

    _check_space(spec)
    if ray_address is None:
        if warning := unused_gpu_warning(spec.config.train.device):  # the trials speak only to their logs
            print(warning, file=sys.stderr, flush=True)
        slots = local.share_devices(spec, torch.cuda.device_count())
        _check_one_step(spec, partial(local.run_job, spec, devices=slots[0]))
        return partial(local.run_trials, spec, slots)
    from polymoe.tune.ray_train import connected

    cluster = stack.enter_context(connected(ray_address, spec.config, spec.ranks, spec.settings.concurrent))
    from polymoe.tune.ray_tune import run_trials  # not before `connected` has set the environment for Ray

    _check_one_step(spec, cluster.run)
    return partial(run_trials, spec, cluster)


def _check_space(spec: SearchSpec) -> None:
    """Checks what the schema cannot know."""
    from polymoe.run.output.trackers import require_wandb
    from polymoe.run.start.opening import open_model

    if spec.config.wandb.project is not None:
        require_wandb()
    for key, dimension in spec.settings.space.items():
        if key.startswith("model.config."):
            try:
                architecture = open_model(spec.corner(key, dimension.corners[0]))[1].architecture
            except UserError as error:
                raise UserError(f"tune.space: {error}") from None
            default = getattr(type(architecture)(), key.removeprefix("model.config."), None)
            if isinstance(dimension.low, int) and isinstance(default, float):
                raise UserError(f"tune.space: {key}: would take only whole numbers. Write low as {dimension.low}.0.")


def _check_one_step(spec: SearchSpec, run_job: Callable[[Callable[[], None]], None]) -> None:
    from polymoe.tune.trial import check_first_step

    print("Checking the config with one step.", flush=True)
    # A crash is no mistake in the config, and other values may well avoid it. If not, the trials will show it.
    with tempfile.TemporaryDirectory(prefix="check-", dir=spec.folder.path) as folder, suppress(RankFailed):
        run_job(partial(check_first_step, spec.config, list(spec.settings.objective), Path(folder)))


def _definition(spec: SearchSpec) -> dict[str, Any]:
    """Returns what all trials of a study must share."""
    from polymoe.run.checkpoint.settings import Settings

    settings = spec.settings.model_dump(mode="json")
    return {
        "config": spec.config.model_dump(mode="json"),
        "defaults": Settings.given(spec.config).defaults,
        "space": settings["space"],
        "prune_after": settings["prune_after"],
        "objective": [list(pair) for pair in settings["objective"].items()],
    }


def _as_begun(study: Study) -> SearchSpec:
    """Returns the study's spec with the defaults that its first trials had."""
    from polymoe.run.checkpoint.format1 import changed_defaults
    from polymoe.run.checkpoint.settings import Settings

    if (stored := study.definition()) is not None:
        is_format_1 = stored["format"] == 1
        defaults = changed_defaults(load_config(stored["config"])) if is_format_1 else stored["defaults"]
        saved = Settings(stored["config"], defaults)
        return replace(study.spec, config=saved.keep(study.spec.config), is_format_1=is_format_1)
    return study.spec


def _comparable(definition: dict[str, Any]) -> dict[str, Any]:
    """Machines may keep the same files in different places, so those go by their names."""
    config = load_config(definition["config"])  # this adds the keys that are newer than the study
    files: dict[str, Any] = {"model.path": config.model.path, "model.tokenizer": config.model.tokenizer}
    scoring: dict[str, Any] = {}
    for name, task in config.tasks.items():
        files |= {f"tasks.{name}.train": task.train, f"tasks.{name}.eval": task.eval}
        files[f"tasks.{name}.generate.metric"] = task.generate and task.generate.metric
        scoring[name] = task.generate and task.generate.model_dump(mode="json", exclude={"metric", "batch_size"})
    return {
        **config.model_dump(mode="json"),
        "tune": {key: definition[key] for key in ("space", "objective", "prune_after")},
        "the choices in tune.space": {key: json.dumps(one["choices"]) for key, one in definition["space"].items()},
        # One run may change these, but then its scores would not compare with those of other trials.
        "the value of eval.every": config.eval.every,
        **{f"the section tasks.{name}.generate": section for name, section in scoring.items()},
        "the order of tasks": list(config.tasks),
        **{f"the name of {key}": _name(file) for key, file in files.items()},
    }


def _name(place: Any) -> str:
    if isinstance(place, list):
        return ", ".join(map(_name, place))
    return Path(str(place)).name if Path(str(place)).is_absolute() else str(place)


def _start(spec: SearchSpec) -> dict[str, str] | None:
    """Identifies the run or adapter that the trials begin with, if it is one for all."""
    from polymoe.run.start.opening import open_model
    from polymoe.run.start.record import is_start

    model, is_searched = spec.config.model, not {"model", "model.path"}.isdisjoint(spec.settings.space)
    if is_searched or model.from_scratch or not is_start(str(model.path)):
        return None
    start = open_model(spec.config)[1].start
    return None if start is None else {"digest": start.digest, "description": start.description}


def _require_same_start(study: Study, start: dict[str, str] | None) -> None:
    """Scores compare only among trials that began with the same weights."""
    begun = (study.definition() or {}).get("start")
    if begun and begun["digest"] != (start or {}).get("digest"):
        raise UserError(
            f"model.path: is gone or has changed since the search began. {begun['description']} Restore that to "
            "resume, or choose another output to start a new search."
        )


def _require_same_search(study: Study) -> bool:
    """Returns whether there is none yet."""
    from polymoe.run.config_changes import changed_setting

    if (stored := study.definition()) is None:
        return True
    spec = study.spec
    change = changed_setting(_comparable(stored), _comparable(_definition(spec)))
    if change is not None:
        key, old, new = change
        other = "output" if spec.settings.storage is None else "output and tune.name"
        raise UserError(
            f"{key}: found {new!r}, but the search was started with {old!r}. Restore it to resume, or choose another "
            f"{other} to start a new search."
        )
    return False


def _conclude(study: Study) -> None:
    spec, trials = study.spec, study.trials()
    if running := sum(trial.state == "running" for trial in trials):
        print(f"Other processes have {running} more to finish. Then the same command updates the results.")
    if order := ranked(trials, spec.settings.objective):
        print(f"The best is trial {order[0].number}, with {order[0].describe()}")
        print(f"Its config is {spec.folder.best}\nThe report is {spec.folder.report}")
    elif not running:
        raise ChildProcessError(
            f"No trial of {len(trials)} finished. Their errors are in {spec.folder.report}. Add --debug to repeat the "
            "last that failed in this process."
        )


def debug_trial(spec: SearchSpec) -> None:
    """Repeats the last failed trial, or else runs one with the config's own values. The study stays as it is."""
    from polymoe.ranks.logs import debugging
    from polymoe.tune.trial import run_trial

    with open_study(spec) as study:
        spec = _as_begun(study)
    with open_study(spec) as study:
        failed = [] if _require_same_search(study) else [trial for trial in study.trials() if trial.state == "failed"]
    lowest = {key: dimension.corners[0] for key, dimension in spec.settings.space.items()}
    values = failed[-1].values if failed else lowest | spec.configured_values()
    print(f"Running {f'trial {failed[-1].number} again' if failed else 'one trial'} in this process, with {values}")
    RunFolder(spec.folder.debug).checkpoints.remove_all()  # so that it starts again
    fixed = {"output": str(spec.folder.debug), "parallel": None, "wandb": None}
    config = spec.like_first_trials(spec.configure(values | fixed))

    def show(step: int, metrics: dict[str, float], _last_step: int) -> bool:
        print(f"step {step}:", *(f"{key} {metrics[key]:.5g}" for key in spec.settings.objective if key in metrics))
        return False

    with debugging():
        run_trial(config, show)
    print(f"The run is in {spec.folder.debug}")
