"""Packed causal rows, whose mask is an array that is added to the logits."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jflash
from benchmarks import ours
from benchmarks.attention import Attention, Shape
from benchmarks.case import Call, Case, Contender, Pass, Role
from benchmarks.peers import in_jax
from benchmarks.suites.common import attention_case

_DOCUMENTS = 12


def packed(shape: Shape) -> Attention:
    """There is no padding, as a row that holds only a finite minimum sees every key."""
    cuts = np.random.default_rng(0).integers(0, shape.T, (shape.B, 1, _DOCUMENTS - 1))
    ids = (np.arange(shape.T)[:, None] >= cuts).sum(-1, dtype=np.int32)
    return Attention(shape, causal=True, documents=ids)


def _as_array(
    attention: Attention, argument: str, convert: Callable[[jax.Array], jax.Array], role: Role
) -> Contender:
    """`convert` makes the argument from booleans, [B, 1, T, S]. That is not timed."""

    def array(ids: jax.Array) -> jax.Array:
        return convert(jnp.tril(ids[:, None, :, None] == ids[:, None, None, :]))

    def build(which: Pass) -> Call:
        traced = {argument: jax.jit(array)(attention.documents)}
        return in_jax.attention_call(jflash.attention, attention, which, traced)

    return Contender(build, role)


def additive_case(name: str, attention: Attention, dtype: str, hidden: float) -> Case:
    def additive(seen: jax.Array) -> jax.Array:
        return jnp.where(seen, 0, hidden).astype(dtype)

    contenders = {
        "jflash": _as_array(attention, "bias", additive, "jflash"),
        "booleans": _as_array(attention, "mask", lambda seen: seen, "variant"),
        "segment ids": ours.contender(attention, role="variant"),
    }
    return attention_case(name, attention, (), contenders)


def cases() -> list[Case]:
    rows = packed(Shape.of(B=4, T=4096, N=16, H=128))
    return [
        additive_case("bf16's minimum", rows, "bfloat16", float(jnp.finfo("bfloat16").min)),
        additive_case("float32's minimum", rows, "float32", float(jnp.finfo("float32").min)),
        additive_case("-inf in bf16", rows, "bfloat16", -np.inf),
    ]
