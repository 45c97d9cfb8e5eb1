"""Calls that the tests shard, on CPU devices and for GPUs alike."""

import functools

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

import jflash
from tests.support import oracle, term_cases, with_reference
from tests.support.cases import ints
from tests.support.meshes import BY_BATCH_AND_HEAD
from tests.support.oracle import with_gradients

LENGTHS = ints(70, 1, 33, 64)


def everything(inputs, lengths):
    options = {"is_causal": True, "key_value_seq_lengths": lengths, "return_residual": True}
    return with_gradients(functools.partial(jflash.attention, **options), inputs)


def every_mask(ids, layout, near):
    return with_reference.segments(ids) & (with_reference.blocks(layout, (16, 9)) | near)


IDS = np.arange(70, dtype=np.int32) // ints(70, 9, 30, 20)[:, None] - ints(0, 1, 0, 0)[:, None]
LAYOUT, TABLE = with_reference.chance(0.5, 4, 4, 5, 8), ints(0, 3, 5, 1)


def is_striped(b, n, i, j):
    return (i + j + n) % 4 == b


def with_all_that_counts(inputs, ids, layout, arrays, rows=(), heads=()):
    """Every mask, term and dropout, under a vmap. `rows` and `heads` name manual mesh axes."""
    B, _, N, _ = inputs.query.shape[-4:]
    firsts = {"batch_offset": (rows, B), "head_offset": (heads, N)}
    options = {name: jax.lax.axis_index(at) * size for name, (at, size) in firsts.items() if at}
    options |= ALL_TERMS | {
        "mask": every_mask(ids, layout, with_reference.function(is_striped)).mask
    }
    attend = functools.partial(oracle.attend, arrays=arrays, **options)
    return jax.vmap(functools.partial(with_gradients, attend))(inputs)


ALL_TERMS = term_cases.everything(4, 4, 70, 70) | {"score_mod": term_cases.alibi(4)}
ALL_SPECS = (
    P(None, *BY_BATCH_AND_HEAD),
    P("data"),
    P("data", "model"),
    {"bias": P(None, "model"), "sinks": P("model"), "alibi_slopes": P("model"), "slope": P()},
)


def all_on_a_mesh(how, mesh):
    if how != "shard_map":
        return jax.jit(with_all_that_counts)
    function = functools.partial(with_all_that_counts, rows="data", heads="model")
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=ALL_SPECS, out_specs=ALL_SPECS[0]))
