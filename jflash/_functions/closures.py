"""Turns a function that captures arrays into a pytree whose leaves are those arrays.

A closure would leak its tracers into the kernels' own traces, and recompile for each new array.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._functions import pickling
from jflash._functions.interpreter import floats, is_float, replay, ruled_p, with_floats
from jflash._jax import internals

#: Primitives that may have a derivative other than that of their body.
_WITH_RULES = {"custom_jvp_call", "custom_vjp_call", "call_hi_primitive"}
#: Primitives that only pick or rearrange the elements of their first operand.
MOVES = {"gather", "dynamic_slice", "slice", "squeeze", "reshape", "transpose", "broadcast_in_dim"}


@dataclasses.dataclass(frozen=True)
class Program:
    """A traced function of its captured arrays and then its arguments.

    Two traces of the same computation are equal, so that the second compiles nothing.
    """

    name: str = dataclasses.field(compare=False)
    jaxpr: internals.Jaxpr = dataclasses.field(compare=False)
    fingerprint: Hashable

    def __deepcopy__(self, _: Any) -> "Program":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.name, pickling.dumps(self.jaxpr, self.name))


def _unpickled(name: str, stored: Any) -> Program:
    jaxpr = pickling.loads(stored, name)
    return Program(name, jaxpr, _fingerprint(jaxpr))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Hoisted:
    """A function with one result. Calling it replays its trace."""

    captured: tuple[Any, ...]
    program: Program = dataclasses.field(metadata={"static": True})

    def __call__(self, *arguments: Any) -> Any:
        (result,) = replay(self.program, *self.captured, *arguments, safely=True)
        return result

    def __repr__(self) -> str:
        return self.program.name

    @property
    def captured_shapes(self) -> list[tuple[int, ...]]:
        """As they were when the function was traced."""
        inputs: Any = self.program.jaxpr.invars
        return [each.aval.shape for each in inputs[: len(self.captured)]]

    def axes(self) -> "Hoisted":
        """This pytree with each array replaced by the names of its axes after the batch."""
        return Hoisted(tuple("_ " * len(shape) for shape in self.captured_shapes), self.program)

    @property
    def may_have_rules(self) -> bool:
        """Whether a derivative may be the user's own. Loops and branches are not searched."""
        return any(
            each.primitive is ruled_p or list(internals.jaxprs_in_params(each.params))
            for each in self.program.jaxpr.eqns
        )

    def reads(self, argument: int) -> bool:
        jaxpr = self.program.jaxpr
        variable = jaxpr.invars[len(self.captured) + argument]
        used = itertools.chain(jaxpr.outvars, *(each.invars for each in jaxpr.eqns))
        return any(each is variable for each in used)


def hoist(
    function: Callable[..., Any], *examples: Any, keeps_rules: bool = False
) -> tuple[Hoisted, Any]:
    """Also returns the shapes and dtypes of the function's results.

    With `keeps_rules`, the derivatives that `jax.custom_jvp` and `jax.custom_vjp` give still hold.
    """
    # JAX caches the trace of a function that it has seen, and what that captures may have changed.
    closed, results = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*examples)
    # With its calls inlined, the trace shows all that it captures and which arguments it reads.
    step = _with_its_rule if keeps_rules else None
    closed = jax.make_jaxpr(functools.partial(replay, closed, step=step))(*examples)
    traced = closed.jaxpr
    jaxpr = rewired(traced, [*traced.constvars, *traced.invars], traced.outvars, traced.eqns)
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    captured = tuple(x if isinstance(x, jax.Array) else np.asarray(x) for x in closed.consts)
    if any(internals.varying_axes_of(x.aval) for x in jaxpr.invars):
        # Inside `jax.shard_map`. The casts between the two kinds of value would hide what it reads.
        plain = (jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in jaxpr.invars)
        again, _ = hoist(functools.partial(replay, jaxpr), *plain, keeps_rules=keeps_rules)
        jaxpr = again.program.jaxpr
        captured = again.captured + captured
    return Hoisted(captured, Program(name, jaxpr, _fingerprint(jaxpr))), results


