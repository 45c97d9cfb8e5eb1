"""The mask of packed documents."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jflash import _checks
from jflash._masks.base import Mask, check_unpacked, elementwise
from jflash._masks.rules import DecodingStep, RingChunk, Scope, Strip, with_axes
from jflash._sizes import Side


@dataclasses.dataclass(frozen=True, repr=False)
class Segments(Mask):
    """A query sees the keys that have its id, wherever they stand.

    A negative id matches nothing. Its token is padding, unless a union shows it by another part.

    Attributes:
      ids: Integers, [B, T], or [T] for all batch rows.
      key_ids: Integers, [B, S] or [S]. The default is `ids`.
    """

    ids: jax.Array
    key_ids: jax.Array | None = None

    if TYPE_CHECKING:  # It takes more than it stores.

        def __init__(
            self, ids: _checks.Integers, key_ids: _checks.Integers | None = None
        ) -> None: ...

    has_documents = True

    def __post_init__(self) -> None:
        self._with(ids=_checks.segment_ids("Segments' ids", self.ids))
        if self.key_ids is not None:
            self._with(key_ids=_checks.segment_ids("Segments' key_ids", self.key_ids))

    def sides(self) -> tuple[jax.Array, jax.Array]:
        """The ids of each `Side`."""
        return self.ids, self.ids if self.key_ids is None else self.key_ids

    def as_int32(self, ranked: bool) -> list[jax.Array]:
        """`sides` with one batch axis, as their ranks if `ranked` or if int32 cannot hold them.

        Ranks are dense, so no two share a bucket of the schedule's hash table. They cost a sort.
        """
        sides = self.sides()
        if not ranked and all(np.can_cast(x.dtype, np.int32) for x in sides):
            return [x.astype(jnp.int32) for x in sides]
        wide = jax.dtypes.canonicalize_dtype(np.uint64)
        B = max(map(len, sides))
        unsigned = [jnp.broadcast_to(x.astype(wide), (B, x.shape[1])) for x in sides]
        rank = functools.partial(jax.vmap(jnp.searchsorted), jnp.concatenate(unsigned, 1).sort(1))
        return [jnp.where(x < 0, -1, rank(y)) for x, y in zip(sides, unsigned, strict=True)]

    def check(self, scope: Scope) -> None:
        check_unpacked(self, scope)
        self.check_as(f"mask {self}", scope)

    def check_as(self, name: str, scope: Scope) -> None:
        """Checks the shapes of the ids, which came as the argument `name`."""
        for side, what in zip(Side, ("queries", "keys"), strict=True):
            ids = self.sides()[side]
            count = scope.sizes.lengths[side]
            if ids.shape[-1] != count:
                is_borrowed = side == Side.KEY and ids is self.ids
                advice = ": give the keys ids of their own" if is_borrowed else ""
                raise ValueError(f"{name} has {ids.shape[-1]} ids for {count} {what}{advice}")
            _checks.check_broadcasts(name, ids.shape, scope.batch, (count,))

    def axes(self) -> Self:
        return with_axes("_", self)

    def sees(self, strip: Strip) -> jax.Array:
        ids = self.as_int32(ranked=False)
        of_queries, of_keys = (strip.along(ids[side][:, None], side) for side in Side)
        return (of_queries == of_keys) & (of_queries >= 0)

    def reads_position(self) -> bool:
        return False

    def at_step(self, step: DecodingStep) -> "Segments":
        if not step.covers(self.ids, -1):
            return self
        return Segments(step.rows(self.ids, 1, -1), self.of_keys())

    def in_chunks(self, queries: RingChunk, keys: RingChunk) -> "Segments":
        of_queries, of_keys = self.sides()
        return Segments(queries.of(of_queries, -1), keys.of(of_keys, -1))

    def of_keys(self) -> jax.Array:
        return self.sides()[Side.KEY]

    def with_keys(self, array: jax.Array) -> "Segments":
        return Segments(self.ids, array)

    def padding(self, side: Side) -> jax.Array:
        return self.sides()[side] < 0

    def unpadded(self, *sides: Side) -> "Segments":
        def alike(side: Side) -> Any:
            """0 for each token, but padding keeps its id if its side is asked for."""
            ids = self.sides()[side]
            return elementwise(lambda x: x.clip(max=0) if side in sides else x * 0, ids)

        is_symmetric = self.key_ids is None and len(sides) == 2
        return Segments(alike(Side.QUERY), None if is_symmetric else alike(Side.KEY))

    def shapes(self) -> list[tuple[int, ...]]:
        queries, keys = (x.shape for x in self.sides())
        return [(*queries[:-1], 1, queries[-1], 1), (*keys[:-1], 1, 1, keys[-1])]
