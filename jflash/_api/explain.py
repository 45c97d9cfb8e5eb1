"""`explain`: what `attention` would do with the same arguments."""

import dataclasses
import functools
import math
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, use_abstract_mesh
from jax.typing import ArrayLike

from jflash._api.call import Call, parse
from jflash._api.options import AttentionOptions, Floats, MaskLike, check_names, spelled_out
from jflash._api.serve import as_problem
from jflash._backends.base import Backend, Splitting
from jflash._checks import is_concrete
from jflash._dispatch import devices, reordering
from jflash._dispatch.choose import Request, abstract, choose
from jflash._dispatch.per_device import widened_for
from jflash._dispatch.rehearsal import rehearse
from jflash._jax import internals
from jflash._jax.numbers import ceil_div, is_symbolic
from jflash._problem.key_values import KeyValues
from jflash._problem.problem import Problem
from jflash._problem.visibility import Visibility
from jflash._schedule.boxes import Boxes
from jflash._schedule.walks import TileShape, by_query
from jflash._sizes import Sizes
from jflash._static import StaticFloat


@dataclasses.dataclass(frozen=True)
class Explanation:
    """How one device serves a call's forward pass, without a derivative.

    Tiles are counted for each batch row and each head, and a packed one for each of its heads.

    Attributes:
      implementation: The back end.
      rejected: Why each back end that is tried before it does not serve.
      tiles_visited: The tiles of scores that are computed. None if that depends on an array
        whose values are not known yet.
      tiles_total: The tiles of scores. With a symbolic batch size, both counts are symbolic.
      tile_shape: A tile's rows and keys. A row is for one query of one head. None if the call is
        empty or gathers.
      packed_heads: GQA packing: how many query heads share a tile, and so one read of its keys.
      splitting: Split-KV: how several blocks of a GPU share the keys of one row of tiles. Under
        "stream-K" all take equal spans of the call's tiles, and under "long rows" the rows are cut
        that would keep the others waiting. None if all rows stay whole.
      gathering: "by query" or "by key" if a fine `Selected` mask is served by gathering. The
        counts are then those of the tiles that this avoids. Otherwise None.
    """

    implementation: str
    rejected: dict[str, str]
    tiles_visited: int | None
    tiles_total: int
    tile_shape: tuple[int, int] | None = None
    packed_heads: int = 1
    splitting: Splitting | None = None
    gathering: str | None = None

    def __str__(self) -> str:
        lines = [f"implementation: {self.implementation}"]
        lines += [f"rejected {name}: {reason}" for name, reason in self.rejected.items()]
        if self.tile_shape is not None:
            lines.append("tile shape: {} rows by {} keys".format(*self.tile_shape))
        if self.gathering is not None:
            lines.append(f"gathering: {self.gathering}")
        packing = f"{self.packed_heads} heads" if self.packed_heads > 1 else "none"
        lines += [f"GQA packing: {packing}", f"splitting of the keys: {self.splitting or 'none'}"]
        visited, total = map(_written, (self.tiles_visited, self.tiles_total))
        return "\n".join([*lines, f"tiles visited: {visited} of {total}"])


def _written(count: int | None) -> str:
    if count is None:
        return "a traced number"
    return str(count) if is_symbolic(count) else f"{count:,}"


