"""`context_parallel_attention`, by each strategy, against attention on the whole sequence."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from tests.support import logits, oracle, ring, term_cases, with_reference
from tests.support.cases import CAUSAL, Case, ints, lengths
from tests.support.means import assert_parts_cancel
from tests.support.oracle import assert_close, draw
from tests.support.processes import in_two_processes, on_eight_devices
from tests.support.ring import STRATEGIES, check

each_strategy = pytest.mark.parametrize("strategy", STRATEGIES)

ZIGZAG = {"order": "zigzag"}
DOCUMENTS = with_reference.runs((5, 100, 2, 1, 9, 110, -1, 45), (0, 30, -1, 40, 7, 160, 0, 26))
PACKED = {"segment_ids": DOCUMENTS, "sinks": with_reference.normal(4)}
TERMS = {name: x for name, x in term_cases.everything(2, 4, 128, 128).items() if name != "bias"}
CASES = {
    "dense": Case(dict(B=2, T=100, S=140, N=4, H=40, Hv=24), {}),
    "causal": Case(dict(T=520, N=8, K=4, H=64), CAUSAL),
    "odd_shares": Case(dict(T=132, N=4), CAUSAL),
    "one_device": Case(dict(T=150), CAUSAL | {"shards": 1}),
    "heads_that_straddle_three": Case(dict(T=192, N=6, K=2), CAUSAL | {"shards": 3}),
    "packed": Case(dict(B=2, T=256, N=4, K=2), CAUSAL | PACKED),
    "packed_window_zigzag": Case(
        dict(B=2, T=256, N=4), PACKED | ZIGZAG | {"local_window_size": (50, 3)}
    ),
    "lengths_and_traced_scale": Case(
        dict(B=3, T=120, S=200, N=4, K=1),
        CAUSAL
        | lengths(queries=(120, 50, 31), keys=(133, 0, 200))
        | {"query_offset": ints(80, 0, -9), "scale": np.array(-0.3, np.float32)},
    ),
    "every_mask": Case(
        dict(B=2, T=192, N=4, K=2),
        CAUSAL
        | {
            "mask": with_reference.blocks(with_reference.chance(0.6, 2, 24, 8), (8, 24))
            | (
                with_reference.prefix(ints(70, 7))
                & with_reference.function(lambda b, n, i, j: (i + 2 * j + n) % 5 > b)
            ),
            "query_offset": 3,
        },
    ),
    "masks_by_index": Case(
        dict(T=192, N=4, K=1),
        ZIGZAG
        | {
            "mask": with_reference.neighborhood((12, 16), (3, 4), (2, 1))
            | with_reference.selected(with_reference.random_indices(8, 4, 24, 2), (8, 24))
        },
    ),
    "every_term": Case(dict(B=2, T=128, N=4), CAUSAL | TERMS),
    "every_term_on_shared_heads": Case(dict(B=2, T=128, N=4, K=2), CAUSAL | ZIGZAG | TERMS),
    "logits_of_ten_thousand": Case(dict(T=160, N=4, H=64, spread=50), CAUSAL),
}


@each_strategy
@pytest.mark.parametrize("name", CASES)
def test_equals_attention_on_the_whole_sequence(name, strategy, implementation, dtype):
    shape, options = CASES[name]
    check(draw(dtype, **shape), implementation, strategy=strategy, **options)


@each_strategy
def test_16_bits_and_large_means(strategy, implementation):
    inputs = oracle.with_means(draw(jnp.float16, T=256, N=4, K=2, H=64), 32)
    inputs = inputs._replace(query=inputs.query / np.float16(32))
    check(inputs, implementation, strategy=strategy, **CAUSAL)


@pytest.mark.parametrize(("strategy", "T", "N"), [("all_gather", 300, 1), ("all_to_all", 99, 3)])
def test_the_devices_parts_of_dv_that_cancel(strategy, T, N, implementation):
    around = functools.partial(ring.run, shards=3, strategy=strategy, implementation=implementation)
    assert_parts_cancel(around, jnp.bfloat16, T, N)


@pytest.mark.parametrize(
    ("strategy", "K"), [*((x, 2) for x in STRATEGIES), ("all_to_all", 4), ("ring_attention", 2)]
)
def test_the_largest_logits(strategy, K, implementation, dtype):
    """Row 1 sees no key, and row 2 has a NaN in one device's query. The sinks are larger."""
    options = CAUSAL | {"key_value_seq_lengths": ints(50, 0, 64)}
    options |= {"sinks": np.float32([9] * 4)} if K == 2 else {}
    inputs = oracle.with_padding(draw(dtype, B=3, T=64, N=4, K=K, H=64), np.nan, **options)
    want = logits.logits(inputs, **options).max((2, 3))
    inputs.query[2, 20, 1] = want[2, 1] = np.nan
    how = {"axis_name": "ring", "implementation": implementation, "return_max_logits": True}
    attend = functools.partial(jflash.context_parallel_attention, strategy=strategy)
    attend = jflash.ring_attention if strategy == "ring_attention" else attend

    def with_gradient(*qkv):
        (out, largest), pull_back = jax.vjp(lambda *x: attend(*x, **how, **options), *qkv)
        return largest, pull_back((0 * out, jnp.ones_like(largest)))[0]

    if jax.default_backend() == "cpu":
        specs = {"in_specs": ring.BY_TOKEN, "out_specs": (jax.P(), ring.BY_TOKEN)}
        run = jax.shard_map(with_gradient, mesh=jax.sharding.Mesh(jax.devices(), "ring"), **specs)
        largest, d_query = jax.jit(run)(*inputs[:3])
    else:
        shares = (x.reshape(3, 4, 16, *x.shape[2:]) for x in inputs[:3])
        largest, d_query = jax.jit(jax.vmap(with_gradient, 1, (None, 1), "ring"))(*shares)
    logits.assert_largest(largest, want)
    np.testing.assert_array_equal(d_query[:2], 0)


