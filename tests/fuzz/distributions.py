"""Ways to turn normal inputs into harder ones. Each takes a generator and `oracle.Inputs`."""

import jax.numpy as jnp
import numpy as np

from tests.support import oracle


def _times(inputs, factor, *names):
    def scaled(x):
        largest = float(jnp.finfo(x.dtype).max)
        return (x.astype(np.float64) * factor).clip(-largest, largest).astype(x.dtype)

    return inputs._replace(**{name: scaled(getattr(inputs, name)) for name in names})


def normal(random, inputs):
    return inputs


def means(random, inputs):
    return oracle.with_means(inputs, random.uniform(1, 8))


def large_logits(random, inputs):
    """Up to 10^9. In float16 up to 10^8, with cotangents so small that dQ and dK fit too."""
    is_narrow = inputs.query.dtype == jnp.float16
    spread = 10 ** (random.uniform(1, 8 if is_narrow else 9) / 2)
    inputs = _times(inputs, spread, "query", "key")
    return _times(inputs, min(10 / spread, 1), "d_out", "d_lse") if is_narrow else inputs


def sink_keys(random, inputs):
    """A few keys share a component with all queries, which lifts their logits by up to 60."""
    query, key = (x.astype(np.float64) for x in inputs[:2])
    (_, S, _, H), lift = key.shape, random.uniform(5, 60)
    query[..., 0] = 4
    key[:, random.integers(0, random.choice([min(S, 4), S]), 3), :, 0] = lift * H**0.5 / 4
    dtype = inputs.query.dtype
    return inputs._replace(query=query.astype(dtype), key=key.astype(dtype))


def tiny(random, inputs):
    """So small that the product of any three is still a normal number."""
    factor = float(jnp.finfo(inputs.query.dtype).tiny) ** 0.25
    groups = ("query",), ("key",), ("value",), ("d_out", "d_lse")
    chosen = random.permutation(len(groups))[: random.integers(1, 4)]
    return _times(inputs, factor, *(name for i in chosen for name in groups[i]))


DISTRIBUTIONS = normal, normal, means, large_logits, sink_keys, tiny


def suited_to(options):
    """The reference takes a `score_mod`'s derivative by differences, which large logits drown."""
    return [x for x in DISTRIBUTIONS if x is not large_logits or "score_mod" not in options]
