"""The layer for Equinox, beside Equinox's own."""

import inspect
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from jflash import masks
from tests.support.frameworks import HEADS, IDS, WIDTH, assert_alike, inputs, rotate
from tests.support.oracle import assert_close
from tests.support.with_reference import chance, normal

eqx = pytest.importorskip("equinox")

T, S = 40, 24
X = inputs(T=T)
KEY = jax.random.key(0)
BIASES = {f"use_{name}_bias": True for name in ("query", "key", "value", "output")}


def theirs(**settings):
    return eqx.nn.MultiheadAttention(HEADS, WIDTH, **BIASES, **settings, key=KEY)


def ours(**settings):
    return jflash.nn.equinox.MultiheadAttention(HEADS, WIDTH, **BIASES, **settings, key=KEY)


def batched(layer, x, memory=None, mapped=None, **arguments):
    """`mapped` has the arguments that differ between the batch rows."""
    memory = x if memory is None else memory
    return jax.vmap(lambda x, y, own: layer(x, y, y, **own, **arguments))(x, memory, mapped or {})


@eqx.filter_jit
def with_gradients(layer, x, memory=None, **arguments):
    out, pull_back = eqx.filter_vjp(lambda *xs: batched(*xs, **arguments), layer, x, memory)
    return out, jax.tree.leaves(pull_back(normal(*out.shape).astype(out.dtype)))


def with_empty_rows(*shape):
    mask = chance(0.5, *shape)
    mask[..., 0, 3, :] = mask[..., -1, 5, :] = False
    return mask


def rotated(query, key, value):
    return rotate(query, np.arange(len(query))), rotate(key, np.arange(len(key))), 2 * value


SIZES = {"key_size": 12, "value_size": 12, "output_size": 20, "qk_size": 8, "vo_size": 24}
CASES = {
    "plain": ({}, None, {}),
    "process_heads": ({}, None, {"process_heads": rotated, "mask": np.tri(T, dtype=bool)}),
    "sizes": (SIZES, normal(2, S, 12), {"mapped": {"mask": with_empty_rows(2, T, S)}}),
    "numbers_by_head": ({}, None, {"mask": with_empty_rows(HEADS, T, T).astype(np.float32)}),
}


@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients(case, in_float32):
    settings, memory, arguments = CASES[case]
    got = with_gradients(ours(**settings, implementation=in_float32), X, memory, **arguments)
    assert_alike(got, with_gradients(theirs(**settings), X, memory, **arguments))


def test_16_bits(implementation):
    x, mask = X.astype(jnp.bfloat16), with_empty_rows(HEADS, T, T)
    got = with_gradients(ours(dtype=x.dtype, implementation=implementation), x, mask=mask)
    assert got[0].dtype == x.dtype
    assert_alike(got, with_gradients(theirs(dtype=x.dtype), x, mask=mask), x.dtype)


def test_it_takes_equinoxs_arguments():
    for method in ("__init__", "__call__"):
        got, want = (inspect.signature(getattr(type(x), method)) for x in (ours(), theirs()))
        got, want = (
            [(x.name, x.kind, x.default) for x in y.parameters.values()] for y in (got, want)
        )
        assert got[:-1] == want


def test_options_join():
    layer = ours(mask=masks.Causal(), local_window_size=(30, None), scale=np.float32(3))
    mapped = {"segment_ids": IDS}
    got = with_gradients(layer, X, mapped=mapped, mask=masks.Window(9, None), scale=0.25)
    dense = (masks.Window(9, 0) & masks.Segments(IDS)).to_dense(T, T)[:, 0]
    assert_alike(got, with_gradients(theirs(), X, mapped={"mask": dense}))


def test_padding_under_jflashs_options_gets_the_bias():
    layer, x = ours(is_causal=True), np.where(np.arange(T)[:, None] < 30, X[0], np.nan)
    ids = np.where(np.arange(T) < 30, 0, -1)
    out = layer(x, x, x, np.ones((T, T), bool), segment_ids=ids)
    assert np.isfinite(out).all()
    np.testing.assert_array_equal(out[30:], np.tile(layer.output_proj.bias, (10, 1)))


def test_an_empty_row_passes_jaxs_checks():
    layer, mask = ours(), with_empty_rows(HEADS, T, T)
    with jax.debug_nans(True), jax.debug_infs(True):
        assert np.isfinite(jax.grad(lambda x: layer(x, x, x, mask).sum())(X[0])).all()


def test_an_array_among_the_options_is_learned():
    layer = ours(sinks=jnp.zeros(HEADS), is_causal=True)
    got = eqx.filter_jit(eqx.filter_grad(lambda layer: batched(layer, X).var()))(layer)
    want = jax.jit(jax.grad(lambda x: batched(ours(is_causal=True), X, sinks=x).var()))
    assert got.options["sinks"].all()
    assert_close(got.options["sinks"], want(jnp.zeros(HEADS)), jnp.float32)


