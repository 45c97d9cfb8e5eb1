"""With `batch_invariant=True`, a token's results have the same bits however they are computed."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import oracle, sequences
from tests.support.paged_cases import E4M3, INT8, eight_bits, left, terms
from tests.support.sequences import Stored, assert_same_bits
from tests.support.with_reference import prefix, window

#: The length of two sequences, more arguments of `sequences.draw`, and options. A GPU sums a long
#: row in legs of 2,048 keys.
MODELS = {
    "long": (4700, dict(dtype=jnp.bfloat16, N=4, K=1, H=128, change=oracle.with_spikes), {}),
    "window_and_terms": (4700, dict(dtype=jnp.float16, N=7, K=1, H=64), left(2500) | terms(7)),
    "first_keys": (900, dict(N=2, K=2, H=40), {"mask": window(300, 0) | prefix(4)}),
    "head_256": (2500, dict(dtype=jnp.bfloat16, N=2, K=1, H=256), {}),
    "e4m3": (4700, dict(dtype=jnp.bfloat16, N=4, K=2, H=64) | eight_bits(E4M3, E4M3, "", "k"), {}),
    "int8": (900, dict(N=4, K=2, H=192, Hv=128) | eight_bits(INT8, INT8, "bsk", "bs"), left(500)),
    "wide": (2500, dict(dtype=jnp.bfloat16, N=2, K=1, H=512, change=oracle.with_spikes), {}),
    "latent": (2500, dict(dtype=jnp.bfloat16, N=4, K=1, H=576, Hv=512, latent=True), {}),
}
#: One process runs a model's tests, which share its prefill.
each_model = pytest.mark.parametrize(
    "model", [pytest.param(x, marks=pytest.mark.xdist_group(f"invariant_{x}")) for x in MODELS]
)


def whole_rows(drawn):
    """The arrays of a call of `attention` that has no lengths and no offset."""
    arrays = drawn.dense().arrays
    return {name: x for name, x in arrays.items() if not name.endswith(("lengths", "offset"))}


@functools.cache
def prefilled(model, implementation, dtype):
    length, shape, options = MODELS[model]
    options = options | {"batch_invariant": True}
    lengths = {"queries": (length, length), "keys": (length, length)}
    drawn = sequences.draw(**{"dtype": dtype} | shape | lengths, options=options)
    return drawn, jax.device_get(
        jax.jit(drawn.function("attention", implementation))(whole_rows(drawn))
    )


def parts_of(whole, parts, **layout):
    """New sequences. Each is given by its row, its first query and its end."""
    rows, starts, stops = map(np.int32, zip(*parts, strict=True))
    tokens = (starts[:, None] + np.arange((stops - starts).max())).clip(max=stops.max() - 1)

    def cut(x):
        return x[rows, : stops.max()] if np.ndim(x) >= 3 else x

    key, value = (Stored(*map(cut, x)) for x in (whole.key, whole.value))
    lengths = {"queries": stops - starts, "keys": stops}
    query = whole.query[rows[:, None], tokens]
    return whole.replace(query=query, key=key, value=value, **lengths, **layout)


def tokens(*positions):
    return [(i % 2, position, position + 1) for i, position in enumerate(positions)]


def ways(L):
    """The call, how its keys are laid out, and its sequences as `parts_of` takes them."""
    steps = tokens(L - 1, 0, L // 2, min(2047, L - 2), min(2048, L - 3), min(4096, L - 4))
    chunks = [(1, L - 301, L - 90), (0, 9, 10), (0, 0, 37), (1, L // 2 - 3, L // 2 + 2)]
    return {
        "chunk": ("attention", {}, [(1, L - 301, L - 224)]),
        "dense_decoding": ("attention", {}, steps),
        "varlen": ("attention_varlen", {}, chunks),
        "paged_chunks": ("paged_attention", {"page": 24, "padding": 50}, chunks),
        "paged_decoding": ("paged_attention", {"page": 16, "padding": None}, steps),
        "one_sequence_in_a_large_cache": (
            "paged_attention",
            {"page": 256, "padding": None, "spare_columns": 100},
            tokens(L - 1),
        ),
        "many_neighbours": (
            "paged_attention",
            {"page": 3, "padding": None},
            tokens(*range(L - 1, 0, -(L // 70))),
        ),
    }


@pytest.mark.parametrize("way", ways(1000))
@each_model
def test_as_in_the_prefill(model, way, implementation, dtype):
    whole, want = prefilled(model, implementation, dtype)
    call, layout, parts = ways(whole.query.shape[1])[way]
    drawn = parts_of(whole, parts, **layout)
    results = drawn.run(drawn.arguments(call), implementation)
    drawn.assert_accurate(results)
    for i, (b, start, stop) in enumerate(parts):
        assert_same_bits([x[i, : stop - start] for x in results], [x[b, start:stop] for x in want])


@each_model
def test_training(model, implementation, dtype):
    whole, want = prefilled(model, implementation, dtype)
    attend = whole.function("attention", implementation)

    @jax.jit
    def forward(arrays):
        return jax.vjp(lambda x: attend(arrays | {"query": x}), arrays["query"])

    assert_same_bits(forward(whole_rows(whole))[0], want)


def test_its_gradients_are_accurate(implementation, dtype):
    inputs = oracle.draw(dtype, B=2, T=300, N=4, K=2, H=64)
    options = {"is_causal": True} | left(200)
    results = oracle.run(inputs, implementation=implementation, batch_invariant=True, **options)
    oracle.assert_accurate(results, inputs, **options)
