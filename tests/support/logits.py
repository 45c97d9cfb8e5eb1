"""A call's logits and weights in float64, and the checks of each row's largest logit."""

import contextlib
import functools
from unittest import mock

import jax
import numpy as np

import jflash
from jflash._api import serve
from jflash._selfcheck.reference import _ExactTerms, visible
from tests.support import oracle, with_reference


def logits(inputs, **options):
    """[B, N, T, S], with -inf for the hidden ones. The options are those of `oracle.check`."""
    clean = oracle.with_padding(inputs, 0, **options)
    query, key = (np.asarray(x, np.float64) for x in clean[:2])
    (B, T, N, H), (_, S, K, _) = query.shape, key.shape
    scale = H**-0.5 if options.get("scale") is None else float(options["scale"])
    found = scale * np.einsum("btnh,bsnh->bnts", query, key.repeat(N // K, 2), optimize=True)
    arrays = {name: options.get(name) for name in ("bias", "alibi_slopes")}
    terms = _ExactTerms(options.get("logits_soft_cap"), options.get("score_mod"), **arrays)
    offsets = np.broadcast_to(options.get("query_offset", 0), B)
    i, j = np.indices((T, S), sparse=True)
    with np.errstate(all="ignore"):
        for b, n in np.ndindex(B, N):
            found[b, n] = terms.logits(found[b, n], b, n, i, int(offsets[b]), j)[0]
    masking = {name: x for name, x in options.items() if name in oracle.MASKING}
    return np.where(visible(B, T, S, N, **masking), found, -np.inf)


def weights(inputs, **options):
    found = logits(inputs, **options)
    sinks = np.asarray(options.get("sinks", -np.inf), np.float64).reshape(-1, 1, 1)
    top = np.maximum(found.max(-1, keepdims=True), sinks)
    top[top == -np.inf] = 0
    found = np.exp(found - top)
    total = found.sum(-1, keepdims=True) + np.exp(sinks - top)
    gains = oracle.meaning(inputs, **options)[0].get("dropout", 1)
    return gains * found / np.where(total == 0, 1, total)


def as_given(options):
    """The options of `oracle.check`, as a user gives them."""
    given = options | ({"mask": options["mask"].mask} if "mask" in options else {})
    if paired := options.get("score_mod"):
        given["score_mod"] = with_reference.closure(paired, paired.arrays)
    return given


@contextlib.contextmanager
def by_row():
    """Calls then return each row's largest logit, like lse. A head's would test just one row."""
    serve._run.clear_cache()
    try:
        with mock.patch.object(serve, "_of_heads", lambda result: result.max_logits.mT):
            yield
    finally:
        serve._run.clear_cache()


def assert_largest(got, want, soft_cap=0):
    """To float32's accuracy whatever the dtype, and to that of the GPU's tanh under a soft cap."""
    assert (got.shape, got.dtype) == (want.shape, np.float32)
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-4 + 1e-5 * min(soft_cap, 100))


def check_largest(inputs, implementation, is_training=False, **options):
    """With NaN in all padding. The other results must keep the accuracy guarantee."""
    inputs = oracle.with_padding(inputs, np.nan, **options)
    attend = functools.partial(
        jflash.attention,
        implementation=implementation,
        return_residual=True,
        return_max_logits=True,
        **as_given(options),
    )
    with by_row():
        run = (lambda *arrays: jax.vjp(attend, *arrays)[0]) if is_training else attend
        *results, largest = jax.jit(run)(*inputs[:3])
    want = logits(inputs, **options).max(-1).mT
    assert_largest(largest, want, options.get("logits_soft_cap", 0))
    oracle.assert_accurate(results, inputs, **options)


def check_largest_of_sequences(sequences, implementation, call="paged_attention"):
    with by_row():
        arguments = sequences.arguments(call)
        *results, largest = sequences.run(arguments, implementation, return_max_logits=True)
    options = sequences.as_batch_rows
    want = logits(sequences.inputs, **options).max(-1).mT
    assert_largest(largest, want, options.get("logits_soft_cap", 0))
    sequences.assert_accurate(results, implementation)
