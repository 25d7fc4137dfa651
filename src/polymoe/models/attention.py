"""Which of PyTorch's attention kernels a run may use."""

from contextlib import AbstractContextManager, nullcontext

import torch


class WithoutCudnnAttention(AbstractContextManager[None]):
    """On Hopper, PyTorch prefers cuDNN, which plans anew for every shape, and packing and decoding keep making new
    ones. Its backward can also give NaN under a mask (pytorch/pytorch#196678).

    It enters `inner` too, and like the context of a recomputation it can be entered more than once.
    """

    def __init__(self, inner: AbstractContextManager[object] | None = None) -> None:
        self._inner = inner or nullcontext()
        self._were_enabled: list[bool] = []

    def __enter__(self) -> None:
        self._inner.__enter__()
        self._were_enabled.append(torch.backends.cuda.cudnn_sdp_enabled())
        torch.backends.cuda.enable_cudnn_sdp(False)

    def __exit__(self, *exception: object) -> None:
        torch.backends.cuda.enable_cudnn_sdp(self._were_enabled.pop())
        self._inner.__exit__(None, None, None)
