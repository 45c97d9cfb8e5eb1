"""`return_max_logits` on the dense grid, beside the same call without it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

import jflash
from benchmarks import ours
from benchmarks.attention import Attention
from benchmarks.case import Call, Case, Contender, Pass
from benchmarks.peers import in_jax
from benchmarks.suites import dense
from benchmarks.suites.common import attention_case


def _build(attention: Attention, which: Pass) -> Call:
    """The maxima are results of the program, or XLA would leave out their last reduction."""

    def attend(*qkv: jax.Array) -> tuple[jax.Array, ...]:
        return jflash.attention(*qkv, is_causal=attention.causal, return_max_logits=True)

    def both(*arrays: jax.Array) -> list[jax.Array]:
        (out, largest), pull_back = jax.vjp(attend, *arrays[:3])
        return [out, *pull_back((arrays[3], jnp.zeros_like(largest))), largest]

    if which == "forward":
        call = in_jax.compiled(attend, *attention.operands.qkv)
    else:
        call = in_jax.compiled(both, *attention.operands.qkv_and_d_out)
    return dataclasses.replace(call, results=lambda: call.run()[:-1])


def max_logits_case(name: str, attention: Attention) -> Case:
    contenders = {
        "jflash": Contender(functools.partial(_build, attention), "jflash"),
        "without": ours.contender(attention, role="variant"),
    }
    return attention_case(name, attention, others=contenders)


def cases() -> list[Case]:
    return [max_logits_case(name, attention) for name, attention in dense.grid().items()]
