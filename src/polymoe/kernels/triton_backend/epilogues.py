"""What happens to a tile of a product while it is still in registers: the activation, and its derivative."""

from typing import Any

import triton
import triton.language as tl

from polymoe.kernels.activations import NAMED, WITH_GATE, Activation
from polymoe.kernels.triton_backend.blocks import halves

# The derivative is taken in strips of this many columns. Wider ones spill registers.
STRIP = tl.constexpr(32)

_BEHIND_THE_GATE = {gated: plain for plain, gated in WITH_GATE.items()}
# For each activation that the kernels know, their FUNCTION and GATED.
FUSED: dict[Activation, dict[str, Any]] = {
    activation: {"FUNCTION": _BEHIND_THE_GATE.get(name, name), "GATED": name in _BEHIND_THE_GATE}
    for name, activation in NAMED.items()
}


@triton.jit
def _value_and_slope(x: tl.tensor, FUNCTION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if FUNCTION == "silu":
        share = tl.sigmoid(x)
        value, slope = x * share, share * (1 + x * (1 - share))
    elif FUNCTION == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)  # 1/sqrt(2)
        value, slope = x * share, share + x * tl.exp(-0.5 * x * x) * 0.3989422804014327  # 1/sqrt(2 pi)
    elif FUNCTION == "gelu_tanh":
        steepness = 1.5957691216057308  # 2 sqrt(2/pi), since (1 + tanh(z))/2 = sigmoid(2z)
        share = tl.sigmoid(steepness * x * (1 + 0.044715 * x * x))
        value, slope = x * share, share + x * share * (1 - share) * steepness * (1 + 3 * 0.044715 * x * x)
    else:
        tl.static_assert(FUNCTION == "relu" or FUNCTION == "relu2")
        value, slope = tl.where(x < 0, 0.0, x), tl.where(x > 0, 1.0, 0.0)  # unlike a maximum, this keeps NaN
        if FUNCTION == "relu2":
            value, slope = value * value, 2 * value
    return value, slope


@triton.jit
def activate(
    pre_MN: tl.tensor,
    out: tl.tensor,
    kept: tl.tensor,
    scale_M1: tl.tensor,
    row_M1: tl.tensor,
    exists_M1: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    """Stores s·act(P), and P if it is kept. A gated tile has the gate in its left half."""
    gate_MN = pre_MN.to(out.dtype.element_ty)  # rounded first, since backward will see it so
    if GATED:
        gate_MN, up_MN = halves(gate_MN)
    column_1N = first + tl.arange(0, gate_MN.shape[1])[None, :]
    inside_MN = exists_M1 & (column_1N < WIDTH)
    if kept is not None:
        kept_MN = kept + row_M1 * (2 * WIDTH if GATED else WIDTH) + column_1N
        tl.store(kept_MN, gate_MN, inside_MN)
        if GATED:
            tl.store(kept_MN + WIDTH, up_MN, inside_MN)
    value_MN, _ = _value_and_slope(gate_MN.to(tl.float32), FUNCTION)
    if GATED:
        value_MN *= up_MN.to(tl.float32)
    tl.store(out + row_M1 * WIDTH + column_1N, value_MN * scale_M1, inside_MN)


@triton.jit
def pull_back(
    grad_MN: tl.tensor,
    out: tl.tensor,
    kept: tl.tensor,
    grad_pre: tl.tensor,
    shares: tl.tensor,
    scale_M1: tl.tensor,
    row_M1: tl.tensor,
    exists_M1: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    """From dA′ and P, stores s·A, dP, and each strip's share of ds."""
    if grad_MN.shape[1] > STRIP:
        parts = halves(grad_MN)
        for part in tl.static_range(2):
            start = first + part * (grad_MN.shape[1] // 2)
            pull_back(
                parts[part], out, kept, grad_pre, shares, scale_M1, row_M1, exists_M1, start, WIDTH, FUNCTION, GATED
            )
    else:
        column_1N = first + tl.arange(0, grad_MN.shape[1])[None, :]
        inside_MN = exists_M1 & (column_1N < WIDTH)
        place_MN = row_M1 * (2 * WIDTH if GATED else WIDTH) + column_1N
        value_MN, slope_MN = _value_and_slope(tl.load(kept + place_MN, inside_MN, 0.0).to(tl.float32), FUNCTION)
        if GATED:
            up_MN = tl.load(kept + place_MN + WIDTH, inside_MN, 0.0).to(tl.float32)
            tl.store(grad_pre + place_MN + WIDTH, grad_MN * scale_M1 * value_MN, inside_MN)
            value_MN, slope_MN = value_MN * up_MN, slope_MN * up_MN
        tl.store(grad_pre + place_MN, grad_MN * scale_M1 * slope_MN, inside_MN)
        if out is not None:
            tl.store(out + row_M1 * WIDTH + column_1N, value_MN * scale_M1, inside_MN)
        share_M1 = tl.sum(tl.where(column_1N < WIDTH, grad_MN * value_MN, 0.0), 1, keep_dims=True)
        NUM_STRIPS: tl.constexpr = (WIDTH + STRIP - 1) // STRIP
        tl.store(shares + row_M1 * NUM_STRIPS + first // STRIP, share_M1, exists_M1 & (first < WIDTH))
