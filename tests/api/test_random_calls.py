"""Seeded random shapes, options and masks, on every back end."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import with_reference
from tests.support.cases import calls
from tests.support.oracle import check, draw


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(call=calls())
def test_random_calls(call, implementation, dtype):
    shape, options = call
    check(draw(dtype, **shape), implementation, **options)


@settings(max_examples=6, derandomize=True, deadline=None, database=None)
@given(call=calls(most_queries=70, most_keys=3000))
def test_random_calls_with_few_queries(call, implementation, dtype):
    shape, options = call
    check(draw(dtype, **shape), implementation, **options)


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(call=calls(), seed=st.integers(0, 2**32))
def test_random_masks(call, seed, implementation, dtype):
    (shape, options), random = call, np.random.default_rng(seed)
    B, N, T, S = (shape[size] for size in "BNTS")
    options["mask"] = with_reference.random_mask(random, B, N, T, S)
    if seed % 3 == 0:
        ids = (np.sort(random.integers(-1, 3, (B, length), np.int32)) for length in (T, S))
        options["segment_ids"] = tuple(ids)
    check(draw(dtype, **shape), implementation, **options)
