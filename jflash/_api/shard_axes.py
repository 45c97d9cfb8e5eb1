"""Inside `jax.shard_map`, b and n count from each shard's first row and head unless offsets say.

JAX tells along which mesh axes an array varies, but not which of its own axes was split.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax import lax

from jflash._checks import is_concrete
from jflash._jax.numbers import Numeric
from jflash._jax.sharding import varying_axes

#: `batch_offset` and `head_offset`, each None unless it is given.
Offsets = tuple[Numeric | None, Numeric | None]


def differing_axes(
    tensors: Sequence[Any], numbering: Sequence[Any], ring: Hashable
) -> tuple[Hashable, ...]:
    """The mesh axes along which shards may differ, with nothing known to tell their tokens apart.

    Args:
      tensors: The query and the key.
      numbering: Values that tell shards apart along the axes on which they vary.
      ring: The axes of a ring, which numbers its tokens itself.
    """
    axes = tuple(x for x in manual_axes() if x not in jax.tree.leaves(ring))
    if not _are_tracked(axes):
        return axes
    return tuple(x for x in axes if x in varying_axes(tensors) - varying_axes(numbering))


def dropout_axes(
    tensors: Sequence[Any], offsets: Offsets, numbering: Sequence[Any], ring: Hashable = ()
) -> tuple[Hashable, ...]:
    """Those along which dropout must differ."""
    given = [x for x in offsets if x is not None]
    axes = differing_axes(tensors, [*given, *numbering], ring)
    if len(given) == len(offsets) or (given and not _are_tracked(axes)):
        return ()
    # Copies must drop alike, or their gradient is wrong. A lone axis is there to split the work.
    if len(axes) > 1 and not _are_tracked(axes):
        raise ValueError(
            f"with check_vma=False, dropout cannot tell along which of the mesh axes {axes} the "
            "shards are copies. Pass batch_offset and head_offset: the numbers of the shard's "
            "first batch row and head, or 0 if dropout_key already differs wherever the shards do"
        )
    return axes


def differs_along(axes: Hashable, x: Any) -> jax.Array | None:
    """Where these integers are not the same on all shards. None if they are known to be."""
    names = tuple(jax.tree.leaves(axes))
    if is_concrete(x) or lax.axis_size(names) == 1:
        return None
    if _are_tracked(names) and not (names := tuple(y for y in names if y in varying_axes(x))):
        return None
    return lax.pmax(x, names) != lax.pmin(x, names)


def manual_axes() -> tuple[Hashable, ...]:
    """Those of a surrounding `jax.shard_map` that have several shards."""
    mesh = jax.sharding.get_abstract_mesh()
    return tuple(x for x in mesh.manual_axes if mesh.shape[x] > 1)


def _are_tracked(axes: tuple[Hashable, ...]) -> bool:
    """Whether types tell along which of them an array varies: not with `check_vma=False`."""
    return not axes or bool(varying_axes(lax.axis_index(axes)))
