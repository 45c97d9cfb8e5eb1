"""Under `patch`, `jax.nn.dot_product_attention` gives what it gives without, by each argument."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jflash
from jflash._api import jax_nn
from tests.support.meshes import BY_BATCH_AND_HEAD, collectives, mesh_of
from tests.support.oracle import assert_close, draw
from tests.support.with_reference import chance, normal

B, T, S, N, K, H = 2, 40, 24, 4, 2, 16
LOWEST = np.finfo(np.float32).min


def lengths(*counts):
    return np.array(counts, np.int32)


def with_rows(array, filler, *rows):
    array = np.array(array)
    array[..., rows, :] = filler
    return array


def left_padded(filler):
    """A bias that hides the first five keys of one batch row."""
    return np.where(np.arange(S) < lengths(0, 5)[:, None, None, None], filler, 0).astype("float32")


BOTH = lengths(20, 0)
#: The number of queries, and the arguments.
CASES = {
    "plain": (T, {}),
    "causal_with_more_queries": (T, {"is_causal": 1, "scale": -0.3}),
    "causal_with_more_keys": (20, {"is_causal": True, "scale": jnp.array([0.4])}),
    "mask_with_empty_rows": (T, {"mask": with_rows(chance(0.5, B, N, T, S), False, 0, 7, 39)}),
    "mask_of_rank_two": (T, {"mask": chance(0.1, T, S), "is_causal": True}),
    "mask_of_keys": (T, {"mask": np.arange(S) < lengths(9, 0)[:, None, None, None]}),
    "mask_of_queries": (T, {"mask": chance(0.7, N, T, 1)}),
    "mask_of_one_boolean": (T, {"mask": False}),
    "query_lengths": (T, {"query_seq_lengths": lengths(99, 13)}),
    "key_lengths": (T, {"key_value_seq_lengths": lengths(-1, 13)}),
    "lengths_apart": (
        T,
        {"query_seq_lengths": [7, 30], "key_value_seq_lengths": [99, 0], "is_causal": True},
    ),
    "one_array_of_lengths": (
        S,
        {"query_seq_lengths": BOTH, "key_value_seq_lengths": BOTH, "local_window_size": 2},
    ),
    "window_past_the_keys": (T, {"local_window_size": (3, 2)}),
    "window_past_the_lengths": (20, {"local_window_size": 2, "key_value_seq_lengths": [5, 24]}),
    "window_before_its_query": (T, {"local_window_size": (4, -1), "is_causal": True}),
    "window_after_its_query": (20, {"local_window_size": (-6.5, np.inf)}),
    "window_that_is_shut": (20, {"local_window_size": (-1, 5), "is_causal": True}),
    "window_of_arrays": (T, {"local_window_size": jnp.array([5, -2])}),
    "decoding": (1, {"mask": chance(0.5, B, 1, 1, S), "key_value_seq_lengths": [0, 17]}),
    "few_queries": (
        4,
        {"mask": chance(0.4, N, 4, S), "is_causal": True, "query_seq_lengths": [4, 2]},
    ),
    "bias_of_rank_three": (T, {"bias": normal(N, T, S)}),
    "bias_that_is_lowest": (T, {"bias": with_rows(np.zeros((T, S), "float32"), LOWEST, 3)}),
    "bias_below_hidden_keys": (T, {"bias": left_padded(LOWEST), "is_causal": True}),
    "bias_that_hides_the_rest": (T, {"bias": left_padded(-np.inf), "is_causal": True}),
    "bias_in_decoding": (1, {"bias": left_padded(-np.inf), "key_value_seq_lengths": [0, 3]}),
    "everything": (
        T,
        {
            "bias": normal(B, 1, T, S),
            "mask": chance(0.6, B, 1, T, S),
            "scale": 0.2,
            "is_causal": True,
            "local_window_size": [6, 3],
            "query_seq_lengths": [33, 40],
            "key_value_seq_lengths": [24, 11],
            "implementation": "xla",
        },
    ),
}


@pytest.fixture
def each_back_end(each_default):
    jax_nn._attend.clear_cache()
    yield
    jax_nn._attend.clear_cache()


def split(options):
    """The arguments that get gradients, besides the queries, keys and values, and the others."""
    learned = {x: options[x] for x in ("bias", "scale") if np.ndim(options.get(x))}
    return learned, {name: x for name, x in options.items() if name not in learned}


def results(inputs, options):
    """The output, lse and the gradients. lse has a cotangent too, which must have no effect."""
    learned, fixed = split(options)

    def attend(tensors, learned):
        return jax.nn.dot_product_attention(*tensors, **learned, **fixed, return_residual=True)

    def both_passes(inputs, learned):
        (out, lse), pull_back = jax.vjp(attend, inputs[:3], learned)
        return out, lse, pull_back((inputs[3], inputs[4].astype(lse.dtype)))

    return jax.jit(both_passes)(inputs, learned)


def widened(tree):
    return jax.tree.map(lambda x: x.astype(jnp.float32), tree)


def assert_same(got, want, dtype=jnp.float32):
    """The lse of an empty row is too large to set the tolerance, and must be equal."""
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert x.shape == y.shape
        is_usual = np.abs(np.asarray(y, np.float64)) < 1e30
        np.testing.assert_array_equal(
            *(np.where(is_usual, 0, np.asarray(z, np.float64)) for z in (x, y.astype(x.dtype)))
        )
        assert_close(*(np.where(is_usual, np.asarray(z, np.float64), 0) for z in (x, y)), dtype)


@pytest.mark.usefixtures("each_back_end")
@pytest.mark.parametrize("name", CASES)
def test_case(dtype, name):
    queries, options = CASES[name]
    inputs = draw(dtype, B, queries, S, N, K, H)
    want = results(widened(inputs), options)
    with jflash.patch():
        got = results(inputs, options)
    assert got[0].dtype == got[1].dtype == dtype
    assert_same(got, want, dtype)


def assert_kept(function, *arguments, dtype=jnp.float32):
    want = jax.jit(function)(*arguments)
    with jflash.patch():
        traced = jax.jit(function).trace(*arguments)
    assert "jflash_kernel" in str(traced.jaxpr)
    got = traced.lower().compile()(*arguments)
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, want)
    assert_same(got, want, dtype)


def attend(*arguments, **options):
    return jax.nn.dot_product_attention(*arguments, **options, return_residual=True)


def test_a_row_of_nothing_but_minus_infinity_is_nan():
    bias = with_rows(np.zeros((T, S), "float32"), -np.inf, 3)
    assert_kept(attend, *draw(jnp.float32, B, T, S, N, K, H)[:3], bias)


@pytest.mark.parametrize("bias", [np.arange(S), chance(0.5, S), 2], ids=["int", "bool", "number"])
def test_a_bias_of_any_dtype(bias):
    assert_kept(functools.partial(attend, bias=bias), *draw(jnp.float32, 1, 8, S, N, K, H)[:3])


@pytest.mark.parametrize("ranks", [(3, 3, 3), (4, 3, 3), (3, 4, 3), (2, 2, 2)], ids=str)
def test_inputs_without_a_batch(ranks):
    tensors = draw(jnp.float32, 1, 1, 1 if 2 in ranks else S, N, K, H)[:3]
    tensors = [x.reshape(x.shape[-rank:]) for x, rank in zip(tensors, ranks, strict=True)]
    assert_kept(functools.partial(attend, key_value_seq_lengths=[5]), *tensors)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_dtypes(dtype):
    """`jax.nn` has a softmax in float32, and on a CPU no product of float16 under `jax.jit`."""
    mask = CASES["mask_with_empty_rows"][1]["mask"]
    with jax.enable_x64(dtype == "float64"):
        tensors = draw(jnp.dtype(dtype), B, T, S, N, K, H)[:3]
        want = attend(*tensors, mask=mask)
        with jflash.patch():
            got = attend(*tensors, mask=mask)
        assert [x.dtype for x in got] == [x.dtype for x in want] == [dtype, dtype]
        assert_same(got, want, jnp.dtype("float32" if dtype == "float64" else dtype))


@pytest.mark.parametrize("name", ["mask_with_empty_rows", "decoding", "bias_that_hides_the_rest"])
def test_tangents(name):
    queries, options = CASES[name]
    tensors, tangents = (draw(jnp.float32, B, queries, S, N, K, H, seed=x)[:3] for x in (0, 1))
    assert_kept(functools.partial(jax.jvp, functools.partial(attend, **options)), tensors, tangents)


def test_the_tangent_of_a_gradient():
    options = CASES["window_past_the_keys"][1]
    tensors, tangents = (draw(jnp.float32, B, T, S, N, K, H, seed=x)[:3] for x in (0, 1))
    gradient = jax.grad(lambda *x: jnp.sin(attend(*x, **options)[0]).sum(), (0, 1, 2))
    assert_kept(functools.partial(jax.jvp, gradient), tensors, tangents)


def test_a_gradient_of_scanned_and_mapped_layers_with_remat():
    query, key, value, *_ = draw(jnp.float32, B, T, S, N, K, H)

    @jax.checkpoint
    def layer(x, mask):
        return jax.vmap(jax.nn.dot_product_attention)(x, key, value, None, mask), None

    def loss(x, masks):
        return jnp.sin(jax.lax.scan(layer, x, masks)[0]).sum()

    assert_kept(jax.grad(loss), query, chance(0.1, 3, B, T, S))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("name", ["lengths_apart", "decoding", "bias_that_hides_the_rest"])
def test_sharded_rows_and_heads_are_not_gathered(name, kind):
    queries, options = CASES[name]
    inputs = draw(jnp.float32, B, queries, S, N, K, H)
    sharded = jax.device_put(inputs, NamedSharding(mesh_of(kind), BY_BATCH_AND_HEAD))
    function = jax.jit(lambda inputs: results(inputs, options)[2][0])
    with jflash.patch(), jax.set_mesh(mesh_of(kind)):
        compiled = function.lower(sharded).compile()
        got = compiled(sharded)
    assert_same(jax.device_get(got), function(inputs))
    assert collectives(compiled) <= ({"all-reduce"} if "bias" in options else set())


def test_inside_shard_map():
    inputs = draw(jnp.float32, B, T, S, N, K, H)
    specs = (BY_BATCH_AND_HEAD,) * 3 + (P("data"),) * 2
    function = jax.shard_map(attend, mesh=mesh_of(), in_specs=specs, out_specs=BY_BATCH_AND_HEAD)
    assert_kept(function, *inputs[:3], left_padded(-np.inf), chance(0.1, B, 1, T, S))


@pytest.mark.parametrize("name", ["lengths_apart", "few_queries", "bias_below_hidden_keys"])
def test_jaxs_strictest_settings(name):
    queries, options = CASES[name]
    tensors = draw(jnp.bfloat16, B, queries, S, N, K, H)[:3]
    options = options | {"bias": left_padded(LOWEST)} if "bias" in options else options
    strict = jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise")
    with jflash.patch(), strict[0], strict[1], jax.debug_nans(True), jax.debug_infs(True):
        assert np.isfinite(np.asarray(attend(*tensors, **options)[0], np.float32)).all()


def test_new_values_do_not_recompile(compiles):
    tensors = draw(jnp.float32, B, T, S, N, K, H)[:3]

    def call(x):
        arrays = {"local_window_size": jnp.array([x, x]), "scale": jnp.array(x / 9)}
        return lambda: attend(*tensors, **arrays, key_value_seq_lengths=lengths(x, x))

    with jflash.patch():
        assert compiles(call(3))
        assert not compiles(call(4))


@pytest.mark.parametrize("bias", [None, 0.0], ids=["no_bias", "bias"])
def test_memory_is_linear(bias):
    def temporary_bytes(T):
        x = jax.ShapeDtypeStruct((1, T, 1, H), jnp.float32)
        options = {"bias": bias, "is_causal": True, "key_value_seq_lengths": [9]}
        gradient = jax.jit(jax.grad(lambda *x: attend(*x, **options)[0].sum(), (0, 1, 2)))
        return gradient.lower(x, x, x).compile().memory_analysis().temp_size_in_bytes

    with jflash.patch():
        assert temporary_bytes(2**16) < 2**32 / 16


X = np.ones((B, 8, N, H), np.float32)
WRONG = {
    "five_axes": {"query": X[None]},
    "no_value": {"value": None},
    "value_of_another_size": {"value": X[..., :8]},
    "query_of_another_dtype": {"query": X.astype(np.float16)},
    "heads_that_do_not_divide": {"query": X[:, :, :3]},
    "mask_of_floats": {"mask": np.ones((8, 8), np.float32)},
    "mask_of_another_shape": {"mask": np.ones((8, 7), bool)},
    "bias_of_five_axes": {"bias": np.ones((1,) * 5)},
    "lengths_of_floats": {"query_seq_lengths": [1.0, 2.0]},
    "one_length_for_all": {"key_value_seq_lengths": 3},
    "window_of_three_sides": {"local_window_size": (1, 2, 3)},
    "implementation": {"implementation": "triton"},
    "an_option_of_jflash": {"segment_ids": np.ones((B, 8), int)},
}


@pytest.mark.parametrize("name", WRONG)
def test_errors_are_jaxs_own(name):
    arguments = {"query": X, "key": X, "value": X} | WRONG[name]
    with pytest.raises((TypeError, ValueError)) as own:
        jax.nn.dot_product_attention(**arguments)
    with jflash.patch(), pytest.raises(own.type) as patched:
        jax.nn.dot_product_attention(**arguments)
    assert str(patched.value) == str(own.value)


def test_cudnn_is_taken_on_any_device():
    with jflash.patch():
        out = jax.nn.dot_product_attention(X, X, X, implementation="cudnn")
    assert_close(out, X, jnp.float32)


@pytest.mark.parametrize("shape", [(0, 8, N, H), (B, 0, N, H)], ids=str)
def test_empty_arrays(shape):
    x = np.ones(shape, np.float32)
    with jflash.patch():
        assert [y.shape for y in attend(x, x, x)] == [shape, shape[:3]]


def test_what_no_back_end_takes_is_left_to_jax():
    query, key, value, *_ = draw(jnp.float32, B, 8, 8, N, N, H)
    by_key = np.linspace(0, 1, 8)
    want = attend(query, key, value, scale=by_key)
    with jflash.patch(), pytest.warns(UserWarning, match="scale has the shape"):
        assert_same(attend(query, key, value, scale=by_key), want)
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"b, t, {N}, {H}"), jnp.float32)
    with jflash.patch(), warnings.catch_warnings(action="error"):
        assert jax.eval_shape(attend, x, x, x)[0].shape == x.shape
    with jflash.patch(), pytest.warns(UserWarning, match="symbolic"):
        jax.export.export(jax.jit(jax.grad(lambda x: attend(x, x, x)[0].sum())))(x)
    with jflash.patch(), pytest.warns(UserWarning, match="symbolic"):
        exported = jax.export.export(jax.jit(attend))(x, x, x)
    assert_same(exported.call(query, key, value), attend(query, key, value))


def test_a_symbolic_batch_reaches_the_kernels():
    inputs = draw(jnp.float32, B, T, T, N, N, H)[:3]
    function = functools.partial(attend, mask=chance(0.05, T, T))
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"b, {T}, {N}, {H}"), jnp.float32)
    with jflash.patch():
        assert "jflash_kernel" in str(jax.jit(function).trace(x, x, x).jaxpr)
        exported = jax.export.export(jax.jit(function))(x, x, x)
    assert_same(exported.call(*inputs), function(*inputs))
