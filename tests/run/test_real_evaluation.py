"""granite-3.1-1b-a400m-instruct with its experts split over two ranks. POLYMOE_TASKS is as in test_real_model.py."""

import json
import os
import resource
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from huggingface_hub import snapshot_download

from polymoe.config import dump_yaml, load_config
from polymoe.run.evaluate import commands
from tests.helpers.ranks import run_ranks
from tests.run.test_real_model import MODEL

pytestmark = [pytest.mark.slow, pytest.mark.skipif("POLYMOE_TASKS" not in os.environ, reason="set POLYMOE_TASKS")]

TASKS = {
    "gsm8k": ("jsonl", {"prompt": "{question}", "response": "{answer}"}),
    "banking77": ("csv", {"prompt": "Classify: {text}", "response": "{category}", "generate": {"max_new_tokens": 6}}),
}


def _measure(config, *overrides):
    """The scores, the bytes of this rank's experts, and its peak resident bytes."""
    with mock.patch.object(commands, "evaluate_tasks", wraps=commands.evaluate_tasks) as spy:
        scores = commands.evaluate_config(load_config(config, overrides))
    weights = [weight for block in spy.call_args.args[0].blocks for weight in block.experts.module.parameters()]
    held = sum(weight.untyped_storage().nbytes() for weight in weights)
    return scores, held, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def test_two_expert_ranks_give_the_one_process_losses_with_half_the_experts_each(tmp_path):
    tasks = {
        name: {side: str(Path(os.environ["POLYMOE_TASKS"], name, f"{side}.{extension}")) for side in ("train", "eval")}
        | settings
        for name, (extension, settings) in TASKS.items()
    }
    config, split = tmp_path / "config.yaml", ["parallel.experts=2", "output=split"]
    # By its folder, since new processes would look for it in the tests' private cache.
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    settings = {"model": {"path": folder}, "tasks": tasks, "train": {"device": "cpu"}, "eval": {"max_examples": 3}}
    config.write_text(dump_yaml(settings | {"output": "alone"}))

    ((expected, whole, peak_alone),) = run_ranks(1, _measure, config)
    command = [sys.executable, "-m", "polymoe", "eval", config, *split, "--nproc", "2", "--json"]
    found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["tasks"]
    answers = [(tmp_path / run / "evaluation/predictions.jsonl").read_text() for run in ("alone", "split")]
    ranks = [sizes for _, *sizes in run_ranks(2, _measure, config, *split)]
    print(expected, found, answers[0], f"experts and peak: alone {[whole, peak_alone]}, split {ranks}", sep="\n")

    assert found == {name: pytest.approx(score, abs=1e-5) for name, score in expected.items()}
    assert answers[0] == answers[1]
    for held, peak in ranks:
        assert held == whole / 2
        assert peak < peak_alone - 0.4 * whole
