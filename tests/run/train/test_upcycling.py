"""`polymoe train` with `model.moe`, `model.upcycle` and `train.correction_rate`."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

import polymoe
from polymoe.config import MoeConfig, load_config
from polymoe.nn.moe.options import Options
from polymoe.run.evaluate.commands import evaluate_config
from tests.helpers.projects import At, Project, stop_at

ALL_LOSSES = "z_coefficient: 0.01, orthogonality_coefficient: 0.1, correction_bias: true"


@pytest.fixture
def dense(tmp_path):
    return Project(tmp_path, "llama", attention_dropout=0)


def losses(project, *overrides):
    return {task: score["loss"] for task, score in evaluate_config(load_config(project.config, overrides)).items()}


def side(summary, when):
    return {task: scores[when] for task, scores in summary["tasks"].items()}


@pytest.mark.parametrize("lora", ["null", "{rank: 2}"])
@pytest.mark.parametrize(("options", "stock_type"), [("{}", "mixtral"), ("{shared_expert_size: 4}", "qwen2_moe")])
def test_upcycling_starts_at_the_dense_loss_learns_and_exports(dense, command, options, stock_type, lora):
    summary = dense.train(f"model.upcycle={options}", f"model.lora={lora}", "train.lr=0.03")
    assert side(summary, "before") == pytest.approx(losses(dense), abs=1e-5)
    assert summary["tasks"]["sums"]["after"] < summary["tasks"]["sums"]["before"] - 0.1
    assert command("export", dense.folder / "run", dense.folder / "out")[0] == 0
    assert AutoModelForCausalLM.from_pretrained(dense.folder / "out").config.model_type == stock_type
    assert losses(dense, "model.path=out") == pytest.approx(side(summary, "after"), abs=1e-5)


def test_a_model_without_a_stock_class_loads_through_polymoe(dense, command):
    (dense.folder / "model/generation_config.json").write_text('{"eos_token_id": [0, 5]}')
    summary = dense.train("model.upcycle={experts: 4, experts_by_task: {words: [0, 1], sums: [2, 3]}}")
    status, output, _ = command("export", dense.folder / "run", out := dense.folder / "out")
    assert (status, "because of experts_by_task" in output) == (0, True)
    with pytest.raises(ValueError, match="polymoe"):
        AutoModelForCausalLM.from_pretrained(out)
    torch.testing.assert_close(polymoe.load(out).state_dict(), dense.weights(), rtol=0, atol=0)
    assert losses(dense, "model.path=out") == pytest.approx(side(summary, "after"), abs=1e-6)

    seen = []

    class Look(polymoe.Callback):
        def on_end(self, run, summary):
            seen.append(run.monitor.diagnosis().routing[None].layers["model.layers.0.mlp.experts"].counts > 0)

    again = dense.train("model.path=out", "output=again", callbacks=[Look()])
    assert side(again, "before") == pytest.approx(side(summary, "after"), abs=1e-6)
    assert seen[0].tolist() == [[False, False, True, True], [True, True, False, False]]
    assert command("export", dense.folder / "again", dense.folder / "out2")[0] == 0
    polymoe.load(dense.folder / "out2").save_pretrained(dense.folder / "out3")
    assert json.loads((dense.folder / "out3/config.json").read_text())["model_type"] == "polymoe"
    assert polymoe.load(dense.folder / "out3").generation_config.eos_token_id == [0, 5]


def test_under_lora_in_bf16_the_copies_are_bf16_the_new_parts_train_and_the_run_exports(dense, command):
    seen = {}
    note = At(1, lambda run: seen.update(run.model.model.layers[0].mlp.named_parameters()))
    section = "model.upcycle={scale: 2.5, shared_expert_size: 4, gate_shared_expert: true}"
    dense.train(section, "model.lora={rank: 2}", "train.precision=bf16", "train.steps=2", callbacks=[note])
    assert {weight.dtype for weight in seen.values() if not weight.requires_grad} == {torch.bfloat16}
    assert seen["router.weight"].requires_grad
    assert seen["shared_expert_gate.weight"].any()
    assert command("export", dense.folder / "run", dense.folder / "out")[0] == 0


@pytest.mark.slow
def test_from_scratch_with_every_loss_resumes_exactly_and_ignores_the_layout(dense):
    settings = (
        "model.path=model/config.json",
        f"model.moe={{experts: 4, expert_size: 6, {ALL_LOSSES}}}",
        "monitor.every=1",
    )
    dense.train(*settings, "output=whole")
    dense.train(*settings, callbacks=stop_at(3))
    dense.train(*settings)
    dense.assert_same_runs("run", "whole")
    dense.train(*settings, "output=split", "train.microbatch_tokens=32", "train.recompute=true")
    torch.testing.assert_close(dense.weights("split"), dense.weights(), rtol=1e-3, atol=1e-4)
    assert dense.weights()["model.layers.0.mlp.router.correction_bias"].abs().max() > 0.001
    expected = {"train/balance_loss", "train/z_loss", "train/orthogonality_loss", "router/kept_2", "router/entropy"}
    assert expected | {"monitor/grad_norm/words"} < set(dense.metrics("split")[-1])


@pytest.mark.parametrize("setting", ["train.balance_coefficient=1", "model.moe.z_coefficient=1"])
def test_auxiliary_losses_reach_the_gradient_but_not_the_logged_loss(dense, setting):
    common = "model.path=model/config.json", "model.moe={experts: 4}", "train.steps=2", "train.lr=0"
    dense.train(*common, "train.balance_coefficient=0", "output=off")
    dense.train(*common, setting)
    off, on = dense.metrics("off")[-1], dense.metrics()[-1]
    assert on["train/loss"] == off["train/loss"]
    assert on["train/grad_norm"] != pytest.approx(off["train/grad_norm"], rel=1e-4)


@pytest.mark.parametrize("lora", ["null", "{rank: 2}"])
@pytest.mark.parametrize("family", ["deepseek_v3", "ernie4_5_moe"])
def test_a_pretrained_correction_bias_moves_against_the_load(tmp_path, command, family, lora):
    project, expected = Project(tmp_path, family), {}
    settings = "train.correction_rate=0.01", f"model.lora={lora}", "train.recompute=true", "train.steps=3"

    class Follow(polymoe.Callback):
        def on_step(self, run, metrics):
            (bias,) = (value for key, value in run.model.model.layers[1].state_dict().items() if "correction" in key)
            if run.step:
                counts = run.monitor.diagnosis().routing[None].layers["model.layers.1.mlp.experts"].counts.sum(axis=0)
                step, expected["counts"] = torch.tensor(counts - expected.get("counts", 0)), counts
                torch.testing.assert_close(bias, expected["bias"] + 0.01 * (step.float().mean() - step).sign())
            expected["bias"] = bias.clone()

    project.train(*settings, callbacks=[Follow(), *stop_at(2)])
    project.train(*settings, callbacks=[Follow()])
    assert command("export", tmp_path / "run", tmp_path / "out")[0] == 0
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out").model.layers[1].state_dict()
    assert [value.tolist() for key, value in exported.items() if "correction" in key] == [expected["bias"].tolist()]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.upcycle={top_k: 1}", "model.upcycle: copies of a block equal it only if"),
        ("model.upcycle={top_k: 9}", "model.upcycle: found top_k=9 with 8 experts. Lower it, or add experts."),
        ("model.upcycle={groups: 2}", "model.upcycle: found groups=2, which does nothing alone"),
        ("model.upcycle={expert_size: 3}", "model.upcycle.expert_size: it follows from the dense model's width, 12"),
        ("model.upcycle={shared_expert_size: 12}", "model.upcycle.shared_expert_size: found 12"),
        ("model.upcycle={layers: [2]}", "model.upcycle.layers: found 2"),
        ("model.upcycle={experts: 2, experts_by_task: {sum: [0, 1], words: [0, 1]}}", "Did you mean 'sums'?"),
        ("model.upcycle={topk: 2}", "Did you mean 'top_k'?"),
        ("model.moe={}", "Use only 'upcycle'"),
        ("model.upcycle=null", "make it one with model.upcycle"),
    ],
)
def test_mistakes_are_named_before_any_weights_load(dense, command, override, message):
    (dense.folder / "model/model.safetensors").unlink()
    status, _, error = command("train", dense.config, override)
    assert (status, message in error) == (2, True), error


def test_mistakes_on_a_model_that_is_an_moe(project, command):
    assert "is an MoE already" in command("train", project.config, "model.upcycle={}")[2]
    assert "has no correction bias" in command("train", project.config, "train.correction_rate=0.001")[2]


def test_a_newer_export_is_refused(dense, command):
    (dense.folder / "model/config.json").write_text(json.dumps({"format": 2, "model_type": "polymoe"}))
    assert "Upgrade polymoe" in command("eval", dense.config)[2]


def test_the_config_has_every_option_that_suits_a_language_model():
    elsewhere = {"hidden_size", "num_experts", "activation", "expert_bias", "backend", "experts_by_type"}
    elsewhere |= {"recompute", "balance_coefficient", "correction_rate"}  # under `train`
    assert set(Options.__dataclass_fields__) - set(MoeConfig.model_fields) == elsewhere
