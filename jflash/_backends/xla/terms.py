"""The score terms on one tile, and the sums of their gradients."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._backends.xla.layout import row_major
from jflash._backends.xla.tiles import scale_of, unfused
from jflash._functions.closures import Hoisted, only_where, over_axes, widened
from jflash._functions.ordered_scatter import in_fixed_order
from jflash._jax.numbers import accumulator_dtype, round_up
from jflash._problem.problem import Gradients, Problem
from jflash._problem.terms import bias_row
from jflash._schedule.conditions import Rows
from jflash._schedule.walks import TileShape


class TiledTerms:
    """A call's terms, for the kernel whose rows are queries (side 0) or keys (side 1)."""

    def __init__(self, problem: Problem, tile: TileShape, side: int) -> None:
        self.problem, self.side, self.coordinates, self.words = problem, side, [], []
        terms = problem.terms
        if terms.slopes is not None or terms.score_mod or terms.dropout:
            lengths = map(round_up, problem.sizes[1:3], tile)
            self.coordinates = list(map(problem.coordinates, (0, 1), lengths))
        if terms.dropout:
            self.words = [terms.dropout.words(i, *x) for i, x in enumerate(self.coordinates)]

    def at(self, queries: Rows, keys: Rows) -> "TileTerms":
        return TileTerms(self, queries, keys)

    def no_gradients(self) -> Gradients:
        """Where the sums start. The sinks' gradient comes from delta."""
        (B, T, S, N, *_), arrays = self.problem.sizes, self.problem.terms.arrays()
        wide = accumulator_dtype(self.problem.query.dtype)

        def zeros(name: str, x: jax.Array) -> jax.Array:
            is_sum = name != "bias" or x.shape != (B, N, T, S)
            return jnp.zeros_like(x, wide if is_sum and x.dtype.itemsize < 4 else x.dtype)

        return {x: zeros(x, arrays[x]) for x in self.problem.wanted if x != "sinks"}


