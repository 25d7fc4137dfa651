"""The checks before a run, and `--dry-run`."""

import math
import re
import shutil
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from polymoe import Callback, Monitor, UserError
from polymoe.config import load_config
from polymoe.models.language_model import LanguageModel
from polymoe.parallel.gradients import local_part
from polymoe.ranks.collectives import Ranks
from polymoe.run import model_spec
from polymoe.run.forecast import dry_run, resources
from polymoe.run.forecast.forecast import Forecast, TooLarge
from polymoe.run.forecast.memory import MemoryEstimate
from polymoe.run.forecast.misfits import misfits
from polymoe.run.forecast.resources import Pool, free_bytes, pools
from polymoe.run.session import open_session
from polymoe.run.train import train
from polymoe.run.train.plan import plan_training
from tests.helpers.projects import SUMS, At, Project, stop_at
from tests.helpers.ranks import run_ranks
from tests.helpers.texts import jsonl
from tests.helpers.tiny import MOE_FAMILIES, VOCAB, some_tokens, tiny_config, tiny_model
from tests.run.jobs import stored
from tests.run.test_packed import packed_project

CPU, MIB = torch.device("cpu"), 2**20


def host(free=2**40, ceiling=2**40):
    return Pool(("host",), "this host", True, free, ceiling)


def plan_of(config, ranks=1):
    with open_session(config, training=True, planned_ranks=ranks) as session:
        return plan_training(session)


def forecast_of(project, *overrides, ranks=1, pools=None, **placed):
    config = load_config(project.config, overrides)
    plan = plan_of(config, ranks)
    plan = plan._replace(placement=replace(plan.placement, **placed))
    return Forecast.make(plan, None, pools or [[host()]] * ranks)


def sizes(forecast):
    return {part.name: part.size for part in forecast.parts}


def forbid_weights(monkeypatch):
    def load(*arguments, load_model=model_spec.load_model, **options):
        assert options["blank"]
        assert torch.get_default_device().type == "meta"
        return load_model(*arguments, **options)

    monkeypatch.setattr(model_spec, "load_model", load)


def set_free_disk(monkeypatch, free):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=2**40, free=free))


def test_a_dry_run_shows_the_plan_without_weights_ranks_or_a_folder(project, command, monkeypatch):
    forbid_weights(monkeypatch)
    monkeypatch.setattr("polymoe.cli.subcommands.launch", None)
    status, output, errors = command("train", project.config, "parallel.experts=2", "--dry-run", "--nproc", 2)
    assert (status, errors, (project.folder / "run").exists()) == (0, "", False)
    total = sum(weight.numel() for weight in tiny_model("granitemoe").parameters())
    expected = [f"Training {total:,} of {total:,} parameters", "There are 2 ranks. Experts are split over 2", "⟦"]
    expected += ["AdamW's moments", "for 2 ranks", "for a checkpoint", "a new run would start"]
    assert [text for text in expected if text not in output] == []


def test_a_dry_run_says_whether_tokens_are_sent_in_fp8(project, command):
    for experts, words in ((2, "Tokens go to their experts in FP8."), (1, "parallel.fp8_dispatch has no effect")):
        layout = f"parallel={{experts: {experts}, fp8_dispatch: true}}"
        _, output, errors = command("train", project.config, layout, "--dry-run", "--nproc", 2)
        assert words in " ".join((output + errors).split())


