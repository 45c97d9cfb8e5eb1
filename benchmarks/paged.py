"""One call of attention on a paged cache as data, with its inputs and its true result."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.case import Expected
from benchmarks.selection import Selection

#: What the numbers of a quantised pool are multiplied by, if it has one scale.
SCALE = 1 / 32
#: The layers' caches together are this large if they can be, so that none stays in L2.
_BEYOND_L2 = 2**29
#: A pool is drawn in so many parts, to save memory.
_PARTS = 64
#: So many tokens are checked, and the last tokens of so many sequences.
_CHECKED = 16

Cache: TypeAlias = tuple[jax.Array, jax.Array | None]


class Operands(NamedTuple):
    """Random inputs.

    Attributes:
      query: [tokens, N, H].
      caches: The pools of keys and of values that the layers take in turn, [pages, page, K, H].
        A latent has no pool of values.
      scales: Those of the keys and of the values, if they are stored in one byte.
    """

    query: jax.Array
    caches: list[Cache]
    scales: tuple[jax.Array | None, jax.Array | None]


@dataclasses.dataclass(frozen=True, eq=False)
class Paged:
    """Causal attention in bf16, with N query heads and K key heads of size H.

    Attributes:
      queries: How many of each sequence's last tokens are queries.
      lengths: How many keys each sequence has.
      page: The tokens in a page.
      layers: How many layers one timed call runs. Each one's output is the next one's query,
        except on a latent, whose outputs are too narrow for that.
      storage: The type of the pools.
      has_token_scales: Whether one-byte pools have a scale for each token and head.
      is_quantised: Whether the keys and values are numbers that every storage holds exactly. Calls
        that differ only in their storage then have one true result.
      value_size: Makes the cache a latent, whose first columns are the values.
      softmax_scale: What the logits are multiplied by, if not 1 / sqrt(H).
      selected_keys: How many keys each query sees, if not all. It is for decoding from latents of
        one length.
    """

    queries: np.ndarray
    lengths: np.ndarray
    page: int
    N: int = 32
    K: int = 8
    H: int = 128
    layers: int = 1
    storage: str = "bfloat16"
    has_token_scales: bool = False
    is_quantised: bool = False
    value_size: int | None = None
    softmax_scale: float | None = None
    selected_keys: int = 0

    def __str__(self) -> str:
        tokens = f"{self.queries.sum():,} queries on {self.lengths.sum():,} keys"
        size = f"{self.H}/{self.Hv}" if self.is_latent else self.H
        return f"{tokens}, {self.N}/{self.K} x {size}"

    @property
    def is_latent(self) -> bool:
        return self.value_size is not None

    @property
    def Hv(self) -> int:
        return self.value_size or self.H

    @property
    def is_decoding(self) -> bool:
        return bool((self.queries == 1).all())

    @property
    def has_scales(self) -> bool:
        return self.storage != "bfloat16"

    @property
    def flop(self) -> float:
        """Of one layer."""
        scores = self.queries * (self.selected_keys or self.lengths - (self.queries - 1) / 2)
        return 2 * self.N * (self.H + self.Hv) * float(scores.sum())

    @property
    def cache_bytes(self) -> int:
        """The keys and values that one layer must read."""
        pools = 1 if self.is_latent else 2
        token = pools * self.K * self.H * jnp.dtype(self.storage).itemsize
        return int(self.lengths.sum()) * token

    @property
    def copies(self) -> int:
        """How many caches the layers have between them."""
        return min(self.layers, math.ceil(_BEYOND_L2 / self.cache_bytes))

    @property
    def query_offsets(self) -> np.ndarray:
        return offsets(self.queries)

    @property
    def page_counts(self) -> np.ndarray:
        return -(-self.lengths // self.page)

    @property
    def indices(self) -> np.ndarray:
        """The selected keys, [sequences, 1, 1, count]."""
        (length,) = set(self.lengths.tolist())
        return Selection(self.selected_keys, 1, 1).indices(len(self.lengths), 1, 1, length)

    @functools.cached_property
    def table(self) -> np.ndarray:
        """Each sequence's pages, which lie all over the pool. Unused entries are 0."""
        is_used = np.arange(self.page_counts.max()) < self.page_counts[:, None]
        table = np.zeros(is_used.shape, np.int32)
        table[is_used] = np.random.default_rng(0).permutation(is_used.sum())
        return table

    @functools.cached_property
    def operands(self) -> Operands:
        """They are made once, and all contenders share them."""
        query = _query((int(self.queries.sum()), self.N, self.H))
        part = (math.ceil(self.page_counts.sum() / _PARTS), self.page, self.K, self.H)
        form = part, self.storage, self.is_quantised, self.has_token_scales
        key, key_scale = _pool(1, *form)
        value, value_scale = (None, None) if self.is_latent else _pool(2, *form)
        caches = [(key, value)]
        caches += [jax.tree.map(jnp.copy, caches[0]) for _ in range(self.copies - 1)]
        return jax.block_until_ready(Operands(query, caches, (key_scale, value_scale)))


