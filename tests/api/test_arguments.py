"""Bad input gets an error that names the argument, and the back end is chosen openly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from jflash import masks


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


GOOD = {"query": ones(2, 5, 4, 8), "key": ones(2, 7, 2, 8), "value": ones(2, 7, 2, 8)}

BAD = [
    ("query", [[1.0]], TypeError),
    ("query", ones(5, 8), ValueError),
    ("query", ones(2, 5, 4, 8, dtype=np.int32), TypeError),
    ("query", ones(2, 5, 4, 8, dtype=np.complex64), TypeError),
    ("query", ones(2, 5, 3, 8), ValueError),
    ("key", None, TypeError),
    ("key", ones(2, 7, 2, 8, dtype=np.float16), TypeError),
    ("key", ones(1, 7, 2, 8), ValueError),
    ("key", ones(2, 7, 2, 9), ValueError),
    ("value", ones(2, 6, 2, 8), ValueError),
    ("value", ones(2, 7, 4, 8), ValueError),
    ("bias", ones(5, 7, dtype=bool), TypeError),
    ("bias", ones(5, 7, dtype=int), TypeError),
    ("bias", ones(7, 5), ValueError),
    ("bias", ones(2, 5, 7), ValueError),
    ("bias", ones(1, 1, 1, 5, 7), ValueError),
    ("mask", ones(5, 7), TypeError),
    ("mask", ones(5, 7, dtype=int), TypeError),
    ("mask", lambda b, n, i, j: j <= i, TypeError),
    ("mask", masks.Causal, TypeError),
    ("mask", ones(7, 5, dtype=bool), ValueError),
    ("mask", ones(2, 5, 7, dtype=bool), ValueError),
    ("mask", ones(1, 1, 1, 5, 7, dtype=bool), ValueError),
    ("mask", masks.Causal() | ones(6, dtype=bool), ValueError),
    ("mask", masks.Window(np.array([1, 2]), 0), ValueError),
    ("mask", masks.Prefix([1, 2, 3]), ValueError),
    ("mask", masks.Segments(ones(2, 5, dtype=int)), ValueError),
    ("mask", masks.Blocks(ones(2, 3, dtype=bool), 4), ValueError),
    ("mask", masks.Blocks(ones(1, 1, dtype=bool), 4), ValueError),
    ("mask", masks.Blocks(ones(3, 2, 2, dtype=bool), 4), ValueError),
    ("mask", masks.Blocks(ones(3, 4, 2, 2, dtype=bool), 4), ValueError),
    ("segment_ids", 0, TypeError),
    ("segment_ids", ones(2, 5), TypeError),
    ("segment_ids", ones(2, 5, dtype=int), ValueError),
    ("segment_ids", (ones(2, 5, dtype=int), None), TypeError),
    ("segment_ids", (ones(2, 5, dtype=int),) * 3, ValueError),
    ("segment_ids", (ones(3, 5, dtype=int), ones(3, 7, dtype=int)), ValueError),
    ("segment_ids", (ones(5, dtype=int), ones(7, dtype=np.int64) << 40), ValueError),
    ("scale", "large", TypeError),
    ("scale", True, TypeError),
    ("scale", 1j, TypeError),
    ("scale", ones(4), ValueError),
    ("scale", float("nan"), ValueError),
    ("scale", 1e39, ValueError),
    ("is_causal", "yes", TypeError),
    ("return_residual", None, TypeError),
    ("local_window_size", (1, 2, 3), ValueError),
    ("local_window_size", (-1, 0), ValueError),
    ("local_window_size", np.array([-1, 0]), ValueError),
    ("local_window_size", 1.5, TypeError),
    ("local_window_size", ([1, 2], 0), ValueError),
    ("query_seq_lengths", [1, 2, 3], ValueError),
    ("query_seq_lengths", [[1], 2], ValueError),
    ("query_seq_lengths", [1, 6], ValueError),
    ("query_seq_lengths", ones(2), TypeError),
    ("key_value_seq_lengths", np.array([-1, 2]), ValueError),
    ("key_value_seq_lengths", ones(2, dtype=bool), TypeError),
    ("key_value_seq_lengths", ones(2, 1, dtype=int), ValueError),
    ("batch_offset", -1, ValueError),
    ("batch_offset", [0, 1], ValueError),
    ("head_offset", 0.5, TypeError),
    ("query_offset", None, TypeError),
    ("query_offset", 0.5, TypeError),
    ("query_offset", 2**70, ValueError),
    ("implementation", "flash", ValueError),
    *[("precision", x, ValueError) for x in ("best", "F64_F64_F64", ("high", "low"))],
    *[("precision", x, TypeError) for x in (2, jnp.float32, ("high",) * 3)],
    *[("logits_soft_cap", x, ValueError) for x in (0, -30.0, np.inf, np.nan)],
    *[("logits_soft_cap", x, TypeError) for x in (True, "50", ones(4))],
    *[
        (name, ones(*x), ValueError)
        for name in ("alibi_slopes", "sinks")
        for x in [(), (2,), (2, 4)]
    ],
    *[
        (name, x, TypeError)
        for name in ("alibi_slopes", "sinks")
        for x in (True, ones(4, dtype=int))
    ],
    *[("alibi_slopes", x * ones(4), ValueError) for x in (np.inf, -np.inf, np.nan)],
    *[("sinks", x * ones(4), ValueError) for x in (np.inf, np.nan)],
    ("score_mod", lambda s, b, n, i, j: s + jnp.ones(4)[n, i], TypeError),
    ("score_mod", 2.0, TypeError),
    ("score_mod", lambda b, n, i, j: 0.0, TypeError),
    ("score_mod", lambda s, b, n, i, j: i >= j, TypeError),
    ("score_mod", lambda s, b, n, i, j: (s, s), TypeError),
    ("score_mod", lambda s, b, n, i, j: s + ones(3), TypeError),
    ("score_mod", lambda s, b, n, i, j: s + ones(4)[n], TypeError),
    ("score_mod", lambda s, b, n, i, j: s if i > j else 0.0, TypeError),
    *[("dropout_rate", x, ValueError) for x in (-0.1, 1, np.nan, 0.1)],
    ("dropout_rate", None, TypeError),
    ("dropout_key", 0, TypeError),
    ("dropout_key", ones(2), TypeError),
    ("dropout_key", ones(3, 2, dtype=np.uint32), ValueError),
    ("dropout_key", jax.random.split(jax.random.key(0)), ValueError),
    ("reproducible", 1, TypeError),
    ("forward_mode", None, TypeError),
]


@pytest.mark.parametrize("function", [jflash.attention, jflash.explain])
@pytest.mark.parametrize(("name", "value", "error"), BAD)
def test_bad_argument(function, name, value, error):
    with pytest.raises(error, match=name):
        function(**GOOD | {name: value})


@pytest.mark.parametrize(
    ("name", "value"), [("is_causal", True), ("dropout_rate", 0.1), ("logits_soft_cap", 30.0)]
)
def test_traced_static_argument(name, value):
    with pytest.raises(TypeError, match=f"{name} must be static"):
        jax.jit(jflash.attention)(**GOOD, **{name: value})


def test_explain_takes_shapes_for_the_terms():
    arrays = {"bias": ones(4, 5, 7), "sinks": ones(4), "dropout_key": jax.random.key(0)}
    shapes = jax.eval_shape(lambda: arrays)
    assert jflash.explain(**GOOD, **shapes, dropout_rate=0.1) == jflash.explain(**GOOD)


def test_concrete_values_are_checked_under_jit():
    lengths = jnp.array([1, 99])
    with pytest.raises(ValueError, match="query_seq_lengths must lie between 0 and 5, got 99"):
        jax.jit(lambda: jflash.attention(**GOOD, query_seq_lengths=lengths))()
