"""Times causal forward + backward of `ring_attention` on all of this process's devices.

Beside it stands `attention` on each device's own tokens, whose rate the ring can at best reach.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jflash
from jflash._selfcheck.timing import forward_and_backward, take_turns

N, K, H = 32, 8, 128


def rates(each: int, rounds: int) -> dict[str, float]:
    """Each way's FLOP/s on a device, with `each` tokens on every device."""
    shards, spec = jax.device_count(), jax.P(None, "ring")
    mesh = jax.make_mesh((shards,), ("ring",))
    with jax.set_mesh(mesh):
        arrays = [
            jax.random.normal(key, (1, shards * each, heads, H), jnp.bfloat16, out_sharding=spec)
            for key, heads in zip(jax.random.split(jax.random.key(0), 4), (N, K, K, N), strict=True)
        ]

    def timed(function: Callable[..., Any], **options: Any) -> Callable[[], Any]:
        attend = functools.partial(function, is_causal=True, **options)
        mapped = jax.shard_map(attend, mesh=mesh, in_specs=spec, out_specs=spec)
        return functools.partial(jax.jit(forward_and_backward(mapped)), *arrays)

    calls = {"no ring": timed(jflash.attention)} | {
        order: timed(jflash.ring_attention, axis_name="ring", order=order)
        for order in ("contiguous", "zigzag")
    }
    alone = 3.5 * 2 * N * H * each**2
    seconds = take_turns(calls, rounds)
    return {name: alone * (1 if name == "no ring" else shards) / x for name, x in seconds.items()}


def main() -> None:
    if jax.default_backend() != "gpu":
        raise SystemExit("This benchmark needs a GPU.")
    print(f"{jax.device_count()} x {jax.devices()[0].device_kind}, TFLOP/s on each")
    for each in (16384, 65536):
        found = ", ".join(f"{name} {rate / 1e12:.0f}" for name, rate in rates(each, 7).items())
        print(f"{each:,} tokens on each: {found}", flush=True)


if __name__ == "__main__":
    main()
