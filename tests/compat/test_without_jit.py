"""Under `jax.disable_jit`, NumPy arrays reach code that otherwise sees only JAX's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jflash import sparse
from jflash.compat import flash_attn, triton_ops
from tests.support.sparse.dense import normal

LAYOUT = np.tri(2, dtype=int)[None]
#: Exact in float16, since under jit a GPU skips a rounding that is undone at once.
DENSE = normal((1, 1, 8, 8), "f2").astype("f4")
PACKED = normal((1, 3, 4, 4), "f4")
TABLE = np.array([[3, 5], [6, -1]])
BSR = jax.tree.map(np.asarray, sparse.BSR.fromdense(np.tril(DENSE), 4))
CAUSAL = jax.tree.map(np.asarray, sparse.BSR.fromdense(np.tril(DENSE) != 0, 4))


def blocksparse_attention(x):
    qkv, ends = x.reshape(8, 1, 1, 8).repeat(3, 1), np.array([0, 3, 8])
    options = {"return_attn_probs": True, "convert_mask": False, "block_size": 4}
    return flash_attn.flash_blocksparse_attn_func(qkv, ends, TABLE, 0.0, 5, **options)[:2]


def postprocess(x):
    sizes = {"seqlen": 2, "head_dim": 8, "block_m": 2}
    return flash_attn.bwd_postprocess(x.reshape(1, 1, 64), 0.5, dtype="f2", **sizes)


FUNCTIONS = {
    "fromdense": lambda x: sparse.BSR.fromdense(x, 4, 4).todense(),
    "to_bcsr": lambda x: x[0, 0, 0, 0] * BSR.to_bcsr().data,
    "bsr_dense_mm": lambda x: sparse.bsr_dense_mm(BSR, x),
    "sampled_addmm": lambda x: sparse.sampled_addmm(BSR, x, DENSE).data,
    "bsr_softmax": lambda x: x[0, 0, 0, 0] * sparse.bsr_softmax(BSR).todense(),
    "attention": lambda x: sparse.scaled_dot_product_attention(x, DENSE, DENSE, CAUSAL),
    "sdd": lambda x: triton_ops.matmul(LAYOUT, 4, "sdd")(x, DENSE),
    "dds": lambda x: triton_ops.matmul(LAYOUT, 4, "dds")(x, PACKED),
    "softmax": lambda x: triton_ops.softmax(LAYOUT, 4)(PACKED, rel_logits=x, is_causal=True),
    "blocksparse_attention": blocksparse_attention,
    "postprocess": postprocess,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_and_gradients_are_the_same(name):
    def both(x):
        result, pull_back = jax.vjp(FUNCTIONS[name], jnp.asarray(x))
        return jax.tree.leaves((FUNCTIONS[name](x), pull_back(result)))

    with jax.default_matmul_precision("highest"):
        want = jax.jit(both)(DENSE)
        with jax.disable_jit():
            got = both(DENSE)
    for x, y in zip(got, want, strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-5, atol=1e-5)
