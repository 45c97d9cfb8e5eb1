"""What the back ends are given: one validated attention call, as a pytree."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.lax import Precision

from jflash._jax.numbers import Numeric
from jflash._jax.sharding import fold
from jflash._problem.key_values import KeyValues
from jflash._problem.normaliser import Normaliser
from jflash._problem.spoiling import Spoiled
from jflash._problem.terms import Terms
from jflash._problem.visibility import Visibility, per_row
from jflash._sizes import Side, Sizes

#: Of "query", "key" and "value", and of those among `Terms.arrays` that are wanted.
Gradients = dict[str, Any]

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """One attention call.

    Every array begins with the same number of batch axes. Those of query, key and value are
    whole; the others may have size 1. A back end gets exactly one batch axis, and only its own
    device's share of the batch and the heads.

    Attributes:
      query: [..., T, N, H].
      kv: The keys and values. A pool of pages may have batch axes of size 1.
      scale: Positive, so that masking and taking the maximum may come before it. Static or [...].
      visibility: Which keys each query sees.
      batch_ids: [...]. Each row's index in the user's batch, which sharding and vmap hide.
      head_ids: [..., N]. Each head's index among the user's heads.
      terms: What else happens to the logits and the weights.
      spoiled: The tokens whose results and gradients become NaN, or None. A back end sees it only
        where it asks to, by `Backend.spoils_in_forward`.
      precision: Of float32 products.
      reproducible: Whether every sum must have a fixed order.
      batch_invariant: Whether a query's sums must have an order that only its own keys decide.
      is_for_backward: Whether the forward pass must also make what only the backward pass reads.
      wants_max_logits: Whether the forward pass must also give each row's largest logit.
      has_all_keys: If not, the backward pass gets the results of more keys than it sees.
      is_unrounded: Whether dQ, dK and dV stay in float32, as they do when they enter sums.
      is_transposed: Whether the backward pass's tangent takes the second derivatives of the terms
        transposed. Only a `score_mod`'s own rules can make that differ.
      wanted: The names of the terms' arrays whose gradients are to be made.
    """

    query: jax.Array
    kv: KeyValues
    scale: Numeric
    visibility: Visibility
    batch_ids: jax.Array
    head_ids: jax.Array
    terms: Terms = dataclasses.field(default_factory=Terms)
    spoiled: Spoiled | None = None
    precision: Precision = dataclasses.field(default=Precision.DEFAULT, metadata=_STATIC)
    reproducible: bool = dataclasses.field(default=False, metadata=_STATIC)
    batch_invariant: bool = dataclasses.field(default=False, metadata=_STATIC)
    is_for_backward: bool = dataclasses.field(default=False, metadata=_STATIC)
    wants_max_logits: bool = dataclasses.field(default=False, metadata=_STATIC)
    has_all_keys: bool = dataclasses.field(default=True, metadata=_STATIC)
    is_unrounded: bool = dataclasses.field(default=False, metadata=_STATIC)
    is_transposed: bool = dataclasses.field(default=False, metadata=_STATIC)
    wanted: tuple[str, ...] = dataclasses.field(default=(), metadata=_STATIC)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.query.shape[:-3]

    @property
    def sizes(self) -> Sizes:
        return self.kv.sizes(self.query)

    @property
    def key(self) -> jax.Array:
        return self.kv.key

    @property
    def value(self) -> jax.Array:
        return self.kv.value

    @property
    def is_quantised(self) -> bool:
        return self.kv.is_quantised(self.query.dtype)

    @property
    def wants_out_correction(self) -> bool:
        return self.is_for_backward and self.query.dtype.itemsize < 4

    @property
    def wants_normaliser(self) -> bool:
        return self.is_for_backward or not self.has_all_keys

    @property
    def logit_factor(self) -> Numeric:
        """What turns the values that a softmax compares into logits. It broadcasts like lse.

        The values are the scores, or under a soft cap their tanh. With more terms they are logits.
        """
        if self.terms.are_unbounded:
            return 1.0
        factor = self.scale if self.terms.soft_cap is None else self.terms.soft_cap
        return float(factor) if isinstance(factor, float) else factor[..., None, None]

    def coordinates(self, side: Side, filled: int) -> tuple[Numeric, Numeric, Numeric]:
        """b, n and the position that masks and terms see, for `filled` tokens of one side.

        They broadcast to [B, N, filled], or for keys in pages to [sequences, N, filled].
        """
        tokens = self.visibility.tokens(side, self.sizes.lengths, filled)
        b = per_row(self.batch_ids) if tokens.sequence is None else tokens.sequence
        return b, self.head_ids[..., None], tokens.positions(side)

    def arrays(self) -> Gradients:
        """Those that get gradients."""
        terms = self.terms.arrays()
        tensors = {"query": self.query, "key": self.key, "value": self.value}
        return tensors | {x: terms[x] for x in self.wanted}

    def every_array(self) -> Gradients:
        """All that can have a derivative. In a problem of tangents, those that are not None."""
        tensors = {"query": self.query, "key": self.key, "value": self.value}
        return {name: x for name, x in tensors.items() if x is not None} | self.terms.arrays()

    def with_arrays(self, arrays: Gradients) -> "Problem":
        stored = {name: x for name, x in arrays.items() if name in ("key", "value")}
        return dataclasses.replace(
            self,
            query=arrays.get("query", self.query),
            kv=dataclasses.replace(self.kv, **stored),
            terms=self.terms.with_arrays(arrays),
        )

    def folded(self) -> "Problem":
        """With one batch axis."""
        batch = self.batch_shape
        rest = jax.tree.map(lambda x: fold(x, batch), dataclasses.replace(self, terms=Terms()))
        return dataclasses.replace(rest, terms=self.terms.folded(batch))

    def axes(self) -> Any:
        """This pytree with each array replaced by the names of its axes after the batch."""
        named: Any = {"query": "t n h", "kv": self.kv.axes(), "head_ids": "n"}
        named["spoiled"] = self.spoiled and self.spoiled.axes()
        named["visibility"] = self.visibility.axes(self.query.shape[-2])
        per_row = jax.tree.map(lambda _: "", self)
        return dataclasses.replace(per_row, **named, terms=self.terms.axes())


class Result(NamedTuple):
    """The forward pass's results, or their cotangents.

    Attributes:
      out: [..., T, N, Hv].
      lse: float32 [..., N, T], or float64 for float64 inputs. Natural log; -inf for an empty row.
      out_correction: What rounding took from `out`, or None. The backward pass needs
        delta = rowsum(O * dO) of the unrounded O: an error e in delta changes a row of dQ by
        -e * scale * (P @ K), which is large where the keys have a large mean. On an accelerator
        the XLA back end finds delta otherwise, and does not read this.
      normaliser: lse before its rounding, as two arrays like it, or None.
      max_logits: Like lse, or None: each row's largest visible logit, which is never its sink. It
        is -inf for an empty row, and has no derivative.
    """

    out: Any
    lse: Any
    out_correction: Any = None
    normaliser: Any = None
    max_logits: Any = None

    def axes(self) -> "Result":
        """This pytree with each array replaced by the names of its axes after the batch."""
        return self.map_outputs(lambda _: "t n v").map_rows(lambda _: "n t")

    def map_outputs(self, function: Callable[[Any], Any]) -> "Result":
        """Applies `function` to `out` and `out_correction`."""
        out, out_correction = jax.tree.map(function, (self.out, self.out_correction))
        return self._replace(out=out, out_correction=out_correction)

    def map_rows(self, function: Callable[[Any], Any]) -> "Result":
        """Applies `function` to `lse`, `max_logits` and the parts of `normaliser`."""
        normaliser = self.normaliser and Normaliser(*map(function, self.normaliser))
        lse, max_logits = jax.tree.map(function, (self.lse, self.max_logits))
        return self._replace(lse=lse, normaliser=normaliser, max_logits=max_logits)

    def for_user(self) -> "Result":
        """Without what only a backward pass reads."""
        return Result(self.out, self.lse, max_logits=self.max_logits)


class Direction(NamedTuple):
    """The tangents of what a backward pass reads.

    Attributes:
      arrays: Those of the problem's arrays that are not zeros.
      result: Those of the output and of lse, which follow from `arrays`.
      d_result: Those of dO and dlse. Either is None for zeros.
    """

    arrays: Gradients
    result: Result
    d_result: Result
