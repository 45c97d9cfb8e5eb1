"""Checks the arguments of `attention`, once, and gathers them into a pytree."""

import dataclasses
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import Precision

from jflash import _checks, _masks
from jflash._api import lookups, shard_axes
from jflash._api.precision import parse_precision
from jflash._api.term_options import parse_terms
from jflash._checks import (
    ARRAY_TYPES,
    check_float_array,
    check_per_row,
    flag,
)
from jflash._functions.closures import Hoisted
from jflash._jax import internals
from jflash._jax.numbers import INT32_MAX, Numeric, is_symbolic
from jflash._masks import Mask
from jflash._masks.rules import Scope
from jflash._problem import spoiling
from jflash._problem.spoiling import Spoiled
from jflash._problem.terms import Terms
from jflash._problem.visibility import Visibility
from jflash._sizes import Sizes
from jflash._static import StaticInt


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Call:
    """Valid arguments. The arrays in `visibility` and `terms` may lack batch axes."""

    query: Any
    key: Any
    value: Any
    scale: Numeric
    visibility: Visibility
    terms: Terms = dataclasses.field(default_factory=Terms)
    precision: Precision = dataclasses.field(default=Precision.DEFAULT, metadata={"static": True})
    reproducible: bool = dataclasses.field(default=False, metadata={"static": True})
    forward_mode: bool = dataclasses.field(default=False, metadata={"static": True})
    #: `batch_offset` and `head_offset`.
    first_ids: tuple[Numeric, Numeric] = (StaticInt(0), StaticInt(0))
    spoiled: Spoiled | None = None

    @property
    def sizes(self) -> Sizes:
        return Sizes.of(self.query, self.key, self.value)

    @property
    def symbolic_size(self) -> str | None:
        """Why the kernels cannot take these shapes, or None if they can."""
        return _checks.symbolic_size(3, query=self.query, key=self.key, value=self.value)

    @property
    def functions(self) -> list[tuple[str, Hoisted, int]]:
        """The user's, each with its name and the number of its argument b. Then come n, i and j."""
        parts = _masks.atoms(self.visibility.mask)
        found = [(f"mask {x}", fn, 0) for x in parts if (fn := x.function())]
        return found + ([("score_mod", self.terms.score_mod, 1)] if self.terms.score_mod else [])

    def spoiling(self, *wrong_rows: jax.Array | None) -> "Call":
        """With NaN as the result of the batch rows that any of these flags."""
        rows = (Spoiled.rows(x) for x in wrong_rows if x is not None)
        return dataclasses.replace(self, spoiled=spoiling.union(self.spoiled, *rows))


def parse(
    query: Any,
    key: Any,
    value: Any,
    *,
    mask: Any,
    scale: Any,
    is_causal: Any,
    local_window_size: Any,
    query_seq_lengths: Any,
    key_value_seq_lengths: Any,
    segment_ids: Any,
    query_offset: Any,
    batch_offset: Any,
    head_offset: Any,
    precision: Any,
    reproducible: Any,
    forward_mode: Any,
    boundaries: tuple[Any, Any] | None = None,
    shards: int = 1,
    ring: Hashable = (),
    broadcast_dropout: bool = False,
    **terms: Any,
) -> Call:
    """Takes `attention`'s arguments, and `attention_varlen`'s two `cu_seqlens` as `boundaries`.

    In a ring of `shards` devices, along the mesh axes `ring`, lengths and layouts are those of that
    many times the tokens. With Flax's `broadcast_dropout`, all rows and heads drop alike.
    """
    _check_operands(query, key, value)
    sizes, batch = Sizes.of(query, key, value), query.shape[:-3]
    scope = Scope(batch, sizes, boundaries is not None, shards)

    parts: list[Mask] = []
    if flag("is_causal", is_causal):
        parts.append(_masks.Causal())
    if local_window_size is not None:
        parts.append(_window(local_window_size))
    if segment_ids is not None:
        parts.append(segments := as_segments(segment_ids, batch))
        segments.check_as("segment_ids", scope)
    if mask is not None:
        parts.append(_masks.as_mask("mask", mask))
        parts[-1].check(scope)
    offset = _checks.integers("query_offset", query_offset, -INT32_MAX, INT32_MAX)
    if isinstance(offset, jax.Array | np.ndarray) and batch and offset.shape == (*batch, 1):
        offset = offset[..., 0]
    check_per_row("query_offset", offset, batch)
    if isinstance(offset, int) and offset and not isinstance(query, internals.Tracer):
        offset = np.int32(offset)  # A decoding loop outside jax.jit must not compile at each step.
    lengths = (
        parse_lengths("query_seq_lengths", query_seq_lengths, shards * sizes.T, batch),
        parse_lengths("key_value_seq_lengths", key_value_seq_lengths, shards * sizes.S, batch),
    )
    visibility = Visibility(_masks.Intersection.of(*parts), offset, lengths, boundaries)
    if boundaries is not None:
        _check_layouts_cover(visibility.mask, boundaries)
    first_ids = _first_id("batch_offset", batch_offset), _first_id("head_offset", head_offset)
    call = Call(
        query,
        key,
        value,
        _scale(scale, sizes.H, query.dtype),
        visibility,
        parse_terms(batch, sizes, query.dtype, **terms),
        parse_precision(precision, query.dtype),
        flag("reproducible", reproducible),
        flag("forward_mode", forward_mode),
        first_ids,
        spoiling.find(visibility, first_ids, (shards * sizes.T, shards * sizes.S)),
    )
    pairs = zip((batch_offset, head_offset), first_ids, strict=True)
    offsets = tuple(None if given is None else checked for given, checked in pairs)
    return _on_this_shard(call, offsets, ring, broadcast_dropout)


