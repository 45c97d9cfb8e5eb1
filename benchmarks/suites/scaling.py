"""How compile time grows with layers, and temporary memory with length."""

import dataclasses

import jax
import numpy as np

import jflash
from benchmarks import ours
from benchmarks.attention import Attention, Shape
from benchmarks.case import Call, Case, Contender, Pass
from benchmarks.suites.common import attention_case
from jflash import masks
from jflash._selfcheck.timing import forward_and_backward


def compile_time(shape: Shape, layers: int) -> Case:
    """The timed call traces, lowers and compiles, as the first in its process."""

    def model(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        for _ in range(layers):
            query = jflash.attention(query, key, value, is_causal=True)
        return query

    def compile_it() -> list[np.ndarray]:
        like = [jax.ShapeDtypeStruct(sizes, shape.dtype) for sizes in shape.of_operands]
        jax.jit(forward_and_backward(model)).lower(*like).compile()
        return [np.zeros(0)]

    def build(which: Pass) -> Call:
        jax.config.update("jax_enable_compilation_cache", False)
        jax.devices()  # Starting the device is no part of compiling.
        return Call(compile_it)

    return Case(
        f"{layers} layer{'s' * (layers > 1)}, head size {shape.H}",
        str(shape),
        {"jflash": Contender(build, "jflash")},
        reference=None,
        passes=("both",),
        group="compile",
        clock="once",
    )


def _long_row(name: str, attention: Attention, way: Contender | None = None) -> Case:
    name += f", {attention.shape.T:,} tokens"
    case = attention_case(name, attention, others={"jflash": way} if way else {}, group="memory")
    case = dataclasses.replace(case, passes=("both",))
    # Without a sparse mask, one call takes up to seconds.
    return dataclasses.replace(case, clock="once") if attention.options == ["causal"] else case


def _with_prefix(query: jax.Array, key: jax.Array, value: jax.Array, data: jax.Array) -> jax.Array:
    mask = masks.Segments(data) & (masks.Window(1023, 0) | masks.Prefix(4))
    return jflash.attention(query, key, value, mask=mask)


def _masked(T: int) -> list[Case]:
    shape = Shape.of(1, T, 1, 128)
    ids = np.arange(T, dtype=np.int32)[None] // 1000
    # Documents are shorter than the window, and the prefix lies in the first. So this mask
    # differs from the first case's only in that document, which the check does not read.
    documents = Attention(shape, causal=True, documents=ids)
    combined = ours.variant(documents, _with_prefix, ids)._replace(role="jflash")
    return [
        _long_row("causal documents of 1,000", documents),
        _long_row("causal window of 1,024", Attention(shape, causal=True, window=(1023, 0))),
        _long_row("documents & (window or prefix)", documents, combined),
    ]


def cases() -> list[Case]:
    compiled = [
        compile_time(Shape.of(B, 4096, 2048 // H, H), layers)
        for B, H, layers in ((4, 128, 1), (4, 64, 1), (4, 256, 1), (3, 128, 24))
    ]
    causal = [
        _long_row("causal", Attention(Shape.of(1, T, 1, 128), causal=True))
        for T in (2**20 // 10, 2**18, 2**19, 2**20)
    ]
    return [*compiled, *causal, *_masked(2**17), *_masked(2**20)]
