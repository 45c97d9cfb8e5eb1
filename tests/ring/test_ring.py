"""`ring_attention` against attention on the whole sequence."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jflash
from jflash import masks
from jflash._api import serve
from jflash._backends.base import Device
from jflash._backends.xla import Xla
from jflash._ring.passes import Ring
from tests.support import oracle, ring, term_cases, with_reference
from tests.support.cases import CAUSAL, Case, ints, lengths
from tests.support.meshes import OF_A_PARTIAL_MAP, collectives, mesh_of
from tests.support.oracle import assert_close, draw, with_gradients
from tests.support.processes import in_two_processes
from tests.support.ring import BY_TOKEN, check

ZIGZAG = {"order": "zigzag"}
DOCUMENTS = with_reference.runs((5, 300, 2, 1, 9, 290, -1, 105), (0, 130, -1, 40, 7, 500, 0, 26))
PACKED = {
    "segment_ids": DOCUMENTS,
    "sinks": with_reference.normal(4),
    "local_window_size": (200, 0),
}
CASES = {
    "dense": Case(dict(B=2, T=300, S=140, H=40, Hv=24), {}),
    "causal": Case(dict(T=700, H=128), CAUSAL),
    "causal_zigzag_of_three": Case(dict(T=600, H=64), CAUSAL | ZIGZAG | {"shards": 3}),
    "causal_reproducible": Case(dict(T=280, N=4, K=2, H=72), CAUSAL | {"reproducible": True}),
    "one_device": Case(dict(T=150), CAUSAL | {"shards": 1}),
    "packed": Case(dict(B=2, T=696, N=4, K=2), PACKED),
    "packed_zigzag": Case(dict(B=2, T=696, N=4, K=1), PACKED | ZIGZAG),
    "window_to_both_sides": Case(dict(T=400), {"local_window_size": (1, 100)}),
    "lengths_and_traced_scale": Case(
        dict(B=3, T=240, S=400),
        CAUSAL
        | ZIGZAG
        | lengths(queries=(240, 100, 31), keys=(333, 0, 400))
        | {"query_offset": ints(160, 0, -9), "scale": np.array(-0.3, np.float32)},
    ),
    "only_sinks": Case(
        dict(B=2, T=80),
        CAUSAL
        | lengths(queries=(80, 31), keys=(70, 80))
        | {
            "query_offset": -80,
            "sinks": with_reference.normal(2),
            "segment_ids": DOCUMENTS[:, 100:180],
        },
    ),
    "every_mask": Case(
        dict(B=2, T=384),
        ZIGZAG
        | {
            "mask": (
                with_reference.causal()
                & with_reference.blocks(with_reference.chance(0.6, 2, 24, 8), (16, 48))
            )
            | (
                with_reference.prefix(ints(130, 7))
                & with_reference.function(lambda b, n, i, j: (i + 2 * j) % 5 > b)
            ),
            "query_offset": 3,
        },
    ),
    "masks_by_index": Case(
        dict(T=192, N=4, K=2),
        ZIGZAG
        | {
            "mask": with_reference.neighborhood((12, 16), (3, 4), (2, 1))
            | (
                with_reference.selected(with_reference.random_indices(8, 2, 24, 2), (8, 24))
                & ~with_reference.window(30, 0)
            )
        },
    ),
    "every_term": Case(
        dict(B=2, T=320, N=4, K=2),
        CAUSAL
        | ZIGZAG
        | {name: x for name, x in term_cases.everything(2, 4, 320, 320).items() if name != "bias"},
    ),
    "t5": Case(dict(T=320), CAUSAL | ZIGZAG | {"score_mod": term_cases.t5(2)}),
    "logits_of_ten_thousand": Case(dict(T=320, H=64, spread=50), CAUSAL),
}


@pytest.mark.parametrize("name", CASES)
def test_equals_attention_on_the_whole_sequence(name, implementation, dtype):
    shape, options = CASES[name]
    check(draw(dtype, **shape), implementation, **options)


def test_16_bits_and_large_means(implementation):
    """Without the correction of the joined output, dQ would break the contract."""
    inputs = oracle.with_means(draw(jnp.float16, T=512, H=64), 32)
    inputs = inputs._replace(query=inputs.query / np.float16(32))
    check(inputs, implementation, **CAUSAL, **ZIGZAG)


def test_on_one_device_and_with_an_accelerators_tiles(monkeypatch):
    device = Device("tpu", "any accelerator")
    monkeypatch.setattr(serve, "backend_for", lambda *_: Xla(device))
    monkeypatch.setattr(ring, "on_devices", ring.on_one_device)
    check(draw(jnp.float32, T=64), None, sinks=with_reference.normal(2), **CAUSAL)


def test_a_row_of_huge_logits(implementation, dtype):
    """Its weights are even, though each device's lse is the same however many keys it shows."""
    inputs, options = draw(dtype, T=400), {"key_value_seq_lengths": 110}
    options |= {"score_mod": with_reference.modifier(lambda xp, s, *_: s - 1e9)}
    options |= {"implementation": implementation}
    assert_close(ring.run(inputs, **options), oracle.run(inputs, **options), dtype)


