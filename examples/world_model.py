"""One world model for five Gymnasium environments: from a state and an action, it predicts the change of state.

pip install gymnasium
python examples/world_model.py
"""

import argparse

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


@torch.no_grad()
def errors(model: WorldModel, inputs: Tensor, targets: Tensor) -> list[float]:
    """Each task's squared error, as a share of its variance."""
    task_ids = torch.arange(len(TASKS)).repeat_interleave(inputs.shape[1])
    predicted = model(inputs.flatten(0, 1), task_ids).view_as(targets)
    return ((predicted - targets).square().sum((1, 2)) / targets.square().sum((1, 2))).tolist()


def train(steps: int, transitions: int, report: str, seed: int = 0) -> list[float]:
    torch.manual_seed(seed)
    inputs, targets = map(torch.stack, zip(*(play(name, transitions, seed) for name in TASKS), strict=True))
    split = transitions * 4 // 5  # later episodes are held out
    model = WorldModel()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=3e-3, total_steps=steps)
    routers, monitor = polymoe.Routers(model), polymoe.Monitor(model, TASKS, exact=True, watch=["encoder"], every=5)

    for _ in range(steps):
        task_ids, rows = torch.randint(len(TASKS), (256,)), torch.randint(split, (256,))
        with monitor.record(task_ids), routers.record(task_ids):
            loss = F.mse_loss(model(inputs[task_ids, rows], task_ids), targets[task_ids, rows])
            (loss + routers.loss()).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        routers.finish()
        monitor.finish()

    held_out = errors(model.eval(), inputs[:, split:], targets[:, split:])
    for name, error in zip(TASKS, held_out, strict=True):
        print(f"{name}: {error:.2%} of the variance is left unexplained")
    print(*monitor.findings(), f"The report is {polymoe.write_report(monitor, report)}", sep="\n")
    return held_out


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--transitions", type=int, default=10_000, help="of each environment")
    parser.add_argument("--report", default="runs/world_model.html")
    train(**vars(parser.parse_args()))
