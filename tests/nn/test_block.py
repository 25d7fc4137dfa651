import pytest
import torch
from torch.utils.checkpoint import checkpoint

from polymoe.kernels import RowContext
from polymoe.nn.block import find_blocks
from polymoe.nn.context import AttachedContexts, checkpoint_contexts, context_of, is_recomputing
from tests.helpers.tiny import tiny_model


@pytest.mark.parametrize(
    ("family", "experts", "router", "shared"),
    [
        ("granitemoe", "block_sparse_moe.experts", "block_sparse_moe.router", []),
        ("granitemoeshared", "block_sparse_moe.experts", "block_sparse_moe.router", ["shared_mlp"]),
        ("deepseek_v3", "mlp.experts", "mlp.gate", ["mlp.shared_experts"]),
        ("qwen2_moe", "mlp.experts", "mlp.gate", ["mlp.shared_expert", "mlp.shared_expert_gate"]),
    ],
)
def test_a_block_names_its_parts(family, experts, router, shared):
    model = tiny_model(family)
    block = find_blocks(model)[-1]
    parts = [block.experts, block.router, *block.shared]
    assert [part.name for part in parts] == [f"model.layers.1.{name}" for name in (experts, router, *shared)]
    assert all(model.get_submodule(name) is module for name, module in parts)
    assert block.num_experts == 4


def test_a_recomputation_sees_its_own_microbatchs_context():
    module, seen, losses = torch.nn.Identity(), [], []

    def layer(x):
        seen.append((context_of(module).num_groups, is_recomputing()))
        return x.sin().sum()

    for microbatch in (1, 2):
        with AttachedContexts({module: RowContext(num_groups=microbatch)}):
            x = torch.ones(1, requires_grad=True)
            losses.append(checkpoint(layer, x, use_reentrant=False, context_fn=lambda: checkpoint_contexts([module])))
    for loss in losses:
        loss.backward()
    assert seen == [(1, False), (2, False), (1, True), (2, True)]
    assert context_of(module) is None
