"""Neighbourhoods, in row-major order and in boxes."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jflash
from jflash import masks
from jflash._api.explain import stand_in
from jflash._problem.visibility import Visibility
from jflash._schedule import box_patterns, boxes, idle_tokens
from jflash._schedule.boxes import Boxes
from jflash._schedule.conditions import Grid
from jflash._schedule.in_boxes import for_idle_search
from jflash._selfcheck.reference import visible
from jflash._sizes import Side, Sizes
from jflash._static import StaticInt
from tests.support import varlen
from tests.support.cases import Case, ints, lengths
from tests.support.hopper.one_block import on_one_interpreted_block
from tests.support.oracle import assert_accurate, check, draw, with_padding
from tests.support.term_cases import dropout, slopes
from tests.support.with_reference import (
    bare,
    chance,
    neighborhood,
    normal,
    random_neighborhood,
    runs,
    segments,
)


def test_windows_shift_at_the_edges_and_even_ones_lean_back():
    def keys(*arguments):
        seen = masks.Neighborhood(7, *arguments).to_dense(7, 7)[0, 0]
        return ["".join(map(str, np.flatnonzero(row))) for row in seen]

    assert keys(3) == ["012", "012", "123", "234", "345", "456", "456"]
    assert keys(4) == ["0123", "0123", "0123", "1234", "2345", "3456", "3456"]
    assert keys(3, 2) == ["024", "135", "024", "135", "246", "135", "246"]


@pytest.mark.parametrize(
    ("arguments", "error", "name"),
    [
        (((), 1), ValueError, "shape"),
        (((2, 2, 2, 2), 1), ValueError, "shape"),
        (((2**16, 2**16), 1), ValueError, "shape"),
        (((8, 8.0), 3), TypeError, "shape"),
        (((8, 8), (3, 3, 3)), ValueError, "size"),
        (((8, 8), 0), ValueError, "size"),
        (((8, 8), (3, 9)), ValueError, "size"),
        (((8, 8), 3, 3), ValueError, "dilation"),
    ],
)
def test_bad_argument(arguments, error, name):
    with pytest.raises(error, match=name):
        masks.Neighborhood(*arguments)


def test_arguments_are_static_and_must_fit_the_call():
    mask = masks.Neighborhood(np.array([4, 6]), [3, np.uint8(5)])
    assert repr(mask) == "Neighborhood(shape=(4, 6), size=(3, 5), dilation=(1, 1))"
    assert not jax.tree.leaves(mask)
    with pytest.raises(ValueError, match="24 tokens, but there are 25 keys"):
        jflash.attention(*[np.ones((1, 25, 1, 8), np.float32)] * 3, mask=mask)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2**32))
def test_the_patterns_of_boxes_give_the_mask(seed):
    random = np.random.default_rng(seed)
    tokens = int(random.choice([60, 210, 256, 360, 720]))
    paired = random_neighborhood(random, tokens)
    axes = paired.mask.grid_axes()
    halvings = random.integers(len(axes), size=7)
    edges = tuple(int(2 ** (halvings == i).sum()) for i in range(len(axes)))
    order = Boxes(axes, edges, int(halvings[0]), tuple(int(random.integers(x)) for x in edges))
    side = Side(random.integers(2))
    height, width = map(int, random.choice([32, 64, 128, 192], 2))
    if max(map(order.tokens, Side)) > 4096:
        return

    queries, keys = map(order.places, Side)
    assert sorted(keys[keys >= 0]) == sorted(queries[queries >= 0]) == list(range(tokens))
    np.testing.assert_array_equal(order.restored(keys, Side.KEY, 0), np.arange(tokens))
    want = np.pad(visible(1, tokens, tokens, mask=paired)[0, 0], (0, 1))[queries[:, None], keys]
    want = want.T if side == Side.KEY else want
    want = np.pad(want, ((0, -len(want) % height), (0, -want.shape[1] % width)))
    want = want.reshape(-1, height, want.shape[1] // width, width).swapaxes(1, 2)

    grid = Grid(height, width, want.shape[1])
    tiles, bits = jax.tree.map(lambda x: x[0, 0], box_patterns.listed(order, side, grid))
    patterns = bits.words[:, :, None] >> np.arange(grid.word_bits)[:, None] & 1
    got = np.zeros_like(want)
    row, column, pattern = (x[tiles.pattern > 0] for x in tiles[:3])
    got[row, column] = patterns.reshape(len(patterns), height, width)[pattern]
    np.testing.assert_array_equal(got, want)
    assert len(row) == want.any((2, 3)).sum()
    np.testing.assert_array_equal(bits.known.fills[: len(row)], want[row, column].all((1, 2)))


@pytest.mark.parametrize("side", Side)
@pytest.mark.parametrize(
    ("other", "keys"),
    [
        (segments(runs((0, 30, -1, 9, 1, 23, 0, 1))), None),
        (bare(chance(0.1, 2, 2, 1, 63)), ints(63, 40)),
    ],
    ids=["segments", "keys"],
)
def test_the_shortcuts_find_the_same_idle_tokens(other, keys, side):
    paired = neighborhood((7, 9), (2, 3), (3, 1)) & other

    @jax.jit
    def idle(visibility):
        problem = stand_in((2,), Sizes(2, 63, 63, 2, 2, 1, 1), visibility)
        return idle_tokens.flags(idle_tokens.find(for_idle_search(problem, side), side), 63)

    seen = visible(2, 63, 63, 2, mask=paired, key_value_seq_lengths=keys)
    want = ~seen.any((1, 2 + side.other))
    got = idle(Visibility(paired.mask, StaticInt(0), (None, keys)))
    assert 0 < want.mean() < 1
    np.testing.assert_array_equal(np.broadcast_to(got, want.shape), want)


@pytest.fixture
def with_small_tiles(implementation):
    if implementation == "xla" and jax.default_backend() != "cpu":
        pytest.skip("an accelerator's tiles are too large for boxes")


def test_an_image_visits_few_tiles(implementation, with_small_tiles):
    x = jax.ShapeDtypeStruct((1, 128 * 128, 1, 64), jnp.bfloat16)
    mask = masks.Neighborhood((128, 128), 13)
    report = jflash.explain(x, x, x, mask=mask, implementation=implementation)
    assert report.tiles_visited < 0.05 * report.tiles_total


@contextlib.contextmanager
def in_boxes(edges, halved, shifts):
    """Grids this small would stay in row-major order. Give each use a shape of its own."""
    with mock.patch.object(boxes, "choose") as choose:
        choose.side_effect = lambda axes, *_: Boxes(axes, edges, halved, shifts)
        yield
    assert choose.called


BOXED_CASES = {
    "ragged_image": (
        Case(dict(T=19 * 21, N=2, K=1, H=64), {"mask": neighborhood((19, 21), (5, 8))}),
        ((8, 16), 1, (2, 4)),
    ),
    "ragged_video_with_all_that_moves": (
        Case(
            dict(B=2, T=5 * 7 * 9, N=1, H=32),
            {"mask": neighborhood((5, 7, 9), (3, 3, 4), (1, 2, 1)), "reproducible": True}
            | {"segment_ids": runs((0, 200, 1, 100, -1, 15))[0], "alibi_slopes": slopes(1)}
            | {"bias": np.where(np.arange(315) % 50, normal(315), -np.inf), "sinks": normal(1)}
            | lengths(queries=(315, 250), keys=(130, 315))
            | dropout(0.2),
        ),
        ((8, 4, 4), 0, (1, 0, 0)),
    ),
}


@pytest.mark.parametrize("name", BOXED_CASES)
def test_in_boxes(name, implementation, dtype, with_small_tiles):
    (shape, options), order = BOXED_CASES[name]
    with in_boxes(*order):
        check(draw(dtype, **shape), implementation, **options)


@pytest.mark.needs("triton package")
@pytest.mark.parametrize("name", BOXED_CASES)
def test_in_boxes_in_tritons_interpreter(name, interpreted_triton):
    (shape, options), order = BOXED_CASES[name]
    with in_boxes(*order):
        check(draw(jnp.bfloat16, **shape), "triton", **options)


@pytest.mark.needs("mosaic interpreter")
def test_in_boxes_in_hoppers_interpreter():
    (shape, options), order = BOXED_CASES["ragged_image"]
    with in_boxes(*order), on_one_interpreted_block():
        check(draw(jnp.bfloat16, **shape | {"N": 1}), "hopper", **options)


def test_packed_sequences_each_have_the_grid(implementation, dtype):
    """The second has only the grid's first rows, and its queries are the last of those."""
    cu_q, cu_k, mask = ints(0, 120, 150, 150), ints(0, 120, 200, 210), neighborhood((10, 12), 4, 2)
    masking = varlen.packed(160, 210, 1, cu_q, cu_k, mask=mask)
    inputs = with_padding(draw(dtype, T=160, S=210, N=1), np.nan, **masking)
    assert_accurate(varlen.run(inputs, cu_q, cu_k, implementation, mask=mask), inputs, **masking)
