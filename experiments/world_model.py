"""Fixed transitions of five Gymnasium environments, and a model that predicts the change of state in them."""

import gymnasium
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import polymoe

TASKS = ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"]
STATE, ACTION = 6, 3  # the widest of any task; the others are padded with zeros


def play(name: str, count: int, seed: int) -> tuple[Tensor, Tensor]:
    """Inputs and targets under random actions. Each feature is standardised, so that tasks weigh alike."""
    environment, rows = gymnasium.make(name), []
    environment.action_space.seed(seed)
    state, _ = environment.reset(seed=seed)
    for _ in range(count):
        action = environment.action_space.sample()
        following, _, terminated, truncated, _ = environment.step(action)
        rows.append((state, gymnasium.spaces.flatten(environment.action_space, action), following - state))
        state = environment.reset()[0] if terminated or truncated else following
    columns = (torch.tensor(np.array(column), dtype=torch.float32) for column in zip(*rows, strict=True))
    states, actions, changes = (
        F.pad((column - column.mean(0)) / column.std(0), (0, width - column.shape[1]))
        for column, width in zip(columns, (STATE, ACTION, STATE), strict=True)
    )
    return torch.cat([states, actions], dim=1), changes


class WorldModel(nn.Module):
    def __init__(self, hidden: int = 64, depth: int = 2) -> None:
        super().__init__()
        self.encoder, self.task = nn.Linear(STATE + ACTION, hidden), nn.Embedding(len(TASKS), hidden)
        self.norms = nn.ModuleList(nn.LayerNorm(hidden) for _ in range(depth))
        self.layers = nn.ModuleList(
            polymoe.MoE(hidden, expert_size=32, num_experts=8, top_k=2, shared_expert_size=32) for _ in range(depth)
        )
        self.decoder = nn.Linear(hidden, STATE)

    def forward(self, inputs: Tensor, task_ids: Tensor) -> Tensor:
        x = self.encoder(inputs) + self.task(task_ids)
        for norm, layer in zip(self.norms, self.layers, strict=True):
            x = x + layer(norm(x))
        return self.decoder(x)
