"""The mask that a user's function gives."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jflash import _checks
from jflash._functions.closures import Hoisted, over_axes
from jflash._masks.base import Mask
from jflash._masks.rules import DecodingStep, RingChunk, Scope, Strip

#: The places of a mask function's arguments.
ROW, HEAD, QUERY, KEY = range(4)


@dataclasses.dataclass(frozen=True, repr=False)
class FromFunction(Mask):
    """In batch row b and head n, the query at position i sees key j if `fn(b, n, i, j)`.

    Args:
      fn: A JAX function from four int32 scalars to a boolean. It is traced here, once, and the
        arrays that it captures, traced ones too, become the mask's leaves.
    """

    fn: Hoisted

    if TYPE_CHECKING:  # It takes a function, and stores its trace.

        def __init__(self, fn: Callable[..., ArrayLike]) -> None: ...

    def __post_init__(self) -> None:
        wanted = "a JAX function from the scalars (b, n, i, j) to a boolean"
        traced = _checks.function("FromFunction's fn", self.fn, wanted, [jnp.int32] * 4, jnp.bool_)
        self._with(fn=traced)

    @classmethod
    def of_traced(cls, fn: Hoisted) -> Self:
        return object.__new__(cls)._with(fn=fn)

    def check(self, scope: Scope) -> None:
        shapes = self.fn.captured_shapes
        if [x.shape for x in self.fn.captured] != shapes:
            raise ValueError(
                f"mask {self} captured arrays of the shapes {shapes}, and has others. "
                "Map over a stack of masks with jax.vmap"
            )

    def axes(self) -> Self:
        return self.of_traced(self.fn.axes())

    def sees(self, strip: Strip) -> jax.Array:
        places = strip.coordinates(by_row=self.fn.reads(ROW), by_head=self.fn.reads(HEAD))
        return over_axes(lambda fn, *at: fn(*at), 4, shared=1)(self.fn, *places)

    def reads_position(self) -> bool:
        return self.fn.reads(QUERY)

    def at_step(self, step: DecodingStep) -> Self:
        return self

    def in_chunks(self, queries: RingChunk, keys: RingChunk) -> Self:
        return self

    def function(self) -> Hoisted:
        return self.fn
