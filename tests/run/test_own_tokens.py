"""Runs and inspections find the tasks' common prefix in their data, and compare the tasks without it."""

import json
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

import polymoe
from polymoe.config import dump_yaml, load_config
from polymoe.evidence.diagnosis import diagnose
from polymoe.evidence.history import History
from polymoe.run.inspect import inspect, inspect_to_json
from polymoe.store.folder import RunFolder
from tests.helpers.fixtures import unpack
from tests.helpers.projects import stop_at
from tests.helpers.ranks import run_ranks
from tests.helpers.texts import CHATML, byte_tokenizer, jsonl
from tests.helpers.tiny import tiny_model
from tests.monitor.cases import assert_same, numbers

TOKENIZER = byte_tokenizer(CHATML)
SYSTEM = "You are a helpful assistant. Today is Monday. Answer briefly."
USER_HEADER = 6  # tokens
PREFIX = len(SYSTEM) + 10 + USER_HEADER


def write_config(folder, system=SYSTEM):
    """The tasks x and y answer the same questions in opposite ways. The third has nothing to do with either."""
    model, draw = tiny_model("granitemoe", tie_word_embeddings=False), random.Random(0).choices
    x, y, end = TOKENIZER.convert_tokens_to_ids(["x", "y", "</t>"])
    with torch.no_grad():
        model.lm_head.weight[y], model.lm_head.weight[end] = -model.lm_head.weight[x], 0
    model.save_pretrained(folder / "model")
    TOKENIZER.save_pretrained(folder / "model")
    (folder / "letters.jsonl").write_text(
        jsonl(*({"q": "".join(draw("abcdef", k=6)), "x": "x", "y": "y"} for _ in range(64)))
    )
    digits = ({"q": "".join(draw("012345", k=6)), "a": "".join(draw("6789", k=3))} for _ in range(64))
    (folder / "digits.jsonl").write_text(jsonl(*digits))
    tasks = {
        name: {"train": f"{file}.jsonl", "prompt": "{q}", "response": response, "holdout": 0, "system": system}
        for name, file, response in (("x", "letters", "{x}"), ("y", "letters", "{y}"), ("other", "digits", "{a}"))
    }
    config = {
        "model": {"path": "model"},
        "tasks": tasks,
        "train": {"steps": 4, "tokens_per_step": 1200, "device": "cpu"},
        "monitor": {"every": 2},
        "inspect": {"tokens": 5000 if system else 1500},
        "output": "run",
    }
    (folder / "config.yaml").write_text(dump_yaml(config))
    return folder / "config.yaml"


def history(run):
    return History.load(RunFolder(run).monitor_file())


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_a_long_common_system_prompt_leaves_the_verdicts_as_they_are(tmp_path):
    short, long = (inspect_to_json(load_config(write_config(tmp_path, system))) for system in (None, SYSTEM))
    assert short["verdict"] == long["verdict"]
    assert long["verdict"]["x"] == {"x": None, "y": "conflict", "other": "no clear effect"}
    assert (short["prefix_tokens"]["x"], long["prefix_tokens"]["x"]) == (USER_HEADER, PREFIX)
    assert short["prefix_share"]["x"] < 0.1 < 0.3 < long["prefix_share"]["x"]
    assert long["routing_divergence"]["x"]["other"] > 5 * long["routing_divergence"]["x"]["y"]


def test_a_system_prompt_that_is_trained_on_is_set_apart_too(tmp_path):
    names = "x", "y", "other"
    as_text = [f"tasks.{name}.{key}=null" for name in names for key in ("prompt", "response", "system")]
    as_text += [f"tasks.{name}.text='{SYSTEM}{{q}}'" for name in names]
    found = inspect_to_json(load_config(write_config(tmp_path), as_text))
    assert found["prefix_tokens"]["other"] == len(SYSTEM) - 1
    assert found["cosine"]["x"]["other"] < 0.6 < 0.9 < found["cosine_with_prefix"]["x"]["other"]


def test_json_is_all_of_standard_output_and_covers_watched_tasks(tmp_path, command):
    watched = f"tasks.other={{eval: digits.jsonl, prompt: '{{q}}', response: '{{a}}', system: '{SYSTEM}'}}"
    status, output, errors = command("inspect", write_config(tmp_path), "--json", watched)
    assert (status, "The report is" in errors) == (0, True)
    figures = strict_json(output)
    assert figures["prefix_tokens"] == dict.fromkeys(["x", "y", "other"], PREFIX)
    diagnosis = diagnose(History.load(tmp_path / "run/inspection/start/monitor.npz"))
    for key, comparison in (("cosine", diagnosis.of_kind("all")[0]), ("cosine_with_prefix", diagnosis.prefix.whole)):
        assert figures[key]["y"]["other"] == comparison.cosine[1, 2]
    assert figures["cosine"]["y"]["other"] != figures["cosine_with_prefix"]["y"]["other"]
    assert figures["low"]["y"]["other"] < figures["cosine"]["y"]["other"] < figures["high"]["y"]["other"]