@spelled_out
def explain(
    query: ArrayLike | jax.ShapeDtypeStruct,
    key: ArrayLike | jax.ShapeDtypeStruct,
    value: ArrayLike | jax.ShapeDtypeStruct | None,
    bias: Floats | None = None,
    mask: MaskLike | None = None,
    *,
    device: str | internals.JaxDevice | None = None,
    return_residual: bool = False,
    return_max_logits: bool = False,
    **options: Unpack[AttentionOptions],
) -> Explanation:
    """Tells which back end `attention` would use, its tiles, and how many it would skip.

    It takes the arguments of `attention`, and raises the same errors, but runs no kernel. Arrays
    may be `jax.ShapeDtypeStruct`s.

    Args:
      device: A `jax.Device`, "cpu", "tpu", or a card's name, such as "H100", "RTX 4090" or a
        `device_kind`. This machine needs neither that card nor the packages of the `cuda` extra.
        The default is the device of the arrays. Traced arrays have none, so for them it is their
        mesh's, or else JAX's default.

    Examples:
      >>> import jax, jflash
      >>> x = jax.ShapeDtypeStruct((1, 4096, 4, 64), "float32")
      >>> report = jflash.explain(x, x, x, is_causal=True)
      >>> report.tiles_visited < report.tiles_total
      True
      >>> jflash.explain(x, x, x, device="A100").implementation
      'triton'
    """
    check_names("explain", options)
    named: Any = {"bias": bias, "mask": mask}
    named |= {"return_residual": return_residual, "return_max_logits": return_max_logits}
    call = parse(query, key, value, options | named)
    if call.symbolic_size:
        raise ValueError(call.symbolic_size)
    arrays = jax.tree.leaves((call.query, call.kv.key, call.kv.value))
    card = devices.device_of(arrays) if device is None else devices.parse_device(device)
    problem = jax.eval_shape(as_problem, abstract(call))
    backend, rejected = choose(Request(call.implementation, problem), card)
    if 0 in call.sizes[:4]:
        return Explanation(backend.name, rejected, 0, 0)
    launch, tile = rehearse(backend, problem)
    visited, total = _count_tiles(backend, call, tile)
    return Explanation(backend.name, rejected, visited, total, *launch)


def _count_tiles(backend: Backend, call: Call, tile: TileShape) -> tuple[int | None, int]:
    # Each symbolic batch size counts as 1, and multiplies the results.
    times = math.prod(filter(is_symbolic, call.query.shape))
    shapes = abstract(call)
    B, T, S, N, *_ = sizes = shapes.sizes
    problem = jax.eval_shape(lambda call: widened_for(backend, as_problem(call).folded()), shapes)
    batch = shapes.query.shape[:-3]
    boxes = reordering.boxes_for(backend, problem, is_training=False)
    total = times * B * N * ceil_div(T, tile.queries) * ceil_div(S, tile.keys)
    if is_symbolic(times) and problem.visibility.varies()[0]:
        return None, total
    if not all(map(is_concrete, jax.tree.leaves((call.visibility, call.first_ids)))):
        return None, total
    # Under a user's `jax.jit` too, and under a mesh of devices that this machine lacks.
    with internals.eval_context(), use_abstract_mesh(AbstractMesh((), ())):
        known = jax.device_get((call.visibility, call.first_ids))
        counts = np.asarray(_counts(tile, boxes, batch, sizes, *known)).sum(2, dtype=np.int64)
    rows = np.minimum(np.arange(B) // tile.batch, len(counts) - 1)
    return times * int(counts[rows].sum()) * (N // counts.shape[1]), total


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _counts(
    tile: TileShape, boxes: Boxes | None, batch: tuple[int, ...], sizes: Sizes, *known: Any
) -> Any:
    problem = stand_in(batch, sizes, *known)
    in_order = problem if boxes is None else reordering.in_boxes(problem, boxes)
    return by_query(in_order, tile).walks.count


def stand_in(
    batch: tuple[int, ...], sizes: Sizes, visibility: Visibility, first_ids: Any = (0, 0)
) -> Problem:
    """What a back end would get, for making schedules under `jax.jit`. Its tensors are zeros."""
    _, T, S, N, K, H, Hv = sizes
    shapes = (T, N, H), (S, K, H), (S, K, Hv)
    query, key, value = (jnp.zeros(batch + shape) for shape in shapes)
    call = Call(query, KeyValues(key, value), StaticFloat(1), visibility, first_ids=first_ids)
    return as_problem(call).folded()
