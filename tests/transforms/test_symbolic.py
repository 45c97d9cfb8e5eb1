"""Symbolic sizes, in `jax.eval_shape` and `jax.export`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jflash
from jflash import masks, sparse
from jflash._dispatch import devices
from jflash._dispatch.devices import ANY_HOPPER
from jflash._jax import symbolic
from jflash.compat import flash_attn, triton_ops
from tests.support.meshes import collectives, mesh_of
from tests.support.oracle import assert_close

LAYOUT = np.tri(2, dtype=bool)
PATTERN = sparse.BSR.fromdense(np.kron(LAYOUT, np.ones((8, 8), np.float32)), 8)
QKV = "b, 16, 2, 8", "b, 16, 1, 8", "b, 16, 1, 8"


def with_gradients(function):
    def both(*arrays):
        results, pull_back = jax.vjp(function, *arrays)
        gradients = pull_back(jax.tree.map(jnp.cos, results))
        return jax.tree.leaves(results) + [x for x in gradients if x.dtype != jax.dtypes.float0]

    return jax.jit(both)


def types(specs, dtype=jnp.float32):
    """A spec that begins with "int" is one of integers."""
    scope = export.SymbolicScope()
    return [
        jax.ShapeDtypeStruct(
            export.symbolic_shape(x.removeprefix("int"), scope=scope),
            jnp.int32 if x.startswith("int") else dtype,
        )
        for x in specs
    ]


def arrays(specs, dtype=jnp.float32, **sizes):
    random = np.random.default_rng(0)

    def drawn(spec):
        shape = [sizes.get(x) or int(x) for x in spec.removeprefix("int").replace(",", "").split()]
        if spec.startswith("int"):
            return random.integers(1, 17, shape, np.int32)
        return random.standard_normal(shape).astype(dtype)

    return list(map(drawn, specs))


def masked(q, k, v, lengths, ids, **options):
    options |= {"segment_ids": ids // 9, "key_value_seq_lengths": lengths, "query_offset": lengths}
    mask = masks.FromFunction(lambda b, n, i, j: (i + j) % 5 != lengths[b] % 5)
    return jflash.attention(q, k, v, mask=mask | masks.Blocks(LAYOUT, 8), **options)


def with_terms(q, k, v, bias, sinks, **options):
    options |= {"dropout_rate": 0.25, "dropout_key": jax.random.key(0), "is_causal": True}
    return jflash.attention(q, k, v, bias, sinks=sinks, return_residual=True, **options)


def packed(q, k, v, lengths, **options):
    ends = jnp.pad(jnp.cumsum(lengths % 4), (1, 0)).clip(max=16)
    return jflash.attention_varlen(q, k, v, ends, is_causal=True, **options)


def merged(q, k, v, **options):
    attend = functools.partial(jflash.attention, return_residual=True, **options)
    return jflash.merge(*zip(attend(q, k, v), attend(q, v, k), strict=True))


def mapped(q, k, v, bias, **options):
    return jax.vmap(lambda q: jflash.attention(q, k, v, bias, **options))(q)


def sparse_attention(q, k, v):
    scores = sparse.bsr_softmax(sparse.sampled_addmm(PATTERN, q, k.mT))
    again = sparse.BSR(scores.data, scores.indices, scores.indptr, scores.shape)
    return sparse.bsr_dense_mm(again, v), sparse.scaled_dot_product_attention(q, k, v, PATTERN)


def compat_attention(q, k, v, relative):
    scores = triton_ops.matmul(LAYOUT[None], 8, "sdd", trans_b=True)(q, k)
    weights = triton_ops.softmax(LAYOUT[None], 8)(scores, rel_logits=relative)
    return triton_ops.matmul(LAYOUT[None], 8, "dsd")(weights, v), triton_ops.attention(q, k, v)


def flash_blocksparse(qkv, lengths):
    ends = jnp.pad(jnp.cumsum(lengths % 4), (1, 0)).clip(max=16)
    return flash_attn.flash_blocksparse_attn_func(
        qkv, ends, LAYOUT, 0.0, 4, block_size=2, return_attn_probs=True
    )[:2]


ATTENTION = {
    masked: (*QKV, "int b", "int b, 16"),
    with_terms: (*[f"b, 2, {x[3:]}" for x in QKV], "2, 1, 1, 16", "2"),
    packed: (*[x[3:] for x in QKV], "int b"),
    merged: QKV,
    mapped: (QKV[0], "16, 1, 8", "16, 1, 8", "16, 16"),
}
OTHERS = {
    sparse_attention: ("b, 16, 8", "b, 16, 8", "16, 8"),
    compat_attention: (*["b, 1, 16, 8"] * 3, "1, 1, 16, 4"),
    flash_blocksparse: ("16, 3, 2, 8", "int b"),
}


def check_exported(function, specs, dtype):
    """Five rows are two steps and one row more."""
    function = with_gradients(function)
    program = export.export(function)(*types(specs, dtype))
    for size in (1, 5):
        given = arrays(specs, dtype, b=size)
        assert_close(program.call(*given), function(*given), dtype)


@pytest.fixture(autouse=True)
def steps_of_two_rows(monkeypatch):
    monkeypatch.setattr(symbolic, "_MOST_ROWS", 2)


@pytest.mark.filterwarnings("ignore:jflash runs its slow XLA back end")
@pytest.mark.parametrize("function", ATTENTION)
def test_an_exported_call_takes_any_batch_size(function, implementation, dtype):
    if implementation == "triton":
        pytest.skip("jax.export refuses the Triton kernels")
    attend = functools.partial(function, implementation=implementation)
    check_exported(attend, ATTENTION[function], dtype)


@pytest.mark.filterwarnings("ignore:jflash runs its slow XLA back end")
@pytest.mark.parametrize("function", OTHERS)
def test_so_do_the_other_functions(function):
    check_exported(function, OTHERS[function], jnp.float32)


@pytest.mark.filterwarnings("ignore:jflash runs its slow XLA back end")
def test_a_decoding_layer():
    pytest.importorskip("flax")
    layer = jflash.nn.linen.MultiHeadAttention(2, decode=True)
    params = jax.jit(layer.init)(jax.random.key(0), jnp.ones((1, 4, 8)))["params"]

    def step(x):
        state = {"cache": layer.init(jax.random.key(0), x)["cache"]}
        return layer.apply({"params": params} | state, x[:, :2], mutable="cache")[0]

    check_exported(step, ["b, 4, 8"], jnp.float32)
    (x,) = types(["b, t + 2, 8"])
    assert jax.eval_shape(step, x).shape == (x.shape[0], 2, 8)


@pytest.mark.needs("mosaic compiler")
@pytest.mark.parametrize("function", [masked, with_terms, packed])
def test_the_hopper_kernels_are_exported(function, monkeypatch):
    monkeypatch.setattr(devices, "device_of", lambda _: ANY_HOPPER)
    given = types(ATTENTION[function], jnp.bfloat16)
    program = export.export(with_gradients(function), platforms=["cuda"])(*given)
    assert "jflash_forward" in program.mlir_module()
    assert "jflash_backward" in program.mlir_module()


def in_a_ring(x):
    ring = functools.partial(
        jflash.ring_attention, axis_name="model", is_causal=True, order="zigzag"
    )
    return jax.shard_map(
        ring, mesh=mesh_of(), in_specs=P(None, "model"), out_specs=P(None, "model")
    )(x, x, x)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch(kind):
    if kind == AxisType.Explicit and jax.__version_info__ < (0, 11):
        pytest.skip("JAX 0.10 cannot resolve the shape of the zeros that it makes for a cotangent")
    sharding = NamedSharding(mesh_of(kind), P("data", None, "model"))
    function = with_gradients(lambda x: jflash.attention(x, x, x, score_mod=lambda s, b, *_: s * b))
    (like,) = types(["2 * b, 16, 2, 8"])
    program = export.export(function, platforms=["cpu"])(like.update(sharding=sharding))
    x = jax.device_put(arrays(["6, 16, 2, 8"])[0], sharding)
    compiled = jax.jit(program.call).lower(x).compile()
    assert_close(compiled(x), function(x), jnp.float32)
    assert not collectives(compiled)


def test_a_sharded_batch_with_a_table_of_its_size():
    sharding = NamedSharding(mesh_of(AxisType.Auto), P("data"))
    function, specs = jax.jit(functools.partial(masked, implementation="xla")), ATTENTION[masked]
    likes = [x.update(sharding=sharding) for x in types([x.replace("b", "2*b") for x in specs])]
    program = export.export(function, platforms=["cpu"])(*likes)
    given = jax.device_put(arrays(specs, b=4), sharding)
    assert_close(program.call(*given), function(*given), jnp.float32)


def test_a_symbolic_batch_inside_shard_map_is_refused():
    """JAX would export it, and crash when it is called."""
    with pytest.raises(ValueError, match=r"symbolic shape \(b, .*inside jax.shard_map"):
        export.export(jax.jit(in_a_ring), platforms=["cpu"])(*types(["b, 16, 2, 8"]))


def of_any_length(function):
    return types([x.replace("16", "t") for x in ATTENTION[function]])


@pytest.mark.parametrize("function", [with_terms, packed, merged, mapped])
def test_a_symbolic_length_has_only_shapes(function):
    given = of_any_length(function)
    results = jax.eval_shape(with_gradients(function), *given)
    floats = [x.shape for x in given if x.dtype == jnp.float32]
    assert [x.shape for x in (results[0], *results[-len(floats) :])] == floats[:1] + floats
    with pytest.raises(ValueError, match=r"query has the shape \(.*t, 2, 8\), but only its batch"):
        export.export(with_gradients(function))(*given)


def test_options_may_be_made_of_symbolic_sizes():
    def attend(q, k):
        T, S = q.shape[1], k.shape[1]
        options = {"query_offset": S - T, "local_window_size": (T, 0), "key_value_seq_lengths": 1}
        return jflash.attention(q, k, k, mask=jnp.ones((T, S), bool), **options)

    q, k = types(["b, t, 2, h", "b, s, 2, h"])
    assert jax.eval_shape(attend, q, k).shape == q.shape
    with pytest.raises(ValueError, match=r"key has the shape \(b, s, 2, 8\)"):
        export.export(jax.jit(attend))(*types(["b, 1, 2, 8", "b, s, 2, 8"]))


def test_a_symbolic_length_in_a_ring():
    (x,) = types(["b, 4 * t, 2, 8"])
    assert [y.shape for y in jax.eval_shape(with_gradients(in_a_ring), x)] == [x.shape] * 2
    with pytest.raises(ValueError, match="query has the shape"):
        export.export(jax.jit(in_a_ring))(x)


def test_a_symbolic_side_of_a_sparse_product():
    (x,), product = types(["b, 16, n"]), functools.partial(sparse.bsr_dense_mm, PATTERN)
    assert [y.shape for y in jax.eval_shape(with_gradients(product), x)] == [x.shape] * 2
    with pytest.raises(ValueError, match=r"dense has the shape \(b, 16, n\)"):
        export.export(jax.jit(product))(x)


def test_explain():
    def explain(x):
        return jflash.explain(x, x, x, is_causal=True)

    many, one, longer = types(["b, 4096, 2, 8", "1, 4096, 2, 8", "b, t, 2, 8"])
    b, report = many.shape[0], explain(one)
    want = f"tiles visited: {b * report.tiles_visited} of {b * report.tiles_total}"
    assert str(explain(many)).endswith(want)
    with pytest.raises(ValueError, match="query has the shape"):
        explain(longer)
