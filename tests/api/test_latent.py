"""`value=None` with `value_size`: the values are the keys' first columns."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jflash
from jflash._backends.base import Device
from jflash._dispatch import devices
from jflash._selfcheck.reference import reference
from tests.support import oracle
from tests.support.embedded import programs
from tests.support.meshes import collectives, mesh_of
from tests.support.paged_cases import E4M3, left, terms
from tests.support.sequences import CALLS
from tests.support.wide_cases import (
    LATENT_CASES,
    WIDE_CASES,
    draw_latent,
    in_8_bits,
    latent_case,
)
from tests.support.with_reference import normal

ROWS = dict(queries=(70, 9), keys=(150, 40), N=4)
SMALL = ROWS | dict(H=24, Hv=16)


@pytest.mark.parametrize("name", LATENT_CASES)
@pytest.mark.parametrize("call", CALLS)
def test_case(call, name, implementation, dtype):
    latent_case(name, dtype).check(implementation, call)


@pytest.mark.parametrize("name", ["ragged_every_term_576_512", "ragged_every_mask_264_72"])
def test_every_mask_and_term(name, implementation, dtype):
    shape, options = WIDE_CASES[name]
    inputs = oracle.with_padding(oracle.draw(dtype, **shape), np.nan, **options)
    given = options | {"mask": options["mask"].mask, "value_size": shape["Hv"]}
    attend = jax.jit(functools.partial(oracle.attend, implementation=implementation, **given))
    results = attend(inputs.query, inputs.key, None, *oracle.learned(options))
    oracle.assert_accurate(
        results, inputs._replace(value=inputs.key[..., : shape["Hv"]]), **options
    )


def exact_gradients(drawn):
    """The latent's is dK, with dV added to its first columns."""
    exact = reference(*drawn.inputs, **drawn.as_batch_rows)
    exact.d_key[..., : exact.d_value.shape[-1]] += exact.d_value
    return {"query": exact.d_query, "key": exact.d_key} | exact.d_terms


@pytest.mark.parametrize(
    ("program", "mode"),
    [
        ("layers", "grad_outside"),
        ("named_remat", "grad_outside"),
        ("vmap", "grad_outside"),
        ("in_place", "grad_inside"),
    ],
)
def test_gradients(program, mode, implementation, dtype):
    """With NaN in the slots that no query sees."""
    drawn = [draw_latent(dtype, terms(4) | left(50), **ROWS, seed=seed) for seed in range(2)]
    attend = drawn[0].function("attention", implementation)

    def arguments(each):
        fixed = each.dense().arrays | {x: each.options[x] for x in ("alibi_slopes", "sinks")}
        learned = {x: fixed.pop(x) for x in ("query", "key", "alibi_slopes", "sinks")}
        return (learned,), each.inputs[3:], fixed

    function = programs.embed(lambda learned, fixed, _: attend(learned[0] | fixed), program, mode)
    found = programs.run(function, (*programs.stack(map(arguments, drawn)), ()))
    for each, (*results, gradients) in zip(drawn, found, strict=True):
        each.assert_accurate(results)
        oracle.assert_close(gradients, exact_gradients(each), dtype)


def test_the_gradient_of_a_scale_of_8_bits(implementation, dtype):
    drawn = draw_latent(dtype, left(50), **ROWS, **in_8_bits(E4M3, "bsk"))
    arrays, attend = drawn.dense().arrays, drawn.function("attention", implementation)

    @jax.jit
    def gradient(arrays, cotangents):
        _, pull_back = jax.vjp(lambda x: attend(arrays | {"key_scale": x}), arrays["key_scale"])
        return pull_back(cotangents)

    want = (exact_gradients(drawn)["key"] * drawn.key.numbers.astype(np.float64)).sum(-1)
    oracle.assert_close(gradient(arrays, drawn.inputs[3:]), want, dtype)


def test_the_gradient_in_packed_sequences():
    drawn = draw_latent(jnp.float32, **SMALL | {"queries": (70,), "keys": (150,)}, padding=0)
    arrays, attend = drawn.packed().arrays, drawn.function("attention_varlen", "xla")
    _, pull_back = jax.vjp(lambda x: attend(arrays | {"key": x}), arrays["key"])
    (got,) = pull_back(tuple(x[0] for x in drawn.inputs[3:]))
    want = np.pad(exact_gradients(drawn)["key"][0], ((0, 5), (0, 0), (0, 0)))
    oracle.assert_close(got, want, jnp.float32)


