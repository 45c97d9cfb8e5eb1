"""Schedules that follow a list of tiles, and never make a value for each tile."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from jflash import masks
from jflash._backends.xla import Xla
from jflash._jax.sharding import with_batch_axes
from jflash._problem.key_values import KeyValues
from jflash._problem.problem import Problem
from jflash._problem.visibility import Visibility
from jflash._schedule import sorted_tuples, visits
from jflash._schedule.conditions import Rows
from jflash._schedule.walks import TileShape, by_key, by_query
from jflash._selfcheck.reference import visible
from jflash._static import StaticInt
from jflash.sparse import BSR, scaled_dot_product_attention
from tests.support.cases import ints
from tests.support.h200_calls import arguments, everything
from tests.support.hopper import assembler
from tests.support.hopper.one_block import on_one_interpreted_block
from tests.support.listed_cases import LISTED_CASES, always_listing
from tests.support.oracle import check, draw
from tests.support.sparse import dense as sparse_dense
from tests.support.with_reference import (
    blocks,
    causal,
    chance,
    normal,
    prefix,
    random_indices,
    runs,
    segments,
    selected,
    window,
)

T, S = 70, 90


def chosen(height, width, count=2, seed=0):
    return selected(
        random_indices(-(-S // width), -(-T // height), count, seed=seed), (height, width)
    )


def schedule_of(by, mask, tile):
    query, key = (np.zeros((1, length, 1, 1)) for length in (T, S))
    visibility = with_batch_axes(Visibility(mask, StaticInt(0)), 1)
    ids = np.zeros(1, np.int32), np.zeros((1, 1), np.int32)
    return by(Problem(query, KeyValues(key, key), 1.0, visibility, *ids), TileShape(*tile))


def steps_of(schedule):
    """Each row of tiles' walk: its tiles, their patterns, and how many are masked."""
    walks, words, listing = jax.tree.map(lambda x: x[0, 0], schedule)
    for count, masked, (start,) in zip(walks.count, walks.masked, words, strict=True):
        yield *listing[start : start + count].T, masked


