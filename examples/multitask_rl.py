"""One Mixture-of-Experts world model learns five Gymnasium environments by acting in them, and grows in stages.

pip install gymnasium
python examples/multitask_rl.py
torchrun --standalone --nproc-per-node 2 examples/multitask_rl.py

The loop follows ScaleZero (arXiv 2509.07945), with a small model and an exhaustive search in place of its tree search.
"""

import argparse
import os
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import polymoe

# 1. The environments. They all get the same shape: a state of six numbers, and three actions.


class Task(NamedTuple):
    name: str
    random_return: float  # roughly what random actions earn
    usual_reward: float  # rewards are divided by this, so that all tasks have values of one size
    repeat: int  # an action is held for so many steps, which lets a short plan see further

    @property
    def threshold(self) -> float:
        """Gymnasium has none for Pendulum, where -200 means that it swings up and stays there."""
        return gymnasium.spec(self.name).reward_threshold or -200


TASKS = [
    Task("CartPole-v1", 20, 1, 3),
    Task("Pendulum-v1", -1200, 8, 2),
    Task("Acrobot-v1", -500, 1, 2),
    Task("MountainCar-v0", -200, 1, 4),
    Task("MountainCarContinuous-v0", -30, 0.5, 4),
]
NAMES = [task.name for task in TASKS]
STATE, ACTIONS, DISCOUNT = 6, 3, 0.98
CHANGE = 5  # a state changes little in a step, so its change is magnified


class Game:
    """Plays one episode after another of a task."""

    def __init__(self, task: Task, random: np.random.Generator) -> None:
        self.task, self.random, self.interactions = task, random, 0
        self.environment: Any = gymnasium.make(task.name)
        space = self.environment.action_space
        if isinstance(space, gymnasium.spaces.Discrete):  # CartPole has only two, so it gets one of them twice
            self.actions = np.minimum(np.arange(ACTIONS), space.n - 1)
        else:
            self.actions = np.linspace(space.low, space.high, ACTIONS)
        self.reset()

    def reset(self) -> None:
        self.observe(self.environment.reset(seed=int(self.random.integers(2**31)))[0])
        self.total, self.is_over = 0.0, False
        self.exploring: list[int] = []

    def observe(self, observation: np.ndarray) -> None:
        """Brings each feature to about ±2. Some have no bound, or one that they never come near."""
        self.state = np.zeros(STATE, np.float32)
        self.state[: len(observation)] = 2 * observation / self.environment.observation_space.high.clip(max=4)

    def step(self, action: int) -> list[float]:
        """Returns the transition: the state, the next state, the action, the reward, and whether the task ended."""
        state, total = self.state, self.total
        for _ in range(self.task.repeat):
            observation, reward, has_ended, is_out_of_time, _ = self.environment.step(self.actions[action])
            self.total, self.interactions = self.total + float(reward), self.interactions + 1
            if has_ended or is_out_of_time:
                self.is_over = True
                break
        self.observe(observation)
        reward = 0.1 * (self.total - total) / (self.task.usual_reward * self.task.repeat)  # keeps values small
        return [*state, *self.state, action, reward, has_ended]


# 2. The world model. Each task has its own part of the encoder and of the head, and all share the layers between.


