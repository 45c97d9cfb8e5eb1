"""`paged_attention` inside the programs that serve a model, and under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jflash
from jflash import masks
from tests.support import paged_cases, sequences
from tests.support.meshes import collectives, mesh_of
from tests.support.paged_cases import E4M3, INT8, eight_bits, left, terms
from tests.support.with_reference import function, random_parents, tree

CALL = "paged_attention"
MIXED = dict(queries=(1, 20, 0, 5), keys=(70, 33, 9, 5), page=16, N=8, K=4, H=64)


def stacked(trees):
    return jax.tree.map(lambda *x: np.stack(x), *trees)


def assert_each_accurate(drawn, results):
    for i, each in enumerate(drawn):
        each.assert_accurate(each.paged().rows(x[i]) for x in results)


@pytest.mark.parametrize("program", ["scan", "vmap"])
def test_layers_with_pools_of_their_own(program, implementation, dtype):
    """They share the table, the lengths and the boundaries."""
    shape = MIXED | eight_bits(E4M3, INT8, "k", "bsk")
    drawn = [sequences.draw(dtype, left(30), **shape, seed=seed) for seed in range(3)]
    arrays = stacked(x.paged().arrays for x in drawn)
    shared = {x: arrays.pop(x)[0] for x in ("page_table", "key_value_seq_lengths", "cu_seqlens_q")}
    attend = drawn[0].function(CALL, implementation)

    @jax.jit
    def model(arrays, shared):
        def layer(own):
            return attend(own | shared)

        return jax.lax.map(layer, arrays) if program == "scan" else jax.vmap(layer)(arrays)

    assert_each_accurate(drawn, model(arrays, shared))


def test_vmap_over_all_but_the_pool(implementation, dtype):
    """The second row has other lengths, boundaries and trees, and the third a missing page."""
    whole = sequences.draw(dtype, {"is_causal": False}, **MIXED | {"queries": (20,) * 4})
    arrays = whole.paged().arrays
    drawn = [
        whole.replace(
            queries=np.int32(queries),
            keys=np.int32(keys),
            padding=30 - sum(queries),
            options={"mask": tree(random_parents(4, 5, seed=seed))},
        )
        for seed, (queries, keys) in enumerate(
            [((1, 20, 0, 5), (70, 33, 9, 5)), ((5, 5, 5, 2), (20, 6, 9, 3)), ((3,) * 4, (5,) * 4)]
        )
    ]
    own = ("query", "key_value_seq_lengths", "cu_seqlens_q")
    mapped = stacked(
        {name: x.paged().arrays[name] for name in own}
        | {"page_table": arrays["page_table"], "mask": x.options["mask"].mask}
        for x in drawn
    )
    mapped["page_table"][2, 1, 0] = -1
    attend = whole.function(CALL, implementation)
    results = jax.jit(jax.vmap(lambda own, rest: attend(rest | own), (0, None)))(mapped, arrays)
    assert_each_accurate(drawn[:2], results)
    drawn[2].assert_accurate((drawn[2].paged().rows(x[2]) for x in results), spoiled=[1])


def temporary_bytes(function, *arguments, **how):
    compiled = jax.jit(function, **how).lower(*arguments).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def shaped(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.mark.parametrize("stored", ["float32", "bfloat16", "float8_e4m3fn", "int8"])
@pytest.mark.parametrize("rows", [(), (3,)], ids=["plain", "vmap"])
def test_no_pool_is_copied(rows, stored, implementation, dtype):
    if stored == "float32" and dtype != jnp.float32:
        pytest.skip(f"the {implementation} back end takes no float32")
    pool = shaped(stored, 2**15, 16, 2, 64)
    is_narrow = pool.dtype.itemsize == 1
    scale = shaped(jnp.float32, *pool.shape[:3]) if is_narrow else None

    def attend(query, table, lengths, key, value, scale):
        options = {"key_scale": scale, "value_scale": scale, "implementation": implementation}
        return jflash.paged_attention(query, key, value, table, lengths, **options)

    query = shaped(jnp.bfloat16 if is_narrow else stored, *rows, 4, 8, 64)
    integers = shaped(jnp.int32, *rows, 4, 64), shaped(jnp.int32, *rows, 4)
    attend = jax.vmap(attend, (0, 0, 0, None, None, None)) if rows else attend
    assert temporary_bytes(attend, query, *integers, pool, pool, scale) < pool.size // 8


def test_two_vmaps_repeat_no_pool(implementation, dtype):
    """The outer one maps the pools, and the inner one only the queries."""
    drawn = [sequences.draw(dtype, keys=(70, 9), N=2, H=64, seed=seed) for seed in range(2)]
    arrays = stacked(x.paged().arrays for x in drawn)
    for name in ("key_pages", "value_pages"):
        arrays[name] = np.pad(arrays[name], [(0, 0), (0, 1000), (0, 0), (0, 0), (0, 0)])
    factors = np.array([1, -1, 0.5], dtype)
    attend = drawn[0].function(CALL, implementation)
    inner = jax.vmap(lambda x, factor: attend(x | {"query": factor * x["query"]}), (None, 0))
    compiled = jax.jit(jax.vmap(inner, (0, None))).lower(arrays, factors).compile()
    # Cutting one row's keys and values out of the mapped arrays may copy them.
    assert compiled.memory_analysis().temp_size_in_bytes < 1.5 * arrays["key_pages"].nbytes
    results = compiled(arrays, factors)
    for i, factor in enumerate(factors):
        scaled = [x.replace(query=factor * x.query) for x in drawn]
        assert_each_accurate(scaled, [x[:, i] for x in results])


def test_a_loop_that_writes_the_pool_in_place(implementation, dtype):
    """Each step stores a token of each sequence, and then attends. Later slots still hold NaN."""
    steps = 20
    drawn = sequences.draw(dtype, queries=(steps,) * 3, keys=(20, 45, 130), N=4, K=2, H=64)
    arguments = drawn.paged()
    table, starts = arguments.arrays["page_table"], drawn.keys - steps
    column, slot = np.divmod(starts + np.arange(steps)[:, None], drawn.page)
    places = table[np.arange(3), column], slot
    pools = [arguments.arrays[name] for name in ("key_pages", "value_pages")]
    new = [x[places] for x in pools]
    for pool in pools:
        pool[places] = np.nan

    def decode(pools, table, lengths, tokens):
        def step(state, token):
            (pools, lengths), (query, place, new) = state, token
            pools = [pool.at[place].set(x) for pool, x in zip(pools, new, strict=True)]
            options = {"return_residual": True, "implementation": implementation}
            results = jflash.paged_attention(query, *pools, table, lengths + 1, **options)
            return (pools, lengths + 1), results

        return jax.lax.scan(step, (pools, lengths), tokens)

    spare = (0, 2**13), (0, 0), (0, 0), (0, 0)
    pools = [jnp.asarray(np.pad(x, spare)) for x in pools]
    given = pools, table, starts, (drawn.query.swapaxes(0, 1), places, new)
    compiled = jax.jit(decode, donate_argnums=0).lower(*given).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < pools[0].nbytes // 4
    drawn.assert_accurate(x.swapaxes(0, 1) for x in compiled(*given)[1])


HEADS = ("data", "model")
SPECS = {
    "query": P(None, HEADS),
    "key_pages": P(None, None, HEADS),
    "value_pages": P(None, None, HEADS),
    "key_scale": P(HEADS),
    "value_scale": P(None, None, HEADS),
    "alibi_slopes": P(HEADS),
    "sinks": P(HEADS),
}


@pytest.mark.parametrize("how", ["Auto", "Explicit", "shard_map"])
@pytest.mark.parametrize("queries", [None, MIXED["queries"]], ids=["decode", "mixed"])
def test_sharded_heads_need_no_collective(queries, how):
    options = terms(8) | {"mask": function(lambda b, n, i, j: (i + j + n) % 5 != b)}
    shape = MIXED | eight_bits(E4M3, INT8, "k", "bsk") | {"queries": queries}
    drawn = sequences.draw(jnp.float32, options, **shape)
    arguments = drawn.paged()
    arrays = arguments.arrays | {x: options[x] for x in ("alibi_slopes", "sinks")}
    mesh = mesh_of(AxisType.Explicit if how == "Explicit" else AxisType.Auto)
    specs = {name: SPECS.get(name, P()) for name in arrays}
    arrays = {
        name: jax.device_put(x, NamedSharding(mesh, specs[name])) for name, x in arrays.items()
    }
    attend = whole = drawn.function(CALL, "xla")
    if how == "shard_map":
        attend = jax.shard_map(
            lambda x: whole(x | {"head_offset": 2 * jax.lax.axis_index(HEADS)}),
            mesh=mesh,
            in_specs=(specs,),
            out_specs=SPECS["query"],
        )
    compiled = jax.jit(attend).lower(arrays).compile()
    assert not collectives(compiled)
    results = compiled(arrays)
    for x in results:
        assert x.sharding.is_equivalent_to(NamedSharding(mesh, SPECS["query"]), x.ndim)
    drawn.assert_accurate(map(arguments.rows, results))


@pytest.mark.parametrize("count", ["B", "100"])
def test_eval_shape_takes_symbolic_sizes(count):
    T, B, pages, columns = jax.export.symbolic_shape(f"T, {count}, pages, columns")
    out, lse = jax.eval_shape(
        lambda *x: jflash.paged_attention(*x, key_scale=0.5, return_residual=True),
        shaped(jnp.bfloat16, T, 8, 64),
        shaped(jnp.int8, pages, 16, 2, 64),
        shaped(jnp.bfloat16, pages, 16, 2, 40),
        shaped(jnp.int32, B, columns),
        shaped(jnp.int32, B),
        shaped(jnp.int32, B + 1),
    )
    assert (out.shape, out.dtype) == ((T, 8, 40), jnp.bfloat16)
    assert (lse.shape, lse.dtype) == ((T, 8), jnp.float32)


def test_export(implementation, dtype):
    if implementation == "triton":
        pytest.skip("the Triton back end cannot be exported")
    parents = random_parents(4, 5)
    shape = MIXED | eight_bits(E4M3, E4M3, "", "bsk")
    drawn = sequences.draw(dtype, {"mask": tree(parents)}, **shape)
    arguments, attend = drawn.paged(), drawn.function(CALL, implementation)
    function = jax.jit(lambda x, parents: attend(x | {"mask": masks.Tree(parents)}))
    exported = jax.export.export(function)(arguments.arrays, parents)
    drawn.assert_accurate(map(arguments.rows, exported.call(arguments.arrays, parents)))


@pytest.mark.parametrize("name", ["ragged_trees", "ragged_decode_int8_by_token", "mixed_function"])
def test_under_jaxs_strict_settings(name):
    drawn = paged_cases.draw(name, jnp.float32)
    arguments = drawn.paged()
    with (
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.enable_x64(),
    ):
        results = drawn.run(arguments, "xla")
    drawn.assert_accurate(results)
