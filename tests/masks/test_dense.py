"""`to_dense` and `~`, against each mask's rule in NumPy."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jflash
from jflash import masks
from jflash._selfcheck.reference import visible
from tests.support.meshes import mesh_of
from tests.support.with_reference import (
    array,
    blocks,
    causal,
    chance,
    function,
    prefix,
    random_indices,
    random_parents,
    runs,
    segments,
    selected,
    tree,
    window,
)

B, N, T, S = 2, 4, 12, 15
IDS = runs((0, 5, -1, 2, 3, 5), (1, 10, -4, 2))
KEY_IDS = runs((3, 6, 0, 6, -1, 3), (-1, 1, 1, 14))
MASKS = {
    "ranges": causal() & (window(2, None) | prefix(np.array([1, 3]))),
    "segments": segments(IDS, KEY_IDS) & window(None, 4),
    "segments_in_a_union": segments(IDS, KEY_IDS) | causal(),
    "two_kinds_of_padding": segments(IDS, KEY_IDS) | segments(IDS[::-1, ::-1], KEY_IDS[:, ::-1]),
    "heads_of_both_kinds": blocks(chance(0.6, 2, 3, 3), (4, 5)) & array(chance(0.8, N, T, S)),
    "selected": selected(random_indices(5, B, 2, 6, 2), (2, 3)),
    "long_lists": selected(random_indices(60, T, 40), 1),
    "tree": tree(random_parents(B, T), first_draft=S - T),
    "function": function(lambda b, n, i, j: (i + j + b) % 4 < n),
}


@pytest.mark.parametrize("name", MASKS)
def test_to_dense_of_a_mask_and_of_its_inverse(name):
    paired = MASKS[name]
    offset = np.array([3, -1])

    @jax.jit
    def dense(mask):
        options = {"batch_size": B, "num_heads": N, "query_offset": offset}
        return [x.to_dense(T, S, **options) for x in (mask, ~mask, ~~mask)]

    for got, rule in zip(dense(paired.mask), (paired, ~paired, paired), strict=True):
        want = visible(B, T, S, N, mask=rule, query_offset=offset)
        assert got.dtype == bool
        np.testing.assert_array_equal(*np.broadcast_arrays(got, want))


def test_to_dense_keeps_axes_of_size_one():
    assert masks.Causal().to_dense(3, 5).shape == (1, 1, 3, 5)
    assert masks.Prefix([1, 2]).to_dense(3, 5, num_heads=4).shape == (2, 1, 3, 5)
    assert masks.Causal().to_dense(0, 5).shape == (1, 1, 0, 5)
    by_key_head = masks.Blocks(chance(0.5, 2, 1, 1), 8)
    assert by_key_head.to_dense(3, 5).shape == (1, 2, 3, 5)
    assert by_key_head.to_dense(3, 5, num_heads=6).shape == (1, 6, 3, 5)


def test_to_dense_broadcasts_batch_axes_of_any_size():
    first, second = chance(0.7, 3, 1, 1, 2, 5), chance(0.7, 2, 1, 2, 5)
    want = first & second & np.tri(2, 5, dtype=bool)
    np.testing.assert_array_equal((masks.Causal() & first & second).to_dense(2, 5), want)
    assert (masks.Causal() & second[:0]).to_dense(2, 5).shape == (0, 1, 2, 5)

    dense = jax.jit(lambda indices: masks.Selected(indices, 1).to_dense(2, 5))
    indices = random_indices(5, 3, 1, 2, 2)
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 1, 2, 2"), indices.dtype)
    np.testing.assert_array_equal(jax.export.export(dense)(any_batch).call(indices), dense(indices))


def test_to_dense_keeps_an_explicit_sharding_of_the_batch():
    def dense(indices):
        return (masks.Selected(indices, 2) | masks.Blocks(indices > 1, (2, 4))).to_dense(6, 8)

    indices = random_indices(4, 2, 2, 3, 2)
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        got = jax.jit(dense)(jax.device_put(indices, P("data", "model")))
    assert got.sharding.spec[0] == "data"
    np.testing.assert_array_equal(got, dense(indices))


@pytest.mark.parametrize(
    ("mask", "options", "name"),
    [
        (masks.FromFunction(lambda b, n, i, j: i > b), {}, "batch_size"),
        (~masks.FromFunction(lambda b, n, i, j: i > n), {}, "num_heads"),
        (masks.Blocks(chance(0.5, 2, 1, 1), 8), {"num_heads": 3}, "heads"),
        (masks.Selected([[0], [1]], 8), {}, "another length"),
        (masks.Causal(), {"query_offset": [1, 2], "batch_size": 3}, "query_offset"),
    ],
)
def test_to_dense_says_what_it_lacks(mask, options, name):
    with pytest.raises(ValueError, match=name):
        mask.to_dense(3, 5, **options)


def test_the_inverse_is_pushed_down_to_the_atoms():
    mask = masks.Causal() & (masks.Window(3, 0) | masks.Prefix(2))
    assert repr(~mask) == "~Causal() | (~Window(left=3, right=0) & ~Prefix(length=2))"
    assert repr(~~mask) == repr(mask)


def test_the_inverse_of_arrays_that_have_no_values():
    x = jax.ShapeDtypeStruct((1, 8, 1, 8), np.float32)
    mask = masks.Segments(jax.ShapeDtypeStruct((8,), np.int32)) & jax.ShapeDtypeStruct((8, 8), bool)
    assert jflash.explain(x, x, x, mask=~mask).tiles_visited is None
