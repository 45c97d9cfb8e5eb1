"""Python numbers that `jax.jit` does not trace.

Pickles of masks and layers name these classes, so this module must keep its path.
"""

import jax


@jax.tree_util.register_static
class StaticInt(int):
    """An int that a pytree keeps in its structure, where `jax.jit` does not trace it."""


@jax.tree_util.register_static
class StaticFloat(float):
    """A float that a pytree keeps in its structure, where `jax.jit` does not trace it."""
