"""Inside a kernel: the arithmetic of the score terms and of dropout.

A term whose arrays `gpu.tables.of` lists needs only a step in `logits`, and if they are learned a
derivative in `times_derivative`. The plan packs its tables, and the reduction kernel keeps its
sums, by their names.
"""

import triton
import triton.language as tl

from jflash._backends.gpu import limits
from jflash._backends.gpu.tables import WORDS
from jflash._backends.triton.elementwise import evaluate
from jflash._backends.triton.plan import BiasShape, TritonPlan
from jflash._backends.triton.tables import has_table, load_table, position
from jflash._backends.triton.tile import KEY, Buffers, TileIndex, strided, tanh
from jflash._sizes import Side

LOG2_E = tl.constexpr(limits.LOG2_E)
_QUERY_WORD_0, _QUERY_WORD_1 = map(tl.constexpr, WORDS[Side.QUERY])
_KEY_WORD_0, _KEY_WORD_1 = map(tl.constexpr, WORDS[Side.KEY])


@triton.jit
def exp(x: tl.tensor, plan: TritonPlan) -> tl.tensor:
    """The exponential of a difference of logits, which is in `limits.log_unit`."""
    return tl.exp2(x * LOG2_E if plan.are_unbounded else x)


@triton.jit
def logits(
    scores: tl.tensor, scale: tl.tensor, buffers: Buffers, at: TileIndex, plan: TritonPlan
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Applies the terms to a tile of Q @ K.T.

    Returns:
      values, factor: The logits in `limits.log_unit` are values * factor, with factor > 0. The
        caller multiplies, so that it can do so in one instruction with a subtraction.
      derivative: That of a logit by its scaled score.
    """
    values, derivative = _before_score_mod(scores, scale, buffers, at, plan)
    if plan.score_mod is not None:
        found = evaluate(values, buffers, at, plan)
        values, _ = tl.broadcast(found[plan.score_mod.logit], scores)
        if plan.score_mod.by_score is not None:
            derivative *= found[plan.score_mod.by_score]
    return values, logit_factor(scale, plan), derivative


@triton.jit
def _before_score_mod(
    scores: tl.tensor, scale: tl.tensor, buffers: Buffers, at: TileIndex, plan: TritonPlan
) -> tuple[tl.tensor, tl.tensor]:
    """The values and the derivative of `logits`, with only the terms that come earlier."""
    values = scores
    derivative = 1.0
    if plan.soft_cap is not None:
        values = tanh(scores * (scale * (1 / plan.soft_cap)), plan)
        derivative = 1 - values * values
    if plan.are_unbounded:
        factor = scale if plan.soft_cap is None else plan.soft_cap
        # All kernels must round a logit alike, so the compiler may not choose what to fuse.
        if plan.matrix is not None:
            values = tl.fma(values, factor, bias_tile(buffers.matrix, plan.matrix, at, plan))
        elif has_table("bias", plan.table_names):
            values = tl.fma(values, factor, load_table("bias", buffers, at, plan))
        else:
            values *= factor
        if has_table("slopes", plan.table_names):
            slopes = load_table("slopes", buffers, at, plan)
            values = tl.fma(-slopes, _distance(buffers, at, plan), values)
    return values, derivative


@triton.jit
def capped_derivatives(
    scores: tl.tensor, scale: tl.tensor, plan: TritonPlan
) -> tuple[tl.tensor, tl.tensor]:
    """The soft cap's derivative by the scaled score, and that one's by the capped score."""
    slope, bend = 1.0, 0.0
    if plan.soft_cap is not None:
        values = tanh(scores * (scale * (1 / plan.soft_cap)), plan)
        slope, bend = 1 - values * values, values * (-2 / plan.soft_cap)
    return slope, bend


@triton.jit
def chained(x: tl.tensor, derivative: tl.tensor, plan: TritonPlan) -> tl.tensor:
    """x * the derivative that `logits` gave."""
    if plan.score_mod is None or plan.score_mod.by_score is None:
        product = x * derivative
    else:
        product = _unless_zero(x, derivative)
    return product


@triton.jit
def times_derivative(
    x: tl.tensor,
    name: tl.constexpr,
    scores: tl.tensor,
    scale: tl.tensor,
    buffers: Buffers,
    at: TileIndex,
    plan: TritonPlan,
) -> tl.tensor:
    """x * d logit / d table. The compiler shares what this repeats of `logits`."""
    if plan.score_mod is not None:
        values, _ = _before_score_mod(scores, scale, buffers, at, plan)
        found = evaluate(values, buffers, at, plan)
    if plan.score_mod is not None and has_table(name, plan.score_mod.learned):
        place: tl.constexpr = plan.score_mod.by_tables[position(name, plan.score_mod.learned)]
        if place is not None:
            x = _unless_zero(x, found[place])
    else:
        if plan.score_mod is not None and plan.score_mod.by_score is not None:
            x = _unless_zero(x, found[plan.score_mod.by_score])
        if name == "slopes":
            x *= -_distance(buffers, at, plan)
        else:
            tl.static_assert(name == "bias", "the table has no derivative")
    return x


@triton.jit
def _unless_zero(x: tl.tensor, derivative: tl.tensor) -> tl.tensor:
    """x * derivative. It is 0 where x is: a hidden score's derivative may be NaN."""
    return tl.where(x != 0, x * derivative, x)


@triton.jit
def logit_factor(scale: tl.tensor, plan: TritonPlan) -> tl.tensor:
    """`Problem.logit_factor` in `limits.log_unit`."""
    if plan.are_unbounded:
        factor = tl.full((), 1.0, tl.float32)
    elif plan.soft_cap is not None:
        factor = tl.full((), plan.soft_cap, tl.float32) * LOG2_E
    else:
        factor = scale * LOG2_E
    return factor


@triton.jit
def dropped(x: tl.tensor, buffers: Buffers, at: TileIndex, plan: TritonPlan) -> tl.tensor:
    """`x` where `Dropout.keeps` holds, and 0 elsewhere. Kernels apply the gain to their results."""
    if plan.threshold is not None:
        first = load_table(_QUERY_WORD_0, buffers, at, plan)
        first *= load_table(_KEY_WORD_0, buffers, at, plan)
        second = load_table(_QUERY_WORD_1, buffers, at, plan)
        second *= load_table(_KEY_WORD_1, buffers, at, plan)
        number = (first + second).to(tl.uint32, bitcast=True)
        x = tl.where(number >= tl.full((), plan.threshold, tl.uint32), x, tl.zeros_like(x))
    return x


@triton.jit
def _distance(buffers: Buffers, at: TileIndex, plan: TritonPlan) -> tl.tensor:
    """ALiBi's |i - j|."""
    return tl.abs(load_table("i", buffers, at, plan) - load_table("j", buffers, at, plan))


@triton.jit
def bias_tile(start: tl.tensor, bias: BiasShape, at: TileIndex, plan: TritonPlan) -> tl.tensor:
    # Which [T, S] matrix serves this batch row and head. The loop is `bias_row`.
    matrix = at.batch * 0
    rest = at.batch.to(tl.int32)
    stride = 1
    for axis in tl.static_range(len(bias.batch) - 1, -1, -1):
        if bias.batch[axis][1] > 1:
            matrix += rest % bias.batch[axis][0] * stride
            stride *= bias.batch[axis][0]
        rest //= bias.batch[axis][0]
    if bias.heads > 1:
        matrix = matrix * bias.heads + at.head

    height: tl.constexpr = plan.queries.rows
    width: tl.constexpr = plan.keys.rows
    i = (at.column if plan.side == KEY else at.row) * height
    j = (at.row if plan.side == KEY else at.column) * width
    offsets = strided(height, bias.S)[:, None] + tl.arange(0, width)[None, :]
    exists = tl.full((height, width), True, tl.int1)
    if bias.T % height != 0:
        exists &= tl.arange(0, height)[:, None] < bias.T - i
    if bias.S % width != 0:
        exists &= tl.arange(0, width)[None, :] < bias.S - j
    tile = tl.load(start + ((matrix * bias.T + i) * bias.S + j) + offsets, exists, 0.0)
    return (tl.trans(tile) if plan.side == KEY else tile).to(tl.float32)
