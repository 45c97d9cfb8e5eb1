"""What the backward kernel subtracts from each query's scores and from its dP.

A weight is exp2((value - peak) * factor - log_sum), and dS is P * (dP - delta). The kernel's scores
are transposed, so each thread needs these numbers for sixteen queries. Loading them would take a
tenth of shared memory's bandwidth, which bounds the kernel. So where nothing comes between a
product and its subtraction, the tensor cores subtract too: the offset is *folded* into the product.

A tile of 64 queries has up to three runs of offsets:

    place       as a rule                   if it is folded
    SCORES      -log_sum                    -log_sum / factor, or in a row with a peak, -peak
    D_WEIGHTS   -delta                      -delta
    REST        peak                        in a row with a peak, log_sum / factor, and else 0

Few rows have a peak, so the kernel subtracts `REST` from the values only where it is not all 0.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jflash._backends.gpu.limits import LOG2_E
from jflash._backends.mosaic import ptx
from jflash._backends.mosaic.internals import pl
from jflash._backends.mosaic.tile import Ref
from jflash._problem.normaliser import Normaliser
from jflash._problem.problem import Problem

SCORES, D_WEIGHTS, REST = range(3)
#: What `ptx.store_addends` takes for each number.
_ADDEND_WORDS = 4


def in_base_2(normaliser: Normaliser, problem: Problem) -> Normaliser:
    """With `log_sum` as an exponent of 2, where `BackwardPass` has it in `limits.log_unit`.

    A sink near float32's lowest number may still lead its row. As -inf, it would make NaN.
    """
    if not problem.terms.are_unbounded:
        return normaliser
    peak, log_sum = normaliser
    return Normaliser(peak, jnp.maximum(log_sum * np.float32(LOG2_E), np.finfo(np.float32).min))


class Offsets(NamedTuple):
    """How a call's offsets are laid out.

    Attributes:
      factor: That of the scores, if their offsets are folded.
      folds_delta: Whether those of dP are.
      has_rest: Whether any row may have a peak.
    """

    factor: float | None
    folds_delta: bool
    has_rest: bool

    @classmethod
    def of(cls, problem: Problem, may_have_peaks: bool) -> "Offsets":
        scale, terms = problem.scale, problem.terms
        # lse / scale must neither overflow nor underflow.
        folds = isinstance(scale, float) and abs(math.log2(scale)) < 64 and not terms.change_logits
        return cls(float(scale) * LOG2_E if folds else None, terms.dropout is None, may_have_peaks)

    def is_folded(self, place: int) -> bool:
        return (self.factor is not None, self.folds_delta, False)[place]

    @property
    def words(self) -> int:
        """For one tile."""
        return self._start(REST + self.has_rest)

    def part(self, tile: Ref, place: int) -> Ref:
        """Of one tile's words."""
        start, stop = self._start(place), self._start(place + 1)
        return tile.at[pl.ds(start, stop - start)]

    def write(self, tile: Ref, normaliser: Normaliser, delta: jax.Array) -> None:
        """In a kernel. `normaliser` is `BackwardPass.with_few_peaks`, `in_base_2`."""
        peak, log_sum = normaliser
        values = {SCORES: -log_sum, D_WEIGHTS: -delta, REST: peak}
        if self.factor is not None:
            # A row without keys has +inf, and an addend must be finite.
            scaled = jnp.minimum(log_sum * (1 / self.factor), np.finfo(np.float32).max)
            values[SCORES] = -jnp.where(peak == 0, scaled, peak)
            values[REST] = jnp.where(peak == 0, 0.0, scaled)
        for place in range(REST + self.has_rest):
            if self.is_folded(place):
                ptx.store_addends(self.part(tile, place), values[place])
            else:
                self.part(tile, place)[...] = values[place]

    def _start(self, place: int) -> int:
        return sum(64 * (_ADDEND_WORDS if self.is_folded(x) else 1) for x in range(place))