def rewired(
    jaxpr: internals.Jaxpr,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    equations: Sequence[internals.JaxprEqn],
) -> Any:
    """A jaxpr from parts of another."""
    debug_info = jaxpr.debug_info.with_unknown_names()
    return internals.Jaxpr([], inputs, outputs, equations, jaxpr.effects, debug_info=debug_info)


def variables(atoms: Iterable[Any]) -> list[Any]:
    return [x for x in atoms if isinstance(x, internals.Var)]


def needed(equations: Iterable[Any], results: Iterable[Any]) -> list[Any]:
    """The equations that the results depend on."""
    kept = []
    wanted = set(variables(results))
    for equation in reversed(list(equations)):
        if wanted.intersection(equation.outvars):
            kept.append(equation)
            wanted.update(variables(equation.invars))
    return kept[::-1]


def only_where(
    matters: jax.Array, program: Any, *arguments: Any, along: Sequence[str]
) -> list[Any]:
    """Runs a program of scalars, whose gradients are exactly 0 unless it `matters`.

    Where its result is hidden it may hold NaN, which a cotangent of 0 would not cancel.

    Args:
      matters: A boolean.
      program: A jaxpr.
      arguments: They may be `widened`, so that gathers sum their gradients in float32.
      along: For the last arguments, a letter for each axis of tokens that they are mapped over.
    """
    inputs = getattr(program, "jaxpr", program).invars
    axes = dict(zip(inputs[-len(along) :], map(frozenset, along), strict=True))

    def axes_of(atom: internals.Var | internals.Literal) -> frozenset[str]:
        return axes.get(atom, frozenset()) if isinstance(atom, internals.Var) else frozenset()

    def guarded(x: Any, atom: Any, is_moved: bool) -> Any:
        if not (isinstance(x, jax.Array) and is_float(x)):
            return x
        # Any other array would be repeated for each score.
        if not x.shape or axes_of(atom) == set("".join(along)):
            x = jnp.where(matters, x, 1)
        return x if is_moved else x.astype(atom.aval.dtype)

    def step(
        equation: internals.JaxprEqn, operands: list[Any], usual: Callable[..., list[Any]]
    ) -> list[Any]:
        atoms = equation.invars
        is_moved = equation.primitive.name in MOVES
        axes.update(dict.fromkeys(equation.outvars, frozenset().union(*map(axes_of, atoms))))
        return usual([guarded(*each, is_moved) for each in zip(operands, atoms, strict=True)])

    return replay(program, *arguments, step=step, deep=False, safely=True)


def widened(x: jax.Array) -> jax.Array:
    """In a dtype that can sum its gradient."""
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 and is_float(x) else x


def over_axes(function: Callable[..., Any], axes: int, shared: int = 0) -> Callable[..., Any]:
    """`jax.vmap` over the first `axes` axes, where any may have size 1.

    The first `shared` arguments have only the first of those axes.
    """

    def one_axis(function: Callable[..., Any], shared: int) -> Callable[..., Any]:
        def mapped(*arguments: Any) -> Any:
            size = max(map(len, jax.tree.leaves(own := arguments[shared:])))
            axes = jax.tree.map(lambda x: 0 if len(x) == size else None, own)
            own = jax.tree.map(lambda x: jnp.asarray(x if len(x) == size else x[0]), own)
            return jax.vmap(functools.partial(function, *arguments[:shared]), axes)(*own)

        return mapped

    for _ in range(axes - 1):
        function = one_axis(function, shared)
    return one_axis(function, 0)


