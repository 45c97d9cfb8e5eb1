"""The score terms on one tile, and the sums of their gradients."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._backends.xla.diagonals import TileDiagonals
from jflash._backends.xla.layout import row_major
from jflash._backends.xla.tiles import scale_of, unfused
from jflash._functions.closures import Hoisted, Program, only_where, over_axes, widened
from jflash._functions.distances import cut_of
from jflash._functions.ordered_scatter import in_fixed_order
from jflash._functions.transposed import pull_back_transposed
from jflash._jax.internals import Jaxpr
from jflash._jax.numbers import Numeric, accumulator_dtype, round_up
from jflash._problem.problem import Gradients, Problem
from jflash._problem.terms import bias_row
from jflash._schedule.conditions import Rows
from jflash._schedule.walks import TileShape
from jflash._sizes import Side

#: From dS to the gradient of the scaled scores, and the terms' sums with this tile's part added.
PullBack = Callable[[jax.Array], tuple[jax.Array, Gradients]]


class TiledTerms:
    """A call's terms, with what they need of each token.

    Attributes:
      problem: The call.
      side: Whether the rows of the pass's tiles are queries or keys.
      coordinates: For each `Side`: b, n and the positions. Empty if no term reads them.
      words: For each `Side`, dropout's random words. Empty without dropout.
      cut: Not None if a part of the `score_mod` runs once for each diagonal of a tile.
    """

    def __init__(
        self, problem: Problem, tile: TileShape, side: Side, is_scattered: bool = False
    ) -> None:
        """With `is_scattered`, a tile's queries need not be neighbours."""
        self.problem = problem
        self.side = side
        self.coordinates = []
        self.words = []
        terms = problem.terms
        if terms.slopes is not None or terms.score_mod or terms.dropout:
            lengths = problem.sizes.lengths
            self.coordinates = [problem.coordinates(x, round_up(lengths[x], tile[x])) for x in Side]
        # A tile may hold several packed sequences, and a batch-invariant call must match theirs.
        has_diagonals = problem.visibility.boundaries is None and not problem.batch_invariant
        has_diagonals &= not is_scattered
        self.cut = cut_of(terms.score_mod.program) if terms.score_mod and has_diagonals else None
        if terms.dropout:
            self.words = [terms.dropout.words(x, *self.coordinates[x]) for x in Side]

    def at(self, queries: Rows, keys: Rows) -> "TileTerms":
        return TileTerms(self, queries, keys)

    def no_gradients(self) -> Gradients:
        """Where the sums start. The sinks' gradient comes from delta."""
        B, T, S, N, *_ = self.problem.sizes
        arrays = self.problem.terms.arrays()
        wide = accumulator_dtype(self.problem.query.dtype)

        def zeros(name: str, x: jax.Array) -> jax.Array:
            is_sum = name != "bias" or x.shape != (B, N, T, S)
            return jnp.zeros_like(x, wide if is_sum and x.dtype.itemsize < 4 else x.dtype)

        return {x: zeros(x, arrays[x]) for x in self.problem.wanted if x != "sinks"}


