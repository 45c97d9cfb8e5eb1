import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from tests.support.oracle import assert_accurate, draw, with_gradients


@pytest.mark.parametrize("stacked", [False, True])
def test_merged_parts_equal_one_call(stacked, implementation, dtype):
    # The first five queries see no key at all, and many more see none of the later parts.
    inputs, offset = draw(dtype, B=2, T=150, N=4, K=2), -5

    def in_parts(q, k, v):
        options = {"is_causal": True, "return_residual": True, "implementation": implementation}
        parts = [
            jflash.attention(
                q, k[:, a : a + 50], v[:, a : a + 50], query_offset=offset - a, **options
            )
            for a in (0, 50, 100)
        ]
        outs, lses = zip(*parts, strict=True)
        return jflash.merge(*map(jnp.stack, (outs, lses))) if stacked else jflash.merge(outs, lses)

    assert_accurate(with_gradients(in_parts, inputs), inputs, is_causal=True, query_offset=offset)


OUT, LSE = np.ones((5, 2, 8), np.float32), np.ones((5, 2), np.float32)


def test_an_empty_part_may_hold_anything():
    out, lse = jflash.merge([OUT, np.nan * OUT], [LSE, -np.inf * LSE])
    np.testing.assert_array_equal(out, OUT)
    np.testing.assert_array_equal(lse, LSE)


@pytest.mark.parametrize(
    ("outs", "lses", "error", "message"),
    [
        ([], [], ValueError, "outs must hold at least one"),
        ([OUT, OUT], [LSE], ValueError, "lses as many"),
        ([OUT, OUT[:3]], [LSE, LSE], ValueError, "outs must all have one shape"),
        ([OUT], [LSE.T], ValueError, "lses"),
        ([OUT], [None], TypeError, r"lses\[0\]"),
        ([OUT.astype(int)], [LSE], TypeError, r"outs\[0\]"),
    ],
)
def test_bad_parts(outs, lses, error, message):
    with pytest.raises(error, match=message):
        jflash.merge(outs, lses)
