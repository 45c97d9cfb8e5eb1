"""The layer for Keras, beside Keras's own."""

import functools
import inspect
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from jflash import masks
from tests.support.frameworks import HEADS, IDS, LAYOUT, WIDTH, assert_alike, inputs
from tests.support.oracle import assert_close
from tests.support.with_reference import chance, normal

keras = pytest.importorskip("keras")

T, S = 40, 24
X, MEMORY = inputs(T=T), normal(2, S, 12)
GRID, OTHER_GRID = normal(2, 5, 6, 12), normal(2, 3, 4, 12)
#: The second row is padded on the left, where a causal mask leaves a query with no key.
REAL = np.stack([np.arange(T) < 30, np.arange(T) >= 7])
TOKENS = np.where(REAL, np.arange(T) % 9 + 1, 0).astype(np.int32)
OURS, THEIRS = jflash.nn.keras.MultiHeadAttention, keras.layers.MultiHeadAttention


def make(kind, **settings):
    """Keras's own initializers take longer to compile than most tests take to run."""
    return kind(HEADS, 16, kernel_initializer="zeros", **settings)


def trained(layer):
    return [0.15 * normal(*x.shape, seed=seed) for seed, x in enumerate(layer.trainable_variables)]


class Masked(keras.layers.Layer):
    """Gives its input a Keras mask, as an embedding does."""

    def __init__(self, real):
        super().__init__()
        self.compute_mask = lambda *_: real
        self.supports_masking = True

    def call(self, x):
        return x + 0


def with_gradients(layer, arrays, keras_masks=(), **arguments):
    """The results, and the gradients of the weights and the inputs."""
    layer.build(*(x.shape for x in (arrays * 2)[: max(2, len(arrays))]))
    state = [x.value for x in layer.non_trainable_variables]

    def apply(weights, *arrays):
        masked = [Masked(jnp.asarray(y))(x) for x, y in zip(arrays, keras_masks, strict=False)]
        arrays = (*masked, *arrays[len(masked) :])
        arrays = arrays if len(arrays) > 1 else arrays * 2
        pairs = zip(
            layer.trainable_variables + layer.non_trainable_variables, weights + state, strict=True
        )
        with keras.StatelessScope(list(pairs)):
            return layer(*arrays, **arguments)

    @jax.jit
    def both(*arrays):
        out, pull_back = jax.vjp(apply, *arrays)
        return out, pull_back(jax.tree.map(lambda x: normal(*x.shape).astype(x.dtype), out))

    return both(trained(layer), *arrays)


def with_empty_rows(*shape):
    mask = chance(0.5, *shape)
    mask[..., 3, :] = False
    return mask


