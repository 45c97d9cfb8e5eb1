"""A hint at an array's layout, which an exported program goes without: `jax.export` refuses it."""

from typing import Any

import jax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend import core
from jax.interpreters import ad, batching, mlir


def row_major(tile: jax.Array) -> jax.Array:
    """Where a tile is transposed, XLA would rather transpose the whole array that it is from."""
    return _row_major_p.bind(tile)


def _lower(context: Any, tile: Any) -> Any:
    if context.module_context.lowering_parameters.for_export:
        return [tile]
    layout = Layout(tuple(range(context.avals_in[0].ndim)))
    return mlir.lower_fun(lambda x: [with_layout_constraint(x, layout)])(context, tile)


_row_major_p = core.Primitive("jflash_row_major")
_row_major_p.def_impl(lambda tile: tile)
_row_major_p.def_abstract_eval(lambda tile: tile)
mlir.register_lowering(_row_major_p, _lower)
batching.defvectorized(_row_major_p)
ad.deflinear2(_row_major_p, lambda cotangent, _: [row_major(ad.instantiate_zeros(cotangent))])
