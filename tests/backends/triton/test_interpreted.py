"""The Triton kernels against the reference, in Triton's interpreter."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jflash._backends.gpu import backend, diagonal_sums
from jflash._schedule import conditions, diagonals
from tests.support import diagonal_cases
from tests.support.cases import CASES, KINDS, lengths
from tests.support.deep_masks import nested
from tests.support.gather_cases import GATHER_CASES
from tests.support.logits import check_largest
from tests.support.means import assert_tf32_costs_one_mean
from tests.support.oracle import check, draw, run, with_means
from tests.support.spoiling import assert_lengths_spoil_their_rows
from tests.support.term_cases import TERM_CASES, everything, t5
from tests.support.with_reference import array, chance, normal, prefix, window

pytestmark = pytest.mark.needs("triton package")

#: Between them these reach every path through the kernels.
NAMES = [
    "ragged_short",
    "ragged_128_causal",
    "ragged_long_64",
    "ragged_head_1_values_1",
    "ragged_head_80_values_80",
    "ragged_head_32_values_256",
    "grouped",
    "bottom_right_empty_rows",
    "ragged_decode",
    "ragged_lengths_64",
    "ragged_lengths_mixed_heads",
    "scale_traced",
    "logits_of_ten_thousand_64",
    "ragged_scattered_ids",
    "prefix_language_model",
    "ragged_blocks_2_by_4",
    "ragged_blocks_24_by_2",
    "blocks_or_window",
    "bias_by_head",
    "bias_by_row",
    "bias_that_masks_with_the_least_float",
    "ragged_bias_2x1x1x270",
    "ragged_bias_4x290x1",
    "ragged_soft_cap_2",
    "ragged_sinks",
    "ragged_dropout_64",
    "ragged_score_mod_of_t5",
    "ragged_score_mod_by_distance",
    "ragged_score_mod_whose_diagonals_hide_and_hold_nan",
    "ragged_decode_score_mod_of_t5",
    "score_mod_of_alibi",
    "score_mod_of_many_operations",
    "score_mod_that_hides_and_is_nan_where_hidden",
    "reproducible_blocks_by_head",
]


@pytest.mark.parametrize("name", NAMES)
def test_case(name, interpreted_triton):
    shape, options = (CASES | TERM_CASES)[name]
    check(draw(jnp.bfloat16, **shape), "triton", **options)


@pytest.mark.parametrize(
    "name", ["ragged_sinks", "ragged_decode_terms_by_head", "ragged_odd_group_with_terms"]
)
def test_max_logits(name, interpreted_triton):
    interpreted_triton(80, cores=8)
    shape, options = (TERM_CASES | GATHER_CASES)[name]
    check_largest(draw(jnp.bfloat16, **shape), "triton", **options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("capability", "H"), [(80, 72), (86, 200), (90, 40), (100, 64)])
def test_every_term(capability, H, kind, interpreted_triton):
    interpreted_triton(capability)
    (dtype, precision), (B, N, T, S) = KINDS[kind], (2, 2, 50, 70)
    options = everything(B, N, T, S) | lengths(keys=(70, 33))
    options |= {"mask": window(9, 20) | array(chance(0.5, T, S)), "precision": precision}
    check(draw(dtype, B=B, T=T, S=S, N=N, K=1, H=H), "triton", **options)


@pytest.mark.parametrize(
    ("capability", "kind", "H", "Hv", "room"),
    [
        (90, "16 bits", 576, 512, 0),
        (86, "16 bits", 328, 264, 0),
        (86, "16 bits", 328, 264, 2**30),
        (80, "16 bits", 40, 456, 0),
        (100, "16 bits", 520, 72, 0),
        (90, "tf32", 512, 512, 0),
        (86, "exact", 576, 392, 0),
    ],
)
@pytest.mark.parametrize("bias", ["matrix", "vector"])
def test_wide_heads(bias, capability, kind, H, Hv, room, interpreted_triton, stored_bytes):
    """The gradient of a vector of bias takes the reduction kernel along keys."""
    stored_bytes(room)
    interpreted_triton(capability)
    (dtype, precision), (B, N, T, S) = KINDS[kind], (2, 2, 50, 70)
    options = everything(B, N, T, S) | lengths(keys=(70, 33))
    options |= {"mask": window(9, 20) | array(chance(0.5, T, S)), "precision": precision}
    options |= {"bias": normal(S)} if bias == "vector" else {}
    check(draw(dtype, B=B, T=T, S=S, N=N, K=1, H=H, Hv=Hv), "triton", **options)


def test_nan_in_the_first_columns_of_an_exact_score(interpreted_triton):
    inputs = draw(jnp.float32, T=8, N=1, H=320)
    inputs.query[0, 3, 0, 0] = np.nan
    out, *_ = run(inputs, implementation="triton", precision="highest")
    assert np.isnan(out).all(-1).ravel().tolist() == [row == 3 for row in range(8)]


@pytest.mark.parametrize("precision", ["default", "highest"])
def test_dq_added_atomically(precision, interpreted_triton):
    shape, options = CASES["ragged_lengths_64"]
    check(draw(jnp.float32, **shape), "triton", precision=precision, **options)


def test_unions_without_a_list_of_tiles(interpreted_triton, monkeypatch):
    monkeypatch.setattr(conditions, "MOST_LISTED", 0)
    check(draw(jnp.float16, T=401, N=1), "triton", mask=window(50, 0) | prefix(40))


def test_the_deepest_mask(interpreted_triton):
    check(draw(jnp.float32, T=40, N=1), "triton", mask=nested(operator.or_))


def test_keys_and_values_with_a_mean(interpreted_triton):
    check(with_means(draw(jnp.bfloat16, T=130, N=1, H=72), 32), "triton")


def test_a_mean_in_tf32(interpreted_triton):
    assert_tf32_costs_one_mean("triton")


def test_spoiled_rows(interpreted_triton, monkeypatch):
    monkeypatch.setattr(backend, "FEW_ELEMENTS", 0)
    assert_lengths_spoil_their_rows(
        functools.partial(run, implementation="triton"), jnp.float16, 19
    )


@pytest.mark.parametrize("name", diagonal_cases.PACKED)
def test_diagonals_of_packed_sequences(name, interpreted_triton):
    diagonal_cases.check_packed(name, "triton", jnp.bfloat16)


def test_static_diagonals_in_bands_with_jit_disabled(interpreted_triton, monkeypatch):
    """A loop then counts its bands in Python."""
    monkeypatch.setattr(diagonals, "MOST_ROWS", 2)
    with jax.disable_jit():
        check(draw(jnp.bfloat16, T=300, N=1, H=16), "triton", score_mod=t5(1), is_causal=True)


def test_diagonals_in_bands(interpreted_triton, monkeypatch):
    """Cores to spare split the diagonals into parts, and a tile is twice as tall as it is wide."""
    interpreted_triton(90, cores=64)
    monkeypatch.setattr(diagonals, "MOST_ROWS", 3)
    monkeypatch.setattr(diagonal_sums, "_FEWEST_STEPS", 2)
    diagonal_cases.check_bands("triton", jnp.float32)
