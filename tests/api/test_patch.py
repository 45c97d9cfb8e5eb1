"""When `patch` is in effect, and what it reaches. test_jax_nn.py has its results."""

import concurrent.futures
import inspect
import os
import pickle
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import dot_product_attention

import jflash
from tests.support import h200, machine
from tests.support.hopper.kernels import kernels
from tests.support.oracle import assert_close, draw
from tests.support.with_reference import chance

X = np.ones((1, 8, 2, 8), np.float32)


def attend(x):
    return jax.nn.dot_product_attention(x, x, x)


def reaches_jflash(function=attend):
    return "jflash_kernel" in str(jax.make_jaxpr(function)(X))


def test_it_is_undone_on_exit_and_after_an_exception():
    with jflash.patch():
        assert reaches_jflash()
    assert not reaches_jflash()
    with pytest.raises(KeyError), jflash.patch():
        raise KeyError
    assert not reaches_jflash()


def test_it_lasts_until_all_patches_are_undone_in_any_order():
    first, second = jflash.patch(), jflash.patch()
    with jflash.patch():
        first.undo()
        first.undo()
    assert reaches_jflash()
    second.undo()
    assert not reaches_jflash()
    with second:
        assert reaches_jflash()
    assert not reaches_jflash()


def test_every_reference_to_the_function_follows_it():
    signature = inspect.signature(dot_product_attention)
    with jflash.patch():
        assert reaches_jflash(lambda x: dot_product_attention(x, x, x))
        assert inspect.signature(dot_product_attention) == signature
        taken = pickle.loads(pickle.dumps(jax.nn.dot_product_attention))
    assert not reaches_jflash(lambda x: taken(x, x, x))


def _scanned(function):
    def step(x, _):
        return function(x), None

    return lambda x: jax.lax.scan(step, x, length=2)[0]


def _looped(function):
    return lambda x: jax.lax.while_loop(jnp.any, function, x)


def _in_a_rule(function):
    ruled = jax.custom_vjp(lambda x: x)
    ruled.defvjp(lambda x: (function(x), None), lambda _, cotangent: (cotangent,))
    jitted = jax.jit(ruled)
    return jax.grad(lambda x: jitted(x).sum())


CACHES = {
    "jit": jax.jit,
    "scan": _scanned,
    "while_loop": _looped,
    "cond": lambda function: lambda x: jax.lax.cond(x.any(), function, function, x),
    "checkpoint": jax.checkpoint,
    "custom_vjp": _in_a_rule,
    "nnx": lambda function: pytest.importorskip("flax.nnx").jit(function),
    "equinox": lambda function: pytest.importorskip("equinox").filter_jit(function),
}


@pytest.mark.parametrize("name", CACHES)
@pytest.mark.parametrize("first", [False, True], ids=["off_first", "on_first"])
def test_no_trace_stands_in_for_one_of_the_other_kind(name, first):
    function = CACHES[name](lambda x: attend(x))  # A new function is in no cache.
    for is_on in (first, not first) * 2:
        with jflash.patch() as patch:
            if not is_on:
                patch.undo()
            assert reaches_jflash(lambda x: function(x)) == is_on


def test_compiled_programs_are_kept_apart_and_kept(compiles):
    """jflash lets no NaN in padding through, and so shows in the result."""
    x = np.where(np.arange(8)[:, None, None] < 5, X, np.nan)
    function = jax.jit(lambda x: dot_product_attention(X, x, x, key_value_seq_lengths=[5]))
    for _ in range(2):
        assert np.isnan(function(x)).all()
        with jflash.patch():
            assert np.isfinite(function(x)).all()
    assert not compiles(lambda: function(x))
    with jflash.patch():
        assert not compiles(lambda: function(x))


def test_it_holds_in_other_threads():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert not pool.submit(reaches_jflash).result()
        with jflash.patch():
            assert pool.submit(reaches_jflash).result()
        assert not pool.submit(reaches_jflash).result()


def test_a_trace_that_another_thread_has_under_way_is_not_reused():
    has_begun, may_go_on = threading.Event(), threading.Event()

    @jax.jit
    def function(x):
        has_begun.set()
        may_go_on.wait()
        return attend(x)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        early = pool.submit(reaches_jflash, function)
        has_begun.wait()
        with jflash.patch():
            may_go_on.set()
            assert early.result()
    assert not reaches_jflash(function)


MASK = chance(0.5, 2, 1, 128, 128) & chance(0.8, 2, 1, 128, 1)


