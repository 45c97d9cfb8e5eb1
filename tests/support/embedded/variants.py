"""Cases that between them reach every launch plan and tuning of the kernels, on 132 cores.

`test_variants.py` holds each to the plans that it names, and all together to the whole list.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp

from tests.support.cases import CASES, CAUSAL, Case
from tests.support.derivatives import ways
from tests.support.derivatives.cases import DERIVATIVE_CASES
from tests.support.embedded import attention, derivatives
from tests.support.embedded.programs import SURROUNDINGS
from tests.support.term_cases import TERM_CASES, t5
from tests.support.wide_cases import WIDE_CASES

_CASES = CASES | TERM_CASES | WIDE_CASES
_CASES |= {
    "one_long_causal_row": Case(dict(T=2048, N=4, K=1, H=128), CAUSAL),
    "many_equal_items": Case(dict(B=8, T=257, S=2570, N=6, H=128), {}),
    "many_short_items": Case(dict(B=9, T=380, N=6, H=64), {}),
    "many_items_at_192": Case(dict(B=6, T=300, N=8, H=192, Hv=128), CAUSAL),
    "many_causal_items": Case(dict(B=5, T=570, N=8, H=80), CAUSAL),
    "many_items_in_order": Case(
        dict(B=5, T=570, S=400, N=8, H=80), {"local_window_size": (90, 200), "reproducible": True}
    ),
    "documents_in_order": Case(
        dict(B=2, T=700, N=32, K=16, H=128), _CASES["ragged_reproducible_128"].options
    ),
    "long_whole_rows": Case(dict(T=65, S=2400, N=132, K=1, H=16), {}),
    "long_causal_rows": Case(dict(T=65, S=2400, N=132, K=2, H=72), CAUSAL | {"query_offset": 2300}),
    "few_long_rows": Case(dict(T=130, S=4500, N=2, K=1, H=64), CAUSAL | {"query_offset": 4300}),
    "folded_groups": Case(dict(B=4, T=500, N=33, K=11, H=128), CAUSAL),
    "folded_groups_at_192": Case(dict(B=8, T=650, N=12, K=6, H=192), CAUSAL),
    "groups_in_order": Case(dict(B=12, T=570, N=12, K=4, H=64), CAUSAL),
    "folded_at_512": Case(dict(B=3, T=500, N=16, K=8, H=512), CAUSAL),
    "several_rounds": Case(
        dict(T=630, S=1100, N=16, K=2, H=128, Hv=264), CAUSAL | {"query_offset": 470}
    ),
    "t5_in_tall_tiles": Case(dict(B=2, T=570, S=1500, N=22, H=64), {"score_mod": t5(22)}),
    "halves_of_groups": Case(dict(B=4, T=500, N=16, K=2, H=64), CAUSAL),
}
#: Stacked results, both passes in place, and inference: each gives the kernels other buffers.
USUAL = [("layers", "grad_outside"), ("in_place", "grad_inside"), ("map", "inference")]
SWEEPS = "sweep of queries", "sweep of keys", "sweep of the bias"
STORING = "jflash_weights", "jflash_outputs", "jflash_scores", "jflash_gradients"


class Variant(NamedTuple):
    """A case on one back end, what it reaches under a gradient, and the programs that run it."""

    implementation: str
    case: str
    dtype: Any
    plans: tuple[str, ...]
    surroundings: list[tuple[str, str]] = USUAL
    precision: str | None = None
    batch_invariant: bool = False

    @property
    def name(self):
        return f"{self.implementation}-{self.case}-{'tf32' if self.precision else self.dtype.dtype}"

    def iterations(self):
        shape, options = _CASES[self.case]
        return attention.iterations(self.dtype, shape, options)

    def prepare(self, program, mode):
        how = {"implementation": self.implementation, "precision": self.precision}
        how["batch_invariant"] = self.batch_invariant
        return attention.prepare(self.iterations(), program, mode, **how)


def hopper(case, *plans, dtype=jnp.float16, **more):
    return Variant("hopper", case, dtype, plans, **more)


def triton(case, dtype, *plans, **more):
    return Variant("triton", case, dtype, plans, **more)


def xla(case, dtype, **more):
    return Variant("xla", case, dtype, (), **more)


TF32, EVERYWHERE = {"precision": "default"}, {"surroundings": SURROUNDINGS}
ONCE = {"surroundings": USUAL[:1]}
#: Those of `paged_cases` that reach the tunings for serving. The set for a GPU must hold them.
SERVING = (
    "ragged_decode_e4m3",
    "ragged_decode_int8_by_token",
    "decode_function",
    "ragged_mixed",
    "ragged_mixed_e4m3_by_token",
    "ragged_long_prompt",
    "decode_wide_runs",
    "decode_trees",
)
#: The same for `wide_cases.LATENT_CASES`.
SERVING_LATENTS = ("ragged_decode_e4m3",)
VARIANTS = [
    hopper("whole_tiles", "forward in whole rows", "backward in whole rows", **EVERYWHERE),
    hopper("many_equal_items", "forward round-robin", "backward round-robin", "dQ ZEROED"),
    hopper("ragged_many_items_256", "forward on demand", "backward on demand"),
    hopper("ragged_many_items_128", "forward on demand, traced", "backward on demand, traced"),
    hopper("one_long_causal_row", "forward by Stream-K", "split groups", dtype=jnp.bfloat16),
    hopper("ragged_decode_unequal_rows", "PackGqa", "forward by Stream-K", **EVERYWHERE),
    hopper("ragged_decode_256", "PackGqa", "forward by Stream-K", dtype=jnp.bfloat16),
    hopper("long_whole_rows", "forward in whole rows", "legs"),
    hopper("long_causal_rows", "forward in whole rows", "legs", batch_invariant=True),
    hopper("few_long_rows", "forward from a list", "legs", batch_invariant=True),
    hopper("ragged_few_queries", "forward by Stream-K"),
    hopper("ragged_long_64", "backward by Stream-K"),
    hopper("grouped_whole_groups", "whole groups", dtype=jnp.bfloat16),
    hopper("halves_of_groups", "partly split groups"),
    hopper("folded_groups", "backward folded", "dQ ZEROED"),
    hopper("folded_groups_at_192", "backward folded", "dQ ELSEWHERE", dtype=jnp.bfloat16),
    hopper("groups_in_order", "dQ IN_ORDER", "whole groups"),
    hopper("ragged_few_keys", "dQ NEEDLESS", "backward by Stream-K"),
    hopper("ragged_few_keys_by_length", "dQ with unvisited tiles", "backward by Stream-K"),
    hopper("ragged_head_192_values_128", "dQ ZEROED"),
    hopper("many_items_at_192", "dQ ELSEWHERE", dtype=jnp.bfloat16),
    hopper("many_short_items", "dQ IN_ORDER"),
    hopper("ragged_triangle", "sweep of the bias"),
    hopper("many_items_in_order", "dQ IN_ORDER", "dQ with unvisited tiles"),
    hopper("documents_in_order", "dQ IN_ORDER", "backward on demand, traced"),
    hopper("ragged_reproducible_256", "dQ ELSEWHERE", "sweep of queries"),
    hopper("many_causal_items", "dQ ON_ARRIVAL", "backward on demand", dtype=jnp.bfloat16),
    *(hopper(f"ragged_every_term_{H}", *SWEEPS) for H in (64, 128, 256)),
    hopper("t5_in_tall_tiles", "jflash_diagonals", dtype=jnp.bfloat16),
    hopper("ragged_score_mod_by_distance", "jflash_diagonals"),
    hopper("folded_at_512", "forward folded", "reduction folded", dtype=jnp.bfloat16),
    hopper("ragged_every_term_576_512", *SWEEPS),
    hopper("ragged_decode_576_512", "PackGqa", "forward by Stream-K"),
    triton("whole_tiles", jnp.float16, "sweep of queries"),
    triton("grouped_whole_groups", jnp.bfloat16, "whole groups"),
    triton("ragged_decode_unequal_rows", jnp.float16),
    triton("few_long_rows", jnp.float16, batch_invariant=True),
    triton("ragged_many_items_128", jnp.float16, "jflash_spoil"),
    triton("ragged_every_term_64", jnp.float16, "sweep of queries", "sweep of the bias"),
    triton("ragged_score_mod_of_t5", jnp.float16, "jflash_diagonals", **ONCE),
    triton("ragged_bias_2x1x1x270", jnp.float16, "sweep of keys"),
    triton("ragged_lengths_256", jnp.bfloat16, "split groups"),
    triton("ragged_lengths_64", jnp.float32, "dQ by atomics", **EVERYWHERE),
    triton("ragged_reproducible_128", jnp.float32, "sweep of queries"),
    triton("ragged_256_causal", jnp.float32, "dQ by atomics"),
    *(triton(f"ragged_lengths_{H}", jnp.float32, "dQ by atomics", **TF32) for H in (64, 128, 256)),
    triton("several_rounds", jnp.bfloat16, *STORING),
    triton("ragged_few_queries_512_512", jnp.float16, "jflash_backward", **ONCE),
    triton("ragged_causal_264_72", jnp.float32, **ONCE),
    triton("ragged_causal_320_256", jnp.float32, **ONCE, **TF32),
    xla("ragged_lengths_64", jnp.float32, **EVERYWHERE),
    xla("ragged_decode_every_term", jnp.float32),
    xla("grouped", jnp.bfloat16),
]


class DerivativeVariant(NamedTuple):
    """A derivative of a case on one back end, in one program."""

    implementation: str
    case: str
    dtype: Any
    way: Callable
    program: str
    place: str
    precision: str | None = None

    @property
    def name(self):
        kind = "tf32" if self.precision else self.dtype.dtype
        where = f"{self.way.__name__}-{self.program}-{self.place}"
        return f"{self.implementation}-{self.case}-{kind}-{where}"

    def samples(self):
        return derivatives.samples(self.way, self.dtype, *DERIVATIVE_CASES[self.case])

    def prepare(self):
        how = {"implementation": self.implementation, "precision": self.precision}
        return derivatives.prepare(self.samples(), self.program, self.place, **how)


_BF16, _FP16, _FP32 = jnp.bfloat16, jnp.float16, jnp.float32
#: Each way is in scanned layers on each back end.
DERIVATIVE_VARIANTS = [
    DerivativeVariant(*row)
    for row in [
        ("hopper", "ragged_many_items", _BF16, ways.jvp, "layers", "outside"),
        ("hopper", "whole_tiles", _BF16, ways.meanflow, "layers", "outside"),
        ("hopper", "ragged_lengths_64", _FP16, ways.meanflow, "layers", "across"),
        ("hopper", "ragged_every_term_128", _FP16, ways.meanflow, "in_place", "inside"),
        ("hopper", "grouped", _BF16, ways.meanflow, "named_remat", "outside"),
        ("hopper", "ragged_lengths_128", _FP16, ways.forward_over_reverse, "layers", "outside"),
        ("hopper", "ragged_many_items", _BF16, ways.reverse_over_reverse, "layers", "outside"),
        ("hopper", "ragged_small", _FP16, ways.reverse_over_forward, "layers", "across"),
        ("hopper", "whole_tiles", _FP16, ways.forward_over_reverse, "in_place", "inside"),
        ("triton", "ragged_small", _FP16, ways.jvp, "layers", "outside"),
        ("triton", "ragged_lengths_128", _BF16, ways.meanflow, "layers", "outside"),
        ("triton", "ragged_small", _BF16, ways.forward_over_reverse, "layers", "outside"),
        ("triton", "grouped", _FP16, ways.reverse_over_reverse, "layers", "outside"),
        ("triton", "ragged_lengths_256", _FP16, ways.reverse_over_forward, "layers", "outside"),
        ("triton", "ragged_lengths_64", _FP32, ways.forward_over_reverse, "in_place", "inside"),
        ("triton", "ragged_128_causal", _FP32, ways.reverse_over_forward, "cond", "across"),
        ("triton", "ragged_64", _FP32, ways.reverse_over_reverse, "remat", "outside", "default"),
        ("triton", "grouped", _FP32, ways.forward_over_reverse, "fill", "inside", "default"),
        ("xla", "ragged_small", _FP32, ways.jvp, "layers", "outside"),
        ("xla", "ragged_small", _FP32, ways.meanflow, "layers", "outside"),
        ("xla", "ragged_small", _FP32, ways.forward_over_reverse, "layers", "outside"),
        ("xla", "ragged_small", _FP32, ways.reverse_over_reverse, "layers", "outside"),
        ("xla", "ragged_small", _FP32, ways.reverse_over_forward, "layers", "across"),
    ]
]
