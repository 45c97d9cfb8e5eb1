"""jflash's layers against each framework's own."""

import copy
import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jflash
from jflash import masks
from jflash._selfcheck.reference import visible
from tests.support import with_reference
from tests.support.cases import ints
from tests.support.frameworks import (
    EACH,
    EACH_FLAX,
    HEADS,
    IDS,
    LAYOUT,
    assert_alike,
    assert_rows_need_no_collective,
    haiku,
    inputs,
    linen,
    nnx,
    steps,
    trained,
    with_gradients,
)
from tests.support.meshes import mesh_of
from tests.support.oracle import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:jflash runs its slow XLA back end")

FLAX_SETTINGS = {"qkv_features": 32, "out_features": 24, "normalize_qk": True}
HAIKU_SETTINGS = {"key_size": 8, "value_size": 20, "model_size": 24}


@EACH
@pytest.mark.parametrize("is_cross", [False, True], ids=["self", "cross"])
def test_checkpoints_load_both_ways(make, is_cross):
    x, memory, settings, mask = inputs(), None, {}, None
    if is_cross:
        memory, settings = inputs(T=23), HAIKU_SETTINGS if make is haiku else FLAX_SETTINGS
        mask = with_reference.chance(0.6, 2, 1, 40, 23).astype(np.float32)
    ours, theirs = (make(is_ours, x, draws_weights=True, **settings) for is_ours in (True, False))
    assert jax.tree.structure(ours.parameters) == jax.tree.structure(theirs.parameters)
    jax.tree.map(
        functools.partial(np.testing.assert_array_equal, strict=True),
        ours.parameters,
        theirs.parameters,
    )
    got = with_gradients(ours, trained(theirs.parameters), x, memory, mask=mask)
    assert_alike(got, with_gradients(theirs, trained(ours.parameters), x, memory, mask=mask))


@EACH
def test_masks_join_on_every_back_end(make, implementation, dtype):
    x, keys = inputs(dtype=dtype), np.arange(40)[None, None, None] % 8 != 5
    blocks, options = with_reference.blocks(LAYOUT, 8), {"is_causal": True, "segment_ids": IDS}
    ours = make(True, x, dtype=dtype, mask=blocks.mask, implementation=implementation)
    dense = visible(2, 40, 40, HEADS, mask=blocks, **options) & keys
    dense = np.broadcast_to(dense, (2, HEADS, 40, 40))
    parameters = trained(ours.parameters)
    got = with_gradients(ours, parameters, x, mask=keys, **options)
    wide = jax.tree.map(lambda x: x.astype(np.float32), (parameters, x))
    want = with_gradients(make(False, wide[1]), *wide, mask=dense)
    assert got[0].dtype == dtype
    assert dense.any(3).all()
    assert_alike(got, want, dtype)


def by_hand(make, parameters, x, **options):
    """The layer in plain terms, from its parameters by name."""
    if make is haiku:
        layers = {name.split("/")[1]: (y["w"], y["b"]) for name, y in parameters.items()}
        layers["out"] = layers.pop("linear")
    else:
        tree = parameters["MultiHeadAttention_0"] if make is linen else parameters
        names = "query", "key", "value", "out"
        layers = {name: (tree[name]["kernel"][...], tree[name]["bias"][...]) for name in names}

    def linear(name, x):
        kernel, bias = layers[name]
        return x @ kernel.reshape(x.shape[-1], -1) + bias.ravel()

    qkv = (linear(name, x).reshape(*x.shape[:2], -1, 16) for name in ("query", "key", "value"))
    return linear("out", jflash.attention(*qkv, **options).reshape(x.shape))


@EACH
def test_grouped_heads_and_score_terms(make):
    x, rates = inputs(), jnp.arange(4.0)
    fixed = {
        "logits_soft_cap": 2.0,
        "alibi_slopes": [0.5, 0.2, 0.1, 0.0],
        "score_mod": lambda s, b, n, i, j: s + rates[n] * (j % 2),
        "local_window_size": [9, 3],
        "scale": 0.1,
    }
    later = {"sinks": with_reference.normal(4), "bias": with_reference.normal(40, 40), "scale": 0.4}
    layer = make(True, x, num_kv_heads=2, **fixed)
    parameters = trained(layer.parameters)
    assert sum(x.size for x in jax.tree.leaves(parameters)) == 65 * (64 + 32 + 32 + 64)

    def plain(x, _, parameters):
        return by_hand(make, parameters, x, **fixed | later)

    assert_alike(
        with_gradients(layer, parameters, x, **later), with_gradients(plain, parameters, x)
    )


