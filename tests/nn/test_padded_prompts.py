"""Prompts that are padded on the right: each row decodes from its own position in the cache."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jflash
from jflash import masks
from tests.support import with_reference
from tests.support.cases import ints
from tests.support.frameworks import (
    EACH,
    EACH_FLAX,
    assert_rows_need_no_collective,
    haiku,
    inputs,
    linen,
    steps,
)
from tests.support.meshes import mesh_of
from tests.support.oracle import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:jflash runs its slow XLA back end")

OF_QUERIES, OF_KEYS = "query_seq_lengths", "key_value_seq_lengths"


def rows_at(x, starts, count):
    places = np.minimum(starts[:, None] + np.arange(count), x.shape[1] - 1)
    return np.take_along_axis(np.asarray(x), places[..., None], 1)


def assert_continues(layer, x, want, chunks, named, cache=None, start=None):
    """Each chunk has a width, and the numbers of real tokens unless all are. Padding is NaN."""
    cache, start = cache or layer.cache, np.zeros(len(x), np.int32) if start is None else start
    step = jax.jit(layer.apply)
    for width, counts in chunks:
        real = np.full(len(x), width, np.int32) if counts is None else ints(*counts)
        is_real, lengths = (
            np.arange(width) < real[:, None],
            {OF_QUERIES: real, OF_KEYS: start + real},
        )
        part = np.where(is_real[..., None], rows_at(x, start, width), np.nan).astype(x.dtype)
        given = {} if counts is None else {name: lengths[name] for name in named}
        out, cache = step(layer.parameters, cache, part, part, **given)
        assert_close(np.asarray(out)[is_real], rows_at(want, start, width)[is_real], x.dtype)
        start = start + real


@EACH
def test_each_row_goes_on_from_its_own_end(make, implementation, dtype):
    """The second chunk's padding reaches past the cache."""
    x, blocks = inputs(T=12, dtype=dtype), masks.Blocks(with_reference.chance(0.5, 4, 3, 3), 4)
    settings = {"num_kv_heads": 2, "dtype": dtype, "implementation": implementation}
    settings |= {"alibi_slopes": with_reference.normal(4) / 4}
    if make is linen:
        settings |= {"mask": blocks | masks.Window(2, 0)}
        settings |= {
            "bias": with_reference.normal(12, 12),
            "segment_ids": with_reference.runs((0, 9, 1, 3), (7, 12)),
        }
    want, layer = (
        make(True, x, is_causal=True, **settings)(x),
        make(True, x, decode=True, **settings),
    )
    chunks = (7, (7, 3)), (7, (2, 5)), (1, None), (1, None), (1, None)
    assert_continues(layer, x, want, chunks, (OF_QUERIES, OF_KEYS))


@pytest.mark.parametrize("name", [OF_QUERIES, OF_KEYS])
def test_either_length_is_enough(name):
    x = inputs(T=8)
    want, chunks = haiku(True, x)(x, is_causal=True), [(8, (4, 1)), (8, (1, 3)), (1, None)]
    assert_continues(haiku(True, x, decode=True), x, want, chunks, [name])


@EACH_FLAX
def test_a_cache_from_flaxs_layer_goes_on(make):
    x = inputs(T=8)
    _, cache = steps(make(False, x, decode=True), x[:, :2], [1, 1])
    want, chunks = make(True, x, is_causal=True)(x), [(3, (1, 3)), (1, None)]
    assert_continues(make(True, x, decode=True), x, want, chunks, [OF_QUERIES], cache, ints(2, 2))


def test_the_offset_adds_to_a_row_of_positions():
    """As the manual's rotary function does it, with as many tokens as rows."""

    def by_position(query, key, value, **options):
        positions = options.get("query_offset", 0) + jnp.arange(query.shape[-3])
        return jflash.attention(query * jnp.cos(positions)[..., None, None], key, value, **options)

    x = inputs(T=8)
    want = haiku(True, x, attention_fn=by_position)(x, is_causal=True)
    layer = haiku(True, x, attention_fn=by_position, decode=True)
    assert_continues(layer, x, want, [(4, (4, 1)), (2, None)], [OF_QUERIES])


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ({OF_KEYS: ints(5, 2)}, "the cache already holds 4 tokens"),
        ({OF_QUERIES: ints(1, 2)}, "a cache of 5 tokens cannot hold 6"),
        ({OF_KEYS: ints(5, 6)}, "key_value_seq_lengths must lie between 0 and 5"),
    ],
)
def test_lengths_that_do_not_fit_the_cache(lengths, message):
    x = inputs(T=6)
    layer = haiku(True, x[:, :5], decode=True)
    _, cache = layer.apply(layer.parameters, layer.cache, x[:, :4], x[:, :4])
    step = functools.partial(layer.apply, layer.parameters, cache, x[:, 4:], x[:, 4:])
    with pytest.raises(ValueError, match=message):
        step(**lengths)
    out, _ = jax.jit(step)(**lengths)
    assert np.isnan(out[1]).all()
    assert_close(out[0, 0], haiku(True, x)(x, is_causal=True)[0, 4], jnp.float32)


def test_lengths_that_leave_out_the_step():
    x, lengths = inputs(T=6), {OF_KEYS: ints(4, 2)}
    layer = haiku(True, x, decode=True)
    _, cache = layer.apply(layer.parameters, layer.cache, x[:, :4], x[:, :4], **lengths)
    step = functools.partial(layer.apply, layer.parameters, cache, x[:, 4:5], x[:, 4:5])
    with pytest.raises(ValueError, match="counts those and the call's"):
        step(**lengths)
    out, cache = jax.jit(step)(**lengths)
    later, _ = jax.jit(layer.apply)(layer.parameters, cache, x[:, 5:], x[:, 5:])
    assert np.isnan([out, later]).all()


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_rows_need_no_collective(kind):
    x, mesh = inputs(B=4, T=8), mesh_of(kind, (4, 1))
    layer = linen(True, x, decode=True, implementation="xla")

    def function(parameters, cache, x, lengths):
        _, cache = layer.apply(parameters, cache, x[:, :6], x[:, :6], query_seq_lengths=lengths)
        return layer.apply(parameters, cache, x[:, 6:], x[:, 6:])

    arrays = layer.parameters, layer.cache, x, ints(6, 1, 0, 3)
    assert_rows_need_no_collective(function, arrays, mesh)
