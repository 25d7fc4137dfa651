"""`polymoe prune` from a config to a folder that stock transformers loads."""

import json
import re
import shlex

import pytest
import torch
import torch.nn.functional as F

from polymoe import UserError
from polymoe.config import load_config
from polymoe.models.pruning import checkpoint
from polymoe.run.evaluate.commands import evaluate_config
from polymoe.run.export import export
from polymoe.run.model_spec import ModelSpec
from polymoe.run.prune.choice import Checked
from polymoe.run.prune.prune import prune
from polymoe.run.session import Session
from tests.helpers.bases import LORA, QUICK, edit_weights, read_json, stock, stored_in
from tests.helpers.quantized import ship
from tests.helpers.texts import jsonl
from tests.run.jobs import steady_project

SIZES = {
    "granitemoe": {"num_local_experts": 8, "intermediate_size": 32},
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 32},
    "deepseek_v3": {"n_routed_experts": 8, "n_group": 2, "moe_intermediate_size": 32},
    "gpt_oss": {"num_local_experts": 8, "intermediate_size": 32},
}
ALREADY = "exists and is not an empty folder. Choose another, or remove it."
WATCHED = "tasks.other={eval: words.txt}"


def pruned(project, *overrides, keep=0.5, run=None, name="small"):
    prune(load_config(project.config, overrides), project.folder / name, keep, run and project.folder / run)
    return read_json(project.folder / name / "polymoe_pruning.json")


@torch.no_grad()
def stock_losses(project, name, *overrides):
    config, model = load_config(project.config, overrides), stock(project.folder / name).eval()
    losses = {}
    for task in ModelSpec.read(config.model, 0).tasks(config):
        of_targets = []
        for example in task.eval:
            scores = model(torch.tensor(example.tokens)[None], use_cache=False).logits[0, :-1]
            loss_N = F.cross_entropy(scores, torch.tensor(example.labels[1:]), reduction="none")
            of_targets += loss_N[example.is_target[1:]].tolist()
        losses[task.name] = sum(of_targets) / len(of_targets)
    return losses


def losses_in(scores):
    return {name: score["loss"] for name, score in scores.items()}


def routed_values(folder):
    return sum(w.numel() for name, w in stock(folder).named_parameters() if re.search(r"\.experts\..*proj$", name))


@pytest.mark.parametrize("family", SIZES)
def test_the_pruned_model_loads_in_stock_transformers_with_the_reported_loss(tmp_path, family):
    project = steady_project(tmp_path, family, **SIZES[family])
    record = pruned(project, WATCHED)
    for side, name in (("before", "model"), ("after", "small")):
        assert losses_in(record[side]["tasks"]) == pytest.approx(stock_losses(project, name, WATCHED), abs=1e-4)
        assert record[side]["parameters"] == stock(tmp_path / name).num_parameters()
        assert record[side]["bytes"] == sum(tensor.nbytes for tensor in stored_in(tmp_path / name).values())
    assert 0.4 < routed_values(tmp_path / "small") / routed_values(tmp_path / "model") <= 0.5
    assert {path.name for path in (tmp_path / "small").iterdir()} == {
        *(path.name for path in (tmp_path / "model").iterdir()),
        "polymoe_pruning.json",
    }


@pytest.mark.parametrize("useless", ["experts", "units"])
def test_what_is_planted_as_useless_goes_and_the_loss_stays(tmp_path, useless):
    project = steady_project(tmp_path, "gpt_oss", **SIZES["gpt_oss"])

    def plant(weights):
        for name, weight in weights.items():
            if useless == "experts" and name.endswith("router.bias"):
                weight[::2] = -1e3
            elif useless == "units" and name.endswith("down_proj"):
                weight[:, ::2] = 0

    edit_weights(project, plant)
    project.train("train.steps=30", "eval.every=0", "monitor.every=0", "model.lora={targets: [attention]}")
    record = pruned(project, run="run")
    assert (record["after"]["experts"], record["after"]["width"]) == ((4, 32) if useless == "experts" else (8, 16))
    assert useless == "units" or record["kept_experts"] == [[1, 3, 5, 7]] * 2
    assert losses_in(record["after"]["tasks"]) == pytest.approx(losses_in(record["before"]["tasks"]), abs=1e-4)


def test_the_command_prints_every_score_and_training_recovers(tmp_path, command):
    project = steady_project(tmp_path, **SIZES["granitemoe"])
    project.train("train.steps=30", "eval.every=0", "monitor.every=0")
    settings = WATCHED, "tasks.sums.generate={max_new_tokens: 3}", "parallel.experts=2"
    arguments = "prune", project.config, tmp_path / "small", *settings, "--keep", 0.3, "--checkpoint", tmp_path / "run"
    status, out, _ = command(*arguments)
    record = read_json(tmp_path / "small/polymoe_pruning.json")
    assert not status
    assert record["after"]["experts"] % 2 == 0
    for row in (r"sums +loss", r"sums +exact_match", r"other \(watched\) +loss", "Weights on disk", "Tokens/s"):
        assert re.search(row, out)
    assert f"{record['after']['tasks']['other']['loss']:.4f}" in out
    trained = evaluate_config(load_config(project.config, [WATCHED]), tmp_path / "run")
    assert losses_in(record["before"]["tasks"]) == pytest.approx(losses_in(trained), abs=1e-4)

    project.train(*QUICK, "train.steps=8", "eval.max_examples=null", "model.path=small", "output=again")
    sums = json.loads((tmp_path / "again/summary.json").read_text())["tasks"]["sums"]
    assert sums["after"] < sums["before"] == pytest.approx(record["after"]["tasks"]["sums"]["loss"], abs=1e-4)
    assert command(*arguments)[::2] == (2, f"error: {tmp_path / 'small'}: {ALREADY}\n")


