"""Tokens that are sharded under plain `jax.jit` share the work."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jflash
from jflash._jax import kernel_call
from tests.support import by_token, logits, oracle, processes, term_cases, varlen, with_reference
from tests.support.by_token import BY_TOKEN, EXCHANGE, HALVES, KINDS, check, placed
from tests.support.cases import ints
from tests.support.derivatives import oracle as derivative_oracle
from tests.support.derivatives import ways
from tests.support.meshes import collectives, mesh_of
from tests.support.oracle import assert_accurate, assert_close, draw, with_gradients
from tests.support.sharded_calls import is_striped
from tests.support.traffic import bytes_sent
from tests.support.with_reference import chance, normal

EXPLICIT = KINDS[1]
PROGRAMS = "tests.support.token_process"
#: Shapes that take each way on four devices, and its collectives.
ROUTES = {
    "heads": (dict(B=2, N=8, K=4), EXCHANGE),
    "rows": (dict(B=4, N=2, K=1), EXCHANGE),
    "queries": (dict(B=2, N=6, K=3), HALVES),
}


def small(**shape):
    return draw(jnp.float32, **{"T": 48, "H": 8} | shape)


def test_eight_devices_match_one():
    assert processes.on_eight_devices(PROGRAMS, "results").count("8 devices: accurate") == 4


def test_keys_whose_mesh_axes_cross_those_of_the_queries():
    assert processes.on_eight_devices(PROGRAMS, "crossed").count("crossed: accurate") == 2


def test_each_of_eight_devices_has_an_eighth_of_the_causal_tiles():
    lines = processes.on_eight_devices(PROGRAMS, "tiles").splitlines()[-6:]
    shares = np.loadtxt(lines)
    assert shares.shape == (6, 8)
    np.testing.assert_allclose(shares, 1 / 8, rtol=0.1)


def test_across_two_processes():
    for printed in processes.in_two_processes(PROGRAMS):
        assert printed.count("2 of 4 devices: accurate") == 2


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("route", ROUTES)
def test_masks_terms_and_lengths_at_once(route, kind):
    shape, wanted = ROUTES[route]
    B, N, K = shape.values()
    layout = with_reference.blocks(chance(0.5, B, K, 8, 8), (6, 7))
    options = term_cases.everything(B, N, 48, 56) | {
        "mask": with_reference.causal() & (layout | with_reference.function(is_striped)),
        "segment_ids": tuple(
            np.arange(x, dtype=np.int32) // 30 * np.ones((B, 1), np.int32) for x in (48, 56)
        ),
        "query_offset": ints(8, -3, 0, 5)[:B],
        "query_seq_lengths": ints(48, 20, 0, 41)[:B],
        "key_value_seq_lengths": ints(50, 56, 9, 1)[:B],
    }
    _, compiled = check(small(S=56, **shape), mesh_of(kind), **options)
    assert collectives(compiled) >= wanted


@pytest.mark.parametrize(
    "options",
    [
        {"mask": with_reference.blocks(chance(0.5, 10, 7), (5, 7))},
        {"mask": with_reference.selected(with_reference.random_indices(6, 2, 16, 3), (3, 8))},
        {"mask": ~with_reference.selected(with_reference.random_indices(6, 3, 3), (16, 8))},
        {
            "mask": with_reference.selected(with_reference.random_indices(12, 48, 5), (1, 4))
            & with_reference.bare(chance(0.8, 48, 48))
        },
        {"mask": with_reference.neighborhood((6, 8), 3)},
        {"mask": with_reference.causal() | with_reference.prefix(ints(20))},
        {"mask": with_reference.bare(chance(0.5, 2, 48, 48))},
        {"mask": with_reference.bare(chance(0.7, 48, 1)), "bias": normal(1, 2, 48, 1)},
        {"local_window_size": (7, 2), "bias": normal(1, 1, 1, 48)},
        {"score_mod": term_cases.by_distance(1, 2), "query_seq_lengths": ints(31)},
    ],
    ids=[
        "blocks",
        "selected",
        "not selected",
        "selected and booleans",
        "neighbourhood",
        "prefix",
        "booleans",
        "by query",
        "window",
        "by distance",
    ],
)
def test_a_device_takes_its_queries_part_of_each_mask(options):
    _, compiled = check(small(), mesh_of(EXPLICIT), **options)
    assert collectives(compiled) >= HALVES


@pytest.mark.parametrize(("T", "S"), [(44, 44), (4, 48), (48, 13)])
def test_any_number_of_tokens_on_a_device(T, S):
    """An odd one, a single query, and keys that every device holds."""
    key_spec = P() if S % 4 else BY_TOKEN
    mask = with_reference.causal() & with_reference.blocks(chance(0.8, T // 2, S), (2, 1))
    _, compiled = check(small(T=T, S=S), mesh_of(), key_spec=key_spec, mask=mask, query_offset=3)
    assert ("reduce-scatter" if S % 4 == 0 else "all-reduce") in collectives(compiled)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("spec", "shape", "wanted"),
    [
        (P("data", "model"), dict(B=2, N=4, K=2), EXCHANGE),
        (P("data", "model"), dict(B=4, N=3), EXCHANGE),
        (P(None, "model", "data"), dict(N=8, K=4), EXCHANGE),
        (P(None, "data", "model"), dict(N=6, K=2), HALVES),
        (P(None, "data", "model"), dict(N=2, K=1), HALVES | {"all-reduce"}),
    ],
    ids=["rows, heads", "rows, rows", "heads, heads", "heads, queries", "one key head"],
)
def test_beside_sharded_rows_and_heads(spec, shape, wanted, kind):
    key_spec = P(*spec[:2]) if shape.get("K") == 1 else spec
    options = term_cases.dropout(0.2) | {"is_causal": True}
    _, compiled = check(small(**shape), mesh_of(kind), spec, key_spec, **options)
    assert collectives(compiled) == wanted


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("N", [4, 2])
def test_under_vmap_scan_and_remat(N, kind):
    def layer(x, bias):
        attend = functools.partial(
            jflash.attention, bias=bias, is_causal=True, implementation="xla"
        )
        return x + jax.vmap(attend, (0, None, 0))(x, x[0], x), None

    @jax.jit
    @functools.partial(jax.grad, argnums=(0, 1), has_aux=True)
    def loss(x, biases):
        out, _ = jax.lax.scan(jax.checkpoint(layer), x, biases)
        return jnp.sin(out).sum(), out

    x, biases = normal(3, 1, 24, N, 8), normal(2, N, 24, 24)
    sharded = placed(x, mesh_of(kind), P(None, *BY_TOKEN))
    compiled = loss.lower(sharded, biases).compile()
    assert collectives(compiled) >= (EXCHANGE if N == 4 else HALVES)
    assert_close(compiled(sharded, biases), loss(x, biases), jnp.float32)


@pytest.mark.parametrize("N", [4, 2])
@pytest.mark.parametrize("way", ways.WAYS.values(), ids=ways.WAYS)
def test_tangents_and_second_derivatives(way, N):
    options = {"is_causal": True, "bias": normal(1, N, 24, 24), "sinks": normal(N)}
    inputs = draw(jnp.bfloat16, T=24, N=N, H=8)
    sample = derivative_oracle.sample(way, inputs, options)
    function, arguments = derivative_oracle.program(sample, implementation="xla")
    mesh = mesh_of(EXPLICIT)
    arguments = jax.tree.map(lambda x: placed(x, mesh) if x.shape[:2] == (1, 24) else x, arguments)
    compiled = function.lower(*arguments).compile()
    derivative_oracle.assert_accurate(compiled(*arguments), sample)
    assert ("all-to-all" if N == 4 else "collective-permute") in collectives(compiled)


ON_ANY_BACK_END = {
    "causal": {"is_causal": True, "query_seq_lengths": ints(500), "sinks": normal(4)},
    "terms": term_cases.everything(1, 4, 640, 640) | {"mask": with_reference.function(is_striped)},
    "by distance": {"score_mod": term_cases.t5(4), "is_causal": True},
    "selected": {
        "mask": with_reference.selected(with_reference.random_indices(40, 2, 640, 3), (1, 16))
    },
}


@pytest.mark.parametrize("options", ON_ANY_BACK_END.values(), ids=ON_ANY_BACK_END)
def test_each_back_end_runs_the_devices_queries_in_turn(options, implementation, monkeypatch):
    monkeypatch.setattr(kernel_call, "on_shares", by_token.in_turn)
    oracle.check(draw(jnp.bfloat16, T=640, N=4, K=2, H=64), implementation, **options)


def test_so_it_does_for_second_derivatives(implementation, monkeypatch):
    monkeypatch.setattr(kernel_call, "on_shares", by_token.in_turn)
    inputs = draw(jnp.bfloat16, T=640, N=4, K=2, H=64)
    sample = derivative_oracle.sample(ways.forward_over_reverse, inputs, {"is_causal": True})
    derivative_oracle.check(sample, implementation)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("N", [4, 2])
def test_the_largest_logits_and_the_weights(N, kind):
    inputs, options = small(N=N), {"is_causal": True, "bias": normal(N, 48, 48)}

    @jax.jit
    def both(query, key, value):
        largest = jflash.attention(query, key, value, return_max_logits=True, **options)[1]
        return largest, jflash.weights(query, key, **options)

    largest, weights = both(*placed(inputs[:3], mesh_of(kind)))
    logits.assert_largest(largest, logits.logits(inputs, **options).max((2, 3)))
    assert_close(weights, logits.weights(inputs, **options), jnp.float32)


def test_a_third_derivative():
    def loss(x):
        return jnp.sin(jflash.attention(x, x, x, is_causal=True, implementation="xla")).sum()

    def of_gradient(function):
        return lambda x: jnp.sin(jax.grad(function)(x)).sum()

    third, x = jax.jit(jax.grad(of_gradient(of_gradient(loss)))), normal(1, 8, 1, 4) / 2
    assert_close(third(placed(x, mesh_of(EXPLICIT))), third(x), jnp.float32)


def test_parts_of_the_keys_gradients_are_summed_unrounded():
    """All queries are alike, and the devices' large parts of dV nearly cancel."""
    inputs = draw(jnp.bfloat16, T=48, N=1, H=8)
    inputs.query[:] = inputs.query[:, :1]
    inputs.d_out[:, :24] *= 64
    inputs.d_out[:, 24:] = -np.roll(inputs.d_out[:, :24], 3, 1)
    inputs.d_out[:, 0] += 2
    got, _ = by_token.run(inputs, mesh_of(), implementation="xla")
    assert_close(got[4], oracle.run(inputs, implementation="xla")[4], jnp.bfloat16)


