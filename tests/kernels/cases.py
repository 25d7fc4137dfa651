"""Random experts calls, and an oracle that shares no code or method with the backends: it merges LoRA, runs every
expert on every token in fp64, and selects afterwards."""

import sys

import pytest
import torch
import torch.nn.functional as F

import polymoe


def clamped_interleaved(pre):
    gate, up = pre[..., ::2].clamp(max=0.5), pre[..., 1::2].clamp(-0.5, 0.5)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


def gated(function):
    return lambda pre: function(pre[..., : pre.shape[-1] // 2]) * pre[..., pre.shape[-1] // 2 :]


PLAIN = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda pre: F.gelu(pre, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda pre: F.relu(pre) ** 2,
}
GATED = {
    "swiglu": gated(F.silu),
    "geglu": gated(F.gelu),
    "geglu_tanh": gated(PLAIN["gelu_tanh"]),
    "reglu": gated(F.relu),
    "custom": clamped_interleaved,
}
LORA_SCALE = 1.5

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
# On Linux, Triton comes with the development tools, so there its tests fail without it rather than skip.
needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="needs Triton")
TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # on a CPU, under its interpreter

_TRITON = pytest.param("triton", TRITON_DEVICE, marks=needs_triton)
ON_CUDA = [pytest.param(backend, "cuda", marks=needs_cuda) for backend in ("grouped_mm", "loop")]
OWN_BACKWARD = [("cpu", "cpu"), ("grouped_mm", "cpu"), ("loop", "cpu"), *ON_CUDA, _TRITON]
BACKENDS = [("reference", "cpu"), *OWN_BACKWARD]


def slow_on_triton(backends, also_on_a_gpu=False):
    """The interpreter is slow at every call, and a GPU at every new shape."""
    if TRITON_DEVICE == "cuda" and not also_on_a_gpu:
        return backends
    slow = pytest.param(*_TRITON.values, marks=[needs_triton, pytest.mark.slow])
    return [slow if backend is _TRITON else backend for backend in backends]


class Case:
    def __init__(
        self,
        n=19,
        h=12,
        i=10,
        e=5,
        k=2,
        *,
        activation="swiglu",
        bias=False,
        rank=0,
        transposed=False,
        frozen=(),
        dtype=torch.float32,
        device="cpu",
        seed=0,
    ):
        generator = torch.Generator().manual_seed(seed)
        p = i if activation in PLAIN else 2 * i
        shapes = {"x": (n, h), "weight": (n, k), "gate_up": (e, p, h), "down": (e, h, i)}
        if bias:
            shapes |= {"gate_up_bias": (e, p), "down_bias": (e, h)}
        if rank:
            shapes |= {"gate_up_lora_a": (e, rank, h), "gate_up_lora_b": (e, p, rank)}
            shapes |= {"down_lora_a": (e, rank, i), "down_lora_b": (e, h, rank)}
        self.tensors = {}
        for name, shape in shapes.items():
            tensor = torch.randn(shape, generator=generator) / (1 if name == "x" else shape[-1] ** 0.5)
            if transposed and len(shape) == 3:
                tensor = tensor.mT.contiguous().mT
            self.tensors[name] = tensor.to(device, dtype).requires_grad_(name not in frozen)
        self.index = torch.randint(e, (n, k), generator=generator).to(device)
        self.grad = torch.randn(n, h, generator=generator).to(device, dtype)
        self.activation = activation

    def run(self, backend, function=polymoe.experts, **options):
        t = self.tensors
        for side in ("gate_up", "down"):
            options[f"{side}_bias"] = t.get(f"{side}_bias")
            if f"{side}_lora_a" in t:
                options[f"{side}_lora"] = (t[f"{side}_lora_a"], t[f"{side}_lora_b"], LORA_SCALE)
        options.setdefault("activation", clamped_interleaved if self.activation == "custom" else self.activation)
        return function(t["x"], t["gate_up"], t["down"], self.index, t["weight"], backend=backend, **options)

    def oracle(self):
        t = {name: tensor.double() for name, tensor in self.tensors.items()}

        def project(side, rows):
            matrix = t[side]
            if f"{side}_lora_a" in t:
                matrix = matrix + LORA_SCALE * t[f"{side}_lora_b"] @ t[f"{side}_lora_a"]
            return torch.einsum("nei,eoi->neo", rows, matrix) + t.get(f"{side}_bias", 0)

        count = len(t["down"])
        hidden = (PLAIN | GATED)[self.activation](project("gate_up", t["x"][:, None].expand(-1, count, -1)))
        chosen = self.index[..., None] == torch.arange(count, device=self.index.device)
        return torch.einsum("nk,nke,neh->nh", t["weight"], chosen.double(), project("down", hidden))

    def results(self, output):
        """The output and every gradient."""
        wanted = {name: tensor for name, tensor in self.tensors.items() if tensor.requires_grad}
        gradients = torch.autograd.grad(output, list(wanted.values()), self.grad.to(output.dtype)) if wanted else ()
        return {"output": output.detach(), **dict(zip(wanted, gradients, strict=True))}

    def check(self, output, tolerance=1e-5):
        """Errors are relative to each tensor's largest entry."""
        actual, expected = self.results(output), self.results(self.oracle())
        for name, value in expected.items():
            scale = max(value.abs().max().item(), 1) if value.numel() else 1
            torch.testing.assert_close(
                actual[name].double(),
                value.double(),
                rtol=0,
                atol=tolerance * scale,
                msg=lambda text, name=name: f"{name}: {text}",
            )