class WorldModel(nn.Module):
    def __init__(self, hidden: int = 64, **moe_options: Any) -> None:
        super().__init__()
        self.encoder = nn.Linear(len(TASKS) * (STATE + ACTIONS), hidden)
        self.head = nn.Linear(hidden, len(TASKS) * (STATE + 3))
        nn.init.normal_(self.encoder.weight, std=0.3)
        nn.init.zeros_(self.head.weight)
        options = {"expert_size": 32, "num_experts": 8, "top_k": 2, "shared_expert_size": 32} | moe_options
        self.norms = nn.ModuleList(nn.LayerNorm(hidden) for _ in range(2))
        # With the scope "step", the load-balancing loss does not depend on which rank has which tasks.
        self.layers = nn.ModuleList(polymoe.MoE(hidden, balance_scope="step", **options) for _ in range(2))

    def forward(self, states: Tensor, actions: Tensor, task_ids: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Predicts the next state, the reward, the log-odds that the task ends, and the action's value."""
        is_own = F.one_hot(task_ids, len(TASKS))[:, :, None]
        x = self.encoder((is_own * torch.cat([states, F.one_hot(actions, ACTIONS)], dim=1)[:, None]).flatten(1))
        for norm, layer in zip(self.norms, self.layers, strict=True):
            x = x + layer(norm(x))
        y = (is_own * self.head(x).unflatten(1, (len(TASKS), STATE + 3))).sum(dim=1)
        return states + y[:, :STATE] / CHANGE, y[:, -3], y[:, -2], y[:, -1]


# 3. Planning. The model imagines every sequence of a few actions, and its value judges what would come after them.


@torch.no_grad()
def plan(model: nn.Module, states: Tensor, task_ids: Tensor, depth: int) -> Tensor:
    """Returns the value of the best plan that begins with each action, as [states, actions]."""
    actions = torch.arange(ACTIONS).repeat(len(states))
    states, task_ids = states.repeat_interleave(ACTIONS, dim=0), task_ids.repeat_interleave(ACTIONS)
    following, reward, ending, value = model(states, actions, task_ids)
    if depth > 1:
        value = reward + DISCOUNT * (1 - ending.sigmoid()) * plan(model, following, task_ids, depth - 1).amax(dim=1)
    return value.view(-1, ACTIONS)


def best_actions(model: nn.Module, games: list[Game]) -> list[int]:
    states = torch.tensor(np.stack([game.state for game in games]))
    task_ids = torch.tensor([TASKS.index(game.task) for game in games])
    return plan(model, states, task_ids, depth=3).argmax(dim=1).tolist()


# 4. Acting. A task's actor explores, keeps what it has seen, makes examples of that, and tests the model.

BATCH = 64  # examples of each task in a step


class Examples(NamedTuple):
    task_ids: Tensor
    states: Tensor
    actions: Tensor
    following: Tensor  # from here on, these are what the model is to predict
    rewards: Tensor
    endings: Tensor
    values: Tensor


class Actor:
    def __init__(self, task: Task, seed: int) -> None:
        self.task, self.number = task, TASKS.index(task)
        self.random, self.random_of_tests = np.random.default_rng([seed, self.number]).spawn(2)
        self.games = [Game(task, self.random) for _ in range(8)]
        self.replay: list[np.ndarray] = []
        self.memory: Examples | None = None
        while len(self.replay) < 1000:
            self.act([0] * len(self.games), exploration=1)

    @property
    def interactions(self) -> int:
        """These are the environment's steps that went into the replay."""
        return sum(game.interactions for game in self.games)

    def act(self, planned: list[int], exploration: float = 0.1) -> None:
        for game, action in zip(self.games, planned, strict=True):
            # A random action is sometimes held for long, without which a car would never reach the hilltop.
            if not game.exploring and self.random.random() < exploration:
                game.exploring = [int(self.random.integers(ACTIONS))] * min(self.random.zipf(2), 16)
            self.replay.append(np.array(game.step(game.exploring.pop() if game.exploring else action), np.float32))
            if game.is_over:
                game.reset()

    def draw(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the states, the next states and the rest of some transitions."""
        rows = torch.tensor(np.stack([self.replay[row] for row in self.random.integers(len(self.replay), size=count)]))
        return rows.split([STATE, STATE, 3], dim=1)

    def sample(self, model: nn.Module, count: int = BATCH) -> Examples:
        """An action's value is its real reward, and that of the best plan from the state that it really led to."""
        states, following, rest = self.draw(count)
        actions, rewards, endings = rest.unbind(dim=1)
        task_ids = torch.full([count], self.number)
        values = rewards + DISCOUNT * (1 - endings) * plan(model, following, task_ids, depth=2).amax(dim=1)
        return Examples(task_ids, states, actions.long(), following, rewards, endings, values)

    @torch.no_grad()
    def remember(self, model: nn.Module) -> None:
        """Notes what the model predicts now that it solves the task, for any action in the states that it has met."""
        states, *_ = self.draw(8192)
        task_ids = torch.full([len(states)], self.number)
        actions = torch.tensor(self.random.integers(ACTIONS, size=len(states)))
        following, rewards, endings, values = model(states, actions, task_ids)
        self.memory = Examples(task_ids, states, actions, following, rewards, endings.sigmoid(), values)

    def recall(self) -> Examples:
        rows = self.random.integers(len(self.memory.states), size=BATCH)
        return Examples(*(column[rows] for column in self.memory))

    def test(self, model: nn.Module, episodes: int) -> float:
        """Returns the mean return of new episodes without exploration. Nothing is learnt from them."""
        games = [Game(self.task, self.random_of_tests) for _ in range(episodes)]
        while playing := [game for game in games if not game.is_over]:
            for game, action in zip(playing, best_actions(model, playing), strict=True):
                game.step(action)
        return sum(game.total for game in games) / episodes


# 5. Learning. This is where polymoe's parts meet.


def example_losses(model: nn.Module, batch: Examples) -> Tensor:
    following, rewards, endings, values = model(batch.states, batch.actions, batch.task_ids)
    error = nn.SmoothL1Loss(reduction="none", beta=0.1)
    return (
        error(CHANGE * following, CHANGE * batch.following).mean(dim=1)
        + error(rewards, batch.rewards)
        + F.binary_cross_entropy_with_logits(endings, batch.endings, reduction="none")
        + error(values, batch.values)
    )


class Learner:
    def __init__(self, model: WorldModel, seed: int, min_steps: int = 300) -> None:
        self.model, self.parallel = model, polymoe.parallelize(model)  # each rank has a whole copy
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
        self.routers = polymoe.Routers(model, self.parallel.sum)
        self.monitor = polymoe.Monitor(model, NAMES, exact=True, every=5)
        # Tasks with low returns weigh more, and ever more so as the temperature falls.
        self.balancer = polymoe.Balancer(self.monitor, "score", temperature=(10, 1), steps=1000)
        limits = {"adapters": 3, "min_steps": min_steps, "max_steps": 1000, "seed": seed}
        self.stages = polymoe.Stages(model, NAMES, self.optimizer, heads=["encoder", "head"], **limits)
        # A running average of the weights does the planning, since it is steadier than the latest ones. It is a
        # copy of the model, and must be made after the stages to have their adapters.
        self.planner = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9)).eval()

    def learn(self, batches: list[Examples]) -> Any:
        """Takes a step on a batch of each of this rank's tasks, and returns what the monitor saw in it."""
        batch, unsolved = Examples(*map(torch.cat, zip(*batches, strict=True))), self.stages.unsolved
        task_ids = batch.task_ids
        count = BATCH * len(TASKS)  # the examples of all ranks, since their gradients are summed
        # The monitor knows an example by its place in its task's batch, on whichever rank that is. It leaves out the
        # task -1, while the routers still have to balance those examples.
        example_ids = torch.arange(BATCH).repeat(len(batches))
        monitored_ids = task_ids.where(torch.tensor([name in unsolved for name in NAMES])[task_ids], -1)

        for weights in self.balancer.passes(unsolved):  # this method takes one pass, and gives a solved task 1
            with self.monitor.record(monitored_ids, example_ids), self.routers.record(task_ids):
                loss = (weights[task_ids] * example_losses(self.model, batch)).sum() / count
                (loss + self.routers.loss(count, weights[task_ids])).backward()
        self.parallel.finish(max_norm=1.0)  # sums the ranks' gradients
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.routers.finish()
        self.planner.update_parameters(self.model)
        return self.monitor.finish(example_weights=weights)  # it takes the changing weights out again


