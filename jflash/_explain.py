"""`explain`: what `attention` would do with the same arguments."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jflash._arguments import Call, parse
from jflash._attention import as_problem, bind
from jflash._backends import choose
from jflash._backends.base import Backend
from jflash._checks import flag, is_concrete
from jflash._problem import Problem, Sizes
from jflash._schedule import TileShape, by_query
from jflash._static import StaticFloat, ceil_div
from jflash._visibility import Visibility


@dataclasses.dataclass(frozen=True)
class Explanation:
    """How a call is served. Tiles are the forward pass's, summed over batch rows and heads.

    Attributes:
      implementation: The back end.
      rejected: Why each back end that is tried before it does not serve.
      tiles_visited: The tiles of scores that are computed. None if that depends on an array
        whose values are not known yet.
      tiles_total: The tiles of scores.
    """

    implementation: str
    rejected: dict[str, str]
    tiles_visited: int | None
    tiles_total: int

    def __str__(self) -> str:
        lines = [f"implementation: {self.implementation}"]
        lines += [f"rejected {name}: {reason}" for name, reason in self.rejected.items()]
        visited = "a traced number" if self.tiles_visited is None else f"{self.tiles_visited:,}"
        return "\n".join([*lines, f"tiles visited: {visited} of {self.tiles_total:,}"])


def explain(query: Any, key: Any, value: Any, *args: Any, **options: Any) -> Explanation:
    """Tells which back end `attention` would use, and how many tiles it would skip.

    It takes the arguments of `attention`, and raises the same errors, but runs no kernel. Arrays
    may be `jax.ShapeDtypeStruct`s.

    Example:
      >>> import jax, jflash
      >>> x = jax.ShapeDtypeStruct((1, 4096, 4, 64), "float32")
      >>> report = jflash.explain(x, x, x, is_causal=True)
      >>> report.tiles_visited < report.tiles_total
      True
    """
    arguments, implementation, return_residual = bind(query, key, value, *args, **options)
    flag("return_residual", return_residual)
    call = parse(**arguments)
    backend, rejected, _ = choose(implementation, call.query, call.key, call.value, call.terms)
    return Explanation(backend.name, rejected, *_count_tiles(backend, call))


def _count_tiles(backend: Backend, call: Call) -> tuple[int | None, int]:
    B, T, S, N, *_ = sizes = call.sizes
    if 0 in (B, T, S, N):
        return 0, 0
    batch = call.query.shape[:-3]
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, jax.typeof(x).dtype), call)
    tile = backend.tile(jax.eval_shape(lambda call: as_problem(call).folded(), shapes))
    total = B * N * ceil_div(T, tile.queries) * ceil_div(S, tile.keys)
    if not all(map(is_concrete, jax.tree.leaves((call.visibility, call.first_ids)))):
        return None, total
    with jax.core.eval_context():  # Under a user's `jax.jit` too.
        known = jax.device_get((call.visibility, call.first_ids))
        counts = np.asarray(_counts(tile, batch, sizes, *known)).sum(2, dtype=np.int64)
    rows = np.minimum(np.arange(B) // tile.batch, len(counts) - 1)
    return int(counts[rows].sum()) * (N // counts.shape[1]), total


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _counts(tile: TileShape, batch: tuple[int, ...], sizes: Sizes, *known: Any) -> Any:
    return by_query(stand_in(batch, sizes, *known), tile).walks.count


def stand_in(
    batch: tuple[int, ...], sizes: Sizes, visibility: Visibility, first_ids: Any = (0, 0)
) -> Problem:
    """What a back end would get, for making schedules under `jax.jit`. Its tensors are zeros."""
    _, T, S, N, K, H, Hv = sizes
    shapes = (T, N, H), (S, K, H), (S, K, Hv)
    query, key, value = (jnp.zeros(batch + shape) for shape in shapes)
    call = Call(query, key, value, StaticFloat(1), visibility, first_ids=first_ids)
    return as_problem(call).folded()
