"""The mask objects: what a user says about which keys each query sees.

They only hold data. `_visibility` applies them to a call.
"""

import dataclasses
import textwrap
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jflash import _checks
from jflash._jax.numbers import INT32_MAX

#: Masks are walked by recursion, here and in JAX, and a program has code for each of their parts.
MOST_LEVELS, MOST_PARTS = 32, 512


class Mask:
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

    def __bool__(self) -> bool:
        raise TypeError("a mask has no truth value: join masks with & and |, not 'and' and 'or'")

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={_checks.brief(x)}" for name, x in vars(self).items())
        return f"{type(self).__name__}({fields.removesuffix(', key_ids=None')})"


@dataclasses.dataclass(frozen=True, repr=False)
class Causal(Mask):
    """The query at position i sees the keys j <= i."""


@dataclasses.dataclass(frozen=True, repr=False)
class Window(Mask):
    """The query at position i sees the keys from i - left to i + right.

    Attributes:
      left, right: Each a scalar that is not negative, or None for no limit.
    """

    left: Any
    right: Any

    def __post_init__(self) -> None:
        left = _checks.reach("Window's left", self.left)
        self._with(left=left, right=_checks.reach("Window's right", self.right))


@dataclasses.dataclass(frozen=True, repr=False)
class Prefix(Mask):
    """Every query sees the keys j < length. A prefix language model is `Causal() | Prefix(n)`.

    Attributes:
      length: An int, or one for each batch row.
    """

    length: Any

    def __post_init__(self) -> None:
        self._with(length=_checks.integers("Prefix's length", self.length, 0, INT32_MAX))


@dataclasses.dataclass(frozen=True, repr=False)
class Segments(Mask):
    """A query sees the keys that have its id, wherever they stand.

    A negative id matches nothing. Its token is padding, unless a union shows it by another part.

    Attributes:
      ids: Integers, [B, T], or [T] for all batch rows.
      key_ids: Integers, [B, S] or [S]. The default is `ids`.
    """

    ids: Any
    key_ids: Any = None

    def __post_init__(self) -> None:
        self._with(ids=_checks.segment_ids("Segments' ids", self.ids))
        if self.key_ids is not None:
            self._with(key_ids=_checks.segment_ids("Segments' key_ids", self.key_ids))

    @property
    def _sides(self) -> tuple[Any, Any]:
        return self.ids, self.ids if self.key_ids is None else self.key_ids


@dataclasses.dataclass(frozen=True, repr=False)
class Blocks(Mask):
    """Query i sees key j if `layout[..., i // block_size[0], j // block_size[1]]` is set.

    Attributes:
      layout: Booleans, or integers that are not negative: [R, C], [N, R, C] or [B, N, R, C]. B and
        N may be 1. R and C are the numbers of blocks in T and S, rounded up.
      block_size: The queries and the keys in a block, or one int for both.
    """

    layout: Any
    block_size: Any

    def __post_init__(self) -> None:
        what = "a boolean or integer array"
        layout = _checks.array_of("Blocks' layout", self.layout, what, jnp.bool_, jnp.integer)
        if layout.ndim < 2:
            raise ValueError(f"Blocks' layout must be [..., R, C], got shape {layout.shape}")
        _checks.check_not_additive("Blocks' layout", layout)
        self._with(
            layout=layout != 0 if isinstance(layout, np.ndarray) else layout,
            block_size=_checks.pair("Blocks' block_size", self.block_size),
        )


@dataclasses.dataclass(frozen=True, repr=False)
class FromFunction(Mask):
    """In batch row b and head n, the query at position i sees key j if `fn(b, n, i, j)`.

    Attributes:
      fn: A JAX function from four int32 scalars to a boolean. It is traced here, once, and the
        arrays that it captures, traced ones too, become the mask's leaves.
    """

    fn: Any

    def __post_init__(self) -> None:
        wanted = "a JAX function from the scalars (b, n, i, j) to a boolean"
        name = "FromFunction's fn"
        self._with(fn=_checks.function(name, self.fn, wanted, [jnp.int32] * 4, jnp.bool_))


@dataclasses.dataclass(frozen=True, repr=False)
class Booleans(Mask):
    """An array that broadcasts to [B, N, T, S]."""

    array: Any

    def __repr__(self) -> str:
        return _checks.brief(self.array)


@dataclasses.dataclass(frozen=True, repr=False)
class Joined(Mask):
    parts: tuple[Mask, ...]
    operator: ClassVar[str]

    @classmethod
    def of(cls, *masks: Mask) -> Self:
        """For what a call adds to a user's mask. Only `&` and `|` enforce the limits."""
        lists = (mask.parts if isinstance(mask, cls) else (mask,) for mask in masks)
        return cls(tuple(part for parts in lists for part in parts))

    def __repr__(self) -> str:
        texts = (f"({part})" if isinstance(part, Joined) else repr(part) for part in self.parts)
        return f" {self.operator} ".join(texts)


class Intersection(Joined):
    """A query sees a key if it does under every part. With no parts it sees them all."""

    operator = "&"


class Union(Joined):
    """A query sees a key if it does under any part."""

    operator = "|"


def as_mask(name: str, x: Any) -> Mask:
    if isinstance(x, Mask):
        return x
    x = np.asarray(x) if isinstance(x, bool) else x
    what = "a boolean array or one of jflash.masks"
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


def atoms(mask: Mask) -> Iterator[Mask]:
    """The masks that `mask` is joined from."""
    if isinstance(mask, Joined):
        for part in mask.parts:
            yield from atoms(part)
    else:
        yield mask
