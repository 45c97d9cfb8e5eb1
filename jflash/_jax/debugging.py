"""Shows `jax.debug_nans` and `jax.debug_infs` a call's result, and not what lies behind it.

Padding may hold NaN, and an empty row's lse is -inf. JAX would report both.
"""

import contextlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from jflash._jax import internals


def is_debugging() -> bool:
    return internals.setting(jax.debug_nans) or internals.setting(jax.debug_infs)


def unchecked() -> contextlib.AbstractContextManager[None]:
    return _without_checks() if is_debugging() else contextlib.nullcontext()


@contextlib.contextmanager
def _without_checks() -> Iterator[None]:
    with jax.debug_nans(False), jax.debug_infs(False):
        yield


def checked(x: jax.Array, name: str) -> jax.Array:
    """`x`, which raises as soon as it is known to hold what is being looked for."""
    return _check_p.bind(x, name=name) if is_debugging() else x


def _check(x: jax.Array, name: str) -> jax.Array:
    wanted = (
        ("nan", internals.setting(jax.debug_nans), jnp.isnan),
        ("inf", internals.setting(jax.debug_infs), jnp.isinf),
    )
    with unchecked():
        for kind, is_wanted, find in wanted:
            if is_wanted and find(x).any():
                raise FloatingPointError(f"invalid value ({kind}) encountered in {name}")
    return x


_check_p = internals.Primitive("jflash_check")
_check_p.def_impl(_check)
_check_p.def_abstract_eval(lambda x, name: x)
internals.register_lowering(_check_p, lambda _, x, name: [x])
internals.defvectorized(_check_p)
internals.deflinear2(_check_p, lambda cotangent, _, name: [cotangent])
