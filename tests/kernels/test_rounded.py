import weakref

import torch

from polymoe.kernels.rounded import rounded


def test_views_of_a_tensor_share_a_copy_and_their_gradients_add_up_in_fp32():
    x, grads = torch.randn(2, 3, 8, requires_grad=True), torch.randn(2, 6, 8).bfloat16()
    first, second = rounded(x, torch.bfloat16), rounded(x.view(6, 8), torch.bfloat16)
    assert first.data_ptr() == second.data_ptr()
    assert torch.equal(first, x.bfloat16())
    torch.autograd.backward([first.view(6, 8), second], list(grads))
    assert torch.equal(x.grad.view(6, 8), grads.float().sum(0))


def test_other_values_in_the_same_memory_get_their_own_copy():
    x = torch.randn(8, 8)
    before, expected = rounded(x, torch.bfloat16), x.bfloat16()
    for view in (x.T, x[1:], x[:1].expand(8, 8)):
        assert torch.equal(rounded(view, torch.bfloat16), view.bfloat16())
    assert torch.equal(rounded(x.mul_(3), torch.bfloat16), x.bfloat16())
    assert torch.equal(rounded(x, torch.float16), x.half())
    assert torch.equal(before, expected)


def test_a_copy_lasts_no_longer_than_its_tensor():
    x = torch.randn(8, requires_grad=True) * 2
    copy = weakref.ref(rounded(x, torch.bfloat16).untyped_storage())
    assert copy() is not None
    del x
    assert copy() is None


def test_it_works_in_inference_mode():
    with torch.inference_mode():
        assert torch.equal(rounded(x := torch.randn(8), torch.bfloat16), x.bfloat16())
