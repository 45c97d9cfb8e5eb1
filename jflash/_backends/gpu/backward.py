"""The backward pass around its kernels: delta, which kernel makes what, and the terms' sums.

With the weights P and dP = dO @ V.T, the gradient of the logits is

    dS = P * (dP - delta),    delta = rowsum(O * dO) - dlse.

The main kernel is parallel over key tiles. It makes dK and dV, and may add dQ into an accumulator,
atomically. It has no registers for more sums. So a reduction kernel recomputes dS and adds it up in
its own registers, which also fixes the order of the sums. Its work tiles are one of:

- Rows of tiles, whose rows may be queries or keys. They give dQ, and the gradients of tables.
- Tiles of a bias, which walk the batch rows and heads that share them. They give dBias.
- Diagonals of tiles. They give the gradient of a table by i - j: see `diagonal_sums`.
"""

import abc
import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jflash._backends.base import (
    Device,
    delta_of,
    gradient_shapes,
    safe_normaliser,
    sink_gradient,
    sink_weights,
    sum_heads,
)
from jflash._backends.gpu import diagonal_sums, limits, tables
from jflash._backends.gpu.score_mod import DIAGONAL, HEAD, KEY, QUERY
from jflash._jax.numbers import ceil_div, round_up
from jflash._problem.normaliser import Normaliser
from jflash._problem.problem import Gradients, Problem, Result
from jflash._schedule import idle_tokens
from jflash._schedule.walks import Schedule, TileShape, by_key, by_query, by_tile
from jflash._sizes import Side

#: The name of the derivative by the scaled score. Among a reduction's sums it stands for dQ, or
#: along keys for dK.
SCORE = "score"
#: The name of dV among a reduction's sums.
VALUE = "value sum"
#: The name of rowsum(dS). A table's own name stands for rowsum(dS * d logit / d table).
TOTAL = "total"
#: Before a table's name, it names rowsum(P * d logit / d table).
WEIGHTED = "weighted "

#: Every tile divides this, and arrays with a value for each query are filled up to it.
LARGEST_TILE = 128
#: A GQA group of query heads is split until each multiprocessor has this many work tiles.
_ENOUGH_KEY_TILES = 3
#: The heads that share a tile of the bias are split until each has this many,
_ENOUGH_BIAS_TILES = 8
#: but into parts of no fewer heads than this, as each part's sum takes memory.
_FEWEST_STEPS = 16
#: Up to here, lse's roundings change a weight by less than a quarter of float16's epsilon.
_LARGE_LOGIT = 512


