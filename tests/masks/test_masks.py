"""The mask objects, and how masks go through JAX's transformations."""

import copy
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jflash
from jflash.masks import Blocks, Causal, FromFunction, Prefix, Segments, Selected, Window
from tests.support import with_reference
from tests.support.cases import ints
from tests.support.oracle import assert_accurate, assert_close, check, draw, run, with_gradients
from tests.support.with_reference import chance, runs

IDS = np.zeros((2, 8), np.int32)


def is_even(b, n, i, j):
    return j % 2 == 0


@pytest.fixture
def attend(implementation):
    return functools.partial(jflash.attention, implementation=implementation)


@pytest.mark.parametrize(
    ("mask", "text", "leaves"),
    [
        (Causal(), "Causal()", 0),
        (Window(3, None), "Window(left=3, right=None)", 0),
        (Causal() | Prefix(ints(1, 2)), "Causal() | Prefix(length=int32[2])", 1),
        (Segments(IDS), "Segments(ids=int32[2,8])", 1),
        (Segments(IDS, IDS[0]), "Segments(ids=int32[2,8], key_ids=int32[8])", 2),
        (Blocks([[1, 0]], 16), "Blocks(layout=bool[1,2], block_size=(16, 16))", 1),
        (~Selected([[1, 0]], 16), "~Selected(indices=int32[1,2], block_size=(16, 16))", 1),
        (FromFunction(is_even), "FromFunction(fn=is_even)", 0),
        (
            FromFunction(lambda b, n, i, j: jnp.asarray(IDS)[b, j] > 0),
            "FromFunction(fn=<lambda>)",
            1,
        ),
        ((IDS > 0) & Causal() & Prefix(2), "bool[2,8] & Causal() & Prefix(length=2)", 1),
        (jnp.ones(8, bool) | Causal() & Prefix(2), "bool[8] | (Causal() & Prefix(length=2))", 1),
    ],
)
def test_masks_are_readable_pytrees(mask, text, leaves):
    assert repr(mask) == repr(jax.jit(lambda mask: mask)(mask)) == repr(copy.deepcopy(mask)) == text
    assert len(jax.tree.leaves(mask)) == leaves


def test_masks_without_arrays_are_values():
    mask = Causal() & (Window(3, 0) | Prefix(2))
    assert {mask, pickle.loads(pickle.dumps(mask))} == {Causal() & (Window(3, 0) | Prefix(2))}
    assert Causal() | Prefix(2) != Causal() & Prefix(2) != Causal() & Prefix(3)


@pytest.mark.parametrize(
    ("make", "error", "name"),
    [
        (lambda: Window(-1, 0), ValueError, "left"),
        (lambda: Window(1, 0.5), TypeError, "right"),
        (lambda: Prefix(-1), ValueError, "length"),
        (lambda: Prefix(None), TypeError, "length"),
        (lambda: Segments(IDS > 0), TypeError, "ids"),
        (lambda: Segments(IDS, np.int32(0)), ValueError, "key_ids"),
        (lambda: Blocks(np.ones((2, 2)), 8), TypeError, "layout"),
        (lambda: Blocks(IDS[0], 8), ValueError, "layout"),
        (lambda: Blocks(IDS, 0), ValueError, "block_size"),
        (lambda: Blocks(IDS, (8, 8, 8)), ValueError, "block_size"),
        (lambda: Blocks(IDS, 8.0), TypeError, "block_size"),
        (
            lambda: jax.jit(lambda size: Blocks(IDS, size))(8),
            TypeError,
            "block_size must be static",
        ),
        (lambda: Selected(IDS > 0, 8), TypeError, "indices"),
        (lambda: Selected(IDS[0], 8), ValueError, "indices"),
        (lambda: Selected(IDS, (8, 0)), ValueError, "block_size"),
        (lambda: FromFunction(IDS), TypeError, "fn"),
        (lambda: FromFunction(lambda i, j: j <= i), TypeError, "fn"),
        (lambda: FromFunction(lambda b, n, i, j: i - j), TypeError, "fn.*returns int32"),
        (lambda: FromFunction(lambda b, n, i, j: j < jnp.arange(2)), TypeError, "fn.*returns"),
        (lambda: FromFunction(lambda b, n, i, j: IDS[b, j] > 0), TypeError, "fn.*not NumPy's"),
        (lambda: FromFunction(lambda b, n, i, j: i > 0 and j > 0), TypeError, "fn.*not and"),
        (lambda: Causal() & IDS, TypeError, "the other side of &"),
        (lambda: None | Causal(), TypeError, r"the other side of \|"),
        (lambda: Causal() and Prefix(1), TypeError, "join masks with &"),
    ],
)
def test_bad_mask(make, error, name):
    with pytest.raises(error, match=name):
        make()


