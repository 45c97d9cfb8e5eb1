"""All that the rules for `jax.vmap` and for sharding know of a kernel: the names of its axes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

Arrays = Sequence[jax.Array]
Axes = tuple[str, ...]


class QueryRun(NamedTuple):
    """`size` neighbouring queries, from `position` on. Both are multiples of `alignment`."""

    position: jax.Array
    size: int
    alignment: int


class NamedKernel(NamedTuple):
    """A function of arrays that begin with batch axes, and the names of their other axes.

    "n" names the query heads, "k" the key/value heads, and "t" and "s" the tokens. No array
    has both of those: "i" names the queries in a table, such as a bias. Each "_" is an axis of its
    own. The first input has whole batch axes, and the query heads if there are any.

    A number among the outputs stands for the gradient of that input, summed over the rows, heads
    and queries that share it. `shapes` has each output's dtype, and ends in its sizes after the
    batch.

    `for_queries`, if there is one, is `run` for a `QueryRun`, which it takes first. The axes "t"
    and "i" then hold only those queries. Its results may have wider dtypes, as they enter sums.
    """

    run: Callable[..., Arrays]
    inputs: list[Axes]
    outputs: list[Axes | int]
    shapes: list[jax.ShapeDtypeStruct]
    for_queries: Callable[..., Arrays] | None = None

    def axes(self, output: Axes | int) -> Axes:
        return self.inputs[output] if isinstance(output, int) else output

    def batch_shape(self, arrays: Arrays) -> tuple[int, ...]:
        return arrays[0].shape[: arrays[0].ndim - len(self.inputs[0])]

    def find(self, name: str) -> tuple[int, int] | None:
        """The first input that has an axis of this name, and that axis, counted from the end."""
        places = enumerate(self.inputs)
        return next(((i, at.index(name) - len(at)) for i, at in places if name in at), None)

    def size(self, name: str, arrays: Arrays) -> int:
        return 1 if (found := self.find(name)) is None else arrays[found[0]].shape[found[1]]

    def results(self, arrays: Arrays) -> list[jax.ShapeDtypeStruct]:
        """The shapes and dtypes of what it returns for all of these arrays."""

        def result(output: Axes | int, like: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            if isinstance(output, int):
                return jax.ShapeDtypeStruct(arrays[output].shape, like.dtype)
            rest = like.shape[like.ndim - len(output) :]
            return jax.ShapeDtypeStruct(self.batch_shape(arrays) + rest, like.dtype)

        return list(map(result, self.outputs, self.shapes))
