"""Calls a kernel through jax-triton."""

import functools
import os
from collections.abc import Hashable, Sequence
from types import ModuleType
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from jax import lax

from jflash._backends.base import Device
from jflash._backends.gpu.buffers import in_own_buffers
from jflash._backends.triton import tuning
from jflash._jax.numbers import INT32_MAX, Numeric
from jflash._problem.problem import Problem

_CACHE = "TRITON_CACHE_DIR"
#: A kernel's pointers cannot be None, so an absent array is an empty one.
_ABSENT = jax.ShapeDtypeStruct((0,), np.int32)


class CompileOptions(Protocol):
    """A block's warps, and the stages of its loops' pipelines."""

    @property
    def warps(self) -> int: ...

    @property
    def stages(self) -> int: ...


def call(
    kernel: triton.JITFunction,
    inputs: Sequence[Numeric | None],
    outputs: Sequence[jax.ShapeDtypeStruct | None],
    programs: int,
    config: CompileOptions,
    device: Device,
    zeroed: tuple[int, ...] = (),
    in_place: int = 0,
    may_fuse: bool = True,
    **constants: Hashable,
) -> list[jax.Array]:
    """Traces a kernel into the program.

    Args:
      kernel: It takes pointers to the inputs and to the outputs, and then the constants.
      inputs: None stands for one that the kernel does not read.
      outputs: None stands for one that the kernel does not write, whose result is an empty array.
      programs: How many blocks run.
      config: How to compile it.
      device: The card to compile it for.
      zeroed: The positions of the outputs that must start as zeros.
      in_place: How many of the first outputs start as the inputs in the same positions.
      may_fuse: Whether the compilers may join a product and a sum, which then round only once.
      **constants: Its compile-time arguments.
    """
    inputs = in_own_buffers(inputs) if in_place else inputs
    if programs > INT32_MAX:
        raise ValueError(f"the call has {programs} tiles, more than a GPU's grid holds: split it")
    results = bridge().triton_call(
        *(jnp.zeros_like(_ABSENT) if x is None else jnp.asarray(x) for x in inputs),
        kernel=kernel,
        out_shape=[_ABSENT if x is None else x for x in outputs],
        grid=(programs,),  # Other axes end at 65,535.
        name=kernel.__name__,
        num_warps=config.warps,
        num_stages=config.stages,
        compute_capability=device.capability,
        enable_fp_fusion=may_fuse,
        zeroed_outputs=zeroed,
        input_output_aliases={i: i for i in range(in_place) if outputs[i] is not None},
        **{name: constant(x) for name, x in constants.items()},
    )
    pairs = zip(results, outputs, strict=True)
    return [x if like is None else in_own_buffers(x) for x, like in pairs]


def constant(x: object) -> tl.constexpr:
    """Triton passes a tuple's fields on to other functions only if each is marked as constant."""
    if isinstance(x, tuple):
        x = getattr(x, "_make", tuple)(map(constant, x))
    return tl.constexpr(x)


@functools.cache
def bridge() -> ModuleType:
    """jax-triton. Importing it empties TRITON_CACHE_DIR, which would break `torch.compile`."""
    before = os.environ.get(_CACHE)
    import jax_triton

    if before is None:
        os.environ.pop(_CACHE, None)
    else:
        os.environ[_CACHE] = before
    return jax_triton


def for_products(x: jax.Array, problem: Problem) -> jax.Array:
    """An operand as the products should see it. For TF32 the tensor cores would cut, not round."""
    return lax.reduce_precision(x, 8, 10) if tuning.products(problem) == "tf32" else x
