"""`Selected`, `Neighborhood` and `~` under transformations, in caches and in pictures."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jflash
from jflash import masks
from jflash.nn.linen import MultiHeadAttention
from tests.support.listed_cases import always_listing
from tests.support.meshes import collectives, mesh_of
from tests.support.oracle import assert_accurate, assert_close, draw, with_gradients
from tests.support.with_reference import blocks, chance, normal, random_indices, selected


@pytest.mark.parametrize(
    "indices",
    [
        [[2, 0, 2, -1]],
        np.array([[0, 2**32 + 1, 2, -(2**32) + 1]]),
        np.array([[2, 2**64 - 1, 0, 2**63 + 1]], np.uint64),
        jnp.array([[2**32 - 1, 2, 0, 2**31 + 1]], jnp.uint32),
        jnp.array([[-128, 2, 0, 127]], jnp.int8),
    ],
    ids=["list", "int64", "uint64", "uint32", "int8"],
)
def test_indices_out_of_range_select_nothing(indices):
    assert masks.Selected(indices, 2).to_dense(2, 7)[0, 0, 1].tolist() == [1, 1, 0, 0, 1, 1, 0]


def test_no_indices_at_all(implementation, dtype):
    q, k, v, *_ = draw(dtype, T=128)
    mask = masks.Selected(np.zeros((1, 0), int), 128)
    assert not jflash.attention(
        q, k * np.nan, v * np.nan, mask=mask, implementation=implementation
    ).any()


@pytest.mark.parametrize("shape", [(3, 2, 1), (2, 2, 2, 1), (3, 1)])
def test_indices_that_do_not_fit(shape):
    q, k, v, *_ = draw(jnp.float32, T=16, N=4, K=2)
    with pytest.raises(ValueError, match=r"mask Selected.*(heads|broadcast|another length)"):
        jflash.attention(q, k, v, mask=masks.Selected(np.zeros(shape, int), 8))


@pytest.mark.parametrize(("kind", "shards"), [(AxisType.Auto, 2), (AxisType.Explicit, 4)])
def test_key_value_heads_are_sharded_with_their_masks(kind, shards):
    """With four shards, two share each key/value head."""
    inputs = draw(jnp.float32, T=128, N=4, K=2)
    paired = selected(random_indices(2, 2, 2, 2), 64) | blocks(chance(0.3, 2, 2, 2), 64)
    mesh = mesh_of(kind, (4 // shards, shards))
    by_head = NamedSharding(mesh, P(None, None, "model"))
    of_keys = by_head if shards == 2 else NamedSharding(mesh, P())
    placed = jax.device_put(inputs, type(inputs)(by_head, of_keys, of_keys, by_head, by_head))

    def both(inputs, mask):
        attend = functools.partial(jflash.attention, mask=mask, return_residual=True)
        return with_gradients(attend, inputs)

    compiled = jax.jit(both).lower(placed, paired.mask).compile()
    assert_accurate(compiled(placed, paired.mask), inputs, mask=paired)
    assert shards == 4 or not collectives(compiled)


def test_lists_under_vmap_scan_remat_and_export():
    x, indices = normal(2, 1, 259, 1, 8), random_indices(3, 2, 2, 3, 2)

    def loss(masked, x, indices):
        @jax.checkpoint
        def layer(x, indices):
            return jflash.attention(x, x, x, mask=masked(masks.Selected(indices, 128))), None

        return jnp.sin(lax.scan(layer, x, indices)[0]).sum()

    def gradients(masked):
        return jax.jit(jax.vmap(jax.grad(functools.partial(loss, masked))))

    with always_listing():
        got = jax.export.export(gradients(lambda mask: mask))(x, indices).call(x, indices)
    assert_close(got, gradients(lambda mask: mask.to_dense(259, 259))(x, indices), jnp.float32)


NEAR_OR_CHOSEN = masks.Neighborhood((3, 4), (2, 3)) | (
    masks.Selected(random_indices(6, 2, 4, 2), (3, 2)) & ~masks.Window(1, None)
)


def test_a_layer_decodes_as_it_trains():
    x = normal(1, 12, 16)
    layer = functools.partial(MultiHeadAttention, 4, num_kv_heads=2, is_causal=True)
    decoder = layer(decode=True, mask=NEAR_OR_CHOSEN)
    variables = jax.jit(decoder.init)(jax.random.key(0), x)
    parameters = {"params": variables["params"]}

    def step(cache, tokens):
        out, cache = decoder.apply(parameters | cache, tokens, mutable="cache")
        return cache, out

    _, got = lax.scan(step, {"cache": variables["cache"]}, x.reshape(6, 1, 2, 16))
    want = jax.jit(layer().apply)(parameters, x, mask=NEAR_OR_CHOSEN.to_dense(12, 12, num_heads=4))
    assert_close(got.reshape(x.shape), want, jnp.float32)


def test_pages_are_numbered_from_each_sequences_first_key():
    """Each sequence's one query has one row of indices, and stands at its last key."""
    q, k, v, *_ = draw(jnp.float32, B=2, T=1, S=12, N=4, K=2)
    keys, indices = np.array([12, 7]), random_indices(6, 2, 2, 1, 2)
    mask = masks.Neighborhood((3, 4), (2, 3)) | (masks.Selected(indices, (1, 2)) & ~masks.Prefix(1))
    pools = (x.reshape(6, 4, 2, -1) for x in (k, v))
    got = jflash.paged_attention(q[:, 0], *pools, np.arange(6).reshape(2, 3), keys, mask=mask)
    seen = (mask & masks.Causal()).to_dense(1, 12, num_heads=4, query_offset=keys - 1)
    assert_close(got, jflash.attention(q, k, v, mask=seen)[:, 0], jnp.float32)


@pytest.mark.parametrize(
    ("queries", "cu_seqlens_q", "message"),
    [(2, None, r"shape \(2, heads, 1, 3\)"), (5, [0, 2, 5], "& Selected.* covers 2 queries")],
)
def test_rows_of_indices_that_do_not_fit_the_sequences(queries, cu_seqlens_q, message):
    q, pool, mask = normal(queries, 2, 8), normal(2, 4, 2, 8), masks.Selected([[0, 1, 2]] * 2, 1)
    with pytest.raises(ValueError, match=message):
        jflash.paged_attention(q, pool, pool, [[0], [1]], [4, 4], cu_seqlens_q, mask=mask)


def test_a_selected_page_that_a_score_mod_hides_may_be_missing():
    q, k, v, *_ = draw(jnp.float32, T=1, S=12)
    options = {
        "mask": masks.Selected([[1, 5, 10]], 1),
        "score_mod": lambda score, b, n, i, j: jnp.where(j >= 4, score, -jnp.inf),
    }
    pools = (x.reshape(3, 4, 2, -1) for x in (k, v))
    got = jflash.paged_attention(q[0], *pools, [[-1, 1, 2]], [12], **options)
    assert_close(got, jflash.attention(q, k[:, [5, 10]], v[:, [5, 10]])[0], jnp.float32)


def test_a_picture_shows_the_visible_scores():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    ax = masks.plot(NEAR_OR_CHOSEN, tile=4, head=1)
    is_visible = np.asarray(ax.images[0].get_array()) >= 2
    pyplot.close(ax.figure)
    np.testing.assert_array_equal(is_visible, NEAR_OR_CHOSEN.to_dense(12, 12)[0, 1])
