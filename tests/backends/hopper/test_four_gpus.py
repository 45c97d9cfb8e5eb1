"""Compiles sharded programs for four H200s, and reads their collectives."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jflash
from tests.support import oracle, sharded_calls
from tests.support.h200_calls import arguments, on_four_gpus
from tests.support.hopper.kernels import BOTH_PASSES, WITHOUT_FINISH, kernels
from tests.support.meshes import collectives
from tests.support.oracle import with_gradients

pytestmark = pytest.mark.needs("mosaic compiler")


@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map", "shard_map, explicit heads"])
def test_four_gpus_need_no_collective(how):
    compiled = on_four_gpus(how, is_causal=True)
    assert kernels(compiled) == WITHOUT_FINISH
    assert not collectives(compiled)


@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
def test_four_gpus_need_no_collective_for_masks_terms_and_vmap(how):
    kind = AxisType.Explicit if how == "explicit" else AxisType.Auto
    mesh, inputs = (
        arguments((2, 2), kind)[1].sharding.mesh,
        oracle.draw(jnp.bfloat16, 4, 70, 70, 4, 2, 64),
    )
    arrays = (
        jax.tree.map(lambda x: x[None].repeat(2, 0), inputs),
        sharded_calls.IDS,
        sharded_calls.LAYOUT,
    )
    operands = jax.tree.map(
        lambda spec, tree: jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec)),
            tree,
        ),
        sharded_calls.ALL_SPECS,
        (*arrays, *oracle.learned(sharded_calls.ALL_TERMS)),
    )
    compiled = sharded_calls.all_on_a_mesh(how, mesh).lower(*operands).compile()
    assert kernels(compiled) == WITHOUT_FINISH
    assert not collectives(compiled)


def test_a_ring_of_four_gpus_sends_while_it_computes():
    mesh, spec = arguments((1, 4))[1].sharding.mesh, P(None, "model")
    inputs = jax.tree.map(
        lambda x: x.update(sharding=NamedSharding(mesh, spec)), arguments(T=32768, K=4)[0]
    )
    options = {"order": "zigzag", "is_causal": True, "return_residual": True}

    def ring(q, k, v):
        ids = q[..., 0, 0].astype(int)
        return jflash.ring_attention(q, k, v, axis_name="model", segment_ids=ids, **options)

    mapped = jax.shard_map(ring, mesh=mesh, in_specs=spec, out_specs=spec)
    compiled = jax.jit(functools.partial(with_gradients, mapped)).lower(inputs).compile()
    assert kernels(compiled) == BOTH_PASSES
    assert collectives(compiled) == {"collective-permute"}
    # The loop over a step's kernels stands between the start and the end of the keys' transfer.
    start = r"= \(\((\w+\[[\d,]+\]).* collective-permute-start\(.*\n"
    overlap = start + r"(?:(?!.*-done\().*\n)*?.* while\("
    assert re.findall(overlap, compiled.as_text()) == ["bf16[4,8192,4,256]", "f32[4,8192,4,512]"]
