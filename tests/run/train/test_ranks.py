"""`polymoe.train` on several ranks gives what one process gives."""

import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

import polymoe
from polymoe.nn.block import find_blocks
from polymoe.nn.local_experts import LocalExperts, local_experts
from polymoe.parallel.gradients import is_sharded
from tests.helpers.projects import stop_at
from tests.helpers.ranks import run_ranks
from tests.helpers.simulated import DEVICE, on_simulated_device, on_simulated_ranks
from tests.run.jobs import assert_close_runs, steady_project, stored

SHORT = "train.steps=3", "train.lr=1e-3", "train.weight_decay=0.1", "checkpoint.every=0", "monitor.every=2"
UNEVEN = ", ".join(f"t{n}: {{train: {n}.txt, eval: {n}.txt}}" for n in (1, 9, 30))
CASES = {
    "full": ("granitemoe",),
    "lora": ("qwen2_moe", "model.lora.rank=2"),
    # Among equal experts, only the z-loss gives the router a first gradient that is more than rounding noise.
    "upcycled": ("llama", "model.upcycle={experts: 4, shared_expert_size: 4, correction_bias: true, z_coefficient: 1}"),
    "starved": ("deepseek_v3", "train.correction_rate=0.01", "train.recompute=true"),
    "uneven": ("granitemoe", f"tasks={{{UNEVEN}}}", "train.tokens_per_step=43", "train.seed=1"),
}
IDLE = 3


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """A case's project and settings, once one process has trained it."""
    done = {}

    def trained(case):
        if case not in done:
            family, *settings = CASES[case]
            project = steady_project(tmp_path_factory.mktemp(case), family)
            for targets in (1, 9, 30):
                (project.folder / f"{targets}.txt").write_text(("abcdefghij" * 3)[:targets])
            if case == "starved":
                weights = load_file(path := project.folder / "model/model.safetensors")
                next(bias for name, bias in weights.items() if "correction_bias" in name)[IDLE] = -100
                save_file(weights, path)
            done[case] = project, (*SHORT, *settings, "cache=cache")
            project.train(*done[case][1], "output=alone")
        return done[case]

    return trained


def train_all(jobs):
    return [project.train(*settings) for project, settings in jobs]


def assert_like_one_process(alone, size, layouts, tensor=1):
    jobs, outputs = [], []
    for case, experts, shard in layouts:
        project, settings = alone(case)
        outputs.append(f"on-{size}-{experts}-{shard}" + "-tensor" * (tensor > 1))
        shutil.rmtree(project.folder / outputs[-1], ignore_errors=True)
        layout = f"parallel={{experts: {experts}, tensor: {tensor}, shard: {shard}}}"
        jobs.append((project, (*settings, layout, f"output={outputs[-1]}")))
    summaries = run_ranks(size, train_all, jobs)
    assert all(summary == summaries[0] for summary in summaries)
    for (project, _), output in zip(jobs, outputs, strict=True):
        assert_close_runs(project, "alone", output)


def test_two_ranks_train_like_one(alone):
    assert_like_one_process(alone, 2, [("full", 1, False), ("lora", 2, False), ("starved", 2, False)])

    # An expert without tokens takes its steps and decays, on whichever rank it lives.
    project, _ = alone("starved")
    tensors, name = stored(project, "on-2-2-False"), "model.layers.1.mlp.experts.down_proj"
    assert [bool(moment.any()) for moment in tensors[f"optimizer.{name}.exp_avg"]] == [True, True, True, False]
    assert tensors[f"optimizer.{name}.step"] == 3


@pytest.mark.slow
def test_four_sharded_ranks_train_like_one(alone):
    assert_like_one_process(alone, 4, [("upcycled", 2, True), ("uneven", 2, True)])

    # Three examples for four ranks, so one has none.
    steps = alone("uneven")[0].metrics("on-4-2-True")[1:]
    assert [1, 9, 30] in [[round(40 * line[f"train/target_share/t{n}"]) for n in (1, 9, 30)] for line in steps]


@pytest.mark.slow
@pytest.mark.parametrize(("size", "experts"), [(2, 1), (2, 2), (4, 2), (4, 4)])
@pytest.mark.parametrize("shard", [False, True])
def test_every_case_on_every_layout(alone, size, experts, shard):
    assert_like_one_process(alone, size, [(case, experts, shard) for case in CASES])


def test_two_tensor_ranks_train_like_one(alone):
    assert_like_one_process(alone, 2, [("lora", 1, False), ("starved", 2, False)], tensor=2)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "experts", "shard"), [(2, 1, True), (2, 2, False), (4, 2, True), (4, 4, False)])
def test_every_case_on_tensor_ranks(alone, size, experts, shard):
    assert_like_one_process(alone, size, [(case, experts, shard) for case in CASES], tensor=2)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["starved", "lora"])