def test_tangents_and_second_derivatives():
    """Against central differences of the reference and of its gradient."""
    query, latent, _, d_out, _ = oracle.draw(jnp.float32, T=20, K=1, H=24, Hv=16)
    step = oracle.draw(jnp.float32, T=20, K=1, H=24, seed=1).key

    def exact(size):
        moved = latent + size * step.astype(np.float64)
        found = reference(query, moved, moved[..., :16], d_out, is_causal=True)
        found.d_key[..., :16] += found.d_value
        return found.out, found.d_key

    tangent, curvature = ((a - b) / 2e-5 for a, b in zip(exact(1e-5), exact(-1e-5), strict=True))

    def attend(latent, **options):
        return jflash.attention(query, latent, None, value_size=16, is_causal=True, **options)

    def slope(latent):
        return (jax.vjp(attend, latent)[1](d_out)[0] * step).sum()

    _, got = jax.jvp(functools.partial(attend, forward_mode=True), [latent], [step])
    oracle.assert_close(got, tangent, jnp.float32)
    oracle.assert_close(jax.jit(jax.grad(slope))(latent), curvature, jnp.float32)
    with pytest.raises(TypeError, match="forward_mode"):
        jax.jvp(attend, [latent], [step])


@pytest.mark.parametrize("program", ["layers", "vmap"])
def test_layers_with_pools_of_their_own(program, implementation, dtype):
    drawn = [draw_latent(dtype, keys=(700, 1, 33), N=16, seed=seed) for seed in range(2)]
    attend = drawn[0].function("paged_attention", implementation)
    function = programs.embed(lambda arrays, *_: attend(arrays), program, "inference")
    arrays = programs.stack(x.paged().arrays for x in drawn)
    for each, results in zip(drawn, programs.run(function, (arrays, (), (), ())), strict=True):
        each.assert_accurate(map(each.paged().rows, results))


def shaped(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, dtype)


def decoding(call, stored, N=16, **options):
    """A step on 64 sequences of 8,192 tokens: a function, and the shapes of its arguments."""
    is_paged = call == "paged_attention"
    latent = shaped(stored, *((2**13, 64) if is_paged else (64, 2**13)), 1, 576)
    arrays = {
        "query": shaped(jnp.bfloat16, *((64,) if is_paged else (64, 1)), N, 576),
        "key_value_seq_lengths": shaped(jnp.int32, 64),
        "key_scale": shaped(jnp.float32, *latent.shape[:3]) if latent.dtype.itemsize == 1 else None,
    }
    if is_paged:
        table = shaped(jnp.int32, 64, 128)
        arrays |= {"key_pages": latent, "value_pages": None, "page_table": table}
    else:
        arrays |= {"key": latent, "value": None}
    return jax.jit(lambda x: getattr(jflash, call)(**x, value_size=512, **options)), arrays


def assert_no_copy(compiled):
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes // 4


@pytest.mark.parametrize("stored", ["bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize("call", ["attention", "paged_attention"])
def test_decoding_copies_no_cache(call, stored, implementation):
    function, arrays = decoding(call, stored, implementation=implementation)
    assert_no_copy(function.lower(arrays).compile())


def test_xlas_steps_for_a_gpu_gather_only_a_part_of_the_cache(monkeypatch):
    monkeypatch.setattr(devices, "device_of", lambda _: Device("gpu", "Tesla T4", 75))
    function, arrays = decoding("attention", "bfloat16", implementation="xla")
    assert_no_copy(function.lower(arrays).compile())


HEADS = "data", "model"


def placed(arrays, mesh, specs):
    def place(name, x):
        sharding = NamedSharding(mesh, specs.get(name, P()))
        is_abstract = isinstance(x, jax.ShapeDtypeStruct)
        return x.update(sharding=sharding) if is_abstract else jax.device_put(x, sharding)

    return {name: x if x is None else place(name, x) for name, x in arrays.items()}


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda x: x.name)
def test_sharded_query_heads_read_one_pool_in_place(kind):
    mesh, specs = mesh_of(kind), {"query": P(None, HEADS)}
    function, shapes = decoding("paged_attention", "bfloat16", N=64)
    compiled = function.lower(placed(shapes, mesh, specs)).compile()
    assert_no_copy(compiled)
    assert not collectives(compiled)

    drawn = draw_latent(jnp.float32, terms(4), **SMALL, **in_8_bits(E4M3, "bsk"))
    arguments = drawn.paged()
    attend = jax.jit(drawn.function("paged_attention", "xla"))
    results = attend(placed(arguments.arrays, mesh, specs))
    assert results[0].sharding.is_equivalent_to(NamedSharding(mesh, specs["query"]), 3)
    drawn.assert_accurate(map(arguments.rows, results))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda x: x.name)
