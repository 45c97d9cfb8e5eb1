"""What a `KVCache` computes: each shape of a step, windows, trees, 8 bits, scans and shards."""

import doctest
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jflash
from jflash import masks
from tests.support.caches import H, K, held, of_last, small, tokens
from tests.support.meshes import collectives, mesh_of
from tests.support.oracle import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:jflash runs its slow XLA back end")
EIGHT_BITS = [jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int8]


@functools.partial(jax.jit, static_argnames=("implementation", "return_residual"))
def step(cache, counts, query, key, value, **options):
    cache = cache.append(key, value, counts)
    return cache, cache.attend(query, **options)


def test_the_docstring():
    (example,) = doctest.DocTestFinder(recurse=False).find(jflash.KVCache, globs={})
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted > failed == 0


def test_rows_of_tokens_and_then_one_each(implementation, dtype):
    """Padding is NaN, and so is all that the pools hold at first."""
    q, k, v = (x.astype(dtype) for x in tokens(3, 8))
    cache = jax.tree.map(lambda x: x + np.nan if x.ndim == 4 else x, small(dtype=dtype))
    starts = np.zeros(3, int)
    for T, counts in [(6, [6, 0, 3]), (1, [1, 1, 0]), (1, [1, 1, 1])]:
        is_real = np.arange(T) < np.array(counts)[:, None]
        at = np.arange(3)[:, None], starts[:, None] + np.arange(T)
        rows = (np.where(is_real[..., None, None], x[at], np.nan).astype(dtype) for x in (q, k, v))
        options = {"implementation": implementation, "return_residual": True}
        cache, (out, lse) = step(cache, np.array(counts), *rows, **options)
        assert np.array_equal(cache.positions((3, T)), at[1] * is_real)
        assert not np.asarray(out)[~is_real].any()
        for s in np.flatnonzero(counts):
            stop = starts[s] + counts[s]
            want = of_last(q[s, starts[s] : stop], k[s, :stop], v[s, :stop])
            assert_close((out[s, : counts[s]], lse[s, : counts[s]]), want, dtype)
        starts += counts


def test_packed_tokens_with_a_batch_axis_and_narrow_values():
    q, k, v = tokens(1, 9)
    cache = small(value_size=3).append(k, v[..., :3], [2, 0, 6])
    out = cache.attend(q, logits_soft_cap=2.0)
    want, _ = of_last(q[0, 2:8], k[0, 2:8], v[0, 2:8, :, :3], logits_soft_cap=2.0)
    assert_close(out[0, 2:8], want, jnp.float32)


def test_a_window_runs_far_past_the_pool():
    q, k, v = tokens(400, 2, 1)
    cache = small(sequences=2, pages=6, window=7, max_length=400)
    cache, out = jax.lax.scan(lambda cache, x: step(cache, 1, *x), cache, (q, k, v))
    assert not cache.refused.any()
    for s in range(2):
        want, _ = of_last(q[:, s, 0], k[:, s, 0], v[:, s, 0], local_window_size=(7, 0))
        assert_close(out[:, s, 0], want, jnp.float32)


def test_batch_invariant_bits_outlast_the_reuse_of_pages(implementation, dtype):
    q, k, v = (x.astype(dtype) for x in tokens(150, 1, 1))
    options = {"implementation": implementation, "batch_invariant": True}

    def decode(cache, x):
        cache = cache.append(*x[1:])
        return cache, cache.attend(x[0], **options)

    cache = small(sequences=1, pages=7, window=20, max_length=150, dtype=dtype)
    _, out = jax.lax.scan(decode, cache, (q, k, v))
    whole = (x[:, 0, 0] for x in (q, k, v))
    want = jflash.attention(*whole, is_causal=True, local_window_size=(20, 0), **options)
    assert np.array_equal(out[:, 0, 0], want)


