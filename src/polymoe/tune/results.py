"""What a search leaves: `best.yaml`, its page, and the checkpoints of only its best trials."""

import math
from collections.abc import Sequence

import optuna

from polymoe.config import dump_yaml, load_config
from polymoe.report.search import render_search
from polymoe.report.trials import Objective, Trial, ranked
from polymoe.store.files import atomic, write_text
from polymoe.store.outputs import is_best_config, is_report
from polymoe.tune.study import Study

_BEST_SHARE, _FEWEST_TRIALS = 0.25, 4


def write_results(study: Study) -> None:
    plan, folder, objective = study.plan, study.plan.folder, study.plan.settings.objective
    with folder.lock("results"):
        trials = study.trials()
        order = ranked(trials, objective)
        if order:
            # A folder of its own for each winner, since a run cannot resume with other values.
            own = {"output": plan.config.output / f"best-{order[0].number}", "checkpoint": plan.config.checkpoint}
            # What the trial ran with, if it ran here: later commands may differ in settings that change rounding.
            stored = folder.trial(order[0].number).config
            config = load_config(stored) if stored.exists() else plan.configure(order[0].values)
            config = plan.like_first_trials(config, folder.trial(order[0].number)).model_copy(update=own)
            heading = f"# Trial {order[0].number} of `polymoe tune`, which rewrites this file.\n"
            write_text(folder.best, heading + dump_yaml(config.model_dump(mode="json")), is_best_config)
        kept = {trial.number for trial in order[: plan.settings.keep]}
        for trial in trials:
            if trial.state != "running" and trial.number not in kept:
                folder.trial(trial.number).checkpoints.remove_all()
        shares = {key: importance(study, trials, {key: way}) for key, way in objective.items()}
        page = render_search(
            plan.config.output.name,
            trials,
            space=list(plan.settings.space),
            objective=objective,
            tasks=list(plan.config.tasks),
            importance={key: found for key, found in shares.items() if found},
        )
        with atomic(folder.report, is_report) as draft:
            draft.write_bytes(page.encode(errors="replace"))


def importance(study: Study, trials: Sequence[Trial], objective: Objective) -> dict[str, float]:
    """By the trials' order. Optuna would leave out the pruned ones, which are most, and show best what is bad."""
    scores = {
        trial.number: (-math.inf if trial.state == "finished" else -trial.step, *trial.costs(objective))
        for trial in trials
        if trial.state in ("finished", "pruned")
    }
    order = sorted(scores.values())
    if len(order) < _FEWEST_TRIALS or order[math.ceil(_BEST_SHARE * len(order)) - 1] == order[-1]:
        return {}
    by_rank = optuna.create_study()
    by_rank.add_trials(
        optuna.create_trial(params=t.params, distributions=t.distributions, value=order.index(scores[t.number]))
        for t in study.inner.get_trials(deepcopy=False)
        if t.number in scores
    )
    evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=_BEST_SHARE)
    return optuna.importance.get_param_importances(by_rank, evaluator=evaluator)
