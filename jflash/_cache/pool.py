"""The pages that hold keys or values, and the scales of those in 8 bits."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import auto_axes
from jax.typing import ArrayLike

from jflash._cache.ledger import PageCopies, TokenMoves
from jflash._problem.key_values import QUANTISED


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pool:
    """The keys or the values of one layer, or of all layers with their pages end to end.

    Attributes:
      pages: [layers * pages, page size, K, head size].
      scales: [layers * pages, page size, K], if each token has its own, or if the pages are
        integers, which cannot be NaN.
      fixed_scales: [layers, K], if the user gave them.
    """

    pages: jax.Array
    scales: jax.Array | None = None
    fixed_scales: jax.Array | None = None

    def scale_of(self, layer: jax.Array | int) -> jax.Array | None:
        """As `paged_attention` takes it."""
        return self._fixed_scale(layer) if self.scales is None else self.scales

    def _fixed_scale(self, layer: jax.Array | int) -> jax.Array | None:
        return None if self.fixed_scales is None else take(self.fixed_scales, layer)

    @jax.jit
    def written(self, slots: jax.Array, tokens: jax.Array, layer: jax.Array | int) -> "Pool":
        """With tokens [n, K, head size] in these slots. A negative slot takes nothing."""
        if self.pages.dtype not in QUANTISED:
            return Pool(_put(self.pages, slots, tokens))
        stored, scales = _quantised(tokens, self.pages.dtype, self._fixed_scale(layer))
        return dataclasses.replace(
            self,
            pages=_put(self.pages, slots, stored),
            scales=None if self.scales is None else _put(self.scales, slots, scales),
        )


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class FirstColumns:
    """Stands for the values' pools in a cache of latents, whose keys begin with the values."""

    size: int


@functools.partial(jax.jit, static_argnames="pages")
def rearranged(pools: Any, copies: PageCopies, moves: TokenMoves | None, pages: int) -> Any:
    """A pytree of pools after the copies and then the moves, in each layer of `pages` pages."""

    def each_array(function: Callable[[jax.Array], jax.Array], pools: Any) -> Any:
        def of_pool(pool: Pool) -> Pool:
            scales = None if pool.scales is None else function(pool.scales)
            return Pool(function(pool.pages), scales, pool.fixed_scales)

        return jax.tree.map(of_pool, pools, is_leaf=lambda x: isinstance(x, Pool))

    def copy(number: jax.Array, pools: Any) -> Any:
        source, target = copies.sources[number], copies.targets[number]
        return each_array(lambda x: _with_page_copied(x, source, target, pages), pools)

    # A gather would have to move a page for each sequence, although as a rule none needs one.
    pools = lax.fori_loop(np.int32(0), copies.total, copy, pools)
    if moves is None or not moves.sources.size:
        return pools
    return each_array(lambda x: _with_tokens_moved(x, moves, pages), pools)


def _quantised(
    tokens: jax.Array, dtype: Any, scale: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """The numbers to store, and their scale. Unless it is given, the largest fills the range."""
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    largest = float((jnp.iinfo if is_integer else jnp.finfo)(dtype).max)
    tokens = tokens.astype(jnp.float32)
    if scale is None:
        scale = jnp.maximum(jnp.abs(tokens).max(-1) / largest, np.finfo(np.float32).tiny)
    scale = jnp.broadcast_to(scale, tokens.shape[:-1])
    # A cast that overflows gives NaN in float8_e4m3fn.
    scaled = (tokens / scale[..., None]).clip(-largest, largest)
    if not is_integer:
        return scaled.astype(dtype), scale
    return jnp.round(scaled).astype(dtype), jnp.where(jnp.isnan(tokens).any(-1), np.nan, scale)


def _keeping_sharding(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """For a result that is sharded like the first argument. Explicit axes lack rules for these."""

    @functools.wraps(function)
    def wrapped(x: jax.Array, *rest: Any) -> jax.Array:
        sharding = jax.typeof(x).sharding
        if axes := sharding.mesh.explicit_axes:
            return auto_axes(function, axes=axes, out_sharding=sharding)(x, *rest)
        return function(x, *rest)

    return wrapped


def take(x: jax.Array, index: ArrayLike) -> jax.Array:
    """`x[index]`, where the index is clipped and the later axes keep their sharding."""
    x = jnp.asarray(x)
    sharding = jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes:
        return x.at[index].get(mode="clip")
    spec = jax.P(*[None] * np.ndim(index), *sharding.spec[1:])
    return x.at[index].get(mode="clip", out_sharding=sharding.update(spec=spec))


@_keeping_sharding
def _put(pages: jax.Array, slots: jax.Array, tokens: jax.Array) -> jax.Array:
    page_size = pages.shape[1]
    page = jnp.where(slots < 0, len(pages), slots // page_size)
    return pages.at[page, slots % page_size].set(tokens, mode="drop")


def _with_page_copied(x: jax.Array, source: jax.Array, target: jax.Array, pages: int) -> jax.Array:
    first_pages = np.arange(0, len(x), pages, dtype=np.int32)
    # Fused with the write, the read would make XLA copy the whole pool.
    read = lax.optimization_barrier(take(x, first_pages + source))
    return _keeping_sharding(lambda x, at, new: x.at[at].set(new))(x, first_pages + target, read)


def _with_tokens_moved(x: jax.Array, moves: TokenMoves, pages: int) -> jax.Array:
    slots = len(x) * x.shape[1]
    first_slots = np.arange(0, slots, pages * x.shape[1], dtype=np.int32)[:, None]
    sources, targets = (jnp.where(at < 0, -1, first_slots + at[None]).ravel() for at in moves)
    read = lax.optimization_barrier(take(x.reshape(slots, *x.shape[2:]), sources))
    return _put(x, targets, read)
