"""Score terms and dropout that every back end must get right."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from tests.support.cases import CASES, CAUSAL, DOCUMENTS, Case, decoding, ints, lengths
from tests.support.with_reference import bare, blocks, chance, modifier, normal, runs

KEY = np.array([7, 2026], np.uint32)


def dropout(rate):
    return {"dropout_rate": rate, "dropout_key": KEY}


def slopes(N):
    return 2 ** -np.linspace(3, 8, N, dtype=np.float32)


def hidden(bias, share):
    """With -inf in this share of the entries, and in all of the second row."""
    is_hidden = chance(share, *bias.shape) | (np.arange(bias.shape[-2]) == 1)[:, None]
    return np.where(is_hidden, -np.inf, bias).astype(bias.dtype)


def alibi(N):
    return modifier(
        lambda xp, s, b, n, i, j, slope: s - slope * xp.abs(i - j),
        slope=(slopes(N), lambda b, n, i, j: n),
    )


def vectors(B, N, T, S):
    """Captures one of each kind, and changes the derivative by the score."""
    return modifier(
        lambda xp, s, b, n, i, j, heat, gate, mark, shift: (
            s * xp.exp(heat / 4) + gate * mark + shift
        ),
        heat=(normal(N), lambda b, n, i, j: n),
        gate=(normal(B, T), lambda b, n, i, j: (b, i % T)),
        mark=(normal(N, 7), lambda b, n, i, j: (n, j * j % 7)),
        shift=(normal(), lambda b, n, i, j: ()),
    )


def relative_bias(N):
    """As in T5: a gather by the distance."""
    return modifier(
        lambda xp, s, b, n, i, j, bias: s + bias,
        table=(normal(N, 32), lambda b, n, i, j: (n, ((i - j) // 4).clip(-16, 15) + 16)),
    )


def t5(N, T=128):
    """T5's buckets: one for each near distance, and then logarithmic ones up to T."""

    def place(b, n, i, j):
        xp = jnp if isinstance(i, jax.Array) else np
        distance = xp.abs(j - i)
        # Half a step keeps each distance away from a bucket's edge, where roundings would decide.
        ratio = (distance.astype(np.float32) + 0.5) / 8
        far = 8 + (xp.log(ratio) * (8 / math.log(T / 8))).astype(np.int32)
        return xp.where(j > i, 16, 0) + xp.where(distance < 8, distance, xp.minimum(far, 15)), n

    return modifier(lambda xp, s, b, n, i, j, bias: s + bias, table=(normal(32, N), place))


