"""The score terms' values for each head, query and key, which XLA computes for the kernels.

Both kinds of GPU kernel load whatever `of` lists, and sum the gradients of whatever `wanted` lists.
So a new term adds its tables to `of`, `values` and `pull_back`, and its arithmetic to the kernels.
A `score_mod` may also have tables along diagonals, which `diagonals` lays out.
"""

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jflash._backends.base import sum_like
from jflash._backends.gpu.score_mod import DIAGONAL, HEAD, KEY, KINDS, QUERY, Table, split
from jflash._functions.closures import only_where, over_axes, widened
from jflash._functions.interpreter import is_float, replay
from jflash._functions.ordered_scatter import in_fixed_order
from jflash._jax.internals import Jaxpr
from jflash._jax.numbers import Numeric, bits_of
from jflash._problem.problem import Gradients, Problem
from jflash._problem.terms import Terms, captured_name
from jflash._problem.visibility import per_row
from jflash._sizes import Side

_FLOAT = np.dtype(np.float32)
_WORD = np.dtype(np.uint32)
#: The kind of table that each `Side` indexes.
SIDES = QUERY, KEY
#: For each `Side`, the names of dropout's two random words.
WORDS = tuple([f"{kind} word {i}" for i in range(2)] for kind in SIDES)


def of(terms: Terms) -> list[Table]:
    """All that a tile's logits and dropout need, but the scale, a matrix of bias and diagonals."""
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
        tables += [x for x in split(terms.score_mod.program).tables if x.kind != DIAGONAL]
    if terms.dropout is not None:
        tables += [Table(name, SIDES[side], _WORD) for side in Side for name in WORDS[side]]
    return tables


def of_diagonals(terms: Terms) -> list[Table]:
    if terms.score_mod is None:
        return []
    return [x for x in split(terms.score_mod.program).tables if x.kind == DIAGONAL]


def diagonals_read_b(terms: Terms) -> bool:
    assert terms.score_mod is not None
    return _reads(split(terms.score_mod.program).makers[DIAGONAL])[0]


def at_distances(problem: Problem, b: Numeric, distance: Numeric) -> dict[str, jax.Array]:
    """Each of `of_diagonals` at these b and i - j, as [B or 1, N or 1, distances]."""
    found = _of_score_mod(problem.terms, DIAGONAL, (b, problem.head_ids[..., None], distance))
    return {x.name: jnp.asarray(found[x.name], x.dtype) for x in of_diagonals(problem.terms)}


def side_of(kind: str, row_side: Side) -> Side:
    """Whose tokens index a table of this kind, in a kernel whose rows are `row_side`.

    In packed sequences b differs from token to token, and so may a table for heads. It then goes
    along the kernel's rows.
    """
    return row_side if kind == HEAD else Side(SIDES.index(kind))


def values(problem: Problem, side: Side, lengths: tuple[int, int]) -> dict[str, jax.Array]:
    """Each table as [B or 1, N or 1, tokens or 1].

    `side` is that of the kernel's rows, and `lengths` are how many queries and keys it loads.
    """
    terms = problem.terms
    coordinates = [problem.coordinates(each, lengths[each]) for each in Side]
    found = {}
    if terms.bias is not None and not terms.has_matrix_bias:
        found["bias"] = terms.bias.reshape(*terms.bias.shape[:2], -1)
    if terms.slopes is not None:
        # Counted from the first key, positions stay small enough to be exact in float32.
        first = per_row(problem.visibility.key_offset)
        found["slopes"] = terms.slopes[..., None]
        found["i"], found["j"] = (position - first for _, _, position in coordinates)
    if terms.score_mod is not None:
        for kind in KINDS:
            found |= _of_score_mod(terms, kind, coordinates[side_of(kind, side)])
    if terms.dropout is not None:
        for each in Side:
            words = terms.dropout.words(each, *coordinates[each])
            found |= dict(zip(WORDS[each], words, strict=True))
    return {table.name: jnp.asarray(found[table.name], table.dtype) for table in of(terms)}


def of_tangents(problem: Problem, tangents: Gradients) -> dict[Table, jax.Array]:
    """The tangents of the tables that have one, each under `tangent_name`."""
    return {
        table._replace(name=tangent_name(table.name)): x.reshape(*x.shape[:2], -1).astype(_FLOAT)
        for table in of(problem.terms)
        if (x := tangents.get(table.name)) is not None
    }


def tangent_name(name: str) -> str:
    return f"tangent of {name}"


def as_words(table: jax.Array, length: int) -> jax.Array:
    """A table's bits as int32, with its last token's repeated up to `length`."""
    x = jnp.pad(table, ((0, 0), (0, 0), (0, length - table.shape[2])), "edge")
    return x.astype(jnp.int32) if x.dtype == bool else bits_of(x, jnp.int32)