class TileTerms:
    """Inside, a tile is [batch rows, heads, queries, keys]. Outside it is as the products need."""

    def __init__(self, tiled: TiledTerms, queries: Rows, keys: Rows) -> None:
        self.tiled, self.problem, self.queries, self.keys = tiled, tiled.problem, queries, keys
        self.shape = tuple(x.size for x in (*queries, keys.row))

    def values(self, scores: jax.Array, seen: jax.Array | None) -> jax.Array:
        """The logits over `Problem.logit_factor`. Those that are not `seen` become -inf."""
        if not self.problem.terms.change_logits:
            return _hide(scores, seen, group_axis=2 + self.tiled.side)
        return self._values(seen, self._scaled(scores), {})

    def with_pull_back(self, scores: jax.Array, seen: jax.Array | None, sums: Gradients) -> Any:
        """`values`, and a function from the logits' cotangent to the scaled scores' and `sums`."""
        if not self.problem.terms.change_logits:
            return self.values(scores, seen), lambda d_logits: (d_logits, sums)
        arrays = self.problem.terms.arrays()
        wanted = {name: self._part(name, arrays[name]) for name in sums}
        if "bias" in wanted:
            wanted["bias"] = wanted["bias"].astype(scores.dtype)
        scaled = self._scaled(scores)
        values, pull_back = jax.vjp(functools.partial(self._values, seen), scaled, wanted)
        ordered: Callable[[Any], Any] = pull_back
        if self.problem.reproducible and wanted.keys() - {"bias"}:
            ordered = in_fixed_order(pull_back)

        def add_up(d_logits: jax.Array) -> tuple[jax.Array, Gradients]:
            d_scores, parts = ordered(d_logits * self.problem.logit_factor)
            return d_scores, {name: self._added(name, sums[name], parts[name]) for name in sums}

        return values, add_up

    def dropped(self, x: jax.Array) -> jax.Array:
        if (dropout := self.problem.terms.dropout) is None:
            return x
        words = ([self._pick(x, side) for x in self.tiled.words[side]] for side in (0, 1))
        return jnp.where(self._outside(dropout.keeps(*words), x), x * dropout.gain, 0)

    def _scaled(self, scores: jax.Array) -> jax.Array:
        return unfused(scores * scale_of(self.problem, self.queries))

    def _values(self, seen: jax.Array | None, scores: jax.Array, given: Gradients) -> jax.Array:
        arrays = self.problem.terms.arrays()
        parts = {name: self._part(name, x) for name, x in arrays.items() if name not in given}
        terms, (B, T, *_) = self.problem.terms.with_arrays(parts | given), self.problem.sizes
        logits = self._inside(scores)
        # What fills up the last tiles must add nothing to the gradients that all rows share.
        counts = ((self.queries.batch < B) & (self.queries.row < T))[..., None]
        if seen is not None:
            counts &= seen.mT if self.tiled.side else seen
        if terms.soft_cap is not None:
            logits = jnp.tanh(logits / float(terms.soft_cap))
            if terms.are_unbounded:
                logits = unfused(logits * float(terms.soft_cap))
        if terms.bias is not None:
            logits += terms.bias.astype(logits.dtype)
        if terms.slopes is not None:
            i, j = (self._pick(self.tiled.coordinates[side][2], side) for side in (0, 1))
            distance = (jnp.maximum(i, j) - jnp.minimum(i, j)).astype(jnp.uint32)
            slopes = self._pick(terms.slopes[..., None], 0).astype(logits.dtype)
            logits -= unfused(slopes * distance.astype(logits.dtype))
        if terms.score_mod is not None:
            logits, counts = self._modified(terms.score_mod, logits, counts)
        return self._outside(jnp.where(counts, logits, -jnp.inf), scores)

    def _modified(self, function: Hoisted, logits: jax.Array, counts: jax.Array) -> Any:
        def one(function: Hoisted, counts: jax.Array, logit: jax.Array, *at: jax.Array) -> Any:
            def run(where: jax.Array, *arguments: jax.Array) -> list[jax.Array]:
                along = "ij", "", "", "i", "j"
                return only_where(where, function.program, *arguments, *at, along=along)

            arguments = *function.captured, logit
            counts &= run(counts, *lax.stop_gradient(arguments))[0] != -jnp.inf
            (result,) = run(counts, *arguments)
            return jnp.asarray(result, logit.dtype), counts

        of_queries, (*_, j) = self.tiled.coordinates
        at = *(self._pick(x, 0) for x in of_queries), self._pick(j, 1)
        rows = self.queries.batch.ravel()
        own = jax.tree.map(lambda x: x if len(x) == 1 else x.at[rows].get(mode="clip"), function)
        return over_axes(one, 4, shared=1)(own, counts, logits, *at)

    def _pick(self, table: Any, side: int) -> jax.Array:
        """This tile's part of a table for queries or for keys."""
        rows = self.keys if side else self.queries
        return jnp.expand_dims(rows.pick(table, rows.row), 3 - side)

    def _inside(self, x: jax.Array) -> jax.Array:
        return (x.mT if self.tiled.side else x).reshape(self.shape)

    def _outside(self, x: jax.Array, like: jax.Array) -> jax.Array:
        x = jnp.broadcast_to(x, self.shape).reshape(*like.shape[:2], -1, self.shape[3])
        return x.mT if self.tiled.side else x

    def _part(self, name: str, x: jax.Array) -> jax.Array:
        """What this tile needs of an array, and in a dtype that can sum its gradient."""
        return widened(self._window().cut(x) if name == "bias" else x)

    def _added(self, name: str, total: jax.Array, part: jax.Array) -> jax.Array:
        part = part.astype(total.dtype)
        return self._window().add(total, part) if name == "bias" else total + part

    def _window(self) -> "_Window":
        terms = self.problem.terms
        batch, *starts = (x.ravel()[0] for x in (*self.queries, self.keys.row))
        shape = terms.bias_batch[-1][1], *terms.bias.shape[1:]
        starts = [x if size > 1 else 0 for x, size in zip(starts, shape[1:], strict=True)]
        sizes = tuple(map(min, self.shape, shape))
        return _Window([bias_row(terms.bias_batch, batch), *starts], sizes, terms.bias.shape)


class _Window:
    """A part of an array that may overhang its ends. It is read and written with no padded copy."""

    def __init__(self, starts: list[Any], sizes: tuple[int, ...], shape: tuple[int, ...]) -> None:
        starts = [jnp.asarray(x, np.int32) for x in starts]
        self.sizes = sizes
        self.starts = [jnp.minimum(x, n - k) for x, n, k in zip(starts, shape, sizes, strict=True)]
        self.shifts = list(map(jnp.subtract, starts, self.starts))
        self.spare = [(0, -n % size) for n, size in zip(shape, sizes, strict=True)]

    def cut(self, x: jax.Array) -> jax.Array:
        part = jnp.pad(self._of(x), self.spare)
        return lax.dynamic_slice(part, self.shifts, self.sizes)

    def add(self, total: jax.Array, part: jax.Array) -> jax.Array:
        moved = lax.dynamic_update_slice(
            jnp.pad(jnp.zeros_like(part), self.spare), part, self.shifts
        )
        new = self._of(total) + lax.slice(moved, [0] * 4, self.sizes)
        return lax.dynamic_update_slice(total, row_major(new), self.starts)

    def _of(self, x: jax.Array) -> jax.Array:
        return row_major(lax.dynamic_slice(x, self.starts, self.sizes))


def _hide(logits: jax.Array, seen: jax.Array | None, group_axis: int) -> jax.Array:
    """Masks [batch rows, K, rows, columns], whose `group_axis` runs over heads and then queries."""
    if seen is None:
        return logits
    batch, heads, *sides = seen.shape
    seen = jnp.moveaxis(seen.reshape(batch, min(heads, logits.shape[1]), -1, *sides), 2, group_axis)
    shape = [*logits.shape[:2], *seen.shape[2:]]
    shape[group_axis] = -1
    return jnp.where(seen, logits.reshape(shape), -jnp.inf).reshape(logits.shape)
