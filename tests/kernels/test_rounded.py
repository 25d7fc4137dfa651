import weakref

import torch

from polymoe.kernels.rounded import rounded_if_shared, share_rounded

BF16 = torch.bfloat16


def test_views_of_a_tensor_share_a_copy_and_their_gradients_add_up_in_fp32():
    x, grads = torch.randn(2, 3, 8, requires_grad=True), torch.randn(2, 6, 8).bfloat16()
    copy = share_rounded(x.detach(), BF16)
    first, second = rounded_if_shared(x, BF16), rounded_if_shared(x.view(6, 8), BF16)
    assert first.data_ptr() == second.data_ptr() == copy.data_ptr()
    assert torch.equal(first, x.bfloat16())
    torch.autograd.backward([first.view(6, 8), second], list(grads))
    assert torch.equal(x.grad.view(6, 8), grads.float().sum(0))


def test_other_values_in_the_same_memory_do_not_get_the_copy():
    share_rounded(x := torch.randn(8, 8), BF16)
    for view in (x.T, x[1:], x[:1].expand(8, 8)):
        assert rounded_if_shared(view, BF16) is view
    assert rounded_if_shared(x, torch.float16) is x
    assert rounded_if_shared(x.mul_(3), BF16) is x


def test_any_other_tensor_gets_no_copy():
    x = torch.randn(8)
    assert rounded_if_shared(x, BF16) is x
    with torch.inference_mode():
        x = torch.randn(8)
        assert rounded_if_shared(x, BF16) is x


def test_a_copy_lasts_no_longer_than_its_tensor():
    copy = weakref.ref(share_rounded(x := torch.randn(8), BF16).untyped_storage())
    assert copy() is not None
    del x
    assert copy() is None
