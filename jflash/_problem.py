"""What the back ends are given: one validated attention call, as a pytree."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jflash._static import Numeric
from jflash._visibility import Visibility


class Sizes(NamedTuple):
    """Batch rows, queries, keys, heads, key/value heads, head size and value head size."""

    B: int
    T: int
    S: int
    N: int
    K: int
    H: int
    Hv: int

    @classmethod
    def of(cls, query: Any, key: Any, value: Any) -> "Sizes":
        *batch, T, N, H = query.shape
        return cls(math.prod(batch), T, key.shape[-3], N, key.shape[-2], H, value.shape[-1])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """One attention call.

    Every array begins with the same number of batch axes. Those of query, key and value are
    whole; the others may have size 1. A back end gets exactly one batch axis, and only its own
    device's share of the batch and the heads.

    Attributes:
      query: [..., T, N, H].
      key: [..., S, K, H].
      value: [..., S, K, Hv].
      scale: Positive, so that masking and taking the maximum may come before it. Static or [...].
      visibility: Which keys each query sees.
      batch_ids: [...]. Each row's index in the user's batch, which sharding and vmap hide.
      head_ids: [..., N]. Each head's index among the user's heads.
      wants_remainder: Whether `Result.remainder` is to be made.
    """

    query: jax.Array
    key: jax.Array
    value: jax.Array
    scale: Numeric
    visibility: Visibility
    batch_ids: jax.Array
    head_ids: jax.Array
    wants_remainder: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def sizes(self) -> Sizes:
        return Sizes.of(self.query, self.key, self.value)

    def padding(self) -> tuple[jax.Array | None, jax.Array | None]:
        """Which queries and which keys are padding, [..., T] and [..., S]. None if none can be."""
        return self.visibility.padding(0, self.sizes.T), self.visibility.padding(1, self.sizes.S)

    def axes(self) -> Any:
        """This pytree with each array replaced by the names of its axes after the batch."""
        per_row = jax.tree.map(lambda _: "", self)
        tensors = GRADIENT_AXES._asdict()
        return dataclasses.replace(
            per_row, **tensors, visibility=self.visibility.axes(), head_ids="n"
        )


class Result(NamedTuple):
    """The forward pass's results, or their cotangents.

    Attributes:
      out: [..., T, N, Hv].
      lse: float32 [..., N, T], or float64 for float64 inputs. Natural log; -inf for an empty row.
      remainder: What to add to `out` to undo the roundings that would spoil delta, or None. Without
        it the rows of dS miss their sum, an error in dQ that grows with the keys' mean. On an
        accelerator the XLA back end finds delta otherwise, and does not read it.
    """

    out: Any
    lse: Any
    remainder: Any = None

    @classmethod
    def axes(cls, has_remainder: bool = False) -> "Result":
        return cls("t n v", "n t", "t n v" if has_remainder else None)

    def map_outputs(self, function: Callable[[Any], Any]) -> "Result":
        """Applies `function` to `out` and `remainder`."""
        return Result(function(self.out), self.lse, jax.tree.map(function, self.remainder))


class Gradients(NamedTuple):
    query: Any
    key: Any
    value: Any


GRADIENT_AXES = Gradients(query="t n h", key="s k h", value="s k v")