def test_json_without_a_prefix_or_without_moe_layers(project, command):
    figures = strict_json(command("inspect", project.config, "--json", "inspect.tokens=300")[1])
    assert figures["cosine"] == figures["cosine_with_prefix"]
    assert figures["prefix_tokens"] == {"sums": 0, "words": 0}
    tiny_model("llama").save_pretrained(project.folder / "model")
    status, output, _ = command("inspect", project.config, "--json", "inspect.tokens=300", "monitor.watch=[lm_head]")
    assert (status, strict_json(output)["cosine"]["sums"]) == (0, {"sums": None, "words": None})


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_process_prints_its_json_once(tmp_path, ranks):
    arguments = "inspect", write_config(tmp_path), "--json", f"--nproc={ranks}"
    done = subprocess.run([sys.executable, "-m", "polymoe", *arguments], capture_output=True, text=True, check=True)
    assert strict_json(done.stdout)["verdict"]["x"]["y"] == "conflict"
    assert done.stderr.count("The report is") == 1


def test_evidence_does_not_depend_on_sharing_or_on_a_resume(tmp_path):
    config = write_config(tmp_path)
    polymoe.train(config, callbacks=stop_at(3), quiet=True)
    polymoe.train(config, quiet=True)
    polymoe.train(load_config(config, ["train.share_prefixes=false", "output=plain"]), quiet=True)
    shared, plain = history(tmp_path / "run"), history(tmp_path / "plain")
    assert_same(numbers([], shared.arrays()), numbers([], plain.arrays()), "sharing")
    diagnosis = diagnose(shared)
    assert (diagnosis.steps, diagnosis.prefix.tokens) == (2, [PREFIX] * 3)
    tokens = sum(
        json.loads(line).get("train/tokens", 0) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()
    )
    for layer in diagnosis.routing[None].layers.values():
        assert layer.counts.sum() + layer.prefix_counts.sum() == 2 * tokens
        assert layer.counts.sum() < layer.prefix_counts.sum() / 3


@pytest.mark.parametrize(
    ("mode", "axis"),
    [("exact", "experts"), *(pytest.param("sketch", axis, marks=pytest.mark.slow) for axis in ("experts", "tensor"))],
)
def test_a_split_model_gives_the_evidence_of_one_process(tmp_path, mode, axis):
    config, settings = write_config(tmp_path), [f"monitor.mode={mode}", "monitor.buckets=64", "inspect.tokens=2500"]
    evidence = inspect(load_config(config, settings)).with_name("monitor.npz")
    expected = History.load(evidence).arrays()
    run_ranks(2, inspect, load_config(config, [*settings, f"parallel.{axis}=2"]))
    assert expected["prefix.evidence.products"].any()
    assert_same(numbers([], History.load(evidence).arrays()), numbers([], expected), mode)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["exact", "sketch"])
def test_sharded_balancing_trains_as_without_the_monitor(tmp_path, mode):
    config, settings = write_config(tmp_path), ["balance.method=pcgrad", f"balance.mode={mode}", "train.lr=0.01"]
    polymoe.train(load_config(config, [*settings, "monitor.every=0", "output=plain"]), quiet=True)
    run_ranks(2, polymoe.train, load_config(config, [*settings, "parallel={experts: 2, shard: true}"]))
    found, expected = (
        [json.loads(line) for line in (tmp_path / run / "metrics.jsonl").read_text().splitlines()][-1]
        for run in ("run", "plain")
    )
    for key in ("train/loss", "train/grad_norm", "balance/weight/x", "routing/divergence", "routing/imbalance"):
        assert found[key] == pytest.approx(expected[key], rel=1e-3)
    assert history(tmp_path / "run").prefix.evidence.num_steps == 2


@pytest.mark.parametrize(("name", "is_old"), [("format2-system", True), ("format2-system-evidence2", False)])
def test_stored_evidence_keeps_its_kind_when_the_run_resumes(tmp_path, name, is_old):
    unpack(name, tmp_path)
    before = diagnose(history(tmp_path / "run"))
    polymoe.train(tmp_path / "config.yaml", quiet=True)
    after = diagnose(history(tmp_path / "run"))
    for diagnosis, steps in ((before, 3), (after, 6)):
        assert (diagnosis.steps, diagnosis.includes_prefix) == (steps, is_old)
        assert (diagnosis.prefix and diagnosis.prefix.tokens) == (None if is_old else [4, 4])
    assert np.isfinite(after.of_kind("all")[0].norm).all()
