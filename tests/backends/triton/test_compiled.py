"""Compiles the Triton kernels to machine code for each generation of GPU, which needs none."""

import functools
import itertools
import pathlib
import re
import subprocess
import sys

import jax.numpy as jnp
import pytest

import jflash
from jflash._backends.triton import tuning
from tests.support import oracle
from tests.support.cases import CASES, KINDS, lengths
from tests.support.h200_calls import on_four_gpus
from tests.support.hopper.assembler import endangered_negations
from tests.support.meshes import collectives
from tests.support.term_cases import TERM_CASES, everything
from tests.support.triton.machine_code import MOST_SPILLED_BYTES, SHARED_MEMORY
from tests.support.with_reference import normal

pytestmark = pytest.mark.needs("triton compiler")


def runner(**options):
    options = oracle.taken_by("triton", options)
    return functools.partial(oracle.run, implementation="triton", **options)


def variants(capability, kind, H):
    """Each gets other tiles or other kernels. 8.6 stands in for the cards that have its tiles."""
    yield "masks"
    has_tiles_of_86 = capability in (89, 120)
    if kind == "16 bits" or not has_tiles_of_86:
        yield "every term"
    if capability == 86 or (kind == "16 bits" and not has_tiles_of_86):
        yield "vectors"
    if not has_tiles_of_86 and tuning.TABLES[capability][kind, H][-1]:
        yield "beside atomics"


@pytest.mark.parametrize(
    ("capability", "kind", "H", "variant"),
    [
        (*row, variant)
        for row in itertools.product(SHARED_MEMORY, KINDS, (64, 128, 256))
        for variant in variants(*row)
    ],
)
def test_it_fits_the_card(capability, kind, H, variant, kernels_of, tmp_path):
    (dtype, precision), (shape, masks) = KINDS[kind], CASES[f"ragged_every_mask_{H}"]
    every = everything(2, 2, 700, 700)
    terms, counts = {
        "masks": ({}, (2, 3)),
        "every term": (every, (4,)),
        "vectors": (every | {"bias": normal(700)}, (4,)),
        "beside atomics": ({x: every[x] for x in every if x != "alibi_slopes"}, (3,)),
    }[variant]
    function = runner(precision=precision, **masks, **terms)
    kernels = kernels_of(capability, function, oracle.draw(dtype, **shape))
    assert len(kernels) in counts
    for kernel in kernels:
        assert re.search(rf"\.target sm_{capability}a?\b", kernel.ptx)
        assert kernel.shared_bytes <= SHARED_MEMORY[capability] * 1024, kernel.name
        assert kernel.spilled_bytes(tmp_path) <= MOST_SPILLED_BYTES, kernel.name
        assert not endangered_negations(kernel.ptx), kernel.name


@pytest.mark.parametrize(
    "name",
    [
        "one_token",
        "ragged_head_1_values_1",
        "ragged_head_32_values_256",
        "ragged_head_256_values_64",
        "ragged_bias_2x1x1x270",
        "ragged_bias_2x4x1x1",
        "bias_of_8_bits",
        "ragged_triangle",
        "ragged_soft_cap_1000000.0",
        "ragged_dropout_128",
        "gemma_2",
    ],
)
def test_other_cases_fit_the_smallest_card(name, kernels_of):
    shape, options = (CASES | TERM_CASES)[name]
    kernels = kernels_of(86, runner(**options), oracle.draw(jnp.float16, **shape))
    assert 0 < max(kernel.shared_bytes for kernel in kernels) <= SHARED_MEMORY[86] * 1024


@pytest.mark.parametrize("capability", tuning.TABLES.keys() - SHARED_MEMORY)
def test_the_other_cards_assemble(capability, kernels_of, tmp_path):
    for kernel in kernels_of(capability, runner(), oracle.draw(jnp.bfloat16)):
        assert kernel.spilled_bytes(tmp_path) <= MOST_SPILLED_BYTES


def test_idle_tokens_leave_the_pipelines_their_depth(kernels_of):
    def shared_bytes(**options):
        kernels = kernels_of(90, runner(**options), oracle.draw(jnp.bfloat16, T=512, H=128))
        return [kernel.shared_bytes for kernel in kernels]

    assert shared_bytes(**lengths([400], [300])) == shared_bytes()


def test_layers_of_one_shape_compile_once(kernels_of):
    def three_layers(inputs):
        def model(q, k, v):
            for _ in range(3):
                q, lse = jflash.attention(q, k, v, is_causal=True, return_residual=True)
            return q, lse

        return oracle.with_gradients(model, inputs)

    kernels = kernels_of(80, three_layers, oracle.draw(jnp.bfloat16))
    assert [x.name for x in kernels] == ["jflash_forward", "jflash_backward", "jflash_reduction"]


@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
def test_four_gpus_need_no_collective(how):
    compiled = on_four_gpus(how, is_causal=True, implementation="triton")
    # Forward, backward and a reduction, and the check of the lengths on the output and on dQ.
    assert compiled.as_text().count('custom_call_target="triton_kernel_call"') == 5
    assert not collectives(compiled)


def test_it_leaves_the_cache_of_triton_alone():
    program = """
import os
from jflash._backends.triton.launch import bridge
os.environ["TRITON_CACHE_DIR"] = "mine"
bridge()
print(os.environ["TRITON_CACHE_DIR"])
"""
    root = pathlib.Path(__file__).parents[3]
    assert subprocess.check_output([sys.executable, "-c", program], cwd=root).split() == [b"mine"]
