"""Finds the scores that a bias leaves no weight, so that the schedule can skip their tiles.

Most models give their mask as a bias of -inf, of the dtype's minimum, or of a number like -1e4.
Under -inf a weight is 0. Under a finite bias it is 0 only beside a far larger logit, and a query
that sees nothing but the minimum attends to all of those keys. So a query needs an *anchor*: a key
that it sees, with a bias of at least `_FLOOR`. If scores and ALiBi can set two of its logits at
most `spread` apart, then its weight is exactly 0 under any bias below

    _FLOOR - spread - _UNDERFLOW

The floor is a constant, so that one read of the bias finds both the anchors and the low cells.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash import _masks
from jflash._jax.numbers import Numeric, accumulator_dtype, ceil_div, column
from jflash._problem.problem import Problem
from jflash._problem.terms import bias_row
from jflash._schedule import idle_tokens
from jflash._schedule.from_mask import SCORES_AT_ONCE
from jflash._schedule.needed import CELL, Needed, NeededCells, NeededKeys
from jflash._schedule.strips import FUSED_AT_ONCE, ScoreMatrix, ScoreStrip
from jflash._sizes import Side

#: Below learned biases, and far enough above -1e4 for scores in the thousands.
_FLOOR = -2048
#: exp is 0 from -746 down, even in float64. The rest is for kernels that scale their weights.
_UNDERFLOW = 1024
#: Covers all rounding: of a product's operands to 8 bits, of the norms, and of score + bias.
_ROUNDING = 1.05
#: The rows of a bias that one thread reads.
_BAND = 16

#: With fewer queries or keys, a call has too few tiles to skip any.
_SHORTEST = 512
#: On a CPU, merging a bias's heads takes 5% of the time of so many multiplications for each place.
_CPU_PRODUCTS = 2048
#: An H100's rates in a microsecond, and what the launches of a traced schedule take.
_FLOP = 4.7e8
_BYTES = 2.7e6
_LAUNCHES = 35
#: The share of the forward kernel's time that the search may take, by whether a bias has heads.
#: One with heads is learned as a rule, and has nothing to skip. One without is a mask.
_MOST_SPENT = {True: 1 / 32, False: 1 / 8}


def skipping(problem: Problem, is_cpu: bool) -> Problem:
    """A problem with the same results, whose mask skips what its bias leaves no weight."""
    if not (_can_skip(problem) and _pays(problem, is_cpu)):
        return problem
    needed: Needed
    if problem.terms.has_matrix_bias:
        needed = _needed_cells(problem, SCORES_AT_ONCE if is_cpu else FUSED_AT_ONCE)
    else:
        needed = _needed_keys(problem)
    return _with_factor(problem, needed)


def _can_skip(problem: Problem) -> bool:
    """Other masks than these skip tiles themselves, and shapes do not tell how many are left."""
    terms = problem.terms
    visibility = problem.visibility
    if terms.bias is None or terms.bias.shape[3] == 1 or terms.score_mod is not None:
        return False
    # A query's bits may depend on the tiles that come before its anchor, even without weight.
    if problem.batch_invariant or problem.is_quantised or visibility.boundaries is not None:
        return False
    parts = _masks.atoms(visibility.mask)
    are_simple = (x.is_range or _is_of_one_side(x) for x in parts)
    return all(are_simple) and not visibility.varies()[1]


def _is_of_one_side(part: _masks.Mask) -> bool:
    return isinstance(part, _masks.Booleans) and 1 in part.array.shape[2:]


def _pays(problem: Problem, is_cpu: bool) -> bool:
    """Whether shapes say that the search costs little. Idle keys need a read of the bias anyway."""
    B, T, S, N, K, H, Hv = problem.sizes
    terms = problem.terms
    left, right = problem.visibility.mask.reach()
    if min(T, S, left + right) < _SHORTEST:
        return False
    has_heads = terms.bias.shape[1] > 1
    if is_cpu:
        merges_heads = has_heads and terms.has_matrix_bias
        return not merges_heads or B * N * (H + Hv) >= _CPU_PRODUCTS * len(terms.bias)
    is_causal = min(left, right) < math.inf
    # Groups and wide heads gain up to a third from causal walks that are known beforehand.
    # Only documents promise to save more than that, and they need a matrix.
    if is_causal and (N > K or max(H, Hv) > 256) and (has_heads or not terms.has_matrix_bias):
        return False
    keys = min(left + right, max(S - T / 2, S / 2) if is_causal else S)
    kernel = 2 * B * N * T * keys * (H + Hv) / _FLOP
    moved = 0
    if terms.soft_cap is None:  # The norms.
        moved += B * (T * N + S * K) * H * problem.query.dtype.itemsize
    if has_heads:  # The most and the least of the heads are written and read.
        moved += 4 * terms.bias.size // N * terms.bias.dtype.itemsize
    return _LAUNCHES + moved / _BYTES <= _MOST_SPENT[has_heads] * kernel


def _with_factor(problem: Problem, factor: _masks.Mask) -> Problem:
    mask = _masks.Intersection.of(problem.visibility.mask, factor)
    visibility = dataclasses.replace(problem.visibility, mask=mask)
    return dataclasses.replace(problem, visibility=visibility)


def _idle(problem: Problem, side: Side) -> Numeric:
    """Booleans, [B or 1, tokens]."""
    found = idle_tokens.find_flags(problem, side)
    return np.zeros((1, problem.sizes.lengths[side]), bool) if found is None else found


def _needed_keys(problem: Problem) -> NeededKeys:
    bias = problem.terms.bias.astype(accumulator_dtype(problem.query.dtype))
    idle_queries, idle_keys = (_idle(problem, side) for side in Side)
    anchors = _masks.Booleans((bias >= _FLOOR).all(1, keepdims=True))
    unanchored = _idle(_with_factor(problem, anchors), Side.QUERY) & ~idle_queries
    highest = bias.max(1)
    shown = highest != -jnp.inf
    is_low = highest < _ceiling(problem, idle_queries, idle_keys)
    return NeededKeys(idle_keys, shown, shown & ~is_low, unanchored[:, None])


class _Summary(NamedTuple):
    """Of the visible part of a matrix of bias, in all heads.

    Attributes:
      of_cells: The highest bias in each cell, [B or 1, rows of cells, columns of cells].
      anchored: Which queries have an anchor, [B or 1, rows of cells, `CELL`].
      shown: The keys with a bias other than -inf, [B or 1, strips, S].
    """

    of_cells: jax.Array
    anchored: jax.Array
    shown: jax.Array


def _needed_cells(problem: Problem, at_once: int) -> NeededCells:
    T = problem.sizes.T
    summary = _summary(problem, at_once)
    idle_queries = _idle(problem, Side.QUERY)
    idle_keys = ~summary.shown.any(1)
    needs_no_anchor = jnp.pad(idle_queries, ((0, 0), (0, -T % CELL)), constant_values=True)
    are_anchored = summary.anchored | needs_no_anchor.reshape(len(idle_queries), -1, CELL)
    ceiling = _ceiling(problem, idle_queries, idle_keys)
    if len(summary.of_cells) == 1:  # Batch rows that share their cells keep sharing a schedule.
        ceiling = ceiling.min(0, keepdims=True)
    highest = summary.of_cells.astype(ceiling.dtype)
    is_low = (highest < ceiling) & are_anchored.all(2, keepdims=True)
    return NeededCells(idle_keys, ((highest != -jnp.inf) & ~is_low)[:, None])


def _summary(problem: Problem, at_once: int) -> _Summary:
    """Reads about so many of the bias's numbers at a time."""
    T, S = problem.sizes.lengths
    scores = ScoreMatrix.of(problem)

    def of_strip(start: Numeric, height: int) -> _Summary:
        return _summary_of_strip(problem, ScoreStrip(scores, Side.KEY, start, height))

    rows = len(jax.eval_shape(lambda: of_strip(0, 1)).shown)
    row_size = max(rows * S, problem.terms.bias.size // T)
    height = max(at_once // row_size // CELL, 1) * CELL
    if height >= T:
        return of_strip(0, T)
    starts = jnp.arange(T // height, dtype=jnp.int32) * height
    stacked = lax.map(lambda start: of_strip(start, height), starts)
    parts = [jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(rows, -1, x.shape[3]), stacked)]
    if rest := T % height:
        parts.append(of_strip(T - rest, rest))
    return jax.tree.map(lambda *x: jnp.concatenate(x, 1), *parts)


def _summary_of_strip(problem: Problem, strip: ScoreStrip) -> _Summary:
    S = problem.sizes.S
    bias = strip.cut(problem.terms.bias)
    if bias.dtype.itemsize != 2:
        bias = bias.astype(accumulator_dtype(problem.query.dtype))
    heads = jnp.unstack(bias, axis=1)  # A CPU takes far longer to reduce along them.
    most, least = (functools.reduce(each, heads) for each in (jnp.maximum, jnp.minimum))
    if len(heads) > 1:  # XLA would read all heads for each of the slices below.
        most, least = lax.optimization_barrier((most, least))

    highest = functools.reduce(jnp.maximum, _in_bands(problem, strip, most))
    are_anchors = (x >= _FLOOR for x in _in_bands(problem, strip, least))
    bits = (x.astype(jnp.uint16) << row for row, x in enumerate(are_anchors))
    highest, anchors = lax.optimization_barrier((highest, functools.reduce(jnp.bitwise_or, bits)))

    rows = len(highest)
    places = jnp.arange(_BAND, dtype=jnp.uint16)[None, None]
    anchored = (lax.reduce_or(anchors, (2,))[..., None] >> places) & 1 != 0
    filled = jnp.pad(highest, ((0, 0), (0, 0), (0, -S % CELL)), constant_values=-jnp.inf)
    return _Summary(
        of_cells=filled.reshape(rows, -1, CELL // _BAND, ceil_div(S, CELL), CELL).max((2, 4)),
        anchored=anchored.reshape(rows, -1, CELL),
        shown=highest.max(1, keepdims=True) != -jnp.inf,
    )


def _in_bands(problem: Problem, strip: ScoreStrip, bias: jax.Array) -> list[jax.Array]:
    """The first rows of all bands of a strip's bias, their second rows and so on.

    What the mask hides is -inf. XLA on a GPU reads these slices together at the speed of a copy,
    where it would transpose the bias to reduce along its rows.
    """
    B, _, S, *_ = problem.sizes
    visibility = problem.visibility
    if len(bias) not in (1, B):
        bias = bias[bias_row(problem.terms.bias_batch, jnp.arange(B, dtype=jnp.int32))]
    parts = _masks.factors(visibility.mask)
    if parts or any(length is not None for length in visibility.lengths):
        ranges = _masks.Intersection(tuple(x for x in parts if x.is_range))
        seen = [strip.in_range(ranges), *(x.sees(strip) for x in parts if not x.is_range)]
        bias = jnp.where(functools.reduce(jnp.logical_and, seen)[:, 0], bias, -jnp.inf)
    bias = jnp.pad(bias, ((0, 0), (0, -strip.width % CELL), (0, 0)), constant_values=-jnp.inf)
    bands = bias.reshape(len(bias), -1, _BAND, S)
    return [bands[:, :, row] for row in range(_BAND)]


def _ceiling(problem: Problem, idle_queries: Numeric, idle_keys: Numeric) -> jax.Array:
    """Below this bias, a query with an anchor has no weight. It is [B or 1, 1, 1].

    If a query or a key that takes part is not finite, no bias is below it.
    """
    T, S = problem.sizes.lengths
    terms = problem.terms
    wide = accumulator_dtype(problem.query.dtype)
    if terms.soft_cap is None:
        norms = _largest_norm(problem.query, idle_queries) * _largest_norm(problem.key, idle_keys)
        largest = norms * column(problem.scale, wide)
    else:
        largest = jnp.full((1, 1), float(terms.soft_cap), wide)
    if terms.slopes is not None:
        distance = jnp.abs(column(problem.visibility.query_offset, wide)) + (T + S)
        largest += jnp.abs(terms.slopes.astype(wide)).max(1, keepdims=True) * distance
    return (_FLOOR - _UNDERFLOW - 2 * _ROUNDING * largest)[..., None]


def _largest_norm(x: jax.Array, is_idle: Numeric) -> jax.Array:
    """Of the tokens in each batch row of [B, tokens, heads, size], as [B, 1].

    It takes a token's heads together. The bound is looser, but XLA reads long rows faster.
    """
    *_, heads, size = x.shape
    wide = accumulator_dtype(x.dtype)
    squares = jnp.where(is_idle, 0, jnp.square(x.astype(wide)).sum((2, 3)))
    underflowed = heads * size * np.finfo(wide).tiny
    return jnp.sqrt(squares.max(1, keepdims=True) + underflowed)
