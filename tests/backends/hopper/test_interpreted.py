"""The Hopper kernels against the reference, in JAX's interpreter."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from jflash._backends.base import Device
from jflash._backends.gpu import backend
from jflash._backends.hopper import backward_choices, derivative_tuning, legs
from jflash._dispatch import devices
from jflash._schedule import diagonals, splits
from tests.support import diagonal_cases, paged_cases, sequences, varlen, wide_cases
from tests.support.cases import CASES, CAUSAL, lengths
from tests.support.derivatives import cases as derivative_cases
from tests.support.derivatives import oracle as derivatives
from tests.support.derivatives import ways
from tests.support.interpreting import with_rules
from tests.support.logits import check_largest
from tests.support.means import assert_parts_cancel, with_one_sink_token
from tests.support.oracle import (
    assert_accurate,
    assert_close,
    attend,
    check,
    check_inference,
    draw,
    run,
    with_means,
    with_padding,
    with_spikes,
)
from tests.support.spoiling import assert_lengths_spoil_their_rows
from tests.support.term_cases import TERM_CASES, by_distance, dropout, everything, t5
from tests.support.with_reference import normal, runs

pytestmark = pytest.mark.needs("mosaic interpreter")

#: Between them these reach every tuning, and every path through the kernels.
NAMES = [
    "ragged_short",
    "ragged_128_causal",
    "ragged_256_causal",
    "ragged_long_64",
    "ragged_head_80_values_80",
    "ragged_head_32_values_256",
    "grouped",
    "bottom_right_empty_rows",
    "ragged_lengths_64",
    "ragged_lengths_128",
    "ragged_lengths_mixed_heads",
    "ragged_scattered_ids",
    "ragged_every_mask_64",
    "bias_by_head",
    "ragged_sinks",
    "ragged_dropout_256",
    "ragged_score_mod_of_t5",
    "ragged_score_mod_by_distance",
    "ragged_score_mod_whose_diagonals_hide_and_hold_nan",
    "ragged_decode_score_mod_of_t5",
    "score_mod_of_many_operations",
    "score_mod_that_is_alike_along_a_row",
    "reproducible_blocks_by_head",
    "ragged_reproducible_window",
]


@pytest.fixture
def in_the_interpreter(monkeypatch):
    from tests.support.hopper.interpreter import interpreted

    # One block: the interpreter would take the atomics of several for races.
    monkeypatch.setattr(devices, "device_of", lambda _: Device("gpu", "interpreter", 90, 1))
    with jax.default_device(jax.devices("cpu")[0]), interpreted():
        yield


@pytest.mark.parametrize("name", NAMES)
def test_case(name, in_the_interpreter):
    shape, options = (CASES | TERM_CASES)[name]
    check(draw(jnp.bfloat16, **shape), "hopper", **options)


@pytest.mark.parametrize(
    "name", ["ragged_decode_several_packs", "ragged_decode_terms_by_head", "ragged_few_queries"]
)
def test_split_kv(name, in_the_interpreter, monkeypatch):
    """The forward pass alone, whose blocks need no atomics."""
    monkeypatch.setattr(devices, "device_of", lambda _: Device("gpu", "interpreter", 90, 6))
    shape, options = (CASES | TERM_CASES)[name]
    inputs = with_padding(draw(jnp.bfloat16, **shape), np.nan, **options)
    hopper, xla = (
        jax.vjp(functools.partial(attend, implementation=x, **options), *inputs[:3])[0]
        for x in ("hopper", "xla")
    )
    assert_close(hopper, xla, jnp.bfloat16)


@pytest.mark.parametrize(
    ("shape", "cores", "is_training"),
    [
        pytest.param(dict(T=140, S=900, N=1, H=64), 1, True, id="whole_rows"),
        pytest.param(dict(T=20, S=900, N=2, K=1, H=64), 4, True, id="splits"),
        pytest.param(dict(T=1, S=900, N=4, K=1, H=64), 1, False, id="narrow"),
        pytest.param(dict(T=70, S=200, N=1, H=264, Hv=72), 1, False, id="wide"),
    ],
)
def test_max_logits(shape, cores, is_training, in_the_interpreter, monkeypatch):
    monkeypatch.setattr(devices, "device_of", lambda _: Device("gpu", "interpreter", 90, cores))
    inputs = with_spikes(draw(jnp.bfloat16, **shape))
    options = {"sinks": normal(shape["N"]) + 12} if is_training else {}
    check_largest(inputs, "hopper", is_training, **options)


@pytest.mark.parametrize(("T", "N"), [(1536, 1), (100, 3)], ids=["stream_k", "heads"])
def test_parts_of_dv_that_cancel(T, N, in_the_interpreter, monkeypatch):
    """With one tile of keys, the backward kernel's blocks need no atomics either."""
    monkeypatch.setattr(devices, "device_of", lambda _: Device("gpu", "interpreter", 90, 4))
    assert_parts_cancel(functools.partial(run, implementation="hopper"), jnp.bfloat16, T, N)


