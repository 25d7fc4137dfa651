"""Counts the operators and the host's waits in a step of `polymoe train` on the simulated device."""

from collections import Counter
from itertools import product
from unittest import mock

import pytest

from polymoe.run.train.step import Trainer
from tests.helpers.projects import Project
from tests.helpers.simulated import DEVICE, counting, on_simulated_device

EXPERTS, LAYERS = (8, 128), 2
WEIGHTS = {"lora": ["model.lora.rank=8"], "full": []}
# Four tasks in one microbatch, and no load-balancing loss, which would make the plain step larger.
JOB = f"train.device={DEVICE}", "train.microbatch_tokens=256", "train.balance_coefficient=0", "eval.every=0"
JOB += "tasks.c={train: words.txt}", "tasks.d={train: words.txt}", "checkpoint.every=0", "monitor.buckets=128"


class Counted(BaseException):
    """It ends the run before its export and its report."""


def counts_of_steps(project, steps, *settings):
    """The first step also makes the optimizer's state, and is left out."""
    found, step = [], Trainer.step

    def counted(*args, **kwargs):
        with counting() as counts:
            metrics = step(*args, **kwargs)
        found.append(counts)
        if len(found) > steps:
            raise Counted
        return metrics

    output = project.folder / f"run{len(list(project.folder.iterdir()))}"
    with mock.patch.object(Trainer, "step", counted), pytest.raises(Counted):
        project.train(*JOB, *settings, f"output={output}")
    return found[1:]


def of_monitor(by_place):
    return Counter({place: n for place, n in by_place.items() if place.startswith(("polymoe/mon", "polymoe/bal"))})


@pytest.fixture(scope="module")
def projects(tmp_path_factory):
    settings = {"num_hidden_layers": LAYERS, "attention_dropout": 0.0}
    return [Project(tmp_path_factory.mktemp("costs"), num_local_experts=size, **settings) for size in EXPERTS]


def check_measured_steps(projects):
    for project, weights, mode in product(projects, WEIGHTS, ["exact", "sketch"]):
        unmeasured, measured = counts_of_steps(project, 2, *WEIGHTS[weights], f"monitor.mode={mode}", "monitor.every=3")
        counting_routes = of_monitor(unmeasured.places)
        plain = unmeasured.operators.total() - counting_routes.total()
        assert measured.operators.total() <= 2 * plain, (weights, mode, measured.places)
        assert counting_routes.total() <= LAYERS + 9, counting_routes
        # The counts, and on a measured step also the audit and the Gram matrices.
        assert of_monitor(unmeasured.waits).total() == 1, unmeasured.waits
        assert of_monitor(measured.waits).total() == 3, measured.waits


@pytest.mark.parametrize("grouped_products", [True, False])
def test_a_measured_step_has_at_most_twice_the_operators_of_a_plain_one(projects, grouped_products):
    on_simulated_device(check_measured_steps, projects, grouped_products=grouped_products, flash_attention=True)


def check_balanced_steps(projects):
    """Both sizes are small enough to keep sums. Keeping factors takes a few more operators, again for all experts."""
    for weights, per_expert in product(WEIGHTS, ["false", "true"]):
        settings = *WEIGHTS[weights], "monitor.every=0", f"balance={{method: pcgrad, per_expert: {per_expert}}}"
        (few,), (many,) = (counts_of_steps(project, 1, *settings) for project in projects)
        assert few.operators == many.operators, (weights, per_expert)
        assert of_monitor(many.waits).total() <= 3, many.waits


def test_a_balanced_step_has_the_same_operators_for_any_number_of_experts(projects):
    on_simulated_device(check_balanced_steps, projects, grouped_products=True, flash_attention=True)
