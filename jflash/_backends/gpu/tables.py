"""The score terms' values for each head, query and key, which XLA computes for the kernels."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._backends.base import sum_like
from jflash._backends.gpu.score_mod import HEAD, KEY, KINDS, QUERY, Table, split
from jflash._functions.closures import only_where, over_axes, widened
from jflash._functions.interpreter import is_float, replay
from jflash._functions.ordered_scatter import in_fixed_order
from jflash._problem.problem import Gradients, Problem
from jflash._problem.terms import Terms, captured_name
from jflash._problem.visibility import per_row

_FLOAT, _WORD = np.dtype(np.float32), np.dtype(np.uint32)
SIDES = QUERY, KEY
#: Dropout's words for queries and for keys.
WORDS = tuple([f"{kind} word {i}" for i in range(2)] for kind in SIDES)


def of(terms: Terms) -> list[Table]:
    """All that a tile's logits and dropout need, apart from the scale and a matrix of bias."""
    tables = []
    if terms.bias is not None and not terms.has_matrix_bias:
        *_, T, S = terms.bias.shape
        tables.append(Table("bias", QUERY if T > 1 else KEY if S > 1 else HEAD, _FLOAT))
    if terms.slopes is not None:
        tables += [
            Table("slopes", HEAD, _FLOAT),
            Table("i", QUERY, _FLOAT),
            Table("j", KEY, _FLOAT),
        ]
    if terms.score_mod is not None:
        tables += split(terms.score_mod.program).tables
    if terms.dropout is not None:
        tables += [
            Table(x, kind, _WORD) for kind, two in zip(SIDES, WORDS, strict=True) for x in two
        ]
    return tables


def values(problem: Problem, side: int, lengths: tuple[int, int]) -> dict[str, jax.Array]:
    """Each table as [B or 1, N or 1, tokens or 1], for this many queries and keys.

    Where sequences are packed, a head's values are those of each query (side 0) or key (side 1).
    """
    terms, found = problem.terms, {}
    at = list(map(problem.coordinates, (0, 1), lengths))
    if terms.bias is not None and not terms.has_matrix_bias:
        found["bias"] = terms.bias.reshape(*terms.bias.shape[:2], -1)
    if terms.slopes is not None:
        first = per_row(problem.visibility.key_offset)  # Positions from here are exact in float32.
        found |= {"slopes": terms.slopes[..., None], "i": at[0][2] - first, "j": at[1][2] - first}
    if terms.score_mod is not None:
        for kind in KINDS:
            found |= _made(terms, kind, at[side if kind == HEAD else SIDES.index(kind)])
    if terms.dropout is not None:
        for i, names in enumerate(WORDS):
            found |= dict(zip(names, terms.dropout.words(i, *at[i]), strict=True))
    return {table.name: jnp.asarray(found[table.name], table.dtype) for table in of(terms)}


def as_words(table: jax.Array, length: int) -> jax.Array:
    """Its bits as int32, with its last token's repeated up to `length`."""
    x = jnp.pad(table, ((0, 0), (0, 0), (0, length - table.shape[2])), "edge")
    return x.astype(jnp.int32) if x.dtype == bool else lax.bitcast_convert_type(x, jnp.int32)


def _made(terms: Terms, kind: str, at: Any, matters: Any = None) -> dict[str, jax.Array]:
    """`score_mod`'s tables of one kind."""
    assert terms.score_mod is not None
    parts = split(terms.score_mod.program)
    names, maker = [x.name for x in parts.tables if x.kind == kind], parts.makers[kind]

    def one(captured: Any, matters: Any, *at: jax.Array) -> list[jax.Array]:
        if matters is None:
            return replay(maker, *captured, *at, safely=True)
        return only_where(matters, maker, *captured, *at, along=("", "", "t"))

    # A table has one batch row, head or token unless the function tells them apart.
    used = {id(x) for x in (*maker.outvars, *(x for each in maker.eqns for x in each.invars))}
    at = (x if id(y) in used else x[:1, :1, :1] for x, y in zip(at, maker.invars[-3:], strict=True))
    found = over_axes(one, 3, shared=1)(terms.score_mod.captured, matters, *at) if names else []
    return dict(zip(names, found, strict=True))


def wanted(problem: Problem) -> list[Table]:
    """Those that lead to a gradient that is wanted."""

    def is_wanted(table: Table) -> bool:
        names = {table.name, *map(captured_name, table.sources)}
        return is_float(table) and not names.isdisjoint(problem.wanted)

    return list(filter(is_wanted, of(problem.terms)))


def pull_back(problem: Problem, sums: dict[str, jax.Array]) -> Gradients:
    """The terms' gradients from those of the `wanted` tables, each [B, N, tokens]."""
    terms, arrays, found = problem.terms, problem.arrays(), {}
    if "bias" in sums:
        like = terms.bias.reshape(*terms.bias.shape[:2], -1)
        found["bias"] = sum_like(sums["bias"], like).reshape(terms.bias.shape)
    if "slopes" in sums:
        found["slopes"] = sum_like(sums["slopes"].sum(2), terms.slopes)

    def made(captured: Gradients) -> dict[str, jax.Array]:
        tables: dict[str, jax.Array] = {}
        for kind in KINDS:
            own = [x.name for x in wanted(problem) if x.kind == kind and x.sources]
            if own:
                side, matters = int(kind == KEY), jnp.stack([sums[x] != 0 for x in own]).any(0)
                at = problem.coordinates(side, problem.sizes[1 + side])
                every = _made(terms.with_arrays(jax.tree.map(widened, captured)), kind, at, matters)
                tables |= {name: every[name].astype(jnp.float32) for name in own}
        return tables

    names = set(problem.wanted) - {"bias", "slopes", "sinks"}
    function: Callable[[Any], Any]
    tables, function = jax.vjp(made, {name: arrays[name] for name in names})
    function = in_fixed_order(function) if problem.reproducible else function
    return found | function({name: sums[name] for name in tables})[0]