def test_a_layout_for_another_length():
    q, k, v, *_ = draw(jnp.float32, T=256, H=64)
    with pytest.raises(ValueError, match=r"made for another length.* ends in \(2, 2\)"):
        jflash.attention(q, k, v, mask=Blocks(np.ones((8, 8), bool), 128))


def test_packed_documents_equal_separate_calls(attend, dtype):
    q, k, v, *_ = draw(dtype, B=2, T=256, N=4, H=64)
    packed = attend(q, k, v, is_causal=True, segment_ids=runs((0, 100, 1, 156), (0, 100, 1, 156)))
    parts = [attend(q[:, s], k[:, s], v[:, s], is_causal=True) for s in np.s_[:100, 100:]]
    assert_close(packed, jnp.concatenate(parts, 1), dtype)


def test_equal_ids_attend_and_runs_do_not_matter(attend, dtype):
    zeros, value = np.zeros((6, 1, 8), dtype), np.eye(6, 8, dtype=dtype)[:, None]
    ids = [0, 0, 1, 1, 0, 0]
    weights = attend(zeros, zeros, value, segment_ids=ids)[:, 0, :6]
    np.testing.assert_array_equal(weights > 0, np.equal.outer(ids, ids))


def test_lists_of_ids(attend, dtype):
    q, k, v, *_ = draw(dtype, B=2, T=3)
    ids = ints(0, 0, 1), ints(0, 1, 1)
    want = attend(q, k, v, segment_ids=np.stack(ids))
    for given in ([x.tolist() for x in ids], [np.stack(ids)] * 2):
        np.testing.assert_array_equal(attend(q, k, v, segment_ids=given), want)


def test_a_list_of_ids_that_could_mean_two_things():
    with pytest.raises(ValueError, match="segment_ids could be a pair or two batch rows"):
        jflash.attention(*draw(jnp.float32, B=2, T=8)[:3], segment_ids=list(IDS))


def test_a_stack_of_functions_needs_vmap():
    stack = jax.vmap(lambda w: FromFunction(lambda b, n, i, j: i - j < w))(ints(2, 5))
    with pytest.raises(ValueError, match=r"mask FromFunction.*vmap"):
        jflash.attention(*draw(jnp.float32, B=2, T=8)[:3], mask=stack)


def test_calls_inside_a_function_hide_nothing():
    def made(width):
        table = jnp.arange(8) // width
        return FromFunction(jax.jit(lambda b, n, i, j: jax.nn.relu(table[i] - table[j]) == 0))

    assert len(jax.tree.leaves(made(2))) == 1
    assert jax.tree.structure(made(2)) == jax.tree.structure(made(3))
    assert [made(2).fn.reads(argument) for argument in range(4)] == [False, False, True, True]


def test_agrees_with_jax_nn_on_a_boolean_mask(attend, dtype):
    q, k, v, *_ = draw(dtype, B=2, T=90, S=100, N=4, K=2)
    mask = chance(0.5, 4, 90, 100)
    want = jax.nn.dot_product_attention(*(x.astype(np.float32) for x in (q, k, v)), None, mask)
    assert_close(attend(q, k, v, None, mask), want, dtype)


def test_padding_that_every_part_of_a_union_hides(implementation, dtype):
    inputs, ids = draw(dtype, T=150), runs((0, 60, -1, 30, 1, 60))
    documents = with_reference.segments(ids)
    mask = (documents & with_reference.causal()) | (documents & with_reference.prefix(100))
    for x in inputs:
        x[ids < 0] = np.nan
    results = run(inputs, implementation=implementation, mask=mask)
    assert_accurate(results, inputs, mask=mask, segment_ids=ids)


def changing(step):
    """A mask of every kind, whose arrays differ from step to step."""
    ids = (np.arange(256, dtype=np.int32) + 31 * step) // 90
    return (
        with_reference.segments(ids)
        & with_reference.window(np.int32(100 + step), None)
        & (
            with_reference.blocks(chance(0.6, 4, 4, seed=step), 64)
            | with_reference.prefix(ints(9 * step))
        )
        & with_reference.array(chance(0.9, 256, 256, seed=step))
        & with_reference.function(
            lambda b, n, i, j, ids, most: (ids[i] + j) % 5 < most, ids, np.int32(step + 2)
        )
    )