@pytest.mark.parametrize(
    ("paired", "by", "is_exact"),
    [
        (chosen(16, 32), by_key, True),
        (chosen(4, 8, count=40), by_query, True),
        (chosen(7, 19) & causal(), by_key, False),
        (chosen(1, 1, count=3) | window(5, 2) | prefix(3), by_query, True),
        ((chosen(24, 5) | window(3, 3) | prefix(9)) & ~chosen(8, 16, seed=1), by_key, False),
        (chosen(8, 16) & segments(runs((0, 30, 1, 40)), runs((1, 50, 0, 40))), by_key, False),
        (chosen(8, 16) & blocks(chance(0.6, 9, 6), (8, 16)) & chosen(3, 40), by_query, False),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_walks_and_their_bits_give_the_mask(paired, by, is_exact, monkeypatch):
    if by is by_key:  # As past 2**31 tiles, where a row and a column no longer share one word.
        monkeypatch.setattr(sorted_tuples, "INT32_MAX", 0)
    tile = 8, 16
    dense = visible(1, T, S, mask=paired)[0, 0]
    dense, (height, width) = (dense, tile) if by is by_query else (dense.T, tile[::-1])
    rows, columns = (
        -(-count // size) for count, size in zip(dense.shape, (height, width), strict=True)
    )

    @jax.jit
    def made(mask):
        schedule = schedule_of(by, mask, tile)
        tokens = Rows(*np.ix_([0], [0], range(rows * height)))
        sees = jax.vmap(lambda entry: schedule.sees(tokens, entry[0], width, entry[1])[0, 0])
        descending, shifts = visits.descending(schedule, columns)
        both = [(x.walks, x.words, x.listing) for x in (schedule, descending)]
        return *both, shifts[0, 0], sees(schedule.listing[0, 0])

    with always_listing():
        usual, descending, shifts, seen = jax.device_get(made(paired.mask))
    found = np.zeros((rows, height, columns, width), bool)
    for row, (walk, down) in enumerate(zip(steps_of(usual), steps_of(descending), strict=True)):
        tiles, patterns, masked = walk
        start = usual[1][0, 0, row, 0]
        assert len(set(tiles)) == len(tiles)
        for step, column in enumerate(tiles):
            tested = seen[start + step].reshape(rows, height, width)[row]
            found[row, :, column] = tested if step < masked else True
            assert found[row, :, column].any() or not is_exact
        in_order = np.roll(np.stack(down[:2], -1), -shifts[row], 0).tolist()
        assert in_order == sorted(np.stack([tiles, patterns], -1).tolist(), reverse=True)
    found = found.reshape(rows * height, -1)[: len(dense)]
    np.testing.assert_array_equal(found, np.pad(dense, ((0, 0), (0, -dense.shape[1] % width))))


def test_blocks_that_fill_a_tile_need_no_test():
    indices = np.arange(4)[None].repeat(18, 0) % [4, 4, 4, 1]  # Blocks 0, 1, 2, and 0 again.
    with always_listing():
        walks = jax.jit(lambda x: schedule_of(by_query, x, (8, 16)).walks)(
            masks.Selected(indices, (4, 8))
        )
    assert (walks.count == 2).all()
    assert (walks.masked == 1).all()


@pytest.mark.parametrize("name", LISTED_CASES)
def test_case(name, implementation, dtype):
    shape, options = LISTED_CASES[name]
    with always_listing():
        check(draw(dtype, **shape), implementation, **options)


def test_heads_and_batch_rows_that_share_a_walk(monkeypatch):
    """As on an accelerator's XLA back end, here with smaller tiles and a row left over."""
    monkeypatch.setattr(Xla, "tile", lambda *_: TileShape(32, 64, batch=2, heads=4))
    mask = selected(random_indices(5, 3, 2, 5, 1), (24, 40)) | window(2, 0)
    options = {"mask": mask & blocks(chance(0.8, 4, 2, 3), 64), "query_offset": ints(0, 50, 9)}
    with always_listing():
        check(draw(jnp.float32, B=3, T=101, S=171, N=4, K=2), "xla", **options)


def test_booleans_in_stored_blocks(each_default):
    """Two heads have patterns of their own, whose blocks do not line up with the tiles."""
    dtype = jnp.float16 if each_default == "hopper" else jnp.float32
    seen = np.kron(chance(0.3, 2, 13, 7), np.ones((24, 44), bool)) & chance(0.5, 2, 312, 308)
    seen[:, 100:170] = False
    arrays = [normal(*shape, dtype=dtype) for shape in ((2, 312, 16), (308, 16), (308, 24))]
    attend = jax.jit(
        functools.partial(scaled_dot_product_attention, attn_mask=BSR.fromdense(seen, (24, 44)))
    )
    with always_listing():
        got, d_out = sparse_dense.with_gradients(attend, *arrays)
    sparse_dense.assert_near(got, sparse_dense.attention(*arrays, d_out, seen, 0.25), dtype)


def selected_or_near(x):
    indices = jax.ShapeDtypeStruct((x.shape[0] // 64, 2), jnp.int32)

    def attend(x, indices):
        mask = masks.Selected(indices, 64) | masks.Window(64, 0) | masks.Prefix(4)
        return jflash.attention(*[x[:, None]] * 3, mask=mask, is_causal=True)

    return attend, indices


def stored_booleans(x):
    rows = x.shape[0] // 32
    mask = BSR(np.ones((1, 32, 32), bool), [0], [0] + [1] * rows, (x.shape[0],) * 2)
    mask = jax.tree.map(
        lambda y: jax.ShapeDtypeStruct(
            (2 * rows, *y.shape[1:]) if len(y) == 1 else y.shape, y.dtype
        ),
        mask,
    )
    return lambda x, mask: scaled_dot_product_attention(x, x, x, mask), mask


@pytest.mark.parametrize("case", [selected_or_near, stored_booleans])
def test_memory_is_linear(case):
    def temporaries(tokens):
        x = jax.ShapeDtypeStruct((tokens, 8), jnp.float32)
        attend, mask = case(x)
        gradient = jax.grad(lambda x, mask: attend(x, mask).sum())
        return jax.jit(gradient).lower(x, mask).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(2**20) < 36 * temporaries(2**15)


@pytest.mark.needs("triton package")
@pytest.mark.parametrize("name", LISTED_CASES)
def test_case_in_tritons_interpreter(name, interpreted_triton):
    shape, options = LISTED_CASES[name]
    with always_listing():
        check(draw(jnp.bfloat16, **shape), "triton", **options)


@pytest.mark.needs("mosaic interpreter")
@pytest.mark.parametrize("name", LISTED_CASES)
def test_case_in_hoppers_interpreter(name):
    shape, options = LISTED_CASES[name]
    with always_listing(), on_one_interpreted_block():
        check(draw(jnp.bfloat16, **shape), "hopper", **options)


@pytest.mark.needs("mosaic compiler")
def test_xlas_code_avoids_the_assemblers_fault(tmp_path):
    def both(inputs, x):
        indices = -inputs.d_lse[:, ::24, :2].astype(int)[:, None]
        mask = masks.Selected(indices, (24, 40)) | masks.Neighborhood((8, 8, 16), 3, (2, 1, 2))
        return everything(inputs, mask=mask | masks.Window(9, 0), query_offset=-x, lengths=-x)

    with always_listing():
        lowered = jax.jit(both).lower(*arguments(T=1000, S=1024, N=2, K=1, H=64))
    assert not any(map(assembler.endangered_negations, assembler.ptx_of_xla(lowered, tmp_path)))
