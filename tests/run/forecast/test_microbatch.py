"""What `train.microbatch_tokens: auto` comes to, and what the estimate counts on a GPU."""

import json
import math
from dataclasses import replace

import pytest
import torch

from polymoe import UserError
from polymoe.config import load_config
from polymoe.data import Batch
from polymoe.kernels import triton_backend
from polymoe.run.evaluate.commands import evaluate_config
from polymoe.run.forecast import fixed_weights, resources
from polymoe.run.forecast.forecast import Forecast
from polymoe.run.forecast.memory import OF_A_MICROBATCH
from polymoe.run.forecast.resources import Pool, equal_share_of_host
from polymoe.run.inspect import inspect
from polymoe.run.precision import Precision
from polymoe.run.train import train
from polymoe.store.folder import RunFolder
from polymoe.tune.trial import run_trial
from tests.helpers.projects import edit, stop_at
from tests.helpers.ranks import run_ranks
from tests.helpers.simulated import DEVICE, counting, on_simulated_device
from tests.run.forecast.test_forecast import forecast_of, host, plan_of, sizes
from tests.run.jobs import assert_close_runs, steady_project

CUDA = torch.device("cuda:0")
BF16, AMPLE = Precision(True, torch.float32), 2**40


@pytest.fixture
def project(tmp_path):
    project = steady_project(tmp_path)
    edit(project.config, "  microbatch_tokens: 64\n", "")
    edit(project.config, "tokens_per_step: 96", "tokens_per_step: 1024")
    edit(project.config, "steps: 8", "steps: 3")
    return project


@pytest.fixture
def hopper(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    monkeypatch.setattr(triton_backend, "_obstacle", lambda: None)


def gpus(*free):
    return [[host(), Pool((number,), f"cuda:{number}", False, size, AMPLE)] for number, size in enumerate(free)]


def on_gpus(project, *overrides, free=(AMPLE,), **placed):
    placed = {"device": CUDA, "precision": BF16} | placed
    return forecast_of(project, *overrides, ranks=len(free), pools=gpus(*free), **placed)


def recorded(project, run="run"):
    return json.loads((project.folder / run / "run.json").read_text())["defaults"]["train"].get("microbatch_tokens")


def enough_for(project, tokens):
    """On a CPU, with a little to spare."""
    return int(1.01 * forecast_of(project, f"train.microbatch_tokens={tokens}").demands[0].size)


def set_free(monkeypatch, free):
    monkeypatch.setattr(train, "pools", lambda _: [host(free)])


def test_a_gpu_takes_the_fewest_equal_parts_that_fit_with_a_margin(project, hopper):
    plan = plan_of(load_config(project.config, ["train.tokens_per_step=8192"]))
    plan = plan._replace(placement=replace(plan.placement, device=CUDA, precision=BF16))
    whole = Forecast.make(plan, None, gpus(AMPLE))
    passes = sum(sizes(whole)[name] for name in OF_A_MICROBATCH)
    found = [Forecast.make(plan, None, gpus(whole.demands[1].size + spare * passes)) for spare in (0.6, 0, -0.4, -1)]
    assert [forecast.estimate.microbatch_tokens for forecast in (whole, *found)] == [8192, 8192, 4224, 1408, 256]
    assert all(forecast.demands[1].size < forecast.demands[1].pool.free for forecast in found[:3])
    assert whole.spare_bytes() > AMPLE / 2 > passes > found[0].spare_bytes() > found[-1].spare_bytes() == 0


@pytest.mark.parametrize(
    ("settings", "free", "tokens"),
    [
        ((), AMPLE, 4224),
        ((), 0, 256),
        (("parallel.experts=2",), AMPLE, 2176),
        (("parallel.experts=2", "train.recompute=true"), AMPLE, 4224),
        (("parallel.experts=2", "parallel.overlap=none"), AMPLE, 4224),
        (("parallel.experts=2", "train.tokens_per_step=1024"), AMPLE, 640),
    ],
)
def test_ranks_go_by_the_fullest_gpu_and_take_two_parts_to_pair(project, hopper, settings, free, tokens):
    forecast = on_gpus(project, "train.tokens_per_step=8192", *settings, free=(AMPLE, free))
    assert forecast.estimate.microbatch_tokens == tokens


def test_a_cpu_takes_1024_unless_memory_is_short(project, command):
    large = "train.tokens_per_step=65536"
    assert "A microbatch has up to 1,024 tokens, which auto" in command("train", project.config, large, "--dry-run")[1]
    assert forecast_of(project, pools=[[host(enough_for(project, 512))]]).estimate.microbatch_tokens == 512


def test_a_run_keeps_its_size_while_that_fits_and_results_do_not_depend_on_it(project, monkeypatch):
    project.train("output=ample")
    set_free(monkeypatch, enough_for(project, 512))
    project.train("output=steady")
    project.train(callbacks=stop_at(1))
    project.train("output=shrunk", callbacks=stop_at(1))
    set_free(monkeypatch, AMPLE)
    project.train()
    set_free(monkeypatch, enough_for(project, 256))
    project.train("output=shrunk")
    assert [recorded(project, run) for run in ("ample", "steady", "run", "shrunk")] == [1024, 512, 512, 256]
    assert "256 tokens, since the former 512 no longer fit" in (project.folder / "shrunk/log.txt").read_text()
    assert load_config(project.folder / "run/config.yaml").train.microbatch_tokens == "auto"
    project.assert_same_runs("steady", "run")
    assert_close_runs(project, "ample", "shrunk")


def test_other_devices_and_a_number_in_between_choose_again(project, monkeypatch, hopper):
    set_free(monkeypatch, 0)
    project.train(callbacks=stop_at(1))
    last, plan = RunFolder(project.folder / "run").checkpoint(), plan_of(load_config(project.config))
    moves = [({}, [[host()]]), ({"ranks": 2}, [[host()]] * 2), ({"device": CUDA}, gpus(AMPLE))]
    found = [Forecast.make(plan._replace(placement=replace(plan.placement, **to)), last, pools) for to, pools in moves]
    assert [forecast.estimate.microbatch_tokens for forecast in found] == [256, 1024, 1024]
    set_free(monkeypatch, AMPLE)
    project.train("train.microbatch_tokens=100", callbacks=stop_at(2))
    assert recorded(project) is None
    project.train()
    assert recorded(project) == 1024


def train_on_device(project):
    with counting() as counts:
        Batch.filler().to(DEVICE)
    state = torch.get_device_module(DEVICE).get_rng_state()
    project.train(f"train.device={DEVICE}", "train.precision=fp32", "train.tokens_per_step=300", "monitor.every=2")
    return counts.waits.total(), torch.equal(state, torch.get_device_module(DEVICE).get_rng_state())


@pytest.mark.slow
def test_another_device_takes_a_step_in_one_padded_microbatch_with_the_cpus_results(project):
    project.train("output=cpu", "train.tokens_per_step=300", "monitor.every=2")
    assert on_simulated_device(train_on_device, project) == (0, True)
    assert recorded(project) == 384
    for expected, found in zip(project.metrics("cpu"), project.metrics(), strict=True):
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-4)


