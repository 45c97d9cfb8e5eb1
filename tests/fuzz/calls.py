"""Draws the shapes and options of a call."""

import numpy as np

from tests.support import term_cases, with_reference
from tests.support.cases import decoding

#: The float64 reference takes about a second for this many scores, or elements of a tensor.
MOST_SCORES, MOST_ELEMENTS = 6_000_000, 2_000_000
HEAD_SIZES = 1, 8, 20, 32, 40, 64, 64, 64, 72, 80, 96, 128, 128, 128, 160, 192, 256, 256
#: Pairs of H and Hv past 256, on which the kernels have other tiles.
WIDE_HEADS = [
    *[(576, 512), (512, 512)] * 4,
    *[(320, 256), (384, 384), (288, 256), (264, 72), (128, 512), (448, 448), (576, 64), (300, 300)],
]
#: The ranges of B, T and S that lead to each kind of launch plan.
FAMILIES = [
    ((1, 4), (1, 1500), (1, 1500)),
    ((1, 4), (100, 1500), None),  # As many keys as queries.
    ((1, 1), (1500, 2450), None),
    ((8, 60), (60, 600), None),
    ((1, 40), (1, 64), (300, 10_000)),
    ((1, 2), (65, 400), (2000, 8000)),
    ((1, 3), (1000, 5000), (1, 200)),
]


def pick(random, *choices):
    return choices[random.integers(len(choices))]


def size(random, low, high):
    """Uniform in the logarithm, and often at or beside the edge of a tile."""
    x = int(np.exp(random.uniform(np.log(low), np.log(high + 1))))
    if x > 64 and random.random() < 0.5:
        return x // 64 * 64 + pick(random, -1, 0, 0, 0, 1)
    return x


def is_wide(seed):
    """Whether this seed's heads are among `WIDE_HEADS`."""
    return seed % 5 == 2


def shape(random, wide=False):
    batch, queries, keys = pick(random, *FAMILIES)
    B, T, H = size(random, *batch), size(random, *queries), pick(random, *HEAD_SIZES)
    S, Hv = size(random, *keys) if keys else T, pick(random, H, H, H, pick(random, *HEAD_SIZES))
    K, group = pick(random, 1, 1, 2, 3, 4, 8), pick(random, 1, 1, 1, 2, 3, 4, 7, 8, 16)
    if wide:
        H, Hv = pick(random, *WIDE_HEADS)
    B, K, group = within_budget(random, B, K, group, T, S, max(H, Hv))
    return dict(B=B, T=T, S=S, N=K * group, K=K, H=H, Hv=Hv)


def within_budget(random, B, K, group, T, S, H):
    """The first three sizes, halved at random until the reference is quick."""

    def is_too_large():
        elements = B * K * max(group * T, S) * H
        if H <= 256:
            return B * K * group * T * S > MOST_SCORES or elements > MOST_ELEMENTS
        # Wide heads get more room, or few calls would have several. Reading a head's keys costs
        # the reference as much as 32 more queries.
        return B * K * group * (T + 32) * S > MOST_SCORES or elements > 4 * MOST_ELEMENTS

    while is_too_large() and B * K * group > 1:
        B, K, group = (max(x * pick(random, 1, 2, 2) // 2, 1) for x in (B, K, group))
    return B, K, group


def some(random, share, options):
    """Each entry is a function that makes some options."""
    return {name: x for make in options if random.random() < share for name, x in make().items()}


def neighbourhood(random):
    """Integer arithmetic, as on the pixels of an image."""
    width, reach = pick(random, 7, 16, 24, 32, 64), int(random.integers(1, 9))

    def near(b, n, i, j):
        return (abs(i // width - j // width) <= reach) & (abs(i % width - j % width) <= reach)

    return with_reference.function(near)


def window(random, S):
    return tuple(pick(random, None, 0, size(random, 1, S), size(random, 1, S)) for _ in range(2))


def masking(random, B, T, S, N, **_):
    def per_row(low, high):
        """Traced, or else a Python int, for which the schedule is made at trace time."""
        values = random.integers(low, high + 1, B, np.int32)
        return pick(random, values, values, int(values[0]))

    def documents(length):
        cuts = random.random((B, length)) < pick(random, 0.002, 0.02, 0.5)
        return random.integers(-1, 6, length + 1, np.int32)[cuts.cumsum(1)]

    options = pick(random, {}, {}, {"is_causal": True}, {"is_causal": True, "query_offset": S - T})
    if T < S and random.random() < 0.4:
        options = decoding(T, *random.integers(0, S + 1, B))
        if random.random() < 0.5:  # The position alone then hides the rest of the cache.
            del options["key_value_seq_lengths"]
    more = [
        lambda: {"local_window_size": window(random, S)},
        lambda: {"query_offset": pick(random, S - T, per_row(-T // 2, S))},
        lambda: {"query_seq_lengths": per_row(0, T)},
        lambda: {"key_value_seq_lengths": per_row(0, S)},
        lambda: {"segment_ids": documents(T) if T == S else (documents(T), documents(S))},
        lambda: {"mask": neighbourhood(random)},
        lambda: {"mask": with_reference.random_mask(random, B, N, T, S)},
        lambda: {"mask": with_reference.random_mask(random, B, N, T, S, linear=True)},
    ]
    return some(random, pick(random, 0, 0.15, 0.3), more) | options


def without_positions(random, N):
    return [
        lambda: {"logits_soft_cap": pick(random, 2.0, 30.0, 50.0)},
        lambda: {"sinks": with_reference.normal(N)},
        lambda: {"scale": pick(random, 0.05, -0.1, np.array(0.2, np.float32))},
        lambda: {"reproducible": True},
    ]


def terms(random, dtype, B, T, S, N, **_):
    def bias():
        sizes = (pick(random, 1, x, x) for x in (B, N, T, S))
        values = with_reference.normal(*sizes, dtype=pick(random, dtype, np.float32))
        return {"bias": pick(random, values, term_cases.hidden(values, 0.1))}

    options = [
        *without_positions(random, N),
        bias,
        lambda: {"alibi_slopes": term_cases.slopes(N)},
        lambda: {"score_mod": pick(random, term_cases.alibi(N), term_cases.vectors(B, N, T, S))},
        lambda: term_cases.dropout(pick(random, 0.1, 0.5)),
    ]
    return some(random, pick(random, 0, 0, 0.15, 0.4), options)


def packing(random, T, S, N, **_):
    """The options of `attention_varlen`. Sequences may be empty, and the tail is padding."""
    count = size(random, 1, 40)

    def boundaries(total):
        ends = np.sort(random.integers(0, total + 1, count, np.int32))
        ends[-1] = pick(random, total, ends[-1])
        return np.pad(ends, (1, 0))

    queries = boundaries(T)
    options = [
        lambda: {"is_causal": True},
        lambda: {"local_window_size": window(random, S)},
        lambda: {"mask": with_reference.causal() | with_reference.prefix(size(random, 1, 50))},
    ]
    return (
        {"cu_seqlens_q": queries, "cu_seqlens_k": queries if T == S else boundaries(S)}
        | some(random, 0.3, options)
        | some(random, 0.15, without_positions(random, N))
    )