def test_the_gradient_sums_over_sharded_heads(kind):
    drawn = draw_latent(jnp.float32, **SMALL)
    by_head = P("data", None, "model")
    specs = {"query": by_head, "key": P("data"), "d_out": by_head, "d_lse": by_head}
    cotangents = {"d_out": drawn.inputs.d_out, "d_lse": drawn.inputs.d_lse}
    attend = drawn.function("attention", "xla")

    @jax.jit
    def gradient(arrays):
        cotangents = arrays.pop("d_out"), arrays.pop("d_lse")
        return jax.vjp(lambda x: attend(arrays | {"key": x}), arrays["key"])[1](cotangents)

    got = gradient(placed(drawn.dense().arrays | cotangents, mesh_of(kind), specs))
    oracle.assert_close(got, exact_gradients(drawn)["key"], jnp.float32)


def test_sharded_float16_with_a_traced_scale():
    drawn = draw_latent(jnp.float16, {"scale": np.float32(0.3)}, **SMALL)
    arrays = drawn.dense().arrays | {"scale": np.float32(0.3)}
    arrays = placed(arrays, mesh_of(), {"query": P("data", None, "model")})
    drawn.assert_accurate(jax.jit(drawn.function("attention", "xla"))(arrays))


@pytest.mark.parametrize("call", ["attention", "paged_attention"])
def test_export(call, implementation, dtype):
    if implementation == "triton":
        pytest.skip("the Triton back end cannot be exported")
    drawn = draw_latent(dtype, **ROWS)
    arguments = drawn.arguments(call)
    exported = jax.export.export(jax.jit(drawn.function(call, implementation)))(arguments.arrays)
    drawn.assert_accurate(map(arguments.rows, exported.call(arguments.arrays)))


def test_an_export_for_any_batch_size():
    query, latent, _, d_out, _ = oracle.draw(jnp.float32, B=3, T=5, S=20, K=1, H=24, Hv=16)
    (B,) = jax.export.symbolic_shape("B")
    attend = jax.jit(lambda query, latent: jflash.attention(query, latent, None, value_size=16))
    shapes = (shaped(x.dtype, B, *x.shape[1:]) for x in (query, latent))
    got = jax.export.export(attend)(*shapes).call(query, latent)
    oracle.assert_close(got, reference(query, latent, latent[..., :16], d_out).out, jnp.float32)


def test_explain():
    query, latent = shaped(jnp.bfloat16, 2, 4096, 16, 576), shaped(jnp.bfloat16, 2, 4096, 1, 576)
    report = jflash.explain(query, latent, None, value_size=512, is_causal=True)
    assert 0.5 <= report.tiles_visited / report.tiles_total < 0.7


X = np.arange(2 * 9 * 8, dtype=np.float32).reshape(2, 9, 1, 8) / 100
#: Each takes the key, the value and options.
FUNCTIONS = {
    "attention": lambda key, value, **x: jflash.attention(X, key, value, **x),
    "explain": lambda key, value, **x: jflash.explain(X, key, value, **x),
    "attention_varlen": lambda key, value, **x: jflash.attention_varlen(
        X[0], key[0], value if value is None else value[0], [0, 9], **x
    ),
    "paged_attention": lambda key, value, **x: jflash.paged_attention(
        X[:, 0], key, value, [[0], [1]], [9, 9], **x
    ),
}


