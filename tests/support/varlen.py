"""Runs `attention_varlen`, and states its packed sequences as a mask for the reference."""

import functools

import jax
import numpy as np

import jflash
from jflash._selfcheck.reference import visible
from tests.support import with_reference
from tests.support.oracle import with_gradients


def packed(T, S, N, cu_q, cu_k, mask=None, query_offset=0, **options):
    """The reference's options: each sequence's own mask, placed along the diagonal."""
    seen, ids = np.zeros((N, T, S), bool), (np.full(T, -1), np.full(S, -1))
    for b in range(len(cu_q) - 1):
        rows, keys = slice(*cu_q[b : b + 2]), slice(*cu_k[b : b + 2])
        ids[0][rows], ids[1][keys], (t, s) = b, b, seen[0, rows, keys].shape
        rule = mask and (lambda _, *at, b=b: mask(np.full((1,) * 4, b), *at))
        seen[:, rows, keys] = visible(
            1, t, s, N, mask=rule, query_offset=s - t + query_offset, **options
        )
    return {"mask": with_reference.bare(seen), "segment_ids": ids}


def as_a_mask(shape, options):
    """The reference's options, from those of `attend`."""
    masking = {x: options[x] for x in ("is_causal", "local_window_size", "mask") if x in options}
    terms = {name: x for name, x in options.items() if name not in masking}
    boundaries = terms.pop("cu_seqlens_q"), terms.pop("cu_seqlens_k")
    return terms | packed(*(shape[x] for x in "TSN"), *boundaries, **masking)


def attend(query, key, value, arrays=(), **options):
    """As `oracle.attend`, on one batch row."""
    tensors, options = (query[0], key[0], value[0]), options | dict(arrays)
    return [x[None] for x in jflash.attention_varlen(*tensors, return_residual=True, **options)]


def run(inputs, cu_q, cu_k, implementation, mask=None, **options):
    @jax.jit
    def both(inputs, cu_q, cu_k, mask):
        call = functools.partial(
            jflash.attention_varlen,
            cu_seqlens_q=cu_q,
            cu_seqlens_k=cu_k,
            mask=mask,
            return_residual=True,
            implementation=implementation,
            **options,
        )
        return [x[None] for x in with_gradients(call, jax.tree.map(lambda x: x[0], inputs))]

    return both(inputs, cu_q, cu_k, mask and mask.mask)
