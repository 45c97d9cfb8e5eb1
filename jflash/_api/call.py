"""Checks a call's arrays and `Options`, once, and gathers them into a pytree."""

import dataclasses
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import Precision
from jax.typing import DTypeLike

from jflash import _checks, _masks
from jflash._api import lookups, operands, shard_axes
from jflash._api.options import DEFAULTS, Options
from jflash._api.precision import parse_precision
from jflash._api.term_options import parse_terms
from jflash._checks import (
    ARRAY_TYPES,
    check_per_row,
    flag,
)
from jflash._dispatch.choose import parse_implementation
from jflash._functions.closures import Hoisted
from jflash._jax import internals
from jflash._jax.numbers import INT32_MAX, Numeric, is_symbolic
from jflash._masks import Mask
from jflash._masks.rules import Scope
from jflash._problem import spoiling
from jflash._problem.key_values import KeyValues
from jflash._problem.spoiling import Spoiled
from jflash._problem.terms import Terms
from jflash._problem.visibility import Visibility
from jflash._sizes import Side, Sizes
from jflash._static import StaticInt

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Call:
    """Valid arguments. The arrays in `visibility` and `terms` may lack batch axes."""

    query: jax.Array
    kv: KeyValues
    scale: Numeric
    visibility: Visibility
    terms: Terms = dataclasses.field(default_factory=Terms)
    precision: Precision = dataclasses.field(default=Precision.DEFAULT, metadata=_STATIC)
    reproducible: bool = dataclasses.field(default=False, metadata=_STATIC)
    forward_mode: bool = dataclasses.field(default=False, metadata=_STATIC)
    #: `batch_offset` and `head_offset`.
    first_ids: tuple[Numeric, Numeric] = (StaticInt(0), StaticInt(0))
    spoiled: Spoiled | None = None
    implementation: str | None = dataclasses.field(default=None, metadata=_STATIC)
    return_residual: bool = dataclasses.field(default=False, metadata=_STATIC)
    batch_invariant: bool = dataclasses.field(default=False, metadata=_STATIC)
    return_max_logits: bool = dataclasses.field(default=False, metadata=_STATIC)

    @property
    def sizes(self) -> Sizes:
        return self.kv.sizes(self.query)

    @property
    def key(self) -> jax.Array:
        return self.kv.key

    @property
    def symbolic_size(self) -> str | None:
        """Why the kernels cannot take these shapes, or None if they can."""
        kv = self.kv
        if kv.is_paged:
            arrays = {"query": self.query, "key_pages": kv.key, "page_table": kv.table}
            return _checks.symbolic_size(4, **arrays)
        return _checks.symbolic_size(3, query=self.query, key=kv.key, value=kv.value)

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


def parse(query: Any, key: Any, value: Any, options: Options, **more: Any) -> Call:
    """`parse_with`, for `attention`'s arguments."""
    return parse_with(query, operands.key_values(query, key, value, options), options, **more)


def parse_with(
    query: Any,
    kv: KeyValues,
    options: Options,
    *,
    boundaries: tuple[Numeric | None, Numeric | None] | None = None,
    paged_lengths: Numeric | None = None,
    shards: int = 1,
    ring: Hashable = (),
    broadcast_dropout: bool = False,
) -> Call:
    """Raises for a wrong argument. Where a value is traced, the call gives NaN if it is wrong.

    Args:
      query, kv: They are checked already.
      options: All other arguments of `attention`.
      boundaries, paged_lengths: As in `Visibility`.
      shards: The devices of a ring. Lengths and layouts are those of that many times the tokens.
      ring: The mesh axes of that ring.
      broadcast_dropout: Whether all batch rows and heads drop alike, as Flax's layers may ask.
    """
    options = DEFAULTS | options
    packing = Visibility(_masks.Causal(), 0, boundaries=boundaries, paged_lengths=paged_lengths)
    sizes = kv.sizes(query)
    scope = Scope(query.shape[:-3], sizes, packing.sequences, shards, packing.has_single_queries)
    T, S = (shards * count for count in scope.sizes.lengths)

    mask = _mask(options, scope)
    offset = _query_offset(options["query_offset"], query)
    if not scope.is_packed and T != S and isinstance(offset, int) and not offset:
        _check_drafts_need_no_offset(mask)
    lengths = (
        parse_lengths("query_seq_lengths", options.get("query_seq_lengths"), T, scope.batch),
        parse_lengths(
            "key_value_seq_lengths", options.get("key_value_seq_lengths"), S, scope.batch
        ),
    )
    visibility = dataclasses.replace(packing, mask=mask, query_offset=offset, lengths=lengths)
    if scope.is_packed:
        _check_layouts_cover(visibility)
    batch_offset = _first_id("batch_offset", options.get("batch_offset"))
    head_offset = _first_id("head_offset", options.get("head_offset"))
    first_row, first_head = (StaticInt(0) if x is None else x for x in (batch_offset, head_offset))
    call = Call(
        query,
        kv,
        _scale(options.get("scale"), scope.sizes.H, query.dtype),
        visibility,
        parse_terms(options, scope, query.dtype),
        parse_precision(options.get("precision"), query.dtype),
        flag("reproducible", options["reproducible"]),
        flag("forward_mode", options["forward_mode"]),
        (first_row, first_head),
        spoiling.find(visibility, (first_row, first_head), (T, S)),
        parse_implementation(options.get("implementation")),
        flag("return_residual", options["return_residual"]),
        flag("batch_invariant", options["batch_invariant"]),
        flag("return_max_logits", options["return_max_logits"]),
    )
    return _on_this_shard(call, (batch_offset, head_offset), ring, broadcast_dropout)


