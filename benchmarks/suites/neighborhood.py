"""Windows in images and in a video, whose tokens are in row-major order."""

import dataclasses
import math

import jax
import jax.numpy as jnp

import jflash
from benchmarks import ours
from benchmarks.attention import Attention, Grid, Shape
from benchmarks.case import Call, Case, Contender, Pass
from benchmarks.peers import in_jax
from benchmarks.suites.common import attention_case
from jflash import masks

_PEERS = ("FlexAttention",)


def on_grid(grid: Grid, B: int, N: int, H: int) -> Attention:
    return Attention(Shape.of(B, math.prod(grid.shape), N, H), grid=grid)


def neighborhood_case(name: str, attention: Attention) -> Case:
    others = {
        "Triton": ours.contender(attention, "triton", "variant"),
        "no mask": ours.contender(attention.but(grid=None), role="baseline"),
    }
    return attention_case(name, attention, _PEERS, others, options=str(attention.grid))


def function_case(name: str, attention: Attention) -> Case:
    """The same mask as a function, which unrolled layers share."""
    mask = masks.FromFunction(attention.mask_function(jnp.asarray))

    def attend(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        return jflash.attention(query, key, value, mask=mask)

    def build(which: Pass) -> Call:
        return in_jax.attention_call(attend, attention, which)

    others = {"jflash": Contender(build, "jflash")}
    return attention_case(name, attention, _PEERS, others, options=str(attention.grid))


def cases() -> list[Case]:
    images = on_grid(Grid((128, 128), (13, 13)), B=4, N=8, H=64)
    video = on_grid(Grid((30, 48, 80), (18, 24, 24)), B=1, N=24, H=128)
    return [
        neighborhood_case("images", images),
        function_case("images, as a `FromFunction`", dataclasses.replace(images, layers=8)),
        dataclasses.replace(neighborhood_case("video", video), most_rounds=2),
    ]
