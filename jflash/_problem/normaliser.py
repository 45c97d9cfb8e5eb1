"""What turns a row's logits into its weights, however large the logits are."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jflash._jax.numbers import Numeric


class Normaliser(NamedTuple):
    """A row's lse in two parts: lse = peak * factor + log_sum.

    A logit is a value times `Problem.logit_factor`, and its weight is

        exp((value - peak) * factor - log_sum).

    exp(logit - lse) would not do. At 1e7, float32 rounds both by up to a half, and no digit of lse
    is left for the logarithm of the sum. The difference of two close values is exact.

    Attributes:
      peak: Near the row's largest value, or 0 if the row has no key or its sink is larger. It has
        no derivative.
      log_sum: The rest. It is -inf for a row that has neither a key nor a sink.
    """

    peak: Any
    log_sum: Any

    @classmethod
    def of_small(cls, lse: jax.Array) -> "Normaliser":
        """For an lse that is exact enough as it is, such as a sink."""
        return cls(jnp.zeros_like(lse), lse)

    def lse(self, factor: Numeric) -> jax.Array:
        return self.peak * factor + self.log_sum

    def merged(self, other: "Normaliser", factor: Numeric) -> tuple["Normaliser", Any, Any]:
        """That of two disjoint sets of keys together, and each set's share of the weights."""
        is_empty = [x.log_sum == -jnp.inf for x in (self, other)]
        log_sums = [
            jnp.where(empty, 0, x.log_sum) for empty, x in zip(is_empty, (self, other), strict=True)
        ]
        # A `log_sum` that holds a large sink must meet the peaks before the other is added.
        first, second = log_sums[0], -log_sums[1]
        is_larger = jnp.abs(first) > jnp.abs(second)
        lead = (self.peak - other.peak) * factor + jnp.where(is_larger, first, second)
        lead += jnp.where(is_larger, second, first)
        lead = jnp.where(is_empty[1], jnp.inf, jnp.where(is_empty[0], -jnp.inf, lead))
        leads = lead >= 0
        ratio = jnp.exp(jnp.where(leads, -lead, lead))  # Of the lesser set's weights to the rest.
        peak, log_sum = (jnp.where(leads, *pair) for pair in zip(self, other, strict=True))
        own, others = (jnp.where(x, 1, ratio) / (1 + ratio) for x in (leads, ~leads))
        return Normaliser(peak, log_sum + jnp.log1p(ratio)), own, others