def _mask(options: Options, scope: Scope) -> Mask:
    """All options that hide keys by a rule or an array, as one mask."""
    parts: list[Mask] = []
    if flag("is_causal", options["is_causal"]):
        parts.append(_masks.Causal())
    if (size := options.get("local_window_size")) is not None:
        parts.append(_window(size))
    if (ids := options.get("segment_ids")) is not None:
        segments = as_segments(ids, scope.batch)
        segments.check_as("segment_ids", scope)
        parts.append(segments)
    if (given := options.get("mask")) is not None:
        mask = _masks.as_mask("mask", given)
        mask.check(scope)
        parts.append(
            _masks.map_atoms(lambda x: x.in_sequences(), mask) if scope.is_packed else mask
        )
    return _masks.Intersection.of(*parts)


def _check_drafts_need_no_offset(mask: Mask) -> None:
    """A causal mask would put them at the first keys, and so hide nearly all that they follow."""
    parts = _masks.factors(mask)
    has_tree = any(part.parents_of_drafts() is not None for part in parts)
    if has_tree and any(part.reach()[1] == 0 for part in parts):
        raise ValueError(
            "a tree's queries are the last keys, but is_causal or a window counts them from the "
            "first. Give a query_offset, or leave is_causal out, since a tree is causal already"
        )


def _query_offset(given: object, query: jax.Array) -> Numeric:
    batch = query.shape[:-3]
    offset = _checks.integers("query_offset", given, -INT32_MAX, INT32_MAX)
    if isinstance(offset, jax.Array | np.ndarray) and batch and offset.shape == (*batch, 1):
        offset = offset[..., 0]
    check_per_row("query_offset", offset, batch)
    if isinstance(offset, int) and offset and not isinstance(query, internals.Tracer):
        return np.int32(offset)  # A decoding loop outside jax.jit must not compile at each step.
    return offset


def _on_this_shard(
    call: Call, offsets: shard_axes.Offsets, ring: Hashable, broadcast_dropout: bool
) -> Call:
    """Sees to all that reads b or n, which `jax.shard_map` and the offsets number."""
    terms = call.terms
    visibility = call.visibility
    tensors = call.query, call.key
    # One offset for all rows places a share of the queries. One for each row tells nothing.
    placing = [] if np.ndim(visibility.query_offset) else [visibility.query_offset]
    rows = call.sizes.B if visibility.sequences is None else visibility.sequences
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


def _check_layouts_cover(visibility: Visibility) -> None:
    mask = visibility.mask
    assert visibility.boundaries is not None
    for side, what in zip(Side, ("queries", "keys"), strict=True):
        ends = visibility.boundaries[side]
        given = visibility.paged_lengths if ends is None and side == Side.KEY else ends
        if given is None or not _checks.is_concrete(given):
            continue
        lengths = np.asarray(given) if ends is None else np.diff(np.asarray(given))
        if (longest := lengths.max(initial=0)) > (most := mask.longest_sequence()[side]):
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


def _scale(scale: object, H: int, dtype: DTypeLike) -> Numeric:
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


def _first_id(name: str, offset: object) -> Numeric | None:
    if offset is None:
        return None
    offset = _checks.integers(name, offset, 0, INT32_MAX)
    check_per_row(name, offset, None)
    return offset


def parse_lengths(name: str, lengths: Any, most: int, batch: tuple[int, ...]) -> Numeric | None:
    if lengths is None:
        return None
    lengths = _checks.integers(name, lengths, 0, most)
    check_per_row(name, lengths, batch)
    return np.int32(lengths) if isinstance(lengths, int) else lengths  # So that none recompiles.
