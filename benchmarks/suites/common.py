"""What the suites of attention share."""

import functools
import math
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np

from benchmarks import ours, peers
from benchmarks.attention import Attention
from benchmarks.case import GIB, PASSES, Case, Contender, Pass
from benchmarks.reference import plain_formula
from benchmarks.reference_selected import gathered_formula

#: The peers with kernels written for Hopper.
HOPPER_PEERS = ("FlashAttention-4", "cuDNN front end", "cuDNN", "FlashAttention-3", "tokamax")
#: The options whose operations `Attention.flop` counts.
_COUNTED = {"causal", "lengths", "cache_lengths", "selection", "is_latent"}


def attention_case(
    name: str,
    attention: Attention,
    peer_names: Sequence[str] = (),
    others: Mapping[str, Contender] | None = None,
    *,
    implementation: str | None = None,
    group: str = "",
    options: str = "",
    passes: tuple[Pass, ...] = PASSES,
) -> Case:
    """jflash beside these peers and other contenders, held to the plain formula."""
    contenders = {"jflash": ours.contender(attention, implementation)}
    contenders |= {peer: peers.contender(peer, attention) for peer in peer_names}
    contenders |= others or {}
    is_decoding = attention.cache_lengths is not None
    passes = PASSES[:1] if is_decoding else passes
    shape = attention.shape
    inputs = jnp.dtype(shape.dtype).itemsize * sum(map(math.prod, shape.of_operands))
    is_counted = set(attention.options) <= _COUNTED
    formula = gathered_formula if attention.selection else plain_formula
    return Case(
        name,
        str(shape),
        contenders,
        # No two contenders drop the same weights.
        reference=None if attention.dropout else functools.partial(formula, attention),
        options=options or ", ".join(attention.options).replace("_", " "),
        passes=passes,
        flop={which: attention.flop(which) for which in passes if is_counted},
        bytes=attention.cache_bytes,
        group=group,
        tolerance=_tolerance(attention),
        is_profiled=is_decoding,
        memory=min(4 * inputs, inputs + 6 * GIB),
        # A cache that fills half of the card must leave room for other cases to be built.
        scratch=2 * GIB if inputs > 16 * GIB else Case.scratch,
    )


def _tolerance(attention: Attention) -> float:
    if attention.shape.dtype != "float32":
        return 1e-2
    return 1e-5 if attention.precision == "highest" else 1e-3


def random_lengths(rows: int, longest: int) -> np.ndarray:
    """From a quarter of the longest up to it."""
    return np.random.default_rng(0).integers(longest // 4, longest + 1, rows).astype(np.int32)
