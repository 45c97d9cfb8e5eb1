"""The keys that each query selects, as lists for kernels that gather them.

A tile of queries shares few keys under a fine `Selected` mask, so a schedule of tiles would visit
nearly all of them. Instead, each query has a *list* for each group of heads that select alike, and
those heads are the rows of its products. The call's other masks are evaluated only on those keys.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash import _masks
from jflash._jax.numbers import INT32_MAX, Numeric, as_int32, ceil_div, saturating_add
from jflash._jax.opaque import opaque
from jflash._masks import Mask
from jflash._problem.problem import Problem
from jflash._problem.visibility import Tokens
from jflash._schedule.conditions import Grid, Range, pack_bits
from jflash._schedule.from_mask import Translator
from jflash._sizes import Side

#: What stands for no key in a list. It sorts last.
NONE = np.int32(INT32_MAX)
_SHORT_NONE = 2**16 - 1
#: Up to this many indices in a list, comparing all pairs finds the repeats sooner than a sort.
_MOST_COMPARED = 64
#: Sorting this many keys takes no longer than a branch.
_SORTED_TWICE = 2**19
#: The lists of a round have up to this many keys.
_MOST_LISTED = 2**26

State = TypeVar("State")


class QueryRound(NamedTuple):
    """A run of queries in all batch rows, whose lists are in memory together.

    Attributes:
      start, size: Its queries.
      own: All rounds are equally long, so the last reaches back into the one before it. Its queries
        before this one get empty lists.
    """

    start: Numeric
    size: int
    own: Numeric

    def cut(self, x: Numeric, axis: int = 1) -> jax.Array:
        """Its part of an axis that has an entry for each query, or one for all."""
        if x.shape[axis] == 1:
            return jnp.asarray(x)
        return lax.dynamic_slice_in_dim(x, self.start, self.size, axis)

    def is_own(self) -> jax.Array:
        """For each of its queries, [1, queries]."""
        return self.start + jnp.arange(self.size, dtype=jnp.int32)[None] >= self.own

    def put(self, whole: jax.Array, part: jax.Array, axis: int = 1) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(whole, part.astype(whole.dtype), self.start, axis)


def in_rounds(T: int, most: int, step: Callable[[QueryRound, State], State], state: State) -> State:
    """Takes up to `most` queries at a time. The last round runs first, so others overwrite it."""
    rounds = ceil_div(T, max(most, 1))
    count = ceil_div(T, rounds)
    if rounds == 1:
        return step(QueryRound(0, T, 0), state)

    @functools.partial(jax.checkpoint, prevent_cse=False)  # For second derivatives.
    def one(state: State, own: jax.Array) -> tuple[State, None]:
        return step(QueryRound(jnp.minimum(own, T - count), count, own), state), None

    return lax.scan(one, state, np.arange(0, T, count, dtype=np.int32), reverse=True)[0]


class Strips(NamedTuple):
    """The blocks in a round's lists, cut into strips of equally many keys.

    Attributes:
      first: [B, queries, lists, strips]. Each one's first key, in its batch row or paged sequence.
      lo, hi: The same shape. The query sees at most its keys from `lo` up to, but without, `hi`.
      rest: With one more axis for the keys: which of those the other masks show. None for all.
      width: The keys in a strip.
    """

    first: jax.Array
    lo: jax.Array
    hi: jax.Array
    rest: jax.Array | None
    width: int

    def keys(self) -> jax.Array:
        """[B, queries, lists, strips * width], with `NONE` in place of each hidden key."""
        column = _last_axis(np.arange(self.width), 5)
        seen = (self.lo[..., None] <= column) & (column < self.hi[..., None])
        if self.rest is not None:
            seen &= self.rest
        keys = jnp.where(seen, self.first[..., None] + column, NONE)
        return keys.reshape(*keys.shape[:3], -1)

    def words(self) -> jax.Array | None:
        """`rest` as int32, with a last axis of words. Key c is bit c % 32 of word c // 32."""
        return None if self.rest is None else pack_bits(self.rest, 32, 32)[..., 0].astype(jnp.int32)

    def show_any(self) -> jax.Array:
        if self.rest is None:
            return self.lo < self.hi
        return (self.keys() != NONE).reshape(self.rest.shape).any(-1)


