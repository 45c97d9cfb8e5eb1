"""Random serving histories, on a `KVCache` and on a plain list of tokens for each sequence."""

import collections
import functools

import jax
import numpy as np
import pytest

import jflash
from jflash._selfcheck.reference import reference
from tests.support.oracle import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:jflash runs its slow XLA back end")

SEQUENCES, LAYERS, PAGES, TOKENS, DRAFTS = 4, 2, 14, 24, 4
N, K, H = 4, 2, 8
in_place = functools.partial(jax.jit, donate_argnums=0)


@in_place
def step(cache, counts, query, key, value):
    cache, outputs = cache.extend(counts), []
    for layer in range(LAYERS):
        cache = cache.write(key[:, layer], value[:, layer], layer=layer)
        outputs.append(cache.attend(query, layer=layer))
    return cache, outputs, cache.positions(TOKENS)


accept, truncate, share, release, resume = (
    in_place(getattr(jflash.KVCache, name))
    for name in ("accept", "truncate", "share", "release", "resume")
)


class History:
    """`tokens[s]` is [length, key or value, layer, K, H]."""

    def __init__(self, seed, page_size, max_length, window, stacked):
        self.random = np.random.default_rng(seed)
        self.page_size, self.max_length, self.window = page_size, max_length, window
        sizes = dict(sequences=SEQUENCES, layers=LAYERS, pages=PAGES, num_kv_heads=K, head_size=H)
        cache = jflash.KVCache.create(
            **sizes,
            page_size=page_size,
            max_length=max_length,
            window=window,
            stacked=stacked,
            dtype="float32",
        )
        # Whatever a query should not see would show.
        self.cache = jax.tree.map(lambda x: x + np.nan if x.ndim == 4 else x, cache)
        self.tokens = [self.normal(0, 2, LAYERS, K, H)] * SEQUENCES
        self.added = np.zeros(SEQUENCES, int)
        self.refused = np.zeros(SEQUENCES, bool)
        self.seen = collections.Counter()

    def normal(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    @property
    def lengths(self):
        return np.array([len(x) for x in self.tokens])

    @property
    def table(self):
        return np.array(self.cache.ledger.page_table)

    def first_seen(self, length):
        return 0 if self.window is None else max(length - self.window, 0)

    def columns(self, length):
        """Those that a sequence of this length needs from now on."""
        return slice(self.first_seen(length) // self.page_size, -(-length // self.page_size))

    def free_pages(self):
        held = (row[self.columns(n)] for row, n in zip(self.table, self.lengths, strict=True))
        return PAGES - len(set(np.concatenate(list(held))))

    def append(self):
        counts = self.random.choice([0, 1, 1, 2, 4, 6], SEQUENCES)
        lengths, free = self.lengths, self.free_pages()
        needs = -(-(lengths + counts) // self.page_size) + (-lengths // self.page_size)
        assert np.array_equal(self.cache.pages_needed(counts), needs)
        is_too_long = lengths + counts > self.max_length
        self.seen["too long"] += is_too_long.sum()
        self.refused |= is_too_long
        for s in np.argsort(needs, kind="stable"):
            if needs[s] and not self.refused[s]:
                free -= needs[s]
                self.refused[s] = free < 0
                self.seen["out of pages"] += free < 0

        query, new = self.normal(TOKENS, N, H), self.normal(TOKENS, 2, LAYERS, K, H)
        query[counts.sum() :] = new[counts.sum() :] = np.nan
        self.cache, outputs, positions = step(self.cache, counts, query, new[:, 0], new[:, 1])
        outputs, positions = np.asarray(outputs), np.asarray(positions)
        self.added = np.where(self.refused, 0, counts)
        assert self.refused.all() or not outputs[:, counts.sum() :].any()
        for s, stop in enumerate(counts.cumsum()):
            own = slice(stop - counts[s], stop)
            if self.refused[s]:
                assert np.isnan(outputs[:, own]).all()
            elif counts[s]:
                self.tokens[s] = np.concatenate([self.tokens[s], new[own]])
                assert np.array_equal(positions[own], lengths[s] + np.arange(counts[s]))
                assert_close(outputs[:, own], self.attention(query[own], s), np.float32)

    def attention(self, query, s):
        T, S = len(query), len(self.tokens[s])
        options = {"query_offset": S - T, "local_window_size": (self.window, 0)}
        key, value = self.tokens[s].transpose(1, 2, 0, 3, 4)
        query = np.broadcast_to(query, (LAYERS, *query.shape))
        return reference(query, key, value, query, **options).out

    def accept(self):
        counts = self.random.integers(self.added + 1)
        path = self.random.integers(-99, 99, (SEQUENCES, DRAFTS))
        kept = list(self.tokens)
        for s, (count, added) in enumerate(zip(counts, self.added, strict=True)):
            among = added if count <= DRAFTS else count
            chosen = np.sort(self.random.choice(among, count, replace=False))
            path[s, :count] = chosen[:DRAFTS]
            start = len(kept[s]) - added
            kept[s] = np.concatenate([kept[s][:start], kept[s][start + chosen]])
            self.seen["moved"] += (chosen != np.arange(count)).any()
        was_refused = self.refused.copy()
        is_done = self.change("accept", lambda: accept(self.cache, counts, path)) & ~was_refused
        for s in np.flatnonzero(is_done):
            self.tokens[s], self.added[s] = kept[s], counts[s]

    def share(self):
        sources = self.random.integers(SEQUENCES, size=2)
        targets = self.random.choice(np.arange(-1, SEQUENCES), 2, replace=False)
        lengths = self.lengths[sources]
        if self.random.random() < 0.5:
            lengths = self.random.integers(lengths + 1)
        self.cut("share", sources, targets, lengths, share, sources, targets, lengths)

    def truncate(self):
        lengths = np.maximum(self.lengths - self.random.choice([0, 0, 1, 5], SEQUENCES), 0)
        self.cut("truncate", range(SEQUENCES), range(SEQUENCES), lengths, truncate, lengths)

    def cut(self, name, sources, targets, lengths, method, *arguments):
        self.resume()
        tokens, table = list(self.tokens), self.table
        wanted = [x for x in zip(sources, targets, lengths, strict=True) if x[1] >= 0]
        gone = [t for s, t, n in wanted if (table[s, self.columns(n)] < 0).any()]
        self.seen["gone"] += len(gone)
        self.refused[gone] = True
        is_done = self.change(name, lambda: method(self.cache, *arguments))
        for source, target, length in wanted:
            if is_done[target]:
                cut = len(tokens[source]) - length
                self.added[target] = max(self.added[target] - cut, 0) * (source == target)
                self.tokens[target] = tokens[source][:length]

    def change(self, name, call):
        """Flags for those that it served. Only a lack of pages for copies may refuse more."""
        before = set(self.table.ravel()) - {-1}
        self.cache = call()
        copies = len(set(self.table.ravel()) - {-1} - before)
        self.seen[f"{name} copied"] += copies
        if (self.cache.refused & ~self.refused).any():
            most = 1 if name != "accept" else 1 + -(-DRAFTS * 2 // self.page_size)
            assert PAGES - len(before) - copies < most
            self.seen["no page for a copy"] += 1
        self.refused |= np.asarray(self.cache.refused)
        return ~self.refused

    def release(self):
        chosen = self.random.random(SEQUENCES) < 0.3
        self.cache = release(self.cache, chosen)
        self.tokens = [
            x[:0] if is_chosen else x for x, is_chosen in zip(self.tokens, chosen, strict=True)
        ]
        self.added[chosen], self.refused[chosen] = 0, False

    def resume(self):
        self.cache = resume(self.cache, self.refused)
        self.refused = np.zeros(SEQUENCES, bool)

    def check(self):
        assert np.array_equal(self.cache.lengths, self.lengths)
        assert np.array_equal(self.cache.refused, self.refused)
        assert self.cache.free_pages == self.free_pages()
        pools = np.array([[x.pages for x in side] for side in (self.cache.keys, self.cache.values)])
        pools = pools.reshape(2, LAYERS, PAGES, self.page_size, K, H)
        for row, tokens in zip(self.table, self.tokens, strict=True):
            columns = self.columns(len(tokens))
            assert (row[columns] >= 0).all()
            assert (row[columns.stop :] == -1).all()
            at = np.arange(self.first_seen(len(tokens)), len(tokens))
            stored = pools[:, :, row[at // self.page_size], at % self.page_size]
            assert np.array_equal(np.moveaxis(stored, 2, 0), tokens[at])


@pytest.mark.parametrize(
    ("page_size", "max_length", "window", "stacked"),
    [(4, 24, None, False), (3, 48, 5, True), (1, 8, None, True)],
)
def test_no_token_is_lost_and_no_page_leaks(page_size, max_length, window, stacked):
    seen = collections.Counter()
    weights = {"append": 8, "accept": 4, "share": 4, "truncate": 1, "release": 1, "resume": 2}
    for seed in range(4):
        history = History(seed, page_size, max_length, window, stacked)
        for name in history.random.choice(np.repeat(*zip(*weights.items(), strict=True)), 250):
            getattr(history, name)()
            history.check()
        assert release(history.cache, np.ones(SEQUENCES, bool)).free_pages == PAGES
        seen += history.seen
    wanted = {"too long", "out of pages", "moved"}
    if page_size > 1:
        wanted |= {"accept copied", "share copied", "truncate copied", "no page for a copy"}
    assert set(seen) >= wanted | ({"gone"} if window else set())
