"""Calls a kernel through jax-triton."""

import functools
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import triton.language as tl
from jax import lax

from jflash._backends.base import Device
from jflash._backends.gpu.buffers import in_own_buffers
from jflash._backends.triton import tuning
from jflash._backends.triton.plan import Plan
from jflash._jax.numbers import INT32_MAX
from jflash._problem.problem import Problem

_CACHE = "TRITON_CACHE_DIR"
_ABSENT = jax.ShapeDtypeStruct((0,), np.int32)


def launch(
    kernel: Any,
    inputs: list[Any],
    outputs: list[Any],
    plan: Plan,
    config: tuning.Config,
    device: Device,
    zeroed: tuple[int, ...] = (),
    **constants: Any,
) -> list[Any]:
    """Runs a block for each item."""
    programs = plan.items.batch * plan.items.heads * plan.items.tiles
    return call(kernel, inputs, outputs, programs, config, device, zeroed, plan=plan, **constants)


def call(
    kernel: Any,
    inputs: list[Any],
    outputs: list[Any],
    programs: int,
    config: Any,
    device: Device,
    zeroed: tuple[int, ...] = (),
    in_place: bool = False,
    **constants: Any,
) -> list[Any]:
    """`outputs` are shapes, None stands for an absent array, and `config` has warps and stages.

    With `in_place`, the first output starts as the first input.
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
        zeroed_outputs=zeroed,
        input_output_aliases={0: 0} if in_place else {},
        **{name: constant(x) for name, x in constants.items()},
    )
    present = [None if like is None else x for x, like in zip(results, outputs, strict=True)]
    return in_own_buffers(present)


def constant(x: Any) -> Any:
    """Triton passes a tuple's fields on to other functions only if each is marked as constant."""
    if isinstance(x, tuple):
        x = getattr(x, "_make", tuple)(map(constant, x))
    return tl.constexpr(x)


@functools.cache
def bridge() -> Any:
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