@pytest.mark.parametrize("N", [4, 2])
def test_a_batch_invariant_call_has_one_devices_bits(N):
    inputs = draw(jnp.bfloat16, T=304, N=N)[:3]
    options = {"is_causal": True, "batch_invariant": True, "implementation": "xla"}
    attend = jax.jit(functools.partial(jflash.attention, **options))
    np.testing.assert_array_equal(attend(*placed(inputs, mesh_of())), attend(*inputs))


def test_a_wrong_traced_length_spoils_its_own_row():
    inputs = small(B=2)
    results, _ = by_token.run(inputs, mesh_of(), query_seq_lengths=ints(49, 30))
    for x in map(np.asarray, results):
        assert np.isnan(x[0]).all()
        assert not np.isnan(x[1]).any()


@pytest.mark.parametrize("kind", KINDS)
def test_a_cache_that_is_sharded_by_token_is_exchanged(kind):
    """Only the output is gathered."""
    inputs, mesh = small(T=1, S=256, N=8, K=4), mesh_of(kind)
    options = {"key_value_seq_lengths": ints(200)}
    attend = jax.jit(functools.partial(oracle.attend, implementation="xla", **options))
    arrays = inputs.query, *placed(inputs[1:3], mesh)
    compiled = attend.lower(*arrays).compile()
    assert_accurate(compiled(*arrays), inputs, **options)
    sent = bytes_sent(compiled, 4)
    assert sent["all-to-all"] == 2 * inputs.key.nbytes / 4 * 3 / 4
    assert sent.get("all-gather", 0) <= 2 * inputs.query.nbytes


