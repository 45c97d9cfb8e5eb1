"""Uses that look right to someone who knows the framework: each is right, or is refused."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from jflash import masks
from tests.support.frameworks import EACH_FLAX, HEADS, haiku, inputs, linen, nnx, steps
from tests.support.oracle import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:jflash runs its slow XLA back end")
nn, flax = pytest.importorskip("flax.linen"), pytest.importorskip("flax.nnx")
attention_fn = jflash.nn.linen.attention_fn

X = inputs(T=8)
CAUSAL = np.tri(8, dtype=bool)[None, None]
SLOPES = np.float32([0.5, 0.25, 0.1, 0.05])


def passing_on(query, key, value, mask=None, **options):
    return attention_fn(query, key, value, mask=mask, **options)


@pytest.mark.parametrize(
    ("make", "is_ours", "function"),
    [
        *((make, is_ours, attention_fn) for make in (linen, nnx) for is_ours in (True, False)),
        *((make, True, jflash.attention) for make in (linen, haiku)),
        (nnx, True, passing_on),
        (linen, False, passing_on),
    ],
)
def test_what_partial_binds_is_kept(make, is_ours, function):
    bound = functools.partial(function, mask=masks.Window(2, None), is_causal=True)
    given = np.arange(8)[None, None, None] != 3
    want = make(False, X)(X, mask=CAUSAL & ~np.tri(8, k=-3, dtype=bool) & given)
    assert_close(make(is_ours, X, attention_fn=bound)(X, mask=given), want, jnp.float32)


@EACH_FLAX
@pytest.mark.parametrize("is_ours", [True, False])
def test_dropout_that_the_layer_would_replace_is_refused(make, is_ours):
    with pytest.raises(TypeError, match="cannot bind dropout"):
        make(is_ours, X, attention_fn=functools.partial(attention_fn, dropout_rate=0.1))(X)


def test_a_partial_inside_a_function_keeps_its_mask():
    def function(*projections, **options):
        return functools.partial(attention_fn, mask=masks.Causal())(*projections, **options)

    want = linen(False, X)(X, mask=CAUSAL)
    assert_close(linen(True, X, attention_fn=function)(X), want, jnp.float32)


def test_a_partial_around_a_transformation_is_refused():
    def function(query, key, value, mask=None):
        return jax.checkpoint(attention_fn)(query, key, value, mask=mask)

    with pytest.raises(TypeError, match="replaces the mask"):
        linen(False, X, attention_fn=functools.partial(function, mask=masks.Causal()))


@EACH_FLAX
def test_a_step_stands_at_flaxs_index(make):
    """Its mask hides its own key, and the last step is past the cache."""
    x, shown, bound = (
        X[:, :4],
        np.arange(3)[None, None, None] != 2,
        attention_fn(alibi_slopes=SLOPES),
    )
    got, _ = steps(make(False, x[:, :3], attention_fn=bound, decode=True), x, [1] * 4, mask=shown)
    want = make(False, x, attention_fn=bound)(x[:, :3], mask=shown & CAUSAL[..., :3, :3])
    assert_close(got[:, :3], want, jnp.float32)
    assert np.isnan(got[:, 3]).all()


def test_a_step_whose_position_is_lost_is_refused():
    def function(query, key, value, mask):
        attend = attention_fn(alibi_slopes=SLOPES)
        return jax.checkpoint(attend)(query, key, value, None if mask is None else jnp.log(mask))

    with pytest.raises(ValueError, match="a decoding step needs a position"):
        linen(False, X, attention_fn=function, decode=True)(X[:, :1])


def test_a_step_takes_no_other_offset():
    layer = linen(False, X, attention_fn=attention_fn(query_offset=0), decode=True)
    out, cache = steps(layer, X[:, :2], [1, 1])
    assert np.isnan(out).any((0, 2)).tolist() == [False, True]
    with pytest.raises(ValueError, match="give it no other query_offset"):
        layer.apply(layer.parameters, cache, X[:, :1])


@pytest.mark.parametrize("inner", [attention_fn, jflash.attention], ids=["attention_fn", "plain"])
def test_a_step_does_not_stand_at_the_end_of_flaxs_cache(inner):
    def function(query, key, value, mask=None):
        offset, mask = key.shape[1] - query.shape[1], None if mask is None else mask > 0
        return inner(query, key, value, mask=mask, local_window_size=(2, 0), query_offset=offset)

    layer = linen(False, X, attention_fn=function, decode=True)
    with pytest.raises(ValueError, match="give it no other query_offset"):
        layer(X[:, :1])
    assert np.isnan(steps(layer, X, [1] * 8)[0]).any((0, 2)).tolist() == [True] * 7 + [False]


@pytest.mark.parametrize("inner", [attention_fn, jflash.attention], ids=["attention_fn", "plain"])
def test_a_causal_step_may_stand_at_the_end_of_flaxs_cache(inner):
    def function(query, key, value, mask=None):
        offset, mask = key.shape[1] - query.shape[1], None if mask is None else mask > 0
        return inner(query, key, value, mask=mask, is_causal=True, query_offset=offset)

    got, _ = steps(linen(False, X, attention_fn=function, decode=True), X, [1] * 8)
    assert_close(got, linen(False, X)(X, mask=CAUSAL), jnp.float32)


def test_a_prefix_that_the_decoding_layer_cannot_see():
    def function(*projections, **options):
        return attention_fn(mask=masks.Causal() | masks.Prefix(3))(*projections, **options)

    with pytest.raises(ValueError, match="would undo part of the bound mask"):
        nnx(True, X, attention_fn=function, decode=True)(X)
    got = nnx(True, X, attention_fn=function, decode=True, is_causal=False)(X)
    assert_close(got, nnx(False, X)(X, mask=CAUSAL | (np.arange(8) < 3)), jnp.float32)


def test_without_dropout_deterministic_may_be_traced():
    layer = linen(False, X, attention_fn=attention_fn)
    got = jax.jit(lambda flag: layer(X, deterministic=flag))(True)
    assert_close(got, linen(False, X)(X), jnp.float32)


def packed(*projections, **options):
    return jflash.attention_varlen(*(x[0] for x in projections), [0, 8], **options)[None]


def in_a_ring(*projections, **options):
    ring = functools.partial(jflash.ring_attention, axis_name="ring", **options)
    return jax.vmap(ring, axis_name="ring")(*(x[None] for x in projections))[0]


@pytest.mark.parametrize(
    "inner",
    [attention_fn, jflash.attention, packed, in_a_ring],
    ids=["attention_fn", "plain", "packed", "ring"],
)
def test_what_linen_would_leave_out_is_refused(inner):
    def function(*projections, **options):
        return inner(*projections, **options)

    with pytest.raises(TypeError, match="must name mask"):
        linen(False, X, attention_fn=function)(X, mask=CAUSAL)
    with pytest.raises(TypeError, match="must name dropout_rng, dropout_rate among"):
        linen(False, X, attention_fn=function, dropout_rate=0.1)


@pytest.mark.parametrize("is_ours", [True, False])
def test_linen_loses_no_dropout_and_adds_none(is_ours):
    def applied(function, deterministic):
        kind = jflash.nn.linen.MultiHeadAttention if is_ours else nn.MultiHeadAttention
        layer = kind(HEADS, dropout_rate=0.5, attention_fn=function)
        return layer.apply(variables, X, deterministic=deterministic, dropout_rng=key)

    def without(query, key, value):
        return attention_fn(query, key, value)

    def always(query, key, value, dropout_rate, dropout_rng):
        return attention_fn(query, key, value, dropout_rate=dropout_rate, dropout_rng=dropout_rng)

    key = jax.random.key(0)
    want, variables = nn.MultiHeadAttention(HEADS).init_with_output(key, X)
    with pytest.raises(TypeError, match="dropout_rng, dropout_rate"):
        applied(without, deterministic=False)
    assert_close(applied(without, deterministic=True), want, jnp.float32)
    assert_close(applied(always, False), applied(attention_fn, False), jnp.float32)
    if is_ours:
        assert_close(applied(always, deterministic=True), want, jnp.float32)
    else:
        with pytest.raises(TypeError, match="though the layer is deterministic"):
            applied(always, deterministic=True)


@pytest.mark.parametrize(
    ("make", "options"),
    [(linen, {"alibi_slopes": SLOPES}), (nnx, {"mask": masks.Window(2, 2)})],
    ids=["slopes", "a window"],
)
def test_a_lone_query_needs_its_position(make, options):
    shown = np.arange(8)[None, None, None] < 6

    def attend(**position):
        layer = make(False, X, attention_fn=attention_fn(**options, **position))
        return layer(X[:, 5:6], X, mask=shown)

    with pytest.raises(ValueError, match=r"Bind query_offset .* or decode=True"):
        attend()
    plain = make(False, X, attention_fn=attention_fn(**options))
    assert_close(attend(query_offset=0), plain(X[:, 5:6], X[:, :6]), jnp.float32)
    assert_close(attend(decode=True), plain(X[:, :6])[:, 5:], jnp.float32)


def test_a_lone_query_needs_no_position_that_nothing_reads():
    options = {"score_mod": lambda s, b, n, i, j: s + j % 2}
    options["mask"] = masks.FromFunction(lambda b, n, i, j: j != 1)
    layer = linen(False, X, attention_fn=attention_fn(**options))
    got = layer(X[:, :1], X, mask=np.arange(8)[None, None, None] < 6)
    assert_close(got, layer(X[:, :1], X[:, :6]), jnp.float32)


def plainly(query, key, value, mask=None, *, options, **_):
    """Ends in `jflash.attention`, and not in `attention_fn`."""
    mask = None if mask is None else mask > 0
    return jflash.attention(query, key, value, mask=mask, **options)


def test_the_plain_function_in_flaxs_layer_loses_nothing_bound():
    with pytest.raises(TypeError, match="replaces the mask"):
        linen(False, X, attention_fn=functools.partial(jflash.attention, mask=masks.Causal()))
    with pytest.raises(TypeError, match="replaces the is_causal"):
        nnx(False, X, attention_fn=functools.partial(plainly, options={}, is_causal=True))(X)
    alike = functools.partial(plainly, options={}, is_causal=False, dropout_rate=0.0)
    assert_close(nnx(False, X, attention_fn=alike)(X), nnx(False, X)(X), jnp.float32)
    causal = linen(False, X, attention_fn=functools.partial(jflash.attention, is_causal=True))
    assert_close(causal(X), linen(False, X)(X, mask=CAUSAL), jnp.float32)


@EACH_FLAX
def test_the_plain_function_decodes_only_without_positions(make):
    def decoded(**options):
        function = functools.partial(plainly, options=options)
        return steps(make(False, X, attention_fn=function, decode=True), X[:, :3], [1] * 3)[0]

    assert_close(decoded(), make(False, X)(X, mask=CAUSAL)[:, :3], jnp.float32)
    with pytest.raises(ValueError, match=r"with alibi_slopes, a decoding step .* needs a position"):
        decoded(alibi_slopes=SLOPES)


def test_a_linen_prompt_makes_its_cache():
    layer, parameters = (
        jflash.nn.linen.MultiHeadAttention(HEADS, decode=True),
        linen(True, X).parameters,
    )
    variables, want = (
        {"params": parameters["MultiHeadAttention_0"]},
        linen(False, X)(X, mask=CAUSAL),
    )
    out, state = layer.apply(variables, X, mutable="cache")
    assert_close(out, want, jnp.float32)
    _, stored = steps(linen(False, X, decode=True), X, [1] * 8)
    assert_close(state, stored, jnp.float32)
    with pytest.raises(ValueError, match=r"cannot hold 9: first make one .* by init"):
        layer.apply(variables | state, X[:, :1], mutable="cache")
    out, fresh = layer.init_with_output(jax.random.key(0), X)
    assert_close(out, layer.apply({"params": fresh["params"]}, X, mutable="cache")[0], jnp.float32)


ADDITIVE = np.where(CAUSAL, 0, -1e9).astype(np.float32)
WAYS = [(linen, True), (nnx, True), (haiku, True), (linen, False), (nnx, False)]


@pytest.mark.parametrize(("make", "is_ours"), WAYS)
def test_an_additive_mask(make, is_ours):
    layer = make(is_ours, X, **{} if is_ours else {"attention_fn": attention_fn})
    for mask in (ADDITIVE, jnp.asarray(ADDITIVE), np.where(CAUSAL, 0, -np.inf)):
        with pytest.raises(ValueError, match="additive mask as bias"):
            jax.eval_shape(lambda mask=mask: layer(X, mask=mask))
    out = jax.jit(lambda mask: layer(X, mask=mask))(np.concatenate([ADDITIVE, CAUSAL]))
    assert np.isnan(out[0]).all()
    assert_close(out[1], make(False, X)(X, mask=CAUSAL)[1], jnp.float32)
