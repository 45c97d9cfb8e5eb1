"""Splits a `score_mod` into tables, which XLA computes, and the part that runs on every score.

Whatever depends only on a query, only on a key, or only on their distance becomes a table of linear
size. Any JAX operation may stand there, gathers included. Only the rest must be something that a
kernel can run.
"""

import contextlib
import functools
from collections.abc import Iterable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jflash._functions import distances
from jflash._functions.closures import Program, hoist, needed, rewired, variables
from jflash._functions.interpreter import floats, is_float, replay, ruled_p, with_floats
from jflash._jax.internals import Jaxpr, JaxprEqn, Literal, ShapedArray, Var

#: What a table has a value for. Any may also differ by batch row and by head.
HEAD, QUERY, KEY = KINDS = "head", "query", "key"
#: One more kind, with a value for each i - j. The kernels load it in another way.
DIAGONAL = "diagonal"
#: Shared memory holds this many tables beside any other terms.
MOST_TABLES = 8

#: The operations that a kernel can run on each score, by how it runs them.
COPIES = {"copy", "stop_gradient", "broadcast_in_dim", "reshape", "squeeze"}
LOGIC = {"and", "or", "xor", "not", "eq", "ne", "select_n", "convert_element_type"}
ARITHMETIC = {
    *("add", "add_any", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "clamp"),
    *("lt", "le", "gt", "ge", "square", "one_minus_square", "integer_pow"),
    *("exp", "exp2", "logistic", "sqrt", "rsqrt"),
}
FROM_LIBRARY = {"tanh", "log", "log1p", "expm1", "pow", "sin", "cos", "erf", "floor", "ceil"}
_DTYPES = {"float32", "bfloat16", "float16", "int32", "uint32", "bool"}


class Table(NamedTuple):
    """An array of a score term with one value for each head, query, key or diagonal.

    Attributes:
      name: Unique among the tables of all terms.
      kind: One of `KINDS`, or `DIAGONAL`.
      dtype: As a kernel holds it.
      sources: The positions, among the arrays that `score_mod` captures, of those that it is made
        from.
      is_position: Whether it is the i or the j that `score_mod` is given.
    """

    name: str
    kind: str
    dtype: np.dtype
    sources: frozenset[int] = frozenset()
    is_position: bool = False


class Split(NamedTuple):
    """A `score_mod` in two parts: logit = per_score(score, *tables).

    Attributes:
      tables: What `per_score` takes after the score.
      makers: For each kind, a jaxpr from the captured arrays, b, n and a position to its tables.
        That for `DIAGONAL` takes i - j as its position.
      per_score: A jaxpr of scalars. It returns the logit, and then its derivatives by the score
        and by each table of floats.
    """

    tables: tuple[Table, ...]
    makers: dict[str, Jaxpr]
    per_score: Jaxpr

    @property
    def only_adds(self) -> bool:
        """Whether its derivative by the score is the constant 1."""
        return is_one(self.per_score.outvars[1])

    @property
    def only_adds_diagonals(self) -> bool:
        """Whether it adds floats along diagonals to the score, and does no more."""
        names = {each.primitive.name for each in self.per_score.eqns}
        are_diagonal = all(x.kind == DIAGONAL for x in self.tables)
        are_ones = all(map(is_one, self.per_score.outvars[1:]))
        return are_diagonal and are_ones and names <= {"add", "convert_element_type", *COPIES}


class Unsupported(Exception):
    """Why the kernels cannot run a `score_mod`."""


@functools.lru_cache(maxsize=256)
def split(program: Program) -> Split:
    """Cuts the function where its values come to depend on the query and the key apart.

    Raises:
      Unsupported: If the kernels cannot run the part after the cut.
    """
    jaxpr = program.jaxpr
    by_distance = distances.worth_a_table(jaxpr, lambda each: _fault(each) is None)
    try:
        return _split(jaxpr, by_distance)
    except Unsupported:  # Without them, there may be fewer tables.
        with contextlib.suppress(Unsupported):
            return _split(jaxpr, [])
        raise


