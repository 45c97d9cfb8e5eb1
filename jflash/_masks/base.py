"""What all masks share: they are pytrees, join by & and |, also with arrays, and invert by ~."""

import dataclasses
import functools
import operator
import textwrap
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jflash import _checks
from jflash._functions.closures import Hoisted
from jflash._jax.concrete import now_if_known
from jflash._jax.numbers import Numeric
from jflash._masks import dense
from jflash._masks.rules import DecodingStep, RingChunk, Rules, Scope, Strip, table_axes, with_axes
from jflash._sizes import Side

#: Masks are walked by recursion, here and in JAX, and a program has code for each of their parts.
MOST_LEVELS, MOST_PARTS = 32, 512


class Mask(Rules):
    """A pytree. Arrays are its leaves; Python ints and functions are static."""

    __array_ufunc__ = None  # So that `numpy_array & mask` comes here.

    def __init_subclass__(cls) -> None:
        def flatten(mask: Mask) -> Any:
            names = tuple(vars(mask))
            return [(jax.tree_util.GetAttrKey(name), vars(mask)[name]) for name in names], names

        def unflatten(names: tuple[str, ...], children: Any) -> Mask:
            # JAX puts all sorts of things in a pytree, so the constructor's checks must not run.
            return object.__new__(cls)._with(**dict(zip(names, children, strict=True)))

        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)

    def _with(self, **fields: Any) -> Self:
        vars(self).update(fields)
        return self

    def __and__(self, other: "Mask | ArrayLike") -> "Mask":
        return _limited(Intersection.of(self, as_mask("the other side of &", other)))

    def __rand__(self, other: ArrayLike) -> "Mask":
        return as_mask("the other side of &", other) & self

    def __or__(self, other: "Mask | ArrayLike") -> "Mask":
        return _limited(Union.of(self, as_mask("the other side of |", other)))

    def __ror__(self, other: ArrayLike) -> "Mask":
        return as_mask("the other side of |", other) | self

    def __invert__(self) -> "Mask":
        """Shows what this mask hides, except that its padding stays padding."""
        unpadded = self.unpadded(*Side)
        return _limited(self.negated()) if unpadded is None else self.negated() & unpadded

    def negated(self) -> "Mask":
        """Shows all that this mask hides, padding too."""
        return Complement(self)

    def to_dense(
        self,
        query_length: int,
        key_length: int,
        *,
        batch_size: int | None = None,
        num_heads: int | None = None,
        query_offset: _checks.Integers = 0,
    ) -> jax.Array:
        """Whether each query sees each key, as booleans [B or 1, N or 1, T, S].

        Args:
          query_length: T.
          key_length: S.
          batch_size: B. A mask function that reads b needs it.
          num_heads: N. A mask function that reads n needs it. Without it, a mask that has only
            key/value heads gives a result with those.
          query_offset: The position of query 0 among the keys: an int, or one for each batch row.
        """
        lengths = query_length, key_length
        return dense.to_dense(self, [*atoms(self)], lengths, batch_size, num_heads, query_offset)

    def __bool__(self) -> bool:
        raise TypeError("a mask has no truth value: join masks with & and |, and invert one with ~")

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={_checks.brief(x)}" for name, x in vars(self).items())
        return f"{type(self).__name__}({fields.removesuffix(', key_ids=None')})"


@dataclasses.dataclass(frozen=True, repr=False)
class Booleans(Mask):
    """An array that broadcasts to [B, N, T, S]."""

    array: Any

    def __repr__(self) -> str:
        return _checks.brief(self.array)

    def check(self, scope: Scope) -> None:
        check_unpacked(self, scope)
        scores = scope.sizes.N, *scope.sizes.lengths
        _checks.check_broadcasts(f"mask {self}", self.array.shape, scope.batch, scores)

    def axes(self) -> Self:
        return with_axes(table_axes(self.array), self)

    def sees(self, strip: Strip) -> jax.Array:
        return strip.cut(self.array)

    def reads_position(self) -> bool:
        return False

    def at_step(self, step: DecodingStep) -> Self:
        return type(self)(step.rows(self.array, 3, -2)) if step.covers(self.array, -2) else self

    def check_ring(self, chunk: tuple[int, int]) -> None:
        """No device could hold its rows for all keys."""
        raise TypeError(
            f"attention on sharded tokens takes no boolean array as mask, got {self}: "
            "use segment_ids, lengths or one of jflash.masks"
        )

    def shapes(self) -> list[tuple[int, ...]]:
        return [self.array.shape]

    def negated(self) -> "Booleans":
        return Booleans(elementwise(operator.invert, self.array))


