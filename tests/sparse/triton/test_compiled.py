"""Compiles the block-sparse kernels to machine code for each generation of GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jflash import sparse
from jflash.compat.triton_ops import matmul, softmax
from tests.support import h200
from tests.support.triton.machine_code import SHARED_MEMORY

pytestmark = pytest.mark.needs("triton compiler")


def compile_all(kernels_of, capability, block, dtype, free):
    """Each product with its gradients, and the softmax with every option."""
    layout = np.tril(np.ones((1, 32, 32), int))

    def loss(x, relative):
        scores = matmul(layout, block, "sdd", trans_b=True)(x, x)
        weights = softmax(layout, block)(scores, scale=0.5, rel_logits=relative, is_causal=True)
        return matmul(layout, block, "dds", trans_c=True)(x.mT, weights).sum()

    x = jax.ShapeDtypeStruct((8, 1, 32 * block, free), dtype)
    kernels = kernels_of(capability, jax.value_and_grad(loss, (0, 1)), x, x)
    names = {"jflash_sample", "jflash_multiply", "jflash_softmax", "jflash_softmax_backward"}
    assert {kernel.name for kernel in kernels} == names
    return kernels


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize(
    ("capability", "block"),
    [
        (80, 64),
        (86, 16),
        (86, 64),
        (86, 128),
        (90, 32),
        (90, 128),
        (100, 64),
        (100, 128),
        (120, 64),
    ],
)
def test_it_fits_the_card(capability, block, dtype, kernels_of, tmp_path):
    for kernel in compile_all(kernels_of, capability, block, dtype, 512):
        assert kernel.shared_bytes <= SHARED_MEMORY[capability] * 1024, kernel.name
        assert kernel.spilled_bytes(tmp_path) <= 256, kernel.name


def test_the_kernels_of_a_bsr_which_may_be_malformed(kernels_of, tmp_path):
    def loss(bsr, x):
        return sparse.bsr_dense_mm(sparse.bsr_softmax(bsr), x).sum()

    bsr = sparse.BSR.fromdense(np.ones((256, 256), jnp.bfloat16), 128)
    x = jax.ShapeDtypeStruct((256, 2**14), jnp.bfloat16)
    kernels = kernels_of(90, jax.value_and_grad(loss, allow_int=True), bsr, x)
    assert len({kernel.name for kernel in kernels}) == 4
    for kernel in kernels:
        assert kernel.spilled_bytes(tmp_path) <= 256, kernel.name


@pytest.mark.parametrize("block", [16, 128])
def test_long_rows_fit_the_registers(block, kernels_of, tmp_path):
    operation = softmax(np.ones((1, 1, 2**15 // block), int), block)
    x = jax.ShapeDtypeStruct((1, 2**15 // block, block, block), jnp.bfloat16)
    (kernel,) = kernels_of(90, lambda x: operation(x, scale=0.5), x)
    assert kernel.spilled_bytes(tmp_path) <= 256


@pytest.mark.parametrize("varied", ["blocks", "scale"])
def test_the_tangent_of_long_rows_fits_the_registers(varied, kernels_of, tmp_path):
    """With a tangent of the scale, the kernel gets that of the logits in float32."""
    operation = softmax(np.ones((1, 1, 256), int), 128)

    def tangent(x, scale):
        if varied == "blocks":
            return jax.jvp(lambda x: operation(x, scale=scale), [x], [x])
        return jax.jvp(lambda scale: operation(x, scale=scale), [scale], [scale])

    kernels = kernels_of(90, tangent, jax.ShapeDtypeStruct((1, 256, 128, 128), jnp.bfloat16), 0.5)
    assert [kernel.name for kernel in kernels] == ["jflash_softmax", "jflash_softmax_backward"]
    assert kernels[1].spilled_bytes(tmp_path) <= 256


@pytest.mark.parametrize(("block", "free"), [(1, 1), (3, 125), (200, 253)])
def test_odd_sizes_fit_the_smallest_card(block, free, kernels_of):
    for kernel in compile_all(kernels_of, 86, block, jnp.float16, free):
        assert kernel.shared_bytes <= SHARED_MEMORY[86] * 1024, kernel.name


def jvp(function):
    return lambda *x: jax.jvp(function, x, tuple(map(jnp.sin, x)))


def grad(function):
    def loss(x):
        return sum(jnp.sin(y).sum() for y in jax.tree.leaves(function(*x)))

    return lambda *x: jax.grad(loss)(x)


def jvp_by_one(function):
    return lambda a, b: jvp(lambda b: function(a, b))(b)


def jacfwd(function):
    return lambda a, b: jax.jacfwd(lambda row: function(a, row * b))(b[0, 0, 0])


@pytest.mark.needs("mosaic compiler")
@pytest.mark.parametrize(
    ("program", "count"),
    [
        (jvp_by_one, 2),
        (jacfwd, 1),
        (jvp, 3),
        (grad, 3),
        pytest.param(lambda f: jvp(grad(f)), 9, id="jvp_of_grad"),
        pytest.param(lambda f: grad(jvp(f)), 9, id="grad_of_jvp"),
    ],
)
def test_a_product_runs_one_kernel_for_each_term(program, count):
    product = matmul(np.tri(2, dtype=int)[None], 32, "sdd")
    x = jnp.ones((1, 1, 64, 64), jnp.bfloat16)
    text = h200.lower(jax.jit(program(product)), (x, x)).compile().as_text()
    assert text.count('custom_call_target="triton') == count
