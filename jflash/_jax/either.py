"""Lets a kernel that makes tangents make the values too, in programs that keep those tangents.

One rule serves `jax.jvp` and `jax.grad`. For a gradient, JAX then parts the values from the
tangents, which it only transposes, and anything that a kernel makes from tangents counts among
them. So the rule computes the values in both ways, and `either` picks one once that is decided. XLA
removes the kernel that is left without a use.
"""

from typing import Any

import jax

from jflash._jax import internals


def either(apart: Any, together: Any) -> Any:
    """One of two equal pytrees: `together`, unless JAX parts it from `apart` as a tangent."""
    return jax.tree.map(_either_p.bind, apart, together)


def _batch(_: Any, arrays: Any, axes: Any) -> Any:
    """`jax.jacfwd` maps only the tangents, and requires that the values are not mapped."""
    apart, together = arrays
    if axes[0] is None and axes[1] is not None:
        is_sharded = tuple(jax.typeof(together).sharding.spec)[axes[1]] is not None
        if is_sharded or together.shape[axes[1]] == 0:  # Not every device has a first element.
            return apart, None
        together = jax.lax.index_in_dim(together, 0, axes[1], keepdims=False)
    elif axes[1] is None and axes[0] is not None:
        return apart, axes[0]
    elif axes[0] is not None:
        together = jax.numpy.moveaxis(together, axes[1], axes[0])
    return _either_p.bind(apart, together), axes[0]


def _part(trace: Any, apart: Any, together: Any) -> Any:
    if apart.is_known() and not together.is_known():
        return apart
    return trace.default_process_primitive(_either_p, (apart, together), {})


def _part_under_checkpoint(_: Any, are_unknown: Any, are_staged: Any, equation: Any) -> Any:
    """Returns the known and the staged equation, those two facts of the result, and residuals."""
    if all(are_unknown):
        return None, equation, [True], [True], []
    known = 0 if are_unknown[1] else 1
    operand = equation.invars[known]
    copy = equation.replace(invars=[operand, operand])
    return copy, copy, [False], [True], [] if are_staged[known] else [operand]


_either_p = internals.Primitive("jflash_either")
_either_p.def_impl(lambda _, together: together)
_either_p.def_abstract_eval(lambda apart, _: apart)
internals.register_lowering(_either_p, lambda _, apart, together: [together])
internals.fancy_primitive_batchers[_either_p] = _batch
internals.primitive_jvps[_either_p] = lambda primals, tangents: (primals[1], tangents[1])
internals.custom_partial_eval_rules[_either_p] = _part
internals.partial_eval_jaxpr_custom_rules[_either_p] = _part_under_checkpoint
