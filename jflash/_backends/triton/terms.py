"""Inside a kernel: the score terms and dropout."""

import triton
import triton.language as tl

from jflash._backends.gpu import limits
from jflash._backends.triton.plan import Matrix, Plan, Table
from jflash._backends.triton.tile import Place, Tables, along, share, strided, tanh

LOG2_E = tl.constexpr(limits.LOG2_E)


@triton.jit
def words_of(table: Table, side: tl.constexpr, tables: Tables, at: Place, plan: Plan) -> tl.tensor:
    """A tile's part of a table for heads, or else for queries (side 0) or keys (side 1)."""
    start = share(tables.words, table, at.batch, at.head)
    return tl.load(start) if table.is_scalar else along(start, at, side != plan.side, plan)


@triton.jit
def floats_of(table: Table, side: tl.constexpr, tables: Tables, at: Place, plan: Plan) -> tl.tensor:
    return words_of(table, side, tables, at, plan).to(tl.float32, bitcast=True)


@triton.jit
def exp(x: tl.tensor, plan: Plan) -> tl.tensor:
    """Of a difference of logits in `rules.log_unit`."""
    return tl.exp2(x * LOG2_E if plan.are_unbounded else x)


@triton.jit
def logits(
    scores: tl.tensor, scale: tl.tensor, tables: Tables, at: Place, plan: Plan
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Values, a positive factor that makes them logits in `rules.log_unit`, and the cap's slope."""
    values, slope = scores, 1.0
    if plan.soft_cap is not None:
        values = tanh(scores * (scale * (1 / plan.soft_cap)), plan)
        slope = 1 - values * values
    if plan.are_unbounded:
        factor = scale if plan.soft_cap is None else plan.soft_cap
        # All kernels must round a logit alike, so the compiler may not choose what to fuse.
        if plan.matrix is not None:
            values = tl.fma(values, factor, _matrix_tile(plan.matrix, tables, at, plan))
        elif plan.bias is not None:
            values = tl.fma(values, factor, floats_of(plan.bias, plan.bias_side, tables, at, plan))
        else:
            values *= factor
        if plan.slopes is not None:
            slopes = floats_of(plan.slopes, 0, tables, at, plan)
            values = tl.fma(-slopes, distance(tables, at, plan), values)
    return values, factor_of(scale, plan), slope


@triton.jit
def factor_of(scale: tl.tensor, plan: Plan) -> tl.tensor:
    """`Problem.logit_factor` in `rules.log_unit`."""
    if plan.are_unbounded:
        factor = tl.full((), 1.0, tl.float32)
    elif plan.soft_cap is not None:
        factor = tl.full((), plan.soft_cap, tl.float32) * LOG2_E
    else:
        factor = scale * LOG2_E
    return factor


@triton.jit
def distance(tables: Tables, at: Place, plan: Plan) -> tl.tensor:
    i = floats_of(plan.positions[0], 0, tables, at, plan)
    return tl.abs(i - floats_of(plan.positions[1], 1, tables, at, plan))


@triton.jit
def dropped(x: tl.tensor, tables: Tables, at: Place, plan: Plan) -> tl.tensor:
    """`Dropout.keeps`, without the gain."""
    if len(plan.dropout) > 0:
        number = tl.zeros(x.shape, tl.int32)
        for i in tl.static_range(2):
            of_query = words_of(plan.dropout[i], 0, tables, at, plan)
            number += of_query * words_of(plan.dropout[2 + i], 1, tables, at, plan)
        threshold = tl.full((), plan.threshold, tl.uint32)
        x = tl.where(number.to(tl.uint32, bitcast=True) >= threshold, x, tl.zeros_like(x))
    return x


@triton.jit
def _matrix_tile(matrix: Matrix, tables: Tables, at: Place, plan: Plan) -> tl.tensor:
    row, rest, later = at.batch * 0, at.batch.to(tl.int32), 1
    for axis in tl.static_range(len(matrix.batch) - 1, -1, -1):  # As in `bias_row`.
        if matrix.batch[axis][1] > 1:
            row += rest % matrix.batch[axis][0] * later
            later *= matrix.batch[axis][0]
        rest //= matrix.batch[axis][0]
    if matrix.heads > 1:
        row = row * matrix.heads + at.head

    height: tl.constexpr = plan.queries.rows
    width: tl.constexpr = plan.keys.rows
    i = (at.column if plan.side else at.row) * height
    j = (at.row if plan.side else at.column) * width
    offsets = strided(height, matrix.S)[:, None] + tl.arange(0, width)[None, :]
    exists = tl.full((height, width), True, tl.int1)
    if matrix.T % height != 0:
        exists &= tl.arange(0, height)[:, None] < matrix.T - i
    if matrix.S % width != 0:
        exists &= tl.arange(0, width)[None, :] < matrix.S - j
    tile = tl.load(tables.matrix + ((row * matrix.T + i) * matrix.S + j) + offsets, exists, 0.0)
    return (tl.trans(tile) if plan.side else tile).to(tl.float32)
