"""What a kernel needs to make a tile's weights and their gradient again, after the forward pass."""

import abc
import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jflash._backends.base import Device, delta_of, gradient_shapes, safe_normaliser
from jflash._backends.gpu import limits
from jflash._jax.numbers import ceil_div, round_up
from jflash._problem.normaliser import Normaliser
from jflash._problem.problem import Problem, Result
from jflash._schedule import idle_tokens
from jflash._schedule.walks import Schedule, TileShape, by_key
from jflash._sizes import Side

#: Every tile divides this, and arrays with a value for each query are filled up to it.
LARGEST_TILE = 128
#: A GQA group of query heads is split until each multiprocessor has this many work tiles.
_ENOUGH_KEY_TILES = 3
#: Up to here, lse's roundings change a weight by less than a quarter of float16's epsilon.
_LARGE_LOGIT = 512


@dataclasses.dataclass(frozen=True)
class Recomputation(abc.ABC):
    """What the backward pass and its tangent give to their kernels.

    Under dropout, the kernels leave the gain 1 / (1 - rate) out of dP and of delta, which saves a
    multiplication for each score. They multiply every result by it instead.

    Attributes:
      problem: The call.
      result: What its forward pass stored.
      d_result: dO and dlse.
      device: The card.
    """

    problem: Problem
    result: Result
    d_result: Result
    device: Device

    def row_sums(self) -> jax.Array | None:
        """rowsum(O * dO), if the back end makes it in a kernel of its own."""
        return None

    @functools.cached_property
    def true_delta(self) -> jax.Array:
        length = round_up(self.problem.sizes.T, LARGEST_TILE)
        return delta_of(self.result, self.d_result, length, self.row_sums())

    @property
    def delta(self) -> jax.Array:
        """[B, N, T filled up to `LARGEST_TILE`], divided by dropout's gain."""
        return self.true_delta / self.problem.terms.gain

    @functools.cached_property
    def normaliser(self) -> Normaliser:
        """Of the same shape, with `log_sum` in `limits.log_unit`."""
        peak, log_sum = safe_normaliser(self.result, round_up(self.problem.sizes.T, LARGEST_TILE))
        return Normaliser(peak, log_sum * np.float32(limits.log_unit(self.problem.terms)))

    @functools.cached_property
    def idle(self) -> tuple[idle_tokens.Idle, idle_tokens.Idle]:
        """The tokens of each `Side` that the kernels read as zeros."""
        return idle_tokens.find(self.problem, Side.QUERY), idle_tokens.find(self.problem, Side.KEY)

    @functools.cached_property
    def key_schedule(self) -> Schedule:
        """That of the kernel along keys."""
        return self._of_each_head.in_groups(self.key_heads)

    @functools.cached_property
    def _of_each_head(self) -> Schedule:
        return by_key(self.problem, self.key_tile())

    @functools.cached_property
    def key_heads(self) -> int:
        """How many heads of dK and dV the kernel along keys makes."""
        schedule, sizes = self._of_each_head, self.problem.sizes
        have_own_masks = self.problem.visibility.varies_in_groups(sizes.K)
        return sizes.N if have_own_masks else sizes.K * self.parts_of_a_group(schedule)

    def key_parts(self) -> list[jax.ShapeDtypeStruct]:
        """dK and dV as that kernel stores them. Parts of a GQA group's sum stay in float32."""
        B, _, S, _, K, H, Hv = self.problem.sizes
        dtype = self.dtype if self.key_heads == K else np.float32
        return [jax.ShapeDtypeStruct((B, S, self.key_heads, size), dtype) for size in (H, Hv)]

    @property
    def dtype(self) -> np.dtype:
        """Of dQ, dK and dV."""
        return gradient_shapes(self.problem)["query"].dtype

    @property
    def may_have_peaks(self) -> bool:
        """Whether `with_few_peaks` can leave any. Not if a soft cap keeps all logits small."""
        terms = self.problem.terms
        is_capped = not terms.are_unbounded and (terms.soft_cap or math.inf) <= _LARGE_LOGIT
        return not is_capped or self.problem.query.dtype.itemsize > 2

    @functools.cached_property
    def with_few_peaks(self) -> Normaliser:
        """The normaliser, as (0, lse) in the rows where lse alone is exact enough.

        A weight is exp((value - peak) * factor - log_sum). Where all its peaks are 0, a kernel
        skips that first subtraction, which is too costly beside 16-bit products.
        """
        if self.problem.query.dtype.itemsize > 2:
            return self.normaliser
        peak, log_sum = self.normaliser
        unit = limits.log_unit(self.problem.terms)
        logit = peak * (self.problem.logit_factor * np.float32(unit))
        is_large = (jnp.abs(logit) > _LARGE_LOGIT * unit) & self.may_have_peaks
        return Normaliser(jnp.where(is_large, peak, 0), log_sum + jnp.where(is_large, 0, logit))

    def parts_of_a_group(self, schedule: Schedule) -> int:
        """Among how many work tiles the query heads of a GQA group are shared.

        One is best, as it sums dK and dV in registers. But there must be enough work tiles to keep
        the GPU busy.
        """
        B, _, S, N, K, *_ = self.problem.sizes
        group = N // K
        work_tiles = B * K * ceil_div(S, schedule.tile.keys)
        enough = _ENOUGH_KEY_TILES * self.device.cores
        divisors = (parts for parts in range(1, group) if group % parts == 0)
        return next((parts for parts in divisors if work_tiles * parts >= enough), group)

    @abc.abstractmethod
    def key_tile(self) -> TileShape:
        """The tiles of the kernel along keys."""