def test_concurrent_trials_share_the_host(project, monkeypatch):
    free = 2 * enough_for(project, 512)
    monkeypatch.setattr(resources, "pools", lambda _: [host(free)])
    assert equal_share_of_host(1) == math.inf
    run_trial(load_config(project.config, ["train.steps=1"]), lambda *_: False, equal_share_of_host(2))
    assert recorded(project) == 512


def with_one_rank_short(project):
    fixed_weights.free_bytes = lambda _, world: 0 if world.rank else AMPLE
    evaluate_config(load_config(project.config))
    inspect(load_config(project.config))


@pytest.mark.slow
def test_eval_and_inspect_agree_on_what_fits(project):
    run_ranks(2, with_one_rank_short, project)
    for log in ("evaluation/log.txt", "inspection/start/log.txt"):
        assert "A microbatch has up to 256 tokens." in (project.folder / "run" / log).read_text()


@pytest.mark.parametrize("value", ["0", "Auto", "1.5", "null"])
def test_a_wrong_value_is_told_of_both_kinds(project, value):
    with pytest.raises(UserError, match=r"train\.microbatch_tokens: found .* Give a whole number above 0, or auto\.$"):
        load_config(project.config, [f"train.microbatch_tokens={value}"])


def test_the_estimate_counts_what_only_a_gpu_needs(project, hopper):
    fused, plain = on_gpus(project), on_gpus(project, backend="grouped_mm")
    text = plan_of(load_config(project.config)).spec.architecture
    hidden, rows = text.hidden_size, 1024 * text.num_experts_per_tok
    assert sizes(fused)["Logits"] == 1024 * text.vocab_size * 10
    assert sizes(plain)["Activations"] - sizes(fused)["Activations"] == pytest.approx(
        2 * rows * (4 * hidden - hidden - 3 * text.intermediate_size)
    )
    extras = {"Gaps between tensors", "NCCL's buffers"}
    assert extras <= sizes(on_gpus(project, free=(AMPLE, AMPLE))).keys()
    assert not extras & sizes(forecast_of(project, ranks=2)).keys()


def test_the_estimate_goes_by_the_backend_that_auto_takes_without_a_compiler(project, hopper, monkeypatch):
    monkeypatch.setattr(triton_backend, "_obstacle", lambda: "needs a C compiler")
    assert sizes(on_gpus(project)) == sizes(on_gpus(project, backend="grouped_mm"))


def test_apples_gpus_draw_on_the_host_and_cannot_map_weights(project):
    forecast = forecast_of(project, "model.lora.rank=2", "train.tokens_per_step=4096", device=torch.device("mps"))
    ((_, _, parts),), frozen = forecast.demands, forecast.parts[0]
    assert (parts, frozen.least, forecast.estimate.microbatch_tokens) == (forecast.parts, frozen.size, 4096)


def test_a_gpu_with_too_small_a_share_is_warned_of(project, hopper):
    plan = plan_of(load_config(project.config, ["train.tokens_per_step=4096"]))
    plan = plan._replace(placement=replace(plan.placement, device=CUDA, precision=BF16))
    one, eight = (Forecast.make(plan, None, gpus(*[AMPLE] * ranks)) for ranks in (1, 8))
    assert replace(one, hidden_size=1024).warnings() == eight.warnings() == []  # it is as narrow as the demo's model
    (warning,) = replace(eight, hidden_size=1024).warnings()
    assert ("about 512 tokens" in warning, "set train.tokens_per_step=32768" in warning) == (True, True)
