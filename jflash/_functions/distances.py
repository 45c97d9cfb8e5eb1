"""Finds the values in a `score_mod` that depend on i and j only through i - j.

Those are the values that stay the same when both positions move on by one. An integer that is
affine in the positions then moves by a constant, its *slope*: 1 for i, 2 for i + j, and 0 for
i - j. The analysis follows slopes through the function. It may miss a value of slope 0, but as long
as no sum overflows, it takes no other for one.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._functions.closures import Program, needed, rewired, variables
from jflash._functions.interpreter import ruled_p
from jflash._jax.internals import Jaxpr, JaxprEqn, Literal, Var

#: A value that takes at most this many of these operations is made sooner than it is loaded.
FEW_OPERATIONS = 5
_QUICK = {
    *("add", "sub", "mul", "neg", "abs", "max", "min", "convert_element_type", "select_n"),
    *("lt", "le", "gt", "ge", "eq", "ne", "and", "or", "xor", "not", "square"),
}
_COPIES = {"copy", "stop_gradient", "broadcast_in_dim", "reshape", "squeeze"}
#: Integers of a steeper slope are not ordered, as in a hash they would overflow.
_STEEPEST = 16


def worth_a_table(jaxpr: Jaxpr, runs: Callable[[JaxprEqn], bool] = lambda _: True) -> list[Var]:
    """The last values of slope 0 on the way to the result, other than those that are quick.

    There are none unless all are single numbers.

    Args:
      jaxpr: Its last inputs are the score, b, n, i and j.
      runs: Whether an equation can run on each score at all.
    """
    slopes, reading_both = _slopes(jaxpr, score=jaxpr.invars[-5])
    equations = needed(jaxpr.eqns, jaxpr.outvars)
    on_scores = [each for each in equations if each.outvars[0] in reading_both]

    def is_quick(x: Var) -> bool:
        steps = [each for each in needed(on_scores, [x]) if each.primitive.name not in _COPIES]
        are_quick = all(each.primitive.name in _QUICK for each in steps)
        return are_quick and len(steps) <= FEW_OPERATIONS and all(map(runs, steps))

    used = [x for each in equations if slopes[each.outvars[0]] != 0 for x in each.invars]
    last = [
        x
        for x in dict.fromkeys(variables([*used, *jaxpr.outvars]))
        if slopes[x] == 0 and x in reading_both
    ]
    if not all(map(_is_number, last)):
        return []
    return [x for x in last if not is_quick(x)]


def goes_by_distance(jaxpr: Jaxpr) -> bool:
    """Whether a mask function reads i and j, and only their difference."""
    slopes, reading_both = _slopes(jaxpr, score=None)
    (result,) = jaxpr.outvars
    return isinstance(result, Var) and result in reading_both and slopes[result] == 0


class DistanceCut(NamedTuple):
    """A `score_mod` in two parts.

    Attributes:
      maker: From `maker_of`.
      rest: From the captured arrays, the maker's results and the arguments to the result.
    """

    maker: Jaxpr
    rest: Jaxpr


@functools.lru_cache(maxsize=256)
def cut_of(program: Program) -> DistanceCut | None:
    """At the values that are `worth_a_table`, or None if there are none."""
    jaxpr = program.jaxpr
    if not (tabled := worth_a_table(jaxpr)):
        return None
    inputs = [*jaxpr.invars[:-5], *tabled, *jaxpr.invars[-5:]]
    equations = needed(given(jaxpr.eqns, tabled), jaxpr.outvars)
    return DistanceCut(maker_of(jaxpr, tabled), rewired(jaxpr, inputs, jaxpr.outvars, equations))


def maker_of(jaxpr: Jaxpr, tabled: list[Var]) -> Jaxpr:
    """A jaxpr from the captured arrays, b, n and i - j to these values."""
    *captured, _, b, n, i, j = jaxpr.invars
    start = jax.make_jaxpr(positions_at)(np.int32(0)).jaxpr
    names: dict[Any, Var] = dict(zip(start.outvars, (i, j), strict=True))

    def renamed(atoms: Iterable[Any]) -> list[Any]:
        return [names.get(x, x) if isinstance(x, Var) else x for x in atoms]

    first = [x.replace(invars=renamed(x.invars), outvars=renamed(x.outvars)) for x in start.eqns]
    inputs = [*captured, b, n, *start.invars]
    return rewired(jaxpr, inputs, tabled, needed([*first, *jaxpr.eqns], tabled))


def positions_at(distance: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The i and the j that stand for all with this i - j.

    Neither is negative, as `i - window` would then overflow for the largest window.
    """
    i = lax.max(distance, np.int32(0))
    return i, lax.sub(i, distance)


def given(equations: Iterable[JaxprEqn], tabled: list[Var]) -> list[JaxprEqn]:
    """The equations without those that make these values."""
    return [each for each in equations if set(tabled).isdisjoint(each.outvars)]


def _slopes(jaxpr: Jaxpr, score: Var | None) -> tuple[dict[Var, int | None], set[Var]]:
    """Each variable's, and which variables are made from both positions, its last two inputs."""
    *_, i, j = jaxpr.invars
    slopes: dict[Var, int | None] = {x: None if x is score else 0 for x in jaxpr.invars}
    slopes |= {i: 1, j: 1}
    positions = {i: {i}, j: {j}}
    for equation in jaxpr.eqns:
        operands = [slopes[x] if isinstance(x, Var) else 0 for x in equation.invars]
        read = set().union(*(positions.get(x, ()) for x in variables(equation.invars)))
        slopes |= dict.fromkeys(equation.outvars, _slope(equation, operands, len(read) == 2))
        positions |= dict.fromkeys(equation.outvars, read)
    return slopes, {x for x, read in positions.items() if len(read) == 2}


def _slope(equation: JaxprEqn, operands: list[Any], reads_both: bool) -> int | None:
    """That of an equation's results, or None if they have none."""
    name = equation.primitive.name
    if None in operands:
        return None
    if reads_both and equation.primitive is ruled_p and equation.params["pulls_back"]:
        return None  # The user's rule need not be linear, so it must get each score's cotangent.
    if not any(operands):
        return 0
    first, last = operands[0], operands[-1]
    source = _dtype(equation.invars[-1])
    is_signed = jnp.issubdtype(source, jnp.signedinteger)
    can_order = is_signed and len(set(operands)) == 1 and abs(first) <= _STEEPEST
    match name:
        case _ if name in _COPIES and len(operands) == 1:
            return first
        case "add":
            return first + last
        case "sub":
            return first - last
        case "neg":
            return -first
        case "mul":
            factors = [int(x.val) for x in equation.invars if isinstance(x, Literal)]
            return (first + last) * factors[0] if factors else None
        case "convert_element_type":
            target = _dtype(equation.outvars[0])
            is_exact = is_signed and abs(first) <= _STEEPEST
            is_wide = jnp.issubdtype(target, jnp.integer) and target.itemsize >= 4
            return first if is_wide and (is_exact or target.itemsize <= source.itemsize) else None
        case "max" | "min" | "clamp" if can_order:
            return first
        case "lt" | "le" | "gt" | "ge" if can_order:
            return 0
        case "eq" | "ne" if first == last:
            return 0
        case "select_n" if first == 0 and len(set(operands[1:])) == 1:
            return last
    return None


def _dtype(atom: Any) -> Any:
    return atom.aval.dtype


def _is_number(atom: Any) -> bool:
    return not atom.aval.shape and not jnp.issubdtype(_dtype(atom), jax.dtypes.extended)
