"""The tangent of the backward pass, around its kernel.

A prime marks a tangent. With X' for that of the logits, and dS = P * (dP - delta):

    P'  = P * (X' - lse')
    dS' = dS * (X' - lse') + P * (dP' - delta')
    dQ' = dS' @ K + dS @ K'      dK' = dS'.T @ Q + dS.T @ Q'      dV' = P'.T @ dO + P.T @ dO'

One launch goes along the queries and makes dQ', and a second along the keys. So all sums have a
fixed order.

delta' comes from the output's rounded tangent, and so is short of the true one by a small e. That
adds e * (P @ K) to dQ', which is large where the keys have a large mean. But rowsum(dS') is known
beforehand, so the first launch measures e and takes that product out. The second gets delta' + e.
The first does the same with what rounding adds to a row of dS'. Where one key takes all weight,
dS' is nothing but e, and dQ' would keep its rounding.
"""

import abc
import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jflash._backends.base import Device, delta_of, sink_weights, sum_heads, sum_like
from jflash._backends.gpu.recomputation import Recomputation
from jflash._jax.numbers import round_up
from jflash._problem.problem import Direction, Gradients, Problem, Result
from jflash._schedule.walks import Schedule, TileShape, by_query
from jflash._sizes import Side

#: One side's two tensors, or their tangents. The first ones of both sides give the scores, and the
#: second ones dP.
Pair = tuple[jax.Array | None, jax.Array | None]


@dataclasses.dataclass(frozen=True)
class CurvaturePass(Recomputation):
    """A back end adds the kernel, and calls `run`. Its values for rows are like `delta`."""

    direction: Direction

    @classmethod
    def run(
        cls,
        problem: Problem,
        result: Result,
        d_result: Result,
        direction: Direction,
        device: Device,
    ) -> Gradients:
        kernels = cls(problem, result, d_result, device, direction)
        gain = problem.terms.gain
        rough = kernels._rough_delta_tangent()
        d_query, error = kernels._along_queries(rough / gain, kernels._row_sums(rough) / gain)
        exact = rough.at[..., : error.shape[2]].add(error * gain)
        in_parts = kernels._along_keys(exact / gain)
        d_key, d_value = (sum_heads(x, problem.sizes.K).astype(kernels.dtype) for x in in_parts)
        found = {"query": d_query, "key": d_key, "value": d_value}
        if "sinks" in problem.wanted:
            found["sinks"] = sum_like(kernels._of_sinks(exact).sum(2), problem.terms.sinks)
        return found

    @abc.abstractmethod
    def tile(self, side: Side) -> TileShape:
        """The kernel's tiles, with this side as their rows."""

    @abc.abstractmethod
    def launch(
        self,
        side: Side,
        schedule: Schedule,
        heads: int,
        delta_tangent: jax.Array,
        row_sums: jax.Array | None,
        shapes: Sequence[jax.ShapeDtypeStruct],
    ) -> tuple[jax.Array, jax.Array]:
        """Runs the kernel, for so many heads that have work tiles, and returns these two arrays."""

    def key_tile(self) -> TileShape:
        return self.tile(Side.KEY)

    def _along_queries(
        self, delta_tangent: jax.Array, row_sums: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """dQ', and e = rowsum(dS') - `row_sums` for whole tiles of queries."""
        B, T, _, N, *_ = self.problem.sizes
        tile = self.tile(Side.QUERY)
        shapes = [
            jax.ShapeDtypeStruct(self.problem.query.shape, self.dtype),
            jax.ShapeDtypeStruct((B, N, round_up(T, tile.queries)), jnp.float32),
        ]
        schedule = by_query(self.problem, tile)
        return self.launch(Side.QUERY, schedule, N, delta_tangent, row_sums, shapes)

    def _along_keys(self, delta_tangent: jax.Array) -> tuple[jax.Array, jax.Array]:
        """dK' and dV', as `key_parts`."""
        shapes = self.key_parts()
        return self.launch(Side.KEY, self.key_schedule, self.key_heads, delta_tangent, None, shapes)

    def tensors(self, side: Side) -> tuple[Pair, Pair]:
        """(Q, dO) or (K, V), and their tangents."""
        problem, tangents = self.problem, self.direction.arrays
        if side is Side.KEY:
            return (problem.key, problem.value), (tangents.get("key"), tangents.get("value"))
        of_tangents = tangents.get("query"), self.direction.d_result.out
        return (problem.query, self.d_result.out), of_tangents

    @functools.cached_property
    def lse_tangent(self) -> jax.Array:
        return self._for_rows(self.direction.result.lse)

    @property
    def moves_weights(self) -> bool:
        """Whether P' can be other than 0."""
        return self.direction.arrays.keys() != {"value"}

    def _rough_delta_tangent(self) -> jax.Array:
        """rowsum(O' * dO + O * dO') - dlse'."""
        rows = self.true_delta.shape[2]
        moved = Result(self.direction.result.out, self.result.lse)
        found = delta_of(moved, Result(self.d_result.out, self._d_lse_tangent), rows)
        if (d_out := self.direction.d_result.out) is not None:
            found += delta_of(Result(*self.result[:2]), Result(d_out, 0), rows)
        return found

    def _row_sums(self, delta_tangent: jax.Array) -> jax.Array:
        """What rowsum(dS') would be if `delta_tangent` were exact.

        The gradients of a row's logits and of its sink add up to dlse.
        """
        total = self._for_rows(self._d_lse_tangent)
        return total if self.problem.terms.sinks is None else total - self._of_sinks(delta_tangent)

    def _of_sinks(self, delta_tangent: jax.Array) -> jax.Array:
        """For each row, the tangent of dSink = -(the sink's weight) * delta."""
        weights = sink_weights(self.problem, self.result, self.true_delta.shape[2])
        lead = -self.lse_tangent
        if (sinks := self.direction.arrays.get("sinks")) is not None:
            lead += sinks[..., None].astype(lead.dtype)
        return -weights * (lead * self.true_delta + delta_tangent)

    @property
    def _d_lse_tangent(self) -> jax.Array:
        given = self.direction.d_result.lse
        return jnp.zeros_like(self.result.lse) if given is None else given

    def _for_rows(self, x: jax.Array) -> jax.Array:
        """In the shape of `delta`, with 0 for rows without weights."""
        spare = self.true_delta.shape[2] - x.shape[2]
        return jnp.pad(jnp.where(self.result.lse == -jnp.inf, 0, x), ((0, 0), (0, 0), (0, spare)))
