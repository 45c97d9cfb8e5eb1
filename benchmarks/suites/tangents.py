"""A jvp by the query, the key and the value, alone and inside a gradient, on the dense grid."""

import functools

import jflash
from benchmarks import derivatives, ours, peers
from benchmarks.attention import Attention
from benchmarks.case import GIB, Call, Case, Contender, Pass
from benchmarks.peers import in_jax
from benchmarks.reference_derivatives import tangent_formula
from benchmarks.suites import dense

_PEER = "jvp-flash-attention"
#: The peer's settings, by what they add to its name. `warp_specialize` limits its registers.
_SETTINGS: dict[str, dict[str, int]] = {
    "": {},
    ", no TMA": {"USE_TMA": False, "warp_specialize": False},
    ", tiles of 64": {"tile": 64, "warp_specialize": False},
    ", tiles of 64, no TMA": {"tile": 64, "USE_TMA": False, "warp_specialize": False},
}


def _build(attention: Attention, which: Pass) -> Call:
    attend = functools.partial(jflash.attention, is_causal=attention.causal, forward_mode=True)
    inputs = attention.operands.qkv, attention.tangents
    if which == "jvp":
        return in_jax.compiled(functools.partial(derivatives.jvp, attend), *inputs)
    step = functools.partial(derivatives.meanflow, attend)
    return in_jax.compiled(step, *inputs, attention.operands.d_out)


def tangent_case(name: str, attention: Attention) -> Case:
    plain = ours.contender(attention).build
    contenders = {
        "jflash": Contender(functools.partial(_build, attention), "jflash"),
        "no tangent": Contender(lambda x: plain("forward" if x == "jvp" else "both"), "baseline"),
    }
    for suffix, settings in _SETTINGS.items():
        contenders[_PEER + suffix] = peers.contender(_PEER, attention, **settings)
    return Case(
        name,
        str(attention.shape),
        contenders,
        functools.partial(tangent_formula, attention),
        passes=("jvp", "meanflow"),
        memory=3 * GIB,
    )


def cases() -> list[Case]:
    return [tangent_case(name, x) for name, x in dense.grid().items() if x.shape.H <= 128]
