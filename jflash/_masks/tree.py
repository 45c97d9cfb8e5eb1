"""The mask of a tree of drafts, as speculative decoding verifies them."""

import dataclasses
from typing import TYPE_CHECKING, Self

import jax
import jax.numpy as jnp
import numpy as np

from jflash import _checks
from jflash._jax.numbers import INT32_MAX, Numeric, as_int32
from jflash._jax.opaque import opaque
from jflash._masks.base import Mask
from jflash._masks.rules import DecodingStep, RingChunk, Scope, Strip, with_axes
from jflash._sizes import Side


@dataclasses.dataclass(frozen=True, repr=False)
class Tree(Mask):
    """The last D keys are drafts, and the D queries are theirs.

    Each query sees all earlier keys, its ancestors and itself. "Last" goes by the lengths, if the
    call has any. A packed or paged sequence may have fewer queries, which are then the first
    drafts. Queries after the first D see all keys up to their own. So the chain `[-1, 0, 1, ...]`
    is a causal mask for a sequence of any length, such as a prompt among other sequences' trees.

    Other masks and terms, such as a window or ALiBi, see a draft's place among the keys and not its
    depth.

    Attributes:
      parents: Integers, [D] or [B, D], where B counts the batch rows or the sequences. A draft's
        parent comes before it, and -1 stands for none.
    """

    parents: jax.Array

    if TYPE_CHECKING:  # It takes more than it stores.

        def __init__(self, parents: _checks.Integers) -> None: ...

    def __post_init__(self) -> None:
        self._with(parents=_checked("Tree's parents", self.parents))

    def check(self, scope: Scope) -> None:
        name = f"the parents of mask {self}"
        *_, D = _checked(name, self.parents).shape
        if scope.sequences is None and D != scope.sizes.T:
            raise ValueError(f"mask {self} has {D} drafts, but there are {scope.sizes.T} queries")
        rows = scope.batch if scope.sequences is None else (scope.sequences,)
        _checks.check_broadcasts(name, self.parents.shape, rows, (D,))

    def axes(self) -> Self:
        return with_axes("_", self)

    def in_sequences(self) -> "Tree":
        return object.__new__(_TreesOfSequences)._with(parents=self.parents)

    def sees(self, strip: Strip) -> jax.Array:
        sequence, surplus = strip.sequences()
        return self.shows(sequence, strip.indices(Side.QUERY), strip.indices(Side.KEY) - surplus)

    def shows(self, sequence: Numeric | None, query: Numeric, draft: Numeric) -> jax.Array:
        """Whether a query sees the key of a draft. The keys before the first draft are negative.

        The arguments have four axes, and the first is the batch.
        """
        D = self.parents.shape[-1]
        if not D:
            return jnp.asarray(draft <= query)
        table = _ancestors(self.parents.reshape(self.parents.shape[0], -1, D))
        row = jnp.arange(table.shape[0], dtype=jnp.int32).reshape(-1, 1, 1, 1)
        tree = 0 * row if sequence is None else sequence
        index = (jnp.asarray(x) for x in (row, tree, query, draft))
        is_ancestor = table.at[*index].get(mode="clip", wrap_negative_indices=False)
        return (draft <= query) & ((draft < 0) | (query >= D) | is_ancestor)

    def reads_position(self) -> bool:
        return False

    def at_step(self, step: DecodingStep) -> Self:
        return self

    def in_chunks(self, queries: RingChunk, keys: RingChunk) -> Self:
        raise NotImplementedError("check_ring refuses it")

    def parents_of_drafts(self) -> jax.Array:
        return self.parents

    def check_ring(self, chunk: tuple[int, int]) -> None:
        raise TypeError(f"attention on sharded tokens takes no tree of drafts, got mask {self}")

    def wrong_rows(self) -> jax.Array | None:
        return _is_wrong(self.parents).any(-1) if _checks.is_unchecked(self.parents) else None

    def shapes(self) -> list[tuple[int, ...]]:
        *rows, D = self.parents.shape
        return [(*rows, 1, D, 1)]


class _TreesOfSequences(Tree):
    """In a packed call, where the first axis of the user's array counts sequences."""

    def axes(self) -> Self:
        return with_axes("_ _", self)

    def wrong_rows(self) -> None:
        return None

    def wrong_sequences(self) -> jax.Array | None:
        return super().wrong_rows()


def _checked(name: str, parents: object) -> jax.Array:
    array = _checks.integers(name, parents, -1, INT32_MAX)
    if not np.ndim(array):
        raise ValueError(f"{name} must have a parent for each draft, got a scalar")
    if _checks.is_concrete(array):
        values = np.asarray(array)
        if (late := np.argwhere(values >= np.indices(values.shape)[-1])).size:
            raise ValueError(
                f"{name} must name an earlier draft or -1, but draft {late[0, -1]} has the parent "
                f"{values[*late[0]]}"
            )
    return array


def _is_wrong(parents: jax.Array) -> jax.Array:
    parents = opaque(as_int32(parents))
    return (parents < -1) | (parents >= _drafts_like(parents))


def _ancestors(parents: jax.Array) -> jax.Array:
    """Booleans [..., D, D]: each draft's ancestors, and itself. Each round doubles their reach."""
    own = _drafts_like(parents)
    jump = opaque(as_int32(parents))
    jump = jnp.where((jump < 0) | (jump > own), own, jump)
    seen = own[..., None] == own[..., None, :]
    for _ in range((own.shape[-1] - 1).bit_length()):
        seen |= jnp.take_along_axis(seen, jump[..., None], -2, mode="clip")
        jump = jnp.take_along_axis(jump, jump, -1, mode="clip")
    return seen


def _drafts_like(parents: jax.Array) -> jax.Array:
    return jax.lax.broadcasted_iota(jnp.int32, parents.shape, parents.ndim - 1)
