"""The Triton forward kernel's row tiles, pages, 8 bits and splits, in Triton's interpreter."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from jflash._schedule import splits
from tests.support.cases import CASES, KINDS, lengths
from tests.support.oracle import assert_accurate, check_inference, draw
from tests.support.term_cases import everything
from tests.support.triton import pages
from tests.support.with_reference import normal, prefix, window

pytestmark = pytest.mark.needs("triton package")

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2
TERMS = {"logits_soft_cap": 5.0, "alibi_slopes": np.abs(normal(6)) / 99, "sinks": normal(6)}
#: Keys and queries of each sequence.
DECODING = (700, 0, 17), None
MIXED = (700, 90, 40, 5), (2, 70, 0, 5)


@pytest.fixture
def combined(monkeypatch):
    """A list that gets an entry for each call that may split its walks."""
    from jflash._backends.triton import forward

    calls, usual = [], forward.combine
    monkeypatch.setattr(forward, "combine", lambda *x: calls.append(x) or usual(*x))
    jax.clear_caches()
    return calls


@pytest.mark.parametrize(
    ("capability", "kind", "batch", "page_size", "options"),
    [
        (90, "16 bits", DECODING, 16, {}),
        (90, "16 bits", MIXED, 3, TERMS),
        (80, "16 bits", MIXED, 256, {"mask": window(300, 0) | prefix(4)}),
        (80, "16 bits", DECODING, 24, {"stored": (E4M3, jnp.int8), "local_window_size": (400, 0)}),
        (90, "16 bits", MIXED, 16, {"stored": (E4M3, E4M3), "is_joint": True}),
        (86, "tf32", DECODING, 1, {"stored": (None, E5M2), **TERMS}),
        (100, "exact", MIXED, 64, {"is_joint": True}),
    ],
)
def test_pages(capability, kind, batch, page_size, options, interpreted_triton, combined):
    interpreted_triton(capability, cores=4)
    (dtype, precision), (keys, queries) = KINDS[kind], batch
    inputs = draw(dtype, B=len(keys), T=max(queries or [1]), S=max(keys), N=6, K=2, H=48)
    pages.check(inputs, keys, queries, page_size, precision=precision, **options)
    assert combined


@pytest.mark.parametrize(
    ("capability", "kind", "batch", "sizes", "options"),
    [
        (90, "16 bits", DECODING, (576, 512), {"is_latent": True}),
        (90, "16 bits", MIXED, (576, 512), {"is_latent": True, "stored": (E4M3, None), **TERMS}),
        (86, "16 bits", MIXED, (320, 200), {"is_latent": True, "stored": (E5M2, None)}),
        (80, "16 bits", DECODING, (48, 24), {"is_latent": True}),
        (80, "16 bits", DECODING, (192, 128), {"is_latent": True, "batch_invariant": True}),
        (86, "16 bits", MIXED, (576, 512), {"stored": (None, jnp.int8)}),
        (90, "16 bits", DECODING, (512, 512), {"is_joint": True}),
        (86, "tf32", DECODING, (576, 512), {"is_latent": True}),
        (90, "exact", DECODING, (96, 64), {"is_latent": True}),
    ],
)
def test_wide_heads_and_latents(capability, kind, batch, sizes, options, interpreted_triton):
    interpreted_triton(capability, cores=4)
    (dtype, precision), (keys, queries), (H, Hv) = KINDS[kind], batch, sizes
    inputs = draw(dtype, B=len(keys), T=max(queries or [1]), S=max(keys), N=6, K=1, H=H, Hv=Hv)
    pages.check(inputs, keys, queries, 16, precision=precision, **options)


def test_a_dense_latent_with_many_queries(interpreted_triton):
    interpreted_triton(90)
    inputs = draw(jnp.bfloat16, T=100, N=2, K=1, H=576, Hv=512)
    inputs = inputs._replace(value=inputs.key[..., :512])
    options = {"value_size": 512, "return_residual": True, "implementation": "triton"}
    results = jflash.attention(*inputs[:2], None, is_causal=True, **options)
    assert_accurate(results, inputs, is_causal=True)


@pytest.mark.parametrize("dtype", [np.int32, np.int8, np.uint16])
def test_entries_outside_the_pool_spoil_their_sequences_alone(dtype, interpreted_triton):
    """The interpreter checks each address."""
    query, key, value, *_ = draw(jnp.bfloat16, B=4, T=1, S=64)
    table = pages.shuffled_table(4, 64, 16).astype(dtype)
    pools = [pages.pool_of(x, table, 16) for x in (key, value)]
    want, _ = pages.attend(query, pools, table, [60, 60, 60, 20])
    table[0, 1], table[1, 3], table[3, 2:] = np.iinfo(dtype).max, 16, np.iinfo(dtype).min
    got, _ = pages.attend(query, pools, table, [60, 60, 60, 20])
    assert np.isnan(got[:2]).all()
    np.testing.assert_array_equal(got[2:].astype(np.float32), want[2:].astype(np.float32))


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("stored", [E4M3, E5M2, jnp.int8])
def test_each_byte_stands_for_its_number(stored, capability, interpreted_triton):
    """A query with a single key returns its value."""
    interpreted_triton(capability)
    value = np.arange(256, dtype=np.uint8).view(stored).reshape(1, 1, 2, 128)
    query, scale = np.zeros(value.shape, np.float16), np.float32([0.3, 0.007])
    out = jflash.attention(query, query, value, value_scale=scale, implementation="triton")
    want = (value.astype(np.float32) * scale[:, None]).astype(np.float16)
    np.testing.assert_array_equal(out, want)


@pytest.mark.parametrize("name", ["ragged_decode_every_mask", "decode_mask_by_head"])
def test_dense_decoding(name, interpreted_triton):
    interpreted_triton(90, cores=8)
    shape, options = CASES[name]
    check_inference(draw(jnp.bfloat16, **shape), "triton", **options)


@pytest.mark.parametrize("without", ["dropout", "bias"])
def test_dense_decoding_with_terms(without, interpreted_triton, combined):
    """Under dropout, heads stay apart."""
    interpreted_triton(80, cores=8)
    B, N, T, S = 2, 4, 3, 600
    options = everything(B, N, T, S) | lengths(keys=(S, 130))
    options = {name: x for name, x in options.items() if without not in name}
    check_inference(draw(jnp.float16, B=B, T=T, S=S, N=N, K=2), "triton", **options)
    assert combined


def test_nan_stays_in_its_packed_sequence(interpreted_triton):
    inputs = draw(jnp.bfloat16, T=70, N=4, K=2)
    nan = [np.full_like(x[0, :9], np.nan) for x in inputs[:3]]
    packed = [np.concatenate([a, x[0], a, a]) for a, x in zip(nan, inputs, strict=False)]
    out, lse = jflash.attention_varlen(
        *packed, np.array([0, 9, 79, 88]), return_residual=True, implementation="triton"
    )
    assert_accurate((out[None, 9:79], lse[None, 9:79]), inputs)
    assert not out[88:].any()
    assert (lse[88:] == -np.inf).all()


@pytest.mark.parametrize(
    ("capability", "kind", "H"), [(90, "16 bits", 32), (80, "tf32", 32), (86, "16 bits", 320)]
)
def test_batch_invariance(capability, kind, H, interpreted_triton, combined, monkeypatch):
    """This holds the order of the sums. Only a GPU can show what its instructions do."""
    interpreted_triton(capability, cores=16)
    monkeypatch.setattr(splits, "LEG_KEYS", 128)
    dtype, precision = KINDS[kind]
    inputs = draw(dtype, T=600, N=2, K=1, H=H, spread=2.0)
    query, key, value = inputs[:3]
    options = {"is_causal": True, "local_window_size": (500, 0), "precision": precision}
    invariant = options | {"batch_invariant": True, "return_residual": True}
    attend = functools.partial(jflash.attention, **invariant, implementation="triton")
    whole = attend(query, key, value)
    assert_accurate(whole, inputs, **options)

    def assert_same(got, start, stop):
        for part, x in zip(got, whole, strict=True):
            np.testing.assert_array_equal(part.astype("f4"), x[:, start:stop].astype("f4"))

    assert_same(jax.vjp(attend, query, key, value)[0], 0, 600)
    assert not combined
    assert_same(attend(query[:, 530:570], key, value, query_offset=530), 530, 570)
    table = pages.shuffled_table(1, 600, 24)
    pools = [pages.pool_of(x, table, 24) for x in (key, value)]
    assert_same(pages.attend(query[:, 590:591], pools, table, [591], **invariant), 590, 591)
    assert len(combined) == 2