def _with_its_rule(
    equation: internals.JaxprEqn, operands: list[Any], usual: Callable[..., Any]
) -> list[Any]:
    """Traces an equation's rule now, so that it is compared and replayed like the rest."""
    types = tuple(x.aval for x in equation.outvars)
    if equation.primitive.name not in _WITH_RULES or not (floats(operands) and floats(types)):
        return usual(operands)
    pulls_back = equation.primitive.name != "custom_jvp_call"
    count = len(operands)
    closed = equation.params.get("num_consts", 0)

    def derivative(*arguments: Any) -> list[Any]:
        inputs = arguments[:count]
        linear = list(arguments[count:])

        def of_floats(*varied: Any) -> list[Any]:
            every = with_floats(inputs, varied)
            fixed = lax.stop_gradient(every)
            results = floats(_evaluated(equation, fixed[:closed] + every[closed:]))
            if closed:  # A rule says nothing of what its function closes over, so the body decides.
                rest = floats(usual(every[:closed] + fixed[closed:]))
                results = list(map(lax.add, results, rest))
            return results

        if pulls_back:
            return list(jax.vjp(of_floats, *floats(inputs))[1](linear))
        return jax.jvp(of_floats, floats(inputs), linear)[1]

    own_types = [x.aval for x in equation.invars]  # In `jax.shard_map`, the rule takes no others.
    linear = floats(types if pulls_back else own_types)
    primal_part = hoist(lambda *x: usual(list(x)), *operands)[0]
    parts = primal_part, hoist(derivative, *own_types, *linear)[0]
    # What the two traces capture becomes more operands, whose derivative is zero.
    captured = [x for part in parts for x in part.captured]
    known = len(captured)
    own = len(parts[0].captured)

    def primal(*x: Any) -> list[Any]:
        return replay(parts[0].program, *x[:own], *x[known:])

    def rule(*x: Any) -> list[Any]:
        inputs = x[own : known + count]
        linear = x[known + count :]
        extra = floats(x[:known])
        if pulls_back:
            return [*map(jnp.zeros_like, extra), *replay(parts[1].program, *inputs, *linear)]
        return replay(parts[1].program, *inputs, *linear[len(extra) :])

    operands = [*captured, *operands]
    return ruled_p.bind(
        *operands,
        primal=hoist(primal, *operands)[0].program,
        rule=hoist(rule, *operands, *([] if pulls_back else floats(captured)), *linear)[0].program,
        pulls_back=pulls_back,
        types=types,
    )


def _evaluated(equation: Any, operands: list[Any]) -> list[Any]:
    """An equation's results by JAX's own evaluation, which keeps its rule."""
    inputs = [internals.Var(jax.typeof(x)) for x in operands]
    body = jax.make_jaxpr(lambda: None)().jaxpr
    alone = rewired(body, inputs, equation.outvars, [equation.replace(invars=inputs)])
    return internals.eval_jaxpr(alone, [], *operands)


def _fingerprint(x: Any) -> Hashable:
    """Equal for jaxprs that differ only in their variables' identity."""
    if isinstance(x, tuple | list):
        return tuple(map(_fingerprint, x))
    constants = getattr(x, "consts", ())  # What a jitted function captures inside control flow.
    if not isinstance(x, internals.Jaxpr | internals.ClosedJaxpr) or not all(
        map(_has_bytes, constants)
    ):
        return x
    jaxpr: Any = x.jaxpr if isinstance(x, internals.ClosedJaxpr) else x
    numbers: dict[Any, int] = {}

    def name(atom: internals.Var | internals.Literal) -> Hashable:
        if isinstance(atom, internals.Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return atom.aval, numbers.setdefault(atom, len(numbers))

    def equation(each: internals.JaxprEqn) -> Hashable:
        atoms = tuple(map(name, [*each.invars, *each.outvars]))
        parameters = pickling.meaningful_parameters(each)
        return each.primitive, atoms, _fingerprint(list(parameters.items()))

    inputs = tuple(map(name, [*jaxpr.constvars, *jaxpr.invars]))
    values = tuple(np.asarray(each).tobytes() for each in constants)
    return values, inputs, tuple(map(equation, jaxpr.eqns)), tuple(map(name, jaxpr.outvars))


def _has_bytes(x: Any) -> bool:
    if isinstance(x, internals.Tracer) or not isinstance(x, jax.Array):
        return isinstance(x, np.ndarray)
    return x.is_fully_addressable and not jnp.issubdtype(x.dtype, jax.dtypes.extended)
