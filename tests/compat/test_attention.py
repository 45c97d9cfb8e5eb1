"""`triton_ops.attention`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from jflash.compat.triton_ops import attention
from tests.support.sparse import dense
from tests.support.sparse.dense import normal

ATOL = {jnp.float16: 1e-2, jnp.bfloat16: 1e-1}


def check(shape, dtype, causal, scale, sequence_parallel=False):
    inputs = [normal(shape, dtype, seed, 0.5) for seed in range(3)]
    got, d_out = dense.with_gradients(
        lambda *x: attention(*x, causal, scale, sequence_parallel), *inputs
    )
    is_seen = np.tri(shape[2], dtype=bool) | (not causal)
    want = dense.attention(*inputs, d_out, is_seen, shape[3] ** -0.5 if scale is None else scale)
    dense.assert_near(got, want, dtype, atol=ATOL[dtype], rtol=0)


def test_the_worked_example(each_default, dtype):
    q, k, v = (jnp.array(x, dtype).reshape(1, 1, 2, 1) for x in ([1, 1], [0, 2], [10, 20]))
    out, pull_back = jax.vjp(lambda *x: attention(*x, True, 0.5), q, k, v)
    want = [[10, 17.3106], [0, 1.9661], [-0.9831, 0.9831], [1.2689, 0.7311]]
    rtol = 4 * float(jnp.finfo(dtype).eps)
    np.testing.assert_allclose(np.squeeze([out, *pull_back(q)]), want, atol=5e-5, rtol=rtol)
    options = {"scale": 0.5, "is_causal": True, "return_residual": True}
    _, lse = jflash.attention(*(x.swapaxes(1, 2) for x in (q, k, v)), **options)
    np.testing.assert_allclose(lse.ravel(), [0, 1.3133], atol=5e-5)


@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", ATOL)
@pytest.mark.parametrize("D", [16, 32, 64, 128])
def test_grid(D, dtype, causal, sequence_parallel, each_default):
    check((2, 4, 512, D), dtype, causal, 0.5, sequence_parallel)


@pytest.mark.parametrize("scale", [None, 0, -0.5])
def test_any_scale_and_length(scale, each_default):
    check((2, 3, 201, 32), jnp.float16, True, scale)


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_what_makes_it_reproducible(sequence_parallel, monkeypatch):
    calls, x = [], jnp.ones((1, 1, 8, 8))
    monkeypatch.setattr(
        "jflash._api.attention.serve", lambda call, *_: calls.append(call) or call.query
    )
    attention(x, x, x, sequence_parallel=sequence_parallel)
    assert [call.reproducible for call in calls] == [not sequence_parallel]


def test_gradients_repeat_bit_for_bit(each_default):
    x = normal((1, 2, 2048, 64), jnp.bfloat16)
    gradient = jax.jit(jax.grad(lambda q: (attention(q, x, x) ** 2).sum()))
    assert len({np.asarray(gradient(x)).tobytes() for _ in range(4)}) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": np.ones((2, 8, 16), "f2")}, "q must be"),
        ({"k": np.ones((1, 2, 9, 16), "f2")}, "k must have q's shape"),
        ({"v": np.ones((1, 2, 8, 32), "f2")}, "v must have q's shape"),
        ({"v": np.ones((1, 2, 8, 16), "f4")}, "v must have q's dtype"),
        ({"causal": 0.5}, "causal"),
        ({"sm_scale": np.inf}, "sm_scale"),
        ({"sequence_parallel": None}, "sequence_parallel"),
    ],
)
def test_a_bad_argument(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attention(**dict.fromkeys("qkv", np.ones((1, 2, 8, 16), "f2")) | change)
