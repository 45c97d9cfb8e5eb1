"""Gradients of tables by i - j that take several launches, for back ends and their interpreters."""

import jax
import numpy as np

import jflash
from tests.support import varlen, with_reference
from tests.support.oracle import assert_accurate, check, draw, learned, with_gradients, with_padding
from tests.support.term_cases import by_distance, t5
from tests.support.with_reference import runs

#: The boundaries of the queries and of the keys, and the `score_mod`.
PACKED = {
    "self-attention": ([0, 3, 3, 100, 140], [0, 3, 3, 100, 140], t5(2)),
    "by sequence, with more keys": ([0, 30, 30, 135], [0, 50, 60, 145], by_distance(3, 2)),
}


def check_packed(name, implementation, dtype):
    """The reference sees one batch row, and is told each token's sequence and position."""
    *boundaries, paired = PACKED[name]
    cu_q, cu_k = np.int32(boundaries)
    T, S, offset = 150, 150, 2
    b, of_keys = (
        (np.searchsorted(x, np.arange(T), "right") - 1).clip(0, len(x) - 2) for x in (cu_q, cu_k)
    )
    i = np.arange(T) - cu_q[b + 1] + np.diff(cu_k)[b] + offset
    j = np.arange(S) - cu_k[of_keys]

    def translated(_, n, t, s):
        xp = jax.numpy if isinstance(t, jax.Array) else np
        return xp.asarray(b)[t], n, xp.asarray(i)[t], xp.asarray(j)[s]

    places = {
        name: lambda *at, place=place: place(*translated(*at))
        for name, place in paired.places.items()
    }
    masking = varlen.packed(T, S, 2, cu_q, cu_k, query_offset=offset, is_causal=True)
    inputs = with_padding(draw(dtype, T=T, S=S, N=2, K=1), np.nan, **masking)
    options = masking | {"score_mod": paired._replace(places=places)}

    @jax.jit
    def both(inputs, cu_q, cu_k, arrays):
        def attend(query, key, value, arrays):
            results = jflash.attention_varlen(
                *(x[0] for x in (query, key, value)),
                cu_q,
                cu_k,
                is_causal=True,
                query_offset=offset,
                score_mod=with_reference.closure(paired, arrays),
                return_residual=True,
                implementation=implementation,
            )
            return tuple(x[None] for x in results)

        return with_gradients(attend, inputs, arrays)

    assert_accurate(both(inputs, cu_q, cu_k, *learned(options)), inputs, **options)


def check_bands(implementation, dtype):
    """With few rows of tiles in a band, this takes several, of which the last is not full."""
    ids = runs((0, 200, 1, 70, -1, 30), (0, 300))
    inputs = draw(dtype, B=2, T=300, N=1)
    check(inputs, implementation, score_mod=t5(1), segment_ids=ids, local_window_size=(150, 9))
