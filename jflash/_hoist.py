"""Turns a function that captures arrays into a pytree whose leaves are those arrays.

A closure would leak its tracers into the kernels' own traces, and recompile for each new array.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.sharding import NamedSharding

from jflash._sharding import vary_alike

#: Primitives that only say where an array lives, and those that only call a jaxpr.
_PLACEMENTS = {"pvary", "reshard", "sharding_constraint", "device_put"}
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}


@dataclasses.dataclass(frozen=True)
class Program:
    """A traced function of its captured arrays and then its arguments.

    Two traces of the same computation are equal, so that the second compiles nothing.
    """

    name: str = dataclasses.field(compare=False)
    jaxpr: core.Jaxpr = dataclasses.field(compare=False)
    fingerprint: Hashable

    def __deepcopy__(self, _: Any) -> "Program":
        return self


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Hoisted:
    """A function with one result. Calling it replays its trace."""

    captured: tuple[Any, ...]
    program: Program = dataclasses.field(metadata={"static": True})

    def __call__(self, *arguments: Any) -> Any:
        (result,) = _replay(self.program.jaxpr, *self.captured, *arguments)
        return result

    def __repr__(self) -> str:
        return self.program.name

    @property
    def captured_shapes(self) -> list[tuple[int, ...]]:
        """As they were when the function was traced."""
        inputs: Any = self.program.jaxpr.invars
        return [each.aval.shape for each in inputs[: len(self.captured)]]

    def reads(self, argument: int) -> bool:
        jaxpr = self.program.jaxpr
        variable = jaxpr.invars[len(self.captured) + argument]
        used = itertools.chain(jaxpr.outvars, *(each.invars for each in jaxpr.eqns))
        return any(each is variable for each in used)


def hoist(function: Callable[..., Any], *examples: Any) -> tuple[Hoisted, Any]:
    """Also returns the shapes and dtypes of the function's results."""
    # JAX caches the trace of a function that it has seen, and what that captures may have changed.
    closed, results = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*examples)
    # With its calls inlined, the trace shows all that it captures and which arguments it reads.
    closed = jax.make_jaxpr(functools.partial(_replay, closed))(*examples)
    traced = closed.jaxpr
    jaxpr = core.Jaxpr(
        [],
        [*traced.constvars, *traced.invars],
        traced.outvars,
        traced.eqns,
        traced.effects,
        debug_info=traced.debug_info.with_unknown_names(),
    )
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    captured = (x if isinstance(x, jax.Array) else np.asarray(x) for x in closed.consts)
    return Hoisted(tuple(captured), Program(name, jaxpr, _fingerprint(jaxpr))), results


def _replay(program: Any, *arguments: Any) -> list[Any]:
    """Evaluates a jaxpr on the arguments' mesh. JAX's own evaluation keeps that of the trace."""
    jaxpr = getattr(program, "jaxpr", program)
    inputs = [*getattr(program, "consts", ()), *arguments]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(atoms: Any) -> list[Any]:
        found = [
            values[x] if isinstance(x, core.Var) else np.asarray(x.val, x.aval.dtype) for x in atoms
        ]
        return vary_alike((found, inputs))[0]

    def retraced(parameter: Any, is_control_flow: bool) -> Any:
        if isinstance(parameter, NamedSharding):
            return None
        if is_control_flow and type(parameter) is tuple:
            return tuple(retraced(each, True) for each in parameter)
        if is_control_flow and isinstance(parameter, core.ClosedJaxpr):
            types: Any = parameter.in_avals
            examples = [jnp.zeros(x.shape, x.dtype) for x in types]
            function = functools.partial(_replay, parameter)
            return jax.make_jaxpr(function)(*vary_alike((examples, inputs))[0])
        return parameter

    for equation in jaxpr.eqns:
        primitive, results = equation.primitive, read(equation.invars)
        if primitive.name in _CALLS:
            results = _replay(
                equation.params.get("call_jaxpr", equation.params.get("jaxpr")), *results
            )
        elif primitive.name == "call_hi_primitive":  # As `jnp.searchsorted` is. It holds types.
            results = primitive.to_lojax(*results, **equation.params)
        elif primitive.name not in _PLACEMENTS:
            is_control_flow = primitive.name in ("cond", "while", "scan")
            parameters = {name: retraced(x, is_control_flow) for name, x in equation.params.items()}
            results = primitive.bind(*results, **parameters)
        results = results if isinstance(results, list | tuple) else [results]
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _fingerprint(x: Any) -> Hashable:
    """Equal for jaxprs that differ only in their variables' identity."""
    if isinstance(x, tuple | list):
        return tuple(map(_fingerprint, x))
    if not isinstance(x, core.Jaxpr | core.ClosedJaxpr) or getattr(x, "consts", None):
        return x
    jaxpr: Any = x.jaxpr if isinstance(x, core.ClosedJaxpr) else x
    numbers: dict[Any, int] = {}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, core.Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return atom.aval, numbers.setdefault(atom, len(numbers))

    def equation(each: Any) -> Hashable:
        atoms = tuple(map(name, [*each.invars, *each.outvars]))
        return each.primitive, atoms, _fingerprint(list(each.params.items()))

    inputs = tuple(map(name, [*jaxpr.constvars, *jaxpr.invars]))
    return inputs, tuple(map(equation, jaxpr.eqns)), tuple(map(name, jaxpr.outvars))
