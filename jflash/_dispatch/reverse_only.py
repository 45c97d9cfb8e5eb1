"""Makes forward mode fail with advice, before it would fail in `jax.custom_vjp` without any.

A gradient makes tangents too, but only transposes them. Any other use of one is refused.
"""

from typing import Any, NoReturn

import jax

from jflash._jax import internals

NO_FORWARD_MODE = (
    "jflash.attention needs forward_mode=True for forward-mode autodiff (jvp). "
    "ring_attention and context_parallel_attention have none, but jflash.attention also takes "
    "tokens that are sharded under plain jax.jit"
)


def in_reverse_only(arrays: Any) -> Any:
    """The identity on a pytree."""
    leaves, structure = jax.tree.flatten(arrays)
    return jax.tree.unflatten(structure, _identity_p.bind(*leaves))


def _mark_tangents(primals: Any, tangents: Any) -> Any:
    def marked(x: Any) -> Any:
        return x if isinstance(x, internals.Zero) else _refusal_p.bind(x, *primals)

    return list(primals), list(map(marked, tangents))


def _refuse(*_: Any) -> NoReturn:
    raise TypeError(NO_FORWARD_MODE)


# No `jax.custom_jvp`: the gradient of a vmap would then map the tangents, just as `jacfwd` does.
_identity_p = internals.Primitive("jflash_reverse_only")
_identity_p.multiple_results = True
_identity_p.def_impl(lambda *arrays: arrays)
_identity_p.def_abstract_eval(lambda *types: types)
internals.register_lowering(_identity_p, lambda _, *arrays: arrays)
internals.fancy_primitive_batchers[_identity_p] = lambda _, xs, axes: (_identity_p.bind(*xs), axes)
internals.primitive_jvps[_identity_p] = _mark_tangents

# It takes the primals after the tangent, so that a derivative by any of them meets it too.
_refusal_p = internals.Primitive("jflash_refusal")
_refusal_p.def_impl(_refuse)
_refusal_p.def_abstract_eval(lambda x, *_: x)
internals.register_lowering(_refusal_p, _refuse)
internals.fancy_primitive_batchers[_refusal_p] = _refuse
internals.primitive_jvps[_refusal_p] = _refuse
internals.primitive_transposes[_refusal_p] = lambda cotangent, _, *rest: [
    cotangent,
    *[None] * len(rest),
]