CAUSAL, SCORES = {"use_causal_mask": True}, {"return_attention_scores": True}
#: With a rate of dropout, even outside training, Keras runs other code, whose empty rows differ.
UNFUSED = {"dropout": 0.5}
CASES = {
    "plain": ({}, (X,), {}),
    "causal_cross": ({}, (X, MEMORY, MEMORY[..., :5]), CAUSAL),
    "sizes": (
        {"value_dim": 24, "output_shape": (3, 7), "use_bias": False, "use_gate": True} | UNFUSED,
        (X, MEMORY),
        {"attention_mask": with_empty_rows(2, T, S)},
    ),
    "mask_of_all_rows": ({}, (X, MEMORY), {"attention_mask": with_empty_rows(T, S).astype(int)}),
    "mask_by_head": ({}, (X,), {"attention_mask": with_empty_rows(2, HEADS, T, T)}),
    "window_past_the_keys": ({"sliding_window": 5, "use_gate": True}, (X, MEMORY), {}),
    "causal_window": ({"sliding_window": 5}, (X,), CAUSAL),
    "keras_masks": ({}, (X,), {"keras_masks": [REAL]} | CAUSAL),
    "keras_masks_unfused": (UNFUSED, (X,), {"keras_masks": [REAL]} | CAUSAL),
    "masks_by_name": (
        {},
        (X, MEMORY, MEMORY),
        {"query_mask": REAL, "value_mask": REAL[:, :S], "key_mask": REAL[:, -S:].astype(int)},
    ),
    "scores": ({}, (X, MEMORY), {"keras_masks": [REAL, REAL[:, :S]]} | CAUSAL | SCORES),
    "two_axes": ({}, (GRID, OTHER_GRID), {"attention_mask": chance(0.3, 2, 5, 1, 3, 4)} | SCORES),
    "swapped_axes": ({"attention_axes": (2, 1)}, (GRID, OTHER_GRID), SCORES),
    "first_axis": ({"attention_axes": 1}, (GRID,), CAUSAL | SCORES),
    "last_axis": ({"attention_axes": -2}, (GRID,), {"keras_masks": [chance(0.7, 2, 5, 6)]}),
    "shared_queries": (UNFUSED, (X[:1], MEMORY), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients(case, in_float32):
    settings, arrays, arguments = CASES[case]
    got = with_gradients(make(OURS, **settings, implementation=in_float32), arrays, **arguments)
    assert_alike(got, with_gradients(make(THEIRS, **settings), arrays, **arguments))


@pytest.mark.parametrize(("settings", "is_mean"), [({}, True), (UNFUSED, False)])
def test_a_padded_query_gets_what_keras_gives_it(settings, is_mean):
    layer = make(OURS, **settings)
    layer.build(X.shape, X.shape)
    layer.set_weights(trained(layer))
    x = Masked(jnp.asarray(REAL))(X)
    mean = layer.value_dense(X).mean(1, keepdims=True)
    want = layer.output_dense(mean * is_mean)[0, 0]
    assert_close(layer(x, x, is_causal=False)[0, -1], want, jnp.float32)


def test_mixed_precision(implementation):
    settings, arguments = {"dtype": "mixed_bfloat16"}, {"keras_masks": [REAL]} | CAUSAL
    got = with_gradients(make(OURS, **settings, implementation=implementation), (X,), **arguments)
    assert got[0].dtype == jnp.bfloat16
    assert_alike(got, with_gradients(make(THEIRS), (X,), **arguments), jnp.bfloat16)


def test_it_takes_keras_arguments():
    got, want = (inspect.signature(x.call).parameters.values() for x in (OURS, THEIRS))
    got, want = ([(x.name, x.default) for x in each] for each in (got, want))
    assert got[: len(want)] == want
    assert make(OURS, name="a").get_config() == make(THEIRS, name="a").get_config()
    assert make(OURS, flash_attention=True, dropout=0.1).dropout == 0.1


def test_options_join():
    layer = make(OURS, mask=masks.Causal(), scale=3.0, precision=jax.lax.Precision.HIGHEST)
    options = {"segment_ids": IDS, "is_causal": False, "scale": 0.25}
    got = with_gradients(layer, (X,), attention_mask=masks.Window(9, None), **options)
    dense = (masks.Window(9, 0) & masks.Segments(IDS)).to_dense(T, T)
    assert_alike(got, with_gradients(make(THEIRS), (X,), attention_mask=dense))


def test_a_mask_by_head_joins_the_masks_of_each_row():
    """Keras would pair the rows of the second with the heads of the first."""
    by_head = chance(0.7, 2, HEADS, T, T)
    got = with_gradients(make(OURS), (X,), attention_mask=by_head, value_mask=REAL)
    dense = by_head & REAL[:, None, None]
    assert_alike(got, with_gradients(make(THEIRS), (X,), attention_mask=dense))


def test_padding_under_jflashs_options_gets_the_bias():
    layer, x = make(OURS), np.where(REAL[..., None], X, np.nan)
    layer.build(x.shape, x.shape)
    layer.set_weights(trained(layer))
    out = layer(x, x, segment_ids=REAL - 1, value_mask=REAL)
    assert np.isfinite(out).all()
    assert (out[~REAL] == layer.output_dense.bias.value).all()


def test_no_mask_is_as_large_as_the_scores():
    length = 8192
    layer, shape = make(OURS, sliding_window=100, dropout=0.1), (1, length, WIDTH)
    layer.build(shape, shape)
    state = [
        [x.value for x in each]
        for each in (layer.trainable_variables, layer.non_trainable_variables)
    ]

    def loss(x, real):
        x = Masked(real)(x)
        return layer.stateless_call(*state, x, x, value_mask=real, training=True, **CAUSAL)[0].sum()

    shapes = jax.ShapeDtypeStruct(shape, jnp.float32), jax.ShapeDtypeStruct(shape[:2], bool)
    compiled = jax.jit(jax.grad(loss)).lower(*shapes).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < length**2


def test_dropout_follows_the_seed_generator():
    def draws(kind):
        layer = make(kind, dropout=0.25, seed=3)
        layer.build(X.shape, X.shape)
        weights, state = trained(layer), [x.value for x in layer.non_trainable_variables]

        def step(state, _):
            return layer.stateless_call(weights, state, X, X, training=True)[::-1]

        clean, unchanged = jax.jit(lambda: layer.stateless_call(weights, state, X, X))()
        np.testing.assert_array_equal(unchanged, state)
        return clean, *jax.lax.scan(step, state, length=200)

    (clean, state, got), (want_clean, want_state, want) = draws(OURS), draws(THEIRS)
    assert_close(clean, want_clean, jnp.float32)
    np.testing.assert_array_equal(state, want_state)
    np.testing.assert_allclose(got.var(0).mean(), want.var(0).mean(), rtol=0.05)
    assert (abs(got.mean(0) - clean) < 6 * got.std(0) / len(got) ** 0.5).all()


def model_with(layer, **arguments):
    """The embedding's mask must reach the layer, and go on from there to the pooling."""
    tokens = keras.Input((None,), dtype="int32")
    x = keras.layers.Embedding(10, 8, "zeros", mask_zero=True)(tokens)
    x = layer(x, x, **arguments)
    model = keras.Model(tokens, [keras.layers.GlobalAveragePooling1D()(x), x])
    for variable, value in zip(model.trainable_variables, trained(model), strict=True):
        variable.assign(4 * value)
    return model


def predictions(model):
    return model.predict_on_batch(TOKENS)


def fitted(layer, rate=0.01):
    model = model_with(layer, **CAUSAL)
    model.compile(keras.optimizers.SGD(rate), ["mse", None])
    targets = [normal(2, 8), normal(2, T, 8)]
    return model, model.fit(TOKENS, targets, epochs=3, shuffle=False, verbose=0).history["loss"]


def test_fit_takes_the_same_steps():
    (got, losses), (want, want_losses) = fitted(make(OURS)), fitted(make(THEIRS))
    assert losses[0] > losses[1] > losses[2]
    assert_alike((np.array(losses), got.get_weights()), (np.array(want_losses), want.get_weights()))


def test_fit_drops_other_weights_in_each_step():
    _, losses = fitted(make(OURS, dropout=0.5), rate=0.0)
    assert len(set(losses)) == 3


@pytest.mark.parametrize("name", ["model.weights.h5", "model.keras"])
def test_weights_load_both_ways(name, tmp_path):
    settings = {"dropout": 0.1, "use_gate": True}
    layers = make(OURS, **settings, local_window_size=(T, T)), make(THEIRS, **settings)
    models = [model_with(layer) for layer in layers]
    for saved, loading in (models, models[::-1]):
        saved.set_weights([x + 1 for x in saved.get_weights()])
        (saved.save if name == "model.keras" else saved.save_weights)(tmp_path / name)
        loading.load_weights(tmp_path / name)
        np.testing.assert_equal(loading.get_weights(), saved.get_weights())


def test_keras_own_file_takes_jflashs_layer(tmp_path):
    def swap(layer):
        return OURS.from_config(layer.get_config()) if type(layer) is THEIRS else layer

    model_with(make(THEIRS, sliding_window=6), **CAUSAL).save(path := tmp_path / "model.keras")
    model = keras.saving.load_model(path)
    fast = keras.models.clone_model(model, clone_function=swap)
    fast.set_weights(model.get_weights())
    assert OURS in map(type, fast.layers)
    assert_close(predictions(fast), predictions(model), jnp.float32)


def python(program, *arguments, backend="jax"):
    command = sys.executable, "-c", program, *arguments
    variables = os.environ | {"KERAS_BACKEND": backend, "JAX_PLATFORMS": "cpu"}
    return subprocess.run(command, env=variables, text=True, capture_output=True)


def test_a_file_opens_without_jflash(tmp_path):
    """But not if Keras's layer would leave out an option."""
    program = """
import os, sys
sys.modules["jflash"] = None
import keras, numpy as np, pytest
os.chdir(sys.argv[1])
own = {"jflash>MultiHeadAttention": keras.layers.MultiHeadAttention}
model = keras.saving.load_model("plain.keras", custom_objects=own)
np.save("out.npy", model.predict_on_batch(np.load("tokens.npy"))[1])
with pytest.raises((TypeError, ValueError), match="is_causal"):
    keras.saving.load_model("causal.keras", custom_objects=own)
"""
    model = model_with(make(OURS), **CAUSAL)
    model.save(tmp_path / "plain.keras")
    model_with(make(OURS, is_causal=True)).save(tmp_path / "causal.keras")
    np.save(tmp_path / "tokens.npy", TOKENS)
    ended = python(program, tmp_path)
    assert not ended.returncode, ended.stderr
    assert_close(predictions(model)[1], np.load(tmp_path / "out.npy"), jnp.float32)


@keras.saving.register_keras_serializable("tests")
def by_distance(score, b, n, i, j):
    return score - 0.1 * abs(i - j)


def test_options_are_saved_with_a_model(tmp_path):
    sinks = keras.Variable("zeros", (HEADS,), name="sinks")
    options = {"sinks": sinks, "score_mod": by_distance, "alibi_slopes": np.linspace(0, 1, HEADS)}
    layer = make(
        OURS, mask=masks.Causal() | masks.Prefix(4), local_window_size=(20, None), **options
    )
    arguments = {"segment_ids": (IDS, IDS), "precision": jax.lax.Precision.HIGHEST}
    model = model_with(layer, attention_mask=masks.Blocks(LAYOUT, 8), **arguments)
    before = sinks.numpy()
    model.compile(keras.optimizers.SGD(0.1), ["mse", None])
    model.train_on_batch(TOKENS, [normal(2, 8), normal(2, T, 8)])
    assert (sinks.numpy() != before).all()
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_equal(loaded.get_weights(), model.get_weights())
    np.testing.assert_equal(predictions(loaded), predictions(model))


def test_layers_still_share_a_variable_when_loaded(tmp_path):
    sinks = keras.Variable("ones", (HEADS,))
    x = tokens = keras.Input((T, WIDTH))
    for each in (sinks, sinks, keras.Variable("zeros", (HEADS,))):
        x = make(OURS, sinks=each)(x, x)
    (model := keras.Model(tokens, x)).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    first, second, third = (layer._options["sinks"] for layer in loaded.layers[1:])
    assert first is second
    assert first is not third
    assert first is not sinks
    np.testing.assert_equal(loaded.get_weights(), model.get_weights())


def by_table(table, score, b, n, i, j):
    return score + table[jnp.clip(i - j, 0, 3)]


@pytest.mark.parametrize("is_partial", [False, True])
def test_a_variable_that_a_score_mod_names_is_learned(is_partial):
    table = keras.Variable("zeros", (4,))
    function = functools.partial(by_table, table) if is_partial else lambda *x: by_table(table, *x)
    model = model_with(make(OURS, score_mod=function))
    before = table.numpy()
    model.compile(keras.optimizers.SGD(0.1), ["mse", None])
    model.train_on_batch(TOKENS, [normal(2, 8), normal(2, T, 8)])
    assert (table.numpy() != before).all()
    with pytest.raises(TypeError, match="give score_mod to the layer's constructor"):
        model_with(make(OURS), score_mod=function)


def test_a_layer_adopts_the_variables_of_helpers_but_not_of_other_layers():
    table, other = keras.Variable("zeros", (4,)), keras.layers.Embedding(4, 1, "zeros")
    other.build()

    def helper(*x):
        return by_table(table, *x) + other.embeddings[0, 0]

    (adopted,) = make(OURS, score_mod=lambda s, *at: helper(s, *at)).weights
    assert adopted is table


def test_a_functional_call_refuses_a_variable():
    with pytest.raises(TypeError, match="give sinks to the layer's constructor"):
        model_with(make(OURS), sinks=keras.Variable("zeros", (HEADS,)))


def test_mixed_precision_does_not_round_a_variable():
    def out(bias):
        layer = make(OURS, dtype="mixed_bfloat16", bias=bias)
        layer.build(X.shape, X.shape)
        for dense in (layer.value_dense, layer.output_dense):
            dense.set_weights(trained(dense))
        return np.asarray(layer(X, X), np.float32)

    bias = 1000 + normal(T, T)  # In bfloat16, all of these are the same.
    np.testing.assert_array_equal(out(keras.Variable(bias)), out(bias))


def test_scores_of_a_length_that_is_not_known_yet():
    class Block(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.attention = make(OURS)

        def call(self, x):
            return self.attention(x, x, **SCORES)[1]

    assert Block()(keras.Input((None, WIDTH))).shape == (None, HEADS, None, None)


def test_without_dropout_training_may_be_traced():
    layer = make(OURS)
    want = layer(X, X)
    assert_close(jax.jit(lambda flag: layer(X, X, training=flag))(True), want, jnp.float32)


def test_each_kind_of_mask_is_saved():
    every = [
        masks.Causal() & ~masks.Window(3, None) | masks.Prefix(np.array([2, 5])),
        masks.Segments(IDS, jnp.asarray(IDS)) & chance(0.5, T, T),
        masks.Blocks(LAYOUT, (8, 8)),
        masks.Selected(np.array([[0, -1], [1, 0]]), (20, 8)),
        masks.Neighborhood((5, 8), (3, 3), (1, 2)),
        masks.Tree(np.arange(T) // 2 - 1),
    ]
    names = {type(x).__name__ for mask in every for x in jflash._masks.atoms(mask)}
    assert set(masks.__all__) - names == {"FromFunction", "Window", "plot"}
    for mask in every:
        config = keras.Model.to_json(make(OURS, mask=mask))
        loaded = keras.models.model_from_json(config)._options["mask"]
        assert jax.tree.structure(loaded) == jax.tree.structure(mask)
        np.testing.assert_equal(*([*map(np.asarray, jax.tree.leaves(x))] for x in (loaded, mask)))
    with pytest.raises(TypeError, match="cannot hold the function in the mask"):
        make(OURS, mask=masks.FromFunction(lambda b, n, i, j: i > j)).get_config()


def test_symbolic_scores_have_the_real_shape():
    query, value = keras.Input((5, None, 12)), keras.Input((5, 4, 12))
    _, scores = make(OURS, attention_axes=2)(query, value, is_causal=True, **SCORES)
    assert scores.shape == (None, 5, HEADS, None, 4)


def test_mistakes_are_named():
    layer = make(OURS)
    with pytest.raises(TypeError, match="give it as attention_mask"):
        layer(X, X, mask=masks.Causal())
    with pytest.raises(TypeError, match="is_casual"):
        layer(keras.Input((T, WIDTH)), keras.Input((T, WIDTH)), is_casual=True)
    with pytest.raises(TypeError, match="Use is_causal"):
        make(OURS, causal=True)
    for name in ("dropout_rate", "dropout_p"):
        with pytest.raises(TypeError, match=r"Use the constructor's dropout\."):
            make(OURS, **{name: 0.1})
    for name in ("attn_mask", "key_padding_mask", "mask_mod"):
        with pytest.raises(TypeError, match="Use attention_mask"):
            layer(X, X, **{name: REAL})
    with pytest.raises(TypeError, match="FromFunction"):
        layer(X, X, attention_mask=lambda b, n, i, j: i >= j)
    with pytest.raises(ValueError, match="attention_mask must broadcast"):
        layer(X, X, attention_mask=np.ones((2, T, S), bool))
    with pytest.raises(ValueError, match="value_mask must broadcast"):
        layer(X, X, value_mask=REAL[:, :S])
    with pytest.raises(ValueError, match="need one attention axis"):
        make(OURS)(GRID, GRID, **CAUSAL)
    with pytest.raises(ValueError, match="additive mask"):
        layer(X, X, attention_mask=-1e9 * np.tri(T))
    additive = np.stack([np.tri(T), -1e9 * np.tri(T)])
    out = jax.jit(lambda mask: layer(X, X, attention_mask=mask))(additive)
    assert np.isfinite(out[0]).all()
    assert np.isnan(out[1]).all()


@pytest.mark.parametrize("backend", ["numpy", "tensorflow"])
def test_another_back_end_is_refused(backend):
    program = "import sys; sys.modules['tensorflow'] = None; import jflash.nn.keras"
    last_line = python(program, backend=backend).stderr.splitlines()[-1]
    assert f"Keras's back end is {backend}. Set the environment variable KERAS_BACKEND" in last_line