@dataclasses.dataclass(frozen=True, repr=False)
class Complement(Mask):
    """Shows all that one atom hides. `~` pushes it down through `&` and `|`."""

    part: Mask

    def __repr__(self) -> str:
        return f"~{self.part}"

    def negated(self) -> Mask:
        return self.part

    def check(self, scope: Scope) -> None:
        self.part.check(scope)

    def axes(self) -> Self:
        return type(self)(self.part.axes())

    def sees(self, strip: Strip) -> jax.Array:
        return ~self.part.sees(strip)

    def reads_position(self) -> bool:
        return self.part.reads_position()

    def at_step(self, step: DecodingStep) -> "Complement":
        return Complement(self.part.at_step(step))

    def in_chunks(self, queries: RingChunk, keys: RingChunk) -> "Complement":
        return Complement(self.part.in_chunks(queries, keys))

    def check_ring(self, chunk: tuple[int, int]) -> None:
        self.part.check_ring(chunk)

    def of_keys(self) -> jax.Array | None:
        return self.part.of_keys()

    def with_keys(self, array: jax.Array) -> "Complement":
        return Complement(self.part.with_keys(array))

    def function(self) -> Hoisted | None:
        return self.part.function()

    def window(self) -> tuple[Numeric | None, Numeric | None] | None:
        return self.part.window()

    def parents_of_drafts(self) -> jax.Array | None:
        return self.part.parents_of_drafts()

    def counts(self) -> list[Numeric]:
        return self.part.counts()

    def wrong_rows(self) -> jax.Array | None:
        return self.part.wrong_rows()

    def in_sequences(self) -> "Complement":
        return Complement(self.part.in_sequences())

    def wrong_sequences(self) -> jax.Array | None:
        return self.part.wrong_sequences()

    def grain(self) -> tuple[int, int] | None:
        return self.part.grain()

    def longest_sequence(self) -> tuple[int, int]:
        return self.part.longest_sequence()

    def shapes(self) -> list[tuple[int, ...]]:
        return self.part.shapes()


@dataclasses.dataclass(frozen=True, repr=False)
class Joined(Mask):
    """It answers the rules that depend on the operator. The others are asked of its `atoms`."""

    parts: tuple[Mask, ...]
    symbol: ClassVar[str]

    @classmethod
    def of(cls, *masks: Mask) -> Self:
        """For what a call adds to a user's mask. Only `&` and `|` enforce the limits."""
        lists = (mask.parts if isinstance(mask, cls) else (mask,) for mask in masks)
        return cls(tuple(part for parts in lists for part in parts))

    def __repr__(self) -> str:
        texts = (f"({part})" if isinstance(part, Joined) else repr(part) for part in self.parts)
        return f" {self.symbol} ".join(texts)

    def check(self, scope: Scope) -> None:
        for part in self.parts:
            part.check(scope)

    def axes(self) -> Self:
        return type(self)(tuple(part.axes() for part in self.parts))

    def at_step(self, step: DecodingStep) -> Self:
        return type(self)(tuple(part.at_step(step) for part in self.parts))

    def in_chunks(self, queries: RingChunk, keys: RingChunk) -> Self:
        return type(self)(tuple(part.in_chunks(queries, keys) for part in self.parts))


class Intersection(Joined):
    """A query sees a key if it does under every part. With no parts it sees its whole sequence."""

    symbol = "&"

    def sees(self, strip: Strip) -> jax.Array:
        if not self.parts:
            return strip.in_range(self)
        return functools.reduce(operator.and_, (part.sees(strip) for part in self.parts))

    def padding(self, side: Side) -> jax.Array | None:
        found = [x for part in self.parts if (x := part.padding(side)) is not None]
        return functools.reduce(operator.or_, found) if found else None

    def unpadded(self, *sides: Side) -> Mask | None:
        found = [x for part in self.parts if (x := part.unpadded(*sides)) is not None]
        return Intersection.of(*found) if found else None

    def negated(self) -> Mask:
        return Union.of(*(part.negated() for part in self.parts))

    def reach(self) -> tuple[float, float]:
        left, right = map(min, zip(super().reach(), *(x.reach() for x in self.parts), strict=True))
        return left, right

    def longest_sequence(self) -> tuple[int, int]:
        limits = super().longest_sequence(), *(part.longest_sequence() for part in self.parts)
        queries, keys = map(min, zip(*limits, strict=True))
        return queries, keys


