"""When a stage begins, on one rank or several, and what `Stages` refuses."""

import pytest
import torch
from torch import nn

import polymoe
from polymoe.ranks.collectives import Ranks
from tests.helpers.ranks import run_ranks
from tests.helpers.tiny import tiny_model
from tests.stages.cases import Net

TASKS = list("abcdefg")


def make(model=None, tasks=TASKS, **options):
    model = nn.Linear(2, 2) if model is None else model
    return polymoe.Stages(model, tasks, torch.optim.SGD(model.parameters()), **options)


@pytest.mark.parametrize(
    ("options", "solved", "expected"),
    [
        # With 3 adapters left, 2 solved tasks meet ⌈5 / 3⌉. Then 2 meet ⌈3 / 2⌉, and 2 meet ⌈1 / 1⌉.
        ({"adapters": 3}, "a b c d e f g", "0 1 1 2 2 3 3"),
        ({"adapters": 6}, "a - a b b - cde", "1 1 1 2 2 2 3"),
        ({"adapters": 3, "min_steps": 3}, "abc - - de", "0 0 1 2"),
        ({"adapters": 2, "max_steps": 2}, "- - - - - -", "0 1 1 2 2 2"),
        ({"min_steps": 3, "max_steps": 1}, "- - - -", "0 0 1 2"),
        ({"max_steps": 1}, "abcdefg -", "0 0"),
    ],
)
def test_a_stage_begins_by_the_rule_also_after_a_resume(options, solved, expected):
    stages, found = make(**options), []
    for names in solved.split():
        before = stages.stage
        assert stages.step(list(names.strip("-"))) == (stages.stage > before)
        found.append(str(stages.stage))
        state, stages = stages.state_dict(), make(**options)
        stages.load_state_dict(state)
    assert found == expected.split()
    assert stages.unsolved == [task for task in TASKS if task not in solved]


def on_a_rank():
    rank, refusals = Ranks.world().rank, []
    torch.manual_seed(rank)
    for experts in (None, 2, 1):
        model = Net()
        if experts:
            polymoe.parallelize(model, experts)
        try:
            stages = make(model, adapters=3)
        except polymoe.UserError as error:
            refusals.append(str(error))
    return refusals, stages.step([TASKS[rank]]), stages.unsolved, model.state_dict()


def test_ranks_share_what_they_have_solved_and_draw_the_same_adapters():
    first, second = run_ranks(2, on_a_rank)
    refusals, has_begun, unsolved, weights = first
    assert first[:3] == second[:3]
    assert has_begun
    assert unsolved == TASKS[2:]
    assert len(refusals) == 2
    assert all("whole copy" in refusal for refusal in refusals)
    torch.testing.assert_close(weights, second[3], rtol=0, atol=0)


def twice():
    make(model := Net())
    make(model)


def after_merging():
    (stages := make()).merge()
    stages.step()


def on_staged(function, *args):
    make(model := tiny_model("qwen2_moe"))
    function(model, *args)


def load(**changes):
    make().load_state_dict(make().state_dict() | changes)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: make(tasks="ab"), "found tasks='ab'"),
        (lambda: make(rank=0), "found rank=0"),
        (lambda: make(max_steps=1.5), "found max_steps=1.5"),
        (lambda: make(Net(), heads=["haed"]), "heads: no module is called 'haed'.*'head'"),
        (lambda: make(heads=[""]), "no linear layer or experts"),
        (lambda: make(model := Net(), heads=[model.head]), "heads: found a Linear. Give names"),
        (lambda: make().step(True), "found a bool"),
        (lambda: polymoe.Stages(Net(), TASKS, None), "as the optimizer"),
        (
            lambda: polymoe.Stages(Net(), TASKS, torch.optim.SGD(Net().parameters())),
            "the optimizer trains no linear layer",
        ),
        (lambda: make().step(["z"]), "'z' is not one of the tasks"),
        (lambda: make().step({"a": False}), "found a dict"),
        (twice, "has adapters already"),
        (after_merging, "have been merged"),
        (lambda: on_staged(polymoe.add_lora), "Stages.merge"),
        (lambda: on_staged(polymoe.merge_lora), "Stages.merge"),
        (lambda: on_staged(polymoe.save_lora, "unused"), "Stages.merge"),
        (lambda: make().load_state_dict({}), "has no 'format'"),
        (lambda: load(format=2), "Upgrade polymoe"),
        (lambda: load(solved=["z"]), "has the task 'z'"),
        (lambda: load(stage=5), "in stage 5"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(polymoe.UserError, match=message):
        mistake()
