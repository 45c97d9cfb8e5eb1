"""The layers with a `KVCache`, and their rotary embeddings, against a layer in float64 NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from jflash import masks
from jflash._api import serve
from tests.support.caches import of_last, small
from tests.support.frameworks import EACH, HEADS, WIDTH, haiku, inputs, linen, nnx, rotate, steps
from tests.support.oracle import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:jflash runs its slow XLA back end")

H = WIDTH // HEADS
X = np.asarray(inputs(T=8))
SETTINGS = {"num_kv_heads": 2, "rotary": rotate}
PARENTS, PATH = [-1, 0, 0, 2], [0, 2, 3]


def exact(layer, x, positions=None, **options):
    """The causal layer on one sequence. Its biases are zero."""
    named = jax.tree.leaves_with_path(layer.parameters)
    named = {jax.tree_util.keystr(path): np.asarray(w, np.float64) for path, w in named}

    def weights(*names):
        kernels = {path: w for path, w in named.items() if "'kernel'" in path or "'w'" in path}
        (found,) = (w for path, w in kernels.items() if any(f"{x}']" in path for x in names))
        return found

    q, k, v = (
        (x @ weights(name).reshape(WIDTH, -1)).reshape(len(x), -1, H)
        for name in ("query", "key", "value")
    )
    positions = np.arange(len(x)) if positions is None else positions
    turns = np.exp(1j * positions[:, None, None] * 100 ** -np.linspace(0, 1, H // 2, False))
    q, k = (((y[..., : H // 2] + 1j * y[..., H // 2 :]) * turns).view(float) for y in (q, k))
    out, _ = of_last(q, k, v, **options)
    return out.reshape(len(x), -1) @ weights("out", "linear").reshape(-1, WIDTH)


def paged(layer):
    @jax.jit
    def step(cache, counts, x, **arguments):
        return layer(x, cache=cache.extend(counts), **arguments)

    return step


@EACH
def test_prompts_and_steps_from_pages(make, implementation, dtype):
    x, options = X.astype(dtype), {"local_window_size": (4, 0), "logits_soft_cap": 3.0}
    layer = make(True, x, **SETTINGS, **options, dtype=dtype, implementation=implementation)
    want = [exact(layer, row, **options) for row in x]
    step, cache = paged(layer), small(sequences=2, head_size=H, dtype=dtype, window=4)
    out, cache = step(cache, np.array([6, 3]), np.concatenate([x[0, :6], x[1]]))
    assert_close(out[:9], np.concatenate([want[0][:6], want[1][:3]]), dtype)
    for at in np.array([[6, 3], [7, 4]]):
        out, cache = step(cache, 1, x[range(2), at, None])
        assert_close(out[:, 0], np.stack([want[0][at[0]], want[1][at[1]]]), dtype)


@EACH
def test_rotary_embeddings_in_training_and_in_the_layers_own_cache(make):
    layer = make(True, X, **SETTINGS, is_causal=True)
    want = np.stack([exact(layer, row) for row in X])
    assert_close(layer(X), want, jnp.float32)
    assert_close(layer(X[:, 5:], X, query_offset=5), want[:, 5:], jnp.float32)

    layer = make(True, X, **SETTINGS, decode=True)
    assert_close(steps(layer, X, [6, 1, 1])[0], want, jnp.float32)
    _, cache = steps(layer, X[:, :6], [6], query_seq_lengths=np.array([6, 2]))
    x = X[range(2), [6, 2], None]
    out, _ = layer.apply(layer.parameters, cache, x, x)
    assert_close(out[:, 0], want[range(2), [6, 2]], jnp.float32)


@EACH
@pytest.mark.parametrize("is_paged", [False, True])
def test_rotary_embeddings_follow_input_positions(make, is_paged):
    positions = np.array([[0, 2, 3, 7, 8, 9, 20, 22], [5, 4, 3, 2, 1, 0, 0, 9]])
    layer = make(True, X, **SETTINGS, decode=True)
    own, cache, outputs = layer.cache, small(sequences=2, head_size=H), []
    for part in (slice(4), slice(4, 8)):
        x, given = X[:, part], {"input_positions": positions[:, part].tolist()}
        if is_paged:
            out, cache = layer(x, cache=cache.extend(4), **given)
        else:
            out, own = layer.apply(layer.parameters, own, x, x, **given)
        outputs.append(out)
    want = [exact(layer, *each) for each in zip(X, positions, strict=True)]
    assert_close(np.concatenate(outputs, 1), np.stack(want), jnp.float32)


@EACH
def test_drafts_stand_at_their_depths(make):
    """Tokens 3 to 6 are a tree. Token 7 then follows one of its paths."""
    layer, tree = make(True, X, **SETTINGS, decode=True), masks.Tree(PARENTS)
    want = np.stack([exact(layer, row[[0, 1, 2, 3, 5, 6, 7]]) for row in X])

    _, own = steps(layer, X[:, :3], [3])
    out, _ = jax.jit(layer.apply)(layer.parameters, own, X[:, 3:7], X[:, 3:7], mask=tree)
    assert_close(out[:, PATH], want[:, 3:6], jnp.float32)

    _, cache = paged(layer)(small(sequences=2, head_size=H), 3, X[:, :3])
    out, cache = paged(layer)(cache, 4, X[:, 3:7], mask=tree)
    assert_close(out[:, PATH], want[:, 3:6], jnp.float32)
    out, _ = paged(layer)(cache.accept(3, PATH), 1, X[:, 7:])
    assert_close(out, want[:, 6:], jnp.float32)


def test_a_tree_without_a_cache():
    layer = haiku(True, X, **SETTINGS)
    out = layer(X[:, :4], mask=masks.Tree([PARENTS, [-1, -1, 1, 0]]))
    assert_close(out[0, PATH], exact(layer, X[0, PATH]), jnp.float32)
    assert_close(out[1, [0, 3]], exact(layer, X[1, [0, 3]]), jnp.float32)


def test_layers_share_a_cache_under_nnx_scan():
    flax = pytest.importorskip("flax.nnx")

    def make(seed):
        return jflash.nn.nnx.MultiHeadAttention(
            HEADS, WIDTH, **SETTINGS, rngs=flax.Rngs(jax.random.key(seed))
        )

    @flax.scan(in_axes=(flax.Carry, 0, 0), out_axes=flax.Carry)
    def through(carry, layer, number):
        return layer(carry[0], cache=carry[1], layer=number)

    layers = flax.vmap(make)(jnp.arange(2))
    cache = small(sequences=2, head_size=H, layers=2, stacked=True)
    first, cache = through((X[:, :4], cache.extend(4)), layers, jnp.arange(2))
    second, _ = through((X[:, 4:], cache.extend(4)), layers, jnp.arange(2))
    want = functools.reduce(lambda x, i: make(i)(x, is_causal=True, decode=False), range(2), X)
    assert_close(np.concatenate([first, second], 1), want, jnp.float32)


@EACH
@pytest.mark.parametrize("is_paged", [False, True])
def test_batch_invariant_reaches_the_call(make, is_paged, monkeypatch):

    calls, as_problem = [], serve.as_problem
    monkeypatch.setattr(serve, "as_problem", lambda x, *a: calls.append(x) or as_problem(x, *a))
    layer = make(True, X, num_kv_heads=2, batch_invariant=True)
    jax.clear_caches()
    calls.clear()
    given = {"cache": small(sequences=2, head_size=H).extend(8)} if is_paged else {}
    jax.eval_shape(lambda: layer(X, **given))
    assert [call.batch_invariant for call in calls] == [True]


@pytest.mark.parametrize(
    ("make", "settings", "arguments", "error", "message"),
    [
        (nnx, {}, {"cache": {}}, TypeError, "cache must be a jflash.KVCache"),
        (nnx, {}, {"cache": None, "layer": 0}, TypeError, "so it needs a cache"),
        (nnx, {}, {"query_seq_lengths": 1}, TypeError, "query_seq_lengths cannot be given"),
        (nnx, {}, {"key_scale": 1.0}, TypeError, "unexpected argument key_scale"),
        (nnx, {}, {"sow_weights": True}, ValueError, "sow_weights=True cannot be served"),
        (nnx, {"dropout_rate": 0.1}, {}, ValueError, "dropout must be off"),
        (nnx, {"attention_fn": lambda *x, **_: x[0]}, {}, TypeError, "must be jflash's own"),
        (nnx, {"rotary": lambda x, _: x[0]}, {}, ValueError, "rotary must keep its input's shape"),
        (nnx, SETTINGS, {"input_positions": [0]}, ValueError, r"input_positions must be \[..., 8"),
        (linen, {"dropout_rate": 0.1}, {}, ValueError, "dropout must be off"),
        (haiku, {"dropout_rate": 0.1}, {}, ValueError, "dropout must be off"),
        (
            haiku,
            {"decode": True, "alibi_slopes": np.ones(HEADS)},
            {"cache": None, "mask": masks.Tree([-1] * 8)},
            ValueError,
            "cannot be verified with ALiBi",
        ),
    ],
)
def test_what_cannot_be_served(make, settings, arguments, error, message):
    layer = make(True, X, **{"num_kv_heads": 2} | settings)
    with pytest.raises(error, match=message):
        layer(X, **{"cache": small(sequences=2, head_size=H).extend(8)} | arguments)


def test_a_step_without_extend_is_never_silent():
    layer, cache = nnx(True, X, **SETTINGS), small(sequences=2, head_size=H)
    with pytest.raises(ValueError, match="call extend first"):
        layer(X, cache=cache)
    for x in (X, X[0]):
        out, _ = jax.jit(layer.__call__)(x, cache=cache)
        assert np.isnan(out).all()
