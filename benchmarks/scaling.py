"""How compile time grows with layers, and temporary memory with length."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jflash
from jflash import masks
from jflash._selfcheck.timing import forward_and_backward, take_turns


def compiled(
    attend: Callable[..., Any], shape: tuple[int, ...], dtype: Any, layers: int = 1
) -> Any:
    def model(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        for _ in range(layers):
            query = attend(query, key, value, is_causal=True)
        return query

    return (
        jax.jit(forward_and_backward(model))
        .lower(*[jax.ShapeDtypeStruct(shape, dtype)] * 4)
        .compile()
    )


def mebibytes(function: Any) -> str:
    return f"{function.memory_analysis().temp_size_in_bytes / 2**20:,.0f} MiB"


def on_gpu() -> None:
    # Each case has a shape of its own, so that no cache serves it. The first also loads Pallas.
    for B, H, layers in ((4, 128, 1), (4, 64, 1), (4, 256, 1), (3, 128, 24)):
        shape, start = (B, 4096, 2048 // H, H), time.perf_counter()
        compiled(jflash.attention, shape, jnp.bfloat16, layers)
        print(f"{layers} x {shape}: compiled in {time.perf_counter() - start:.1f} s", flush=True)
    for T in (2**20 // 10, 2**18, 2**19, 2**20):
        function = compiled(jflash.attention, shape := (1, T, 1, 128), jnp.bfloat16)
        inputs = [jax.random.normal(jax.random.key(i), shape, jnp.bfloat16) for i in range(4)]
        (seconds,) = take_turns({T: functools.partial(function, *inputs)}, rounds=1).values()
        print(f"{shape}: {mebibytes(function)} of temporaries, {seconds:.3f} s", flush=True)
    for T in (2**17, 2**20):
        shape, ids = (1, T, 1, 128), jnp.arange(T) // 1000
        inputs = [jax.random.normal(jax.random.key(i), shape, jnp.bfloat16) for i in range(4)]
        documents, window = masks.Segments(ids), masks.Window(1023, 0)
        for mask in (documents & masks.Causal(), window, documents & (window | masks.Prefix(4))):
            function = jax.jit(masked).lower(mask, *inputs).compile()
            (seconds,) = take_turns({T: functools.partial(function, mask, *inputs)}, 3).values()
            print(f"{shape}, {mask}: {mebibytes(function)}, {1e3 * seconds:.1f} ms", flush=True)


def masked(mask: Any, *inputs: jax.Array) -> Any:
    return forward_and_backward(functools.partial(jflash.attention, mask=mask))(*inputs)


def on_cpu() -> None:
    for T in (4096, 32768):
        shape = (1, T, 4, 64)
        both = jflash.attention, jax.nn.dot_product_attention
        ours, plain = (mebibytes(compiled(f, shape, jnp.float32)) for f in both)
        print(f"{shape}: {ours} of temporaries, and {plain} with jax.nn", flush=True)


if __name__ == "__main__":
    print(f"Forward + backward on {jax.devices()[0].device_kind}, JAX {jax.__version__}")
    on_cpu() if jax.default_backend() == "cpu" else on_gpu()
