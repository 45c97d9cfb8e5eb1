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
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jflash._backends.base import (
    Device,
    sink_gradient,
    sink_weights,
    sum_heads,
)
from jflash._backends.gpu import diagonal_sums, limits, tables
from jflash._backends.gpu.recomputation import LARGEST_TILE, Recomputation
from jflash._backends.gpu.score_mod import DIAGONAL, HEAD, KEY, QUERY
from jflash._jax.numbers import ceil_div, round_up
from jflash._problem.problem import Gradients, Problem, Result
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

#: The heads that share a tile of the bias are split until a multiprocessor has this many tiles,
_ENOUGH_BIAS_TILES = 8
#: but into parts of no fewer heads than this, as each part's sum takes memory.
_FEWEST_STEPS = 16


class BackwardPass(Recomputation):
    """One backward pass on a GPU. A back end adds the kernels, and calls `run`."""

    @classmethod
    def run(cls, problem: Problem, result: Result, d_result: Result, device: Device) -> Gradients:
        kernels = cls(problem, result, d_result, device)
        of_sinks = sink_gradient(problem, result, kernels.true_delta)
        return of_sinks | kernels._of_keys() | kernels._reduced()

    @property
    def reduces_d_query(self) -> bool:
        """Whether the reduction kernel makes dQ, and the main kernel leaves it out."""
        return self.problem.reproducible or tables.need_row_sums(self.problem)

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
            totals -= sink_weights(problem, self.result, T) * self.true_delta[..., :T]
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
