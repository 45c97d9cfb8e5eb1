"""`python -m jflash`: checks and times jflash on this machine's device, beside `jax.nn`."""

import argparse
import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jflash
from jflash._selfcheck.reference import reference
from jflash._selfcheck.timing import forward_and_backward, take_turns


def main() -> int:
    argparse.ArgumentParser("python -m jflash", description=__doc__).parse_args()
    device = jax.devices()[0]
    on_cpu = device.platform == "cpu"
    shape, dtype = ((1, 2048, 4, 64), jnp.float32) if on_cpu else ((2, 4096, 16, 128), jnp.bfloat16)
    random = np.random.default_rng(0)
    inputs = [jnp.asarray(random.standard_normal(shape, np.float32), dtype) for _ in range(4)]

    print(f"jflash {jflash.__version__}, JAX {jax.__version__}, on {device.device_kind}")
    print(f"causal attention, forward + backward, {jnp.dtype(dtype)} {list(shape)}")
    print(jflash.explain(*inputs[:3], is_causal=True), end="\n\n", flush=True)

    functions: dict[str, Any] = {"jflash": jflash.attention, "jax.nn": jax.nn.dot_product_attention}
    compiled = {
        name: jax.jit(forward_and_backward(functools.partial(f, is_causal=True)))
        .lower(*inputs)
        .compile()
        for name, f in functions.items()
    }
    seconds = take_turns({name: functools.partial(f, *inputs) for name, f in compiled.items()}, 5)
    exact = reference(*map(_last_head, inputs), is_causal=True)
    wanted = exact.out, exact.d_query, exact.d_key, exact.d_value

    print(f"{'':8}{'time':>12}{'temporaries':>14}   largest error against float64: out, dq, dk, dv")
    errors = {}
    for name, function in compiled.items():
        pairs = zip(function(*inputs), wanted, strict=True)
        errors[name] = np.array([np.abs(_last_head(got) - want).max() for got, want in pairs])
        memory: Any = function.memory_analysis()
        cost = f"{1e3 * seconds[name]:9.2f} ms{memory.temp_size_in_bytes / 2**20:10.1f} MiB"
        print(f"{name:8}{cost}   " + "  ".join(f"{error:.1e}" for error in errors[name]))

    epsilon = float(jnp.finfo(dtype).eps) * (32 if on_cpu else 1)
    floor = epsilon * np.array([np.abs(want).max() for want in wanted])
    if not (errors["jflash"] <= 2 * errors["jax.nn"] + floor).all():
        print(
            "\njflash is less accurate here than it promises. Please report this.", file=sys.stderr
        )
        return 1
    speedup = seconds["jax.nn"] / seconds["jflash"]
    print(f"\njflash is {speedup:.1f}x as fast, and its results are right.")
    return 0


def _last_head(x: jax.Array) -> np.ndarray:
    return np.asarray(x)[-1:, :, -1:].astype(np.float64)


if __name__ == "__main__":
    sys.exit(main())
