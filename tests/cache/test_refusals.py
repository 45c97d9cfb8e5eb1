"""A known bad value raises. A traced one stops only its sequences, which lose no token."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jflash import masks
from tests.support.caches import held, of_last, small, tokens
from tests.support.meshes import mesh_of
from tests.support.oracle import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:jflash runs its slow XLA back end")
Q, KEY, VALUE = tokens(12)
LENGTHS = [6, 3, 2]


@pytest.fixture(scope="module")
def cache():
    """It has one free page."""
    return small(pages=5).append(KEY, VALUE, LENGTHS)


def append(cache, counts):
    return cache.append(VALUE, KEY, counts)


def append_too_few(cache, counts):
    return cache.append(VALUE[:2], KEY[:2], counts)


def skip_a_write(cache, counts):
    return append(cache.extend(counts), 0)


def write_twice(cache, _):
    return cache.write(VALUE, KEY)


def accept(cache, counts, path=None):
    return cache.accept(counts, path)


def share(cache, *arguments):
    return cache.share(*arguments)


@jax.jit
def decode(cache):
    cache = cache.append(KEY[:3, None], VALUE[:3, None])
    return cache.attend(Q[:3, None])


@pytest.mark.parametrize(
    ("function", "arguments", "refused", "message"),
    [
        (append, [[0, 9, 0]], [1], r"sequences \[1\], as the cache has too few free pages"),
        (append, [[11, 0, 0]], [0], "cannot pass the cache's max_length, 16"),
        (append, [[0, 0, 2**31 - 1]], [2], "cannot pass the cache's max_length, 16"),
        (append, [[0, -1, 0]], [1, 2], "counts must lie between 0 and"),
        (append_too_few, [[0, 0, 3]], [2], "fewer tokens than extend's counts"),
        (skip_a_write, [[0, 2, 0]], [1], "were not written to every layer"),
        (write_twice, [0], [0, 1, 2], "call extend first"),
        (accept, [[6, 4, 2]], [1], "counts must lie between 0 and the number"),
        (accept, [[6, 3, -1]], [2], "counts must lie between 0 and"),
        (accept, [[6, 2, 2], [[0, 1], [1, 1], [0, 1]]], [1], "path must rise"),
        (accept, [[6, 3, 1], [[0, 1], [0, 1], [2, 0]]], [2], "path must rise"),
        (accept, [[6, 3, 2], [[0, 2], [0, 1], [0, 1]]], [0], "path must rise"),
        (share, [0, 1, 7], [1], "length must lie between 0 and the number of tokens held"),
        (share, [3, 1, 0], [1], "source must lie between -1 and 2"),
        (share, [-1, 1, 0], [1], "its source is no sequence"),
        (share, [0, 3, 0], [0, 1, 2], "target must lie between -1 and 2"),
        (share, [0, [1, 1]], [1], "target names it twice"),
        (lambda cache, x: cache.truncate(x), [[6, 4, 2]], [1], "length must lie between"),
        (lambda cache, x: cache.release(x), [-2], [0, 1, 2], "sequences must lie between"),
    ],
)
def test_a_bad_value(cache, function, arguments, refused, message):
    with pytest.raises(ValueError, match=message):
        function(cache, *arguments)
    after = jax.jit(function)(cache, *map(np.array, arguments))
    assert np.flatnonzero(after.refused).tolist() == refused
    assert np.flatnonzero(np.isnan(decode(after)).any((1, 2, 3))).tolist() == refused
    resumed = after.resume(after.refused)
    assert resumed.free_pages == 1
    for s in range(3):
        assert np.array_equal(held(resumed, s), held(cache, s))
    assert np.array_equal(decode(resumed), decode(cache))


def test_a_refused_prompt_is_served_once_there_is_room(cache):
    def step(cache, counts):
        cache = cache.append(KEY, VALUE, counts)
        return cache, cache.attend(Q)

    assert cache.pages_needed([3, 6, 1]).tolist() == [1, 2, 0]
    cache, out = jax.jit(step)(cache, np.array([3, 6, 1]))
    assert np.isnan(out).all((1, 2)).tolist() == [False] * 3 + [True] * 6 + [False] * 3
    with pytest.raises(ValueError, match=r"sequences \[1\], as it was refused earlier"):
        cache.release(0).extend([0, 1, 0])
    _, out = step(cache.release(0).resume(1), [0, 6, 0])
    key, value = (np.concatenate([x[6:9], x[:6]]) for x in (KEY, VALUE))
    assert_close(out[:6], of_last(Q[:6], key, value)[0], jnp.float32)


def test_accepting_nothing_cancels_a_step(cache):
    cancelled = cache.extend([0, 4, 0]).accept(0)
    assert cancelled.lengths.tolist() == LENGTHS
    assert np.array_equal(decode(cancelled), decode(cache))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda cache, _: cache.extend([0, 1, 0]).attend(Q), "not written to this layer"),
        (lambda cache, _: cache.release(0).attend(Q), "has changed since extend"),
        (lambda cache, _: cache.attend(Q[:5]), "fewer tokens than extend's counts"),
        (
            lambda _, x: small(window=2).append(KEY, VALUE, 1).attend(Q, local_window_size=x),
            "keeps only a window of 2",
        ),
    ],
)
def test_attention_to_what_is_not_there(cache, function, message):
    with pytest.raises(ValueError, match=message):
        function(cache, 3)
    assert np.isnan(jax.jit(function)(cache, 3)[0]).all()


def test_a_traced_layer_that_does_not_exist():
    @jax.jit
    def step(cache, layer):
        cache = cache.extend(2).write(KEY, VALUE, layer=0).write(VALUE, KEY, layer=layer)
        return cache, cache.attend(Q, layer=layer)

    cache, out = step(small(layers=2, stacked=True), 2)
    assert np.isnan(out).all()
    assert not cache.keys[0].pages[8:].any()
    assert not cache.resume(cache.refused).lengths.any()


def test_arguments_as_users_write_them(cache):
    want = jax.tree.leaves(cache.release(jnp.array([True, False, True])).extend(jnp.ones(3, int)))
    for sequences, counts in [
        ([0, 2], 1),
        ((2, -1, 0, 0), (1, 1, 1)),
        (np.array([2, 0], np.uint8), np.int64(1)),
        ([True, False, True], np.ones(3, np.int64)),
    ]:
        assert all(
            map(np.array_equal, jax.tree.leaves(cache.release(sequences).extend(counts)), want)
        )
    assert cache.release([]).lengths.tolist() == cache.share([], []).lengths.tolist() == LENGTHS


def test_64_bit_mode_changes_no_dtype():
    with jax.enable_x64(True):
        cache = small(dtype=jnp.int8, window=9)
        after = (
            cache.append(KEY, VALUE, np.array(LENGTHS)).accept(2, [0, 1]).share(0, 1).truncate(1)
        )
        assert jax.tree.map(jax.typeof, after).__dict__ == jax.tree.map(jax.typeof, cache).__dict__
        assert jax.jit(lambda x: cache.extend(x).refused)(np.array([0, 0, 2**32]))[2]


def windowed():
    return small(window=2).append(KEY, VALUE, [11, 0, 0]).append(KEY, VALUE, 1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda _: small(pages=0), ValueError, "pages must lie between 1"),
        (lambda _: small(window=-1), ValueError, "window must lie between 0"),
        (lambda _: small(page_size=2.0), TypeError, "page_size must be an int"),
        (lambda _: small(max_length=2**31 - 1), ValueError, "max_length"),
        (lambda _: small(max_length=2**30 - 1, page_size=2**12), ValueError, "max_length must"),
        (lambda _: small(pages=2**26, layers=4, stacked=True), ValueError, "pages must make room"),
        (lambda _: small(dtype=jnp.uint8), TypeError, "dtype must be a float of 16 bits"),
        (lambda _: small(key_scale=1.0), ValueError, "key_scale is for a cache in 8 bits"),
        (lambda _: small(dtype="int8", value_scale=0), ValueError, "value_scale must be positive"),
        (lambda _: small(dtype="int8", key_scale=[1] * 3), ValueError, "key_scale must broadcast"),
        (lambda _: small(dtype="int8", key_scale=[1, 2], layers=2), ValueError, "by layer or by"),
        (lambda _: small(sharding=jax.P(None, None, "model")), TypeError, "jax.NamedSharding"),
        (
            lambda _: small(sharding=jax.NamedSharding(mesh_of(), jax.P("data"))),
            ValueError,
            "sharding can split only the heads",
        ),
        (lambda x: x.extend([1, 1]), ValueError, "counts must be an int, or one for each"),
        (lambda x: x.extend(1.0), TypeError, "counts must be an int or an integer array"),
        (lambda x: x.append(KEY, VALUE), TypeError, "counts must say how many"),
        (lambda x: x.append(KEY[:, :1], VALUE, 0), ValueError, "key must end in the cache's heads"),
        (lambda x: x.append(KEY, VALUE[:5], 0), ValueError, "value must have key's tokens"),
        (lambda x: x.append(KEY, np.float16(VALUE), 0), TypeError, "value must .* KVCache.create"),
        (lambda x: x.attend(Q.reshape(2, 6, 4, 8)), ValueError, "query must have the step's tok"),
        (lambda x: x.attend(Q, key_scale=2.0), TypeError, "attend takes no key_scale"),
        (lambda x: x.attend(Q, layer=1), ValueError, "layer must lie between 0 and 0"),
        (lambda x: x.accept(1, [[0]] * 2), ValueError, r"path must be \[3, D\]"),
        (lambda x: x.release([True]), ValueError, "sequences must have 3 booleans"),
        (lambda x: x.share([0, 0], [1]), ValueError, "lists that are equally long"),
        (lambda _: small(layers=2).append(KEY, VALUE, 1), TypeError, "append is for one layer"),
        (lambda _: small(layers=2).attend(Q), TypeError, "layer must say which"),
        (
            lambda _: jax.jit(lambda i: small(layers=2).attend(Q, layer=i))(0),
            TypeError,
            "stacked=True",
        ),
        (lambda _: windowed().truncate([5, 1, 1]), ValueError, "lay behind the window"),
        (lambda _: windowed().attend(Q, mask=masks.Window(3, 0)), ValueError, "further back"),
        (lambda _: windowed().attend(Q, mask=masks.Tree([-1])), ValueError, "not its depth"),
    ],
)
def test_a_bad_argument(cache, call, error, message):
    with pytest.raises(error, match=message):
        call(cache)


@pytest.mark.parametrize("scale", [None, 0.03])
@pytest.mark.parametrize("dtype", [jnp.int8, jnp.float8_e4m3fn])
def test_8_bits_never_store_nan_as_a_number(dtype, scale):
    cache = small(dtype=dtype, key_scale=scale, value_scale=scale).append(KEY, VALUE, LENGTHS)
    key, value = np.array(KEY), np.array(VALUE)
    key[0, 0, 0] = value[2, 0, 0] = np.nan
    out = cache.append(key, value, 1).attend(Q)
    assert np.flatnonzero(np.isnan(out).any((1, 2))).tolist() == [0, 2]


def test_one_count_to_accept_spares_the_sequences_without_a_step():
    cache = small().append(KEY, VALUE, [4, 0, 3])
    for accepted in (accept(cache, 2), jax.jit(accept)(cache, 2)):
        assert accepted.lengths.tolist() == [2, 0, 2]
        assert not accepted.refused.any()