class Union(Joined):
    """A query sees a key if it does under any part."""

    symbol = "|"

    def sees(self, strip: Strip) -> jax.Array:
        return functools.reduce(operator.or_, (part.sees(strip) for part in self.parts))

    def padding(self, side: Side) -> jax.Array | None:
        found = [x for part in self.parts if (x := part.padding(side)) is not None]
        return functools.reduce(operator.and_, found) if len(found) == len(self.parts) else None

    def unpadded(self, *sides: Side) -> Mask | None:
        found = [[part.unpadded(side) for part in self.parts] for side in sides]
        if any(x is None for x in found[0]):
            return None
        return Intersection.of(*(Union.of(*each) for each in found))

    def negated(self) -> Mask:
        return Intersection.of(*(part.negated() for part in self.parts))

    def reach(self) -> tuple[float, float]:
        left, right = map(max, zip(*(part.reach() for part in self.parts), strict=True))
        return left, right


def check_unpacked(mask: Mask, scope: Scope) -> None:
    """For a mask with an entry for each token, which packed sequences would number anew."""
    if scope.is_packed:
        raise ValueError(f"packed sequences take no boolean arrays or segments, got mask {mask}")


def elementwise(function: Callable[[Any], Any], x: Any) -> Any:
    """For a function that keeps the dtype. `explain` takes arrays that have no values."""
    return x if isinstance(x, jax.ShapeDtypeStruct) else now_if_known(function, x)


def arrays_in(mask: Mask) -> list[Any]:
    """The parts that were given as boolean arrays."""
    return [part.array for part in atoms(mask) if isinstance(part, Booleans)]


def as_mask(name: str, x: Any) -> Mask:
    if isinstance(x, Mask):
        return x
    x = np.asarray(x) if isinstance(x, bool) else x
    what = "a boolean array or one of jflash.masks"
    if isinstance(x, type) and issubclass(x, Mask):
        raise TypeError(f"{name} must be {what}, got the class {x.__name__}. Call it to make one")
    if callable(x):
        raise TypeError(
            f"{name} must be {what}, got a function. Wrap it in jflash.masks.FromFunction, which "
            "calls it with the scalars (b, n, i, j)"
        )
    x = _checks.array_of(name, x, what, jnp.bool_, jnp.floating)
    if x.dtype != jnp.bool_:
        raise TypeError(f"{name} must be {what}, got {x.dtype}. An additive mask goes in bias")
    return Booleans(x)


def _limited(mask: Mask) -> Mask:
    """It is joined from two masks within the limits, so measuring it is quick."""
    if _levels(mask) > MOST_LEVELS:
        excess = f"nests & and | more than {MOST_LEVELS} levels deep"
    elif sum(1 for _ in atoms(mask)) > MOST_PARTS:
        excess = f"has more than {MOST_PARTS} parts, counting each use of one"
    else:
        return mask
    raise ValueError(
        f"mask {textwrap.shorten(repr(mask), 120, placeholder=' ...')} {excess}. "
        "Say the same with one FromFunction, Blocks, Segments or boolean array"
    )


def _levels(mask: Mask) -> int:
    return 1 + max(map(_levels, mask.parts), default=0) if isinstance(mask, Joined) else 0


def map_atoms(function: Callable[[Mask], Mask], mask: Mask) -> Mask:
    if isinstance(mask, Joined):
        return type(mask)(tuple(map_atoms(function, part) for part in mask.parts))
    return function(mask)


def factors(mask: Mask) -> tuple[Mask, ...]:
    """The masks whose intersection it is."""
    return mask.parts if isinstance(mask, Intersection) else (mask,)


def atoms(mask: Mask) -> Iterator[Mask]:
    """The masks that `mask` is joined from."""
    if isinstance(mask, Joined):
        for part in mask.parts:
            yield from atoms(part)
    else:
        yield mask
