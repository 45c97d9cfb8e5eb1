"""`masks.Tree` in all three calls."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from jflash import masks
from tests.support import oracle, sequences
from tests.support.cases import ints, lengths
from tests.support.paged_cases import DRAFTS
from tests.support.with_reference import prefix, random_parents, tree, window

#: Shapes, with options that do not place the queries: a tree does that by the lengths.
CASES = {
    "ragged_lengths": (
        dict(B=3, T=13, S=300, N=4, K=2, H=64),
        {"mask": tree(random_parents(3, 13), ints(287, 0, 124))}
        | lengths(queries=(13, 13, 6), keys=(300, 13, 130)),
    ),
    "one_tree_over_several_tiles": (
        dict(B=2, T=270, S=400, N=2, H=128),
        {"mask": tree(random_parents(270), 130)},
    ),
    "fewer_keys_than_drafts": (
        dict(B=2, T=9, S=20, N=2, H=64),
        {"mask": tree(random_parents(2, 9), ints(-4, -9))} | lengths(keys=(5, 0)),
    ),
    "joined": (
        dict(B=2, T=9, S=200, N=2, H=64),
        {"mask": tree(random_parents(2, 9), 191) & window(30, 0) | prefix(3), "query_offset": 191},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_case(name, implementation, dtype):
    shape, options = CASES[name]
    oracle.check(oracle.draw(dtype, **shape), implementation, **options)


@pytest.mark.parametrize("shape", [(5, 7), (7,), (1, 7), (0,)], ids=str)
@pytest.mark.parametrize("call", ["attention_varlen", "paged_attention"])
def test_in_sequences(call, shape, implementation, dtype):
    """Some have fewer queries than the tree has drafts, and one has more."""
    options = {"mask": tree(random_parents(*shape)), "is_causal": False}
    sequences.draw(dtype, options, **DRAFTS, N=4, K=2, H=64).check(implementation, call)


def test_a_worked_example():
    """Two keys, and then the drafts 0 -> 1 -> 3, 0 -> 2 and 4."""
    zeros, value = np.zeros((7, 1, 7), np.float32), np.eye(7, dtype=np.float32)[:, None]
    weights = jflash.attention(zeros[:5], zeros, value, mask=masks.Tree([-1, 0, 0, 1, -1]))
    seen = ["".join(str(int(x > 0)) for x in row) for row in np.asarray(weights)[:, 0]]
    assert seen == ["1110000", "1111000", "1110100", "1111010", "1100001"]


@pytest.mark.parametrize("call", sequences.CALLS)
@jax.disable_jit(False)  # memcheck turns jit off, and known values would be refused.
def test_wrong_parents_stay_in_bounds(call, implementation, dtype):
    """They give NaN in their own sequence alone."""
    parents = random_parents(3, 6)
    shape = dict(queries=(6, 6, 4), keys=(40, 6, 130), N=2, H=64)
    drawn = sequences.draw(dtype, {"mask": tree(parents)}, **shape)
    arguments, attend = drawn.arguments(call), drawn.function(call, implementation)
    function = jax.jit(lambda arrays, parents: attend(arrays | {"mask": masks.Tree(parents)}))
    drawn.assert_accurate(map(arguments.rows, function(arguments.arrays, parents)))
    for b, draft, parent in [(0, 3, 3), (1, 0, 5), (0, 5, -2), (1, 2, 2**31 - 1), (0, 1, -(2**31))]:
        wrong = parents.copy()
        wrong[b, draft] = parent
        results = function(arguments.arrays, wrong)
        drawn.assert_accurate(map(arguments.rows, results), spoiled=[b])


def test_new_parents_do_not_recompile(compiles):
    query, key = jnp.ones((2, 4, 1, 8)), jnp.ones((2, 9, 1, 8))
    jflash.attention(query, key, key, mask=masks.Tree([-1, 0, 1, 2]))
    assert not compiles(lambda: jflash.attention(query, key, key, mask=masks.Tree([-1, 0, 0, -1])))


@pytest.mark.parametrize(
    ("parents", "error"),
    [
        (-1, ValueError),
        (None, TypeError),
        ([-1.0, 0.0, 1.0], TypeError),
        ([0, 0, 1], ValueError),
        ([-1, 2, 0], ValueError),
        ([-1, -2, 0], ValueError),
        (np.int64([-1, 2**32, 0]), ValueError),
        (np.full((3, 3), -1), ValueError),
        (np.full((2, 2, 3), -1), ValueError),
    ],
)
def test_bad_parents(parents, error):
    x = np.ones((2, 3, 1, 8), np.float32)
    with pytest.raises(error, match="parents"):
        jflash.attention(x, x, x, mask=masks.Tree(parents))


def test_a_batch_row_has_a_query_for_each_draft():
    x = np.ones((2, 3, 1, 8), np.float32)
    with pytest.raises(ValueError, match="2 drafts, but there are 3 queries"):
        jflash.attention(x, x, x, mask=masks.Tree([-1, 0]))


def test_a_causal_mask_must_place_the_drafts_where_the_tree_does():
    x = np.random.default_rng(0).normal(size=(1, 12, 1, 8)).astype(np.float32)
    attend = functools.partial(jflash.attention, x[:, 9:], x, x, mask=masks.Tree([-1, 0, 0]))
    with pytest.raises(ValueError, match="is_causal or a window counts them from the first"):
        attend(is_causal=True)
    np.testing.assert_allclose(attend(is_causal=True, query_offset=9), attend(), rtol=1e-6)
