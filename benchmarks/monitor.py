"""What the tasks' Gram matrices cost, over the same work without them, beside the two usual ways to get them.

Candidates take turns in one process, and each figure is the median over rounds of that round's ratio. The monitor's
time covers `record` and `finish`, and both halves of each task. The other two ways give no error bars.
"""

import argparse
import statistics
import time
from functools import partial

import torch
from layer import SHAPES, Layer
from timing import MIN_SECONDS, median_ratio, take_turns

import polymoe
from polymoe.config import ModelConfig, MonitorConfig, TrainConfig
from polymoe.data import IGNORE, Batch
from polymoe.models.architecture import load_architecture
from polymoe.models.loading import load_model
from polymoe.run.demo import MODEL as DEMO
from polymoe.run.placement import Placement, reusing_memory
from polymoe.run.train.monitoring import build_monitor
from polymoe.run.train.optimizer import build_optimizer
from polymoe.run.train.step import Trainer

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# The model's settings, its tokens a step, and the length of an example.
MODELS = {
    "demo": ({"config": DEMO | {"vocab_size": 1024}, "tokenizer": GRANITE}, 2048, 64),
    "granite-4": ({"path": GRANITE, "config": {"num_hidden_layers": 4}}, 1024, 64),
    "granite-4-lora": ({"path": GRANITE, "config": {"num_hidden_layers": 4}, "lora": {"rank": 8}}, 1024, 64),
    "granite-lora": ({"path": GRANITE, "lora": {"rank": 8}}, 1024, 64),
}
DEFAULT_MODELS = ["demo", "granite-4", "granite-4-lora"]
PEERS = ("a backward pass per task", "a microbatch per task")
AS_IN_A_RUN = "at the default interval"


def names(count):
    return [str(task) for task in range(count)]


def grams_of(gradients):
    """From each task's list of gradients: a Gram matrix for each weight, and for each expert of a stack."""
    stacks = (torch.stack(parts) for parts in zip(*gradients, strict=True))
    flat = (stack.flatten(2).transpose(0, 1) if stack.ndim == 4 else stack.flatten(1) for stack in stacks)
    return [rows @ rows.mT for rows in flat]


