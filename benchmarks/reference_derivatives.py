"""The plain formula's tangents and second derivatives, for the last batch row's last group."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.attention import Attention
from benchmarks.case import Expected
from benchmarks.derivatives import Attend, Triple
from benchmarks.reference import attend_row

_LAST = slice(-1, None)


def tangent_formula(attention: Attention) -> Callable[[], list[Expected]]:
    """out, its tangent, dQ, dK and dV."""

    def results(attend: Attend, qkv: Triple, tangents: Triple, d_out: jax.Array) -> Triple:
        return *jax.jvp(attend, qkv, tangents), *jax.vjp(attend, *qkv)[1](d_out)

    return _compiled(attention, results, first=0)


def hessian_formula(attention: Attention) -> Callable[[], list[Expected]]:
    """The three parts of a Hessian-vector product of half the output's squared norm."""

    def results(attend: Attend, qkv: Triple, vector: Triple, d_out: jax.Array) -> Triple:
        gradient = jax.grad(lambda *qkv: jnp.square(attend(*qkv)).sum() / 2, (0, 1, 2))
        return jax.jvp(gradient, qkv, vector)[1]

    # Under a causal mask the first tokens' products are so large that they would hide the others'.
    return _compiled(attention, results, first=attention.shape.T // 8 * attention.causal)


def _compiled(
    attention: Attention, results: Callable[..., Sequence[jax.Array]], first: int
) -> Callable[[], list[Expected]]:
    """The last two `results` belong to the keys. Tokens are checked from `first` on."""
    attention.refuse_all_but("causal")
    shape = attention.shape
    heads = slice(shape.N - shape.N // shape.K, None)
    attend = functools.partial(attend_row, attention, 0, None, jnp.int32(shape.B - 1))

    def part(x: jax.Array, heads: slice) -> jax.Array:
        return x[-1, :, heads].astype(jnp.float32)

    def of_parts(qkv: Triple, tangents: Triple, d_out: jax.Array) -> Sequence[jax.Array]:
        triples = (tuple(map(part, x, (heads, _LAST, _LAST))) for x in (qkv, tangents))
        return results(attend, *triples, part(d_out, heads))

    inputs = attention.operands.qkv, attention.tangents, attention.operands.d_out
    with jax.default_matmul_precision("highest"):
        lowered = jax.jit(of_parts).lower(*inputs)
    compiled = lowered.compile({"xla_gpu_autotune_level": 0})

    def expected() -> list[Expected]:
        found = [np.array(x)[None, first:] for x in compiled(*inputs)]
        places = [heads] * (len(found) - 2) + [_LAST] * 2
        return [
            Expected((_LAST, slice(first, None), place), x)
            for place, x in zip(places, found, strict=True)
        ]

    return expected
