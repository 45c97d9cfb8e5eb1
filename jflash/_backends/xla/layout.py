"""A hint at an array's layout, which an exported program goes without: `jax.export` refuses it."""

from typing import TypeVar

import jax

from jflash._jax import internals

_Value = TypeVar("_Value")  # One of MLIR's.


def row_major(tile: jax.Array) -> jax.Array:
    """The same tile, with its layout fixed.

    If a tile is transposed, XLA would otherwise transpose the whole array that it is cut from.
    """
    return _row_major_p.bind(tile)


def _lower(context: internals.LoweringRuleContext, tile: _Value) -> list[_Value]:
    if internals.Lowering.of(context).is_exported:
        return [tile]

    def constrained(x: jax.Array) -> list[jax.Array]:
        return [internals.with_layout_constraint(x, internals.Layout(tuple(range(x.ndim))))]

    return internals.lower_fun(constrained)(context, tile)


_row_major_p = internals.Primitive("jflash_row_major")
_row_major_p.def_impl(lambda tile: tile)
_row_major_p.def_abstract_eval(lambda tile: tile)
internals.register_lowering(_row_major_p, _lower)
internals.defvectorized(_row_major_p)
internals.deflinear2(
    _row_major_p, lambda cotangent, _: [row_major(internals.instantiate_zeros(cotangent))]
)