def test_a_checkpoint_moves_between_tensor_layouts_and_one_process(alone, case):
    project, settings = alone(case)
    settings = (*settings, "train.steps=5")
    project.train(*settings, "output=staying")
    layouts = [(2, "tensor: 2"), (4, "tensor: 2, experts: 2, shard: true"), (1, ""), (4, "tensor: 2, experts: 4")]
    for step, (size, layout) in enumerate([*layouts, (2, "tensor: 2, experts: 2, shard: true")], start=1):
        run_ranks(size, train_until, project, (*settings, f"parallel={{{layout}}}", "output=touring"), step)
    assert_close_runs(project, "staying", "touring")


def train_until(project, settings, last_step):
    project.train(*settings, callbacks=stop_at(last_step))


class Gathered(polymoe.Callback):
    """The dtypes in which the first layer's experts and router compute, and whether the experts are sharded."""

    def on_start(self, run):
        block, self.dtypes = find_blocks(run.model)[0], set()
        self.is_sharded = any(map(is_sharded, block.experts.module.parameters()))
        for part in (block.experts, block.router):
            part.module.register_forward_pre_hook(partial(self.note, part is block.experts))

    def note(self, is_experts, module, _):
        self.dtypes |= {(is_experts, weight.dtype) for weight in module.parameters()}


def train_gathered(project, *settings):
    project.train(*settings, f"train.device={DEVICE}", callbacks=[gathered := Gathered()])
    return gathered.is_sharded, gathered.dtypes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "experts", "family"), [(2, 1, "gpt_oss"), (2, 2, "gpt_oss"), (3, 1, "qwen2_moe"), (4, 2, "granitemoe")]
)
def test_a_monitored_run_gathers_its_experts_in_bf16_unless_one_rank_holds_them(tmp_path, size, experts, family):
    """Each example has a microbatch to itself, so that the layouts round alike."""
    project = steady_project(tmp_path, family)
    sizes = "train.steps=1", "train.microbatch_tokens=1", "train.tokens_per_step=100", "eval.max_examples=3"
    settings = (*SHORT, *sizes, "train.precision=bf16", "monitor={every: 1, watch: ['']}")
    on_simulated_device(train_gathered, project, *settings, "output=alone")
    layout = f"parallel={{experts: {experts}, shard: true}}"
    are_sharded, dtypes = on_simulated_ranks(size, train_gathered, project, *settings, layout)[0]
    assert are_sharded == (experts < size)
    assert dtypes == {(True, torch.bfloat16 if are_sharded else torch.float32), (False, torch.float32)}

    tolerance = 1e-4 if experts == 1 else 5e-2  # split experts round the sum of each rank's choices
    assert project.metrics("run")[1] == pytest.approx(project.metrics("alone")[1], tolerance, tolerance)
    expected = stored(project, "alone")
    for name, found in stored(project, "run").items():
        assert found.dtype == expected[name].dtype
        if name.endswith(".exp_avg"):
            assert (found - expected[name]).norm() <= tolerance * expected[name].norm() + 1e-8, name


class Holding(polymoe.Callback):
    """The first layer's experts as this rank has them, with their moments: when it starts, and when it ends."""

    def on_start(self, run):
        self.at_start = self.look(run)

    def on_end(self, run, summary):
        self.at_end = self.look(run)

    def look(self, run):
        experts = find_blocks(run.model)[0].experts.module
        held = (local_experts(experts) or LocalExperts(0, 4, 4)).held
        weight = next(weight for weight in experts.parameters() if weight.requires_grad)
        tensors = weight, run.optimizer.state[weight]["exp_avg"], run.optimizer.state[weight]["exp_avg_sq"]
        return held, torch.stack([(t.full_tensor() if hasattr(t, "full_tensor") else t).detach() for t in tensors])


def train_holding(project, settings, last_step):
    project.train(*settings, callbacks=[holding := Holding(), *stop_at(last_step)])
    return holding


@pytest.mark.parametrize("case", ["full", pytest.param("lora", marks=pytest.mark.slow)])
def test_experts_saved_on_two_ranks_load_exactly_on_four_and_on_one(alone, case):
    project, settings = alone(case)
    settings = (*settings, "output=moving")
    on_two = run_ranks(2, train_holding, project, (*settings, "parallel.experts=2"), 1)
    saved = torch.cat([holding.at_end[1] for holding in on_two], dim=1)
    assert len(saved[0].flatten(1).unique(dim=0)) == 4

    on_four = run_ranks(4, train_holding, project, (*settings, "parallel={experts: 2, shard: true}"), 2)
    for held, tensors in (holding.at_start for holding in on_four):
        assert torch.equal(tensors, saved[:, held])
    saved = torch.cat([holding.at_end[1] for holding in on_four[:2]], dim=1)

    assert torch.equal(train_holding(project, settings, 3).at_start[1], saved)
    assert_close_runs(project, "alone", "moving")


def test_a_full_run_resumes_without_reading_the_pretrained_weights(tmp_path):
    project = steady_project(tmp_path, "ernie4_5_moe")  # its constructor freezes a weight, and loading thaws it
    project.train("train.steps=2", callbacks=stop_at(1))
    (project.folder / "model/model.safetensors").unlink()
    assert project.train("train.steps=2")["status"] == "finished"
    assert stored(project, "run", 2).keys() == stored(project, "run", 1).keys()