@pytest.mark.parametrize("size", [np.int64(3), np.uint8(8), 0])
def test_sizes_as_users_write_them(size):
    want = reference(X, X, X[..., :size], X[..., :size]).out
    oracle.assert_close(jflash.attention(X, X, None, value_size=size), want, jnp.float32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"value_size": None}, TypeError, r"value(_pages)? must be .* got None.* value_size"),
        ({"value": X}, TypeError, r"value_size .* value(_pages)? must be None"),
        ({"value_size": 9}, ValueError, "value_size must lie between 0 and 8, got 9"),
        ({"value_size": -1}, ValueError, "value_size must lie between 0 and 8, got -1"),
        *[({"value_size": x}, TypeError, "value_size must be an int") for x in (True, 4.0, "4")],
        ({"key": X.astype(np.int8), "value_scale": 0.5}, TypeError, "give no value_scale"),
        ({"key": X.astype(np.int8), "key_scale": np.ones(5)}, ValueError, "key_scale must broad"),
        ({"key_scale": 0.5}, TypeError, "key_scale is for float8"),
        ({"key": X[..., :6]}, ValueError, "must have query's head size"),
        ({"key": X.astype(np.float16)}, TypeError, "must have query's dtype"),
        ({"key": X.repeat(2, 2)}, ValueError, "query's heads must be a multiple"),
        ({"key": X[0, 0]}, ValueError, r"key(_pages)? must be \["),
    ],
)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_bad_argument(function, changes, error, message):
    with pytest.raises(error, match=message):
        FUNCTIONS[function](**{"key": X, "value": None, "value_size": 4} | changes)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_value_size_must_be_static(function):
    with pytest.raises(TypeError, match="value_size must be static"):
        jax.jit(lambda size: FUNCTIONS[function](X, None, value_size=size))(4)


@pytest.mark.parametrize(("value", "size"), [(None, 4), (None, None), (X, 4)])
def test_a_ring_refuses_it(value, size):
    def ring(x):
        return jflash.ring_attention(x, x, value, axis_name="data", value_size=size)

    with pytest.raises(TypeError, match="ring_attention takes no value_size"):
        jax.shard_map(ring, mesh=mesh_of(), in_specs=P(), out_specs=P())(X)


def test_the_layers_refuse_it():
    nnx = pytest.importorskip("flax.nnx")
    x = X[:, :, 0]
    calls = [
        lambda: jflash.nn.linen.attention_fn(value_size=4),
        lambda: jflash.nn.linen.MultiHeadAttention(2).init(jax.random.key(0), x, value_size=4),
        lambda: jflash.nn.nnx.MultiHeadAttention(2, 8, rngs=nnx.Rngs(0), value_size=4),
        lambda: jflash.nn.nnx.MultiHeadAttention(2, 8, rngs=nnx.Rngs(0))(x, value_size=4),
    ]
    for call in calls:
        with pytest.raises(TypeError, match="value_size"):
            call()


def test_a_function_in_flaxs_layer_may_use_it_while_decoding():
    """It does not depend on the position, which Flax's layer keeps to itself."""
    nn = pytest.importorskip("flax.linen")
    x, causal = X[:1, :3, 0], np.tri(3, dtype=bool)

    def shared(query, key, value, mask):
        return jflash.attention(query, key, None, mask=mask != 0, value_size=4)

    layer = nn.MultiHeadAttention(2, attention_fn=shared, decode=True)
    variables = layer.init(jax.random.key(0), x, mask=causal)
    want = layer.clone(decode=False).apply(variables, x, mask=causal)
    for t in range(3):
        got, changed = layer.apply(variables, x[:, t : t + 1], mutable="cache")
        variables |= changed
        oracle.assert_close(got, want[:, t : t + 1], jnp.float32)


@pytest.mark.parametrize("T", [1, 70])
def test_a_bias_in_16_bits(T, implementation):
    query, latent, *_ = inputs = oracle.draw(jnp.float16, T=T, S=600, N=4, K=1, H=576, Hv=512)
    bias = normal(1, 4, T, 600, dtype=np.float16)
    options = {"value_size": 512, "return_residual": True, "implementation": implementation}
    results = jflash.attention(query, latent, None, bias, **options)
    oracle.assert_accurate(results, inputs._replace(value=latent[..., :512]), bias=bias)