def mapped(mesh=None, spec=BY_TOKEN, axis_name="ring", manual=frozenset(), **options):
    options |= {"axis_name": axis_name, "implementation": "xla", "return_residual": True}
    return jax.shard_map(
        functools.partial(jflash.ring_attention, **options),
        mesh=mesh or Mesh(jax.devices("cpu"), ("ring",)),
        in_specs=spec,
        out_specs=spec,
        axis_names=manual,
    )


@pytest.mark.parametrize(
    ("kind", "spec", "axis_name", "manual"),
    [
        (AxisType.Auto, P("data", "model"), "model", ()),
        (AxisType.Auto, P(None, ("data", "model")), ("data", "model"), ()),
        (AxisType.Explicit, P(None, "data", "model"), "data", ("data",)),
    ],
    ids=["beside the batch", "along two axes", "beside explicit heads"],
)
def test_only_keys_and_their_gradients_move(kind, spec, axis_name, manual):
    mesh, inputs = mesh_of(kind), draw(jnp.float32, B=2, T=64, N=4, K=2)
    own = P(None, "data") if manual else spec
    options = CAUSAL | {"sinks": with_reference.normal(4)}
    attend = mapped(mesh, own, axis_name, frozenset(manual), **options)
    placed = jax.device_put(inputs, NamedSharding(mesh, spec))
    with jax.set_mesh(mesh):
        compiled = jax.jit(functools.partial(with_gradients, attend)).lower(placed).compile()
    assert collectives(compiled) == {"collective-permute", *(OF_A_PARTIAL_MAP if manual else ())}
    want = oracle.run(inputs, implementation="xla", **options)
    assert_close(compiled(placed), want[:5], jnp.float32)


LOSES_ITS_AXIS = pytest.mark.xfail(
    jax.__version_info__ < (0, 11),
    reason="on JAX 0.10, an empty lse no longer varies over the ring after `jnp.where`",
    raises=TypeError,
    strict=True,
)


@pytest.mark.parametrize("size", [pytest.param("T", marks=LOSES_ITS_AXIS), "S", "H", "Hv"])
def test_zero_sizes(size):
    """XLA cannot compile the gradient of a shard_map whose inputs are all empty."""
    inputs = draw(jnp.float32, **{"B": 2, "T": 16, "S": 24, "Hv": 8, size: 0})
    options = CAUSAL | {"scale": 1.0}
    results = with_gradients(jax.jit(mapped(**options)), inputs)
    assert_close(results, oracle.reference(*inputs, **options)[:5], jnp.float32)


def test_under_vmap_remat_and_a_second_derivative():
    inputs = draw(jnp.float32, B=2, T=32)
    policy = jax.checkpoint_policies.save_only_these_names(*jflash.RESIDUAL_NAMES)

    def twice(attend):
        def gradient(*qkv):
            return with_gradients(jax.vmap(attend), oracle.Inputs(*qkv, *inputs[3:]))

        return jax.jit(lambda *qkv: jax.jvp(gradient, qkv, qkv))(*inputs[:3])

    whole = functools.partial(
        jflash.attention, **CAUSAL, implementation="xla", return_residual=True
    )
    got = twice(jax.checkpoint(mapped(spec=P("ring"), **CAUSAL), policy=policy))
    assert_close(got, twice(whole), jnp.float32)


def test_memory_follows_the_shard():
    def temporaries(shards, each):
        mesh = Mesh(jax.devices("cpu")[:shards], ("ring",))
        inputs = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(
                (1, shards * each, *x.shape[2:]), x.dtype, sharding=NamedSharding(mesh, BY_TOKEN)
            ),
            draw(jnp.float32, T=1),
        )
        function = functools.partial(with_gradients, mapped(mesh, **CAUSAL, **ZIGZAG))
        return jax.jit(function).lower(inputs).compile().memory_analysis().temp_size_in_bytes

    four = temporaries(4, 2**15)
    assert four < 1.02 * temporaries(2, 2**15)
    assert temporaries(4, 2**17) < 4.1 * four


