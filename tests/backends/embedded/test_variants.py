"""The variants reach the plans that they stand for, and between them every kernel and tuning."""

import functools

import jax
import jax.numpy as jnp
import pytest

from tests.support import paged_cases, wide_cases
from tests.support.derivatives import ways
from tests.support.embedded import sparse
from tests.support.embedded.variants import (
    DERIVATIVE_VARIANTS,
    SERVING,
    SERVING_LATENTS,
    SWEEPS,
    USUAL,
    VARIANTS,
)

pytestmark = [
    pytest.mark.needs("mosaic compiler", "triton compiler"),
    pytest.mark.xdist_group("survey"),
]

ON_A_GPU = {x.name: x for x in VARIANTS if x.implementation != "xla"}
SHARING = "in whole rows", "round-robin", "on demand", "on demand, traced", "by Stream-K"
KERNELS = {f"jflash_{x}" for x in ("forward", "backward", "reduction", "bias", "spoil")}
SHARED = {*KERNELS, *SWEEPS, "whole groups", "split groups"}
FORWARD = {"PackGqa", "jflash_combine", "forward from a list", *(f"forward {x}" for x in SHARING)}


@functools.cache
def reached(name, is_inference=False):
    from tests.support.embedded import survey

    surrounding = USUAL[2 if is_inference else 0]
    assert surrounding in ON_A_GPU[name].surroundings
    return survey.reached(*ON_A_GPU[name].prepare(*surrounding))


def reached_by_pages(drawn):
    from tests.support.embedded import survey

    function = jax.jit(drawn.function("paged_attention", "hopper"))
    return survey.reached(function, [drawn.paged().arrays])


def reached_on(implementation, **how):
    return set().union(*(reached(x, **how) for x in ON_A_GPU if x.startswith(implementation)))


@pytest.mark.parametrize("implementation", ["hopper", "triton"])
def test_each_reaches_its_plans(implementation):
    own = (x for x in ON_A_GPU.values() if x.implementation == implementation)
    assert {x.name: missed for x in own if (missed := set(x.plans) - reached(x.name))} == {}


def test_every_plan_and_tuning_of_hopper():
    from jflash._backends.hopper.dq_sum import DqSum
    from tests.support.embedded.survey import TUNING_LINES

    backward = {"jflash_delta", "jflash_finish", *(f"backward {x}" for x in (*SHARING, "folded"))}
    backward |= {"dQ with unvisited tiles", "partly split groups", *(f"dQ {x.name}" for x in DqSum)}
    training, inference = reached_on("hopper"), reached_on("hopper", is_inference=True)
    assert (SHARED | FORWARD | backward | {"legs"}) - training == set()
    assert FORWARD - inference == set()
    assert "jflash_narrow" in inference
    drawn = [paged_cases.draw(name, jnp.float16) for name in SERVING]
    drawn += [wide_cases.latent_case(name, jnp.float16) for name in SERVING_LATENTS]
    serving = set().union(*map(reached_by_pages, drawn))
    assert TUNING_LINES - training - inference - serving == set()


def test_every_plan_and_tile_of_triton():
    from tests.support.embedded.survey import TRITON_TILES

    assert (SHARED | TRITON_TILES | {"dQ by atomics"}) - reached_on("triton") == set()


@pytest.mark.parametrize("implementation", ["hopper", "triton"])
def test_every_kernel_for_derivatives(implementation):
    """Each back end's own, in scanned layers too."""
    from tests.support.embedded import survey

    own = [x for x in DERIVATIVE_VARIANTS if x.implementation == implementation]
    assert {x.way for x in own if x.program == "layers"} == set(ways.WAYS.values())
    found = {x: survey.reached(*x.prepare()) for x in own}
    for variant, names in found.items():
        assert "jflash_tangent" in names
        assert ("jflash_curvature" in names) == (variant.way in ways.SECOND_ORDER)
    of_second_order = set().union(*(found[x] for x in own if x.way in ways.SECOND_ORDER))
    tiles = survey.DERIVATIVE_TILES if implementation == "triton" else set()
    assert survey.DERIVATIVE_TILES & of_second_order == tiles


def test_every_sparse_kernel():
    from tests.support.embedded import survey

    program = sparse.prepare(*sparse.iterations("blocks_64_by_32", jnp.bfloat16), *USUAL[0])
    names = "sample", "multiply", "softmax", "softmax_backward"
    assert survey.reached(*program) == {f"jflash_{x}" for x in names}
