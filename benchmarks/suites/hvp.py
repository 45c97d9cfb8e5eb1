"""Hessian-vector products by the query, the key and the value, on the dense grid."""

import functools
from collections.abc import Callable

import jflash
from benchmarks import derivatives, ours, peers
from benchmarks.attention import Attention
from benchmarks.case import GIB, Call, Case, Contender, Pass, Role
from benchmarks.peers import in_jax
from benchmarks.reference_derivatives import hessian_formula
from benchmarks.suites import dense


def _ours(attention: Attention, order: Callable[..., derivatives.Triple], role: Role) -> Contender:
    attend = functools.partial(jflash.attention, is_causal=attention.causal)

    def build(which: Pass) -> Call:
        product = functools.partial(order, attend)
        return in_jax.compiled(product, attention.operands.qkv, attention.tangents)

    return Contender(build, role)


def hvp_case(name: str, attention: Attention) -> Case:
    plain = ours.contender(attention).build
    contenders = {
        "jflash": _ours(attention, derivatives.reverse_over_reverse, "jflash"),
        "forward over reverse": _ours(attention, derivatives.forward_over_reverse, "variant"),
        "forward + backward": Contender(lambda which: plain("both"), "baseline"),
        "flash-hog": peers.contender("flash-hog", attention),
    }
    return Case(
        name,
        str(attention.shape),
        contenders,
        functools.partial(hessian_formula, attention),
        passes=("hvp",),
        memory=2 * GIB,
    )


def cases() -> list[Case]:
    return [hvp_case(name, x) for name, x in dense.grid().items() if x.shape.H <= 128]