# 6. The loop. Each rank acts in its own tasks, and all ranks learn together.

ROUND, MOST_ROUNDS = 100, 40  # a round has so many steps, and ends with a test
EPISODES = 100  # a threshold is for the mean return of so many


def from_all_ranks(own: dict[str, Any]) -> dict[str, Any]:
    parts = [own] * (dist.get_world_size() if dist.is_initialized() else 1)
    if dist.is_initialized():
        dist.all_gather_object(parts, own)
    return {name: part[name] for name in NAMES for part in parts if name in part}


def run_round(learner: Learner, actors: list[Actor], recalls: bool = True) -> dict[str, float]:
    """Acts and learns in the tasks that are unsolved, and returns their mean returns after that."""
    planner, stages = learner.planner, learner.stages
    active = [actor for actor in actors if actor.task.name in stages.unsolved]
    for step in range(1, ROUND + 1):
        for actor in active if step % 2 == 0 else ():
            actor.act(best_actions(planner, actor.games))
        # Adapters act on all tasks, so the model would unlearn a solved one unless it were held to its predictions.
        memories = [actor.recall() for actor in actors if recalls and actor not in active]
        learner.learn([actor.sample(planner) for actor in active] + memories)
        if step < ROUND:  # the last step is counted below, once it is known what it has solved
            stages.step()

    returns, solved = {}, []
    for actor in active:
        mean = actor.test(planner, 8)
        if mean >= actor.task.threshold:  # only then is the whole test worth its time
            mean = actor.test(planner, EPISODES)
        if mean >= actor.task.threshold:
            actor.remember(planner)
            solved.append(actor.task.name)
        returns[actor.task.name] = mean
    stages.step(solved)
    returns = from_all_ranks(returns)
    for task in (task for task in TASKS if task.name in returns):
        # A score is 0 for random actions, and 1 at the threshold.
        score = (returns[task.name] - task.random_return) / (task.threshold - task.random_return)
        learner.balancer.observe({task.name: score})
    return returns


