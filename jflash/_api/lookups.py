"""Refuses a user's function that indexes an array by numbers that were not made for it.

Inside `jax.shard_map`, b and n are the shard's own unless offsets say. In a ring, i and j count
through all shards. JAX would clamp an index that passes an array's end.
"""

import itertools
import math
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jflash._api.shard_axes import Offsets, manual_axes
from jflash._checks import is_concrete
from jflash._functions.closures import Hoisted, needed, rewired, variables
from jflash._functions.interpreter import replay
from jflash._jax import internals
from jflash._jax.concrete import on_host
from jflash._jax.numbers import is_symbolic
from jflash._jax.sharding import varying_axes


class _Lookup(NamedTuple):
    """An axis of an array that one of a function's arguments alone indexes.

    Attributes:
      length: The axis's.
      index: The jaxpr that makes the index from the argument.
      is_shared: Whether all shards have the same array.
      expects_overrun: Whether the function asks for clipping, or for zeros, past the end.
    """

    length: int
    index: Any
    is_shared: bool
    expects_overrun: bool


def check_rows_and_heads(
    name: str,
    function: Hoisted,
    first: int,
    counts: tuple[int, int],
    offsets: Offsets,
    axes: tuple[Hashable, ...],
) -> list[jax.Array]:
    """Refuses a shard's own b or n in a table for all shards, and the reverse.

    Args:
      name: The argument that holds it.
      function: Its argument number `first` is b, and the next is n.
      counts: The shard's batch rows and heads.
      offsets: `batch_offset` and `head_offset`, each None unless it is given.
      axes: The `shard_axes.differing_axes`.

    Returns:
      Flags for the faults that only a traced offset's value can show.
    """
    sizes = [jax.sharding.get_abstract_mesh().shape[x] for x in axes]
    shards = {math.prod(x) for i in range(len(axes)) for x in itertools.combinations(sizes, i + 1)}
    meanings = ("b", "batch rows", "batch_offset"), ("n", "heads", "head_offset")
    flags = []
    for place, (count, offset, meaning) in enumerate(zip(counts, offsets, meanings, strict=True)):
        if (offset is None and not shards) or _is_surely_zero(offset):
            continue
        letter, what, option = meaning
        for lookup in _lookups(function, first + place):
            fault = f"{name} indexes an axis of {lookup.length} by {letter}"
            if offset is None:
                if lookup.is_shared and any(_is_for_all(lookup, count, x) for x in shards):
                    raise ValueError(
                        f"{fault}, which inside jax.shard_map counts only this shard's {count} "
                        f"{what}. Pass {option}: the number of the shard's first among all {what}, "
                        "or 0 to count from it"
                    )
            elif _is_for_one(lookup, count):
                if is_concrete(offset) or varying_axes(offset).intersection(manual_axes()):
                    raise ValueError(
                        f"{fault}, which with {option} counts past these {count} {what}. Subtract "
                        f"the offset from {letter}, or give the array for all {what}"
                    )
                flags.append((offset != 0).any())
    return flags


def check_ring_tokens(name: str, function: Hoisted, first: int, counts: tuple[int, int]) -> None:
    """Refuses i or j in a table for one device's queries or keys. Argument `first` is i."""
    for place, (letter, count) in enumerate(zip("ij", counts, strict=True)):
        for lookup in _lookups(function, first + place):
            if _is_for_one(lookup, count):
                raise ValueError(
                    f"{name} indexes an axis of {lookup.length} by {letter}, which in a ring "
                    f"counts past this device's {count} tokens. Give the array for the whole "
                    "sequence, in its true order, or use segment_ids"
                )


def _is_surely_zero(offset: Any) -> bool:
    return offset is not None and is_concrete(offset) and not np.asarray(offset).any()


def _is_for_one(lookup: _Lookup, count: int) -> bool:
    """Whether the first `count` indices run from an axis's start to its end, and the next pass it.

    An axis of one entry gives the same for any index.
    """
    length = lookup.length
    if lookup.expects_overrun or is_symbolic(length, count) or length == 1 or not count:
        return False
    entries = _entries(lookup.index, 2 * count).ravel()
    rises = entries[0] == 0 and (np.diff(entries) >= 0).all()
    return bool(rises and entries[count - 1] == length - 1 < entries[-1])


def _is_for_all(lookup: _Lookup, count: int, shards: int) -> bool:
    """Whether an axis has an entry for each row or head of all shards, or for each group."""
    length = lookup.length
    if length == count * shards or is_symbolic(count):
        return length == count * shards
    entries = _entries(lookup.index, count * shards)
    return bool(count and entries[:count].max() < entries.max() == length - 1)


def _entries(index: Any, count: int) -> np.ndarray:
    return on_host(jax.vmap(lambda x: replay(index, x)[0]), np.arange(count, dtype=np.int32))


def _lookups(function: Hoisted, argument: int) -> Iterator[_Lookup]:
    if not function.reads(argument):
        return
    jaxpr = function.program.jaxpr
    count = len(function.captured)
    makers: dict[Any, Any] = {x: each for each in jaxpr.eqns for x in each.outvars}
    of_shard = {
        x for x, own in zip(jaxpr.invars, function.captured, strict=False) if varying_axes(own)
    }

    def sources(atom: internals.Var | internals.Literal) -> set[Any]:
        return set(variables([atom, *(x for y in needed(jaxpr.eqns, [atom]) for x in y.invars)]))

    for equation in jaxpr.eqns:
        if equation.primitive.name not in ("dynamic_slice", "gather"):
            continue
        table: Any = equation.invars[0]
        indices = equation.invars[1:]
        axes = range(table.aval.ndim)
        if equation.primitive.name == "gather":
            axes = equation.params["dimension_numbers"].start_index_map
            maker = makers.get(indices[0]) if variables(indices) else None
            indices = maker.invars if maker and maker.primitive.name == "concatenate" else indices
        is_clipped = equation.params.get("mode") == lax.GatherScatterMode.CLIP
        is_filled = equation.params.get("fill_value") == 0
        for axis, index in zip(axes, indices, strict=False):
            # An index that reads an array or the mesh may already be that among all shards.
            on_mesh = any(x.primitive.name == "axis_index" for x in needed(jaxpr.eqns, [index]))
            by = sources(index) & set(jaxpr.invars)
            if not on_mesh and by == {jaxpr.invars[count + argument]}:
                program = rewired(jaxpr, list(by), [index], needed(jaxpr.eqns, [index]))
                is_shared = not sources(table) & of_shard
                yield _Lookup(table.aval.shape[axis], program, is_shared, is_clipped or is_filled)
