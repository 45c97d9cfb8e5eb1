"""Compiles the block-sparse kernels to machine code for each generation of GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jflash import sparse
from jflash.compat.triton_ops import matmul, softmax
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


@pytest.mark.parametrize(("block", "free"), [(1, 1), (3, 125), (200, 253)])
def test_odd_sizes_fit_the_smallest_card(block, free, kernels_of):
    for kernel in compile_all(kernels_of, 86, block, jnp.float16, free):
        assert kernel.shared_bytes <= SHARED_MEMORY[86] * 1024, kernel.name
