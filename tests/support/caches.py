"""Small `KVCache`s, and float64 attention on what they should hold."""

import numpy as np

import jflash
from jflash._selfcheck.reference import reference

N, K, H = 4, 2, 8


def small(**sizes):
    usual = dict(sequences=3, max_length=16, pages=8, page_size=4, num_kv_heads=K, head_size=H)
    return jflash.KVCache.create(**usual | {"dtype": "float32"} | sizes)


def tokens(*shape, seed=0, K=K):
    """Queries, keys and values."""
    random = np.random.default_rng(seed)
    return [random.standard_normal((*shape, heads, H), np.float32) for heads in (N, K, K)]


def of_last(query, key, value, **options):
    """The reference for one sequence, whose last tokens the queries are."""
    options = {"is_causal": True, "query_offset": len(key) - len(query)} | options
    d_out = np.zeros((1, *query.shape[:-1], value.shape[-1]))
    exact = reference(query[None], key[None], value[None], d_out, **options)
    return exact.out[0], exact.lse[0]


def held(cache, sequence):
    """The keys and values of a sequence in a cache of one layer, times their scales, in float64."""
    row = np.asarray(cache.ledger.page_table)[sequence]

    def of(pool):
        scale = pool.scale_of(0)
        scale = 1 if scale is None else np.asarray(scale, np.float64)[..., None]
        pages = np.asarray(pool.pages).astype(np.float64) * scale
        return pages[row].reshape(-1, *pages.shape[2:])[: int(cache.lengths[sequence])]

    return of(cache.keys[0]), of(cache.values[0])