def wanted(problem: Problem) -> list[Table]:
    """The tables that lead to a gradient that is wanted."""

    def is_wanted(table: Table) -> bool:
        names = {table.name, *map(captured_name, table.sources)}
        return is_float(table) and not names.isdisjoint(problem.wanted)

    return list(filter(is_wanted, [*of(problem.terms), *of_diagonals(problem.terms)]))


def need_row_sums(problem: Problem) -> bool:
    """Whether the `wanted` tables need the reduction kernel along queries, which then makes dQ."""
    return any(problem.has_all_keys or x.kind != DIAGONAL for x in wanted(problem))


def pull_back(problem: Problem, sums: dict[str, jax.Array], of_diagonals: Gradients) -> Gradients:
    """The terms' gradients.

    Args:
      problem: The call.
      sums: The gradients of the `wanted` tables, each [B, N, tokens], but none along diagonals.
      of_diagonals: What those add, as `pulled_back` gives it. It is empty without any.
    """
    terms = problem.terms
    found = {}
    if "bias" in sums:
        like = terms.bias.reshape(*terms.bias.shape[:2], -1)
        found["bias"] = sum_like(sums["bias"], like).reshape(terms.bias.shape)
    if "slopes" in sums:
        found["slopes"] = sum_like(sums["slopes"].sum(2), terms.slopes)
    sides = {x.kind: side_of(x.kind, Side.QUERY) for x in of(terms) if x.sources and x.name in sums}
    lengths = problem.sizes.lengths
    coordinates = {kind: problem.coordinates(x, lengths[x]) for kind, x in sides.items()}
    arrays = problem.arrays()
    for name, x in pulled_back(problem, sums, coordinates).items():
        found[name] = (x + of_diagonals[name] if of_diagonals else x).astype(arrays[name].dtype)
    return found


def learned_captures(problem: Problem) -> Gradients:
    """The wanted arrays that `score_mod` captures, in dtypes that can sum their gradients."""
    arrays = problem.arrays()
    count = len(problem.terms.score_mod.captured) if problem.terms.score_mod else 0
    names = [name for name in map(captured_name, range(count)) if name in problem.wanted]
    return {name: widened(arrays[name]) for name in names}


def pulled_back(
    problem: Problem, sums: dict[str, jax.Array], coordinates: Mapping[str, Sequence[Numeric]]
) -> Gradients:
    """The gradients of `learned_captures`, from those of the tables of some kinds.

    For each of those kinds, `coordinates` has the b, n and position at which its sums stand.
    """

    def make_tables(captured: Gradients) -> dict[str, jax.Array]:
        tables: dict[str, jax.Array] = {}
        for kind, at in coordinates.items():
            own = [x.name for x in wanted(problem) if x.kind == kind and x.sources]
            matters = jnp.stack([sums[name] != 0 for name in own]).any(0)
            every = _of_score_mod(problem.terms.with_arrays(captured), kind, at, matters)
            tables |= {name: every[name].astype(jnp.float32) for name in own}
        return tables

    pull: Callable[[dict[str, jax.Array]], tuple[Gradients]]
    tables, pull = jax.vjp(make_tables, learned_captures(problem))
    if problem.reproducible:
        pull = in_fixed_order(pull)
    (gradients,) = pull({name: sums[name] for name in tables})
    return gradients


def _of_score_mod(
    terms: Terms, kind: str, coordinates: Sequence[Numeric], matters: jax.Array | None = None
) -> dict[str, jax.Array]:
    """`score_mod`'s tables of one kind, at these b, n and positions.

    Where `matters` is False, a token adds exactly 0 to the gradients, even if its own
    derivative is NaN.
    """
    assert terms.score_mod is not None
    parts = split(terms.score_mod.program)
    names = [x.name for x in parts.tables if x.kind == kind]
    if not names:
        return {}
    maker = parts.makers[kind]

    def one(
        captured: Sequence[jax.Array], matters: jax.Array | None, *at: jax.Array
    ) -> list[jax.Array]:
        if matters is None:
            return replay(maker, *captured, *at, safely=True)
        return only_where(matters, maker, *captured, *at, along=("", "", "t"))

    # A table has one batch row, head or token unless the function tells them apart.
    pairs = zip(coordinates, _reads(maker), strict=True)
    at = (x if is_read else x[:1, :1, :1] for x, is_read in pairs)
    found = over_axes(one, 3, shared=1)(terms.score_mod.captured, matters, *at)
    return dict(zip(names, found, strict=True))


def _reads(maker: Jaxpr) -> list[bool]:
    """Whether it reads b, n and the position."""
    used = {id(x) for x in (*maker.outvars, *(x for each in maker.eqns for x in each.invars))}
    return [id(x) in used for x in maker.invars[-3:]]
