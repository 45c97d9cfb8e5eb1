"""Tiles that a bias leaves no weight are skipped, and no others."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from jflash._api.call import parse
from jflash._api.serve import as_problem
from jflash._backends.base import Device
from jflash._dispatch import devices
from jflash._schedule import idle_tokens, negligible
from jflash._schedule.walks import TileShape, by_key, by_query
from jflash._selfcheck.reference import visible
from jflash._sizes import Side
from tests.support.cases import CAUSAL, ints, lengths
from tests.support.oracle import assert_close, check, draw, run
from tests.support.with_reference import normal

LEAST = float(np.finfo(np.float32).min)
TILE = TileShape(128, 128)
SLOTS = np.arange(512)
#: Four documents, each of one tile.
APART = SLOTS[:, None] // 128 == SLOTS // 128
DIAGONAL = np.eye(4, dtype=bool)
ALL = np.ones((4, 4), bool)


def additive(seen, hidden=LEAST, dtype=np.float32):
    return np.where(seen, 0, hidden).astype(dtype)


def with_skipping(query, key, options):
    return negligible.skipping(as_problem(parse(query, key, key, options)).folded(), is_cpu=True)


@functools.partial(jax.jit, static_argnames=("is_causal", "logits_soft_cap", "score_mod"))
def _walks(query, key, **options):
    problem = with_skipping(query, key, options)
    found = []
    for by in (by_query, by_key):
        schedule = by(problem, TILE)
        steps = jnp.arange(4)
        words = jnp.asarray(schedule.words)[0, 0]
        tiles = jax.vmap(lambda x, s=schedule: s.encoding.tile(lambda i: x[i], jnp.arange(4)))(
            words
        )
        is_taken = steps < schedule.walks.count[0, 0, :, None]
        found.append(((tiles[..., None] == steps) & is_taken[..., None]).any(1))
    return found, schedule.walks.irregular


def visited(bias, inputs=None, **options):
    """The tiles of both passes, which must be the same."""
    inputs = inputs or draw(jnp.float32, T=512, H=8)
    (forward, backward), irregular = _walks(*inputs[:2], bias=bias, **options)
    np.testing.assert_array_equal(forward, backward.T)
    assert not irregular.any()
    return np.asarray(forward)


def changed(x, index, value):
    x = x.copy()
    x[index] = value
    return x


@pytest.mark.parametrize(
    ("hidden", "dtype"),
    [
        *((x, np.float32) for x in (-np.inf, LEAST, -1e9, -1e4)),
        (float(jnp.finfo(jnp.bfloat16).min), jnp.bfloat16),
        (-65504, np.float16),
    ],
)
def test_the_usual_additive_masks_skip_their_tiles(hidden, dtype):
    np.testing.assert_array_equal(visited(additive(APART, hidden, dtype)), DIAGONAL)


@pytest.mark.parametrize(
    ("index", "value", "kept"),
    [
        ((5, 300), 0, (0, 2)),
        ((5, 300), np.nan, (0, 2)),
        ((5, 300), -2500, (0, 2)),
        (130, LEAST, 1),
        (np.s_[130, 128:256], -9999, 1),
    ],
    ids=["one score", "NaN", "nearly an anchor", "a row of the minimum", "a row with no anchor"],
)
def test_one_row_keeps_the_tiles_that_it_needs(index, value, kept):
    bias = changed(additive(APART, -1e4), index, value)
    np.testing.assert_array_equal(visited(bias), changed(DIAGONAL, kept, True))


@pytest.mark.parametrize("value", [1e4, np.inf, np.nan])
@pytest.mark.parametrize("side", ["query", "key"])
def test_scores_that_could_outweigh_the_bias_keep_it(side, value):
    inputs = draw(jnp.float32, T=512, H=8)
    getattr(inputs, side)[0, 7, 1, 3] = value
    assert visited(additive(APART, -1e4), inputs).all()
    np.testing.assert_array_equal(visited(additive(APART, -np.inf), inputs), DIAGONAL)


def test_tiny_queries_count_beside_a_large_scale():
    inputs = draw(jnp.float32, T=512, H=8)
    inputs = inputs._replace(query=inputs.query * 1e-24, key=inputs.key * 1e17)
    assert visited(additive(APART, -1e4), inputs, scale=1e12).all()


def test_a_soft_cap_bounds_any_scores():
    inputs = draw(jnp.float32, T=512, H=8, spread=1e4)
    found = visited(additive(APART, -1e4), inputs, logits_soft_cap=50.0)
    np.testing.assert_array_equal(found, DIAGONAL)


def test_alibi_may_outweigh_the_bias():
    bias = additive(APART, -1e4)
    np.testing.assert_array_equal(visited(bias, alibi_slopes=np.float32([1, 0.5])), DIAGONAL)
    assert visited(bias, alibi_slopes=np.float32([1, -30])).all()


def test_a_score_mod_may_bring_back_anything():
    assert visited(additive(APART, -np.inf), score_mod=lambda s, *_: jnp.maximum(s, -3)).all()


def test_every_head_needs_an_anchor(always):
    bias = changed(additive(np.stack([APART] * 2)), (1, 130), LEAST)
    np.testing.assert_array_equal(visited(bias), changed(DIAGONAL, 1, True))


@pytest.mark.parametrize("rows", [1, 512], ids=["for keys", "a matrix"])
def test_causal_rows_in_left_padding_have_no_anchor(rows):
    seen = np.broadcast_to(SLOTS >= 200, (rows, 512))
    causal = np.tri(4, dtype=bool)
    found = visited(additive(seen), is_causal=True)
    np.testing.assert_array_equal(found, changed(causal, np.s_[2:, 0], False))
    found = visited(additive(seen, -np.inf), is_causal=True)
    np.testing.assert_array_equal(found, changed(causal, np.s_[:, 0], False))


@pytest.mark.parametrize("rows", [1, 512], ids=["for keys", "a matrix"])
def test_padding_neither_needs_an_anchor_nor_bounds_the_scores(rows):
    inputs = draw(jnp.float32, T=512, H=8)
    inputs.query[:, 500:] = inputs.key[:, 500:] = np.nan
    bias = additive(np.broadcast_to(SLOTS < 200, (rows, 512)))
    found = visited(bias, inputs, **lengths(queries=(500,), keys=(500,)))
    np.testing.assert_array_equal(found, changed(ALL, np.s_[:, 2:], False))


@pytest.mark.parametrize("at_once", [2**25, 2 * 600 * 128])
def test_only_keys_under_minus_infinity_are_idle(at_once, monkeypatch, always):
    monkeypatch.setattr(negligible, "SCORES_AT_ONCE", at_once)
    random = np.random.default_rng(0)
    bias = random.choice(np.float32([-np.inf, LEAST, 0]), (2, 2, 530, 600), p=[0.996, 0.002, 0.002])
    options = CAUSAL | lengths(queries=(530, 400))
    query, key, *_ = draw(jnp.float32, B=2, T=530, S=600, H=8)

    @jax.jit
    def found(bias):
        problem = with_skipping(query, key, options | {"bias": bias})
        return idle_tokens.find(problem, Side.KEY), problem.visibility.mask.parts[-1].cells

    idle, cells = found(bias)
    seen = visible(2, 530, 600, 2, **options) & (bias > -np.inf)
    np.testing.assert_array_equal(idle, ~seen.any((1, 2)))
    filled = np.pad(seen, ((0, 0), (0, 0), (0, 46), (0, 40)))
    np.testing.assert_array_equal(cells[:, 0], filled.reshape(2, 2, 9, 64, 10, 64).any((1, 3, 5)))


def planted(kind, dtype):
    """Inputs and options with tiles to skip, and others that only seem so."""
    inputs = draw(dtype, B=3, T=520, N=2, K=1, H=16)
    slots = np.arange(520)
    if kind == "a matrix":
        seen = slots[:, None] // 270 == slots // 270
        bias = np.where(seen, normal(3, 1, 520, 520), -3e4).astype(np.float32)
        bias[0, :, 519] = LEAST
        bias[2, :, :, :270] = -np.inf
    else:
        bias = np.where(slots >= ints(300, 270, 400)[:, None], normal(3, 520), -3e4)
        bias = bias.astype(np.float32)[:, None, None]
        bias[0, ..., :300] = LEAST
        bias[2, ..., :400] = -np.inf
    # This score is larger than the bias that seems to hide it.
    inputs.query[1, ..., 0] = inputs.key[1, ..., 0] = 0
    inputs.query[1, 400, 0, 0] = inputs.key[1, 9, 0, 0] = 400
    return inputs, CAUSAL | {"bias": bias}


@pytest.fixture
def always(monkeypatch):
    """Skips in calls of any size."""
    monkeypatch.setattr(negligible, "_pays", lambda *_: True)


@pytest.mark.parametrize("kind", ["a matrix", "for keys"])
def test_results_and_gradients(kind, implementation, dtype, always):
    inputs, options = planted(kind, dtype)
    check(inputs, implementation, **options)


def test_both_passes_leave_the_tiles_out(implementation, dtype, always):
    """A tile that a pass computed would spread the NaN, as zero times NaN is NaN."""
    inputs = draw(dtype, T=1024, N=1, H=8)
    inputs.value[:, 1000] = np.nan
    first = np.arange(1024) < 512
    bias = additive(first[:, None] == first)
    out, _, *gradients, of_terms = run(inputs, implementation=implementation, bias=bias)
    if implementation != "hopper":  # There, even an empty walk of dBias takes a step.
        gradients.append(of_terms["bias"][None])
    for x in (out, *gradients):
        assert np.isfinite(np.asarray(x[:, :512], np.float32)).all()
    assert np.isnan(np.asarray(out[:, 512:], np.float32)).all()


def check_small(kind, implementation):
    """The last query sees only the minimum, or with a bias for keys the first 140 do."""
    slots = np.arange(260)
    seen = slots >= 140
    if kind == "a matrix":
        seen = changed(slots[:, None] // 128 == slots // 128, -1, False)
    inputs = draw(jnp.bfloat16, T=260, N=1, H=16)
    check(inputs, implementation, bias=additive(seen), is_causal=kind == "for keys")


@pytest.mark.needs("triton package")
@pytest.mark.parametrize("kind", ["a matrix", "for keys"])
def test_in_tritons_interpreter(kind, interpreted_triton, always):
    check_small(kind, "triton")


@pytest.mark.needs("mosaic interpreter")
@pytest.mark.parametrize("kind", ["a matrix", "for keys"])
def test_in_hoppers_interpreter(kind, monkeypatch, always):
    from tests.support.hopper.interpreter import interpreted

    monkeypatch.setattr(devices, "device_of", lambda _: Device("gpu", "interpreter", 90, 1))
    with jax.default_device(jax.devices("cpu")[0]), interpreted():
        check_small(kind, "hopper")


def test_under_vmap_with_a_bias_that_some_batch_axes_share():
    x = draw(jnp.float32, B=4, T=512, N=1, H=8).query.reshape(2, 2, 512, 1, 8)
    seen = np.stack([APART, APART[::-1]])[:, None]
    attend = functools.partial(jflash.attention, implementation="xla")
    got = jax.vmap(lambda x: attend(x, x, x, additive(seen)))(x)
    assert_close(got, attend(x, x, x, mask=seen), jnp.float32)


@pytest.mark.parametrize(
    ("shape", "bias", "options", "is_searched"),
    [
        ((4, 4096, 4096, 16), (4, 1, 4096, 4096), {}, True),
        ((4, 4096, 4096, 16), (4, 1, 1, 4096), {}, True),
        ((4, 8192, 8192, 4), (4, 1, 8192, 8192), CAUSAL, True),
        ((4, 8192, 8192, 4), (4, 1, 1, 8192), CAUSAL, False),
        ((4, 4096, 4096, 16), (1, 16, 4096, 4096), {}, False),
        ((1, 32768, 32768, 16), (1, 16, 32768, 32768), {}, False),
        ((16, 8192, 8192, 4), (1, 16, 8192, 8192), {}, True),
        ((64, 512, 512, 16), (64, 1, 512, 512), {}, False),
        ((64, 1, 32768, 4), (64, 1, 1, 32768), {}, False),
        ((4, 4096, 4096, 16), (4, 1, 4096, 4096), {"batch_invariant": True}, False),
    ],
    ids=str,
)
def test_a_gpu_searches_only_where_that_costs_little(shape, bias, options, is_searched):
    B, T, S, K = shape

    def mask(query, key, bias):
        problem = as_problem(parse(query, key, key, options | {"bias": bias})).folded()
        return negligible.skipping(problem, is_cpu=False).visibility.mask

    shapes = (B, T, 16, 128), (B, S, K, 128), bias
    found = jax.eval_shape(mask, *(jax.ShapeDtypeStruct(x, jnp.bfloat16) for x in shapes))
    assert len(found.parts) == ("is_causal" in options) + is_searched


def test_a_bias_for_keys_takes_linear_memory():
    def temporary_bytes(T):
        x = jax.ShapeDtypeStruct((1, T, 1, 8), jnp.float32)
        bias = jax.ShapeDtypeStruct((T,), jnp.float32)
        attend = functools.partial(jflash.attention, implementation="xla")
        gradient = jax.grad(lambda x, bias: attend(x, x, x, bias).sum())
        return jax.jit(gradient).lower(x, bias).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(2**20) <= 1.06 * 16 * temporary_bytes(2**16)
