"""Sequences of different lengths, as the arguments of each of the three calls.

The reference gets each sequence as a batch row. All that a call must not read holds NaN, or garbage
where it is an integer: slots, scales and queries that take no part, padding, and table entries.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from jflash._selfcheck.reference import visible
from tests.support import oracle, with_reference

CALLS = "attention", "attention_varlen", "paged_attention"
_GARBAGE = -1, 2**31 - 1, -(2**31), 10**6, 0


class Stored(NamedTuple):
    """Keys or values, [B, S, K, H], and a scale that is None or broadcasts to [B, S, K]."""

    numbers: np.ndarray
    scale: Any = None

    def meaning(self, dtype):
        scale = np.float32(1) if self.scale is None else np.asarray(self.scale, np.float32)
        return (self.numbers.astype(np.float32) * scale[..., None]).astype(dtype)


class Arguments(NamedTuple):
    """For one of `CALLS`. `arrays` has them by name, and `rows` makes batch rows of a result."""

    call: str
    arrays: dict
    rows: Callable


@dataclasses.dataclass(frozen=True)
class Sequences:
    """See `draw`. `options` are those of `with_reference`, for `paged_attention`."""

    query: np.ndarray
    key: Stored
    value: Stored
    queries: np.ndarray
    keys: np.ndarray
    options: dict
    page: int = 16
    padding: int | None = None
    shared: int = 0
    spare_columns: int = 1
    #: Whether `value` is the first columns of `key`, and the call gets only `value_size`.
    is_latent: bool = False

    @property
    def as_batch_rows(self):
        """The options with which `attention` means the same."""
        offset = self.keys - self.queries + self.options.get("query_offset", 0)
        lengths = {"query_seq_lengths": self.queries, "key_value_seq_lengths": self.keys}
        return {"is_causal": True} | self.options | lengths | {"query_offset": offset}

    @functools.cached_property
    def take_part(self):
        """Which queries do, [B, T], and which keys, [B, S]."""
        (B, T, N, _), S = self.query.shape, self.key.numbers.shape[1]
        masking = {name: x for name, x in self.as_batch_rows.items() if name in oracle.MASKING}
        seen = visible(B, T, S, N, **masking)
        return seen.any((1, 3)), seen.any((1, 2))

    @property
    def inputs(self):
        """For the oracle, with the numbers that the keys and values stand for."""
        key, value = (x.meaning(self.query.dtype) for x in (self.key, self.value))
        rows = self.query.shape[:3]
        d_out = with_reference.normal(*rows, value.shape[3], dtype=self.query.dtype)
        return oracle.Inputs(self.query, key, value, d_out, with_reference.normal(*rows))

    @property
    def sides(self):
        """Those that the call gets an array for."""
        return {"key": self.key} | ({} if self.is_latent else {"value": self.value})

    def replace(self, **changes):
        return dataclasses.replace(self, **changes)

    def arguments(self, call):
        return dict(zip(CALLS, (self.dense, self.packed, self.paged), strict=True))[call]()

    def dense(self):
        B, S = self.take_part[1].shape
        query = _placed(self.query, self.take_part[0], self.query.shape[:2], self.take_part[0])
        stored = self._stored(("key", "value"), (B, S), np.nonzero(self.take_part[1]))
        for side, own in self.sides.items():
            if np.shape(own.scale)[1:2] == (1,):
                stored[f"{side}_scale"] = own.scale
        rows = "query_offset", "query_seq_lengths", "key_value_seq_lengths"
        integers = {name: self.as_batch_rows[name] for name in rows}
        return Arguments("attention", {"query": query} | stored | integers, np.asarray)

    def packed(self):
        cu_q, cu_k = _boundaries(self.queries), _boundaries(self.keys)
        b, j = np.nonzero(self.take_part[1])
        stored = self._stored(("key", "value"), (cu_k[-1] + 5,), cu_k[b] + j)
        arrays = {"query": self._packed_query(), "cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k}
        return Arguments("attention_varlen", arrays | stored, self._unpacked)

    def paged(self):
        """The pages are shuffled. The first and the last are in no use, as clipping reads those."""
        B, S = self.take_part[1].shape
        columns = -(-S // self.page) + self.spare_columns
        owners = np.arange(B * columns).reshape(B, columns)
        owners[:, : self.shared // self.page] = owners[0, : self.shared // self.page]
        b, j = np.nonzero(self.take_part[1])
        column, slot = np.divmod(j, self.page)
        in_use, ranks = np.unique(owners[b, column], return_inverse=True)
        random = np.random.default_rng(0)
        pages = 1 + random.permutation(len(in_use))[ranks]
        table = random.choice([*_GARBAGE, len(in_use) + 2], (B, columns)).astype(np.int32)
        table[b, column] = pages
        slots = len(in_use) + 2, self.page
        arrays = self._stored(("key_pages", "value_pages"), slots, (pages, slot))
        for side, own in self.sides.items():
            if np.shape(own.scale)[1:2] == (1,):  # One for each sequence becomes one for each page.
                arrays[f"{side}_scale"] = np.fmax.reduce(arrays[f"{side}_scale"], 1, keepdims=True)
        arrays |= {"query": self._packed_query(), "page_table": table}
        arrays |= {"key_value_seq_lengths": self.keys}
        if self.padding is not None:
            arrays["cu_seqlens_q"] = _boundaries(self.queries)
        return Arguments("paged_attention", arrays, self._unpacked)

    def _stored(self, names, shape, places):
        """The keys and values that take part, and their scales, at these places of new arrays."""
        used = self.take_part[1]
        arrays = dict.fromkeys(names)
        for name, (side, (numbers, scale)) in zip(names, self.sides.items(), strict=False):
            arrays[name] = _placed(numbers, used, shape, places)
            if np.ndim(scale) == 3:
                by_token = np.broadcast_to(scale, (*used.shape, scale.shape[2]))
                scale = _placed(by_token, used, shape, places)
            if scale is not None:
                arrays[f"{side}_scale"] = scale
        return arrays

    def _packed_query(self):
        starts = _boundaries(self.queries)
        b, t = np.nonzero(self.take_part[0])
        tokens = starts[-1] + (self.padding or 0)
        return _placed(self.query, self.take_part[0], (tokens,), starts[b] + t)

    def _unpacked(self, x):
        """An output or lse as batch rows. It checks the results of the padding, which it drops."""
        x = np.asarray(x)
        of_padding = 0 if x.ndim == 3 else -np.inf
        count = self.queries.sum()
        assert len(x) == count + (self.padding or 0)
        np.testing.assert_array_equal(x[count:].astype(np.float64), of_padding, "padding")
        rows = np.full((*self.query.shape[:2], *x.shape[1:]), of_padding, x.dtype)
        rows[np.arange(rows.shape[1]) < self.queries[:, None]] = x[:count]
        return rows

    def function(self, call, implementation, **more):
        """From `Arguments.arrays` to the output and lse."""
        options = {"is_causal": True} | self.options | more
        if "mask" in options:
            options["mask"] = options["mask"].mask
        if paired := options.get("score_mod"):
            options["score_mod"] = with_reference.closure(paired, paired.arrays)
        options |= {"return_residual": True, "implementation": implementation}
        if self.is_latent:
            options["value_size"] = self.value.numbers.shape[-1]
        return lambda arrays: getattr(jflash, call)(**options | arrays)

    def run(self, arguments, implementation, **more):
        """The output and lse as batch rows, with all arrays traced, and those of the mask too."""
        arrays = arguments.arrays
        if "mask" in self.options:
            arrays = arrays | {"mask": self.options["mask"].mask}
        results = jax.jit(self.function(arguments.call, implementation, **more))(arrays)
        return [arguments.rows(x) for x in results]

    def assert_accurate(self, results, implementation=None, spoiled=(), **how):
        """The accuracy guarantee. The queries of the sequences `spoiled` must have NaN instead."""
        options = self.as_batch_rows
        options.pop("batch_invariant", None)
        results = [np.array(x) for x in results]
        queries = self.queries.copy()
        for b in spoiled:
            for x, of_padding in zip(results, (0, -np.inf), strict=True):
                assert np.isnan(x[b, : queries[b]]).all(), f"sequence {b}"
                x[b, : queries[b]] = of_padding
            queries[b] = 0
        options["query_seq_lengths"] = queries
        key, value = (x.meaning(np.float32) for x in (self.key, self.value))
        unrounded = self.inputs._replace(key=key, value=value)
        oracle.assert_accurate(results, self.inputs, unrounded=unrounded, **options, **how)

    def check(self, implementation, call="paged_attention", **more):
        if implementation == "hopper" and self.key.numbers.itemsize != self.value.numbers.itemsize:
            pytest.skip("the Hopper back end takes 8 bits only for both keys and values")
        results = self.run(self.arguments(call), implementation, **more)
        self.assert_accurate(results, implementation, **more)


def assert_same_bits(got, want):
    """For two pairs of an output and lse."""
    for name, *both in zip(("out", "lse"), got, want, strict=True):
        bits = (np.asarray(x).view(f"u{x.dtype.itemsize}") for x in both)
        np.testing.assert_array_equal(*bits, err_msg=name)


def _boundaries(lengths):
    return np.cumsum([0, *lengths], dtype=np.int32)


def _placed(x, chosen, shape, places):
    array = np.full((*shape, *x.shape[2:]), 127 if x.dtype == np.int8 else np.nan, x.dtype)
    array[places] = x[chosen]
    return array


def quantised(x, dtype, scale, seed=0):
    """Roughly `x` in 8 bits. `scale` is None, a number, or says what the scales differ by.

    That is a string of the letters b (the sequence), s (the token, with b) and k (the head).
    """
    if dtype is None:
        return Stored(x)
    B, S, K, _ = x.shape
    x = x.astype(np.float32)
    if isinstance(scale, str):
        sizes = zip("bsk", (B, S, K), strict=True)
        shape = {"": (), "k": (K,)}.get(scale, [n if axis in scale else 1 for axis, n in sizes])
        typical = max(np.abs(x).max(), 1e-30) / 127
        factors = np.random.default_rng(seed).uniform(1, 3, shape)
        scale = np.asarray(typical * factors, np.float32)
    x = x / np.asarray(1 if scale is None else scale, np.float32)[..., None]
    x, limits = (x.round(), jnp.iinfo(dtype)) if dtype == jnp.int8 else (x, jnp.finfo(dtype))
    return Stored(x.clip(float(limits.min), float(limits.max)).astype(dtype), scale)


def draw(
    dtype,
    options=(),
    *,
    keys,
    queries=None,
    padding=3,
    stored=(None, None),
    scales=(None, None),
    page=16,
    shared=0,
    spare_columns=1,
    latent=False,
    change=lambda inputs: inputs,
    **shape,
):
    """Random sequences.

    Args:
      dtype: That of the queries.
      options: As in `Sequences`.
      keys, queries: How many each sequence has. None gives it one query, and gives
        `paged_attention` no boundaries.
      padding: The tokens after the last boundary.
      stored, scales: For the keys and for the values, the arguments of `quantised`.
      page: The page size.
      shared: How many first keys all sequences have in common. They share the full pages of those.
      spare_columns: The table's columns beyond those of the longest sequence.
      latent: Whether the values are the keys' first Hv columns.
      change: Makes the `oracle.Inputs` harder.
      **shape: N, K, H, Hv and the seed, as for `oracle.draw`.
    """
    if queries is None:
        queries, padding = [1] * len(keys), None
    queries, keys = np.array(queries, np.int32), np.array(keys, np.int32)
    sizes = {"B": len(keys), "T": max(queries.max(), 1), "S": max(keys.max(), 1)}
    inputs = change(oracle.draw(dtype, **sizes, **shape))
    key, value = map(quantised, inputs[1:3], stored, scales, (0, 1))
    for x in jax.tree.leaves((key, value)) if shared else ():
        if np.ndim(x) >= 3:
            x[:, :shared] = x[:1, :shared]
    if latent:
        value = Stored(key.numbers[..., : value.numbers.shape[-1]], key.scale)
    layout = page, padding, shared, spare_columns, latent
    return Sequences(inputs.query, key, value, queries, keys, dict(options), *layout)
