"""A search over the everyday job: by epochs, with shards and a watched task, and from a run."""

import json
import shutil

import pytest

from polymoe.config import Config, load_config
from polymoe.tune.results import write_results
from polymoe.tune.spec import as_json
from tests.helpers.bases import QUICK
from tests.tune.studies import RATES, spec_of, study_of, trials_of

EPOCHS = "train.steps=null", "train.epochs=1", "monitor.every=0"
WATCHED = "tasks.watched={eval: sums_eval.jsonl, text: '{q}{q}'}"


@pytest.mark.slow
def test_a_search_by_epochs_from_a_run_does_not_go_by_a_watched_task(project, command, tmp_path_factory):
    first = *QUICK, "model.lora.rank=2", "output=first"
    project.train(*first)
    shutil.copy(project.folder / "sums.jsonl", project.folder / "sums-2.jsonl")
    settings = RATES, *EPOCHS, WATCHED, "model.path=first", "tasks.sums.train=[sums.jsonl, sums-*.jsonl]"
    status, _, errors = command("tune", project.config, *settings)
    assert status == 0, errors
    for trial in trials_of(project, *settings):
        losses = trial.metrics
        assert losses["eval/loss"] == pytest.approx((losses["eval/loss/sums"] + losses["eval/loss/words"]) / 2)
        assert "eval/loss/watched" in losses
    assert project.metrics("run/search/trial-0")[-1]["train/epochs/sums"] == 1
    best = load_config(project.folder / "run/best.yaml")
    assert (best.train.epochs, best.model.lora.rank) == (1, 2)

    # Another machine has the same files in another place.
    elsewhere = shutil.copytree(project.folder, tmp_path_factory.mktemp("other") / "project")
    assert command("tune", elsewhere / "config.yaml", *settings)[0] == 0
    project.train(*first, "train.steps=3")
    status, _, errors = command("tune", project.config, *settings, "tune.trials=3")
    assert (status, "has changed since the search began" in " ".join(errors.split())) == (2, True)


def test_a_trial_leaves_to_its_source_only_what_neither_config_nor_space_gives(project):
    spec = spec_of(project, "model.lora.dropout=0.1", "tune.space={model.lora.rank: [8, 16]}")
    config = spec.trial_config(0, {"model.lora.rank": 8})
    for one in (config, Config.model_validate(json.loads(as_json(config)))):
        assert one.model.lora.model_fields_set == {"rank", "dropout"}
    spec = spec_of(project, "model.lora={}", "tune.space={model.lora: [{rank: 8}, {rank: 16}]}")
    assert spec.trial_config(0, {"model.lora": {"rank": 8}}).model.lora.model_fields_set == {"rank"}


def test_the_best_config_of_another_machines_trial_leaves_the_same_to_its_source(project):
    with study_of(project, RATES, "model.lora.dropout=0.1") as study:
        study.begin({})
        study.finish(study.take().number, 8, {"eval/loss": 1.0}, pruned=False)
        write_results(study)
    assert load_config(project.folder / "run/best.yaml").model.lora.model_fields_set == {"dropout"}