def test_a_dry_run_tells_what_the_run_then_does(project, command):
    def plan(*overrides):
        status, output, errors = command("train", project.config, *overrides, "--dry-run")
        return errors if status else output

    epochs = re.search(r"Expected epochs: sums ([\d.]+), words ([\d.]+)\.", plan()).groups()
    project.train(callbacks=stop_at(3))
    files = {path: path.stat().st_mtime_ns for path in (project.folder / "run").rglob("*")}
    assert "would resume after step 3." in plan()
    assert plan("train.lr=0.5").startswith("error: train.lr: found 0.5, but the run")
    assert files == {path: path.stat().st_mtime_ns for path in (project.folder / "run").rglob("*")}
    project.train()
    assert "has finished already" in plan()
    reached = [project.metrics()[-1][f"train/epochs/{name}"] for name in ("sums", "words")]
    assert reached == pytest.approx(list(map(float, epochs)), rel=0.25)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["parallel.experts=2"], "parallel.experts: found 2, which does not divide the number of ranks, 1"),
        (["parallel.experts=3", "--nproc", 3], "parallel.experts: found 3, which does not divide the 4 experts"),
        (["parallel.tensor=2"], "parallel.tensor: found 2, which does not divide the number of ranks, 1"),
        (["parallel.tensor=4", "--nproc", 4], "parallel.tensor: found 4, which does not divide the 2 attention heads"),
        (["output=."], "would overwrite its config.yaml"),
        (["output=words.txt/run"], "words.txt is no writable folder"),
        (["--ray", "auto"], "--dry-run: it plans for this host alone"),
    ],
)
def test_a_dry_run_refuses_what_the_run_would(project, command, arguments, message):
    status, _, errors = command("train", project.config, *arguments, "--dry-run")
    assert (status, message in errors) == (2, True)


@pytest.mark.parametrize("lora", ["model.lora=null", "model.lora.rank=2"])
def test_the_state_and_the_checkpoint_are_estimated_exactly(project, lora):
    forecast, runs = forecast_of(project, lora), []
    project.train(lora, "train.steps=1", callbacks=[At(1, runs.append)])
    for name, learns in (("Trained weights", True), ("Frozen weights", False)):
        assert sizes(forecast).get(name, 0) == sum(
            w.nbytes for w in runs[0].model.parameters() if w.requires_grad == learns
        )
    saved = sum(tensor.nbytes for name, tensor in stored(project, "run").items() if not name.endswith(".step"))
    assert forecast.disk.checkpoint == forecast.demands[0].least / 2 == saved


def test_new_tokens_and_a_tied_heads_adapter_are_counted_once(project):
    settings = "model.lora={rank: 2, targets: [embeddings]}", "model.new_tokens=[<a>, <b>]"
    base, found = sizes(forecast_of(project, "model.lora.rank=2")), sizes(forecast_of(project, *settings))
    assert found["Frozen weights"] - base["Frozen weights"] == 4 * 2 * 16
    assert found["Trained weights"] == 4 * (2 * (VOCAB + 2 + 16) + 2 * 16)


def kept_for_backward(module, tokens):
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        module.train().base_model(tokens)
    return sum(kept[place] for place in kept.keys() - {weight.data_ptr() for weight in module.parameters()})


def test_the_estimate_counts_what_dropout_keeps(project):
    estimated, kept = [], []
    for chance in (0, 0.1):
        plan = plan_of(load_config(project.config, [f"model.lora.dropout={chance}"]))
        estimate = MemoryEstimate(plan)
        copies = sum(part.size for part in estimate.parts() if "dropout" in part.name)
        estimated.append(estimate.passes.packed(22, 11) + copies)
        kept.append(kept_for_backward(plan.spec.build(torch.float32), some_tokens()))
    assert 1 <= (estimated[1] - estimated[0]) / (kept[1] - kept[0]) < 2.5  # it adds a layer for backward


def test_splitting_and_sharding_divide_the_state(project):
    weights = dict(tiny_model("granitemoe").named_parameters())
    routed, total = (sum(w.nbytes for name, w in weights.items() if part in name) for part in (".experts.", ""))
    for setting, held in {"experts=1": total, "experts=2": total - routed / 2, "shard=true": total / 4}.items():
        assert sizes(forecast_of(project, f"parallel.{setting}", ranks=4))["AdamW's moments"] == 2 * held


@pytest.mark.parametrize(
    "family", [f if f in ("ernie4_5_moe", "gpt_oss") else pytest.param(f, marks=pytest.mark.slow) for f in MOE_FAMILIES]
)
def test_every_family_has_an_estimate_with_its_number_of_choices(tmp_path, family):
    name = "moe_k" if family == "ernie4_5_moe" else "num_experts_per_tok"
    config = load_config(Project(tmp_path, family, **{name: 3}).config, ["model.lora.rank=2"])
    plan = plan_of(config)
    estimate = MemoryEstimate(plan)
    assert list(misfits(plan.spec.architecture.get_text_config(), estimate.most_experts)) == []
    assert estimate.choices == LanguageModel(plan.spec.build(torch.float32)).choices_per_token == 3
    assert all(0 <= part.least <= part.size < math.inf for part in estimate.parts())