def _on_this_shard(call: Call, offsets: Any, ring: Hashable, broadcast_dropout: bool) -> Call:
    """Sees to all that reads b or n, which `jax.shard_map` and the offsets number."""
    terms, visibility, tensors = call.terms, call.visibility, (call.query, call.key)
    # One offset for all rows places a share of the queries. One for each row tells nothing.
    placing = [] if np.ndim(visibility.query_offset) else [visibility.query_offset]
    rows = call.sizes.B if visibility.boundaries is None else visibility.boundaries[0].size - 1
    counts = rows, call.sizes.N
    for name, function, first in call.functions:
        axes = shard_axes.differing_axes(tensors, [*offsets, *placing], ring)
        flags = lookups.check_rows_and_heads(name, function, first, counts, offsets, axes)
        call = call.spoiling(*flags)
    if terms.dropout is None:
        return call
    if broadcast_dropout:
        dropout = dataclasses.replace(terms.dropout, is_broadcast=True)
    else:
        numbering = [*placing, terms.dropout.key]
        dropout = terms.dropout.by_shard(shard_axes.dropout_axes(tensors, offsets, numbering, ring))
    return dataclasses.replace(call, terms=dataclasses.replace(terms, dropout=dropout))


def _check_layouts_cover(mask: Mask, boundaries: tuple[Any, Any]) -> None:
    limits = mask.longest_sequence()
    for x, most, what in zip(boundaries, limits, ("queries", "keys"), strict=True):
        if _checks.is_concrete(x) and (longest := np.diff(np.asarray(x)).max(initial=0)) > most:
            raise ValueError(
                f"mask {mask} covers {most} {what}, but a sequence has {longest}: give a layout "
                "for the longest"
            )


def as_segments(ids: Any, batch: tuple[int, ...]) -> _masks.Segments:
    is_two_arrays = isinstance(ids, list) and len(ids) == 2 and isinstance(ids[0], ARRAY_TYPES)
    if is_two_arrays and batch[:1] == (2,) and ids[0].ndim == len(batch):
        raise ValueError("segment_ids could be a pair or two batch rows: pass a tuple or an array")
    is_pair = is_two_arrays or isinstance(ids, tuple)
    if is_pair and len(ids) != 2:
        raise ValueError(f"segment_ids must be an array or a pair, got a tuple of {len(ids)}")
    sides = ids if is_pair else [ids]
    return _masks.Segments(*(_checks.segment_ids("segment_ids", x) for x in sides))


def _check_operands(query: Any, key: Any, value: Any) -> None:
    for name, x in (("query", query), ("key", key), ("value", value)):
        check_float_array(name, x)
        if x.ndim < 3:
            raise ValueError(f"{name} must be [..., length, heads, head size], got {x.shape}")
        if jax.dtypes.canonicalize_dtype(x.dtype) != jax.dtypes.canonicalize_dtype(query.dtype):
            raise TypeError(f"{name} must have query's dtype, {query.dtype}, got {x.dtype}")

    def mismatch(rule: str) -> ValueError:
        return ValueError(f"{rule}: query is {query.shape}, key {key.shape}, value {value.shape}")

    N, K = query.shape[-2], key.shape[-2]
    if key.shape[:-3] != query.shape[:-3]:
        raise mismatch("key must have query's batch shape")
    if key.shape[-1] != query.shape[-1]:
        raise mismatch("key must have query's head size")
    if value.shape[:-1] != key.shape[:-1]:
        raise mismatch("value must have key's shape, apart from the head size")
    if N % K if K else N:
        raise mismatch("query's heads must be a multiple of key's")


def _scale(scale: Any, H: int, dtype: Any) -> Numeric:
    return _checks.factor("scale", default_scale(H) if scale is None else scale, dtype)


def default_scale(H: int) -> Numeric:
    return jnp.asarray(H) ** -0.5 if is_symbolic(H) else 1 / math.sqrt(max(H, 1))


def _window(size: Any) -> Mask:
    is_pair = isinstance(size, tuple | list) or np.ndim(size) > 0
    if is_pair and len(size) != 2:
        raise ValueError(f"local_window_size must be an int or (left, right), got {size!r}")
    sides = [_checks.reach("local_window_size", x) for x in (size if is_pair else (size, size))]
    for side in sides:
        check_per_row("local_window_size", side, None)
    return _masks.Window(*sides)


def _first_id(name: str, offset: Any) -> Numeric:
    offset = _checks.integers(name, 0 if offset is None else offset, 0, INT32_MAX)
    check_per_row(name, offset, None)
    return offset


def parse_lengths(name: str, lengths: Any, most: int, batch: tuple[int, ...]) -> Numeric | None:
    if lengths is None:
        return None
    lengths = _checks.integers(name, lengths, 0, most)
    check_per_row(name, lengths, batch)
    return np.int32(lengths) if isinstance(lengths, int) else lengths  # So that none recompiles.
