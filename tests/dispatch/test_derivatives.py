"""Second derivatives and forward mode, against JAX's own derivatives of the float64 formula."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jflash
from tests.support.cases import CAUSAL, ints, lengths
from tests.support.oracle import (
    attend,
    draw,
    learned,
    meaning,
    plain_formula,
    with_padding,
)
from tests.support.term_cases import everything
from tests.support.with_reference import normal, runs


def loss_of(function):
    def loss(arguments):
        out, lse = function(*arguments)
        wide = jnp.promote_types(out.dtype, jnp.float32)
        return jnp.sin(out.astype(wide)).sum() + jnp.cos(jnp.where(lse > -jnp.inf, lse, 0)).sum()

    return loss


def dot(a, b):
    return sum(
        (x * y).astype("f").sum() for x, y in zip(*map(jax.tree.leaves, (a, b)), strict=True)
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


def assert_right(derivative, inputs, implementation, wrap=lambda f: f, **options):
    """`derivative(function, arguments, tangents)`, with NaN in all padding."""
    arguments = [*inputs[:3], *learned(options)]
    tangents = jax.tree.map(lambda x: normal(*x.shape, dtype=x.dtype, seed=1), arguments)
    if len(tangents) > 3:  # ALiBi multiplies its slopes' by distances.
        tangents[3] = {name: x / 64 if "slope" in name else x for name, x in tangents[3].items()}
    ours = wrap(functools.partial(attend, implementation=implementation, **options))
    dirty = [*with_padding(inputs, np.nan, **options)[:3], *arguments[3:]]
    got = jax.jit(functools.partial(derivative, ours))(dirty, tangents)

    options.pop("forward_mode", None)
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


@pytest.mark.parametrize("derivative", [jvp, reverse, reverse_over_forward, forward_over_forward])
def test_forward_mode(derivative, implementation, dtype):
    inputs = draw(dtype, B=2, T=300, K=1)
    assert_right(derivative, inputs, implementation, forward_mode=True, **MASKED)


@pytest.mark.parametrize("derivative", [jvp, forward_over_reverse, reverse_over_reverse])
def test_with_every_term(derivative, implementation, dtype):
    options = everything(2, 2, 40, 40) | CAUSAL | {"query_offset": ints(-3, 0)}
    inputs = draw(dtype, B=2, T=40)
    assert_right(derivative, inputs, implementation, forward_mode=derivative is jvp, **options)


@pytest.mark.parametrize("derivative", [forward_over_reverse, reverse_over_reverse])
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

    options = {"bias": normal(3, 3), "forward_mode": matrix is jax.jacfwd}
    assert_right(derivative, draw(dtype, B=2, T=3, H=8), implementation, **options)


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


@pytest.mark.parametrize("with_jvp", [False, True])
def test_forward_mode_keeps_the_backward_kernel(with_jvp, implementation, dtype):
    """As in MeanFlow, whose target holds a tangent and gets no gradient."""
    q, k, v, *_ = draw(dtype, T=40)
    f = functools.partial(jflash.attention, forward_mode=True, implementation=implementation)

    def loss(q):
        out, tangent = jax.jvp(f, (q, k, v), (q, k, v)) if with_jvp else (f(q, k, v), 0)
        return ((out - lax.stop_gradient(tangent)) ** 2).sum()

    kernels = re.findall(r"call=(\w+)", str(jax.make_jaxpr(jax.grad(loss))(q)))
    assert sorted(kernels) == ["backward", "forward", *["tangent"] * with_jvp]


@pytest.mark.parametrize("derivative", [jvp, forward_over_reverse, reverse_over_reverse])
def test_memory_is_linear(derivative, implementation, dtype):
    options = {"is_causal": True, "forward_mode": derivative is jvp}
    f = functools.partial(attend, implementation=implementation, **options)

    def temporary_bytes(T):
        x = [jax.ShapeDtypeStruct((1, T, 4, 64), dtype)] * 3
        compiled = jax.jit(functools.partial(derivative, f)).lower(x, x).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(2**18) <= 1.06 * 16 * temporary_bytes(2**14)