def test_only_what_cannot_fit_is_refused_and_before_weights_load(project, monkeypatch, command):
    least = forecast_of(project).demands[0].least
    with monkeypatch.context() as patch:
        forbid_weights(patch)
        for module in (train, dry_run):
            patch.setattr(module, "pools", lambda _: [host(0, least - 1)])
        with pytest.raises(TooLarge, match=r"^model: would run out of memory\. .* add model\.lora"):
            project.train()
        status, output, errors = command("train", project.config, "--dry-run")
        assert (status, "AdamW's moments" in output, "would run out of memory" in errors) == (2, True, True)
    monkeypatch.setattr(train, "pools", lambda _: [host(0, least)])
    assert project.train("train.steps=1")["status"] == "finished"
    assert "Warning: training needs about" in (project.folder / "run/log.txt").read_text()
    monkeypatch.setattr(train, "pools", lambda _: [host(0, 0)])
    assert project.train("train.steps=1")["status"] == "finished"  # it has nothing left to train


@pytest.mark.parametrize(("file", "side"), [("sums.jsonl", "training"), ("sums_eval.jsonl", "eval")])
def test_an_example_that_cannot_fit_is_refused_with_a_length_that_does(project, monkeypatch, file, side):
    (project.folder / file).write_text(jsonl(*SUMS, {"q": "1+" * 1000, "a": "many"}))
    forbid_weights(monkeypatch)
    monkeypatch.setattr(train, "pools", lambda _: [host(8 * MIB, 8 * MIB)])
    with pytest.raises(TooLarge, match=rf"^tasks.sums: its longest {side} example has 2,005 tokens") as refusal:
        project.train("train.seq_len=null")
    fitting = re.search(r"train.seq_len to cut .* about ([\d,]+) tokens fit", str(refusal.value))[1].replace(",", "")
    forecast = forecast_of(project, f"train.seq_len={fitting}", pools=[[host(8 * MIB, 8 * MIB)]])
    assert (int(fitting) > 300, forecast.refusal(), forecast.warnings()) == (True, None, [])
    assert forecast_of(project, "train.seq_len=null").refusal() is None


@pytest.mark.parametrize(
    ("family", "dropout", "growth"), [("gpt_oss", 0, 2), ("mixtral", 0.1, 2), ("nemotron_h", 0.1, 4)]
)
def test_only_a_familys_own_plain_attention_grows_with_the_square_of_an_example(tmp_path, family, dropout, growth):
    estimate = forecast_of(Project(tmp_path, family, attention_dropout=float(dropout))).estimate
    assert estimate.alone(40_000, True) / estimate.alone(20_000, True) == pytest.approx(growth, rel=0.01)


def test_the_estimate_counts_the_evidence_on_every_pair_of_many_tasks(project):
    many = [f"tasks.t{number}={{train: sums.jsonl, text: '{{q}}'}}" for number in range(38)]
    forecast = forecast_of(project, *many, "train.steps=1000")
    (part,) = [part for part in forecast.parts if part.name == "Monitor's evidence"]
    kept = Monitor(tiny_model("granitemoe"), list(forecast.config.tasks)).history.evidence.products_BCP.nbytes
    assert part.least == kept < part.size
    assert part.name not in sizes(forecast_of(project, "monitor.every=0", "train.steps=1000"))


@pytest.mark.parametrize(
    ("changes", "context"),
    [({}, 100), ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 80}, 320)],
)
def test_the_context_is_the_models_own_with_its_scaling(tmp_path, changes, context):
    rope = {"rope_type": "default", "rope_theta": 1e4} | changes
    project = Project(tmp_path, max_position_embeddings=100, rope_parameters=rope)
    (tmp_path / "sums.jsonl").write_text(jsonl(*SUMS, {"q": "1+" * 200, "a": "many"}))
    with pytest.raises(UserError, match=rf"sums.jsonl, line 21: has 405 tokens, .* context is {context}\."):
        forecast_of(project, "train.seq_len=null")


