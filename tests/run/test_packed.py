"""A job on packed experts gives what the same job gives on the widened model."""

import gc
import re
import shutil
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoModelForImageTextToText

import polymoe
from polymoe import UserError
from polymoe.config import load_config
from polymoe.kernels.quantize import quantize
from polymoe.models import streaming
from polymoe.models.formats import merged
from polymoe.nn.block import expert_stacks
from polymoe.run.export import export
from polymoe.run.inspect import inspect
from tests.helpers import bases
from tests.helpers.bases import LORA, QUICK, assert_as_trained, edit_weights, layout_of, read_json, stock, stored_in
from tests.helpers.projects import stop_at
from tests.helpers.quantized import CASES, ship
from tests.helpers.ranks import run_ranks
from tests.monitor.cases import assert_same
from tests.run.jobs import steady_project, stored
from tests.run.test_inspect import results

TWIN = "model.path=twin"
SHORT = LORA, "train.steps=3", "train.lr=1e-3", "checkpoint.every=0", "monitor.every=2", "cache=cache"
GENERATING = "tasks.sums.generate={max_new_tokens: 3}"
SHARDS_CODES = torch.__version__ >= "2.13"
SHIPPED = ["gpt_oss-mxfp4", "qwen3_moe-fp8", "deepseek_v3-int4"]


def packed_project(folder, case, prepare=lambda project: None):
    """Returns the project, with a wide `twin` beside its model, and the settings of its packed side."""
    if case in CASES:
        family, format, sizes = CASES[case]
        prepare(project := steady_project(folder, family, **sizes))
        ship(folder / "model", folder / "twin", format)
        return project, ()
    family, format = case.split("+")
    prepare(project := steady_project(folder, family))
    twin = stock(folder / "model")
    for _, side in expert_stacks(twin).values():
        side.matrix.data.copy_(quantize(side.matrix.detach(), format).widen(torch.float32))
    twin.save_pretrained(folder / "twin")
    bases.byte_tokenizer().save_pretrained(folder / "twin")
    return project, (f"model.quantize={format}",)


def assert_like_twin(project, run):
    for expected, found in zip(project.metrics("wide"), project.metrics(run), strict=True):
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-4), run
    # AdamW's moments hold every gradient.
    torch.testing.assert_close(stored(project, run), stored(project, "wide"), rtol=1e-3, atol=2e-5)


def train_all(jobs):
    return [project.train(*settings) for project, settings in jobs]


