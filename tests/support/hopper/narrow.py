"""Plain Pallas for the PTX of the narrow kernel. Its operands stay in their natural order."""

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

TAG = 0x5A5A5A00


def by_warp(x):
    return x.reshape(4, 16, -1)


def read(tile, columns):
    chunks = [tile.ref[c] for c in range(tile.chunks)]
    return jnp.concatenate(chunks, 1)[:, :columns].astype(jnp.float32)


def load_queries(source, rows, for_8_bits):
    found = source[...].at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return jnp.pad(found, ((0, 0), (0, -found.shape[1] % 16)))


def narrow_scores(keys, queries, count):
    own = by_warp(queries.astype(jnp.float32))[:, :count]
    return (by_warp(read(keys, queries.shape[1])) @ own.mT).reshape(64, count)


def narrow_sums(values, weights, sums, start, stop):
    queries = weights.shape[1]
    row = jnp.arange(64)[:, None]
    kept = jnp.where((start <= row) & (row < stop), read(values, sums.shape[1] // queries * 16), 0)
    added = by_warp(kept).mT @ by_warp(weights.astype(jnp.float32))
    return sums + added.reshape(4, -1, 16, queries).swapaxes(1, 2).reshape(sums.shape)


def over_keys(operation, x):
    reduce = {"max": jnp.max, "add": jnp.sum}[operation]
    return jnp.repeat(reduce(by_warp(x), axis=1), 16, axis=0)


def rows_as_columns(x, count):
    return jnp.repeat(x.reshape(4, 16)[:, :count], 16, axis=0)


def store_transposed(target, first, stride, x, queries, from_8_bits):
    runs = x.reshape(4, 16, -1, queries).transpose(0, 3, 2, 1).reshape(4 * queries, -1)
    store_runs(target, stride * jnp.arange(len(runs)), first, runs)


def load_runs(source, at, offset, width):
    starts = at + offset
    found = source[...].at[starts[:, None] + jnp.arange(width)].get(mode="fill")
    return jnp.where(at[:, None] < 0, 0, found)


def store_runs(target, at, offset, x):
    order = jnp.argsort(at < 0)
    starts = at + offset

    def one(i, _):
        target[pl.ds(starts[order[i]], x.shape[1])] = x[order[i]]

    lax.fori_loop(0, (at >= 0).sum(), one, None)


def expect_arrival(counter):
    found = counter[0]
    counter[0] = jnp.where(found & -256 == TAG, found, TAG)


def is_last_to_arrive(counter, blocks):
    found = counter[0] + 1
    is_last = found == TAG + blocks
    counter[0] = jnp.where(is_last, 0, found)
    return is_last


STAND_INS = {
    function.__name__: function
    for function in (
        *(load_queries, narrow_scores, narrow_sums, over_keys, rows_as_columns, store_transposed),
        *(load_runs, store_runs, expect_arrival, is_last_to_arrive),
    )
}
