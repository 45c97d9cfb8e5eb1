"""Keys that no query of a batch row sees, and queries that see no key, may hold anything."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from jflash import masks
from jflash._api.call import parse
from jflash._api.serve import as_problem
from jflash._dispatch.evaluation import with_tables
from jflash._schedule import idle_tokens
from jflash._selfcheck.reference import visible
from jflash._sizes import Side
from tests.support import ring, with_reference
from tests.support.cases import CAUSAL, ints, lengths
from tests.support.oracle import (
    assert_accurate,
    assert_close,
    check,
    check_inference,
    draw,
    with_gradients,
    with_padding,
)
from tests.support.with_reference import (
    bare,
    blocks,
    causal,
    chance,
    function,
    normal,
    prefix,
    runs,
    window,
)

SLOTS = np.arange(700)
CACHE = dict(B=2, T=3, S=700, N=4, K=2, H=64)
CALLS = {
    "unwritten_slots": (CACHE, CAUSAL | {"query_offset": ints(40, 600)}),
    "behind_a_window": (CACHE, {"local_window_size": (70, 0), "query_offset": ints(40, 600)}),
    "first_keys_and_a_window": (
        dict(B=2, T=3, S=397, H=128),
        {"mask": window(70, 0) | prefix(4), "query_offset": ints(200, 390)},
    ),
    "a_static_chunk": (
        dict(T=150, S=700, H=256),
        {"local_window_size": (30, 0), "query_offset": 300},
    ),
    "no_queries": (dict(B=2, T=100, S=200), lengths(queries=(0, 100))),
    "key_mask": (CACHE, {"mask": bare(chance(0.7, 2, 1, 1, 700))}),
    "flax_padding_mask": (
        dict(T=200, H=128),
        {"mask": bare((SLOTS[:200, None] < 150) & (SLOTS[:200] < 150))},
    ),
    "ids_that_no_query_has": (
        dict(T=200, S=300),
        {"segment_ids": (runs((1, 90, 3, 110)), runs((0, 50, 1, 100, 2, 70, 3, 80)))},
    ),
    "blocks": (dict(T=200, S=300), CAUSAL | {"mask": blocks(chance(0.4, 2, 5, 10), (40, 30))}),
    "function": (dict(T=200), {"mask": function(lambda b, n, i, j: (j % 5 > n) & (i % 7 > 0))}),
    "additive_cache_mask": (CACHE, {"bias": np.where(SLOTS < 333, normal(700), -np.inf)}),
    "additive_matrix": (
        dict(T=200, S=300, H=128),
        {"bias": np.where(np.tri(200, 300, dtype=bool), normal(200, 300), -np.inf)},
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_they_may_hold_nan(name, implementation, dtype):
    shape, options = CALLS[name]
    inputs = draw(dtype, **shape)
    assert np.isnan(with_padding(inputs, np.nan, **options).key).any()
    check(inputs, implementation, **options)


@pytest.mark.parametrize("name", ["behind_a_window", "additive_cache_mask"])
def test_in_inference(name, implementation, dtype):
    shape, options = CALLS[name]
    check_inference(draw(dtype, **shape), implementation, **options)


HIDING = {
    "where": lambda s, b, n, i, j: jnp.where(j <= i + 30, s, -jnp.inf),
    "where, then more": lambda s, b, n, i, j: jnp.where(j > i + 30, -jnp.inf, s / 2) - abs(i - j),
    "a sum": lambda s, b, n, i, j: s + jnp.where(j < 50 + b, n, -jnp.inf),
    "a table": lambda s, b, n, i, j: s + jnp.asarray(np.where(SLOTS < 50, 1.0, -np.inf))[j],
    "a logarithm": lambda s, b, n, i, j: s + jnp.log(jnp.maximum(50 - j, 0)),
}


@pytest.mark.parametrize("name", HIDING)
def test_a_score_mod_that_hides(name, implementation, dtype):
    inputs = draw(dtype, B=2, T=20, S=200)
    options = {"score_mod": HIDING[name], "implementation": implementation}
    attend = functools.partial(jflash.attention, return_residual=True, **options)
    results = jax.jit(lambda x: (attend(*x[:3]), with_gradients(attend, x)))
    want = jax.device_get(results(inputs))
    inputs.key[:, 51:] = inputs.value[:, 51:] = np.nan
    assert_close(results(inputs), want, dtype)


@pytest.mark.parametrize(
    "score_mod",
    [
        lambda s, b, n, i, j: jnp.where(s > 1, s, -jnp.inf),
        lambda s, b, n, i, j: jnp.maximum(jnp.where(j < 9, s, -jnp.inf), -3),
        lambda s, b, n, i, j: jnp.exp(s + jnp.where(j < 9, 0, -jnp.inf)),
        lambda s, b, n, i, j: s - jnp.arange(2.0)[n] * abs(i - j),
    ],
)
def test_a_score_mod_that_only_seems_to(score_mod):
    assert found(2, 40, 40, 2, score_mod=score_mod) == [None, None]


def test_a_bias_that_some_batch_axes_share(implementation, dtype):
    query, key, value = (x.reshape(2, 3, *x.shape[1:]) for x in draw(dtype, B=6, T=40)[:3])
    bias = np.where(np.arange(40) < ints(9, 20, 33)[:, None, None, None], normal(40, 40), -np.inf)
    attend = functools.partial(jflash.attention, bias=bias, implementation=implementation)
    want = attend(query, key, value)
    for row, length in enumerate((9, 20, 33)):
        key[:, row, length:] = value[:, row, length:] = np.nan
    assert_close(attend(query, key, value), want, dtype)


def test_a_nan_that_is_seen_shows(implementation, dtype):
    query, key, value, *_ = draw(dtype, B=2, T=1, S=300)
    value[:, 41] = np.nan
    options = CAUSAL | {"query_offset": ints(40, 41), "implementation": implementation}
    out = np.asarray(jflash.attention(query, key, value, **options), np.float32)
    assert np.isfinite(out[0]).all()
    assert np.isnan(out[1]).all()


def test_around_a_ring(implementation, dtype):
    options = {"local_window_size": (50, 0), "query_offset": 120}
    inputs = with_padding(draw(dtype, T=96, S=384), np.nan, **options)
    assert_accurate(ring.run(inputs, implementation=implementation, **options), inputs, **options)


@pytest.mark.parametrize(
    "mask", [masks.Window(9, 0), masks.Blocks(np.eye(5, dtype=bool), 16) & masks.Window(20, 20)]
)
def test_in_packed_sequences(mask, implementation, dtype):
    """The second sequence has no queries, and the others have keys that the mask hides."""
    ends = ints(0, 30, 30, 50), ints(0, 50, 120, 200)
    query, key, value = (x[0] for x in draw(dtype, T=50, S=200)[:3])

    @jax.jit
    def results(key, value):
        attend = functools.partial(jflash.attention_varlen, implementation=implementation)
        out, pull_back = jax.vjp(lambda *x: attend(*x, *ends, mask=mask), query, key, value)
        return out, *pull_back(out)

    want = results(key, value)
    is_idle = ~np.asarray(want[3]).any((1, 2))
    assert 70 < is_idle.sum() < 200
    key[is_idle] = value[is_idle] = np.nan
    assert_close(results(key, value), want, dtype)


def test_second_derivatives_and_that_of_the_scale():
    options = {"local_window_size": (5, 0), "query_offset": -3}
    inputs = draw(jnp.float32, T=20, S=40)

    @jax.jit
    def derivatives(*arrays):
        def loss(query, key, value, scale):
            return (jflash.attention(query, key, value, scale=scale, **options) ** 2).sum()

        def penalty(*arrays):
            return sum((x**2).sum() for x in jax.grad(loss, range(3))(*arrays))

        return jax.grad(loss, 3)(*arrays), jax.grad(penalty, range(3))(*arrays)

    zeros, nans = (with_padding(inputs, x, **options)[:3] for x in (0, np.nan))
    assert_close(derivatives(*nans, 0.2), derivatives(*zeros, 0.2), jnp.float32)


def found(B, T, S, N, in_tables=False, **options):
    """Which queries and keys are idle, or None where the back ends need not look."""
    options |= {"mask": options["mask"].mask} if "mask" in options else {}
    query, key = jnp.zeros((B, T, N, 1)), jnp.zeros((B, S, N, 1))

    @jax.jit
    def both(call):
        problem = as_problem(call)
        problem = (with_tables(problem) if in_tables else problem).folded()
        return [idle_tokens.flags(idle_tokens.find(problem, side), (T, S)[side]) for side in Side]

    return both(parse(query, key, key, options))


def assert_exact(B, T, S, N, in_tables=False, **options):
    seen = np.broadcast_to(visible(B, T, S, N, **options), (B, N, T, S))
    for got, axis in zip(found(B, T, S, N, in_tables, **options), (3, 2), strict=True):
        want = ~seen.any((1, axis))
        np.testing.assert_array_equal(
            np.broadcast_to(False if got is None else got, want.shape), want
        )


@pytest.mark.parametrize("seed", range(30))
def test_exactly_they_are_found(seed, monkeypatch):
    random = np.random.default_rng(seed)
    B, N, T, S = 2, 2, *map(int, random.integers(1, [(4, 60)[seed % 2], 200]))
    if seed % 3:
        monkeypatch.setattr(idle_tokens, "MOST_COMPARED", 0)
        monkeypatch.setattr(idle_tokens, "SCORES_AT_ONCE", 1000)
    mask = with_reference.random_mask(random, B, N, T, S, linear=seed % 3 == 1, depth=3)
    options = {"query_offset": random.integers(-9, S, B, np.int32), "mask": mask}
    assert_exact(B, T, S, N, local_window_size=(int(random.integers(S)), 9), **options)


@pytest.mark.parametrize("queries_at_once", [2, 50])
def test_a_matrix_is_searched_in_strips(queries_at_once, monkeypatch):
    monkeypatch.setattr(idle_tokens, "SCORES_AT_ONCE", 2 * 90 * queries_at_once)
    assert_exact(2, 131, 90, 1, mask=with_reference.array(chance(0.01, 2, 1, 131, 90)))


RARE = with_reference.array(chance(0.01, 2, 1, 131, 300))
BESIDE_A_TABLE = {
    "nothing": lambda table: table,
    "ranges": lambda table: table & window(100, 30) | prefix(1),
    "arrays of one side": lambda table: (
        table
        & with_reference.array(chance(0.5, 2, 1, 1, 300))
        & with_reference.array(chance(0.5, 2, 131, 1))
    ),
    "another": lambda table: table & function(lambda b, n, i, j: (i + j) % 3 == n),
    "blocks": lambda table: table & blocks(chance(0.5, 14, 30), 10),
}


@pytest.mark.parametrize("name", BESIDE_A_TABLE)
def test_they_are_found_in_a_table_of_bits(name):
    options = {} if name == "nothing" else lengths(queries=(131, 100), keys=(290, 70))
    assert_exact(2, 131, 300, 2, in_tables=True, mask=BESIDE_A_TABLE[name](RARE), **options)


def test_under_several_ids_and_a_key_mask(monkeypatch):
    monkeypatch.setattr(idle_tokens, "MOST_COMPARED", 0)
    ids = np.random.default_rng(0).integers(-1, 3, (4, 2, 64), np.int32)
    mask = with_reference.segments(*ids[:2]) & with_reference.segments(*ids[2:]) & window(5, 2)
    assert_exact(2, 64, 64, 2, mask=mask & with_reference.array(chance(0.6, 2, 1, 64)))


def test_under_many_unions():
    unions = (window(i, 9 - i) | blocks(chance(0.5, 5, 9, seed=i), 8) for i in range(5))
    assert_exact(1, 40, 70, 1, mask=functools.reduce(lambda a, b: a & b, unions))


@pytest.mark.parametrize(
    "options",
    [{}, CAUSAL, {"local_window_size": 3}, {"mask": causal() | blocks(chance(0.5, 5, 5), 8)}],
    ids=str,
)
def test_masks_that_plainly_leave_none_cost_nothing(options):
    assert found(2, 40, 40, 2, **options) == [None, None]
