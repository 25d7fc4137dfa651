"""Parity: loss, every gradient before clipping, and the weights after three SGD steps match a one-process loop."""

import copy
import random
import time
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import polymoe

HIDDEN, STEPS = 8, 3


class Net(nn.Module):
    """Residual MoE layers, a head for each task, and one head that nothing uses."""

    def __init__(self, layers=2, **options):
        super().__init__()
        options = {"expert_size": 6, "num_experts": 8, "top_k": 3, "shared_expert_size": 4} | options
        self.stem = nn.Linear(HIDDEN, HIDDEN)
        self.layers = nn.ModuleList(Residual(polymoe.MoE(HIDDEN, **copy.deepcopy(options))) for _ in range(layers))
        self.heads = nn.ModuleList(nn.Linear(HIDDEN, 1) for _ in range(3))

    def forward(self, x, head):
        x = self.stem(x)
        for layer in self.layers:
            x = layer(x)
        return self.heads[head](x).square().sum()


class Residual(nn.Module):
    def __init__(self, moe):
        super().__init__()
        self.mix, self.moe = nn.Linear(HIDDEN, HIDDEN), moe

    def forward(self, x):
        return x + self.moe(self.mix(x).tanh())


def net_batches(step, rank, sizes=(9, 0, 5, 14)):
    """Uneven, and some are empty. Each rank has its own head."""
    generator = torch.Generator().manual_seed(100 * step + rank)
    return [(torch.randn(sizes[(rank + i) % len(sizes)], HIDDEN, generator=generator), rank % 2) for i in range(3)]


def net_loss(model, batch):
    return model(*batch)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _train(model, batches_of, loss_of, ranks, parallel):
    """With no `parallel`, a plain loop over all ranks' microbatches."""
    has_routers = any(isinstance(module, polymoe.MoE) for module in model.modules())
    routers = polymoe.Routers(model, parallel and parallel.sum) if has_routers else None
    optimizer = torch.optim.SGD([w for w in model.parameters() if w.requires_grad], lr=0.05, weight_decay=0.1)
    seen = []
    for step in range(STEPS):
        batches, losses = [batch for rank in ranks for batch in batches_of(step, rank)], []

        def step_loss(batch, losses=losses):
            losses.append(loss_of(model, batch) / 50 + (routers.loss(50) if routers else 0))
            return losses[-1]

        record = (lambda _: routers.record()) if routers else (lambda _: torch.enable_grad())
        if parallel is None:
            for batch in batches:
                with record(batch):
                    step_loss(batch).backward()
            norm = torch.nn.utils.get_total_norm([w.grad for w in model.parameters() if w.grad is not None])
            loss, view = sum(losses).detach(), lambda _, tensor: tensor
        else:
            parallel.backward(step_loss, batches, record)
            norm, loss, view = parallel.finish(), parallel.sum(sum(losses)), parallel.whole
        gradients = {n: whole(view(n, w.grad)).clone() for n, w in model.named_parameters() if w.grad is not None}
        optimizer.step()
        optimizer.zero_grad()
        seen.append(
            {"loss": loss, "norm": norm, "gradients": gradients, "routing": routers.finish() if routers else {}}
        )
    return {"steps": seen, "weights": {name: whole(tensor) for name, tensor in model.state_dict().items()}}


def assert_parity(build, batches_of=net_batches, loss_of=net_loss, reference=None, tolerance=1e-5, **settings):
    """Call it on every rank. Returns the parallel model."""
    torch.manual_seed(0)
    tensor = settings.get("tensor", 1)
    expected = _train((reference or build)(), batches_of, loss_of, range(dist.get_world_size() // tensor), None)
    torch.manual_seed(0)
    model = build()
    found = _train(model, batches_of, loss_of, [dist.get_rank() // tensor], polymoe.parallelize(model, **settings))
    for results in (found, expected):  # a list of modules keeps only this rank's, under their own names
        for part in (results["weights"], *(step["gradients"] for step in results["steps"])):
            for name in [name for name in part if _is_elsewhere(model, name)]:
                del part[name]
    assert all(step["gradients"] for step in expected["steps"])
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, msg=lambda text: f"{settings}: {text}")
    return model


def _is_elsewhere(model, name):
    return any(isinstance(part, nn.Identity) and name.startswith(f"{path}.") for path, part in model.named_modules())


@contextmanager
def treacherous_exchanges():
    """Every exchange is late by a random time, and its result is NaN until it has been waited for. Yields a list with
    ("start" or "wait", the exchange's number, (rows for other ranks, their width, their dtype))."""
    real, events, delays = dist.all_to_all_single, [], random.Random(dist.get_rank())

    def all_to_all_single(output, rows, received, sent, group, async_op):
        number, as_sent, arriving = len(events), rows.clone(), torch.empty_like(output)
        size = len(rows) - sent[dist.get_rank(group)], rows.shape[1], rows.dtype
        events.append(("start", number, size))
        output.fill_(torch.nan if output.is_floating_point() else torch.iinfo(output.dtype).max)  # NaN in e4m3 too
        time.sleep(delays.random() * 3e-4)
        work = real(arriving, as_sent, received, sent, group, async_op=async_op)

        def wait():
            time.sleep(delays.random() * 3e-4)
            work.wait()
            assert torch.equal(rows, as_sent), "rows changed while they were in flight"
            output.copy_(arriving)
            events.append(("wait", number, size))

        return SimpleNamespace(wait=wait)

    with mock.patch.object(dist, "all_to_all_single", all_to_all_single):
        yield events
