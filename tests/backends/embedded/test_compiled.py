"""Reads what XLA makes of the programs for an H200, which needs no GPU.

In a loop, XLA's dynamic-slice fusion hands a kernel slices of the stacked arrays as its buffers. A
result that aliases an operand then loses that operand's contents, and any other result may land on
an input that the kernel still reads.
"""

import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest

from jflash._problem import spoiling
from tests.support import h200
from tests.support.embedded import sparse
from tests.support.embedded.programs import SURROUNDINGS
from tests.support.embedded.variants import USUAL, VARIANTS

pytestmark = pytest.mark.needs("mosaic compiler", "triton compiler")

BY_NAME = {x.name: x for x in VARIANTS}
DECODING, WHOLE_ROWS = "hopper-ragged_decode_unequal_rows-float16", "hopper-whole_tiles-float16"
#: Between them, these have each kernel and each operand that a kernel updates.
PROGRAMS = {
    DECODING: SURROUNDINGS,
    WHOLE_ROWS: USUAL,
    "hopper-one_long_causal_row-bfloat16": USUAL[:2],
    "hopper-grouped_whole_groups-bfloat16": USUAL[:2],
    "hopper-ragged_few_keys_by_length-float16": USUAL[:2],
    "hopper-ragged_triangle-float16": USUAL[:2],
    "hopper-ragged_reproducible_256-float16": USUAL[:2],
    "hopper-documents_in_order-float16": USUAL[:2],
    "hopper-ragged_many_items_128-float16": USUAL[2:],
    "triton-ragged_many_items_128-float16": USUAL[2:],
    "triton-whole_tiles-float16": USUAL[:2],
    "triton-ragged_lengths_64-tf32": USUAL,
    "triton-several_rounds-bfloat16": USUAL,
}


class Kernel(NamedTuple):
    name: str
    aliases: bool
    is_fused: bool
    writes_a_slice: bool

    @property
    def is_unsafe(self):
        return self.writes_a_slice or (self.aliases and self.is_fused)


def kernels(function, arguments):
    text = h200.lower(function, arguments).compile().as_text()
    fused = set(re.findall(r"kind=kCustom, calls=(%[\w.-]+)", text))
    found = []
    for computation, body in re.findall(r"^(?:ENTRY )?(%\S+) .*\{\n((?: .*\n)*)\}", text, re.M):
        is_fused = computation in fused
        writes_a_slice = is_fused and " dynamic-update-slice(" in body
        for call in re.findall(r'custom_call_target="(?:mosaic_gpu|triton_kernel).*', body):
            name = re.search(r"jflash_[a-z]+|triton_kernel", call)[0]
            aliases = "output_to_operand_aliasing" in call
            found.append(Kernel(name, aliases, is_fused, writes_a_slice))
    assert len(found) == len(re.findall(r'_target="(mosaic_gpu|triton_kernel)', text)) > 0
    return found


def unsafe(found):
    return [kernel for kernel in found if kernel.is_unsafe]


@pytest.mark.parametrize(
    ("name", "program", "mode"),
    [
        pytest.param(name, *each, marks=pytest.mark.xdist_group(f"compiled-{name}"))
        for name, surroundings in PROGRAMS.items()
        for each in surroundings
    ],
)
def test_no_kernel_loses_its_buffers(name, program, mode):
    assert unsafe(kernels(*BY_NAME[name].prepare(program, mode))) == []


def test_no_sparse_kernel_loses_its_buffers():
    drawn = sparse.iterations("blocks_64_by_32", jnp.bfloat16)
    for surrounding in USUAL[:2]:
        assert unsafe(kernels(*sparse.prepare(*drawn, *surrounding))) == []


@pytest.mark.xdist_group(f"compiled-{DECODING}")
@pytest.mark.parametrize("program", ["layers", "map"])
def test_decoding_reads_a_stacked_cache_where_it_lies(program):
    function, arguments = BY_NAME[DECODING].prepare(program, "inference")
    assert {x.name: x.is_fused for x in kernels(function, arguments)} == {"jflash_narrow": True}
    memory = h200.lower(function, arguments).compile().memory_analysis()
    _, keys, _ = arguments[0]
    assert memory.temp_size_in_bytes < keys[0].nbytes


@pytest.fixture
def without_barriers(monkeypatch):
    monkeypatch.setattr(jax.lax, "optimization_barrier", lambda x: x)
    # The check of traced lengths also comes between a kernel and the stack, where there is one.
    monkeypatch.setattr(spoiling, "find", lambda *_: None)
    h200.forget_kernels()
    yield
    h200.forget_kernels()


@pytest.mark.parametrize(
    ("name", "surroundings", "kernel"),
    [
        (
            DECODING,
            [("layers", "grad_outside")],
            Kernel("jflash_combine", aliases=True, is_fused=True, writes_a_slice=True),
        ),
        (
            WHOLE_ROWS,
            [("fill", "inference")],
            Kernel("jflash_forward", aliases=False, is_fused=True, writes_a_slice=True),
        ),
    ],
    ids=["an alias", "a result"],
)
def test_the_check_fails_without_the_barriers(name, surroundings, kernel, without_barriers):
    for surrounding in surroundings:
        assert kernel in unsafe(kernels(*BY_NAME[name].prepare(*surrounding)))
