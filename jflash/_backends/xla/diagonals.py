"""The values of a `score_mod` that go by i - j, made once for each diagonal of a tile."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._functions.closures import only_where, over_axes, widened
from jflash._functions.interpreter import is_float
from jflash._jax import toeplitz
from jflash._jax.internals import Jaxpr


class TileDiagonals:
    """For a tile whose queries are neighbours in one sequence, and so its keys.

    Attributes:
      values: The maker's results at each score, without derivatives.
    """

    def __init__(
        self,
        maker: Jaxpr,
        captured: list[jax.Array],
        at: Sequence[jax.Array],
        shape: tuple[int, ...],
        reproducible: bool,
    ) -> None:
        """`at` is b, n, i and j, which broadcast to `shape`: batch rows, heads, queries, keys."""
        self._maker = maker
        self._captured = captured
        self._reproducible = reproducible
        *_, self._queries, keys = shape
        b, n, i, j = (x[..., 0, :1] for x in at)
        diagonal = jnp.arange(self._queries + keys - 1, dtype=jnp.int32)[None, None]
        self._at = b, n, i - j + (self._queries - 1) - diagonal
        everywhere = jnp.ones_like(diagonal, bool)
        self.values = self._made(lax.stop_gradient(captured), everywhere)

    def with_derivatives(self, counts: jax.Array) -> list[jax.Array]:
        """`values`. A diagonal on which no score `counts` adds exactly 0 to the gradients."""
        shape = *counts.shape[:2], self._at[2].shape[2]
        ones, sum_diagonals = jax.vjp(self._spread, jnp.ones_like(counts, np.float32, shape=shape))
        (visible,) = sum_diagonals(jnp.where(counts, ones, 0))
        pairs = zip(self.values, self._made(self._captured, visible > 0), strict=True)
        return [_with_derivative_of(x, guarded) if is_float(x) else x for x, guarded in pairs]

    def _made(self, captured: list[jax.Array], matters: jax.Array) -> list[jax.Array]:
        def one(captured: list[jax.Array], matters: jax.Array, *at: jax.Array) -> list[jax.Array]:
            return only_where(matters, self._maker, *captured, *at, along=("", "", "t"))

        found = over_axes(one, 3, shared=1)(captured, matters, *self._at)
        # Without the barrier, XLA would make each value again for each of its scores.
        return [self._spread(lax.optimization_barrier(widened(x))) for x in found]

    def _spread(self, x: jax.Array) -> jax.Array:
        reshaped = functools.partial(toeplitz.along_diagonals, rows=self._queries)
        if self._reproducible:  # To order the sums of the slices would take a sort.
            return reshaped(x)
        sliced = functools.partial(toeplitz.row_by_row, rows=self._queries)
        return lax.platform_dependent(x, cpu=sliced, default=reshaped)


def _with_derivative_of(x: jax.Array, like: jax.Array) -> jax.Array:
    """`x`. A pass without derivatives then need not make `like`."""
    return _first(*jnp.broadcast_arrays(x, like))


@jax.custom_jvp
def _first(x: jax.Array, _: jax.Array) -> jax.Array:
    return x


_first.defjvp(lambda primals, tangents: (_first(*primals), tangents[1]))
