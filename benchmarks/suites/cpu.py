"""The XLA back end on a CPU, in float32, beside `jax.nn` and torch's fused kernel."""

import dataclasses

from benchmarks.attention import Attention, Shape
from benchmarks.case import Case
from benchmarks.suites.common import attention_case


def _attention(T: int, causal: bool) -> Attention:
    return Attention(Shape.of(B=1, T=T, N=4, H=64, dtype="float32"), causal=causal)


def _memory(T: int) -> Case:
    """It is only compiled, as `jax.nn` would need more memory than most machines have."""
    case = attention_case(f"{T:,} tokens", _attention(T, True), ["jax.nn"], group="memory")
    return dataclasses.replace(case, reference=None, passes=("both",), clock="never")


def cases() -> list[Case]:
    timed = [
        attention_case(
            f"{T // 1024}k" + ", causal" * causal, _attention(T, causal), ["torch", "jax.nn"]
        )
        for T in (1024, 4096)
        for causal in (False, True)
    ]
    return [*timed, _memory(4096), _memory(32768)]
