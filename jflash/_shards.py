"""Inside `jax.shard_map`, b and n count from each shard's first row and head unless offsets say.

JAX tells along which mesh axes an array varies, but not which of its own axes was split.
"""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
from jax import lax

from jflash._hoist import Hoisted, needed, variables


def unnumbered_axes(
    tensors: Sequence[Any], offsets: tuple[Any, Any], numbering: Sequence[Any], ring: Hashable = ()
) -> tuple[Hashable, ...]:
    """The mesh axes along which shards may differ, with nothing that tells their tokens apart.

    Args:
      tensors: The query and the key.
      offsets: `batch_offset` and `head_offset`, each None unless it was given.
      numbering: Other values that tell shards apart, if they vary.
      ring: The axes of a ring, which numbers its tokens itself.
    """
    mesh, given = jax.sharding.get_abstract_mesh(), [x for x in offsets if x is not None]
    own = jax.tree.leaves(ring)
    axes = tuple(x for x in mesh.manual_axes if mesh.shape[x] > 1 and x not in own)
    if not axes or len(given) == len(offsets):
        return ()
    if not _varying(lax.axis_index(axes)):  # With `check_vma=False`, JAX tells nothing.
        return () if given else axes
    differing = _varying(*tensors) - _varying(*given, *numbering)
    return tuple(x for x in axes if x in differing)


def check_tables(
    name: str, function: Hoisted, first: int, counts: tuple[int, int], offsets: Any, axes: Any
) -> None:
    """Refuses a function that looks up the shard's own b or n in a table for all shards.

    Args:
      name: The argument that holds it.
      function: Its argument number `first` is b, and the next is n.
      counts: The shard's batch rows and heads.
      offsets, axes: The `offsets` of `unnumbered_axes`, and its result.
    """
    sizes = [jax.sharding.get_abstract_mesh().shape[x] for x in axes]
    shards = {math.prod(x) for i in range(len(axes)) for x in itertools.combinations(sizes, i + 1)}
    meanings = ("b", "batch rows", "batch_offset"), ("n", "heads", "head_offset")
    for place, (count, offset, meaning) in enumerate(zip(counts, offsets, meanings, strict=True)):
        for table in _tables(function, first + place) if shards and offset is None else ():
            is_for_all = any(count * x in table.shape for x in shards) and count not in table.shape
            if is_for_all and not _varying(table):
                letter, what, option = meaning
                raise ValueError(
                    f"{name} indexes an array of shape {table.shape} by {letter}, which inside "
                    f"jax.shard_map counts only this shard's {count} {what}. Pass {option}: the "
                    f"number of the shard's first among all {what}, or 0 to count from it"
                )


def _tables(function: Hoisted, argument: int) -> Iterator[Any]:
    """The captured arrays from which the function takes an element by this argument."""
    jaxpr = function.program.jaxpr
    captured = dict(zip(jaxpr.invars, function.captured, strict=False))

    def sources(atoms: Any) -> list[Any]:
        earlier = (x for each in needed(jaxpr.eqns, atoms) for x in each.invars)
        return variables([*atoms, *earlier])

    for equation in jaxpr.eqns:
        is_look_up = equation.primitive.name in ("gather", "dynamic_slice")
        if is_look_up and jaxpr.invars[len(captured) + argument] in sources(equation.invars[1:]):
            yield from (captured[x] for x in sources(equation.invars[:1]) if x in captured)


def _varying(*values: Any) -> set[Hashable]:
    return {axis for x in values if isinstance(x, jax.Array) for axis in jax.typeof(x).mat.varying}
