"""Running out of memory ends a job with one message, whose advice the job then accepts."""

import re
from functools import partial

import pytest
import torch

from polymoe import UserError
from polymoe.models.language_model import LanguageModel
from polymoe.run.evaluate import predictions
from polymoe.run.forecast.forecast import advice
from polymoe.run.forecast.memory import MemoryPart
from polymoe.run.forecast.out_of_memory import TooLarge, naming_full_memory
from polymoe.run.placement import Placement
from tests.helpers.projects import At, stop_at
from tests.helpers.ranks import forked

CUDA, GENERATING = torch.device("cuda:1"), "tasks.sums.generate={max_new_tokens: 2, batch_size: 4}"
OF_CUDA = "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 1 has a total capacity of 79.11 GiB of which"


def exhaust(*_, **__):
    torch.empty(2**50)


def fail_with(error):
    raise error


@pytest.mark.parametrize(
    ("allocate", "start"),
    [
        (partial(fail_with, torch.OutOfMemoryError(OF_CUDA)), "cuda:1 .* when it needed 2.0 GiB more. False"),
        (partial(fail_with, RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling")), "cuda:1 .* False"),
        (partial(fail_with, RuntimeError("MPS backend out of memory (MPS allocated: 8 GB")), "cuda:1 .* False"),
        (exhaust, "this host .* needed 4,194,304.0 GiB more. True"),
        (partial(bytearray, 2**50), "this host .* True"),
    ],
)
def test_each_allocators_failure_is_known_also_as_another_errors_cause(allocate, start):
    def wrapped():
        try:
            allocate()
        except Exception as error:
            raise UserError("model: cannot be loaded") from error

    for call in (allocate, wrapped):
        with pytest.raises(TooLarge, match=f"^model: {start}$"), naming_full_memory("working", CUDA, str):
            call()


@pytest.mark.parametrize(("size", "changes"), [(50, "a; or m"), (5, "m; or w; or a")])
def test_the_microbatch_is_the_first_thing_to_shrink_unless_it_is_too_small_to_help(size, changes):
    parts = [
        MemoryPart("Weights", 60, ["w"]),
        MemoryPart("Moments", 100, ["m"]),
        MemoryPart("Activations", size, ["a"]),
    ]
    assert advice(parts, None, "Activations").endswith(f"To shrink them: {changes}.")


def test_other_errors_pass():
    with pytest.raises(RuntimeError, match="negative"), naming_full_memory("working", CUDA, str):
        torch.empty(-1)
    with pytest.raises(RuntimeError, match="judge"), naming_full_memory("working", CUDA, str):
        fail_with(RuntimeError("the judge's server answered 500: CUDA out of memory"))


@pytest.mark.parametrize(
    ("name", "owner", "function", "said"),
    [
        ("train", Placement, "place", "loading the model.* add model.lora"),
        ("train", LanguageModel, "hidden", "training.* set train.microbatch_tokens=32; or set train.recompute=true"),
        ("train", predictions, "generate", r"generating.* Set tasks.sums.generate.batch_size=2\."),
        ("eval", Placement, "place", "loading the model.* set train.precision=bf16"),
        ("eval", LanguageModel, "hidden", "evaluating.* set train.microbatch_tokens=32; or set parallel"),
        ("predict", predictions, "generate", r"generating.* Set tasks.sums.generate.batch_size=2\."),
        ("inspect", LanguageModel, "hidden", r"inspecting.* set train.microbatch_tokens=\d+; or set train.recompute"),
    ],
)
def test_a_command_exits_with_the_setting_to_change(project, command, monkeypatch, name, owner, function, said):
    monkeypatch.setattr(owner, function, exhaust)
    files = [project.folder / "sums.jsonl", project.folder / "out.jsonl"] if name == "predict" else []
    status, _, errors = command(name, project.config, *files, GENERATING)
    assert status == 2
    assert re.fullmatch(f"error: model: this host ran out of memory while {said}.*\n", errors), errors


def test_a_run_with_a_checkpoint_accepts_each_change_that_is_offered_for_it(project):
    with pytest.raises(TooLarge) as raised:
        project.train("parallel.overlap=paired", callbacks=[At(3, exhaust)])
    now, _, later = str(raised.value).partition("Only a new run")
    assert ("model.lora" in now, "add model.lora" in later) == (False, True)
    changes = re.findall(r"[\w.]+=\w+", now)
    assert {"train.microbatch_tokens=32", "train.recompute=true"} < set(changes)
    assert project.train("parallel.overlap=paired", *changes, callbacks=stop_at(3))["step"] == 3


def test_a_run_that_its_scores_steer_accepts_smaller_batches_of_answers(project):
    settings = GENERATING, "tasks.sums.target={loss: 0.001}"
    project.train(*settings, callbacks=stop_at(1))
    assert project.train(*settings, "tasks.sums.generate.batch_size=2", callbacks=stop_at(2))["step"] == 2


def exhaust_second_rank(project, is_training):
    hidden = LanguageModel.hidden

    def failing(model, *arguments):
        if model.module.training == is_training and model.parallel.mesh.world.rank:
            exhaust()
        return hidden(model, *arguments)

    LanguageModel.hidden = failing
    project.train(f"parallel.experts={1 + is_training}")


@pytest.mark.slow
@pytest.mark.parametrize("is_training", [True, False])
def test_one_rank_that_runs_out_ends_the_job_with_its_message(project, is_training):
    with pytest.raises(
        UserError, match=r"^model: this host ran out of memory while (training.* train\.recompute=true|evaluating)"
    ):
        forked(partial(exhaust_second_rank, project, is_training), 2)
