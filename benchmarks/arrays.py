"""Makes random inputs, and reads the results of JAX and of torch alike."""

import functools
import sys
from collections.abc import Sequence

import jax
import numpy as np

from benchmarks.case import Array, Expected


@functools.partial(jax.jit, static_argnums=(1, 2))
def normal(seed: int, shape: tuple[int, ...], dtype: str = "bfloat16") -> jax.Array:
    """Standard normal numbers. They are drawn row by row, as a cache may fill half of the card."""
    keys = jax.random.split(jax.random.key(seed), shape[0])
    return jax.lax.map(lambda key: jax.random.normal(key, shape[1:]).astype(dtype), keys)


def wait(results: Sequence[Array]) -> None:
    """Returns once the results have been computed."""
    if getattr(results[0], "is_cuda", False):
        sys.modules["torch"].cuda.synchronize()
    else:
        jax.block_until_ready(results)


def to_numpy(x: Array) -> np.ndarray:
    """A copy on the host, in float32."""
    if not isinstance(x, jax.Array | np.ndarray):
        x = x.float().cpu().numpy()
    return np.array(x, np.float32)


def relative_error(results: Sequence[Array], expected: Sequence[Expected]) -> float:
    """The largest of the results' errors, each in the Euclidean norm. It is NaN if any is."""
    errors = []
    for result, (where, want) in zip(results[: len(expected)], expected, strict=True):
        got = to_numpy(result[where])
        if got.shape != want.shape:
            raise ValueError(f"a result's checked part has shape {got.shape}, not {want.shape}")
        is_checked = ~np.isnan(want)
        errors.append(np.linalg.norm((got - want)[is_checked]) / np.linalg.norm(want[is_checked]))
    return float(np.max(errors))
