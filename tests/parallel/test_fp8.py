"""Tokens that are sent in FP8 give what one process does if it rounds the experts' input in the same way."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import polymoe
from polymoe.parallel.exchange import fp8
from tests.helpers.ranks import run_ranks
from tests.parallel.parity import Net, assert_parity, treacherous_exchanges


def rounded(x_NH):
    """Block by block, with the smallest power of two that brings the largest value within e4m3's 448."""
    result = torch.zeros_like(x_NH)
    for row, out in zip(x_NH, result, strict=True):
        for block, place in zip(row.split(128), out.split(128), strict=True):
            if largest := block.abs().max().item():
                scale = 2.0 ** math.ceil(math.log2(largest / 448))
                place.copy_((block.float() / scale).to(torch.float8_e4m3fn).float() * scale)
    return result


@given(st.integers(0, 3), st.integers(1, 300), st.integers(-25, 25), st.sampled_from([torch.float32, torch.bfloat16]))
def test_a_token_comes_back_rounded_by_blocks(rows, size, magnitude, dtype):
    x = torch.randn(rows, size, generator=torch.Generator().manual_seed(size)) * 10.0**magnitude
    x[:, 128:256] *= 1e-6  # which one scale for the whole token would lose
    x[1:2, :128] = 0
    sent = fp8.encode(x := x.to(dtype))
    assert (sent.dtype, sent.shape) == (torch.uint8, (rows, size + math.ceil(size / 128)))
    assert torch.equal(found := fp8.decode(sent, size, dtype), rounded(x))
    assert ((found - x).abs() <= x.abs() / 16 + x.abs().amax(dim=1, keepdim=True) * 2**-17).all()


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_value_that_is_not_finite_stays_so(value):
    x = torch.ones(2, 256)
    x[0, 5] = value
    found = fp8.decode(fp8.encode(x), 256, torch.float32)
    assert found[0, 5].isnan()
    assert (found.flatten()[128:] == 1).all()


def rounding_net():
    net = Net()
    for layer in net.layers:
        layer.moe.experts.register_forward_pre_hook(_round_tokens)
    return net


def _round_tokens(_, args):
    x = args[0]
    return rounded(x.detach()) + (x - x.detach()), *args[1:]


def bytes_to_the_experts(fp8_dispatch, is_training):
    torch.manual_seed(0)
    layer, x = polymoe.MoE(512, 8, num_experts=16, top_k=4).train(is_training), torch.randn(64, 512)
    polymoe.parallelize(layer, experts=2, overlap="none", fp8_dispatch=fp8_dispatch)
    with treacherous_exchanges() as events, torch.autocast("cpu", torch.bfloat16), torch.set_grad_enabled(is_training):
        layer(x)
    _counts, *there, _back = (size for kind, _, size in events if kind == "start")
    return sum(rows * width * dtype.itemsize for rows, width, dtype in there)


def on_two_ranks():
    with treacherous_exchanges():
        for overlap in ("none", ["auto", "chunks", "resend"]):
            assert_parity(Net, reference=rounding_net, experts=2, fp8_dispatch=True, overlap=overlap)
    return [bytes_to_the_experts(*case) for case in ((False, True), (True, True), (True, False))]


def test_training_matches_one_process_that_rounds_and_sends_about_half_the_bytes_and_evaluation_is_exact():
    for in_bf16, in_fp8, in_evaluation in run_ranks(2, on_two_ranks):
        assert 0.5 * in_bf16 < in_fp8 <= 0.55 * in_bf16
        assert in_evaluation == in_bf16