@pytest.mark.parametrize(
    ("N", "K", "wanted"),
    [(4, 4, EXCHANGE), (4, 2, EXCHANGE | {"all-gather"}), (3, 3, {"all-gather"})],
)
def test_packed_sequences_share_their_heads_or_are_gathered(N, K, wanted):
    inputs, starts = small(N=N, K=K), ints(0, 5, 30, 44)
    options = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "is_causal": True}
    function = jax.jit(
        functools.partial(with_gradients, lambda *x: tuple(varlen.attend(*x, **options)))
    )
    sharded = placed(inputs, mesh_of(EXPLICIT))
    compiled = function.lower(sharded).compile()
    as_a_mask = varlen.as_a_mask(dict(T=48, S=48, N=N), options)
    assert_accurate(compiled(sharded), inputs, **as_a_mask)
    assert collectives(compiled) - {"all-reduce", "reduce-scatter"} == wanted


def test_a_tree_of_drafts_is_gathered():
    mask = with_reference.tree(with_reference.random_parents(8))
    _, compiled = check(small(T=8, S=48), mesh_of(EXPLICIT), mask=mask, query_offset=40)
    assert collectives(compiled) == {"all-gather"}


def test_a_latent_in_8_bits():
    query, latent = normal(1, 48, 3, 16), (20 * normal(1, 48, 1, 16)).astype(np.int8)
    scale = np.abs(normal(1, 48, 1)) / 20

    @jax.jit
    def attend(query, latent, scale):
        return jflash.attention(query, latent, None, value_size=8, key_scale=scale, is_causal=True)

    sharded = placed((query, latent, scale), mesh_of())
    compiled = attend.lower(*sharded).compile()
    assert "collective-permute" in collectives(compiled)
    assert_close(compiled(*sharded), attend(query, latent, scale), jnp.float32)


