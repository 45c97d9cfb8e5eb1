"""Turns the rows of a dense call into the sequences of a paged one, and its results back."""

import jax
import jax.numpy as jnp
import numpy as np

from jflash._api.paged import parse_paged
from jflash._api.serve import serve
from tests.support import oracle


def shuffled_table(rows, keys, page_size):
    return np.random.default_rng(1).permutation(rows * -(-keys // page_size)).reshape(rows, -1)


def pool_of(x, table, page_size):
    """From [B, S, ...]. Slots past S repeat the last key."""
    spare = [(0, 0), (0, table.shape[1] * page_size - x.shape[1])] + [(0, 0)] * (x.ndim - 2)
    pages = np.pad(x, spare, "edge").reshape(-1, page_size, *x.shape[2:])
    return pages[np.argsort(table.ravel())]


def attend(query, pools, table, keys, queries=None, **options):
    """out and lse of the first `queries` of each row of [B, T, N, H], with padding behind them.

    The second pool is None if the first is a joint one or a latent.
    """
    B, T, *_ = query.shape
    is_real = np.arange(T) < np.broadcast_to(1 if queries is None else queries, B)[:, None]
    packed, boundaries = query[is_real], None
    if queries is not None:
        packed = np.concatenate([packed, np.full_like(packed[:3], np.nan)])
        boundaries = np.cumsum([0, *queries])
    options |= {"mask": options["mask"].mask} if "mask" in options else {}
    options = {"is_causal": True, "implementation": "triton", "return_residual": True} | options

    @jax.jit
    def call(*arrays):
        is_joint = pools[1] is None and "value_size" not in options
        return serve(parse_paged(*arrays, options, is_joint=is_joint))

    results = []
    found = call(packed, pools, table, np.asarray(keys), boundaries)
    for x, filler in zip(map(np.asarray, found), (0, -np.inf), strict=True):
        np.testing.assert_array_equal(x[is_real.sum() :].astype(np.float32), filler)
        results.append(np.full((B, T, *x.shape[1:]), filler, x.dtype))
        results[-1][is_real] = x[: is_real.sum()]
    return results


def check(
    inputs,
    keys,
    queries,
    page_size,
    stored=(None, None),
    is_joint=False,
    is_latent=False,
    **options,
):
    """Holds a paged call to the contract, with NaN in all idle slots and in their scales.

    `stored` names the dtypes of keys and of values that have 8 bits. Each token gets a scale.
    A latent's values are as many of the keys' columns as `inputs.value` has.
    """
    B, S, *_ = inputs.key.shape
    own = np.broadcast_to(1 if queries is None else queries, B)
    dense = options | {"is_causal": True, "query_offset": np.array(keys) - own}
    dense |= {"query_seq_lengths": own, "key_value_seq_lengths": np.array(keys)}
    dense.pop("batch_invariant", None)
    inputs = oracle.with_padding(inputs, np.nan, **dense)
    table = shuffled_table(B, S, page_size)
    pools = []
    for name, dtype in zip(("key", "value"), stored, strict=True):
        x = getattr(inputs, name)
        if dtype is not None:
            scale = np.abs(x.astype(np.float32)).max(-1, keepdims=True) / 100
            with np.errstate(invalid="ignore"):
                x = (x / scale).astype(dtype)
            meant = (x.astype(np.float32) * scale).astype(inputs.query.dtype)
            inputs = inputs._replace(**{name: meant})
            options[f"{name}_scale"] = pool_of(scale[..., 0], table, page_size)
        pools.append(pool_of(x, table, page_size))
    if is_latent:
        options["value_size"] = inputs.value.shape[-1]
        inputs = inputs._replace(value=inputs.key[..., : options["value_size"]])
        pools[1] = None
    if is_joint:
        pools = [jnp.concatenate(pools, -1), None]
    table = np.where(np.arange(table.shape[1]) * page_size < np.c_[list(keys)], table, -1)
    results = attend(inputs.query, pools, table, keys, queries, **options)
    oracle.assert_accurate(results, inputs, **dense)