def offsets(counts: np.ndarray) -> np.ndarray:
    """Where runs of these lengths start, and the last one ends."""
    return np.cumulative_sum(counts, dtype=np.int32, include_initial=True)


@functools.partial(jax.jit, static_argnums=0)
def _query(shape: tuple[int, ...]) -> jax.Array:
    return jax.random.normal(jax.random.key(0), shape).astype(jnp.bfloat16)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _pool(
    seed: int, part: tuple[int, ...], storage: str, is_quantised: bool, has_token_scales: bool
) -> tuple[jax.Array, jax.Array | None]:
    """A pool that stands for standard normal numbers, and its scale."""

    def draw(key: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        numbers = jax.random.normal(key, part)
        if is_quantised:
            # Integers of four significant bits, which e4m3, int8 and bf16 all hold.
            integers = jnp.clip(jnp.round(numbers / SCALE), -120, 120)
            numbers = SCALE * lax.reduce_precision(integers, exponent_bits=8, mantissa_bits=3)
        if storage == "bfloat16":
            return numbers.astype(storage), None
        if not has_token_scales:
            return (numbers / SCALE).astype(storage), None
        is_halved = jax.random.bernoulli(jax.random.fold_in(key, 1), shape=part[:-1])
        scales = jnp.where(is_halved, SCALE / 2, SCALE).astype(jnp.float32)
        return (numbers / scales[..., None]).astype(storage), scales

    parts = lax.map(draw, jax.random.split(jax.random.key(seed), _PARTS))
    pool, scales = jax.tree.map(lambda x: lax.collapse(x, 0, 2), parts)
    has_one_scale = storage != "bfloat16" and not has_token_scales
    return pool, jnp.float32(SCALE) if has_one_scale else scales


def plain_formula(paged: Paged) -> Callable[[], list[Expected]]:
    """The first layer's output for the last group of heads, at tokens all over the batch."""
    assert not paged.has_token_scales
    ends = paged.query_offsets[1:]
    spread = np.linspace(ends[-1] - 1, 0, _CHECKED, endpoint=False).astype(np.int32)
    tokens = np.union1d(spread, ends[:: math.ceil(len(ends) / _CHECKED)] - 1)
    sequences = np.searchsorted(ends, tokens, side="right")
    positions = paged.lengths[sequences] - (ends[sequences] - tokens)
    seen = np.arange(paged.table.shape[1] * paged.page) <= positions[:, None]
    if paged.selected_keys:
        seen[:] = False
        np.put_along_axis(seen, paged.indices[sequences, 0, 0], True, axis=1)
    heads = slice(paged.N - paged.N // paged.K, None)
    scale = SCALE if paged.has_scales else 1
    softmax_scale = paged.softmax_scale or paged.H**-0.5

    def results(query: jax.Array, cache: Cache, *rows: jax.Array) -> jax.Array:
        keys, values = cache

        def attend(row: tuple[jax.Array, ...]) -> jax.Array:
            token, seen, pages = row
            key, value = (
                scale * pool[pages][:, :, -1].reshape(-1, paged.H).astype(jnp.float32)
                for pool in (keys, keys if values is None else values)
            )
            logits = query[token, heads].astype(jnp.float32) @ key.T * softmax_scale
            weights = jax.nn.softmax(logits, where=seen)
            return weights @ value[:, : paged.Hv]

        return lax.map(attend, rows)

    query, caches, _ = paged.operands
    inputs = query, caches[0], tokens, seen, paged.table[sequences]
    with jax.default_matmul_precision("highest"):
        lowered = jax.jit(results).lower(*inputs)
    compiled = lowered.compile({"xla_gpu_autotune_level": 0})

    def expected() -> list[Expected]:
        values = np.full((len(query), paged.N // paged.K, paged.Hv), np.nan, np.float32)
        values[tokens] = compiled(*inputs)
        return [Expected((slice(None), heads), values)]

    return expected