@pytest.mark.parametrize(
    ("options", "scores", "steps"),
    [
        ({}, [16] * 4, 4),
        (CAUSAL, [4, 8, 12, 16], 4),
        (CAUSAL | ZIGZAG, [9] * 4, 4),
        ({"local_window_size": (8, 0)}, [4, 8, 8, 8], 2),
        ({"local_window_size": (9, 0)}, [4, 8, 12, 12], 3),
        ({"local_window_size": 1} | ZIGZAG, [4, 6, 6, 6], 3),
        ({"mask": masks.Window(0, 0) | masks.Window(0, 0), "query_offset": 8}, [4, 4, 4, 0], 1),
    ],
    ids=str,
)
def test_work_and_transfers(options, scores, steps, monkeypatch):
    """Counts the scores that each device's kernels are given, in sixteens, and the ring's steps."""

    class Counts(Xla):
        def forward(self, problem):
            shapes, (_, T, S, *_) = jax.eval_shape(super().forward, problem), problem.sizes
            jax.debug.callback(
                lambda x: np.add.at(found, x, T * S // 16), problem.query[0, 0, 0, 0].astype(int)
            )
            return jax.tree.map(lambda x: jnp.zeros_like(problem.query, x.dtype, x.shape), shapes)

    found, device = np.zeros(4, int), Device("cpu", "cpu")
    monkeypatch.setattr(serve, "backend_for", lambda *_: Counts(device))
    taken, around = [], Ring._around

    def counted(self, route, *arguments):
        taken.append(len(route.shifts()))
        return around(self, route, *arguments)

    monkeypatch.setattr(Ring, "_around", counted)
    x = np.repeat(np.arange(4, dtype=np.float32), 8).reshape(1, 32, 1, 1)
    jax.block_until_ready(jax.jit(mapped(**options))(x, x, x))
    jax.effects_barrier()
    assert found.tolist() == scores
    assert taken == [steps]


def test_zigzag_order():
    tokens = np.arange(24).reshape(2, 12)
    ordered = jflash.to_zigzag(tokens, 3)
    assert isinstance(ordered, np.ndarray)
    assert ordered[0].tolist() == [0, 1, 10, 11, 2, 3, 8, 9, 4, 5, 6, 7]
    np.testing.assert_array_equal(jflash.from_zigzag(ordered.T, 3, axis=-2), tokens.T)
    for kind in (AxisType.Explicit, AxisType.Auto):
        sharding = NamedSharding(mesh_of(kind), P("data", "model"))
        placed = jax.jit(jflash.to_zigzag, static_argnums=1)(jax.device_put(tokens, sharding), 3)
        assert placed.sharding == sharding or kind == AxisType.Auto
        back = jflash.from_zigzag(jax.device_put(placed, sharding), 3)
        assert back.sharding == sharding
        np.testing.assert_array_equal(placed, ordered)
        np.testing.assert_array_equal(back, tokens)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros((1, 12)), 4), "axis 1 of x must be a multiple of 2 . shards, 8"),
        ((np.zeros(8), 2), "axis must lie between -1 and 0"),
        ((np.zeros((1, 8)), 0), "shards must lie"),
        (([1, 2], 1), "x must be"),
    ],
)
def test_zigzag_refuses(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jflash.to_zigzag(*arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axis_name": "other"}, "axis_name must name an axis"),
        ({"order": "striped"}, "order must be one of"),
        (ZIGZAG, "query needs an even length here, got 3"),
        ({"bias": np.zeros((3, 3))}, "takes no bias"),
        ({"mask": masks.Causal() & np.ones((3, 3), bool)}, "no boolean array as mask"),
        ({"mask": masks.Blocks(np.ones((1, 1), bool), 3)}, "12 queries and 12 keys need"),
        ({"mask": masks.Blocks(np.ones((6, 6), bool), 2)}, r"block size of mask .* \(3, 3\)"),
        ({"segment_ids": np.zeros((1, 12), int)}, "segment_ids has 12 ids for 3 queries"),
        ({"key_value_seq_lengths": 13}, "key_value_seq_lengths must lie between 0 and 12"),
        ({"forward_mode": True}, "forward_mode must be False"),
        ({"causal": True}, "causal"),
    ],
)
def test_refuses(options, message):
    x = np.zeros((1, 12, 2, 8), np.float32)
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(mapped(**options), x, x, x)


def test_across_two_processes():
    printed = in_two_processes("tests.support.ring_process")
    assert all("2 of 4 devices are here: accurate" in text for text in printed), printed