def _split(jaxpr: Jaxpr, by_distance: list[Var]) -> Split:
    """With tables along diagonals for these values."""
    *captured, score, b, n, i, j = jaxpr.invars
    # What each value depends on: some of `KINDS`, and the positions of some captured arrays.
    reads: dict[Var, frozenset[str | int]] = {x: frozenset([at]) for at, x in enumerate(captured)}
    kinds = {score: [QUERY, KEY], b: [HEAD], n: [HEAD], i: [QUERY], j: [KEY]}
    reads |= {x: frozenset(each) for x, each in kinds.items()}
    per_score = []
    in_kernel = {score}
    for equation in jaxpr.eqns:
        inputs = variables(equation.invars)
        found: frozenset[str | int] = frozenset().union(*(reads[x] for x in inputs))
        reads |= dict.fromkeys(equation.outvars, found)
        # A constant that the kernel can make itself need not take up a table.
        is_constant = not found and in_kernel.issuperset(inputs) and _fault(equation) is None
        if found >= {QUERY, KEY} or is_constant:
            per_score.append(equation)
            in_kernel.update(equation.outvars)
    per_score = needed(distances.given(per_score, by_distance), jaxpr.outvars)
    in_kernel.difference_update(by_distance)
    _check(each for each in per_score if each.primitive is not ruled_p or each.params["pulls_back"])

    # The values that cross the cut become the tables.
    used = [*(x for each in per_score for x in each.invars), *jaxpr.outvars]
    edge = [x for x in dict.fromkeys(variables(used)) if x not in in_kernel]
    if len(edge) > MOST_TABLES:
        raise Unsupported(f"score_mod brings {len(edge)} values to each score, over {MOST_TABLES}")

    def table(number: int, x: Var) -> Table:
        kind = next((kind for kind in (QUERY, KEY) if kind in reads[x]), HEAD)
        kind = DIAGONAL if x in by_distance else kind
        dtype = jnp.float32 if is_float(x.aval) else _type_of(x).dtype
        sources = frozenset(at for at in reads[x] if isinstance(at, int))
        return Table(f"table {number}", kind, jnp.dtype(dtype), sources, x is i or x is j)

    tables = tuple(table(number, x) for number, x in enumerate(edge))
    makers = {}
    for kind in KINDS:
        own = [x for x, each in zip(edge, tables, strict=True) if each.kind == kind]
        inputs = [*captured, b, n, j if kind == KEY else i]
        makers[kind] = rewired(jaxpr, inputs, own, needed(jaxpr.eqns, own))
    makers[DIAGONAL] = distances.maker_of(jaxpr, [x for x in edge if x in by_distance])
    both = _with_derivatives(rewired(jaxpr, [score, *edge], jaxpr.outvars, per_score))
    _check(both.eqns)
    return Split(tables, makers, both)


def _with_derivatives(jaxpr: Jaxpr) -> Jaxpr:
    """A jaxpr that also returns the derivatives by each input of floats."""

    def both(*inputs: jax.Array) -> list[jax.Array]:
        def logit(varied: list[jax.Array]) -> jax.Array:
            return jnp.asarray(replay(jaxpr, *with_floats(inputs, varied))[0], jnp.float32)

        return jax.tree.leaves(jax.value_and_grad(logit)(floats(inputs)))

    examples = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in map(_type_of, jaxpr.invars))
    function, _ = hoist(both, *examples)
    if function.captured:
        raise Unsupported("a derivative in score_mod holds an array")
    whole = function.program.jaxpr
    return rewired(whole, whole.invars, whole.outvars, needed(whole.eqns, whole.outvars))


def is_one(x: Var | Literal) -> bool:
    return isinstance(x, Literal) and bool(x.val == 1)


def _type_of(x: Var | Literal) -> ShapedArray:
    return cast(ShapedArray, x.aval)


def _check(equations: Iterable[JaxprEqn]) -> None:
    for equation in equations:
        if fault := _fault(equation):
            raise Unsupported(
                f"score_mod {fault} on each score. The kernels take elementwise operations on "
                "the score, scalars, and vectors indexed by b, n and one of i, j and i - j"
            )


def _fault(equation: JaxprEqn) -> str | None:
    """Why a kernel cannot run an equation, as a verb phrase, or None if it can."""
    name = equation.primitive.name
    types = [_type_of(x) for x in (*equation.invars, *equation.outvars)]
    dtypes = {x.dtype.name for x in types}
    if name in ("gather", "dynamic_slice"):
        return "does a general gather"
    if equation.primitive is ruled_p:
        return "calls a jax.custom_vjp"
    if any(x.shape for x in types):
        return f"runs {name} on arrays"
    if name not in COPIES | LOGIC | ARITHMETIC | FROM_LIBRARY:
        return f"runs {name}"
    if other := dtypes - _DTYPES:
        return f"computes in {min(other)}"
    has_wrong_dtype = {
        "select_n": types[0].dtype != bool,
        "rem": is_float(types[0]),
        "integer_pow": not is_float(types[0]) and equation.params.get("y", 0) < 0,
    }
    if has_wrong_dtype.get(name) or (name not in COPIES | LOGIC and types[0].dtype == bool):
        return f"runs {name} on {types[0].dtype}"
    return None
