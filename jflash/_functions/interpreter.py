"""Evaluates a user's traced function equation by equation, on whatever mesh its arguments have.

JAX's own evaluation keeps the mesh of the trace.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jflash._jax import internals
from jflash._jax.opaque import safe_operands
from jflash._jax.sharding import vary_alike

#: Primitives that only say where an array lives, and those that only call a jaxpr.
_PLACEMENTS = {"pvary", "reshard", "sharding_constraint", "device_put"}
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}

#: `step(equation, operands, usual)` gives an equation's results. `usual(operands)` is the default.
Step = Callable[[Any, list[Any], Callable[[list[Any]], list[Any]]], list[Any]]

#: A function with a derivative of the user's own. Its parameters are two programs of its operands.
#: `rule` also takes tangents, or with `pulls_back` cotangents, of those that are floats.
ruled_p = internals.Primitive("ruled")
ruled_p.multiple_results = True
ruled_p.def_abstract_eval(lambda *_, types, **__: types)


def replay(
    program: Any, *arguments: Any, step: Step | None = None, deep: bool = True, safely: bool = False
) -> list[Any]:
    """Unless `deep`, `step` does not see the equations inside calls, loops and branches.

    What XLA is to compile must run `safely`: each equation then gets its `safe_operands`.
    """
    jaxpr = getattr(program, "jaxpr", program)
    inputs = [*getattr(program, "consts", ()), *arguments]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))
    inside = functools.partial(replay, step=step if deep else None, safely=safely)

    def read(atoms: Any) -> list[Any]:
        found = [
            values[x] if isinstance(x, internals.Var) else np.asarray(x.val, x.aval.dtype)
            for x in atoms
        ]
        return vary_alike((found, inputs))[0]

    def retraced(parameter: Any, is_control_flow: bool) -> Any:
        if isinstance(parameter, NamedSharding):
            return None
        if is_control_flow and type(parameter) is tuple:
            return tuple(retraced(each, True) for each in parameter)
        if is_control_flow and isinstance(parameter, internals.ClosedJaxpr):
            types: Any = parameter.in_avals
            examples = [jnp.zeros(x.shape, x.dtype) for x in types]
            function = functools.partial(inside, parameter)
            return jax.make_jaxpr(function)(*vary_alike((examples, inputs))[0])
        return parameter

    def usual(equation: internals.JaxprEqn, operands: list[Any]) -> list[Any]:
        primitive = equation.primitive
        parameters = equation.params
        results = operands
        if primitive is ruled_p:
            results = _with_rule(operands, safely, **parameters)
        elif primitive.name in _CALLS:
            results = inside(parameters.get("call_jaxpr", parameters.get("jaxpr")), *operands)
        elif primitive.name == "call_hi_primitive":  # As `jnp.searchsorted` is. It holds types.
            results = primitive.to_lojax(*operands, **parameters)
        elif not _is_placement(equation):
            is_control_flow = primitive.name in ("cond", "while", "scan")
            parameters = {name: retraced(x, is_control_flow) for name, x in parameters.items()}
            operands = safe_operands(equation, operands) if safely else operands
            results = primitive.bind(*operands, **parameters)
        return list(results) if isinstance(results, list | tuple) else [results]

    for equation in jaxpr.eqns:
        operands = read(equation.invars)
        default = functools.partial(usual, equation)
        results = default(operands) if step is None else step(equation, operands, default)
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _is_placement(equation: internals.JaxprEqn) -> bool:
    # On a mesh, JAX's derivatives hold sums over no axis.
    name = equation.primitive.name
    return name in _PLACEMENTS or (name == "reduce_sum" and not equation.params["axes"])


def is_float(x: Any) -> bool:
    """Whether it can have a gradient. Complex numbers count."""
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


def floats(values: Sequence[Any]) -> list[Any]:
    return list(filter(is_float, values))


def with_floats(values: Sequence[Any], new: Sequence[Any], other: Any = lambda x: x) -> list[Any]:
    """`values` with `new` in the places of its floats, and `other` applied to the rest."""
    remaining = iter(new)
    return [next(remaining) if is_float(x) else other(x) for x in values]


def _with_rule(
    operands: list[Any],
    safely: bool,
    primal: Any,
    rule: Any,
    pulls_back: bool,
    types: Sequence[internals.ShapedArray],
) -> Any:
    run = functools.partial(replay, safely=safely)
    function = (jax.custom_vjp if pulls_back else jax.custom_jvp)(lambda xs: run(primal, *xs))

    def pull_back(inputs: list[Any], cotangents: list[Any]) -> Any:
        linear = [x for x, like in zip(cotangents, types, strict=True) if is_float(like)]
        return (with_floats(inputs, run(rule, *inputs, *linear), lambda _: None),)

    def push_forward(primals: Any, tangents: Any) -> Any:
        results = function(*primals)
        linear = run(rule, *primals[0], *floats(*tangents))
        return results, with_floats(results, linear, lambda x: np.zeros(x.shape, jax.dtypes.float0))

    if isinstance(function, jax.custom_vjp):
        function.defvjp(lambda inputs: (function(inputs), inputs), pull_back)
    else:
        function.defjvp(push_forward)
    return function(operands)