def test_a_stack_of_layers_is_scanned():
    def apply(kind, options, **arguments):
        stack = eqx.filter_vmap(lambda key: kind(HEADS, WIDTH, **options, key=key))
        arrays, rest = eqx.partition(stack(jax.random.split(KEY)), eqx.is_array)

        @jax.checkpoint
        def step(x, arrays):
            return x + batched(eqx.combine(arrays, rest), x, **arguments), None

        run = jax.value_and_grad(lambda arrays: jax.lax.scan(step, X, arrays)[0].var())
        out, gradients = jax.jit(run)(arrays)
        return out, jax.tree.leaves(gradients)

    got = apply(type(ours()), {"mask": masks.Causal()})
    assert_alike(got, apply(type(theirs()), {}, mask=np.tri(T, dtype=bool)))


def test_dropout():
    layer, x = ours(dropout_p=0.25), X[0]
    call = eqx.filter_jit(lambda layer, **arguments: layer(x, x, x, **arguments))
    clean = call(theirs())
    assert_close(call(layer, inference=True), clean, jnp.float32)
    assert_close(call(eqx.nn.inference_mode(layer)), clean, jnp.float32)
    with pytest.warns(UserWarning, match="inference"):
        assert_close(call(layer, deterministic=True), clean, jnp.float32)
    with pytest.raises(RuntimeError, match="needs a key"):
        call(layer)

    keys = jax.random.split(KEY, 200)
    got, want = (
        jax.vmap(lambda key, layer=layer: call(layer, key=key, inference=False))(keys)
        for layer in (ours(dropout_p=0.25, inference=True), theirs(dropout_p=0.25))
    )
    np.testing.assert_allclose(got.var(0).mean(), want.var(0).mean(), rtol=0.05)
    assert (abs(got.mean(0) - clean) < 6 * got.std(0) / len(keys) ** 0.5).all()


def test_checkpoints_load_both_ways(tmp_path):
    path = tmp_path / "model.eqx"
    options = {"is_causal": True, "logits_soft_cap": 30.0, "mask": masks.Window(4, 4)}
    models = [ours(**options), ours(dropout_p=0.5)], [theirs(), theirs(dropout_p=0.5)]
    for saved, loading in (models, models[::-1]):
        saved = jax.tree.map(lambda x: x + 1 if eqx.is_array(x) else x, saved)
        eqx.tree_serialise_leaves(path, saved)
        loaded = eqx.tree_deserialise_leaves(path, loading)
        assert eqx.tree_equal(jax.tree.leaves(loaded), jax.tree.leaves(saved))
    assert eqx.tree_equal(pickle.loads(pickle.dumps(models[0])), models[0])


def test_a_mask_of_numbers_loads_into_an_abstract_layer(tmp_path):
    def make():
        return ours(mask=jnp.tri(T))

    eqx.tree_serialise_leaves(path := tmp_path / "model.eqx", make())
    loaded = eqx.tree_deserialise_leaves(path, eqx.filter_eval_shape(make))
    assert_close(batched(loaded, X), batched(theirs(), X, mask=np.tri(T)), jnp.float32)


def test_without_dropout_inference_may_be_traced():
    call = jax.jit(lambda flag: batched(ours(), X, inference=flag))
    assert_close(call(False), batched(theirs(), X), jnp.float32)


def test_new_arrays_and_equal_layers_compile_nothing(compiles):
    call = eqx.filter_jit(lambda layer, x: layer(x, x, x))
    layers = [ours(mask=masks.Causal() & masks.Segments(ids), scale=0.5) for ids in IDS]
    assert compiles(lambda: call(layers[0], X[0]))
    assert not compiles(lambda: call(layers[1], X[1]))


def test_mistakes_are_named():
    x, layer = X[0], ours()
    with pytest.raises(ValueError, match=r"query must be \[tokens, features\].*jax.vmap"):
        layer(X, X, X)
    with pytest.raises(ValueError, match="process_heads must keep the shapes"):
        layer(x, x, x, process_heads=lambda q, k, v: (q, k[1:], v[1:]))
    with pytest.raises(ValueError, match="mask"):
        layer(x, x, x, np.ones((3, T, T), bool))
    with pytest.raises(ValueError, match="additive mask"):
        layer(x, x, x, -1e9 * np.tri(T))
    for name in ("dropout_rate", "dropout"):
        with pytest.raises(TypeError, match=r"Use the constructor's dropout_p\."):
            ours(**{name: 0.1})
    with pytest.raises(TypeError, match=r"eqx\.filter_jit"):
        jax.jit(lambda layer: layer(x, x, x))(layer)
    assert np.isnan(jax.jit(lambda mask: layer(x, x, x, mask))(-1e9 * np.tri(T))).all()