@pytest.mark.parametrize("jit", [False, True])
def test_new_masks_do_not_recompile(jit, attend, dtype, compiles):
    inputs = jax.device_put(draw(dtype, T=256, H=128))

    def everything(inputs, mask):
        return with_gradients(functools.partial(attend, mask=mask, return_residual=True), inputs)

    function = jax.jit(everything) if jit else lambda x, mask: attend(*x[:3], mask=mask)
    function(inputs, changing(0).mask)
    mask = changing(1)
    assert not compiles(lambda: function(inputs, mask.mask))
    if jit:
        assert_accurate(function(inputs, mask.mask), jax.device_get(inputs), mask=mask)


def test_functions_that_differ_do_not_share_a_compilation(attend, dtype):
    zeros, value = np.zeros((8, 1, 8), dtype), np.eye(8, dtype=dtype)[:, None]

    def weights(fn):
        return attend(zeros, zeros, value, mask=FromFunction(fn))[0, 0] > 0

    def captured_in_jit(count):
        table = jnp.arange(8) < count
        return jax.jit(lambda b, n, i, j: table[j])

    def in_a_branch(count):
        return lambda b, n, i, j: lax.cond(i >= 0, lambda: j < count, lambda: False)

    def from_a_variable(b, n, i, j):
        return j < count

    for count in (2, 5):
        for fn in (captured_in_jit(count), in_a_branch(count), from_a_variable):
            assert weights(fn).sum() == count


@pytest.mark.parametrize("loop", ["scan", "vmap", "while_loop"])
def test_masks_that_change_in_a_loop(loop, attend, dtype):
    inputs, masks = draw(dtype, T=256, H=128), [changing(step) for step in range(2)]
    stacked = jax.tree.map(lambda *x: jnp.stack(x), *(paired.mask for paired in masks))

    def everything(mask):
        return with_gradients(functools.partial(attend, mask=mask, return_residual=True), inputs)

    def by_while_loop(masks):
        def step(n, results):
            new = everything(jax.tree.map(lambda x: x[n], masks))
            return jax.tree.map(lambda x, y: x.at[n].set(y), results, new)

        start = jax.tree.map(jnp.zeros_like, jax.eval_shape(jax.vmap(everything), masks))
        return lax.fori_loop(0, jnp.asarray(2), step, start)

    loops = {"scan": functools.partial(lax.map, everything), "vmap": jax.vmap(everything)}
    results = jax.jit(loops.get(loop, by_while_loop))(stacked)
    for step, paired in enumerate(masks):
        assert_accurate([x[step] for x in results], inputs, mask=paired)


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, jax.vmap])
def test_a_function_captures_tracers(wrap, attend, dtype):
    inputs = draw(dtype, B=2, T=70)

    def layer(q, k, v):
        # The mask depends on what is differentiated, but carries no gradient.
        key = k[..., 0, :2]
        mask = FromFunction(lambda b, n, i, j: ((key[b, j] if key.ndim > 2 else key[j]) > 0).any())
        return attend(q, k, v, mask=mask, return_residual=True)

    want = with_reference.bare((inputs.key[:, None, None, :, 0, :2] > 0).any(-1))
    assert_accurate(with_gradients(wrap(layer), inputs), inputs, mask=want)


def test_tables_in_several_strips(implementation, dtype, monkeypatch):
    monkeypatch.setattr("jflash._schedule.from_mask.SCORES_AT_ONCE", 20_000)
    mask = with_reference.function(lambda b, n, i, j: i % 9 > j % 8) | with_reference.array(
        chance(0.2, 2, 203, 203)
    )
    check(
        draw(dtype, T=203),
        implementation,
        mask=mask | with_reference.blocks(chance(0.2, 203, 68), (1, 3)),
    )


def test_packed_training_compiles_once(attend, dtype, compiles):
    """Grouped heads and causal documents, inside scan and checkpoint."""
    q, k, v, *_ = map(jnp.asarray, draw(dtype, B=2, T=200, N=4, K=1))

    @jax.jit
    @jax.grad
    def step(q, ids):
        layer = jax.checkpoint(
            lambda x, _: (attend(x, k, v, is_causal=True, segment_ids=ids), None)
        )
        return lax.scan(layer, q, length=2)[0].astype(jnp.float32).sum()

    first, second = runs((0, 50, 1, 150), (0, 200)), runs((3, 9, 1, 91, -1, 100), (0, 1, 1, 199))
    assert step(q, first)[0, 100:].any()
    assert not compiles(lambda: step(q, second))
    assert not step(q, second)[0, 100:].any()
