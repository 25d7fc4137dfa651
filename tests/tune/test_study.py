"""The study and its results, with made-up trials."""

import math

import numpy as np
import pytest
import torch

import polymoe
from polymoe import UserError
from polymoe.config import load_config
from polymoe.tune.results import importance, write_results
from polymoe.tune.study import without_password
from polymoe.tune.trial import run_trial
from tests.helpers.projects import stop_at
from tests.tune.studies import RATES, spec_of, study_of, trials_of

MANY = "tune.trials=100"


def end(study, loss, **more):
    trial = study.take()
    study.finish(trial.number, 8, {"eval/loss": loss, **more}, pruned=False)
    return trial


@pytest.mark.parametrize("storage", ["null", "sqlite:///study.db"])
def test_only_an_interrupted_trial_of_this_folder_is_taken_again(project, storage):
    settings = RATES, "tune.trials=4", f"tune.storage={storage}"
    with study_of(project, *settings) as study, study_of(project, *settings) as beside:
        study.begin({})
        beside.begin({})
        finished, interrupted, behind = study.take(), study.take(), study.take()
        assert not study.report(finished.number, 4, {"eval/loss": 1.0}, last_step=8)
        study.finish(finished.number, 8, {"eval/loss": 1.0}, pruned=False)
        for _ in range(2):  # as after a restart on Ray
            assert study.report(behind.number, 4, {"eval/loss": 9.0}, last_step=8)
        assert (end(beside, 2.0).number, beside.take()) == (3, None)
    with study_of(project, *settings) as study:
        assert study.has_work()
        assert end(study, 3.0) == interrupted
        assert (study.take(), study.has_work()) == (None, False)
        assert [trial.state for trial in study.trials()] == ["finished", "finished", "pruned", "finished"]
        assert finished.values == {"train.lr": 0.01}
        assert len({trial.values["train.lr"] for trial in study.trials()}) == 4


def test_machines_share_a_database_but_not_their_interrupted_trials(project):
    settings = RATES, "tune.trials=3", "tune.storage=sqlite:///study.db", "tune.name=shared"
    with study_of(project, *settings, "output=first") as study:
        study.begin({})
        study.take()
    with study_of(project, *settings, "output=second") as study:
        assert [end(study, 1.0).number, end(study, 2.0).number, study.take()] == [1, 2, None]
    with study_of(project, *settings, "output=first") as study:
        assert study.take().number == 0
    assert (project.folder / "study.db").exists()


def test_draws_depend_on_the_seed_and_not_on_interruptions(project):
    def draws(output, sessions, *more):
        for count in sessions:
            with study_of(project, RATES, MANY, f"output={output}", *more) as study:
                study.begin({})
                for number in range(count):
                    trial = study.take()
                    study.finish(trial.number, number, {"eval/loss": abs(trial.values["train.lr"] - 1e-3)}, False)
        return [trial.values for trial in trials_of(project, RATES, f"output={output}")]

    assert draws("a", [7]) == draws("b", [2, 4, 1]) != draws("c", [7], "tune.seed=1")


def test_a_torn_journal_still_resumes(project):
    with study_of(project, RATES) as study:
        study.begin({})
        end(study, 1.0)
    with study.spec.folder.journal.open("a") as journal:
        journal.write('{"op_code":4,"wor')
    with study_of(project, RATES) as study:
        end(study, math.nan)
    assert [(t.state, t.error) for t in trials_of(project, RATES)] == [
        ("finished", ""),
        ("failed", "eval/loss is not finite."),
    ]


def test_newer_formats_and_other_files_are_refused(project):
    with study_of(project, RATES) as study:
        study.begin({})
        study.fail(study.take().number, "So that it has a folder.")
        study.inner.set_user_attr("polymoe", {"format": 3})
        with pytest.raises(UserError, match="has format 3"):
            study.definition()
    with pytest.raises(UserError, match="trial-0 is of another study"):
        trials_of(project, RATES, "tune.storage=sqlite:///other.db")
    (project.folder / "run/search/search.json").write_text('{"format": 2}')
    with pytest.raises(UserError, match="has format 2"):
        trials_of(project, RATES)
    (project.folder / "best.yaml").write_text("mine")
    with pytest.raises(UserError, match=r"would overwrite .*best\.yaml"):
        trials_of(project, RATES, "output=.")


@pytest.mark.parametrize(
    "url", ["nosuchdb://me:hun%40ter2@db/x", "me:hun@ter2", "sqlite://me:hun%40ter2@/x", "nosuchdb://me:hun@ter2@db"]
)
def test_a_password_stays_out_of_messages(project, command, url):
    status, output, errors = command("tune", project.config, RATES, f"tune.storage='{url}'")
    assert (status, "tune.storage: cannot open" in errors, "ter2" in output + errors) == (2, True, False)


def test_a_password_stays_out_of_a_broken_override(project, command):
    status, _, errors = command("tune", project.config, "tune={storage: nosuchdb://me:hunter2@db/x?a=b, [}")
    assert (status, "ter2" in errors) == (2, False)