def test_a_wider_window_leaves_room_to_cut():
    q, k, v = tokens(3, 12)
    cache = small(window=5, pages=9).append(k[:, :11], v[:, :11]).append(v[:, :1], k[:, :1])
    cache = cache.truncate(9).append(k[:, 9:10], v[:, 9:10])
    want, _ = of_last(q[1, 9:10], k[1, :10], v[1, :10], local_window_size=(2, 0))
    assert_close(cache.attend(q[:, 9:10], local_window_size=(2, 0))[1], want, jnp.float32)


def test_a_tree_of_drafts_beside_a_prompt():
    q, k, v = tokens(16)
    cache = small(sequences=2).append(k[:3], v[:3], [3, 0])
    tree = masks.Tree([[-1, 0, 0, 2, -1], [-1, 0, 1, 2, 3]])
    cache, out = step(cache, np.array([5, 7]), q[3:15], k[3:15], v[3:15], mask=tree)
    assert cache.positions(12, tree).tolist() == [3, 4, 4, 5, 3, *range(7)]
    kept = [0, 1, 2, 3, 5, 6]
    assert_close(out[np.array([0, 2, 3])], of_last(q[kept[3:]], k[kept], v[kept])[0], jnp.float32)
    assert_close(out[5:], of_last(q[8:15], k[8:15], v[8:15])[0], jnp.float32)
    cache = cache.accept([3, 7], [[0, 2, 3], [0, 1, 2]])
    assert np.array_equal(held(cache, 0), (k[kept], v[kept]))
    assert np.array_equal(held(cache, 1), (k[8:15], v[8:15]))


def test_depths_of_random_trees():
    random, D = np.random.default_rng(0), 16
    parents = np.stack([random.integers(-1, np.arange(D)), np.arange(D) - 1, np.full(D, -1)])
    depths = np.zeros((3, D + 1), int) - 1
    for d in range(D):
        depths[:, d] = depths[range(3), parents[:, d]] + 1
    positions = small(pages=12).extend(D).positions((3, D), masks.Causal() & masks.Tree(parents))
    assert np.array_equal(positions, depths[:, :D])


def test_beams_change_places_in_one_call():
    _, k, v = tokens(3, 6)
    cache = small(pages=9).append(k, v).share([2, 0, 0], [0, 1, 2])
    for beam, source in enumerate([2, 0, 0]):
        assert np.array_equal(held(cache, beam), (k[source], v[source]))
    assert cache.free_pages == 9 - 2 - 3


@pytest.mark.parametrize("dtype", EIGHT_BITS)
def test_each_token_and_head_has_a_scale(dtype):
    q, k, v = tokens(7)
    v *= np.array([1e-30, 1e-3, 0, 1, 1e3, 1e6, 1e30], np.float32)[:, None, None]
    v[:, 1] *= 1e-4
    cache, out = step(small(dtype=dtype), np.array([7, 0, 0]), q, k, v)
    # Half a step of the format, at the size of the largest number.
    share = 1 / 254 if dtype == jnp.int8 else float(jnp.finfo(dtype).eps) / 2
    for stored, given in zip(held(cache, 0), (k, v), strict=True):
        assert (abs(stored - given) <= 1.001 * share * abs(given).max(-1, keepdims=True)).all()
    for got, want in zip(out, of_last(q, *held(cache, 0))[0], strict=True):
        assert_close(got, want, jnp.float32)

    moved = cache.share(0, 1).accept([3, 0, 0], [0, 3, 6])
    assert np.array_equal(held(moved, 1), held(cache, 0))
    assert np.array_equal(held(moved, 0), np.array(held(cache, 0))[:, [0, 3, 6]])