def test_on_an_axis_that_shard_map_leaves_alone():
    inputs, mesh = small(B=2, N=3), mesh_of(EXPLICIT)
    both = functools.partial(with_gradients, functools.partial(oracle.attend, is_causal=True))
    mapped = jax.shard_map(
        both, mesh=mesh, in_specs=P("data"), out_specs=P("data"), axis_names={"data"}
    )
    assert_accurate(
        jax.jit(mapped)(placed(inputs, mesh, P("data", "model"))), inputs, is_causal=True
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("batch", ["1", "b"])
def test_an_exported_program_shares_them_too(batch, kind):
    inputs, mesh = small(N=3)[:3], mesh_of(kind)
    sharded = placed(inputs, mesh)
    shape = jax.export.symbolic_shape(f"{batch}, 48, 3, 8")
    types = [jax.ShapeDtypeStruct(shape, x.dtype, sharding=x.sharding) for x in sharded]
    attend = jax.jit(functools.partial(jflash.attention, is_causal=True))
    compiled = jax.jit(jax.export.export(attend)(*types).call).lower(*sharded).compile()
    assert "collective-permute" in collectives(compiled)
    assert_close(compiled(*sharded), attend(*inputs), jnp.float32)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [dict(S=0), dict(B=0), dict(Hv=0)], ids=str)
def test_empty_arrays(shape, kind):
    inputs = small(N=4, **shape)
    got, _ = by_token.run(inputs, mesh_of(kind), implementation="xla")
    assert_close(got, oracle.run(inputs, implementation="xla"), jnp.float32)