def by_distance(B, N):
    """Two tables along diagonals, of which one reads b, beside one for keys."""
    return modifier(
        lambda xp, s, b, n, i, j, gain, shift, mark: s * (1 + gain / 4) + shift * mark,
        gain=(normal(B, 9), lambda b, n, i, j: (b % B, (i + n - j) % 9)),
        shift=(normal(N, 16), lambda b, n, i, j: (n, ((j - i) // 5 + 8).clip(0, 15))),
        mark=(normal(7), lambda b, n, i, j: j % 7),
    )


def _nan_where_hidden(xp, s, b, n, i, j, w):
    """Causal attention never sees the NaN, and one diagonal in seven is hidden."""
    return s + xp.where((i - j) % 7 == 3, -np.inf, w * xp.log(i - j + 1))


def _many_operations(xp, s, b, n, i, j):
    s = s + 0.01 * xp.sign(i - j) * xp.expm1(-(s**2)) + (1.5 + xp.square(s)) ** -2
    near = xp.where((i - j) % 3 == 0, xp.tanh(s) ** 3, xp.log1p(s * s) / (2 + xp.cos(s)))
    far = xp.sqrt(1.0 + xp.abs(i - j)) ** (0.3 + 0.1 * xp.sin(s)) + xp.floor((i + j) / 64)
    return near + xp.minimum(far, 9) + 1 / (1 + xp.exp(-s)) + ((i > j) ^ (j // 5 > b + n))


def everything(B, N, T, S):
    return dropout(0.2) | {
        "bias": hidden(normal(1, N, T, S), 0.1),
        "logits_soft_cap": 3.0,
        "alibi_slopes": slopes(N),
        "score_mod": vectors(B, N, T, S),
        "sinks": normal(N),
    }


TERM_CASES = {
    **{
        f"ragged_bias_{'x'.join(map(str, shape))}": Case(
            dict(B=2, T=290, S=270, N=4, K=2), {"bias": normal(*shape)}
        )
        for shape in [(2, 4, 290, 270), (290, 270), (2, 1, 1, 270), (4, 290, 1), (2, 4, 1, 1)]
    },
    "bias_by_head": Case(dict(B=2, T=128, N=4, H=64), {"bias": normal(1, 4, 128, 128)}),
    "bias_by_row": Case(
        dict(B=2, T=128, N=4, H=64), {"bias": normal(2, 1, 128, 128, dtype=np.float16)}
    ),
    **{
        f"ragged_bias_with_infinities_{H}": Case(
            dict(B=2, T=301, S=403, N=1, H=H),
            {"bias": hidden(normal(301, 403, dtype=jnp.bfloat16), 0.3)}
            | {"local_window_size": (100, 20)}
            | lengths(keys=(403, 100)),
        )
        for H in (64, 128, 256)
    },
    "bias_of_8_bits": Case(dict(T=40), {"bias": normal(40, 40, dtype=jnp.float8_e4m3fn)}),
    "bias_that_masks_with_the_least_float": Case(
        dict(T=300), {"bias": np.where(np.tri(300)[::-1, ::-1], 0, np.finfo("f").min).astype("f")}
    ),
    "ragged_triangle": Case(
        dict(B=37, T=150, N=2, H=32),
        {
            "bias": normal(1, 2, 150, 150, dtype=jnp.bfloat16),
            "mask": bare(chance(0.9, 37, 1, 1, 150) & (np.arange(37) < 34)[:, None, None, None]),
        },
    ),
    **{
        f"ragged_soft_cap_{cap}": Case(
            dict(T=300, H=H, spread=spread), CAUSAL | {"logits_soft_cap": cap}
        )
        for cap, H, spread in [(2, 64, 1), (50.0, 128, 6), (1e6, 256, 2)]
    },
    "ragged_alibi": Case(
        dict(B=2, T=140, S=600, N=4, K=2, H=128),
        {"alibi_slopes": slopes(4), "query_offset": ints(460, -30)},
    ),
    "ragged_sinks": Case(
        dict(B=2, T=300, N=4, K=1, H=64),
        CAUSAL
        | {"sinks": np.float32([-np.inf, -2, 3, 200]), "query_offset": -20}
        | lengths(queries=(300, 150)),
    ),
    "score_mod_of_alibi": Case(dict(T=300, H=128), CAUSAL | {"score_mod": alibi(2)}),
    "ragged_score_mod_of_vectors": Case(
        dict(B=2, T=290, S=270, N=4, K=2),
        {
            "score_mod": vectors(2, 4, 290, 270),
            "query_offset": ints(0, 11),
            "scale": np.array(-0.2, "f"),
        },
    ),
    "score_mod_that_is_alike_along_a_row": Case(  # Its gradients hang on each row's sum of dS.
        dict(T=300, N=4),
        {
            "score_mod": modifier(
                lambda xp, s, b, n, i, j, slope, shift: s + slope * (j + 3000) + shift,
                slope=(slopes(4) / 16, lambda b, n, i, j: n),
                shift=(normal(), lambda b, n, i, j: ()),
            )
        },
    ),
    "ragged_score_mod_of_t5": Case(dict(B=2, T=290, S=200, N=2, K=1, H=64), {"score_mod": t5(2)}),
    "ragged_score_mod_by_distance": Case(
        dict(B=2, T=140, S=270, H=128),
        {"score_mod": by_distance(2, 2), "query_offset": ints(130, -7), "reproducible": True}
        | {"local_window_size": (100, 20), "bias": normal(140, 270)},
    ),
    "ragged_score_mod_whose_diagonals_hide_and_hold_nan": Case(
        dict(T=150),
        CAUSAL | {"score_mod": modifier(_nan_where_hidden, w=(normal(2), lambda b, n, i, j: n))},
    ),
    "ragged_decode_score_mod_of_t5": Case(
        dict(B=2, T=3, S=600, N=4, K=2, H=64), decoding(3, 600, 2) | {"score_mod": t5(4)}
    ),
    "score_mod_of_many_operations": Case(
        dict(B=2, T=140), {"score_mod": modifier(_many_operations)}
    ),
    "score_mod_that_hides_and_is_nan_where_hidden": Case(
        dict(T=200),
        CAUSAL
        | {
            "score_mod": modifier(
                lambda xp, s, b, n, i, j, w: xp.where(
                    j % 50 == 0, -np.inf, s * w * xp.log(i - j + 1)
                ),
                w=(normal(2) / 4, lambda b, n, i, j: n),
            )
        },
    ),
    **{
        f"ragged_dropout_{H}": Case(
            dict(B=2, T=290, S=333, K=1, H=H),
            CAUSAL | dropout(0.3) | {"query_offset": ints(43, -7)},
        )
        for H in (64, 128, 256)
    },
    **{
        f"ragged_reproducible_{H}": Case(
            dict(B=2, T=700, K=1, H=H, Hv=Hv),
            CAUSAL | {"segment_ids": DOCUMENTS, "reproducible": True},
        )
        for H, Hv in [(40, 64), (128, 128), (256, 256)]
    },
    "ragged_reproducible_window": Case(
        dict(B=2, T=650, S=600, N=4, K=2, H=80),
        {"local_window_size": (300, 20), "reproducible": True} | lengths((650, 200), (500, 600)),
    ),
    "reproducible_blocks_by_head": Case(
        dict(T=300, N=4, K=2, H=192, Hv=128),
        {"mask": blocks(chance(0.5, 4, 5, 5), 64), "reproducible": True, "bias": normal(300, 300)},
    ),
    "ragged_decode_terms_by_head": Case(
        dict(B=2, T=3, S=600, N=8, K=2, H=64),
        decoding(3, 600, 2)
        | {"alibi_slopes": slopes(8), "sinks": normal(8), "logits_soft_cap": 3.0}
        | {"bias": hidden(normal(2, 1, 3, 600), 0.1)},
    ),
    "ragged_decode_bias_by_head": Case(
        dict(B=2, T=1, S=333, N=4, K=2, H=128), {"bias": normal(4, 1, 333), "score_mod": alibi(4)}
    ),
    "ragged_decode_every_term": Case(
        dict(B=2, T=4, S=600, K=1, H=64), decoding(4, 600, 300) | everything(2, 2, 4, 600)
    ),
    "ragged_few_queries_sinks": Case(
        dict(T=140, S=3000, H=64), {"sinks": normal(2)} | dropout(0.2)
    ),
    "gpt_oss": Case(
        dict(T=600, N=8, K=1, H=64),
        {"local_window_size": (127, 0), "segment_ids": runs((0, 250, 1, 300, -1, 50))}
        | {"sinks": normal(8, dtype=jnp.bfloat16)},
    ),
    "gemma_2": Case(
        dict(T=600, K=1, H=256, spread=4),
        {"local_window_size": (255, 0), "segment_ids": runs((0, 250, 1, 300, -1, 50))}
        | {"logits_soft_cap": 50.0},
    ),
    **{
        f"ragged_every_term_{H}": Case(
            dict(B=2, T=700, K=1, H=H),
            CASES[f"ragged_every_mask_{H}"].options | everything(2, 2, 700, 700),
        )
        for H in (64, 128, 256)
    },
}
