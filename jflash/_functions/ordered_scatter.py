"""Gradients of gathers, summed in a fixed order. XLA sums them with a GPU's atomics."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jflash._functions.interpreter import is_float, replay
from jflash._jax import internals


def in_fixed_order(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`function`, with each scatter that adds floats replaced by a sort and a scan."""

    def ordered(argument: Any) -> Any:
        program, shapes = jax.make_jaxpr(function, return_shape=True)(argument)
        results = replay(program, *jax.tree.leaves(argument), step=_step)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return ordered


def _step(
    equation: internals.JaxprEqn, operands: list[Any], usual: Callable[..., list[Any]]
) -> list[Any]:
    if equation.primitive is not lax.scatter_add_p or not is_float(operands[0]):
        return usual(operands)
    target, indices, updates = operands
    if not target.size or not updates.size:
        return usual(operands)

    def scatter(x: jax.Array) -> jax.Array:
        options = {name: equation.params[name] for name in ("dimension_numbers", "mode")}
        return lax.scatter_add(jnp.zeros_like(target, jnp.int32), indices, x, **options)

    # The transpose is a gather, which tells each update its place. Those out of bounds get 0.
    numbers = jnp.zeros_like(target, jnp.int32) + jnp.arange(
        1, target.size + 1, dtype=jnp.int32
    ).reshape(target.shape)
    (places,) = jax.linear_transpose(scatter, jnp.zeros_like(updates, jnp.int32))(numbers)
    places, sums = lax.sort((places.ravel(), updates.ravel()), num_keys=1)

    def add_earlier(power: jax.Array, sums: jax.Array) -> jax.Array:
        reach = 1 << power
        is_alike = (jnp.roll(places, reach) == places) & (jnp.arange(len(places)) >= reach)
        return sums + jnp.where(is_alike, jnp.roll(sums, reach), 0)

    sums = lax.fori_loop(0, (len(places) - 1).bit_length(), add_earlier, sums)
    is_last = (places != jnp.append(places[1:], 0)) & (places > 0)
    added = target.ravel().at[jnp.where(is_last, places - 1, target.size)].add(sums, mode="drop")
    return [added.reshape(target.shape)]
