"""The score terms: what a call does to its logits and weights, apart from masking them."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jflash._functions.closures import Hoisted
from jflash._functions.interpreter import is_float
from jflash._jax.numbers import Numeric
from jflash._jax.sharding import fold
from jflash._masks.rules import table_axes
from jflash._problem.dropout import Dropout
from jflash._static import StaticFloat

_ARRAYS = ("stretch", "bias", "slopes", "sinks")
#: These leave a logit as small as its score. Kernels then take shortcuts.
_BOUNDED = {"soft_cap", "sinks", "dropout"}
#: An array or None. Whole kernels run only if it is there, which a type checker cannot follow.
_MaybeArray = jax.Array | Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Terms:
    """In the order in which they apply. Each is None if the call has none.

    Attributes:
      stretch: [...]. A factor of the scores whose value is 1. Only its derivative matters.
      soft_cap: Turns a scaled score s into soft_cap * tanh(s / soft_cap).
      bias: [..., N, T, S], where any axis may have size 1.
      slopes: ALiBi's, [..., N].
      score_mod: A function of the logit and (b, n, i, j).
      sinks: [..., N]. One more logit for each query, whose value is zero.
      dropout: Of the normalised weights.
      bias_batch: Once the batch axes are folded into one: each one's size, and its size in `bias`.
    """

    stretch: jax.Array | None = dataclasses.field(default=None, kw_only=True)
    soft_cap: StaticFloat | None = None
    bias: _MaybeArray = None
    slopes: _MaybeArray = None
    score_mod: Hoisted | None = None
    sinks: _MaybeArray = None
    dropout: Dropout | None = None
    bias_batch: tuple[tuple[int, int], ...] = dataclasses.field(
        default=(), metadata={"static": True}
    )

    def names(self) -> set[str]:
        """Of the terms that a back end must apply to this call."""
        return {name for name in TERM_NAMES if getattr(self, name) is not None}

    @property
    def change_logits(self) -> bool:
        return self.soft_cap is not None or self.are_unbounded

    @property
    def are_unbounded(self) -> bool:
        """Whether a logit may be huge, or -inf, where the score is not."""
        return not self.names() <= _BOUNDED

    @property
    def may_hide(self) -> bool:
        """Whether they may hide a score by adding -inf, which leaves a NaN as it is."""
        return self.bias is not None or self.score_mod is not None

    @property
    def has_matrix_bias(self) -> bool:
        """Whether the bias differs both between queries and between keys."""
        return self.bias is not None and min((1, 1, *self.bias.shape)[-2:]) > 1

    @property
    def gain(self) -> float:
        return 1.0 if self.dropout is None else self.dropout.gain

    def arrays(self) -> dict[str, Any]:
        """By name, all that can have a gradient."""
        named = {name: getattr(self, name) for name in _ARRAYS}
        if self.score_mod is not None:
            program = self.score_mod.program
            for i, x in enumerate(self.score_mod.captured):
                named[captured_name(i)] = x if is_float(program.jaxpr.invars[i].aval) else None
        return {name: x for name, x in named.items() if x is not None}

    def with_arrays(self, arrays: dict[str, Any]) -> "Terms":
        changes = {name: arrays[name] for name in _ARRAYS if name in arrays}
        if (function := self.score_mod) is not None:
            captured = (arrays.get(captured_name(i), x) for i, x in enumerate(function.captured))
            changes["score_mod"] = Hoisted(tuple(captured), function.program)
        return dataclasses.replace(self, **changes)

    def axes(self) -> Any:
        """This pytree with each array replaced by the names of its axes after the batch."""
        names = {"stretch": "", "slopes": "n", "sinks": "n"}
        if self.bias is not None:
            heads, rows, columns = table_axes(self.bias).split()
            has_rows = self.bias.shape[-2:-1] not in [(), (1,)]
            names["bias"] = f"{heads} {'i' if has_rows else rows} {columns}"
        present: Any = {name: x for name, x in names.items() if getattr(self, name) is not None}
        return dataclasses.replace(
            self,
            **present,
            score_mod=self.score_mod and self.score_mod.axes(),
            dropout=jax.tree.map(lambda _: "_", self.dropout),
        )

    def folded(self, batch: tuple[int, ...]) -> "Terms":
        """With one batch axis. A bias as large as the scores is never repeated for that."""
        if not self.has_matrix_bias:
            terms = jax.tree.map(lambda x: fold(x, batch), self)
            rows = () if self.bias is None else ((math.prod(batch), len(terms.bias)),)
            return dataclasses.replace(terms, bias_batch=rows)
        sizes = [(1, 1)]
        for size, own in zip(batch, self.bias.shape, strict=False):
            if size != 1:
                before = sizes.pop() if (sizes[-1][0] == sizes[-1][1]) == (size == own) else (1, 1)
                sizes.append((before[0] * size, before[1] * own))
        rest = dataclasses.replace(self, bias=None).folded(batch)
        bias = self.bias.reshape(math.prod(self.bias.shape[:-3]), *self.bias.shape[-3:])
        return dataclasses.replace(rest, bias=bias, bias_batch=tuple(sizes))


#: `stretch` is gone before a back end runs, and `bias_batch` only describes the bias.
TERM_NAMES = frozenset(x.name for x in dataclasses.fields(Terms)) - {"stretch", "bias_batch"}


def captured_name(index: int) -> str:
    return f"captured {index}"


def is_captured(name: str) -> bool:
    return name.startswith("captured ")


def bias_row(bias_batch: tuple[tuple[int, int], ...], row: jax.Array) -> Numeric:
    """Which row of a folded bias belongs to a batch row."""
    found: Numeric = 0
    for axis, (size, own) in enumerate(bias_batch):
        if own > 1:
            later = math.prod(size for size, _ in bias_batch[axis + 1 :])
            found = found * own + lax.rem(lax.div(row, jnp.int32(later)), jnp.int32(size))
    return found