@pytest.mark.parametrize("dtype", EIGHT_BITS)
def test_fixed_scales_clip(dtype):
    q, k, v = tokens(5)
    v[2, 0, :2] = 1e9, -np.inf
    cache = small(dtype=dtype, key_scale=[0.25, 0.5], value_scale=2)
    cache, out = step(cache, np.array([5, 0, 0]), q, k, v)
    largest = float((jnp.iinfo if dtype == jnp.int8 else jnp.finfo)(dtype).max)
    for stored, given, scale in zip(held(cache, 0), (k, v), ([[0.25], [0.5]], 2), strict=True):
        scaled = np.clip(given / np.float32(scale), -largest, largest)
        rounded = (scaled.round() if dtype == jnp.int8 else scaled).astype(dtype)
        assert np.array_equal(stored, rounded.astype(np.float64) * scale)
    assert_close(out, of_last(q, *held(cache, 0))[0], jnp.float32)


def test_a_nan_stays_one_in_int8_and_in_its_sequence():
    q, k, v = tokens(3, 2)
    v[1, 0, 0, 0] = np.nan
    _, out = step(small(dtype=jnp.int8), 2, q, k, v)
    assert np.isnan(out).any((1, 2, 3)).tolist() == [False, True, False]


@pytest.mark.parametrize("scales", [{}, {"key_scale": [[0.02], [0.03], [0.04]]}])
def test_a_scan_over_layers_equals_a_loop(scales):
    q, k, v = tokens(3, 9)

    def through(layer, cache):
        q_, k_, v_ = (jnp.asarray(x)[layer] for x in (q, k, v))
        cache = cache.write(k_, v_, layer=layer)
        return cache, cache.attend(q_, layer=layer)

    @jax.jit
    def scanned(cache, counts):
        return jax.lax.scan(lambda cache, i: through(i, cache), cache.extend(counts), jnp.arange(3))

    @jax.jit
    def looped(cache, counts):
        cache, outputs = cache.extend(counts), [None] * 3
        for layer in range(3):
            cache, outputs[layer] = through(layer, cache)
        return cache, jnp.stack(outputs)

    def twice(step, stacked):
        cache = small(layers=3, stacked=stacked, dtype=jnp.int8, **scales)
        cache, _ = step(cache, np.array([5, 0, 3]))
        return step(cache.share(0, 1), np.array([1, 2, 3]))[1]

    assert_close(twice(scanned, True), twice(looped, False), jnp.float32)