@dataclasses.dataclass(frozen=True)
class Selection:
    """A call whose mask is a `Selected` one, intersected with any others.

    Its sizes serve any problem. Its lists need one batch axis.

    Attributes:
      problem: The call.
      mask: The part that gives the lists.
      others: The mask's other factors.
    """

    problem: Problem
    mask: _masks.Selected
    others: tuple[Mask, ...]

    @classmethod
    def of(cls, problem: Problem) -> "Selection | None":
        parts = _masks.factors(problem.visibility.mask)
        for place, part in enumerate(parts):
            if isinstance(part, _masks.Selected) and 0 not in part.indices.shape:
                return cls(problem, part, parts[:place] + parts[place + 1 :])
        return None

    @property
    def count(self) -> int:
        """The blocks in a list."""
        return self.mask.indices.shape[-1]

    @property
    def height(self) -> int:
        """How many neighbouring queries have the same blocks."""
        return int(self.mask.block_size[Side.QUERY])

    @property
    def block(self) -> int:
        """The keys in a block."""
        return min(int(self.mask.block_size[Side.KEY]), self.problem.sizes.S)

    @property
    def length(self) -> int:
        """The most keys in a list."""
        return self.count * self.block

    @property
    def lists(self) -> int:
        """Of one query."""
        sizes = self.problem.sizes
        rest = dataclasses.replace(self.problem.visibility, mask=_masks.Intersection(self.others))
        return sizes.N if rest.varies()[1] else max(self.mask.indices.shape[-3], sizes.K)

    @property
    def group(self) -> int:
        """The heads that share a list."""
        return self.problem.sizes.N // self.lists

    @property
    def most_listed(self) -> int:
        """The queries in a round that holds only their lists."""
        return _MOST_LISTED // (self.problem.sizes.B * self.lists * self.length)

    def key_heads(self) -> np.ndarray:
        """The key/value head of each of a query's lists, [1, 1, lists, 1]."""
        lists = np.arange(self.lists, dtype=np.int32).reshape(1, 1, -1, 1)
        return lists // (self.lists // self.problem.sizes.K)

    def strips(self, at: QueryRound, width: int, may_repeat: bool = False) -> Strips:
        """A block that a list names again is hidden there, unless the keys `may_repeat`."""
        S = self.problem.sizes.S
        queries = self._queries
        blocks = self._blocks(at)
        blocks = jnp.where((blocks >= 0) & (blocks < ceil_div(S, self.block)), blocks, NONE)
        blocks = blocks if may_repeat else _without_repeats(blocks)

        def per_query(x: Numeric) -> jax.Array:
            return at.cut(x, 2)[:, 0, :, None, None]

        within = np.arange(0, self.block, width)
        is_listed = jnp.repeat((blocks != NONE) & at.is_own()[..., None, None], len(within), 3)
        starts = (blocks[..., None] * self.block + _last_axis(within, 5)).reshape(is_listed.shape)
        first = jnp.where(is_listed, starts + per_query(queries.origin), 0)
        most = _last_axis(np.tile(np.minimum(self.block - within, width), self.count), 4)
        ranges = _masks.Intersection(tuple(x for x in self.others if x.is_range))
        lo, hi = (opaque(per_query(x) - first).clip(0, most) for x in self.range_of(ranges))
        shape = self.problem.sizes.B, at.size, self.lists, most.size
        hi = jnp.where(is_listed, hi, 0)
        first, lo, hi = (jnp.broadcast_to(x, shape) for x in (first, lo, hi))

        if not (rest := tuple(x for x in self.others if not x.is_range)):
            return Strips(first, lo, hi, None, width)
        keys = first[..., None] + _last_axis(np.arange(width), 5)
        by_head = keys.reshape(*shape[:3], -1).swapaxes(1, 2)
        shown = _masks.Intersection(rest).sees(_GatheredStrip(self, at, by_head))
        shown = jnp.broadcast_to(shown, by_head.shape).swapaxes(1, 2).reshape(keys.shape)
        return Strips(first, lo, hi, shown, width)

    def keys(self, at: QueryRound) -> jax.Array:
        """[B, queries, lists, `length`]: each visible key once, and `NONE` anywhere between."""
        return self.strips(at, self.block).keys()

    def ascending_keys(self, at: QueryRound) -> jax.Array:
        """The same keys, with all `NONE` at the end."""
        keys = self.strips(at, self.block, may_repeat=True).keys()
        if self.problem.sizes.S > _SHORT_NONE:
            return _sorted_and_distinct(keys)
        # A GPU sorts 16 bits in two thirds of the time.
        short = _sorted_and_distinct(jnp.minimum(keys, _SHORT_NONE).astype(jnp.uint16))
        return jnp.where(short == _SHORT_NONE, NONE, short.astype(jnp.int32))

    def places(self, at: QueryRound, keys: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Where a round's keys are stored: their batch row and index, or their page and slot.

        Both lie inside the arrays, whatever a key or the page table is.
        """
        kv = self.problem.kv
        keys = jnp.where(keys == NONE, 0, keys)
        if not kv.is_paged:
            return lax.broadcasted_iota(jnp.int32, keys.shape, 0), keys
        return self._pages(at, keys).clip(0, kv.pages - 1), keys % kv.page_size

    def with_missing_pages(self) -> jax.Array:
        """Which sequences need a page that is not in the pool, [1, sequences]."""
        problem = self.problem

        def step(at: QueryRound, found: jax.Array) -> jax.Array:
            keys = self.strips(at, self.block, may_repeat=True).keys()
            pages = self._pages(at, keys)
            is_missing = (keys != NONE) & ((pages < 0) | (pages >= problem.kv.pages))
            return at.put(found, is_missing.any((2, 3)))

        T = problem.sizes.T
        nothing = jnp.zeros_like(problem.query, bool, shape=(1, T))
        by_query = in_rounds(T, self.most_listed, step, nothing)
        if problem.visibility.has_single_queries:
            return by_query
        before = jnp.pad(jnp.cumsum(by_query[0], dtype=jnp.int32), (1, 0))
        return jnp.diff(before[problem.visibility.sorted_boundaries(Side.QUERY, T)]) > 0

    def range_of(self, mask: Mask) -> Range:
        """The keys of each query under an intersection of ranges, [B or 1, 1, T or 1]."""
        counts = self.problem.sizes.lengths
        keys = self.problem.visibility.tokens(Side.KEY, counts, 1)
        found = Translator(self._queries, keys, False, Grid(*counts, 1), None, None).whole(mask)
        assert isinstance(found, Range)
        return found

    @property
    def _queries(self) -> Tokens:
        counts = self.problem.sizes.lengths
        return self.problem.visibility.tokens(Side.QUERY, counts, counts[Side.QUERY])

    def _blocks(self, at: QueryRound) -> jax.Array:
        """The mask's indices, [B or 1, queries, lists, count]."""
        indices = self.mask.indices
        queries = self._queries
        if queries.sequence is None and self.height == 1:
            found = at.cut(indices, 2).swapaxes(1, 2)
        else:
            batch = np.arange(len(indices), dtype=np.int32)[:, None]
            sequence = [] if queries.sequence is None else [at.cut(queries.sequence, 2)[:, 0]]
            row = at.cut(queries.index, 2)[:, 0] // self.height
            found = jnp.moveaxis(indices, -3, -2).at[batch, *sequence, row].get(mode="clip")
        return jnp.repeat(opaque(as_int32(found)), self.lists // found.shape[2], 2)

    def _pages(self, at: QueryRound, keys: jax.Array) -> jax.Array:
        kv = self.problem.kv
        sequence = at.cut(self._queries.sequence, 2)[:, 0, :, None, None]
        return opaque(as_int32(kv.table[0].at[sequence, keys // kv.page_size].get(mode="clip")))


def _last_axis(x: np.ndarray, rank: int) -> np.ndarray:
    return np.array(x, np.int32, ndmin=rank)


def _without_repeats(blocks: jax.Array) -> jax.Array:
    count = blocks.shape[-1]
    if count > _MOST_COMPARED:
        return _without_equal_neighbours(lax.sort(blocks, is_stable=False))
    is_earlier = np.tri(count, k=-1, dtype=bool)[None, None, None]
    repeats = (blocks[..., None] == blocks[..., None, :]) & is_earlier
    return jnp.where(repeats.any(-1), NONE, blocks)


def _without_equal_neighbours(x: jax.Array) -> jax.Array:
    """The dtype's largest number stands for none."""
    none = x.dtype.type(np.iinfo(x.dtype).max)
    before = jnp.pad(x[..., :-1], ((0, 0), (0, 0), (0, 0), (1, 0)), constant_values=none)
    return jnp.where(x == before, none, x)


def _sorted_and_distinct(keys: jax.Array) -> jax.Array:
    keys = lax.sort(keys, is_stable=False)

    def closed_up(keys: jax.Array) -> jax.Array:
        return lax.sort(_without_equal_neighbours(keys), is_stable=False)

    if keys.size <= _SORTED_TWICE:
        return closed_up(keys)
    # Repeats are rare, and a second sort would take a twentieth as long as the attention.
    return lax.cond((_without_equal_neighbours(keys) != keys).any(), closed_up, lambda x: x, keys)


class _GatheredStrip(NamedTuple):
    """A `Strip` of a round's queries, each with its own `keys`, [B, lists, queries, keys]."""

    selection: Selection
    at: QueryRound
    keys: jax.Array

    def along(self, x: Numeric, side: Side) -> jax.Array:
        if side == Side.QUERY:
            return self.at.cut(x, 2)[..., None]
        return self.cut(jnp.asarray(x)[:, :, None])

    def cut(self, x: jax.Array) -> jax.Array:
        return jnp.take_along_axis(self.at.cut(x, 2), self.keys, 3, mode="clip")

    def indices(self, side: Side, block: int = 1) -> jax.Array:
        queries = self.selection._queries
        if side == Side.QUERY:
            return self.along(queries.index // block, side)
        return (self.keys - self.along(queries.origin, Side.QUERY)) // block

    def coordinates(self, by_row: bool, by_head: bool) -> tuple[jax.Array, ...]:
        problem = self.selection.problem
        b, n, i = problem.coordinates(Side.QUERY, problem.sizes.T)
        of_queries = b if by_row else b[:1, :1, :1], n if by_head else n[:1, :1, :1], i
        first = self.along(self.selection._queries.key_offset, Side.QUERY)
        j = saturating_add(self.indices(Side.KEY), first)
        return *(self.along(x, Side.QUERY) for x in of_queries), j

    def sequences(self) -> tuple[jax.Array | None, jax.Array]:
        queries = self.selection._queries
        return jax.tree.map(
            lambda x: self.along(x, Side.QUERY), (queries.sequence, queries.surplus)
        )

    def in_range(self, mask: Mask) -> jax.Array:
        lo, hi = (self.along(x, Side.QUERY) for x in self.selection.range_of(mask))
        return (lo <= self.keys) & (self.keys < hi)
