"""A `KVCache` that is made with `latent=True`, and so has only the keys' pools."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from tests.support.caches import H, K, of_last, small, tokens
from tests.support.oracle import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:jflash runs its slow XLA back end")


def of_latents(**sizes):
    return small(**{"latent": True, "value_size": 5} | sizes)


def test_a_prompt_and_steps_through_stacked_layers(implementation, dtype):
    """The pools hold NaN at first."""
    random = np.random.default_rng(0)
    query, latent = (random.standard_normal((2, 3, 9, n, 576)).astype(dtype) for n in (16, 1))
    sizes = dict(num_kv_heads=1, head_size=576, value_size=512, page_size=16)
    cache = of_latents(**sizes, layers=2, stacked=True, dtype=dtype)
    cache = jax.tree.map(lambda x: x + np.nan if x.ndim == 4 else x, cache)

    @jax.jit
    def step(cache, query, latent):
        def layer(cache, x):
            number, query, latent = x
            cache = cache.write(latent, None, layer=number)
            return cache, cache.attend(query, layer=number, implementation=implementation)

        return jax.lax.scan(layer, cache.extend(query.shape[2]), (jnp.arange(2), query, latent))

    outputs = []
    for part in (slice(0, 7), slice(7, 8), slice(8, 9)):
        cache, out = step(cache, query[:, :, part], latent[:, :, part])
        outputs.append(out)
    for at in np.ndindex(2, 3):
        want, _ = of_last(query[at], latent[at], latent[at][..., :512])
        assert_close(np.concatenate(outputs, 2)[at], want, dtype)


@pytest.mark.parametrize(
    "sizes", [{}, {"dtype": jnp.float8_e4m3fn}, {"dtype": "int8", "key_scale": 0.03}]
)
def test_it_acts_as_a_cache_that_stores_the_columns_twice(sizes):
    """Through all that moves tokens. The first column is the largest, so the scales are equal."""
    query, latent, _ = tokens(3, 9)
    latent[..., 0] = 9
    twice = sizes | {"value_size": 5, "value_scale": sizes.get("key_scale")}

    def run(cache, value_of):
        def append(cache, x):
            return cache.append(x, value_of(x))

        cache = append(cache, latent[:, :6]).accept(3, [0, 2, 5]).share(0, 1).truncate([3, 2, 3])
        cache = pickle.loads(pickle.dumps(cache.release(2)))
        return append(cache, latent[:, 6:]).attend(query[:, 6:], return_residual=True)

    want = run(small(**twice), lambda x: x[..., :5])
    assert_close(run(of_latents(**sizes), lambda _: None), want, jnp.float32)


def test_it_stores_only_the_keys():
    cache = of_latents(dtype=jnp.int8)
    leaves = {jax.tree_util.keystr(path): x.shape for path, x in jax.tree.leaves_with_path(cache)}
    pools = {name: shape for name, shape in leaves.items() if not name.startswith(".ledger")}
    assert pools == {".keys[0].pages": (8, 4, K, H), ".keys[0].scales": (8, 4, K)}
    assert repr(cache).endswith("dtype=int8, latent=True)")


def test_the_cache_itself_has_no_static_field():
    """A pickled treedef opens only if it has as many as the class."""
    assert jax.tree.structure(small()).node_data() == (jflash.KVCache, ())


@pytest.mark.parametrize(
    ("sizes", "error", "message"),
    [
        ({"value_size": None}, TypeError, "value_size must say"),
        ({"value_size": H + 1}, ValueError, "value_size cannot exceed head_size"),
        ({"dtype": "int8", "value_scale": 0.5}, TypeError, "give no value_scale"),
        ({"latent": 5}, TypeError, "latent must be a bool"),
    ],
)
def test_bad_sizes(sizes, error, message):
    with pytest.raises(error, match=message):
        of_latents(**sizes)


def test_bad_steps():
    query, key, value = tokens(3, 2)
    with pytest.raises(TypeError, match="value must be None"):
        of_latents().append(key, value[..., :5])
    with pytest.raises(TypeError, match="value can be None only"):
        small().append(key, None)
    with pytest.raises(TypeError, match="attend takes no value_size"):
        of_latents().append(key, None).attend(query, value_size=5)


def test_a_layer_refuses_it():
    nnx = pytest.importorskip("flax.nnx")
    layer = jflash.nn.nnx.MultiHeadAttention(K, K * H, rngs=nnx.Rngs(0))
    with pytest.raises(TypeError, match="the cache was made with latent=True"):
        layer(np.ones((3, 1, K * H), np.float32), cache=of_latents(value_size=H).extend(1))
