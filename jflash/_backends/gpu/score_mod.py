"""Splits a `score_mod` into tables, which XLA computes, and the part that runs on every score.

Whatever depends only on a query, or only on a key, becomes a table of linear size. Any JAX
operation may stand there, gathers included. Only the rest must be something that a kernel can run.
"""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jflash._functions.closures import Program, hoist, needed, rewired, variables
from jflash._functions.interpreter import floats, is_float, replay, ruled_p, with_floats

#: What a table has a value for. A head's may also depend on the batch row, as the others may.
HEAD, QUERY, KEY = KINDS = "head", "query", "key"
#: Shared memory holds this many tables beside any other terms.
MOST_TABLES = 8

#: The operations that `elementwise` runs, by how it runs them.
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
    """Attributes:
    name: Unique among the tables of all terms.
    kind: One of `KINDS`.
    dtype: As a kernel holds it.
    sources: The places, among the captured arrays, of those that it is made from.
    """

    name: str
    kind: str
    dtype: Any
    sources: frozenset[int] = frozenset()


class Split(NamedTuple):
    """Attributes:
    tables: What `per_score` takes after the score.
    makers: For each kind, a jaxpr from the captured arrays, b, n and a position to its tables.
    per_score: A jaxpr of scalars. It returns the logit, and then its derivatives by the score
      and by each table of floats.
    """

    tables: tuple[Table, ...]
    makers: dict[str, Any]
    per_score: Any


class Unsupported(Exception):
    """Why the kernels cannot run a `score_mod`."""


@functools.lru_cache(maxsize=256)
def split(program: Program) -> Split:
    jaxpr: Any = program.jaxpr
    *captured, score, b, n, i, j = jaxpr.invars
    # What each value depends on. A number is the place of a captured array.
    reads: dict[Any, frozenset[Any]] = {x: frozenset([at]) for at, x in enumerate(captured)}
    names = {score: (QUERY, KEY), b: [HEAD], n: [HEAD], i: [QUERY], j: [KEY]}
    reads |= {x: frozenset(each) for x, each in names.items()}
    per_score, inside = [], {score}
    for equation in jaxpr.eqns:
        inputs = variables(equation.invars)
        found = frozenset().union(*(reads[x] for x in inputs))
        reads |= dict.fromkeys(equation.outvars, found)
        is_constant = not found and inside.issuperset(inputs) and _fault(equation) is None
        if found >= {QUERY, KEY} or is_constant:
            per_score.append(equation)
            inside.update(equation.outvars)
    per_score = needed(per_score, jaxpr.outvars)
    _check(each for each in per_score if each.primitive is not ruled_p or each.params["pulls_back"])

    used = [*(x for each in per_score for x in each.invars), *jaxpr.outvars]
    edge = [x for x in dict.fromkeys(variables(used)) if x not in inside]
    if len(edge) > MOST_TABLES:
        raise Unsupported(f"score_mod brings {len(edge)} values to each score, over {MOST_TABLES}")

    def table(place: int, x: Any) -> Table:
        kind = next((kind for kind in (QUERY, KEY) if kind in reads[x]), HEAD)
        dtype = jnp.float32 if is_float(x.aval) else x.aval.dtype
        sources = frozenset(at for at in reads[x] if isinstance(at, int))
        return Table(f"table {place}", kind, jnp.dtype(dtype), sources)

    tables, makers = tuple(map(table, range(len(edge)), edge)), {}
    for kind in KINDS:
        own = [x for x, each in zip(edge, tables, strict=True) if each.kind == kind]
        inputs = [*captured, b, n, j if kind == KEY else i]
        makers[kind] = rewired(jaxpr, inputs, own, needed(jaxpr.eqns, own))
    both = _with_derivatives(rewired(jaxpr, [score, *edge], jaxpr.outvars, per_score))
    _check(both.eqns)
    return Split(tables, makers, both)


def _with_derivatives(jaxpr: Any) -> Any:
    def both(*inputs: jax.Array) -> list[jax.Array]:
        def logit(varied: list[jax.Array]) -> jax.Array:
            return jnp.asarray(replay(jaxpr, *with_floats(inputs, varied))[0], jnp.float32)

        return jax.tree.leaves(jax.value_and_grad(logit)(floats(inputs)))

    examples = (jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in jaxpr.invars)
    function, _ = hoist(both, *examples)
    if function.captured:
        raise Unsupported("a derivative in score_mod holds an array")
    whole = function.program.jaxpr
    return rewired(whole, whole.invars, whole.outvars, needed(whole.eqns, whole.outvars))


def _check(equations: Iterable[Any]) -> None:
    for equation in equations:
        if fault := _fault(equation):
            raise Unsupported(
                f"score_mod {fault} on each score. The kernels take elementwise operations on "
                "the score, scalars, and vectors indexed by b, n and one of i and j"
            )


def _fault(equation: Any) -> str | None:
    name, types = equation.primitive.name, [x.aval for x in (*equation.invars, *equation.outvars)]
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
    is_odd = {
        "select_n": types[0].dtype != bool,
        "rem": is_float(types[0]),
        "integer_pow": not is_float(types[0]) and equation.params.get("y", 0) < 0,
    }
    if is_odd.get(name) or (name not in COPIES | LOGIC and types[0].dtype == bool):
        return f"runs {name} on {types[0].dtype}"
    return None
