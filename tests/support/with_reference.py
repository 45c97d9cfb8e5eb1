"""Masks, `score_mod` and dropout beside their meaning in NumPy, which the reference gets."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import threefry_2x32

from jflash import masks
from jflash._selfcheck.reference import ScoreMod


@dataclasses.dataclass(frozen=True)
class PairedMask:
    """A mask for jflash, and the rule by which the reference computes the same mask."""

    mask: Any
    rule: Callable  # Of batch row, head, query row, query position and key.
    padding: Any = False  # Which queries it makes padding, [B, T] or [T].
    key_padding: Any = False

    def __call__(self, *indices):
        return self.rule(*indices)

    def __and__(self, other):
        padding = self.padding | other.padding, self.key_padding | other.key_padding
        return PairedMask(self.mask & other.mask, lambda *at: self(*at) & other(*at), *padding)

    def __or__(self, other):
        padding = self.padding & other.padding, self.key_padding & other.key_padding
        return PairedMask(self.mask | other.mask, lambda *at: self(*at) | other(*at), *padding)

    def __invert__(self):
        def rule(b, n, row, i, j):
            is_padding = _look_up(self.padding, b, row) | _look_up(self.key_padding, b, j)
            return ~(self(b, n, row, i, j) | is_padding)

        return PairedMask(~self.mask, rule, self.padding, self.key_padding)

    def __repr__(self):
        return repr(self.mask)


def _look_up(table, *index):
    table = np.reshape(table, (1,) * (len(index) - np.ndim(table)) + np.shape(table))
    return table[
        tuple(i if size > 1 else 0 * i for i, size in zip(index, table.shape, strict=True))
    ]


def causal():
    return PairedMask(masks.Causal(), lambda b, n, row, i, j: j <= i)


def window(left, right):
    before, after = (np.inf if side is None else side for side in (left, right))
    return PairedMask(
        masks.Window(left, right), lambda b, n, _, i, j: (i - j <= before) & (j - i <= after)
    )


def prefix(length):
    return PairedMask(masks.Prefix(length), lambda b, n, row, i, j: j < _look_up(length, b))


def segments(ids, key_ids=None):
    def rule(b, n, row, i, j):
        own = _look_up(ids, b, row)
        return (own >= 0) & (own == _look_up(ids if key_ids is None else key_ids, b, j))

    return PairedMask(
        masks.Segments(ids, key_ids), rule, ids < 0, (ids if key_ids is None else key_ids) < 0
    )


def _by_head(table, n):
    """Each head's place in [..., N or K or 1, _, _]. The reference asks about all heads at once."""
    heads = table.shape[-3] if table.ndim > 2 else 1
    return n // max(np.size(n) // heads, 1)


def blocks(layout, size):
    (height, width), (R, C) = np.broadcast_to(size, 2), layout.shape[-2:]

    def rule(b, n, row, i, j):
        r, c = row // height, j // width
        return (r < R) & (c < C) & (_look_up(layout, b, _by_head(layout, n), r % R, c % C) != 0)

    return PairedMask(masks.Blocks(layout, size), rule)


