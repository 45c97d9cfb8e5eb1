"""What the values of attention's mask mean: booleans hide keys, and floats may not seem to."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jflash.sparse import BSR, _attention, scaled_dot_product_attention
from tests.support import with_reference
from tests.support.meshes import collectives
from tests.support.sparse import dense
from tests.support.sparse.dense import draw, normal, positive

CAUSAL = np.tri(32, dtype=bool)


def booleans(shape, dtype, seed):
    return np.random.default_rng(seed).random(shape) < 0.6


def operands(*batches, dtype="f4", L=32, S=48):
    shapes = [(*batches[0], L, 16), *[(*batches[1], S, 16)] * 2]
    return [*map(normal, shapes, [dtype] * 3, range(3))]


def forward(q, k, v, is_seen):
    return dense.softmax(dense.wide(q) @ k.mT / 4, is_seen) @ v


@jax.jit
def with_gradients(mask, d_out, *arrays):
    out, pull_back = jax.vjp(lambda *x: scaled_dot_product_attention(*x, mask), *arrays)
    return out, *pull_back(d_out)


def test_a_causal_mask_hides_the_future(each_default, dtype):
    arrays, mask = operands((), (), dtype=dtype, S=32), BSR.fromdense(CAUSAL, 16)
    got = scaled_dot_product_attention(*arrays, mask)
    dense.assert_near([got], [forward(*arrays, CAUSAL)], dtype)


def test_traced_booleans(each_default, dtype):
    """The two matrices share a pattern, and each serves a group of three heads."""
    drawn = draw((32, 48), (8, 12), bool, booleans, spare=2, data_batch=(2, 1))
    *arrays, d_out = *operands((2, 3), (2, 1), dtype=dtype), normal((2, 3, 32, 16), dtype, 9)
    want = dense.attention(*arrays, d_out, drawn.dense() != 0, 0.25)
    dense.assert_near(with_gradients(drawn.bsr, d_out, *arrays), want, dtype)


def test_a_vmap_in_a_scan_with_a_symbolic_batch():
    """The blocks are wider than a word of bits."""
    drawn = draw((2, 2, 2, 32, 80), (16, 40), bool, booleans, 0.6, spare=1)
    arrays = operands((2, 2, 2), (2, 2, 2), S=80)
    leaves, structure = jax.tree.flatten((*arrays, drawn.bsr))

    def layers(*leaves):
        return jax.lax.map(lambda x: attend(*x), jax.tree.unflatten(structure, leaves))

    attend, (b,) = jax.vmap(scaled_dot_product_attention), export.symbolic_shape("b")
    types = [jax.ShapeDtypeStruct((2, 2, b, *x.shape[3:]), x.dtype) for x in leaves]
    got = export.export(jax.jit(layers))(*types).call(*leaves)
    dense.assert_near([got], [forward(*arrays, drawn.dense() != 0)], jnp.float32)


def test_traced_booleans_take_less_than_a_byte_a_score(each_default):
    side, x = 2**16, jax.ShapeDtypeStruct((2**16, 16), "f2")
    data = jax.ShapeDtypeStruct((512, 128, 128), bool)
    mask = BSR(data, np.arange(512), np.arange(513), (side, side))
    compiled = jax.jit(scaled_dot_product_attention).lower(x, x, x, mask).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < side**2 / 2


@pytest.mark.parametrize("how", ["auto", "shard_map"])
def test_a_sharded_mask_is_not_gathered(how):
    """The keys are shared along the sharded axis, which would make it one of heads."""
    mesh = jax.make_mesh((4,), ("batch",), (AxisType.Auto,), devices=jax.devices("cpu"))
    drawn = draw((4, 32, 48), 16, bool, booleans, 0.6)
    (q, k, v), attend = operands((4,), ()), scaled_dot_product_attention
    specs = P("batch"), P(), P(), P("batch")
    if how == "shard_map":
        attend = jax.shard_map(attend, mesh=mesh, in_specs=specs, out_specs=P("batch"))
    placed = jax.device_put((q, k, v, drawn.bsr), tuple(NamedSharding(mesh, x) for x in specs))
    with jax.set_mesh(mesh):
        compiled = jax.jit(attend).lower(*placed).compile()
        dense.assert_near([compiled(*placed)], [forward(q, k, v, drawn.dense() != 0)], jnp.float32)
    assert not collectives(compiled)


def test_dropout_draws_for_known_booleans_as_for_traced_ones():
    """For those, the axis that shares the keys stays one of batch rows."""
    drawn, key = draw((2, 32, 48), 16, bool, share=0.6), jax.random.PRNGKey(3)
    q, k, v = operands((2,), ())
    attend = functools.partial(scaled_dot_product_attention, dropout_p=0.5, dropout_key=key)
    kept = with_reference.kept(key, 0.5, 2, 1, 32, 48, 0).reshape(2, 32, 48)
    want = 2 * kept * dense.softmax(dense.wide(q) @ k.T / 4, drawn.is_stored) @ v
    dense.assert_near([attend(q, k, v, drawn.bsr)], [want], jnp.float32)


@pytest.mark.parametrize("used", [True, np.float32(0), np.float32(-2)])
def test_a_known_pattern_costs_only_its_blocks(used, monkeypatch):
    """The spare block holds what a used one may not. The mask is made inside the program."""
    calls, serve = [], _attention.serve
    monkeypatch.setattr(_attention, "serve", lambda *x: calls.append(x[0]) or serve(*x))
    data = np.full((2, 16, 16), used)
    data[1, 0] = False if used is True else -np.inf

    def attend(x):
        return scaled_dot_product_attention(x, x, x, BSR(data, [0, 2], [0, 1, 1], (32, 32)))

    jax.eval_shape(attend, normal((32, 16), "f4"))
    (call,) = calls
    (mask,) = call.visibility.mask.parts
    assert mask.within_blocks() is None
    assert call.spoiled is None


@pytest.mark.parametrize(
    "values",
    [CAUSAL, np.where(CAUSAL, 1, -np.inf), np.where(CAUSAL, 0, -1e9), np.full(CAUSAL.shape, -1e4)],
    ids=["ones", "-inf", "-1e9", "only hidden blocks"],
)
def test_floats_that_look_like_a_mask_are_refused(values):
    def attend(x):
        return scaled_dot_product_attention(x, x, x, BSR.fromdense(values.astype("f4"), 16))

    mesh = jax.make_mesh((1,), ("x",), (AxisType.Auto,))
    mapped = jax.shard_map(attend, mesh=mesh, in_specs=P(), out_specs=P())
    for function in (attend, jax.jit(attend), jax.jit(mapped)):
        with pytest.raises(ValueError, match=r"attn_mask's stored blocks.*boolean"):
            function(jnp.ones((32, 16)))


@pytest.mark.parametrize("shared", [(4,), ()], ids=["rows", "heads"])
def test_traced_floats_that_look_like_a_mask_give_nan(shared, each_default, dtype):
    drawn = draw((4, 32, 48), 8, dtype, positive, spare=1)
    data = np.array(drawn.bsr.data)
    data[0], data[1, 0, 0, 0], data[2, 1, 2, 3], data[:, -1] = 0, 0, -np.inf, -np.inf
    mask = dataclasses.replace(drawn.bsr, data=data)
    *arrays, d_out = *operands((4,), shared, dtype=dtype), normal((4, 32, 16), dtype, 9)
    got = with_gradients(mask, d_out, *arrays)
    for x, want in zip(got, dense.attention(*arrays, d_out, drawn.is_stored, 0.25), strict=True):
        assert np.isnan(x[1:3] if x.ndim == 3 else x).all()
        if x.ndim == 3:
            dense.assert_near([x[::3]], [want[::3]], dtype)


def test_the_data_gets_no_gradient():
    mask, arrays = draw((32, 48), 16, "f4").bsr, operands((), ())

    def total(data):
        return scaled_dot_product_attention(*arrays, dataclasses.replace(mask, data=data)).sum()

    assert not jax.jit(jax.grad(total))(mask.data.at[0, 0].set(0)).any()
