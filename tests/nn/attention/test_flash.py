"""Attention by document off the CPU: on flash attention, and on padded tiles where a device lacks that."""

import random
from unittest import mock

import pytest
import torch

from polymoe.nn.attention import Documents, attend, sequences, tiled
from tests.helpers.simulated import DEVICE, counting, on_simulated_device
from tests.kernels.cases import needs_cuda
from tests.nn.attention.formula import plain, positions_of


def check(device, positions, heads=(4, 2), sizes=(8, 8), has_sinks=False, window=None, dtype=torch.bfloat16):
    (rows, width), (size, value_size) = positions.shape, sizes
    shapes = [(rows, heads[0], width, size), (rows, heads[1], width, size), (rows, heads[1], width, value_size)]
    values = [torch.randn(shape).to(dtype) for shape in shapes] + [torch.randn(heads[0])] * has_sinks
    grad, options = torch.randn(rows, width, heads[0], value_size), {"scale": size**-0.5, "window": window}
    results = []
    for leaves in ([x.to(device).requires_grad_() for x in values], [x.double().requires_grad_() for x in values]):
        function, layout = (plain, positions) if results else (attend, Documents(positions))
        result = function(*leaves[:3], layout, sinks=leaves[3] if has_sinks else None, **options)
        results.append([result.detach(), *torch.autograd.grad(result, leaves, grad.to(result))])
    tolerance = 0.02 if dtype == torch.bfloat16 else 1e-4
    least = max((rows * width) ** 0.5 / 8, 1)  # a sink's gradient is a sum over all tokens, whose terms may cancel
    for found, expected in zip(*results, strict=True):
        assert (found.cpu().double() - expected).norm() <= tolerance * expected.norm().clamp(min=least)


def check_random_forests(device, count, longest, dtype=torch.bfloat16):
    choose = random.Random(0)
    for _ in range(count):
        keeps = choose.choice([0, 2 * longest])
        branches = [(choose.randint(0, keeps), choose.randint(1, longest)) for _ in range(choose.randint(1, 6))]
        check(
            device,
            positions_of(branches).repeat(choose.randint(1, 2), 1),
            heads=choose.choice([(2, 2), (4, 2), (3, 1)]),
            sizes=choose.choice([(8, 8), (12, 4), (64, 64), (200, 128)]),
            has_sinks=choose.random() < 0.5,
            window=choose.choice([None, None, 1, 2, longest // 2, 3 * longest]),
            dtype=dtype,
        )


def check_extremes(device):
    """A prefix that is shared so often that it takes several calls, and sequences of a single token."""
    positions = positions_of([(0, 40), *[(40, 1)] * 20, (0, 3)])
    with mock.patch.object(sequences, "_FEW_KEYS", 0):
        assert len(Documents(positions).sequences) > 1
        check(device, positions, has_sinks=True)
    check(device, positions_of([(0, 1)] * 5))


def on_flash():
    with counting() as counts:
        check_random_forests(DEVICE, 40, 11)
        check_extremes(DEVICE)
    return counts


def on_tiles():
    tiled._TILE_GPU = 8
    check_random_forests(DEVICE, 25, 11, torch.float32)


def test_flash_attention_gives_the_formulas_outputs_and_gradients():
    counts = on_simulated_device(on_flash, flash_attention=True)
    assert counts.operators["_flash_attention_backward"] > 42


def test_padded_tiles_give_the_formulas_outputs_and_gradients():
    on_simulated_device(on_tiles)


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["flash", "tiles"])
@pytest.mark.parametrize(("count", "longest"), [(30, 11), (8, 300)])
def test_cuda_gives_the_formulas_outputs_and_gradients(dtype, count, longest):
    check_random_forests("cuda", count, longest, dtype)
    check_extremes("cuda")
