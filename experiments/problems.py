"""Two multi-task problems, each with a model whose feed-forward blocks are `layers`."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import polymoe
from experiments import world_model
from polymoe.data.demo_corpus import write_demo_corpus

HIDDEN, DEPTH, HEADS, CONTEXT = 64, 2, 4, 32
VOCAB_SIZE = 256  # bytes: with the demo's tokenizer, the head would cost more than all the rest


@dataclass(frozen=True)
class Problem:
    """`train` and `held_out` have a tensor of examples for each task."""

    tasks: list[str]
    train: list[Tensor]
    held_out: list[Tensor]
    make_model: Callable[[], nn.Module]
    loss: Callable[[nn.Module, Tensor, Tensor], Tensor]  # the mean over a batch of examples, given their task ids

    def draw(self, per_task: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """With replacement, so that examples are independent even where neighbours in the data are alike."""
        return batch_of([rows[torch.randint(len(rows), (per_task,), generator=generator)] for rows in self.train])


def batch_of(by_task: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Examples, and their task ids."""
    return torch.cat(by_task), torch.repeat_interleave(torch.tensor([len(rows) for rows in by_task]))


def world_problem(seed: int, transitions: int = 10_000) -> Problem:
    def loss(model: nn.Module, rows: Tensor, task_ids: Tensor) -> Tensor:
        return F.mse_loss(model(rows[:, : -world_model.STATE], task_ids), rows[:, -world_model.STATE :])

    played = [torch.cat(world_model.play(name, transitions, seed), dim=1) for name in world_model.TASKS]
    train, held_out = zip(*(rows.tensor_split([transitions * 4 // 5]) for rows in played), strict=True)
    return Problem(world_model.TASKS, list(train), list(held_out), world_model.WorldModel, loss)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(HIDDEN)
        self.inner, self.outer = nn.Linear(HIDDEN, 3 * HIDDEN), nn.Linear(HIDDEN, HIDDEN)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.inner(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        return self.outer(F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2))


class LanguageModel(nn.Module):
    """A causal transformer with the world model's blocks. It is not told the task."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCAB_SIZE, HIDDEN), nn.Embedding(CONTEXT, HIDDEN)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=HIDDEN**-0.5)
        self.attentions = nn.ModuleList(Attention() for _ in range(DEPTH))
        self.norms = nn.ModuleList(nn.LayerNorm(HIDDEN) for _ in range(DEPTH))
        self.layers = nn.ModuleList(
            polymoe.MoE(HIDDEN, expert_size=32, num_experts=8, top_k=2, shared_expert_size=32) for _ in range(DEPTH)
        )
        self.head = nn.Sequential(nn.LayerNorm(HIDDEN), nn.Linear(HIDDEN, VOCAB_SIZE))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions.weight
        for attention, norm, layer in zip(self.attentions, self.norms, self.layers, strict=True):
            x = x + attention(x)
            x = x + layer(norm(x))
        return self.head(x)


def language_problem(seed: int, held_out_windows: int = 64) -> Problem:
    """An example is any window of a task's text. A seed has its own order of records, and holds out the last tenth."""

    def loss(model: nn.Module, windows: Tensor, task_ids: Tensor) -> Tensor:
        return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())

    generator, train, held_out = torch.Generator().manual_seed(seed), [], []
    for records in _demo_records().values():
        shuffled = [records[index] for index in torch.randperm(len(records), generator=generator)]
        split = len(records) * 9 // 10
        seen, unseen = (torch.cat(part).unfold(0, CONTEXT + 1, 1) for part in (shuffled[:split], shuffled[split:]))
        train.append(seen)
        held_out.append(unseen[torch.linspace(0, len(unseen) - 1, held_out_windows).long()])
    return Problem(list(_demo_records()), train, held_out, LanguageModel, loss)


@cache
def _demo_records() -> dict[str, list[Tensor]]:
    with TemporaryDirectory() as name:
        folder, records = Path(name), {}
        for task, section in write_demo_corpus(folder).items():
            template = (section.get("text") or section["prompt"] + section["response"]) + "\0"
            with (folder / section["train"]).open(encoding="utf-8") as lines:
                texts = [template.format(**json.loads(line)) for line in lines]
            records[task] = [torch.tensor(list(text.encode())) for text in texts]
    return records