def layer_candidates(shape, num_tasks):
    layer = Layer(*SHAPES[shape], skewed=False)
    task_ids = torch.arange(len(layer.x) // 32) % num_tasks  # examples of 32 tokens
    task_N, weights = task_ids.repeat_interleave(32), list(layer.module.parameters())

    def monitored(monitor):
        with monitor.record(task_ids):
            layer.step("polymoe")
        return monitor.finish().gram[""]

    def by_passes():
        y, inputs = layer.forward("polymoe"), [layer.x, layer.weight, *weights]
        masked = (layer.grad_y * (task_N == task)[:, None] for task in range(num_tasks))
        return sum(grams_of([torch.autograd.grad(y, inputs, grad, retain_graph=True)[2:] for grad in masked]))

    def by_microbatches():
        gradients = []
        for rows in (task_N == task for task in range(num_tasks)):
            y = layer.module(layer.x[rows], layer.index[rows], layer.weight[rows])
            gradients.append(torch.autograd.grad(y, [layer.x, layer.weight, *weights], layer.grad_y[rows])[2:])
        return sum(grams_of(gradients))

    candidates = {"plain": partial(layer.step, "polymoe")}
    for mode in ("exact", "sketch"):
        candidates[mode] = partial(monitored, polymoe.Monitor(layer.module, names(num_tasks), exact=mode == "exact"))
    exact = candidates["exact"]()
    torch.testing.assert_close(exact, by_microbatches(), rtol=0, atol=1e-4 * exact.max())
    return candidates | dict(zip(PEERS, (by_passes, by_microbatches), strict=True))


class Subject:
    """A model, the step of `polymoe train` on it, and one step's random tokens, whose rows take turns among tasks."""

    def __init__(self, name, num_tasks):
        options, self.num_tokens, width = MODELS[name]
        source, settings = ModelConfig(**options), TrainConfig(lr=0, device="cpu", balance_coefficient=0)
        module = load_model(source, load_architecture(source), dtype=torch.float32, seed=0)
        self.model = Placement.choose(settings).place(module)
        self.settings, self.optimizer = settings, build_optimizer(module, settings)
        self.weights = [weight for weight in module.parameters() if weight.requires_grad]
        self.by_task = [slice(task, None, num_tasks) for task in range(num_tasks)]
        tokens = torch.randint(module.config.vocab_size, (self.num_tokens // width, width))
        row = torch.arange(len(tokens))[:, None].expand_as(tokens)
        labels = torch.nn.functional.pad(tokens[:, 1:], (0, 1), value=IGNORE)
        self._parts = tokens, torch.arange(width).expand_as(tokens), labels, row % num_tasks, row

    def batch(self, rows):
        parts = [part[rows] for part in self._parts]
        return Batch(*parts, parts[0].numel(), parts[0][:, 1:].numel())

    def hidden(self, rows=slice(None)):
        batch = self.batch(rows)
        return self.model.hidden(batch.input_ids, batch.position_ids)

    def loss(self, hidden, rows):
        logits = self.model.logits(hidden.flatten(0, 1))
        return torch.nn.functional.cross_entropy(logits, self.batch(rows).labels.flatten(), ignore_index=IGNORE)

    def step_with(self, monitor=None, task_weights=None):
        """The step of `polymoe train`. All candidates share one optimizer, whose moments would not fit many times."""
        trainer = Trainer(self.model, self.settings, names(len(self.by_task)), monitor, task_weights)
        trainer.optimizer = self.optimizer
        return lambda: trainer.step(1, [self.batch(slice(None))])

    def update(self):
        torch.nn.utils.clip_grad_norm_(self.weights, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()


def model_candidates(name, num_tasks):
    """With every weight that trains watched."""
    subject = Subject(name, num_tasks)
    model, weights, num_tokens = subject.model, subject.weights, subject.num_tokens

    def update(gradients):
        grams_of(gradients)
        for weight, parts in zip(weights, zip(*gradients, strict=True), strict=True):
            weight.grad = sum(parts)
        subject.update()

    def by_passes():
        hidden = subject.hidden()
        losses = (subject.loss(hidden[rows], rows) for rows in subject.by_task)
        update([torch.autograd.grad(loss, weights, retain_graph=True) for loss in losses])

    def by_microbatches():
        update([torch.autograd.grad(subject.loss(subject.hidden(rows), rows), weights) for rows in subject.by_task])

    monitor = partial(polymoe.Monitor, model.module, names(num_tasks), watch=[""])
    monitors = {"plain": None, "exact": monitor(exact=True), "sketch": monitor()}
    for label, config in (("default groups", MonitorConfig(every=1)), (AS_IN_A_RUN, MonitorConfig())):
        monitors[label], _ = build_monitor(model, names(num_tasks), config, tokens=num_tokens, seed=0)
    candidates = {label: subject.step_with(chosen) for label, chosen in monitors.items()}
    return candidates | dict(zip(PEERS, (by_passes, by_microbatches), strict=True))


def compare(label, candidates, arguments):
    chosen = {name: run for name, run in candidates.items() if arguments.peers or name not in PEERS}
    chosen.pop(AS_IN_A_RUN, None)
    seconds = take_turns(chosen, arguments.rounds)
    ratios = {name: median_ratio(times, seconds["plain"]) for name, times in seconds.items() if name != "plain"}
    cells = ", ".join(f"{name} {ratio:.3f}" for name, ratio in ratios.items())
    print(f"{label}: plain {statistics.median(seconds['plain']):.2f} s; {cells}", flush=True)


def compare_runs(label, candidates, _arguments):
    """Whole intervals with and without the monitor. The two take turns step by step, and swap who goes first."""
    seconds, steps = {"plain": 0.0, AS_IN_A_RUN: 0.0}, 0
    candidates["plain"]()
    while steps % MonitorConfig().every or seconds["plain"] < MIN_SECONDS:
        for name in sorted(seconds, reverse=steps % 2 == 0):
            start = time.perf_counter()
            candidates[name]()
            seconds[name] += time.perf_counter() - start
        steps += 1
    print(f"{label}: {steps} steps; {AS_IN_A_RUN} {seconds[AS_IN_A_RUN] / seconds['plain']:.3f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subjects", nargs="*", help=f"of {[*SHAPES, *MODELS]}")
    parser.add_argument("--tasks", type=int, nargs="+", default=[8])
    parser.add_argument("--rounds", type=int, default=3, help="at least this many")
    parser.add_argument("--peers", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--run", action="store_true", help="instead, what the defaults add to a model's run")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    if arguments.run and not set(arguments.subjects) <= set(MODELS):
        parser.error(f"--run takes models: {', '.join(MODELS)}")
    subjects = arguments.subjects or (DEFAULT_MODELS if arguments.run else ["A", *DEFAULT_MODELS])
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    polymoe.register()
    with reusing_memory():  # as in `polymoe train`; it helps the candidates that allocate most
        for subject in subjects:
            for num_tasks in arguments.tasks:
                candidates = (layer_candidates if subject in SHAPES else model_candidates)(subject, num_tasks)
                (compare_runs if arguments.run else compare)(f"{subject}, {num_tasks} tasks", candidates, arguments)


if __name__ == "__main__":
    main()