@EACH
def test_dropout(make):
    x, key = inputs(), jax.random.key(3)
    settings = {} if make is haiku else {"broadcast_dropout": False}
    layer = make(True, x, dropout_rate=0.3, **settings)
    without = by_hand(make, layer.parameters, x)
    assert_close(layer(x, deterministic=True), without, jnp.float32)
    assert np.abs(layer(x) - without).mean() > 0.02
    given = {linen: {"dropout_rng": key}, nnx: {"rngs": lambda: key}, haiku: {"dropout_key": key}}
    want = by_hand(make, layer.parameters, x, dropout_rate=0.3, dropout_key=key)
    assert_close(layer(x, **given[make]), want, jnp.float32)


@EACH
def test_decoding_equals_the_full_pass(make, implementation, dtype):
    x, ids = inputs(dtype=dtype), with_reference.runs((-1, 3, 0, 30, 1, 7), (7, 40))
    settings = {
        "num_kv_heads": 2,
        "dtype": dtype,
        "implementation": implementation,
        "mask": masks.Blocks(LAYOUT, 8)
        | masks.Window(2, 0)
        | with_reference.chance(0.1, 2, 1, 40, 40),
        "alibi_slopes": with_reference.normal(4) / 8,
    }
    arguments = {"segment_ids": ids, "bias": with_reference.normal(40, 40)}
    got, _ = steps(make(True, x, decode=True, **settings), x, [19] + [1] * 21, **arguments)
    assert_close(got, make(True, x, is_causal=True, **settings)(x, **arguments), dtype)


@EACH_FLAX
def test_the_cache_is_flaxs(make):
    x = inputs(T=6)
    ours, theirs = (steps(make(is_ours, x, decode=True), x, [1] * 6) for is_ours in (True, False))
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    assert_close(ours, theirs, jnp.float32)


@pytest.mark.parametrize("is_causal", [None, False])
def test_a_prefix_is_decoded_without_causality(is_causal):
    x, mask = inputs(), masks.Causal() | masks.Prefix(ints(9, 4))
    settings = {"mask": mask & masks.Segments(IDS), "is_causal": is_causal}
    got, _ = steps(haiku(True, x, decode=True, **settings), x, [10] * 4)
    assert_close(got, haiku(True, x, **settings)(x), jnp.float32)


@EACH
def test_a_full_cache_is_never_silent(make):
    x = inputs(T=4)
    layer = make(True, x[:, :3], decode=True)
    out, _ = steps(layer, x, [2, 2])
    assert np.isfinite(out[:, :2]).all()
    assert np.isnan(out[:, 2:]).all()
    with pytest.raises(ValueError, match="a cache of 3 tokens cannot hold 4"):
        layer(x)


@EACH
def test_a_function_of_the_users_own_gets_the_options(make):
    def shifted(query, key, value, input_positions, **options):
        attend = jflash.attention if make is haiku else jflash.nn.linen.attention_fn
        return attend(query, key, value, query_offset=input_positions[0], **options)

    x = inputs()
    layer = make(True, x, is_causal=True)
    own = functools.partial(shifted, input_positions=ints(0))
    got = make(True, x, is_causal=True, attention_fn=own)(x, input_positions=ints(5))
    assert_close(got, layer(x, query_offset=5), jnp.float32)


@EACH_FLAX
def test_flaxs_function_serves_the_layer(make):
    function = pytest.importorskip(f"flax.{make.__name__}").dot_product_attention
    x, mask = inputs(), with_reference.chance(0.6, 2, 1, 40, 40)
    got = make(True, x, attention_fn=function)(x, mask=mask)
    assert_close(got, make(False, x)(x, mask=mask), jnp.float32)
    with pytest.raises(TypeError, match=r"attention_fn must take .*its cache"):
        make(True, x, attention_fn=function, decode=True)(x[:, :1])


@EACH
def test_one_query_without_a_cache_stands_at_position_0(make):
    x, memory, mask = inputs(T=1), inputs(), np.ones((2, 1, 1, 40), bool)
    layer = make(True, x, local_window_size=3)
    assert_close(layer(x, memory, mask=mask), layer(x, memory[:, :4]), jnp.float32)


def test_haiku_shares_keys_among_batch_rows():
    x, memory = inputs(T=5), inputs()[0]
    assert_close(*(haiku(is_ours, x)(x, memory) for is_ours in (True, False)), jnp.float32)