def test_ranks_add_up_on_a_host_and_not_on_their_own_gpus(project, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    gpus = [[host(), Pool((number,), f"cuda:{number}", False, 2**40 * number, 2**40)] for number in range(2)]
    forecast = forecast_of(project, ranks=2, pools=gpus, device=torch.device("cuda:0"))
    shared, first, second = forecast.demands
    assert (shared.ranks, first.ranks, first.size) == (2, 1, second.size)
    assert shared.least == forecast.disk.checkpoint
    assert shared.size / 2 + first.size == sum(sizes(forecast).values())
    memory, precision = forecast.warnings()
    assert ("cuda:0 has 0.0 MiB free" in memory, precision.endswith("train.precision=bf16.")) == (True, True)


def test_the_disk_must_hold_one_checkpoint_and_should_hold_all(project, monkeypatch):
    size = forecast_of(project).disk.checkpoint
    set_free_disk(monkeypatch, size - 1)
    with pytest.raises(UserError, match=r"^output: a checkpoint takes .* add model\.lora, .* another disk"):
        project.train()
    set_free_disk(monkeypatch, 3 * size)
    (warning,) = forecast_of(project).warnings()
    assert re.search(r"up to 4 checkpoints .* lower checkpoint\.keep", warning)
    assert (
        forecast_of(project, "checkpoint.keep=1").warnings() == forecast_of(project, "train.steps=2").warnings() == []
    )
    # What a killed save has left is cleared before the next one.
    project.train(callbacks=stop_at(1))
    folder = project.folder / "run/checkpoints"
    shutil.copytree(folder / "step-00000001", folder / "step-00000002.unfinished")
    set_free_disk(monkeypatch, 0)
    assert project.train(callbacks=stop_at(2))["step"] == 2


def test_a_slow_dtype_and_idle_ranks_are_named(project, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
    monkeypatch.setattr("polymoe.kernels.cpu.library.library_for", lambda _: None)
    slow, idle = forecast_of(project, "train.precision=bf16", "train.tokens_per_step=30", ranks=4).warnings()
    assert slow.endswith("set train.precision=fp32.")
    assert "some of the 4 ranks get none. Raise train.tokens_per_step" in idle
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True})
    assert forecast_of(project, "train.precision=bf16", ranks=4).warnings() == []


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"num_key_value_heads": 3}, r"num_key_value_heads is 3, which does not divide .* Choose from 1, 2, 4\.$"),
        ({"num_experts_per_tok": 5}, "num_experts_per_tok is 5, which exceeds the 4 experts"),
        ({"num_attention_heads": 3}, r"hidden_size is 32, which does not give 3 heads one width\. .* multiple of 6,"),
        ({"hidden_size": 36}, r"hidden_size is 36, which does not give 4 heads an even width\. .* multiple of 8,"),
        ({"intermediate_size": 33}, None),
    ],
)
def test_a_size_that_the_model_fails_on_is_named_before(project, sizes, message):
    model = {"model_type": "olmoe", "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    model |= {"num_attention_heads": 4, "num_experts": 4, "num_experts_per_tok": 2} | sizes
    tokenizer = load_config(project.config).model.path
    overrides = ["model.path=null", f"model.tokenizer={tokenizer}", f"model.config={model}", "train.steps=1"]
    with pytest.raises(UserError, match="fails on a short text") if message else nullcontext():
        project.train(*overrides)
    warnings = forecast_of(project, *overrides).warnings()
    assert [bool(re.search(rf"^Warning: model\.config\.{message}", text)) for text in warnings] == [True] * bool(
        message
    )


@pytest.mark.parametrize(
    ("line", "limit", "usage", "prefix", "unlimited"),
    [
        ("0:", "memory.max", "memory.current", "", "max"),
        ("4:memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_", 2**63 - 4096),
    ],
    ids=["v2", "v1"],
)
def test_the_limit_of_an_enclosing_cgroup_counts(tmp_path, monkeypatch, line, limit, usage, prefix, unlimited):
    (tmp_path / "membership").write_text(f"1:cpu:/\n{line}:/job/step\n")
    for name, value in {"job": 64 * MIB, "job/step": unlimited}.items():
        (group := tmp_path / line.partition(":")[2] / name).mkdir(parents=True)
        (group / limit).write_text(f"{value}\n")
        (group / usage).write_text(f"{30 * MIB}\n")
        (group / "memory.stat").write_text(f"{prefix}active_file {MIB}\n{prefix}inactive_file {5 * MIB}\n")
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    assert [pool.name for pool in pools(CPU)] == ["this host", "this job's cgroup"]
    assert free_bytes(CPU, Ranks()) == 40 * MIB


def bytes_held(project, layouts):
    found = []

    class Weighing(Callback):
        def on_start(self, run):
            found.append(sum(local_part(weight).nbytes for weight in run.model.parameters()))

    for number, layout in enumerate(layouts):
        project.train("train.steps=1", "eval.max_examples=1", layout, f"output=on{number}", callbacks=[Weighing()])
    return found


@pytest.mark.slow
def test_the_estimate_has_the_weights_that_a_tensor_rank_holds(tmp_path):
    project = Project(tmp_path, "deepseek_v3")
    layouts = ["parallel={tensor: 2}", "parallel={tensor: 2, experts: 2, shard: true}"]
    estimates = [sizes(forecast_of(project, layout, ranks=2)) for layout in layouts]
    held = np.mean(run_ranks(2, bytes_held, project, layouts), axis=0)  # the vocabulary does not divide
    assert held.tolist() == [parts["Trained weights"] for parts in estimates]
    alone = sizes(forecast_of(project))["Activations"]
    assert alone / 2 < estimates[0]["Activations"] < alone


def share_and_refuse(project):
    resources.pools = train.pools = lambda _: [host(100, 1.5 * least)]
    least = forecast_of(project).demands[0].least * 0.75  # a rank's, with half of the checkpoint's copy
    with pytest.raises(TooLarge, match="2 ranks need at least"):
        project.train()
    return free_bytes(CPU, Ranks.world())


def test_the_ranks_of_a_host_share_its_memory_and_refuse_together(project):
    assert run_ranks(2, share_and_refuse, project) == [50, 50]


@pytest.mark.parametrize("case", ["gpt_oss-mxfp4", "qwen3_moe-fp8", "qwen3_moe-int4_zeros", "granitemoe+int4"])
def test_packed_weights_count_with_the_bytes_that_they_take(tmp_path, case):
    project, packing = packed_project(tmp_path, case)
    config = load_config(project.config, ["model.lora={}", *packing])
    model = plan_of(config).spec.build(torch.float32)
    frozen = sum(weight.nbytes for weight in model.parameters() if not weight.requires_grad)
    assert sizes(forecast_of(project, "model.lora={}", *packing))["Frozen weights"] == frozen


@pytest.mark.parametrize(
    ("settings", "gib", "advice"),
    [
        (["model.lora={}"], 48, "set model.quantize=fp8"),
        (["model.lora={}"], 34, "set model.quantize=int4"),
        (["model.lora={}", "model.quantize=fp8"], 34, "set model.quantize=int4"),
        (["model.lora={}"], 16, None),
        ([], 34, "add model.lora and set model.quantize=int4"),
        ([], 80, None),  # LoRA alone would do
    ],
)
def test_packing_is_advised_if_it_would_do(project, settings, gib, advice):
    """The model has the shapes of Qwen3-30B-A3B."""
    shapes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_hidden_layers": 48}
    tiny_config("qwen3_moe", **shapes).save_pretrained(project.folder / "model")
    warnings = forecast_of(project, "train.precision=bf16", *settings, pools=[[host(gib * 2**30)]]).warnings()
    (text,) = (warning for warning in warnings if "of memory" in warning)
    assert f" {advice}" in text if advice else "model.quantize" not in text
