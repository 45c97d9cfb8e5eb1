"""Fine selections, whose keys or queries the back ends gather."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jflash
from jflash import masks
from jflash._backends import gathered
from jflash._backends.gathered import Route
from jflash._selfcheck.reference import reference
from jflash._selfcheck.timing import forward_and_backward
from tests.support import gather_cases, meshes, oracle, ring, varlen
from tests.support.cases import ints
from tests.support.embedded import attention, programs
from tests.support.gather_cases import GATHER_CASES, PAGED_GATHER_CASES, lists
from tests.support.with_reference import normal

#: On Triton, the first goes by key and the second by query.
ONE_OF_EACH = ["ragged_odd_group_with_terms", "ragged_single_keys"]


@pytest.fixture
def gathers(monkeypatch):
    """Fails a test in which no call gathered."""
    routes, usual = set(), gathered.route

    def recording(*arguments, **more):
        routes.add(found := usual(*arguments, **more))
        return found

    monkeypatch.setattr(gathered, "route", recording)
    jax.clear_caches()  # A call that was traced before would choose no route.
    yield
    assert routes - {Route.TILES}


@pytest.mark.parametrize("name", GATHER_CASES)
def test_case(name, implementation, dtype):
    shape, options = GATHER_CASES[name]
    oracle.check(oracle.draw(dtype, **shape), implementation, **options)


@pytest.mark.needs("gpu")
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("name", GATHER_CASES)
def test_the_default_back_end_in_16_bits(name, dtype):
    shape, options = GATHER_CASES[name]
    oracle.check(oracle.draw(dtype, **shape), None, **options)
    oracle.check_inference(oracle.draw(dtype, **shape), None, **options)


@pytest.mark.parametrize("name", PAGED_GATHER_CASES)
def test_pages(name, implementation, dtype, gathers):
    gather_cases.draw_paged(name, dtype).check(implementation)


def test_a_missing_page_spoils_only_the_sequences_that_select_it(implementation, dtype, gathers):
    drawn = gather_cases.draw_paged("ragged_blocks", dtype)
    arguments = drawn.paged()
    first_key = np.argmax(drawn.take_part[1][4])
    arguments.arrays["page_table"][4, first_key // drawn.page] = 2**30
    drawn.assert_accurate(drawn.run(arguments, implementation), implementation, spoiled=[4])


@pytest.mark.needs("gpu")
@pytest.mark.parametrize("S", [2**16 - 1, 2**16])
def test_long_lists(S, gathers, monkeypatch):
    gather_cases.check_long_lists(S, None, monkeypatch)


def test_a_latent_is_trained(implementation, gathers):
    gather_cases.check_latent_training(jnp.bfloat16, implementation)


@pytest.mark.needs("gpu")
def test_a_latent_is_trained_by_default():
    gather_cases.check_latent_training(jnp.bfloat16, None)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_in_scanned_layers(name, implementation, dtype):
    each = attention.iterations(dtype, *GATHER_CASES[name], count=2)
    prepared = attention.prepare(each, "layers", "grad_outside", implementation=implementation)
    for (inputs, options), results in zip(each, programs.run(*prepared), strict=True):
        oracle.assert_accurate(results, inputs, **options)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_logits_of_every_size(name, implementation):
    gather_cases.check_large_logits(name, implementation)


@pytest.mark.needs("gpu")
@pytest.mark.parametrize("name", ["ragged_nsa", "ragged_moba", "ragged_single_keys"])
def test_logits_of_every_size_by_default(name):
    gather_cases.check_large_logits(name, None)


def test_packed_sequences(implementation, dtype):
    """Each sequence has its own lists, and counts their blocks from its first key."""
    cu_q, cu_k = ints(0, 40, 40, 97), ints(0, 701, 730, 1400)
    mask = lists(700, (1, 32), 3, 1, 57, 2)
    inputs = oracle.draw(dtype, T=100, S=1410, N=8, K=2)
    options = varlen.packed(100, 1410, 8, cu_q, cu_k, mask, is_causal=True)
    inputs = oracle.with_padding(inputs, np.nan, **options)
    results = varlen.run(inputs, cu_q, cu_k, implementation, mask, is_causal=True)
    oracle.assert_accurate(results, inputs, **options)


def test_a_nan_reaches_only_the_queries_that_select_it(implementation, dtype, gathers):
    query, key, value, *_ = oracle.draw(dtype, T=64, S=2048, N=16, K=1)
    indices = np.arange(64, dtype=np.int32)[:, None] % 2
    value[0, 20, 0, 3] = np.nan
    mask = masks.Selected(indices, (1, 16))
    out = jflash.attention(query, key, value, mask=mask, implementation=implementation)
    np.testing.assert_array_equal(np.isnan(out[0]).any((1, 2)), indices[:, 0] == 1)


def test_in_a_ring(gathers):
    mask = lists(1024, (1, 4), 1, 1, 1024, 3)
    inputs = oracle.draw(jnp.float32, T=1024, N=4, K=1, H=16)
    options = {"mask": mask, "is_causal": True, "sinks": normal(4)}
    oracle.assert_accurate(ring.run(inputs, 2, **options), inputs, **options)


def test_sharded_by_batch_and_key_head(gathers):
    mask = lists(900, (1, 2), 2, 2, 10, 9)
    inputs = oracle.draw(jnp.float32, B=2, T=10, S=900, N=8, K=2, H=16)
    mesh = meshes.mesh_of()
    placed = jax.device_put(inputs, NamedSharding(mesh, meshes.BY_BATCH_AND_HEAD))
    given = jax.device_put(mask.mask, NamedSharding(mesh, P("data", "model")))
    both = jax.jit(
        lambda x, mask: oracle.with_gradients(functools.partial(oracle.attend, mask=mask), x)
    )
    compiled = both.lower(placed, given).compile()
    assert not meshes.collectives(compiled)
    oracle.assert_accurate(compiled(placed, given), inputs, mask=mask)


def test_tangents_and_second_derivatives(monkeypatch, gathers):
    """In several rounds, against central differences of the reference and of its gradient."""
    monkeypatch.setattr(gathered, "_COPIED", (900, 900))
    mask = lists(500, (1, 2), 1, 1, 7, 3)
    query, key, value, d_out, _ = oracle.draw(jnp.float32, T=7, S=500, N=4, K=1, H=24)
    step = normal(*key.shape, seed=1)

    def exact(size):
        found = reference(query, key + size * step.astype(np.float64), value, d_out, mask=mask)
        return found.out, found.d_key

    def attend(key, **options):
        return jflash.attention(query, key, value, mask=mask.mask, **options)

    def slope(key):
        return (jax.vjp(attend, key)[1](d_out)[0] * step).sum()

    tangent, curvature = ((a - b) / 2e-5 for a, b in zip(exact(1e-5), exact(-1e-5), strict=True))
    with jax.default_matmul_precision("highest"):
        _, got = jax.jvp(functools.partial(attend, forward_mode=True), [key], [step])
        oracle.assert_close((got, jax.jit(jax.grad(slope))(key)), (tangent, curvature), jnp.float32)


def test_memory_is_linear(implementation, gathers):
    def temporary_bytes(T):
        query, key = (jax.ShapeDtypeStruct((1, T, heads, 128), jnp.bfloat16) for heads in (32, 2))
        mask = masks.Selected(jax.ShapeDtypeStruct((1, 2, T, 16), jnp.int32), (1, 64))

        def both(mask, *arrays):
            options = {"is_causal": True, "mask": mask, "implementation": implementation}
            return forward_and_backward(functools.partial(jflash.attention, **options))(*arrays)

        compiled = jax.jit(both).lower(mask, query, key, key, query).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(10 * 2**15) <= 10.6 * temporary_bytes(2**15)
