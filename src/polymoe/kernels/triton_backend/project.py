"""Rows times their own expert's matrix: one kernel, with the gather in its loads and three epilogues.

An epilogue is what happens to a tile while it is still in registers, such as the activation or its derivative.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from polymoe.kernels.activations import NAMED, WITH_GATE, Activation
from polymoe.kernels.memory import is_transposed
from polymoe.kernels.packed import Operand, PackedWeight, Transposed, few_at_a_time
from polymoe.kernels.triton_backend import Rows
from polymoe.kernels.triton_backend.blocks import add_inner_products, halves, place_in_bands, row_starts, wrapped
from polymoe.kernels.triton_backend.row_tables import RowTables
from polymoe.kernels.triton_backend.tiles import Tile, fitted, launch, side_for
from polymoe.kernels.triton_backend.widen import widen

_RANK_STEP = 32
# The derivative is taken in strips of this many columns. Wider ones spill registers.
STRIP = tl.constexpr(32)

_BEHIND_THE_GATE = {gated: plain for plain, gated in WITH_GATE.items()}
# For each activation that the kernels know, their FUNCTION and GATED.
FUSED: dict[Activation, dict[str, Any]] = {
    activation: {"FUNCTION": _BEHIND_THE_GATE.get(name, name), "GATED": name in _BEHIND_THE_GATE}
    for name, activation in NAMED.items()
}


class Product(NamedTuple):
    """`rows @ weight[expert].T + low @ expand[expert].T + bias[expert]`. Rows of skipped choices stay unwritten."""

    tables: RowTables
    rows: Rows
    weight: Operand  # [E, out, in]
    low_RL: Tensor | None = None
    expand: Tensor | None = None  # [E, out, rank]
    bias: Tensor | None = None

    def plain(self, out: Tensor | None = None, factor: float = 1.0, weighted_bias: bool = False) -> Tensor:
        """The result is multiplied by `factor`. A weighted bias is multiplied by the row's routing weight."""
        out = self._new_rows(self.weight.shape[1]) if out is None else out
        scale_R = self.tables.scale_R if weighted_bias else None
        self._launch("plain", self._fitted(self.tables.tile_set.project), out, scale_R, factor=factor)
        return out

    def activated(self, activation: Activation, pre_RP: Tensor | None) -> Tensor:
        """Taken as P, returns s·act(P). P is stored only if there is a place for it."""
        fused = FUSED[activation]
        out = self._new_rows(self.weight.shape[1] // (2 if fused["GATED"] else 1))
        self._launch("activate", self._fitted(self.tables.tile_set.project), out, self.tables.scale_R, pre_RP, **fused)
        return out

    def pulled_back(
        self, activation: Activation, pre_RP: Tensor, with_value: bool
    ) -> tuple[Tensor | None, Tensor, Tensor]:
        """Taken as dA′, returns s·A if it is asked for, dP, and ds in fp32."""
        tiles, width = self._fitted(self.tables.tile_set.pull_back), self.weight.shape[1]
        out, grad_pre_RP = self._new_rows(width) if with_value else None, self._new_rows(pre_RP.shape[1])
        shares = self._new_rows(triton.cdiv(width, STRIP.value), torch.float32)
        tensors = out, self.tables.scale_R, pre_RP.contiguous(), grad_pre_RP, shares
        self._launch("pull back", tiles, *tensors, **FUSED[activation])
        return out, grad_pre_RP, shares.sum(dim=1)

    def _new_rows(self, width: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.rows.values.new_empty(self.rows.num_rows, width, dtype=dtype)

    def _fitted(self, tiles: tuple[Tile, ...]) -> tuple[Tile, ...]:
        return fitted(tiles, None, *self.weight.shape[1:])

    def _widened(self, weight: PackedWeight | Transposed, span: slice) -> "Product":
        """Returns the product of these experts alone. The other experts' tiles get no rows."""
        expert_T, start_T, end_T = self.tables.table.unbind(dim=1)
        end_T = torch.where((expert_T >= span.start) & (expert_T < span.stop), end_T, start_T)
        tables = self.tables._replace(table=torch.stack([expert_T - span.start, start_T, end_T], dim=1))
        expand, bias = (None if tensor is None else tensor[span] for tensor in (self.expand, self.bias))
        return Product(tables, self.rows, widen(weight[span], self.rows.values.dtype), self.low_RL, expand, bias)

    def _launch(
        self,
        epilogue: str,
        tiles: tuple[Tile, ...],
        out: Tensor | None,
        scale_R: Tensor | None,
        pre_RP: Tensor | None = None,
        grad_pre_RP: Tensor | None = None,
        shares: Tensor | None = None,
        factor: float = 1.0,
        **constants: Any,
    ) -> None:
        if not isinstance(self.weight, Tensor):
            tensors = out, scale_R, pre_RP, grad_pre_RP, shares
            for span in few_at_a_time(self.weight):
                self._widened(self.weight, span)._launch(epilogue, tiles, *tensors, factor, **constants)
            return
        (_, size_out, size_in), table = self.weight.shape, self.tables.table
        weight, expand, bias = (
            tensor if tensor is None or is_transposed(tensor) else tensor.contiguous()
            for tensor in (self.weight, self.expand, self.bias)
        )
        rank = 0 if expand is None else expand.shape[2]
        launch(
            _project_kernel,
            lambda tile: (len(table) * triton.cdiv(size_out, tile["BLOCK_N"]),),
            tiles,
            *(*self.rows, weight, self.low_RL, expand, bias, table, len(table)),
            *(out, scale_R, pre_RP, grad_pre_RP, shares, factor),
            OUT=size_out,
            IN=size_in,
            RANK=rank,
            BLOCK_RANK=side_for(rank, _RANK_STEP),
            TRANSPOSED=is_transposed(self.weight),
            EXPAND_TRANSPOSED=expand is not None and is_transposed(expand),
            EPILOGUE=epilogue,
            **{"FUNCTION": None, "GATED": False} | constants,
        )


@triton.jit
def _add_product(
    total_MN: tl.tensor,
    rows_M: tl.tensor,
    weight: tl.tensor,
    expert: tl.tensor,
    column_N: tl.tensor,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    weight_N = weight + expert * (OUT * IN) + column_N * (1 if TRANSPOSED else IN)
    return add_inner_products(total_MN, rows_M, weight_N, IN, OUT if TRANSPOSED else 1, BLOCK_K)


@triton.jit(do_not_specialize=["num_tiles"])
def _project_kernel(
    values: tl.tensor,
    index: tl.tensor,
    weight: tl.tensor,
    low: tl.tensor,
    expand: tl.tensor,
    bias: tl.tensor,
    table: tl.tensor,
    num_tiles: int,
    out: tl.tensor,
    scales: tl.tensor,
    kept: tl.tensor,
    grad_pre: tl.tensor,
    shares: tl.tensor,
    factor: float,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    EXPAND_TRANSPOSED: tl.constexpr,
    EPILOGUE: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    tile, across = place_in_bands(tl.program_id(0), num_tiles, (OUT + BLOCK_N - 1) // BLOCK_N)
    expert, start, end = tl.load(table + 3 * tile), tl.load(table + 3 * tile + 1), tl.load(table + 3 * tile + 2)
    if start == end:
        return
    expert, row_M = expert.to(tl.int64), start + tl.arange(0, BLOCK_M)
    exists_M = row_M < end

    # A gate's columns and those that it multiplies go side by side through one product.
    PARTS: tl.constexpr = 2 if GATED and EPILOGUE == "activate" else 1
    WIDTH: tl.constexpr = OUT // PARTS
    PART: tl.constexpr = BLOCK_N // PARTS
    first, place_N = across * PART, tl.arange(0, BLOCK_N)
    column_N = wrapped(first + place_N, WIDTH, PART)
    if PARTS == 2:  # with a remainder of a remainder, the compiler would no longer see that columns are adjacent
        up_N = WIDTH + (first + place_N + (WIDTH - PART % WIDTH)) % WIDTH
        column_N = tl.where(place_N < PART, column_N, up_N)

    total_MN = tl.full((BLOCK_M, BLOCK_N), 0, tl.float32)
    if bias is not None:  # the sum starts from it, since an epilogue has no registers to spare
        total_MN += tl.load(bias + expert * OUT + column_N).to(tl.float32)[None, :]
        if EPILOGUE == "plain" and scales is not None:
            total_MN *= tl.load(scales + row_M, exists_M, 0.0)[:, None]
    rows_M = row_starts(values, index, row_M, exists_M, IN)
    total_MN = _add_product(total_MN, rows_M, weight, expert, column_N, OUT, IN, TRANSPOSED, BLOCK_K)
    if RANK > 0:
        low_M = row_starts(low, None, row_M, exists_M, RANK)
        total_MN = _add_product(total_MN, low_M, expand, expert, column_N, OUT, RANK, EXPAND_TRANSPOSED, BLOCK_RANK)

    row_M1, exists_M1 = row_M.to(tl.int64)[:, None], exists_M[:, None]
    if EPILOGUE == "plain":
        column_1N = first + place_N[None, :]
        tl.store(out + row_M1 * OUT + column_1N, total_MN * factor, exists_M1 & (column_1N < OUT))
    else:
        scale_M1 = tl.load(scales + row_M, exists_M, 0.0)[:, None]
        if EPILOGUE == "activate":
            activate(total_MN, out, kept, scale_M1, row_M1, exists_M1, first, WIDTH, FUNCTION, GATED)
        else:
            pull_back(total_MN, out, kept, grad_pre, shares, scale_M1, row_M1, exists_M1, first, OUT, FUNCTION, GATED)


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