def test_nnx_keeps_arrays_among_its_options_as_state():
    flax = pytest.importorskip("flax.nnx")

    @flax.jit
    def make():
        options = {"sinks": flax.Param(jnp.zeros(4)), "mask": masks.Blocks(jnp.array(LAYOUT), 8)}
        options |= {"implementation": "xla", "decode": False}
        return jflash.nn.nnx.MultiHeadAttention(4, 64, **options, rngs=flax.Rngs(0))

    layer, x = make(), inputs()
    gradients = flax.jit(flax.grad(lambda layer: jnp.square(layer(x)).sum()))(layer)
    assert sorted(gradients) == ["key", "out", "query", "sinks", "value"]
    assert (gradients["sinks"][...] < 0).all()
    parameters = flax.state(layer, flax.Param)
    want = by_hand(nnx, parameters, x, sinks=np.zeros(4), mask=masks.Blocks(LAYOUT, 8))
    assert_close(jax.jit(lambda layer: layer(x))(layer), want, jnp.float32)


def test_nnx_state_is_restored_and_copied():
    flax, x = pytest.importorskip("flax.nnx"), inputs()

    def make(seed=0):
        options = {"mask": masks.Blocks(LAYOUT, 8), "segment_ids": (IDS, IDS), "sinks": np.ones(4)}
        return jflash.nn.nnx.MultiHeadAttention(
            4, 64, decode=False, **options, rngs=flax.Rngs(seed)
        )

    layer, updated = make(1), make()
    flax.update(updated, flax.state(layer))
    merged = flax.merge(flax.graphdef(flax.eval_shape(make)), flax.state(layer))
    either = jax.tree.map(lambda _, x: x, layer, copy.deepcopy(layer))
    assert_close([each(x) for each in (updated, merged, either)], [layer(x)] * 3, jnp.float32)

    theirs = flax.MultiHeadAttention(4, 64, decode=False, rngs=flax.Rngs(1))
    flax.update(updated := make(), flax.state(theirs, flax.Param))
    assert_close(updated(x), layer(x), jnp.float32)


def test_linen_takes_every_option_and_its_transformations():
    nn, kind = pytest.importorskip("flax.linen"), jflash.nn.linen.MultiHeadAttention
    from jflash.nn._options import NAMES

    added = set(kind.__dataclass_fields__) - set(nn.MultiHeadAttention.__dataclass_fields__)
    assert added == {*NAMES, "num_kv_heads", "rotary"}

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, ids):
            return nn.remat(kind)(4, mask=masks.Blocks(LAYOUT, 8))(x, segment_ids=ids), None

    axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
    stack, x = nn.scan(Block, **axes, in_axes=nn.broadcast, length=2)(), inputs()
    (got, _), variables = jax.jit(stack.init_with_output)(jax.random.key(0), x, IDS)
    for layer in range(2):
        x, _ = Block().apply(jax.tree.map(lambda y, at=layer: y[at], variables), x, IDS)
    assert_close(got, x, jnp.float32)


@EACH
@pytest.mark.parametrize(("kind", "decode"), [(AxisType.Auto, False), (AxisType.Explicit, True)])
def test_sharded_batch_needs_no_collective(make, kind, decode):
    x, mesh, ids = inputs(B=4), mesh_of(kind, (4, 1)), np.tile(IDS, (2, 1))
    layer = make(True, x, decode=decode, dropout_rate=0.1, implementation="xla")

    def function(parameters, cache, x, ids):
        return layer.apply(parameters, cache, x, x, segment_ids=ids)[0]

    arrays = layer.parameters, layer.cache, x[:, :9] if decode else x, ids
    assert_rows_need_no_collective(function, arrays, mesh)


@EACH
@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"num_kv_heads": 3}, {}, "num_kv_heads"),
        ({}, {"causal": True}, "unexpected argument causal"),
        ({}, {"return_residual": True}, "unexpected argument return_residual"),
        ({}, {"mask": "causal"}, "mask must be"),
        ({"decode": True}, {"query_offset": 1}, "query_offset cannot be given"),
        ({"decode": True}, {"segment_ids": IDS[:, :2]}, "segment_ids must cover the cache's 4"),
        ({"decode": True}, {"memory": inputs(T=3)}, "cached_key of shape"),
    ],
)
def test_refuses(make, settings, arguments, message):
    def call():
        layer = make(True, inputs(T=4), **settings)
        jax.eval_shape(lambda: layer(inputs(T=2), **arguments))

    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_missing_framework_is_named():
    program = "import sys, jflash; sys.modules['haiku'] = None; jflash.nn.haiku"
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "this layer needs dm-haiku: pip install dm-haiku" in ended.stderr