def selected(indices, size):
    height, width = np.broadcast_to(size, 2)
    R, count = indices.shape[-2:]

    def rule(b, n, row, i, j):
        seen = np.zeros(np.broadcast(row, j).shape, bool)
        for k in range(count):
            listed = _look_up(indices[..., k], b, _by_head(indices, n), row // height % R)
            seen = seen | (listed == j // width)
        return seen & (row // height < R)

    return PairedMask(masks.Selected(indices, size), rule)


def random_indices(blocks, *shape, seed=0):
    """With repeats, and with a few on either side of the range of this many blocks."""
    return np.random.default_rng(seed).integers(-1, blocks + 1, shape, np.int32)


def neighborhood(shape, size, dilation=1):
    def along(length, size, dilation):
        """Each query's keys are the `size` of its residue class that lie nearest."""
        seen = np.zeros((length, length), bool)
        for query in range(length):
            keys = np.arange(query % dilation, length, dilation)
            seen[query, keys[np.argsort(abs(keys - query), kind="stable")[:size]]] = True
        return seen

    lengths, sizes, dilations = np.broadcast_arrays(np.atleast_1d(shape), size, dilation)
    tables, tokens = list(map(along, lengths, sizes, dilations)), lengths.prod()

    def rule(b, n, row, i, j):
        seen = (i >= 0) & (i < tokens) & (j < tokens)
        queries, keys = (np.unravel_index(x % tokens, lengths) for x in (i, j))
        for table, query, key in zip(tables, queries, keys, strict=True):
            seen = seen & table[query, key]
        return seen

    return PairedMask(masks.Neighborhood(shape, size, dilation), rule)


def random_neighborhood(random, tokens):
    """On a grid of 1 to 3 axes with this many tokens."""
    shape = [tokens]
    for _ in range(random.integers(3)):
        length = random.choice([x for x in range(1, shape[-1] + 1) if shape[-1] % x == 0])
        shape[-1:] = length, shape[-1] // length
    dilation = [random.integers(1, min(length, 3) + 1) for length in shape]
    size = [random.integers(1, x // step + 1) for x, step in zip(shape, dilation, strict=True)]
    return neighborhood(shape, size, dilation)


def tree(parents, first_draft=None):
    """`first_draft` is the key of each row's query 0. By default, that is the query's position."""
    trees = np.atleast_2d(parents)
    D = trees.shape[1]
    is_ancestor = np.zeros((len(trees), D + 1, D + 1), bool)
    for b, draft in np.ndindex(trees.shape):
        ancestor = draft
        while ancestor >= 0:
            is_ancestor[b, draft, ancestor] = True
            ancestor = trees[b, ancestor]

    def rule(b, n, row, i, j):
        draft = j - (i - row if first_draft is None else _look_up(first_draft, b))
        among_drafts = _look_up(is_ancestor, b, row.clip(0, D), draft.clip(0, D))
        return np.where(row < D, (draft < 0) | among_drafts, draft <= row)

    return PairedMask(masks.Tree(parents), rule)


def random_parents(*shape, seed=0):
    """Deep trees with a few roots: most drafts follow one of the three before them."""
    drafts = np.arange(shape[-1])
    steps = np.random.default_rng(seed).choice([1, 1, 2, 3, 9], shape)
    return np.maximum(drafts - steps, -1).astype(np.int32)


def array(booleans):
    # A mask object on the left lets two arrays be joined too.
    return PairedMask(masks.Window(None, None) & booleans, bare(booleans).rule)


def bare(booleans):
    return PairedMask(booleans, lambda b, n, row, i, j: _look_up(booleans, b, n, row, j))


def function(fn, *arrays):
    """`fn(b, n, i, j, *arrays)` must work on NumPy's arrays and on JAX's."""
    captured = jax.tree.map(jnp.asarray, arrays)
    mask = masks.FromFunction(lambda *at: fn(*at, *captured))
    return PairedMask(mask, lambda b, n, row, i, j: fn(b, n, i, j, *arrays))


def random_mask(random, B, N, T, S, linear=False, depth=2):
    """Any of the masks, or up to four of them joined. `linear` leaves out the tables."""
    if depth and random.random() < 0.75:
        a, b = (random_mask(random, B, N, T, S, linear, depth - 1) for _ in range(2))
        joined = a & b if random.random() < 0.5 else a | b
        return ~joined if random.random() < 0.15 else joined

    def some_axes(*shape):
        return [random.choice([1, size]) for size in shape]

    def ids(length):
        cuts = random.random((B, length)) < random.choice([0.01, 0.05, 1])
        return random.integers(-1, 5, length + 1, np.int32)[cuts.cumsum(1)]

    def reach():
        return None if random.random() < 0.2 else int(random.integers(S))

    height, width = map(int, random.choice([1, 5, 16, 48, 64, 128, 200], 2))
    layout = *some_axes(B, N), -(-T // height), -(-S // width)
    kinds = [
        causal,
        lambda: window(reach(), reach()),
        lambda: prefix(random.integers(0, S + 2, B, np.int32)),
        lambda: segments(ids(T), ids(S)),
        lambda: array(random.random(some_axes(B, N, 1, S)) < 0.7),
        lambda: blocks(random.random(layout) < 0.5, (height, width)),
        lambda: array(random.random(some_axes(B, N, T, S)) < 0.5),
        lambda: function(lambda b, n, i, j, x: (i + x[j] + b) % 7 > n, ids(S)[0]),
        lambda: selected(random.integers(-1, layout[3] + 1, (*layout[:3], 3)), (height, width)),
        lambda: random_neighborhood(random, S),
    ]
    return random.choice(kinds[:5] if linear else kinds)()


def modifier(fn, **reads):
    """`fn(xp, score, b, n, i, j, *values)`. Each of `reads` is an array and where to read it."""

    def function(score, *rest):
        return fn(jnp if isinstance(score, jax.Array) else np, score, *rest)

    return ScoreMod(function, *({name: x[i] for name, x in reads.items()} for i in range(2)))


def closure(paired, arrays):
    """The `score_mod` that a user would write, which captures these arrays."""
    captured = {name: jnp.asarray(arrays[name]) for name in paired.places}

    def score_mod(score, *at):
        values = (x[paired.places[name](*at)] for name, x in captured.items())
        return paired.function(score, *at, *values)

    return score_mod


def kept(key, rate, B, N, T, S, query_offset=0):
    """Which weights dropout keeps, [B, N, T, S], by its definition in docs/design.md."""

    def threefry(key, *counter):
        counter = np.stack(np.broadcast_arrays(*counter)).astype(np.uint32)
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            return np.asarray(threefry_2x32(key, counter))

    def head(b, n):
        words, i = threefry(key, b, n), np.arange(T) + np.broadcast_to(query_offset, B)[b]
        (w, x), (y, z) = threefry(words, 0, i)[..., None], threefry(words, 1, np.arange(S))
        return (w | 1) * y + x * (z | 1) >= round(rate * 2**32)

    return np.array([[head(b, n) for n in range(N)] for b in range(B)])


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def chance(share, *shape, seed=0):
    return np.random.default_rng(seed).random(shape) < share


def runs(*rows):
    """Ids from each row's pairs of an id and how often it repeats."""
    return np.array([np.repeat(row[::2], row[1::2]) for row in rows], np.int32)
