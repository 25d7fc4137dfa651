"""Opens the search of a test's project."""

from contextlib import contextmanager

from polymoe.config import load_config
from polymoe.tune.spec import SearchSpec
from polymoe.tune.study import open_study

# The config's own rate is the upper end, so the first trial is hard to beat.
RATES = "tune.space={train.lr: {low: 1e-6, high: 1e-2, log: true}}"


def spec_of(project, *overrides, ranks=1):
    return SearchSpec.of(load_config(project.config, overrides), project.config, ranks)


@contextmanager
def study_of(project, *overrides):
    with open_study(spec_of(project, *overrides)) as study:
        yield study


def trials_of(project, *overrides):
    with study_of(project, *overrides) as study:
        return study.trials()
