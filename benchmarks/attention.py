"""One call of attention as data, which each peer translates into a call of its own."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.arrays import normal
from benchmarks.case import Pass, Unsupported
from benchmarks.selection import Selection

if TYPE_CHECKING:
    import torch

#: Mask functions are written once, for the arrays of both JAX and torch.
Tensor: TypeAlias = "jax.Array | torch.Tensor"
#: Whether query i of head n in batch row b sees key j.
Sees: TypeAlias = "Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]"

#: Caches smaller than this could stay in L2, so each layer gets its own.
_L2_BOUND = 2**27


class Shape(NamedTuple):
    """B rows of T queries and S keys, with N query heads and K key heads of size H."""

    B: int
    T: int
    S: int
    N: int
    K: int
    H: int
    Hv: int
    dtype: str = "bfloat16"

    @classmethod
    def of(
        cls,
        B: int,
        T: int,
        N: int,
        H: int,
        *,
        S: int = 0,
        K: int = 0,
        Hv: int = 0,
        dtype: str = "bfloat16",
    ) -> "Shape":
        """Unless they are given, S is T, K is N and Hv is H."""
        return cls(B, T, S or T, N, K or N, H, Hv or H, dtype)

    @property
    def of_operands(self) -> list[tuple[int, ...]]:
        """The shapes of the query, the key, the value and the output."""
        B, T, S, N, K, H, Hv, _ = self
        return [(B, T, N, H), (B, S, K, H), (B, S, K, Hv), (B, T, N, Hv)]

    def __str__(self) -> str:
        keys = f" on {self.S:,} keys" if self.S != self.T else ""
        heads = f"{self.N}/{self.K}" if self.K != self.N else self.N
        size = f"{self.H}/{self.Hv}" if self.Hv != self.H else self.H
        return f"{self.B:,} x {self.T:,}{keys}, {heads} x {size}"


class Layout(NamedTuple):
    """Which square blocks of the scores are seen: [rows, columns], or that for each head."""

    blocks: np.ndarray
    size: int


class Grid(NamedTuple):
    """Tokens in row-major order, which see a window around them. It shifts inward at an edge."""

    shape: tuple[int, ...]
    window: tuple[int, ...]

    def sees(self, b: Tensor, n: Tensor, i: Tensor, j: Tensor) -> Tensor:
        inside = []
        for axis, (extent, size) in enumerate(zip(self.shape, self.window, strict=True)):
            stride = math.prod(self.shape[axis + 1 :])
            start = (i // stride % extent - size // 2).clip(0, extent - size)
            place = j // stride % extent
            inside.append((start <= place) & (place < start + size))
        return functools.reduce(operator.and_, inside)

    def __str__(self) -> str:
        return " in ".join(" x ".join(map(str, sizes)) for sizes in (self.window, self.shape))


def bucket(i: jax.Array, j: jax.Array) -> jax.Array:
    """T5's 16 buckets to each side: 8 single distances, and 8 that widen up to 128."""
    distance = abs(i - j)
    # Powers of 2 lie on edges, where rounding must not decide.
    steps = jnp.log(jnp.maximum(distance, 8) / 8) / math.log(128 / 8) * 8 + 1e-4
    far = jnp.minimum(8 + steps.astype(jnp.int32), 15)
    return jnp.where(distance < 8, distance, far) + jnp.where(j > i, 16, 0)


class Operands(NamedTuple):
    """Random inputs, as [batch, tokens, heads, head size].

    Attributes:
      value: None for a latent.
      caches: The keys and values that a decoding step's layers take in turn.
    """

    query: jax.Array
    key: jax.Array
    value: jax.Array
    d_out: jax.Array
    bias: jax.Array | None
    caches: list[tuple[jax.Array, jax.Array]]

    @property
    def qkv(self) -> tuple[jax.Array, ...]:
        return self.query, self.key, self.value

    @property
    def qkv_and_d_out(self) -> list[jax.Array]:
        return [*self.qkv, self.d_out]