@each_strategy
def test_with_a_named_vmap_for_the_devices(strategy, monkeypatch):
    monkeypatch.setattr(ring, "on_devices", ring.on_one_device)
    options = CAUSAL | {"sinks": with_reference.normal(4), "strategy": strategy}
    check(draw(jnp.float32, T=64, N=4, K=2), None, **options)


@each_strategy
def test_a_wrong_length_spoils_its_row_alone(strategy):
    inputs = draw(jnp.float32, B=2, T=16, N=2, K=1)
    run = functools.partial(ring.run, inputs, 2, strategy=strategy, **CAUSAL)
    results = jax.jit(lambda n: run(key_value_seq_lengths=n))(ints(17, 12))
    want = oracle.reference(*inputs, **CAUSAL, key_value_seq_lengths=12)[:5]
    assert all(np.isnan(x[0]).all() for x in results)
    assert_close([x[1] for x in results], [x[1] for x in want], jnp.float32)


@pytest.mark.parametrize(("strategy", "K"), [*((x, 1) for x in STRATEGIES), ("all_to_all", 2)])
def test_under_vmap_and_a_second_derivative(strategy, K):
    inputs = draw(jnp.float32, B=2, T=16, K=K, H=8)
    options = CAUSAL | {"implementation": "xla", "return_residual": True}
    attend = functools.partial(jflash.context_parallel_attention, axis_name="x", strategy=strategy)
    mesh, spec = jax.sharding.Mesh(jax.devices("cpu")[:2], "x"), jax.P("x")
    mapped = jax.shard_map(
        functools.partial(attend, **options), mesh=mesh, in_specs=spec, out_specs=spec
    )

    def twice(attend):
        def gradients(*qkv):
            return oracle.with_gradients(jax.vmap(attend), oracle.Inputs(*qkv, *inputs[3:]))[2:]

        return jax.jit(lambda *qkv: jax.vjp(gradients, *qkv)[1](qkv))(*inputs[:3])

    assert_close(twice(mapped), twice(functools.partial(jflash.attention, **options)), jnp.float32)


def test_on_eight_devices():
    printed = on_eight_devices("tests.support.scanned_strategies", *STRATEGIES)
    assert all(f"{strategy} on 8 devices: accurate" in printed for strategy in STRATEGIES)


def test_across_two_processes():
    for printed in in_two_processes("tests.support.ring_process", *STRATEGIES):
        assert printed.count("2 of 4 devices are here: accurate") == len(STRATEGIES), printed
