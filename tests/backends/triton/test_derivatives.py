"""Triton's kernels for tangents and second derivatives, compiled and interpreted without a GPU."""

import itertools
import re

import jax.numpy as jnp
import pytest

from tests.support.cases import KINDS
from tests.support.derivatives import cases, ways
from tests.support.derivatives.oracle import TENSORS, check, check_each, program, sample
from tests.support.interpreting import with_rules
from tests.support.oracle import draw
from tests.support.triton.machine_code import SHARED_MEMORY, assert_they_fit

compiles = pytest.mark.needs("triton compiler")
interprets = pytest.mark.needs("triton package")
#: The rows of the table of tiles.
ROWS = [(kind, H) for kind in KINDS for H in (64, 128, 256) if H < 256 or kind == "16 bits"]


def own_kernels(kernels_of, capability, given, **more):
    """Those for the tangents and the curvature. The program keeps nothing else."""
    function, arguments = program(given, implementation="triton", **more)
    found = kernels_of(capability, lambda *x: function(*x)[1::2], *arguments)
    return [x for x in found if x.name in ("jflash_tangent", "jflash_curvature")]


@compiles
@pytest.mark.parametrize("case", ["lengths", "every_term", "vectors"])
@pytest.mark.parametrize(("kind", "H"), ROWS)
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_they_fit_the_card(capability, kind, H, case, kernels_of, tmp_path):
    (dtype, precision), found = KINDS[kind], []
    for way in (ways.forward_over_reverse, *[ways.meanflow] * (case != "lengths")):
        given = cases.sample(f"ragged_{case}_{H}", way, dtype)
        found += own_kernels(kernels_of, capability, given, precision=precision)
    assert [x.name for x in found].count("jflash_curvature") == 2
    assert "jflash_tangent" in [x.name for x in found]
    assert_they_fit(found, capability, tmp_path)


def products(kernels_of, way, along):
    """The instructions for products in this way's own kernels."""
    name = "jflash_tangent" if way is ways.jvp else "jflash_curvature"
    found = own_kernels(kernels_of, 80, sample(way, draw(jnp.bfloat16, T=256, H=64), {}, along))
    return sum(len(re.findall(r"\bmma\.sync", x.ptx)) for x in found if x.name == name)


@compiles
@pytest.mark.parametrize("way", [ways.jvp, ways.forward_over_reverse])
def test_a_tangent_that_is_left_out_takes_its_products_along(way, kernels_of):
    subsets = ["value"], ["query"], ["query", "key"], TENSORS
    counts = [products(kernels_of, way, along) for along in subsets]
    assert counts[0] > 0
    assert all(fewer < more for fewer, more in itertools.pairwise(counts)), counts


@compiles
def test_one_tangent_on_each_side_of_square_tiles(kernels_of):
    """The fixture fails if the two products' tangents share their code."""
    inputs = draw(jnp.bfloat16, T=64, N=1, H=128)
    given = sample(ways.forward_over_reverse, inputs, {}, ["query", "value"])
    assert [x.name for x in own_kernels(kernels_of, 86, given)].count("jflash_curvature") == 2


#: Between them these reach every path through the kernels.
NAMES = [
    *("ragged_short", "ragged_small", "ragged_head_40_values_40", "ragged_head_192_values_128"),
    *("grouped", "bottom_right_empty_rows", "scale_traced", "ragged_scattered_ids"),
    *("ragged_blocks_7_by_100", "ragged_selected_keys", "ragged_neighborhood_with_offsets"),
    *("ragged_bias_2x1x1x270", "ragged_bias_4x290x1", "bias_that_masks_with_the_least_float"),
    *("ragged_soft_cap_2", "ragged_sinks", "ragged_dropout_64", "ragged_every_term_64"),
    *("ragged_score_mod_whose_diagonals_hide_and_hold_nan", "ragged_packed_with_terms"),
]


@interprets
@pytest.mark.parametrize("name", [*NAMES, *cases.TANGENT_CASES])
def test_meanflow(name, interpreted_triton):
    check(cases.sample(name, ways.meanflow, jnp.float16), "triton", within=with_rules)


@interprets
@pytest.mark.parametrize(("name", "way"), list(zip(NAMES, itertools.cycle(ways.SECOND_ORDER))))
def test_second_derivatives(name, way, interpreted_triton):
    check(cases.sample(name, way, jnp.float16), "triton", within=with_rules)


@interprets
@pytest.mark.parametrize("along", [*TENSORS, "sinks", "d_out", "value d_lse"])
def test_along_some_arrays(along, interpreted_triton):
    given = cases.sample(
        "ragged_small", ways.forward_over_reverse, jnp.float16, along=along.split()
    )
    check(given, "triton", within=with_rules)


@interprets
@pytest.mark.parametrize("way", [ways.meanflow, ways.forward_over_reverse])
@pytest.mark.parametrize("kind", KINDS)
def test_hard_inputs(kind, way, interpreted_triton):
    dtype, precision = KINDS[kind]
    interpreted_triton(90)
    samples = cases.hard_samples(way, dtype, T=70, S=200, N=1, H=64)
    check_each(samples, "triton", precision=precision, rounds_ds=True, within=with_rules)
