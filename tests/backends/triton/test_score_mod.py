"""Triton's kernels run a `score_mod` as JAX would, and in few instructions."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jflash
from tests.support.hopper.assembler import endangered_negations
from tests.support.integer_code import as_score_mod, in_both_places

FLOATS = np.float32([0, 1, -1.5, 1.00390625, 3e9, -7e4, np.inf, np.nan])
INTEGERS = np.int32([0, -1, 2, 7, -7, 2**24 + 1, 2**31 - 1, -(2**31)])


def unsigned(function):
    return lambda *x: function(*(each.astype(jnp.uint32) for each in x))


def narrow(dtype):
    return lambda x, y: (x.astype(dtype) * y.astype(dtype) + 1).astype(jnp.float32)


def of_sum(function):
    return lambda x, y: function(x + y)


ORDERED = [lax.max, lax.min, lax.lt, lax.le, lax.gt, lax.ge, lax.eq, lax.ne]
ORDERED += [lambda x, y: lax.clamp(x, y, x + 2), of_sum(lax.sign), of_sum(jnp.abs)]
DIVISIONS = [lax.div, lax.rem, of_sum(lambda x: x // 3)]
LIBRARY = [lax.exp, lax.exp2, lax.logistic, lax.sqrt, lax.rsqrt, lax.tanh, lax.log, lax.log1p]
LIBRARY += [lax.expm1, lax.sin, lax.cos, lax.erf, lax.floor, lax.ceil, lax.square]
OPERATIONS = {
    "floats": [
        *(*ORDERED, lax.div, lax.pow, *map(of_sum, LIBRARY), *map(narrow, ("bfloat16", "float16"))),
        *(of_sum(lambda x, kind=kind: x.astype(kind)) for kind in ("int32", "uint32", "bool")),
        *(of_sum(lambda x, power=power: x**power) for power in (0, 5, -2)),
        *(lambda x, y: 1 / -(x * y), lambda x, y: x * y - 2, lambda x, y: 2 - x * y),
    ],
    "integers": [
        *(*ORDERED, *DIVISIONS, *map(unsigned, (*ORDERED, *DIVISIONS, of_sum(jnp.float32)))),
        *(lambda x, y: ~(x & y) ^ -((x | y) ** 3), lambda x, y: ~(x < y) == (x * y > 0)),
        *(of_sum(jnp.float32), lambda x, y: (x < y).astype(jnp.int32)),
    ],
}


def logits_of_corners(kind):
    """Head n runs operation n. Each token sees only itself, so its lse is its logit."""
    operations = OPERATIONS[kind]
    numbers = FLOATS if kind == "floats" else INTEGERS
    x, y = np.array(list(itertools.product(numbers, repeat=2))).T

    def run(operation, x, y):
        return operation(x, y).astype(numbers.dtype)

    with jax.default_device(jax.devices("cpu")[0]), jax.ensure_compile_time_eval():
        wanted = np.stack([run(each, *jnp.asarray([x, y])) for each in operations])

    def score_mod(score, b, n, i, j):
        # Values that depend on the score cannot go into a table.
        values = n, jnp.asarray(x)[i], jnp.asarray(y)[j]
        head, *operands = (jnp.where(score == 0, each, 0) for each in values)
        got = want = jnp.asarray(wanted)[n, i]
        for number, operation in enumerate(operations):
            got = lax.select(head == number, run(operation, *operands), got)
        is_right = (got == want) | ((got != got) & (want != want))
        if kind == "floats":
            is_right |= abs(got - want) < 5e-7 * abs(want)
        return jnp.where(is_right, 1.0, -1.0)

    zeros = jnp.zeros((1, len(x), len(operations), 16), jnp.bfloat16)
    options = {"score_mod": score_mod, "local_window_size": 0, "return_residual": True}
    return jflash.attention(zeros, zeros, zeros, implementation="triton", **options)[1][0]


@pytest.mark.needs("triton package")
@pytest.mark.parametrize("kind", OPERATIONS)
def test_corners_in_the_interpreter(kind, interpreted_triton):
    interpreted_triton(90)
    assert np.argwhere(logits_of_corners(kind) != 1).tolist() == []


@pytest.mark.needs("gpu")
@pytest.mark.parametrize("kind", OPERATIONS)
def test_corners_on_the_gpu(kind):
    assert np.argwhere(abs(logits_of_corners(kind) - 1) > 1e-6).tolist() == []


@pytest.mark.needs("triton compiler")
def test_every_operation_on_floats_compiles(kernels_of):
    (kernel,) = kernels_of(86, functools.partial(logits_of_corners, "floats"))
    assert not endangered_negations(kernel.ptx)


def both_passes(score_mod, x):
    attend = functools.partial(jflash.attention, implementation="triton", score_mod=score_mod)
    return jax.vjp(attend, x, x, x)[1](x)


X = jax.ShapeDtypeStruct((1, 256, 2, 128), jnp.bfloat16)


@pytest.mark.needs("triton compiler")
def test_alibi_needs_no_integers_and_leaves_no_fusion_to_ptxas(kernels_of, tmp_path):
    def score_mod(score, b, n, i, j):
        return score - 0.5**n * abs(i - j)

    kernels = kernels_of(90, functools.partial(both_passes, score_mod), X)
    assert len(kernels) == 3
    for kernel in kernels:
        assert "abs.s32" not in kernel.ptx
        assert not re.search(r"(add|sub|mul)\.f32", kernel.ptx)
        assert "serialized" not in kernel.report(tmp_path)
        assert kernel.spilled_bytes(tmp_path) <= 64


@pytest.mark.needs("triton compiler")
def test_integer_code_avoids_the_assemblers_fault(kernels_of):
    def attend(x):
        score_mod = as_score_mod(in_both_places(2))
        return jflash.attention(x, x, x, score_mod=score_mod, implementation="triton")

    (kernel,) = kernels_of(90, attend, X)
    assert not endangered_negations(kernel.ptx)
