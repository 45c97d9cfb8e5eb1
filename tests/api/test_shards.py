"""Inside `jax.shard_map`: dropout, and functions of b and n, where offsets are missing."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jflash
from jflash import masks
from jflash.compat import flash_attn
from tests.support import with_reference
from tests.support.meshes import BY_BATCH_AND_HEAD, mesh_of
from tests.support.oracle import assert_close, draw

T, KEY = 32, np.uint32([3, 4])
DROPOUT = {"dropout_rate": 0.5, "dropout_key": KEY}
#: With these, the output is the weights.
ZEROS = np.zeros((2, T, 2, T), np.float32)
IDENTITY = ZEROS + np.eye(T, dtype=np.float32)[:, None]


def mapped(function, spec=BY_BATCH_AND_HEAD, **how):
    return jax.jit(jax.shard_map(function, mesh=mesh_of(), in_specs=spec, out_specs=spec, **how))


def kept(function, *spec, **how):
    """[B, N, T, S]"""
    return np.asarray(mapped(function, *spec, **how)(ZEROS, ZEROS, IDENTITY)).swapaxes(1, 2) > 0


def assert_independent(*each):
    agreement = [(a == b).mean() for i, a in enumerate(each) for b in each[:i]]
    np.testing.assert_allclose(agreement, 0.5, atol=0.07)


def test_shards_drop_different_weights():
    def both(q, k, v):
        out, pull_back = jax.vjp(lambda v: jflash.attention(q, k, v, **DROPOUT), v)
        return out, pull_back(v)[0]

    out, d_value = map(np.asarray, mapped(both)(ZEROS, ZEROS, IDENTITY))
    assert_independent(*(out.swapaxes(1, 2) > 0).reshape(4, T, T))
    assert_close(d_value.swapaxes(1, 3), out, jnp.float32)


def test_where_jax_does_not_tell_which_shards_are_copies():
    attend = functools.partial(jflash.attention, **DROPOUT)
    weights = jax.pmap(attend, devices=jax.devices("cpu")[:2])(ZEROS, ZEROS, IDENTITY)
    assert_independent(*np.asarray(weights) > 0)
    with pytest.raises(ValueError, match="Pass batch_offset and head_offset"):
        kept(attend, P("data"), check_vma=False)


def test_shards_with_the_same_queries_drop_alike():
    """Or else `shard_map` would refuse to return the result as replicated."""
    assert_independent(*kept(functools.partial(jflash.attention, **DROPOUT), P("data"))[:, 0])


def test_one_offset_leaves_the_other_axis_to_differ():
    def attend(q, k, v):
        return jflash.attention(q, k, v, **DROPOUT, head_offset=jax.lax.axis_index("model"))

    assert_independent(*kept(attend).reshape(4, T, T))


@pytest.mark.parametrize("check_vma", [True, False])
def test_with_offsets_it_is_as_on_one_device(check_vma):
    def attend(q, k, v):
        row = jax.lax.axis_index(("data",))
        return jflash.attention(q, k, v, **DROPOUT, batch_offset=row)

    got = kept(attend, P("data"), check_vma=check_vma)
    np.testing.assert_array_equal(got, with_reference.kept(KEY, 0.5, 2, 2, T, T))


def test_a_share_of_the_queries_needs_only_its_offset():
    def attend(q, *_):
        first = jax.lax.axis_index("data") * q.shape[1]
        return jflash.attention(q, ZEROS, IDENTITY, **DROPOUT, query_offset=first)

    np.testing.assert_array_equal(
        kept(attend, P(None, "data")), with_reference.kept(KEY, 0.5, 2, 2, T, T)
    )


def test_a_key_for_each_shard_is_used_as_it_is():
    def attend(q, k, v):
        key = KEY + jax.lax.axis_index("data").astype(jnp.uint32)
        return jflash.attention(q, k, v, dropout_rate=0.5, dropout_key=key)

    np.testing.assert_array_equal(
        kept(attend, P("data"))[1:], with_reference.kept(KEY + 1, 0.5, 1, 2, T, T)
    )


def test_rings_differ():
    ring = functools.partial(jflash.ring_attention, axis_name="model", **DROPOUT)
    assert_independent(*kept(ring, P("data", "model")).reshape(4, T, T))


def test_flaxs_broadcast_dropout_stays_shared():
    pytest.importorskip("flax")
    attend = functools.partial(jflash.nn.linen.attention_fn, dropout_rate=0.5, dropout_rng=KEY)
    assert (kept(attend) == with_reference.kept(KEY, 0.5, 1, 1, T, T)).all()


def test_flash_attns_mask_of_dropout_is_the_shards():
    def attend(*qkv):
        arguments = jnp.stack(qkv, 2)[0], [0, T], np.ones((2, 1), int), 0.5, T
        options = {"return_attn_probs": True, "dropout_key": KEY}
        out, weights, _ = flash_attn.flash_blocksparse_attn_func(*arguments, **options)
        return out[None], weights.swapaxes(1, 2)

    out, weights = (np.asarray(x) > 0 for x in mapped(attend, P("data"))(ZEROS, ZEROS, IDENTITY))
    np.testing.assert_array_equal(out, weights)
    assert_independent(*out)


TABLE = jnp.array([2, 5])


@pytest.mark.parametrize(
    ("options", "lacking"),
    [
        ({"score_mod": lambda s, b, n, i, j: s + TABLE[n] * (j % 2)}, "head_offset"),
        ({"score_mod": lambda s, b, n, i, j: s * TABLE[:, None][n, j // 8]}, "head_offset"),
        ({"score_mod": lambda s, b, n, i, j: s * jnp.arange(2.0)[n]}, "head_offset"),
        ({"mask": masks.FromFunction(lambda b, n, i, j: j < (2 * TABLE)[b])}, "batch_offset"),
    ],
)
def test_a_table_for_all_shards_needs_an_offset(options, lacking):
    qkv, axis = draw(jnp.float32, B=2, T=8)[:3], {"head_offset": "model", "batch_offset": "data"}
    with pytest.raises(ValueError, match=f"counts only this shard's 1 .* Pass {lacking}"):
        mapped(functools.partial(jflash.attention, **options))(*qkv)

    def attend(*qkv):
        return jflash.attention(*qkv, **options, **{lacking: jax.lax.axis_index(axis[lacking])})

    assert_close(mapped(attend)(*qkv), jflash.attention(*qkv, **options), jnp.float32)


@pytest.mark.parametrize(("entries", "whole_heads"), [(2, {}), (4, {"head_offset": 0})])
def test_a_table_by_group_of_heads_needs_an_offset(entries, whole_heads):
    """With unused entries, shards of the batch look like shards of twice the heads."""
    qkv, table = [with_reference.normal(2, 8, 4, 8)] * 3, jnp.arange(entries)
    attend = functools.partial(jflash.attention, score_mod=lambda s, b, n, *_: s * table[n // 2])
    with pytest.raises(ValueError, match="Pass head_offset"):
        mapped(attend)(*qkv)
    by_batch = mapped(functools.partial(attend, **whole_heads), P("data"))
    assert_close(by_batch(*qkv), attend(*qkv), jnp.float32)


def test_a_table_by_head_serves_shards_of_the_batch():
    """Its other axis is as long as the heads of all shards would be."""
    table, qkv = jnp.asarray(with_reference.normal(2, 4)), draw(jnp.float32, B=2, T=8)[:3]
    attend = functools.partial(
        jflash.attention, score_mod=lambda s, b, n, i, j: s + table[n, j % 4]
    )
    assert_close(mapped(attend, P("data"))(*qkv), attend(*qkv), jnp.float32)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_known_masks_are_checked_under_a_context_mesh(kind):
    pytest.importorskip("flax")
    x, shown, live = with_reference.normal(2, 8, 2, 8), jnp.tri(8), np.tri(8, dtype=np.int32)
    table, spec = np.asarray(flash_attn.convert_blockmask(live)), P(None, None, "model")

    def attend(x):
        packed = functools.partial(
            flash_attn.flash_blocksparse_attn_func, jnp.stack([x[0]] * 3, 1), [0, 8], block_size=1
        )
        by_table, by_blocks = packed(table, 0.0, 8, convert_mask=False), packed(live, 0.0, 8)
        return jnp.stack(
            [by_table, by_blocks, jflash.nn.linen.attention_fn(x, x, x, mask=shown)[0]]
        )

    want = jax.nn.dot_product_attention(x, x, x, is_causal=True)[0]
    with jax.set_mesh(mesh_of(kind)):
        function = jax.jit(jax.shard_map(attend, in_specs=spec, out_specs=spec))
        got = np.asarray(function(jax.device_put(np.asarray(x), spec)))
    assert_close(got, np.stack([want] * 3), jnp.float32)


def test_a_sharded_block_mask_is_checked_without_a_context_mesh():
    x, live = with_reference.normal(8, 2, 8), np.tri(8, dtype=np.int32)
    sharded = jax.device_put(live, jax.NamedSharding(mesh_of(AxisType.Explicit), P("data")))
    attend = functools.partial(
        flash_attn.flash_blocksparse_attn_func, np.stack([x] * 3, 1), [0, 8], block_size=1
    )
    got = jax.jit(lambda live: attend(live, 0.0, 8))(sharded)
    assert_close(got, jax.nn.dot_product_attention(x, x, x, is_causal=True), jnp.float32)


def test_a_function_that_numbers_the_shards_itself():
    qkv = draw(jnp.float32, B=2, T=8)[:3]

    def attend(*qkv):
        first = jax.lax.axis_index("data")
        return jflash.attention(*qkv, score_mod=lambda s, b, *_: s * TABLE[first + b])

    want = jflash.attention(*qkv, score_mod=lambda s, b, *_: s * TABLE[b])
    assert_close(mapped(attend, P("data"))(*qkv), want, jnp.float32)


def at_first_row(options_of, **how):
    """Attention by batch shards with `batch_offset`, and a table that is sharded with them."""

    def attend(q, k, v, table):
        first = jax.lax.axis_index("data") * len(q)
        return jflash.attention(q, k, v, batch_offset=first, **options_of(table, first))

    return mapped(attend, P("data"), **how)


def test_a_shards_own_table_is_not_indexed_past_its_end():
    qkv, rates = draw(jnp.float32, B=4, T=8)[:3], np.float32([1, 2, 3, 4])
    want = jax.nn.dot_product_attention(qkv[0] * rates[:, None, None, None], *qkv[1:])

    def past(table, _):
        return {"score_mod": lambda s, b, *_: s * table[b]}

    def within(table, first):
        return {"score_mod": lambda s, b, *_: s * table[b - first]}

    assert_close(at_first_row(within)(*qkv, rates), want, jnp.float32)
    with pytest.raises(ValueError, match="with batch_offset counts past these 2 batch rows"):
        at_first_row(past)(*qkv, rates)
    unchecked = np.asarray(at_first_row(past, check_vma=False)(*qkv, rates))
    assert_close(unchecked[:2], want[:2], jnp.float32)
    assert np.isnan(unchecked[2:]).all()


def test_a_table_of_these_heads_serves_only_an_offset_of_0():
    x = with_reference.normal(1, 8, 2, 8)
    attend = functools.partial(
        jflash.attention, x, x, x, score_mod=lambda s, b, n, *_: s * TABLE[n]
    )
    want = jax.nn.dot_product_attention(x * TABLE[:, None], x, x)
    assert_close(jax.jit(attend)(head_offset=0), want, jnp.float32)
    assert np.isnan(jax.jit(attend)(head_offset=2)).all()
    with pytest.raises(ValueError, match="with head_offset counts past these 2 heads"):
        attend(head_offset=2)


@pytest.mark.parametrize(
    ("entry", "factors"),
    [
        (lambda n: TABLE[n - 1], [2, 5]),
        (lambda n: jnp.take(TABLE, n, mode="clip"), [5, 5]),
        (lambda n: TABLE.at[n].get(mode="fill", fill_value=0), [5, 0]),
    ],
)
def test_a_function_may_see_to_the_offset_itself(entry, factors):
    x = with_reference.normal(1, 8, 2, 8)
    got = jflash.attention(x, x, x, head_offset=1, score_mod=lambda s, b, n, *_: s * entry(n))
    want = jax.nn.dot_product_attention(x * np.float32(factors)[:, None], x, x)
    assert_close(got, want, jnp.float32)


def in_ring(options_of, per_token, **how):
    x = with_reference.normal(1, 16, 2, 8)

    def attend(x, own):
        return jflash.ring_attention(x, x, x, axis_name="data", **options_of(own))

    return x, lambda x: mapped(attend, P(None, "data"), **how)(x, per_token)


def test_a_ring_refuses_a_table_of_one_devices_tokens():
    ids = np.int32([[0] * 5 + [1] * 6 + [2] * 5])

    def by(ids):
        return {"mask": masks.FromFunction(lambda b, n, i, j: ids[b, i] == ids[b, j])}

    x, ring = in_ring(by, ids)
    with pytest.raises(ValueError, match="in a ring counts past this device's 8 tokens"):
        ring(x)
    x, ring = in_ring(lambda own: by(jax.lax.all_gather(own, "data", axis=1, tiled=True)), ids)
    want = jax.nn.dot_product_attention(x, x, x, mask=ids[0, :, None] == ids[0])
    assert_close(ring(x), want, jnp.float32)


@pytest.mark.parametrize(
    ("options", "check_vma"),
    [
        (lambda n: {"key_value_seq_lengths": n}, True),
        (lambda n: {"query_seq_lengths": n}, False),
        (lambda n: {"mask": masks.Causal() | masks.Prefix(n)}, True),
        (lambda n: {"is_causal": True, "query_offset": n}, True),
    ],
)
def test_a_ring_gives_nan_where_its_devices_disagree(options, check_vma):
    real = np.arange(16)[None] < 12
    x, ring = in_ring(lambda own: options(own.sum(1)), real, check_vma=check_vma)
    assert np.isnan(ring(x)).all()


def test_a_ring_takes_lengths_that_only_might_differ():
    def gathered(own):
        return {"key_value_seq_lengths": jax.lax.all_gather(own.sum(1), "data").sum(0)}

    def gradient(attend):
        def loss(x):
            return jax.lax.scan(lambda x, _: (attend(x), None), x, length=2)[0].sum()

        return jax.jit(jax.grad(loss))(x)

    x, ring = in_ring(gathered, np.arange(16)[None] < 12)
    want = gradient(lambda x: jax.nn.dot_product_attention(x, x[:, :12], x[:, :12]))
    assert_close(gradient(ring), want, jnp.float32)
