"""One changed line puts each library's model on the GPU kernels, and keeps its results.

Keras catches every error of `jax.nn`, and then uses a formula of its own. So only the compiled
program tells what runs.
"""

import contextlib
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from tests.support import h200
from tests.support.frameworks import assert_alike
from tests.support.kernel_names import kernels_in
from tests.support.oracle import assert_close
from tests.support.selection import ROOT
from tests.support.with_reference import normal

#: The scores would be the largest array.
B, T, HEADS, H = 2, 320, 2, 64
WIDTH = HEADS * H
X = normal(B, T, WIDTH)
#: The second row is padded on the left, where a causal mask leaves a query with no key.
REAL = np.stack([np.arange(T) < 200, np.arange(T) >= 7])
MASK = np.tri(T, dtype=bool) & REAL[:, None]
TOKENS = np.random.default_rng(0).integers(50, size=(B, T), dtype=np.int32)


class Model(NamedTuple):
    """`apply(parameters, is_training)` runs within `context()`. The parameters are float32."""

    parameters: Any
    apply: Callable
    context: Callable = contextlib.nullcontext


def drawn(shapes):
    """Of a size that keeps the activations near 1. A norm's scale, with one axis, is near 1."""
    return [
        (x.ndim == 1) + normal(*x.shape, seed=seed) / WIDTH**0.5 for seed, x in enumerate(shapes)
    ]


def from_keras(layer, *inputs, context=contextlib.nullcontext, **arguments):
    state = [x.value for x in layer.non_trainable_variables]

    def apply(weights, is_training):
        arrays = jax.tree.map(jnp.asarray, inputs)
        return layer.stateless_call(weights, state, *arrays, training=is_training, **arguments)[0]

    return Model(drawn(layer.trainable_variables), apply, context)


def policy(dtype):
    return "float32" if dtype == jnp.float32 else "mixed_bfloat16"


def backbone(dtype):
    import keras_hub

    sizes = {"hidden_dim": WIDTH, "intermediate_dim": 96, "vocabulary_size": 50}
    heads = {"num_query_heads": HEADS, "num_key_value_heads": 1}
    return keras_hub.models.LlamaBackbone(num_layers=2, **sizes, **heads, dtype=policy(dtype))


def llama(is_changed, dtype):
    context = jflash.patch if is_changed else contextlib.nullcontext
    inputs = {"token_ids": TOKENS, "padding_mask": REAL}
    return from_keras(backbone(dtype), inputs, context=context)


def keras_layer(is_changed, dtype):
    keras = pytest.importorskip("keras")
    kind = jflash.nn.keras.MultiHeadAttention if is_changed else keras.layers.MultiHeadAttention
    layer = kind(HEADS, H, dropout=0.1, kernel_initializer="zeros", dtype=policy(dtype))
    layer.build(X.shape, X.shape)
    return from_keras(layer, X, X, value_mask=REAL, use_causal_mask=True)


def equinox_layer(is_changed, dtype):
    eqx = pytest.importorskip("equinox")
    kind = jflash.nn.equinox.MultiheadAttention if is_changed else eqx.nn.MultiheadAttention
    arrays, rest = eqx.partition(kind(HEADS, WIDTH, key=jax.random.key(0)), eqx.is_array)
    leaves, structure = jax.tree.flatten(arrays)

    def apply(leaves, _):
        layer = eqx.combine(structure.unflatten(x.astype(dtype) for x in leaves), rest)
        return jax.vmap(layer)(*[X.astype(dtype)] * 3, MASK)

    return Model(drawn(leaves), apply)


def nnx_layer(is_changed, dtype):
    nnx = pytest.importorskip("flax.nnx")
    layer = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, dtype=dtype, rngs=nnx.Rngs(0))
    graph, parameters = nnx.split(layer)
    leaves, structure = jax.tree.flatten(parameters)

    def apply(leaves, _):
        return nnx.merge(graph, structure.unflatten(leaves))(X, mask=MASK[:, None])

    return Model(drawn(leaves), apply, jflash.patch if is_changed else contextlib.nullcontext)


