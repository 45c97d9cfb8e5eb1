"""`flash_attn.bwd_postprocess` and `can_implement`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jflash.compat.flash_attn import bwd_postprocess, can_implement
from tests.support.sparse.dense import normal

VALID = {"seqlen": 100, "head_dim": 40, "dtype": jnp.float16}


def test_the_worked_example():
    accumulated = normal((2, 3, 128 * 64), "f4")
    out = bwd_postprocess(accumulated, 0.5, **VALID)
    np.testing.assert_array_equal(out[:, 7, :, 5], (0.5 * accumulated[..., 453]).astype("f2"))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize(
    ("S", "D", "block_m"), [(100, 40, 128), (130, 64, 64), (1, 8, 16), (0, 8, 128)]
)
def test_it_drops_padding_and_rounds_once(S, D, block_m, dtype):
    """Most of these sums would overflow float16 before they were scaled."""
    kept, scale = normal((2, 3, S, D), "f4", spread=1e5), np.float32(1.1e-3)
    padded = np.pad(kept, [(0, 0), (0, 0), (0, -S % block_m), (0, -D % 32)], constant_values=np.nan)
    given = padded.reshape(2, 3, padded[0, 0].size)
    finish = functools.partial(bwd_postprocess, seqlen=S, head_dim=D, dtype=dtype, block_m=block_m)
    for out in (finish(given, scale), jax.jit(finish)(given, scale)):
        np.testing.assert_array_equal(out, (kept * scale).astype(dtype).swapaxes(1, 2), strict=True)
    gradient = jax.grad(lambda x: finish(x, scale).astype("f4").sum())(given)
    np.testing.assert_array_equal(gradient, scale * ~np.isnan(given))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"dtype": jnp.float32}, TypeError, "dtype must be float16"),
        ({"dtype": "torch.half"}, TypeError, "dtype must be a JAX"),
        ({"dq_accum": np.ones((1, 1, 8192), "f2")}, TypeError, "dq_accum"),
        ({"dq_accum": np.ones((1, 1, 128, 64), "f4")}, ValueError, "dq_accum"),
        ({"seqlen": 129}, ValueError, "dq_accum must be"),
        ({"head_dim": 0}, ValueError, "head_dim"),
        ({"block_m": 0}, ValueError, "block_m"),
        ({"scale": np.ones(2)}, ValueError, "scale"),
    ],
)
def test_a_bad_argument(change, error, message):
    with pytest.raises(error, match=message):
        bwd_postprocess(**{"dq_accum": np.ones((1, 1, 8192), "f4"), "scale": 1} | VALID | change)


def test_can_implement():
    assert can_implement(jnp.float16, 40, 128, 256) is True
    assert can_implement("bfloat16", 8, 7, 32) is True
    for refused in [(jnp.float32, 64, 128, 256), ("f2", 36, 128, 256), ("f2", 64, 128, 100)]:
        assert can_implement(*refused) is False
