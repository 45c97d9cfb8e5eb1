"""A mask as a boolean for each score."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, auto_axes

from jflash import _checks
from jflash._jax.numbers import INT32_MAX, Numeric, as_int32, saturating_add
from jflash._jax.opaque import opaque
from jflash._jax.sharding import fold, with_batch_axes
from jflash._masks.rules import Rules, Scope
from jflash._sizes import Side, Sizes


def to_dense(
    mask: Rules,
    parts: Sequence[Rules],
    lengths: tuple[object, object],
    batch_size: object,
    num_heads: object,
    query_offset: object,
) -> jax.Array:
    """`Mask.to_dense`, for a mask with these atoms."""
    T = _checks.static_int("query_length", lengths[Side.QUERY], 0)
    S = _checks.static_int("key_length", lengths[Side.KEY], 0)
    functions = [fn for part in parts if (fn := part.function())]
    for place, (name, given) in enumerate(
        {"batch_size": batch_size, "num_heads": num_heads}.items()
    ):
        if given is None and any(fn.reads(place) for fn in functions):
            raise ValueError(f"{name} must be given, as mask {mask} reads {'bn'[place]}")

    offset = _checks.integers("query_offset", query_offset, -INT32_MAX, INT32_MAX)
    shapes = [shape for part in parts for shape in part.shapes()]
    batch = _common_batch(np.shape(offset), (1,), *(x[:-3] for x in shapes))
    if batch_size is not None:
        batch = (_checks.static_int("batch_size", batch_size, 0),)
    N = max(heads_of(parts), default=1)
    if num_heads is not None:
        N = _checks.static_int("num_heads", num_heads, 1)
    sizes = Sizes(math.prod(batch), T, S, N, key_heads(parts, N), 1, 1)
    mask.check(Scope(batch, sizes))
    _checks.check_per_row("query_offset", offset, batch)
    if 0 in (sizes.B, T, S):
        return jnp.zeros((*batch, N, T, S), bool)

    def evaluated(mask: Rules, offset: Numeric) -> jax.Array:
        seen = jax.tree.map(lambda x: fold(x, batch), mask).sees(_AllScores(sizes, offset))
        seen = jnp.broadcast_to(seen, (*seen.shape[:2], T, S))
        return seen if seen.shape[0] == 1 else seen.reshape(*batch, *seen.shape[1:])

    operands = with_batch_axes(mask, len(batch)), offset
    if (sharding := _explicit_sharding(operands, len(batch))) is None:
        return evaluated(*operands)
    # A gather has no rule for explicit axes.
    return auto_axes(evaluated, axes=sharding.mesh.explicit_axes, out_sharding=sharding)(*operands)


def _explicit_sharding(tree: Any, rank: int) -> NamedSharding | None:
    """That of an array's first `rank` axes. None unless any array is split along explicit axes."""
    shardings = (jax.typeof(x).sharding for x in jax.tree.leaves(tree))
    found = [x for x in shardings if any(x.spec)]
    if not found:
        return None
    chosen = next((x for x in found if any(x.spec[:rank])), found[0])
    return NamedSharding(chosen.mesh, PartitionSpec(*chosen.spec[:rank]))


def _common_batch(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    """What they broadcast to. If they do not, the mask's own check names the array."""
    axes = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in axes)[::-1]


def heads_of(parts: Sequence[Rules]) -> list[int]:
    """The numbers of heads, other than 1, that the arrays of these atoms have."""
    shapes = (shape for part in parts for shape in part.shapes())
    return [shape[-3] for shape in shapes if len(shape) > 2 and shape[-3] > 1]


def key_heads(parts: Sequence[Rules], N: int) -> int:
    """The K that these atoms suggest for a call with N heads."""
    return min((heads for heads in heads_of(parts) if N % heads == 0), default=N)


def per_row(x: Numeric) -> jax.Array:
    """An integer, or one for each batch row, as int32 that broadcasts to [B, N, T, S]."""
    return opaque(as_int32(x)).reshape(-1, 1, 1, 1)


@dataclasses.dataclass(frozen=True)
class _AllScores:
    """A `Strip` with every score of a call that has no lengths and no packed sequences."""

    sizes: Sizes
    query_offset: Numeric

    def along(self, x: Numeric, side: Side) -> jax.Array:
        return jnp.expand_dims(x, 2 + side.other)

    def cut(self, x: jax.Array) -> jax.Array:
        return x

    def indices(self, side: Side, block: int = 1) -> jax.Array:
        index = jnp.arange(self.sizes.lengths[side], dtype=jnp.int32)[None, None]
        return self.along(index // block, side)

    def coordinates(self, by_row: bool, by_head: bool) -> tuple[jax.Array, ...]:
        shape = self.sizes.B if by_row else 1, self.sizes.N if by_head else 1, 1, 1
        b, n, *_ = jnp.indices(shape, jnp.int32, sparse=True)
        i = saturating_add(self.indices(Side.QUERY), per_row(self.query_offset))
        return b, n, i, self.indices(Side.KEY)

    def sequences(self) -> tuple[None, jax.Array]:
        return None, per_row(self.sizes.S - self.sizes.T)

    def in_range(self, mask: Any) -> jax.Array:
        return mask.at_positions(*self.coordinates(by_row=False, by_head=False)[2:])
