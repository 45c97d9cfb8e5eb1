"""The keys that a table of -inf by i - j leaves idle, against a search of all scores."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jflash._api.call import parse
from jflash._api.serve import as_problem
from jflash._schedule import idle_tokens
from jflash._selfcheck.reference import visible
from jflash._sizes import Side
from tests.support import sequences
from tests.support.cases import CAUSAL, ints, lengths
from tests.support.with_reference import chance, modifier, normal, runs

B, T, S, N = 2, 6, 90, 2
SHOWN = chance(0.1, N, 64)
TABLE = np.where(SHOWN, normal(N, 64), -np.inf)
MASKS = {
    "ranges": {"local_window_size": (50, 9), "query_offset": ints(40, 80)}
    | lengths((6, 3), (90, 80)),
    "padding": {"mask": chance(0.8, B, 1, 1, S)},
    "ids": CAUSAL
    | {"query_offset": 70, "segment_ids": (runs((0, 2, 1, 4)), runs((0, 40, 1, 45, 2, 5)))},
}


def idle_keys(table, **options):
    def score_mod(score, b, n, i, j):
        return score + table[n, (i - j) % 64]

    query, key = jnp.zeros((B, T, N, 8)), jnp.zeros((B, S, N, 8))
    problem = as_problem(parse(query, key, key, options | {"score_mod": score_mod}))
    return idle_tokens.find(problem.folded(), Side.KEY)


@pytest.mark.parametrize("name", MASKS)
def test_they_are_found_exactly(name):
    options = MASKS[name]
    seen = visible(B, T, S, N, **options | {"mask": None}) & options.get("mask", True)
    i = np.arange(T)[:, None] + np.reshape(options.get("query_offset", 0), (-1, 1, 1))
    search = jax.jit(lambda table: idle_keys(table, **options))
    for table in (TABLE, normal(N, 64)):
        is_shown = (table > -np.inf)[:, (i - np.arange(S)) % 64].swapaxes(0, 1)
        want = np.broadcast_to(~(seen & is_shown).any((1, 2)), (B, S))
        assert want.any()
        np.testing.assert_array_equal(np.broadcast_to(search(table), (B, S)), want)


def test_padding_needs_no_array_of_scores():
    program = jax.make_jaxpr(lambda table: idle_keys(table, **MASKS["padding"]))(TABLE)
    assert f"{T},{S}]" not in str(program)


@pytest.mark.parametrize("call", ["attention_varlen", "paged_attention"])
def test_in_sequences(call, implementation, dtype):
    """Each query sees only the last 21 keys, and the earlier ones hold NaN."""
    table = np.where(np.arange(32) <= 20, normal(32), -np.inf)
    mod = modifier(
        lambda xp, s, b, n, i, j, bias: s + bias,
        table=(table, lambda b, n, i, j: (i - j).clip(0, 31)),
    )
    shape = {"queries": (5, 0, 30), "keys": (90, 7, 60), "N": 2, "K": 1}
    with_nan = sequences.draw(dtype, {"score_mod": mod, "local_window_size": (20, 0)}, **shape)
    results = with_nan.run(with_nan.arguments(call), implementation, local_window_size=None)
    with_nan.assert_accurate(results)
