"""`masks.plot`: a picture of a mask and of its tile schedule."""

import functools
import textwrap
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash import _checks, _masks
from jflash._api.explain import stand_in
from jflash._api.options import MaskLike
from jflash._jax.numbers import INT32_MAX, ceil_div
from jflash._masks.dense import heads_of, key_heads
from jflash._masks.rules import Scope
from jflash._problem.visibility import Visibility
from jflash._schedule.conditions import Rows
from jflash._schedule.walks import TileShape, by_query_on_grid
from jflash._sizes import Sizes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: A longer side is sampled at this many evenly spaced tokens.
_PIXELS = 1024
_SKIPPED, _HIDDEN, _VISIBLE, _FULL = range(4)
_COLOURS = {_SKIPPED: "#ffffff", _HIDDEN: "#fde3c0", _VISIBLE: "#e8820c", _FULL: "#2a6fb0"}


def plot(
    mask: MaskLike,
    query_length: int | None = None,
    key_length: int | None = None,
    *,
    tile: int | tuple[int, int] = 128,
    batch: int = 0,
    head: int = 0,
    query_offset: int = 0,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draws a mask, with the tiles that a kernel takes whole, masks and skips. It needs Matplotlib.

    Args:
      mask: One of `jflash.masks`, or booleans that broadcast to [B, N, T, S].
      query_length: T. The default is what the mask's arrays say.
      key_length: S. The default is what the mask's arrays say, or else T.
      tile: The queries and keys in a tile, or one int for both.
      batch: The batch row to draw.
      head: The head to draw.
      query_offset: The position of query 0 among the keys.
      ax: The Matplotlib axes to draw on. The default is a new figure's.

    Returns:
      The axes.
    """
    try:
        from matplotlib import colors, patches, pyplot
    except ImportError as error:
        raise ImportError("masks.plot needs Matplotlib, which jflash[plot] installs") from error
    mask = _masks.as_mask("mask", mask)
    if not all(map(_checks.is_concrete, jax.tree.leaves(mask))):
        raise TypeError("mask must hold concrete arrays to be drawn")
    B, N, T, S = _implied_sizes(mask)
    if query_length is None and T is None:
        raise ValueError(f"query_length must be given, as {mask} fits any length")
    S = None if S == T else S  # A square mask stays square at the length that is given.
    T = _checks.static_int("query_length", T if query_length is None else query_length, 1)
    S = _checks.static_int("key_length", (S or T) if key_length is None else key_length, 1)
    batch = _checks.static_int("batch", batch, 0, B - 1 if B else INT32_MAX)
    head = _checks.static_int("head", head, 0, N - 1 if N else INT32_MAX)
    N = N or head + 1
    sizes = Sizes(B or batch + 1, T, S, N, key_heads([*_masks.atoms(mask)], N), 1, 1)
    mask.check(Scope((sizes.B,), sizes))
    visibility = Visibility(
        jax.device_get(mask), _checks.static_int("query_offset", query_offset, -INT32_MAX)
    )
    shape = TileShape(*_checks.pair("tile", tile))
    pixels, walks = jax.device_get(_picture(visibility, sizes, shape, batch, head))

    ax = pyplot.subplots(layout="constrained")[1] if ax is None else ax
    palette = colors.ListedColormap(list(_COLOURS.values()))
    ax.imshow(pixels, palette, vmin=0, vmax=3, extent=(0, S, T, 0), interpolation_stage="rgba")
    if max(T // shape.queries, S // shape.keys) <= 64:
        ax.hlines(range(0, T, shape.queries), 0, S, "grey", linewidths=0.3)
        ax.vlines(range(0, S, shape.keys), 0, T, "grey", linewidths=0.3)
    visited, masked = walks.count.sum(dtype=np.int64), walks.masked.sum(dtype=np.int64)
    total = len(walks.count) * ceil_div(S, shape.keys)
    legend = {
        _FULL: f"{visited - masked:,} full",
        _VISIBLE: f"{masked:,} masked",
        _SKIPPED: f"{total - visited:,} skipped",
    }
    handles = [patches.Patch(fc=_COLOURS[kind], ec="grey", label=x) for kind, x in legend.items()]
    ax.legend(
        handles=handles,
        loc="upper center",
        bbox_to_anchor=(0.5, -0.16),
        ncols=3,
        fontsize="small",
        frameon=False,
        handlelength=1,
        columnspacing=1,
    )
    ax.set(xlabel="key", ylabel="query", aspect="equal" if 0.25 <= T / S <= 4 else "auto")
    ax.set_title(textwrap.shorten(repr(mask), 200), fontsize="small", wrap=True)
    return ax


def _implied_sizes(mask: _masks.Mask) -> list[Any]:
    """B, N, T and S, each None unless an array fixes it. A layout only suggests T and S."""
    parts = sorted(_masks.atoms(mask), key=lambda part: part.grain() is not None)
    shapes = [shape for part in parts for shape in part.shapes()]
    sizes = [((1,) * 4 + shape)[-4:] for shape in shapes]
    B, _, T, S = (next((x[axis] for x in sizes if x[axis] != 1), None) for axis in range(4))
    return [B, max(heads_of(parts), default=None), T, S]


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _picture(visibility: Visibility, sizes: Sizes, tile: TileShape, batch: int, head: int) -> Any:
    """Each pixel's colour, and the walks."""
    schedule = by_query_on_grid(stand_in((sizes.B,), sizes, visibility), tile)
    queries, keys = (
        ((np.arange(count) + 0.5) * (length / count)).astype(np.int32)
        for length in sizes.lengths
        for count in [min(length, _PIXELS)]
    )
    rows = Rows(*jnp.ix_(np.array([batch]), np.array([head]), queries))
    walks, words = jax.tree.map(lambda x: rows.pick(x)[0, 0, 0], (schedule.walks, schedule.words))
    steps = jnp.arange(ceil_div(sizes.S, tile.keys), dtype=jnp.int32)

    def kinds(row: Any) -> jax.Array:
        visited = schedule.encoding.tile(lambda i: words[row, i], steps)
        visited = jnp.where(steps < walks.count[row], visited, len(steps))
        kind = jnp.where(steps < walks.masked[row], _HIDDEN, _FULL)
        return jnp.zeros_like(kind).at[visited].set(kind, mode="drop")[keys // tile.keys]

    def column(key: jax.Array) -> jax.Array:
        return schedule.sees(rows, key // tile.keys, tile.keys)[0, 0, :, key % tile.keys]

    pixels = jax.vmap(kinds)(queries // tile.queries)
    return jnp.where((pixels == _HIDDEN) & lax.map(column, keys).T, _VISIBLE, pixels), walks
