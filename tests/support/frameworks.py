"""Each framework's layers behind one interface, so that one test serves all three."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jflash
from tests.support import with_reference
from tests.support.meshes import collectives
from tests.support.oracle import assert_close

HEADS, WIDTH = 4, 64


@dataclasses.dataclass
class Layer:
    """`apply(parameters, cache, x, memory, **arguments)` returns the output and the new cache."""

    parameters: Any
    cache: Any
    apply: Callable

    def __call__(self, x, memory=None, parameters=None, **arguments):
        parameters = self.parameters if parameters is None else parameters
        return self.apply(parameters, self.cache, x, x if memory is None else memory, **arguments)[
            0
        ]


def _numpy_initializer():
    """A framework's own takes longer to compile than most tests take to run."""
    normal = np.random.default_rng(0).standard_normal
    return lambda shape, dtype: jnp.asarray((normal(shape) / shape[0] ** 0.5).astype(dtype))


def _numpy_kernel_init():
    initializer = _numpy_initializer()
    return lambda key, shape, dtype: initializer(shape, dtype)


def linen(is_ours, x, draws_weights=False, **settings):
    """With `draws_weights`, which `nnx` and `haiku` take too, the layer keeps its initializer."""
    nn = pytest.importorskip("flax.linen")
    if not draws_weights:
        settings.setdefault("kernel_init", _numpy_kernel_init())

    class Model(nn.Module):  # Inside a model, the layer's own name is part of a checkpoint.
        @nn.compact
        def __call__(self, *inputs, **arguments):
            kind = jflash.nn.linen.MultiHeadAttention if is_ours else nn.MultiHeadAttention
            return kind(HEADS, **settings)(*inputs, **{"deterministic": False} | arguments)

    def apply(parameters, cache, /, *inputs, **arguments):
        variables, rngs = {"params": parameters, **cache}, {"dropout": jax.random.key(5)}
        return Model().apply(variables, *inputs, **arguments, rngs=rngs, mutable="cache")

    variables = jax.jit(Model().init)(jax.random.key(0), x)
    return Layer(variables.pop("params"), variables, apply)


def nnx(is_ours, x, draws_weights=False, **settings):
    nnx = pytest.importorskip("flax.nnx")
    if not draws_weights:
        settings.setdefault("kernel_init", _numpy_kernel_init())
    kind = jflash.nn.nnx.MultiHeadAttention if is_ours else nnx.MultiHeadAttention
    settings = {"decode": False, "deterministic": False} | settings
    layer = kind(HEADS, x.shape[-1], **settings, rngs=nnx.Rngs(0, dropout=5))
    if layer.decode:
        layer.init_cache(x.shape, *[] if is_ours else [x.dtype])
    graph, parameters, cache, rest = nnx.split(layer, nnx.Param, nnx.Cache, ...)

    def apply(parameters, cache, /, *inputs, **arguments):
        layer = nnx.merge(graph, parameters, cache, rest, copy=True)
        return layer(*inputs, **arguments), nnx.state(layer, nnx.Cache)

    return Layer(parameters, cache, apply)


def haiku(is_ours, x, draws_weights=False, dtype=None, **settings):
    """Its parameters take the input's dtype."""
    hk = pytest.importorskip("haiku")
    w_init = hk.initializers.VarianceScaling() if draws_weights else _numpy_initializer()
    settings = {"key_size": WIDTH // HEADS, "w_init": w_init} | settings

    @hk.transform_with_state
    def model(x, memory, **arguments):
        kind = jflash.nn.haiku.MultiHeadAttention if is_ours else hk.MultiHeadAttention
        return kind(HEADS, **settings)(x, memory, memory, **arguments)

    def apply(parameters, cache, /, *inputs, **arguments):
        return model.apply(parameters, cache, jax.random.key(5), *inputs, **arguments)

    return Layer(*jax.jit(model.init)(jax.random.key(0), x, x), apply)


EACH = pytest.mark.parametrize("make", [linen, nnx, haiku])
EACH_FLAX = pytest.mark.parametrize("make", [linen, nnx])


def inputs(B=2, T=40, dtype=jnp.float32):
    return with_reference.normal(B, T, WIDTH).astype(dtype)


def rotate(x, positions):
    """Rotary embeddings, as the layers' `rotary`."""
    angles = positions[..., None, None] * 100 ** -np.linspace(0, 1, x.shape[-1] // 2, False)
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


def trained(parameters):
    """Others of the same shapes, whose biases are not zero."""
    return jax.tree.map(
        lambda x: x + 0.1 * with_reference.normal(*x.shape, dtype=x.dtype), parameters
    )


def with_gradients(layer, parameters, x, memory=None, **arguments):
    """The output, and the gradients of the parameters and the inputs."""

    @jax.jit
    def both(*arrays):
        out, pull_back = jax.vjp(lambda p, *xs: layer(*xs, p, **arguments), *arrays)
        return out, pull_back(with_reference.normal(*out.shape).astype(out.dtype))

    return both(parameters, x, memory)


IDS = with_reference.runs((0, 11, 1, 20, 2, 9), (7, 40))
LAYOUT = with_reference.chance(0.5, HEADS, 5, 5) | np.eye(5, dtype=bool)


def assert_alike(got, want, dtype=jnp.float32):
    """Gradients that are zero in theory, as the keys' bias has, are held to the others' size."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    flat = (np.concatenate([np.ravel(x) for x in jax.tree.leaves(t[1])]) for t in (got, want))
    assert_close(got[0], want[0], dtype)
    assert_close(*flat, dtype)


def steps(layer, x, sizes, **arguments):
    step, cache, outputs = jax.jit(functools.partial(layer.apply, **arguments)), layer.cache, []
    for part in np.split(x, np.cumsum(sizes)[:-1], 1):
        out, cache = step(layer.parameters, cache, part, part)
        outputs.append(out)
    return np.concatenate(outputs, 1), cache


def assert_rows_need_no_collective(function, arrays, mesh):
    """The first of the arrays are parameters, and the rest are sharded by batch row."""
    by_row = jax.tree.map(lambda x: NamedSharding(mesh, P(*["data"][: x.ndim])), arrays[1:])
    placed = jax.device_put(arrays, (NamedSharding(mesh, P()), *by_row))
    want = jax.jit(function)(*arrays)
    with jax.set_mesh(mesh):
        compiled = jax.jit(function).lower(*placed).compile()
    assert not collectives(compiled)
    assert_close(compiled(*placed), want, jnp.float32)
