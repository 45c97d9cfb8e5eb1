"""What both passes of the XLA back end are made of: arrays in tiles, and loops over them."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jflash._jax.numbers import Numeric, accumulator_dtype, column
from jflash._problem.normaliser import Normaliser
from jflash._problem.problem import Problem
from jflash._schedule.conditions import Rows
from jflash._schedule.idle_tokens import Idle, flags
from jflash._schedule.walks import Schedule, TileShape
from jflash._sizes import Sizes

#: What a loop carries, and what it stacks. Both are pytrees of arrays.
State = TypeVar("State")
Stacked = TypeVar("Stacked")


class Tiled(NamedTuple):
    """[B, length, heads, size] as [groups, tiles, batch rows, key/value heads, rows, size].

    A group is what one step takes: a few batch rows, with all heads or with one. Under GQA, the
    query heads that share a key/value head lie one after the other along `rows`, so that one
    product serves them all.

    Attributes:
      sizes: The call's.
      tile: The tile of scores.
      length: The tokens in a tile: its queries or its keys.
    """

    sizes: Sizes
    tile: TileShape
    length: int

    @classmethod
    def both(cls, problem: Problem, tile: TileShape) -> tuple["Tiled", "Tiled"]:
        """For the queries, and for the keys."""
        return cls(problem.sizes, tile, tile.queries), cls(problem.sizes, tile, tile.keys)

    @property
    def heads_go_one_by_one(self) -> bool:
        return self.tile.heads < self.sizes.N

    def split(self, x: jax.Array, idle: Idle = None) -> jax.Array:
        """Cuts an array into tiles, and zeroes the idle tokens, which may hold NaN."""
        batch = self.tile.batch
        x = without_idle(x, idle)
        B, length, heads, size = x.shape
        apart, K = (heads, 1) if self.heads_go_one_by_one else (1, self.sizes.K)
        x = jnp.pad(x, ((0, -B % batch), (0, -length % self.length), (0, 0), (0, 0)))
        x = x.reshape(len(x) // batch, batch, -1, self.length, apart, heads // apart, size)
        x = x.transpose(0, 4, 2, 1, 5, 3, 6)
        return x.reshape(len(x) * apart, *x.shape[2:4], K, -1, size)

    def key_group(self, group: jax.Array) -> jax.Array:
        """The group of keys and values for a group of queries. Under GQA, several may share it."""
        return group // (self.sizes.N // self.sizes.K) if self.heads_go_one_by_one else group

    def join(self, x: jax.Array) -> jax.Array:
        """The inverse of `split`, but with whole tiles. `x` has the groups of the queries."""
        groups, tiles, batch, *_, size = x.shape
        apart = self.sizes.N // self.tile.heads
        x = x.reshape(groups // apart, apart, tiles, batch, -1, self.length, size)
        x = x.transpose(0, 3, 2, 5, 1, 4, 6)
        return x.reshape(len(x) * batch, tiles * self.length, -1, size)

    def rows(self, group: jax.Array, row: jax.Array) -> Rows:
        """The batch rows, heads and tokens of one tile."""
        batch, heads = self.tile.batch, self.tile.heads
        places = *jnp.divmod(group, self.sizes.N // heads), row
        sizes = batch, heads, self.length
        indices = (
            at * size + jnp.arange(size, dtype=jnp.int32)
            for at, size in zip(places, sizes, strict=True)
        )
        return Rows(*jnp.ix_(*indices))


class Loops(NamedTuple):
    """The loops over a schedule.

    JAX can transpose only loops of a static length. So those that are `differentiable` take as
    many steps as the longest walk could, skip the spare ones, and recompute rather than store.

    Attributes:
      schedule: The walks.
      width: The columns in a tile.
      column_count: The tiles in a row of tiles.
      differentiable: Whether JAX must be able to differentiate the loops.
    """

    schedule: Schedule
    width: int
    column_count: int
    differentiable: bool

    def each_row(
        self,
        visit: Callable[[jax.Array, jax.Array, State], tuple[State, Stacked]],
        shape: tuple[int, ...],
        state: State,
    ) -> tuple[State, Stacked]:
        """Scans `visit(group, row, state)` over the rows of tiles of each group."""
        groups, rows = shape

        def step(state: State, index: jax.Array) -> tuple[State, Stacked]:
            return visit(index // rows, index % rows, state)

        state, results = self._scan(step, state, groups * rows)
        return state, jax.tree.map(lambda x: x.reshape(groups, rows, *x.shape[1:]), results)

    def walk(
        self,
        rows: Rows,
        row: jax.Array,
        step: Callable[[jax.Array, jax.Array | None, State], State],
        state: State,
    ) -> State:
        """Calls `step(tile, seen, state)` along a walk. `seen` is None for a full tile."""
        schedule = self.schedule
        tile = schedule.tile
        shared = Rows(rows.batch[:1] // tile.batch, rows.head[:, :1] // tile.heads, row)
        steps = jax.tree.map(lambda x: shared.pick(x, row).reshape(()), schedule.walks)

        def word(i: Numeric) -> jax.Array:
            return shared.pick(schedule.words, row, i).reshape(())

        def visit(masked: bool, j: jax.Array, state: State) -> State:
            if schedule.encoding.is_flat:
                at, pattern = shared.pick(schedule.listing, word(0) + j).reshape(2)
            else:
                at, pattern = schedule.encoding.tile(word, j), None
            return step(at, schedule.sees(rows, at, self.width, pattern) if masked else None, state)

        def visit_or_skip(state: State, j: jax.Array) -> tuple[State, None]:
            one = functools.partial(visit, schedule.has_masked_tiles, j)
            return lax.cond(j < steps.count, one, lambda state: state, state), None

        if self.differentiable:
            return self._scan(visit_or_skip, state, schedule.walks.longest(self.column_count))[0]
        if schedule.encoding.is_ordered:  # One loop, so that full tiles run the same code too.
            return lax.fori_loop(0, steps.count, functools.partial(visit, True), state)
        if schedule.has_masked_tiles:
            state = lax.fori_loop(0, steps.masked, functools.partial(visit, True), state)
        if schedule.has_full_tiles:
            state = lax.fori_loop(steps.masked, steps.count, functools.partial(visit, False), state)
        return state

    def _scan(
        self, step: Callable[[State, jax.Array], tuple[State, Stacked]], state: State, length: int
    ) -> tuple[State, Stacked]:
        step = jax.checkpoint(step, prevent_cse=False) if self.differentiable else step
        return lax.scan(step, state, jnp.arange(length, dtype=jnp.int32))


def without_idle(x: jax.Array, idle: Idle) -> jax.Array:
    """[B, length, heads, size], with zeros for the idle tokens."""
    is_idle = flags(idle, x.shape[1])
    return x if is_idle is None else jnp.where(is_idle[..., None, None], 0, x)


def scale_of(problem: Problem, rows: Rows) -> Numeric:
    """The scale of these batch rows, shaped to broadcast against their tile."""
    scale = column(problem.scale, accumulator_dtype(problem.query.dtype))
    return scale.reshape(()) if len(scale) == 1 else scale[rows.batch]


def factor_of(problem: Problem, rows: Rows) -> Numeric:
    """`Problem.logit_factor` of these batch rows."""
    return problem.logit_factor if problem.terms.change_logits else scale_of(problem, rows)


def unfused(product: jax.Array) -> jax.Array:
    """Keeps a product from being fused with a later sum, by adding a zero that no compiler knows.

    XLA would do that in some loops and not in others. All must round a logit alike: at 1e9 its last
    bit is worth 64.
    """
    return product + lax.optimization_barrier(np.zeros((), product.dtype))


def weigh(
    values: jax.Array, maximum: jax.Array, factor: Numeric, axis: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """One step of the online softmax.

    Returns:
      The weights of `values`, the factor that rescales all earlier sums, and the new maximum.
    """
    new_maximum = jnp.maximum(maximum, lax.stop_gradient(values).max(axis, keepdims=True))
    peak = finite(new_maximum)
    return jnp.exp((values - peak) * factor), jnp.exp((maximum - peak) * factor), new_maximum


def finite(maximum: jax.Array) -> jax.Array:
    """0 for a row that has seen no key, as -inf - -inf would be NaN."""
    return jnp.where(maximum == -jnp.inf, 0, maximum)


def normaliser_of(maximum: jax.Array, total: jax.Array) -> Normaliser:
    """From the largest value, and the sum of the weights that `weigh` gave."""
    is_empty = total == 0
    log_sum = jnp.where(is_empty, -jnp.inf, jnp.log(jnp.where(is_empty, 1, total)))
    return Normaliser(finite(maximum), log_sum)


def with_values(problem: Problem, equation: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """P @ V, or dP = dO @ V.T.

    A problem that has only some of a row's keys cannot sum P * dP for delta, and takes it from O.
    The two agree only if neither of these products rounds its operands.
    """
    if problem.has_all_keys or a.dtype.itemsize == b.dtype.itemsize == 2:
        return product(equation, a, b)
    wide = accumulator_dtype(a.dtype)
    return jnp.einsum(equation, a.astype(wide), b.astype(wide), precision=lax.Precision.HIGHEST)


def product(equation: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """A product that accumulates in float32 or better. The narrower dtype is the input's."""
    dtype = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
    wide = accumulator_dtype(dtype)

    def in_dtype(dtype: DTypeLike, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.einsum(equation, a.astype(dtype), b.astype(dtype), preferred_element_type=wide)

    if dtype.itemsize != 2:
        return in_dtype(wide, a, b)
    # For some shapes, XLA's CPU runtime has no product of 16-bit numbers into float32.
    cpu, default = (functools.partial(in_dtype, each) for each in (wide, dtype))
    return lax.platform_dependent(a, b, cpu=cpu, default=default)
