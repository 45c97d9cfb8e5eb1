"""Makes a function of JAX into a `Call`, compiled ahead of time."""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from benchmarks.attention import Attention, Operands, decoding_step
from benchmarks.case import Call, Pass

_Arrays = dict[str, jax.Array]


def compiled(function: Callable[..., Sequence[jax.Array]], *arguments: object) -> Call:
    program = jax.jit(function).lower(*arguments).compile()
    memory = program.memory_analysis()
    return Call(
        functools.partial(program, *arguments),
        device_seconds=functools.partial(_device_seconds, program, arguments),
        figures={"temporary_bytes": memory.temp_size_in_bytes} if memory else {},
    )


def _device_seconds(program: jax.stages.Compiled, arguments: Sequence[object]) -> float:
    from jax.experimental.mosaic.gpu import profiler

    _, milliseconds = profiler.Cupti(finalize=False).measure(program, iterations=5)(*arguments)
    return statistics.median(milliseconds) / 1e3


def attention_call(
    attend: Callable[..., jax.Array],
    attention: Attention,
    which: Pass,
    traced: Mapping[str, ArrayLike] | None = None,
    learned: Mapping[str, ArrayLike] | None = None,
) -> Call:
    """All layers of one pass. It gives the first layer's out, dQ, dK, dV and other gradients.

    Args:
      attend: Takes the query, the key and the value, and `traced` and `learned` by name.
      traced: Arguments whose values the compiler must not know.
      learned: Traced arguments that get gradients.
    """
    operands = attention.operands
    named = [{name: jnp.asarray(x) for name, x in (y or {}).items()} for y in (traced, learned)]

    def layer(inputs: Sequence[jax.Array], traced: _Arrays, learned: _Arrays) -> list[jax.Array]:
        def forward(qkv: Sequence[jax.Array], learned: _Arrays) -> jax.Array:
            return attend(*qkv, **traced, **learned)

        if which == "forward":
            return [forward(inputs, learned)]
        out, pull_back = jax.vjp(forward, inputs[:3], learned)
        return [out, *jax.tree.leaves(pull_back(inputs[3]))]

    def layers(inputs: list[Sequence[jax.Array]], *named: _Arrays) -> list[jax.Array]:
        return [result for each in inputs for result in layer(each, *named)]

    def scanned(inputs: Sequence[jax.Array], *named: _Arrays) -> list[jax.Array]:
        """Each step overwrites the last one's results, so that the loop copies nothing."""
        shapes = jax.eval_shape(layer, inputs, *named)
        # XLA would allocate equal shapes once, and then copy that buffer.
        start = [
            lax.empty((1,) * i + x.shape, x.dtype).reshape(x.shape) for i, x in enumerate(shapes)
        ]
        return lax.fori_loop(0, attention.layers, lambda *_: layer(inputs, *named), start)

    def step(
        query: jax.Array, caches: list[tuple[jax.Array, jax.Array]], traced: _Arrays
    ) -> list[jax.Array]:
        return decoding_step(functools.partial(attend, **traced), query, caches, attention.layers)

    inputs = operands.qkv_and_d_out[: 3 if which == "forward" else 4]
    is_float32 = attention.shape.dtype == "float32"
    with jax.default_matmul_precision(attention.precision if is_float32 else None):
        if attention.cache_lengths is not None:
            call = compiled(step, operands.query, operands.caches, named[0])
        elif which == "backward":
            call = _backward_alone(functools.partial(attend, **named[0], **named[1]), operands)
        elif attention.is_scanned:
            call = compiled(scanned, inputs, *named)
        else:
            # Each layer gets the operands as arguments of its own, or XLA would run only one.
            call = compiled(layers, [inputs] * attention.layers, *named)
    return dataclasses.replace(call, layers=attention.layers)


def _backward_alone(attend: Callable[..., jax.Array], operands: Operands) -> Call:
    *qkv, d_out = operands.qkv_and_d_out
    out, pull_back = jax.jit(functools.partial(jax.vjp, attend))(*qkv)
    call = compiled(lambda pull_back, d_out: pull_back(d_out), pull_back, d_out)
    return dataclasses.replace(call, results=lambda: [out, *call.run()])