def nnx_layer(dtype, **settings):
    nnx = pytest.importorskip("flax.nnx")
    layer = nnx.MultiHeadAttention(2, 128, dtype=dtype, rngs=nnx.Rngs(0), **settings)
    return nnx, layer


def nnx_training(dtype):
    nnx, layer = nnx_layer(dtype, decode=False)
    graph, state = nnx.split(layer)

    def loss(state, x):
        out = nnx.merge(graph, state)(x, mask=MASK, is_causal=True)
        return (out * x).sum(), out

    def step(state, x):
        gradients, out = jax.grad(loss, (0, 1), has_aux=True)(state, x)
        return out, jnp.concatenate([y.ravel() for y in jax.tree.leaves(gradients)])

    return step, (state, draw(np.float32, 2, 128, H=64).query.reshape(2, 128, 128))


def nnx_decoding(dtype):
    nnx, layer = nnx_layer(dtype, decode=True)
    layer.init_cache((2, 128, 128), dtype)
    graph, state = nnx.split(layer)

    def step(state, token):
        layer = nnx.merge(graph, state, copy=True)
        out = layer(token, mask=np.arange(128) >= np.array([0, 2])[:, None, None, None])
        return nnx.state(layer), out

    tokens = draw(np.float32, 5, 2, H=64).query.reshape(5, 2, 1, 128)
    return lambda *x: jax.lax.scan(step, *x)[1], (state, tokens)


def keras_function(dtype):
    keras = pytest.importorskip("keras")
    # On a GPU Keras asks for cuDNN, whose rows without a key are not those of JAX's formula.
    mask = MASK | np.eye(128, dtype=bool)

    def attend(*tensors):
        return keras.ops.dot_product_attention(*tensors, mask=mask, scale=0.1, is_causal=True)

    def step(*arrays):
        out, pull_back = jax.vjp(attend, *arrays[:3])
        return out, pull_back(arrays[3])

    return step, draw(dtype, 2, 128, N=4, K=2, H=64)[:4]


def biased_function(dtype):
    def attend(*arrays):
        return dot_product_attention(*arrays, is_causal=True, implementation="xla")

    def step(d_out, *arrays):
        out, pull_back = jax.vjp(attend, *arrays)
        return out, pull_back(d_out)

    *tensors, d_out, _ = draw(dtype, 2, 128, N=4, K=2, H=64)
    bias = np.where(np.arange(128) < 9, -np.inf, 0).astype(np.float32)
    return step, (d_out, *tensors, bias)


LIBRARIES = [nnx_training, nnx_decoding, keras_function, biased_function]


@pytest.mark.parametrize("make", LIBRARIES)
def test_libraries_keep_their_results(make):
    is_gpu = not machine.lacks("gpu")
    dtype = jnp.bfloat16 if is_gpu else jnp.float32
    function, arguments = make(dtype)
    function = jax.jit(function)
    want = function(*arguments)
    with jflash.patch():
        traced = function.trace(*arguments)
        compiled = traced.lower().compile()
    assert "jflash_kernel" in str(traced.jaxpr)
    assert ("jflash_forward" in compiled.as_text()) >= is_gpu
    assert_close(compiled(*arguments), want, dtype)


@pytest.mark.needs("mosaic compiler")
@pytest.mark.parametrize("make", LIBRARIES)
def test_libraries_reach_the_kernels_of_an_h200(make):
    function, arguments = make(jnp.bfloat16)
    with jflash.patch():
        found = set(kernels(h200.lower(jax.jit(function), arguments).compile()))
    assert found >= ({"forward"} if make is nnx_decoding else {"forward", "backward"})
    assert "tangent" not in found


def test_it_decorates_a_function():
    patched = jflash.patch()(jax.jit(attend))
    assert not reaches_jflash()
    assert reaches_jflash(patched)
    assert not reaches_jflash(lambda x: jax.jit(attend)(x))


def test_another_library_may_have_wrapped_the_function():
    program = """
import functools, jax, numpy as np
wrapped = functools.partial(jax.nn.dot_product_attention, implementation="xla")
jax.nn.dot_product_attention = wrapped
import jflash
x = np.ones((1, 8, 2, 8), np.float32)
with jflash.patch():
    assert "jflash_kernel" in str(jax.make_jaxpr(wrapped)(x, x, x))
assert "jflash_kernel" not in str(jax.make_jaxpr(wrapped)(x, x, x))
"""
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"JAX_PLATFORMS": "cpu"}, check=True
    )