def serve(cache, counts, q, k, v):
    """Every method that touches the pools."""
    cache, _ = step(cache, counts, q, k, v)
    cache = cache.share(0, 1).accept(counts // 2, jnp.array([1, 3])).truncate(counts // 3)
    cache = cache.release(counts == 0).resume(cache.refused)
    return step(cache, counts // 2, q, k, v)


@pytest.mark.parametrize(
    ("how", "settings"),
    [
        ("auto", {"dtype": jnp.int8}),
        ("explicit", {"dtype": jnp.int8, "key_scale": [0.02, 0.03]}),
        ("shard_map", {"dtype": jnp.int8}),
    ],
)
def test_sharded_heads_need_no_collective(how, settings):
    mesh = mesh_of(AxisType.Explicit if how == "explicit" else AxisType.Auto)
    by_head = jax.NamedSharding(mesh, jax.P(None, None, "model"))
    counts, arrays = np.array([5, 0, 4]), tokens(3, 5)
    _, want = jax.jit(serve)(small(**settings), counts, *arrays)
    cache, arrays = small(**settings, sharding=by_head), jax.device_put(arrays, by_head)
    function = serve
    if how == "shard_map":
        specs = jax.tree.map(lambda x: x.sharding.spec, cache)
        in_specs, out_specs = (specs, jax.P(), *[by_head.spec] * 3), (specs, by_head.spec)
        function = jax.shard_map(serve, mesh=mesh, in_specs=in_specs, out_specs=out_specs)
    with jax.set_mesh(mesh):
        compiled = jax.jit(function).lower(cache, counts, *arrays).compile()
    assert not collectives(compiled)
    after, out = compiled(cache, counts, *arrays)
    assert_close(out, want, jnp.float32)
    for old, new in zip(jax.tree.leaves(cache), jax.tree.leaves(after), strict=True):
        assert new.sharding.is_equivalent_to(old.sharding, old.ndim)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_cache_that_is_made_under_jit_is_sharded(kind):
    by_head = jax.NamedSharding(mesh_of(kind), jax.P(None, None, "model"))
    with jax.set_mesh(by_head.mesh):
        cache = jax.jit(lambda: small(sharding=by_head))()
    assert cache.values[0].pages.sharding.is_equivalent_to(by_head, 4)


def test_a_serving_loop_compiles_once_and_works_in_place(compiles):
    loop, arrays = jax.jit(serve, donate_argnums=0), tokens(12)
    cache = small(pages=512, dtype=jnp.int8, value_scale=0.1)
    place = cache.keys[0].pages.unsafe_buffer_pointer()
    cache, _ = loop(cache, np.array([5, 0, 4]), *arrays)
    results = []
    assert not compiles(lambda: results.extend(loop(cache, np.array([4, 0, 5]), *arrays)))
    assert cache.keys[0].pages.is_deleted()
    assert results[0].keys[0].pages.unsafe_buffer_pointer() == place


def test_the_stored_names_and_shapes():
    cache = small(layers=5, stacked=True, dtype=jnp.int8, value_scale=0.5, value_size=3)
    leaves = jax.tree.leaves_with_path(cache)
    assert {jax.tree_util.keystr(path): (x.shape, x.dtype.name) for path, x in leaves} == {
        ".keys[0].pages": ((40, 4, K, H), "int8"),
        ".keys[0].scales": ((40, 4, K), "float32"),
        ".values[0].pages": ((40, 4, K, 3), "int8"),
        ".values[0].scales": ((40, 4, K), "float32"),
        ".values[0].fixed_scales": ((5, K), "float32"),
        ".ledger.page_table": ((3, 4), "int32"),
        ".ledger.lengths": ((3,), "int32"),
        ".ledger.starts": ((3,), "int32"),
        ".ledger.counts": ((3,), "int32"),
        ".ledger.refused": ((3,), "bool"),
        ".ledger.pending": ((5, 3), "bool"),
    }
    for name in ("jflash._cache.kv_cache", "jflash._cache.ledger", "jflash._cache.pool"):
        assert name.encode() in pickle.dumps(cache)


@pytest.mark.parametrize("restore", [lambda x: pickle.loads(pickle.dumps(x)), jax.device_get])
def test_a_restored_cache_goes_on(restore):
    q, k, v = tokens(3, 5)
    cache = small(dtype=jnp.float8_e4m3fn, window=6, pages=12).append(k, v)
    want, got = (x.share(0, 1).append(v, k).attend(q) for x in (cache, restore(cache)))
    assert np.array_equal(got, want)
    assert np.array_equal(restore(cache).attend(q), cache.attend(q))
    assert np.array_equal(restore(cache).positions((3, 5)), cache.positions((3, 5)))


def test_the_largest_max_length():
    q, k, v = tokens(3, 2)
    cache = small(max_length=2**30 - 2**12, page_size=2**12, pages=3).append(k, v)
    out = cache.attend(q, implementation="xla")
    for row in range(3):
        assert_close(out[row], of_last(q[row], k[row], v[row])[0], out.dtype)


@pytest.mark.parametrize("stacked", [False, True])
def test_its_sizes_are_ints_that_cannot_be_set(stacked):
    def sizes(cache):
        return [cache.sequences, cache.max_length, cache.pages, cache.page_size]

    cache = small(sequences=np.int64(3), max_length=13, layers=2, stacked=stacked)
    found = sizes(cache)
    jax.eval_shape(lambda traced: found.extend(sizes(traced)), cache)
    assert found == 2 * [3, 16, 8, 4]
    assert {type(x) for x in found} == {int}
    with pytest.raises(AttributeError):
        cache.pages = 9
