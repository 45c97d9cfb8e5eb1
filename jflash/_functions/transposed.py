"""A pull-back whose own derivative is transposed.

The derivative of a gradient is a Hessian, and so its own transpose. But the rules of a
`jax.custom_jvp` need not be any function's derivatives, and may make it any matrix.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax

from jflash._functions.ordered_scatter import in_fixed_order
from jflash._jax import internals

Named: TypeAlias = dict[str, jax.Array]


def pull_back_transposed(
    function: Callable[[Named], jax.Array], at: Named, cotangent: jax.Array, reproducible: bool
) -> Named:
    """`function`'s gradients. With A for their Jacobian by `at`, `jax.jvp` gives A.T u for A u.

    That holds for the first `jax.jvp` alone, so later ones are true derivatives of A.T u.
    """
    # In a loop, a rule is traced too late to close over arrays.
    traced = jax.make_jaxpr(function)(at)

    def summed(pull_back: Callable[[Any], Any], x: Any) -> Named:
        return (in_fixed_order(pull_back) if reproducible else pull_back)(x)[0]

    def pull_back_at(constants: list[Any], x: Named) -> Callable[[jax.Array], Any]:
        def run(x: Named) -> jax.Array:
            return internals.eval_jaxpr(traced.jaxpr, constants, *jax.tree.leaves(x))[0]

        return jax.vjp(run, x)[1]

    def gradients(constants: list[Any], x: Named, cotangent: jax.Array) -> Named:
        return summed(pull_back_at(constants, x), cotangent)

    def rule(primals: Any, tangents: Any) -> tuple[Named, Named]:
        (constants, x, cotangent), (_, direction, turn) = primals, tangents
        moving = internals.nonzero(direction)

        def of_moving(x: Named) -> Named:
            (found,) = pull_back_at(constants, x)(cotangent)
            return {name: found[name] for name in moving}

        found = summed(jax.vjp(of_moving, x)[1], moving)
        if not isinstance(turn, internals.SymbolicZero):
            found = jax.tree.map(jax.lax.add, found, gradients(constants, x, turn))
        return gradients(*primals), found

    with_rule = jax.custom_jvp(gradients)
    with_rule.defjvp(rule, symbolic_zeros=True)
    return with_rule(list(traced.consts), at, cotangent)
