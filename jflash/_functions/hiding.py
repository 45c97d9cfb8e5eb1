"""Finds where a `score_mod` returns -inf whatever the score, so that it acts as a mask.

The analysis follows the usual ways to write that: `where(seen, score, -inf)`, and the sum with such
a term or with a captured table. It may miss others, but it never takes a score for hidden that is
not.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._functions.closures import MOVES, Hoisted, Program, needed, rewired
from jflash._functions.interpreter import is_float, replay
from jflash._jax import internals

#: The result of each is -inf if one of this many first operands is.
_PASS_ON = {"add": 2, "min": 2, "sub": 1, "convert_element_type": 1, "copy": 1}


def shown_by(score_mod: Hoisted) -> Hoisted | None:
    """A mask function of (b, n, i, j), or None if the `score_mod` does not look like a mask."""
    jaxpr = score_mod.program.jaxpr
    count = len(score_mod.captured)
    inputs: Any = jaxpr.invars
    types = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in inputs]
    score = types.pop(count)

    def shown(*others: jax.Array) -> list[jax.Array]:
        tracker = _Tracker(inputs[count], inputs[:count])
        arguments = *others[:count], np.zeros((), score.dtype), *others[count:]
        (result,) = replay(jaxpr, *arguments, step=tracker.step, deep=False)
        hidden = tracker.is_hidden(jaxpr.outvars[0], result)
        return [] if hidden is None else [jnp.logical_not(hidden)]

    traced = jax.make_jaxpr(shown)(*types).jaxpr
    if not traced.outvars:
        return None
    part = rewired(traced, traced.invars, traced.outvars, needed(traced.eqns, traced.outvars))
    return Hoisted(score_mod.captured, Program("shown", part, ("shown", score_mod.program)))


class _Tracker:
    """Follows a replay.

    Attributes:
      by_score: For each variable that depends on the score, whether it is -inf whatever that is.
        None stands for never.
      suspects: Those of the other variables that are worth comparing with -inf.
    """

    def __init__(self, score: Any, captured: list[Any]) -> None:
        self.by_score: dict[Any, Any] = {score: None}
        self.suspects = {x for x in captured if is_float(x.aval)}

    def is_hidden(self, atom: internals.Var | internals.Literal, value: Any) -> Any:
        if not isinstance(atom, internals.Var):
            return np.True_ if np.all(value == -np.inf) else None
        return value == -np.inf if atom in self.suspects else self.by_score.get(atom)

    def step(
        self, equation: internals.JaxprEqn, operands: list[Any], usual: Callable[..., Any]
    ) -> list[Any]:
        name = equation.primitive.name
        atoms = equation.invars
        results = equation.outvars
        hidden = list(map(self.is_hidden, atoms, operands))
        depends = [isinstance(x, internals.Var) and x in self.by_score for x in atoms]
        may_hide = any(x is not None for x in hidden) and all(is_float(x.aval) for x in results)
        if not any(depends):
            if name == "log" or (may_hide and name in {*_PASS_ON, *MOVES, "select_n"}):
                self.suspects.update(results)
            return usual(operands)

        found = None
        if may_hide and name == "select_n" and not depends[0]:
            found = lax.select_n(operands[0], *(False if x is None else x for x in hidden[1:]))
        elif may_hide and (
            sources := [x for x in hidden[: _PASS_ON.get(name, 0)] if x is not None]
        ):
            found = functools.reduce(operator.or_, sources)
        self.by_score.update(dict.fromkeys(results, found))
        return usual(operands)