@pytest.mark.parametrize(
    ("cases", "layouts"),
    [
        (SHIPPED, ["{experts: 2}"]),
        pytest.param(
            [*SHIPPED, "qwen3_moe-int4_zeros", "granitemoe+int4", "gpt_oss+fp8", "mixtral+int4"],
            ["{experts: 1}", "{experts: 2}", "{experts: 2, shard: true}", *["{shard: true}"] * SHARDS_CODES],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_losses_gradients_findings_and_answers_on_one_rank_and_two(tmp_path, cases, layouts):
    jobs = []
    for case in cases:
        project, packing = packed_project(tmp_path / case, case)
        project.train(*SHORT, GENERATING, TWIN, "output=wide")
        project.train(*SHORT, GENERATING, *packing, "output=alone")
        assert_like_twin(project, "alone")
        for number, layout in enumerate(layouts):
            jobs.append((project, (*SHORT, GENERATING, *packing, f"parallel={layout}", f"output=on{number}")))
    run_ranks(2, train_all, jobs)
    for project, settings in jobs:
        assert_like_twin(project, settings[-1].removeprefix("output="))


@pytest.mark.parametrize(
    "settings",
    [
        ("model.lora.targets=[attention]",),
        ("train.recompute=true", "balance.method=pcgrad"),
        pytest.param(("train.precision=bf16", "train.steps=1"), marks=pytest.mark.slow),
    ],
)
def test_other_ways_to_train(tmp_path, settings):
    project, _ = packed_project(tmp_path, "gpt_oss-mxfp4")
    project.train(*SHORT, *settings, TWIN, "output=wide")
    project.train(*SHORT, *settings)
    assert_like_twin(project, "run")


@pytest.mark.parametrize("settings", [(), (LORA,)])
def test_inspect_sees_the_gradients_of_the_widened_weights(tmp_path, settings):
    project, _ = packed_project(tmp_path, "gpt_oss-mxfp4")
    found, expected = (
        results(project, inspect(load_config(project.config, [*settings, "inspect.tokens=300", *side])))[2]
        for side in ((), (TWIN,))
    )
    assert_same(found, expected, "packed")


@pytest.mark.parametrize("case", ["deepseek_v3-int4", "granitemoe+fp8"])
def test_a_run_resumes_exactly_and_only_on_the_same_codes(tmp_path, case):
    project, packing = packed_project(tmp_path, case)
    project.train(*SHORT, *packing, "output=whole")
    project.train(*SHORT, *packing, callbacks=stop_at(2))
    if packing:
        for other in ((), ("model.quantize=int4",)):
            with pytest.raises(UserError, match=r"model\.quantize"):
                project.train(*SHORT, *other)
    project.train(*SHORT, *packing)
    torch.testing.assert_close(stored(project, "run"), stored(project, "whole"), rtol=0, atol=0)
    edit_weights(
        project, lambda weights: next(w for name, w in weights.items() if "scale" in name or w.ndim == 3).mul_(2)
    )
    with pytest.raises(UserError, match="the weights differ"):
        export(tmp_path / "run", tmp_path / "out")


@pytest.mark.parametrize("case", ["gpt_oss-mxfp4", "granitemoe+int4"])
def test_full_training_is_refused_before_anything_is_written(tmp_path, command, case):
    project, packing = packed_project(tmp_path, case)
    status, _, errors = command("train", project.config, *packing)
    assert status == 2
    assert re.search(r"model\.lora: is missing, but .*quanti.* full training", " ".join(errors.split()))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("case", [*SHIPPED, "granitemoe+int4", "mixtral+fp8"])
def test_both_exports_are_the_model_that_trained(tmp_path, case):
    project, packing = packed_project(tmp_path, case)
    project.train(*QUICK, LORA, *packing)
    notes = export(tmp_path / "run", tmp_path / "merged").notes
    assert_as_trained(stock(tmp_path / "merged"), project)
    assert layout_of(tmp_path / "merged") == layout_of(tmp_path / "twin")
    assert "quantization_config" not in read_json(tmp_path / "merged/config.json")
    assert ("rounded to" if packing else "is wide") in notes[0]

    notes = export(tmp_path / "run", tmp_path / "adapter", adapter=True).notes
    assert_as_trained(PeftModel.from_pretrained(stock(tmp_path / "twin"), tmp_path / "adapter"), project)
    assert read_json(tmp_path / "adapter/adapter_config.json")["base_model_name_or_path"] == str(tmp_path / "model")
    assert ("On the wide base it gives other outputs" if packing else "dequantised") in notes[0]


def test_a_layer_that_did_not_train_is_widened_too(tmp_path):
    def add_layer(project):
        edit_weights(project, lambda w: w.update({n.replace(".1.", ".2.", 1): w[n] + 0.1 for n in w if "rs.1." in n}))

    project, _ = packed_project(tmp_path, "deepseek_v3-fp8", add_layer)
    project.train(*QUICK, LORA)
    export(tmp_path / "run", tmp_path / "out")
    found, expected = (
        {n: t for n, t in stored_in(tmp_path / side).items() if "rs.2." in n} for side in ("out", "twin")
    )
    assert len(expected) > 12
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_the_adapter_of_a_multimodal_base_fits_its_own_class(tmp_path):
    bases.make_multimodal(project := steady_project(tmp_path), "qwen3_5_moe")
    project.train(*QUICK, LORA, "model.quantize=int4")
    assert "Load its base as" in " ".join(export(tmp_path / "run", tmp_path / "adapter", adapter=True).notes)
    export(tmp_path / "run", tmp_path / "merged")
    assert_as_trained(stock(tmp_path / "merged", AutoModelForImageTextToText), project)


@pytest.mark.parametrize("side", [(), (TWIN,)])
@pytest.mark.parametrize("rate", [1e-5, 0.3])
def test_an_export_in_bf16_says_how_much_of_the_update_rounding_has_cost(tmp_path, side, rate):
    project, _ = packed_project(tmp_path, "gpt_oss-mxfp4")
    project.train(*QUICK, LORA, "model.lora.targets=[experts]", f"train.lr={rate}", *side)
    export(tmp_path / "run", tmp_path / "exact")
    notes = " ".join(export(tmp_path / "run", tmp_path / "rounded", bf16=True).notes)
    base, exact, rounded = (
        torch.cat([t.flatten().float() for name, t in sorted(stored_in(tmp_path / f).items()) if name.endswith("proj")])
        for f in ("twin", "exact", "rounded")
    )
    assert torch.equal(rounded, exact.bfloat16().float())
    share = float((rounded - exact).norm() / (exact - base).norm())
    assert (share > 0.5) == (rate < 0.01)
    said = [int(number) for number in re.findall(r"adapted weights by (\d+)%", notes)]
    assert said == ([pytest.approx(100 * share, abs=1)] if rate < 0.01 else [])


@pytest.mark.parametrize("adapter", [False, True])
def test_an_export_widens_one_layer_at_a_time(tmp_path, monkeypatch, adapter):
    project, _ = packed_project(tmp_path, "gpt_oss-mxfp4")
    project.train(*QUICK, LORA)
    widen, storages, alive = streaming.widen_stack, [], []

    def noting(*args):
        alive.append(sum(not storage.expired() for storage in storages))
        storages.append(StorageWeakRef((wide := widen(*args)).untyped_storage()))
        return wide

    monkeypatch.setattr(streaming, "widen_stack", noting)
    gc.disable()  # what only a collection frees would stay far too long
    try:
        export(tmp_path / "run", tmp_path / "out", adapter=adapter, bf16=True)
    finally:
        gc.enable()
    assert max(alive) == 1  # the other projection of the same layer


def test_a_wrong_expert_fails_the_check_of_a_streamed_export(tmp_path, monkeypatch):
    project, _ = packed_project(tmp_path, "qwen3_moe-fp8")
    project.train(*QUICK, LORA)
    write, wrong = merged.write_weights, "model.layers.1.mlp.experts.3.up_proj.weight"

    def spoilt(folder, shards, values):
        write(folder, shards, lambda name: values(name) * (1 + 1e-6 * (name == wrong)))

    monkeypatch.setattr(merged, "write_weights", spoilt)
    with pytest.raises(UserError, match=r"layers\.1\.mlp\.experts\.gate_up_proj does not load as it was trained"):
        export(tmp_path / "run", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_quantised_model_s_config_alone_gives_random_wide_weights(tmp_path):
    project, _ = packed_project(tmp_path, "gpt_oss-mxfp4")
    project.train(*QUICK, "model.path=model/config.json")
    export(tmp_path / "run", tmp_path / "out")
    assert_as_trained(polymoe.load(tmp_path / "out"), project)
    with pytest.raises(UserError, match="packs only the experts of a pretrained MoE"):
        project.train(LORA, "model.path=model/config.json", "model.quantize=int4")


def test_kimi_trains_and_exports_as_the_deepseek_that_it_is(tmp_path):
    project, _ = packed_project(tmp_path, "deepseek_v3-int4")
    bases.edit_json(tmp_path / "model/config.json", model_type="kimi_k2")
    edit_weights(project, lambda w: w.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(2)}))
    project.train(*QUICK, LORA, "model.config.model_type=deepseek_v3")
    export(tmp_path / "run", tmp_path / "out")
    assert_as_trained(stock(tmp_path / "out"), project)


def test_a_dry_run_counts_the_weights_that_the_codes_stand_for(tmp_path, command):
    project, _ = packed_project(tmp_path, "gpt_oss-mxfp4")
    packed, wide = (command("train", project.config, LORA, *side, "--dry-run")[1] for side in ((), (TWIN,)))
    assert re.findall(r"of [\d,]+\s+parameters", wide) == [re.search(r"of [\d,]+\s+parameters", packed)[0]]
    assert "The experts, packed as mxfp4, run on" in packed


def test_a_merge_that_the_disk_cannot_hold_is_refused_before_it_is_written(tmp_path, monkeypatch):
    project, _ = packed_project(tmp_path, "gpt_oss-mxfp4")
    project.train(*QUICK, LORA)
    size = sum(tensor.nbytes for tensor in stored_in(tmp_path / "twin").values())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=2**40, free=size - 1))
    with pytest.raises(UserError, match="the merged model takes"):
        export(tmp_path / "run", tmp_path / "out")
    export(tmp_path / "run", tmp_path / "out", bf16=True)


def test_a_torch_that_cannot_shard_codes_is_named_before_weights_load(tmp_path, command, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.11.0"))
    job = "train", steady_project(tmp_path).config, LORA, "model.quantize=fp8", "parallel.shard=true", "--dry-run"
    status, _, errors = command(*job, "--nproc", 2)
    assert (status, "torch 2.11.0 cannot shard packed experts" in errors) == (2, True)
    assert command(*job, "parallel.experts=2", "--nproc", 2)[0] == 0
