"""A training step with balanced tasks, over a plain one, beside TorchJD's own backward on the same model.

Candidates take turns in one process, and each figure is the median over rounds of that round's ratio.
"""

import argparse
import statistics

import torch
from monitor import MODELS, Subject, names
from timing import median_ratio, take_turns
from torchjd import aggregation, autojac

import polymoe
from polymoe.balance.methods import build_method
from polymoe.config import load_config
from polymoe.run.placement import reusing_memory
from polymoe.run.train.step import ForwardBackward
from polymoe.run.train.task_weights import TaskWeights


class InFloat64(aggregation.Aggregator):
    """Random tokens give nearly parallel gradients, whose Gram matrix fp32 cannot invert."""

    def __init__(self, aggregator):
        super().__init__()
        self.aggregator = aggregator

    def forward(self, jacobian):
        return self.aggregator(jacobian.double()).float()


class Halved(polymoe.BalanceMethod):
    """Random tokens hardly conflict, and weights of exactly 1 would skip the work of applying them."""

    def __init__(self, name):
        self.method = build_method(name, "benchmark", {})

    def weights(self, situation):
        return self.method.weights(situation) / 2


def candidates_for(subject, num_tasks, only):
    tasks = names(num_tasks)

    def new_monitor(exact):
        return polymoe.Monitor(subject.model.module, tasks, exact, every=0)

    def balanced_step(exact, method=None, per_expert=False):
        balance, unread = {"method": "pcgrad", "per_expert": per_expert}, {name: {"train": "unread"} for name in tasks}
        config = load_config({"model": {"path": "unread"}, "tasks": unread, "balance": balance})
        monitor = new_monitor(exact)
        return subject.step_with(monitor, TaskWeights(config, method or Halved("pcgrad"), monitor))

    def jacobian_backward(aggregator):
        """Its quickest form: the head is differentiated once, and the body once for each task."""
        hidden = subject.hidden()
        losses = [subject.loss(hidden[rows], rows) / num_tasks for rows in subject.by_task]
        if any(weight.requires_grad for weight in subject.model.module.lm_head.parameters()):
            autojac.backward(losses, inputs=subject.weights, parallel_chunk_size=1)
        else:
            heads = [[] for _ in losses]
            autojac.mtl_backward(
                losses, hidden, tasks_params=heads, shared_params=subject.weights, parallel_chunk_size=1
            )
        autojac.jac_to_grad(subject.weights, aggregator)

    def torchjd_step():
        jacobian_backward(aggregation.PCGrad())
        subject.update()

    def take_gradients():
        flat = torch.cat([weight.grad.flatten() for weight in subject.weights])
        subject.optimizer.zero_grad()
        return flat

    if not only or "TorchJD" in only:
        # IMTL-G draws nothing and gives no weight of 1, so it shows that both sides compute the same.
        forward_backward = ForwardBackward(subject.model, subject.settings, tasks, monitor := new_monitor(True))
        for _ in polymoe.Balancer(monitor, "imtl").passes():  # an exact monitor's one pass has weights of 1
            forward_backward([subject.batch(slice(None))])
        ours = take_gradients()
        jacobian_backward(InFloat64(aggregation.IMTLG()))
        assert (ours - num_tasks * take_gradients()).norm() < 1e-3 * ours.norm()
    candidates = {
        "plain": subject.step_with(),
        "PCGrad": balanced_step(True),
        "IMTL-G": balanced_step(True, build_method("imtl", "benchmark", {})),
        "PCGrad per expert": balanced_step(True, per_expert=True),
        "PCGrad in two passes": balanced_step(False),
        "TorchJD": torchjd_step,
    }
    return {label: candidates[label] for label in ["plain", *only]} if only else candidates


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subjects", nargs="*", default=["granite-4-lora", "demo"], help=f"of {[*MODELS]}")
    parser.add_argument("--only", nargs="+", help="these candidates, by the names that are printed")
    parser.add_argument("--tasks", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3, help="at least this many")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    polymoe.register()
    with reusing_memory():  # as in `polymoe train`
        for name in arguments.subjects:
            candidates = candidates_for(Subject(name, arguments.tasks), arguments.tasks, arguments.only)
            seconds = take_turns(candidates, arguments.rounds)
            plain = seconds.pop("plain")
            cells = ", ".join(f"{label} {median_ratio(times, plain):.2f}" for label, times in seconds.items())
            print(f"{name}, {arguments.tasks} tasks: plain {statistics.median(plain):.2f} s; {cells}", flush=True)


if __name__ == "__main__":
    main()
