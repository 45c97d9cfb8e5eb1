"""Derivatives of whole losses, to any order, against JAX's own of the float64 formula.

tests/backends/derivatives holds attention's own derivatives to the accuracy guarantee.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jflash
from tests.support import slow_back_end
from tests.support.cases import CAUSAL, lengths
from tests.support.oracle import (
    attend,
    draw,
    learned,
    meaning,
    plain_formula,
    with_padding,
)
from tests.support.with_reference import normal, runs


def loss_of(function):
    def loss(arguments):
        out, lse = function(*arguments)
        wide = jnp.promote_types(out.dtype, jnp.float32)
        return jnp.sin(out.astype(wide)).sum() + jnp.cos(jnp.where(lse > -jnp.inf, lse, 0)).sum()

    return loss


def dot(a, b):
    return sum(
        (x * y).astype(jnp.promote_types(x.dtype, "f")).sum()
        for x, y in zip(*map(jax.tree.leaves, (a, b)), strict=True)
    )


def jvp(f, x, dx):
    return jax.jvp(lambda x: f(*x), [x], [dx])[1]


def forward_over_reverse(f, x, dx):
    return jax.jvp(jax.grad(loss_of(f)), [x], [dx])[1]


def reverse_over_reverse(f, x, dx):
    return jax.grad(lambda x: dot(jax.grad(loss_of(f))(x), dx))(x)


def reverse_over_forward(f, x, dx):
    return jax.grad(lambda x: sum(jax.jvp(loss_of(f), [x], [dx])))(x)


def forward_over_forward(f, x, dx):
    return jax.jvp(lambda x: jvp(f, x, dx), [x], [dx])[1]


def reverse(f, x, _):
    return jax.grad(loss_of(f))(x)


def meanflow(f, x, dx):
    def loss(x):
        (out, _), (tangent, _) = jax.jvp(lambda x: f(*x), [x], [dx])
        wide = jnp.promote_types(out.dtype, jnp.float32)
        return ((out - lax.stop_gradient(tangent)).astype(wide) ** 2).sum()

    return jax.grad(loss)(x)


def third_forwards(f, x, dx):
    return jax.jvp(lambda x: forward_over_reverse(f, x, dx), [x], [dx])[1]


def third_in_reverse(f, x, dx):
    return jax.grad(lambda x: dot(reverse_over_reverse(f, x, dx), dx))(x)


def third_of_a_tangent(f, x, dx):
    return jax.grad(lambda x: dot(reverse_over_forward(f, x, dx), dx))(x)


IN_FORWARD_MODE = jvp, meanflow, reverse_over_forward, forward_over_forward, third_of_a_tangent


def assert_right(derivative, inputs, implementation, wrap=lambda f: f, on_xla=False, **options):
    """`derivative(function, arguments, tangents)`, with NaN in all padding."""
    arguments = [*inputs[:3], *learned(options)]
    tangents = jax.tree.map(lambda x: normal(*x.shape, dtype=x.dtype, seed=1), arguments)
    options.setdefault("forward_mode", derivative in IN_FORWARD_MODE)
    ours = wrap(functools.partial(attend, implementation=implementation, **options))
    dirty = [*with_padding(inputs, np.nan, **options)[:3], *arguments[3:]]
    with slow_back_end.expected(on_xla, implementation):
        got = jax.jit(functools.partial(derivative, ours))(dirty, tangents)

    del options["forward_mode"]
    plain = wrap(functools.partial(plain_formula, **meaning(inputs, **options)[1]))
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        wide = jax.tree.map(lambda x: x.astype(np.float64), (arguments, tangents))
        want = jax.device_get(jax.jit(functools.partial(derivative, plain))(*wide))
    tolerance = 2e-5 if inputs.query.dtype == np.float32 else 8 * float(jnp.finfo("float16").eps)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max())


MASKED = CAUSAL | lengths(queries=(300, 140)) | {"segment_ids": runs((0, 270, 1, 20, -1, 10))}


@pytest.mark.parametrize("derivative", [forward_over_reverse, reverse_over_reverse])
def test_hessian_vector_product(derivative, implementation, dtype):
    assert_right(derivative, draw(dtype, B=2, T=300, K=1), implementation, **MASKED)


@pytest.mark.parametrize("derivative", [jvp, reverse, meanflow, reverse_over_forward])
def test_forward_mode(derivative, implementation, dtype):
    inputs = draw(dtype, B=2, T=300, K=1)
    assert_right(derivative, inputs, implementation, forward_mode=True, **MASKED)


@pytest.mark.parametrize(
    "derivative", [forward_over_forward, third_forwards, third_in_reverse, third_of_a_tangent]
)
def test_what_no_kernel_makes(derivative, implementation, dtype):
    inputs, options = draw(dtype, T=40, K=1, H=16), CAUSAL | lengths([35], [30])
    assert_right(derivative, inputs, implementation, on_xla=True, **options)


@pytest.mark.parametrize("derivative", [meanflow, forward_over_reverse, reverse_over_reverse])
def test_through_scan_and_checkpoint(derivative, implementation, dtype):
    def layers(f):
        def model(q, k, v):
            return lax.scan(jax.checkpoint(lambda x, _: f(x, k, v)), q, length=2)

        return model

    assert_right(derivative, draw(dtype, T=40), implementation, layers, **CAUSAL)


@pytest.mark.parametrize("matrix", [jax.hessian, lambda f: jax.jacrev(jax.jacrev(f)), jax.jacfwd])
def test_whole_matrices_by_a_shared_bias(matrix, implementation, dtype):
    def derivative(f, x, _):
        return matrix(lambda terms: loss_of(f)([*x[:3], terms]))(x[3])

    is_first = matrix is jax.jacfwd
    options = {"bias": normal(3, 3), "forward_mode": is_first, "on_xla": not is_first}
    assert_right(derivative, draw(dtype, B=2, T=3, H=8), implementation, **options)


@pytest.mark.parametrize(
    "matrix",
    [jax.jacfwd, jax.hessian, lambda f: jax.jacrev(jax.jacfwd(f))],
    ids=["jacobian", "hessian", "of_a_jacobian"],
)
def test_whole_matrices_by_the_keys(matrix, implementation, dtype):
    def derivative(f, x, _):
        return matrix(lambda key: loss_of(f)([x[0], key, x[2]]))(x[1])

    inputs = draw(dtype, T=5, S=3, K=1, H=4)
    assert_right(derivative, inputs, implementation, forward_mode=matrix is not jax.hessian)


@pytest.mark.parametrize("bias", [None, normal(4, 4)], ids=["plain", "bias"])
def test_jvp_needs_forward_mode(bias, implementation, dtype):
    q, k, v, *_ = draw(dtype, T=4, H=8)
    with pytest.raises(TypeError, match="forward_mode=True"):
        jax.jvp(lambda q: jflash.attention(q, k, v, bias, implementation=implementation), [q], [q])


@pytest.mark.parametrize("sinks", [None, np.ones(2, np.float32)], ids=["plain", "a term"])
@pytest.mark.parametrize("around", [lambda f: f, jax.jit, jax.checkpoint, jax.vmap])
@pytest.mark.parametrize("by", ["query", "key", "tangent"])
def test_the_gradient_of_a_jvp_needs_forward_mode(by, around, sinks):
    q, k, v, *_ = draw(jnp.float32, T=4, H=8)
    attend = around(lambda q, k, v: jflash.attention(q, k, v, sinks=sinks))

    def loss(x):
        given = {"query": q, "key": k, "tangent": v} | {by: x}
        along = [given["query"]], [given["tangent"]]
        return jax.jvp(lambda q: attend(q, given["key"], v), *along)[1].sum()

    with pytest.raises(TypeError, match="forward_mode=True"):
        jax.make_jaxpr(jax.grad(loss))(q)


def test_a_mapped_jvp_needs_forward_mode():
    q, k, v, *_ = draw(jnp.float32, T=4, H=8)
    forward = jax.jacfwd(lambda q: jflash.attention(q, k, v).sum())
    for function in (forward, jax.jacrev(forward)):
        with pytest.raises(TypeError, match="forward_mode=True"):
            function(q)


@pytest.mark.parametrize(
    "derivative", [jvp, meanflow, forward_over_reverse, reverse_over_reverse, reverse_over_forward]
)
def test_memory_is_linear(derivative, implementation, dtype):
    options = {"is_causal": True, "forward_mode": derivative in IN_FORWARD_MODE}
    f = functools.partial(attend, implementation=implementation, **options)

    def temporary_bytes(T):
        x = [jax.ShapeDtypeStruct((1, T, 4, 64), dtype)] * 3
        compiled = jax.jit(functools.partial(derivative, f)).lower(x, x).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(2**18) <= 1.06 * 16 * temporary_bytes(2**14)
