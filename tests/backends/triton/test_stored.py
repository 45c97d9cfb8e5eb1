"""Both ways through the passes of wide heads: with their tiles in global memory, and without."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from jflash._backends.base import Device
from jflash._backends.triton import tuning
from jflash._dispatch import devices
from tests.support import h200
from tests.support.cases import CAUSAL, lengths
from tests.support.large_logits import of_every_size
from tests.support.oracle import check, check_inference, draw, run, with_means
from tests.support.term_cases import everything
from tests.support.with_reference import array, blocks, chance, normal, window

pytestmark = pytest.mark.needs("triton package")

FORWARD = {"jflash_weights", "jflash_outputs"}
BACKWARD = {"jflash_scores", "jflash_gradients"}
#: Bytes for several rounds, with the last one of the forward pass not full.
LITTLE = 600_000

EVERY_TERM = everything(2, 2, 50, 150) | lengths(keys=(150, 33))
EVERY_TERM |= {"mask": window(9, 120) | array(chance(0.5, 50, 150))}
#: Each has its inputs' shape, its options, and a change to its inputs.
CALLS = {
    "causal": (dict(T=299, N=4, K=2, H=512), CAUSAL, None),
    "half_a_tile_of_keys": (dict(T=130, S=192, N=2, K=1, H=264, Hv=72), {}, None),
    "lengths": (
        dict(B=2, T=150, S=270, N=2, K=1, H=576, Hv=264),
        {"mask": window(40, 20)} | lengths((150, 140), (270, 0)),
        None,
    ),
    "blocks_by_head": (
        dict(T=260, S=330, N=2, K=1, H=128, Hv=456),
        {"mask": blocks(chance(0.4, 2, 5, 6), 64)},
        None,
    ),
    "every_term": (dict(B=2, T=50, S=150, N=2, K=1, H=576, Hv=512), EVERY_TERM, None),
    "bias_that_hides": (
        dict(T=100, S=200, N=1, H=320),
        {"bias": np.where(np.arange(200) < 140, -np.inf, normal(200)).astype(np.float32)},
        None,
    ),
    "long_with_a_mean": (
        dict(T=128, S=2200, N=1, H=512, Hv=128),
        {},
        functools.partial(with_means, mean=4),
    ),
}


@pytest.fixture(params=["interpreter", pytest.param("gpu", marks=pytest.mark.needs("triton"))])
def launched(request, monkeypatch):
    """The names of the kernels that the test has launched so far."""
    from jflash._backends.triton import launch

    if request.param == "interpreter":
        request.getfixturevalue("interpreted_triton")(90)
    elif devices.device_of([]).capability not in tuning._STORED_WEIGHTS:
        pytest.skip("needs a GPU on which the forward pass stores its weights")
    names, usual = set(), launch.bridge().triton_call

    def recording(*arguments, name, **options):
        names.add(name)
        return usual(*arguments, name=name, **options)

    monkeypatch.setattr(launch.bridge(), "triton_call", recording)
    return names


def drawn(name, dtype):
    shape, options, change = CALLS[name]
    inputs = draw(dtype, **shape)
    return change(inputs) if change else inputs, options


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("name", CALLS)
def test_case(name, dtype, launched, stored_bytes):
    stored_bytes(2**30)
    inputs, options = drawn(name, dtype)
    check(inputs, "triton", **options)
    assert launched >= FORWARD | (set() if "long" in name else BACKWARD)


@pytest.mark.parametrize("name", ["causal", "every_term"])
def test_inference(name, launched, stored_bytes):
    stored_bytes(2**30)
    inputs, options = drawn(name, jnp.bfloat16)
    check_inference(inputs, "triton", **options)
    assert launched == FORWARD


@pytest.mark.parametrize("name", ["causal", "lengths"])
def test_in_several_rounds(name, launched, stored_bytes):
    stored_bytes(LITTLE)
    inputs, options = drawn(name, jnp.bfloat16)
    check(inputs, "triton", **options)
    assert launched >= FORWARD | BACKWARD


@pytest.mark.parametrize("name", ["causal", "every_term"])
def test_without_room(name, launched, stored_bytes):
    stored_bytes(0)
    inputs, options = drawn(name, jnp.bfloat16)
    check(inputs, "triton", **options)
    assert launched >= {"jflash_forward", "jflash_backward"}
    assert not launched & (FORWARD | BACKWARD)


@pytest.mark.parametrize("forward", ["stores", "recomputes"])
@pytest.mark.parametrize("backward", ["stores", "recomputes"])
def test_logits_of_every_size(forward, backward, launched, stored_bytes, monkeypatch):
    """Each way of the forward pass must have the scores of each way of the backward pass."""
    stored_bytes(2**30)
    for way, name in (forward, "for_stored_weights"), (backward, "for_stored_scores"):
        if way == "recomputes":
            monkeypatch.setattr(tuning, name, lambda *_: None)
    check(of_every_size(jnp.bfloat16, T=200, S=300, N=1, H=512), "triton", sinks=normal(1))
    assert (launched >= FORWARD, launched >= BACKWARD) == (
        forward == "stores",
        backward == "stores",
    )


@pytest.mark.needs("triton compiler")
def test_the_tiles_move_in_vectors_through_whole_pipelines(kernels_of, tmp_path):
    attend = functools.partial(run, implementation="triton", is_causal=True)
    kernels = kernels_of(90, attend, draw(jnp.bfloat16, T=1024, N=2, K=1, H=512))
    assert {x.name for x in kernels} == FORWARD | BACKWARD
    for kernel in kernels:
        assert not re.search(r"(ld|st)\.global\.b16", kernel.ptx), kernel.name
        assert "serialized" not in kernel.report(tmp_path), kernel.name
        if kernel.name in ("jflash_outputs", "jflash_gradients"):
            table = tuning._STORED_WEIGHTS if kernel.name in FORWARD else tuning._STORED_SCORES
            _, (rows, columns, _, stages), width, _ = table[90]
            assert kernel.shared_bytes >= stages * columns * (rows + width) * 2, kernel.name


@pytest.mark.needs("mosaic compiler", "triton compiler")
@pytest.mark.parametrize(("B", "T"), [(1, 2**11), (1, 2**13), (16, 2**13), (1, 2**15), (1, 2**17)])
def test_the_tiles_keep_to_their_room(B, T, monkeypatch):
    """That is 8 times the queries, up to 1 GiB. The references add a 64th to the weights."""
    monkeypatch.setattr(devices, "device_of", lambda _: Device("gpu", "any", 90, 132))
    x = jax.ShapeDtypeStruct((B, T, 4, 512), jnp.bfloat16)
    attend = functools.partial(jflash.attention, implementation="triton")

    def both(query, key, value, d_out):
        return jax.vjp(attend, query, key, value)[1](d_out)

    def temporary_bytes(function, count):
        compiled = h200.lower(jax.jit(function), [x] * count).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    queries = 2 * x.size
    room = min(8 * queries, 2**30)
    assert temporary_bytes(attend, 3) <= room * 65 / 64 + queries / 8
    # The output and its correction are temporary here.
    assert temporary_bytes(both, 4) <= room * 65 / 64 + 2 * queries + queries / 8