def test_a_trial_that_cannot_resume_is_kept_and_best_yaml_is_what_the_trial_ran(project):
    with study_of(project, RATES) as study:
        study.begin({})
        config = study.spec.trial_config(0, study.take().values)
        polymoe.train(config, callbacks=stop_at(2), quiet=True)
    with study_of(project, RATES, "train.microbatch_tokens=33") as study:
        with pytest.raises(UserError, match=r"Trial 0 is kept, but cannot resume\. Why"):
            study.fail(study.take().number, "Why")
        write_results(study)
        assert project.checkpoints("run/search/trial-0") == ["step-00000002"]
        study.finish(0, 8, {"eval/loss": 1.0}, pruned=False)
        write_results(study)
    assert load_config(project.folder / "run/best.yaml").train == config.train


def test_a_trial_that_fails_after_it_has_resumed_is_a_failure(project):
    with study_of(project, RATES) as study:
        study.begin({})
        polymoe.train(next(study.pending())[1], callbacks=stop_at(2), quiet=True)
    with study_of(project, RATES) as study:
        number, config = next(study.pending())
        with pytest.raises(ZeroDivisionError):
            run_trial(config, lambda *_: 1 / 0)
        study.fail(number, "Why")
        assert [(trial.state, trial.error) for trial in study.trials()] == [("failed", "Why")]


def test_a_stored_error_shows_whether_memory_ran_out(project):
    expected = {
        "torch.empty(2**50)": "out of memory",
        "bytearray(2**50)": "out of memory",
        "numpy.empty(2**50)": "out of memory",
        "torch.empty(-1)": "failed",
    }
    with study_of(project, RATES, MANY) as study:
        study.begin({})
        for code in expected:
            with pytest.raises((RuntimeError, MemoryError)) as raised:
                eval(code, {"torch": torch, "numpy": np})
            study.fail(study.take().number, raised.exconly())
        assert [trial.status for trial in study.trials()] == list(expected.values())


def test_a_password_stays_out_of_stored_errors(project):
    for url in ("postgresql://me:hun%40ter2@db/x", "postgresql://db/x?password=hun%40ter2&user=me"):
        spec = spec_of(project, RATES, f"tune.storage='{url}'")
        assert "ter2" not in without_password(f"{url} or hun@ter2", spec) + repr(spec)


def test_several_objectives_have_a_front_and_the_first_picks_the_config(project, show):
    with study_of(project, RATES, MANY, "tune.objective={speed: max, eval/loss: min}", "tune.keep=2") as study:
        study.begin({})
        trials = [end(study, loss, speed=speed) for loss, speed in [(1, 1), (3, 2), (2, 3), (4, 0)]]
        for trial in trials:
            study.spec.folder.trial(trial.number).checkpoints.folder.mkdir(parents=True)
        assert not study.report(study.take().number, 4, {"eval/loss": math.nan, "speed": math.nan}, last_step=8)
        write_results(study)
    assert load_config(project.folder / "run/best.yaml").train.lr == trials[2].values["train.lr"]
    assert sorted(path.parent.name for path in project.folder.glob("run/search/*/checkpoints")) == [
        "trial-1",
        "trial-2",
    ]
    assert show(project.folder / "run/search.html").texts("tr.best td:first-child") == ["0", "2"]


def test_the_page_shows_what_matters_and_keeps_text_as_text(project, show):
    name = "</script><img src=x onerror=alert(1)>"
    space = f"tune.space={{train.lr: {{low: 0, high: 1}}, 'tasks.{name}.text': ['<b>', '{{{{ 1 }}}}']}}"
    with study_of(project, f"tasks={{'{name}': {{train: words.txt}}}}", space, MANY) as study:
        study.begin({})
        for _ in range(24):
            trial = study.take()
            loss = 1 + abs(trial.values["train.lr"] - 0.5)
            study.record(trial.number, 2, {"eval/loss": 2 * loss})
            study.finish(trial.number, 4 if loss > 1.1 else 8, {"eval/loss": loss, f"eval/loss/{name}": 2}, loss > 1.1)
        study.fail(study.take().number, f"torch.OutOfMemoryError: {name}")
        write_results(study)
        assert importance(study, study.trials(), {"eval/loss": "min"})["train.lr"] > 0.7

    page = show(project.folder / "run/search.html", width=400)
    assert page.figures() == {"objective-by-trial", "objective-by-step", "importance", "loss-by-trial", "all-trials"}
    assert (page.texts("img, b"), page.texts("#loss-by-trial h5[title^='</script>']") != []) == ([], True)
    assert len(page.texts("#loss-by-trial .lines circle")) == len(page.texts("#objective-by-step polyline")) == 24
    assert [row[0] for row in page.rows("importance")] == ["train.lr", f"tasks.{name}.text"]
    assert page.rows("all-trials")[-1][:2] == ["24", "out of memory"]
    assert page.texts("details pre") == [f"torch.OutOfMemoryError: {name}"]
    assert page.fits()
