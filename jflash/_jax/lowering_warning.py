"""A warning about a program, which a trace that only asks for shapes does not give."""

import warnings
from typing import TypeVar

import jax

from jflash._jax import internals

_Value = TypeVar("_Value")  # One of MLIR's.


def warning_when_lowered(x: jax.Array, message: str) -> jax.Array:
    """`x`, which warns if it is ever computed."""
    return _warning_p.bind(x, message=message)


def _warn(x: _Value, message: str) -> _Value:
    warnings.warn(message, stacklevel=2)
    return x


_warning_p = internals.Primitive("jflash_warning")
_warning_p.def_impl(_warn)
_warning_p.def_abstract_eval(lambda x, message: x)
internals.register_lowering(_warning_p, lambda _, x, message: [_warn(x, message)])
internals.defvectorized(_warning_p)
internals.defjvp(_warning_p, lambda tangent, _, message: tangent)
