"""Runs the example models, and compares their logits."""

import jax
import numpy as np

from examples import gpt2

TOLERANCE = 1e-3


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    difference = np.abs(np.asarray(actual) - expected).max()
    print(f"largest difference: {difference:.1e}")
    assert difference <= TOLERANCE


apply = jax.jit(lambda model, *arguments: model.apply(*arguments), static_argnums=0)


def logits_of(model, variables, *arguments):
    return np.asarray(apply(model, variables, *map(np.asarray, arguments)))


def with_random_variables(model, inputs=1):
    """Large weights, so that every position and every key matters to the logits."""
    random = np.random.default_rng(0)
    shapes = jax.eval_shape(model.init, jax.random.key(0), *np.zeros((inputs, 1, 1), np.int32))
    return model, jax.tree.map(lambda x: random.normal(0, 0.5, x.shape).astype(x.dtype), shapes)


def pack(documents, padding):
    """One row of tokens, and its segment ids."""
    ids = np.repeat([*range(len(documents)), -1], [*map(len, documents), padding])
    return np.concatenate([*documents, [0] * padding])[None], ids[None]


def cached_logits(model, variables, tokens, sizes, segment_ids=None):
    """The logits of tokens that enter the cache in pieces of these sizes."""
    cache, pieces = gpt2.empty_cache(model, *tokens.shape), []
    for piece in np.split(tokens, np.cumsum(sizes)[:-1], 1):
        logits, cache = gpt2.extend(model, variables, cache, piece, segment_ids)
        pieces.append(logits)
    return np.concatenate(pieces, 1)
