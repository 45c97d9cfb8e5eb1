"""Serving steps of Llama 3.2 1B's shapes, compiled for an H200 that need not be present."""

import math
import re

import jax
import jax.numpy as jnp
import pytest

import jflash
from jflash import masks
from tests.support import h200
from tests.support.frameworks import rotate
from tests.support.hopper import assembler

pytestmark = [
    pytest.mark.needs("mosaic compiler"),
    pytest.mark.filterwarnings("ignore:jflash runs its slow XLA back end"),
]

WIDTH, N, K, H = 2048, 32, 8, 64
#: The model has 16 layers, which are all alike.
LAYERS, SEQUENCES = 2, 8
CAPACITIES = 2**15, 2**17
X = jax.ShapeDtypeStruct((SEQUENCES, 1, WIDTH), jnp.bfloat16)
COUNTS = jax.ShapeDtypeStruct((SEQUENCES,), jnp.int32)
#: The operations that make no new array, if XLA can reuse their operand.
IN_PLACE = {
    "parameter",
    "bitcast",
    "get-tuple-element",
    "scatter",
    "dynamic-update-slice",
    "fusion",
}


def abstract_cache(capacity, **settings):
    sizes = dict(sequences=SEQUENCES, layers=LAYERS, num_kv_heads=K, head_size=H, max_length=2**17)
    pages = SEQUENCES * capacity // 16
    return jax.eval_shape(lambda: jflash.KVCache.create(**sizes, pages=pages, **settings))


def abstract_layer(capacity=None, **options):
    nnx = pytest.importorskip("flax.nnx")

    def make():
        settings = dict(num_kv_heads=K, use_bias=False, dtype=X.dtype, param_dtype=X.dtype)
        layer = jflash.nn.nnx.MultiHeadAttention(
            N, WIDTH, **settings, **options, rotary=rotate, decode=True, rngs=nnx.Rngs(0)
        )
        if capacity:
            layer.init_cache((SEQUENCES, capacity, WIDTH))
        return layer

    return jax.eval_shape(make)


def lowered(function, *arguments):
    """The first argument is donated."""
    return h200.lower(jax.jit(function, donate_argnums=0), arguments)


def assert_copies_no_cache(program, bytes_per_page=16):
    """`program(capacity)` is lowered. The search for free pages takes a few integers for each.

    In bfloat16, a page holds 32 KiB in each layer.
    """
    temporary = []
    for capacity in CAPACITIES:
        compiled = program(capacity).compile()
        pool = SEQUENCES * capacity * K * H
        results = re.findall(r"= \w+\[([\d,]+)\]\S* ([\w-]+)\(", compiled.as_text())
        large = {name for shape, name in results if math.prod(map(int, shape.split(","))) >= pool}
        assert "parameter" in large
        assert large <= IN_PLACE
        memory = compiled.memory_analysis()
        assert memory.alias_size_in_bytes >= 2 * LAYERS * pool
        assert memory.temp_size_in_bytes < 2**26
        temporary.append(memory.temp_size_in_bytes)
    more_pages = SEQUENCES * (CAPACITIES[1] - CAPACITIES[0]) // 16
    assert temporary[1] - temporary[0] <= bytes_per_page * more_pages


@pytest.mark.parametrize(
    ("implementation", "dtype"), [(None, "bfloat16"), (None, "float8_e4m3fn"), ("xla", "int8")]
)
def test_decoding_from_pages(implementation, dtype):
    def step(cache, layers, x, counts):
        cache = cache.extend(counts)
        for number, layer in enumerate(layers):
            x, cache = layer(x, cache=cache, layer=number)
        return cache, x

    layers = [abstract_layer(implementation=implementation)] * LAYERS
    assert_copies_no_cache(
        lambda n: lowered(step, abstract_cache(n, dtype=dtype), layers, X, COUNTS)
    )


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_decoding_from_pages_under_a_scan(implementation):
    def step(cache, layer, x, counts):
        def through(carry, number):
            return layer(carry[0], cache=carry[1], layer=number), None

        return jax.lax.scan(through, (x, cache.extend(counts)), jnp.arange(LAYERS))[0]

    layer = abstract_layer(implementation=implementation)
    assert_copies_no_cache(
        lambda n: lowered(step, abstract_cache(n, stacked=True), layer, X, COUNTS)
    )


@pytest.mark.parametrize(
    ("implementation", "has_lengths"),
    [
        ("hopper", False),
        ("hopper", True),
        pytest.param("triton", False, marks=pytest.mark.needs("triton compiler")),
    ],
)
def test_decoding_from_the_layers_own_cache(implementation, has_lengths):
    def step(layers, x, counts):
        for layer in layers:
            x = layer(x, query_seq_lengths=counts if has_lengths else None)
        return layers, x

    def program(capacity):
        layers = [abstract_layer(capacity, implementation=implementation)] * LAYERS
        return lowered(step, layers, X, COUNTS)

    assert_copies_no_cache(program, bytes_per_page=0)


def bookkeeping(cache, x):
    cache = cache.accept(x, jnp.stack([x, -x], 1)).share(x, -x, x - 1).truncate(-x)
    cache = cache.release(-x).resume(x).extend(-x)
    positions = cache.positions(64, masks.Tree(-x))
    for layer in range(LAYERS):
        tokens = jnp.broadcast_to(positions[:, None, None], (64, K, H)).astype(jnp.bfloat16)
        cache = cache.write(tokens, tokens, layer=layer)
    return cache, cache.pages_needed(x), cache.free_pages


@pytest.mark.parametrize("settings", [{}, {"stacked": True, "dtype": "float8_e4m3fn"}])
def test_accepting_and_sharing(settings):
    assert_copies_no_cache(
        lambda n: lowered(bookkeeping, abstract_cache(n, **settings), COUNTS), 64
    )


def test_older_assemblers_get_the_bookkeeping_right(tmp_path):
    program = lowered(bookkeeping, abstract_cache(2**10, window=100), COUNTS)
    assert not any(map(assembler.endangered_negations, assembler.ptx_of_xla(program, tmp_path)))
