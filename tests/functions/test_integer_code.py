"""Integer code against NumPy. On a GPU, this shows whether the assembler changes its meaning."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from jflash import masks
from jflash._functions.closures import over_axes
from jflash._selfcheck.reference import visible
from tests.support.integer_code import (
    LENGTH,
    NAMED,
    PLACES,
    as_mask,
    as_score_mod,
    dense,
    drawn,
    in_both_places,
    traced_options,
)

FUNCTIONS = NAMED | {f"seed {seed}": drawn(seed) for seed in range(40)}


def seen_by_each_pass(dtype, rows=1, **options):
    """Which weights are not 0, [rows, queries, keys], read from the output and from dV."""
    identity = jnp.broadcast_to(jnp.eye(LENGTH, dtype=dtype)[:, None], (rows, LENGTH, 1, LENGTH))
    zeros = jnp.zeros_like(identity)
    out, pull_back = jax.vjp(lambda v: jflash.attention(zeros, zeros, v, **options), identity)
    return out[:, :, 0] > 0, pull_back(identity)[0][:, :, 0].mT > 0


@pytest.mark.parametrize("part", range(2))
def test_functions_on_a_grid(part):
    functions = list(FUNCTIONS.values())[part::2]

    def on_grid(function, i, j):
        return over_axes(lambda i, j: as_mask(function).fn(0, 0, i, j), 2)(i, j)

    found = jax.jit(lambda *places: [on_grid(each, *places) for each in functions])(*PLACES)
    for function, seen in zip(functions, found, strict=True):
        np.testing.assert_array_equal(np.broadcast_to(seen, (LENGTH, LENGTH)), dense(function))


@pytest.mark.parametrize("name", ["neighbours", "neighbours in a volume", "seed 2"])
def test_mask_functions(name, implementation, dtype):
    options = {"mask": as_mask(FUNCTIONS[name]), "implementation": implementation}
    for seen in jax.jit(functools.partial(seen_by_each_pass, dtype, **options))():
        np.testing.assert_array_equal(seen[0], dense(FUNCTIONS[name]))


@pytest.mark.parametrize("seed", [2, 12])
def test_score_mods(seed, implementation, dtype):
    options = {"score_mod": as_score_mod(in_both_places(seed)), "implementation": implementation}
    for seen in jax.jit(functools.partial(seen_by_each_pass, dtype, **options))():
        np.testing.assert_array_equal(seen[0], dense(in_both_places(seed)))


def test_traced_schedules(implementation, dtype):
    reach = 40, 7

    @jax.jit
    def run(x):
        options = traced_options(x) | {"mask": masks.Window(*reach)}
        return seen_by_each_pass(dtype, x.shape[1], implementation=implementation, **options)

    for x in np.random.default_rng(0).integers(-LENGTH, LENGTH, (4, 3, 6), np.int32):
        expected = visible(6, LENGTH, LENGTH, local_window_size=reach, **traced_options(x))
        for seen in run(x):
            np.testing.assert_array_equal(seen, expected[:, 0])