def test_a_run_its_adapter_and_its_export_give_the_same_model(tmp_path):
    project = steady_project(tmp_path, "qwen3_moe", **SIZES["qwen3_moe"])
    project.train(*QUICK, LORA)
    export(tmp_path / "run", tmp_path / "adapter", adapter=True)
    export(tmp_path / "run", tmp_path / "merged")
    for name in ("merged", "run", "adapter"):
        pruned(project, f"model.path={name}", name=f"of-{name}")
        torch.testing.assert_close(stored_in(tmp_path / f"of-{name}"), stored_in(tmp_path / "of-merged"))


def test_packed_experts_stay_packed_and_a_run_on_them_is_refused(tmp_path):
    project = steady_project(tmp_path, "gpt_oss", hidden_size=64, intermediate_size=64)
    ship(tmp_path / "model", tmp_path / "twin", "mxfp4")
    record = pruned(project)
    assert "model.layers.0.mlp.experts.down_proj_blocks" in stored_in(tmp_path / "small")
    found = evaluate_config(load_config(project.config, ["model.path=small"]))
    assert losses_in(found) == pytest.approx(losses_in(record["after"]["tasks"]))
    project.train(*QUICK, LORA)
    with pytest.raises(UserError, match="adapters on packed experts can only be merged into wide ones"):
        pruned(project, run="run", name="wide")


def test_a_wide_model_may_be_scored_packed_and_is_written_wide(tmp_path):
    project = steady_project(tmp_path, "qwen3_moe", **SIZES["qwen3_moe"])
    pruned(project, "model.quantize=int4", LORA)
    assert routed_values(tmp_path / "small") <= routed_values(tmp_path / "model") / 2


def test_packing_does_not_change_what_is_kept(tmp_path):
    project = steady_project(tmp_path, **SIZES["granitemoe"])
    pruned(project)
    pruned(project, "train.share_prefixes=false", "train.microbatch_tokens=24", name="apart")
    torch.testing.assert_close(stored_in(tmp_path / "apart"), stored_in(tmp_path / "small"), rtol=0, atol=0)


def test_a_fall_in_one_loss_does_not_pay_for_a_rise_in_another():
    whole, gentle, lopsided, wrecked = (
        Checked(None, losses, 1.0) for losses in ([1, 5], [1.1, 5], [1.5, 4], [float("nan"), 1])
    )
    assert min([wrecked, lopsided, gentle], key=lambda checked: checked.damage(whole)) is gentle


@pytest.mark.parametrize("precision", ["train.precision=fp32", "train.precision=bf16"])
def test_a_checkpoint_that_differs_from_its_candidate_is_not_kept(tmp_path, monkeypatch, precision):
    project, apply = steady_project(tmp_path, **SIZES["granitemoe"]), checkpoint._Cut.apply
    pruned(project, precision, name="sound")
    monkeypatch.setattr(checkpoint._Cut, "apply", lambda cut, part: apply(cut, part).flip(cut.axis - 1))
    with pytest.raises(UserError, match="small: the model failed its check and was removed"):
        pruned(project, precision)
    assert not [path for path in tmp_path.iterdir() if "small" in path.name]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--keep", "50"], "--keep: found 50. Give a share above 0 and up to 1"),
        (["--keep", "nan"], "--keep: found nan"),
        (["--keep", "0.1"], "the least that this model can have is 2 experts of 8 units"),
        (["model.path=model/config.json"], "its experts are yet to be trained"),
        (["tasks.sums.train=one.jsonl"], "tasks.sums.train: has too few different records"),
        (["model.new_tokens=['<x>']"], "model.new_tokens: the model is yet to learn them"),
        (["tasks={other: {eval: words.txt}}"], "none has a 'train' source"),
    ],
)
def test_mistakes_are_named_before_weights_load(project, command, monkeypatch, arguments, message):
    (project.folder / "one.jsonl").write_text(jsonl(*[{"q": "9+9=", "a": "18"}] * 2))
    monkeypatch.setattr(Session, "load_model", None)
    status, _, errors = command("prune", project.config, project.folder / "small", *arguments)
    assert status == 2
    assert message in errors
    assert not (project.folder / "small").exists()


def test_a_full_disk_is_named_before_scoring(project, monkeypatch):
    monkeypatch.setattr("polymoe.run.prune.source.free_space", lambda _: 100)
    monkeypatch.setattr(Session, "load_model", None)
    with pytest.raises(UserError, match=r"small: the pruned model at least takes .* Choose another disk"):
        pruned(project)


def test_a_forgotten_folder_is_not_taken_from_an_override(project, command):
    status, _, errors = command("prune", project.config, "--keep", 0.5, "prune.tokens=2000")
    assert (status, errors.split(". ")[0]) == (2, "error: DIR: found prune.tokens=2000, which is an override")


def test_the_printed_overrides_train_a_model_that_began_from_a_config(project, command):
    start = "model.path=model/config.json", "model.config={num_local_experts: 6}"
    project.train(*QUICK, *start)
    _, out, _ = command("prune", project.config, project.folder / "a b", *start, "--checkpoint", project.folder / "run")
    assert out.startswith("Pruning step 2 of the run")
    project.train(*QUICK, *start, "output=again", *shlex.split(out.rpartition("and with ")[2]))
    assert read_json(project.folder / "again/model/config.json")["num_local_experts"] < 6
