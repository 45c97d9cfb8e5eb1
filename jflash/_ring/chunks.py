"""Cuts a device's Problem into parts: a chunk of its queries on a chunk of some device's keys."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
from jax import lax

from jflash import _masks
from jflash._jax.numbers import Numeric, accumulator_dtype, as_int32, saturating_add
from jflash._jax.opaque import opaque
from jflash._masks import Mask
from jflash._problem.key_values import KeyValues
from jflash._problem.problem import Problem, Result
from jflash._sizes import Side


class Keys(NamedTuple):
    """All that belongs to one device's keys, and travels with them.

    Attributes:
      key, value: As in a Problem.
      of_mask: The mask's arrays that have an entry for each key, such as segment ids.
      length: How many are no padding, or None.
    """

    key: jax.Array
    value: jax.Array
    of_mask: list[jax.Array]
    length: Any

    @classmethod
    def of(cls, problem: Problem) -> "Keys":
        parts = _masks.atoms(problem.visibility.mask)
        of_mask = [x for part in parts if (x := part.of_keys()) is not None]
        return cls(problem.key, problem.value, of_mask, problem.visibility.lengths[Side.KEY])


class Chunk(NamedTuple):
    """`size` tokens, which start at `index` on their device and at `position` in the sequence."""

    index: Numeric
    position: Numeric
    size: int

    def of(self, x: jax.Array, axis: int = -3) -> jax.Array:
        return lax.dynamic_slice_in_dim(x, self.index, self.size, x.ndim + axis)

    def put(self, x: jax.Array, part: jax.Array, axis: int = -3) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(x, part, self.index, x.ndim + axis)

    def add(self, x: jax.Array, part: jax.Array) -> jax.Array:
        return self.put(x, self.of(x) + part.astype(x.dtype))

    def of_result(self, result: Result) -> Result:
        return result.map_outputs(self.of).map_rows(lambda x: self.of(x, -1))

    def of_length(self, length: Any) -> Any:
        return None if length is None else (length - self.index).clip(0, self.size)


def of_chunks(problem: Problem, keys: Keys, rows: Chunk, columns: Chunk) -> Problem:
    """It has no sinks, which count once for all keys."""
    whole = problem.visibility
    visibility = dataclasses.replace(
        whole,
        mask=_with_keys(whole.mask, keys.of_mask).in_chunks(rows, columns),
        query_offset=_offset(problem, rows.position - columns.position),
        lengths=(rows.of_length(whole.lengths[Side.QUERY]), columns.of_length(keys.length)),
        key_offset=columns.position.reshape((1,) * len(problem.batch_shape)),
    )
    return dataclasses.replace(
        problem,
        query=rows.of(problem.query),
        kv=KeyValues(columns.of(keys.key), columns.of(keys.value)),
        visibility=visibility,
        terms=dataclasses.replace(problem.terms, sinks=None),
        wanted=tuple(name for name in problem.wanted if name != "sinks"),
        spoiled=None,
        has_all_keys=False,
        is_unrounded=True,
    )


def of_queries(problem: Problem, rows: Chunk) -> Problem:
    """For a problem that has the keys of the whole sequence."""
    whole = problem.visibility
    visibility = dataclasses.replace(
        whole,
        mask=whole.mask.in_chunks(rows, Chunk(0, 0, problem.sizes.S)),
        query_offset=_offset(problem, rows.position),
        lengths=(rows.of_length(whole.lengths[Side.QUERY]), whole.lengths[Side.KEY]),
    )
    return dataclasses.replace(problem, query=rows.of(problem.query), visibility=visibility)


def without_keys(problem: Problem) -> Problem:
    """What `of_chunks` leaves out: the sinks alone."""
    whole = problem.visibility
    none = Chunk(0, 0, 0)
    mask = _with_keys(whole.mask, (none.of(x, -1) for x in Keys.of(problem).of_mask))
    return dataclasses.replace(
        problem,
        kv=KeyValues(none.of(problem.key), none.of(problem.value)),
        visibility=dataclasses.replace(whole, mask=mask),
        spoiled=None,
    )


def widened(x: jax.Array) -> jax.Array:
    """In the dtype in which the parts' results are added up."""
    return x.astype(accumulator_dtype(x.dtype))


def _offset(problem: Problem, distance: jax.Array) -> Numeric:
    """Its `query_offset`, moved on by this distance."""
    ones = (1,) * len(problem.batch_shape)
    offset = opaque(as_int32(problem.visibility.query_offset))
    return saturating_add(offset.reshape(offset.shape or ones), distance.reshape(ones))


def _with_keys(mask: Mask, arrays: Iterable[jax.Array]) -> Mask:
    """With these in place of its `Keys.of_mask`."""
    remaining = iter(arrays)

    def replaced(part: Mask) -> Mask:
        return part if part.of_keys() is None else part.with_keys(next(remaining))

    return _masks.map_atoms(replaced, mask)
