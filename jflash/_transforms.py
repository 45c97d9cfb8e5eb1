"""Makes a kernel work with any batch axes, under `jax.vmap`, and on sharded arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from jflash._sharding import Arrays, Axes, Kernel, call_sharded


def call_kernel(kernel: Callable[..., Any], arguments: Any, axes: Any, output_axes: Any) -> Any:
    """`kernel(*arguments)`, for arrays with any number of batch axes, of full size or size 1.

    `axes` and `output_axes` are pytrees like the arguments and the results. They name each array's
    axes after the batch, as in "t n h". `Kernel` says which names matter.
    """
    arrays, structure = jax.tree.flatten(arguments)

    def run(*arrays: jax.Array) -> Arrays:
        return jax.tree.leaves(kernel(*jax.tree.unflatten(structure, arrays)))

    def names(tree: Any) -> list[Axes]:
        return [tuple(text.split()) for text in jax.tree.leaves(tree)]

    function = _opaque(_mappable(Kernel(run, names(axes), names(output_axes))))
    if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
        function = jax.jit(function)  # A partitioning rule cannot run outside it.
    with jax.disable_jit(False):
        outputs = function(*arrays)
    return jax.tree.unflatten(jax.tree.structure(output_axes), outputs)


def _opaque(function: Callable[..., Arrays]) -> Callable[..., Arrays]:
    """Only a second derivative would look inside a kernel, and only some back ends allow that."""
    opaque = jax.custom_jvp(lambda *arrays: function(*arrays))

    @opaque.defjvp
    def _(primals: Arrays, tangents: Arrays) -> Any:
        raise NotImplementedError("jflash.attention has no second derivatives")

    return opaque


def _mappable(kernel: Kernel) -> Callable[..., Arrays]:
    """`jax.vmap` adds a batch axis. Folding it into the others must wait until inside a shard."""
    mappable = custom_vmap(functools.partial(call_sharded, kernel))

    @mappable.def_vmap
    def _(size: int, is_mapped: Sequence[bool], *arrays: jax.Array) -> Any:
        def widen(x: jax.Array, mapped: bool, axes: Axes) -> jax.Array:
            if mapped:
                return x
            has_tokens = "t" in axes or "s" in axes
            return jnp.broadcast_to(x, (size if has_tokens else 1, *x.shape))

        outputs = mappable(*map(widen, arrays, is_mapped, kernel.inputs))
        return outputs, (True,) * len(outputs)

    return mappable
