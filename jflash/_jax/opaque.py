"""Keeps integer code clear of a fault in NVIDIA's assembler.

For Hopper and Blackwell, ptxas before 13.4 can assemble max(max(a, -b), c) as max(max(a, b), c),
and likewise with min. No way of writing the code avoids that. LLVM makes max(x, -x) of `abs` and
max(x, y) < c of two comparisons, and finds negations in sums. What does avoid it is an "or" with a
zero that no compiler knows, which XLA fuses like any other operation.

In a user's function, every operation that orders integers takes its operands through that "or".
jflash's own code applies `opaque` to each integer that it negates, and to those that users pass.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._jax import internals
from jflash._jax.internals import Primitive

#: The operations that may become a minimum or a maximum. `abs` is one too, but its operand is
#: harmless: ptxas keeps a negation that the outer of the two takes.
ORDERING = {
    *("lt", "le", "gt", "ge", "min", "max", "clamp", "sign", "shift_right_arithmetic"),
    *("reduce_min", "reduce_max", "argmin", "argmax", "cummin", "cummax"),
    *("reduce_window_min", "reduce_window_max"),
}
#: XLA clamps the indices of these, which start at this operand.
_FIRST_INDEX = {"gather": 1, "dynamic_slice": 1, "dynamic_update_slice": 2}
#: In 16 bits, older releases have two more faults. They can lose a constant that is added to a
#: pair of numbers, and fail to wrap a negation that one of the others widens.
_FRAIL_IF_NARROW = {"add", "sub", "div", "rem", "convert_element_type"}


def opaque(x: Any) -> Any:
    """The same values. If they are traced integers, no compiler for a GPU sees how they came."""
    return _opaque_p.bind(x) if is_traced_integer(x) else x


def is_traced_integer(x: Any) -> bool:
    return isinstance(x, internals.Tracer) and jnp.issubdtype(x.dtype, jnp.integer)


def safe_operands(
    equation: internals.JaxprEqn, operands: list[Any], hide: Callable[[Any], Any] = opaque
) -> list[Any]:
    """An equation's operands, with `hide` applied to those that it may order."""
    name = equation.primitive.name
    first = len(operands)
    if name in _FRAIL_IF_NARROW and all(map(_is_narrow, operands)):
        return list(map(_opaque_p.bind, operands))
    if name in ORDERING:
        first = 0
    elif name == "convert_element_type":  # LLVM compares the integers in place of their floats.
        first = 0 if jnp.issubdtype(equation.params["new_dtype"], jnp.floating) else first
    first = _FIRST_INDEX.get(name, first)
    return [*operands[:first], *map(hide, operands[first:])]


def _is_narrow(x: Any) -> bool:
    dtype = jax.typeof(x).dtype
    return jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize < 4


def _or_with_zero(x: jax.Array) -> jax.Array:
    return x | lax.optimization_barrier(np.int32(0)).astype(x.dtype)


_opaque_p = Primitive("jflash_opaque")
_opaque_p.def_impl(lambda x: x)
_opaque_p.def_abstract_eval(lambda x: x)
internals.defvectorized(_opaque_p)
internals.defjvp(_opaque_p, lambda tangent, _: tangent)
internals.register_lowering(_opaque_p, lambda _, x: [x])
internals.register_lowering(_opaque_p, internals.lower_fun(_or_with_zero, False), platform="cuda")