def main(rounds: int, seed: int, report: str) -> None:
    torch.manual_seed(seed)
    learner, latest = Learner(WorldModel(), seed), {}
    world, stages = learner.parallel.mesh.world, learner.stages
    if world.size > len(TASKS):
        raise SystemExit(f"Found {world.size} ranks. Each needs a task of its own, so use at most {len(TASKS)}.")
    actors = [Actor(task, seed) for task in TASKS[world.rank :: world.size]]

    for number in range(1, rounds + 1):
        stage, returns = stages.stage, run_round(learner, actors)
        latest |= returns
        means = [f"{name} {mean:.0f}{'' if name in stages.unsolved else ' (solved)'}" for name, mean in returns.items()]
        if world.rank == 0:
            print(f"Step {number * ROUND}, stage {stage}: {', '.join(means)}", flush=True)
            path = polymoe.write_report(learner.monitor, report)  # it can be read while the run goes on
        if not stages.unsolved:
            break

    final = from_all_ranks({a.task.name: (a.interactions, a.test(learner.planner, EPISODES)) for a in actors})
    if world.rank == 0:
        print(f"\n{'Mean returns':26}Threshold  When solved  At the end  Interactions")
        for task, (interactions, mean) in zip(TASKS, final.values(), strict=True):
            solved = "never" if task.name in stages.unsolved else f"{latest[task.name]:.1f}"
            print(f"{task.name:26}{task.threshold:9.0f}{solved:>13}{mean:12.1f}{interactions:14,}")
        print("", *learner.monitor.findings(), sep="\n")
        print(f"The report is {path}\n")
        kept = sum(final[task.name][1] >= task.threshold for task in TASKS)
        print(f"In a last test on new episodes, the final model reached {kept} of the thresholds.")
        print(f"Solved {len(TASKS) - len(stages.unsolved)} of {len(TASKS)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=MOST_ROUNDS, help="the most rounds (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="for the weights and the episodes (default: %(default)s)")
    parser.add_argument("--report", default="runs/multitask_rl.html", help="the monitor's (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.seed < 0:
        parser.error("Give --rounds from 1 up, and --seed from 0 up.")
    torch.set_num_threads(1)  # the model is too small to gain from more
    if "RANK" in os.environ:  # torchrun sets it
        dist.init_process_group("gloo")
    main(**vars(arguments))
    if dist.is_initialized():
        dist.destroy_process_group()
