"""Head sizes past 256, with keys and values apart. tests/api/test_latent.py has them in one."""

import jax.numpy as jnp
import pytest

from tests.support import oracle, sequences, varlen
from tests.support.cases import ints
from tests.support.embedded import attention, programs
from tests.support.oracle import draw
from tests.support.paged_cases import DECODING, E4M3, INT8, MIXED, eight_bits, left, terms
from tests.support.wide_cases import WIDE_CASES

in_16_bits = pytest.mark.parametrize("kind", [jnp.float16, jnp.bfloat16])


def case(name, kind, implementation):
    shape, options = WIDE_CASES[name]
    return draw(kind, **shape), options


@in_16_bits
@pytest.mark.parametrize("name", WIDE_CASES)
def test_case(name, kind, implementation):
    inputs, options = case(name, kind, implementation)
    oracle.check(inputs, implementation, **options)


@pytest.mark.parametrize("precision", ["default", "highest"])
@pytest.mark.parametrize("name", [x for x in WIDE_CASES if "causal" in x or "every_term_5" in x])
def test_in_float32(name, precision, in_float32):
    inputs, options = case(name, jnp.float32, in_float32)
    oracle.check(inputs, in_float32, precision=precision, **options)


@pytest.mark.parametrize("name", [x for x in WIDE_CASES if "reproducible" not in x])
def test_inference(name, implementation):
    inputs, options = case(name, jnp.bfloat16, implementation)
    oracle.check_inference(inputs, implementation, **options)


@pytest.mark.parametrize(("H", "Hv"), [(576, 512), (320, 256)])
def test_packed_sequences(H, Hv, implementation):
    boundaries = ints(0, 130, 130, 131, 290), ints(0, 200, 203, 300, 459)
    options = varlen.packed(300, 470, 4, *boundaries, is_causal=True)
    inputs = draw(jnp.float16, T=300, S=470, N=4, K=2, H=H, Hv=Hv)
    inputs = oracle.with_padding(inputs, jnp.nan, **options)
    results = varlen.run(inputs, *boundaries, implementation, is_causal=True)
    oracle.assert_accurate(results, inputs, **options)


PAGED = {
    "ragged_decode": (DECODING | dict(N=8, K=2, H=512), {}),
    "ragged_mixed": (MIXED | dict(N=4, K=1, H=576, Hv=512, page=24), terms(4) | left(99)),
    "ragged_decode_e4m3": (DECODING | eight_bits(E4M3, E4M3, "", "k") | dict(N=8, K=2, H=512), {}),
    "ragged_mixed_int8": (MIXED | eight_bits(INT8, INT8, "bsk", "bs") | dict(N=2, H=384), {}),
}


@pytest.mark.parametrize("name", PAGED)
def test_pages(name, implementation):
    shape, options = PAGED[name]
    sequences.draw(jnp.bfloat16, options, **shape).check(implementation)


@pytest.mark.parametrize(
    ("name", "program", "mode"),
    [
        ("ragged_causal_512_512", "layers", "grad_outside"),
        ("ragged_lengths_576_512", "in_place", "grad_inside"),
    ],
)
def test_inside_a_program(name, program, mode, implementation):
    each = attention.iterations(jnp.bfloat16, *WIDE_CASES[name], count=2)
    prepared = attention.prepare(each, program, mode, implementation=implementation)
    for results, (inputs, options) in zip(programs.run(*prepared), each, strict=True):
        oracle.assert_accurate(results, inputs, **options)
