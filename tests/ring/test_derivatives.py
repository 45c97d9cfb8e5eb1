"""Second derivatives around a ring meet the guarantee, as those on one device do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jflash
from tests.support import ring
from tests.support.cases import CAUSAL, lengths
from tests.support.derivatives import cases, ways
from tests.support.derivatives.oracle import TENSORS, Sample, check_each, sample
from tests.support.oracle import draw
from tests.support.term_cases import dropout, slopes, t5
from tests.support.with_reference import normal, runs

BOTH_ORDERS = pytest.mark.parametrize("way", [ways.forward_over_reverse, ways.reverse_over_reverse])


def _around_a_ring(query, key, value, terms, *, forward_mode, segment_ids=None, **options):
    """Of two devices. One GPU still has two chunks of each side to add up."""
    mesh = Mesh(jax.devices()[:2], ("ring",))

    @jax.shard_map(mesh=mesh, in_specs=(ring.BY_TOKEN, P()), out_specs=ring.BY_TOKEN)
    def on_shards(tokens, terms):
        return ring.attend(*tokens, terms, order="zigzag", **options)

    in_order = query, key, value, segment_ids
    tokens = jax.tree.map(lambda x: jflash.to_zigzag(x, mesh.size), in_order)
    return [jflash.from_zigzag(x, mesh.size) for x in on_shards(tokens, terms)]


class RingSample(Sample):
    attend = staticmethod(_around_a_ring)


def check_around_a_ring(samples, implementation):
    samples = {name: RingSample(*x) for name, x in samples.items()}
    check_each(samples, implementation, stays_on_xla=True)


@BOTH_ORDERS
@pytest.mark.parametrize("kind", [jnp.bfloat16, jnp.float16])
def test_large_terms_that_cancel(kind, way, implementation):
    check_around_a_ring(cases.hard_samples(way, kind, T=80, S=140, N=1, H=64), implementation)


OPTIONS = {
    "lengths": CAUSAL | lengths((40, 25), (40, 30)) | {"sinks": normal(2), "query_offset": -3},
    "documents": {"segment_ids": runs((0, 15, 1, 18, -1, 7), (0, 40)), "scale": np.float32(0.2)},
    "terms": CAUSAL | dropout(0.2) | {"alibi_slopes": slopes(2), "score_mod": t5(2)},
}


@BOTH_ORDERS
@pytest.mark.parametrize("name", OPTIONS)
def test_masks_and_terms(name, way, implementation, dtype):
    """With NaN in padding, and in its tangents and cotangents."""
    options = OPTIONS[name]
    along = [*TENSORS, "alibi_slopes", "table", "d_out"] if name == "terms" else None
    given = sample(way, draw(dtype, B=2, T=40, K=1), options, along)
    check_around_a_ring({name: given}, implementation)


def _of_queries(**options):
    """A ring's output as a function of the queries, and those."""
    query, key, value, *_ = draw(jnp.float32, B=2, T=8, N=1, H=8)
    how = {"forward_mode": False, "implementation": "xla"} | options
    return lambda query: _around_a_ring(query, key, value, {}, **how)[0], query


def test_a_row_with_a_wrong_length_is_nan():
    @jax.jit
    def twice(length):
        attend, query = _of_queries(key_value_seq_lengths=length)
        return jax.vjp(jax.grad(lambda x: jnp.sin(attend(x)).sum()), query)[1](query)[0]

    found = np.asarray(twice(np.int32([-1, 6])))
    assert np.isnan(found[0]).all()
    assert np.isfinite(found[1]).all()


def test_the_gradient_refuses_a_linear_transpose():
    attend, query = _of_queries()
    out, pull_back = jax.vjp(jax.jit(attend), query)
    with pytest.raises(TypeError, match=r"linear_transpose cannot .* Take jax\.vjp"):
        jax.linear_transpose(pull_back, out)((query,))
