"""Checks strategies on all devices, in a scan whose steps are recomputed for their gradient.

`python -m tests.support.scanned_strategies STRATEGY ...`
"""

import functools
import sys

import jax
import numpy as np

import jflash
from tests.support import oracle, ring, term_cases, with_reference
from tests.support.cases import CAUSAL, lengths

IDS = with_reference.runs((0, 70, 1, 50, -1, 8), (3, 128))
OPTIONS = CAUSAL | term_cases.dropout(0.2) | lengths((128, 101), (117, 128))
OPTIONS |= {"alibi_slopes": term_cases.slopes(8), "sinks": with_reference.normal(8)}
OPTIONS |= {"local_window_size": (110, 0)}


def scanned(strategy, steps):
    """For each step's inputs, what `oracle.run` returns."""
    policy = jax.checkpoint_policies.save_only_these_names(*jflash.RESIDUAL_NAMES)
    mesh, by_token = jax.sharding.Mesh(jax.devices(), "ring"), jax.P(None, None, "ring")
    specs = {"in_specs": (by_token, jax.P(), ring.BY_TOKEN), "out_specs": by_token}

    @jax.shard_map(mesh=mesh, **specs)
    def layers(tensors, terms, ids):
        @functools.partial(jax.checkpoint, policy=policy)
        def layer(_, own):
            return None, ring.attend(*own[0], ids, own[1], strategy=strategy, **OPTIONS)

        return jax.lax.scan(layer, None, (tensors, terms))[1]

    @jax.jit
    def everything(inputs, terms):
        return oracle.with_gradients(lambda *x: layers(x[:3], x[3], IDS), inputs, terms)

    arguments = ((inputs, *oracle.learned(OPTIONS)) for inputs in steps)
    results = jax.device_get(everything(*jax.tree.map(lambda *x: np.stack(x), *arguments)))
    return [jax.tree.map(lambda x, i=i: x[i], results) for i in range(len(steps))]


def main(*strategies):
    options = OPTIONS | {"segment_ids": IDS}
    drawn = (oracle.draw(np.float32, B=2, T=128, N=8, K=2, H=16, seed=i) for i in range(2))
    steps = [oracle.with_padding(inputs, np.nan, **options) for inputs in drawn]
    on_one_device = oracle.run(steps[0], **options)
    for strategy in strategies:
        found = scanned(strategy, steps)
        oracle.assert_close(found[0], on_one_device, np.float32)
        for inputs, results in zip(steps, found, strict=True):
            oracle.assert_accurate(results, inputs, **options)
        print(f"{strategy} on {jax.device_count()} devices: accurate")


if __name__ == "__main__":
    main(*sys.argv[1:])