@dataclasses.dataclass(frozen=True, eq=False)
class Attention:
    """A shape and its options. The masks combine by "and".

    A peer names the options that it serves, so it refuses a new one until it learns it.

    Attributes:
      window: How many keys a query sees before itself, and after.
      global_tokens: So many first tokens see and are seen beyond the window.
      lengths: Of each batch row, whose other tokens are padding.
      cache_lengths: Makes this a step of decoding: the queries are the last tokens of caches of
        these lengths, and causal. Each layer's output is the next one's query.
      documents: Segment ids, [B, T]. Negative ones are padding.
      key_mask: [B, S].
      selection: Blocks of keys for each query. The queries are the last tokens.
      is_latent: Whether the values are the keys' first Hv columns.
      bias: Whether there is one, [1, N, T, S], with its gradient.
      bucket_biases: [N, 32], for T5's buckets of distances.
      sinks: [N], with their gradient.
      precision: Of products in float32.
      layers: How many layers share the masks in one timed call.
      is_scanned: Whether JAX runs those as the steps of a loop.
      source: The attention whose operands it shares, if any.
    """

    shape: Shape
    causal: bool = False
    window: tuple[int, int] | None = None
    global_tokens: int = 0
    lengths: np.ndarray | None = None
    cache_lengths: np.ndarray | None = None
    documents: np.ndarray | None = None
    layout: Layout | None = None
    key_mask: np.ndarray | None = None
    grid: Grid | None = None
    selection: Selection | None = None
    is_latent: bool = False
    bias: bool = False
    soft_cap: float = 0
    slopes: np.ndarray | None = None
    learned_slopes: bool = False
    bucket_biases: np.ndarray | None = None
    learned_buckets: bool = False
    sinks: np.ndarray | None = None
    dropout: float = 0
    reproducible: bool = False
    precision: str = "highest"
    layers: int = 1
    is_scanned: bool = False
    source: "Attention | None" = None

    def but(self, **changes: object) -> "Attention":
        """The same operands with other options, for another contender in the same case."""
        return dataclasses.replace(self, source=self, **changes)  # type: ignore[arg-type]

    @property
    def options(self) -> list[str]:
        """The names of the masks and terms in use."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        used = [name for name, x in values.items() if isinstance(x, np.ndarray) or x]
        others = "shape", "precision", "layers", "is_scanned", "source"
        return [name for name in used if name not in others]

    def refuse_all_but(self, *served: str) -> None:
        if others := [name for name in self.options if name not in served]:
            raise Unsupported(f"it is not called with {', '.join(others)}")

    def flop(self, which: Pass) -> float:
        """Of one layer, without the padding. Only causal masks and selections are counted."""
        B, T, S, N, _, H, Hv, _ = self.shape
        if self.cache_lengths is not None:
            scores = T * float(self.cache_lengths.sum())
        elif self.lengths is not None:
            scores = np.square(self.lengths, dtype=float).sum()
        else:
            scores = B * T * S
        if self.causal:
            scores /= 2
        if self.selection:
            scores = B * self.selection.scores(T, S)
        # The backward pass has three products over H (the scores, dQ and dK), and two over Hv.
        forward, backward = H + Hv, 3 * H + 2 * Hv
        products = {"forward": forward, "backward": backward, "both": forward + backward}
        return 2 * N * scores * products[which]

    @property
    def cache_bytes(self) -> int:
        """What one layer of a decoding step must read."""
        if self.cache_lengths is None:
            return 0
        shape = self.shape
        token = shape.K * (shape.H + shape.Hv) * jnp.dtype(shape.dtype).itemsize
        return int(self.cache_lengths.sum()) * token

    @property
    def indices(self) -> np.ndarray:
        """The selected blocks, [B, K, runs of queries, count]."""
        assert self.selection
        return self.selection.indices(self.shape.B, self.shape.K, self.shape.T, self.shape.S)

    def with_layout(self) -> "Attention":
        """The same, with a layout in place of any selection."""
        if self.selection is None:
            return self
        B, _, S, N, K, *_ = self.shape
        size = self.selection.width
        if B > 1 or self.selection.height != size:
            raise Unsupported("it takes only square blocks that all batch rows share")
        blocks = (self.indices[0, ..., None] == np.arange(S // size)).any(-2)
        return self.but(selection=None, layout=Layout(blocks.repeat(N // K, 0), size))

    def mask_function(self, on_device: Callable[[np.ndarray], Tensor]) -> Sees:
        """All masks as one function. `on_device` makes an array of the framework that calls it."""
        assert self.selection is None, "it would be too slow as a function"
        tests: list[Sees] = [self.grid.sees] if self.grid else []
        if self.causal:
            tests.append(lambda b, n, i, j: j <= i)
        if self.window:
            left, right = self.window
            first = self.global_tokens

            def is_near(b: Tensor, n: Tensor, i: Tensor, j: Tensor) -> Tensor:
                inside = (i - j <= left) & (j - i <= right)
                return inside | (i < first) | (j < first) if first else inside

            tests.append(is_near)
        if self.lengths is not None:
            lengths = on_device(self.lengths)
            tests.append(lambda b, n, i, j: (i < lengths[b]) & (j < lengths[b]))
        if self.cache_lengths is not None:
            offsets = on_device(self.cache_lengths - self.shape.T)
            tests.append(lambda b, n, i, j: j <= i + offsets[b])
        if self.documents is not None:
            ids = on_device(self.documents)
            tests.append(lambda b, n, i, j: (ids[b, i] == ids[b, j]) & (ids[b, i] >= 0))
        if self.layout:
            blocks = on_device(self.layout.blocks)
            size = self.layout.size
            if blocks.ndim == 2:
                tests.append(lambda b, n, i, j: blocks[i // size, j // size])
            else:
                tests.append(lambda b, n, i, j: blocks[n, i // size, j // size])
        if self.key_mask is not None:
            key_mask = on_device(self.key_mask)
            tests.append(lambda b, n, i, j: key_mask[b, j])

        def sees(b: Tensor, n: Tensor, i: Tensor, j: Tensor) -> Tensor:
            seen = tests[0](b, n, i, j) if tests else j >= 0
            for test in tests[1:]:
                seen = seen & test(b, n, i, j)
            return seen

        return sees

    def document_offsets(self) -> np.ndarray:
        """Where the documents start and the last one ends, with all rows laid end to end.

        Padding between two rows counts as a document.
        """
        assert self.documents is not None
        is_start = np.diff(self.documents, prepend=-2) != 0
        if is_start.sum() > sum(len(np.unique(row)) for row in self.documents):
            raise Unsupported("it takes only documents that are contiguous")
        end = np.flatnonzero(self.documents >= 0)[-1] + 1
        return np.append(np.flatnonzero(is_start.ravel()[:end]), end).astype(np.int32)

    @functools.cached_property
    def operands(self) -> Operands:
        """They are made once, and all contenders share them."""
        if self.source:
            return self.source.operands
        shape = self.shape
        query, key, value, d_out = (
            normal(seed, sizes, shape.dtype) for seed, sizes in enumerate(shape.of_operands)
        )
        if self.is_latent:
            value = None
        if self.key_mask is not None:
            # The contenders differ on rows that see no key, and no loss reads those.
            d_out *= self.key_mask.any(1)[:, None, None, None]
        bias = normal(4, (1, shape.N, shape.T, shape.S), shape.dtype) if self.bias else None
        caches = [(key, value)]
        if self.cache_lengths is not None and key.nbytes < _L2_BOUND:
            caches += [(key.copy(), value.copy()) for _ in range(self.layers - 1)]
        return jax.block_until_ready(Operands(query, key, value, d_out, bias, caches))

    @functools.cached_property
    def tangents(self) -> tuple[jax.Array, ...]:
        """Random directions for the query, the key and the value, which all contenders share."""
        shapes = enumerate(self.shape.of_operands[:3], 5)
        return jax.block_until_ready(tuple(normal(*each, self.shape.dtype) for each in shapes))


def decoding_step(
    decode: Callable[..., Tensor],
    query: Tensor,
    caches: Sequence[tuple[Tensor, "Tensor | None"]],
    layers: int,
) -> list[Tensor]:
    """Layers that wait for each other, as in a model. It gives the first and the last output."""
    outs = []
    for layer in range(layers):
        query = decode(query, *caches[layer % len(caches)])
        outs.append(query)
    return outs[:1] + outs[1:][-1:]
