"""Calls of a real model's size, to be compiled for H200s that need not be present."""

import functools

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jflash
from tests.support import h200
from tests.support.derivatives import oracle as derivative_oracle
from tests.support.derivatives import ways
from tests.support.meshes import BY_BATCH_AND_HEAD, mesh_of
from tests.support.oracle import Inputs, attend, learned, with_gradients


def arguments(shape=(1, 1), kind=AxisType.Auto, T=4096, N=16, K=16, H=128, Hv=None, S=None):
    """Abstract inputs and lengths, of 4 rows, on a mesh of H200s of this shape."""
    mesh = mesh_of(kind, shape, h200.cards(shape[0] * shape[1]))

    def array(*shape, dtype=jnp.bfloat16, spec=BY_BATCH_AND_HEAD):
        return jax.ShapeDtypeStruct((4, *shape), dtype, sharding=NamedSharding(mesh, spec))

    S, Hv = S or T, Hv or H
    tensors = array(T, N, H), array(S, K, H), array(S, K, Hv), array(T, N, Hv)
    return Inputs(*tensors, array(T, N, dtype=jnp.float32)), array(dtype=jnp.int32, spec=P("data"))


def everything(inputs, lengths=None, **options):
    """out, lse and the gradients."""
    both = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
    call = functools.partial(jflash.attention, return_residual=True, **both, **options)
    return with_gradients(call, inputs)


def on_four_gpus(how, **options):
    operands = arguments((2, 2), AxisType.Explicit if "explicit" in how else AxisType.Auto, K=4)
    function = functools.partial(everything, **options)
    if "shard_map" in how:
        spec = P("data") if "explicit" in how else BY_BATCH_AND_HEAD
        specs = {"in_specs": (spec, P("data")), "out_specs": spec, "axis_names": set(spec) - {None}}
        function = jax.shard_map(function, mesh=operands[1].sharding.mesh, **specs)
    return jax.jit(function).lower(*operands).compile()


def derivative(way, inputs, along=None, **options):
    """One of `ways`, compiled for abstract `inputs`. Only those in `along` have tangents."""
    tensors = Inputs._fields[:3]
    usual = Inputs._fields if way in ways.SECOND_ORDER else tensors
    arrays, tangents = ({x: getattr(inputs, x) for x in own} for own in (tensors, along or usual))
    terms = dict(*learned(options))
    f = derivative_oracle.function(
        attend, terms, forward_mode=way in ways.IN_FORWARD_MODE, **options
    )
    return jax.jit(functools.partial(way, f)).lower(arrays, inputs[3:], tangents).compile()
