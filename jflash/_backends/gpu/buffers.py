"""Keeps XLA from replacing a kernel's buffers by slices of other arrays.

In a loop, XLA's dynamic-slice fusion lets a kernel read from and write into slices of the stacked
arrays. A result that should start as an operand then starts as whatever the stack held.
"""

from typing import TypeVar

import jax
from jax import lax

Tree = TypeVar("Tree")


def in_own_buffers(arrays: Tree) -> Tree:
    """The same arrays, each in a buffer of its own.

    All results of a kernel need that, and so do all operands of a kernel that updates one of them.
    Other kernels may read slices, which saves copying a layer's cache out of the stack.
    """
    # One barrier for each array: the fusion looks through a barrier on a tuple.
    return jax.tree.map(lax.optimization_barrier, arrays)
