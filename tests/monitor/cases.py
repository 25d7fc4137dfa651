"""Two steps of some model on some data, which one process or several ranks can run."""

from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import polymoe
from polymoe.monitor.gram import across_ranks
from tests.helpers.tiny import VOCAB, randomize, tiny_model
from tests.monitor.oracle import TASKS, Text, assert_grams, task_gradients

TEXT = Text(task_ids=(0, 1, 2, 0, 1, 2, 1, 0, 0, 1, 2), width=7)
NAMES = [*TASKS, "absent"]


class Residual(polymoe.MoE):
    def forward(self, x):
        return x + super().forward(x)


class MoeNet(nn.Module):
    """Around `polymoe.MoE`. Unlike transformers' models, it takes a batch of no rows."""

    def __init__(self, is_list=False, **options):
        super().__init__()
        options |= {"num_experts": 4, "shared_expert_size": 5, "gate_shared_expert": True}
        self.embed, self.norm, self.head = nn.Embedding(VOCAB, 8), nn.LayerNorm(8), nn.Linear(8, VOCAB)
        self.layers = nn.Sequential()
        for _ in range(2):
            if is_list:
                self.layers.append(Residual(8, experts=[nn.Linear(8, 8) for _ in range(4)], **options))
            else:
                self.layers.append(Residual(8, 6, expert_bias=True, **options))

    def forward(self, input_ids):
        return self.head(self.norm(self.layers(self.embed(input_ids)))).log_softmax(dim=-1)


def row_losses(model, rows):
    output = model(input_ids=TEXT.tokens[rows])
    logits = getattr(output, "logits", output).float()
    losses = F.cross_entropy(logits.flatten(0, 1), TEXT.targets[rows].flatten(), reduction="none")
    return losses.view_as(TEXT.targets[rows]).sum(dim=1) / TEXT.tokens.numel()


def deal(scheme, rank, size):
    """Row numbers. With "idle" the last rank has none."""
    row = torch.arange(len(TEXT.task_ids))
    owner = {"mixed": row // 2 % size, "owned": TEXT.task_ids % size, "idle": row % max(size - 1, 1)}[scheme]
    return row[owner == rank]


@dataclass(frozen=True)
class Case:
    family: str = "MoE"
    weights: str = "full"  # or "lora", "frozen"
    scheme: str = "mixed"
    buckets: int | None = None
    watch: tuple[str, ...] = ()
    recompute: bool = False
    is_reentrant: bool = False
    implementation: str = "polymoe"
    changes: tuple[tuple[str, object], ...] = ()  # to the family's config
    round_values: int = across_ranks._ROUND_VALUES

    def build(self):
        torch.manual_seed(0)
        if self.family in ("MoE", "list"):
            model = MoeNet(self.family == "list", recompute=self.recompute)
        else:
            model = tiny_model(self.family, self.implementation, use_cache=False, **dict(self.changes))
            if self.recompute:
                options = {"use_reentrant": self.is_reentrant}
                getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)(options)
        if self.weights == "lora":
            polymoe.add_lora(model, rank=2)
            randomize(model, ".b")
        return (model.requires_grad_(False) if self.weights == "frozen" else model).train()

    def run(self, **spread):
        """`spread` is for `parallelize`, or `wrap=` a function. Returns results, state and gradient norms."""
        rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        rank, size, model = rank // spread.get("tensor", 1), size // spread.get("tensor", 1), self.build()
        wrap = spread.pop("wrap", None)
        parallel = polymoe.parallelize(model, **spread) if wrap is None else None
        wrapped = model if wrap is None else wrap(model)
        options = {"exact": True} if self.buckets is None else {"buckets": self.buckets}
        monitor = polymoe.Monitor(model, NAMES, watch=self.watch, every=2, seed=3, **options)
        # transformers needs a row, so a rank without any gets one of padding.
        filler = torch.zeros(int(not isinstance(model, MoeNet)), dtype=torch.long)
        batches = [
            (rows, TEXT.task_ids[rows]) if len(rows) else (filler, filler - 1)
            for rows in deal(self.scheme, rank, size).tensor_split(2)
        ]

        def loss_of(batch):
            return (row_losses(wrapped, batch[0]) * (batch[1] >= 0)).sum()

        def record(batch):
            return monitor.record(batch[1], batch[0])

        results, norms = [], []
        if self.weights == "frozen":  # there is no backward pass without the monitor
            monitor.every = 1
        for _ in range(2):
            if parallel is None:
                for batch in batches:
                    with record(batch):
                        loss_of(batch).backward()
            else:
                parallel.backward(loss_of, batches, record)
                norms.append(parallel.finish())
            with mock.patch.object(across_ranks, "_ROUND_VALUES", self.round_values):
                results.append(monitor.finish())
            assert all(weight.requires_grad or weight.grad is None for weight in model.parameters())
            model.zero_grad()
        return results, monitor.state_dict(), norms

    def check(self, outcomes):
        """Each rank's against one process's and, where that is exact, against a pass for each task."""
        results, state, norms = self.run()
        for outcome in outcomes[1:]:
            torch.testing.assert_close(numbers(*outcome[:2]), numbers(*outcomes[0][:2]), rtol=0, atol=0)
        assert_same(numbers(*outcomes[0][:2]), numbers(results, state), self)
        if outcomes[0][2]:
            torch.testing.assert_close(outcomes[0][2], norms)
        if self.buckets is None:
            model = replace(self, recompute=False).build()

            def losses():
                loss_B = row_losses(model, slice(None))
                return [(loss_B * (TEXT.task_ids == task)).sum() for task in range(len(NAMES))]

            assert_grams(model, outcomes[0][0][1], task_gradients(model, losses))


def numbers(results, state):
    found = dict(state)
    for step, result in enumerate(results):
        found[f"{step} present"] = result.present
        found |= {f"{step} gram {name}": gram for name, gram in result.gram.items()}
        found |= {f"{step} input {name}": gram for name, gram in result.input_gram.items()}
        found |= {f"{step} routing {name}": layer.half_counts for name, layer in result.routing.items()}
    return {name: torch.from_numpy(np.asarray(value).copy()) for name, value in found.items()}


def assert_same(found, expected, label):
    assert found.keys() == expected.keys(), label
    for name, value in expected.items():
        tolerance = 2e-5 * value.abs().max().item() if value.is_floating_point() else 0
        torch.testing.assert_close(found[name], value, rtol=0, atol=tolerance, msg=f"{label}: {name}")


def run_all(jobs):
    return [case.run(**spread) for case, spread in jobs]
