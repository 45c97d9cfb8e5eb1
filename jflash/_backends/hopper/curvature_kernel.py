"""The kernel for the tangent of the backward pass. `gpu/curvature.py` has its arithmetic.

Along queries its sums are dQ', P @ K and rowsum(dS'). Along keys they are dK' and dV'.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax

from jflash._backends.gpu.backward import SCORE
from jflash._backends.hopper import wgmma
from jflash._backends.hopper.alternating import AlternatingBlock, BlockStep, Carry, Products
from jflash._backends.mosaic import ptx, tile_scheduler
from jflash._backends.mosaic.internals import pl
from jflash._backends.mosaic.logits import BEND
from jflash._backends.mosaic.staging import write_out
from jflash._backends.mosaic.tile import Ref, along_rows, load_per_row, summed, zeros
from jflash._jax.numbers import Numeric
from jflash._sizes import Side

#: The names of each side's tensors, in the order in which a step needs them.
TENSORS = _FIRST, _FIRST_TANGENT, _SECOND, _SECOND_TANGENT = "first", "first'", "second", "second'"


class _CurvatureState(NamedTuple):
    """What a warpgroup keeps from one step to the next, beside its sums.

    Attributes:
      operands: The step's left ones, in the order of `CurvatureKernel.parts`.
      totals, gained: Along queries, rowsum(dS') so far, and what its rounding has added.
    """

    operands: tuple[jax.Array, ...]
    totals: jax.Array | None
    gained: jax.Array | None


class _Part(NamedTuple):
    """A product that a step adds: to which sum, and the names of its two operands."""

    target: int
    left: str
    right: str


@dataclasses.dataclass(frozen=True)
class CurvatureKernel(AlternatingBlock):
    """`row_sums` is None along keys. The terms' tables hold the other values for queries."""

    moves_weights: bool
    row_sums: Ref | None
    outputs: Sequence[Ref]

    def other_products(self) -> Sequence[Sequence[tuple[str, str]]]:
        """The tangent of the scores, dP and dP'."""
        return [
            [(_FIRST_TANGENT, _FIRST), (_FIRST, _FIRST_TANGENT)],
            [(_SECOND, _SECOND)],
            [(_SECOND_TANGENT, _SECOND), (_SECOND, _SECOND_TANGENT)],
        ]

    @property
    def parts(self) -> list[_Part]:
        parts = [_Part(0, "dS'", _FIRST), _Part(0, "dS", _FIRST_TANGENT)]
        if self.plan.side is Side.QUERY:
            parts.append(_Part(1, "P", _FIRST))
        else:
            parts += [_Part(1, "P'", _SECOND)] * self.moves_weights
            parts.append(_Part(1, "P", _SECOND_TANGENT))
        return [x for x in parts if x.right in self.column_names]

    @property
    def summed_columns(self) -> set[str]:
        return {x.right for x in self.parts}

    def start_sums(self, n: Numeric, carry: Carry) -> Sequence[wgmma.InFlight | jax.Array]:
        sums, state = carry
        adding: list[wgmma.InFlight | jax.Array] = list(sums)
        for (target, _, right), left in zip(self.parts, state.operands, strict=True):
            adding[target] = wgmma.start(left, self.columns(right)[n], adding[target])
        return adding

    def make_operands(self, step: BlockStep, products: Products, carry: Carry | None) -> Carry:
        is_by_query = self.plan.side is Side.QUERY
        if carry is None:
            widths = _FIRST, _FIRST if is_by_query else _SECOND
            sums = tuple(zeros(self.columns(name).columns) for name in widths)
            totals = gained = zeros(8) if is_by_query else None
        else:
            sums, (_, totals, gained) = carry
        reader = self.reader(step.warpgroup, step.work_index, step.n)
        reader.wait()
        kept = reader.kept_bits()
        logits = products.seen.hide(reader.logits(products.scores, None, [SCORE, BEND]))
        weights = self.weights_again(reader, logits.values, logits.factor)
        slope, bend = logits.derivatives[SCORE], logits.derivatives[BEND]

        of_scores, d_weights, d_turned = products.others()
        assert d_weights is not None
        leads = reader.table("minus lse tangent")
        if of_scores is not None:
            rates = reader.chained(of_scores * reader.scale(None), slope)
            leads += rates
        d_logits = weights * (reader.dropped(d_weights, kept) - reader.table("delta"))
        change = -reader.table("delta tangent")
        if d_turned is not None:
            change += reader.dropped(d_turned, kept, again=True)
        moved = d_logits * leads + weights * change
        if totals is not None:
            totals = ptx.pin(totals + summed(moved))
        moved = reader.chained(moved, slope)
        if bend is not None and of_scores is not None:
            moved += d_logits * rates * bend

        operands = {"dS'": moved, "dS": reader.chained(d_logits, slope)}
        if is_by_query:
            operands["P"] = reader.chained(weights, slope)
        else:
            operands["P"] = reader.dropped(weights, kept, again=True)
            operands["P'"] = operands["P"] * leads
        rounded = tuple(ptx.pin(operands[x.left].astype(self.dtype)) for x in self.parts)
        if gained is not None:
            gained = ptx.pin(gained + summed(ptx.widened(rounded[0]) - moved))
        reader.release()
        return sums, _CurvatureState(rounded, totals, gained)

    def store(self, warpgroup: jax.Array, index: jax.Array, carry: Carry) -> None:
        (first, second), (_, totals, gained) = carry
        work = tile_scheduler.read(self.shared.work_tiles, index)
        row = work.tile * self.config.rows + 64 * warpgroup
        place = work.batch, row, work.head
        staging = self.staging_of(warpgroup)
        gain = self.plan.gain
        if self.row_sums is None:
            write_out(second * gain, staging, self.outputs[1], *place)
        else:
            error = totals.sum(axis=1) - load_per_row(self.row_sums.at[work.batch, work.head], row)
            self.outputs[1][work.batch, work.head, pl.ds(row, 64)] = error
            first -= second * along_rows(error + gained.sum(axis=1), second)
        write_out(first * (work.scale * gain), staging, self.outputs[0], *place)