@pytest.mark.parametrize("name", paged_cases.SMALL_CASES)
def test_pages(name, in_the_interpreter):
    paged_cases.draw(name, jnp.bfloat16).check("hopper")


WIDE = {
    "causal": (dict(T=200, N=2, K=1, H=320, Hv=264), {"is_causal": True}),
    "lengths": (dict(T=70, S=130, N=1, H=576, Hv=512), {"key_value_seq_lengths": np.int32([99])}),
    "bias": (dict(T=70, S=90, N=1, H=576, Hv=512), {"bias": normal(70, 90, dtype=np.float16)}),
    "diagonals": (dict(T=70, S=90, N=1, H=264, Hv=72), {"score_mod": by_distance(1, 1)}),
    "every_term": (dict(T=70, S=90, N=1, H=264, Hv=72), everything(1, 1, 70, 90)),
}


@pytest.mark.parametrize("name", WIDE)
def test_wide_heads(name, in_the_interpreter):
    shape, options = WIDE[name]
    check(draw(jnp.bfloat16, **shape), "hopper", **options)


LATENTS = {
    "decoding": dict(keys=(200, 3, 0, 64), N=128, page=16),
    "mixed": dict(queries=(9, 1, 2), keys=(140, 70, 2), N=16, page=24),
    "gathered": dict(keys=(100, 3), N=64, page=1),
    "e4m3": dict(keys=(150, 33), N=16) | wide_cases.in_8_bits(paged_cases.E4M3, "bs"),
}


@pytest.mark.parametrize("name", LATENTS)
def test_latents(name, in_the_interpreter):
    wide_cases.draw_latent(jnp.bfloat16, **LATENTS[name]).check("hopper")


def test_packed_training_in_whole_rows(in_the_interpreter):
    boundaries = np.int32([0, 3, 3, 150, 190])
    inputs = draw(jnp.bfloat16, T=200, N=2, K=1, H=64)
    masking = varlen.packed(200, 200, 2, boundaries, boundaries, is_causal=True)
    inputs = with_padding(inputs, np.nan, **masking)
    found = varlen.run(inputs, boundaries, None, "hopper", is_causal=True)
    assert_accurate(found, inputs, **masking)


def test_batch_invariant_legs(in_the_interpreter, monkeypatch):
    for module in (legs, splits):
        monkeypatch.setattr(module, "LEG_KEYS", 256)
    shape = {"keys": (800, 300), "N": 2, "K": 1, "H": 64, "change": with_spikes}
    sequences.draw(jnp.bfloat16, {"batch_invariant": True}, **shape).check("hopper")


def test_constant_slopes_of_packed_heads(in_the_interpreter):
    """XLA folds their tables, and would shuffle them on the way to a kernel."""
    inputs = draw(jnp.bfloat16, B=2, T=1, S=130, N=6, K=2, H=64)
    options = {"alibi_slopes": np.linspace(0.01, 0.1, 6), "query_offset": np.array([99, 129])}

    def on(implementation, offset):
        how = options | {"query_offset": offset, "implementation": implementation}
        return jax.vjp(lambda q: jflash.attention(q, *inputs[1:3], **how), inputs.query)[0]

    hopper, xla = (
        jax.jit(on, static_argnums=0)(x, options["query_offset"]) for x in ("hopper", "xla")
    )
    assert_close(hopper, xla, jnp.bfloat16)


