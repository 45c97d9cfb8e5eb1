"""Bad arguments of the block-sparse functions, and the choice of their kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jflash import sparse
from jflash._backends.base import Device
from jflash._dispatch import choose, devices

BSR = sparse.BSR.fromdense(np.ones((2, 4, 6), "f4"), 2)
MASK = sparse.BSR.fromdense(np.ones((4, 6), bool), 2)


def ones(*shape, dtype="f4"):
    return np.ones(shape, dtype)


VALID = {
    "bsr_dense_mm": {"bsr": BSR, "dense": ones(6, 3)},
    "sampled_addmm": {"input": BSR, "mat1": ones(4, 3), "mat2": ones(3, 6)},
    "bsr_softmax": {"input": BSR},
    "scaled_dot_product_attention": {
        "query": ones(4, 8),
        "key": ones(6, 8),
        "value": ones(6, 5),
        "attn_mask": BSR,
    },
}
BAD = {
    "bsr_dense_mm": [
        ({"bsr": ones(4, 6)}, "bsr must be a jflash.sparse.BSR"),
        ({"bsr": MASK}, "bsr must have a floating"),
        ({"bsr": jax.tree.map(jnp.float32, BSR)}, "bsr's indices and indptr must be integers"),
        ({"dense": ones(6)}, "dense must be an array"),
        ({"dense": BSR}, "dense must be an array"),
        ({"dense": ones(5, 3)}, "dense must have a row"),
        ({"dense": ones(3, 6, 3)}, "batch axes must broadcast: bsr is"),
        ({"dense": ones(6, 3, dtype="f2")}, "dense must have bsr's dtype"),
    ],
    "sampled_addmm": [
        ({"input": MASK}, "boolean input needs a static beta of 0"),
        ({"mat1": ones(6, 3)}, "input must have mat1's rows"),
        ({"mat2": ones(3, 4)}, "input must have mat1's rows and mat2's columns"),
        ({"mat2": ones(2, 6)}, "mat2 must have a row"),
        ({"mat2": ones(3, 3, 6)}, "batch axes"),
        ({"mat1": ones(4, 3, dtype=int)}, "mat1 must have a floating"),
        (
            {"mat1": ones(4, 3, dtype="f2"), "mat2": ones(3, 6, dtype="f2")},
            "input must have mat1's",
        ),
        ({"alpha": ones(2)}, "alpha must be a scalar"),
        ({"beta": np.nan}, "beta must be finite"),
    ],
    "bsr_softmax": [
        ({"input": None}, "input must be a"),
        ({"input": MASK}, "input must have a floating"),
        ({"max_row_nnz": -1}, "max_row_nnz"),
    ],
    "scaled_dot_product_attention": [
        ({"is_causal": True}, "is_causal"),
        ({"attn_mask": None}, "attn_mask must be a"),
        ({"attn_mask": ones(4, 6, dtype=bool)}, "attn_mask must be a"),
        (
            {"attn_mask": sparse.BSR.fromdense(ones(4, 6, dtype="f2"), 2)},
            "attn_mask must be boolean",
        ),
        ({"query": ones(6, 8)}, "attn_mask must be"),
        ({"key": ones(6, 7)}, "key must have"),
        ({"value": ones(5, 5)}, "value must have"),
        ({"value": ones(3, 6, 5)}, "batch axes"),
        ({"scale": 0}, "scale cannot be 0"),
        ({"query": ones(4, 0), "key": ones(6, 0)}, "scale has no default"),
        ({"dropout_p": -0.1}, "dropout_p"),
        ({"dropout_p": 1.1}, "dropout_p"),
        ({"dropout_p": 0.5}, "dropout_p=0.5 needs a dropout_key"),
        ({"dropout_p": 1}, "dropout_p=1.0 needs a dropout_key"),
    ],
}


@pytest.mark.parametrize(("name", "change", "message"), [(x, *row) for x in BAD for row in BAD[x]])
def test_a_bad_argument(name, change, message):
    with pytest.raises(ValueError, match=message):
        getattr(sparse, name)(**VALID[name] | change)


def test_xla_on_a_gpu_warns_once(monkeypatch, recwarn):
    monkeypatch.setattr(devices, "device_of", lambda _: Device("gpu", "Tesla T4", 75))
    monkeypatch.setattr(choose, "_warned_about", set())
    for _ in range(2):
        assert (sparse.bsr_dense_mm(**VALID["bsr_dense_mm"]) == 6).all()
    (warning,) = recwarn
    assert "8.0 or later, not Tesla T4" in str(warning.message)
    assert warning.filename == __file__


def test_arrays_on_the_cpu_of_any_machine():
    bsr, x = jax.device_put((BSR, ones(6, 3)), jax.devices("cpu")[0])
    function = jax.value_and_grad(
        lambda b: sparse.bsr_dense_mm(sparse.bsr_softmax(b), x).sum(), allow_int=True
    )
    total, gradient = jax.jit(function)(bsr)
    assert jnp.allclose(total, 24)
    assert jnp.allclose(gradient.data, 0, atol=1e-6)
