import pytest
import torch

from polymoe.kernels.linear import linear
from polymoe.nn.rms_norm import rms_norm


def plain(x, weight, epsilon):
    return x * (x.square().mean(-1, keepdim=True) + epsilon) ** -0.5 * weight


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("odd_weight", [1.0, -1e-12, 1e-42, 0.0])
@pytest.mark.parametrize("shape", [(48,), (2, 5, 48), (0, 48), (1100, 1024)])
def test_the_result_and_both_gradients_equal_the_formula_in_fp64(shape, odd_weight, autocast):
    x, grad, weight = torch.randn(shape), torch.randn(shape), torch.randn(shape[-1])
    x[..., 3] *= 30
    weight[3] = odd_weight

    def run(function, dtype):
        leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in (x, weight)]
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            y = function(*leaves, 0.1)
        return y, *torch.autograd.grad(y, leaves, grad.to(dtype))

    tolerances = [1e-6] + [1e-2 if autocast else 1e-5] * 2
    for found, expected, tolerance in zip(
        run(rms_norm, torch.float32), run(plain, torch.float64), tolerances, strict=True
    ):
        assert (found.dtype, found.shape) == (torch.float32, expected.shape)
        assert (found - expected).norm() <= tolerance * expected.norm()


def test_transposed_heads_and_a_result_that_changes_in_place():
    x, weight = torch.randn(2, 7, 4, 16).transpose(1, 2).requires_grad_(), torch.randn(16)
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = (torch.autograd.grad(f(x, weight, 1e-6).mul_(2).sum(), x)[0] for f in (rms_norm, plain))
    assert (found - expected).norm() < 1e-2 * expected.norm()


def test_in_bf16_a_norm_and_the_layers_behind_it_keep_one_copy_between_them():
    x, weight, kept = torch.randn(1, 50, 64, requires_grad=True), torch.randn(32, 64, requires_grad=True), {}

    def keep(tensor):
        if tensor.numel() == x.numel():
            kept[tensor.data_ptr()] = tensor.nbytes
        return tensor

    with torch.autocast("cpu", torch.bfloat16), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        y = rms_norm(x, torch.ones(64), 1e-6)
        results = [linear(y, weight) for _ in range(3)]
    assert len(results) == 3
    assert list(kept.values()) == [2 * x.numel()]
