"""Other tests trust the simulated device to refuse and to count, so these check that it does."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from polymoe.kernels.devices import has_fast_bf16, has_flash_attention, has_grouped_products, wide_float
from tests.helpers import flash_attention
from tests.helpers.simulated import DEVICE, counting, on_simulated_device, on_simulated_ranks


def trained(device):
    torch.manual_seed(0)
    layers = torch.nn.Embedding(9, 8), torch.nn.LayerNorm(8), torch.nn.Linear(8, 8), torch.nn.SiLU()
    model = torch.nn.Sequential(*layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(2):
        x = model(torch.tensor([[[1, 4, 4, 7]]], device=device))
        F.scaled_dot_product_attention(x, x, x, is_causal=True)[..., 1:, :].square().sum().backward()
        optimizer.step()
    return [(weight.detach(), weight.grad) for weight in model.parameters()]


def test_it_computes_what_the_cpu_does():
    torch.testing.assert_close(on_simulated_device(trained, DEVICE), trained("cpu"))


def refusals():
    x, on_host = torch.ones(3, device=DEVICE), torch.ones(3)
    for mistake in (
        lambda: x + on_host,
        lambda: torch.cat([on_host, x]),
        lambda: on_host.sum().add_(x.sum()),
        lambda: on_host[x.long()],
        lambda: x.index_select(0, on_host.long()),
        lambda: x.normal_(generator=torch.Generator()),
        x.numpy,
    ):
        with pytest.raises((RuntimeError, TypeError), match="device"):
            mistake()
    assert (x * on_host.sum())[on_host.long()].tolist() == [3, 3, 3]
    assert torch.empty(3, device=DEVICE).isnan().all()

    state, first = torch.get_rng_state(), torch.rand(3, device=DEVICE)
    assert torch.equal(state, torch.get_rng_state())
    torch.manual_seed(0)
    assert torch.equal(first, torch.rand(3, device=DEVICE))


def test_it_refuses_what_a_gpu_does_and_has_its_own_random_state():
    on_simulated_device(refusals)


def widened():
    assert wide_float(torch.device(DEVICE)) == torch.float32
    return torch.ones(1, device=DEVICE).double()


def test_a_failure_reaches_the_test():
    with pytest.raises(TypeError, match="no float64"):
        on_simulated_device(widened, fp64=False)


def waits():
    x, on_host = torch.ones(3, device=DEVICE), torch.ones(3)
    for expected, actions in {
        1: [x.tolist, x.cpu, x.nonzero, x[0].item, lambda: x[x > 0], lambda: on_host.to(DEVICE), lambda: x[[0, 1]]],
        0: [x.sort, lambda: on_host.to(DEVICE, non_blocking=True), lambda: x[x.long()], lambda: x * 2],
    }.items():
        for action in actions:
            with counting() as counts:
                action()
            assert counts.waits.total() == expected, action

    threads = []
    x.requires_grad_().register_hook(lambda grad: threads.append((threading.get_ident(), grad.tolist())))
    with counting() as counts, ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(lambda: torch.zeros(2, device=DEVICE).view(1, 2).T.tolist()).result()
        x.backward(torch.empty_like(x))
    assert threads[0][0] != threading.get_ident()
    return counts


def test_it_counts_waits_and_operators_on_every_thread():
    counts = on_simulated_device(waits)
    assert [place.partition(":")[0] for place in counts.waits] == ["tests/device/test_simulation.py"] * 2
    assert counts.operators["zeros"] == 1
    assert counts.operators.keys() <= {"zeros", "_to_copy", "clone", "copy_"}


def dtypes_under_autocast():
    x = torch.ones(2, 2, device=DEVICE, requires_grad=True)
    with torch.autocast(DEVICE, torch.bfloat16):
        y = F.linear(x, x)
        results = [y, F.silu(y), y.softmax(-1), y.sum(), y.pow(2), y.sum(dtype=torch.bfloat16)]
    results[2].sum().backward()
    return [result.dtype.itemsize for result in (*results, x.grad)]


def test_autocast_follows_cudas_rules():
    assert on_simulated_device(dtypes_under_autocast) == [2, 2, 4, 4, 4, 2, 4]


def grouped_product():
    x = torch.ones(8, 8, dtype=torch.bfloat16, device=DEVICE)
    weights, ends = torch.stack([x, 2 * x, 3 * x]), torch.tensor([1, 1, 2], dtype=torch.int32, device=DEVICE)
    with counting() as counts:
        product = F.grouped_mm(x, weights, offs=ends)
    assert has_fast_bf16(x.device)
    return product[:3, 0], counts, has_grouped_products(x.device, x.dtype)


@pytest.mark.parametrize(("is_native", "operators", "waits"), [(True, 1, 0), (False, 3, 1)])
def test_a_grouped_product_is_a_loop_unless_it_is_native(is_native, operators, waits):
    rows, counts, answer = on_simulated_device(grouped_product, grouped_products=is_native)
    assert (counts.operators.total(), counts.waits.total(), answer) == (operators, waits, is_native)
    torch.testing.assert_close(rows.float(), torch.tensor([8, 24, torch.nan]), equal_nan=True)


def flash(query, key, value, grad):
    inputs = [x.to(DEVICE).requires_grad_() for x in (query, key, value)]
    assert has_flash_attention(inputs[0].device, query.dtype)
    offsets = torch.tensor([[0, 3, 3, 5], [0, 3, 3, 9]], dtype=torch.int32, device=DEVICE)
    out = torch.ops.aten._flash_attention_forward(*inputs, *offsets, 3, 6, 0.0, True, False, window_size_left=2)[0]
    return out, *torch.autograd.grad(out, inputs, grad.to(DEVICE))


def test_flash_attention_is_attention_under_a_mask():
    query, grad = torch.randn(2, 5, 4, 8).bfloat16()
    key, value = torch.randn(2, 9, 2, 8).bfloat16()
    seen = [[0], [0, 1], [0, 1, 2], [5, 6, 7], [6, 7, 8]]
    mask = torch.tensor([[index in keys for index in range(9)] for keys in seen])
    inputs = [x.float().requires_grad_() for x in (query, key, value)]
    out = F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in inputs), mask, enable_gqa=True).transpose(0, 1)
    expected = out, *torch.autograd.grad(out, inputs, grad.float())

    found = on_simulated_device(flash, query, key, value, grad, flash_attention=True)
    torch.testing.assert_close(found, expected, check_dtype=False, rtol=0.02, atol=0.02)


def test_flash_attentions_backward_uses_the_logsumexp_that_it_is_given():
    query, key, value, grad = torch.randn(4, 5, 2, 8).half()
    segments = *torch.tensor([[0, 5], [0, 5]], dtype=torch.int32), 5, 5, 0.0, True
    out, logsumexp, *state, _ = flash_attention.forward(query, key, value, *segments, False)
    whole, halved = (
        flash_attention.backward(grad, query, key, value, out, logsumexp + shift, *segments, *state)
        for shift in (0, torch.tensor(2.0).log())
    )
    torch.testing.assert_close([2 * x for x in halved], whole)


def summed():
    x = torch.full((2,), dist.get_rank() + 1.0, device=DEVICE)
    dist.all_reduce(x)
    return x.tolist()


def test_ranks_sum_its_tensors():
    assert on_simulated_ranks(2, summed) == [[3, 3], [3, 3]]