class TileTerms:
    """The terms on one tile.

    Its methods take and return tiles as the products have them: see `Tiled`. The terms themselves
    apply to [batch rows, heads, queries, keys].
    """

    def __init__(self, tiled: TiledTerms, queries: Rows, keys: Rows) -> None:
        self.tiled = tiled
        self.problem = tiled.problem
        self.queries = queries
        self.keys = keys
        self.rows_are_keys = tiled.side is Side.KEY
        self.shape = (
            queries.batch.size,
            queries.head.size,
            queries.row.shape[-1],
            keys.row.shape[-1],
        )

    def values(
        self, scores: jax.Array, seen: jax.Array | None, given: Gradients | None = None
    ) -> jax.Array:
        """The logits, divided by `Problem.logit_factor`. Those that are not `seen` become -inf.

        `given` may bring this tile's part of the bias.
        """
        if not self.problem.terms.change_logits:
            return _hide(scores, seen, query_axis=3 if self.rows_are_keys else 2)
        return self._values(seen, self._scaled(scores), given or {})

    def with_pull_back(
        self, scores: jax.Array, seen: jax.Array | None, sums: Gradients
    ) -> tuple[jax.Array, PullBack]:
        """`values`, and their pull-back, which adds to `sums`."""
        if not self.problem.terms.change_logits:
            return self.values(scores, seen), lambda d_logits: (d_logits, sums)
        problem = self.problem
        arrays = problem.terms.arrays()
        names = arrays.keys() - {"sinks"} if problem.is_transposed else sums
        at = {name: self._part(name, arrays[name]) for name in sorted(names)}
        if "bias" in at:
            at["bias"] = at["bias"].astype(scores.dtype)
        # Indexing an array pulls back to a scatter. Only the bias is cut out without an index.
        must_order = problem.reproducible and bool(at.keys() - {"bias"})
        at["scores"] = self._scaled(scores)

        def values_of(given: Gradients) -> jax.Array:
            return self._values(seen, given["scores"], given)

        values, pull_back = jax.vjp(values_of, at)

        def add_up(d_logits: jax.Array) -> tuple[jax.Array, Gradients]:
            d_values = d_logits * problem.logit_factor
            if problem.is_transposed:
                parts = pull_back_transposed(values_of, at, d_values, must_order)
            else:
                (parts,) = (in_fixed_order(pull_back) if must_order else pull_back)(d_values)
            added = {name: self._added(name, sums[name], parts[name]) for name in sums}
            return parts["scores"], added

        return values, add_up

    def dropped(self, x: jax.Array) -> jax.Array:
        """`x` times the gain where dropout keeps a weight, and 0 elsewhere."""
        if (dropout := self.problem.terms.dropout) is None:
            return x
        words = ([self._pick(x, side) for x in self.tiled.words[side]] for side in Side)
        return jnp.where(self._to_product(dropout.keeps(*words), x), x * dropout.gain, 0)

    def _scaled(self, scores: jax.Array) -> jax.Array:
        return unfused(scores * scale_of(self.problem, self.queries))

    def _values(self, seen: jax.Array | None, scores: jax.Array, given: Gradients) -> jax.Array:
        """`values` from scaled scores. `given` replaces this tile's part of some arrays."""
        arrays = self.problem.terms.arrays()
        parts = {name: self._part(name, x) for name, x in arrays.items() if name not in given}
        terms = self.problem.terms.with_arrays(parts | given)
        B, T, *_ = self.problem.sizes
        logits = self._from_product(scores)
        # What fills up the last tiles must add nothing to the gradients that all rows share.
        counts = ((self.queries.batch < B) & (self.queries.row < T))[..., None]
        if seen is not None:
            counts &= seen.mT if self.rows_are_keys else seen
        if terms.soft_cap is not None:
            logits = jnp.tanh(logits / float(terms.soft_cap))
            if terms.are_unbounded:
                logits = unfused(logits * float(terms.soft_cap))
        if terms.bias is not None:
            logits += terms.bias.astype(logits.dtype)
        if terms.slopes is not None:
            i, j = (self._pick(self.tiled.coordinates[side][2], side) for side in Side)
            # |i - j| may pass INT32_MAX. It then wraps around, and is right again as uint32.
            distance = (jnp.maximum(i, j) - jnp.minimum(i, j)).astype(jnp.uint32)
            slopes = self._pick(terms.slopes[..., None], Side.QUERY).astype(logits.dtype)
            logits -= unfused(slopes * distance.astype(logits.dtype))
        if terms.score_mod is not None:
            logits, counts = self._modified(terms.score_mod, logits, counts)
        return self._to_product(jnp.where(counts, logits, -jnp.inf), scores)

    def _modified(
        self, function: Hoisted, logits: jax.Array, counts: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Applies `score_mod`. Also returns `counts` without the scores that it hides.

        It runs twice. The first run finds where it gives -inf, so that in the second those scores
        add exactly 0 to the gradients, even if their derivatives are NaN.
        """
        of_queries, (*_, j) = self.tiled.coordinates
        at = *(self._pick(x, Side.QUERY) for x in of_queries), self._pick(j, Side.KEY)
        rows = self.queries.batch.ravel()
        own = [x if len(x) == 1 else x.at[rows].get(mode="clip") for x in function.captured]
        program: Program | Jaxpr = function.program
        diagonals = None
        tables = []
        if (cut := self.tiled.cut) is not None:
            program = cut.rest
            diagonals = TileDiagonals(cut.maker, own, at, self.shape, self.problem.reproducible)
            tables = diagonals.values
        along = *["ij"] * len(tables), "ij", "", "", "i", "j"

        def one(captured: list[jax.Array], counts: jax.Array, *rest: jax.Array) -> jax.Array:
            (result,) = only_where(counts, program, *captured, *rest, along=along)
            return jnp.asarray(result, logits.dtype)

        run = over_axes(one, 4, shared=1)
        counts &= run(*lax.stop_gradient((own, counts, *tables, logits)), *at) != -jnp.inf
        tables = [] if diagonals is None else diagonals.with_derivatives(counts)
        return run(own, counts, *tables, logits, *at), counts

    def _pick(self, table: Numeric, side: Side) -> jax.Array:
        """This tile's part of a table for queries or for keys."""
        if side is Side.KEY:
            return jnp.expand_dims(self.keys.pick(table, self.keys.row), 2)
        return jnp.expand_dims(self.queries.pick(table, self.queries.row), 3)

    def _from_product(self, x: jax.Array) -> jax.Array:
        return (x.mT if self.rows_are_keys else x).reshape(self.shape)

    def _to_product(self, x: jax.Array, like: jax.Array) -> jax.Array:
        x = jnp.broadcast_to(x, self.shape).reshape(*like.shape[:2], -1, self.shape[3])
        return x.mT if self.rows_are_keys else x

    def _part(self, name: str, x: jax.Array) -> jax.Array:
        """What this tile needs of an array, and in a dtype that can sum its gradient."""
        return widened(self._window().cut(x) if name == "bias" else x)

    def _added(self, name: str, total: jax.Array, part: jax.Array) -> jax.Array:
        part = part.astype(total.dtype)
        return self._window().add(total, part) if name == "bias" else total + part

    def _window(self) -> "_Overhanging":
        """This tile's part of the bias."""
        terms = self.problem.terms
        batch, *starts = (x.ravel()[0] for x in (*self.queries, self.keys.row))
        shape = terms.bias_batch[-1][1], *terms.bias.shape[1:]
        starts = [x if size > 1 else 0 for x, size in zip(starts, shape[1:], strict=True)]
        sizes = tuple(own if size > 1 else 1 for own, size in zip(self.shape, shape, strict=True))
        return _Overhanging([bias_row(terms.bias_batch, batch), *starts], sizes, terms.bias.shape)


class _Overhanging:
    """A part of an array that may overhang its ends.

    Padding the array would copy it. So the part is moved back until it lies inside, and only that
    small slice is padded and shifted into place.
    """

    def __init__(
        self, starts: Sequence[Numeric], sizes: tuple[int, ...], shape: tuple[int, ...]
    ) -> None:
        starts = [jnp.asarray(x, np.int32) for x in starts]
        self.sizes = sizes
        self.inside = tuple(map(min, sizes, shape))
        latest = (n - k for n, k in zip(shape, self.inside, strict=True))
        self.starts = list(map(jnp.minimum, starts, latest))
        self.shifts = list(map(jnp.subtract, starts, self.starts))
        self.spare = [(0, -n % size) for n, size in zip(shape, sizes, strict=True)]

    def cut(self, x: jax.Array) -> jax.Array:
        part = jnp.pad(self._of(x), self.spare)
        return lax.dynamic_slice(part, self.shifts, self.sizes)

    def add(self, total: jax.Array, part: jax.Array) -> jax.Array:
        room = jnp.pad(jnp.zeros_like(part, shape=self.inside), self.spare)
        moved = lax.dynamic_update_slice(room, part, self.shifts)
        new = self._of(total) + lax.slice(moved, [0] * 4, self.inside)
        return lax.dynamic_update_slice(total, row_major(new), self.starts)

    def _of(self, x: jax.Array) -> jax.Array:
        return row_major(lax.dynamic_slice(x, self.starts, self.inside))


def _hide(logits: jax.Array, seen: jax.Array | None, query_axis: int) -> jax.Array:
    """Masks [batch rows, K, rows, columns], whose `query_axis` runs over heads, then queries."""
    if seen is None:
        return logits
    batch, heads, *edges = seen.shape
    seen = jnp.moveaxis(seen.reshape(batch, min(heads, logits.shape[1]), -1, *edges), 2, query_axis)
    shape = [*logits.shape[:2], *seen.shape[2:]]
    shape[query_axis] = -1
    return jnp.where(seen, logits.reshape(shape), -jnp.inf).reshape(logits.shape)
