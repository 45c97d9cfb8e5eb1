"""`paged_attention` against the reference, and on wrong arguments."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from jflash import masks
from tests.support import oracle, paged_cases, sequences
from tests.support.cases import ints
from tests.support.paged_cases import PAGED_CASES
from tests.support.sequences import Stored


@pytest.mark.parametrize("name", PAGED_CASES)
def test_case(name, implementation, dtype):
    paged_cases.draw(name, dtype).check(implementation)


def test_the_check_finds_two_swapped_pages():
    drawn = paged_cases.draw("ragged_decode_terms", jnp.float32)
    arguments = drawn.paged()
    table = arguments.arrays["page_table"]
    table[0, [2, 3]] = table[0, [3, 2]]
    with pytest.raises(AssertionError, match="out"):
        drawn.assert_accurate(drawn.run(arguments, "xla"))


def compiled_once(drawn, implementation, call="paged_attention"):
    """The arguments, and a function of changes to them that returns results as batch rows."""
    arguments = drawn.arguments(call)
    function = jax.jit(drawn.function(call, implementation))

    def run(**changes):
        return [arguments.rows(x) for x in function(arguments.arrays | changes)]

    return arguments.arrays, run


def changed(array, place, value):
    array = array.copy()
    array[place] = value
    return array


FOUR = dict(keys=(200, 70, 33, 150), page=16, N=4, K=2, H=64)
#: The two paths of the kernels, and scales, which are looked up through the table too.
KINDS = {
    "decode": FOUR,
    "mixed": FOUR | {"queries": (3, 70, 1, 9)},
    "int8": FOUR | {"page": 3} | paged_cases.eight_bits(jnp.int8, jnp.int8, "bsk", "bs"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_hostile_tables_stay_in_bounds(kind, implementation, dtype):
    """An entry outside the pool makes its own sequence NaN, if a query needs the page."""
    drawn = sequences.draw(dtype, paged_cases.left(100), **KINDS[kind])
    arrays, run = compiled_once(drawn, implementation)
    table, pages = arrays["page_table"], len(arrays["key_pages"])
    first, last = (np.flatnonzero(drawn.take_part[1][0])[end] // drawn.page for end in (0, -1))
    # Multiplied by a page's size, 2**28 + 1 would wrap around into the pool.
    for entry in (-1, pages, 2**28 + 1, 2**31 - 1, -(2**31)):
        for b, column in ((0, first), (0, last), (2, 1)):
            drawn.assert_accurate(run(page_table=changed(table, (b, column), entry)), spoiled=[b])
        drawn.assert_accurate(run(page_table=changed(table, (0, [first - 1, last + 1]), entry)))
    wild = np.random.default_rng(0).integers(-(2**31), 2**31, table.shape, np.int32)
    drawn.assert_accurate(run(page_table=wild), spoiled=range(4))


@pytest.mark.parametrize(
    ("kind", "entry", "is_traced"),
    [
        ("int64", 2**32 + 1, False),
        ("int64", 1 - 2**32, True),
        ("uint64", 2**63 + 1, False),
        ("uint32", 2**31 + 1, True),
        ("uint8", 255, True),
    ],
)
def test_tables_of_other_integers(kind, entry, is_traced, implementation, dtype):
    drawn = sequences.draw(dtype, **FOUR)
    arguments = drawn.paged()
    table = changed(arguments.arrays.pop("page_table").astype(kind), (1, 2), entry)
    attend = drawn.function("paged_attention", implementation)
    with jax.enable_x64(is_traced and table.itemsize == 8):
        traced = arguments.arrays | ({"page_table": table} if is_traced else {})
        results = jax.jit(lambda x: attend({"page_table": table} | x))(traced)
    drawn.assert_accurate(map(arguments.rows, results), spoiled=[1])


@pytest.mark.parametrize("kind", ["decode", "mixed"])
@jax.disable_jit(False)  # memcheck turns jit off, and known values would be refused.
def test_wrong_lengths_stay_in_bounds(kind, implementation, dtype):
    drawn = sequences.draw(dtype, **KINDS[kind])
    arrays, run = compiled_once(drawn, implementation)
    capacity = arrays["page_table"].shape[1] * drawn.page
    # The table has pages for every key, so that only the length can be at fault.
    table = np.where(np.arange(capacity // 16) * 16 < drawn.keys[:, None], arrays["page_table"], 1)
    pools = {x: np.nan_to_num(arrays[x]) for x in ("key_pages", "value_pages")}
    for b, length in enumerate((capacity + 1, -1, 2**31 - 1, -(2**31))):
        lengths = changed(drawn.keys, b, length)
        results = run(key_value_seq_lengths=lengths, page_table=table, **pools)
        drawn.assert_accurate(results, spoiled=[b])


@jax.disable_jit(False)  # memcheck turns jit off, and known values would be refused.
def test_wrong_boundaries_stay_in_bounds(implementation, dtype):
    """Each token has either its right result or NaN, and those of a wrong sequence have NaN."""
    drawn = sequences.draw(dtype, **KINDS["mixed"])
    arguments = drawn.paged()
    attend = jax.jit(drawn.function("paged_attention", implementation))
    right = attend(arguments.arrays)
    drawn.assert_accurate(map(arguments.rows, right))
    for boundaries, first, stop in [
        (ints(0, 3, 73, 74, 87), 74, 86),
        (ints(0, 3, 73, 74, 2**31 - 1), 74, 86),
        (ints(0, 3, 74, 73, 83), 3, 83),
        (ints(-(2**31), 3, 73, 74, 83), 0, 3),
        (ints(2, 3, 73, 74, 83), 0, 2),
        (ints(2**31 - 1, -1, 2**30, 5, -(2**31)), 0, 86),
    ]:
        is_wrong = (first <= np.arange(86)) & (np.arange(86) < stop)
        results = jax.device_get(attend(arguments.arrays | {"cu_seqlens_q": boundaries}))
        for got, want in zip(results, jax.device_get(right), strict=True):
            assert np.isnan(got[is_wrong]).all(), boundaries
            if not is_wrong.all():
                oracle.assert_close(got[~is_wrong], want[~is_wrong], dtype)


@pytest.mark.parametrize(
    ("call", "queries"),
    [
        ("paged_attention", None),
        ("paged_attention", (5, 9, 1, 140, 2)),
        ("attention_varlen", (5, 9, 1, 140, 2)),
    ],
    ids=["decode", "mixed", "varlen"],
)
def test_nan_stays_in_its_sequence(call, queries, implementation, dtype):
    """The sequences are so short that they would share tiles. `rows` checks the padding."""
    drawn = sequences.draw(dtype, keys=(5, 30, 7, 150, 11), queries=queries, N=4, K=2, H=64)
    _, run = compiled_once(drawn, implementation, call)
    clean = run()
    drawn.assert_accurate(clean)
    for b, bad, name in itertools.product((0, 2, 4), (np.nan, np.inf), ("query", "key", "value")):
        own = getattr(drawn, name)
        own = changed(own, b, bad) if name == "query" else Stored(changed(own.numbers, b, bad))
        results = run(**drawn.replace(**{name: own}).arguments(call).arrays)
        assert not np.isfinite(results[0][b, : drawn.queries[b]]).any()
        for got, want in zip(results, clean, strict=True):
            np.testing.assert_array_equal(np.delete(got, b, 0), np.delete(want, b, 0))


def test_arguments_as_users_write_them_and_no_new_program(implementation, dtype, compiles):
    """Outside `jax.jit`, too, new lengths, tables, boundaries and scales compile nothing."""
    shape = dict(N=2, K=1, H=64, stored=(jnp.int8, jnp.int8))
    first = sequences.draw(dtype, keys=(40, 9), queries=(1, 9), scales=(0.03, 0.04), **shape)
    second = sequences.draw(dtype, keys=(17, 33), queries=(7, 3), scales=(0.05, 1), **shape)
    attend = first.function("paged_attention", implementation)

    def as_lists(arguments, pages=7):
        arrays = dict(arguments.arrays)
        for name in ("page_table", "key_value_seq_lengths", "cu_seqlens_q"):
            arrays[name] = arrays[name].tolist()
        for name in ("key_pages", "value_pages"):
            arrays[name] = np.resize(arrays[name], (pages, *arrays[name].shape[1:]))
        return arrays

    first.assert_accurate(map(first.paged().rows, attend(as_lists(first.paged()))))
    assert not compiles(lambda: attend(as_lists(second.paged())))
    second.assert_accurate(map(second.paged().rows, attend(as_lists(second.paged()))))


@pytest.mark.parametrize("zero", ["tokens", "sequences", "columns", "pages", "heads", "Hv"])
def test_zero_sizes(zero, implementation, dtype):
    sizes = {"tokens": 5, "sequences": 2, "columns": 3, "pages": 4, "heads": 2, "Hv": 16}
    T, B, columns, pages, N, Hv = (sizes | {zero: 0}).values()
    lengths = np.full(B, 1 if zero in ("Hv", "heads", "tokens") else 0)
    out, lse = jflash.paged_attention(
        np.ones((T, N, 16), dtype),
        np.ones((pages, 16, N, 16), dtype),
        np.ones((pages, 16, N, Hv), dtype),
        np.zeros((B, columns), int),
        lengths,
        np.arange(B + 1).clip(0, T),
        return_residual=True,
        implementation=implementation,
    )
    np.testing.assert_array_equal(out, np.zeros((T, N, Hv), dtype), strict=True)
    want = np.full((T, N), -np.inf)
    want[: lengths.sum()] = 4
    np.testing.assert_allclose(lse, want, rtol=1e-6)


def test_an_empty_pool_has_no_page_for_any_key():
    query, pool = np.ones((2, 1, 8), np.float32), np.ones((0, 4, 1, 8), np.float32)
    out = jflash.paged_attention(query, pool, pool, [[0], [0]], [3, 0])
    assert np.isnan(out[0]).all()
    assert not out[1].any()


POOL = np.ones((6, 4, 2, 8), np.float32)
GOOD = {
    "query": np.ones((9, 4, 8), np.float32),
    "key_pages": POOL,
    "value_pages": POOL,
    "page_table": [[0, 1, 2], [3, 4, 5]],
    "key_value_seq_lengths": [12, 5],
    "cu_seqlens_q": [0, 4, 9],
}


@pytest.mark.parametrize("name", ["query", "key_pages", "value_pages", "sinks", "scale"])
@pytest.mark.parametrize("mode", ["grad", "jvp"])
def test_it_has_no_derivative(name, mode):
    def loss(x):
        return jflash.paged_attention(**GOOD | {name: x}, forward_mode=mode == "jvp").sum()

    x = jnp.asarray((GOOD | {"sinks": np.ones(4), "scale": 0.5})[name])
    derivative = jax.grad(loss) if mode == "grad" else lambda x: jax.jvp(loss, [x], [x])
    with pytest.raises(TypeError, match=r"paged_attention has no derivative.*stop_gradient"):
        jax.eval_shape(derivative, x)


def test_a_gradient_may_pass_it_by():
    def loss(x):
        return (x * jflash.paged_attention(**GOOD | {"query": jax.lax.stop_gradient(x)})).sum()

    np.testing.assert_allclose(jax.jit(jax.grad(loss))(GOOD["query"]), 1, rtol=1e-6)


def huge(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("query", GOOD["query"][None], ValueError),
        ("query", GOOD["query"].astype(int), TypeError),
        ("query", GOOD["query"][:, :3], ValueError),
        ("query", None, TypeError),
        ("key_pages", POOL[0], ValueError),
        ("key_pages", POOL[:, :0], ValueError),
        ("key_pages", POOL[..., :4], ValueError),
        ("key_pages", POOL.astype(np.float16), TypeError),
        ("key_pages", POOL.astype(np.uint8), TypeError),
        ("key_pages", POOL.tolist(), TypeError),
        ("key_pages", None, TypeError),
        ("key_pages", huge(2**28, 4, 2, 8), ValueError),
        ("value_pages", None, TypeError),
        ("value_pages", POOL[:5], ValueError),
        ("value_pages", POOL.astype(jnp.float8_e4m3fnuz), TypeError),
        ("page_table", None, TypeError),
        ("page_table", [0, 1], ValueError),
        ("page_table", [[0, 1], [2]], ValueError),
        ("page_table", np.zeros((2, 3)), TypeError),
        ("page_table", np.zeros((2, 3), bool), TypeError),
        ("page_table", np.zeros((3, 3), int), ValueError),
        ("page_table", huge(2, 2**28, dtype=jnp.int32), ValueError),
        ("key_value_seq_lengths", None, TypeError),
        ("key_value_seq_lengths", 5, ValueError),
        ("key_value_seq_lengths", [12.0, 5.0], TypeError),
        ("key_value_seq_lengths", [13, 5], ValueError),
        ("key_value_seq_lengths", [12, -1], ValueError),
        ("key_value_seq_lengths", np.int64([2**32 + 1, 5]), ValueError),
        ("cu_seqlens_q", None, ValueError),
        ("cu_seqlens_q", [0, 9], ValueError),
        ("cu_seqlens_q", [1, 4, 9], ValueError),
        ("cu_seqlens_q", [0, 5, 4], ValueError),
        ("cu_seqlens_q", [0, 4, 10], ValueError),
        ("key_scale", 2.0, TypeError),
        ("value_scale", np.ones(2), TypeError),
        ("batch_invariant", 1, TypeError),
        ("is_causal", None, TypeError),
        ("bias", np.zeros((9, 12)), TypeError),
        ("segment_ids", np.zeros(9, int), TypeError),
        ("query_seq_lengths", [4, 5], TypeError),
        ("query_offset", [1, 2], ValueError),
        ("mask", np.ones((9, 12), bool), ValueError),
        ("mask", masks.Prefix([1, 2]), ValueError),
        ("mask", masks.Blocks(np.ones((2, 2), bool), 4), ValueError),
        ("mask", masks.Blocks(np.ones((5, 2), bool), 4), ValueError),
        ("mask", masks.Tree(np.full((3, 4), -1)), ValueError),
        ("cu_seqlens_k", [0, 4, 9], TypeError),
    ],
)
def test_bad_argument(name, value, error):
    with pytest.raises(error, match=name):
        jflash.paged_attention(**GOOD | {name: value})
