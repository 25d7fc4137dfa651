"""What does pruning cost on Granite? Compares polymoe's choice with REAP and with chance, before and after LoRA.

python -m experiments.prune DATA
"""

import argparse
import gc
import json
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import polymoe
from experiments.granite_tasks import GRANITE, task_sections
from polymoe.config import Config, load_config
from polymoe.data import Sample
from polymoe.models.language_model import LanguageModel
from polymoe.models.pruning.checkpoint import PrunedCheckpoint
from polymoe.models.pruning.scores import select
from polymoe.models.pruning.trial import as_pruned
from polymoe.run.prune import source
from polymoe.run.prune.choice import check, computed_weights, score_experts, try_shapes
from polymoe.run.prune.samples import draw_samples, token_weights
from polymoe.run.session import open_session
from polymoe.run.train.batches import eval_microbatches
from polymoe.run.train.loss import hidden_states
from polymoe.store.files import filling

CHOSEN, OTHER = ("gsm8k", "mbpp", "banking77", "taskmaster4_coffee"), "tatoeba_en_zh"
GENERATE = {
    "gsm8k": {"max_new_tokens": 256, "answer_pattern": r"\d[\d,]*(?:\.\d+)?", "batch_size": 48},  # the last number
    "banking77": {"max_new_tokens": 16},
}
KEEPS, METHODS = (0.75, 0.5, 0.25), ("polymoe", "REAP", "random")
MODELS = ["whole", *(f"{method}-{keep:.0%}" for keep in KEEPS for method in METHODS)]


def config_for(data: Path, output: Path, model: str = GRANITE) -> Config:
    sections = task_sections(data)
    tasks = {name: sections[name] | ({"generate": GENERATE[name]} if name in GENERATE else {}) for name in CHOSEN}
    return load_config(
        {
            "model": {"path": model, "lora": {"rank": 8}},
            "tasks": tasks | {OTHER: sections[OTHER] | {"train": None}},
            "train": {"steps": 24, "tokens_per_step": 1024, "lr": 1e-3, "precision": "bf16"},
            "eval": {"every": 0, "max_examples": 48},
            "monitor": {"every": 0},
            "output": output,
        }
    )


@torch.no_grad()
def reap_scores(model: LanguageModel, samples: list[list[Sample]], settings: Any) -> Tensor:
    """Returns the mean of s·‖y‖ over each expert's tokens (Lasby et al., arXiv 2510.13999), as [2, layers, experts]:
    with a shared prefix counted in every example, and counted once."""
    sums = torch.zeros(2, 2, len(model.blocks), model.blocks[0].num_experts)

    def note(layer: int, weight_2N: Tensor, experts: Any, inputs: tuple[Tensor, Tensor, Tensor]) -> None:
        x_NH, expert_NK, routing_NK = inputs
        rows, choices = x_NH.repeat_interleave(expert_NK.shape[1], dim=0), expert_NK.reshape(-1, 1)
        y_RH = polymoe.experts(rows, experts.gate_up_proj, experts.down_proj, choices, routing_NK.reshape(-1, 1))
        weight_2R = weight_2N.repeat_interleave(expert_NK.shape[1], dim=1)
        sums[:, :, layer].index_add_(2, choices[:, 0], torch.stack([weight_2R * y_RH.float().norm(dim=1), weight_2R]))

    for own in samples:
        once = token_weights(own)
        each = {example: weights / weights for example, weights in once.items()}
        for batch in eval_microbatches(own, model, settings):
            weight_2N = torch.stack([computed_weights(batch, weights) for weights in (each, once)])
            with ExitStack() as hooks:
                for layer, block in enumerate(model.blocks):
                    hooks.enter_context(block.experts.module.register_forward_pre_hook(partial(note, layer, weight_2N)))
                hidden_states(model, batch)
    return sums[0] / sums[1].clamp(min=1e-9)


def write_models(data: Path, output: Path) -> None:
    """All three methods have the same examples. polymoe's choice is that of `polymoe prune`, from one scoring pass."""
    with open_session(config := config_for(data, output / "scoring")) as session:
        session, settings = source.on_model(session, config.model), config.train
        scored, checked = draw_samples(session.read_tasks(), config.prune.tokens, settings.seed)
        model, prunable = session.load_model(list(config.tasks)), source.prunable_of(config.model)
        importance = score_experts(model, prunable.whole, scored, settings, session.console)
        reap_2LE, whole = reap_scores(model, scored, settings), check(model, prunable.whole, checked, settings)
        chance_LE = torch.rand(reap_2LE.shape[1:], generator=torch.Generator().manual_seed(0))

        def damage(selections: list[Any]) -> float:
            with as_pruned(model.module, prunable, selections):
                return check(model, selections[0].shape, checked, settings).damage(whole)

        for keep in KEEPS:
            shapes = prunable.shapes_within(keep)
            tried = try_shapes(model, prunable, importance, shapes, checked, settings, session.console)
            by_experts = partial(select, units_LEI=importance.units_LEI, prunable=prunable, shape=shapes[0])
            choices = {
                "polymoe": importance.select(prunable, min(tried, key=lambda one: one.damage(whole)).shape),
                "REAP": min(map(by_experts, reap_2LE), key=damage),  # it gets the better of its two ways
                "random": by_experts(chance_LE),
            }
            for method, selections in choices.items():
                if not (folder := output / "models" / f"{method}-{keep:.0%}").exists():
                    with filling(folder) as draft:
                        source.write_side_files(session.spec, model.module.generation_config, draft)
                        PrunedCheckpoint(GRANITE, prunable).write(draft, selections)


def table(output: Path) -> str:
    columns = [*((name, None) for name in (*CHOSEN, OTHER)), *((name, "exact_match") for name in GENERATE)]
    titles = ["Model", "Experts × units", *(f"{name}, {'accuracy' if kind else 'loss'}" for name, kind in columns)]
    rows = [titles, ["---"] * len(titles)]
    for name in (name for name in MODELS if (output / "runs" / name / "summary.json").exists()):
        tasks, sizes = (
            json.loads((output / "runs" / name / file).read_text()) for file in ("summary.json", "model/config.json")
        )
        pairs = [
            (tasks["tasks"][task]["scores"][kind] if kind else tasks["tasks"][task], kind) for task, kind in columns
        ]
        cells = [
            " → ".join(format(p[side], ".0%" if kind else ".2f") for side in ("before", "after")) for p, kind in pairs
        ]
        rows.append([name.replace("-", ", "), f"{sizes['num_local_experts']} × {sizes['intermediate_size']}", *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main(data: Path, output: Path, models: list[str]) -> None:
    if not all((output / "models" / name).exists() for name in models if name != "whole"):
        write_models(data, output)
    for name in (name for name in models if not (output / "runs" / name / "summary.json").exists()):
        gc.collect()  # a model refers to itself, and must go before the next one loads
        path = GRANITE if name == "whole" else str(output / "models" / name)
        polymoe.train(config_for(data, output / "runs" / name, path), quiet=True)
    print(table(output))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="it has a folder for each task, with a train and an eval file")
    parser.add_argument("--output", type=Path, default=Path("runs/prune"), help="the same command goes on from here")
    parser.add_argument(
        "--models", nargs="+", choices=MODELS, default=MODELS, metavar="NAME", help="to train only some"
    )
    arguments = parser.parse_args()
    main(arguments.data, arguments.output.resolve(), arguments.models)
