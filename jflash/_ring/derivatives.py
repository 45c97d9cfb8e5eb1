"""The derivatives of two passes that add up over devices, as those of a ring do.

JAX takes them through the loops, from the derivatives of each pair of chunks. Those have large
parts that cancel only in the sum over all pairs and both passes. So they are made in float32 with
exact products, on the XLA back end.

A transpose recomputes them. It would otherwise pass dozens of residuals out of the user's
`jax.shard_map`, on which the compiler of JAX 0.11.2 crashes.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
from jax import lax

from jflash._dispatch.choose import Deferred, fallback_for
from jflash._dispatch.passes import Passes, alike
from jflash._jax import internals
from jflash._jax.internals import nonzero, zero_from_primal
from jflash._jax.numbers import accumulator_dtype
from jflash._problem.problem import Gradients, Precision, Problem, Result
from jflash._ring.passes import with_spoiled_tokens


def differentiated(kind: type[Passes], **fields: Any) -> Callable[[Deferred], Passes]:
    """For `serve`: passes of this kind, which add up over devices, with their derivatives."""
    return lambda choice: _Differentiated(choice, kind(choice, **fields))


@dataclasses.dataclass(frozen=True)
class _Differentiated(Passes):
    plain: Passes

    def prepared(self, problem: Problem) -> Problem:
        """A table of the mask would need the keys of all devices, so each part makes its own."""
        return problem

    def forward(self, problem: Problem) -> Result:
        return _forward(dataclasses.replace(self.plain, choice=self.choice), problem)

    def backward(self, problem: Problem, result: Result, d_result: Result) -> Gradients:
        plain = dataclasses.replace(self.plain, choice=self.choice)
        return _backward(plain, problem, result, d_result)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _forward(plain: Passes, problem: Problem) -> Result:
    return plain.forward(problem)


@functools.partial(_forward.defjvp, symbolic_zeros=True)
def _push_forward(plain: Passes, primals: Any, tangents: Any) -> tuple[Result, Result]:
    """The other results only undo roundings, and have no tangent."""
    (problem,), (marked,) = primals, tangents
    result = _forward(plain, problem)

    @jax.checkpoint
    def exactly(arrays: Gradients) -> tuple[jax.Array, jax.Array]:
        found = _on_xla(plain).forward(_in_float32(problem.with_arrays(arrays)))
        return found.out.astype(result.out.dtype), found.lse

    arrays, moving = alike(problem, nonzero(marked.every_array()))
    found = jax.jvp(exactly, [arrays], [moving])[1]
    zeros = jax.tree.map(lambda x: zero_from_primal(x, symbolic_zeros=True), result[2:])
    return result, Result(*found, *zeros)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _backward(plain: Passes, problem: Problem, kept: Result, d_result: Result) -> Gradients:
    # XLA would otherwise keep the keys that the forward pass got from other devices.
    key, value, d_out = lax.optimization_barrier((problem.key, problem.value, d_result.out))
    problem = problem.with_arrays({"key": key, "value": value})
    gradients = plain.backward(problem, kept, d_result._replace(out=d_out))
    return jax.tree.map(_untransposable_p.bind, gradients)


@functools.partial(_backward.defjvp, symbolic_zeros=True)
def _push_backward(plain: Passes, primals: Any, tangents: Any) -> tuple[Gradients, Gradients]:
    """The tangent of the kept results is rounded, so this makes them again."""
    (problem, _, d_result), (marked, _, of_d_result) = primals, tangents
    gradients = _backward(plain, *primals)

    @jax.checkpoint
    def exactly(arrays: Gradients, turned: dict[str, jax.Array]) -> Gradients:
        passes, wide = _on_xla(plain), _in_float32(problem.with_arrays(arrays))
        cotangents = d_result._replace(**turned).map_outputs(lambda x: x.astype(wide.query.dtype))
        found = passes.backward(wide, passes.forward_to_keep(wide), cotangents)
        return {name: found[name].astype(x.dtype) for name, x in gradients.items()}

    # With NaN in the tangents, a transpose ends in NaN too.
    arrays, moving = alike(problem, with_spoiled_tokens(nonzero(marked.every_array()), problem))
    turning = nonzero({"out": of_d_result.out, "lse": of_d_result.lse})
    start = arrays, {name: getattr(d_result, name) for name in turning}
    return gradients, jax.jvp(exactly, start, (moving, turning))[1]


def _on_xla(plain: Passes) -> Passes:
    return dataclasses.replace(plain, choice=dataclasses.replace(plain.choice, decide=fallback_for))


def _in_float32(problem: Problem) -> Problem:
    wide = accumulator_dtype(problem.query.dtype)
    tensors = {"query": problem.query, "key": problem.key, "value": problem.value}
    problem = problem.with_arrays({name: x.astype(wide) for name, x in tensors.items()})
    return dataclasses.replace(problem, precision=Precision.HIGHEST)


def _refuse_to_transpose(*_: Any) -> NoReturn:
    raise TypeError(
        "jax.linear_transpose cannot transpose the gradient of attention on sharded tokens. "
        "Take jax.vjp of it"
    )


# In a ring, the keys travel in one loop with their gradients, and JAX would transpose both.
_untransposable_p = internals.Primitive("jflash_untransposable")
_untransposable_p.def_impl(lambda x: x)
_untransposable_p.def_abstract_eval(lambda x: x)
internals.register_lowering(_untransposable_p, lambda _, x: [x])
internals.defvectorized(_untransposable_p)
internals.deflinear2(_untransposable_p, _refuse_to_transpose)
