"""Replacing the router, the experts and the dispatcher, and what others may rely on."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from polymoe import UserError
from polymoe.kernels import RowContext
from polymoe.nn.block import find_blocks
from polymoe.nn.context import AttachedContexts, context_of
from polymoe.nn.moe import MoE, Routers
from polymoe.nn.moe.gating import count_slots
from tests.nn.moe.small import HIDDEN, LOSSES, assert_same, tokens

EVERYTHING = LOSSES | {
    "experts_by_type": [range(4), range(4, 8)],
    "groups": 2,
    "top_groups": 1,
    "capacity_factor": 1.0,
    "batch_priority": True,
    "balance_scope": "example",
    "shared_expert_size": 4,
    "gate_shared_expert": True,
}


class SliceOf(nn.Module):
    def __init__(self, stacked, number):
        super().__init__()
        self.gate_up, self.down = (nn.Parameter(weight[number].detach()) for weight in stacked.parameters())

    def forward(self, x):
        gate, up = F.linear(x.mul_(2) / 2, self.gate_up).chunk(2, dim=-1)  # in place, as some modules are
        return F.linear(F.silu(gate) * up, self.down)


def test_own_experts_equal_the_built_in_ones_and_an_idle_one_gets_a_zero_gradient():
    options = {"capacity_factor": 1.0, "correction_bias": True}
    stacked = MoE(HIDDEN, 6, 4, 2, **options)
    stacked.router.correction_bias[2] = -9
    listed = MoE(HIDDEN, None, 4, 2, experts=[SliceOf(stacked.experts, e) for e in range(4)], **options)
    listed.router.load_state_dict(stacked.router.state_dict())
    assert isinstance(listed.experts, nn.ModuleList)

    results, mask = [], torch.rand(3, 7) < 0.8
    for layer in (stacked, listed):
        y = layer(x := tokens(3, 7), mask)
        y.sin().sum().backward()
        results.append([y, x.grad, layer.router.weight.grad])
    results[0] += [weight.grad for weight in stacked.experts.parameters()]
    results[1] += [torch.stack([getattr(e, name).grad for e in listed.experts]) for name in ("gate_up", "down")]
    assert_same(*results)
    assert not listed.experts[2].down.grad.any()


class ByTask(nn.Module):
    """Task t goes to expert t, and skips its second choice."""

    routes_by = "task_ids"

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(HIDDEN, 3)

    def forward(self, x, task):
        logits = self.linear(x)
        return logits, torch.ones(len(x), 2), torch.stack([task, torch.full_like(task, 3)], dim=1), logits.sigmoid()


def test_an_own_router_gets_labels_and_its_scores_enter_the_losses():
    experts = [nn.Linear(HIDDEN, HIDDEN) for _ in range(3)]
    layer = MoE(HIDDEN, None, 3, router=ByTask(), experts=experts, balance_scope="microbatch", balance_coefficient=1)
    routers, x = Routers(layer), tokens(3, 5)
    with routers.record(torch.tensor([2, -1, 2])):
        assert_same(layer(x), experts[2](x) * torch.tensor([1, 0, 1])[:, None, None])
    assert_same(routers.loss(), 3 * F.normalize(layer.router.linear(x[::2]).sigmoid(), p=1, dim=-1)[..., 2].mean())
    assert routers.finish()[""].items() >= {"tokens": 10, "kept_1": 1, "kept_2": 0, "imbalance": 3}.items()


def test_parts_that_return_the_wrong_thing_are_named():
    with pytest.raises(UserError, match=r"the router returned \[\[5, 4\]\]. Return logits"):
        MoE(HIDDEN, 6, 4, router=nn.Linear(HIDDEN, 4))(tokens(5))
    with pytest.raises(UserError, match=r"expert 1 turned \[5, 8\] into \[5, 3\]"):
        MoE(HIDDEN, None, 2, experts=[nn.Identity(), nn.Linear(HIDDEN, 3)])(tokens(5))


def test_a_dispatcher_can_be_swapped_in_later():
    def in_halves(experts, x, expert_ids, weights, shared):
        halves = zip(*(part.chunk(2) for part in (x, expert_ids, weights)), strict=True)
        return shared() + torch.cat([experts(*half) for half in halves])

    layer, rows = MoE(HIDDEN, 6, shared_expert_size=4), []
    expected, layer.dispatcher = layer(tokens(10)), in_halves
    layer.experts.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    assert_same(layer(tokens(10)), expected)
    assert rows == [5, 5]


def test_a_function_as_activation_is_gated_if_it_halves_the_width():
    def swiglu(pre):
        return F.silu(pre[:, : pre.shape[1] // 2]) * pre[:, pre.shape[1] // 2 :]

    for name, function in (("swiglu", swiglu), ("gelu", F.gelu)):
        named, custom = (MoE(HIDDEN, 6, activation=one, shared_expert_size=4) for one in (name, function))
        custom.load_state_dict(named.state_dict())
        assert_same(custom(tokens(9)), named(tokens(9)))


def test_the_block_descriptor_finds_the_parts():
    (block,) = find_blocks(nn.Sequential(MoE(HIDDEN, 6, **EVERYTHING)))
    names = [part.name for part in (block.router, block.experts, *block.shared)]
    assert (names, block.num_experts) == (["0.router", "0.experts", "0.shared_expert", "0.shared_expert_gate"], 8)


def test_the_row_context_reaches_the_kernel_also_when_recomputed_later():
    layer, seen = MoE(HIDDEN, 6, recompute=True), []
    layer.experts.register_forward_pre_hook(lambda experts, _: seen.append(context_of(experts)))
    groups = torch.tensor([0, -1, 0])
    with AttachedContexts({layer.experts: RowContext(groups)}):
        y = layer(tokens(3))
    y.sum().backward()
    assert y.any(dim=1).tolist() == [True, False, True]
    assert [context.groups is groups for context in seen] == [True, True]


def test_slots_are_not_rounded_up_by_floating_point_error():
    assert count_slots(torch.tensor([50, 50.01, 0], dtype=torch.float64), 1.1).tolist() == [55, 56, 0]


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 3, 2)])
def test_any_leading_shape_works(shape):
    layer = MoE(HIDDEN, 6, **EVERYTHING | {"balance_scope": "microbatch"})
    routers, x = Routers(layer), tokens(*shape)
    with routers.record(token_types=torch.ones(shape, dtype=torch.long)):
        y = layer(x)
    (y.sum() + routers.loss()).backward()
    assert y.shape == x.shape
    assert all(weight.grad.isfinite().all() for weight in layer.parameters())
    assert routers.finish()[""]["tokens"] == x.numel() / HIDDEN


def test_routing_and_losses_never_read_a_value_on_the_host():
    """Tensors on the meta device have none to read. The kernel is left out, since its backend depends on the device."""
    layer = MoE(HIDDEN, 6, **EVERYTHING, dispatcher=lambda experts, x, ids, weights, shared: shared()).to("meta")
    routers = Routers(layer)
    with routers.record(mask=torch.ones(2, 5), token_types=torch.zeros(2, 5, dtype=torch.long)):
        assert layer(tokens(2, 5).to("meta")).is_meta
    assert routers.loss().is_meta


def test_a_layer_built_on_the_meta_device_needs_only_its_state_dict():
    layer, types = MoE(HIDDEN, 6, **EVERYTHING), torch.tensor([0, 1])
    with torch.device("meta"):
        late = MoE(HIDDEN, 6, **EVERYTHING)
    late.to_empty(device="cpu").load_state_dict(layer.state_dict())
    assert_same(late(tokens(2, 5), token_types=types), layer(tokens(2, 5), token_types=types))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_layer_compiles_to_one_graph():
    layer, labels = MoE(HIDDEN, 6, **EVERYTHING), {"token_types": torch.tensor([0, 1, -1])}
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    assert_same(compiled(tokens(3, 5), **labels), layer(tokens(3, 5), **labels))
