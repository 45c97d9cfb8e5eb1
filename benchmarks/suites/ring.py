"""Causal forward + backward of `ring_attention`, on all of the machine's devices.

Beside it stands `attention` on each device's own tokens, whose rate the ring can at best reach.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import jax

import jflash
from benchmarks.attention import Attention, Shape
from benchmarks.case import Call, Case, Contender, Pass
from benchmarks.peers import in_jax
from benchmarks.suites.common import attention_case
from jflash._selfcheck.timing import forward_and_backward


def _on_each_device(
    function: Callable[..., jax.Array], inputs: list[jax.Array], **options: str
) -> Call:
    mesh = jax.make_mesh((jax.device_count(),), ("ring",), (jax.sharding.AxisType.Auto,))
    spec = jax.P(None, "ring")
    attend = functools.partial(function, is_causal=True, **options)
    mapped = jax.shard_map(attend, mesh=mesh, in_specs=spec, out_specs=spec)
    sharded = jax.device_put(inputs, jax.NamedSharding(mesh, spec))
    return in_jax.compiled(forward_and_backward(mapped), *sharded)


def _ring(attention: Attention, order: Literal["zigzag", "contiguous"], which: Pass) -> Call:
    shards = jax.device_count()
    inputs = attention.operands.qkv_and_d_out
    if order == "zigzag":
        inputs = [jflash.to_zigzag(x, shards) for x in inputs]
    call = _on_each_device(jflash.ring_attention, inputs, axis_name="ring", order=order)

    def in_true_order() -> list[jax.Array]:
        results = [jax.device_put(x, jax.devices()[0]) for x in call.run()]
        return [jflash.from_zigzag(x, shards) for x in results] if order == "zigzag" else results

    return dataclasses.replace(call, results=in_true_order)


def _no_ring(attention: Attention, flop: float, which: Pass) -> Call:
    call = _on_each_device(jflash.attention, attention.operands.qkv_and_d_out)
    return dataclasses.replace(call, figures={"flop": flop})


def ring_case(each: Shape) -> Case:
    """`each` is one device's share, and the work is counted for one device."""
    shards = jax.device_count()
    attention = Attention(each._replace(T=shards * each.T, S=shards * each.S), causal=True)
    flop = attention.flop("both") / shards
    contenders = {
        "jflash": Contender(functools.partial(_ring, attention, "zigzag"), "jflash"),
        "contiguous": Contender(functools.partial(_ring, attention, "contiguous"), "variant"),
        "no ring": Contender(functools.partial(_no_ring, attention, flop / shards), "baseline"),
    }
    case = attention_case(f"{each.T:,} tokens on each", attention, others=contenders)
    return dataclasses.replace(case, passes=("both",), flop={"both": flop})


def cases() -> list[Case]:
    return [ring_case(Shape.of(B=1, T=T, N=32, K=8, H=128)) for T in (16384, 65536)]