def test_groups_of_heads_in_packed_documents(in_the_interpreter):
    ids = runs((4, 90, 1, 45, -1, 5))
    check(draw(jnp.bfloat16, T=140, N=4, K=2, H=64), "hopper", segment_ids=ids, is_causal=True)


def test_folded_walks(in_the_interpreter, monkeypatch):
    """A single block takes its work tiles downwards and upwards in turn."""
    monkeypatch.setattr(backward_choices, "_FEW_VISITS", 0)
    check(draw(jnp.bfloat16, T=270, N=3, K=1, H=96), "hopper", is_causal=True)


def test_legs(in_the_interpreter, monkeypatch):
    monkeypatch.setitem(legs.KEYS, "bfloat16", 256)
    inputs = with_spikes(draw(jnp.bfloat16, T=70, S=760, N=2, H=80))
    check(inputs, "hopper", **dropout(0.2))


def test_inference(in_the_interpreter):
    shape, options = CASES["bottom_right"]
    check_inference(draw(jnp.bfloat16, **shape), "hopper", **options)


def test_every_term(in_the_interpreter):
    options = everything(2, 1, 140, 70) | {"is_causal": True}
    check(draw(jnp.bfloat16, B=2, T=140, S=70, N=1, H=72), "hopper", **options)


def test_keys_and_values_with_a_mean(in_the_interpreter):
    check(with_means(draw(jnp.bfloat16, T=130, N=1, H=72), 32), "hopper")


def test_a_sink_that_leaves_the_other_keys_almost_nothing(in_the_interpreter):
    check(with_one_sink_token(jnp.bfloat16, T=100, H=160), "hopper", is_causal=True)


def test_spoiled_rows(in_the_interpreter, monkeypatch):
    monkeypatch.setattr(backend, "FEW_ELEMENTS", 0)
    assert_lengths_spoil_their_rows(functools.partial(run, implementation="hopper"), jnp.float16, 9)


@pytest.mark.parametrize("name", diagonal_cases.PACKED)
def test_diagonals_of_packed_sequences(name, in_the_interpreter):
    diagonal_cases.check_packed(name, "hopper", jnp.bfloat16)


def test_diagonals_in_bands(in_the_interpreter, monkeypatch):
    monkeypatch.setattr(diagonals, "MOST_ROWS", 2)
    diagonal_cases.check_bands("hopper", jnp.bfloat16)


DERIVATIVES = {
    "lengths": (
        dict(T=70, S=140, K=1, H=40),
        CAUSAL | lengths([66], [130]) | {"query_offset": 70, "sinks": normal(2)},
    ),
    "every_term": (dict(T=70, S=90, N=1, H=72), everything(1, 1, 70, 90) | {"score_mod": t5(1)}),
}


@pytest.mark.parametrize("way", [ways.jvp, ways.meanflow, ways.forward_over_reverse])
@pytest.mark.parametrize("name", DERIVATIVES)
def test_derivatives(name, way, in_the_interpreter):
    shape, options = DERIVATIVES[name]
    given = derivatives.sample(way, draw(jnp.bfloat16, **shape), options)
    derivatives.check(given, "hopper", within=with_rules)


def test_legs_under_meanflow(in_the_interpreter, monkeypatch):
    monkeypatch.setitem(legs.KEYS, "bfloat16", 256)
    inputs = with_spikes(draw(jnp.bfloat16, T=20, S=600, N=1, H=40))
    derivatives.check(derivatives.sample(ways.meanflow, inputs, {}), "hopper", within=with_rules)


def test_second_derivatives_in_one_stage(in_the_interpreter, monkeypatch):
    stages, usual = set(), derivative_tuning.curvature

    def recording(*arguments):
        stages.add((config := usual(*arguments)).stages)
        return config

    monkeypatch.setattr(derivative_tuning, "curvature", recording)
    given = derivative_cases.in_one_stage(jnp.bfloat16, T=70, S=70)
    derivatives.check(given, "hopper", within=with_rules)
    assert 1 in stages