@dataclasses.dataclass(frozen=True)
class BackwardPass(abc.ABC):
    """One backward pass on a GPU. A back end adds the kernels, and calls `run`.

    Under dropout, the kernels leave the gain 1 / (1 - rate) out of dP and of delta, which saves a
    multiplication for each score. They multiply every result by it instead.

    Attributes:
      problem: The call.
      result: What its forward pass stored.
      d_result: dO and dlse.
      device: The card.
    """

    problem: Problem
    result: Result
    d_result: Result
    device: Device

    @classmethod
    def run(cls, problem: Problem, result: Result, d_result: Result, device: Device) -> Gradients:
        kernels = cls(problem, result, d_result, device)
        of_sinks = sink_gradient(problem, result, kernels._true_delta)
        return of_sinks | kernels._of_keys() | kernels._reduced()

    def row_sums(self) -> jax.Array | None:
        """rowsum(O * dO), if the back end makes it in a kernel of its own."""
        return None

    @functools.cached_property
    def _true_delta(self) -> jax.Array:
        length = round_up(self.problem.sizes.T, LARGEST_TILE)
        return delta_of(self.result, self.d_result, length, self.row_sums())

    @property
    def delta(self) -> jax.Array:
        """[B, N, T filled up to `LARGEST_TILE`], divided by dropout's gain."""
        return self._true_delta / self.problem.terms.gain

    @functools.cached_property
    def normaliser(self) -> Normaliser:
        """Of the same shape, with `log_sum` in `limits.log_unit`."""
        peak, log_sum = safe_normaliser(self.result, round_up(self.problem.sizes.T, LARGEST_TILE))
        return Normaliser(peak, log_sum * np.float32(limits.log_unit(self.problem.terms)))

    @functools.cached_property
    def idle(self) -> tuple[idle_tokens.Idle, idle_tokens.Idle]:
        """The tokens of each `Side` that the kernels read as zeros."""
        return idle_tokens.find(self.problem, Side.QUERY), idle_tokens.find(self.problem, Side.KEY)

    @functools.cached_property
    def key_schedule(self) -> Schedule:
        """That of `along_keys`."""
        return self._of_each_head.in_groups(self.key_heads)

    @functools.cached_property
    def _of_each_head(self) -> Schedule:
        return by_key(self.problem, self.key_tile())

    @functools.cached_property
    def key_heads(self) -> int:
        """How many heads of dK and dV `along_keys` makes."""
        schedule, sizes = self._of_each_head, self.problem.sizes
        have_own_masks = self.problem.visibility.varies_in_groups(sizes.K)
        return sizes.N if have_own_masks else sizes.K * self.parts_of_a_group(schedule)

    @property
    def dtype(self) -> np.dtype:
        """Of dQ, dK and dV."""
        return gradient_shapes(self.problem)["query"].dtype

    @property
    def reduces_d_query(self) -> bool:
        """Whether the reduction kernel makes dQ, and the main kernel leaves it out."""
        return self.problem.reproducible or tables.need_row_sums(self.problem)

    @property
    def may_have_peaks(self) -> bool:
        """Whether `with_few_peaks` can leave any. Not if a soft cap keeps all logits small."""
        terms = self.problem.terms
        is_capped = not terms.are_unbounded and (terms.soft_cap or math.inf) <= _LARGE_LOGIT
        return not is_capped or self.problem.query.dtype.itemsize > 2

    @functools.cached_property
    def with_few_peaks(self) -> Normaliser:
        """The normaliser, as (0, lse) in the rows where lse alone is exact enough.

        A weight is exp((value - peak) * factor - log_sum). Where all its peaks are 0, a kernel
        skips that first subtraction, which is too costly beside 16-bit products.
        """
        if self.problem.query.dtype.itemsize > 2:
            return self.normaliser
        peak, log_sum = self.normaliser
        unit = limits.log_unit(self.problem.terms)
        logit = peak * (self.problem.logit_factor * np.float32(unit))
        is_large = (jnp.abs(logit) > _LARGE_LOGIT * unit) & self.may_have_peaks
        return Normaliser(jnp.where(is_large, peak, 0), log_sum + jnp.where(is_large, 0, logit))

    def parts_of_a_group(self, schedule: Schedule) -> int:
        """Among how many work tiles the query heads of a GQA group are shared.

        One is best, as it sums dK and dV in registers. But there must be enough work tiles to keep
        the GPU busy.
        """
        B, _, S, N, K, *_ = self.problem.sizes
        group = N // K
        work_tiles = B * K * ceil_div(S, schedule.tile.keys)
        enough = _ENOUGH_KEY_TILES * self.device.cores
        divisors = (parts for parts in range(1, group) if group % parts == 0)
        return next((parts for parts in divisors if work_tiles * parts >= enough), group)

    @abc.abstractmethod
    def key_tile(self) -> TileShape:
        """The tiles of `along_keys`."""

    @abc.abstractmethod
    def along_keys(self) -> tuple[jax.Array | None, jax.Array, jax.Array]:
        """Runs the main kernel.

        Returns:
          dQ, or None if `reduces_d_query`. Then dK and dV, for `key_heads` heads. More than K are
          parts of their GQA groups' sums. Those are float32: they may cancel, or overflow float16
          where the sum does not.
        """

    @abc.abstractmethod
    def reduction_tile(self, side: Side, by_tile: bool) -> TileShape:
        """The tiles of `reduction`."""

    @abc.abstractmethod
    def reduction(
        self,
        side: Side,
        by_tile: bool,
        schedule: Schedule,
        batch_and_heads: tuple[int, int],
        outputs: dict[str, jax.ShapeDtypeStruct],
        delta: jax.Array,
        /,
    ) -> dict[str, jax.Array]:
        """Runs the reduction kernel.

        Args:
          side: Whether its rows are queries or keys.
          by_tile: Whether it sums whole tiles. If not, its work tiles are rows of tiles.
          schedule: Its walks.
          batch_and_heads: How many batch rows and heads have work tiles of their own.
          outputs: The sums to make, by name. `SCORE` is dQ, [B, T, N, H]. With `by_tile`, "bias" is
            [*batch_and_heads, rows, columns]. All others are [B, N, rows]: see `TOTAL`.
          delta: In the form of `self.delta`.

        Returns:
          Those sums. Rows past the last token may be left out.
        """

    @abc.abstractmethod
    def along_diagonals(
        self, delta: jax.Array, schedule: Schedule, batch_and_heads: tuple[int, int], table: str
    ) -> jax.Array:
        """Runs the reduction kernel on `Bands.walks`, for one table.

        Returns:
          `toeplitz.diagonal_sums` of each walk's sum of tiles, [*batch_and_heads, walks, _].
        """

    def _of_keys(self) -> Gradients:
        """dK and dV, and dQ if the main kernel makes it."""
        K = self.problem.sizes.K
        d_query, *in_parts = self.along_keys()
        d_key, d_value = (sum_heads(x, K).astype(self.dtype) for x in in_parts)
        found = {"key": d_key, "value": d_value}
        if d_query is not None:
            found["query"] = d_query
        return found

    def _reduced(self) -> Gradients:
        """All that the reduction kernel makes."""
        problem = self.problem
        found: Gradients = {}
        of_tables: dict[str, jax.Array] = {}
        delta = self.delta
        if tables.need_row_sums(problem):
            found["query"], of_tables, delta = self._of_queries_and_tables()
        elif self.reduces_d_query:
            found["query"] = self._along_rows(Side.QUERY, [], self.delta)[SCORE]
        if "bias" in problem.wanted and problem.terms.has_matrix_bias:
            found["bias"] = self._of_bias()
        return found | tables.pull_back(problem, of_tables, self._of_diagonals(delta))

    def _of_queries_and_tables(self) -> tuple[jax.Array, dict[str, jax.Array], jax.Array]:
        """dQ, the gradient of each wanted table for heads, queries or keys, and the true delta.

        delta comes from a rounded O, so each row's is short of the true one by a small error e. The
        kernels' dS is then too large by P * e. dQ can bear that, but a table's gradient adds up
        thousands of rows. So the pass along queries also measures e, and with D = d logit / d table

            gradient = rowsum(dS * D) - e * rowsum(P * D).

        A table for keys or along diagonals sums over queries, each with its own e. Its pass comes
        later, and is given delta + e.
        """
        problem = self.problem
        wanted = tables.wanted(problem)
        of_queries = [x.name for x in wanted if x.kind in (HEAD, QUERY)]
        of_keys = [x.name for x in wanted if x.kind == KEY]
        weighted = [WEIGHTED + name for name in of_queries]
        sums = self._along_rows(Side.QUERY, [*of_queries, TOTAL, *weighted], self.delta)
        # Over the gain, as `self.delta` is, and because the kernel put it into rowsum(P * D) too.
        error = self._error_in_delta(sums[TOTAL]) / problem.terms.gain
        found = {name: sums[name] - error * sums[WEIGHTED + name] for name in of_queries}
        exact = self.delta.at[..., : problem.sizes.T].add(error)
        if of_keys:
            found |= self._along_rows(Side.KEY, of_keys, exact)
        return sums[SCORE], found, exact

    def _of_diagonals(self, delta: jax.Array) -> Gradients:
        """What the wanted tables along diagonals add to the gradients of a `score_mod`'s arrays."""
        if all(x.kind != DIAGONAL for x in tables.wanted(self.problem)):
            return {}
        tile = self.reduction_tile(Side.QUERY, by_tile=True)
        reduce = functools.partial(self.along_diagonals, delta)
        return diagonal_sums.gradients(self.problem, tile, self.device.cores, reduce)

    def _error_in_delta(self, totals: jax.Array) -> jax.Array:
        """e = the true delta - the computed one, from `totals` = rowsum(dS).

        Adding a number to all logits of a row, its sink too, adds it to lse and leaves O alone. So
        their true gradients add up to dlse. The weights add up to 1, and so

            e = rowsum(dS) + dSink - dlse,    dSink = -(the sink's weight) * delta.
        """
        problem = self.problem
        T = problem.sizes.T
        if not problem.has_all_keys:  # Nothing is known of the sum over a part of a row.
            return jnp.zeros_like(totals)
        if problem.terms.sinks is not None:
            totals -= sink_weights(problem, self.result, T) * self._true_delta[..., :T]
        return jnp.where(self.result.lse == -jnp.inf, 0, totals - self.d_result.lse)

    def _along_rows(self, side: Side, names: list[str], delta: jax.Array) -> dict[str, jax.Array]:
        """These sums for each token of one side. For queries, dQ comes too, as `SCORE`."""
        problem = self.problem
        B, _, _, N, *_ = problem.sizes
        length = problem.sizes.lengths[side]
        tile = self.reduction_tile(side, by_tile=False)
        per_row = jax.ShapeDtypeStruct((B, N, round_up(length, LARGEST_TILE)), jnp.float32)
        outputs = dict.fromkeys(names, per_row)
        if side is Side.QUERY:
            outputs[SCORE] = jax.ShapeDtypeStruct(problem.query.shape, self.dtype)
        schedule = by_query(problem, tile) if side is Side.QUERY else by_key(problem, tile)
        sums = self.reduction(side, False, schedule, (B, N), outputs, delta)
        return sums | {name: sums[name][..., :length] for name in names}

    def _of_bias(self) -> jax.Array:
        """The gradient of a matrix of bias: dS, summed over the batch rows and heads that share it.

        A small bias has too few tiles to fill the GPU. Those that share it are then split into
        parts, which the kernel takes as more batch rows of the bias, and XLA adds up.
        """
        problem = self.problem
        bias = problem.terms.bias
        rows, heads, T, S = bias.shape
        tile = self.reduction_tile(Side.QUERY, by_tile=True)
        filled = round_up(T, tile.queries), round_up(S, tile.keys)
        work_tiles = rows * heads * ceil_div(T, tile.queries) * ceil_div(S, tile.keys)

        sharers = _sharers(problem)
        count = sharers.shape[2]
        wished = ceil_div(_ENOUGH_BIAS_TILES * self.device.cores, work_tiles)
        steps = ceil_div(count, max(min(wished, count // _FEWEST_STEPS), 1))
        parts = ceil_div(count, steps)
        sharers = np.pad(sharers, ((0, 0), (0, 0), (0, parts * steps - count)), constant_values=-1)
        sharers = np.concatenate(np.split(sharers, parts, axis=2))

        dtype = jnp.float32 if parts > 1 else limits.bias_dtype(bias.dtype)
        outputs = {"bias": jax.ShapeDtypeStruct((parts * rows, heads, *filled), dtype)}
        schedule = by_tile(problem, tile, sharers)
        owners = parts * rows, heads
        sums = self.reduction(Side.QUERY, True, schedule, owners, outputs, self.delta)["bias"]
        return sums.reshape(parts, rows, heads, *filled)[..., :T, :S].sum(0).astype(bias.dtype)


def _sharers(problem: Problem) -> np.ndarray:
    """For each row and head of the bias, b * N + n of all that share it."""
    rows, heads, *_ = problem.terms.bias.shape
    sizes, own = zip(*problem.terms.bias_batch, (problem.sizes.N, heads), strict=True)
    shared_last = np.argsort([size == 1 for size in own], kind="stable")
    numbers = np.arange(math.prod(sizes), dtype=np.int32).reshape(sizes)
    return numbers.transpose(shared_last).reshape(rows, heads, -1)
