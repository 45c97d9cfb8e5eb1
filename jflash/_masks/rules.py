"""The questions that each kind of mask answers, and what it is told for that."""

import math
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import jax

from jflash._functions.closures import Hoisted
from jflash._jax.numbers import INT32_MAX, Numeric
from jflash._sizes import Side, Sizes


class Scope(NamedTuple):
    """The call that a mask must fit.

    Attributes:
      batch: The shape of its batch axes.
      sizes: In a ring, those of one device's share.
      sequences: How many are packed into a call of `attention_varlen` or `paged_attention`.
      shards: How many devices a ring has.
      has_single_queries: Whether each packed sequence has just one query.
    """

    batch: tuple[int, ...]
    sizes: Sizes
    sequences: int | None = None
    shards: int = 1
    has_single_queries: bool = False

    @property
    def is_packed(self) -> bool:
        return self.sequences is not None


class Strip(Protocol):
    """The scores between all tokens of one side and a run of the other's.

    Its methods return arrays that broadcast to [B, N, queries, keys].
    """

    def along(self, x: Numeric, side: Side) -> jax.Array:
        """From [B, N, tokens], with a value for each token of that side."""

    def cut(self, x: jax.Array) -> jax.Array:
        """From [B, N, T, S]."""

    def indices(self, side: Side, block: int = 1) -> jax.Array:
        """Each token's index within its sequence, or that of its block of this many tokens."""

    def coordinates(self, by_row: bool, by_head: bool) -> tuple[jax.Array, ...]:
        """b, n, i and j. Unless they are asked for, b and n have only one value."""

    def sequences(self) -> tuple[jax.Array | None, jax.Array]:
        """Each query's packed sequence, or None, and how many more keys than queries it has."""

    def in_range(self, mask: Any) -> jax.Array:
        """What a mask that `is_range` shows, within each sequence."""


class RingChunk(Protocol):
    """A run of one device's queries or keys."""

    @property
    def position(self) -> Numeric:
        """Of its first token, in the whole sequence."""

    @property
    def size(self) -> int: ...

    def of(self, x: jax.Array, axis: int) -> jax.Array:
        """Its part of an axis that has an entry for each of the device's tokens."""


class DecodingStep(Protocol):
    """Queries that continue a cache. A mask may have been made for the cache's whole length."""

    def covers(self, x: Any, axis: int, block: int = 1) -> bool:
        """Whether this axis has an entry for each position of the cache, or each block of them."""

    def rows(self, x: Any, axes: int, axis: int, block: int = 1) -> jax.Array:
        """The entries of such an axis for these queries. `x` has `axes` axes after the batch."""


class Rules:
    """A kind must write the first six methods. The defaults of the others assume nothing.

    A method that makes a new mask names its class: a user's subclass may have another constructor.
    None of this is public interface.
    """

    def check(self, scope: Scope) -> None:
        """Raises unless it fits the call. Values that were traced at first may be known by now."""
        raise TypeError(f"mask must be one of jflash.masks, got {type(self).__name__}")

    def axes(self) -> Self:
        """This pytree with each array replaced by the names of its axes after the batch.

        "n" is the heads, which may be sharded. Each "_" is an axis that stays whole.
        """
        raise NotImplementedError

    def sees(self, strip: Strip) -> jax.Array:
        """Its meaning: which of these scores are visible. Its arrays have one batch axis."""
        raise NotImplementedError

    def reads_position(self) -> bool:
        """Whether `query_offset` changes what a query sees."""
        raise NotImplementedError

    def at_step(self, step: DecodingStep) -> Any:
        """For a step's queries alone."""
        raise NotImplementedError

    def in_chunks(self, queries: RingChunk, keys: RingChunk) -> Any:
        """For one chunk of queries on one chunk of keys. Positions stay those of the sequence."""
        raise NotImplementedError

    #: Whether each query sees one run of keys that holds its own position, or all see the same run.
    #: Under any intersection of such masks, the keys that some query sees are one run too.
    is_range: ClassVar[bool] = False

    #: Whether a run of the queries finds its part by `at_step` or `in_chunks`.
    lies_in_order: ClassVar[bool] = True

    def check_ring(self, chunk: tuple[int, int]) -> None:
        """Raises unless `in_chunks` works for chunks of this many queries and keys."""

    def of_keys(self) -> jax.Array | None:
        """Its array with an entry for each key, [..., S], which goes round a ring with them."""
        return None

    def with_keys(self, array: jax.Array) -> Any:
        """With another array in place of `of_keys`, if it has one."""
        raise NotImplementedError

    def reach(self) -> tuple[float, float]:
        """How far to the left and to the right a query can see, by what is known at trace time."""
        return math.inf, math.inf

    def starts_at_zero(self, side: Side) -> bool:
        """Whether the partners of every token of this side are known to start at token 0."""
        return False

    def padding(self, side: Side) -> jax.Array | None:
        """Which tokens it declares to be padding, [..., tokens], or None."""
        return None

    def unpadded(self, *sides: Side) -> Any:
        """A mask that hides just its `padding` on these sides, or None if it has none."""
        return None

    def function(self) -> Hoisted | None:
        """The user's function of (b, n, i, j), if it has one."""
        return None

    def window(self) -> tuple[Numeric | None, Numeric | None] | None:
        """Its left and right sides, traced ones too, if it is a sliding window."""
        return None

    def parents_of_drafts(self) -> jax.Array | None:
        """If it is a tree of drafts, whose tokens stand at their depths."""
        return None

    def counts(self) -> list[Numeric]:
        """Its numbers of tokens. They cannot be negative, and all devices of a ring share them."""
        return []

    def wrong_rows(self) -> jax.Array | None:
        """Flags for the batch rows whose other traced values `check` would refuse, or None."""
        return None

    def in_sequences(self) -> Any:
        """For a call with packed sequences, if that gives its arrays another meaning."""
        return self

    def wrong_sequences(self) -> jax.Array | None:
        """`wrong_rows` for such a call: a flag for each sequence or one for all, or None."""
        return None

    #: Whether it keeps tokens within documents, whose walks are as a rule short.
    has_documents: ClassVar[bool] = False

    def grain(self) -> tuple[int, int] | None:
        """The queries and keys in the blocks that it shows or hides whole, if it has any."""
        return None

    def places(self, side: Side) -> Numeric | None:
        """If it is for tokens that were reordered: each one's index in the user's order."""
        return None

    def longest_sequence(self) -> tuple[int, int]:
        """How many queries and keys a packed sequence may have before the mask hides the rest."""
        return INT32_MAX, INT32_MAX

    def shapes(self) -> list[tuple[int, ...]]:
        """What its arrays tell of [B, N, T, S], with 1 for an axis of which they tell nothing."""
        return []


def with_axes(names: str, tree: Any) -> Any:
    """`tree` with each array replaced by these names."""
    return jax.tree.map(lambda _: names, tree)


def table_axes(table: jax.Array) -> str:
    """The names for an array that broadcasts to [..., N, rows, columns]."""
    return "_ _ _" if table.shape[-3:-2] in [(), (1,)] else "n _ _"
