"""`explain`: what `attention` would do with the same arguments."""

import dataclasses
import inspect
from typing import Any

import jax
import numpy as np

from jflash._arguments import Call, flag, is_concrete, parse
from jflash._attention import attention
from jflash._backends import choose
from jflash._backends.base import Backend
from jflash._schedule import ceil_div
from jflash._static import StaticInt


@dataclasses.dataclass(frozen=True)
class Explanation:
    """How a call is served. Tiles are the forward pass's, summed over batch rows and heads.

    Attributes:
      implementation: The back end.
      rejected: Why each faster back end cannot serve.
      tiles_visited: The tiles of scores that hold a visible score, or lie between two that do.
        None if that depends on an array whose values are not known yet.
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
    bound = inspect.signature(attention).bind(query, key, value, *args, **options)
    bound.apply_defaults()
    arguments = bound.arguments
    flag("return_residual", arguments.pop("return_residual"))
    implementation = arguments.pop("implementation")
    call = parse(**arguments)
    backend, rejected, _ = choose(implementation, call.query, call.key, call.value)
    return Explanation(backend.name, rejected, *_count_tiles(backend, call))


def _count_tiles(backend: Backend, call: Call) -> tuple[int | None, int]:
    B, T, S, N, *_ = sizes = call.sizes
    if 0 in (B, T, S, N):
        return 0, 0
    is_known = all(map(is_concrete, jax.tree.leaves(call.visibility)))
    visibility = jax.tree.map(np.asarray if is_known else lambda _: StaticInt(0), call.visibility)
    schedule = backend.schedule(sizes, visibility)
    tile, counts = schedule.tile, schedule.walks.count.sum(1, dtype=np.int64)
    visited = counts[np.arange(B) // tile.batch].sum() if len(counts) > 1 else B * counts[0]
    total = B * N * ceil_div(T, tile.queries) * ceil_div(S, tile.keys)
    return N * int(visited) if is_known else None, total
