"""Checks that traced lengths which are out of range give NaN in their own rows alone."""

import jax
import numpy as np

from tests.support.cases import ints
from tests.support.oracle import assert_accurate, draw


def assert_lengths_spoil_their_rows(run, dtype, T=70):
    inputs = draw(dtype, B=5, T=T, H=40)
    wild = {
        "query_seq_lengths": ints(2**31 - 1, 9, -1, T, T),
        "key_value_seq_lengths": ints(T, T, T, -(2**31), T + 1),
    }
    results = [np.asarray(x) for x in run(inputs, **wild)]
    assert all(np.isnan(x[[0, 2, 3, 4]]).all() for x in results)
    sound = jax.tree.map(lambda x: x[1:2], (results, inputs))
    assert_accurate(*sound, query_seq_lengths=9)