NEEDS_KERAS_HUB = pytest.mark.needs("JFLASH_KERAS_HUB")
EACH = pytest.mark.parametrize(
    "make", [pytest.param(llama, marks=NEEDS_KERAS_HUB), keras_layer, equinox_layer, nnx_layer]
)


def with_gradients(model, is_training):
    @jax.jit
    def both(parameters):
        out, pull_back = jax.vjp(lambda x: model.apply(x, is_training), parameters)
        return out, pull_back(normal(*out.shape).astype(out.dtype))

    return both


def most_floats(compiled):
    shapes = re.findall(r"\b(?:bf16|f32)\[([\d,]+)\]", compiled.as_text())
    return max(math.prod(map(int, shape.split(","))) for shape in shapes)


@EACH
@pytest.mark.parametrize(
    "lower",
    [
        pytest.param(h200.lower, id="h200", marks=pytest.mark.needs("mosaic compiler")),
        pytest.param(lambda f, xs: f.lower(*xs), id="this_gpu", marks=pytest.mark.needs("gpu")),
    ],
)
def test_a_training_step_holds_the_kernels(make, lower):
    model = make(True, jnp.bfloat16)
    with model.context():
        compiled = lower(with_gradients(model, True), [model.parameters]).compile()
    layers = 2 if make is llama else 1
    assert kernels_in(compiled) == ["backward"] * layers + ["forward"] * layers
    # keras-hub compares floats to make its mask, which all heads share.
    assert most_floats(compiled) < B * HEADS * T * T


@EACH
def test_outputs_and_gradients_are_the_originals(make):
    """Both dtypes are held to the original in float32."""
    original = make(False, jnp.float32)
    want = with_gradients(original, False)(original.parameters)
    for dtype in (jnp.float32, jnp.bfloat16):
        model = make(True, dtype)
        with model.context():
            traced = with_gradients(model, False).trace(model.parameters)
            got = traced.lower().compile()(model.parameters)
        assert "jflash_kernel" in str(traced.jaxpr)
        assert got[0].dtype == dtype
        assert_alike(got, want, dtype)


@NEEDS_KERAS_HUB
def test_a_llama_generates_the_same_tokens():
    import keras_hub

    model = keras_hub.models.LlamaCausalLM(backbone(jnp.float32))
    model.set_weights(drawn(model.weights))
    model.compile(sampler="greedy")
    prompts = {"token_ids": TOKENS[:, :24], "padding_mask": np.arange(24) < np.array([[5], [9]])}
    want = model.generate(prompts, stop_token_ids=None)["token_ids"]
    with jflash.patch():
        got = model.generate(prompts, stop_token_ids=None)["token_ids"]
    assert len(np.unique(want[:, 9:])) > 2
    np.testing.assert_array_equal(got, want)


def test_the_guides_mha_is_jaxs():
    """On the releases that have that kernel, which runs here in Pallas's interpreter."""
    removed = pytest.importorskip("jax.experimental.pallas.ops.gpu.attention")
    guide = (ROOT / "docs/guides/switching.md").read_text()
    names = {"jflash": jflash}
    exec(re.search(r"^def mha.*?\n\n", guide, re.DOTALL | re.MULTILINE)[0], names)
    q, k, v = normal(3, 2, 32, 2, 16)
    ids = np.repeat(np.array([[0, 1], [3, -1]], np.int32), 16, 1)
    want, want_lse = removed.mha(q, k, v, ids, causal=True, interpret=True, return_residuals=True)
    assert_close(names["mha"](q, k, v, ids - ids.min(), causal=True), want, jnp.float32)
    options = {"scale": 1.0, "is_causal": True, "return_residual": True}
    _, lse = jflash.attention(q, k, v, segment_ids=ids - ids.min(), **options)
    assert_close(lse.swapaxes(1, 2) / jnp.log(2), want_lse, jnp.float32)
